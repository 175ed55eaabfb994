"""RLDS as Open X-Embodiment has it: slices of splits, loosely declared images, and success."""

import io
import pickle

import numpy as np
import pytest
from helpers import CACHE_MODES, load
from PIL import Image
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

# What tensorflow-datasets 4.9.10 reads of shards of 7, 13 and 10 episodes for "train" and 5 for
# "val", from `info.splits[text].file_instructions`. None where it refuses the text.
TFDS_SLICES = {
    "train": [("train", 0, 30)],
    "all": [("train", 0, 30), ("val", 0, 5)],
    "train+val": [("train", 0, 30), ("val", 0, 5)],
    "val+train[:2]": [("val", 0, 5), ("train", 0, 2)],
    "train[:95%]": [("train", 0, 28)],
    "train[95%:]": [("train", 28, 30)],
    "train[:5%]": [("train", 0, 2)],
    "train[:15%]": [("train", 0, 4)],
    "train[:25%]": [("train", 0, 8)],
    "train[:35%]": [("train", 0, 10)],
    "train[25%:75%]": [("train", 8, 22)],
    "train[-15%:]": [("train", 26, 30)],
    "train[:-5%]": [("train", 0, 28)],
    "train[:-1%]": [],
    "train[-1%:]": [("train", 0, 30)],
    "train[:1%]": [],
    "train[:12.5%]": [("train", 0, 4)],
    "train[0%:100%]": [("train", 0, 30)],
    "train[10:50%]": [("train", 3, 15)],
    "train[10%:50]": [("train", 3, 15)],
    "train[:7]": [("train", 0, 7)],
    "train[7:]": [("train", 7, 30)],
    "train[-4:]": [("train", 26, 30)],
    "train[:-4]": [("train", 0, 26)],
    "train[3:-3]": [("train", 3, 27)],
    "train[1_0:2_0]": [("train", 10, 20)],
    "train[:30]": [("train", 0, 30)],
    "train[:0]": [],
    "train[1shard]": [("train", 7, 20)],
    "train[-1shard]": [("train", 20, 30)],
    "train[:2shard]": [("train", 0, 20)],
    "train[1shard:]": [("train", 7, 30)],
    "train[:-1shard]": [("train", 0, 20)],
    "train[:0shard]": [("train", 0, 30)],
    "train[:9shard]": [("train", 0, 30)],
    "train[:10%]+train[-10%:]": [("train", 0, 3), ("train", 27, 30)],
    "val[:50%]": [("val", 0, 2)],
    "val[50%:]": [("val", 2, 5)],
    "train[:31]": None,
    "train[-31:]": None,
    "train[:101%]": None,
    "train[5]": None,
    "train[5%]": None,
    "train[:]": None,
    "train[1.5:]": None,
    "train[1:2:3]": None,
    "all[:50%]": None,
    "test": None,
    "test[:5%]": None,
    "train+": None,
}


@pytest.fixture(scope="module")
def sharded(tmp_path_factory):
    features = group({"steps": sequence(group({"action": tensor("float32")}))})
    splits = {"train": [[ACTION] * count for count in (7, 13, 10)], "val": [[ACTION] * 5]}
    return write_dataset(tmp_path_factory.mktemp("sharded"), features, splits)


@pytest.mark.parametrize("split", TFDS_SLICES)
def test_a_slice_has_the_episodes_that_tfds_reads(sharded, split):
    if runs := TFDS_SLICES[split]:
        expected = [f"{name}_{n}" for name, start, stop in sorted(runs) for n in range(start, stop)]
        assert [meta["name"] for meta in load(sharded, split=split).meta] == expected
    else:
        cause = "not understood|reaches beyond|has no split" if runs is None else "no episode"
        with pytest.raises(jaxtraj.JaxtrajError, match=cause):
            load(sharded, split=split)


def test_overlapping_and_backward_slices_are_refused(sharded):
    with pytest.raises(jaxtraj.JaxtrajError, match="ends before it begins"):
        load(sharded, split="val+train[4:3]")
    with pytest.raises(jaxtraj.JaxtrajError, match="overlap.*concat"):
        load(sharded, split="train[:50%] + train[40%:]")


def test_a_slice_keeps_its_episodes_when_a_shard_is_missing(tmp_path):
    features = group({"steps": sequence(group({"action": tensor("float32")}))})
    folder = write_dataset(tmp_path, features, {"train": [[ACTION] * 6, [ACTION] * 4]})
    (folder / "toy-train.tfrecord-00000-of-00002").unlink()
    assert [m["name"] for m in load(folder, split="train[80%:]").meta] == ["train_8", "train_9"]


@pytest.mark.parametrize("size", [(40, 48), (-1, -1)])
@pytest.mark.parametrize("cache", ["all", "none"])
def test_grey_and_alpha_come_out_with_the_three_declared_channels(tmp_path, size, cache):
    """TensorFlow spreads grey and drops alpha without blending, as Pillow's conversion does."""
    rgba = Image.fromarray(np.random.default_rng(0).integers(0, 256, (40, 48, 4), np.uint8))
    pictures = [
        *map(rgba.convert, ["RGBA", "L", "LA", "RGB", "1"]),
        rgba.convert("RGB").quantize(9),
    ]
    files = []
    for picture in pictures:
        options = {"transparency": 2} if picture.mode == "P" else {}
        picture.save(stream := io.BytesIO(), "PNG", **options)
        files.append(stream.getvalue())
    episodes = [{"steps/camera": string_list(part)} for part in (files[:3], files[3:])]
    folder = write_steps(tmp_path, {"camera": image("uint8", *size, 3)}, episodes)
    expected = np.stack([picture.convert("RGB") for picture in pictures])
    np.testing.assert_array_equal(
        load(folder, cache=cache).steps()["camera"], expected, strict=True
    )


def random_frames(dtype, sizes, channels):
    rng = np.random.default_rng(0)
    return [(rng.random((*size, channels)) * 250).astype(dtype) for size in sizes]


def write_frames(path, node, frames):
    files = [encoded_frame(frame, "png") for frame in frames]
    episodes = [{"steps/observation": string_list(part)} for part in (files[:3], files[3:])]
    return write_steps(path, {"observation": node}, episodes)


KINDS = [("uint8", 3, 3), ("uint8", -1, 4), ("uint16", 1, 1), ("float32", 1, 1)]


@pytest.mark.parametrize(("dtype", "declared", "channels"), KINDS)
@pytest.mark.parametrize("cache", CACHE_MODES)
def test_an_image_of_no_declared_size_has_that_of_its_frames(
    tmp_path, dtype, declared, channels, cache
):
    frames = random_frames(dtype, [(50, 44)] * 6, channels)
    folder = write_frames(tmp_path, image(dtype, -1, -1, declared), frames)
    episodes = pickle.loads(pickle.dumps(load(folder, cache=cache)))
    np.testing.assert_array_equal(episodes.steps()["obs"], np.stack(frames), strict=True)


def test_the_size_is_found_behind_a_long_header(tmp_path):
    Image.new("RGB", (30, 20)).save(stream := io.BytesIO(), "JPEG", comment=b"x" * 5000)
    episode = {"steps/camera": string_list([stream.getvalue()] * 3)}
    folder = write_steps(tmp_path, {"camera": image("uint8", -1, -1, 3)}, [episode])
    assert load(folder)[0]["camera"].shape == (3, 20, 30, 3)


@pytest.mark.parametrize(
    "sizes", [[(50, 44)] * 3 + [(44, 60)] * 3, [(50, 44), (44, 50), (9, 70)] * 2]
)
@pytest.mark.parametrize(("dtype", "channels"), [("uint8", 3), ("float32", 1)])
@pytest.mark.parametrize("cache", CACHE_MODES)
def test_frames_of_differing_sizes_need_resize(tmp_path, sizes, dtype, channels, cache):
    frames = random_frames(dtype, sizes, channels)
    folder = write_frames(tmp_path, image(dtype, -1, -1, channels), frames)
    with pytest.raises(jaxtraj.FormatError, match="key 'obs'.* load once `resize` gives them one"):
        load(folder, cache=cache)
    for size in [(40, 40), (40, 48, "pad")]:
        episodes = load(folder, keys=["obs", "goal_obs"], cache=cache, resize={"obs": size})
        found = pickle.loads(pickle.dumps(episodes)).steps()
        expected = np.stack([jaxtraj.resize(frame, size) for frame in frames])
        np.testing.assert_array_equal(found["obs"], expected, strict=True)
        np.testing.assert_array_equal(found["goal_obs"], expected[[2, 2, 2, 5, 5, 5]])


def test_the_success_of_fractal_is_its_rating_where_it_has_one(tmp_path):
    ratings = [(True, True), (True, False), (False, False)]
    episodes = [{"aspects/has_aspects": has, "aspects/success": value} for has, value in ratings]
    aspects = group({"has_aspects": tensor("bool"), "success": tensor("bool")})
    folder = write_steps(tmp_path, {}, episodes, aspects=aspects)
    assert [meta["success"] for meta in load(folder).meta] == [True, False, None]


def test_the_success_of_bc_z_is_the_label_that_all_steps_have(tmp_path):
    labels = [[1.0, 1, 1], [0.0, 0, 0], [0.0, 1, 0], [0.5, 0.5, 0.5]]
    episodes = [{"steps/observation/episode_success": label} for label in labels]
    step = {"observation": group({"episode_success": tensor("float32")})}
    folder = write_steps(tmp_path, step, episodes)
    for _ in range(2):  # The second time from the kept scan.
        found = load(folder, keys="action", cache="disk")
        assert [meta["success"] for meta in found.meta] == [True, False, None, None]


def test_the_task_of_vima_is_its_instruction(tmp_path):
    episode = {"steps/multimodal_instruction": ["Put {a} in {b}"] * 3, "episode_metadata/task": "x"}
    step, fields = {"multimodal_instruction": text()}, group({"task": text()})
    meta = load(write_steps(tmp_path, step, [episode], episode_metadata=fields)).meta[0]
    assert (meta["task"], meta["episode_metadata/task"]) == ("Put {a} in {b}", "x")


def test_episode_fields_that_cannot_be_read_get_one_warning(tmp_path):
    fields = {
        "sound": {"pythonClassName": "audio_feature.Audio", "audio": {}},
        "groups": sequence(sequence(tensor("int32"))),
        "cloud": tensor("float32", -1, 3, encoding="bytes"),
        "n": tensor("int32"),
    }
    folder = write_steps(tmp_path, {}, [{"n": 1}, {"n": 2}], **fields)
    with pytest.warns(UserWarning, match="'sound', 'groups', 'cloud' out of .*Audio") as caught:
        assert [meta["n"] for meta in load(folder).meta] == [1, 2]
    assert len(caught) == 1
