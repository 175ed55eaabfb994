"""The folder `meta`, and the record that all of it follows from.

LeRobot's own recorder keeps its tables open until the end, so a kill loses them. Here an episode
has a table and videos of its own, and belongs to the dataset once the list of episodes has been
replaced by one that names it. That same file carries the manifest in its Parquet metadata, so the
two never disagree, and `info.json` and `stats.json` can be made again from it at any time.
"""

import dataclasses
import json
import math
from collections.abc import Mapping, Sequence
from typing import Any, BinaryIO

import numpy as np

from jaxtraj._arrays.array import TEXT
from jaxtraj._base.errors import FormatError
from jaxtraj._base.lazy import cached_property
from jaxtraj._containers.arrow.table import open_table
from jaxtraj._containers.arrow.values import arrow
from jaxtraj._formats.saved.manifest import Spec
from jaxtraj._io.locations import Location
from jaxtraj._write.episodes import Specs
from jaxtraj._write.lerobot.features import ExportedFeature, features_of
from jaxtraj._write.lerobot.meta import SOURCE_SPLITS, TYPES, Splits
from jaxtraj._write.lerobot.statistics import Statistics, merged, of_pixels, pixel_histogram

VERSION = 1
FILES_PER_CHUNK = 1000
# The last part of the list is written again for each episode.
EPISODES_PER_LIST = 50

_NUMBERED = "chunk-{chunk_index:03d}/file-{file_index:03d}"
TABLE = f"data/{_NUMBERED}.parquet"
VIDEO = f"videos/{{video_key}}/{_NUMBERED}.mp4"
LIST = f"meta/episodes/{_NUMBERED}.parquet"
INFO, STATS, TASKS = "meta/info.json", "meta/stats.json", "meta/tasks.parquet"
_KEY = b"jaxtraj"
# LeRobot reads the tasks with pandas, and takes their texts from the index.
_TASKS_AS_PANDAS = {
    "index_columns": ["task"],
    "columns": [
        {"name": name, "field_name": name, "pandas_type": kind, "numpy_type": dtype}
        | {"metadata": None}  # type: ignore[dict-item]
        for name, kind, dtype in [("task_index", "int64", "int64"), ("task", "unicode", "object")]
    ],
}


def position(number: int) -> dict[str, int]:
    return dict(zip(("chunk_index", "file_index"), divmod(number, FILES_PER_CHUNK)))


def numbered(template: str, number: int, video_key: str | None = None) -> str:
    return template.format(video_key=video_key, **position(number))


@dataclasses.dataclass(frozen=True)
class ExportManifest:
    """What the episodes so far add up to. It is stored as JSON, field by field.

    Attributes:
        leaves: The shape and dtype at each path.
        declared: `features` of `info.json`.
        meta_kinds: The list's columns of metadata.
        moments: Of each column, with `count` in steps.
        pixels: The counts of each video's histogram, of the frames before they were encoded.
        skipped: How many numbers no file has, since `save` skipped those episodes.
    """

    fps: float
    robot_type: str | None
    leaves: dict[str, Any]
    declared: dict[str, Any]
    episodes: int = 0
    steps: int = 0
    meta_kinds: dict[str, str] = dataclasses.field(default_factory=dict)
    moments: dict[str, Any] = dataclasses.field(default_factory=dict)
    pixels: dict[str, Any] = dataclasses.field(default_factory=dict)
    version: int = VERSION
    skipped: int = 0

    @property
    def next_file(self) -> int:
        return self.episodes + self.skipped

    @cached_property
    def specs(self) -> Specs:
        return {
            path: Spec(tuple(shape), TEXT if dtype == "text" else np.dtype(dtype), False)
            for path, (shape, dtype) in self.leaves.items()
        }

    @cached_property
    def features(self) -> list[ExportedFeature]:
        videos = [name for name, own in self.declared.items() if own["dtype"] == "video"]
        return features_of(self.specs, videos)

    @property
    def videos(self) -> list[ExportedFeature]:
        return [feature for feature in self.features if feature.is_video]

    def after(
        self,
        steps: int,
        meta_kinds: dict[str, str],
        statistics: Mapping[str, Statistics],
        pixels: Mapping[str, np.ndarray],
    ) -> "ExportManifest":
        """With one more episode."""
        moments = {}
        for name in (f.name for f in self.features if not (f.is_video or f.is_text)):
            total = merged(self.moments.get(name), statistics[name])
            moments[name] = {key: values.tolist() for key, values in total.items()}
        return dataclasses.replace(
            self,
            episodes=self.episodes + 1,
            steps=self.steps + steps,
            meta_kinds=meta_kinds,
            moments=moments,
            pixels={
                name: (own + self.pixels.get(name, 0)).tolist() for name, own in pixels.items()
            },
        )

    def record(
        self, length: int, tasks: Sequence[str], statistics: Mapping[str, Statistics]
    ) -> dict[str, Any]:
        """The next episode's row in the list, without its metadata."""
        number = self.episodes
        row: dict[str, Any] = {"episode_index": number, "tasks": list(tasks), "length": length}
        row |= {f"data/{key}": value for key, value in position(self.next_file).items()}
        row |= {"dataset_from_index": self.steps, "dataset_to_index": self.steps + length}
        clip = position(self.next_file) | {"from_timestamp": 0.0, "to_timestamp": length / self.fps}
        row |= {f"videos/{f.name}/{key}": value for f in self.videos for key, value in clip.items()}
        for name in filter(statistics.__contains__, self.declared):
            row |= {f"stats/{name}/{key}": own.tolist() for key, own in statistics[name].items()}
        own_list = position(number // EPISODES_PER_LIST)
        return row | {f"meta/episodes/{key}": value for key, value in own_list.items()}

    def write_info(self, stream: BinaryIO, tasks: int) -> None:
        info = {
            "codebase_version": "v3.0",
            "robot_type": self.robot_type,
            "total_episodes": self.episodes,
            "total_frames": self.steps,
            "total_tasks": tasks,
            "chunks_size": FILES_PER_CHUNK,
            "data_files_size_in_mb": 100,
            "video_files_size_in_mb": 200,
            "fps": self.fps,
            "splits": {"train": f"0:{self.episodes}"},
            "data_path": TABLE,
            "video_path": VIDEO if self.videos else None,
            "features": self.declared,
        }
        stream.write(json.dumps(info, indent=4).encode())

    def write_stats(self, stream: BinaryIO, quantiles: Mapping[str, Statistics]) -> None:
        found = {name: own | quantiles.get(name, {}) for name, own in self.moments.items()}
        for name, counts in self.pixels.items():
            found[name] = of_pixels(pixel_histogram(counts)) | {"count": [self.steps]}
        stream.write(json.dumps(found, default=np.ndarray.tolist).encode())

    def write_list(self, stream: BinaryIO, rows: Any) -> None:
        """`rows` are an Arrow table from `with_meta_columns`."""
        fields = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        if not self.skipped:  # A release that does not know of it refuses to append.
            del fields["skipped"]
        rows = rows.replace_schema_metadata({_KEY: json.dumps(fields)})
        _parquet().write_table(rows, stream, use_dictionary=False, write_statistics=False)

    def with_meta_columns(self, rows: Any, own: Sequence[str]) -> Any:
        """A part of the list with the columns `own`, then all those of metadata."""
        pa, found = arrow("lerobot"), set(rows.column_names)
        result = rows.select(own)
        for name, kind in self.meta_kinds.items():
            dtype = pa.type_for_alias(TYPES[kind])
            values = rows[name].cast(dtype) if name in found else pa.nulls(len(rows), dtype)
            result = result.append_column(name, values)
        return result


def read_list(folder: Location, number: int) -> Any:
    with (folder / numbered(LIST, number)).file().stream() as stream:
        return _parquet().ParquetFile(stream).read(use_threads=False)


def read_manifest(folder: Location) -> ExportManifest | None:
    """`None` if there is no episode yet. Raises `FormatError` if it is not all of our writing."""
    if not (lists := (folder / "meta/episodes").glob("*/*.parquet")):
        return None
    with open_table(lists[-1].file(), "lerobot") as table:
        stored = (table.footer.metadata or {}).get(_KEY)  # type: ignore[attr-defined]
    try:
        manifest = ExportManifest(**json.loads(stored or ""))
        last = folder / numbered(LIST, (manifest.episodes - 1) // EPISODES_PER_LIST)
        if manifest.version == VERSION and last.path == lists[-1].path:
            return manifest
    except (TypeError, ValueError):
        pass
    raise FormatError(
        "another program, or a later jaxtraj, has changed this dataset since it was saved, so "
        "nothing can be appended. Load it, and `save` it to another folder first.",
        file=folder.path,
    )


def read_splits(folder: Location, manifest: ExportManifest) -> set[Splits]:
    """The distinct splits of the episodes."""
    if SOURCE_SPLITS not in manifest.meta_kinds:
        return {()}
    texts = set()
    for part in range(math.ceil(manifest.episodes / EPISODES_PER_LIST)):
        with open_table((folder / numbered(LIST, part)).file(), "lerobot") as table:
            if SOURCE_SPLITS in table.schema.names:
                texts.update(table.read([SOURCE_SPLITS])[SOURCE_SPLITS].to_pylist())
            else:
                texts.add(None)
    return {tuple(json.loads(text or "[]")) for text in texts}


def write_tasks(stream: BinaryIO, tasks: Sequence[str]) -> None:
    table = arrow("lerobot").table({"task_index": np.arange(len(tasks)), "task": list(tasks)})
    table = table.replace_schema_metadata({"pandas": json.dumps(_TASKS_AS_PANDAS)})
    _parquet().write_table(table, stream)


def read_tasks(folder: Location) -> list[str]:
    with open_table((folder / TASKS).file(), "lerobot") as table:
        return list(table.read(["task"])["task"].to_pylist())


def _parquet() -> Any:
    return arrow("lerobot", "pyarrow.parquet")
