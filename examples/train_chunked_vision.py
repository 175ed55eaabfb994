"""A small CNN predicts the next actions from the last two camera frames and robot states.

python examples/train_chunked_vision.py [DATASET] [--camera PATH] [--state PATH ...] [--out FOLDER]
"""

import argparse
import tempfile
from pathlib import Path

import flax.linen as nn
import flax.serialization
import jax
import jax.numpy as jnp
import optax
from flax.training.train_state import TrainState

import jaxtraj

DEMOS = Path(__file__).parent / "data" / "pickcube_rgb.h5"
OFFSETS = {"obs": range(-1, 1), "action": range(8)}


class Policy(nn.Module):
    chunk: tuple[int, int]

    @nn.compact
    def __call__(self, obs):
        # Pixels become floats only here: uint8 is a quarter of the bytes to gather and transfer.
        x = jnp.concatenate(jnp.unstack(obs["rgb"], axis=1), axis=-1) / 127.5 - 1
        for features, size, stride in [(16, 4, 4), (32, 3, 2), (32, 3, 2)]:
            x = nn.relu(nn.Conv(features, (size, size), stride)(x))
        seen = nn.LayerNorm()(nn.Dense(32)(x.reshape(len(x), -1)))
        x = jnp.concatenate([seen, obs["state"].reshape(len(x), -1)], axis=-1)
        for _ in range(2):
            x = nn.relu(nn.Dense(256)(x))
        return nn.DenseGeneral(self.chunk)(x)


def chunk_error(predicted, batch):
    """The squared error summed over the real steps, and their number. Padding has no say."""
    error = jnp.square(predicted - batch["action"]).mean(axis=-1)
    return error.sum(where=batch["mask"]["action"]), batch["mask"]["action"].sum()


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


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset", nargs="?", default=DEMOS, help="anything that jaxtraj loads")
    parser.add_argument("--camera", default="obs/sensor_data/base_camera/rgb")
    parser.add_argument("--state", nargs="+", default=["obs/agent", "obs/extra"])
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--batch-size", type=int, default=32, help="over all devices")
    parser.add_argument("--out", type=Path, help="by default, a new temporary folder")
    args = parser.parse_args()

    episodes = jaxtraj.load(args.dataset, keys=[args.camera, *args.state, "action"])
    spec = episodes.select(args.state).spec
    episodes = episodes.derive("joined", lambda e, meta: jaxtraj.flatten(e, spec), keys=args.state)
    episodes = episodes.select({"obs/rgb": args.camera, "obs/state": "joined", "action": "action"})
    print(episodes)
    train, held_out = episodes.split(0.15, seed=0)
    norm = jaxtraj.Normalizer.fit(train, {"obs/state": "standard", "action": "minmax"})

    def batches(part, **options):
        source = jaxtraj.WindowSource(part, OFFSETS)
        return jaxtraj.batches(source, args.batch_size, transform=norm, device="all", **options)

    stream = iter(batches(train, seed=0))
    batch = next(stream)
    policy = Policy(batch["action"].shape[1:])
    state = TrainState.create(
        apply_fn=policy.apply,
        params=jax.jit(policy.init)(jax.random.key(0), batch["obs"]),
        tx=optax.adamw(optax.cosine_decay_schedule(2e-3, args.steps)),
    )
    state = jax.device_put(state, jax.NamedSharding(batch["action"].sharding.mesh, jax.P()))
    for step, batch in zip(range(1, args.steps + 1), stream):
        state, loss = train_step(state, batch)
        if step % 100 == 0:
            print(f"step {step}: loss {loss:.4f}")

    validation = batches(held_out, shuffle=False, num_epochs=1, remainder="pad")
    mean_action = norm({"action": norm.stats["action"].mean})["action"]
    loss = mean_error(lambda obs: policy.apply(state.params, obs), validation)
    baseline = mean_error(lambda obs: mean_action, validation)
    print(f"held-out loss {loss:.4f}; predicting the mean action gives {baseline:.4f}")

    # The parameters are of no use on a robot without the normaliser, so they go together.
    out = args.out or Path(tempfile.mkdtemp(prefix="jaxtraj-vision-"))
    norm.save(out / "normalizer.json")
    (out / "params.msgpack").write_bytes(flax.serialization.to_bytes(state.params))
    print(f"saved normalizer.json and params.msgpack in {out}")


if __name__ == "__main__":
    main()
