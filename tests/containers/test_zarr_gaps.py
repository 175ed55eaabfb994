"""Chunks that zarr left out are filled in; those that were lost, or failed to read, are not."""

import errno
import itertools
import os
import re
import shutil

import numpy as np
import pytest
import zarr
from helpers import assert_same, flat, load
from samples.replay_buffer import write_buffer, zipped

import jaxtraj

LENGTHS = [20, 20, 20]
FILL = {"options": {"fill_missing": True}}


def dense(*shape):
    return np.random.default_rng(0).uniform(1, 2, (60, *shape))


def only_at(rows, *shape):
    values = np.zeros((60, *shape))
    values[rows] = dense(*shape)[rows]
    return values


def write(tmp_path, chunk_rows=10, **arrays):
    arrays = {"action": dense(2)} | arrays
    return write_buffer(tmp_path / "b.zarr", arrays, LENGTHS, chunk_rows, zarr_format=3)


@pytest.mark.parametrize("is_zipped", [False, True])
@pytest.mark.parametrize("key", ["action", "obs/state"])
def test_an_array_without_chunks_is_not_zeros_unasked(tmp_path, key, is_zipped):
    path = write(tmp_path, state=dense(3))
    shutil.rmtree(path / "data" / key.removeprefix("obs/") / "c")
    path = zipped(path, tmp_path / "b.zarr.zip") if is_zipped else path
    for on_error in ("raise", "skip"):
        with pytest.raises(jaxtraj.FormatError, match=f"'{key}'.*as are all its others.*fill_miss"):
            load(path, on_error=on_error, keys=None if key == "action" else key)
    assert len(load(path, exclude=key)) == 3
    assert not flat(load(path, **FILL).steps())[key].any()


def test_a_flag_that_is_never_set_is_left_out(tmp_path):
    folder = write(tmp_path, truncated=np.zeros(60, bool))
    with pytest.warns(UserWarning, match="left out 'obs/truncated'.*fill_missing"):
        assert list(load(folder).paths) == ["action"]
    with pytest.raises(jaxtraj.FormatError, match="all its others"):
        load(folder, keys="obs/truncated")
    assert load(folder, **FILL).steps()["obs"]["truncated"].tolist() == [False] * 60


@pytest.mark.parametrize(
    ("reward", "chunk_rows"),
    [
        (np.float32(np.arange(60) % 20 > 3) * (np.arange(60) // 20 != 1), 20),
        (only_at([19, 59]), 10),
        (only_at([19, 59]), 1),
        (only_at(slice(12, 20)), 20),
        (only_at(slice(3, 20)), 20),
    ],
)
def test_sparse_rewards_load_with_one_warning_if_chosen(tmp_path, reward, chunk_rows):
    folder = write(tmp_path, chunk_rows, reward=reward)
    with pytest.warns(UserWarning, match="'reward': it lacks chunks") as caught:
        np.testing.assert_array_equal(load(folder).steps()["reward"], reward)
    assert len(caught) == 1
    assert not load(folder, keys="action").info["notices"]
    assert not load(folder, exclude="reward", where=lambda meta: True).info["notices"]


def test_an_array_that_was_never_set_is_left_out_unless_it_is_the_action(tmp_path):
    folder = write(tmp_path, reward=np.zeros(60), obstacle=np.zeros((60, 3)))
    with pytest.warns(UserWarning, match="left out 'obs/obstacle', 'reward'"):
        episodes = load(folder)
    assert episodes.paths == ["action"]
    filled = eval(f"load(folder, keys='reward', {episodes.info['corrections'][0]['undo']})")
    assert filled.steps()["reward"].tolist() == [0] * 60 and "corrections" not in filled.info
    with pytest.warns(UserWarning, match="'reward': it lacks chunks"):
        assert not load(zipped(folder, tmp_path / "b.zip"), keys="reward").steps()["reward"].any()


@pytest.mark.parametrize("name", ["action", "base_action", "state", "reward", "next_state"])
@pytest.mark.parametrize("chunk_rows", [1, 10, 20])
def test_a_chunk_lost_beside_steps_of_rest_is_an_error(tmp_path, name, chunk_rows):
    values = dense()
    values[18:20] = 0
    folder = write(tmp_path, chunk_rows, **{name: values})
    (folder / "data" / name / f"c/{20 // chunk_rows}").unlink()
    for arguments in ({}, {"stream": True}, {"options": {"fill_missing": "other"}}):
        with pytest.raises(jaxtraj.FormatError, match=f"{name}/c/.* is missing.*fill_missing"):
            load(folder, **arguments)


@pytest.mark.parametrize("rename", [None, {"obs/proprio": "obs/state"}])
def test_the_offered_option_fills_just_the_arrays_with_gaps(tmp_path, rename):
    arrays = {"action": only_at(slice(0, 25), 2), "state": only_at(slice(5, 50), 3)}
    folder = write(tmp_path, img=dense(2, 2), **arrays)
    with pytest.raises(jaxtraj.FormatError) as caught:
        load(folder, rename=rename)
    options = eval(re.search("options=({.*})", str(caught.value))[1])
    assert options == {"fill_missing": ["action", "obs/state"]}
    steps = load(folder, options=options, rename=rename, exclude="obs/img").steps()
    for found, values in zip(flat(steps).values(), arrays.values(), strict=True):
        np.testing.assert_array_equal(found, values)
    shutil.rmtree(folder / "data/img/c/2")
    with pytest.raises(jaxtraj.FormatError, match="'obs/img'.*is missing"):
        load(folder, options=options, rename=rename)


def test_metadata_with_a_gap_is_unknown(tmp_path):
    folder = write(tmp_path)
    zarr.open_group(folder).create_array("meta/success", data=np.arange(3) == 1, chunks=(2,))
    with pytest.warns(UserWarning, match=r"left out.*\['meta/success'\]"):
        assert [meta["success"] for meta in load(folder).meta] == [None] * 3
    episodes = load(folder, options={"fill_missing": ["meta/success"]})
    assert [meta["success"] for meta in episodes.meta] == [False, True, False]


def test_flags_that_come_on_one_by_one_load(tmp_path):
    contacts = np.arange(360).reshape(60, 6) > 61
    with pytest.warns(UserWarning, match="'obs/contacts': it lacks chunks"):
        steps = load(write(tmp_path, contacts=contacts)).steps()
    np.testing.assert_array_equal(steps["obs"]["contacts"], contacts)


@pytest.mark.parametrize("fill", [0, np.nan])
def test_an_unused_dimension_loads_and_an_arm_at_rest_only_from_an_archive(tmp_path, fill):
    action = dense(2)
    action[17:30] = action[:, 1] = fill
    options = {"zarr_format": 3, "chunks": (10, 1), "fill_value": fill}
    folder = write_buffer(tmp_path / "b.zarr", {"action": action}, LENGTHS, **options)
    with pytest.raises(jaxtraj.FormatError, match="'data/action/c/2/0' is missing"):
        load(folder)
    with pytest.warns(UserWarning, match="lacks chunks"):
        steps = load(zipped(folder, tmp_path / "b.zarr.zip")).steps()
    np.testing.assert_array_equal(steps["action"], action)
    action[17:30, 0] = 1
    write_buffer(folder, {"action": action}, LENGTHS, **options)
    with pytest.warns(UserWarning, match="lacks chunks"):
        np.testing.assert_array_equal(load(folder).steps()["action"], action)


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("action", dense(7) * [1, 1, 0, 0, 0, 0, 0]),  # Most of its values are zero.
        ("action", dense(2) * (np.arange(60) % 10 > 0)[:, None]),  # So is each chunk's first row.
        ("img", np.where(dense(8, 8) > 1.8, 9, 255)),  # A plain background.
        ("mask", dense(9, 9) > 1.8),
        ("reward", np.full(60, -1.0)),
        ("reward", only_at([9, *range(20, 60)])),  # An earlier gap is sound.
    ],
)
@pytest.mark.filterwarnings("ignore:.*lacks chunks")
def test_a_chunk_lost_among_plain_values_is_an_error(tmp_path, name, values):
    folder = write(tmp_path, **{name: values})
    lost = folder / "data" / name / "c/4"
    shutil.rmtree(lost) if lost.is_dir() else lost.unlink()
    with pytest.raises(jaxtraj.FormatError, match=f"'episode_2'.*'data/{name}/c/4.* is missing"):
        load(folder)


def test_an_archive_of_an_incomplete_folder(tmp_path):
    folder = write(tmp_path)
    shutil.rmtree(folder / "data/action/c/4")
    with pytest.raises(jaxtraj.FormatError, match="'data/action/c/4/0' is missing"):
        load(zipped(folder, tmp_path / "3.zarr.zip"))

    folder = write_buffer(tmp_path / "2", {"state": dense(2)}, LENGTHS)
    (folder / "data/state/4.0").unlink()
    header = folder / "data/state/.zarray"
    header.write_text('{"zarr_format": 2,' + header.read_text()[1:])  # Not zarr 3's order.
    with pytest.raises(jaxtraj.FormatError, match="'data/state/4.0' is missing"):
        load(zipped(folder, tmp_path / "2.zarr.zip"))


def test_a_link_to_nothing_is_never_filled_in(tmp_path):
    folder = write(tmp_path, reward=only_at([19, 59]))
    (folder / "data/reward/c/1").unlink()
    (folder / "data/reward/c/1").symlink_to(tmp_path / "blobs/absent")
    with pytest.raises(jaxtraj.FormatError, match="'reward'.*is a link to"):
        load(folder, **FILL)


def fail(monkeypatch, call, times, code=errno.EIO, part="reward/c/"):
    """Makes the call fail, for paths with `part` in them or for any descriptor."""
    real, counter = getattr(os, call), itertools.count()

    def failing(target, *arguments, **options):
        if (isinstance(target, int) or part in str(target)) and next(counter) < times:
            raise OSError(code, os.strerror(code))
        return real(target, *arguments, **options)

    monkeypatch.setattr(os, call, failing)
    return counter


@pytest.mark.parametrize(
    ("call", "kind"),
    [("stat", "folder"), *itertools.product(["open", "preadv"], ["folder", "shards", "archive"])],
)
def test_a_fault_of_the_storage_is_retried_or_raised(tmp_path, monkeypatch, call, kind):
    expected = {"reward": only_at(slice(0, 60, 5))}
    options = {"shards": (20,)} if kind == "shards" else {}
    path = write_buffer(tmp_path / "b.zarr", expected, LENGTHS, 10, 3, **options)
    path = zipped(path, tmp_path / "b.zarr.zip") if kind == "archive" else path
    part = "b.zarr.zip" if kind == "archive" else "reward/c/"
    source = jaxtraj.StepSource(load(path, cache="none"))
    attempts = [lambda: load(path, on_error="skip", **FILL).steps()]
    if call != "stat":
        attempts.append(lambda: source.take(np.arange(60)))
    for attempt in attempts:
        with monkeypatch.context() as patch:
            failures = fail(patch, call, 1, part=part)
            assert_same(attempt(), expected)
            assert next(failures) > 1
        with monkeypatch.context() as patch:
            fail(patch, call, np.inf, part=part)
            with pytest.raises(OSError, match="b.zarr") as caught:
                attempt()
        assert not isinstance(caught.value, jaxtraj.FormatError)


def test_chunks_in_a_closed_folder_are_not_missing(tmp_path, monkeypatch):
    folder = write(tmp_path, reward=dense())
    access = os.access
    fail(monkeypatch, "stat", np.inf, errno.EACCES)
    fail(monkeypatch, "listdir", np.inf, errno.EACCES, "reward/c")
    monkeypatch.setattr(
        os, "access", lambda path, mode: "reward/c" not in str(path) and access(path, mode)
    )
    with pytest.raises(PermissionError, match="reward/c"):
        load(folder, on_error="skip", **FILL)
