"""ManiSkill 2 and 3: a group `traj_N` for each episode, and a JSON file of the same stem."""

import collections
import os
import re
import shlex
from typing import Any

import numpy as np

from jaxtraj._arrays.array import Array
from jaxtraj._base.errors import FormatError, listing, warn
from jaxtraj._base.loose_values import as_bool, as_dict, as_int
from jaxtraj._base.paths import Wants
from jaxtraj._formats.hdf5_reader import HDF5Reader, as_leaves
from jaxtraj._formats.reader import Contents, Entry, Listing, Probe, ReadOptions
from jaxtraj._io.files import File
from jaxtraj._io.locations import Location
from jaxtraj._io.metadata import read_json

_RENAMES = {"actions": "action", "rewards": "reward", "env_init_state": None}


class ManiSkillReader(HDF5Reader):
    format = "maniskill"
    opt_in = ("env_states",)

    def __init__(self, location: Location, options: ReadOptions) -> None:
        super().__init__(location, options)
        self._sidecar: str | None = None
        self._warned_of_lengths = False

    @classmethod
    def recognises(cls, probe: Probe) -> bool:
        return any(re.fullmatch(r"traj_[0-9]+", name) for name in probe.hdf5_names)

    def listing(self) -> Listing:
        names = self.episode_names("", "traj_")
        sidecar: dict[str, Any] = {}
        records = {}
        if (file := _find_sidecar(self.location)) is not None:
            self._sidecar, sidecar = file.path, read_json(file)
            records = self._records(sidecar.pop("episodes", None), names)
        env_info = as_dict(sidecar.get("env_info"))
        self.info = sidecar | {"env_id": env_info.get("env_id"), "splits": []}
        entries = [self.entry(name, self._meta(records.get(name, {}))) for name in names]
        return Listing(
            entries,
            self.info,
            opt_in=self.opt_in,
            only_per_step=False,
            terminal_roots=("obs", "env_states"),
            advice_without_obs=self._advice_without_obs(),
        )

    def contents(self, entry: Entry, wants: Wants) -> Contents:
        length, arrays = self.episode_arrays(entry.name, _RENAMES, wants)
        meta = entry.meta
        if (listed := as_int(meta.get("elapsed_steps"))) not in (None, length):
            self._warn_of_length(entry, listed, length)
            meta = self._meta({})
        if meta["success"] is None and length:
            flags = arrays.get("success") or self.store.arrays(
                entry.name, {}, lambda path: path == "success"
            ).get("success")
            if isinstance(flags, Array) and flags.shape in ((length,), (length, 1)):
                meta = meta | {"success": as_bool(np.ravel(flags.load()).item(-1))}
        return Contents(length, as_leaves(arrays), meta)

    def _advice_without_obs(self) -> str:
        return (
            "Add them by replaying the demonstrations in ManiSkill, then load the new file:\n"
            "  python -m mani_skill.trajectory.replay_trajectory "
            f"--traj-path {shlex.quote(self.path)} --use-first-env-state -o state --save-traj\n"
            "For images, use `-o rgb` or `-o rgbd`."
        )

    def _records(self, listed: Any, names: list[str]) -> dict[str, dict[str, Any]]:
        """The sidecar's record for each episode, matched by id and never by position."""
        if not isinstance(listed, list | None):
            raise FormatError(
                f"'episodes' should be a list, not {type(listed).__name__}. "
                "Repair the file, or remove it to load without it.",
                file=self._sidecar,
            )
        ids = [as_int(as_dict(record).get("episode_id")) for record in listed or []]
        counts = collections.Counter(ids)
        records = {
            f"traj_{number}": record
            for number, record in zip(ids, listed or [])
            if number is not None and counts[number] == 1
        }
        unlisted = [name for name in names if name not in records]
        if unlisted or len(ids) != len(names):
            warn(
                f"{self._sidecar} lists {len(ids)} episodes, and {self.path} holds {len(names)}. "
                f"Listed but absent: {listing(sorted(records.keys() - set(names)))}. Without a "
                f"record of their own, so that success is their last step's: {listing(unlisted)}."
            )
        return records

    def _meta(self, record: dict[str, Any]) -> dict[str, Any]:
        success = as_bool(record.get("success"))
        if success is None:
            success = as_bool(as_dict(record.get("info")).get("success"))
        seed = as_int(record.get("episode_seed"))
        if seed is None:
            seed = as_int(as_dict(record.get("reset_kwargs")).get("seed"))
        task = record.get("task") if isinstance(record.get("task"), str) else None
        known = {"success": success, "seed": seed, "task": task, "splits": ()}
        numbers = {k: as_int(record[k]) for k in ("episode_id", "elapsed_steps") if k in record}
        return {"env_id": self.info["env_id"]} | record | known | numbers

    def _warn_of_length(self, entry: Entry, listed: int | None, length: int) -> None:
        if not self._warned_of_lengths:
            self._warned_of_lengths = True
            warn(
                f"{self._sidecar} gives {entry.name!r} {listed} steps, but it has {length} in "
                f"{self.path}. Such records may describe another recording, so they are "
                "ignored, and success is the last step's."
            )


def _find_sidecar(location: Location) -> File | None:
    """Beside the file, or beside what it links to."""
    for data in (location, location.resolved()):
        stem, own_suffix = os.path.splitext(data.name)
        for suffix in (".json", ".JSON") if own_suffix.lower() != ".json" else ():
            if (file := (data.parent / (stem + suffix)).find()) is not None:
                return file
    return None
