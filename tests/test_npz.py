"""The `.npz` container, against NumPy's own reader."""

import tracemalloc
import zipfile

import numpy as np
import pytest
from helpers import load

import jaxtraj
from jaxtraj._containers import npz
from jaxtraj._io.locations import Location

savers = pytest.mark.parametrize("save", [np.savez, np.savez_compressed])


def assert_as_numpy(path):
    arrays, values = npz.read_archive(Location(path).file())
    with np.load(path) as expected:
        assert sorted([*arrays, *values]) == sorted(expected)
        for name, value in values.items():
            assert value == expected[name].item()
        for name, array in arrays.items():
            np.testing.assert_array_equal(array.load(), expected[name])
            rows = np.arange(len(expected[name]))[1::2]
            np.testing.assert_array_equal(array.take(rows), expected[name][rows])


@savers
def test_every_kind_of_member(tmp_path, save):
    values = np.random.default_rng(0).normal(size=(6, 3, 4)) * 50
    kinds = {kind: values.astype(kind) for kind in ("?", "i1", ">i4", "f2", ">f8", "c8")}
    odd = {
        "fortran": np.asfortranarray(values),
        "empty": np.zeros((0, 3)),
        "thin": np.zeros((4, 0)),
    }
    odd |= {"text": ["a", "größe"], "one": 2.5, "word": "go", "ü" * 300: np.arange(3)}
    save(tmp_path / "a.npz", **kinds, **odd)
    assert_as_numpy(tmp_path / "a.npz")


def test_an_archive_of_over_four_gigabytes_or_with_a_comment(tmp_path, monkeypatch):
    monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 10)
    np.savez(tmp_path / "a.npz", a=np.arange(50), b=np.ones((9, 2)))
    with zipfile.ZipFile(tmp_path / "a.npz", "a") as archive:
        archive.comment = b"x" * 2000
    assert b"PK\x06\x06" in (tmp_path / "a.npz").read_bytes()
    assert_as_numpy(tmp_path / "a.npz")


@pytest.fixture
def long_member(tmp_path, monkeypatch):
    monkeypatch.setattr(npz, "_CHECKPOINT_BYTES", 1 << 18)
    frames = np.random.default_rng(0).integers(0, 4, (600, 64, 64, 3), np.uint8)
    frames[200:300] = 0
    ends = np.arange(600) % 100 == 99
    np.savez_compressed(tmp_path / "a.npz", obs=frames, actions=np.arange(600), dones=ends)
    return tmp_path / "a.npz", frames


def test_a_compressed_member_streams_from_checkpoints_in_little_memory(long_member, monkeypatch):
    path, frames = long_member
    source = jaxtraj.StepSource(load(path, cache="low_dim"))
    tracemalloc.start()
    source.take([599])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < frames.nbytes / 2
    counts, read = [], npz._read
    monkeypatch.setattr(npz, "_read", lambda h, at, n: counts.append(n) or read(h, at, n))
    np.testing.assert_array_equal(source.take([550])["obs"], frames[[550]])
    assert 0 < sum(counts) < path.stat().st_size / 8
    rows = np.random.default_rng(0).integers(0, 600, 64)
    np.testing.assert_array_equal(source.take(rows)["obs"], frames[rows])
    np.testing.assert_array_equal(load(path).steps()["obs"], frames)


def test_a_failed_checksum_spoils_every_episode_of_the_member(long_member):
    path, _ = long_member
    with zipfile.ZipFile(path) as archive:
        checksum = archive.getinfo("obs.npy").CRC.to_bytes(4, "little")
    path.write_bytes(path.read_bytes().replace(checksum, bytes(4)))
    with pytest.raises(jaxtraj.FormatError, match="No episode is left.*checksum"):
        load(path, on_error="skip")


def test_no_flipped_byte_gives_other_values_or_another_error(tmp_path):
    path, actions = tmp_path / "a.npz", np.arange(40.0).reshape(20, 2)
    np.savez_compressed(path, actions=actions)
    sound, refused = path.read_bytes(), 0
    for at in range(len(sound)):
        path.write_bytes(sound[:at] + bytes([sound[at] ^ 0x81]) + sound[at + 1 :])
        try:
            np.testing.assert_array_equal(load(path)[0]["action"], actions)
        except jaxtraj.FormatError:
            refused += 1
    assert len(sound) / 2 < refused < len(sound)
