"""LeRobot datasets as people have them: partial, edited by hand, or damaged."""

import json
import os
import re
import shutil
import warnings

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from builders.lerobot import (
    CAMERA,
    LIST,
    TABLE,
    VIDEO,
    both_versions,
    edit_info,
    edit_list,
    refused,
    set_column,
    survivors,
)
from helpers import assert_same, flat, load
from samples.lerobot import ENCODERS, LENGTHS, TASKS, marked, marks, write_lines, write_video

import jaxtraj


@both_versions
@pytest.mark.parametrize("cache", ["all", "low_dim", "disk"])
def test_a_missing_video_is_named_at_load_and_the_rest_works(copy_of, version, cache):
    folder = copy_of(version)
    (folder / VIDEO[version]).unlink()
    refused(folder, re.escape(f"{folder / VIDEO[version]} is missing"), cache=cache)
    assert len(load(folder, exclude="obs/images", cache=cache)) == 6
    assert len(load(folder, where=lambda meta: meta["id"] > 2, cache=cache)) == 3
    assert survivors(folder, cache=cache) == ([0, 2, 3, 4, 5] if version == "v2.1" else [3, 4, 5])
    shutil.rmtree(folder / "videos")
    assert load(folder, keys=["obs/state", "action"], cache=cache).num_steps == sum(LENGTHS)


@both_versions
def test_a_missing_table_costs_only_its_episodes(copy_of, version):
    folder = copy_of(version)
    (folder / TABLE[version]).unlink()
    for arguments in ({}, {"success_only": True}, {"keys": CAMERA}):
        refused(folder, re.escape(f"{folder / TABLE[version]} is missing"), **arguments)
    chosen = load(folder, where=lambda meta: meta["id"] > 3, success_only=True)
    assert [meta["id"] for meta in chosen.meta] == [4]
    assert survivors(folder) == ([0, 2, 3, 4, 5] if version == "v2.1" else [4, 5])


@both_versions
@pytest.mark.parametrize("files", [VIDEO, TABLE], ids=["video", "table"])
@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "Git LFS pointer"),
        (b"<!DOCTYPE html><html>404</html>", "web page"),
        (b"ffconcat version 1.0\nfile other.mp4\n", "is not an? (MP4|Parquet) file"),
        (0.6, "cut off"),
    ],
)
def test_an_unreadable_file_has_its_own_cause(copy_of, version, files, content, cause):
    folder = copy_of(version)
    path = folder / files[version]
    data = path.read_bytes()
    path.write_bytes(content if isinstance(content, bytes) else data[: int(len(data) * content)])
    refused(folder, f"{re.escape(str(path))}.*{cause}", cache="low_dim")
    assert {4, 5} <= set(survivors(folder, cache="low_dim")) <= {0, 2, 3, 4, 5}


def test_a_video_that_is_cut_off_after_its_index_keeps_its_first_episodes(copy_of):
    folder = copy_of("v3.0")
    path = write_video(folder / VIDEO["v3.0"], marked(range(24)), movflags="faststart")
    os.truncate(path, size := path.stat().st_size - 20)
    refused(folder, f"'episode_000002'.*has {size} bytes.*byte {size + 20}", cache="low_dim")
    assert survivors(folder) == [0, 1, 3, 4, 5]


def test_a_video_whose_recorder_was_killed(copy_of):
    folder = copy_of("v2.1")
    data = (folder / VIDEO["v2.1"]).read_bytes()
    (folder / VIDEO["v2.1"]).write_bytes(data[: data.index(b"moov") - 4])
    refused(folder, "recorder was killed")


@both_versions
@pytest.mark.parametrize("cache", ["all", "low_dim", "disk"])
def test_a_video_shorter_than_its_episode(copy_of, version, cache):
    folder = copy_of(version)
    write_video(folder / VIDEO[version], marked(range(7, 18) if version == "v2.1" else range(23)))
    refused(folder, "shorter than its episode.* has (11|23) frames", cache=cache)
    assert len(survivors(folder, cache=cache)) == (5 if version == "v2.1" else 3)


def test_a_short_clip_does_not_borrow_the_next_episode_s_frames(copy_of):
    folder, name = copy_of("v3.0"), "videos/observation.images.front/to_timestamp"
    edit_list(folder, "v3.0", lambda rs: [rs[0] | {name: 6 / 30}, *rs[1:]])
    refused(folder, "'episode_000000'.*shorter.*6 frames between 0.000 s and 0.200 s")


def test_a_dropped_frame_costs_its_episode_and_shifts_no_other(copy_of):
    folder, kept = copy_of("v3.0"), np.delete(np.arange(24), 10)
    write_video(folder / VIDEO["v3.0"], marked(kept), times=kept)
    assert survivors(folder) == [0, 2, 3, 4, 5]


@pytest.mark.slow
def test_a_longer_video_is_followed_only_where_its_frames_are_beyond_doubt(copy_of):
    folder = copy_of("v2.1")
    video, table = folder / VIDEO["v2.1"], folder / TABLE["v2.1"]

    def shown(**options):
        return marks(flat(load(folder, options=options)[1])[CAMERA]).tolist()

    write_video(video, marked(range(12)), fps=20)
    assert shown() == list(range(12))
    write_video(video, marked(range(24)), fps=60)
    assert shown() == list(range(0, 24, 2))
    write_video(video, marked(range(18)), fps=45)
    refused(folder, "18 frames for 12 steps.*30 a second")
    write_video(video, marked(range(30)))
    assert shown(surplus_frames="end") == list(range(12))
    numbers = 3 + 2 * np.arange(12)
    for times in (numbers + 0.4, numbers * 0, numbers + 5, numbers * np.nan):
        set_column(table, "timestamp", pa.array(times / 30, pa.float32()))
        refused(folder, "30 frames for 12 steps.*unknown which frame")
    set_column(table, "timestamp", pa.array(numbers / 30, pa.float32()))
    assert shown() == numbers.tolist()
    set_column(table, "frame_index", pa.array(numbers))
    set_column(table, "timestamp", pa.array((numbers + 0.4) / 30, pa.float32()))
    assert shown() == numbers.tolist()


@pytest.mark.parametrize("number", [0, 1])
def test_a_video_of_another_size(copy_of, number):
    folder = copy_of("v2.1")
    path = folder / VIDEO["v2.1"].replace("1.mp4", f"{number}.mp4")
    write_video(path, marked(range(LENGTHS[number]), 48))
    refused(folder, "frames of 48x48, but this camera's are 64x64", cache="low_dim")
    assert survivors(folder) == [n for n in range(6) if n != number]


@pytest.mark.parametrize("coding", ["av1", "h264", "open groups"])
def test_a_damaged_frame_is_not_painted_over(copy_of, coding):
    folder = copy_of("v2.1")
    frames = np.random.default_rng(0).integers(0, 256, (12, 64, 64, 3), np.uint8)
    settings = "keyint=4:bframes=2:b-adapt=0:scenecut=0:open-gop=1"
    encoder = ENCODERS.get(coding, ("libx264", {"x264-params": settings}))
    data = bytearray(write_video(folder / VIDEO["v2.1"], frames, encoder).read_bytes())
    data[1500:9000] = bytes(7500)
    (folder / VIDEO["v2.1"]).write_bytes(data)
    refused(folder, "'episode_000001'.*does not decode")
    assert survivors(folder) == [0, 2, 3, 4, 5]


@pytest.mark.parametrize(("frames", "files"), [("h264", VIDEO), ("image", TABLE), ("h264", TABLE)])
@pytest.mark.parametrize("how", ["truncated", "replaced", "removed"])
def test_a_file_that_changes_after_loading(copy_of, frames, files, how):
    folder = copy_of("v3.0", frames)
    episodes, path = load(folder, cache="none"), folder / files["v3.0"]
    episodes[0]
    if how == "replaced":
        os.replace(shutil.copy2(path, folder / "new"), path)
    else:
        os.truncate(path, 100) if how == "truncated" else path.unlink()
    with pytest.raises(OSError, match=f"was {how}"):
        episodes[0]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_lines_as_other_tools_save_them(copy_of, encoding):
    folder = copy_of("v2.1")
    clean = load(folder)
    for name in ("episodes", "tasks"):
        path = folder / f"meta/{name}.jsonl"
        records = [json.loads(line) for line in path.read_bytes().splitlines()][::-1]
        records = [{k: str(v) if isinstance(v, int) else v for k, v in r.items()} for r in records]
        lines = [json.dumps(record, ensure_ascii=False) for record in (*records, records[0])]
        path.write_bytes("\r\n\r\n".join(lines).encode(encoding))
    edit_info(folder, lambda info: info.update(fps="30", chunks_size="2", note=float("nan")))
    (folder / "meta/info.json").write_text((folder / "meta/info.json").read_text(), encoding)
    episodes = load(folder)
    assert (episodes.meta, episodes.tasks, episodes.info["fps"]) == (clean.meta, clean.tasks, 30)
    assert_same(episodes.steps(), clean.steps())


def test_a_packed_list_in_another_order_with_wrong_file_numbers_and_clutter(copy_of):
    folder = copy_of("v3.0")
    clean = load(folder)
    wrong = [{}, {"data/file_index": 1}, {"data/file_index": 7}, {"dataset_from_index": 99}]
    edit_list(folder, "v3.0", lambda rs: [r | change for r, change in zip(rs, wrong)][::-1])
    (folder / LIST).with_name("._file-000.parquet").write_bytes(b"\0\5\x16\7")
    assert_same(load(folder).steps(), clean.steps())


@both_versions
def test_a_list_with_more_or_fewer_episodes_mislabels_none(copy_of, version):
    folder = copy_of(version)
    clean = load(folder)
    edit_list(folder, version, lambda rs: [*rs, rs[0] | {"episode_index": 6}])
    with pytest.warns(UserWarning, match="lists 7 episodes.*counts 6. Left out 6"):
        assert jaxtraj.load(folder).meta == clean.meta
    edit_list(folder, version, lambda rs: rs[1:-1])
    refused(folder, "'episode_000000'.*no record.*lists 5 episodes.*counts 6.*on_error='skip'")
    with pytest.warns(UserWarning, match="Skipped 1 "):
        episodes = jaxtraj.load(folder, on_error="skip")
    assert_same(episodes.steps(), clean[1:].steps())
    assert [(m["name"], m["task"]) for m in episodes.meta] == [
        (m["name"], m["task"]) for m in clean.meta[1:]
    ]


@both_versions
def test_a_count_that_is_merely_stale_is_no_refusal(copy_of, version):
    folder = copy_of(version)
    edit_info(folder, lambda info: info.update(total_episodes=9))
    with pytest.warns(UserWarning, match="lists 6 episodes.*counts 9"):
        assert len(jaxtraj.load(folder)) == 6


@both_versions
def test_an_unlisted_episode_costs_its_own_split_and_no_neighbour(copy_of, version):
    folder = copy_of(version)
    edit_info(folder, lambda info: info.update(splits={"train": "0:3", "val": "3:6"}))
    edit_list(folder, version, lambda rs: [*rs[:2], *rs[3:]])  # It ends a shared video.
    refused(folder, "'episode_000002'.*no record", split="train", stream=True)
    assert len(load(folder, split="val")) == 3
    assert survivors(folder) == [0, 1, 3, 4, 5]


@pytest.mark.parametrize("has_data", [True, False])
def test_a_missing_part_of_the_list(copy_of, has_data):
    folder = copy_of("v3.0")
    (folder / LIST).unlink()
    if not has_data:
        (folder / TABLE["v3.0"]).unlink()
    refused(folder, "lists 2 episodes, but meta/info.json counts 6")
    assert survivors(folder) == [4, 5]


def renumbered(folder, version, numbers):
    """Episodes 0 to 5 get these numbers."""
    if version == "v3.0":
        for path in [*folder.glob("data/*/*"), *folder.glob("meta/episodes/*/*")]:
            old = np.array(pq.read_table(path)["episode_index"])
            set_column(path, "episode_index", pa.array(np.array(numbers)[old]))
        return
    edit_list(folder, version, lambda rs: [r | {"episode_index": n} for r, n in zip(rs, numbers)])
    edit_info(folder, lambda info: info.update(data_path="tables/{episode_index}.parquet"))
    (folder / "tables").mkdir()
    for path, number in zip(sorted(folder.glob("data/*/*")), numbers):
        path.rename(folder / f"tables/{number}.parquet")


@both_versions
@pytest.mark.parametrize(
    ("numbers", "splits", "expected", "is_corrected"),
    [
        ([1, 2, 101, 102, 201, 202], {"train": "0:6"}, {"train": [0, 1, 2, 3, 4, 5]}, True),
        ([1, 2, 3, 4, 5, 6], {"train": "0:6"}, {"train": [0, 1, 2, 3, 4, 5]}, True),
        ([0, 1, 9, 10, 20, 21], {"a": "0:4", "b": "4:6"}, {"a": [0, 1, 2, 3], "b": [4, 5]}, True),
        ([0, 1, 3, 4, 5, 6], {"a": "0:4", "b": "4:7"}, {"a": [0, 1, 2], "b": [3, 4, 5]}, False),
        ([0, 1, 2, 3, 4, 5], {"train": "0:4"}, {"train": [0, 1, 2, 3]}, False),
    ],
)
def test_splits_of_numbers_with_gaps(copy_of, version, numbers, splits, expected, is_corrected):
    folder = copy_of(version, "image")
    renumbered(folder, version, numbers)
    edit_info(folder, lambda info: info.update(splits=splits))
    for name, places in expected.items():
        episodes = load(folder, split=name, keys="action")
        assert [meta["episode_index"] for meta in episodes.meta] == [numbers[n] for n in places]
        assert ("corrections" in episodes.info) == is_corrected


def test_an_unlisted_episode_among_numbers_with_gaps(copy_of):
    folder = copy_of("v2.1", "image")
    renumbered(folder, "v2.1", [1, 2, 101, 102, 201, 202])
    edit_list(folder, "v2.1", lambda records: records[:-1])
    refused(folder, "'episode_000202'.*no record", split="train")


@both_versions
def test_rows_that_have_another_episode_s_task(copy_of, version):
    folder = copy_of(version)
    edit_list(folder, version, lambda rs: [rs[0] | {"tasks": [TASKS[1]]}, *rs[1:]])
    refused(folder, f"'episode_000000'.*rows have the task '{TASKS[0]}'.*gives it '{TASKS[1]}'")
    assert survivors(folder) == [1, 2, 3, 4, 5]
    for source, task in zip(("steps", "episodes"), TASKS):
        episodes = load(folder, keys=["action", "task_id"], options={"tasks_from": source})
        assert (episodes.meta[0]["task"], episodes.meta[0]["tasks"]) == (task, (task,))
        assert {episodes.tasks[n] for n in episodes[0]["task_id"]} == {task}
        assert len(set(episodes[3]["task_id"])) == 2
    with pytest.raises(ValueError, match="'steps' or 'episodes', not 'rows'"):
        load(folder, options={"tasks_from": "rows"})


@pytest.mark.parametrize("labels", [[], ["valid"]])
def test_a_reworded_task_is_taken_from_the_rows(copy_of, labels):
    folder = copy_of("v2.1")
    texts = ["Pick up the red cube.", TASKS[1]]
    table = [{"task_index": n, "task": text} for n, text in enumerate(texts + labels)]
    write_lines(folder / "meta/tasks.jsonl", table)
    edit_list(folder, "v2.1", lambda rs: [r | {"tasks": r["tasks"] + labels} for r in rs])
    episodes = load(folder)
    assert [meta["task"] for meta in episodes.meta] == texts * 3
    reworded = [found.episode for found in jaxtraj.check(episodes) if "reworded" in found.message]
    assert reworded == [f"episode_00000{n}" for n in (0, 2, 4)]


@both_versions
@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda rs: [rs[0], rs[1] | {"length": 11}, *rs[2:]], "12 rows.*11 steps"),
        (lambda rs: [rs[0], rs[1] | {"length": 2**31 - 1}, *rs[2:]], "12 rows"),
        (lambda rs: [*rs, rs[1] | {"tasks": ["other"]}], "lists it twice"),
        (lambda rs: [rs[0], rs[1] | {"episode_index": None}, *rs[2:]], "None for its 'episode_i"),
    ],
)
def test_a_bad_record_costs_its_episode(copy_of, version, change, cause):
    folder = copy_of(version)
    edit_list(folder, version, change)
    refused(folder, cause)
    assert survivors(folder) == [0, 2, 3, 4, 5]


def test_an_unreadable_part_of_the_list_costs_its_episodes(copy_of):
    folder = copy_of("v3.0")
    (folder / LIST).write_bytes(b"")
    refused(folder, "file-000.parquet: the file is empty", split="train")
    assert survivors(folder) == [4, 5]


def test_an_episode_with_no_steps_is_left_out(copy_of):
    folder = copy_of("v2.1")
    pq.write_table(pq.read_table(folder / TABLE["v2.1"])[:0], folder / TABLE["v2.1"])
    edit_list(folder, "v2.1", lambda rs: [rs[0], rs[1] | {"length": 0}, *rs[2:]])
    with pytest.warns(UserWarning, match="no steps: 'episode_000001'"):
        assert len(jaxtraj.load(folder)) == 5


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("action", None, "missing \\(null\\)"),
        ("action", [1, None, 3, 4], "missing \\(null\\)"),
        ("action", [1.0], "size varies from 1 to 4"),
        ("task_index", 9, "task_index 9"),
        ("frame_index", 0, "not in the order"),
        ("episode_index", 77, "mixed with"),
    ],
)
def test_a_bad_row_costs_its_episode(copy_of, name, value, cause):
    folder = copy_of("v3.0")
    values = pq.read_table(folder / TABLE["v3.0"])[name].to_pylist()
    values[10] = value
    set_column(folder / TABLE["v3.0"], name, pa.array(values))
    refused(folder, f"'episode_000001'.*{cause}")
    assert survivors(folder) == [0, 2, 3, 4, 5]


@pytest.mark.parametrize("cache", ["all", "none"])
def test_types_that_differ_between_episodes_are_promoted(copy_of, cache):
    folder = copy_of("v2.1")
    set_column(folder / TABLE["v2.1"], "next.reward", pa.array([0.1] * 12))
    assert load(folder, cache=cache)[1]["reward"].tolist() == [0.1] * 12


def test_a_damaged_column_does_not_cost_the_others(copy_of):
    folder = copy_of("v3.0")
    path = folder / TABLE["v3.0"]
    with path.open("r+b") as stream:
        stream.seek(pq.read_metadata(path).row_group(0).column(0).dictionary_page_offset)
        stream.write(b"\xff" * 30)
    refused(folder, "key 'obs/state'.*is damaged")
    assert len(load(folder, exclude="obs/state")) == 6


@pytest.mark.parametrize(
    ("data", "cause"), [(None, "only its path"), (b"II*\0", "TIFF"), (b"GIF89a", "JPEG or PNG")]
)
def test_images_that_cannot_be_read_are_refused_at_load(copy_of, data, cause):
    folder = copy_of("v3.0", "image")
    kind = pa.struct({"bytes": pa.binary(), "path": pa.string()})
    for path in folder.glob("data/*/*"):
        images = [{"bytes": data, "path": "../a.png"}] * pq.read_metadata(path).num_rows
        set_column(path, "observation.images.front", pa.array(images, kind))
    refused(folder, f"'{CAMERA}'.*{cause}", cache="low_dim")


@pytest.mark.parametrize("name", ["data_path", "video_path"])
@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("../set/{file_index}", "outside"),
        ("data/../../{file_index}", "outside"),
        ("data\\..\\..\\{file_index}", "outside"),
        ("/data/{file_index}", "outside"),
        ("C:/data/{file_index}", "outside"),
        ("a\0b", "outside"),
        ("{episode_index}", "only the fields"),
        ("{file_index.real}", "only the fields"),
        ("{file_index:999999999999d}", "only the fields"),
        ("{file_index", "only the fields"),
        (7, "only the fields"),
    ],
)
def test_path_templates_stay_in_the_folder(copy_of, name, template, cause):
    folder = copy_of("v3.0")
    edit_info(folder, lambda info: info.update({name: template}))
    refused(folder, f"info.json: {name}.*{cause}")


@both_versions
def test_a_snapshot_of_links_into_a_hub_cache(copy_of, version, tmp_path):
    folder = copy_of(version)
    clean = load(folder).steps()
    for number, path in enumerate([p for p in folder.rglob("*") if p.is_file()]):
        path.symlink_to(os.path.relpath(path.rename(tmp_path / f"blob{number}"), path.parent))
    assert_same(load(folder, cache="disk").steps(), clean)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"codebase_version": "v1.6"}, "version 'v1.6' is not supported"),
        ({"codebase_version": "v4.0"}, "version 'v4.0' is not supported"),
        ({"storage_format": "lance"}, "'lance' is not supported"),
        ({"features": None}, "lacks 'features'.*incomplete"),
        ({"features": {"../x": {"dtype": "video"}}}, "empty part"),
        ({"features": {".".join("a" * 40): {}}}, "over 32 parts"),
        ({"fps": 0}, "no valid `fps`"),
    ],
)
def test_info_that_cannot_be_followed(copy_of, change, cause):
    folder = copy_of("v3.0")
    edit_info(folder, lambda info: info.update(change))
    refused(folder, cause)


def test_a_table_that_declares_more_rows_than_it_can_hold(copy_of):
    folder = copy_of("v2.1")
    pq.write_table(pa.table({"action": np.zeros(100_000, np.int8)}), folder / TABLE["v2.1"])
    # The footer's counts are zigzag varints; this one keeps the length.
    data = (folder / TABLE["v2.1"]).read_bytes().replace(b"\xc0\x9a\x0c", b"\xfe\xff\x7f")
    (folder / TABLE["v2.1"]).write_bytes(data)
    refused(folder, "declares 1048575 rows")


def test_a_video_that_declares_huge_frames(copy_of):
    folder = copy_of("v2.1")
    data = bytearray((folder / VIDEO["v2.1"]).read_bytes())
    size = data.index(b"avc1", data.index(b"stsd")) + 28
    data[size : size + 4] = (12_000).to_bytes(2) * 2
    (folder / VIDEO["v2.1"]).write_bytes(data)
    refused(folder, "declares frames of 12000x12000", cache="low_dim")


def test_a_split_that_is_no_range(copy_of):
    folder = copy_of("v3.0")
    edit_info(folder, lambda info: info.update(splits={"train": "80%"}))
    assert load(folder).meta[0]["splits"] == ()
    with pytest.raises(ValueError, match="'80%', not a range"):
        load(folder, split="train")


@both_versions
@pytest.mark.parametrize("name", ["info*", "episodes*", "tasks*"])
def test_missing_metadata_is_named(copy_of, version, name):
    [path] = (folder := copy_of(version)).glob(f"meta/{name}")
    shutil.rmtree(path) if path.is_dir() else path.unlink()
    refused(folder, f"{re.escape(str(path))}.* missing")


def test_version_1_is_refused_by_name(tmp_path):
    for name in ("meta_data", "train"):
        (tmp_path / name).mkdir()
    (tmp_path / "meta_data/info.json").write_text('{"codebase_version": "v1.6", "fps": 10}')
    refused(tmp_path, "LeRobot v1 dataset.*Convert it")


def test_a_recording_with_no_episodes_yet(copy_of, tmp_path):
    (tmp_path / "meta").mkdir()
    shutil.copy(copy_of("v3.0") / "meta/info.json", tmp_path / "meta")
    refused(tmp_path, "no episodes yet")
    (tmp_path / "meta/info.json").write_text('{"of": "something else"}')
    refused(tmp_path, "found no dataset")


def test_a_task_that_only_the_list_of_episodes_spells_out(copy_of):
    folder = copy_of("v3.0")
    pq.write_table(pa.table({"task_index": [0, 1]}), folder / "meta/tasks.parquet")
    assert tuple(meta["task"] for meta in load(folder, limit=2).meta) == TASKS


@pytest.mark.slow
@pytest.mark.parametrize(
    ("version", "frames"), [("v2.1", "h264"), ("v3.0", "av1"), ("v3.0", "image")]
)
def test_cut_and_altered_files_give_data_or_our_error(copy_of, version, frames):
    folder, rng = copy_of(version, frames), np.random.default_rng(0)
    paths = sorted(path for path in folder.rglob("*") if path.is_file())
    errors = 0
    for trial in range(int(os.environ.get("JAXTRAJ_FUZZ_TRIALS", 50))):
        path = paths[rng.integers(len(paths))]
        clean = path.read_bytes()
        data = np.frombuffer(clean, np.uint8).copy()
        data[rng.integers(len(data), size=trial % 4)] = rng.integers(256, size=trial % 4)
        path.write_bytes(data if trial % 4 else data[: rng.integers(len(data))])
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", UserWarning)
            try:
                load(folder, cache=("all", "low_dim", "none")[trial % 3]).steps()
            except jaxtraj.JaxtrajError:
                errors += 1
        path.write_bytes(clean)
    assert errors
