"""Subtasks, score files and GR00T's `modality.json`, each against a naive reading."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from builders.lerobot import both_versions, edit_info, edit_list, refused, set_column, written
from helpers import assert_same, flat, load
from samples.lerobot import FPS, LENGTHS, TASKS, write_table

import jaxtraj
from jaxtraj._cli.main import main

WORDS = ("reach", "grasp", "hebe es an", "put it down")
LANGUAGE = {"dtype": "language", "shape": [1], "names": None}
any_cache = pytest.mark.parametrize("cache", ["all", "none"])


def row(content, time, style="subtask"):
    return {"role": "assistant", "content": content, "style": style, "timestamp": time}


def random_rows(seed):
    """For each episode. Some begin at a step's time, some between steps, and some have none."""
    rng, rows = np.random.default_rng(seed), []
    for length in LENGTHS:
        steps = rng.permutation(2 * length)[: rng.integers(4)] / 2
        rows.append([row(str(rng.choice(WORDS)), float(step / FPS)) for step in steps])
        rows[-1] += [row("1. think", 0.0, "plan"), row("said again", 0.0, "task_aug")]
    return rows


def annotated(folder, rows, version="v3.0"):
    """Returns each episode's subtask at each step."""
    written(folder, version)
    for path in folder.glob("data/*/*.parquet"):
        numbers = pq.read_table(path)["episode_index"].to_pylist()
        set_column(path, "language_persistent", pa.array([rows[number] for number in numbers]))
    edit_info(folder, lambda info: info["features"].update(language_persistent=LANGUAGE))

    def at(own, time):
        begun = [r for r in own if r["style"] == "subtask" and r["timestamp"] <= time]
        return max(begun, key=lambda r: r["timestamp"])["content"] if begun else ""

    return [[at(own, step / FPS) for step in range(n)] for own, n in zip(rows, LENGTHS)]


def with_subtasks(path, **options):
    return load(path, keys=["*", *(options.get("rename") or ["subtask_id"])], **options)


def texts(episodes, path="subtask_id"):
    return [[episodes.subtasks[n] for n in flat(episode)[path]] for episode in episodes]


@pytest.mark.parametrize("seed", range(4))
@both_versions
def test_a_subtask_holds_from_its_time_until_the_next(tmp_path, version, seed):
    expected = annotated(tmp_path, random_rows(seed), version)
    whole = with_subtasks(tmp_path, cache="none" if seed % 2 else "all")
    assert texts(whole) == expected
    assert whole.spec["subtask_id"].dtype == np.int32
    last = with_subtasks(tmp_path, where=lambda meta: meta["episode_index"] == 5)
    assert last.subtasks == whole.subtasks
    assert texts(last) == expected[5:]


def test_info_lists_them_if_they_are_named(tmp_path, capsys):
    expected = set().union(*annotated(tmp_path, random_rows(1))) - {""}
    assert main(["info", str(tmp_path), "--keys", "subtask_id", "--json"]) == 0
    assert {*json.loads(capsys.readouterr().out)["subtasks"]} == expected
    assert main(["info", str(tmp_path), "--keys", "subtask_id"]) == 0
    assert repr(max(expected)) in capsys.readouterr().out


def test_subtasks_follow_their_steps(tmp_path):
    expected = annotated(tmp_path / "data", random_rows(0))
    for _ in range(2):
        episodes = with_subtasks(tmp_path / "data", index=tmp_path / "data.index")
        assert texts(episodes) == expected
    assert texts(episodes.trim(start=1)) == [own[1:] for own in expected]
    thinned = episodes.subsample(2, reduce={"action": "first"})
    assert texts(thinned) == [own[::2] for own in expected]
    pieces = texts(episodes.cut(by="subtask_id"))
    assert all(len(set(piece)) == 1 for piece in pieces)
    assert [text for piece in pieces for text in piece] == [t for own in expected for t in own]


@pytest.mark.parametrize("rename", [None, {"phase": "subtask_id"}])
def test_joined_datasets_get_one_numbering(tmp_path, rename):
    expected = annotated(tmp_path / "a", random_rows(1)) + annotated(tmp_path / "b", random_rows(2))
    path = "phase" if rename else "subtask_id"
    parts = [with_subtasks(tmp_path / name, rename=rename) for name in "ab"]
    assert parts[0].subtasks != parts[1].subtasks
    assert texts(with_subtasks([tmp_path / "a", tmp_path / "b"], rename=rename), path) == expected
    assert texts(jaxtraj.concat(parts), path) == expected
    assert texts(jaxtraj.concat(dict(zip("ab", parts)), pad=True), path) == expected


def test_a_dataset_without_subtasks_joins_one_that_has_them(tmp_path):
    written(tmp_path / "a")
    expected = [[""] * length for length in LENGTHS] + annotated(tmp_path / "b", random_rows(1))
    assert texts(with_subtasks(tmp_path)) == expected
    assert texts(jaxtraj.concat([load(tmp_path / "a"), with_subtasks(tmp_path / "b")])) == expected


@pytest.mark.filterwarnings("ignore:Most of LeRobot")
def test_annotations_change_no_batch_and_no_state_unless_they_are_named(tmp_path):
    written(tmp_path / "a")
    annotated(tmp_path / "b", random_rows(1))
    plain, own = (iter(jaxtraj.batches(jaxtraj.StepSource(load(tmp_path / n)), 4)) for n in "ab")
    next(plain)
    own.set_state(plain.get_state())
    assert_same(next(own), next(plain))
    assert load(tmp_path).paths == load(tmp_path / "a").paths
    with pytest.warns(UserWarning, match="names 'subtask_id'"):
        load(tmp_path / "b").save(tmp_path / "export", format="lerobot")


@pytest.mark.parametrize("stream", [False, True])
@both_versions
def test_subtasks_at_a_url_have_the_local_numbers(tmp_path, server, version, stream):
    expected = annotated(tmp_path / "data", random_rows(1), version)
    options = {"stream": stream, "storage_options": server.options}
    for limit in (2, None):
        episodes = with_subtasks(server.hub("data"), limit=limit, **options)
        assert texts(episodes) == expected[:limit]
        assert episodes.subtasks == with_subtasks(tmp_path / "data").subtasks


@pytest.mark.filterwarnings("ignore:.*LeRobot")
@pytest.mark.parametrize("format", ["arrays", "lerobot"])
def test_saved_subtasks_keep_their_texts_and_numbers(tmp_path, format):
    expected = annotated(tmp_path / "data", random_rows(3))
    episodes = with_subtasks(tmp_path / "data")[::-1].trim(start=1)
    episodes.save(tmp_path / "saved", format=format)
    again = with_subtasks(tmp_path / "saved")
    assert texts(again) == [own[1:] for own in expected[::-1]]
    assert again.subtasks == episodes.subtasks


def test_texts_that_are_derived_become_subtasks():
    episodes = jaxtraj.from_episodes([{"action": np.zeros((n, 2))} for n in (3, 2)])
    assert episodes.subtasks == []
    words = {3: ["reach", "", "lift"], 2: ["lift", "lift"]}
    labelled = episodes.derive("subtask_id", lambda _, meta: words[meta["length"]], keys=[])
    assert labelled.subtasks == ["reach", "", "lift"]
    assert labelled.steps()["subtask_id"].tolist() == [0, 1, 2, 2, 2]
    again = labelled.select({"old": "subtask_id"}).derive(
        "subtask_id", lambda _, meta: ["wave"] * meta["length"], keys=[]
    )
    assert texts(again, "old") == list(words.values()) and texts(again)[1] == ["wave"] * 2
    own = episodes.derive("subtask_id", lambda _, meta: np.full(meta["length"], 1), keys=[])
    with pytest.raises(jaxtraj.FormatError, match="must hold places in `episodes.subtasks`"):
        jaxtraj.concat([labelled, own])


def test_two_subtasks_at_one_time_are_an_error_unless_left_out(tmp_path):
    annotated(tmp_path, [[row("left", 0.0), row("right", 0.0)]] * len(LENGTHS))
    refused(tmp_path, "two subtasks of one episode begin at 0 s", keys=["*", "subtask_id"])
    assert "subtask_id" not in load(tmp_path).paths


def test_other_styles_load_as_json_when_named(tmp_path):
    rows = [[row(f"plan {number}", 0.0, "plan")] for number in range(len(LENGTHS))]
    annotated(tmp_path, rows)
    assert not {"subtask_id", "language_persistent"} & set(load(tmp_path).paths)
    episodes = load(tmp_path, keys=["action", "language_persistent"])
    found = [list(map(json.loads, episode["language_persistent"])) for episode in episodes]
    assert found == [[own] * length for own, length in zip(rows, LENGTHS)]


@pytest.mark.parametrize("column", ["subtask", "__index_level_0__"])
def test_a_subtask_index_is_a_row_of_the_list_of_subtasks(tmp_path, column):
    written(tmp_path, change=lambda e: e | {"subtask_index": e["index"] % 5 - 1})
    listed = tmp_path / "meta/subtasks.parquet"
    write_table(listed, pa.table({"subtask_index": range(4), column: WORDS}))
    episodes = with_subtasks(tmp_path)
    assert episodes.subtasks == [*WORDS, ""]
    assert texts(episodes) == [[("", *WORDS)[n % 5] for n in e["index"]] for e in episodes]
    write_table(listed, pa.table({"subtask_index": range(3), column: WORDS[:3]}))
    refused(tmp_path, "a `subtask_index` that meta/subtasks.parquet lacks", keys="subtask_id")


def scored(folder, total_episodes=6, shift=0):
    """Scores for every second step of episodes 1 and 4. Returns the scored steps' `index`."""
    written(folder)
    firsts = np.cumsum([0, *LENGTHS])
    edit_list(
        folder, "v3.0", lambda own: [r | {"dataset_from_index": n} for r, n in zip(own, firsts)]
    )
    numbers, steps = np.array([(n, step) for n in (4, 1) for step in range(0, LENGTHS[n], 2)]).T
    index = firsts[numbers] + steps
    columns = {"index": index + shift, "episode_index": numbers, "frame_index": steps}
    columns |= {"progress": (index / 8).astype(np.float32), "stage": index}
    identity = json.dumps({"total_episodes": total_episodes})
    marks = {"format": "lerobot.scores", "schema_version": "1", "dataset": identity}
    metadata = {f"lerobot.scores.{key}": value for key, value in marks.items()}
    write_table(folder / "scores/sarm.parquet", pa.table(columns, metadata=metadata))
    (folder / "scores/other.parquet").write_bytes(b"not read unless it is named")
    return index


@any_cache
def test_scores_load_when_named_with_nan_where_there_is_none(tmp_path, cache):
    index = scored(tmp_path)
    assert "scores" not in load(tmp_path).spec
    steps = load(tmp_path, keys=["*", "scores/sarm"], cache=cache).steps()
    expected = np.where(np.isin(steps["index"], index), steps["index"], np.nan)
    np.testing.assert_array_equal(steps["scores"]["sarm"]["stage"], expected)
    np.testing.assert_array_equal(steps["scores"]["sarm"]["progress"], expected / 8)
    renamed = load(tmp_path, keys=["weight"], rename={"weight": "scores/sarm/stage"})
    np.testing.assert_array_equal(renamed.steps()["weight"], expected)
    refused(tmp_path, "other.parquet", keys=["*", "scores"])


@pytest.mark.parametrize("change", [{"total_episodes": 7}, {"shift": 3}])
def test_scores_of_episodes_that_have_moved_are_refused(tmp_path, change):
    scored(tmp_path, **change)
    refused(tmp_path, "no longer fits the dataset", keys=["*", "scores/sarm"])


@pytest.mark.parametrize(
    ("steps", "pattern"), [(lambda own: own // 4, "several rows"), (np.float32, "an integer")]
)
def test_scores_that_name_no_single_step_are_refused(tmp_path, steps, pattern):
    scored(tmp_path)
    path = tmp_path / "scores/sarm.parquet"
    set_column(path, "frame_index", pa.array(steps(pq.read_table(path)["frame_index"].to_numpy())))
    refused(tmp_path, pattern, keys=["*", "scores/sarm"])


def with_modality(folder, version="v2.1", **changes):
    def with_validity(episode):
        return episode | {"annotation.human.validity": episode["index"] % 2}

    stored = written(folder, version, cameras=("front",), change=with_validity)
    modality = {
        "state": {
            "arm": {"start": 0, "end": 5},
            "hand": {"start": 5, "end": 6},
            "reward": {"start": 0, "end": 1, "original_key": "next.reward"},
        },
        "action": {"move": {"start": 0, "end": 3}, "gripper": {"start": 3, "end": 4}},
        "video": {"ego_view": {"original_key": "observation.images.front"}},
        "annotation": {"human.validity": {}, "human.task": {"original_key": "task_index"}},
    }
    (folder / "meta/modality.json").write_text(json.dumps(modality | changes))
    return list(map(flat, stored))


@any_cache
@both_versions
def test_modality_names_slices_cameras_and_annotations(tmp_path, version, cache):
    stored = with_modality(tmp_path / "data", version)
    plain = load(tmp_path / "data")
    arguments = {"cache": cache, "options": {"modality": True}, "index": tmp_path / "index"}
    keys = ["*", "annotation/human/validity", "annotation/human/task"]
    load(tmp_path / "data", keys=keys, **arguments)
    for index in (None, arguments.pop("index")):
        episodes = load(tmp_path / "data", keys=keys, index=index, **arguments)
        assert episodes.info["names"]["action/gripper"] == ["gripper"]
        for found, own, whole in zip(map(flat, episodes), stored, plain, strict=True):
            expected = {
                "obs/state/arm": own["obs/state"][:, :5],
                "obs/state/hand": own["obs/state"][:, 5:],
                "obs/state/reward": own["reward"][:, None],
                "action/move": own["action"][:, :3],
                "action/gripper": own["action"][:, 3:],
                "obs/images/ego_view": whole["obs"]["images"]["front"],
                "annotation/human/validity": np.array(TASKS)[own["index"] % 2],
                "annotation/human/task": np.array(TASKS)[own["task_index"]],
                "obs/pose": own["obs/pose"],
            }
            assert all(np.array_equal(found[path], values) for path, values in expected.items())
            assert "obs/images/front" not in found


@any_cache
@pytest.mark.parametrize(
    ("entry", "pattern"),
    [
        ({"start": 2, "end": 5}, "dimensions 2 to 5 of 'action'"),
        ({"start": 2}, "action.arm needs a `start` and an `end`"),
        ({"start": 0, "end": 1, "original_key": "act"}, "'act', which meta/info.json lacks"),
    ],
)
def test_a_slice_that_the_data_lacks_is_refused(tmp_path, entry, pattern, cache):
    with_modality(tmp_path, action={"arm": entry})
    refused(tmp_path, pattern, options={"modality": True}, cache=cache)
