"""A writer of TFDS's layout. A feature is its node of `features.json`."""

import io
import json
import struct
import zlib

import google_crc32c
import numpy as np
from PIL import Image

from samples import Sample

SPLITS = {"train": [(6, 9), (4,), (2, 7)], "val": [(5,)]}


def tensor(dtype, *shape, encoding="none"):
    return {"tensor": {"dtype": dtype, "shape": dimensions(shape), "encoding": encoding}}


def image(dtype, *shape, format="png"):
    return {"image": {"dtype": dtype, "shape": dimensions(shape), "encodingFormat": format}}


def text():
    return {"text": {}}


def group(features):
    return {"featuresDict": {"features": features}}


def sequence(feature, length=-1):
    return {"sequence": {"feature": feature, "length": str(length)}}


def dimensions(shape):
    return {"dimensions": [str(side) for side in shape]} if shape else {}


def varint(value):
    value &= 2**64 - 1
    groups = [value >> shift & 127 for shift in range(0, max(1, value.bit_length()), 7)]
    return bytes([*(bits | 128 for bits in groups[:-1]), groups[-1]])


def field(number, data):
    return varint(number << 3 | 2) + varint(len(data)) + data


def string_list(strings):
    return field(1, b"".join(field(1, string) for string in strings))


def number_list(values):
    values = np.ravel(values)
    if values.dtype.kind == "f":
        number, data = 2, values.astype("<f4").tobytes()
    else:
        number, data = 3, b"".join(varint(int(value)) for value in values.tolist())
    return field(number, field(1, data) if data else b"")


def example(lists):
    entries = (field(1, key.encode()) + field(2, values) for key, values in lists.items())
    return field(1, b"".join(field(1, entry) for entry in entries))


def framed(data):
    def checked(part):
        crc = google_crc32c.value(bytes(part))
        return part + struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)

    return checked(struct.pack("<Q", len(data))) + checked(data)


def encoded_frame(frame, format):
    frame = frame.view(np.uint8) if frame.dtype == np.float32 else frame
    stream = io.BytesIO()
    picture = Image.fromarray(frame[..., 0] if frame.shape[-1] == 1 else frame)
    picture.save(stream, format, quality=95, subsampling=0)
    return stream.getvalue()


def stored_lists(node, values, key="", rank=0):
    """The lists of one record. `values` is by key; one that is `bytes` is a ready-made list."""
    if "featuresDict" in node:
        children = node["featuresDict"]["features"].items()
        parts = (stored_lists(n, values, f"{key}/{k}".lstrip("/"), rank) for k, n in children)
        return {key: data for part in parts for key, data in part.items()}
    if "sequence" in node:
        return stored_lists(node["sequence"]["feature"], values, key, rank + 1)
    if key not in values:
        return {}
    value, key = values[key], key + "/ragged_flat_values" * (rank > 1)
    if isinstance(value, bytes):
        return {key: value}
    value = np.asarray(value)
    items = value.reshape(int(np.prod(value.shape[:rank])), *value.shape[rank:])
    encoding = node.get("tensor", {}).get("encoding", "none")
    if "image" in node:
        return {key: string_list(encoded_frame(i, node["image"]["encodingFormat"]) for i in items)}
    if value.dtype.kind in "OU":
        return {key: string_list(item.encode() for item in value.ravel().tolist())}
    if encoding == "none":
        return {key: number_list(value)}
    pack = zlib.compress if encoding == "zlib" else bytes
    return {key: string_list(pack(item.tobytes()) for item in items)}


def write_dataset(path, features, splits, version="1.0.0"):
    """`splits` maps names to shards: lists of episodes, each its values by key or its bytes."""
    folder = path / version
    folder.mkdir(parents=True)
    listed = []
    for name, shards in splits.items():
        size = 0
        for number, episodes in enumerate(shards):
            records = [
                e if isinstance(e, bytes) else example(stored_lists(features, e)) for e in episodes
            ]
            shard = folder / f"toy-{name}.tfrecord-{number:05}-of-{len(shards):05}"
            shard.write_bytes(b"".join(map(framed, records)))
            size += sum(map(len, records))
        lengths = [str(len(episodes)) for episodes in shards]
        listed.append({"name": name, "numBytes": str(size), "shardLengths": lengths})
    about = {"name": "toy", "version": version, "fileFormat": "tfrecord", "splits": listed}
    (folder / "dataset_info.json").write_text(json.dumps(about))
    (folder / "features.json").write_text(json.dumps(features))
    return folder


ACTION = {"steps/action": np.arange(3, dtype=np.float32)}


def write_steps(path, step, episodes, **fields):
    """Episodes of three steps with these features beside a scalar action."""
    features = group({"steps": sequence(group({"action": tensor("float32")} | step))} | fields)
    return write_dataset(path, features, {"train": [[ACTION | episode for episode in episodes]]})


OBSERVATION = {
    "image": image("uint8", 48, 40, 3, format="jpeg"),
    "wrist_image": image("uint8", 40, 48, 3),
    "depth": image("uint16", 48, 48, 1),
    "state": tensor("float32", 7),
}
STEP = {
    "observation": group(OBSERVATION),
    "action": tensor("float32", 7),
    "reward": tensor("float32"),
    **{flag: tensor("bool") for flag in ("is_first", "is_last", "is_terminal")},
    "language_instruction": text(),
}
METADATA = {"success": tensor("bool"), "file_path": text()}
FEATURES = group({"steps": sequence(group(STEP)), "episode_metadata": group(METADATA)})


def stored_episode(rng, length, number=0):
    steps = np.arange(length)
    ramp = np.arange(40, dtype=np.uint8)[:, None] + np.zeros((48, 1, 1), np.uint8)
    values = {
        "observation/image": rng.integers(0, 200, (length, 1, 1, 3), np.uint8) + ramp,
        "observation/wrist_image": rng.integers(0, 256, (length, 40, 48, 3), np.uint8),
        "observation/depth": rng.integers(0, 2**16, (length, 48, 48, 1), np.uint16),
        "observation/state": rng.random((length, 7), np.float32),
        "action": rng.random((length, 7), np.float32),
        "reward": rng.random(length, np.float32),
        "is_first": steps == 0,
        "is_last": steps == length - 1,
        "is_terminal": (steps == length - 1) & (number % 2 == 0),
        "language_instruction": np.array(
            [["lift the cube", "öffne die Lade"][number % 2]] * length
        ),
    }
    return {f"steps/{key}": value for key, value in values.items()} | {
        "episode_metadata/success": number % 2 == 0,
        "episode_metadata/file_path": f"raw/{number}.npy",
    }


def expected(episode):
    return {
        key.removeprefix("steps/").replace("observation", "obs"): value
        for key, value in episode.items()
        if key.startswith("steps/") and value.dtype.kind not in "OU"
    }


def write(path, rng):
    episodes = []

    def new(length):
        episodes.append(stored_episode(rng, length, len(episodes)))
        return episodes[-1]

    splits = {name: [list(map(new, shard)) for shard in shards] for name, shards in SPLITS.items()}
    write_dataset(path, FEATURES, splits)
    return Sample(path, "rlds", list(map(expected, episodes)), atol=4)


WRITERS = {"rlds_dataset": write}
