"""How often `jaxtraj check --propose` misses a fault, and how often it proposes a wrong edit.

python benchmarks/proposals.py

Real recordings are checked as they are, and then with one kind of fault put into every fifth
episode. A fault is found if the episode's edits remove it and little else. Any new edit of another
episode is a false alarm. The files are those of JAXTRAJ_TEST_DATA.
"""

import collections
import os
import warnings
from pathlib import Path

import numpy as np

import jaxtraj
from jaxtraj._checks.proposals import proposals

DATA = Path(os.environ.get("JAXTRAJ_TEST_DATA", Path(__file__).parents[2] / "shared/data"))
SOURCES = {
    "PickCube": "recorded/maniskill/pickcube.state.pd_ee_delta_pos.physx_cpu.h5",
    "PickCube RGB": "recorded/bench/pickcube.rgbd.pd_ee_delta_pos.physx_cpu.h5",
    "Lift": "recorded/robomimic/lift_low_dim.hdf5",
    "PointMaze": "recorded/minari/pointmaze_dict-v0",
    "Bridge": "public/rlds_bridge",
    "reBot arm": "public/lerobot_v30_no_camera",
}
OPTIONS = {
    "Bridge": {"split": "train", "keys": ["obs/state", "obs/image_0", "action"]},
    "PickCube RGB": {"exclude": ["obs/sensor_param", "obs/sensor_data/*/depth"], "limit": 10},
}
# Steps by which an edit may be off, and how many episodes there are to one with a fault.
SLACK, EVERY = 3, 5


def flat(tree, prefix=""):
    for key, value in tree.items():
        yield from (
            flat(value, f"{prefix}{key}/") if type(value) is dict else [(prefix + key, value)]
        )


def trees_of(name, rng):
    episodes = jaxtraj.load(DATA / SOURCES[name], **OPTIONS.get(name, {}))
    resized = {path: lambda x: x[:, ::4, ::4] for path in episodes.paths if "rgb" in path}
    trees = [dict(flat(tree)) for tree in episodes.select(["obs", "action"]).map(resized)]
    if name != "reBot arm":
        return trees
    # Its one episode, without the rests at its ends, at ten other paces and reaches.
    moving = {path: values[85:665] for path, values in trees[0].items()}
    variants = []
    for _ in range(10):
        steps = np.arange(0, 580, rng.uniform(0.8, 1.25)).astype(int)
        gain = rng.uniform(0.8, 1.2, 7).astype(np.float32)
        variants.append({p: x[0] + gain * (x[steps] - x[0]) for p, x in moving.items()})
    return variants


def edits_of(trees):
    episodes = jaxtraj.from_episodes(trees)
    found = collections.defaultdict(list)
    for meta, edit in proposals(episodes, jaxtraj.check(episodes)):
        found[meta["id"]].append(edit)
    return found


def length(tree):
    return len(tree["action"])


def joined(*trees):
    return {path: np.concatenate([tree[path] for tree in trees]) for path in trees[0]}


def part(tree, start, stop=None):
    return {path: values[start:stop] for path, values in tree.items()}


def rest(tree, step, count, rng):
    """The arm holds still, with a flicker in its sensors. A delta action is zero meanwhile."""
    held = {path: np.repeat(values[[step]], count, axis=0) for path, values in tree.items()}
    for path, values in held.items():
        if path != "action" and values.dtype.kind == "f":
            usual = np.abs(np.diff(tree[path], axis=0)).mean(axis=0)
            values += (0.02 * usual * rng.normal(size=values.shape)).astype(values.dtype)
    if np.abs(tree["action"]).max() < 10:
        held["action"][:, :-1] = 0
    return held


def spoiled(tree, paths, start, stop, value=None):
    tree = {path: values.copy() for path, values in tree.items()}
    for path in paths:
        tree[path][start:stop] = tree[path][start - 1] if value is None else value
    return tree, {"invalid": [(start, stop)]}


def state_of(tree):
    return [p for p, x in tree.items() if p != "action" and x.dtype.kind == "f"]


# Each takes an episode, and another that is not in the dataset. It gives the episode with a fault
# and the right edit, or `None` where the fault does not apply.


def idle_start(tree, other, rng):
    count = int(rng.integers(15, 60))
    return joined(rest(tree, 0, count, rng), tree), {"keep": [(count, count + length(tree))]}


def idle_end(tree, other, rng):
    return joined(tree, rest(tree, -1, int(rng.integers(15, 60)), rng)), {
        "keep": [(0, length(tree))]
    }


def pause_inside(tree, other, rng):
    at = int(length(tree) * rng.uniform(0.3, 0.7))
    return joined(part(tree, 0, at), rest(tree, at, 200, rng), part(tree, at)), {}


def bleed_at_start(tree, other, rng):
    count = int(rng.integers(1, max(3, length(tree) // 8)))
    return joined(part(other, -count), tree), {"keep": [(count, count + length(tree))]}


def bleed_at_end(tree, other, rng):
    count = int(rng.integers(1, max(3, length(tree) // 8)))
    return joined(tree, part(other, 0, count)), {"keep": [(0, length(tree))]}


def attempts_with_a_reset(tree, other, rng):
    both = joined(tree, other)
    return both, {"keep": [(0, length(tree)), (length(tree), length(both))]}


def attempts_with_a_return(tree, other, rng):
    """The arm is moved back at its own pace, and rests. The way back may be kept or not."""
    if "obs/state" not in tree or length(tree) < 100:
        return None
    shares = np.linspace(0, 1, 20, dtype=np.float32)[:, None]
    back = {path: x[-1] + shares * (other[path][0] - x[-1]) for path, x in tree.items()}
    both = joined(tree, back, rest(other, 0, 40, rng), other)
    return both, {"keep": [(0, length(tree) + 20), (length(both) - length(other), length(both))]}


def non_finite(tree, other, rng):
    start = int(rng.integers(2, length(tree) - 5))
    return spoiled(tree, state_of(tree)[:1], start, start + int(rng.integers(1, 4)), np.nan)


def frozen_state(tree, other, rng):
    start = length(tree) // 5
    return spoiled(tree, state_of(tree), start, start + 15) if length(tree) >= 25 else None


def frozen_camera(tree, other, rng):
    cameras = [path for path, values in tree.items() if values.ndim == 4]
    start = length(tree) // 5
    return spoiled(tree, cameras, start, start + 25) if cameras and length(tree) >= 40 else None


def duplicate(tree, other, rng):
    return tree, {"drop": True}


def noisy_copy(tree, other, rng):
    """By a hundredth of each dimension's deviation, and a few levels in each pixel."""

    def noisy(x):
        if x.dtype == np.uint8:
            return (x + rng.integers(-3, 4, x.shape)).clip(0, 255).astype(x.dtype)
        if x.dtype.kind != "f":
            return x
        return (x + 0.01 * x.std(axis=0) * rng.normal(size=x.shape)).astype(x.dtype)

    return {path: noisy(values) for path, values in tree.items()}, {"drop": True}


def trimmed_copy(tree, other, rng):
    if length(tree) < 15:
        return None
    start, end = rng.integers(1, max(2, length(tree) // 8), 2)
    half = {p: x.astype(np.float16).astype(x.dtype) for p, x in tree.items()}
    return part(half, start, -end), {"drop": True}


FAULTS = [
    *(idle_start, idle_end, pause_inside, bleed_at_start, bleed_at_end, attempts_with_a_reset),
    *(attempts_with_a_return, non_finite, frozen_state, frozen_camera),
    *(duplicate, noisy_copy, trimmed_copy),
]


def is_right(edits, expected):
    found = {"invalid": [edit["steps"] for edit in edits if "steps" in edit] or None}
    for key in ("keep", "drop"):
        found[key] = next((edit[key] for edit in edits if key in edit), None)
    for key, own in found.items():
        if np.shape(own) != np.shape(expected.get(key)) or (own is None) == (key in expected):
            return False
        if key != "drop" and own and np.abs(np.subtract(own, expected[key])).max() > SLACK:
            return False
    return True


def measure(trees, fault, rng):
    """Faults put in, faults missed or edited wrongly, other episodes, and false alarms."""
    counts = np.zeros(4, int)
    for turn in range(min(EVERY, -(-20 * EVERY // len(trees)))):
        chosen = range(turn, len(trees) - 1, EVERY)
        data, expected = dict(enumerate(trees)), {}
        for number in chosen:
            if made := fault(trees[number], data.pop(number + 1), rng):
                place = len(trees) + number if "drop" in made[1] else number
                data[place], expected[place] = made
        if not expected:
            continue
        edits = dict(zip(data, map(edits_of(list(data.values())).__getitem__, range(len(data)))))
        missed = [n for n in expected if not is_right(edits[n], expected[n])]
        alarms = [n for n in data if n not in expected and edits[n]]
        counts += len(expected), len(missed), len(data) - len(expected), len(alarms)
    return counts


def as_it_is():
    episodes_seen = 0
    for path in sorted([*DATA.glob("recorded/*/*"), *DATA.glob("public/*/*.h5")]) + [
        DATA / SOURCES[name] for name in ("Bridge", "reBot arm")
    ]:
        if path.suffix != ".json" and "killed" not in path.name:
            episodes = jaxtraj.load(path, cache="low_dim")
            episodes_seen += len(episodes)
            for meta, edit in proposals(episodes, jaxtraj.check(episodes)):
                print(f"{path.name}, {meta['name']} of {meta['length']} steps: {edit}")
    print(f"Those are all edits of {episodes_seen} episodes as they are.\n")


def main():
    warnings.simplefilter("ignore")
    as_it_is()
    rng = np.random.default_rng(1)
    sources = {name: trees_of(name, rng) for name in SOURCES}
    print("| Missed, of those put in |", " | ".join(sources), "| False alarms |")
    print("|---" * (len(sources) + 2) + "|")
    for fault in FAULTS:
        counts = np.array([measure(trees, fault, rng) for trees in sources.values()])
        cells = [f"{missed} of {count}" if count else "" for count, missed, _, _ in counts]
        alarms = f"{counts[:, 3].sum()} of {counts[:, 2].sum()}"
        print(f"| {fault.__name__.replace('_', ' ')} |", " | ".join(cells), f"| {alarms} |")


if __name__ == "__main__":
    main()
