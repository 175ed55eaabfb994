"""The `.npz` container, against NumPy's own reader."""

import tracemalloc
import zipfile

import numpy as np
import pytest
from helpers import CACHE_MODES, load

import jaxtraj
from jaxtraj._containers import npz
from jaxtraj._io.files import Handle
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
def long_member(tmp_path, limits):
    limits(npz_checkpoint_bytes=1 << 18)
    frames = np.random.default_rng(0).integers(0, 4, (600, 64, 64, 3), np.uint8)
    frames[200:300] = 0
    ends = np.arange(600) % 100 == 99
    np.savez_compressed(tmp_path / "a.npz", obs=frames, actions=np.arange(600), dones=ends)
    return tmp_path / "a.npz", frames


@pytest.mark.slow
def test_a_compressed_member_streams_from_checkpoints_in_little_memory(long_member, monkeypatch):
    path, frames = long_member
    source = jaxtraj.StepSource(load(path, cache="low_dim"))
    tracemalloc.start()
    source.take([599])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < frames.nbytes / 2
    counts, read = [], Handle.read
    monkeypatch.setattr(Handle, "read", lambda h, at, n: counts.append(n) or read(h, at, n))
    np.testing.assert_array_equal(source.take([550])["obs"], frames[[550]])
    assert 0 < sum(counts) < path.stat().st_size / 8
    rows = np.random.default_rng(0).integers(0, 600, 64)
    np.testing.assert_array_equal(source.take(rows)["obs"], frames[rows])
    np.testing.assert_array_equal(load(path).steps()["obs"], frames)


@pytest.mark.slow
def test_a_failed_checksum_spoils_every_episode_of_the_member(long_member):
    path, _ = long_member
    with zipfile.ZipFile(path) as archive:
        checksum = archive.getinfo("obs.npy").CRC.to_bytes(4, "little")
    path.write_bytes(path.read_bytes().replace(checksum, bytes(4)))
    with pytest.raises(jaxtraj.FormatError, match="No episode is left.*checksum"):
        load(path, on_error="skip")


@pytest.mark.slow
@savers
def test_no_flipped_byte_gives_other_values_or_another_error(tmp_path, save):
    path, actions = tmp_path / "a.npz", np.arange(40.0).reshape(20, 2)
    save(path, actions=actions)
    sound, refused = path.read_bytes(), 0
    for at in range(len(sound)):
        path.write_bytes(sound[:at] + bytes([sound[at] ^ 0x81]) + sound[at + 1 :])
        try:
            np.testing.assert_array_equal(load(path)[0]["action"], actions)
        except jaxtraj.FormatError:
            refused += 1
    assert len(sound) / 2 < refused < len(sound)


def spoil(path, name):
    """Changes the member's checksum, which is as if any of its bits had flipped."""
    with zipfile.ZipFile(path) as archive:
        checksum = archive.getinfo(f"{name}.npy").CRC
    old, new = (value.to_bytes(4, "little") for value in (checksum, checksum ^ 1))
    path.write_bytes(path.read_bytes().replace(old, new))
    with pytest.raises(zipfile.BadZipFile), np.load(path) as archive:
        archive[name]


def stored_ways():
    rng = np.random.default_rng(0)
    actions, ends = rng.normal(size=(12, 2)), np.arange(12) % 4 == 3
    flat = {"actions": actions, "dones": ends}
    stack = {"actions": actions.reshape(3, 4, 2), "n": np.array([2, 1, 2])}
    return {
        "flat": (flat, "actions", {}),
        "fortran": (flat | {"actions": np.asfortranarray(actions)}, "actions", {}),
        "converted": (flat, "actions", {"dtypes": {"action": "f4"}}),
        "chosen": (flat, "actions", {"limit": 1}),
        "terminal": (flat | {"obs": rng.normal(size=(15, 3))}, "obs", {"limit": 2}),
        "padded": (stack, "actions", {"options": {"episodes": "axis", "lengths": "n"}}),
        "text": (flat | {"say": np.array(["go"] * 12)}, "say", {"keys": "say", "limit": 1}),
        "single": (flat | {"seed": 7}, "seed", {}),
        "mark": (flat, "dones", {"keys": "action"}),
        "unusual mark": ({"actions": actions, "done": 0 * ends}, "done", {"keys": "action"}),
    }


@savers
@pytest.mark.parametrize("way", stored_ways())
def test_a_small_leaf_is_verified_in_every_mode(tmp_path, save, way):
    arrays, name, arguments = stored_ways()[way]
    save(path := tmp_path / "a.npz", **arrays)
    spoil(path, name)
    modes = [{"cache": cache} for cache in CACHE_MODES]
    for mode in (*modes, {"stream": True}, {"index": tmp_path / "index"}):
        for on_error in ("raise", "skip"):
            with pytest.raises(jaxtraj.FormatError, match=f"{name[:4]}.*checksum"):
                load(path, **arguments, **mode, on_error=on_error)


@savers
def test_frames_are_verified_when_they_are_read_through(tmp_path, save, limits):
    limits(fill_block_bytes=1 << 14, always_verified_bytes=0)
    frames = np.random.default_rng(0).integers(0, 9, (24, 40, 40, 3), np.uint8)
    for name in "ab":
        save(tmp_path / f"{name}.npz", obs=frames, acts=np.ones(24), indices=[8, 16])
    spoil(path := tmp_path / "a.npz", "obs")
    for cache in ("all", "disk"):
        for more in ({}, {"limit": 2}, {"resize": {"obs": (8, 8)}}, {"options": {"bgr": True}}):
            with pytest.raises(jaxtraj.FormatError, match="'obs'.*checksum"):
                load(path, cache=cache, **more)
        with pytest.warns(UserWarning, match="Skipped 3"):
            episodes = load(tmp_path, cache=cache, on_error="skip")
        np.testing.assert_array_equal(episodes.steps()["obs"], frames)
    assert len(load(path, limit=1)) == 1
    for mode in ({"cache": "low_dim"}, {"stream": True}, *[{"index": tmp_path / "i"}] * 2):
        with pytest.raises(jaxtraj.FormatError, match="'obs'.*checksum"):
            load(path, **mode).steps()
