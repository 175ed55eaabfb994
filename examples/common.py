"""What the examples share: the command line, the model, the loss, the loop and the saved files."""

import argparse
import functools
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import flax.linen as nn
import flax.serialization
import jax
import jax.numpy as jnp
import optax
from flax.core import unfreeze
from flax.training.train_state import TrainState

import jaxtraj

DATA = Path(__file__).parent / "data"
OFFSETS = {"obs": range(-1, 1), "action": range(16)}


def command_line(description, *, steps, batch_size=256, dataset=DATA / "pickcube.h5"):
    """A parser with the options that every training script has."""
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    if dataset:
        parser.add_argument("dataset", nargs="?", default=dataset, help="any that jaxtraj loads")
    parser.add_argument("--steps", type=int, default=steps)
    parser.add_argument("--batch-size", type=int, default=batch_size, help="over all devices")
    parser.add_argument("--seed", type=int, default=0, help="of the weights and the batches")
    return parser


def log(message):
    if jax.process_index() == 0:
        print(message, flush=True)


def side_by_side(tree, leading):
    """The leaves as one array, which keeps their `leading` axes and has one more."""
    return jnp.concatenate([x.reshape(*x.shape[:leading], -1) for x in jax.tree.leaves(tree)], -1)


class Policy(nn.Module):
    """An MLP from observations, an array or a tree of them, to a chunk of actions."""

    chunk: Any  # The shape (steps, dimensions), or a tree of shapes for nested actions.
    width: int = 128

    @nn.compact
    def __call__(self, obs):
        x = side_by_side(obs, leading=1)
        for _ in range(2):
            x = nn.gelu(nn.Dense(self.width)(x))
        return jax.tree.map(
            lambda shape: nn.DenseGeneral(shape)(x),
            unfreeze(self.chunk),
            is_leaf=lambda node: isinstance(node, Sequence),
        )


def chunk_of(source):
    """The `chunk` of a policy for these windows."""
    return jax.tree.map(jnp.shape, source[0]["action"])


def new_state(policy, obs, learning_rate=1e-3, seed=0):
    """Fresh weights and their optimiser. `obs` is a batch of the policy's inputs."""
    params = jax.jit(policy.init)(jax.random.key(seed), obs)
    return TrainState.create(apply_fn=policy.apply, params=params, tx=optax.adamw(learning_rate))


def chunk_error(predicted, batch):
    """The squared error summed over the real steps, and their number. Padding has no say."""
    difference = jax.tree.map(jnp.subtract, predicted, batch["action"])
    error = jnp.square(side_by_side(difference, leading=2)).mean(axis=-1)
    return error.sum(where=batch["mask"]["action"]), batch["mask"]["action"].sum()


def chunk_loss(apply, params, batch):
    total, count = chunk_error(apply(params, batch["obs"]), batch)
    return total / count


@functools.partial(jax.jit, static_argnames="loss")
def train_step(state, batch, loss=chunk_loss):
    value, grads = jax.value_and_grad(loss, argnums=1)(state.apply_fn, state.params, batch)
    return state.apply_gradients(grads=grads), value


def train(state, batches, steps, loss=chunk_loss):
    """Goes on from `state.step` until `steps` are done."""
    for step, batch in zip(range(int(state.step) + 1, steps + 1), batches):
        state, value = train_step(state, batch, loss)
        if step % 500 == 0 or step == steps:
            log(f"step {step}: loss {value:.4f}")
    return state


def train_resumably(state, batches, steps, folder, save_every, loss=chunk_loss):
    """`train`, from the last checkpoint in `folder`, on any number of devices and hosts."""
    import orbax.checkpoint as ocp  # It takes a second, which the other examples need not pay.

    batches = iter(batches)
    options = ocp.CheckpointManagerOptions(max_to_keep=2, cleanup_tmp_directories=True)
    with ocp.CheckpointManager(Path(folder).resolve(), options=options) as checkpoints:
        done = checkpoints.latest_step() or 0
        if done:
            items = {"state": ocp.args.StandardRestore(state), "data": ocp.args.JsonRestore()}
            restored = checkpoints.restore(done, args=ocp.args.Composite(**items))
            state = restored["state"]
            batches.set_state(restored["data"])
            log(f"resumed after step {done}")

        while done < steps:
            done = min(steps, (done // save_every + 1) * save_every)
            state = train(state, batches, done, loss)
            # The iterator's state is the same on every host, so one JSON file serves any number
            # of them. Grain's own handler would write a file for each host.
            data = ocp.args.JsonSave(batches.get_state())
            items = {"state": ocp.args.StandardSave(state), "data": data}
            checkpoints.save(done, args=ocp.args.Composite(**items))
    return state


def report_held_out(state, source, norm, batch_size):
    """Prints the policy's error on these windows, beside that of the mean training action."""
    stats = {"action": norm.stats["action"]}
    means = jax.tree.map(lambda x: x.mean, stats, is_leaf=lambda x: isinstance(x, jaxtraj.Stats))
    mean_action = norm(means)["action"]

    @jax.jit
    def errors(params, batch):
        total, count = chunk_error(state.apply_fn(params, batch["obs"]), batch)
        return jnp.stack([total, chunk_error(mean_action, batch)[0], count])

    # Padding the last batch counts every window once, on any number of devices.
    once = {"shuffle": False, "num_epochs": 1, "remainder": "pad"}
    batches = jaxtraj.batches(source, batch_size, transform=norm, device="all", **once)
    loss, baseline, count = sum(jax.device_get(errors(state.params, batch)) for batch in batches)
    loss, baseline = loss / count, baseline / count
    log(f"held-out loss {loss:.4f}; predicting the mean action gives {baseline:.4f}")


def save(folder, params, norm, **settings):
    """Weights are of no use on a robot without their normaliser and window, so all go together."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "params.msgpack").write_bytes(flax.serialization.to_bytes(params))
    norm.save(folder / "normalizer.json")
    for name, value in settings.items():
        (folder / f"{name}.json").write_text(json.dumps(value, default=list))
    log(f"the policy is in {folder}")
