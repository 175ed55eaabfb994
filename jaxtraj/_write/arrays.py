"""The format `"arrays"`: a manifest, and an HDF5 file for each episode."""

import array
import dataclasses
import functools
import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import IO, Any

import numpy as np

from jaxtraj._arrays.chunked import MAX_DEPTH
from jaxtraj._arrays.frames import MIN_SIDE, is_coded
from jaxtraj._arrays.image_codec import require_decoders
from jaxtraj._base.errors import FormatError, listing, warn
from jaxtraj._base.paths import depth, reroot
from jaxtraj._base.segments import equal_runs
from jaxtraj._containers.hdf5.writing import HDF5Writer, new_hdf5
from jaxtraj._episodes.agreement import NAMES
from jaxtraj._episodes.mixture import DATASETS, part_names
from jaxtraj._formats.saved.manifest import (
    EPISODE_FILE,
    MANIFEST,
    MARKER,
    SUMMARY_FILE,
    VERSION,
    Manifest,
    episode_file,
    stored_dtype,
    stored_name,
    summary_file,
)
from jaxtraj._formats.saved.summary import (
    Summarised,
    checksums_of,
    decode_summary,
    encode_summary,
    summarise,
)
from jaxtraj._formats.saved.unfinished import WORK
from jaxtraj._io.atomic import AtomicFile, another_writer, is_temporary
from jaxtraj._io.disk import locked, scratch_file
from jaxtraj._io.locations import Location
from jaxtraj._write.episodes import BLOCK_BYTES, EpisodeToWrite, LeafRows
from jaxtraj._write.format import FormatWriter, WriteOptions, as_json, require_same
from jaxtraj._write.job import Claim, Parts, SaveLayout, WriteEpisode
from jaxtraj._write.jpeg import is_stored_as_jpeg, jpeg_files

# A summary takes one request, and is in memory whole.
SUMMARY_BYTES = 64 << 20
# These are about one call of `load`, not about the data.
_NOT_SAVED = ("format", "skipped", "notices", "corrections", "edits_digest")


class ArraysWriter(FormatWriter):
    """Each file is written under a hidden name, and gets its own only when it is whole and on disk.

    Giving it that name fails if another writer was quicker, and then the next number is tried. So
    the episodes are always numbered in the order in which readers get to see them.
    """

    format = "arrays"
    vital = MANIFEST

    def __init__(self, folder: Location, options: WriteOptions) -> None:
        super().__init__(folder, options)
        if options.jpeg is not None:
            require_decoders("images")
        self._manifest: Manifest | None = None
        self._number = 0
        self._is_first = True
        if options.append and self.holds_dataset(folder):
            self._join()

    @classmethod
    def holds_dataset(cls, folder: Location) -> bool:
        return (folder / MANIFEST).find() is not None

    @classmethod
    def foreign_files(cls, folder: Location) -> list[str]:
        Manifest.read((folder / MANIFEST).file())  # Anyone may have given a file that name.
        folders = set(folder.folder_names())
        return [
            name
            for name in folder.names()
            if name in folders
            or not (name == ".DS_Store" or is_temporary(name) or ArraysLayout.is_own(name))
        ]

    def require_match(self, episode: EpisodeToWrite) -> None:
        require_same({path: x.spec for path, x in self._arrays(episode).items()}, self.specs)
        _require_shallow(episode)
        implied = {*self._manifest.paths} - {*self._manifest.arrays} if self._manifest else ()
        if "task_id" in implied and episode.meta["task"] is None and not episode.is_padded:
            raise FormatError("the dataset has `task_id`, so give this episode a `task`.")

    def add(self, episode: EpisodeToWrite) -> None:
        """The first episode is written before the manifest, so that its failure leaves nothing.

        Another writer's manifest may have come meanwhile. The episode must then match that one.
        """
        manifest = None if self._manifest else _describe(episode, self.options).encode()
        arrays = self._arrays(episode)
        if self._is_first:
            _warn_unless_frames(arrays, self.options.jpeg)
        with AtomicFile(self.folder.path) as temporary:
            _write_file(temporary, episode, arrays, self.options.jpeg)
            if manifest is not None:
                self._begin(manifest)
                self.require_match(episode)
                if self._arrays(episode).keys() != arrays.keys():  # It now needs goals.
                    return self.add(episode)
            self._manifest_file.check()  # Or this might land in a dataset that has replaced ours.
            while not temporary.publish(episode_file(self._number)):
                self._number += 1
        self._number += 1
        self._is_first = False

    def _begin(self, manifest: bytes) -> None:
        with AtomicFile(self.folder.path) as temporary, locked(self.folder.path):
            self.require_free()
            temporary.stream.write(manifest)
            if not (temporary.publish(MANIFEST) or self.options.append):
                raise another_writer(self.folder.path)
        self._join()

    def _join(self) -> None:
        """Takes the folder's manifest, whoever wrote it."""
        self._manifest_file = (self.folder / MANIFEST).file()
        manifest = Manifest.read(self._manifest_file)
        if self.options.append and manifest.is_padded:
            raise ValueError(
                f"{self.folder.path} is a padded mixture, to which nothing can be appended. Write "
                "the new episodes to another path, and join the two with `concat`."
            )
        if self.options.fps not in (None, fps := manifest.info.get("fps")):
            raise ValueError(
                f"{self.folder.path} has fps={fps}, which appending cannot change to "
                f"{self.options.fps}. Leave out `fps`, or choose another path."
            )
        self.require_same_names(manifest.info.get(NAMES))
        matches = filter(None, map(EPISODE_FILE.fullmatch, self.folder.names()))
        self._number = max([manifest.numbered, *(int(match[1]) + 1 for match in matches)])
        self._manifest, self.specs = manifest, manifest.arrays

    def _arrays(self, episode: EpisodeToWrite) -> dict[str, LeafRows]:
        """What is stored. Where the others keep their goals apart, so must an appended episode."""
        arrays = _stored(episode)
        for path in self._manifest.goals if self._manifest else ():
            rows = arrays.get(reroot(path, "next_obs")) or arrays.get(reroot(path, "obs"))
            if path not in arrays and rows is not None:
                last = rows.first + (0 if rows.is_constant else rows.count - 1)
                arrays[path] = LeafRows(rows.column, last, episode.length, is_constant=True)
        return {path: arrays[path] for path in [*episode.leaves, *arrays] if path in arrays}


class ArraysLayout(SaveLayout):
    """An episode's file has its number among those that were to be saved."""

    last = mark = MANIFEST

    def __init__(self, options: WriteOptions, episodes: Callable[[], Iterable[EpisodeToWrite]]):
        if options.jpeg is not None:
            require_decoders("images")
        first = next(iter(episodes()))
        _require_shallow(first)
        self._jpeg, self._manifest = options.jpeg, _describe(first, options)
        _warn_unless_frames(_stored(first), options.jpeg)

    @staticmethod
    def is_own(name: str) -> bool:
        return name == MANIFEST or bool(
            EPISODE_FILE.fullmatch(name) or SUMMARY_FILE.fullmatch(name)
        )

    def description(self) -> str:
        return f"{self._jpeg} {self._manifest.encode().decode()}"

    def writing(self, number: int, episode: EpisodeToWrite) -> tuple[WriteEpisode, EpisodeToWrite]:
        return functools.partial(_save_episode, number, self._jpeg), episode

    @staticmethod
    def encode(written: Sequence[Summarised]) -> bytes:
        return encode_summary(written)

    def merge(self, claim: Claim, parts: Parts) -> None:
        summaries = 0
        own: set[str] = set()
        for episodes in _joined(parts):
            own.update(episode_file(episode.number) for episode in episodes)
            with claim.writing(summary_file(summaries)) as stream:
                stream.write(encode_summary(episodes))
            summaries += 1
        claim.require_none(lambda name: name not in own and bool(EPISODE_FILE.fullmatch(name)))
        gaps = sorted(parts.unreadable)
        manifest = dataclasses.replace(
            self._manifest,
            episodes=self._manifest.numbered - len(gaps),
            gaps=gaps,
            summaries=summaries,
            job=parts.digest,
        )
        with claim.writing(MANIFEST) as stream:
            stream.write(manifest.encode(parts.skipped))


def _joined(parts: Parts) -> Iterator[list[Summarised]]:
    held: list[Summarised] = []
    nbytes = 0
    for part in parts:
        held += decode_summary(part)
        if (nbytes := nbytes + len(part)) >= SUMMARY_BYTES:
            yield held
            held, nbytes = [], 0
    if held:
        yield held


def _save_episode(
    number: int, jpeg: int | None, claim: Claim, episode: EpisodeToWrite
) -> Summarised:
    name, destination = episode_file(number), claim.destination
    with destination.new_file(WORK) as file:
        _write_file(file, episode, _stored(episode), jpeg)
        with file.reading() as written:
            summary = summarise(number, written)._replace(known_as=checksums_of(written))
        if claim.publish(file, name) and (version := destination.version_of(name)):
            summary.known_as["version"] = version
    return summary


def _stored(episode: EpisodeToWrite) -> dict[str, LeafRows]:
    arrays = {path: rows for path, rows in episode.leaves.items() if not rows.is_implied}
    arrays = {**episode.goals, **arrays}
    return {path: arrays[path] for path in [*episode.leaves, *arrays] if path in arrays}


def _describe(episode: EpisodeToWrite, options: WriteOptions) -> Manifest:
    info = _saved_info(options.info) | ({"fps": options.fps} if options.fps else {})
    as_json("info", info)
    return Manifest(
        {path: rows.spec for path, rows in _stored(episode).items()},
        list(episode.leaves),
        list(episode.goals),
        list(episode.unknown_goals),
        list(options.tasks),
        info,
        options.episodes,
        episode.is_padded,
    )


def _require_shallow(episode: EpisodeToWrite) -> None:
    if too_deep := [path for path in episode.leaves if depth(path) >= MAX_DEPTH]:
        raise FormatError("it nests too deeply to be read again. Rename it.", key=too_deep[0])


def _is_picture(path: str, rows: LeafRows) -> bool:
    """Not labels, depths or a small grid of symbols, where one level off is another meaning."""
    shape, dtype, _ = rows.spec
    has_colour = dtype == np.uint8 and len(shape) >= 3 and shape[-1] == 3 and all(shape)
    return has_colour and min(shape[-3:-1]) >= MIN_SIDE and not is_coded(path)


def _warn_unless_frames(arrays: Mapping[str, LeafRows], jpeg: int | None) -> None:
    if jpeg and not any(map(_is_picture, arrays, arrays.values())):
        warn(
            f"`jpeg` changes nothing: none of {listing(arrays)} holds colour frames, which are "
            "uint8 of shape (height, width, 3)."
        )


def _write_file(
    file: AtomicFile, episode: EpisodeToWrite, arrays: Mapping[str, LeafRows], jpeg: int | None
) -> None:
    with new_hdf5(file, _attributes(episode, arrays)) as writer:
        for path, rows in arrays.items():
            if rows.width == 0 and rows.spec.full_width:
                continue
            try:
                _write(writer, path, rows, jpeg if _is_picture(path, rows) else None, file.folder)
            except FormatError as error:
                if error.key is not None:
                    raise
                raise error.within(None, episode.meta.get("name"), path) from error


def _write(file: HDF5Writer, path: str, rows: LeafRows, quality: int | None, folder: str) -> None:
    name, dtype = stored_name(path), stored_dtype(rows.dtype)
    if rows.is_constant:
        rows = dataclasses.replace(rows, count=1)
    if quality is None and not is_stored_as_jpeg(rows):
        blocks = (block.view(dtype) for block in rows.blocks())
        return file.write(name, (rows.count, *rows.shape), dtype, blocks)
    # A contiguous dataset must know its size before its first byte.
    with scratch_file(folder) as scratch:
        sizes = array.array("q", [0])
        sizes.extend(map(scratch.write, jpeg_files(rows, quality)))
        offsets = np.cumsum(sizes, dtype=np.int64)
        file.write(f"{name}/offsets", offsets.shape, offsets.dtype, [offsets])
        file.write(f"{name}/jpeg", (int(offsets[-1]),), dtype, _blocks_of(scratch))


def _blocks_of(stream: IO[bytes]) -> Iterator[np.ndarray]:
    stream.seek(0)
    while data := stream.read(BLOCK_BYTES // 8):
        yield np.frombuffer(data, np.uint8)


def _attributes(episode: EpisodeToWrite, arrays: Mapping[str, LeafRows]) -> dict[str, int | str]:
    meta = {**episode.meta, "splits": list(episode.meta["splits"])}
    attributes: dict[str, int | str] = {"length": episode.length, "meta": as_json("meta", meta)}
    attributes[MARKER] = VERSION
    if len(episode.tasks) > 1:
        attributes["tasks"] = json.dumps(episode.tasks)
    if episode.valid is not None:
        runs = equal_runs(episode.valid)
        if invalid := [(start, stop) for is_valid, start, stop in runs if not is_valid]:
            attributes["invalid"] = json.dumps(invalid)
    constant = [path for path, rows in arrays.items() if rows.is_constant]
    if constant:
        attributes["constant"] = json.dumps(constant)
    padding: dict[str, dict[str, Any]] = {}
    for path, rows in arrays.items():
        if rows.repeats_last:
            padding[path] = {"width": rows.width, "terminal": False}
        elif rows.width not in (None, rows.spec.full_width):
            padding[path] = {"width": rows.width}
    if padding:
        attributes["padding"] = json.dumps(padding)
    return attributes


def _saved_info(info: Mapping[str, Any], left_out: Sequence[str] = _NOT_SAVED) -> dict[str, Any]:
    saved = {key: value for key, value in info.items() if key not in left_out}
    if part_names(info):
        # A part's `format` says where it came from.
        saved[DATASETS] = {n: _saved_info(x, _NOT_SAVED[1:]) for n, x in info[DATASETS].items()}
    return saved
