"""Writes small datasets with LeRobot's own recorder and tools, and what its reader gives for each.

    python write_with_lerobot.py NEW_FOLDER [V21_DATASET]

It needs a Python with lerobot 0.7.1, and not jaxtraj. Beside each dataset `NAME` it leaves
`NAME.npz`, with frames channels last. `test_lerobot_peer.py` compares them.
"""

import json
import os
import shutil
import sys
from pathlib import Path

os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1", NO_GCE_CHECK="true")
os.environ.update(HF_ENDPOINT="http://127.0.0.1:9", HF_HOME=f"{sys.argv[1]}/.hub", SVT_LOG="0")

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from lerobot.configs import DepthEncoderConfig, RGBEncoderConfig
from lerobot.datasets import dataset_tools as tools
from lerobot.datasets import language
from lerobot.datasets.lerobot_dataset import LeRobotDataset
from lerobot.scripts.convert_dataset_v21_to_v30 import convert_dataset

OUT = Path(sys.argv[1]).absolute()
SIZE = (64, 96)
RGB, DEPTH = "observation.images.top", "observation.images.depth"
VECTORS = ("observation.state", "observation.state.joint_position", "action", "action.gripper")
LOSSLESS = {"x265-params": "lossless=1:log-level=none"}


def opened(name):
    return LeRobotDataset(f"local/{name}", OUT / name, video_backend="pyav", return_uint8=True)


def record(name, lengths, frames="video", metres=False, **settings):
    rng = np.random.default_rng(lengths)
    features = {key: {"dtype": "float32", "shape": (3,), "names": None} for key in VECTORS}
    features["next.reward"] = {"dtype": "float32", "shape": (1,), "names": None}
    for key, channels in ((RGB, 3), (DEPTH, 1)):
        features[key] = {"dtype": frames, "shape": (*SIZE, channels)}
        features[key]["names"] = ["height", "width", "channels"]
    features[DEPTH]["info"] = {"is_depth_map": True}
    dataset = LeRobotDataset.create(
        f"local/{name}", 30, features, OUT / name, use_videos=frames == "video", **settings
    )
    for number, length in enumerate(lengths):
        for step in range(length):
            depth = rng.uniform(0, 90 if metres else 12_000, (*SIZE, 1))
            frame = {key: rng.normal(size=3).astype("f4") for key in VECTORS}
            frame["next.reward"] = rng.random(1).astype("f4")
            frame[RGB] = rng.integers(0, 256, (4, 6, 3), "u1").repeat(16, 0).repeat(16, 1)
            frame[DEPTH] = depth.astype("f4" if metres else "u2")
            dataset.add_frame(frame | {"task": f"task {number % 2 + (step > 5)} of {name}"})
        dataset.save_episode(parallel_encoding=False)
    dataset.finalize()


def annotate(name):
    """Adds the two language columns, in the types that LeRobot's annotation pipeline gives them."""
    said = {"role": "user", "content": "left", "style": "subtask", "timestamp": 0.0}
    kinds = {
        "language_persistent": language.language_persistent_arrow_type(),
        "language_events": language.language_events_arrow_type(),
    }
    for path in (OUT / name).glob("data/*/*.parquet"):
        table = pq.read_table(path)
        for column, kind in kinds.items():
            plain = pa.array([[said] * (row % 3) for row in range(len(table))])
            table = table.append_column(column, plain.cast(kind))
        pq.write_table(table.replace_schema_metadata(None), path)
    info = json.loads((OUT / name / "meta/info.json").read_text())
    info["features"] |= language.language_feature_info()
    (OUT / name / "meta/info.json").write_text(json.dumps(info))


def convert(source, name):
    """From v2.1. The converter fails on columns of matrices under pandas 3, so they are dropped."""
    shutil.copytree(source, OUT / name, copy_function=shutil.copyfile)
    for folder in [OUT / name, *(OUT / name).rglob("*/")]:
        folder.chmod(0o755)
    info = json.loads((OUT / name / "meta/info.json").read_text())
    matrices = [key for key, feature in info["features"].items() if len(feature["shape"]) == 2]
    info["features"] = {k: v for k, v in info["features"].items() if k not in matrices}
    (OUT / name / "meta/info.json").write_text(json.dumps(info))
    for path in (OUT / name).glob("data/*/*.parquet"):
        table = pq.read_table(path).drop_columns(matrices)
        pq.write_table(table.replace_schema_metadata(None), path)
    convert_dataset(f"local/{name}", root=OUT / name, push_to_hub=False)
    shutil.rmtree(OUT / f"{name}_old")


def save_expected(name):
    dataset = opened(name)
    items = [dataset[index] for index in range(len(dataset))]
    keys = [key for key in dataset.features if not language.is_language_column(key)]
    values = {key: np.array([np.asarray(item[key]) for item in items]) for key in (*keys, "task")}
    for key in dataset.meta.camera_keys:
        values[key] = np.moveaxis(values[key], 1, -1)
    np.savez(OUT / f"{name}.npz", **values)


def main():
    record("video", (7, 9, 4), depth_encoder=DepthEncoderConfig(extra_options=LOSSLESS))
    record("more", (5, 8), streaming_encoding=True, encoder_drop_on_full=False)
    far = DepthEncoderConfig(depth_max=100.0, use_log=False, extra_options=LOSSLESS)
    h264 = RGBEncoderConfig(vcodec="h264", g=10)
    record("far", (12, 3), metres=True, depth_encoder=far, rgb_encoder=h264)
    record("images", (7, 5, 3), "image")
    record("metres", (4, 3), "image", metres=True)
    tools.merge_datasets([opened("video"), opened("more")], "local/merged", OUT / "merged")
    tools.delete_episodes(opened("merged"), [0, 3], OUT / "deleted", "local/deleted")
    parts = [opened("deleted"), opened("merged")]
    tools.merge_datasets(parts, "local/twice", OUT / "twice", concatenate_videos=False)
    tools.split_dataset(opened("video"), {"first": [0], "rest": [1, 2]}, OUT)
    reward = np.arange(20, dtype="f4")[:, None], {"dtype": "float32", "shape": (1,), "names": None}
    tools.add_features(opened("video"), {"reward": reward}, OUT / "rewarded", "local/rewarded")
    tools.convert_image_to_video_dataset(opened("images"), OUT / "encoded", "local/encoded")
    shutil.copytree(OUT / "video", OUT / "language")
    annotate("language")
    if len(sys.argv) > 2:
        convert(sys.argv[2], "converted")
    for info in sorted(OUT.glob("*/meta/info.json")):
        save_expected(info.parent.parent.name)


if __name__ == "__main__":
    main()
