"""TFDS's writer, and tf.data at its best. It runs in an environment with tensorflow-datasets."""

import itertools
import json
import os
import sys

os.environ["NO_GCE_CHECK"] = "true"

import numpy as np
import tensorflow as tf
import tensorflow_datasets as tfds
from harness import samples_per_second

tfds.core.utils.gcs_utils._is_gcs_disabled = True
AUTOTUNE = tf.data.AUTOTUNE
SHUFFLE_BUFFER = 1000
CAMERAS = ("exterior_image", "wrist_image")
HEIGHT, WIDTH = 180, 320


def write(frames_path: str, parent: str, episodes: str, length: str) -> dict[str, str]:
    """A dataset in DROID's frame size. Each camera of each episode is another cut of `frames`."""
    frames, steps = np.load(frames_path, mmap_mode="r"), int(length)
    camera = tfds.features.Image(shape=(HEIGHT, WIDTH, 3), encoding_format="jpeg")
    vector = tfds.features.Tensor(shape=(7,), dtype=np.float32)
    step = {
        "observation": dict.fromkeys(CAMERAS, camera) | {"state": vector},
        "action": vector,
        "is_last": np.bool_,
        "language_instruction": tfds.features.Text(),
    }

    def episode(rng: np.random.Generator) -> list[dict]:
        clips = {}
        for name in CAMERAS:
            first, top, left = rng.integers(np.subtract(frames.shape[:3], [0, HEIGHT, WIDTH]) + 1)
            numbers = (first + np.arange(steps)) % len(frames)
            clips[name] = frames[numbers, top : top + HEIGHT, left : left + WIDTH]
        return [
            {
                "observation": {name: clip[t] for name, clip in clips.items()}
                | {"state": rng.random(7, np.float32)},
                "action": rng.random(7, np.float32),
                "is_last": t == steps - 1,
                "language_instruction": "put the object into the box",
            }
            for t in range(steps)
        ]

    class TwoCameras(tfds.core.GeneratorBasedBuilder):
        VERSION = tfds.core.Version("1.0.0")

        def _info(self):
            features = tfds.features.FeaturesDict({"steps": tfds.features.Dataset(step)})
            return tfds.core.DatasetInfo(builder=self, features=features)

        def _split_generators(self, _):
            return {"train": self._generate_examples()}

        def _generate_examples(self):
            for number in range(int(episodes)):
                yield number, {"steps": episode(np.random.default_rng(number))}

    builder = TwoCameras(data_dir=parent)
    config = tfds.download.DownloadConfig(try_download_gcs=False, num_shards=8)
    builder.download_and_prepare(download_config=config)
    return {"folder": str(builder.data_dir)}


def encoded_steps(folder: str, shuffle: bool) -> tf.data.Dataset:
    """The wanted features of each step, with the frames still JPEG."""

    def wanted(episode):
        return {key: episode["steps"][key] for key in ("observation", "action")}

    episodes = tfds.builder_from_directory(folder).as_dataset(
        split="train",
        shuffle_files=shuffle,
        decoders={"steps": tfds.decode.SkipDecoding()},
        read_config=tfds.ReadConfig(interleave_cycle_length=None if shuffle else 1),
    )
    return episodes.map(wanted).unbatch()


def decoded(step: dict, **options) -> dict:
    observation = step["observation"]
    frames = {name: tf.io.decode_jpeg(observation[name], 3, **options) for name in CAMERAS}
    return step | {"observation": observation | frames}


def rates(folder: str, batch_size: str, seconds: str) -> dict[str, float]:
    """Samples a second for each usual way to decode, with TensorFlow's quicker, default method."""
    found, size = {}, int(batch_size)
    for calls, is_ordered in [(None, None), *itertools.product([AUTOTUNE], [True, False])]:
        steps = encoded_steps(folder, shuffle=True).repeat().shuffle(SHUFFLE_BUFFER)
        steps = steps.map(decoded, num_parallel_calls=calls, deterministic=is_ordered)
        batches = steps.batch(size, drop_remainder=True).prefetch(AUTOTUNE)
        name = "serial" if calls is None else "parallel" if is_ordered else "parallel, any order"
        # Tensors, not NumPy arrays, so that no copy is counted against it.
        found[name] = samples_per_second(batches, size, float(seconds))
    return found


def save(folder: str, count: str, path: str) -> dict[str, int]:
    """Writes the first steps, with frames decoded by the accurate method."""
    steps = encoded_steps(folder, shuffle=False).take(int(count))
    steps = steps.map(lambda step: decoded(step, dct_method="INTEGER_ACCURATE"))
    [batch] = steps.batch(int(count)).as_numpy_iterator()
    np.savez(path, action=batch["action"], **batch["observation"])
    return {"steps": len(batch["action"])}


if __name__ == "__main__":
    print(json.dumps({"write": write, "rates": rates, "save": save}[sys.argv[1]](*sys.argv[2:])))
