"""A whole training run as one `lax.scan`: the dataset lives on the devices, and the host idles.

python examples/train_scan.py [DATASET]
"""

import argparse
import functools
import time
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from flax.training.train_state import TrainState

import jaxtraj

DEMOS = Path(__file__).parent / "data" / "pickcube.h5"
OFFSETS = {"obs": range(-1, 1), "action": range(8)}


class Policy(nn.Module):
    chunk: tuple[int, int]

    @nn.compact
    def __call__(self, obs):
        x = obs.reshape(len(obs), -1)
        for _ in range(2):
            x = nn.gelu(nn.Dense(128)(x))
        return nn.DenseGeneral(self.chunk)(x)


# `source` is an argument: closed over, the dataset would become a constant of the program.
@functools.partial(jax.jit, static_argnames="batch_size")
def train(state, source, norm, keys, batch_size):
    def step(state, key):
        batch = norm(source.sample(key, batch_size))

        def loss(params):
            error = jnp.square(state.apply_fn(params, batch["obs"]) - batch["action"])
            return error.mean(axis=-1).mean(where=batch["mask"]["action"])

        value, grads = jax.value_and_grad(loss)(state.params)
        return state.apply_gradients(grads=grads), value

    return jax.lax.scan(step, state, keys)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset", nargs="?", default=DEMOS, help="with one array of states as obs")
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--batch-size", type=int, default=256, help="over all devices")
    args = parser.parse_args()

    episodes = jaxtraj.load(args.dataset, keys=["obs", "action"])
    norm = jaxtraj.Normalizer.fit(episodes, {"obs": "standard", "action": "standard"})
    source = jaxtraj.WindowSource(episodes, OFFSETS)

    sample = source.take([0])
    policy = Policy(sample["action"].shape[1:])
    params = jax.jit(policy.init)(jax.random.key(0), sample["obs"])
    state = TrainState.create(apply_fn=policy.apply, params=params, tx=optax.adamw(1e-3))

    began = time.perf_counter()
    keys = jax.random.split(jax.random.key(1), args.steps)
    state, losses = train(state, jaxtraj.DeviceSource(source), norm, keys, args.batch_size)
    losses = jax.device_get(losses)
    for step in sorted({1, *range(500, args.steps, 500), args.steps}):
        print(f"step {step}: loss {losses[step - 1]:.4f}")
    print(f"{time.perf_counter() - began:.1f} s on {jax.device_count()} device(s), with compiling")


if __name__ == "__main__":
    main()
