"""Diffusion Policy and UMI: zarr arrays under `data`, cut into episodes by `meta/episode_ends`.

Diffusion Policy's real-robot recorder keeps its cameras apart, in `videos/EPISODE/CAMERA.mp4`. Such
a video begins with its episode, and usually has several frames for each step. A step gets the frame
that is shown at its `timestamp`, counted from the episode's first.
"""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxtraj._arrays.array import TEXT, Array, Arrays, Unreadable
from jaxtraj._base.errors import FormatError, Unsupported, warn
from jaxtraj._base.loose_values import as_rate
from jaxtraj._base.paths import Wants, covers, root, under
from jaxtraj._containers.video.arrays import Clip, VideoArray, VideoFile
from jaxtraj._containers.video.surplus import Surplus
from jaxtraj._containers.zarr.arrays import UnreadableText
from jaxtraj._containers.zarr.hierarchy import EmptyArray, Fill, Hierarchy, MissingChunk, ZarrArray
from jaxtraj._containers.zarr.store import ZipStore
from jaxtraj._episodes.kinds import names_a_label, names_an_action, names_the_future, outcome_named
from jaxtraj._formats.reader import (
    Contents,
    Entry,
    Listing,
    Probe,
    Reader,
    ReadOptions,
    note_kept_out,
    with_standard_keys,
)
from jaxtraj._io.files import File
from jaxtraj._io.locations import Location

_ENDS = "meta/episode_ends"
_MAX_EPISODES = 1_000_000
# Which missing chunks are filled in unasked. In a folder, nothing tells an arm at rest from a lost
# chunk, and zeros would be wrong labels or inputs. Rewards and flags are mostly zero by nature.
_FILL_ACTION = Fill.UNUSED | Fill.ARCHIVED_AT_REST
_FILL_OTHER = _FILL_ACTION | Fill.ARCHIVED
_FILL_FLAG = _FILL_OTHER | Fill.AT_REST
_FILL_REWARD = _FILL_OTHER | Fill.SPARSE | Fill.ARCHIVED_EMPTY
_VIDEOS = "obs/videos"

# The recorder stops its cameras a little after the last step.
_SPARE_STEPS = 4


class ReplayBufferReader(Reader):
    format = "zarr"
    option_names = ("fill_missing", "videos", "surplus_frames")

    def __init__(self, location: Location, options: ReadOptions) -> None:
        super().__init__(location, options)
        if not isinstance(videos := options.options.get("videos", False), bool):
            raise TypeError(f"The option 'videos' must be True or False, not {videos!r}.")
        self._to_fill = _patterns(options.options.get("fill_missing", False))
        self._names: dict[str, str] = {}  # By path: the name under `data`.
        self._gapped: dict[Wants, list[str]] = {}
        self._videos: RecordedVideos | None = None
        self._zarr = Hierarchy(location, roots=("data", "meta"), stream=not options.checks_ahead)
        self._arrays: dict[str, ZarrArray | Unreadable] = {}
        self._ends_files: tuple[File, ...] = ()
        self._total = 0
        self._stored_rows: set[int] = set()  # How many rows a sound array may have.

    @classmethod
    def recognises(cls, probe: Probe) -> bool:
        if probe.is_folder:
            is_group = probe.has("data/.zgroup") or probe.has("data/zarr.json")
            return is_group or (probe.location / _ENDS).is_folder()
        if not probe.head.startswith(b"PK\x03\x04"):
            return False
        if probe.path.lower().endswith(".zarr.zip"):
            return True
        # Not one that wraps a folder: such a download often lies beside its unpacked copy.
        try:
            return "episode_ends" in ZipStore(probe.location.file()).folders("meta")
        except FormatError:
            return probe.head[30:].startswith((b".zgroup", b"zarr.json"))

    def listing(self) -> Listing:
        ends = self._read_ends()
        self._total = ends[-1] if ends else 0
        try:
            stored, others = self._zarr.arrays("data"), self._zarr.arrays("meta")
        except FormatError as error:
            raise error.within(self.path) from None
        if ends and not stored:
            raise FormatError("it has no array under `data`. Download it again.", file=self.path)
        for name, array in stored.items():
            path = _path_of(name)
            path = f"stored_{name}" if path in self._arrays else path
            self._arrays[path], self._names[path] = array, name
        kept_out = {
            f"obs/{name}": path
            for path, name in self._names.items()
            if root(path) not in ("obs", "action", "reward")
        }
        note_kept_out(self, kept_out, "labels or future states")
        self._set_aside_constants(len(ends))
        for path, array in self._arrays.items():
            if root(path) == "action" and isinstance(array, Unsupported):
                self._arrays[path] = FormatError(str(array))  # A load cannot do without it.
        self._check_rows()
        options = self.options.options
        if options.get("videos", "surplus_frames" in options) and ends:
            self._open_videos()
        else:
            self._mention_videos()
        columns = self._episode_columns(others, len(ends))
        entries = [
            Entry(f"episode_{number}", self.path, _meta(columns, number), locator=(number, *span))
            for number, span in enumerate(zip([0, *ends], ends))
        ]
        info: dict[str, Any] = self._zarr.attributes() | {"splits": []}
        info["fps"] = as_rate(info.get("fps"))
        cameras = [] if self._videos is None else list(self._videos.paths)
        return Listing(entries, info, may_be_empty=True, cameras=cameras, terminal_roots=())

    def contents(self, entry: Entry, wants: Wants) -> Contents:
        number, start, stop = entry.locator
        arrays: Arrays = {}
        for path, array in self._arrays.items():
            if not isinstance(array, ZarrArray):
                arrays[path] = array
            elif wants(path):
                arrays[path] = self._rows(path, array, start, stop, wants)
                if array.filled:
                    self.notice("filled_chunks", self._filled(array, path), key=path)
        if self._videos is not None:
            for path in filter(wants, self._videos.paths):
                arrays[path] = self._videos.camera(path, number, start, stop)
        return Contents(stop - start, arrays)

    def _rows(
        self, path: str, array: ZarrArray, start: int, stop: int, wants: Wants
    ) -> Array | Unreadable:
        try:
            if array.dtype == TEXT and array.shape[0] not in self._stored_rows:
                raise self._wrong_rows(array)
            if stop > array.shape[0]:
                raise FormatError(
                    f"`{_ENDS}` puts the episode at rows {start} to {stop}, but the array has only "
                    f"{array.shape[0]}. Download the dataset again, or use on_error='skip'."
                )
            return array.rows(start, stop, self._fill(path, array), self._ends_files)
        except FormatError as error:
            message, is_empty = str(error), isinstance(error, EmptyArray)
            # An array that is never set, such as `truncated`, is too common to stop a load for.
            is_left_out = is_empty and root(path) not in ("action", "actions")
            if isinstance(error, MissingChunk):
                others = () if is_left_out else self._with_gaps(wants)
                message += f" {self._how_to_fill([path, *others])}"
            if array.dtype == TEXT:
                return UnreadableText((stop - start, *array.shape[1:]), (array.file,), message)
            if is_left_out and root(path) == "reward" and self.options.chooses(path):
                self.corrected(f"left out {path!r}, which has no chunk", self._filling([path]))
            return Unsupported(message) if is_left_out else FormatError(message)

    def _fill(self, path: str, array: ZarrArray) -> Fill:
        name = self._names.get(path, path)
        if self._to_fill:
            renamed = [new for new, old in self.options.rename.items() if old == path]
            spellings = (path, name, f"data/{name}", *renamed)
            if any(covers(pattern, own) for pattern in self._to_fill for own in spellings):
                return Fill.ALWAYS
        if array.dtype == TEXT or path == _ENDS:
            return Fill.NEVER
        if path not in self._names:  # Of `meta`, where unknown is better than wrong.
            return _FILL_OTHER
        if root(path) != "obs" and names_an_action(path):
            return _FILL_ACTION
        if (outcome := outcome_named(name)) == "reward":
            return _FILL_REWARD
        return _FILL_FLAG if outcome or array.holds_flags else _FILL_OTHER

    def _with_gaps(self, wants: Wants) -> list[str]:
        """The wanted arrays that a gap would refuse, so that one error can name them all."""
        if wants not in self._gapped:
            self._gapped[wants] = [
                path
                for path, array in self._arrays.items()
                if isinstance(array, ZarrArray) and array.dtype != TEXT and wants(path)
                if array.has_gap(self._total, self._fill(path, array))
            ]
        return self._gapped[wants]

    def _filling(self, paths: list[str]) -> str:
        options = {**self.options.options, "fill_missing": [*dict.fromkeys(self._to_fill + paths)]}
        return f"options={options}"

    def _how_to_fill(self, paths: list[str]) -> str:
        return f"If that is the cause, pass {self._filling(paths)}."

    def _filled(self, array: ZarrArray, path: str) -> str:
        return (
            f"it lacks chunks such as {array.filled!r}, filled in here. {array.why_absent} "
            f"{self._how_to_fill([path])} Otherwise the dataset is incomplete; fetch it again."
        )

    def _read_ends(self) -> list[int]:
        try:
            if (array := self._zarr.array(_ENDS)) is None:
                raise FormatError(
                    "it is missing. A replay buffer marks its episodes with it; download the "
                    "dataset again, or pass other zarr data to `jaxtraj.from_steps`."
                )
            shape, dtype = array.shape, array.dtype
            if len(shape) != 1 or dtype.kind not in "iu" or shape[0] > _MAX_EPISODES:
                raise FormatError(
                    f"expected one integer for each of at most {_MAX_EPISODES:,} episodes, found "
                    f"{dtype} of shape {shape}. Write it again."
                )
            stored = array.rows(0, shape[0], self._fill(_ENDS, array))
            ends, self._ends_files = stored.load().tolist(), stored.files
            for number, (start, stop) in enumerate(zip([0, *ends], ends)):
                if stop < start:
                    raise FormatError(
                        f"episode {number} would end at row {stop}, before its start at {start}. "
                        "It should hold the running total of the lengths; write it again."
                    )
        except FormatError as error:
            remedy = f" {self._how_to_fill([_ENDS])}" if isinstance(error, MissingChunk) else ""
            raise FormatError(f"{error}{remedy}", file=self.path, key=_ENDS) from error
        return ends

    def _set_aside_constants(self, episodes: int) -> None:
        """Tells arrays such as a calibration, with no row for each step, from those cut short.

        A recorder that is killed leaves its arrays about as long as each other.
        """
        arrays = {p: a for p, a in self._arrays.items() if isinstance(a, ZarrArray)}
        counts = [array.shape[0] for array in arrays.values() if array.shape]
        steps = min(counts, key=lambda count: abs(count - self._total), default=0)
        for path, array in arrays.items():
            rows = array.shape[0] if array.shape else None
            if rows is None or (
                rows != steps
                and (rows == episodes or not steps / 2 <= rows <= 2 * steps)
                and root(path) not in ("action", "reward")
                and array.dtype != TEXT
            ):
                self._arrays[path] = Unsupported(
                    f"its shape {array.shape} has no row for each of the {self._total} steps."
                )

    def _check_rows(self) -> None:
        arrays = {
            path: array
            for path, array in self._arrays.items()
            if isinstance(array, ZarrArray) and array.dtype != TEXT
        }
        counts = {array.shape[0] for array in arrays.values()}
        if len(counts) > 1:
            for path, array in arrays.items():
                if array.shape[0] != self._total:
                    self._arrays[path] = self._wrong_rows(array)
        elif self._total and (count := max(counts, default=0)) > self._total:
            warn(
                f"{self.path}: the arrays have {count} rows, but `{_ENDS}` ends at {self._total}. "
                "The rest is taken for an unfinished episode, and left out."
            )
        self._stored_rows = {self._total, *(counts if len(counts) == 1 else ())}

    def _wrong_rows(self, array: ZarrArray) -> FormatError:
        return FormatError(
            f"it has {array.shape[0]} rows, but `{_ENDS}` ends at {self._total}. Its recorder may "
            "have been killed. Leave the key out with `exclude`, or resize the array."
        )

    def _open_videos(self) -> None:
        times: object = self._arrays.get("obs/timestamp")
        if isinstance(times, ZarrArray):
            times = self._rows("obs/timestamp", times, 0, self._total, lambda path: True)
        try:
            self._videos = RecordedVideos(
                self.location.parent / "videos", times, self._total, self.options.options
            )
        except FormatError as error:
            raise error.within(self.path) from None
        if taken := self._videos.paths.keys() & self._arrays.keys():
            raise FormatError(
                f"it holds {min(taken)!r} already. Leave out the option 'videos'.", file=self.path
            )

    def _mention_videos(self) -> None:
        """Diffusion Policy's real-robot recorder keeps its cameras in `videos/EPISODE/N.mp4`."""
        folder = self.location.parent / "videos"
        is_taken = any(path == _VIDEOS or under(path, _VIDEOS) for path in self._arrays)
        if self.location.name == "replay_buffer.zarr" and not is_taken and folder.glob("0/*.mp4"):
            remedy = "Without `data/timestamp`, nothing tells which frame is which step's."
            if "obs/timestamp" in self._arrays:
                options = {**self.options.options, "videos": True}
                remedy = f"To read them as `obs/camera_0` and so on, load with options={options}."
            self._arrays[_VIDEOS] = Unsupported(
                f"the videos in {folder.path} are passed over. {remedy}"
            )

    def _episode_columns(
        self, arrays: dict[str, ZarrArray | Unreadable], count: int
    ) -> dict[str, list[Any]]:
        """The other arrays of `meta` that have one value for each episode."""
        columns, unreadable = {}, []
        for name, array in arrays.items():
            if name != "episode_ends" and isinstance(array, ZarrArray) and array.shape == (count,):
                path = f"meta/{name}"
                try:
                    columns[name] = array.rows(0, count, self._fill(path, array)).load().tolist()
                except MissingChunk as error:
                    unreadable.append(f"{path}: {error} {self._how_to_fill([path])}")
                except FormatError as error:
                    unreadable.append(f"{path}: {error}")
                if name in columns and array.filled:
                    self.notice("filled_meta", self._filled(array, path))
        if unreadable:
            warn(f"{self.path}: left out of each episode's meta: {' '.join(unreadable)}")
        return columns


def _patterns(value: Any) -> list[str]:
    """The option `fill_missing`, as the paths that it reaches."""
    if isinstance(value, bool):
        return ["*"] if value else []
    patterns = list(value) if isinstance(value, list | tuple) else [value]
    if not all(isinstance(pattern, str) for pattern in patterns):
        raise TypeError(
            f"The option 'fill_missing' must be True or False, or paths, not {value!r}."
        )
    return patterns


def _path_of(name: str) -> str:
    """An array is an observation, unless its name says that a policy cannot have it."""
    top = root(name)
    if top == "next_obs":  # It mirrors `data/obs`, which is `obs/obs`.
        return f"next_obs/obs{name.removeprefix(top)}"
    if top in ("action", "reward"):
        return name
    if not (names_a_label(name) or names_the_future(name)):
        return f"obs/{name}"
    return name.replace("/", "_", 1) if top == "obs" else name


def _meta(columns: dict[str, list[Any]], number: int) -> dict[str, Any]:
    return with_standard_keys({name: values[number] for name, values in columns.items()})


class RecordedVideos:
    """One folder of them.

    Attributes:
        paths: The file name of each camera, by its path in the tree.
    """

    def __init__(
        self, folder: Location, timestamps: object, total: int, options: Mapping[str, Any]
    ) -> None:
        self._folder, self._surplus = folder, Surplus.of(options, _SPARE_STEPS)
        names = {video.name for video in folder.glob("*/*.mp4")}
        numbers = sorted(int(name[:-4]) for name in names if re.fullmatch(r"\d+\.mp4", name))
        self.paths = {f"obs/camera_{number}": f"{number}.mp4" for number in numbers}
        if not self.paths:
            raise FormatError(
                f"the option 'videos' needs files such as {(folder / '0/0.mp4').path}, and there "
                "are none. Download them, or leave out the option."
            )
        if not (isinstance(timestamps, Array) and timestamps.shape == (total,)):
            raise FormatError(
                "the option 'videos' needs `data/timestamp`, with a time for each step, to tell "
                "which frame is which step's."
            )
        self._times, self._files = timestamps.load().astype(np.float64), timestamps.files
        gaps = np.diff(self._times)
        self._fps = 1 / float(np.median(gaps[gaps > 0])) if (gaps > 0).any() else 1.0
        self._sizes: dict[str, tuple[int, int]] = {}

    def camera(self, path: str, episode: int, start: int, stop: int) -> Array | Unreadable:
        """Only each camera's first video is opened here, for the size of its frames."""
        try:
            file = (self._folder / f"{episode}/{self.paths[path]}").file()
            video = VideoFile(file, self._surplus)
            if path not in self._sizes:
                self._sizes[path] = video.index.coding.size
        except (FormatError, ImportError) as error:
            return error
        times = self._times[start:stop]
        clip = Clip(0.0, None, self._fps, times - times[:1])
        shape = (stop - start, *self._sizes[path], 3)
        return VideoArray(shape, (video.file, *self._files), video, clip)
