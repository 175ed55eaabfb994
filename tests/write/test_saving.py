"""What `save` and `Writer` write comes back the same, and its stored form never changes."""

import datetime
import io
import json
import os
import pickle
import tracemalloc
import warnings
from unittest.mock import ANY

import h5py
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import ROOT, assert_same, flat, load, random_trees
from PIL import Image
from samples import write_sample
from samples.frames import decoded, encoded, smooth_frames

import jaxtraj
from jaxtraj.__main__ import main
from jaxtraj._base.progress import progress_bar

GOLDEN = ROOT / "tests" / "recordings" / "saved" / "version_1"
IMPLIED = ["next_obs", "goal_obs", "episode_id", "step_id", "task_id"]


def some_episodes(lengths=(6, 4, 7), terminal=True):
    trees = random_trees(np.random.default_rng(0), lengths, terminal)
    return jaxtraj.from_episodes(trees, meta={"task": ["pour", "stack", "pour"][: len(lengths)]})


def assert_equal_datasets(found, expected):
    def lasting(mapping, *passing):
        return {key: value for key, value in mapping.items() if key not in passing}

    assert (found.paths, found.tasks) == (expected.paths, expected.tasks)
    for one, other in zip(found, expected, strict=True):
        assert_same(one, other)
    for one, other in zip(found.meta, expected.meta):
        # `repr` tells a tuple from a list, and takes NaN for NaN.
        assert repr(lasting(one, "id", "file")) == repr(lasting(other, "id", "file"))
    infos = [lasting(x.info, "format", "skipped", "notices") for x in (found, expected)]
    assert repr(sorted(infos[0].items())) == repr(sorted(infos[1].items()))


def assert_round_trip(episodes, path):
    """Also of the leaves that were not selected, but could be."""
    episodes.save(path)
    assert_equal_datasets(jaxtraj.load(path), episodes)
    for key in {"next_obs", "goal_obs", "task_id"} - episodes.spec.keys():
        try:
            expected = episodes.select(key)
        except jaxtraj.JaxtrajError:
            continue
        for one, other in zip(jaxtraj.load(path, keys=expected.paths, cache="low_dim"), expected):
            assert_same(one, other)


def real_datasets(folder):
    yield folder / "public" / "robosuite_raw"  # It has no leaf.
    for note in sorted(folder.glob("**/*.expected.json")):
        stem = note.name.removesuffix(".expected.json")
        yield from (
            p for p in note.parent.iterdir() if stem in (p.name, p.stem) and p.suffix != ".json"
        )


@pytest.mark.slow
def test_real_recordings_come_back(real_data, tmp_path):
    formats = set()
    for number, path in enumerate(real_datasets(real_data)):
        if path.parent.name == "bench" or "killed" in path.name:
            continue
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            episodes = jaxtraj.load(path, limit=2)
        assert_round_trip(episodes, tmp_path / str(number))
        formats.add(episodes.info["format"])
    assert len(formats) >= 6


@pytest.mark.parametrize(
    "change",
    [
        lambda x: x,
        lambda x: x[[2, 1]],
        lambda x: x.trim(1, 2),
        lambda x: x.select(["*", *IMPLIED]),
        lambda x: x.select(["step_id", "next_obs/state", "*"]).select(["goal_obs/arm", "*"]),
        lambda x: x.select(["*", *IMPLIED]).trim(1, 2)[[2, 0]],
        lambda x: x.select(["next_obs", "goal_obs", "action"]),
        lambda x: x.select({"goal": "goal_obs", "obs": "next_obs", "t": "step_id"}),
        lambda x: jaxtraj.concat(
            {"a": x[1:].select(["*", *IMPLIED]), "b": x.select(["*", *IMPLIED])}
        ),
    ],
)
def test_views_and_counters_come_back(change, tmp_path):
    assert_round_trip(change(some_episodes()), tmp_path)


def test_episodes_without_a_terminal_observation_or_with_a_stored_next_one(tmp_path):
    assert_round_trip(some_episodes(terminal=False).trim(end=1), tmp_path / "none")
    trees = [tree | {"next_obs": {"state": -tree["obs"]["state"]}} for tree in some_episodes()]
    assert_round_trip(jaxtraj.from_episodes(trees), tmp_path / "stored")
    assert_round_trip(jaxtraj.from_episodes(trees).trim(end=2), tmp_path / "trimmed")


def test_views_take_no_room_and_counters_go_on_counting(tmp_path):
    episodes = some_episodes().select(["*", *IMPLIED])
    episodes.save(tmp_path)
    with h5py.File(tmp_path / "episode_000000.h5") as file:
        assert sorted(file) == ["action", "flag", "obs", "reward"]
    saved = jaxtraj.load(tmp_path)
    assert_same(saved.trim(2).steps(), episodes.trim(2).steps())
    other = episodes.with_meta(task=["wipe"] * 3)
    assert_same(jaxtraj.concat([other, saved]).steps(), jaxtraj.concat([other, episodes]).steps())
    assert "next_obs/state" not in jaxtraj.load(tmp_path, exclude="obs/state").paths
    assert jaxtraj.load(tmp_path, keys="action").paths == ["action"]


def test_a_goal_beyond_the_saved_steps_is_never_mistaken_for_the_last_one(tmp_path):
    episodes = some_episodes()
    episodes.trim(end=2).save(tmp_path)
    with pytest.raises(jaxtraj.JaxtrajError, match="Name it when loading"):
        jaxtraj.load(tmp_path).select("goal_obs")
    with jaxtraj.Writer(tmp_path, append=True) as writer:
        writer.add(added := random_trees(np.random.default_rng(1), [3])[0])
    for index in [None, *[tmp_path.parent / f"{tmp_path.name}.index"] * 2]:
        goals = jaxtraj.load(
            tmp_path, keys="goal_obs/q", rename={"obs/q": "obs/state"}, index=index
        )
        assert_same(
            goals[1]["goal_obs"], {"q": episodes.select("goal_obs")[1]["goal_obs"]["state"][:2]}
        )
        assert_same(goals[3]["goal_obs"], {"q": added["obs"]["state"][[-1] * 3]})


def test_a_goal_that_was_not_saved_is_never_made_up(tmp_path):
    trees = [
        tree | {"next_obs": jax.tree.map(np.flip, tree["obs"])}
        for tree in some_episodes(terminal=False)
    ]
    source = jaxtraj.from_episodes(trees)
    source.save(tmp_path / "whole")
    source.trim(end=2).save(tmp_path / "trimmed")
    for name in ("whole", "trimmed"):
        jaxtraj.load(tmp_path / name, exclude="next_obs").save(lost := tmp_path / f"{name} again")
        with pytest.raises(jaxtraj.FormatError, match="saved without it"):
            jaxtraj.load(lost, keys=["*", "goal_obs"])
        with pytest.raises(jaxtraj.JaxtrajError, match="named before saving"):
            jaxtraj.load(lost).select("goal_obs")
        assert main(["check", str(lost)]) == main(["info", str(lost)]) == 0

        keys = ["obs", "goal_obs/state"]
        jaxtraj.load(tmp_path / name, keys=keys).save(kept := tmp_path / f"{name} in part")
        found, expected = (
            x[0]["goal_obs"]["state"] for x in (jaxtraj.load(kept), source.select("goal_obs"))
        )
        assert np.array_equal(found[0], expected[0])
        with pytest.raises(jaxtraj.FormatError, match="saved without it"):
            jaxtraj.load(kept, keys="goal_obs")


def test_files_that_do_not_belong_together_are_told(tmp_path):
    some_episodes().save(saved := tmp_path / "saved")
    (saved / "episode_000002.h5").rename(tmp_path / "alone.h5")
    with pytest.raises(jaxtraj.FormatError, match="needs the jaxtraj.json"):
        jaxtraj.load(tmp_path / "alone.h5")
    (tmp_path / "alone.h5").rename(saved / "episode_000002.h5")
    np.savez(saved / "new.npz", action=[1, 2])
    with pytest.warns(UserWarning, match="passed over 'new.npz'"):
        assert len(jaxtraj.load(saved)) == 3

    (own := tmp_path / "own").mkdir()
    (own / "jaxtraj.json").write_text('{"batch": 3}')
    np.savez(own / "run.npz", action=[1, 2])
    assert jaxtraj.load(own).num_steps == 2


def test_jpeg_leaves_coded_frames_exact(tmp_path):
    frames = np.random.default_rng(0).integers(0, 256, (2, 16, 16, 3), np.uint8)
    coded = dict.fromkeys(["obs/cam_depth", "obs/mask", "obs/depth/top"], frames)
    jaxtraj.from_episodes([coded | {"obs/rgb": frames}]).save(tmp_path, jpeg=95)
    assert_same(jaxtraj.load(tmp_path, exclude="obs/rgb")[0], coded)


def test_tasks_that_change_inside_an_episode_keep_their_steps_and_numbers(tmp_path):
    episodes = jaxtraj.load(GOLDEN)[::-1]
    assert any(len(set(episode["task_id"].tolist())) > 1 for episode in episodes)
    assert_round_trip(episodes, tmp_path / "whole")
    assert_round_trip(episodes[1:].trim(2), tmp_path / "trimmed")


def test_every_dtype_text_and_odd_name_comes_back(tmp_path):
    values = np.arange(-3, 3).reshape(3, 2)
    dtypes = ["?", "i1", ">i2", "u8", "f2", "f8", "c8", jnp.bfloat16, jnp.float8_e4m3fn]
    tree = {f"as {np.dtype(dtype).name}": values.astype(dtype) for dtype in dtypes}
    tree |= {"nan": [np.nan, np.inf, -0.0], "nothing": np.zeros((3, 0))}
    tree |= {"obs": {"says": ["", "héllo ☃", "b", "end"]}, "words": [["a", "b"]] * 3}
    names = ["..", ".", "%2E", "a\0b", "\udcff", "C:\\x", "~", "jpeg"]
    tree |= {"..": {"..": {name: values + n for n, name in enumerate(names)}}}
    episodes = jaxtraj.from_episodes([tree] * 2, meta={"name": ["../../out", "/etc/out"]})
    assert_round_trip(episodes, tmp_path / "in" / "here")
    files = sorted(str(path.relative_to(tmp_path)) for path in tmp_path.rglob("*.*"))
    names = "episode_000000.h5", "episode_000001.h5", "episodes_000000.summary", "jaxtraj.json"
    assert files == [f"in/here/{name}" for name in names]
    streamed = pickle.loads(pickle.dumps(load(tmp_path / "in" / "here", cache="none")))
    assert_same(streamed[1], episodes[1])


def test_metadata_keeps_its_types(tmp_path):
    meta = {
        "pose": np.arange(6, dtype=np.float32).reshape(2, 3),
        "nested": {"pair": (1, [2.5, None]), 7: b"\0\xff", "$tuple": True},
        "odd": [float("nan"), -float("inf"), 2**80, 1j, "\0\udcff", np.array(["a", "bc"])],
        "when": [
            datetime.datetime(2024, 5, 6, 7),
            datetime.date(2024, 5, 6),
            datetime.timedelta(2),
        ],
        "long": "x" * 100_000,
        "splits": ("train", "all"),
    }
    assert_round_trip(jaxtraj.from_episodes([{"action": [1]}], meta=[meta]), tmp_path)
    assert len(jaxtraj.load(tmp_path, split="all")) == 1


def test_h5py_alone_reads_it_and_a_release_never_changes_it(tmp_path):
    episodes = jaxtraj.load(GOLDEN)
    assert episodes.paths == ["obs/image", "obs/state", "action", "note", "half", "task_id"]
    assert (episodes.tasks, episodes.info["fps"]) == (["unused", "reach", "grasp"], 20)
    steps = episodes.steps()
    assert steps["task_id"].tolist() == [1, 1, 2, 2, 2, 2]
    assert steps["action"].tolist() == [0, 1, 2, 3, 0, 1]
    assert steps["note"].tolist() == ["é0", "é1", "é2", "é3", "é0", "é1"]
    assert_same({"half": steps["half"]}, {"half": (steps["action"] / 2).astype(jnp.bfloat16)})
    np.testing.assert_allclose(episodes[0]["obs"]["image"][:, 4, 4, 1], [0, 40, 80, 120], atol=2)
    assert [(m["name"], m["success"], m["size"]) for m in episodes.meta] == [
        ("first", True, (1, 2)),
        ("second", None, (3, 4)),
    ]
    views = jaxtraj.load(GOLDEN, keys=["next_obs/state", "goal_obs/state"])[0]
    assert views["next_obs"]["state"].tolist() == [11, 12, 13, 14]
    assert views["goal_obs"]["state"].tolist() == [15] * 4

    goals = jaxtraj.load(GOLDEN, keys=["*", "goal_obs"])
    goals.save(tmp_path, jpeg=95)
    manifests = [json.loads((folder / "jaxtraj.json").read_text()) for folder in (tmp_path, GOLDEN)]
    assert manifests[0] == manifests[1] | {"paths": goals.paths, "summaries": 1, "job": ANY}
    for name in ("episode_000000.h5", "episode_000001.h5"):
        with h5py.File(tmp_path / name) as new, h5py.File(GOLDEN / name) as old:
            assert dict(new.attrs) == dict(old.attrs)
            for key in ("obs/state", "goal_obs/state", "action", "note", "half"):
                assert_same({key: new[key][:]}, {key: old[key][:]})
            start, stop = new["obs/image/offsets"][1:3]
            frame = Image.open(io.BytesIO(new["obs/image/jpeg"][start:stop].tobytes()))
            np.testing.assert_allclose(np.asarray(frame), 40, atol=2)


def test_jpeg_is_for_colour_frames_alone(tmp_path):
    rng = np.random.default_rng(0)
    frames = smooth_frames(rng, 6)
    noise = rng.integers(0, 255, frames.shape, np.uint8)
    lossy = {"rgb": frames, "stereo": np.stack([frames, frames[::-1]], axis=1)}
    exact = {"depth": noise[..., :1], "segmentation": noise, "grid": noise[:, :7, :7]}
    episodes = jaxtraj.from_episodes([{"obs": lossy | exact, "action": np.ones(5)}])
    episodes.save(tmp_path / "jpeg", jpeg=95)
    found = jaxtraj.load(tmp_path / "jpeg", keys="next_obs", stream=True)[0]["next_obs"]
    for name, values in (lossy | exact).items():
        error = np.abs(found[name].astype(int) - values[1:]).mean()
        assert 0 < error < 3 if name in lossy else error == 0, name
    with pytest.warns(UserWarning, match="`jpeg` changes nothing"):
        some_episodes().save(tmp_path / "vectors", jpeg=95)


def stored_files(path):
    with h5py.File(path / "episode_000000.h5") as file:
        pieces = np.split(file["obs/rgb/jpeg"][:], file["obs/rgb/offsets"][1:-1])
    return [piece.tobytes() for piece in pieces]


@pytest.mark.parametrize("cache", ["all", "low_dim", "disk"])
def test_jpeg_files_are_stored_as_they_are(cache, tmp_path):
    files = [encoded(frame) for frame in smooth_frames(np.random.default_rng(0), 6)]
    episode = {"obs": {"rgb": files}, "action": np.ones((6, 2))}
    with jaxtraj.Writer(tmp_path / "first") as writer:
        writer.add(episode)
        with pytest.raises(jaxtraj.FormatError, match="obs/rgb.*at row 5"):
            writer.add(episode | {"obs": {"rgb": [*files[:5], files[5][:700]]}})
    assert stored_files(tmp_path / "first") == files
    assert_same(jaxtraj.from_episodes([episode])[0]["obs"], {"rgb": decoded(files)}, atol=2)

    first = jaxtraj.load(tmp_path / "first", cache=cache)
    jaxtraj.concat([first, first]).subsample(2, reduce={"action": "first"}).save(
        tmp_path / "second"
    )
    assert stored_files(tmp_path / "second") == files[::2]
    first.trim(1).save(tmp_path / "better", jpeg=100)
    assert stored_files(tmp_path / "better") == files[1:]
    first.save(tmp_path / "worse", jpeg=5)
    assert all(len(a) < len(b) for a, b in zip(stored_files(tmp_path / "worse"), files))
    small = jaxtraj.load(tmp_path / "first", cache=cache, resize={"obs/rgb": (48, 48)})
    small.save(tmp_path / "small")
    assert_same(jaxtraj.load(tmp_path / "small")[0], small[0])
    if cache == "all":
        (tmp_path / "first" / "episode_000000.h5").unlink()
        first.save(tmp_path / "orphan")
        assert_same(jaxtraj.load(tmp_path / "orphan")[0], first[0])


def test_jpeg_files_may_be_any_kind_of_bytes(tmp_path):
    files = [encoded(frame) for frame in smooth_frames(np.random.default_rng(0), 3)]
    given = [np.frombuffer(files[0], np.uint8), bytearray(files[1]), memoryview(files[2])]
    episode = jaxtraj.synchronize({"obs/rgb": ([0.0, 1.0, 2.0], given)}, fps=1)
    with jaxtraj.Writer(tmp_path) as writer:
        writer.add(episode)
        with pytest.raises(jaxtraj.FormatError, match="obs/rgb.*at row 1"):
            writer.add({"obs": {"rgb": [files[0], None]}})
    assert stored_files(tmp_path) == files


@pytest.mark.parametrize("format", ["arrays", "lerobot"])
@pytest.mark.filterwarnings("ignore:Most of LeRobot")
def test_a_writer_keeps_the_names_of_dimensions(format, tmp_path):
    with jaxtraj.Writer(tmp_path, format=format, fps=5, names={"action": ("x", "y")}) as writer:
        with pytest.raises(jaxtraj.FormatError, match="`names` gives it 2"):
            writer.add({"action": np.ones((4, 3), np.float32)}, {"task": "go"})
        writer.add({"action": np.ones((4, 2), np.float32)}, {"task": "go"})
    assert jaxtraj.load(tmp_path).info["names"]["action"] == ["x", "y"]
    with pytest.raises(ValueError, match="appending cannot"):
        jaxtraj.Writer(tmp_path, format=format, names={"action": ["y", "x"]}, append=True)


@pytest.mark.parametrize("jpeg", [None, 90])
def test_memory_is_bounded_however_long_an_episode_is(jpeg, tmp_path, limits):
    limits(save_block_bytes=1 << 18, save_array_block_bytes=1 << 18)
    frames = np.lib.format.open_memmap(tmp_path / "frames.npy", "w+", np.uint8, (1001, 64, 64, 3))
    frames[:] = np.arange(1001).reshape(-1, 1, 1, 1) % 251
    with jaxtraj.Writer(tmp_path / "warm", jpeg=jpeg) as writer:
        writer.add({"obs": frames[:1]})
    tracemalloc.start()
    try:
        with jaxtraj.Writer(tmp_path / "first", jpeg=jpeg) as writer:
            writer.add({"obs": frames, "action": np.arange(1000)})
        jaxtraj.load(tmp_path / "first", cache="low_dim").save(tmp_path / "second", jpeg=jpeg)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < frames.nbytes / 4
    found = jaxtraj.load(tmp_path / "second", keys="next_obs")[0]
    assert_same(found, {"next_obs": frames[1:]}, atol=2 if jpeg else 0)


def test_damage_stays_with_its_episode_and_a_newer_version_is_refused(tmp_path):
    some_episodes().with_meta(splits=["train"] * 3).save(tmp_path)
    for format in (None, "arrays"):
        some = jaxtraj.load(tmp_path / "episode_00000[12].h5", format=format)
        assert [meta["task"] for meta in some.meta] == ["stack", "pour"]
    os.truncate(tmp_path / "episode_000000.h5", 900)
    with h5py.File(tmp_path / "episode_000001.h5", "r+") as file:
        del file["reward"]
    with pytest.raises(jaxtraj.FormatError, match="episode_000000.h5.*cut off"):
        jaxtraj.load(tmp_path, split="train")
    with pytest.warns(UserWarning, match="(?s)Skipped 2.*no dataset 'reward'"):
        assert_same(jaxtraj.load(tmp_path, on_error="skip")[0], some_episodes()[2])
    manifest = json.loads((tmp_path / "jaxtraj.json").read_text())
    for change, words in [({"version": 3}, "Upgrade jaxtraj"), ({"arrays": 1}, "not describe")]:
        (tmp_path / "jaxtraj.json").write_text(json.dumps(manifest | change))
        with pytest.raises(jaxtraj.FormatError, match=words):
            jaxtraj.load(tmp_path)


def test_convert_takes_the_options_of_load(tmp_path, capsys):
    source, out = write_sample("aloha_dataset", tmp_path).path, tmp_path / "out"
    options = ["--limit", "2", "--resize", "obs/images=16x24", "--rename", "q=obs/qpos"]
    command = ["convert", str(source), str(out), *options, "--fps", "50"]
    assert main(command) == 0
    assert capsys.readouterr().out == f"Saved 2 episodes, 19 steps in {out}\n"
    expected = jaxtraj.load(
        source, limit=2, resize={"obs/images": (16, 24)}, rename={"q": "obs/qpos"}
    )
    assert_same(flat(jaxtraj.load(out).steps()), expected.steps())
    assert main(command) == 2 and "already exists" in capsys.readouterr().err
    assert main([*command, "--overwrite", "--jpeg", "90"]) == 0
    assert jaxtraj.load(out).info["fps"] == 50
    assert main(["convert", str(out), str(out), "--overwrite"]) == 2


def test_a_saved_dataset_does_not_hide_the_files_that_it_came_from(tmp_path):
    np.savez(tmp_path / "run.npz", action=np.ones((5, 2)))
    jaxtraj.load(tmp_path).trim(1).save(tmp_path / "curated")
    with pytest.raises(jaxtraj.FormatError, match="both a dataset that jaxtraj saved"):
        jaxtraj.load(tmp_path)


def test_convert_can_skip_an_episode_whose_frames_are_damaged(tmp_path, capsys):
    sample = write_sample("saved_dataset", tmp_path)
    with h5py.File(sample.path / "episode_000001.h5", "r+") as file:
        file["obs/image/offsets"][5] = 1 << 40
    command = ["convert", str(sample.path), str(tmp_path / "out"), "--overwrite"]
    assert main(command) == 3
    assert main([*command, "--on-error", "skip"]) == 0
    printed = capsys.readouterr()
    assert "Saved 3 episodes" in printed.out and "Skipped 1 unreadable" in printed.err
    expected = jaxtraj.load(sample.path, cache="low_dim")[[0, 2, 3]]
    assert_equal_datasets(jaxtraj.load(tmp_path / "out"), expected)
    manifest = json.loads((tmp_path / "out/jaxtraj.json").read_text())
    [skipped] = manifest["skipped"]
    assert manifest["episodes"] == 3 and skipped["file"].endswith("episode_000001.h5")


def test_the_progress_bar_ends_at_its_total(tmp_path, monkeypatch, capsys):
    always = lambda show, *rest: progress_bar(True, *rest)  # noqa: E731
    monkeypatch.setattr("jaxtraj._write.save.progress_bar", always)
    some_episodes().trim(end=1).select(["*", *IMPLIED]).save(tmp_path)
    assert "Saving: 100%" in capsys.readouterr().err.split("\r")[-1]
