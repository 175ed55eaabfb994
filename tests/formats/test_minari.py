import errno
import itertools
import json
import os
import shutil
import sys

import h5py
import numpy as np
import pyarrow.parquet
import pyarrow.parquet as pq
import pytest
from helpers import assert_same, flat, load
from samples import write_sample
from samples.frames import encoded
from samples.minari import LENGTHS, RENAMES, expected, stored_episode, write_dataset

import jaxtraj

FORMS = ("hdf5", "arrow", "parquet")
RECORDINGS = (
    *("cartpole", "cartpole_arrow", "cartpole_parquet", "cartpole_jpeg", "cartpole_pixels_raw"),
    *("frozenlake_jpeg_samelen", "minigrid_text", "pointmaze_dict"),
)


def small_episodes(**options):
    rng = np.random.default_rng(1)
    return [stored_episode(rng, n, success=n != 9, **{"side": 32} | options) for n in LENGTHS]


def assert_holds(episodes, stored, atol=0):
    for found, episode in zip(episodes, stored, strict=True):
        assert_same(found, expected(episode), atol)


@pytest.mark.parametrize("name", RECORDINGS)
def test_real_recordings(recording, name):
    path = recording(f"recorded/minari/{name}-v0")
    truth = json.loads(path.with_suffix(".expected.json").read_text())
    keys = {}
    for stored in truth["leaves"]:
        top, slash, rest = stored.partition("/")
        keys[stored] = RENAMES.get(top, top) + slash + rest
    episodes = load(path, keys=["*", *keys.values()])
    assert sorted(episodes.paths) == sorted(keys.values())
    assert episodes.lengths.tolist() == truth["episode_lengths"]
    assert [meta["name"] for meta in episodes.meta] == truth["episode_names"]
    assert [meta["success"] for meta in episodes.meta] == truth["success"]
    for stored, leaf in truth["leaves"].items():
        values = flat(episodes.steps())[keys[stored]]
        if leaf["dtype"] == "str":
            assert [flat(e)[keys[stored]][0] for e in episodes] == leaf["first_per_episode"]
            continue
        assert (values.dtype, list(values.shape[1:])) == (leaf["dtype"], leaf["shape"])
        # The expected sum is over rows 0 to T - 1, and ours has the last row for the first.
        total = leaf["sum"] + (sum(truth["success"]) if stored == "infos/success" else 0)
        assert values.sum(dtype=np.float64) == pytest.approx(total)


@pytest.mark.parametrize("form", FORMS)
def test_infos_text_and_meta(tmp_path, form):
    stored = small_episodes()
    path = write_dataset(tmp_path, stored, form)
    episodes = load(path, keys=["infos", "obs/mission", "next_obs/mission"])
    for found, episode in zip(episodes, stored, strict=True):
        assert_same(found["infos"], {k: v[1:] for k, v in episode["infos"].items()})
        assert found["obs"]["mission"].tolist() == episode["observations"]["mission"][:-1]
        assert found["next_obs"]["mission"].tolist() == episode["observations"]["mission"][1:]
    meta = episodes.meta[3]
    assert (meta["id"], meta["seed"], meta["options"]) == (3, 103, {"goal": [3, 2]})
    assert (episodes.info["env_id"], episodes.info["dataset_id"]) == ("Toy-v0", "toy-v0")
    assert [m["id"] for m in load(path, keys="action", success_only=True).meta] == [0, 1, 2, 4]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("key", "success"), [("is_success", True), ("other", None)])
def test_success_under_other_names(tmp_path, form, key, success):
    [episode, *_] = small_episodes()
    episode["infos"] = {key: episode["infos"]["success"].astype(np.float32)}
    assert load(write_dataset(tmp_path, [episode], form)).meta[0]["success"] is success


@pytest.mark.parametrize("form", FORMS)
def test_long_tuples_nested_actions_grey_frames_and_episode_order(tmp_path, form):
    rng, stored = np.random.default_rng(0), []
    for length in range(1, 13):
        episode = stored_episode(rng, length, side=32)
        grey = [encoded(frame[..., 0]) for frame in episode["observations"]["camera"]]
        episode["observations"] = (grey, *rng.normal(size=(11, length + 1, 1)))
        episode["actions"] = {"arm": episode["actions"], "grip": (rng.integers(0, 9, length),)}
        stored.append(episode)
    episodes = load(write_dataset(tmp_path, stored, form))
    assert_holds(episodes, stored, atol=2)
    assert [p for p in episodes.paths if p.startswith("obs")] == [f"obs/{n}" for n in range(12)]
    assert list(load(tmp_path, keys="obs/10").paths) == ["obs/10"]


@pytest.mark.parametrize("inner", ["data", "data/main_data.hdf5"])
def test_paths_inside_the_dataset(tmp_path, inner):
    stored = small_episodes()
    episodes = load(write_dataset(tmp_path, stored) / inner)
    assert_holds(episodes, stored)
    assert episodes.info["env_id"] == "Toy-v0"


@pytest.mark.parametrize("jpeg", [False, True])
def test_old_files_without_metadata_or_spaces(tmp_path, jpeg):
    stored = small_episodes(jpeg=jpeg)
    (write_dataset(tmp_path, stored) / "data" / "metadata.json").unlink()
    with h5py.File(tmp_path / "data" / "main_data.hdf5", "a") as file:
        file.attrs["env_spec"] = json.dumps({"id": "Old-v0"})
    episodes = load(tmp_path)
    assert_holds(episodes, stored, atol=2)
    assert episodes.info["env_id"] == "Old-v0"


def test_metadata_in_utf16_that_lists_more_episodes(tmp_path):
    stored = small_episodes()
    metadata = write_dataset(tmp_path, stored, "arrow") / "data" / "metadata.json"
    metadata.write_text(metadata.read_text(), "utf-16")
    shutil.rmtree(tmp_path / "data" / "0")
    with pytest.raises(jaxtraj.FormatError, match="'0'.*lists 5 episodes.*on_error='skip'"):
        load(tmp_path)
    with pytest.warns(UserWarning, match="Skipped 1 "):
        episodes = load(tmp_path, on_error="skip")
    assert_holds(episodes, stored[1:])
    assert episodes.meta[0]["seed"] == 101


@pytest.mark.parametrize("kind", ["arrow", "parquet"])
def test_a_copy_without_its_last_episodes_is_refused(tmp_path, kind):
    stored = small_episodes()
    write_dataset(tmp_path, stored, kind)
    for name in "34":
        shutil.rmtree(tmp_path / "data" / name)
    for arguments in ({}, {"stream": True}, {"where": lambda meta: True}):
        with pytest.raises(jaxtraj.FormatError, match="'3'.*folder is missing"):
            load(tmp_path, **arguments)
    assert_holds(load(tmp_path, limit=3), stored[:3])


WRONG_CONTENT = [
    (lambda path: path.unlink(), "missing|found none"),
    (lambda path: path.write_bytes(b""), "empty"),
    (lambda path: path.write_bytes(path.read_bytes()[:2000]), "cut off"),
    (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1"), "LFS"),
    (lambda path: path.write_text("<!DOCTYPE html><html>"), "web page"),
]


@pytest.mark.parametrize(("damage", "message"), WRONG_CONTENT)
def test_a_bad_main_file_is_named(tmp_path, damage, message):
    damage(write_dataset(tmp_path, small_episodes()[:1]) / "data" / "main_data.hdf5")
    with pytest.raises(jaxtraj.FormatError, match=f"main_data.hdf5.*({message})"):
        load(tmp_path)


@pytest.mark.parametrize("form", FORMS[1:])
@pytest.mark.parametrize(
    ("damage", "message"),
    [
        *WRONG_CONTENT,
        (lambda path: shutil.copy(path.parent.parent / "0" / path.name, path), "holds 6 steps"),
    ],
)
def test_a_bad_episode_file_is_named_and_costs_only_itself(tmp_path, form, damage, message):
    stored = small_episodes()
    damage(write_dataset(tmp_path, stored, form) / "data" / "1" / f"part-0.{form}")
    with pytest.raises(jaxtraj.FormatError, match=f"episode '1'.*({message})"):
        load(tmp_path)
    with pytest.warns(UserWarning, match="Skipped 1 "):
        assert_holds(load(tmp_path, on_error="skip"), stored[:1] + stored[2:])


@pytest.mark.parametrize("form", FORMS)
def test_a_bad_frame_costs_only_its_episode(tmp_path, form):
    stored = small_episodes(jpeg=True)
    frames = stored[1]["observations"]["camera"]
    frames[3] = frames[3][:-40]
    write_dataset(tmp_path, stored, form)
    with pytest.raises(jaxtraj.FormatError, match="1', key 'obs/camera': at row 3"):
        load(tmp_path)
    with pytest.warns(UserWarning, match="Skipped 1 "):
        assert_holds(load(tmp_path, on_error="skip"), stored[:1] + stored[2:], atol=2)


def test_a_space_that_disagrees_with_the_arrow_file(tmp_path):
    space = json.dumps({"type": "Box", "shape": [3]})
    write_dataset(tmp_path, small_episodes(), "arrow", action_space=space)
    with pytest.raises(jaxtraj.FormatError, match=r"'action': it has 2 values.*\(3,\)"):
        load(tmp_path)


def test_an_arrow_episode_whose_blocks_may_be_out_of_order_is_refused(tmp_path):
    write_dataset(tmp_path, small_episodes()[:1], "parquet")
    table = pyarrow.table({name: np.zeros(70_000) for name in RENAMES})
    pyarrow.parquet.write_table(table, tmp_path / "data/0/part-0.parquet", row_group_size=32768)
    with pytest.raises(jaxtraj.FormatError, match="3 blocks.*no fixed order"):
        load(tmp_path)


def test_only_arrow_and_jpeg_need_the_extra(tmp_path, monkeypatch):
    plain, arrow = (write_sample(name, tmp_path) for name in ("minari_dataset", "minari_arrow"))
    for module in ("pyarrow", "simplejpeg", "imagecodecs", "PIL.Image"):
        monkeypatch.setitem(sys.modules, module, None)
    assert_same(load(plain.path)[0], plain.episodes[0])
    with pytest.raises(ImportError, match=r"jaxtraj\[minari\]"):
        load(arrow.path)


def test_frames_that_another_tool_rewrote_as_large_binary(tmp_path):
    episode = stored_episode(np.random.default_rng(0), 3, jpeg=True)
    episode["observations"] = episode["observations"]["camera"]
    path = write_dataset(tmp_path, [episode], "parquet") / "data" / "0" / "part-0.parquet"
    table = pq.read_table(path)
    pq.write_table(table.set_column(0, "observations", table[0].cast("large_binary")), path)
    assert_same(load(tmp_path)[0], expected(episode), atol=2)


def rewrite(path, change):
    """Applies `change` to the table in an Arrow or Parquet file."""
    data = pyarrow.py_buffer(path.read_bytes())
    if path.suffix == ".parquet":
        return pq.write_table(change(pq.read_table(data)), path)
    table = change(pyarrow.ipc.open_file(data).read_all())
    with pyarrow.ipc.new_file(str(path), table.schema) as writer:
        return writer.write_table(table)


ODD_COLUMNS = {
    "not numbers or text": lambda rows: [[{"role": "user"}]] * rows,
    "varies": lambda rows: [[1] * row for row in range(rows)],
    "null": lambda rows: [[1], *[None] * (rows - 1)],
    "byte strings": lambda rows: [b"opaque"] * rows,
}


@pytest.mark.parametrize("form", FORMS[1:])
@pytest.mark.parametrize("cause", ODD_COLUMNS)
def test_an_odd_leaf_is_left_out_unless_it_is_named(tmp_path, form, cause):
    def add_leaf(table):
        known = table["observations"].chunk(0)
        names = [*(field.name for field in known.type), "odd"]
        odd = pyarrow.array(ODD_COLUMNS[cause](len(table)))
        wider = pyarrow.StructArray.from_arrays([*known.flatten(), odd], names)
        return table.set_column(0, "observations", wider)

    stored = small_episodes()
    for path in write_dataset(tmp_path, stored, form).glob("data/*/part-0.*"):
        rewrite(path, add_leaf)
    with pytest.warns(UserWarning, match="obs/odd") as caught:
        assert_holds(load(tmp_path), stored)
    assert len(caught) == 1
    with pytest.raises(jaxtraj.FormatError, match=cause):
        load(tmp_path, keys="obs/odd")


@pytest.mark.parametrize("form", FORMS[1:])
def test_a_shape_that_is_no_number_in_unwanted_infos(tmp_path, form):
    def spoil(table):
        kind = pyarrow.list_(pyarrow.int64(), 1)
        infos = pyarrow.struct([pyarrow.field("odd", kind, metadata={"shape": "n,?"})])
        return table.set_column(5, "infos", pyarrow.array([{"odd": [0]}] * len(table), infos))

    stored = small_episodes()
    rewrite(write_dataset(tmp_path, stored, form) / "data" / "1" / f"part-0.{form}", spoil)
    assert_holds(load(tmp_path), stored)


@pytest.mark.parametrize("form", FORMS[1:])
def test_text_that_is_damaged_in_one_episode_costs_only_that(tmp_path, form):
    stored = small_episodes()
    stored[2]["observations"]["mission"] = ["Qz7#kW"] * 3
    path = write_dataset(tmp_path, stored, form) / "data" / "2" / f"part-0.{form}"
    path.write_bytes(path.read_bytes().replace(b"Qz7#kW", b"Qz\xff#kW"))
    assert_holds(load(tmp_path, exclude="obs/mission"), stored)
    with pytest.warns(UserWarning, match="Skipped 1 "):
        episodes = load(tmp_path, keys=["obs/mission", "action"], on_error="skip")
    for found, episode in zip(episodes, stored[:2] + stored[3:], strict=True):
        assert found["obs"]["mission"].tolist() == episode["observations"]["mission"][:-1]
        np.testing.assert_array_equal(found["action"], episode["actions"])


@pytest.mark.parametrize("form", FORMS[1:])
def test_episodes_that_are_read_together_keep_their_own_rows_and_types(tmp_path, form):
    rng = np.random.default_rng(0)
    stored = [stored_episode(rng, n, success=n % 3 > 0, side=4) for n in rng.integers(1, 9, 40)]
    for episode in stored[9:12]:
        episode["rewards"] = episode["rewards"].astype(np.float32)
    write_dataset(tmp_path, stored, form)
    for episode in stored:
        episode["rewards"] = episode["rewards"].astype(np.float64)
    assert_holds(load(tmp_path), stored)
    chosen = [episode for episode in stored[5:] if episode["infos"]["success"][-1]][:20]
    episodes = load(tmp_path, success_only=True, where=lambda meta: meta["id"] >= 5, limit=20)
    assert_holds(episodes, chosen)


@pytest.mark.parametrize("name", ["minari_arrow", "minari_parquet"])
@pytest.mark.parametrize("call", ["preadv", "open", "stat", "listdir"])
def test_a_fault_of_the_storage_is_never_damage(tmp_path, monkeypatch, name, call, limits):
    sample, real = write_sample(name, tmp_path), getattr(os, call, None) or pytest.skip(call)
    limits(retry_pauses=(0,))

    def read_with(failures):
        calls = itertools.count()

        def failing(target, *arguments, **options):
            is_ours = call == "preadv" or str(target).startswith(str(sample.path))
            if is_ours and next(calls) in failures:
                raise OSError(errno.EIO, "Input/output error")
            return real(target, *arguments, **options)

        with monkeypatch.context() as patch:
            patch.setattr(os, call, failing)
            episodes = load(sample.path, cache="low_dim", on_error="skip")
            for found, episode in zip(episodes, sample.episodes, strict=True):
                assert_same(found, episode, sample.atol)
        return next(calls)

    total = read_with(())
    for first in range(0, total, max(1, total // 6)):
        read_with([first])
        with pytest.raises(OSError, match=sample.path.name) as caught:
            read_with(range(first, 10**9))
        assert not isinstance(caught.value, jaxtraj.FormatError)
