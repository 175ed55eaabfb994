"""RLDS: the real datasets, every encoding, episode fields, and what is read when."""

import functools
import json
import os
import pickle
import sys
import warnings

import numpy as np
import pytest
from helpers import CACHE_MODES, assert_same, flat, load
from insides import forget_cached
from samples import write_sample
from samples.rlds import (
    ACTION,
    encoded_frame,
    group,
    image,
    sequence,
    string_list,
    tensor,
    text,
    write_dataset,
    write_steps,
)

import jaxtraj
from jaxtraj._load.load import open_dataset


@pytest.fixture
def sample(tmp_path):
    return write_sample("rlds_dataset", tmp_path)


@pytest.fixture
def reads(monkeypatch, tmp_path):
    """The byte counts of the reads from the shards."""
    if not hasattr(os, "preadv"):
        pytest.skip("reads are counted at os.preadv")
    counts, preadv = [], os.preadv

    @functools.cache
    def is_shard(inode):
        return any(path.stat().st_ino == inode for path in tmp_path.rglob("*.tfrecord-*"))

    def counted(descriptor, *how):
        count = preadv(descriptor, *how)
        counts.append(count * is_shard(os.fstat(descriptor).st_ino))
        return count

    monkeypatch.setattr(os, "preadv", counted)
    return counts


@pytest.mark.parametrize(
    "name", ["recorded/rlds/toy_rlds", "recorded/rlds/toy_rlds_edge", "public/rlds_bridge"]
)
@pytest.mark.parametrize("cache", ["all", "none"])
def test_real_datasets_match_tfds(recording, name, cache):
    splits = json.loads(recording(f"{name}.expected.json").read_text())["splits"]
    for split, expected in splits.items():
        leaves = {k.replace("observation", "obs"): v for k, v in expected["leaves"].items()}
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            episodes = load(recording(name), split=split, keys=["*", *leaves], cache=cache)
        assert len(caught) == bool(expected.get("ragged"))
        assert episodes.lengths.tolist() == expected["episode_lengths"]
        assert sorted(episodes.paths) == sorted(leaves)
        assert episodes.info["splits"] == list(splits)
        for number, (episode, meta) in enumerate(zip(map(flat, episodes), episodes.meta)):
            assert meta["task"] == (expected["tasks"] and expected["tasks"][number])
            for key, value in expected["episode_metadata"][number].items():
                assert meta[key.removeprefix("episode_metadata/")] == value
            for path, leaf in leaves.items():
                values = episode[path]
                assert values.dtype == leaf["dtype"].replace("string", "object")
                assert list(values.shape[1:]) == leaf["shape"]
                if leaf.get("lossy"):
                    means = expected["frame_means"][path.replace("obs", "observation")][number]
                    np.testing.assert_allclose(values.mean((1, 2, 3)), means, atol=1)
                elif "sum" in leaf:
                    assert values.sum(dtype=float) == pytest.approx(leaf["episode_sums"][number])


@pytest.mark.parametrize("how", [*({"cache": mode} for mode in CACHE_MODES), {"stream": True}])
def test_every_encoding_gives_the_rows_that_were_written(tmp_path, how, limits):
    rng = np.random.default_rng(0)

    def anything(dtype, *shape):
        if dtype.startswith("float"):
            return rng.normal(size=(3, *shape)).astype(dtype)
        limits = (0, 1) if dtype == "bool" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        return rng.integers(*limits, (3, *shape), dtype, endpoint=True)

    dtypes = ["bool", "int8", "uint8", "int16", "int32", "int64", "uint64", "float16", "float32"]
    cases = {
        f"{dtype}_{encoding}_{len(shape)}": (tensor(dtype, *shape, encoding=encoding), dtype, shape)
        for dtype in dtypes
        for encoding in ("none", "bytes", "zlib")
        for shape in [(), (2, 3)]
    }
    cases |= {
        "large_floats": (tensor("float32", 40, 30), "float32", (40, 30)),
        "large_integers": (tensor("int64", 600), "int64", (600,)),
        "large_strings": (sequence(tensor("int16", 1100, encoding="zlib"), 2), "int16", (2, 1100)),
        "exact": (tensor("float64", 2, encoding="bytes"), "float64", (2,)),
        "empty": (tensor("float32", 0), "float32", (0,)),
        "label": ({"classLabel": {"numClasses": "3"}}, "int64", ()),
        "box": ({"boundingBox": {}}, "float32", (4,)),
        "grey": (image("uint8", 5, 6, 1), "uint8", (5, 6, 1)),
        "rgba": (image("uint8", 5, 6, 4), "uint8", (5, 6, 4)),
        "float_depth": (image("float32", 32, 33, 1), "float32", (32, 33, 1)),
        "history": (sequence(tensor("int16", 3), 2), "int16", (2, 3)),
        "stereo": (sequence(image("uint8", 5, 6, 3), 2), "uint8", (2, 5, 6, 3)),
        "large_stereo": (sequence(image("uint8", 30, 32, 3), 2), "uint8", (2, 30, 32, 3)),
        "a/b": (tensor("float32"), "float32", ()),
    }
    trees = [{k: anything(d, *shape) for k, (_, d, shape) in cases.items()} for _ in range(2)]
    stored = [{f"steps/{key}": value for key, value in tree.items()} for tree in trees]
    folder = write_steps(tmp_path, {key: case[0] for key, case in cases.items()}, stored)
    source = jaxtraj.StepSource(load(folder, exclude="action", **how))
    for rows in ([5, 0, 2, 2], [1], range(6)):
        expected = {key: np.concatenate([tree[key] for tree in trees])[rows] for key in cases}
        assert_same(pickle.loads(pickle.dumps(source)).take(rows), expected)


def test_text_loads_when_named_and_loses_no_byte(tmp_path):
    strings = [b"a\0", "ö".encode(), b"\x78\x9c\xff"]
    episode = {"steps/note": string_list(strings), "steps/pair": [["a", ""], ["b", "c"], ["", ""]]}
    folder = write_steps(tmp_path, {"note": text(), "pair": tensor("string", 2)}, [episode])
    assert list(load(folder).paths) == ["action"]
    found = load(folder, keys=["note", "pair"])[0]
    assert [note.encode(errors="surrogateescape") for note in found["note"]] == strings
    assert found["pair"].tolist() == episode["steps/pair"]


def test_variable_features_are_left_out_with_one_warning_or_refused_if_named(tmp_path):
    variable = {
        "points": tensor("float32", -1, 3, encoding="bytes"),
        "contacts": sequence(tensor("int32", 2)),
        "photo": sequence(image("uint8", -1, -1, 3)),
        "sound": {"pythonClassName": "audio_feature.Audio", "audio": {}},
    }
    folder = write_steps(tmp_path, variable, [{}])
    with pytest.warns(UserWarning, match="'points', 'contacts', 'photo', 'sound'") as caught:
        assert list(load(folder).paths) == ["action"]
    assert len(caught) == 1
    assert list(load(folder, exclude=list(variable)).paths) == ["action"]
    for key, cause in [("points", r"\(\?, 3\) can differ"), ("sound", "audio_feature.Audio")]:
        with pytest.raises(jaxtraj.FormatError, match=f"key '{key}': .*{cause}"):
            load(folder, keys=["action", key])


def test_episode_fields_become_meta(tmp_path):
    inner = {"operator": text(), "name": text(), "seed": tensor("int64"), "task": tensor("int32")}
    inner |= {"goal": tensor("float64", 2, encoding="zlib"), "tags": sequence(text())}
    inner |= {"success": text(), "absent": tensor("int32"), "view": image("uint8", 2, 2, 3)}
    values = {"operator": "Zoë", "name": "x", "seed": -5, "task": 7, "success": "True"}
    values |= {"goal": [0.1, 0.2], "tags": ["a", "b"], "view": np.zeros((2, 2, 3), np.uint8)}
    episode = {f"episode_metadata/{key}": value for key, value in values.items()}
    episode |= {"operator": 3, "aspects/success": False}
    fields = {"operator": tensor("int32"), "aspects": group({"success": tensor("bool")})}
    folder = write_steps(tmp_path, {}, [episode], episode_metadata=group(inner), **fields)
    assert load(folder).meta[0] == {
        **{"id": 0, "name": "train_0", "length": 3, "splits": ("train",)},
        **{"file": str(folder / "toy-train.tfrecord-00000-of-00001")},
        **{"success": True, "task": None, "seed": -5, "operator": 3, "absent": None},
        **{"goal": [0.1, 0.2], "tags": ["a", "b"], "aspects/success": False},
        **{f"episode_metadata/{k}": values[k] for k in ("operator", "name", "task", "success")},
    }


def test_the_instruction_is_found_wherever_it_is_kept(tmp_path):
    codes = np.array([[*"schieb's über".encode(), 0, 0]] * 3)
    observation = {"natural_language_instruction": text(), "instruction": tensor("int32", 16)}
    step = {"language_instruction": text(), "observation": group(observation)}
    places = {
        "steps/language_instruction": (["", "", ""], ["top"] * 3),
        "steps/observation/natural_language_instruction": (["", "", ""], ["", "inner", ""]),
        "steps/observation/instruction": (codes * 0, codes),
        "episode_metadata/language_instruction": ("", "whole"),
    }
    empty = {key: values[0] for key, values in places.items()}
    episodes = [*(empty | {key: values[1]} for key, values in places.items()), empty]
    fields = group({"language_instruction": text()})
    found = load(write_steps(tmp_path, step, episodes, episode_metadata=fields))
    assert [meta["task"] for meta in found.meta] == ["top", "inner", "schieb's über", "whole", None]
    assert [meta["success"] for meta in found.meta] == [None] * 5


def test_task_ids_follow_the_steps_and_agree_between_selections(tmp_path):
    texts = [["a", "b", ""], ["c", "c", "c"], ["b", "a", "d"]]
    episodes = [{"steps/language_instruction": steps} for steps in texts]
    folder = write_steps(tmp_path, {"language_instruction": text()}, episodes)
    whole = load(folder, keys="task_id")
    assert list(whole.tasks) == ["a", "b", "c", "d"]
    assert whole.steps()["task_id"].tolist() == [0, 1, 1, 2, 2, 2, 1, 0, 3]
    part = load(folder, keys="task_id", where=lambda meta: meta["id"] == 2)
    assert part[0]["task_id"].tolist() == [1, 0, 3]
    assert load(folder, align="drop_first_action").meta[0]["task"] == "b"


def test_the_layout_of_tfds_before_version_4_5(tmp_path):
    def node(name, content):
        return {"type": f"tensorflow_datasets.core.features.{name}", "content": content}

    frames = np.random.default_rng(0).integers(0, 256, (3, 4, 5, 3), np.uint8)
    episode = {"steps/observation": frames}
    folder = write_steps(tmp_path, {"observation": image("uint8", 4, 5, 3)}, [episode])
    step = {
        "action": node("tensor_feature.Tensor", {"shape": [], "dtype": "float32"}),
        "observation": node("image_feature.Image", {"shape": [4, 5, 3], "dtype": "uint8"}),
    }
    steps = {"feature": node("features_dict.FeaturesDict", step), "length": None}
    root = node("features_dict.FeaturesDict", {"steps": node("dataset_feature.Dataset", steps)})
    (folder / "features.json").write_text(json.dumps(root))
    assert_same(load(folder)[0], {"action": ACTION["steps/action"], "obs": frames})


def test_splits_success_and_the_version_folder(sample):
    episodes = load(sample.path / "1.0.0", split="train", success_only=True)
    assert [meta["name"] for meta in episodes.meta] == ["train_0", "train_2", "train_4"]
    assert episodes.meta[1]["file_path"] == "raw/2.npy"
    assert [(m["id"], m["name"]) for m in load(sample.path, split="val").meta] == [(5, "val_0")]
    with pytest.raises(ValueError, match="'train', 'val'"):
        load(sample.path, split="test")


def test_of_several_versions_the_newest_is_read(tmp_path):
    features = group({"steps": sequence(group({"action": tensor("float32")}))})
    for version, count in [("1.9.0", 1), ("1.10.0", 2), ("2.0.0.incompleteX", 3)]:
        write_dataset(tmp_path, features, {"train": [[ACTION] * count]}, version)
    with pytest.warns(UserWarning, match="reading version '1.10.0', not '1.9.0'"):
        assert len(load(tmp_path)) == 2


@pytest.fixture
def bulky(tmp_path):
    """Four records of three frames of 100 kB."""
    frames = np.random.default_rng(0).integers(0, 256, (4, 3, 100_000), np.uint8)
    step = {"action": tensor("float32"), "frame": tensor("uint8", 100_000, encoding="bytes")}
    features = group({"steps": sequence(group(step)), "n": tensor("int32")})
    episodes = [ACTION | {"steps/frame": f, "n": n} for n, f in enumerate(frames)]
    write_dataset(tmp_path, features, {"train": [episodes[:3]], "val": [episodes[3:]]})
    return tmp_path, frames.reshape(12, -1)


def test_only_what_is_needed_is_read(bulky, reads):
    path, frames = bulky

    def frames_read(work):
        reads.clear()
        work()
        return sum(reads) // 100_000

    assert frames_read(lambda: open_dataset(path).episodes.spec) == 0
    assert frames_read(lambda: load(path, cache="low_dim")) == 12
    for choice in [{"split": "val"}, {"limit": 1}, {"where": lambda meta: meta["n"] == 2}]:
        assert frames_read(lambda: load(path, cache="low_dim", **choice)) == 3  # noqa: B023
    with pytest.raises(MemoryError):
        frames_read(lambda: load(path, cache="all", max_memory=1000))
    assert sum(reads) < 100_000
    source = pickle.loads(pickle.dumps(jaxtraj.StepSource(load(path, cache="low_dim"))))
    assert frames_read(lambda: source.take([10, 2])) == 2
    np.testing.assert_array_equal(source.take([10, 2])["frame"], frames[[10, 2]])


def test_the_scan_is_kept_under_disk_and_only_read_otherwise(bulky, reads, cache_folder):
    path, frames = bulky
    fresh = load(path)
    assert not list(cache_folder.iterdir())
    load(path, keys="action", cache="disk", limit=1)
    load(path, keys="action", cache="disk")  # The entry grows.
    written = {file: file.stat().st_mtime_ns for file in cache_folder.glob("*/*")}
    for cache in ("auto", "low_dim", "disk"):
        reads.clear()
        load(path, keys="action", cache=cache)
        assert sum(reads) < 1000
    assert {file: file.stat().st_mtime_ns for file in cache_folder.glob("*/*")} == written
    kept = load(path, cache="low_dim")
    assert list(kept.meta) == list(fresh.meta)
    np.testing.assert_array_equal(kept.steps()["frame"], frames)

    for file in cache_folder.glob("*/data.bin"):
        file.write_bytes(file.read_bytes()[::-1])
    np.testing.assert_array_equal(load(path, cache="disk").steps()["frame"], frames)


def test_a_kept_scan_does_not_vouch_for_a_shard_that_changed(bulky):
    path, _ = bulky
    load(path, keys="action", cache="disk")
    [shard] = path.glob("*/*val.tfrecord*")
    data, before = bytearray(shard.read_bytes()), shard.stat()
    data[5000] ^= 1
    shard.write_bytes(data)
    os.utime(shard, ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(jaxtraj.FormatError, match="fails the checksum"):
        load(path, keys="action", cache="disk")


CAMERAS = ("left", "right", "wrist")


@pytest.fixture
def three_cameras(tmp_path):
    """Records like DROID's: most of their bytes are frames, with many small lists among them."""
    rng = np.random.default_rng(0)
    frames = rng.integers(0, 256, (40, 64, 64, 3), np.uint8)
    files = [encoded_frame(frame, "png") for frame in frames]
    small = {f"joint_{n}": tensor("float64", 7) for n in range(8)}
    cameras = dict(zip(CAMERAS, [image("uint8", 64, 64, 3)] * 2 + [image("uint8", -1, -1, 3)]))
    step = {"action": tensor("float32"), "is_last": tensor("bool"), "language_instruction": text()}
    step |= {"observation": group(small | cameras)}
    order = rng.integers(40, size=(6, 3, 40))
    episodes = [
        {"steps/action": np.arange(40.0) + 40 * n, "steps/is_last": np.arange(40) == 39}
        | {"steps/language_instruction": ["put the marker in the cup"] * 40}
        | {f"steps/observation/{key}": rng.random((40, 7)) for key in small}
        | {
            f"steps/observation/{key}": string_list(files[k] for k in numbers)
            for key, numbers in zip(CAMERAS, order[n])
        }
        for n in range(6)
    ]
    features = group({"steps": sequence(group(step))})
    [shard] = write_dataset(tmp_path, features, {"train": [episodes]}).glob("*.tfrecord-*")
    return shard, lambda row: dict(zip(CAMERAS, frames[order[row // 40, :, row % 40]]))


def frames_at(source, row):
    return {key: source.take([row])["obs"][key][0] for key in CAMERAS}


def test_a_stream_reads_a_record_only_when_its_frames_are_first_used(three_cameras, reads):
    shard, expected = three_cameras
    size = shard.stat().st_size
    episodes = load(shard.parent, keys=["*", "language_instruction", "task_id"], stream=True)
    assert sum(reads) < 0.03 * size
    small = episodes.select(["action", "is_last", "language_instruction"]).steps()
    assert small["action"].tolist() == list(range(240)) and small["is_last"].sum() == 6
    assert set(small["language_instruction"]) == {"put the marker in the cup"}
    source = jaxtraj.StepSource(episodes.select(["obs"]))
    for row, records in [(45, 1), (70, 0), (200, 1)]:
        reads.clear()
        found = source.take([row])["obs"]
        assert sum(reads) == pytest.approx(size * (records / 6 + 1 / 240), rel=0.02)
        assert_same({key: found[key][0] for key in CAMERAS}, expected(row))


def test_a_stream_keeps_few_offsets_and_finds_them_again_cheaply(three_cameras, reads):
    shard, expected = three_cameras
    source = jaxtraj.StepSource(load(shard.parent, stream=True))
    before = len(pickle.dumps(source))
    source.take(range(0, 240, 40))
    assert len(pickle.dumps(source)) == before
    forget_cached()
    for copy in (source, pickle.loads(pickle.dumps(source))):
        reads.clear()
        copy.take([77])
        assert sum(reads) < shard.stat().st_size / 200
        assert_same(frames_at(copy, 77), expected(77))


def test_a_stream_gives_no_step_of_a_damaged_record_with_its_frames(three_cameras):
    shard, expected = three_cameras
    data = bytearray(shard.read_bytes())
    data[data.index(np.float32([50, 51]).tobytes())] ^= 1
    shard.write_bytes(data)
    source = jaxtraj.StepSource(load(shard.parent, stream=True))
    assert_same(frames_at(source, 39), expected(39))
    for _ in range(2):
        with pytest.raises(jaxtraj.FormatError, match="'train_1'.*its data fails the checksum"):
            source.take([79])


@pytest.mark.parametrize("module", ["google_crc32c", "simplejpeg"])
def test_a_missing_extra_gives_the_install_command_at_load(sample, module, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ImportError, match=r"jaxtraj\[rlds\]"):
        load(sample.path, cache="low_dim")


def test_a_second_instruction_and_one_in_a_list_of_one(tmp_path):
    step = {"language_instruction": tensor("string", 1), "language_instruction_2": text()}
    episodes = [
        {"steps/language_instruction": [[first]] * 3, "steps/language_instruction_2": ["two"] * 3}
        for first in ("one", "")
    ]
    found = load(write_steps(tmp_path, step, episodes))
    assert [meta["task"] for meta in found.meta] == ["one", "two"]
