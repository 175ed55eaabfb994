"""Configs for the openpi that JAXTRAJ_OPENPI names, or else for `openpi_stand_in`.

Import this before openpi. Run as a script, it is one of the two hosts of `test_openpi.py`.
"""

import importlib
import json
import os
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import jax
import numpy as np

import jaxtraj.openpi
from jaxtraj.openpi.__main__ import main

CHECKOUT = os.environ.get("JAXTRAJ_OPENPI")
# Nothing may be logged, counted or reported to anyone.
os.environ.update(WANDB_MODE="disabled", WANDB_ERROR_REPORTING="false")
os.environ.update(HF_DATASETS_OFFLINE="1", HF_UPDATE_DOWNLOAD_COUNTS="0")
if CHECKOUT:
    SOURCES = [f"{CHECKOUT}/src", f"{CHECKOUT}/packages/openpi-client/src"]
else:
    SOURCES = [str(Path(__file__).parent / "openpi_stand_in")]
sys.path[:0] = SOURCES

transforms = importlib.import_module("openpi.transforms")
configs = importlib.import_module("openpi.training.config")
rlds = importlib.import_module("openpi.training.droid_rlds_dataset")
NormStats = importlib.import_module("openpi.shared.normalize").NormStats
PI0 = importlib.import_module("openpi.models.model").ModelType.PI0
LiberoInputs = importlib.import_module("openpi.policies.libero_policy").LiberoInputs
DroidInputs = importlib.import_module("openpi.policies.droid_policy").DroidInputs

HORIZON, SIDE, TOKENS = 5, 48, 24
REPACK = {
    "observation/image": "observation.images.front",
    "observation/wrist_image": "observation.images.wrist",
    "observation/state": "observation.state",
    "actions": "action",
    "prompt": "prompt",
}
DROID_REPACK = {"observation/exterior_image_1_left": "observation/image"}
DROID_REPACK["observation/wrist_image_left"] = "observation/wrist_image"
for key in ("observation/joint_position", "observation/gripper_position", "actions", "prompt"):
    DROID_REPACK[key] = key


def spell(sample):
    """A tokeniser with a token for each byte."""
    text = sample.pop("prompt").encode().ljust(TOKENS, b"\0")
    tokens = np.frombuffer(text, np.uint8).astype(np.int64)
    return sample | {"tokenized_prompt": tokens, "tokenized_prompt_mask": tokens > 0}


def prompts(observation):
    return [bytes(row).rstrip(b"\0").decode() for row in np.uint8(observation.tokenized_prompt)]


def group(*steps):
    return transforms.Group(inputs=steps)


def config_of(folder, data, batch_size=8, model=None, **fields):
    """`data` has the fields of a `DataConfig`."""
    return configs.TrainConfig(
        name="toy",
        exp_name="run",
        model=model or SimpleNamespace(action_horizon=HORIZON),
        data=SimpleNamespace(create=lambda assets_dirs, model: configs.DataConfig(**data)),
        batch_size=batch_size,
        assets_base_dir=f"{folder}/assets",
        checkpoint_base_dir=f"{folder}/checkpoints",
        **fields,
    )


def lerobot_data(**changes):
    return {
        "repo_id": "lab/toy",
        "asset_id": "lab/toy",
        "norm_stats": {},
        "action_sequence_keys": ("action",),
        "prompt_from_task": True,
        "repack_transforms": group(transforms.RepackTransform(REPACK)),
        "data_transforms": group(LiberoInputs(PI0), transforms.DeltaActions((True, True, False))),
        "model_transforms": group(transforms.ResizeImages(SIDE, SIDE), spell),
    } | changes


def droid_data(folder, **changes):
    return {
        "repo_id": "droid",
        "norm_stats": {},
        "rlds_data_dir": str(folder),
        "action_space": rlds.DroidActionSpace.JOINT_POSITION,
        "datasets": [rlds.RLDSDataset("droid", "1.0.0", 1.0)],
        "repack_transforms": group(transforms.RepackTransform(DROID_REPACK)),
        "data_transforms": group(DroidInputs(PI0)),
        "model_transforms": group(transforms.ResizeImages(SIDE, SIDE), spell),
    } | changes


def take(config, count, **options):
    """As NumPy arrays, with frames back in levels."""
    found = []
    for observation, actions in jaxtraj.openpi.create_data_loader(
        config, num_batches=count, **options
    ):
        batch = {"state": observation.state, "actions": actions, "prompt": prompts(observation)}
        batch |= {
            name: np.rint(np.asarray(x) * 127.5 + 127.5) for name, x in observation.images.items()
        }
        found.append(batch)
    return {key: np.concatenate([batch[key] for batch in found]) for key in found[0]}


def host(port, process, folder):
    """Prints its own rows of two batches, and how many samples its transforms saw."""
    address = f"127.0.0.1:{port}"
    jax.config.update("jax_cpu_collectives_implementation", "gloo")
    jax.distributed.initialize(
        address,
        num_processes=2,
        process_id=int(process),
        cluster_detection_method="deactivate",
        coordinator_bind_address=address,
    )
    seen = []

    def count(sample):
        time.sleep(0.02)  # Quicker batches would be read several at a time, beyond the two.
        seen.append(1)
        return sample

    counting = group(transforms.ResizeImages(SIDE, SIDE), count, spell)
    config = config_of(folder, lerobot_data(model_transforms=counting), resume=True)
    options = {"shuffle": True, "num_batches": 2, "batch_options": {"num_threads": 0}}
    loader = jaxtraj.openpi.create_data_loader(config, **options)
    seen.clear()
    rows = [actions.addressable_shards[0].data.tolist() for _, actions in loader]
    print("\nreport", json.dumps({"actions": rows, "seen": len(seen)}))


def norm_stats(config, monkeypatch, *arguments):
    monkeypatch.setitem(configs._CONFIGS_DICT, "toy", config)
    assert main(["norm-stats", "toy", *arguments]) == 0
    [path] = config.assets_dirs.rglob("norm_stats.json")
    assert path.parent == config.assets_dirs / config.data.create(None, None).repo_id
    return json.loads(path.read_text())["norm_stats"]


def assert_stats(found, values):
    rows = np.float64(values).reshape(-1, values.shape[-1])
    q01, q99 = np.quantile(rows, [0.01, 0.99], axis=0, method="inverted_cdf")
    expected = {"mean": rows.mean(0), "std": rows.std(0), "q01": q01, "q99": q99}
    assert found.keys() == expected.keys()
    for field, value in expected.items():
        np.testing.assert_allclose(found[field], value, atol=1e-6)


if __name__ == "__main__":
    host(*sys.argv[1:])
