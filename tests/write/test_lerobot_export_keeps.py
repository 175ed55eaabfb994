"""The export to LeRobot keeps splits, times, outcomes, labels and metadata, or refuses."""

import datetime
import json
import shutil

import numpy as np
import pytest
from builders.exports import COUNTERS, TASK, contents, frames, tree, write
from helpers import ROOT, assert_same, load

import jaxtraj
from jaxtraj.__main__ import main
from jaxtraj._write.lerobot import manifest

EXPORTED_BY_0_2 = ROOT / "tests/recordings/saved/lerobot_version_1.zip"


def save(path, trees, metas):
    jaxtraj.from_episodes(trees, meta=metas).save(path, format="lerobot", fps=10)


def append(path, trees, metas):
    for own, known in zip(trees, metas):
        write(path, [own], known, append=True)


@pytest.fixture(params=[save, write, append])
def export(request):
    return request.param


def plain(**more):
    return {"obs": {"state": np.ones((4, 2))}, "action": np.ones((4, 2)), **more}


def in_splits(*splits):
    return [plain()] * len(splits), [TASK | {"splits": own} for own in splits]


def cameras(path):
    features = json.loads((path / manifest.INFO).read_text())["features"]
    return [name for name, own in features.items() if own["dtype"] in ("video", "image")]


@pytest.mark.parametrize(
    "splits",
    [
        ("train", "valid"),
        ("test", "train"),
        ((), "val_seen"),
        (("a", "heldOut"), ("a", "train")),
        (("train", "20_percent_valid"), "valid"),
    ],
)
def test_held_out_episodes_are_refused_beside_others(tmp_path, export, splits):
    with pytest.raises(jaxtraj.FormatError, match="LeRobot trains on all.*--split all"):
        export(tmp_path, *in_splits(*splits))
    assert not contents(tmp_path) if export is save else len(load(tmp_path)) == 1


@pytest.mark.parametrize(
    "splits",
    [
        [("valid",), ("test",)],
        [("train", "20_percent_valid"), ("train", "20_percent_train"), ("train",)],
        [("train", "20_percent_valid"), ("valid", "20_percent_valid")],
        [("better",), ("interval", "latest")],
    ],
)
def test_other_splits_come_back(tmp_path, export, splits):
    export(tmp_path, *in_splits(*splits))
    assert [own["splits"] for own in load(tmp_path).meta] == splits
    assert set(load(tmp_path).info["splits"]) == {name for own in splits for name in own}
    name = splits[-1][0]
    assert len(load(tmp_path, split=name)) == sum(name in own for own in splits)


def test_each_remedy_for_mixed_splits_works(tmp_path, capsys):
    trees, metas = in_splits("train", "valid", "train")
    jaxtraj.from_episodes(trees, meta=metas).save(source := tmp_path / "source", fps=10)
    command = ["convert", str(source), str(out := tmp_path / "out"), "--to", "lerobot"]
    assert main([*command, "--on-error", "skip"]) == 3 and not out.exists()
    assert "split='train', or --split train" in capsys.readouterr().err
    for split, count in ("train", 2), ("all", 3):
        assert main([*command, "--split", split, "--overwrite"]) == 0
        assert len(load(out, split="train")) == count
    assert load(out).meta[1]["source_splits"] == '["valid"]'
    append(out, *in_splits("train"))
    load(source).with_meta(splits=["train"] * 3).save(tmp_path / "merged", format="lerobot")
    assert len(load(tmp_path / "merged", split="train")) == 3


@pytest.mark.parametrize("name", COUNTERS)
def test_own_counters_are_kept_though_the_first_episode_is_regular(tmp_path, export, name):
    first = np.arange(4) / 10 if name == "timestamp" else np.arange(4)
    second = (first + [0, 0, 6, 6] + 1_700_000_000).astype(first.dtype)
    export(tmp_path / "a", [plain(**{name: first}), plain(**{name: second})], [TASK] * 2)
    load(tmp_path / "a")[::-1].save(tmp_path / "b", format="lerobot")
    once, twice = load(tmp_path / "a"), load(tmp_path / "b")
    assert once.paths == twice.paths
    for episode in once[1], twice[0]:
        np.testing.assert_array_equal(episode[f"source_{name}"], second, strict=True)
        np.testing.assert_allclose(episode["timestamp"], np.arange(4) / 10, atol=1e-7)


def test_a_clock_that_has_no_place_is_refused(tmp_path):
    write(tmp_path, [plain()])
    times = np.arange(4) / 10
    with jaxtraj.Writer(tmp_path, format="lerobot", append=True) as writer:
        with pytest.raises(jaxtraj.FormatError, match="key 'timestamp'.*move it to `meta`"):
            writer.add(plain(timestamp=times + 5), TASK)
        writer.add(plain(), TASK | {"timestamp": times + 5})
        writer.add(plain(timestamp=times), TASK)
        writer.add(load(tmp_path)[1], load(tmp_path).meta[1])
    saved = load(tmp_path)
    assert len(saved) == 4
    np.testing.assert_array_equal(saved.meta[1]["timestamp"], times + 5)


def test_the_episodes_outcome_wins_over_its_last_steps(tmp_path, export):
    flags = np.array([[0, 1, 1, 0], [0, 0, 0, 1], [0, 0, 0, 1]], bool)
    metas = [TASK | {"success": own} for own in (True, False, None)]
    export(tmp_path, [plain(success=own) for own in flags], metas)
    for arguments in ({}, {"stream": True}, {"keys": "action"}):
        assert [own["success"] for own in load(tmp_path, **arguments).meta] == [True, False, True]
    kept = load(tmp_path, success_only=True).steps()["success"]
    np.testing.assert_array_equal(kept, flags[[0, 2]].ravel())


def test_any_metadata_comes_back_as_it_was(tmp_path, export, limits):
    limits(export_episodes_per_list=2, export_meta_columns=4)
    values = [7, "guest", True, 2**70, "\udcff", b"\0", (1, [2]), {3: np.eye(2, dtype="f4")}]
    values += [datetime.date(2020, 1, 2), "7"]
    keys = ["seed", "a", "b", "c", "d", "stats/x", "meta/jaxtraj", "line\n", "source_splits"]
    rng = np.random.default_rng(0)
    metas = [{key: values[rng.integers(len(values))] for key in keys} for _ in range(5)]
    export(tmp_path, [plain()] * 5, [TASK | own | {"tasks": ["x"]} for own in metas])
    for found, own in zip(load(tmp_path).meta, metas, strict=True):
        assert repr({key: found[key] for key in keys}) == repr(own)
        assert found["source_tasks"] == ["x"]


def test_metadata_that_would_not_come_back_is_refused(tmp_path, export):
    with pytest.raises(jaxtraj.JaxtrajError, match=r"meta\['robot'\].*cannot be saved"):
        export(tmp_path, [plain()], [TASK | {"robot": object()}])
    assert not contents(tmp_path)


@pytest.mark.filterwarnings("ignore:.*LeRobot")
def test_info_comes_back(tmp_path):
    source = load(ROOT / "examples/data/pickcube.h5", keys="action", limit=1)
    source.save(tmp_path, format="lerobot", fps=20)
    own = {key for key, value in source.info.items() if value} - {"format", "fps"}
    assert "env_id" in own
    assert all(load(tmp_path).info[key] == source.info[key] for key in own)


def test_labels_and_future_frames_are_exact_and_no_cameras(tmp_path, export):
    labels = np.random.default_rng(0).integers(0, 255, (5, 16, 16, 3), np.uint8)
    own = tree(0, next_obs={"image": frames(range(5))}, goal_obs={"image": frames([4] * 5)})
    own["obs"] |= {"segmentation": labels, "depth": {"top": labels}}
    with pytest.warns(UserWarning, match="are stored exactly"):
        export(tmp_path, [own, own], [TASK] * 2)
    assert cameras(tmp_path) == ["observation.image"]
    found = load(tmp_path, keys=["*", "next_obs", "goal_obs"], exclude=COUNTERS)[1]
    del own["obs"]["image"], found["obs"]["image"]
    assert_same(found, own)


def test_padding_is_refused_and_what_all_parts_have_is_not(tmp_path):
    trees = {"a": plain(), "b": plain(reward=np.ones(4), action=np.ones((4, 3)))}
    parts = {name: jaxtraj.from_episodes([own], meta=[TASK]) for name, own in trees.items()}
    mixed = jaxtraj.concat(parts, pad=True)
    with pytest.raises(jaxtraj.FormatError, match="padding of 'action', 'reward'.*`select`"):
        mixed.save(tmp_path, format="lerobot", fps=10)
    with pytest.warns(UserWarning, match="need a vector at 'action'"):
        mixed.select(["obs"]).save(tmp_path, format="lerobot", fps=10)
    assert [own["dataset"] for own in load(tmp_path).meta] == ["a", "b"]


@pytest.mark.filterwarnings("ignore:Only a camera's")
def test_an_export_by_0_2_opens_and_takes_appends(tmp_path):
    shutil.unpack_archive(EXPORTED_BY_0_2, path := tmp_path / "copy")
    own = plain(success=np.zeros(4, bool), next_obs={"image": frames(range(4), 16, 16)})
    append(path, [own], [{"task": "push", "splits": "test", "pose": (3, 4)}])
    episodes = load(path, keys=["*", "next_obs"], exclude=COUNTERS)
    assert [(m["task"], m["success"], m["splits"], m["pose"]) for m in episodes.meta] == [
        ("lift", True, ("train",), "[1, 2]"),
        ("lift", False, ("train",), "[1, 2]"),
        ("push", False, ("test",), (3, 4)),
    ]
    assert episodes.meta[1]["source_splits"] == '["valid"]' and cameras(path) == ["next_obs.image"]
    for episode in episodes:
        assert_same(episode, own, atol=9)


def test_labels_are_not_appended_to_a_video(tmp_path, monkeypatch):
    own = tree(0, mask=frames(range(5)))
    with monkeypatch.context() as patch:
        patch.setattr("jaxtraj._write.lerobot.features.is_coded", lambda path: False)
        write(tmp_path, [own])
    with pytest.raises(jaxtraj.FormatError, match="key 'mask'.*would blend"):
        write(tmp_path, [own], append=True)
