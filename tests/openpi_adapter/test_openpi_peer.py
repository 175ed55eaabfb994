"""Beside openpi's own loader, statistics and training script, where JAXTRAJ_OPENPI names them.

Run these with the Python of that checkout. Its tokeniser is made here, so nothing is downloaded.
"""

import dataclasses
import importlib
import io
import json
import os
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from helpers import ROOT, assert_same
from openpi_configs import CHECKOUT, REPACK, SOURCES, configs, group, transforms
from samples.lerobot import stored_episodes, write_dataset

from jaxtraj.openpi import create_data_loader
from jaxtraj.openpi.__main__ import main

pytestmark = [
    pytest.mark.skipif(not CHECKOUT, reason="JAXTRAJ_OPENPI names no checkout of openpi"),
    pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning"),
]
TASKS = ["fold the towel", "open the drawer"]
# By the config that each is for: how frames are stored, their shapes, and the vectors' widths.
DATASETS = {
    "pi05_libero": (
        "image",
        {"image": (256, 256, 3), "wrist_image": (256, 256, 3)},
        {"state": 8, "actions": 7},
    ),
    "pi0_aloha_sim": (
        "video",
        {"observation.images.top": (480, 640, 3)},
        {"observation.state": 14, "action": 14},
    ),
    "pi05_droid_finetune": (
        "image",
        {
            f"{n}_left": (180, 320, 3)
            for n in ("exterior_image_1", "exterior_image_2", "wrist_image")
        },
        {"joint_position": 7, "gripper_position": 1, "actions": 8},
    ),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """With openpi's cache, which has a tokeniser, and LeRobot's home."""
    import sentencepiece

    folder, model = tmp_path_factory.mktemp("openpi"), io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([*TASKS, "Task: State: Action: 0123456789;-"]),
        model_writer=model,
        model_type="char",
        minloglevel=2,
    )
    (folder / "big_vision").mkdir()
    (folder / "big_vision/paligemma_tokenizer.model").write_bytes(model.getvalue())
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OPENPI_DATA_HOME", str(folder))
        patch.setenv("HF_LEROBOT_HOME", str(folder))
        patch.setattr("lerobot.common.datasets.lerobot_dataset.HF_LEROBOT_HOME", folder)
        patch.setattr("datasets.config.HF_DATASETS_CACHE", folder / "tables")
        yield folder


def record(name):
    """With the writer of the LeRobot that openpi pins."""
    kind, cameras, vectors = DATASETS[name]
    features = {k: {"dtype": kind, "shape": s, "names": list("hwc")} for k, s in cameras.items()}
    features |= {k: {"dtype": "float32", "shape": (n,), "names": None} for k, n in vectors.items()}
    lerobot = importlib.import_module("lerobot.common.datasets.lerobot_dataset")
    dataset = lerobot.LeRobotDataset.create(f"lab/{name}", 10, features=features)
    rng = np.random.default_rng(0)
    for length, task in zip((12, 7), TASKS):
        for _ in range(length):
            frame = {key: rng.random(width, np.float32) for key, width in vectors.items()}
            for key, (height, width, _) in cameras.items():
                blocks = rng.integers(256, size=(height // 4, width // 4, 3), dtype=np.uint8)
                frame[key] = blocks.repeat(4, axis=0).repeat(4, axis=1)
            dataset.add_frame(frame | {"task": task})
        dataset.save_episode()


def stock_config(name, folder, monkeypatch):
    """With our dataset in place of its own, and no assets or weights from a bucket."""
    if not (folder / "lab" / name).exists():
        record(name)
    config = configs.get_config(name)
    config = dataclasses.replace(
        config,
        data=dataclasses.replace(config.data, repo_id=f"lab/{name}", assets=configs.AssetsConfig()),
        weight_loader=configs.weight_loaders.NoOpWeightLoader(),
        assets_base_dir=str(folder / "assets"),
        batch_size=8,
        num_workers=0,
    )
    monkeypatch.setitem(configs._CONFIGS_DICT, name, config)
    assert main(["norm-stats", name]) == 0
    return config


def their_loader():
    return importlib.import_module("openpi.training.data_loader")


@pytest.mark.parametrize("name", DATASETS)
def test_batches_equal_those_of_a_stock_config(name, folder, monkeypatch):
    config = stock_config(name, folder, monkeypatch)
    theirs = list(their_loader().create_data_loader(config, num_batches=2))
    # Their FFmpeg is another build, which may round differently from YUV to RGB.
    decoding = 3 if DATASETS[name][0] == "video" else 0
    for options, levels in (({"resize": None}, decoding), (None, decoding + 1)):
        ours = list(create_data_loader(config, num_batches=2, load_options=options))
        assert jax.tree.structure(ours) == jax.tree.structure(theirs)
        for found, expected in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs)):
            assert found.dtype == expected.dtype and found.shape == expected.shape
            assert found.sharding.is_equivalent_to(expected.sharding, found.ndim)
            most = 1.01 * levels / 127.5 if found.ndim == 4 else 0
            assert np.abs(np.float64(found) - np.float64(expected)).max() <= most


@pytest.mark.parametrize("name", DATASETS)
def test_statistics_equal_those_of_the_script(name, folder, monkeypatch):
    config = stock_config(name, folder, monkeypatch)
    path = config.assets_dirs / "lab" / name / "norm_stats.json"
    ours = json.loads(path.read_text())["norm_stats"]
    # In one batch, which spares their histogram the error of moving its bins.
    configs._CONFIGS_DICT[name] = dataclasses.replace(config, batch_size=16)
    runpy.run_path(f"{CHECKOUT}/scripts/compute_norm_stats.py")["main"](name)
    theirs = json.loads(path.read_text())["norm_stats"]
    assert {key: list(x) for key, x in ours.items()} == {key: list(x) for key, x in theirs.items()}
    for key, expected in theirs.items():
        bins = np.ptp([expected["q01"], expected["q99"]], axis=0) / 5000
        for field, values in expected.items():
            assert (np.abs(np.subtract(ours[key][field], values)) <= 2 * bins).all(), (key, field)


@pytest.mark.parametrize("version", ["v2.0", "v2.1"])
def test_every_key_of_a_sample_equals_lerobots(version, folder):
    episodes = stored_episodes(np.random.default_rng(0), lengths=(7, 12, 5, 8))
    episodes = [e | {"grip": e["action"][:, :1], "count": np.int16(e["index"])} for e in episodes]
    root = write_dataset(folder / "lab" / version, episodes, version)
    (root / "meta/stats.json").write_text("{}")
    (root / "meta/episodes_stats.jsonl").write_text('{"episode_index": 0, "stats": {}}')
    config, seen = configs.get_config("pi05_libero"), {}
    repack = group(
        lambda x: seen.setdefault(int(x["index"]), x), transforms.RepackTransform(REPACK)
    )
    data = dataclasses.replace(
        config.data.create(folder, config.model),
        repo_id=f"lab/{version}",
        repack_transforms=repack,
        action_sequence_keys=("action", "next.reward", "grip"),
    )
    config = dataclasses.replace(config, data=Given(data), batch_size=8)
    list(create_data_loader(config, num_batches=4, skip_norm_stats=True))
    theirs = their_loader().create_torch_dataset(data, config.model.action_horizon, config.model)
    for index in range(len(theirs)):
        found, expected = seen[index], theirs[index]
        for key in [key for key in expected if "images" in key]:
            frame = expected.pop(key).numpy()
            np.testing.assert_allclose(found[key], frame, atol=3.01 / 255)
            assert found.pop(key).dtype == frame.dtype
        assert_same(found, expected)


@dataclasses.dataclass
class Given:
    data: object

    def create(self, assets_dirs, model):
        return self.data


def test_a_transform_that_needs_tensors_gets_them(folder, monkeypatch):
    def upside_down(sample):
        return sample | {"observation/image": sample["observation/image"].flip(1)}

    config = stock_config("pi05_libero", folder, monkeypatch)
    data = config.data.create(config.assets_dirs, config.model)
    steps = group(upside_down, *data.data_transforms.inputs)
    config = dataclasses.replace(
        config, data=Given(dataclasses.replace(data, data_transforms=steps))
    )
    [ours] = create_data_loader(config, num_batches=1)
    [theirs] = their_loader().create_data_loader(config, num_batches=1)
    jax.tree.map(np.testing.assert_array_equal, ours, theirs)


TRAINING = """
import dataclasses, json, logging, runpy, sys
from openpi.models import pi0_config, siglip
from openpi.training import config as configs

script, folder = sys.argv[1:]
# The dummy sizes leave the vision tower at 400 million weights.
variant = siglip.decode_variant
siglip.decode_variant = lambda name: variant("mu/56")
config = configs.get_config("pi05_libero")
config = dataclasses.replace(
    config,
    model=pi0_config.Pi0Config(
        pi05=True,
        action_horizon=10,
        max_token_len=24,
        discrete_state_input=False,
        paligemma_variant="dummy",
        action_expert_variant="dummy",
    ),
    data=dataclasses.replace(config.data, repo_id="lab/pi05_libero"),
    weight_loader=configs.weight_loaders.NoOpWeightLoader(),
    assets_base_dir=f"{folder}/assets",
    checkpoint_base_dir=f"{folder}/checkpoints",
    exp_name="run",
    batch_size=2,
    num_train_steps=5,
    save_interval=2,
    keep_period=2,
    log_interval=1,
    resume=True,
    wandb_enabled=False,
)
logging.basicConfig()
runpy.run_path(script)["main"](config)
"""


def test_the_script_trains_and_resumes_with_the_manuals_lines(folder, tmp_path, monkeypatch):
    stock_config("pi05_libero", folder, monkeypatch)
    script = Path(CHECKOUT, "scripts/train.py").read_text()
    manual = (ROOT / "docs/openpi.md").read_text("utf-8")
    for change in re.findall(r"^```diff\n(.*?)^```", manual, re.DOTALL | re.MULTILINE):
        lines = change.splitlines(keepends=True)
        old, new = ("".join(x[1:] for x in lines if x[0] != other) for other in "+-")
        assert script.count(old) == 1
        script = script.replace(old, new)
    assert "jaxtraj.openpi.create_data_loader" in script
    (tmp_path / "train.py").write_text(script)
    paths = os.pathsep.join([*SOURCES, str(ROOT)])
    environment = os.environ | {"HOME": str(tmp_path), "PYTHONPATH": paths, "XLA_FLAGS": ""}
    # A step that JAX 0.5.3 took from its cache gave other losses on the CPU than a compiled one.
    environment["JAX_ENABLE_COMPILATION_CACHE"] = "false"

    def train():
        command = [sys.executable, "-c", TRAINING, "train.py", folder]
        done = subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr[-4000:]
        return re.findall(r"Step \d+: .*loss=\d.*", done.stdout)

    whole, last = train(), folder / "checkpoints/pi05_libero/run/4"
    assert len(whole) == 5 and list(last.rglob("norm_stats.json"))
    shutil.rmtree(last)
    assert train() == whole[3:]
