"""A dataset that grows or changes puts only what is new into the disk cache."""

import json
import pickle
import shutil
from fractions import Fraction
from types import MappingProxyType

import h5py
import numpy as np
import pytest
import zarr
from helpers import assert_same, load
from samples import lerobot, rlds, rosbag

import jaxtraj
from jaxtraj._io.files import File

STEPS, SHAPE = 8, (32, 48, 3)
EPISODE_BYTES = STEPS * np.prod(SHAPE)


def frames(number):
    return np.random.default_rng(number).integers(0, 256, (STEPS, *SHAPE), np.uint8)


def add_to_hdf5(path, number, **layout):
    with h5py.File(path, "a") as file:
        demo = file.create_group(f"data/demo_{number}")
        demo["actions"] = np.full((STEPS, 2), number, np.float32)
        demo.create_dataset("obs/front_image", data=frames(number), **layout)


def add_to_gzip(path, number):
    add_to_hdf5(path, number, compression="gzip", chunks=(2, *SHAPE))


def add_npz(path, number):
    path.mkdir(exist_ok=True)
    action = np.zeros((STEPS, 2), np.float32)
    np.savez_compressed(path / f"{number}.npz", action=action, **{"obs/image": frames(number)})


def add_to_saved(path, number):
    with jaxtraj.Writer(path, append=number > 0, jpeg=90) as writer:
        writer.add({"obs": {"image": frames(number)}, "action": np.zeros((STEPS, 2), np.float32)})


def add_to_zarr(path, number):
    root = zarr.open_group(path, mode="a")
    new = {
        "data/img": frames(number),
        "data/action": np.ones((STEPS, 2), np.float32),
        "meta/episode_ends": np.array([(number + 1) * STEPS]),
    }
    for name, values in new.items():
        if number:
            root[name].append(values)
        else:
            root.create_array(name, data=values, chunks=(4, *values.shape[1:]))


def rewrite_lerobot(version):
    def add(path, number):
        rng = np.random.default_rng(0)
        episodes = lerobot.stored_episodes(rng, [STEPS] * 4, cameras=["front"])
        shutil.rmtree(path, ignore_errors=True)
        lerobot.write_dataset(path, episodes[: number + 1], version)

    return add


GROWERS = {
    "plain.h5": add_to_hdf5,
    "gzip.h5": add_to_gzip,
    "npz": add_npz,
    "saved": add_to_saved,
    "buffer.zarr": add_to_zarr,
    "lerobot": rewrite_lerobot("v2.1"),
}


@pytest.fixture
def decoded(before_reads):
    """How many large rows are read from the dataset."""
    counts = []
    before_reads(lambda array, rows: counts.append(len(rows) * array.is_large))
    return counts


def load_counting(decoded, path, **options):
    """Also compares the values with those that no disk cache has touched."""
    decoded.clear()
    episodes = load(path, cache="disk", **options)
    count = sum(decoded)
    expected = load(path, cache="all", **options)
    records = np.random.default_rng(0).integers(expected.num_steps, size=50)
    for own in (episodes, pickle.loads(pickle.dumps(episodes))):
        assert own.cache == "disk"
        assert_same(*(jaxtraj.StepSource(each).take(records) for each in (own, expected)))
        for number in range(len(expected)):
            assert_same(own[number], expected[number])
    return count


def stored_bytes(cache_folder):
    return sum(path.stat().st_size for path in cache_folder.glob("*/data.bin"))


@pytest.mark.parametrize("resize", [None, (40, 40)])
@pytest.mark.parametrize("name", GROWERS)
def test_each_episode_is_decoded_and_stored_once(name, resize, tmp_path, decoded, cache_folder):
    path, sizes = tmp_path / name, []
    for number in range(4):
        GROWERS[name](path, number)
        options = {"resize": {"obs/*im*": resize}} if resize else {}
        assert load_counting(decoded, path, **options) == STEPS
        sizes.append(stored_bytes(cache_folder))
    assert np.diff(sizes).max() < 1.1 * sizes[0]
    assert load_counting(decoded, path, **options) == 0


def test_a_subset_of_what_is_cached_decodes_nothing(tmp_path, decoded, cache_folder):
    for number in range(5):
        add_to_gzip(tmp_path / "a.h5", number)
    load(tmp_path / "a.h5", cache="disk")
    before = stored_bytes(cache_folder)
    assert load_counting(decoded, tmp_path / "a.h5", where=lambda meta: meta["id"] % 2) == 0
    assert stored_bytes(cache_folder) - before < EPISODE_BYTES / 4


@pytest.mark.parametrize("add", [add_to_hdf5, add_to_gzip])
def test_an_old_episode_that_changed_is_decoded_again(add, tmp_path, decoded):
    path = tmp_path / "a.h5"
    for number in range(3):
        add(path, number)
    load(path, cache="disk")
    with h5py.File(path, "a") as file:
        file["data/demo_1/obs/front_image"][5, 7, 7, 1] ^= 1
    add(path, 3)
    assert load_counting(decoded, path) == 2 * STEPS


def test_a_video_that_was_exchanged_is_decoded_again(tmp_path, decoded):
    add, path = rewrite_lerobot("v2.1"), tmp_path / "a"
    add(path, 1)
    load(path, cache="disk")
    add(path, 2)
    first, second, _ = sorted(path.rglob("*.mp4"))
    shutil.copy(second, first)
    assert load_counting(decoded, path) == 2 * STEPS


@pytest.mark.parametrize("where", [None, lambda meta: meta["id"] == 1])
@pytest.mark.parametrize("kind", ["image", "h264"])
def test_a_changed_modality_file_gives_its_own_camera_and_slice(kind, where, tmp_path, decoded):
    rng = np.random.default_rng(0)
    episodes = lerobot.stored_episodes(rng, [3, 3])
    episodes = [own | {"observation.state": rng.normal(size=(3, 1025))} for own in episodes]
    path = lerobot.write_dataset(tmp_path / "a", episodes, "v2.1", kind)
    for start, camera in enumerate(["front", "wrist"]):
        modality = {
            "video": {"ego": {"original_key": f"observation.images.{camera}"}},
            "state": {"cloud": {"start": start, "end": start + 1024}},
        }
        (path / "meta/modality.json").write_text(json.dumps(modality))
        load_counting(decoded, path, options={"modality": True}, where=where if start else None)


@pytest.mark.slow
def test_a_bag_on_another_clock_gives_its_own_frames(tmp_path, decoded):
    sample = rosbag.write(tmp_path / "a", np.random.default_rng(0))
    state = sample.options["topics"]["obs/state"] | {"max_age": np.float32(1)}
    topics = MappingProxyType(sample.options["topics"] | {"obs/state": state})
    for fps in (20, Fraction(20_000, 1001)):
        options = {"fps": fps, "topics": topics}
        assert load_counting(decoded, sample.path, options=options, resize={"obs/images": (40, 40)})


@pytest.mark.parametrize("split", ["train", "train[2:4]"])
def test_records_whose_names_have_shifted_keep_their_own_frames(split, tmp_path, decoded):
    rng = np.random.default_rng(0)
    episodes = [rlds.stored_episode(rng, 3, number) for number in range(6)]
    for name, first in (("a", episodes[:2]), ("b", episodes[:1])):
        rlds.write_dataset(tmp_path / name, rlds.FEATURES, {"train": [first, episodes[2:]]})
    load(tmp_path / "a", cache="disk", split=split)
    for name in ("dataset_info.json", "toy-train.tfrecord-00000-of-00002"):
        shutil.copy(tmp_path / "b/1.0.0" / name, tmp_path / "a/1.0.0")
    assert load_counting(decoded, tmp_path / "a", split=split)


def test_an_entry_is_not_read_through_another_that_was_built_anew(tmp_path, decoded):
    path, second = tmp_path / "a", {"where": lambda meta: meta["id"] == 1}
    for number in range(3):
        add_npz(path, number)
    load(path, cache="disk")
    assert load_counting(decoded, path, **second) == 0
    shutil.copy(path / "2.npz", path / "0.npz")
    load(path, cache="disk", where=lambda meta: meta["id"] == 0)
    load(path, cache="disk")  # It no longer holds episode 0, so the others have moved up.
    assert load_counting(decoded, path, **second) == 0


def test_rows_of_an_entry_that_has_gone_are_decoded_again(tmp_path, decoded, cache_folder):
    add_npz(tmp_path / "a", 0)
    load(tmp_path / "a", cache="disk")
    [first] = cache_folder.glob("*/data.bin")
    add_npz(tmp_path / "a", 1)
    load(tmp_path / "a", cache="disk")
    shutil.rmtree(first.parent)
    assert load_counting(decoded, tmp_path / "a") == 2 * STEPS


@pytest.mark.filterwarnings("ignore:Skipped 1")
def test_damage_among_the_new_episodes_skips_the_right_one(tmp_path, decoded):
    path = tmp_path / "a.h5"
    for number in range(4):
        add_to_gzip(path, number)
        if number == 1:
            load(path, cache="disk")
    with h5py.File(path) as file:
        offset = file["data/demo_2/obs/front_image"].id.get_chunk_info(0).byte_offset
    with path.open("r+b") as stream:
        stream.seek(offset + 20)
        stream.write(b"damage")
    episodes = load(path, cache="disk", on_error="skip")
    assert [meta["name"] for meta in episodes.meta] == ["demo_0", "demo_1", "demo_3"]
    np.testing.assert_array_equal(episodes[2]["obs"]["front_image"], frames(3))


def test_room_is_needed_only_for_what_is_new(tmp_path, monkeypatch):
    for number in range(3):
        add_npz(tmp_path / "a", number)
    load(tmp_path / "a", cache="disk")
    add_npz(tmp_path / "a", 3)
    usage = shutil.disk_usage(tmp_path)._replace(free=1.5 * EPISODE_BYTES)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    assert len(load(tmp_path / "a", cache="disk")) == 4


def test_an_episode_of_a_grown_file_is_checksummed_once(tmp_path, count_calls):
    for number in range(3):
        add_to_gzip(tmp_path / "a.h5", number)
    load(tmp_path / "a.h5", cache="disk")
    add_to_gzip(tmp_path / "a.h5", 3)
    checksums = count_calls(File, "checksum_of")
    load(tmp_path / "a.h5", cache="disk")
    assert len(checksums) == 4 + 1  # And the file as a whole.
