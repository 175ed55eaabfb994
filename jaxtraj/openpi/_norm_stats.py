"""The statistics that openpi normalises with, from states and actions alone."""

import math
import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

import jaxtraj
from jaxtraj._base.arguments import whole_number
from jaxtraj._base.paths import flatten_tree
from jaxtraj._base.progress import progress_bar
from jaxtraj._stats.accumulators import Tails
from jaxtraj.openpi._config import checked_load_options, data_config_of, openpi_module
from jaxtraj.openpi._datasets import dataset_of
from jaxtraj.openpi._processes import map_in_processes
from jaxtraj.openpi._samples import FlatRecord, Samples
from jaxtraj.openpi._transforms import Pipeline, noise_frames, record_at, require_keys, steps_of

_KEYS = ("state", "actions")
_BLOCK_RECORDS = 256
_BLOCK_RECORDS_WITH_FRAMES = 16
_PROBES = 4
_TINY_SIDE = 8
# A mixture is drawn from, so a small one is gone through many times to even the draws out.
_LEAST_DRAWS = 20_000


def write_norm_stats(config: Any, max_frames: int | None = None, load_options: Any = None) -> Path:
    """Writes them where openpi's script does, and returns the folder."""
    data = data_config_of(config)
    if not data.repo_id:
        raise ValueError("`data.repo_id` is not set, and names the folder for the statistics.")
    if max_frames is not None:
        whole_number("--max-frames", max_frames, least=config.batch_size)
    dataset = dataset_of(config, data, checked_load_options(load_options))
    steps = steps_of(data, "repack_transforms", "data_transforms")
    samples = dataset.read(frames=False)
    pipeline = Pipeline(samples, steps)
    frames = _frames_that_will_do(samples, pipeline)
    if frames is None:
        print("The transforms may make states or actions from pixels, so frames are decoded.")
        samples = dataset.read()
        pipeline = Pipeline(samples, steps)
        pipeline.try_on(record_at(samples, 0))

    count, is_drawn = len(samples.source), bool(samples.shares)
    if is_drawn:
        count = max(count, _LEAST_DRAWS)
    if max_frames is not None and max_frames < count:
        count, is_drawn = max_frames, True
    if is_drawn or data.rlds_data_dir is None:  # openpi's script counts whole batches.
        count -= count % config.batch_size

    normalize = openpi_module("shared.normalize")
    summaries = _summarise(_blocks(samples, pipeline, frames, count, is_drawn), count)
    norm_stats = {key: normalize.NormStats(**_fields(tails)) for key, tails in summaries.items()}
    folder = config.assets_dirs / data.repo_id
    normalize.save(folder, norm_stats)
    print(f"Wrote {folder / 'norm_stats.json'}, from {count:,} samples.")
    assets_dir = getattr(getattr(config.data, "assets", None), "assets_dir", None)
    if data.asset_id not in (None, data.repo_id) or assets_dir:
        print("This config trains with other statistics, which `data.assets` names.")
    return folder


def _frames_that_will_do(samples: Samples, pipeline: Pipeline) -> FlatRecord | None:
    """Frames to hand the transforms in place of the real ones; `None` if pixels may matter."""
    indices = np.linspace(0, len(samples.source) - 1, _PROBES).astype(int).tolist()
    records = [record_at(samples, index) for index in indices]

    def results(frames: FlatRecord) -> list[np.ndarray]:
        _seed_transforms(0)
        found = []
        for record in records:
            sample = pipeline.try_on(record | frames)
            require_keys(sample, _KEYS)
            found += [np.asarray(sample[key]) for key in _KEYS]
        return found

    def agree(frames: FlatRecord) -> bool:
        return all(np.array_equal(a, b, equal_nan=True) for a, b in zip(results(frames), expected))

    expected = results(noise_frames(samples.cameras))
    black = {path: np.zeros(shape, np.uint8) for path, shape in samples.cameras.items()}
    if black and not agree(black):
        return None
    tiny = {path: frame[:_TINY_SIDE, :_TINY_SIDE].copy() for path, frame in black.items()}
    try:
        return tiny if agree(tiny) else black
    except Exception:  # They need the stored size.
        return black


def _blocks(
    samples: Samples, pipeline: Pipeline, frames: FlatRecord | None, count: int, is_drawn: bool
) -> Iterator[dict[str, np.ndarray]]:
    """The transformed states and actions of `count` records, some at a time."""
    sampler = jaxtraj.Sampler(samples.source, **samples.shares) if is_drawn else None
    size = _BLOCK_RECORDS_WITH_FRAMES if frames is None else _BLOCK_RECORDS

    def block_at(first: int) -> dict[str, np.ndarray]:
        rng = np.random.default_rng(first)
        _seed_transforms(first)
        stop = min(first + size, count)
        indices = np.arange(first, stop) if sampler is None else sampler.indices(first, stop)
        leaves = flatten_tree(samples.source.take(indices))
        found: dict[str, list[np.ndarray]] = {key: [] for key in _KEYS}
        for row in range(len(indices)):
            record = {path: rows[row, ...] for path, rows in leaves.items()}
            sample = pipeline(record | (frames or {}), rng)
            for key in _KEYS:
                found[key].append(np.asarray(sample[key]))
        block = {key: np.array(rows) for key, rows in found.items()}
        for key, rows in block.items():
            is_finite = np.isfinite(rows.reshape(len(rows), -1)).all(axis=1)
            if not is_finite.all():
                raise ValueError(
                    f"{key!r} is NaN or infinite after `data.data_transforms`, in sample "
                    f"{indices[is_finite.argmin()]}. `jaxtraj check` finds such values in the data."
                )
        return block

    return map_in_processes(block_at, range(0, count, size))


def _seed_transforms(seed: int) -> None:
    """For transforms that draw: forks would all draw alike, and trials must."""
    random.seed(seed)
    np.random.seed(seed)  # noqa: NPY002


def _summarise(blocks: Iterator[dict[str, np.ndarray]], count: int) -> dict[str, Tails]:
    """Every step of a chunk counts, also those that repeat the episode's last."""
    summaries: dict[str, Tails] = {}
    with progress_bar(None, "Statistics", count, "sample") as advance:
        for block in blocks:
            for key, values in block.items():
                rows = values.reshape(-1, values.shape[-1] if values.ndim > 1 else 1)
                if key not in summaries:
                    most = count * len(rows) // len(values)
                    summaries[key] = Tails(np.dtype(np.float32), rows.shape[1], most)
                summaries[key].add(rows)
            advance(len(block["state"]))
    return summaries


def _fields(tails: Tails) -> dict[str, np.ndarray]:
    """openpi's quantile is the first value that reaches its share, with no interpolation."""
    stats = tails.result()
    q01, q99 = tails.ranked(math.ceil(level * tails.total) - 1 for level in (0.01, 0.99))
    return {"mean": stats.mean, "std": stats.std, "q01": q01, "q99": q99}
