"""`jaxtraj.resize` against a plain reference, and `resize=` against `jaxtraj.resize`."""

import hashlib
import io
import os
import pickle
import runpy
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
from helpers import CACHE_MODES, assert_same, flat, load
from insides import set_limits
from PIL import Image
from samples import write_sample, writers
from samples.robomimic import write_file

import jaxtraj
from jaxtraj._arrays import bilinear
from jaxtraj._arrays.images import UnsizedFrames
from jaxtraj._arrays.resize import Size
from jaxtraj._base.threads import thread_budget


def triangle_weights(old, new):
    scale = old / new
    distance = (np.arange(old) + 0.5) - (np.arange(new)[:, None] + 0.5) * scale
    weights = np.maximum(0, 1 - np.abs(distance) / max(1, scale))
    return weights / weights.sum(1, keepdims=True)


def filtered(images, height, width):
    rows, columns = map(triangle_weights, images.shape[-3:-1], (height, width))
    return np.einsum("ah,...hwc,bw->...abc", rows, images.astype(float), columns, optimize=True)


def pixels(rng, *shape):
    return rng.integers(0, 256, shape, np.uint8)


def write_demos(path, observations):
    demos = [
        {"actions": np.zeros((len(next(iter(obs.values()))), 2))}
        | {f"obs/{key}": value for key, value in obs.items()}
        for obs in observations
    ]
    return write_file(path, dict(enumerate(demos)))


@pytest.mark.parametrize(
    ("dtype", "channels", "atol"),
    [
        ("u1", 3, 1.01),
        ("u1", 4, 1.01),
        ("u1", 9, 1.01),
        ("f4", 3, 1e-3),
        (">f8", 3, 1e-3),
        ("f2", 3, 0.2),
    ],
)
def test_colour_frames_are_filtered_with_antialiasing(dtype, channels, atol):
    rng = np.random.default_rng(0)
    for leading in [(), (2,), (2, 3), (0,)] * 3:
        old, new = rng.integers(1, 40, (2, 2)).tolist()
        images = pixels(rng, *leading, *old, channels).astype(dtype)[..., ::-1, :]
        found = jaxtraj.resize(images, new)
        assert found.dtype == np.dtype(dtype).newbyteorder("=")
        np.testing.assert_allclose(found, filtered(images, *new), atol=atol, rtol=0)


@pytest.mark.parametrize("dtype", ["u1", "u2", ">i2", "i8", "f4", "?"])
@pytest.mark.parametrize("channels", [(), (1,), (2,)])
def test_depth_and_labels_take_the_pixel_under_the_centre(dtype, channels):
    images = (pixels(np.random.default_rng(0), 2, 15, 21, *channels) % 5).astype(dtype)
    np.testing.assert_array_equal(jaxtraj.resize(images, (3, 7)), images[:, 2::5, 1::3])
    np.testing.assert_array_equal(jaxtraj.resize(images[0], (30, 21)), images[0].repeat(2, 0))


def by_pillow(frame, height, width):
    return np.asarray(Image.fromarray(frame).resize((width, height), Image.Resampling.BILINEAR))


def levels_apart(a, b):
    return np.abs(a.astype(int) - b).max()


def shrinkings(rng, count):
    """Frames and sizes at whole, simple and odd ratios of 2 or more. Few levels make ties."""
    for number in range(count):
        new = rng.integers(1, 25, 2)
        factors = [rng.integers(4, 12, 2) / 2, rng.uniform(2, 6, 2), rng.uniform(2, 30, 2)]
        old = np.ceil(new * factors[number % 3]).astype(int)
        mask = np.uint8(rng.choice([255, 255, 3, 1]))
        yield (pixels(rng, *old, 3) & mask) ^ np.uint8(255 * (number % 2)), new.tolist()


@pytest.mark.slow
def test_pixels_are_within_one_level_of_pillows_and_equal_unless_both_sides_halve():
    rng = np.random.default_rng(0)
    for frame, size in shrinkings(rng, 600):
        assert levels_apart(jaxtraj.resize(frame, size), by_pillow(frame, *size)) <= 1
    for _ in range(300):
        old, new = (12 * rng.integers(1, 15, (2, 2))).tolist()
        frame, halves = pixels(rng, *old, 3), old[0] >= 2 * new[0] and old[1] >= 2 * new[1]
        assert levels_apart(jaxtraj.resize(frame, new), by_pillow(frame, *new)) <= halves


def test_a_real_camera_is_within_one_level_of_pillow(real_data):
    av = pytest.importorskip("av")
    with av.open(str(real_data / "public/real_camera/tabletop_480x640.mp4")) as video:
        frames = [frame.to_ndarray(format="rgb24") for _, frame in zip(range(4), video.decode())]
    for frame in frames:
        for size in [(168, 224), (224, 224), (240, 320), (192, 256), (84, 84), (512, 700)]:
            assert levels_apart(jaxtraj.resize(frame, size), by_pillow(frame, *size)) <= 1
        expected = np.pad(by_pillow(frame, 168, 224), [(28, 28), (0, 0), (0, 0)])
        assert levels_apart(jaxtraj.resize(frame, (224, 224, "pad")), expected) <= 1


@pytest.mark.parametrize("extension", ["none", "sse4_1", "avx2", "neon"])
def test_every_processor_gives_the_same_pixels(extension, monkeypatch):
    library = pytest.importorskip("cykooz_resizer", reason="It has no wheel for this platform.")
    resizer = library.Resizer()
    best = resizer.cpu_extensions.name
    if extension not in ("none", best) and (extension, best) != ("sse4_1", "avx2"):
        pytest.skip(f"This processor has no {extension}.")
    resizer.cpu_extensions = library.CpuExtensions[extension]
    monkeypatch.setattr(library.rust_lib, "RustResizer", lambda: resizer._rust_resizer)
    monkeypatch.setattr(bilinear, "_thread", threading.local())
    rng = np.random.default_rng(1)
    extremes = [(pixels(rng, 9000, 2, 3) | 254, (1, 1)), (pixels(rng, 480, 640, 3), (168, 224))]
    for frame, size in [*shrinkings(rng, 200), *extremes]:
        monkeypatch.setattr(bilinear, "_has_resizer", lambda: True)
        quick = jaxtraj.resize(frame, size)
        monkeypatch.setattr(bilinear, "_has_resizer", lambda: False)
        np.testing.assert_array_equal(quick, jaxtraj.resize(frame, size))


def test_a_pillow_of_unknown_layout_is_not_handed_to_the_library(monkeypatch, count_calls):
    frame = pixels(np.random.default_rng(0), 60, 80, 3)
    expected, portable = jaxtraj.resize(frame, (20, 20)), count_calls(bilinear, "_shrink_portably")
    monkeypatch.setattr(Image, "__version__", f"{bilinear._NEWEST_PILLOW + 1}.0.0")
    monkeypatch.setattr(bilinear, "_has_resizer", bilinear._has_resizer.__wrapped__)
    np.testing.assert_array_equal(jaxtraj.resize(frame, (20, 20)), expected)
    assert portable


def test_threads_that_take_turns_between_sizes_keep_their_frames_apart():
    rng = np.random.default_rng(2)
    work = [(pixels(rng, 12, 200 + n, 300, 3)[:, ::-1], (40, 50 + n)) for n in range(6)] * 3
    with ThreadPoolExecutor(4) as threads:
        found = list(threads.map(lambda own: jaxtraj.resize(*own), work))
    for (frames, size), resized in zip(work, found):
        assert levels_apart(resized, np.stack([by_pillow(each, *size) for each in frames])) <= 1


def test_the_pixels_of_this_revision():
    """If they change, raise the revision: cached frames would differ from live ones."""
    frame = (np.arange(120 * 160 * 3) ** 2 % 251).astype(np.uint8).reshape(120, 160, 3)
    digest = hashlib.sha256(jaxtraj.resize(frame, (56, 56, "pad"))).hexdigest()[:16]
    assert (bilinear.REVISION, digest) == (3, "610377ecefdaf0b9")


def test_pad_keeps_the_aspect_and_centres():
    wide = pixels(np.random.default_rng(0), 30, 40, 3)
    expected = np.pad(jaxtraj.resize(wide, (15, 20)), [(2, 3), (0, 0), (0, 0)])
    np.testing.assert_array_equal(jaxtraj.resize(wide, (20, 20, "pad")), expected)
    expected = np.pad(wide, [(0, 0), (5, 5), (0, 0)])
    np.testing.assert_array_equal(jaxtraj.resize(wide, (30, 50, "pad")), expected)
    assert jaxtraj.resize(np.ones((1, 100)), (5, 5, "pad")).sum(1).tolist() == [0, 0, 5, 0, 0]


@pytest.mark.parametrize(
    ("old", "top", "rows", "left", "columns"),
    [
        ((480, 640), 28, 168, 0, 224),
        ((480, 848), 49, 126, 0, 224),
        ((848, 480), 0, 224, 49, 126),
        ((376, 672), 49, 125, 0, 224),
        ((100, 60), 0, 224, 45, 134),
        ((450, 450), 0, 223, 0, 223),  # 450 / (450 / 224) is just under 224.
    ],
)
def test_pad_puts_the_picture_where_openpi_does(old, top, rows, left, columns):
    expected = np.zeros((224, 224, 3), np.uint8)
    expected[top : top + rows, left : left + columns] = 200
    found = jaxtraj.resize(np.full((*old, 3), 200, np.uint8), (224, 224, "pad"))
    np.testing.assert_array_equal(found, expected)


def test_pad_is_within_one_level_of_openpis_client():
    if not (checkout := os.environ.get("JAXTRAJ_OPENPI")):
        pytest.skip("set JAXTRAJ_OPENPI to a checkout of openpi")
    tools = runpy.run_path(f"{checkout}/packages/openpi-client/src/openpi_client/image_tools.py")
    rng = np.random.default_rng(0)
    for _ in range(300):
        frame, size = pixels(rng, *rng.integers(20, 300, 2), 3), rng.integers(20, 230, 2).tolist()
        expected = tools["resize_with_pad"](frame, *size)
        assert levels_apart(jaxtraj.resize(frame, (*size, "pad")), expected) <= 1


@pytest.mark.parametrize("cache", CACHE_MODES)
def test_labels_in_the_shape_of_a_colour_frame_take_the_nearest_pixel(tmp_path, cache):
    frames = pixels(np.random.default_rng(0), 3, 30, 45, 3)
    labels = ["segmentation", "wrist_depth", "objectMask", "depth_camera/depth", "seg/rgb"]
    colours = ["rgb", "depth_camera/rgb"]
    path = write_demos(tmp_path / "a.h5", [dict.fromkeys(labels + colours, frames)])
    nearest, blended = frames[:, 1::3, 1::3], jaxtraj.resize(frames, (10, 15))
    expected = dict.fromkeys(labels, nearest) | dict.fromkeys(colours, blended)
    for more in [{}, *[{"index": tmp_path / "index"}] * 2]:
        episodes = load(
            path, keys=["obs", "goal_obs"], resize={"obs": (10, 15)}, cache=cache, **more
        )
        episode = pickle.loads(pickle.dumps(episodes))[0]
        assert_same(episode["obs"], expected)
        assert_same(episode["goal_obs"], {key: v[[2, 2, 2]] for key, v in expected.items()})
    np.testing.assert_array_equal(jaxtraj.resize(frames, (10, 15, "nearest")), nearest)

    renamed = load(
        path, rename={"obs/x": "obs/segmentation"}, resize={"obs": (10, 15)}, cache=cache
    )
    np.testing.assert_array_equal(renamed[0]["obs"]["x"], nearest)
    sizes = {"obs/rgb": (12, 15, "pad", "nearest"), "obs/segmentation": (10, 15, "bilinear")}
    stated = load(path, resize=sizes, cache=cache)[0]["obs"]
    np.testing.assert_array_equal(stated["rgb"], np.pad(nearest, [(0, 0), (1, 1), (0, 0), (0, 0)]))
    np.testing.assert_array_equal(stated["segmentation"], blended)


def test_labels_of_no_declared_size_take_the_nearest_pixel():
    frame, png = pixels(np.random.default_rng(0), 30, 45, 3), io.BytesIO()
    Image.fromarray(frame).save(png, "PNG")
    frames = UnsizedFrames(SimpleNamespace(shape=(1,), files=()), (8, 8, 3), np.dtype("u1"))
    found = np.empty((10, 15, 3), np.uint8)
    frames.resized(Size.parse("size", (10, 15, "nearest"))).decode_frame(png.getvalue(), found)
    np.testing.assert_array_equal(found, frame[1::3, 1::3])


@pytest.mark.parametrize("dtype", ["u1", "u2", "f4"])
def test_a_grey_camera_is_filtered_when_asked(dtype):
    grey = pixels(np.random.default_rng(0), 2, 30, 40, 1).astype(dtype)
    found = jaxtraj.resize(grey, (7, 9, "bilinear"))
    np.testing.assert_allclose(found, filtered(grey, 7, 9), atol=1 if dtype == "u1" else 0.501)


@pytest.mark.parametrize(
    "size",
    [96, "96", (96,), (0, 4), (4.0, 4), (4, 4, "crop"), (4, 4, 3), (4, 4, "nearest", "bilinear")],
)
def test_a_bad_size_is_refused_before_anything_is_read(size):
    with pytest.raises((TypeError, ValueError), match="`size` must be"):
        jaxtraj.resize(np.zeros((8, 8, 3)), size)
    with pytest.raises((TypeError, ValueError), match=r"`resize\['obs'\]` must be"):
        jaxtraj.load("absent.h5", resize={"obs": size})


@pytest.mark.parametrize("images", [np.zeros(5), np.zeros((0, 4, 3)), {"rgb": np.zeros((4, 4))}])
def test_what_is_no_frame_is_refused(images):
    with pytest.raises((TypeError, ValueError), match="`images` must"):
        jaxtraj.resize(images, (2, 2))


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(writers()))
def test_every_format_and_cache_mode_gives_the_pixels_of_live_frames(name, tmp_path):
    sample = write_sample(name, tmp_path)
    keys = ["*", "goal_obs", *(["next_obs"] if sample.next_obs else [])]
    whole = flat(load(sample.path, keys=keys, cache="disk").steps())
    camera = next(p for p, v in whole.items() if v.shape[3:] == (3,))
    for size in [(40, 36), (40, 36, "pad"), (3, 3)]:
        expected = {
            path: jaxtraj.resize(values, size) if path.endswith(camera) else values
            for path, values in whole.items()
        }
        for cache in CACHE_MODES:
            episodes = load(sample.path, keys=keys, resize={camera: size}, cache=cache)
            assert_same(pickle.loads(pickle.dumps(episodes)).steps(), expected)


def test_a_prefix_reaches_only_frames_and_the_most_specific_path_wins(tmp_path):
    rng = np.random.default_rng(0)
    frames = {
        "rgb": pixels(rng, 3, 20, 30, 3),
        "stereo": pixels(rng, 3, 2, 20, 30, 3),
        "depth": rng.random((3, 20, 30)),
        "labels": rng.integers(0, 9, (3, 20, 30, 1)),
    }
    shapes = {"state": (7,), "poses": (9, 4, 4), "points": (64, 3), "tokens": (20, 30)}
    others = {key: rng.random((3, *shape)) for key, shape in shapes.items()}
    wrist = pixels(rng, 3, 20, 30, 3)
    path = write_demos(tmp_path / "a.h5", [frames | others | {"wrist": wrist}])
    expected = {key: jaxtraj.resize(value, (10, 14)) for key, value in frames.items()} | others
    expected["wrist"] = jaxtraj.resize(wrist, (5, 5))
    for prefix in ["obs", "obs/*", "*"]:
        sizes = {prefix: (10, 14), "obs/wrist": (5, 5)}
        episodes = load(path, keys=["obs", "goal_obs"], resize=sizes)
        assert_same(episodes[0]["obs"], expected)
        assert episodes.spec["goal_obs"] == episodes.spec["obs"]
    assert load(path, resize={"obs/tokens": (4, 15)}).spec["obs"]["tokens"].shape == (4, 15)
    for key in ["action", "obs/points", "obs/p*"]:
        with pytest.raises(ValueError, match="which holds no frames"):
            load(path, resize={key: (8, 8)})
    with pytest.raises(ValueError, match="Did you mean 'obs/rgb'"):
        load(path, resize={"obs/rbg": (8, 8)})
    with pytest.raises(TypeError, match="must map paths to sizes"):
        load(path, resize=(8, 8))


def test_frames_cached_by_an_earlier_filter_are_not_used(tmp_path, monkeypatch):
    rgb = pixels(np.random.default_rng(0), 3, 96, 96, 3)
    path, options = write_demos(tmp_path / "a.h5", [{"rgb": rgb}]), {"resize": {"obs": (40, 40)}}
    with monkeypatch.context() as patch:
        patch.setattr(Size.__new__, "__defaults__", (1,))
        set_limits(patch, resize_least_factor=99)
        earlier = load(path, cache="disk", **options)[0]["obs"]["rgb"].copy()
    live = jaxtraj.resize(rgb, (40, 40))
    assert levels_apart(earlier, live) == 1
    for more in [{"cache": "disk"}, *[{"cache": "low_dim", "index": tmp_path / "index"}] * 2]:
        np.testing.assert_array_equal(load(path, **options, **more)[0]["obs"]["rgb"], live)


def test_a_view_can_have_its_own_size_and_dtypes_apply_afterwards(tmp_path):
    rgb = pixels(np.random.default_rng(0), 3, 20, 30, 3)
    path = write_demos(tmp_path / "a.h5", [{"rgb": rgb}])
    sizes = {"obs": (10, 10), "goal_obs": (6, 6)}
    episode = load(path, keys=["obs", "goal_obs"], resize=sizes, dtypes={"obs": "int32"})[0]
    expected = {"obs/rgb": (rgb, (10, 10)), "goal_obs/rgb": (rgb[[2, 2, 2]], (6, 6))}
    assert_same(episode, {p: jaxtraj.resize(*how).astype("i4") for p, how in expected.items()})


def test_cameras_of_differing_sizes_load_once_resized(tmp_path):
    rng = np.random.default_rng(0)
    cameras = [pixels(rng, 2, *shape) for shape in [(20, 30, 3), (40, 40, 3), (9, 50, 3)]]
    write_demos(tmp_path / "a.h5", [{"rgb": rgb} for rgb in cameras[:2]])
    write_demos(tmp_path / "b.h5", [{"rgb": cameras[2]}])
    with pytest.raises(jaxtraj.FormatError, match="shape.*load once `resize` gives them one"):
        load(tmp_path)
    sizes = {"obs": (16, 16, "pad")}
    expected = np.concatenate([jaxtraj.resize(rgb, sizes["obs"]) for rgb in cameras])
    np.testing.assert_array_equal(load(tmp_path, resize=sizes).steps()["obs"]["rgb"], expected)
    write_demos(tmp_path / "c.h5", [{"rgb": pixels(rng, 2, 20, 30, 4)}])
    with pytest.raises(jaxtraj.FormatError, match=r"c\.h5.*shape"):
        load(tmp_path, resize=sizes)


@pytest.mark.parametrize("shapes", [[(400, 600)] * 3, [(400, 600), (600, 400), (400, 600)]])
def test_shuffled_image_files_are_resized_each_from_its_own_size(tmp_path, shapes):
    rng, size, expected = np.random.default_rng(0), (40, 40, "pad"), []
    for number, shape in enumerate(shapes):
        frames = pixels(rng, 14, 10, 10, 3).repeat(shape[0] // 10, 1).repeat(shape[1] // 10, 2)
        episode = {"obs": {"rgb": frames}, "action": np.zeros((14, 2))}
        jaxtraj.from_episodes([episode]).save(tmp_path / str(number), jpeg=90)
        expected += list(jaxtraj.resize(load(tmp_path / str(number))[0]["obs"]["rgb"], size))
    paths = [tmp_path / str(number) for number in range(len(shapes))]
    source = jaxtraj.StepSource(load(paths, cache="low_dim", resize={"obs": size}))
    order = rng.integers(0, len(expected), 60)
    with thread_budget(1):
        np.testing.assert_array_equal(source.take(order)["obs"]["rgb"], np.stack(expected)[order])


def test_full_size_frames_are_held_a_few_at_a_time(tmp_path):
    depth = np.arange(150, dtype=np.uint16)[:, None, None, None] + np.zeros((512, 512, 1), "u2")
    path = write_demos(tmp_path / "a.h5", [{"depth": depth}])
    tracemalloc.start()
    try:
        with thread_budget(1):
            episodes = load(path, resize={"obs": (4, 4)})
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < depth.nbytes / 2
    np.testing.assert_array_equal(episodes[0]["obs"]["depth"], depth[:, :4, :4])


@pytest.mark.parametrize("key", ["obs", "obs/depth"])
@pytest.mark.parametrize("shape", [(8, 12), (6, 4, 1)])
def test_small_depth_frames_are_resized_too(tmp_path, key, shape):
    depth = np.random.default_rng(0).integers(0, 2**16, (3, *shape), np.uint16)
    path = write_demos(tmp_path / "a.h5", [{"depth": depth, "segment_ids": np.ones((3, 64, 1))}])
    size = shape[0] // 2, shape[1] // 2
    found = load(path, resize={key: size})[0]["obs"]
    assert_same(found, {"depth": depth[:, 1::2, 1::2], "segment_ids": np.ones((3, 64, 1))})
    np.testing.assert_array_equal(found["depth"][0], jaxtraj.resize(depth[0], size))
