"""Shuffled batches of encoded frames against Pillow."""

import io

import numpy as np
import pytest
from helpers import load
from PIL import Image
from samples import rlds

import jaxtraj

FEATURES = rlds.group(
    {"steps": rlds.sequence(rlds.group({"frame": rlds.image("uint8", 40, 48, 3)}))}
)


def frame_file(rng):
    """Mostly JPEG, among PNG and grey files, which leave the quick loop."""
    kind, channels = [("jpeg", 3), ("png", 3), ("jpeg", 1), ("png", 1)][
        rng.choice([0] * 9 + [1, 2, 3])
    ]
    pixels = rng.integers(0, 256, (40, 48, channels), np.uint8).squeeze()
    Image.fromarray(pixels).save(file := io.BytesIO(), kind)
    return file.getvalue()


def source_of(path, episodes):
    stored = [{"steps/frame": rlds.string_list(files)} for files in episodes]
    rlds.write_dataset(path, FEATURES, {"train": [stored[:2], stored[2:3], stored[3:]]})
    return load(path, cache="low_dim")


@pytest.mark.parametrize("seed", range(3))
def test_batches_equal_pillows_frames(tmp_path, seed):
    rng = np.random.default_rng(seed)
    episodes = [[frame_file(rng) for _ in range(rng.integers(1, 20))] for _ in range(6)]
    source = jaxtraj.StepSource(source_of(tmp_path, episodes)[[4, 0, 3, 2]])
    files = [file for number in (4, 0, 3, 2) for file in episodes[number]]
    frames = np.array([Image.open(io.BytesIO(file)).convert("RGB") for file in files])
    indices = rng.integers(len(source), size=60)
    np.testing.assert_array_equal(source.take(indices)["frame"], frames[indices])


@pytest.mark.parametrize("fault", ["cut", "smaller", "larger"])
def test_a_frame_that_does_not_fit_names_its_episode_and_row(tmp_path, fault):
    rng = np.random.default_rng(0)

    def jpeg(height):
        return rlds.encoded_frame(rng.integers(0, 256, (height, 48, 3), np.uint8), "jpeg")

    episodes = [[jpeg(40) for _ in range(5)] for _ in range(4)]
    episodes[3][2] = {"cut": jpeg(40)[:900], "smaller": jpeg(32), "larger": jpeg(48)}[fault]
    source = jaxtraj.StepSource(source_of(tmp_path, episodes))
    with pytest.raises(jaxtraj.FormatError, match="train_3.*at row 2"):
        source.take(np.arange(20)[::-1])
