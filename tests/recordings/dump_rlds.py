"""Saves what TensorFlow Datasets reads from an RLDS recording, as NAME.npz beside it.

    python dump_rlds.py rlds/toy_rlds

Needs tensorflow-datasets, and reads nothing but the folder. Arrays are named SPLIT/FEATURE and
hold the steps of all episodes, in shard order; SPLIT/lengths has the episodes' lengths.
"""

import os
import sys
from pathlib import Path

os.environ["NO_GCE_CHECK"] = "true"

import numpy as np
import tensorflow as tf
import tensorflow_datasets as tfds

tfds.core.utils.gcs_utils._is_gcs_disabled = True


@tfds.decode.make_decoder()
def exact_jpeg(data, feature):
    """TensorFlow's default is a quicker approximation, which differs by a few levels."""
    return tf.io.decode_jpeg(data, channels=feature.shape[-1], dct_method="INTEGER_ACCURATE")


def flat(tree, prefix=""):
    for key, value in tree.items():
        if isinstance(value, dict):
            yield from flat(value, f"{prefix}{key}/")
        else:
            yield prefix + key, value


def main(folder):
    builder = tfds.builder_from_directory(max(folder.iterdir()))
    cameras = builder.info.features["steps"].feature["observation"]
    jpeg = [key for key in cameras if getattr(cameras[key], "encoding_format", None) == "jpeg"]
    decoders = {"steps": {"observation": {key: exact_jpeg() for key in jpeg}}}
    in_order = tfds.ReadConfig(interleave_cycle_length=1)
    arrays = {}
    for split in builder.info.splits:
        dataset = builder.as_dataset(split, decoders=decoders, read_config=in_order)
        episodes = [[dict(flat(step)) for step in e["steps"]] for e in tfds.as_numpy(dataset)]
        arrays[f"{split}/lengths"] = np.array([len(steps) for steps in episodes])
        for key in episodes[0][0]:
            values = [step[key] for steps in episodes for step in steps]
            is_text = isinstance(values[0], bytes)
            arrays[f"{split}/{key}"] = np.array([v.decode() for v in values] if is_text else values)
    np.savez_compressed(folder.with_suffix(".npz"), **arrays)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
