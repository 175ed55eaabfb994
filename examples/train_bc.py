"""Behaviour cloning: an MLP predicts the next actions from the last two states, on all devices.

python examples/train_bc.py [DATASET]
"""

import argparse
import itertools
import math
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
        for _ in range(3):
            x = nn.relu(nn.Dense(256)(x))
        return nn.DenseGeneral(self.chunk)(x)


def chunk_error(predicted, batch):
    """The squared error summed over the real steps, and their number. Padding has no say."""
    error = jnp.square(predicted - batch["action"]).mean(axis=-1)
    return error.sum(where=batch["mask"]), batch["mask"].sum()


@jax.jit
def train_step(state, batch):
    def loss(params):
        total, count = chunk_error(state.apply_fn(params, batch["obs"]), batch)
        return total / count

    value, grads = jax.value_and_grad(loss)(state.params)
    return state.apply_gradients(grads=grads), value


def mean_error(predict, batches):
    measure = jax.jit(lambda batch: chunk_error(predict(batch["obs"]), batch))
    totals, counts = zip(*(jax.device_get(measure(batch)) for batch in batches))
    return sum(totals) / sum(counts)


def load_without_images(path):
    # "low_dim" leaves images in the dataset, and `select` drops them before any is read.
    episodes = jaxtraj.load(path, keys=["obs", "action"], cache="low_dim")
    shapes = {key: jax.tree.leaves(episodes.select(key).spec)[0].shape for key in episodes.paths}
    return episodes.select([key for key, s in shapes.items() if len(s) < 3 and math.prod(s) < 1024])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset", nargs="?", default=DEMOS, help="anything that jaxtraj loads")
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--batch-size", type=int, default=256, help="over all devices")
    args = parser.parse_args()

    episodes = load_without_images(args.dataset)
    if "obs" not in episodes.spec:
        parser.error("this dataset observes only images; see train_chunked_vision.py")
    print(episodes)
    train, held_out = episodes.split(0.1, seed=0)
    norm = jaxtraj.Normalizer.fit(train, {"obs": "standard", "action": "standard"})
    specs = {key: episodes.select(key).spec for key in OFFSETS}

    def prepare(batch, rng):
        """Normalises, and makes one array each of nested observations and actions."""
        batch = norm(batch)
        arrays = {key: jaxtraj.flatten(batch, spec) for key, spec in specs.items()}
        return arrays | {"mask": batch["mask"]["action"]}

    def batches(part, **options):
        source = jaxtraj.WindowSource(part, OFFSETS)
        return jaxtraj.batches(source, args.batch_size, transform=prepare, device="all", **options)

    stream = iter(batches(train, seed=0))
    batch = next(stream)
    policy = Policy(batch["action"].shape[1:])
    state = TrainState.create(
        apply_fn=policy.apply,
        params=jax.jit(policy.init)(jax.random.key(0), batch["obs"]),
        tx=optax.adamw(optax.cosine_decay_schedule(1e-3, args.steps)),
    )
    state = jax.device_put(state, jax.NamedSharding(batch["obs"].sharding.mesh, jax.P()))
    jax.block_until_ready(train_step(state, batch))  # Compiles before the clock starts.

    began = time.perf_counter()
    for step, batch in enumerate(itertools.islice(stream, args.steps), 1):
        state, loss = train_step(state, batch)
        if step % 250 == 0:
            print(f"step {step}: loss {loss:.4f}")
    jax.block_until_ready(state)
    rate = args.steps * args.batch_size / (time.perf_counter() - began)

    # Padding the last batch counts every held-out window once, on any number of devices.
    validation = batches(held_out, shuffle=False, num_epochs=1, remainder="pad")
    mean_action = jaxtraj.flatten(norm(train.steps()), specs["action"]).mean(axis=0)
    loss = mean_error(lambda obs: policy.apply(state.params, obs), validation)
    baseline = mean_error(lambda obs: mean_action, validation)
    print(f"held-out loss {loss:.4f}; predicting the mean action gives {baseline:.4f}")
    print(f"{rate:,.0f} samples per second on {jax.device_count()} device(s)")


if __name__ == "__main__":
    main()
