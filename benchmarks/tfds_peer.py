"""tf.data over an RLDS dataset. It runs in an environment with tensorflow-datasets."""

import json
import os
import sys

os.environ["NO_GCE_CHECK"] = "true"

import numpy as np
import tensorflow as tf
import tensorflow_datasets as tfds
from harness import samples_per_second

tfds.core.utils.gcs_utils._is_gcs_disabled = True
SHUFFLE_BUFFER = 1000


def steps_of(folder: str, camera: str, split: str) -> tf.data.Dataset:
    """The wanted features of each step. No other camera is ever decoded."""

    def wanted(episode):
        steps = episode["steps"]
        observation = {key: steps["observation"][key] for key in (camera, "state")}
        return {"observation": observation, "action": steps["action"]}

    builder = tfds.builder_from_directory(folder)
    decoders = {"steps": tfds.decode.SkipDecoding()}
    episodes = builder.as_dataset(split=split, decoders=decoders)
    return episodes.map(wanted).unbatch()


def rates(folder: str, camera: str, batch_size: str) -> dict[str, float]:
    """Samples a second for each usual way to decode. TFDS keeps so small a dataset in RAM."""

    def decode(step):
        frame = tf.io.decode_jpeg(step["observation"][camera], channels=3)
        return step | {"observation": step["observation"] | {camera: frame}}

    shuffled = steps_of(folder, camera, "train+val").repeat().shuffle(SHUFFLE_BUFFER)
    found = {}
    for name, calls in [("serial map", None), ("parallel map", tf.data.AUTOTUNE)]:
        decoded = shuffled.map(decode, num_parallel_calls=calls)
        batches = decoded.batch(int(batch_size)).prefetch(tf.data.AUTOTUNE)
        found[name] = samples_per_second(batches.as_numpy_iterator(), int(batch_size))
    return found


def save(folder: str, camera: str, path: str) -> dict[str, int]:
    """Writes every step, with frames decoded by the accurate method rather than the default."""
    steps = [step for split in ("train", "val") for step in steps_of(folder, camera, split)]
    frames = [step["observation"][camera] for step in steps]
    np.savez(
        path,
        frames=[tf.io.decode_jpeg(frame, dct_method="INTEGER_ACCURATE") for frame in frames],
        state=[step["observation"]["state"] for step in steps],
        action=[step["action"] for step in steps],
    )
    return {"steps": len(steps)}


if __name__ == "__main__":
    print(json.dumps({"rates": rates, "save": save}[sys.argv[1]](*sys.argv[2:])))
