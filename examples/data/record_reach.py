"""Writes reach.npz: a drawn arm of two joints goes to the dot that its instruction names."""

from pathlib import Path

import numpy as np

SIDE, LINK, STEPS = 64, 0.45, 12
COLOURS = {"red": (220, 40, 40), "green": (40, 180, 60), "blue": (50, 80, 230)}
# The angles of the two joints at which the hand is on each dot, give or take.
PLACES = np.array([[-0.3, 1.0], [0.6, 1.9], [2.2, 0.8]])
PIXELS = np.stack(np.meshgrid(np.linspace(-1, 1, SIDE), np.linspace(1, -1, SIDE)), axis=-1)


def elbow_and_hand(joints):
    angles = np.cumsum(joints)
    return np.cumsum(LINK * np.column_stack([np.cos(angles), np.sin(angles)]), axis=0)


def drawn(joints, dots):
    frame = np.full((SIDE, SIDE, 3), 235, np.uint8)
    for dot, colour in zip(dots, COLOURS.values()):
        frame[np.linalg.norm(PIXELS - dot, axis=-1) < 0.12] = colour
    elbow, hand = elbow_and_hand(joints)
    for point in [*np.linspace((0, 0), elbow, 12), *np.linspace(elbow, hand, 12)]:
        frame[np.linalg.norm(PIXELS - point, axis=-1) < 0.05] = 60
    return frame


def episode(rng, chosen):
    """An action is the change of the two angles, in degrees."""
    places = PLACES + rng.normal(0, 0.05, PLACES.shape)
    dots = [elbow_and_hand(place)[1] for place in places]
    start = rng.uniform((-0.5, 0.3), (2.5, 2.3))
    joints = places[chosen] + (start - places[chosen]) * 0.8 ** np.arange(STEPS + 1)[:, None]
    degrees = np.degrees(joints).astype(np.float32)
    frames = np.stack([drawn(angles, dots) for angles in joints])
    action, task = np.diff(degrees, axis=0), f"touch the {list(COLOURS)[chosen]} dot"
    return {"obs_state": degrees, "obs_image": frames, "action": action, "task": task}


def main():
    rng = np.random.default_rng(0)
    episodes = [episode(rng, number % len(COLOURS)) for number in range(36)]
    arrays = {key: np.stack([each[key] for each in episodes]) for key in episodes[0]}
    np.savez_compressed(Path(__file__).parent / "reach.npz", **arrays)


if __name__ == "__main__":
    main()
