"""Behaviour cloning: an MLP predicts the next actions from the last two states, on all devices.

python examples/train_bc.py [DATASET] [--out FOLDER]
"""

import functools
import tempfile
import time
from pathlib import Path

import common
import jax
import jax.numpy as jnp
import optax

import jaxtraj


def sparse_loss(apply, params, batch, lasso):
    """The error, and a price on each input that the first layer uses (a group lasso).

    In a few demonstrations, joint angles and velocities predict the action as well as the way to
    the goal does, but only the way to the goal still does once the robot has drifted.
    """
    per_input = jnp.square(params["params"]["Dense_0"]["kernel"]).sum(axis=1)
    return common.chunk_loss(apply, params, batch) + lasso * jnp.sqrt(per_input + 1e-8).sum()


def main():
    parser = common.command_line(__doc__, steps=5000)
    parser.add_argument("--out", type=Path, help="by default, a new temporary folder")
    parser.add_argument("--lasso", type=float, default=0.008, help="the price of using an input")
    args = parser.parse_args()

    episodes = jaxtraj.load(args.dataset, keys=["obs", "action"], exclude="<images>")
    if "obs" not in episodes.spec:
        parser.error("this dataset observes only images; see train_chunked_vision.py")
    print(episodes)
    train, held_out = episodes.split(0.1, seed=0)
    norm = jaxtraj.Normalizer.fit(train, {"obs": "standard", "action": "standard"})
    source = jaxtraj.WindowSource(train, common.OFFSETS)
    batches = jaxtraj.batches(source, args.batch_size, seed=args.seed, transform=norm, device="all")

    policy = common.Policy(common.chunk_of(source))
    schedule = optax.cosine_decay_schedule(2e-3, args.steps)
    state = common.new_state(policy, source.take([0])["obs"], schedule, args.seed)
    loss = functools.partial(sparse_loss, lasso=args.lasso)
    began = time.perf_counter()
    state = common.train(state, batches, args.steps, loss)
    rate = args.steps * args.batch_size / (time.perf_counter() - began)
    print(f"{rate:,.0f} samples per second on {jax.device_count()} device(s), with compiling")

    validation = jaxtraj.WindowSource(held_out, common.OFFSETS)
    common.report_held_out(state, validation, norm, args.batch_size)
    common.save(
        args.out or Path(tempfile.mkdtemp(prefix="jaxtraj-bc-")),
        state.params,
        norm,
        window={"paths": episodes.select("obs").paths, "offsets": common.OFFSETS},
        model={"chunk": policy.chunk},
        recording={
            "env": episodes.info.get("env_info"),
            "seeds": [m["seed"] for m in episodes.meta],
        },
    )


if __name__ == "__main__":
    main()
