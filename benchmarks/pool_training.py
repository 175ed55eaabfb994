"""Whether `pool` and `run` harm training: one small image policy, in each order, three seeds each.

python benchmarks/pool_training.py    (about three minutes of one core)

A scripted gripper carries a block to a goal, again and again, on a table whose colours, light and
clutter differ between episodes. It moves half a pixel a step, so neighbouring frames are nearly
the same, as they are in real video. The policy predicts the motion from one rendered frame.
"""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxtraj

EPISODES, HELD_OUT, SIDE = 320, 100, 32
SHORTEST, LENGTH, LONGEST = 192, 256, 320
BATCH_SIZE, EPOCHS, SEEDS = 32, 2, 3
STEPS = EPOCHS * EPISODES * LENGTH // BATCH_SIZE
STEPS_A_CALL = 64
ORDERS = {
    "Full shuffle": {},
    "`pool=32`": {"pool": 32},
    "`pool=128`": {"pool": 128},
    "`pool=32, run=64`": {"pool": 32, "run": 64},
    "`pool=128, run=64`": {"pool": 128, "run": 64},
    "`pool=512, run=64`": {"pool": 512, "run": 64},
    "`pool=512, run=16`": {"pool": 512, "run": 16},
}
SPEED, MARGIN = 0.5, 3
# The size of each layer's square patches, and its channels; then the widths of the dense layers.
PATCHES, WIDTHS = [(2, 12), (2, 24), (2, 32)], [64, 2]


def demonstrations(count: int, seed: int) -> jaxtraj.Episodes:
    rng = np.random.default_rng(seed)

    def somewhere() -> np.ndarray:
        return rng.uniform(MARGIN, SIDE - MARGIN, (count, 2))

    frames = np.empty((count, LONGEST, SIDE, SIDE, 3), np.uint8)
    actions = np.empty((count, LONGEST, 2), np.float32)
    slope = rng.normal(0, 1, (count, 1, 1, 3)) * np.linspace(-15, 15, SIDE)[:, None]
    table = (rng.uniform(50, 130, (count, 1, 1, 3)) + slope).repeat(SIDE, axis=1).astype(np.float32)
    for _ in range(3):
        table = with_disc(table, somewhere(), 2.5, rng.uniform(30, 150, (count, 1, 1, 3)))
    light = rng.uniform(0.7, 1, (count, 1, 1, 1)).astype(np.float32)
    gripper, block, goal = somewhere(), somewhere(), somewhere()
    is_held = np.zeros((count, 1), bool)
    for t in range(LONGEST):
        frame = with_disc(table, goal, 3, [30, 230, 30])
        frame = with_disc(frame, block, 2.5, [240, 30, 30])
        frames[:, t] = with_disc(frame, gripper, 1.5, [240, 240, 255]) * light

        way = np.where(is_held, goal, block) - gripper
        distance = np.linalg.norm(way, axis=1, keepdims=True)
        actions[:, t] = way / np.maximum(distance, 1)
        gripper = gripper + SPEED * (actions[:, t] + rng.normal(0, 0.2, (count, 2)))
        block = np.where(is_held, gripper, block)
        has_arrived = distance < 1
        is_done = has_arrived & is_held
        block, goal = np.where(is_done, somewhere(), block), np.where(is_done, somewhere(), goal)
        is_held ^= has_arrived
    lengths = np.linspace(SHORTEST, LONGEST, count).round().astype(int)
    is_kept = np.arange(LONGEST) < lengths[:, None]
    return jaxtraj.from_steps({"image": frames[is_kept], "action": actions[is_kept]}, lengths)


def with_disc(frames: np.ndarray, centres: np.ndarray, radius: float, colour) -> np.ndarray:
    """With a soft edge, so that a frame shows motions of less than a pixel."""
    y, x = (np.arange(SIDE) - centres.T[:, :, None]).astype(np.float32)
    cover = np.clip(radius + 0.5 - np.sqrt(y[:, :, None] ** 2 + x[:, None] ** 2), 0, 1)
    return frames + cover[..., None] * (np.asarray(colour, np.float32) - frames)


def new_policy(seed: int) -> list:
    rng, shapes, side, width = np.random.default_rng(seed), [], SIDE, 3
    for patch, channels in PATCHES:
        shapes.append((patch * patch * width, channels))
        side, width = side // patch, channels
    shapes += itertools.pairwise([side * side * width, *WIDTHS])
    layers = [(rng.normal(0, n**-0.5, (n, m)), np.zeros(m)) for n, m in shapes]
    return jax.tree.map(jnp.float32, layers)


@jax.jit
def loss(policy: list, batch: dict) -> jax.Array:
    x = batch["image"] / 64 - 1.5
    for (patch, _), (kernel, bias) in zip(PATCHES, policy):
        count, side = len(x), x.shape[1] // patch
        x = x.reshape(count, side, patch, side, -1).swapaxes(2, 3).reshape(count * side**2, -1)
        x = jax.nn.relu(x @ kernel + bias).reshape(count, side, side, -1)
    (hidden, hidden_bias), (last, last_bias) = policy[len(PATCHES) :]
    x = jax.nn.relu(x.reshape(len(x), -1) @ hidden + hidden_bias)
    return jnp.mean((x @ last + last_bias - batch["action"]) ** 2)


OPTIMIZER = optax.adam(optax.warmup_cosine_decay_schedule(0, 3e-3, STEPS // 20, STEPS))


@jax.jit
def train_on(state: tuple, records: dict) -> tuple:
    """One step for each `BATCH_SIZE` of the records, in their order."""

    def step(state: tuple, batch: dict) -> tuple:
        policy, moments = state
        updates, moments = OPTIMIZER.update(jax.grad(loss)(policy, batch), moments)
        return (optax.apply_updates(policy, updates), moments), None

    batches = jax.tree.map(lambda x: x.reshape(-1, BATCH_SIZE, *x.shape[1:]), records)
    return jax.lax.scan(step, state, batches)[0]


def trained(source: jaxtraj.StepSource, seed: int, order: dict) -> list:
    policy = new_policy(seed)
    state = policy, OPTIMIZER.init(policy)
    size = STEPS_A_CALL * BATCH_SIZE
    for records in source.batched(size, seed=seed, num_epochs=EPOCHS, **order):
        state = jax.block_until_ready(train_on(state, records))
    return state[0]


def main() -> None:
    source = jaxtraj.StepSource(demonstrations(EPISODES, seed=0))
    held_out = jaxtraj.StepSource(demonstrations(HELD_OUT, seed=1))
    held_out = held_out.take(np.arange(0, len(held_out), 4))
    print(f"Predicting no motion has a loss of {np.mean(held_out['action'] ** 2):.3f}.\n")
    print("| Order | Open steps | Held-out loss | By seed |\n|---|---|---|---|")
    for name, order in ORDERS.items():
        losses = [float(loss(trained(source, seed, order), held_out)) for seed in range(SEEDS)]
        steps = order.get("pool", EPISODES) * order.get("run", LENGTH)
        by_seed = ", ".join(f"{own:.3f}" for own in losses)
        print(f"| {name} | {steps:,} | {np.mean(losses):.3f} | {by_seed} |", flush=True)


if __name__ == "__main__":
    main()
