"""What we export, read by LeRobot's own reader and trained on by one of its policies.

Set JAXTRAJ_LEROBOT_PYTHON to a Python that has lerobot 0.7.1. This takes about a minute.
"""

import os
import shutil
import subprocess
import warnings
from pathlib import Path

import numpy as np
import pytest
from builders.exports import assert_statistics, frames, tree
from helpers import ROOT, flat, load
from insides import set_limits

import jaxtraj

# Each source's file, the leaf that stands for its state, and its rate.
SOURCES = {
    "train_maniskill": ("recorded/maniskill/pickcube_rgb_depth_seg.h5", "obs/agent/qpos", 20),
    "train_robomimic": ("recorded/robomimic/lift_image.hdf5", "obs/robot0_joint_pos", 20),
    "train_rlds": ("public/rlds_bridge", "obs/state", 5),
}
KILLED = [f"killed_{number}" for number in range(7)]
NAMES = {"reward": "next.reward", "done": "next.done", "success": "next.success"}


def unusual(number):
    own, steps = tree(number, 6), np.arange(6)
    own["obs"] |= {"odd": frames(steps + number, 17, 33), "pose": own["action"][..., None] * [1, 2]}
    own |= {"half": steps.astype(np.float16), "note": steps.astype(str).astype(object)}
    return own | {"wide": np.stack([steps, steps + 2**31], 1).astype(np.uint32)}


def write_killed(folder, patch):
    """What a kill leaves before each rename of the third episode, which widens the list."""
    path, names, replace = folder / "unusual", iter(KILLED), os.replace
    meta = [{"task": "a", "score": 1}, {"task": "a"}, {"task": "ö", "score": 0.5, "seed": 2}]

    def copying(source, destination):
        if "observation.odd" not in str(destination):
            shutil.copytree(path, folder / next(names))
        replace(source, destination)

    set_limits(patch, export_episodes_per_list=1)
    with jaxtraj.Writer(path, format="lerobot", fps=29.97) as writer:
        writer.add(unusual(0), meta[0])
        writer.add(unusual(1), meta[1])
        with patch.context() as inner:
            inner.setattr(os, "replace", copying)
            writer.add(unusual(2), meta[2])
    episodes = jaxtraj.from_episodes([unusual(number) for number in range(3)], meta=meta)
    return {"unusual": episodes} | dict.fromkeys(KILLED, episodes[:2])


def write_skipping(folder):
    """Its files' numbers have a gap."""

    def spoilt(rows):
        if (rows == bad).all(axis=(1, 2, 3)).any():
            raise jaxtraj.FormatError("it is damaged")
        return rows

    trees = [tree(n, 6) for n in range(3)]
    for number, own in enumerate(trees):
        own["obs"] = {"state": own["action"], "image": frames(np.arange(6) + 10 * number, 48, 64)}
    episodes, bad = (
        jaxtraj.from_episodes(trees, meta=[{"task": "a"}] * 3),
        trees[1]["obs"]["image"][3],
    )
    options = {"format": "lerobot", "fps": 10, "on_error": "skip"}
    episodes.map({"obs/image": spoilt}).save(folder / "skipping", **options)
    return {"skipping": episodes[[0, 2]]}


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    if not (python := os.environ.get("JAXTRAJ_LEROBOT_PYTHON")):
        pytest.skip("set JAXTRAJ_LEROBOT_PYTHON to a Python that has lerobot 0.7.1")
    folder = tmp_path_factory.mktemp("exported")
    data = Path(os.environ.get("JAXTRAJ_TEST_DATA", ROOT.parent / "shared/data"))
    with warnings.catch_warnings(), pytest.MonkeyPatch.context() as patch:
        warnings.simplefilter("ignore")
        sources = {}
        for name, (path, state, fps) in SOURCES.items():
            if (data / path).exists():
                rename = {"obs/state": state} if state != "obs/state" else None
                sources[name] = load(data / path, rename=rename, limit=6)
                sources[name].save(folder / name, format="lerobot", fps=fps)
        sources |= write_killed(folder, patch) | write_skipping(folder)
    command = [python, ROOT / "tests/read_with_lerobot.py", *(folder / name for name in sources)]
    subprocess.run(command, check=True, env=os.environ | {"HF_HOME": str(folder / "hub")})
    return folder, sources


def both_sides(exported, name):
    folder, sources = exported
    if name not in sources:
        pytest.skip("the recording is not there; set JAXTRAJ_TEST_DATA")
    leaves = flat(sources[name].steps())
    features = {
        NAMES.get(path, path.replace("obs/", "observation.").replace("/", ".")): values
        for path, values in leaves.items()
    }
    return sources[name], features, dict(np.load(folder / f"{name}.npz"))


def is_video(values):
    return values.dtype == np.uint8 and values.ndim == 4


def assert_frames(theirs, ours):
    error = np.abs(np.moveaxis(theirs, -3, -1).astype(int) - ours)
    # Its own encoder is off by 4.5 on the smallest of these frames too.
    assert error.mean() < 5 and error.mean(axis=(-3, -2, -1)).max() < 8


@pytest.mark.parametrize("name", [*SOURCES, "unusual", "skipping", *KILLED])
def test_values_and_windows_by_its_reader(exported, name):
    episodes, features, found = both_sides(exported, name)
    tasks = [own["task"] or own["env_id"] for own in episodes.meta]
    assert found["item/task"].tolist() == np.repeat(tasks, episodes.lengths).tolist()
    rows, ends = np.arange(episodes.num_steps)[:, None], episodes.lengths.cumsum()
    first, end = (np.repeat(x, episodes.lengths)[:, None] for x in (ends - episodes.lengths, ends))
    for key, values in features.items():
        theirs = found[f"item/{key}"]
        if is_video(values):
            assert_frames(theirs, values)
            assert_frames(found[f"window/{key}"], values[np.maximum(rows + np.r_[-1, 0], first)])
        else:  # It gives all floats as float32.
            np.testing.assert_array_equal(theirs, values.astype(theirs.dtype).reshape(theirs.shape))
    ahead = rows + np.arange(3)
    action = features["action"].astype(np.float32)
    np.testing.assert_array_equal(found["window/action"], action[np.minimum(ahead, end - 1)])
    np.testing.assert_array_equal(found["window/action_is_pad"], ahead >= end)


@pytest.mark.parametrize("name", [*SOURCES, "unusual"])
def test_both_readers_give_the_same_frames(exported, name):
    _, features, found = both_sides(exported, name)
    ours = flat(load(exported[0] / name).steps())
    for key in (key for key, values in features.items() if is_video(values)):
        own = ours[key.replace("observation", "obs").replace(".", "/")]
        np.testing.assert_array_equal(np.moveaxis(found[f"item/{key}"], 1, -1), own)


@pytest.mark.parametrize("name", [*SOURCES, "unusual"])
def test_its_statistics_are_numpys(exported, name):
    episodes, features, found = both_sides(exported, name)
    for key, values in features.items():
        if values.dtype != object:
            prefix = f"stats/{key}/"
            own = {k.removeprefix(prefix): v for k, v in found.items() if k.startswith(prefix)}
            rows = values.reshape(-1, values.shape[-1] if values.ndim > 1 else 1)
            assert_statistics(own, rows / 255 if is_video(values) else rows, episodes.num_steps)


@pytest.mark.parametrize("name", SOURCES)
def test_its_policy_learns(exported, name):
    losses = both_sides(exported, name)[2]["losses"]
    assert np.isfinite(losses).all() and losses[-1] < losses[0]
