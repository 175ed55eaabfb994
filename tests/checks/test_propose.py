"""Faults are put into a real recording, and the proposed edits must give the sound steps back."""

import json
import re

import numpy as np
import pytest
from helpers import ROOT, flat
from PIL import Image

import jaxtraj
from jaxtraj.__main__ import main


@pytest.fixture(scope="module")
def recorded():
    episodes = jaxtraj.load(ROOT / "examples/data/pickcube.h5", keys=["obs", "action"], limit=14)
    return list(episodes)


@pytest.fixture
def trees(recorded):
    return [{path: values.copy() for path, values in tree.items()} for tree in recorded[:12]]


def joined(*trees):
    return {path: np.concatenate([tree[path] for tree in trees]) for path in trees[0]}


def part(tree, start, stop=None):
    return {path: values[start:stop] for path, values in tree.items()}


def rest(tree, step, count):
    """The deltas are zero, and the gripper holds."""
    held = {path: values[[step] * count] for path, values in tree.items()}
    held["action"][:, :-1] = 0
    return held


def ranges(trees):
    found = jaxtraj.check(jaxtraj.from_episodes(trees))
    return [(f.kind, int(f.episode[8:]), f.steps) for f in found if f.steps]


def proposed(folder, *more, code=0):
    """The lines for the dataset in `folder / "data"`."""
    arguments = ["check", folder / "data", "--propose", folder / "edits.jsonl", *more]
    assert main(list(map(str, arguments))) == code
    lines = (folder / "edits.jsonl").read_text(encoding="utf-8").splitlines()
    return [json.loads(line) for line in lines if not line.startswith("#")]


def saved(trees, folder, **meta):
    jaxtraj.from_episodes(trees, meta=meta).save(folder / "data")
    return folder


def test_the_edits_give_back_the_sound_steps(trees, recorded, tmp_path):
    sound = [*recorded[:4], recorded[12], *recorded[4:12]]
    trees[0] = joined(rest(trees[0], 0, 25), trees[0])
    trees[1] = joined(part(recorded[13], -3), trees[1])
    trees[2] = joined(trees[2], part(recorded[13], 0, 14))
    trees[3] = joined(trees[3], rest(recorded[12], 0, 20), recorded[12])
    trees[4]["obs"][30:32, 5] = np.nan
    trees[5]["obs"][15:30] = trees[5]["obs"][14]
    trees += [trees[6], {path: x[4:-3].astype("f2").astype("f4") for path, x in trees[7].items()}]
    lines = proposed(saved(trees, tmp_path, success=[True] * 14), code=1)
    assert [line["episode"] for line in lines] == [f"episode_{n}" for n in (*range(6), 12, 13)]
    assert all(line["why"] for line in lines)

    edited = jaxtraj.load(tmp_path / "data", edits=tmp_path / "edits.jsonl")
    invalid = {5: [30, 31], 6: list(range(15, 30))}
    for number, (episode, expected) in enumerate(
        zip(edited.select(["*", "step_valid"]), sound, strict=True)
    ):
        valid = episode["step_valid"]
        assert np.flatnonzero(~valid).tolist() == invalid.get(number, [])
        # The planner's own first steps are as slow as a wait.
        lost = len(expected["obs"]) - len(valid)
        assert 0 <= lost <= (2 if number in (0, 4) else 0)
        assert np.array_equal(episode["obs"][valid], expected["obs"][lost:][valid])
    assert [meta["success"] for meta in edited.meta] == [True] * 3 + [None] + [True] * 9
    assert [found.kind for found in jaxtraj.check(edited)] == []


def test_a_sound_recording_gets_a_file_with_no_edit(trees, tmp_path):
    assert proposed(saved(trees, tmp_path)) == []
    assert len(jaxtraj.load(tmp_path / "data", edits=tmp_path / "edits.jsonl")) == 12


@pytest.mark.parametrize("share", [0.2, 0.5, 0.8])
def test_a_pause_inside_a_task_is_reported_but_not_cut(trees, tmp_path, share):
    at = int(share * len(trees[2]["action"]))
    trees[2] = joined(part(trees[2], 0, at), rest(trees[2], at, 300), part(trees[2], at))
    [(kind, _, steps)] = ranges(trees)
    assert kind == "idle" and np.allclose(steps, (at, at + 300), atol=2)
    assert proposed(saved(trees, tmp_path)) == []


@pytest.mark.parametrize("others", [0, 6])
def test_a_recording_of_nothing_but_attempts_is_cut_at_each(recorded, others):
    starts = np.cumsum([len(tree["action"]) for tree in recorded[:5]]).tolist()
    found = ranges([joined(*recorded[:6]), *recorded[6 : 6 + others]])
    assert found == [("several_attempts", 0, (start, start)) for start in starts]


def arm(rng, trips=1):
    """It leaves its home and comes back, and rests there between trips. It never jumps."""
    path = [np.zeros((3, 6))]
    for _ in range(trips):
        phase = np.linspace(0, np.pi, rng.integers(90, 110))[:, None]
        path += [np.sin(phase) ** 2 * rng.uniform(0.7, 1.3, 6), np.zeros((30, 6))]
    targets = np.concatenate(path[:-1]) + 1
    return {"obs": targets + rng.normal(0, 2e-4, targets.shape), "action": targets + 0.01}


def test_a_rest_at_home_is_a_boundary_only_where_tasks_have_none(tmp_path):
    rng = np.random.default_rng(0)
    [line] = proposed(saved([*(arm(rng) for _ in range(7)), arm(rng, trips=2)], tmp_path))
    (_, stop), (start, _) = line["keep"]
    assert line["episode"] == "episode_7" and 90 <= stop <= 115 and 25 <= start - stop <= 40
    assert {kind for kind, _, _ in ranges([arm(rng, trips=2) for _ in range(8)])} <= {"idle"}


def test_no_segment_has_a_next_observation_from_elsewhere(trees, recorded, tmp_path):
    trees[0] = joined(trees[0], recorded[12])
    trees[1]["obs"][-1] = np.nan
    trees[2]["obs"][30] = np.nan
    trees = [{"obs": tree["obs"], "action": tree["action"][:-1]} for tree in trees]
    proposed(saved(trees, tmp_path), code=1)
    keys = ["*", "next_obs", "goal_obs"]
    edited = jaxtraj.load(tmp_path / "data", keys=keys, edits=tmp_path / "edits.jsonl")
    assert np.array_equal(edited[0]["next_obs"], recorded[0]["obs"][1:])
    source = jaxtraj.StepSource(edited)
    assert all(np.isfinite(values).all() for values in source.take(np.arange(len(source))).values())


def test_a_replay_with_other_pictures_or_another_task_is_no_near_duplicate():
    episodes = jaxtraj.load(ROOT / "examples/data/pickcube_rgb.h5", keys=["obs", "action"], limit=5)
    trees = list(map(flat, episodes))
    [camera] = (path for path in trees[0] if path.endswith("rgb"))

    def copies(pictures, task="a"):
        data = [*trees, trees[1] | {camera: pictures}]
        found = jaxtraj.check(jaxtraj.from_episodes(data, meta={"task": ["a"] * 5 + [task]}))
        return [f.episode for f in found if f.kind == "near_duplicate"]

    assert copies(trees[1][camera] ^ 3) == ["episode_5"]
    assert copies(trees[1][camera] ^ 3, task="b") == copies(255 - trees[1][camera]) == []


def test_a_leaf_that_is_spoiled_everywhere_drops_no_episode(trees, tmp_path):
    for number, tree in enumerate(trees):
        tree["force"] = np.full(len(tree["action"]), np.nan)
        tree["reward"] = np.full(len(tree["action"]), np.nan if number == 4 else 0.0)
    [line] = proposed(saved(trees, tmp_path), code=1)
    assert (line["episode"], line["drop"]) == ("episode_4", True)
    assert "--exclude force" in (tmp_path / "edits.jsonl").read_text()


def test_an_episode_that_does_not_load_is_dropped(trees, tmp_path):
    files = sorted((saved(trees[:4], tmp_path) / "data").rglob("*.h5"))
    files[2].write_bytes(b"damaged")
    [line] = proposed(tmp_path, code=1)
    assert line["drop"] and line["why"].startswith("unreadable")
    episodes = jaxtraj.load(tmp_path / "data", edits=tmp_path / "edits.jsonl")
    assert [meta["name"] for meta in episodes.meta] == ["episode_0", "episode_1", "episode_3"]


def test_scattered_faults_are_a_bounded_number_of_ranges_that_cover_them(trees):
    trees[0]["action"][1::2, 0] = np.nan
    found = [steps for _, _, steps in ranges(trees)]
    assert len(found) == 32
    assert {*range(1, 74, 2)} <= {step for steps in found for step in range(*steps)}


def test_equal_and_odd_names_are_told_apart_even_if_only_one_was_checked(trees, tmp_path):
    names = ['ö "\u2028\x1b', *"bcdef"]
    trees[6] = joined(rest(trees[6], 0, 20), trees[6])
    for side, own in (("left", trees[:6]), ("right", trees[6:])):
        episodes = jaxtraj.from_episodes(own, meta={"name": names, "side": [side] * 6})
        episodes.save(tmp_path / "data" / side)
    [line] = proposed(tmp_path, "--where", "side=right")
    assert line["episode"] == names[0] and line["file"].startswith("right/")
    edited = jaxtraj.load(tmp_path / "data", edits=tmp_path / "edits.jsonl")
    assert [meta.get("segment_start") for meta in edited.meta] == [None] * 6 + [21] + [None] * 5


def test_no_file_is_replaced_and_an_ignored_kind_is_not_proposed(trees, tmp_path, capsys):
    saved([*trees, trees[0]], tmp_path)
    (tmp_path / "edits.jsonl").write_text('{"episode": "episode_1", "drop": true}')
    assert proposed(tmp_path, code=2) == [{"episode": "episode_1", "drop": True}]
    assert "replaces no file" in capsys.readouterr().err
    (tmp_path / "edits.jsonl").rename(mine := tmp_path / "mine.jsonl")
    arguments = ["check", tmp_path / "data", "--edits", mine, "--propose", tmp_path / "new.jsonl"]
    assert main(list(map(str, arguments))) == 2
    assert main(["check", str(tmp_path / "data"), "--propose", str(tmp_path / "no/folder")]) == 2
    assert proposed(tmp_path, "--ignore", "duplicate") == []


def test_the_player_and_the_picture_mark_the_ranges(trees, tmp_path):
    trees[1] = joined(rest(trees[1], 0, 27), part(trees[1], 0, 74))
    episodes = jaxtraj.from_episodes(trees)
    episodes = episodes.derive("step_valid", lambda _, m: np.arange(m["length"]) != 40, keys=[])
    page = episodes.show(1)._repr_html_()
    assert re.findall(r'class="jt-marked"[^>]*>([^<]*)', page) == ["idle: 0 to 27", "not valid: 40"]
    bands = set(re.findall(r"left:([\d.]+)%;width:([\d.]+)%", page))
    assert bands == {("0.00", "27.50"), ("39.50", "1.00")}

    def yellow(number):
        picture = tmp_path / "episode.png"
        assert main(["plot", str(tmp_path / "data"), "--episode", number, "-o", str(picture)]) == 0
        pixels = np.asarray(Image.open(picture).convert("RGB")).astype(int)
        return (np.abs(pixels - (244, 231, 197)).max(axis=2) <= 2).sum(axis=0) > 50

    saved(trees, tmp_path)
    assert not yellow("0").any()
    assert 200 < yellow("1").sum() < 320 and not yellow("1")[500:].any()


def test_the_rests_of_a_real_arm_are_cut_and_its_pauses_stay(real_data, tmp_path):
    (tmp_path / "data").symlink_to(real_data / "public/lerobot_v30_no_camera")
    [line] = proposed(tmp_path)
    # Its plot shows it moving from about step 75 to about step 690, of 871.
    assert np.allclose(line["keep"], [[75, 690]], atol=12)
