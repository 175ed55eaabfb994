# mypy: warn-unused-ignores
"""A user's script, which `test_types.py` both runs and gives to mypy.

Each `type: ignore` marks a mistake that mypy must find: it reports one that is not needed.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, assert_type

import jax
import numpy as np

import jaxtraj
from jaxtraj import Episodes, Normalizer, StepSource, WindowSource, batches, load

Tree = dict[str, Any]


class Pair(NamedTuple):
    obs: np.ndarray
    action: np.ndarray


def as_pair(batch: Tree, rng: np.random.Generator) -> Pair:
    return Pair(batch["obs"], batch["action"])


def train(path: Path, out: Path) -> None:
    episodes = jaxtraj.load(path, limit=4, cache="low_dim", format="maniskill", on_error="skip")
    assert_type(load([path], limit=1, cache=episodes.cache, align=None), Episodes)
    assert_type(episodes[0], Tree)
    assert_type(episodes[np.int64(0)], Tree)
    assert_type(episodes[1:], Episodes)
    assert_type(episodes[episodes.lengths > 1], Episodes)
    assert_type(episodes.split(0.5), tuple[Episodes, Episodes])
    assert_type(episodes.subsample(2, reduce={"action": "sum"}).steps(), Tree)
    episodes.save(out, format="arrays")

    source = WindowSource(episodes, {"obs": 0, "action": range(4)}, pad={"action": "zero"})
    norm = Normalizer.fit(source, {"obs": "standard", "action": "minmax"})
    assert_type(source[0], Tree)
    assert_type(source[np.int64(0)], Tree)
    assert_type(source.batched(8)[0], Tree)
    assert_type(next(iter(source.batched(8))), Tree)
    assert_type(jaxtraj.device_put(norm(source.take(range(8)))), Tree)
    assert_type(next(iter(batches(source, 8, transform=norm, device="all"))), Tree)
    for pair in batches(source, 256, num_epochs=1, transform=as_pair, device=jax.devices()[0]):
        assert_type(pair, Pair)
    assert_type(next(iter(batches(source, 8, transform=as_pair))), Pair)
    mesh = jax.sharding.Mesh(np.array(jax.devices()), ("data",))
    for device in (mesh, jax.NamedSharding(mesh, jax.sharding.PartitionSpec("data"))):
        jaxtraj.device_put(source.take(range(8)), device)
    for batch in batches(source, 256, num_epochs=1, remainder="drop"):
        assert_type(batch, Tree)


def mistakes(path: Path, out: Path) -> list[Callable[[], object]]:
    episodes = load(path, limit=2)
    source, steps = StepSource(episodes), episodes.steps()
    frames = np.zeros((16, 16, 3), np.uint8)
    return [
        lambda: jaxtraj.load(path, cache="dsk"),  # type: ignore[arg-type]
        lambda: load(path, align="drop_last"),  # type: ignore[arg-type]
        lambda: load(path, on_error="mask"),  # type: ignore[arg-type]
        lambda: load(path, format="hdf5"),  # type: ignore[arg-type]
        lambda: load(path, resize={"obs": (8, 8, "crop")}),  # type: ignore[dict-item]
        lambda: jaxtraj.resize(frames, (8, 8, "crop")),  # type: ignore[arg-type]
        lambda: jaxtraj.from_steps(steps, episodes.lengths, align="last"),  # type: ignore[arg-type]
        lambda: episodes.subsample(2, reduce={"action": "add"}),  # type: ignore[dict-item]
        lambda: episodes.save(out, format="rlds"),  # type: ignore[arg-type]
        lambda: jaxtraj.Writer(out, format="hdf5"),  # type: ignore[arg-type]
        lambda: WindowSource(episodes, {"obs": 0}, pad="zeros"),  # type: ignore[arg-type]
        lambda: WindowSource(episodes, {"obs": 0}, pad={"obs": "no"}),  # type: ignore[dict-item]
        lambda: jaxtraj.EpisodeSource(episodes, pad="drop"),  # type: ignore[arg-type]
        lambda: source.batched(8, remainder="fill"),  # type: ignore[arg-type]
        lambda: batches(source, 8, remainder="fill"),  # type: ignore[arg-type]
        lambda: batches(source, 8, on_error="skip"),  # type: ignore[arg-type]
        lambda: batches(source, 8, device="gpu"),  # type: ignore[arg-type]
        lambda: batches(episodes, 8),  # type: ignore[arg-type]
        lambda: jaxtraj.device_put(steps, "gpu"),  # type: ignore[call-overload]
        lambda: jaxtraj.DeviceSource(source, "gpu"),  # type: ignore[arg-type]
        lambda: Normalizer.fit(episodes, {"obs": "zscore"}),  # type: ignore[dict-item]
        lambda: Normalizer.fit(episodes, {"obs": "minmax"}, by="task"),  # type: ignore[arg-type]
        lambda: next(iter(batches(source, 8))).obs,  # type: ignore[attr-defined]
        lambda: jaxtraj.laod(path),  # type: ignore[attr-defined]
    ]
