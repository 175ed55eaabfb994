"""Writes ball.h5: a ball that is pushed to a random place, in D4RL's flat layout."""

from pathlib import Path

import h5py
import numpy as np

EPISODES, STEPS, SECONDS_A_STEP = 120, 24, 0.1


def main():
    rng = np.random.default_rng(0)
    position, target = rng.uniform(-1, 1, (2, EPISODES, 2))
    velocity, states, pushes = np.zeros_like(position), [], []
    for _ in range(STEPS):
        push = 5 * (target - position) - 3.5 * velocity + rng.normal(0, 0.1, position.shape)
        states.append(np.hstack([position, velocity]))
        pushes.append(push.clip(-3, 3))
        velocity = velocity + SECONDS_A_STEP * pushes[-1]
        position = position + SECONDS_A_STEP * velocity
    with h5py.File(Path(__file__).with_name("ball.h5"), "w") as file:
        for name, steps in {"observations": states, "actions": pushes}.items():
            file[name] = np.stack(steps, axis=1, dtype=np.float32).reshape(EPISODES * STEPS, -1)
        file["timeouts"] = np.arange(EPISODES * STEPS) % STEPS == STEPS - 1


if __name__ == "__main__":
    main()
