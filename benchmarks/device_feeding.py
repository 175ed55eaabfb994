"""How much of a training step's own speed is left when jaxtraj feeds it.

Needs only the core dependencies and Optax, makes its own data, and runs on whatever backend JAX
finds. The image rows need an accelerator to mean anything; `--images` runs them regardless.
"""

import functools
import importlib.util
import itertools
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from harness import Row, report, samples_per_second

import jaxtraj

OPTIMIZER = optax.adam(1e-4)
FIXED = "a fixed batch"
SCAN_STEPS = 100


def state_source() -> jaxtraj.StepSource:
    """The six leaves of a ManiSkill state dataset."""
    rng, steps = np.random.default_rng(0), 77_000
    tree = {name: rng.random(steps) < 0.5 for name in ("terminated", "truncated", "success")}
    for name, shape in {"obs": (42,), "action": (4,), "reward": ()}.items():
        tree[name] = rng.random((steps, *shape), np.float32)
    return jaxtraj.StepSource(jaxtraj.from_steps(tree, [77] * 1000))


def image_source() -> jaxtraj.WindowSource:
    rng, steps = np.random.default_rng(0), 8000
    cameras = {name: rng.integers(0, 256, (steps, 128, 128, 3), np.uint8) for name in "ab"}
    tree = {"obs": cameras, "action": rng.random((steps, 4), np.float32)}
    return jaxtraj.WindowSource(jaxtraj.from_steps(tree, [80] * 100), {"obs": [-1, 0]})


def weights(*shapes: tuple[int, ...]) -> list[jax.Array]:
    rng = np.random.default_rng(0)
    return [jnp.asarray(rng.normal(0, 0.05, shape), jnp.float32) for shape in shapes]


def mlp(params: list[jax.Array], obs: jax.Array) -> jax.Array:
    for matrix in params[:-1]:
        obs = jax.nn.relu(obs @ matrix)
    return obs @ params[-1]


def cnn(params: list[jax.Array], obs: dict[str, jax.Array]) -> jax.Array:
    frames = [camera[:, t] for camera in obs.values() for t in range(2)]
    x = jnp.concatenate(frames, axis=-1) / 255
    for kernel in params[:-1]:
        layout = ("NHWC", "HWIO", "NHWC")
        x = jax.nn.relu(jax.lax.conv_general_dilated(x, kernel, (2, 2), "SAME", None, None, layout))
    return x.mean(axis=(1, 2)) @ params[-1]


def train_step(policy: Callable, state: Any, batch: Any) -> Any:
    params, moments = state
    grads = jax.grad(lambda p: jnp.mean((policy(p, batch["obs"]) - batch["action"]) ** 2))(params)
    updates, moments = OPTIMIZER.update(grads, moments)
    return optax.apply_updates(params, updates), moments


def compare(
    work: str, params: Any, runs: dict[str, Callable], target: float, steps: int = 1
) -> Iterator[Row]:
    """Steps a second of functions from state to state, which take turns for a second each.

    They are ours, the fixed batch, and any others to set ours against.
    """
    rates: dict[str, list[float]] = {name: [] for name in runs}
    state = params, OPTIMIZER.init(params)
    for name, advance in [*runs.items()] * 6:
        count, began = 0, time.perf_counter()
        while time.perf_counter() - began < 1:
            state = advance(state)
            count += steps
            if steps > 1:  # Else a second of dispatching would queue up minutes of work.
                jax.block_until_ready(state)
        jax.block_until_ready(state)
        rates[name].append(count / (time.perf_counter() - began))
    medians = {name: statistics.median(spells[1:]) for name, spells in rates.items()}
    ours = medians.pop("ours")
    for name, theirs in medians.items():
        yield Row(work, name, "steps/s", ours, theirs, target if name == FIXED else None)


def fed(
    name: str, policy: Callable, params: Any, source: Any, size: int, target: float
) -> Iterator[Row]:
    step = jax.jit(functools.partial(train_step, policy))
    ours = iter(jaxtraj.batches(source, size, device="all"))
    batch = next(ours)
    one_by_one = (
        jax.device_put(host, batch["action"].sharding)
        for host in jaxtraj.batches(source, size, num_threads=0)
    )
    runs = {
        "ours": lambda state: step(state, next(ours)),
        FIXED: lambda state: step(state, batch),
        "`jax.device_put` in the loop": lambda state: step(state, next(one_by_one)),
    }
    return compare(f"{name}, batch {size:,}, fed by `batches`", params, runs, target)


def scanned(name: str, params: Any, source: Any, size: int) -> Iterator[Row]:
    on_device = jaxtraj.DeviceSource(source)

    def run(get: Callable, data: Any) -> Callable:
        @jax.jit
        def many_steps(state: Any, data: Any) -> Any:
            keys = jax.random.split(jax.random.key(state[1][0].count), SCAN_STEPS)
            return jax.lax.scan(lambda s, k: (train_step(mlp, s, get(data, k)), None), state, keys)[
                0
            ]

        return functools.partial(many_steps, data=data)

    def bare_gather(arrays: Any, key: jax.Array) -> Any:
        indices = jax.random.randint(key, (size,), 0, len(source))
        return jax.tree.map(lambda array: array[indices], arrays)

    runs = {
        "ours": run(lambda source, key: source.sample(key, size), on_device),
        FIXED: run(lambda batch, key: batch, on_device.sample(jax.random.key(0), size)),
        "a bare `jnp` gather": run(bare_gather, jax.device_put(source.episodes.steps())),
    }
    work = f"{name}, batch {size:,}, in `lax.scan` with `DeviceSource`"
    return compare(work, params, runs, 0.9, SCAN_STEPS)


def delivered(source: jaxtraj.WindowSource, size: int) -> Iterator[Row]:
    def rate(batches: Any) -> float:
        return samples_per_second(map(jax.block_until_ready, batches), size)

    work = f"Image batches of {size} onto the device"
    ours = rate(jaxtraj.batches(source, size, device="all"))
    sharding = jaxtraj.device_put(np.zeros(size)).sharding
    put = functools.partial(jax.device_put, device=sharding)
    bare = rate(map(put, itertools.repeat(source.take(range(size)))))
    yield Row(work, "bare `jax.device_put`", "samples/s", ours, bare, 0.7)
    if importlib.util.find_spec("torch"):
        import torch

        sampler = torch.utils.data.RandomSampler(source, num_samples=10**12)
        workers = max(2, torch.get_num_threads())
        loader = torch.utils.data.DataLoader(
            source, size, sampler=sampler, num_workers=workers, multiprocessing_context="spawn"
        )
        peer = rate(put(jax.tree.map(np.asarray, batch)) for batch in loader)
        yield Row(work, "torch `DataLoader`", "samples/s", ours, peer, 3)


def rows(images: bool = False) -> Iterator[Row]:
    source = state_source()
    policies = {"MLP 3x256": weights((42, 256), (256, 256), (256, 256), (256, 4))}
    policies["Linear policy"] = weights((42, 4))
    for name, params in policies.items():
        yield from fed(name, mlp, params, source, 1024, 0.8)
        yield from scanned(name, params, source, 1024)
    if images or jax.default_backend() != "cpu":
        frames = image_source()
        params = weights(
            (3, 3, 12, 32), (3, 3, 32, 64), (3, 3, 64, 128), (3, 3, 128, 128), (128, 4)
        )
        yield from fed("CNN on 2 cameras x 2 frames", cnn, params, frames, 256, 0.95)
        yield from delivered(frames, 256)


if __name__ == "__main__":
    print(f"On {jax.device_count()} x {jax.devices()[0].device_kind}\n")
    report(rows(images="--images" in sys.argv))
