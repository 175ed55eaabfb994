"""Data-parallel training that resumes exactly, on one device, several, or several hosts.

One host; run it again after a crash, and it goes on from the last checkpoint:

    python examples/train_distributed.py --checkpoints FOLDER

Several hosts, each with the dataset and the same shared FOLDER. Their number may change between
runs. Under Slurm or Open MPI, or on a TPU pod, `--cluster` replaces the last three options.

    python examples/train_distributed.py --checkpoints FOLDER \\
        --coordinator HOST_0:1234 --num-processes 2 --process-id 0
"""

import tempfile
from pathlib import Path

import common
import jax
import numpy as np

import jaxtraj


def parse_arguments():
    parser = common.command_line(__doc__, steps=1000)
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
    common.log(f"{jax.device_count()} device(s) on {jax.process_count()} host(s)")

    # Every host makes the same calls, and reads only its own devices' rows of each batch.
    episodes = jaxtraj.load(args.dataset, keys=["obs", "action"], exclude="<images>")
    norm = jaxtraj.Normalizer.fit(episodes, {"obs": "standard", "action": "standard"})
    source = jaxtraj.WindowSource(episodes, common.OFFSETS)
    batches = jaxtraj.batches(source, args.batch_size, seed=args.seed, transform=norm, device=mesh)

    def new_state():
        policy = common.Policy(common.chunk_of(source))
        return common.new_state(policy, source.take([0])["obs"], seed=args.seed)

    state = jax.jit(
        new_state, out_shardings=jax.NamedSharding(mesh, jax.sharding.PartitionSpec())
    )()
    folder = (args.checkpoints or Path(tempfile.mkdtemp(prefix="jaxtraj-run-"))).resolve()
    common.train_resumably(state, batches, args.steps, folder, args.save_every)

    if jax.process_index() == 0:
        norm.save(folder / "normalizer.json")
    common.log(f"the checkpoints are in {folder}")


if __name__ == "__main__":
    main()
