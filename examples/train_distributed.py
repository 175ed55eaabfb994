"""Data-parallel training that resumes exactly, on one device, several, or several hosts.

One host; run it again after a crash, and it goes on from the last checkpoint:

    python examples/train_distributed.py --checkpoints FOLDER

Several hosts, each with the dataset and the same shared FOLDER. Their number may change between
runs. Under Slurm or Open MPI, or on a TPU pod, `--cluster` replaces the last three options.

    python examples/train_distributed.py --checkpoints FOLDER \\
        --coordinator HOST_0:1234 --num-processes 2 --process-id 0
"""

import argparse
import tempfile
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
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


@jax.jit
def train_step(state, batch):
    def loss(params):
        error = jnp.square(state.apply_fn(params, batch["obs"]) - batch["action"])
        return error.mean(axis=-1).mean(where=batch["mask"]["action"])

    value, grads = jax.value_and_grad(loss)(state.params)
    return state.apply_gradients(grads=grads), value


def parse_arguments():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("dataset", nargs="?", default=DEMOS, help="with one array of states as obs")
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--batch-size", type=int, default=256, help="over all hosts")
    parser.add_argument("--checkpoints", type=Path, help="by default, a new temporary folder")
    parser.add_argument("--save-every", type=int, default=250)
    parser.add_argument("--cluster", action="store_true", help="let JAX find the other hosts")
    parser.add_argument("--coordinator", help="the address and port of process 0")
    parser.add_argument("--num-processes", type=int)
    parser.add_argument("--process-id", type=int)
    args = parser.parse_args()
    if (args.cluster or args.coordinator) and not args.checkpoints:
        parser.error("several hosts need --checkpoints, a folder that they all share")
    return args


def log(message):
    if jax.process_index() == 0:
        print(message, flush=True)


def main():
    args = parse_arguments()
    if args.cluster:
        jax.distributed.initialize()
    elif args.coordinator:
        jax.distributed.initialize(
            args.coordinator,
            args.num_processes,
            args.process_id,
            cluster_detection_method="deactivate",
            coordinator_bind_address=args.coordinator,
        )
    mesh = jax.sharding.Mesh(np.array(jax.devices()), ("data",))
    log(f"{jax.device_count()} device(s) on {jax.process_count()} host(s)")

    # Every host makes the same calls, and reads only its own devices' rows of each batch.
    episodes = jaxtraj.load(args.dataset, keys=["obs", "action"])
    norm = jaxtraj.Normalizer.fit(episodes, {"obs": "standard", "action": "standard"})
    source = jaxtraj.WindowSource(episodes, OFFSETS)
    batches = iter(jaxtraj.batches(source, args.batch_size, seed=0, transform=norm, device=mesh))

    sample = source.take([0])
    policy = Policy(sample["action"].shape[1:])

    def new_state():
        params = policy.init(jax.random.key(0), sample["obs"])
        return TrainState.create(apply_fn=policy.apply, params=params, tx=optax.adamw(1e-3))

    state = jax.jit(new_state, out_shardings=jax.NamedSharding(mesh, jax.P()))()

    folder = (args.checkpoints or Path(tempfile.mkdtemp(prefix="jaxtraj-run-"))).resolve()
    options = ocp.CheckpointManagerOptions(max_to_keep=2, cleanup_tmp_directories=True)
    with ocp.CheckpointManager(folder, options=options) as checkpoints:
        done = checkpoints.latest_step() or 0
        if done:
            items = {"state": ocp.args.StandardRestore(state), "data": ocp.args.JsonRestore()}
            restored = checkpoints.restore(done, args=ocp.args.Composite(**items))
            state = restored["state"]
            batches.set_state(restored["data"])
            log(f"resumed after step {done}")

        for step in range(done + 1, args.steps + 1):
            state, loss = train_step(state, next(batches))
            if step % args.save_every == 0 or step == args.steps:
                # The iterator's state is the same on every host, so one JSON file serves any
                # number of them. Grain's own handler would write a file for each host.
                data = ocp.args.JsonSave(batches.get_state())
                items = {"state": ocp.args.StandardSave(state), "data": data}
                checkpoints.save(step, args=ocp.args.Composite(**items))
                log(f"step {step}: loss {loss:.4f}")

    if jax.process_index() == 0:
        norm.save(folder / "normalizer.json")
    log(f"the checkpoints are in {folder}")


if __name__ == "__main__":
    main()
