"""Both sides of `openpi_loader.py`. Runs in openpi's environment, and prints JSON."""

import dataclasses
import io
import itertools
import json
import os
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
import psutil
import sentencepiece
from lerobot.common.datasets import lerobot_dataset
from openpi.shared import normalize
from openpi.training import config as configs
from openpi.training import data_loader

import jaxtraj.openpi
from jaxtraj.openpi._norm_stats import write_norm_stats

# Its workers import the script's classes by this name.
sys.path.append(f"{os.environ['JAXTRAJ_OPENPI']}/scripts")
import compute_norm_stats

HOME = Path(os.environ["OPENPI_DATA_HOME"])
# We would otherwise keep all frames, if they fit in memory. This is a twentieth of them.
AS_STORED = {"cache": "low_dim", "max_memory": "450MB"}


def config_of(workers: int = 0) -> Any:
    """openpi's config for three ALOHA cameras, with nothing from its bucket."""
    config = configs.get_config("pi0_aloha_pen_uncap")
    data = dataclasses.replace(config.data, repo_id="lab/benchmark", assets=configs.AssetsConfig())
    return dataclasses.replace(
        config, data=data, assets_base_dir=str(HOME / "assets"), num_workers=workers
    )


def write_tokeniser() -> None:
    """Where openpi would keep the one that it downloads."""
    model, path = io.BytesIO(), HOME / "big_vision" / "paligemma_tokenizer.model"
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(["uncap the pen"]), model_writer=model, model_type="char"
    )
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(model.getvalue())


def timed(work: Callable[[], object], samples: int) -> dict[str, float]:
    def cpu_seconds() -> float:
        """With its children's, running or ended."""
        own = psutil.Process()
        return sum(sum(process.cpu_times()[:4]) for process in [own, *own.children(True)])

    wall, cpu = time.perf_counter(), cpu_seconds()
    work()
    seconds = {"wall": time.perf_counter() - wall, "cpu": cpu_seconds() - cpu}
    return {clock: round(samples / spent, 1) for clock, spent in seconds.items()}


def steady_rate(batches: Iterator[Any], round_size: int, least: int) -> dict[str, float]:
    """Without the start. Workers finish together, so only whole rounds of batches count."""

    def take(count: int) -> None:
        for batch in itertools.islice(batches, count):
            jax.block_until_ready(batch)

    count = -(-least // round_size) * round_size
    take(round_size)
    return timed(lambda: take(count), count * config_of().batch_size)


def ours() -> dict[str, Any]:
    """The statistics are timed whole: with the config, the load and the file."""
    config = config_of()
    steps = lerobot_dataset.LeRobotDatasetMetadata("lab/benchmark").total_frames
    jaxtraj.Sampler  # noqa: B018  Imports are not timed, on either side.
    statistics = timed(lambda: write_norm_stats(config), steps)

    [found] = jaxtraj.openpi.create_data_loader(config, num_batches=1, load_options=AS_STORED)
    [expected] = data_loader.create_data_loader(config, num_batches=1)
    for own, other in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        # A level for the resize, and three for another build of FFmpeg.
        np.testing.assert_allclose(own, other, rtol=0, atol=4.1 / 127.5 if own.ndim == 4 else 0)

    loader = jaxtraj.openpi.create_data_loader(config, shuffle=True, load_options=AS_STORED)
    return {"batches": steady_rate(iter(loader), 4, 32), "statistics": statistics}


def theirs(*counts: str) -> dict[str, Any]:
    rates: dict[str, Any] = {"backends": choose_backend(), "batches": {}, "statistics": {}}
    for workers in map(int, counts):
        config, round_size = config_of(workers), max(workers, 1)
        least = 8 if workers else 4
        batches = iter(data_loader.create_data_loader(config, shuffle=True))
        rates["batches"][workers] = steady_rate(batches, round_size, least)
        del batches  # Its workers stop.
        rates["statistics"][workers] = steady_rate(their_statistics(config), round_size, least)
    return rates


def choose_backend() -> dict[str, float]:
    """Makes the quicker of LeRobot's video backends its default."""
    dataset, rates = lerobot_dataset.LeRobotDataset("lab/benchmark"), {}
    indices = np.random.default_rng(0).integers(len(dataset), size=16).tolist()
    for backend in ("torchcodec", "pyav"):
        dataset.video_backend = backend
        try:
            dataset[0]
        except Exception as error:
            print(f"{backend} does not work: {error}", file=sys.stderr)
            continue
        rates[backend] = timed(lambda: [dataset[n] for n in indices], len(indices))["cpu"]
    lerobot_dataset.get_safe_default_codec = lambda: max(rates, key=rates.__getitem__)
    return rates


def their_statistics(config: Any) -> Iterator[None]:
    """The script's loader and its running statistics, a batch at a time."""
    data, model = config.data.create(config.assets_dirs, config.model), config.model
    loader, _ = compute_norm_stats.create_torch_dataloader(
        data, model.action_horizon, config.batch_size, model, config.num_workers
    )
    state, actions = normalize.RunningStats(), normalize.RunningStats()
    for batch in loader:
        state.update(np.asarray(batch["state"]))
        actions.update(np.asarray(batch["actions"]))
        yield


if __name__ == "__main__":
    write_tokeniser()
    print(json.dumps({"ours": ours, "theirs": theirs}[sys.argv[1]](*sys.argv[2:])))
