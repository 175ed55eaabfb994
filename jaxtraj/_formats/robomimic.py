"""robomimic, MimicGen, RoboCasa, LIBERO and Isaac Lab: a group `data/demo_N` for each episode."""

import contextlib
import re
import shlex
from collections.abc import Sequence
from typing import Any

from jaxtraj._base.errors import FormatError, SelectionError, listing, warn
from jaxtraj._base.loose_values import as_bool, as_dict, as_int
from jaxtraj._base.paths import Wants
from jaxtraj._columns.column import TEXT
from jaxtraj._columns.stored import StoredArray
from jaxtraj._formats.hdf5_reader import HDF5Reader, as_leaves
from jaxtraj._formats.reader import Contents, Entry, Listing, Probe, ReadOptions
from jaxtraj._io.locations import Location
from jaxtraj._io.metadata import embedded_json

_NOT_PER_STEP = ("initial_state", "init_state", "src_demo_inds")
_RENAMES: dict[str, str | None] = {"actions": "action", "rewards": "reward", "dones": "done"}
_RENAMES |= dict.fromkeys(_NOT_PER_STEP)
# The simulator's scene as XML, on every demo.
_BULKY_ATTRIBUTES = ("model_file",)
_GYM = 2


class RobomimicReader(HDF5Reader):
    format = "robomimic"
    opt_in = ("states",)
    terminal_roots = ("obs", "states")
    with_obs = ("robot_states",)  # LIBERO computes them from the observation.
    only_per_step = False

    def __init__(self, location: Location, options: ReadOptions) -> None:
        super().__init__(location, options)
        self._filters: dict[str, set[str]] = {}
        self._names: list[str] = []
        self._conventions: dict[str, Any] = {}

    @classmethod
    def recognises(cls, probe: Probe) -> bool:
        names = probe.hdf5_group("data") if "data" in probe.hdf5_names else None
        return names == [] or any(re.fullmatch("demo_[0-9]+", name) for name in names or ())

    def listing(self) -> Listing:
        self._names = self.store.numbered("data", "demo_", warn_of_others=True)
        shared = _parsed(self.shared_attributes("data", _BULKY_ATTRIBUTES))
        self._filters = self._read_filters()
        env_args = as_dict(shared.get("env_args"))
        env_id = env_args.get("env_name") or shared.get("env_name") or shared.get("env")
        fps = as_dict(env_args.get("env_kwargs")).get("control_freq")
        self._conventions = _conventions(self.shared_attributes("", _BULKY_ATTRIBUTES), env_args)
        self.info = shared | self._conventions
        self.info |= {"env_id": env_id, "fps": fps, "splits": list(self._filters)}
        task = _text(as_dict(shared.get("problem_info")).get("language_instruction"))
        return Listing([self._entry(name, task) for name in self._names], self.info)

    def contents(self, entry: Entry, wants: Wants) -> Contents:
        if entry.where is not None:
            raise FormatError(entry.where)
        length, arrays = self.episode_arrays(f"data/{entry.name}", _RENAMES, wants)
        return Contents(length, as_leaves(arrays))

    def in_split(self, name: str, listed: Listing) -> Sequence[Entry]:
        entries = super().in_split(name, listed)
        if not self._filters[name]:
            raise SelectionError(
                f"{self.path}: the filter key {name!r} is empty. Choose another of "
                f"{listing(self._filters)}, or split with `episodes.split`."
            )
        if absent := sorted(self._filters[name] - set(self._names)):
            warn(
                f"{self.path}: the filter key {name!r} names {len(absent)} demo(s) that the "
                f"file lacks: {listing(absent)}. Going on with the others."
            )
        return entries

    def advice_without_obs(self) -> str | None:
        # Other recorders borrow this layout, and the script can only replay robosuite's states.
        has_states = False
        with contextlib.closing(self.store) as store, contextlib.suppress(FormatError):
            has_states = "states" in (store.names(f"data/{self._names[0]}") or ())
        if not has_states or "quaternion_order" in self._conventions:
            return None
        return (
            "Extract them from the simulator states with robomimic, then load the new file:\n"
            "  python robomimic/scripts/dataset_states_to_obs.py "
            f"--dataset {shlex.quote(self.path)} --output_name low_dim.hdf5 --done_mode 2"
        )

    def _read_filters(self) -> dict[str, set[str]]:
        if self.store.names("mask") is None:
            return {}
        try:
            return {
                # An empty list is stored as floats.
                name: set(array.load().ravel()) if array.dtype == TEXT else set()
                for name, array in as_leaves(self.store.arrays("mask", {}, lambda _: True)).items()
                if isinstance(array, StoredArray)
            }
        except FormatError as error:
            raise error.within(self.path) from error.__cause__

    def _entry(self, name: str, shared_task: str | None) -> Entry:
        splits = tuple(key for key, names in self._filters.items() if name in names)
        try:
            stored = _parsed(self.store.attributes(f"data/{name}", _BULKY_ATTRIBUTES))
        except FormatError as error:  # Raised by `contents`, so that it costs this demo only.
            return Entry(name, self.path, {"splits": splits}, where=str(error))
        meta = {"env_id": self.info["env_id"]} | as_dict(stored.get("ep_meta")) | stored
        instructions = (_text(meta.get(key)) for key in ("lang", "language_instruction", "task"))
        known = {
            "success": as_bool(stored.get("success")),
            "task": next(filter(None, instructions), shared_task),
            "seed": as_int(meta.get("seed")),
            "splits": splits,
        }
        return Entry(name, self.path, meta | self._conventions | known)


def _conventions(root: dict[str, Any], env_args: dict[str, Any]) -> dict[str, Any]:
    """`format_version`, and the order of quaternions that it stands for in Isaac Lab's files."""
    version = root.get("format_version")
    # Isaac Lab declares robomimic's type for Gym. robomimic's own Gym files have `env_kwargs`.
    is_isaac_lab = env_args.get("type") == _GYM and (
        version is not None
        or "env_kwargs" not in env_args
        or str(env_args.get("env_name")).startswith("Isaac")
    )
    if not is_isaac_lab:
        return {} if version is None else {"format_version": version}
    number = 0 if version is None else as_int(version)
    order = None if number is None else "xyzw" if number >= 1 else "wxyz"
    return {"format_version": version, "quaternion_order": order}


def _parsed(attributes: dict[str, Any]) -> dict[str, Any]:
    """With each attribute that holds a JSON object as that object."""
    objects = {key: embedded_json(value) for key, value in attributes.items()}
    return attributes | {key: value for key, value in objects.items() if value is not None}


def _text(value: Any) -> str | None:
    if isinstance(value, list) and all(isinstance(part, str) for part in value):
        value = " ".join(value)
    if not isinstance(value, str):
        return None
    # LIBERO keeps the quotes of its task files around some instructions.
    quoted = len(value) > 1 and value[0] == value[-1] == '"' and value.count('"') == 2
    return (value[1:-1] if quoted else value) or None
