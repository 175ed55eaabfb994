"""Data-parallel training with `jax.pmap`. New code is simpler with `jit`; see train_bc.py.

python examples/train_pmap.py [DATASET]
"""

import argparse
import functools
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from flax import jax_utils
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


@functools.partial(jax.pmap, axis_name="devices")
def train_step(state, batch):
    # Devices hold unequal numbers of real steps, so a mean of their means would be biased.
    real = batch["mask"]["action"]
    count = jax.lax.psum(real.sum(), "devices")

    def share_of_loss(params):
        error = jnp.square(state.apply_fn(params, batch["obs"]) - batch["action"])
        return error.mean(axis=-1).sum(where=real) / count

    loss, grads = jax.lax.psum(jax.value_and_grad(share_of_loss)(state.params), "devices")
    return state.apply_gradients(grads=grads), loss


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset", nargs="?", default=DEMOS, help="with one array of states as obs")
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--batch-size", type=int, default=256, help="over all devices")
    args = parser.parse_args()

    episodes = jaxtraj.load(args.dataset, keys=["obs", "action"])
    norm = jaxtraj.Normalizer.fit(episodes, {"obs": "standard", "action": "standard"})
    source = jaxtraj.WindowSource(episodes, OFFSETS)
    # Each leaf arrives as (devices, batch size / devices, ...), already where pmap wants it.
    batches = jaxtraj.batches(source, args.batch_size, seed=0, transform=norm, device="pmap")

    sample = source.take([0])
    policy = Policy(sample["action"].shape[1:])
    params = jax.jit(policy.init)(jax.random.key(0), sample["obs"])
    state = TrainState.create(apply_fn=policy.apply, params=params, tx=optax.adamw(1e-3))
    state = jax_utils.replicate(state)

    for step, batch in zip(range(1, args.steps + 1), batches):
        state, loss = train_step(state, batch)
        if step % 250 == 0 or step in (1, args.steps):
            print(f"step {step}: loss {jax.device_get(loss)[0]:.4f}")


if __name__ == "__main__":
    main()
