"""RLDS: damaged and odd files, limits, and the wire parser on altered bytes."""

import errno
import gzip
import itertools
import json
import os
import struct
import tracemalloc
import warnings
import zlib

import numpy as np
import pytest
from builders.damage import shard_of
from helpers import CACHE_MODES, assert_same, load
from samples import rlds, write_sample
from samples.rlds import field, group, image, sequence, tensor, text, varint, write_dataset

import jaxtraj
from jaxtraj import FormatError
from jaxtraj._containers.tfrecord import wire
from jaxtraj._containers.tfrecord.records import Record
from jaxtraj._load.load import open_dataset

STEP = {
    "action": tensor("float32", 2),
    "count": tensor("int32"),
    "touch": tensor("int16", 2, encoding="zlib"),
    "frame": image("uint8", 2, 2, 3),
    "language_instruction": text(),
}
SMALL = group({"steps": sequence(group(STEP)), "success": tensor("bool"), "n": sequence(text())})
EPISODE = {
    "steps/action": np.arange(6, dtype=np.float32).reshape(3, 2),
    "steps/count": np.array([-1, 300, 5], np.int32),
    "steps/touch": np.arange(6, dtype=np.int16).reshape(3, 2),
    "steps/frame": np.arange(36, dtype=np.uint8).reshape(3, 2, 2, 3),
    "steps/language_instruction": np.array(["a", "a", "b"]),
    "success": True,
    "n": ["x"],
}
LISTS = rlds.stored_lists(SMALL, EPISODE)


@pytest.fixture
def sample(tmp_path):
    return write_sample("rlds_dataset", tmp_path)


def edit_json(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))


def assert_skipping_keeps(sample, numbers, cache="all"):
    with pytest.warns(UserWarning, match=f"Skipped {6 - len(numbers)} "):
        episodes = load(sample.path, on_error="skip", cache=cache)
    assert [meta["id"] for meta in episodes.meta] == numbers
    for found, number in zip(episodes, numbers):
        assert_same(found, sample.episodes[number], sample.atol)


def altered(rng, data):
    data = bytearray(data)
    for _ in range(rng.integers(1, 4)):
        at, how = int(rng.integers(len(data) + 1)), rng.integers(6)
        if how == 0:
            del data[at:]
        elif how == 1:
            data[at:at] = varint(2 ** int(rng.integers(64)))
        else:
            data[at : at + 1] = rng.bytes(1)
    return bytes(data)


@pytest.mark.parametrize("cache", CACHE_MODES)
def test_a_bad_checksum_names_the_shard_and_record_and_costs_one_episode(sample, cache):
    data = bytearray(shard_of(sample).read_bytes())
    data[-30_000] ^= 1  # In a frame, which is not even asked for.
    shard_of(sample).write_bytes(data)
    message = r"00000-of-00003, episode 'train_1'.*: record 1: its data fails the checksum"
    with pytest.raises(FormatError, match=message):
        load(sample.path, keys="action", cache=cache)
    with pytest.raises(FormatError, match=message):
        open_dataset(sample.path, keys="action").episodes[1]
    assert_skipping_keeps(sample, [0, 2, 3, 4, 5], cache)


@pytest.mark.slow
def test_no_altered_byte_of_a_shard_goes_unnoticed(tmp_path):
    [shard] = write_dataset(tmp_path, SMALL, {"train": [[EPISODE]]}).glob("*tfrecord*")
    data = shard.read_bytes()
    for at in range(len(data)):
        shard.write_bytes(data[:at] + bytes([data[at] ^ 1 << at % 8]) + data[at + 1 :])
        with pytest.raises(FormatError, match=r"record 0.* checksum"):
            load(tmp_path)


@pytest.mark.parametrize(
    ("change", "cause", "kept"),
    [
        (lambda data: data[:-9], r"cut off: it has \d+ bytes, but record 1 needs at least", [0]),
        (lambda data: data[:5], "cut off: it has 5 bytes", []),
        (lambda data: b"", "the file is empty", []),
        (lambda data: bytes(len(data)), "header of record 0, at byte 0, fails its checksum", []),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer", []),
        (lambda data: b"<!DOCTYPE html><p>403</p>", "web page", []),
        (gzip.compress, "Unpack it with gunzip", []),
        (None, "shard is missing", []),
    ],
)
def test_an_unreadable_shard_has_its_cause_and_costs_only_itself(sample, change, cause, kept):
    shard = shard_of(sample)
    shard.write_bytes(change(shard.read_bytes())) if change else shard.unlink()
    with pytest.raises(FormatError, match=f"00000-of-00003.*{cause}"):
        load(sample.path)
    assert len(load(sample.path, split="val")) == 1
    assert_skipping_keeps(sample, [*kept, 2, 3, 4, 5])


def test_the_first_shards_of_a_download_load_with_limit(sample):
    shard_of(sample, 2).unlink()
    assert len(load(sample.path, limit=3, keys=["action", "task_id"])) == 3


@pytest.mark.parametrize("lengths", [["1", "1", "2"], ["2", "1", "0"]])
def test_shard_lengths_that_are_too_low_get_a_warning_and_the_shards_decide(sample, lengths):
    about = sample.path / "1.0.0" / "dataset_info.json"
    edit_json(about, lambda content: content["splits"][0].update(shardLengths=lengths))
    with pytest.warns(UserWarning, match="more episodes than it lists"):
        episodes = load(sample.path)
    assert [meta["file_path"] for meta in episodes.meta] == [f"raw/{n}.npy" for n in range(6)]


@pytest.mark.parametrize("stream", [False, True])
def test_a_shard_that_ends_after_a_whole_record(sample, stream):
    data = shard_of(sample).read_bytes()
    shard_of(sample).write_bytes(data[: 16 + int.from_bytes(data[:8], "little")])
    with pytest.raises(FormatError, match="'train_1'.*cut off.*on_error='skip'"):
        load(sample.path, stream=stream)
    assert_skipping_keeps(sample, [0, 2, 3, 4, 5])
    episodes = load(sample.path, split="train[2:]", stream=stream)
    assert [meta["file_path"] for meta in episodes.meta] == [f"raw/{n}.npy" for n in (2, 3, 4)]


@pytest.mark.parametrize("choice", [{"keys": "action"}, {"exclude": "<images>"}])
@pytest.mark.parametrize("is_indexed", [False, True])
def test_a_local_stream_without_frames_is_verified(sample, choice, is_indexed, tmp_path):
    data = bytearray(shard_of(sample).read_bytes())
    data[-30_000] ^= 1
    shard_of(sample).write_bytes(data)
    arguments = choice | {"stream": True, "index": tmp_path / "index" if is_indexed else None}
    with pytest.raises(FormatError, match="'train_1'.*fails the checksum"):
        load(sample.path, **arguments)
    with pytest.warns(UserWarning, match="Skipped 1 "):
        assert len(load(sample.path, **arguments, on_error="skip")) == 5


def test_a_damaged_copy_raises_though_another_was_found_right(
    sample, tmp_path, server, monkeypatch
):
    data = bytearray(shard_of(sample).read_bytes())
    data[-30_000] ^= 1
    shard_of(sample).write_bytes(data)
    records, initialize, receive = [], Record.__init__, Record._receive

    def note(record, *arguments):
        initialize(record, *arguments)
        records.append(record)

    def receive_beside_a_sound_fetch(record, data):
        error = receive(record, data)
        record.is_verified = True  # As another thread would, whose copy arrived whole.
        return error

    monkeypatch.setattr(Record, "__init__", note)
    url = server.hub(sample.path.relative_to(tmp_path).as_posix())
    load(url, stream=True, storage_options=server.options)
    monkeypatch.setattr(Record, "_receive", receive_beside_a_sound_fetch)
    with pytest.raises(FormatError, match="record 1: its data fails the checksum"):
        list(map(Record.scan, records))


def test_a_remote_stream_of_a_dataset_with_no_camera_is_verified(tmp_path, server):
    features = group({"steps": sequence(group({"action": STEP["action"]}))})
    episodes = [{"steps/action": EPISODE["steps/action"] + 10 * n} for n in range(3)]
    [shard] = write_dataset(tmp_path / "set", features, {"train": [episodes]}).glob("*tfrecord*")
    shard.write_bytes(shard.read_bytes().replace(np.float32(13).tobytes(), bytes(4)))
    arguments = {"stream": True, "storage_options": server.options}
    with pytest.raises(FormatError, match="'train_1'.*fails the checksum"):
        load(server.hub("set"), **arguments)
    with pytest.warns(UserWarning, match="Skipped 1 "):
        found = load(server.hub("set"), **arguments, on_error="skip")
    assert [episode["action"][0, 0] for episode in found] == [0, 20]


@pytest.mark.parametrize("about", [{}, {"name": "toy", "splits": [{"name": "train"}]}])
def test_shards_that_are_not_listed_are_found_by_their_names(sample, about):
    (sample.path / "1.0.0" / "dataset_info.json").write_text(json.dumps(about))
    episodes = load(sample.path)
    assert [meta["splits"] for meta in episodes.meta] == [("train",)] * 5 + [("val",)]
    for found, tree in zip(episodes, sample.episodes, strict=True):
        assert_same(found, tree, sample.atol)
    shard_of(sample, 1).unlink()
    with pytest.raises(FormatError, match="the 2 of 'train' are not one set of 3"):
        load(sample.path)
    for shard in sample.path.glob("*/*.tfrecord-*"):
        shard.unlink()
    with pytest.raises(FormatError, match="has no episodes"):
        load(sample.path)


def test_json_in_other_encodings_and_clutter_change_nothing(sample):
    folder = sample.path / "1.0.0"
    edit_json(folder / "dataset_info.json", lambda content: content["splits"][0].pop("numBytes"))
    for name, encoding in [("dataset_info.json", "utf-16"), ("features.json", "utf-8-sig")]:
        (folder / name).write_text((folder / name).read_text(), encoding)
    for name in ("README.md", f"._{shard_of(sample).name}", "dataset_statistics_0.json"):
        (folder / name).write_text("x")
    assert_same(load(sample.path)[3], sample.episodes[3], sample.atol)


@pytest.mark.parametrize("name", ["dataset_info.json", "features.json"])
def test_a_missing_json_file_is_named(sample, name):
    (sample.path / "1.0.0" / name).unlink()
    with pytest.raises(FormatError, match=f"{name}: this file of the dataset is missing"):
        load(sample.path)


@pytest.mark.parametrize(
    ("about", "split", "cause"),
    [
        ({"fileFormat": "array_record"}, {}, "'array_record' files"),
        ({}, {"filepathTemplate": "../{SHARD_INDEX}"}, "outside the dataset's folder"),
        ({}, {"filepathTemplate": "/{SHARD_INDEX}"}, "outside the dataset's folder"),
        ({}, {"filepathTemplate": "{DATASET.__class__}"}, "several shards one name"),
        ({}, {"shardLengths": ["2", "x"]}, "not all counts"),
        ({}, {"shardLengths": [str(10**15)]}, "the limit is 5,000,000"),
    ],
)
def test_faults_of_the_listing(sample, about, split, cause):
    path = sample.path / "1.0.0" / "dataset_info.json"
    edit_json(path, lambda content: (content["splits"][0].update(split), content.update(about)))
    with pytest.raises(FormatError, match=cause):
        load(sample.path)


def nested(depth):
    return group({"x": nested(depth - 1)}) if depth else tensor("float32")


@pytest.mark.parametrize(
    ("key", "node", "cause"),
    [
        ("frame", image("uint8", 50_000, 50_000, 3), "too few for 3 row"),
        ("frame", image("uint8", 2, 3, 3), r"shape \(2, 2, 3\), where"),
        ("touch", tensor("int16", 10**9, encoding="zlib"), "too few for 3 row"),
        ("touch", tensor("int16", 1, encoding="zlib"), "does not decompress to 2 bytes"),
        ("touch", tensor("int16", 3, encoding="zlib"), "4 bytes, not 6"),
        ("count", tensor("int32", 10**9, 10**9), "too few for 3 row"),
        ("count", tensor("int32", 2), "has 3 values, where 3 row"),
        ("count", tensor("int8"), "holds 300, which is no int8"),
        ("count", tensor("float32"), "not stored as float32"),
        ("count", tensor("int32", 10**30), "has the shape"),
        ("action", tensor("float32", 4), "not whole rows"),
        ("deep", nested(40), "nests over 32 levels"),
    ],
)
@pytest.mark.parametrize("cache", ["all", "none"])
def test_features_that_the_records_do_not_bear_out(tmp_path, key, node, cause, cache):
    folder = write_dataset(tmp_path, SMALL, {"train": [[EPISODE]]})
    features = group({"steps": sequence(group(STEP | {key: node}))})
    (folder / "features.json").write_text(json.dumps(features))
    with pytest.raises(FormatError, match=cause):
        load(folder, cache=cache)[0]


def test_a_tfds_dataset_without_steps_is_named_as_such(tmp_path):
    write_dataset(tmp_path, group({"label": tensor("int64")}), {"train": [[{"label": 1}]]})
    with pytest.raises(FormatError, match="not RLDS: it has 'label'"):
        load(tmp_path)


def test_odd_episodes(tmp_path):
    def first(steps):
        return {k: v[:steps] if k.startswith("steps") else v for k, v in EPISODE.items()}

    lacking = {key: value for key, value in EPISODE.items() if key != "steps/count"}
    longer = EPISODE | {"steps/frame": EPISODE["steps/frame"].repeat(2, 0)}
    write_dataset(tmp_path, SMALL, {"train": [[first(0), first(1), lacking, longer, EPISODE]]})
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        episodes = load(tmp_path, on_error="skip", cache="low_dim")
    assert "1 episode(s) with no steps: 'train_0'" in str(caught[0].message)
    assert episodes.lengths.tolist() == [1, 3]
    reasons = [entry["reason"] for entry in episodes.info["skipped"]]
    assert "key 'count': is missing" in reasons[0] and "has more values" in reasons[1]


@pytest.mark.parametrize("how", ["truncated", "replaced"])
def test_a_shard_that_changes_after_loading_raises(sample, how):
    episodes, shard = load(sample.path, cache="low_dim"), shard_of(sample)
    if how == "truncated":
        shard.write_bytes(shard.read_bytes()[:100])
    else:
        shard.with_name("copy").write_bytes(shard.read_bytes())
        shard.with_name("copy").replace(shard)
    with pytest.raises(OSError, match=f"was {how}"):
        episodes[1]


@pytest.mark.parametrize("cache", ["all", "none"])
def test_any_valid_spelling_of_an_example_reads_alike(tmp_path, cache):
    unknown = varint(900 << 3) + varint(2**40) + varint(7 << 3 | 1) + bytes(8) + field(9, b"?")
    action = [b"\x0d" + struct.pack("<f", value) for value in range(6)]
    count = field(1, varint(-1)) + unknown + b"\x08" + varint(300) + field(1, varint(5))
    lists = LISTS | {"steps/action": field(2, b"".join(action)), "steps/count": field(3, count)}
    entries = [field(2, unknown + v) + unknown + field(1, k.encode()) for k, v in lists.items()]
    overridden = rlds.example({"steps/count": rlds.number_list([9]), "other": b""})
    record = overridden + unknown + b"".join(field(1, field(1, e)) for e in reversed(entries))
    write_dataset(tmp_path, SMALL, {"train": [[record]]})
    source = jaxtraj.StepSource(load(tmp_path, cache=cache))
    assert_same(source.take([2, 1]), {k: v[[2, 1]] for k, v in rlds.expected(EPISODE).items()})


def test_varints_of_every_length():
    rng = np.random.default_rng(0)
    for count in range(60):
        values = rng.integers(-(2**63), 2**63, count) >> rng.integers(0, 64, count)
        data = b"".join(map(varint, values.tolist()))
        np.testing.assert_array_equal(wire.integers(data), values, strict=True)
    for data in (b"\x01\x80", b"\x80" * 10 + b"\x01"):
        with pytest.raises(FormatError, match="integer"):
            wire.integers(data)


@pytest.mark.slow
def test_the_parser_stays_inside_altered_messages():
    rng, valid = np.random.default_rng(0), rlds.example(LISTS)
    refused = 0
    for _ in range(3000):
        data = altered(rng, valid)
        message = wire.Wire.of(data)
        try:
            for _, kind, start, stop in message.features():
                assert 0 <= start <= stop <= len(data)
                if kind == wire.STRINGS:
                    assert all(start < a <= b <= stop for a, b in message.strings(start, stop))
                else:
                    decode = wire.floats if kind == wire.FLOATS else wire.integers
                    assert len(decode(message.numbers(kind, start, stop))) <= stop - start
        except FormatError:
            refused += 1
    assert 300 < refused < 2900
    for length in range(1, len(valid)):
        with pytest.raises(FormatError, match="not a valid tf.train.Example"):
            list(wire.Wire.of(valid[:length]).features())


@pytest.mark.parametrize("target", ["record", "shard", "features.json", "dataset_info.json"])
def test_altered_files_give_data_or_an_error_in_little_memory(tmp_path, target):
    """Altered records get a valid checksum, so that they reach the parser."""
    rng = np.random.default_rng(1)
    folder = write_dataset(tmp_path, SMALL, {"train": [[EPISODE]]})
    path = next(folder.glob(target if "." in target else "*tfrecord*"))
    valid, refused = path.read_bytes(), 0
    load(folder)
    tracemalloc.start()
    try:
        for number in range(120):
            record = rlds.framed(altered(rng, valid[12:-4]))
            path.write_bytes(record if target == "record" else altered(rng, valid))
            try:
                with warnings.catch_warnings():
                    warnings.simplefilter("ignore", UserWarning)
                    jaxtraj.StepSource(load(folder, cache=["all", "none"][number % 2])).take([0])
            except jaxtraj.JaxtrajError:
                refused += 1
        assert tracemalloc.get_traced_memory()[1] < 20 << 20
    finally:
        tracemalloc.stop()
    assert refused > 30


@pytest.mark.parametrize("name", ["features.json", "dataset_info.json"])
def test_any_json_value_in_any_place_gives_data_or_an_error(tmp_path, name):
    def variants(node):
        yield from (None, -1, "", [], [None], {})
        for key in node if isinstance(node, dict) else range(len(node) * isinstance(node, list)):
            for variant in variants(node[key]) if not isinstance(node, str) else ():
                copy = node.copy()
                copy[key] = variant
                yield copy

    path = write_dataset(tmp_path, SMALL, {"train": [[EPISODE]]}) / name
    refused = 0
    for content in variants(json.loads(path.read_text())):
        path.write_text(json.dumps(content))
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", UserWarning)
                load(path.parent)
        except jaxtraj.JaxtrajError:
            refused += 1
    assert refused > 20


def test_a_zlib_bomb_is_not_inflated(tmp_path):
    bomb = rlds.string_list([zlib.compress(bytes(30 << 20), 1)] * 3)
    write_dataset(tmp_path, SMALL, {"train": [[EPISODE | {"steps/touch": bomb}]]})
    with pytest.raises(FormatError, match="does not decompress to 4 bytes"):
        load(tmp_path)


@pytest.fixture
def fail_shards(sample, limits):
    """Makes `os.<call>` fail with EIO on shards, for those of its calls that `when` picks."""
    if not hasattr(os, "preadv"):
        pytest.skip("reads are failed at os.preadv")
    stat = os.stat
    inodes = {path.stat().st_ino for path in sample.path.glob("*/*.tfrecord-*")}

    def fail(patch, call, when):
        real, count = getattr(os, call), itertools.count()

        def failing(target, *how, **options):
            by_descriptor = isinstance(target, int) and stat(target).st_ino in inodes
            if (by_descriptor or ".tfrecord-" in str(target)) and when(next(count)):
                raise OSError(errno.EIO, os.strerror(errno.EIO))
            return real(target, *how, **options)

        patch.setattr(os, call, failing)

    limits(retry_pauses=(0, 0, 0, 0))
    return fail


@pytest.mark.parametrize("call", ["stat", "open", "preadv"])
def test_a_passing_fault_changes_nothing(sample, fail_shards, monkeypatch, call):
    fail_shards(monkeypatch, call, lambda number: number % 7 == 0)
    episodes = load(sample.path, cache="low_dim", on_error="skip")
    for found, tree in zip(episodes, sample.episodes, strict=True):
        assert_same(found, tree, sample.atol)


@pytest.mark.parametrize(
    ("call", "sound"),
    [
        ("stat", 0),
        ("stat", 2),
        *(("open", n) for n in (0, 3, 8, 14)),
        *(("preadv", n) for n in (0, 5, 30, 50)),
    ],
)
@pytest.mark.parametrize("is_listed", [True, False])
def test_a_lasting_fault_is_not_damage_and_is_not_kept(sample, fail_shards, call, sound, is_listed):
    if not is_listed:
        (sample.path / "1.0.0" / "dataset_info.json").write_text("{}")
    with pytest.MonkeyPatch.context() as patch:
        fail_shards(patch, call, lambda number: number >= sound)
        with pytest.raises(OSError, match=r"\.tfrecord-.* fault of the storage") as raised:
            load(sample.path, keys=["action", "task_id"], cache="disk", on_error="skip")
    assert not isinstance(raised.value, FormatError)
    episodes = load(sample.path, cache="disk", on_error="skip")
    for found, tree in zip(episodes, sample.episodes, strict=True):
        assert_same(found, tree, sample.atol)


def test_a_fault_in_a_batch_is_not_damage(sample, fail_shards):
    episodes = load(sample.path, cache="low_dim")
    with pytest.MonkeyPatch.context() as patch:
        fail_shards(patch, "preadv", lambda number: True)
        with pytest.raises(OSError, match=r"00000-of-00003 could not be read") as raised:
            episodes[1]
    assert not isinstance(raised.value, FormatError)
    assert_same(episodes[1], sample.episodes[1], sample.atol)


def test_a_stream_blames_the_checksum_for_a_small_list_that_does_not_decode(tmp_path):
    [shard] = write_dataset(tmp_path, SMALL, {"train": [[EPISODE]]}).glob("*tfrecord*")
    data = shard.read_bytes()
    shard.write_bytes(data.replace(varint(300) + varint(5), b"\x2c\x02\x05"))  # One more number.
    with pytest.raises(FormatError, match="record 0: its data fails the checksum"):
        load(tmp_path, keys="count", stream=True)
