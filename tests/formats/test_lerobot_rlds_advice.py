"""Every call that an error about LeRobot or RLDS data offers is run on that data."""

import ast
import re
import shutil
import warnings

import numpy as np
import pytest
from builders.damage import shard_of
from builders.lerobot import TABLE, VIDEO, edit_clips, edit_info, edit_list, written
from builders.videos import depth_dataset, mark_as, without_display_times
from helpers import flat, load
from samples import write_sample
from samples.lerobot import TASKS, marked, write_video

import jaxtraj


def offered_calls(error):
    message = str(error)
    calls = [{"options": ast.literal_eval(x)} for x in re.findall(r"options=(\{.*?\})", message)]
    if "on_error='skip'" in message:
        calls.append({"on_error": "skip"})
    if "`exclude`" in message:
        calls.append({"exclude": error.key})
    if "`where`" in message:
        calls.append({"where": lambda meta: meta["id"] > 3})
    return calls


def assert_advice_works(folder, count, **arguments):
    with pytest.raises(jaxtraj.FormatError) as caught:
        load(folder, **arguments).steps()
    calls = offered_calls(caught.value)
    assert len(calls) == count, caught.value
    for call in calls:
        with warnings.catch_warnings(action="ignore"):
            assert len(flat(load(folder, **arguments, **call).steps())["action"]) > 0


def cut(path, size):
    path.write_bytes(path.read_bytes()[:size])


def relisted(folder, version, **fields):
    edit_list(folder, version, lambda records: [records[0], records[1] | fields, *records[2:]])


def video_of(count, size=64, **options):
    return lambda f, v: write_video(f / VIDEO[v], marked(range(count), size), **options)


def cut_copy(folder, version):
    path = without_display_times(folder / VIDEO[version], movflags="faststart")
    cut(path, -9)


# How to do each kind of harm, and how many calls its error offers.
HARMS = {
    "no video": (lambda f, v: (f / VIDEO[v]).unlink(), 3),
    "no videos": (lambda f, v: shutil.rmtree(f / "videos"), 1),
    "no table": (lambda f, v: (f / TABLE[v]).unlink(), 2),
    "a cut video": (lambda f, v: cut(f / VIDEO[v], 900), 1),
    "a cut copy": (cut_copy, 1),
    "a short video": (video_of(10), 2),
    "a long video": (video_of(40), 2),
    "another size": (video_of(24, 48), 2),
    "another length": (lambda f, v: relisted(f, v, length=11), 1),
    "another task": (lambda f, v: relisted(f, v, tasks=[TASKS[0]]), 2),
    "no record": (lambda f, v: edit_list(f, v, lambda records: records[1:]), 1),
}


@pytest.mark.parametrize("harm", HARMS)
@pytest.mark.parametrize(("version", "cache"), [("v2.1", "auto"), ("v3.0", "low_dim")])
def test_lerobot(copy_of, harm, version, cache):
    folder = copy_of(version)
    do, count = HARMS[harm]
    do(folder, version)
    assert_advice_works(folder, count, cache=cache)


def test_clips_that_overlap(copy_of):
    folder = copy_of("v3.0")
    edit_clips(folder, {0: {"file_index": 1}})
    assert_advice_works(folder, 1)


def test_skipping_is_not_offered_for_the_only_video(tmp_path):
    written(tmp_path, cameras=["front"], per_file=7)
    write_video(tmp_path / VIDEO["v3.0"], marked(range(40)))
    assert_advice_works(tmp_path, 1)


def test_depth_of_an_unknown_scale(tmp_path):
    depth_dataset(tmp_path)
    assert_advice_works(tmp_path, 1)
    mark_as(tmp_path, is_depth_map=True, depth_max=0)
    assert_advice_works(tmp_path, 1)


def test_a_split_that_is_no_range(copy_of):
    folder = copy_of("v3.0")
    edit_info(folder, lambda info: info.update(splits={"train": "80%"}))
    with pytest.raises(ValueError, match="`where`") as caught:
        load(folder, split="train")
    assert [len(load(folder, **call)) for call in offered_calls(caught.value)] == [2]


def flip(path):
    data = np.fromfile(path, np.uint8)
    data[-30_000] ^= 1
    data.tofile(path)


@pytest.mark.parametrize("harm", [flip, lambda p: p.unlink(), lambda p: cut(p, -9)])
def test_rlds(tmp_path, harm):
    sample = write_sample("rlds_dataset", tmp_path)
    harm(shard_of(sample))
    with pytest.raises(jaxtraj.FormatError) as caught:
        load(sample.path)
    [call] = offered_calls(caught.value)
    with pytest.warns(UserWarning, match="Skipped"):
        assert len(load(sample.path, **call)) >= 4
