"""Raw images, image files and video in bags, against pixels that are worked out here."""

import struct

import numpy as np
import pytest
from builders import bags
from builders.bags import COMPRESSED, EPOCH, IMAGE, MS, VIDEO, assert_frames, write_bag
from helpers import load
from samples.frames import encoded, smooth_frames

import jaxtraj
from jaxtraj.__main__ import main

RNG = np.random.default_rng(0)
RGB, DEEP = (
    RNG.integers(0, 256, (6, 10, 3), np.uint8),
    RNG.integers(0, 65536, (6, 10, 3), np.uint16),
)
RGBA = np.dstack([RGB, RGB[..., :1]])
METRES = RNG.uniform(0.3, 5, (6, 10, 1)).astype(np.float32)
OPTIONS = {"fps": 10, "topics": {"obs/camera": "/camera"}}


def camera(path, name, messages, kind="mcap"):
    timed = [(n, own) for n, own in enumerate(messages) if own is not None]
    return write_bag(path, [("/camera", EPOCH + n * 100 * MS, name, own) for n, own in timed], kind)


def frame_of(folder, name, fields):
    path = camera(folder / "run", name, [fields] * 2)
    return load(path, options=OPTIONS, cache="low_dim")[0]["obs"]["camera"][1]


def raw(pixels, encoding, order="<", height=None):
    """With padding after each row."""
    rows = pixels.astype(pixels.dtype.newbyteorder(order)).reshape(len(pixels), -1).view(np.uint8)
    rows = np.pad(rows, [(0, 0), (0, 6)], constant_values=77)
    sizes = {"height": height or len(pixels), "width": pixels.shape[1], "step": rows.shape[1]}
    return sizes | {"encoding": encoding, "is_bigendian": order == ">", "data": rows.tobytes()}


@pytest.mark.parametrize("order", "<>")
def test_raw_images_are_rgb_or_one_channel(order, tmp_path):
    cases = {
        "rgb8": (RGB, RGB),
        "bgr8": (RGB[..., ::-1].copy(), RGB),
        "8UC3": (RGB[..., ::-1].copy(), RGB),
        "rgba8": (RGBA, RGB),
        "bgra8": (RGBA[..., [2, 1, 0, 3]].copy(), RGB),
        "bgr16": (DEEP[..., ::-1].copy(), DEEP),
        "mono8": (RGB[..., :1],) * 2,
        "mono16": (DEEP[..., :1],) * 2,
        "16UC1": (DEEP[..., :1],) * 2,
        "32FC1": (METRES,) * 2,
    }
    for encoding, (stored, expected) in cases.items():
        assert_frames(frame_of(tmp_path, IMAGE, raw(stored, encoding, order)), expected)


@pytest.mark.parametrize("pattern", ["rggb", "bggr", "gbrg", "grbg"])
def test_bayer_images_are_interpolated(pattern, tmp_path):
    """Bilinear interpolation gives a ramp back exactly, but at the edges."""
    rows, columns = np.indices((8, 12))
    scene = np.dstack([150 + 2 * rows, 80 + 4 * columns, 10 + 2 * rows + 2 * columns]).astype("u1")
    channels = np.array(["rgb".index(colour) for colour in pattern])[rows % 2 * 2 + columns % 2]
    mosaic = scene[rows, columns, channels]
    png = {"format": f"bayer_{pattern}8; png compressed ", "data": encoded(mosaic, "PNG")}
    for name, fields in ((IMAGE, raw(mosaic, f"bayer_{pattern}8")), (COMPRESSED, png)):
        found = frame_of(tmp_path, name, fields)
        assert_frames(found[1:-1, 1:-1], scene[1:-1, 1:-1])
        assert_frames(found, scene, atol=4)
    grey = {"format": f"bayer_{pattern}8; jpeg compressed mono8", "data": encoded(scene[..., 0])}
    assert_frames(frame_of(tmp_path, COMPRESSED, grey), scene[..., :1], atol=4)


def test_yuv_images(tmp_path):
    y, u, v = 120, 90, 200
    expected = 1.164 * (y - 16) + np.array([1.596 * 72, 0.392 * 38 - 0.813 * 72, -2.017 * 38])
    for encoding, pair in {"yuv422": [u, y, v, y], "yuv422_yuy2": [y, u, y, v]}.items():
        pixels = np.tile(np.uint8(pair), (6, 8)).reshape(6, 16, 2)
        assert np.abs(frame_of(tmp_path, IMAGE, raw(pixels, encoding)) - expected).max() < 3
    for encoding, pair in {"nv12": [u, v], "nv21": [v, u]}.items():
        pixels = np.vstack([np.full((8, 16), y), np.tile(pair, (4, 8))]).astype(np.uint8)
        found = frame_of(tmp_path, IMAGE, raw(pixels, encoding, height=8))
        assert found.shape == (8, 16, 3) and np.abs(found - expected).max() < 3


def test_image_files_and_compressed_depth(tmp_path):
    def frame(format, pixels, header=b""):
        fields = {"format": format, "data": header + encoded(pixels, "PNG")}
        return frame_of(tmp_path, COMPRESSED, fields)

    assert_frames(frame("png", RGB), RGB)
    assert_frames(frame("bgra8; png compressed bgra8", RGBA), RGB)
    assert_frames(frame("rgb8; png compressed rgb8", RGB[..., ::-1].copy()), RGB)
    assert_frames(frame("16UC1; compressedDepth png", DEEP[..., 0], RNG.bytes(12)), DEEP[..., :1])
    scale, shift = 100 * 101, 1 - 100 * 101 / 10
    codes = (scale / METRES[..., 0] + shift).astype(np.uint16)
    codes[0] = 0
    found = frame("32FC1; compressedDepth", codes, struct.pack("<iff", 0, scale, shift))
    assert np.isnan(found[0]).all()
    np.testing.assert_allclose(found[1:], METRES[1:], rtol=1e-3)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"encoding": "yuv411"}, "unknown encoding"),
        ({"step": 3}, "rows of 3 bytes"),
        ({"height": 2**31}, "claim"),
        ({"data": bytes(40)}, "too few bytes"),
    ],
)
def test_raw_images_that_make_no_sense(change, message, tmp_path):
    with pytest.raises(jaxtraj.FormatError, match=f"obs/camera.*{message}"):
        frame_of(tmp_path, IMAGE, raw(RGB, "rgb8") | change)


def test_a_camera_may_not_change_its_encoding(tmp_path):
    path = camera(tmp_path / "run", IMAGE, [raw(RGB, "rgb8"), raw(RGB, "bgr8")])
    with pytest.raises(jaxtraj.FormatError, match="'/camera' at 1750000000.100 s.*rgb8.*bgr8"):
        load(path, options=OPTIONS)


@pytest.mark.parametrize("kind", ["mcap", "mcap-zstd", "ros2-mcap-message", "ros2-sqlite3", "ros1"])
@pytest.mark.parametrize("codec", ["h264", "h265"])
def test_video_is_read_from_its_first_key_frame_in_any_order(codec, kind, tmp_path, capsys):
    noise = RNG.integers(0, 20, (36, 64, 64, 3), np.uint8)
    packets, frames = bags.video_packets(smooth_frames(RNG, 36) + noise, codec)
    path = camera(
        tmp_path / "run", VIDEO, [{"format": codec, "data": p} for p in packets[3:]], kind
    )
    options, expected = OPTIONS | {"fps": 20}, np.repeat(frames[8:], 2, axis=0)[:-1]
    assert_frames(load(path, options=options)[0]["obs"]["camera"], expected)
    for _ in range(2):
        episodes = load(path, options=options, cache="low_dim", index=tmp_path / "index")
    source = jaxtraj.StepSource(episodes)
    for rows in RNG.integers(0, len(expected), (4, 9)):
        assert_frames(source.take(rows)["obs"]["camera"], expected[rows])
    small = load(
        path, keys=["*", "step_id"], options=options, resize={"obs": (32, 32)}, stream=True
    )
    for batch in jaxtraj.batches(jaxtraj.StepSource(small), 11, num_epochs=1):
        assert_frames(batch["obs"]["camera"], jaxtraj.resize(expected[batch["step_id"]], (32, 32)))
    assert main(["info", str(path), "--options", "fps=10", 'topics={"obs": "/camera"}']) == 0
    assert "key frame every 8" in capsys.readouterr().out


@pytest.mark.parametrize("codec", ["h264", "h265"])
@pytest.mark.filterwarnings("ignore:.*dropout")
def test_a_lost_packet_spoils_its_group_and_a_dropped_frame_does_not(codec, tmp_path):
    packets, frames = bags.video_packets(smooth_frames(RNG, 32), codec)
    whole = [{"format": codec, "data": packet} for packet in packets]

    def require(messages, shown):
        [episode] = load(camera(tmp_path / "run", VIDEO, messages), options=OPTIONS)
        assert_frames(episode["obs"]["camera"], frames[shown])

    for first, count in [(9, 1), (10, 1), (8, 1), (15, 1), (11, 3), (10, 8), (3, 16)]:
        next_key = -(-(first + count) // 8) * 8
        shown = [first - 1 if first <= n < next_key else n for n in range(32)]
        require([*whole[:first], *[None] * count, *whole[first + count :]], shown)
        if count < 7:
            shown = [*range(first), *[first - 1] * count, *range(first, 32)]
            require([*whole[:first], *[None] * count, *whole[first:]], shown)


@pytest.mark.parametrize(("codec", "is_open"), [("h264", False), ("h265", False), ("h265", True)])
def test_jitter_neither_makes_a_loss_nor_hides_one(codec, is_open, tmp_path):
    packets, frames = bags.video_packets(smooth_frames(RNG, 40), codec, is_open=is_open)
    # Packets after a key frame are late, and so is the one before the lost packet 28.
    times = [EPOCH + (100 * n + 45 * (n % 8 == 1) + 90 * (n == 27)) * MS for n in range(40)]
    fields = [{"format": codec, "data": packet} for packet in packets]
    messages = [("/camera", times[n], VIDEO, fields[n]) for n in range(40) if n != 28]
    options = {"clock": "obs", "topics": {"obs": "/camera"}}
    path = write_bag(tmp_path / "run", messages)
    [episode] = load(path, keys=["*", "step_valid"], options=options)
    assert_frames(episode["obs"][episode["step_valid"]], frames[[*range(28), *range(32, 40)]])


def test_shuffled_batches_share_a_group_of_pictures(tmp_path):
    packets, frames = bags.video_packets(smooth_frames(RNG, 64), "h264")
    path = camera(tmp_path / "run", VIDEO, [{"format": "h264", "data": p} for p in packets])
    episodes = load(path, keys=["*", "step_id"], options=OPTIONS, cache="low_dim")
    iterator = iter(jaxtraj.batches(jaxtraj.StepSource(episodes), 4, num_epochs=1))
    for batch in iterator:
        assert_frames(batch["obs"]["camera"], frames[batch["step_id"]])
    assert iterator.timings()["rows_decoded"] < 100


def test_the_disk_cache_tells_clocks_and_episodes_of_one_bag_apart(tmp_path):
    frames, messages = RNG.integers(0, 256, (12, 40, 40, 3), np.uint8), []
    for n, frame in enumerate(frames):
        header = {"header": {"stamp": bags.stamp(EPOCH + (n - 1) * 100 * MS)}}
        messages.append(("/camera", EPOCH + n * 100 * MS, IMAGE, raw(frame, "rgb8") | header))
        messages.append(("/on", EPOCH + n * 100 * MS, "std_msgs/msg/Bool", {"data": n % 4 < 2}))
    path = write_bag(tmp_path / "run", messages)
    for shift, time in enumerate(["received", "header"]):
        options = {
            "fps": 10,
            "episodes": "/on",
            "topics": {"obs": {"topic": "/camera", "time": time}},
        }
        found = load(path, options=options, cache="disk").steps()["obs"]
        assert_frames(found, frames[np.array([0, 1, 4, 5, 8, 9]) + shift])


def test_video_with_b_frames_or_no_key_frame_is_refused(tmp_path):
    packets, _ = bags.video_packets(smooth_frames(RNG, 8), "h264", b_frames=2)
    for own, message in ((packets, "B-frames"), (packets[1:], "no key frame")):
        path = camera(tmp_path / "run", VIDEO, [{"format": "h264", "data": p} for p in own])
        with pytest.raises(jaxtraj.FormatError, match=f"'/camera'.*{message}"):
            load(path, options=OPTIONS)
