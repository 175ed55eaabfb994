"""HDF5 and `.npz` files in their owners' layouts."""

import json
import pickle
import re
import textwrap
import tracemalloc

import h5py
import numpy as np
import pytest
from builders.public_layouts import (
    RED,
    flags,
    hdf5,
    jpegs,
    ramp,
    write_public_layouts,
    write_real_robot,
)
from helpers import CACHE_MODES, ROOT, as_a_clone, assert_same, flat, load, python_blocks
from samples import write_sample
from samples.frames import decoded, encoded, padded, smooth_frames
from samples.lerobot import marked, marks, write_video

import jaxtraj
from jaxtraj.__main__ import main

STEPS = {"observations": ramp(10, 3), "actions": ramp(10, 2)}


def npz(path, arrays, save=np.savez):
    path.parent.mkdir(parents=True, exist_ok=True)
    save(path, **arrays)
    return path


@pytest.fixture(params=["npz", "compressed", "hdf5", "gzip"])
def write(request, tmp_path):
    return {
        "npz": lambda arrays: npz(tmp_path / "a.npz", arrays),
        "compressed": lambda arrays: npz(tmp_path / "a.npz", arrays, np.savez_compressed),
        "hdf5": lambda arrays: hdf5(tmp_path / "a.h5", arrays),
        "gzip": lambda arrays: hdf5(tmp_path / "a.h5", arrays, compression="gzip"),
    }[request.param]


def lengths(episodes):
    return [meta["length"] for meta in episodes.meta]


def firsts(episodes, path):
    return [flat(episode)[path][:, 0].tolist() for episode in episodes]


def pasted(message):
    """The result of each call in an error."""
    calls = re.findall(r"^\s*(jaxtraj\.load\(.*\))$", message, re.MULTILINE)
    return [eval(call, {"jaxtraj": jaxtraj}) for call in calls]


@pytest.mark.parametrize(
    ("marked_by", "options"),
    [
        ({"terminals": flags(10, 3), "timeouts": flags(10, 9)}, None),
        ({"terminals": flags(10, 3).astype(np.float32)[:, None]}, None),
        ({"dones": flags(10, 3, 9), "truncated": flags(10, 9)}, None),
        ({"episode_starts": flags(10, 0, 4)}, None),
        ({"episode_starts": [0, 4], "episode_lengths": [4, 6], "dones": flags(10, 9)}, None),
        ({"episode_ends": [4, 10]}, None),
        ({"indices": [4]}, None),
        ({"a": flags(10, 3), "b": flags(10, 9), "dones": flags(10, 1)}, {"ends": ["a", "b"]}),
        ({"timeouts": flags(10, 3), "terminals": flags(10, 1)}, {"ends": "truncated"}),
        ({"a": [3, 9]}, {"ends": "a"}),
        ({"a": [0.0, 4.0]}, {"starts": "a"}),
        ({"a/b": [4, 6]}, {"lengths": "a/b"}),
        ({"a": [4]}, {"splits": "a"}),
    ],
)
def test_marks_cut_flat_arrays(write, marked_by, options):
    episodes = load(write(STEPS | marked_by), options=options)
    assert firsts(episodes, "action") == firsts(episodes, "obs") == [[0, 1, 2, 3], [*range(4, 10)]]
    assert episodes.info["format"] == "arrays"


def layouts(rng):
    """Two episodes of 3 steps with a terminal observation, in each layout."""
    frames = smooth_frames(rng, 8).reshape(2, 4, 64, 64, 3)
    stack = {"cam": frames, "cmd": rng.normal(size=(2, 3, 2)), "score": np.array([5, 7])}
    joined = {name: np.concatenate(x) if x.ndim > 1 else x for name, x in stack.items()}
    groups = {f"runs/{n + 9}/{name}": x[n] for name, x in stack.items() for n in (1, 0)}
    longer = {name: np.concatenate([stack[name], stack[name][:, :2]], 1) for name in ("cam", "cmd")}
    return stack, [
        (stack, {"episodes": "axis"}),
        (stack | longer | {"n": [3, 3]}, {"episodes": "axis", "lengths": "n"}),
        (joined | {"n": [3, 3]}, {"lengths": "n"}),
        (groups | {"runs/version": 1}, {"episodes": "runs/*"}),
    ]


@pytest.mark.parametrize("layout", range(4))
def test_each_layout_keeps_its_terminal_observations_in_every_mode(write, layout, tmp_path):
    stack, stored = layouts(np.random.default_rng(0))
    arguments = {"options": stored[layout][1], "rename": {"action": "cmd", "obs/rgb": "cam"}}
    path, index = write(stored[layout][0]), {"index": tmp_path / "index", "stream": True}
    for mode in (*({"cache": cache} for cache in CACHE_MODES), index, index):
        episodes = load(path, keys=["*", "next_obs"], **arguments, **mode)
        assert [meta["score"] for meta in episodes.meta] == [5, 7]
        for n, episode in enumerate(pickle.loads(pickle.dumps(episodes))):
            expected = {"obs/rgb": stack["cam"][n, :3], "next_obs/rgb": stack["cam"][n, 1:]}
            assert_same(episode, expected | {"action": stack["cmd"][n]})


def test_flat_arrays_align_and_give_their_stored_next_obs(write):
    path = write(STEPS | {"dones": flags(10, 3), "next_observations": ramp(10, 3, 100)})
    assert firsts(load(path, keys="next_obs"), "next_obs")[0] == [100, 101, 102, 103]
    episodes = load(path, keys=["*", "next_obs"], align="drop_first_action")
    assert [firsts(episodes, path)[0] for path in ("obs", "action", "next_obs")] == [
        *([0, 1, 2], [1, 2, 3], [1, 2, 3])
    ]
    assert not [finding for finding in jaxtraj.check(episodes) if "unreadable" in finding.code]


@pytest.mark.parametrize(
    ("arrays", "cause", "offered"),
    [
        (STEPS | {"dones": flags(10, 7, 8, 9)}, "neighbouring", [[8, 1, 1], [10]]),
        (STEPS | {"dones": flags(10, 3), "indices": [5]}, "different", [[4, 6], [5, 5], [10]]),
        (STEPS | {"episode_lengths": [4, 5]}, "add up to 10", [[10]]),
        (STEPS | {"episode_ends": [3, 9]}, "rise to 10", [[4, 6], [10]]),
        (STEPS | {"is_first": flags(10, 0, 4)}, "'is_first' may mark", [[4, 6], [10]]),
        (STEPS | {"episode_id": np.arange(10) // 5}, "'episode_id' may mark.*from_steps", [[10]]),
        ({"obs": np.zeros((2, 5, 3)), "acts": np.zeros((2, 5), int)}, "first axis", [[5, 5], [2]]),
        (STEPS | {"dones_float": flags(10, 3) * 1.0}, "may mark", [[4, 6], [10]]),
        (STEPS | {"next.done": flags(10, 3)}, "may mark", [[4, 6], [10]]),
        (STEPS | {"not_done": ~flags(10, 3)}, "may mark", [[10]]),
        (STEPS | {"timestep": np.arange(10) % 5}, "may mark", [[10]]),
        (STEPS | {"episode": np.repeat([b"a", b"b"], 5)}, "may mark", [[10]]),
        (STEPS | {"episode_idx": [0, 4]}, "may mark", [[4, 6], [10]]),
        (STEPS | {"episode_offsets": [0, 4, 10]}, "may mark", [[10]]),
        (STEPS | {"episode_end_idx": [3, 6]}, "may mark", [[3, 3, 4], [10]]),
        ({"actions": np.zeros((2, 5, 3))}, "first axis", [[5, 5], [2]]),
        ({"obs": np.zeros((2, 6)), "acts": np.zeros((2, 5), int)}, "first axis", [[5, 5], [2]]),
        ({"states": np.zeros((2, 5, 3)), "acts": np.zeros((2, 5))}, "first axis", [[5, 5], [2]]),
        ({"r/1/acts": ramp(10, 2), "r/1/dones": flags(10, 3)}, "usual name", [[4, 6], [10]]),
        ({"obs": ramp(4, 2), "cmd": ramp(4, 2)}, "usual name for the action", [[4], [4]]),
        ({f"ep_{n}/actions": ramp(n, 2) for n in (2, 3)}, "usual name", [[2, 3]]),
        ({f"r/{n}/{x}": ramp(n, 2) for n in (2, 3) for x in ("q", "cmd")}, "usual", [[2, 3]] * 2),
    ],
)
@pytest.mark.filterwarnings("ignore:.*left out 'episode_")
def test_doubt_shows_the_arrays_and_calls_that_run(write, arrays, cause, offered):
    with pytest.raises(jaxtraj.FormatError, match=cause) as caught:
        load(write(arrays))
    for name, values in arrays.items():
        assert re.search(f"{name} +{re.escape(str(np.shape(values)))}", str(caught.value))
    assert [lengths(episodes) for episodes in pasted(str(caught.value))] == offered


def test_info_shows_the_same(tmp_path, capsys):
    assert main(["info", str(npz(tmp_path / "a.npz", {"q": ramp(4, 3), "cmd": ramp(4, 2)}))]) == 3
    assert pasted(capsys.readouterr().err)[0].paths == ["q", "action"]
    assert main(["info", str(tmp_path), "--rename", "action=cmd"]) == 0
    assert "arrays" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"ends": "dnoes"}, jaxtraj.FormatError, "Did you mean 'dones'"),
        ({"ends": "actions"}, jaxtraj.FormatError, "not a list of flags"),
        ({"lengths": "dones"}, jaxtraj.FormatError, "whole numbers"),
        ({"episodes": "runs/*"}, jaxtraj.FormatError, "no group matches"),
        ({"ends": "dones", "starts": "dones"}, ValueError, "Give one"),
        ({"episodes": "axis", "ends": "dones"}, ValueError, "flat arrays"),
        ({"episodes": 3}, TypeError, "pattern"),
    ],
)
def test_wrong_options(tmp_path, options, kind, message):
    with pytest.raises(kind, match=message):
        load(npz(tmp_path / "a.npz", STEPS | {"dones": flags(10, 3)}), options=options)


def test_arrays_of_another_length_are_never_cut_to_fit(write):
    arrays = STEPS | {"dones": flags(10, 3), "calibration": np.eye(3), "joints": ramp(12, 2)}
    with pytest.warns(UserWarning, match="left out 'calibration', 'joints'"):
        assert sorted(load(write(arrays)).paths) == ["action", "done", "obs"]
    for rows in (9, 11):
        with pytest.raises(jaxtraj.FormatError, match="'obs'.*no row for each of the 10 steps"):
            load(write(STEPS | {"dones": flags(10, 3), "observations": ramp(rows, 3)}))


@pytest.mark.parametrize(
    ("stored", "rename", "paths"),
    [
        ("obs_rgb observation.a.b acts rews", {}, "obs/rgb obs/a/b action reward"),
        ("obs obs_mask action actions", {}, "obs obs_mask action actions"),
        ("observations obs_mask actions", {}, "obs obs_mask action"),
        ("observation/a actions", {"obs/b": "obs/a"}, "obs/b action"),
        ("observation/a actions", {"obs/b": "observation/a"}, "obs/b action"),
        ("actions cmd", {"action": "cmd"}, "actions action"),
    ],
)
def test_names(tmp_path, stored, rename, paths):
    arrays = {name: ramp(4, 2 + n, n) for n, name in enumerate(stored.split())}
    episodes = load(npz(tmp_path / "a.npz", arrays), rename=rename)
    assert_same(episodes[0], dict(zip(paths.split(), arrays.values())))


@pytest.mark.parametrize(
    ("stored", "rename"),
    [
        ("observations next_observations", {"obs/s": "observations"}),
        ("observations next_obs", {"obs/s": "observations"}),
        ("obs_a next_obs_a obs_b next_obs_b", {"obs/s": "obs_a"}),
        ("obs_a next_obs_a obs_b next_obs_b", {"obs/s": "obs/a"}),
    ],
)
def test_next_obs_follows_its_observation_by_either_name(tmp_path, stored, rename):
    arrays = {name: ramp(4, 2, 10 * n) for n, name in enumerate(stored.split())}
    path = npz(tmp_path / "a.npz", arrays | {"actions": ramp(4, 2)})
    episodes = load(path, rename=rename, keys=["obs/s", "next_obs", "goal_obs"])
    assert [firsts(episodes, f"{top}/s")[0][-1] for top in ("obs", "next_obs", "goal_obs")] == [
        3,
        13,
        13,
    ]


@pytest.mark.parametrize("following", ["next_observations", "next_obs"])
def test_next_obs_is_never_that_of_another_array(tmp_path, following):
    path = npz(tmp_path / "a.npz", STEPS | {following: ramp(10, 3, 1), "state": ramp(10, 3, 50)})
    with pytest.raises(jaxtraj.JaxtrajError, match="none after the last"):
        load(path, rename={"obs": "state"}, keys=["obs", "next_obs"])


def test_a_length_that_is_less_than_the_rows_is_in_doubt(write):
    assert lengths(load(write(STEPS | {"length": 10}))) == [10]
    with pytest.raises(jaxtraj.FormatError, match="'length' is 7.*10 rows"):
        load(path := write(STEPS | {"length": 7}))
    assert lengths(load(path, options={"episodes": "/"})) == [10]


def test_without_an_action_no_row_is_taken_for_a_terminal_one_by_a_guess(write):
    path = write({"obs": ramp(10, 2), "cmd": ramp(10, 2), "dt": np.ones(9)})
    with pytest.warns(UserWarning, match="left out 'dt'"):
        assert lengths(load(path, options={"episodes": "/"})) == [10]


def test_bgr_is_for_stacked_cameras_and_rgba_too(write):
    rng = np.random.default_rng(0)
    cameras, rgba = (rng.integers(0, 256, s, np.uint8) for s in [(3, 2, 8, 8, 3), (3, 8, 8, 4)])
    episode = load(
        write({"acts": ramp(3, 2), "obs_a": cameras, "obs_b": rgba}), options={"bgr": True}
    )[0]
    assert_same(episode["obs"], {"a": cameras[..., ::-1], "b": rgba[..., [2, 1, 0, 3]]})


def test_episodes_of_flat_files_have_names_of_their_own(tmp_path):
    for number, name in enumerate("abc"):
        steps = {key: rows + number for key, rows in STEPS.items()}
        npz(tmp_path / f"{name}.npz", steps | {"dones": flags(10, 3)})
    episodes = load(tmp_path)
    assert [meta["name"] for meta in episodes.meta][1:3] == ["a/episode_1", "b/episode_0"]
    with pytest.warns(UserWarning, match="18 episodes have only 6 names"):
        jaxtraj.concat([episodes] * 3).split(0.5, stable=True)


def test_metadata_comes_from_json_attributes_and_single_values(tmp_path):
    npz(tmp_path / "a/run.npz", STEPS | {"success": [True], "note": "x"})
    (tmp_path / "a/meta.json").write_text(json.dumps({"seed": 3, "instruction": "push"}))
    with h5py.File(hdf5(tmp_path / "b/1.h5", STEPS | {"task": "lift", "seed": 4}), "a") as file:
        file.attrs["success"] = False
    npz(tmp_path / "b/2.npz", STEPS)
    (tmp_path / "b/2.json").write_text(json.dumps({"seed": 5}))
    (tmp_path / "b/meta.json").write_text(json.dumps({"note": "of the folder"}))
    found = [[m.get(k) for k in ("success", "seed", "task", "note")] for m in load(tmp_path).meta]
    assert found == [[True, 3, "push", "x"], [False, 4, "lift", None], [None, 5, None, None]]
    assert len(load(tmp_path, where=lambda meta: meta["seed"] > 3)) == 2
    (tmp_path / "b/2.json").write_text("[")
    with pytest.warns(UserWarning, match="2.json: not valid JSON"):
        assert len(load(tmp_path)) == 3


def test_episodes_in_files_of_one_name_are_called_after_their_folders(tmp_path):
    for name in ("1/trajectory", "2/data/trajectory", "3/lift"):
        npz(tmp_path / f"{name}.npz", STEPS)
    assert [meta["name"] for meta in load(tmp_path).meta] == ["1", "2", "lift"]


def test_a_single_step_keeps_its_outcome_as_metadata(tmp_path):
    for steps in (1, 3):
        npz(tmp_path / f"{steps}.npz", {"actions": ramp(steps, 2), "success": [True]})
    episodes = load(tmp_path)
    assert ([meta["success"] for meta in episodes.meta], episodes.paths) == ([True] * 2, ["action"])


def test_encoded_frames_and_text(write):
    files = [encoded(frame) for frame in smooth_frames(np.random.default_rng(0), 10)]
    arrays = {"obs_rows": padded(files), "obs_strings": np.array(files), "obs_red": jpegs(RED, 10)}
    path = write(arrays | {"actions": ramp(10, 2), "indices": [4], "words": np.array([b"go"] * 10)})
    for cache in ("all", "low_dim"):
        episode = load(path, cache=cache, keys=["obs/rows", "obs/strings", "words"])[1]
        assert episode.pop("words").tolist() == ["go"] * 6
        assert_same(episode, dict.fromkeys(["obs/rows", "obs/strings"], decoded(files[4:])), 2)
    swapped = load(path, options={"bgr": True})[0]["obs"]["red"]
    np.testing.assert_allclose(swapped[0, 0, 0].astype(int), RED[::-1], atol=3)


def test_only_what_needs_decoding_is_warned_of(tmp_path):
    arrays = {"obs": marked(np.arange(10)), "actions": ramp(10, 2), "dones": flags(10, 3)}
    for path in (npz(tmp_path / "a.npz", arrays), hdf5(tmp_path / "a.h5", arrays)):
        assert load(path, max_memory=10_000).cache == "low_dim"
    with pytest.warns(UserWarning, match="'obs' will be decoded for every batch"):
        load(npz(tmp_path / "b.npz", arrays, np.savez_compressed), max_memory=10_000)


def test_a_known_format_is_unmoved_by_other_files(tmp_path):
    sample = write_sample("aloha_dataset", tmp_path)
    npz(sample.path / "extra.npz", STEPS)
    (sample.path / "broken.npz").write_bytes(b"PK")
    (sample.path / "stats.pkl").write_bytes(pickle.dumps({}))
    episodes = load(tmp_path)
    assert (episodes.info["format"], len(episodes)) == ("aloha", len(sample.episodes))
    hdf5(sample.path / "flat.h5", STEPS)
    with pytest.raises(jaxtraj.FormatError, match="flat.h5.*unknown layout"):
        load(tmp_path)
    forced = load(sample.path / "episode_0.hdf5", format="arrays")
    assert forced.info["format"] == "arrays"
    assert_same(forced[0], sample.episodes[0])


def test_a_bad_file_or_group_is_skipped_alone(tmp_path):
    npz(tmp_path / "f/1.npz", STEPS)
    (tmp_path / "f/latest.npz").symlink_to(tmp_path / "f/1.npz")
    (tmp_path / "f/2.npz").write_bytes((tmp_path / "f/1.npz").read_bytes()[:300])
    (tmp_path / "f/3.npz").write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.warns(UserWarning, match="(?s)2.npz.*cut off.*3.npz.*git lfs"):
        assert len(load(tmp_path / "f", on_error="skip")) == 1
    path = hdf5(tmp_path / "g.h5", {"a/actions": ramp(3, 2), "b/version": 1})
    with pytest.warns(UserWarning, match="episode 'b'"):
        assert len(load(path, options={"episodes": "*"}, on_error="skip")) == 1


def objects(*values):
    array = np.empty(len(values), object)
    array[:] = values
    return array


@pytest.mark.parametrize("kind", ["a.pkl", "a.npy", "folder", "ragged", "trees"])
def test_pickles_are_refused_with_lines_that_convert_them(tmp_path, monkeypatch, kind):
    monkeypatch.chdir(tmp_path)
    trees = [{"obs": ramp(n, 3), "action": ramp(n, 2, 1)} for n in (3, 4)]
    columns = {"actions": objects(*(tree["action"] for tree in trees))}
    columns["observations"] = objects(*(tree["obs"] for tree in trees))
    (tmp_path / "folder").mkdir()
    for name in ("a.pkl", "folder/a.pkl"):
        (tmp_path / name).write_bytes(pickle.dumps(trees))
    np.save("a.npy", objects(*trees))
    np.savez("ragged", **columns)
    np.savez("trees", episodes=objects(*trees))
    with monkeypatch.context() as patch:
        patch.setattr(pickle, "load", None)
        with pytest.raises(jaxtraj.FormatError, match="never unpickles") as caught:
            load(kind + ".npz" * (kind in ("ragged", "trees")))
    exec(textwrap.dedent(str(caught.value).partition("\n")[2]), {})
    for found, expected in zip(load("converted"), trees, strict=True):
        assert_same(found, expected)


def test_an_object_array_that_nobody_needs_is_left_out(tmp_path):
    path = npz(tmp_path / "a.npz", STEPS | {"infos": objects(*[{}] * 10)})
    with pytest.warns(UserWarning, match="left out 'infos'.*object array"):
        assert load(path).paths == ["obs", "action"]


def test_the_manuals_calls_give_the_right_values(tmp_path, monkeypatch):
    write_public_layouts(tmp_path)
    monkeypatch.chdir(as_a_clone(tmp_path))
    made = {}
    exec("\n".join(python_blocks(ROOT / "docs/formats.md")), made)
    names = {"action": "cmd", "obs/image": "cam/left"}
    made["lab"] = jaxtraj.load("runs.h5", options={"episodes": "runs/*"}, rename=names)

    assert firsts(made["lab"], "action") == [[1, 2, 3, 4], [2, 3, 4, 5]]
    assert firsts(made["hopper"], "next_obs") == [
        [100, 101, 102],
        [*range(103, 107)],
        [107, 108, 109],
    ]
    assert made["hopper"].meta[0]["metadata/algorithm"] == "SAC"
    for name in ("antmaze", "ogbench"):
        assert firsts(made[name], "action") == [[0, 1, 2, 3], [5, 6, 7, 8]]
    assert firsts(made["ogbench"], "next_obs") == [[1, 2, 3, 4], [6, 7, 8, 9]]
    cameras = {
        "robotwin": "head_camera/rgb",
        "robomind": "rgb_images/camera_top",
        "libero": "wrist",
    }
    for (name, camera), steps in zip(cameras.items(), (7, 8, 4)):
        episode = flat(made[name][-1])
        assert episode["obs/state"][:, 0].tolist() == [*range(steps)]
        assert episode["action"][:, 0].tolist() == [*range(1, steps + 1)]
        assert np.abs(episode[f"obs/{camera}"].astype(int) - RED).max() <= 4
    assert made["robomind"].tasks == ["open it"]
    shown = [marks(episode["obs"]["camera_0"]).tolist() for episode in made["pusht"]]
    assert shown == [[0, 3, 6, 9], [20, 23, 26]]


def test_recorded_videos_stream_and_are_never_padded(tmp_path):
    arguments = {"options": {"videos": True}, "keys": "obs/camera_0"}
    folder = write_real_robot(tmp_path / "real")
    for _ in range(2):
        episodes = load(folder, **arguments, stream=True, index=tmp_path / "index")
        assert marks(episodes[1]["obs"]["camera_0"]).tolist() == [20, 23, 26]
    write_video(folder / "videos/0/0.mp4", marked(np.arange(8)), fps=30)
    with pytest.raises(jaxtraj.FormatError, match="episode_0.*8 frames for 4 steps"):
        load(folder, **arguments)
    (folder / "videos/0/0.mp4").unlink()
    with pytest.warns(UserWarning, match="0.mp4.*missing"):
        assert lengths(load(folder, **arguments, on_error="skip")) == [3]


@pytest.mark.parametrize("stream", [False, True])
def test_a_recorded_video_that_goes_on_long_after_its_episode(tmp_path, stream):
    folder = write_real_robot(tmp_path)

    def shown(count, **options):
        write_video(folder / "videos/0/0.mp4", marked(np.arange(count)), fps=30)
        episodes = load(folder, keys="obs/camera_0", options=options, stream=stream)
        return marks(episodes[0]["obs"]["camera_0"]).tolist()

    assert shown(24, videos=True) == [0, 3, 6, 9]
    with pytest.raises(jaxtraj.FormatError, match="episode_0.*27 frames for 4 steps.*surplus_fr"):
        shown(27, videos=True)
    assert shown(27, surplus_frames="end") == [0, 3, 6, 9]
    assert shown(27, videos=True, surplus_frames="start") == [15, 18, 21, 24]
    (folder / "videos/0/0.mp4").unlink()
    assert len(load(folder, options={"videos": True}, exclude="<images>")) == 2


@pytest.mark.slow
def test_long_flat_arrays_load_in_little_more_memory_than_they_hold(write):
    steps = 1 << 20
    arrays = {"actions": ramp(steps, 4), "dones": np.arange(steps) % 9000 == 8999}
    path = write(arrays)
    tracemalloc.start()
    episodes = load(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.4 * sum(values.nbytes for values in arrays.values())
    assert_same(episodes.steps(), {"action": arrays["actions"], "done": arrays["dones"]})
    later = load(path, where=lambda meta: meta["id"] not in (0, 50), keys="action")
    kept = ~np.isin(np.arange(steps) // 9000, (0, 50))
    assert_same(later.steps(), {"action": arrays["actions"][kept]})


@pytest.mark.parametrize("stored", ["30", [30], 30.0, 0, float("nan"), True, "fast"])
def test_the_rate_is_read_however_it_was_typed(tmp_path, stored):
    for name, fps in ("a", stored), ("b", 10):
        with h5py.File(hdf5(tmp_path / f"{name}.h5", STEPS), "a") as file:
            file.attrs["fps"] = fps
    is_rate = stored in ("30", [30], 30)
    assert load(tmp_path / "a.h5").info["fps"] == (30 if is_rate else None)
    if is_rate:
        with pytest.raises(jaxtraj.JaxtrajError, match="different rates"):
            load(tmp_path)
