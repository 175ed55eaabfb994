import sys

import h5py
import numpy as np
import pytest
from helpers import CACHE_MODES, assert_same, flat, load
from samples import write_sample
from samples.aloha import write_episode
from samples.frames import decoded, encoded, padded, smooth_frames

import jaxtraj

CAMERA = "observations/images/cam_high"


@pytest.fixture
def compressed(tmp_path):
    return write_sample("aloha_compressed", tmp_path)


def replace(path, name, values, **options):
    with h5py.File(path, "a") as file:
        file.pop(name, None)
        if values is not None:
            file.create_dataset(name, data=values, **options)


def test_names_meta_and_a_single_file(compressed):
    episodes = load(compressed.path)
    assert [meta["name"] for meta in episodes.meta] == [f"episode_{n}" for n in (0, 1, 2, 3, 10)]
    meta = episodes.meta[0]
    assert (meta["success"], meta["sim"], meta["compress"]) == (None, False, True)
    [episode] = load(compressed.path / "episode_10.hdf5")
    assert_same(episode, compressed.episodes[-1], atol=2)


def test_compress_len_is_no_leaf_even_with_as_many_cameras_as_steps(compressed):
    assert "compress_len" not in load(compressed.path / "episode_2.hdf5").paths


@pytest.mark.parametrize("name", ["aloha_dataset", "aloha_compressed"])
@pytest.mark.parametrize("cache", CACHE_MODES)
def test_bgr_swaps_the_cameras_and_nothing_else(tmp_path, name, cache):
    path = write_sample(name, tmp_path).path
    plain = flat(load(path, cache=cache, options={"bgr": False}).steps())
    swapped = load(path, cache=cache, options={"bgr": True}).steps()
    is_red = plain["obs/images/cam_high"][..., 0] > plain["obs/images/cam_high"][..., 2]
    assert (is_red == (name == "aloha_dataset")).all()
    assert_same(swapped, {p: v[..., ::-1] if "images" in p else v for p, v in plain.items()})


@pytest.mark.parametrize("kind", ["JPEG", "PNG"])
@pytest.mark.parametrize("cache", CACHE_MODES)
def test_raw_and_compressed_episodes_have_the_cameras_colours(tmp_path, kind, cache):
    frames = smooth_frames(np.random.default_rng(0), 4)
    through_opencv = padded([encoded(frame[..., ::-1].copy(), kind) for frame in frames])
    recordings = [
        {CAMERA: frames},
        {CAMERA: through_opencv, "compress_len": np.ones((1, 4))},
        {CAMERA: through_opencv, "observations/compress_len": np.ones((1, 4))},
        {CAMERA: frames, "compress_len": np.ones((1, 4))},
        {CAMERA: padded([encoded(frame, kind) for frame in frames])},  # By another recorder.
    ]
    for number, members in enumerate(recordings):
        for name, values in (members | {"action": np.ones((4, 2))}).items():
            replace(tmp_path / f"episode_{number}.hdf5", name, values)
    for format in ("aloha", "arrays"):
        episodes = load(tmp_path, keys="obs/images", cache=cache, format=format)
        assert len(episodes) == len(recordings)
        for episode in episodes:
            assert_same(episode, {"obs/images/cam_high": frames}, atol=8)


def test_bad_options(compressed):
    with pytest.raises(TypeError, match="True or False"):
        load(compressed.path, options={"bgr": "false"})
    with pytest.raises(ValueError, match="no option 'rgb'"):
        load(compressed.path, options={"rgb": True})


def test_frames_in_the_forms_that_other_recorders_use(tmp_path):
    rng, path = np.random.default_rng(0), tmp_path / "episode_0.hdf5"
    expected = write_episode(path, rng, 4)
    files = [encoded(frame) for frame in smooth_frames(rng, 4)]
    depth = rng.integers(0, 5000, (4, 8, 8), np.uint16)
    buttons = rng.integers(0, 2, (4, 30), np.uint8)
    ragged = np.array([np.frombuffer(data, np.uint8) for data in files], object)
    replace(path, "observations/images/ragged", ragged, dtype=h5py.vlen_dtype(np.uint8))
    replace(path, "observations/images/strings", np.array(files))
    replace(path, "observations/depth", padded([encoded(frame, "PNG") for frame in depth]))
    replace(path, "observations/buttons", buttons)
    replace(path, "camera_matrix", np.eye(3))
    expected |= {f"obs/images/{name}": decoded(files) for name in ("ragged", "strings")}
    expected |= {"obs/depth": depth[..., None], "obs/buttons": buttons}
    assert_same(load(path)[0], expected, atol=2)


@pytest.mark.parametrize("members", [["observations", "actions"], ["action", "state/qpos"]])
def test_a_file_that_only_shares_the_name_is_not_aloha(tmp_path, members):
    for name in members:
        replace(tmp_path / "episode_0.hdf5", name, np.zeros((3, 2)))
    assert load(tmp_path).info["format"] == "arrays"
    with pytest.raises(jaxtraj.FormatError, match="episode_0.hdf5.*unknown layout.*from_episodes"):
        load(tmp_path / "episode_0.hdf5", format="aloha")


def blank_row(row):
    def damage(path):
        with h5py.File(path, "a") as file:
            file[CAMERA][row] = 0

    return damage


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (blank_row(0), "cam_high.*does not decode"),
        (blank_row(5), "cam_high.*row 5.*does not decode"),
        (lambda path: replace(path, CAMERA, None), "cam_high.*is missing"),
        (lambda path: replace(path, "action", None), "'action'.*is missing"),
        (lambda path: replace(path, "observations/qpos", np.zeros((3, 14))), "qpos.*3 rows"),
        (lambda path: path.write_bytes(b""), "empty"),
        (lambda path: path.write_bytes(path.read_bytes()[:5000]), "cut off"),
        (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1"), "LFS"),
    ],
)
def test_a_bad_file_is_named_and_costs_only_itself(compressed, damage, message):
    damage(compressed.path / "episode_1.hdf5")
    with pytest.raises(jaxtraj.FormatError, match=f"episode_1.hdf5.*{message}"):
        load(compressed.path)
    with pytest.warns(UserWarning, match="Skipped 1 "):
        episodes = load(compressed.path, on_error="skip")
    for found, number in zip(episodes, [0, 2, 3, 4], strict=True):
        assert_same(found, compressed.episodes[number], atol=2)


def test_without_the_decoder_the_other_keys_load(compressed, monkeypatch):
    monkeypatch.setitem(sys.modules, "simplejpeg", None)
    with pytest.raises(ImportError, match=r"cam_high.*jaxtraj\[images\]"):
        load(compressed.path)
    assert len(load(compressed.path, exclude="obs/images").paths) == 4
