"""`load(edits=...)`."""

import json

import h5py
import numpy as np
import pytest
from helpers import CACHE_MODES, assert_all_same, assert_same, first, flat, load
from samples import write_sample, writers

import jaxtraj
from jaxtraj._cli.main import main

LINES = [
    {"episode": "traj_0", "drop": True, "why": "a copy"},
    {"episode": "traj_1", "keep": [[1, 4], [6, 10]], "length": 10},
    {"episode": "traj_1", "steps": [2, 7], "task": "reach"},
    {"episode": "traj_2", "meta": {"success": False, "operator": 7}},
    {"episode": "traj_3", "steps": [3, 5], "valid": False},
]


def record(path, count=4):
    """An action is its step, plus a hundred times its episode's number."""
    path.parent.mkdir(exist_ok=True)
    with h5py.File(path, "w") as file:
        for number in range(count):
            file[f"traj_{number}/actions"] = 100.0 * number + np.arange(10)
            file[f"traj_{number}/obs"] = 100.0 * number + np.arange(11)
            file[f"traj_{number}/success"] = np.arange(10) == 9
    return path


@pytest.fixture
def data(tmp_path):
    return record(tmp_path / "data" / "demo.h5")


@pytest.fixture
def edits(tmp_path):
    def write(*lines):
        texts = (line if isinstance(line, str) else json.dumps(line) for line in lines)
        (tmp_path / "edits.jsonl").write_bytes("".join(f"{text}\n" for text in texts).encode())
        return tmp_path / "edits.jsonl"

    return write


def names(episodes):
    return [meta["name"] for meta in episodes.meta]


def test_each_kind_of_decision(data, edits):
    episodes = load(data, edits=edits(*LINES), keys=["*", "goal_obs", "episode_id"])
    assert [(m["name"], m["success"], m["task"]) for m in episodes.meta] == [
        ("traj_1[1:4]", None, None),
        ("traj_1[6:10]", True, "reach"),
        ("traj_2", False, None),
        ("traj_3", True, None),
    ]
    assert episodes.meta[2]["operator"] == 7 and "segment_of" not in episodes.meta[2]
    assert [(e["goal_obs"][0], e["episode_id"][0]) for e in episodes] == [
        (104, 0),
        (110, 1),
        (210, 2),
        (310, 3),
    ]
    actions = [int(record["action"]) for record in jaxtraj.StepSource(episodes)]
    assert actions == [
        101,
        102,
        103,
        *range(106, 110),
        *range(200, 210),
        300,
        301,
        302,
        *range(305, 310),
    ]
    # The segment has a task at its first step alone.
    with pytest.raises(jaxtraj.JaxtrajError, match=r"traj_1\[6:10\].*no task"):
        episodes[1:2].select("task_id")


@pytest.mark.parametrize("name", sorted(writers()))
def test_in_every_format_cache_mode_and_index(tmp_path, edits, name):
    sample = write_sample(name, tmp_path)
    whole = load(sample.path, keys=["obs", "action"])
    number = int(whole.lengths.argmax())
    meta, length = whole.meta[number], int(whole.lengths.max())
    about = {"episode": meta["name"], "file": meta["file"]}
    path = edits(
        about | {"keep": [[0, 1], [2, None]]},
        about | {"steps": [2, 3], "valid": False},
        about | {"task": "all"},
        about | {"steps": [length - 1, length], "task": "last"},
    )
    parts = [{p: v[a:b] for p, v in flat(whole[number]).items()} for a, b in [(0, 1), (2, None)]]
    index = {"index": tmp_path / "index"}
    for options in *({"cache": mode} for mode in CACHE_MODES), index, index, {"stream": True}:
        episodes = load(sample.path, keys=["obs", "action"], edits=path, **options)
        assert_all_same(episodes[number : number + 2], parts)
        marks = episodes[[number + 1]].select(["task_id", "step_valid"])[0]
        assert marks["step_valid"].tolist() == [False] + [True] * (length - 3)
        assert [episodes.tasks[n] for n in marks["task_id"]] == ["all"] * (length - 3) + ["last"]
    source = jaxtraj.WindowSource(episodes, {"*": range(2)})
    in_memory = jaxtraj.WindowSource(load(sample.path, keys=whole.paths, edits=path), {"*": [0, 1]})
    assert_all_same(*(first(jaxtraj.batches(s, 4, pool=4), 6) for s in (source, in_memory)))


@pytest.mark.parametrize("has_index", [False, True])
def test_filters_and_the_limit_see_the_edited_episodes(data, edits, tmp_path, has_index):
    def chosen(path, **options):
        index = tmp_path / f"{len(list(tmp_path.iterdir()))}.index" if has_index else None
        found = [names(load(data, edits=path, index=index, **options)) for _ in range(2)]
        assert found[0] == found[1]
        return found[0]

    path = edits(*LINES)
    assert chosen(path, where=lambda meta: meta["task"] == "reach") == ["traj_1[6:10]"]
    assert chosen(path, where=lambda meta: meta.get("operator") == 7) == ["traj_2"]
    assert chosen(path, where=lambda meta: meta["length"] > 3, limit=2) == [
        "traj_1[6:10]",
        "traj_2",
    ]
    assert chosen(path, limit=1) == ["traj_1[1:4]"]
    with pytest.raises(jaxtraj.JaxtrajError, match=r"line 2: 'traj_1\[1:4\]' ends before"):
        chosen(path, success_only=True)
    path = edits(
        LINES[1] | {"meta": {"success": True}}, LINES[3], {"episode": "traj_2", "keep": [0, 2]}
    )
    assert chosen(path, success_only=True) == ["traj_0", "traj_1[1:4]", "traj_1[6:10]", "traj_3"]


def test_an_index_is_rebuilt_for_other_edits(data, edits, tmp_path):
    load(data, edits=edits(*LINES), index=tmp_path / "index")
    assert len(load(data, edits=edits(*LINES[::-1]), index=tmp_path / "index")) == 4
    with pytest.warns(UserWarning, match="another `edits`"):
        assert names(load(data, edits=edits(LINES[0]), index=tmp_path / "index"))[0] == "traj_1"


def test_a_range_to_the_end_has_the_terminal_observation(data, edits):
    path = edits({"episode": "traj_0", "steps": [8, 10], "valid": False})
    source = jaxtraj.StepSource(load(data, edits=path)[:1], goals={"goal": jaxtraj.Future("obs")})
    assert next(iter(jaxtraj.batches(source, 200)))["goal"].max() == 7


def test_lists_with_other_edits_are_joined(data, edits):
    assert len(jaxtraj.concat([load(data, edits=edits(*LINES)), load(data)])) == 8


def test_a_dropped_episode_is_not_read(data, edits):
    with h5py.File(data, "a") as file:
        del file["traj_0/obs"]
        file["traj_0/obs"] = np.zeros(3)
    assert len(load(data, edits=edits(LINES[0] | {"length": 10}))) == 3


def test_steps_count_by_observation_under_align(tmp_path, edits):
    rows = np.arange(6.0)
    jaxtraj.from_steps({"obs": rows, "action": rows}, [6], meta={"task": ["x"]}).save(
        tmp_path / "d"
    )
    about = {"episode": "episode_0", "length": 6}
    path = edits(about | {"keep": [[2, 6]]}, about | {"steps": [3, 4], "task": "y", "valid": False})
    keys = ["*", "task_id", "step_valid"]
    [episode] = load(tmp_path / "d", edits=path, align="drop_first_action", keys=keys)
    assert {path: values.tolist() for path, values in episode.items()} == {
        "obs": [2, 3, 4],
        "action": [3, 4, 5],
        "task_id": [0, 1, 0],
        "step_valid": [True, False, True],
    }


def test_file_tells_equal_names_apart(tmp_path, edits):
    paths = [record(tmp_path / "data" / name, 1) for name in ("a.h5", "b.h5")]
    with pytest.raises(jaxtraj.JaxtrajError, match="line 1: several.*'a.h5', 'b.h5'"):
        load(tmp_path / "data", edits=edits(LINES[0]))
    for given in paths, tmp_path / "data", tmp_path / "data" / "*.h5":
        [meta] = load(given, edits=edits(LINES[0] | {"file": ".\\a.h5"})).meta
        assert meta["file"] == str(paths[1])


@pytest.mark.parametrize(
    "data_of",
    [
        lambda lines: "\r\n".join(lines).encode("utf-8-sig"),
        lambda lines: "\r\n".join(lines).encode("utf-16"),
        lambda lines: "\r".join(["# reviewed", *lines]).encode(),
        lambda lines: "\n\n  ".join(f"{line},  // checked" for line in lines).encode(),
        lambda lines: json.dumps([*map(json.loads, lines)], indent=2).encode(),
        lambda lines: (
            "\n".join(lines)
            .replace('"drop": true', '"drop": "TRUE", "keep": null')
            .replace("10", "10.0")
            .encode()
        ),
    ],
)
def test_the_file_as_people_save_it(data, edits, data_of):
    path = edits(*LINES)
    expected = load(data, edits=path)
    path.write_bytes(data_of(list(map(json.dumps, LINES))))
    found = load(data, edits=path)
    assert (found.meta, found.info) == (expected.meta, expected.info)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("{'episode': 'traj_0', 'drop': True}", "not JSON"),
        ('{"episode": "traj_0", "drop": true', "not JSON"),
        ('{"episode": "traj_0", "drop": true, "episode": "traj_2"}', "'episode' twice"),
        ('"traj_0"', "expected an object"),
        ({"drop": True}, "must be an episode's name"),
        ({"episode": "traj_9", "drop": True}, "no episode is named 'traj_9'. Did you mean"),
        ({"episode": 3, "drop": True}, "no episode is named '3'"),
        ({"episode": "traj_0", "file": "other.h5", "drop": True}, "none in 'other.h5'"),
        ({"episode": "traj_0", "Drop": True}, "Did you mean 'drop'"),
        ({"episode": "traj_0", "success": False}, 'under "meta"'),
        ({"episode": "traj_0", "why": "bad"}, "decides nothing"),
        ({"episode": "traj_0", "drop": "maybe"}, "true or false"),
        ({"episode": "traj_0", "drop": True, "length": 11}, "has 10 steps"),
        ({"episode": "traj_0", "drop": True, "steps": [0, 2]}, '"valid": false'),
        ({"episode": "traj_2", "keep": [[2, 11]]}, "no step 10"),
        ({"episode": "traj_2", "keep": [[2, -1]]}, "0 <= start < stop"),
        ({"episode": "traj_2", "keep": [[0.5, 3]]}, "whole steps"),
        ({"episode": "traj_2", "keep": [[0, 5], [4, 8]]}, "overlap"),
        ({"episode": "traj_2", "keep": []}, 'use "drop"'),
        ({"episode": "traj_1", "keep": [[4, 5]]}, 'line 2 has "keep"'),
        ({"episode": "traj_1", "steps": [6, 9], "task": "lift"}, "line 3 gives step 6 another"),
        ({"episode": "traj_2", "meta": {"operator": 8}}, "line 4 gives this episode another"),
        ({"episode": "traj_2", "meta": {"splits": ["val"]}}, "cannot change"),
        ({"episode": "traj_0", "meta": {"success": "perhaps"}}, "true, false or None"),
    ],
)
def test_a_wrong_line_is_named_even_where_errors_are_skipped(data, edits, line, message):
    with pytest.raises(jaxtraj.JaxtrajError, match=f"edits.jsonl, line 7: .*{message}"):
        load(data, edits=edits(*LINES, "", line), on_error="skip")


def test_no_decision_changes_nothing_and_no_file_is_an_error(data, edits, tmp_path):
    assert load(data, edits=edits()).info == load(data).info
    with pytest.raises(FileNotFoundError, match="`edits`"):
        load(data, edits=tmp_path / "absent.jsonl")


@pytest.mark.parametrize("is_mixed", [False, True])
def test_a_state_is_refused_under_other_edits(data, edits, is_mixed):
    def iterator(*lines):
        episodes = load(data, edits=edits(*lines))
        episodes = jaxtraj.concat({"a": episodes, "b": load(data)}) if is_mixed else episodes
        return iter(jaxtraj.batches(jaxtraj.StepSource(episodes), 4))

    original = iterator(*LINES)
    next(original)
    state = original.get_state()
    resumed = iterator(*(line | {"why": "reworded"} for line in LINES[::-1]))
    resumed.set_state(state)
    assert_same(next(resumed), next(original))
    # This changes no record, name or length.
    with pytest.raises(ValueError, match="other data"):
        iterator(*LINES[:3], LINES[4]).set_state(state)


def test_the_command_line_applies_them(data, edits, tmp_path, capsys):
    path = edits(*LINES)
    assert main(["convert", str(data), str(tmp_path / "out"), "--edits", str(path)]) == 0
    saved = load(tmp_path / "out")
    assert names(saved) == names(load(data, edits=path)) and "edits_digest" not in saved.info
    assert len(jaxtraj.StepSource(saved)) == 25
    assert main(["info", str(data), "--edits", str(edits("{"))]) == 2
    assert "line 1" in capsys.readouterr().err
