"""Statistics, `resize=` and `check` agree on what a frame is."""

import jax
import numpy as np
import pytest
from helpers import flat, load
from samples.robomimic import write_file

import jaxtraj

FRAMES = [
    ("x", (40, 48, 3), "u1", (3,)),
    ("x", (40, 48, 3), "f4", (3,)),
    ("x", (40, 48, 4), "u1", (4,)),
    ("x", (40, 48, 1), "f4", (1,)),
    ("image_features", (40, 48, 3), "u1", (3,)),
    *[
        (name, (40, 48), "f4", ())
        for name in [
            *("depth", "wrist_depth", "depthMap", "depth0", "masked_depth", "features/depth"),
            *("images/top", "grayscale", "segmentation", "semseg", "object_masks", "IMG"),
        ]
    ],
]
MATRICES = [
    *("lang_tokens", "lang_tokens_masked", "segment_feats", "image_features/top", "unmasked"),
    *("imageEmbeddings", "attention_mask", "depth_tokens", "imagined", "segue"),
]


def seen_by_all(tmp_path, name, step, dtype):
    """The shape of its statistics, its shape after resizing, and whether it is a blank camera."""
    demo = {
        "actions": np.random.default_rng(0).normal(size=(6, 2)),
        f"obs/{name}": np.ones((6, *step), dtype),
        "obs/rgb": np.random.default_rng(0).integers(0, 256, (6, 8, 8, 3), np.uint8),
    }
    file, path = write_file(tmp_path / "a.h5", {0: demo}), f"obs/{name}"
    episodes = load(file)
    return (
        flat(jaxtraj.stats(episodes, path))[path].mean.shape,
        flat(load(file, resize={"obs": (10, 12)}).spec)[path].shape,
        [found.path for found in jaxtraj.check(episodes) if "camera" in found.kind] == [path],
    )


@pytest.mark.parametrize(("name", "step", "dtype", "channels"), FRAMES)
def test_frames(tmp_path, name, step, dtype, channels):
    assert seen_by_all(tmp_path, name, step, dtype) == (channels, (10, 12, *channels), True)


@pytest.mark.parametrize("name", MATRICES)
def test_matrices_whose_names_only_resemble_those_of_frames(tmp_path, name):
    assert seen_by_all(tmp_path, name, (32, 64), "f4") == ((32, 64), (32, 64), False)


def test_pixels_without_a_name_are_measured_and_checked_but_not_resized_unasked(tmp_path):
    assert seen_by_all(tmp_path, "cam", (48, 48), "u2") == ((), (48, 48), True)


@pytest.mark.parametrize(("name", "dtype"), [("x", "u1"), ("image", "f4")])
def test_channels_first_are_normalised_by_channel(name, dtype):
    rng = np.random.default_rng(0)
    frames = (rng.integers(0, 50, (6, 3, 24, 32)) * [[[1]], [[2]], [[5]]]).astype(dtype)
    wide = frames.astype(float)
    mean, std = (f(wide, axis=(0, 2, 3))[:, None, None] for f in (np.mean, np.std))
    norm = jaxtraj.Normalizer.fit(jaxtraj.from_steps({name: frames}, [6]), {name: "standard"})
    assert (norm.stats[name].mean.shape, norm.stats[name].mean.dtype) == (mean.shape, mean.dtype)
    np.testing.assert_allclose(norm.stats[name].mean, mean)
    for apply in (norm, jax.jit(norm)):
        for part in (np.s_[:], 0, np.s_[None]):
            found = apply({name: frames[part]})[name]
            np.testing.assert_allclose(found, ((wide - mean) / std)[part], atol=1e-5)
    with pytest.raises(ValueError, match="last axes must match"):
        norm({name: np.moveaxis(frames, 1, -1)})
