"""LeRobot's keys, tasks and splits, and what is read when."""

import pickle
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from builders.lerobot import edit_info, set_column, written
from helpers import CACHE_MODES, assert_same, flat, load, run_script
from samples.lerobot import (
    LENGTHS,
    TASKS,
    marks,
    stored_episodes,
    write_dataset,
    write_lines,
)
from samples.lerobot import encoded as image_file

import jaxtraj
from jaxtraj._arrays import images
from jaxtraj._base.lru import LRU_CACHE
from jaxtraj._containers.video import arrays as video
from jaxtraj._containers.video import decoder as video_decoder

VERSIONS = ["v2.0", "v2.1", "v3.0"]


@pytest.mark.parametrize("version", VERSIONS)
def test_values_meta_and_info(tmp_path, version):
    trees = written(tmp_path, version, ["front"], splits={"train": "0:4", "val": "4:"})
    episodes = load(tmp_path)
    assert list(episodes.paths) == list(trees[0])
    for found, tree in zip(episodes, trees, strict=True):
        assert_same(found, tree, atol=24)
        assert (marks(found["obs"]["images"]["front"]) == found["index"]).all()
    assert episodes.meta[3] == {
        **{"id": 3, "name": "episode_000003", "file": str(tmp_path), "length": 9, "success": True},
        **{"task": TASKS[1], "seed": None, "splits": ("train",)},
        **{"episode_index": 3, "tasks": tuple(sorted(TASKS))},
    }
    info = episodes.info
    assert (info["fps"], info["codebase_version"], info["robot_type"]) == (30, version, "toy")
    assert info["names"]["action"] == info["features"]["action"]["names"] == [*"xyz", "gripper"]
    assert list(info["splits"]) == ["train", "val"]
    assert [meta["id"] for meta in load(tmp_path, split="val").meta] == [4, 5]
    assert [meta["id"] for meta in load(tmp_path, success_only=True).meta] == [0, 1, 3, 4]


@pytest.mark.parametrize("version", VERSIONS[1:])
def test_the_task_belongs_to_the_step(tmp_path, version):
    trees = written(tmp_path, version)
    episodes = load(tmp_path, keys="task_id", where=lambda meta: meta["task"] == TASKS[1])
    assert tuple(episodes.tasks) == TASKS
    assert [e["task_id"].tolist() for e in episodes] == [
        trees[number]["task_index"].tolist() for number in (1, 3, 5)
    ]
    assert set(episodes[1]["task_id"]) == {0, 1}


@pytest.mark.parametrize("column", ["task", "__index_level_0__"])
def test_tasks_are_found_by_their_number_under_either_name(tmp_path, column):
    written(tmp_path)
    table = pa.table({"task_index": [1, 0], column: ["second", "first"]})
    pq.write_table(table, tmp_path / "meta/tasks.parquet")
    assert [meta["task"] for meta in load(tmp_path, limit=2).meta] == ["first", "second"]


def test_success_is_unknown_without_its_column_unless_the_list_gives_it(tmp_path):
    written(tmp_path, "v2.1", change=lambda e: {k: e[k] for k in e if k != "next.success"})
    assert load(tmp_path).meta[0]["success"] is None
    records = [
        {"episode_index": n, "length": length, "success": "False" if n else "true", "operator": n}
        for n, length in enumerate(LENGTHS)
    ]
    write_lines(tmp_path / "meta/episodes.jsonl", records)
    [meta] = load(tmp_path, success_only=True).meta
    assert (meta["id"], meta["operator"]) == (0, 0)


@pytest.mark.parametrize("cache", CACHE_MODES)
def test_text_large_arrays_and_other_names(tmp_path, cache, limits):
    limits(arrow_block_bytes=3 * 4800)

    def change(episode):
        index = episode["index"]
        return episode | {
            "observation.points": np.arange(1200, dtype="f4").reshape(400, 3)
            + index[:, None, None],
            "annotation.note": np.array([f"schritt {n} ü" for n in index], object),
            "gripper": index.astype(np.float16)[:, None].repeat(2, 1),
            "contacts": (index[:, None] >> np.arange(3)) % 2 == 1,
            "level": index.astype(np.uint8),
        }

    trees = written(tmp_path, change=change)
    assert "annotation" not in load(tmp_path, cache=cache)[0]
    episodes = load(tmp_path, keys=["*", "annotation/note"], cache=cache)
    steps = {path: np.concatenate([tree[path] for tree in trees]) for path in trees[0]}
    indices = np.random.default_rng(0).integers(0, sum(LENGTHS), 60)
    batch = jaxtraj.StepSource(episodes).take(indices)
    assert_same(batch, {path: values[indices] for path, values in steps.items()})


@pytest.mark.parametrize("cache", ["all", "none"])
def test_a_scalar_stored_as_a_list_of_one_is_a_scalar(tmp_path, cache):
    written(tmp_path, change=lambda e: e | {"next.reward": e["index"][:, None]})
    assert load(tmp_path, cache=cache).steps()["reward"].tolist() == list(range(sum(LENGTHS)))


def test_a_dot_stays_where_the_parent_is_a_leaf(tmp_path):
    added = ["action.arm", "action.arm.raw", "action.hand.left", "observation.state.arm"]
    [tree, *_] = written(
        tmp_path, change=lambda e: e | {name: e["action"] + n for n, name in enumerate(added, 1)}
    )
    episodes = load(tmp_path)
    paths = ["action.arm", "action.arm.raw", "action.hand/left", "obs/state.arm"]
    for number, path in enumerate(["action", *paths]):
        np.testing.assert_array_equal(flat(episodes[0])[path], tree["action"] + number)
        assert path in episodes.info["names"]
    assert list(load(tmp_path, keys="action").paths) == ["action"]
    assert list(load(tmp_path, keys="obs/state.arm").paths) == ["obs/state.arm"]
    with pytest.raises(ValueError, match=r"obs/state\.arm"):
        load(tmp_path, keys="obs/state/arm")


def test_only_what_the_dataset_calls_an_observation_is_under_obs(tmp_path):
    added = ["next.observation.state", "next_observation.state", "base_action", "actions", "state"]
    written(tmp_path, change=lambda e: e | dict.fromkeys(added, e["action"]))
    assert sorted(load(tmp_path, keys="obs").paths) == ["obs/pose", "obs/state"]
    assert {name.replace(".", "/") for name in added} < set(load(tmp_path).paths)


def test_an_observation_that_is_the_label_is_left_out(tmp_path):
    written(tmp_path, change=lambda e: e | {"observation.action": e["action"]})
    with pytest.warns(UserWarning, match="'obs/action'.*equals the action"):
        assert "obs/action" not in load(tmp_path).paths


def test_a_text_column_keeps_no_branch_from_nesting(tmp_path):
    written(
        tmp_path, change=lambda e: e | {"stage": e["index"].astype(str), "stage.id": e["index"]}
    )
    edit_info(tmp_path, lambda info: info["features"]["stage"].update(dtype="string"))
    assert "stage/id" in load(tmp_path).paths


def test_a_name_is_not_changed_into_one_that_is_taken(tmp_path):
    [tree, *_] = written(tmp_path, change=lambda e: e | {"reward": e["index"]})
    episode = load(tmp_path)[0]
    np.testing.assert_array_equal(episode["reward"], tree["index"])
    stored = stored_episodes(np.random.default_rng(0), cameras=())[0]
    np.testing.assert_array_equal(episode["next"]["reward"], stored["next.reward"])
    assert {"reward", "next/reward"} & set(load(tmp_path, exclude="reward").paths) == {
        "next/reward"
    }
    assert_same(load(tmp_path, keys="reward")[0], {"reward": tree["index"]})


@pytest.mark.parametrize("cache", ["all", "none"])
@pytest.mark.parametrize(
    ("name", "row", "cause"),
    [
        ("note.blob", lambda n: bytes(n), "binary"),
        ("note.pairs", lambda n: {"a": n}, "struct"),
        ("note.empty", lambda n: None, "missing"),
        ("note..typo", lambda n: n, "empty part"),
    ],
)
def test_an_odd_column_is_left_out_unless_named(tmp_path, cache, name, row, cause):
    written(tmp_path, "v2.1")
    clean = load(tmp_path).steps()
    for path in tmp_path.glob("data/*/*"):
        set_column(path, name, pa.array(map(row, range(pq.read_metadata(path).num_rows))))
    edit_info(tmp_path, lambda info: info["features"].update({name: {"dtype": "binary"}}))
    with pytest.warns(UserWarning, match=f"left out.*{cause}") as caught:
        assert_same(load(tmp_path, cache=cache).steps(), clean)
    assert len(caught) == 1
    with pytest.raises(jaxtraj.FormatError, match=cause):
        load(tmp_path, keys=name if ".." in name else name.replace(".", "/"), cache=cache)


@pytest.mark.parametrize("cache", ["all", "low_dim"])
@pytest.mark.parametrize(("dtype", "unit", "scale"), [("u2", "mm", 1), ("f4", "m", 1000)])
def test_depth_maps_in_tables_are_in_millimetres(tmp_path, cache, dtype, unit, scale):
    written(tmp_path, cameras=["front"], frames="image", per_file=6)
    depths = (np.random.default_rng(0).random((sum(LENGTHS), 5, 7)) * 9000 / scale).astype(dtype)
    images = pa.array([{"bytes": image_file(depth, "TIFF"), "path": "a.tiff"} for depth in depths])
    set_column(tmp_path / "data/chunk-000/file-000.parquet", "observation.images.front", images)
    mark = {"is_depth_map": True, "depth_unit": unit}
    edit_info(tmp_path, lambda i: i["features"]["observation.images.front"].update(info=mark))
    episodes = pickle.loads(pickle.dumps(load(tmp_path, keys="obs/images", cache=cache)))
    assert_same(episodes.steps(), {"obs/images/front": depths[..., None] * scale})


def test_tasks_that_the_list_lacks_come_from_the_table(tmp_path):
    written(tmp_path)
    for path in tmp_path.glob("meta/episodes/*/*"):
        pq.write_table(pq.read_table(path).drop_columns("tasks"), path)
    assert [meta["tasks"] for meta in load(tmp_path).meta[2:4]] == [TASKS[:1], TASKS[::-1]]


@pytest.mark.parametrize("frames", ["h264", "image"])
@pytest.mark.parametrize("declared", [[3, 64, 64], [480, 640, 3], [10**9, 10**9, 3], None])
def test_the_files_tell_the_size_of_frames(tmp_path, frames, declared):
    written(tmp_path, cameras=["front"], frames=frames)
    edit_info(tmp_path, lambda i: i["features"]["observation.images.front"].update(shape=declared))
    assert load(tmp_path)[1]["obs"]["images"]["front"].shape == (12, 64, 64, 3)


def test_a_column_that_the_tables_lack_is_absent(tmp_path):
    written(tmp_path)
    edit_info(tmp_path, lambda info: info["features"].update(force={"dtype": "float32"}))
    assert "force" not in load(tmp_path).paths


@pytest.mark.parametrize("frames", ["av1", "image"])
def test_streaming_loads_decode_no_frame(tmp_path, frames, count_calls):
    written(tmp_path, cameras=["front", "wrist"], frames=frames)
    decoded = [count_calls(video_decoder.Decoder, "add"), count_calls(images, "decode_image")]
    assert load(tmp_path, cache="low_dim").spec["obs"]["images"]["wrist"].shape == (64, 64, 3)
    indexed = count_calls(video, "read_index")
    assert len(load(tmp_path, exclude="obs/images")) == 6
    assert not any(decoded) and not indexed


def test_each_table_is_opened_a_few_times_however_many_episodes_it_has(tmp_path, monkeypatch):
    episodes = stored_episodes(np.random.default_rng(0), [2] * 300, [])
    write_dataset(tmp_path, episodes, per_file=100, row_group_size=2)
    opened, open_file = [], pq.ParquetReader
    monkeypatch.setattr(pq, "ParquetReader", lambda *a, **k: opened.append(1) or open_file(*a, **k))
    assert load(tmp_path, success_only=True).num_steps == 400
    assert 0 < len(opened) <= 10


def test_images_in_tables_stream_within_a_bound(tmp_path, request, limits):
    limits(arrow_block_strings=8)
    episodes = stored_episodes(np.random.default_rng(0), [100] * 4, ["front"])
    write_dataset(tmp_path, episodes, frames="image", row_group_size=150)
    LRU_CACHE.reset(40_000)
    request.addfinalizer(LRU_CACHE.reset)
    source = jaxtraj.StepSource(load(tmp_path, keys="obs/images", cache="low_dim"))
    before = pa.total_allocated_bytes()
    for indices in np.random.default_rng(0).permutation(400).reshape(10, 40):
        np.testing.assert_array_equal(
            marks(flat(source.take(indices))["obs/images/front"]), indices
        )
        assert pa.total_allocated_bytes() - before < 40_000


def test_the_disk_cache_follows_the_list_of_episodes(tmp_path):
    written(tmp_path, cameras=["front"])
    load(tmp_path, cache="disk")
    path, prefix = tmp_path / "meta/episodes/chunk-000/file-000.parquet", "videos/observation"
    for edge in ("from", "to"):
        name = f"{prefix}.images.front/{edge}_timestamp"
        set_column(
            path, name, pa.array(np.add(pq.read_table(path)[name], [12 / 30, -7 / 30, 0, 0]))
        )
    assert marks(load(tmp_path, cache="disk")[0]["obs"]["images"]["front"])[0] == 12


@pytest.mark.parametrize("module", ["pyarrow", "av"])
def test_a_missing_extra_gives_the_install_command(tmp_path, module, monkeypatch):
    written(tmp_path, cameras=["front"])
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ImportError, match=r'pip install "jaxtraj\[lerobot\]"'):
        load(tmp_path)
    if module == "av":
        assert len(load(tmp_path, keys="action")) == 6


@pytest.mark.slow
def test_a_fresh_process_needs_neither_torch_nor_pandas(tmp_path):
    written(tmp_path / "data", cameras=["front"])
    code = """
        import sys, jaxtraj
        assert not {"av", "pyarrow"} & set(sys.modules)
        print(jaxtraj.load(sys.argv[1]).num_steps, {"torch", "pandas"} & set(sys.modules))
    """
    assert run_script(tmp_path, code, tmp_path / "data").split() == ["46", "set()"]


def test_droids_column_says_which_episodes_succeeded(tmp_path):
    episodes = stored_episodes(np.random.default_rng(0), [3, 4, 5], cameras=())
    for number, episode in enumerate(episodes):
        steps = len(episode.pop("next.success"))
        episode["is_episode_successful"] = np.full(steps, number != 1)
    assert load(write_dataset(tmp_path, episodes), success_only=True).lengths.tolist() == [3, 5]


@pytest.mark.parametrize("key", ["datasets", "corrections", "fps_range", "recomputed", "notices"])
@pytest.mark.parametrize("value", [{"monday": 3}, {"monday": {"episodes": 3}}])
def test_a_key_of_info_that_jaxtraj_uses_too_is_kept_aside(tmp_path, key, value):
    for name in "ab":
        written(tmp_path / name)
        edit_info(tmp_path / name, lambda info: info.update({key: value}))
    episodes = load([tmp_path / "a", tmp_path / "b"], rename={"command": "action"})
    assert episodes.info[f"stored_{key}"] == value and not episodes.info.get(key)
    assert len(jaxtraj.concat([episodes, episodes])) == 4 * len(LENGTHS)
