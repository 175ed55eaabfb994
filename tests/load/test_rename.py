"""`rename=`, and the arguments of `from_steps` for flat data."""

import pickle
import tracemalloc

import h5py
import numpy as np
import pytest
from helpers import assert_same, flat, load
from samples import write_sample, writers

import jaxtraj
from jaxtraj.__main__ import main
from jaxtraj._formats.robomimic import RobomimicReader


def write(path, **arrays):
    with h5py.File(path, "w") as file:
        for number in range(2):
            for name, values in arrays.items():
                file[f"data/demo_{number}/{name.replace('__', '/')}"] = values + 100 * number
    return path


@pytest.mark.parametrize("name", sorted(writers()))
def test_every_format_gives_the_same_values_under_new_paths(tmp_path, name):
    sample = write_sample(name, tmp_path)
    camera = max(sample.episodes[0], key=lambda path: sample.episodes[0][path][0].nbytes)
    arguments = {"rename": {"obs/moved/eye": camera, "command": "action"}, "cache": "low_dim"}
    for _ in range(2):
        index = tmp_path / ".index"
        episodes = load(sample.path, keys=["obs/moved", "command"], index=index, **arguments)
        for found, stored in zip(episodes, sample.episodes, strict=True):
            actions = {"command" + p[6:]: v for p, v in stored.items() if p.startswith("action")}
            assert_same(found, actions | {"obs/moved/eye": stored[camera]}, sample.atol)


def test_the_other_arguments_see_the_new_paths(tmp_path):
    steps, frames = np.arange(5.0), np.full((5, 32, 32, 3), 7, np.uint8)
    path = write(tmp_path / "a.hdf5", cmd=steps, joints=steps + 10, cam__left=frames)
    episodes = load(
        path,
        rename={"action": "cmd", "obs/state": "joints", "obs/images": "cam"},
        keys=["obs", "action", "next_obs/state"],
        dtypes={"obs/state": "float32"},
        resize={"obs": (8, 8)},
        align="drop_first_action",
    )
    expected = {"action": steps[1:], "obs/images/left": frames[1:, :8, :8]}
    states = np.float32(steps + 10)
    assert_same(episodes[0], expected | {"obs/state": states[:-1], "next_obs/state": states[1:]})


def test_the_new_action_tells_the_length(tmp_path):
    path = write(tmp_path / "a.hdf5", cmd=np.arange(4), obs__q=np.arange(5))
    episodes = load(path, rename={"action": "cmd"}, keys=["*", "next_obs"])
    expected = {"action": np.arange(4), "obs/q": np.arange(4), "next_obs/q": np.arange(1, 5)}
    assert_same(episodes[0], expected)


def test_a_swap_takes_next_obs_along_and_gets_its_own_cache(tmp_path):
    a, b = np.zeros((4, 600)), np.ones((4, 600))
    stored = {"obs__a": a, "obs__b": b, "next_obs__a": a + 2, "next_obs__b": b + 2}
    path = write(tmp_path / "a.hdf5", actions=np.arange(4), **stored)
    load(path, keys=["obs", "next_obs"], cache="disk")
    swap = {"obs/a": "obs/b", "obs/b": "obs/a"}
    episodes = load(path, keys=["obs", "next_obs"], cache="disk", rename=swap)
    assert_same(episodes[0], {"obs/a": b, "obs/b": a, "next_obs/a": b + 2, "next_obs/b": a + 2})


@pytest.mark.parametrize(
    ("rename", "message"),
    [
        ({"action": "absolute"}, "cannot both be leaves.*'stored_action': 'action'"),
        ({"obs/q/inner": "absolute"}, "cannot both be leaves"),
        ({"x": "absolut"}, "`rename` has 'absolut'.*Did you mean 'absolute'"),
        ({"x": "obs/*"}, "no `\\*`"),
        ({"x": "absolute", "y": "absolute"}, "twice"),
    ],
)
def test_what_cannot_be_meant_is_refused(tmp_path, rename, message):
    steps = np.arange(4)
    path = write(tmp_path / "a.hdf5", actions=steps, absolute=steps + 9, obs__q=steps)
    with pytest.raises(ValueError, match=message):
        load(path, rename=rename, on_error="skip")
    both = {"action": "absolute", "stored_action": "action"}
    assert load(path, rename=both)[0]["action"].tolist() == [9, 10, 11, 12]


def test_the_command_line_renames(tmp_path, capsys):
    path = write(tmp_path / "a.hdf5", actions=np.arange(4), obs__q=np.arange(4))
    assert main(["info", str(path), "--rename", "obs/joints=obs/q"]) == 0
    assert "obs/joints" in capsys.readouterr().out


@pytest.mark.parametrize("align", [None, "drop_last_action", "drop_first_action"])
@pytest.mark.filterwarnings("ignore:Left out")
def test_from_steps_by_ends(align):
    rng = np.random.default_rng(0)
    for _ in range(10):
        ends, steps = rng.random(30) < 0.3, np.arange(30)
        episodes = jaxtraj.from_steps({"obs": steps, "action": -steps}, ends=ends, align=align)
        rows = [own for own in np.split(steps, np.flatnonzero(ends) + 1) if len(own) > bool(align)]
        views = ["goal_obs", *["next_obs"] * bool(align)]
        for found, own in zip(episodes.select(["*", *views]), rows, strict=True):
            expected = {"obs": own, "action": -own}
            if align:
                actions = own[1:] if align == "drop_first_action" else own[:-1]
                expected = {"obs": own[:-1], "action": -actions, "next_obs": own[1:]}
            assert_same(found, expected | {"goal_obs": np.full(len(expected["obs"]), own[-1])})


@pytest.mark.parametrize("marks", [{}, {"lengths": [3], "ends": [0, 0, 1]}, {"ends": [1, 2, 3]}])
def test_from_steps_refuses_unclear_marks(marks):
    with pytest.raises((TypeError, ValueError), match="`ends`"):
        jaxtraj.from_steps({"action": np.zeros(3)}, **marks)


@pytest.mark.parametrize("kind", ["contiguous", "gzip", "memory map"])
def test_from_steps_leaves_frames_on_disk(tmp_path, kind):
    frames = np.random.default_rng(0).integers(0, 4, (300, 64, 64, 3), np.uint8)
    layout = {"compression": "gzip", "chunks": (1, 64, 64, 3)} if kind == "gzip" else {}
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("run/frames", data=frames, **layout)
        file["actions"] = np.arange(300)
    np.save(tmp_path / "frames.npy", frames)
    with h5py.File(tmp_path / "a.h5") as file:
        stored = (
            np.load(tmp_path / "frames.npy", "r") if kind == "memory map" else file["run/frames"]
        )
        tracemalloc.start()
        episodes = jaxtraj.from_steps({"obs": stored, "action": file["actions"]}, [100, 200])
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < frames.nbytes / 10
    rows = np.array([250, 3, 101, 3])
    for copy in (episodes, pickle.loads(pickle.dumps(episodes))):
        assert_same(
            flat(jaxtraj.StepSource(copy).take(rows)), {"obs": frames[rows], "action": rows}
        )


def test_from_steps_copies_a_dataset_whose_file_may_yet_change(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["obs"] = np.ones((4, 5000))
        episodes = jaxtraj.from_steps({"obs": file["obs"]}, [4])
    with h5py.File(tmp_path / "a.h5") as file:
        (tmp_path / "a.h5").unlink()
        write(tmp_path / "a.h5", obs=np.zeros((4, 5000)))
        replaced = jaxtraj.from_steps({"obs": file["obs"]}, [4])
    assert episodes[0]["obs"].all() and replaced[0]["obs"].all()


def test_a_correction_names_its_leaf_by_the_new_path_also_from_an_index(tmp_path, monkeypatch):
    def listing(self, original=RobomimicReader.listing):
        self.corrected("changed", None, key="obs/x")
        return original(self)

    monkeypatch.setattr(RobomimicReader, "listing", listing)
    path = write(tmp_path / "a.hdf5", actions=np.arange(5.0), obs__x=np.ones(5))
    for _ in range(2):
        episodes = load(path, rename={"obs/y": "obs/x"}, index=tmp_path / "index")
        assert episodes.info["corrections"] == [{"change": "changed", "undo": None, "key": "obs/y"}]
