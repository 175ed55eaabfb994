"""One policy for three unlike robots, told what to do by a goal or by an instruction.

Run it again with the same FOLDER and --steps, and it goes on from the last checkpoint, exactly:

    python examples/train_generalist.py [--checkpoints FOLDER]
"""

import functools
import tempfile
from pathlib import Path

import common
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxtraj

OFFSETS = {"obs/state": range(-1, 1), "action": range(4)}


def load_robots():
    """Three layouts, with other widths and units. The ball has no camera and no instruction."""
    keys = ["obs/image", "obs/state", "action"]
    names = {"obs/image": "obs/sensor_data/base_camera/rgb", "obs/state": "obs/agent/qpos"}
    panda = jaxtraj.load(common.DATA / "pickcube_rgb.h5", rename=names, keys=keys)
    panda = panda.with_meta(task=["pick up the cube"] * len(panda))
    planar = jaxtraj.load(common.DATA / "reach.npz", options={"episodes": "axis"})
    ball = jaxtraj.load(common.DATA / "ball.h5", rename={"obs/state": "obs"}, keys=keys[1:])
    robots = jaxtraj.concat({"panda": panda, "planar": planar, "ball": ball}, pad=True)
    return robots.select(["*", "task_id"])


def windows(episodes):
    return jaxtraj.WindowSource(episodes, OFFSETS, goals={"goal": jaxtraj.Future("obs")})


def bags_of_words(tasks):
    """For each task, which words of the vocabulary it has."""
    vocabulary = sorted({word for task in tasks for word in task.split()})
    return np.float32([[word in task.split() for word in vocabulary] for task in tasks])


def conditioned(batch, rng, *, norm, words, goal_share):
    """A record with an instruction keeps either that or its goal, so that each alone will do."""
    batch = norm(batch)
    by_goal = ~batch["present"]["task_id"] | (rng.random(len(batch["task_id"])) < goal_share)
    for leaf in batch["goal"].values():
        leaf[~by_goal] = 0
    return batch | {"words": words[batch["task_id"]] * ~by_goal[:, None]}


class Generalist(nn.Module):
    chunk: tuple[int, int]
    robots: int

    @nn.compact
    def __call__(self, batch):
        x = jnp.concatenate([batch["obs"]["image"], batch["goal"]["image"]], axis=-1) / 255
        for features, size in [(8, 4), (16, 4)]:
            x = nn.gelu(nn.Conv(features, (size, size), size)(x))
        seen = nn.Dense(16)(x.reshape(len(x), -1))
        robot = jax.nn.one_hot(batch["dataset_id"], self.robots)
        inputs = [seen, robot, batch["words"], batch["obs"]["state"], batch["goal"]["state"]]
        return common.Policy(self.chunk, width=256)(inputs)


def error(predicted, batch):
    """The squared error summed over the real steps and dimensions, and their number."""
    real = batch["mask"]["action"][..., None] & batch["present"]["action"][:, None]
    return jnp.stack([jnp.square(predicted - batch["action"]).sum(where=real), real.sum()])


def loss(apply, params, batch):
    total, count = error(apply(params, batch), batch)
    return total / count


@jax.jit
def held_out_errors(state, batch):
    """The policy's, and that of the robot's mean action, which is 0 once it is normalised."""
    return jnp.stack([error(state.apply_fn(state.params, batch), batch), error(0, batch)])


def report(name, state, episodes, prepare, batch_size):
    def losses(goal_share):
        transform = functools.partial(prepare, goal_share=goal_share)
        once = {"shuffle": False, "num_epochs": 1, "remainder": "pad", "device": "all"}
        batches = jaxtraj.batches(windows(episodes), batch_size, transform=transform, **once)
        totals, counts = sum(jax.device_get(held_out_errors(state, b)) for b in batches).T
        return totals / counts

    by_goal, baseline = losses(goal_share=1)
    told = f", {losses(goal_share=0)[0]:.4f} by instruction" if episodes.meta[0]["task"] else ""
    common.log(
        f"{name}: held-out loss {by_goal:.4f} by goal{told}; "
        f"predicting its mean action gives {baseline:.4f}"
    )


def main():
    parser = common.command_line(__doc__, steps=2000, batch_size=64, dataset=None)
    parser.add_argument("--checkpoints", type=Path, help="by default, a new temporary folder")
    parser.add_argument("--save-every", type=int, default=500)
    args = parser.parse_args()

    robots = load_robots()
    print(robots)
    train, held_out = robots.split(0.25, stratify="dataset")
    source = windows(train)
    norm = jaxtraj.Normalizer.fit(source, {"obs": "standard", "action": "standard"}, by="dataset")
    prepare = functools.partial(conditioned, norm=norm, words=bags_of_words(robots.tasks))
    transform = functools.partial(prepare, goal_share=0.5)
    batches = jaxtraj.batches(
        source,
        args.batch_size,
        seed=args.seed,
        balance="dataset",
        transform=transform,
        device="all",
    )

    first = next(iter(batches))
    policy = Generalist(common.chunk_of(source), len(robots.info["datasets"]))
    state = common.new_state(
        policy, first, optax.cosine_decay_schedule(2e-3, args.steps), args.seed
    )
    state = jax.device_put(
        state, jax.NamedSharding(first["action"].sharding.mesh, jax.sharding.PartitionSpec())
    )
    folder = args.checkpoints or Path(tempfile.mkdtemp(prefix="jaxtraj-generalist-"))
    state = common.train_resumably(state, batches, args.steps, folder, args.save_every, loss)

    for name in robots.info["datasets"]:
        report(name, state, held_out.filter(dataset=name), prepare, args.batch_size)
    common.save(folder, state.params, norm, tasks=robots.tasks)


if __name__ == "__main__":
    main()
