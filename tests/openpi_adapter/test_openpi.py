"""openpi's loader and statistics on LeRobot data, against what was written."""

import inspect
import json
import shutil
import sys

import av
import jax
import numpy as np
import openpi_configs
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import assert_same, run_script, run_two_hosts
from openpi_configs import (
    CHECKOUT,
    HORIZON,
    PI0,
    REPACK,
    SIDE,
    LiberoInputs,
    NormStats,
    assert_stats,
    config_of,
    configs,
    group,
    lerobot_data,
    norm_stats,
    spell,
    take,
    transforms,
)
from samples.lerobot import TASKS, marks, stored_episodes, write_dataset

import jaxtraj
from jaxtraj.openpi import create_data_loader
from jaxtraj.openpi.__main__ import main

EPISODES = stored_episodes(np.random.default_rng(0))
STEPS = {key: np.concatenate([episode[key] for episode in EPISODES]) for key in EPISODES[0]}
COUNT = len(STEPS["index"])
LAST = np.concatenate([np.full(len(e["index"]), e["index"][-1]) for e in EPISODES])
AHEAD = np.arange(COUNT)[:, None] + np.arange(HORIZON)
CHUNKS = STEPS["action"][np.minimum(AHEAD, LAST[:, None])]
DELTAS = CHUNKS - np.float32(STEPS["observation.state"][:, None, :4] * [1, 1, 0, 0])


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    home = tmp_path_factory.mktemp("lerobot")
    write_dataset(home / "lab/toy", EPISODES, "v2.1")
    write_dataset(home / "lab/pictures", EPISODES, "v2.1", "image")
    return home


@pytest.fixture(autouse=True)
def home(written, monkeypatch):
    monkeypatch.setenv("HF_LEROBOT_HOME", str(written))
    return written


@pytest.fixture
def hub(server, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", server.endpoint)
    template = server.endpoint + "/{repo_id}/resolve/{revision}/{filename}"
    for module in ("constants", "file_download"):  # Old versions have a copy in the second.
        name = f"huggingface_hub.{module}.HUGGINGFACE_CO_URL_TEMPLATE"
        monkeypatch.setattr(name, template, raising=False)
    return server


def assert_steps(found, steps):
    np.testing.assert_array_equal(marks(found["base_0_rgb"]), steps)
    np.testing.assert_array_equal(marks(found["left_wrist_0_rgb"]), steps + 1000)
    np.testing.assert_array_equal(found["state"], STEPS["observation.state"][steps])
    np.testing.assert_array_equal(found["actions"], DELTAS[steps])
    assert found["prompt"].tolist() == [TASKS[task] for task in STEPS["task_index"][steps]]


def seen_first(folder, count=6, **changes):
    """What a user's transform gets, if it comes before all others."""
    seen = []
    repack = group(lambda x: seen.append(dict(x)) or x, transforms.RepackTransform(REPACK))
    data = lerobot_data(repack_transforms=repack, data_transforms=group(LiberoInputs(PI0)))
    take(config_of(folder, data | changes), count)
    return {int(sample["index"]): sample for sample in seen}


@pytest.mark.parametrize("version", ["v2.0", "v2.1", "v3.0"])
@pytest.mark.parametrize("place", ["disk", "hub"])
def test_batches_hold_the_steps_in_order(version, place, tmp_path, hub, monkeypatch):
    monkeypatch.setenv("HF_LEROBOT_HOME", str(tmp_path))
    write_dataset(tmp_path / ("lab/toy" if place == "disk" else "toy"), EPISODES, version)
    hub.tags["toy"] = {version: "toy"}
    # Into a third epoch, which would show what the transforms' edits did to the data.
    assert_steps(take(config_of(tmp_path, lerobot_data()), 13), np.arange(13 * 8) % COUNT)
    assert bool(hub.log) == (place == "hub")


@pytest.mark.slow
def test_the_hub_is_read_at_the_tag_that_openpi_opens_also_offline(tmp_path, hub, monkeypatch):
    write_dataset(tmp_path / "both", stored_episodes(np.random.default_rng(1)), "v3.0")
    write_dataset(tmp_path / "older", EPISODES, "v2.0")
    hub.tags["both"] = {"v3.0": "both", "v2.0": "older"}
    config = config_of(tmp_path, lerobot_data(repo_id="lab/both"))
    assert_steps(take(config, 1), np.arange(8))
    hub.close()
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert_steps(take(config, 1), np.arange(8))


@pytest.mark.slow
@pytest.mark.parametrize("lost", ["data", "videos", "videos/chunk-001"])
def test_an_incomplete_copy_gives_way_to_the_hub(lost, tmp_path, home, hub, monkeypatch):
    for copy in ("toy", "lab/toy"):
        shutil.copytree(home / "lab/toy", tmp_path / copy)
    shutil.rmtree(tmp_path / "lab/toy" / lost)
    monkeypatch.setenv("HF_LEROBOT_HOME", str(tmp_path))
    assert_steps(take(config_of(tmp_path, lerobot_data()), 5), np.arange(40))
    shutil.rmtree(tmp_path / "toy")
    with pytest.raises(FileNotFoundError, match="`data.repo_id` .* is incomplete"):
        take(config_of(tmp_path, lerobot_data()), 1)


def test_the_default_home_and_a_path_as_repo_id(tmp_path, home, monkeypatch):
    monkeypatch.delenv("HF_LEROBOT_HOME")
    monkeypatch.setenv("HF_HOME", str(tmp_path))
    (tmp_path / "lerobot").symlink_to(home)
    for repo_id in ("lab/toy", str(home / "lab/toy")):
        assert_steps(take(config_of(tmp_path, lerobot_data(repo_id=repo_id)), 1), np.arange(8))


def test_a_users_transform_gets_what_lerobot_gives(tmp_path):
    seen = seen_first(tmp_path, repo_id="lab/pictures")
    assert len(seen) == COUNT
    for step, sample in seen.items():
        expected = {key: np.asarray(values[step]) for key, values in STEPS.items()}
        for camera in ("observation.images.front", "observation.images.wrist"):
            expected[camera] = np.float32(expected[camera]).transpose(2, 0, 1) / np.float32(255)
        expected["observation.pose"] = np.float32(expected["observation.pose"])
        expected |= {"action": CHUNKS[step], "action_is_pad": AHEAD[step] > LAST[step]}
        assert sample.pop("task") == sample.pop("prompt") == TASKS[expected["task_index"]]
        assert_same(sample, expected)
        assert {k: x.dtype for k, x in sample.items()} == {k: x.dtype for k, x in expected.items()}


@pytest.mark.parametrize("place", ["lab/odd", "odd"], ids=["disk", "hub"])
def test_text_lists_of_one_and_features_with_our_own_names(place, tmp_path, hub, monkeypatch):
    more = {"task_id": np.int32, "mask": np.uint8, "grip": np.float64}
    episodes = [e | {k: dtype(e["index"] + 7) for k, dtype in more.items()} for e in EPISODES]
    episodes = [e | {"grip": e["grip"][:, None]} for e in episodes]
    folder = write_dataset(tmp_path / place, episodes, "v2.1", "image")
    for path in folder.glob("data/*/*.parquet"):
        table = pq.read_table(path)
        pq.write_table(table.append_column("note", pa.array(["slow"] * len(table))), path)
    info = json.loads((folder / "meta/info.json").read_text())
    info["features"]["note"] = {"dtype": "string", "shape": [1]}
    (folder / "meta/info.json").write_text(json.dumps(info))
    monkeypatch.setenv("HF_LEROBOT_HOME", str(tmp_path))
    sample = seen_first(tmp_path, 1, repo_id="lab/odd", action_sequence_keys=("action", "grip"))[5]
    assert (sample["task_id"], sample["mask"], sample["note"]) == (12, 12, "slow")
    assert sample["task_id"].dtype == sample["mask"].dtype == np.int64
    assert sample["grip"].tolist() == [[12], [13], [13], [13], [13]]
    assert sample["task"] == TASKS[0]


def test_sound_video_logs_no_error_where_torchvision_has_turned_logging_on(tmp_path, caplog):
    folder = write_dataset(tmp_path / "av1", EPISODES[:2], "v2.1", "av1")
    level = av.logging.get_level()
    av.logging.set_level(av.logging.ERROR)
    try:
        take(config_of(tmp_path, lerobot_data(repo_id=str(folder))), 1)
    finally:
        av.logging.set_level(level)
    assert not [record for record in caplog.records if record.name.startswith("libav")]


@pytest.fixture
def loads(monkeypatch):
    """The options of each `load`."""
    calls, load = [], jaxtraj.load
    monkeypatch.setattr(jaxtraj, "load", lambda path, **o: calls.append(o) or load(path, **o))
    return calls


def test_frames_shrink_while_reading_to_the_same_picture(tmp_path, loads):
    rng = np.random.default_rng(0)
    episodes = stored_episodes(rng, lengths=[8])
    for camera, shape in (("front", (115, 200)), ("wrist", (70, 55))):
        episodes[0][f"observation.images.{camera}"] = rng.integers(
            256, size=(8, *shape, 3), dtype="u1"
        )
    folder = write_dataset(tmp_path / "noise", episodes, frames="image")
    config = config_of(tmp_path, lerobot_data(repo_id=str(folder)))
    shrunk = take(config, 1)
    assert len(loads[-1]["resize"]) == 2
    whole = take(config, 1, load_options={"resize": None})
    assert loads[-1]["resize"] is None
    for camera in ("base_0_rgb", "left_wrist_0_rgb"):
        assert np.abs(shrunk[camera] - whole[camera]).max() <= 1


def crop(sample):
    return sample | {
        "image": {name: frame[:SIDE, :SIDE] for name, frame in sample["image"].items()}
    }


@pytest.mark.parametrize("where", ["own transform", "subclass", "edited in the checkout"])
def test_frames_stay_whole_for_a_transform_that_crops(where, tmp_path, monkeypatch):
    stock = LiberoInputs.__call__
    cropping = {"__call__": lambda self, sample: crop(stock(self, sample))}
    steps = [LiberoInputs(PI0)]
    if where == "own transform":
        steps.append(crop)
    elif where == "subclass":
        steps = [type("LiberoInputs", (LiberoInputs,), cropping)(PI0)]
    else:
        monkeypatch.setattr(LiberoInputs, "__call__", cropping["__call__"])
    data = lerobot_data(repo_id="lab/pictures", data_transforms=group(*steps))
    found = take(config_of(tmp_path, data), 2)["base_0_rgb"]
    np.testing.assert_array_equal(found, STEPS["observation.images.front"][:16, :SIDE, :SIDE])


@pytest.mark.parametrize("cache", ["all", "low_dim"])
def test_edits_in_place_reach_no_other_sample(cache, tmp_path):
    def wipe(sample):
        kept = {key: np.copy(x) if key != "prompt" else x for key, x in sample.items()}
        for key in ("observation/image", "observation/state", "actions"):
            sample[key][...] = 0
        return kept

    data = lerobot_data()
    data["data_transforms"] = group(wipe, *data["data_transforms"].inputs)
    found = take(config_of(tmp_path, data), 12, load_options={"cache": cache})
    assert_steps(found, np.arange(96) % COUNT)


@pytest.mark.slow
@pytest.mark.parametrize("quantiles", [False, True])
def test_the_configs_statistics_apply_unless_skipped(quantiles, tmp_path):
    ones = np.ones(6)
    norm_stats = {"state": NormStats(mean=ones, std=2 * ones, q01=-4 * ones, q99=4 * ones)}
    config = config_of(tmp_path, lerobot_data(norm_stats=norm_stats, use_quantile_norm=quantiles))
    state = STEPS["observation.state"][:8]
    expected = state / 4 if quantiles else (state - 1) / 2
    np.testing.assert_allclose(take(config, 1)["state"], expected, atol=1e-5)
    np.testing.assert_array_equal(take(config, 1, skip_norm_stats=True)["state"], state)
    assert create_data_loader(config).data_config().norm_stats is norm_stats


@pytest.mark.slow
def test_batches_have_the_sharding_that_was_asked_for(tmp_path):
    mesh = jax.sharding.Mesh(np.reshape(jax.devices(), (4, 2)), ("batch", "fsdp"))
    rows = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec(("batch", "fsdp")))
    config = config_of(tmp_path, lerobot_data())
    for sharding in (rows, None):
        loader = create_data_loader(config, sharding=sharding, num_batches=3)
        assert len(list(loader)) == len(list(loader)) == 3
        observation, actions = next(iter(loader))
        for leaf in (actions, observation.state, observation.images["base_0_rgb"]):
            assert leaf.sharding.is_equivalent_to(rows, leaf.ndim) and leaf.dtype == np.float32
    halves = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec("fsdp"))
    create_data_loader(config_of(tmp_path, lerobot_data(), 6), sharding=halves)
    with pytest.raises(ValueError, match="`batch_size` is 5.*2 devices"):
        create_data_loader(config_of(tmp_path, lerobot_data(), 5), sharding=halves)


def test_the_debug_configs_get_openpis_fake_samples(tmp_path):
    model = configs.get_config("debug").model if CHECKOUT else None
    config = config_of(tmp_path, {"repo_id": "fake"}, model=model)
    _, actions = next(iter(create_data_loader(config, num_batches=1)))
    fake = sys.modules["openpi.training.data_loader"].FakeDataset(config.model, 8)
    np.testing.assert_array_equal(actions[3], np.float32(fake[3]["actions"]))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("saved", "resume", "first"),
    [
        (["2", "9", "12.orbax-checkpoint-tmp-0"], True, 10),
        (["9"], False, 0),
        (["0"], True, 0),
        ([], True, 0),
    ],
)
def test_a_resumed_run_goes_on_after_the_latest_checkpoint(saved, resume, first, tmp_path):
    whole = take(config_of(tmp_path, lerobot_data()), 12, shuffle=True)
    steps = marks(whole["base_0_rgb"])
    assert sorted(steps[:COUNT]) == list(range(COUNT)) != steps[:COUNT].tolist()
    config = config_of(tmp_path, lerobot_data(), resume=resume)
    for name in saved:
        (config.checkpoint_dir / name).mkdir(parents=True)
    assert_steps(take(config, 2, shuffle=True), steps[8 * first : 8 * first + 16])
    assert_steps(take(config, 1, shuffle=True, start=3), steps[24:32])


def test_the_seed_picks_the_order(tmp_path):
    runs = [take(config_of(tmp_path, lerobot_data(), seed=n), 1, shuffle=True) for n in (1, 2)]
    assert not np.array_equal(runs[0]["state"], runs[1]["state"])


@pytest.mark.slow
def test_two_hosts_resume_with_their_own_rows_of_the_same_batches(tmp_path):
    config = config_of(tmp_path, lerobot_data(), resume=True)
    (config.checkpoint_dir / "4").mkdir(parents=True)
    reports = run_two_hosts(openpi_configs.__file__, tmp_path)
    found = np.concatenate([report["actions"] for report in reports], axis=1)
    expected = take(config, 2, shuffle=True, start=5)["actions"]
    np.testing.assert_array_equal(found.reshape(expected.shape), expected)
    assert [report["seen"] for report in reports] == [8, 8]


def repack(**changes):
    return {"repack_transforms": group(transforms.RepackTransform(REPACK | changes))}


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"repo_id": None}, "`data.repo_id` is None"),
        ({"repo_id": "toy"}, "`data.repo_id` is 'toy'.*ORG/NAME"),
        ({"repo_id": "lab/typo"}, "`data.repo_id` is 'lab/typo'.*HF_LEROBOT_HOME"),
        ({"norm_stats": None}, "`data.norm_stats`.*jaxtraj.openpi norm-stats toy"),
        ({"action_sequence_keys": ("actions",)}, "`data.action_sequence_keys`.*It has .*'action'"),
        ({"action_sequence_keys": "action"}, "`data.action_sequence_keys` must be a tuple"),
        ({"prompt_from_task": False}, "takes 'prompt'.*`data.prompt_from_task`"),
        (repack(actions="act"), "`data.repack_transforms` takes 'act'.*'observation.state'"),
        ({"repack_transforms": group()}, "LiberoInputs in `data.data_transforms`"),
        (
            {"norm_stats": {"state": NormStats(mean=np.ones(2), std=np.ones(2))}},
            "`data.norm_stats`",
        ),
        ({"model_transforms": group(transforms.PadStatesAndActions(3))}, "`model.action_dim` is 3"),
        ({"data_transforms": group(lambda sample: None)}, "`data.data_transforms` returned None"),
        ({"data_transforms": group(), "model_transforms": group()}, "no 'image'.*data_transforms"),
    ],
)
def test_a_wrong_config_names_its_field(changes, said, tmp_path, hub):
    with pytest.raises((ValueError, TypeError, FileNotFoundError), match=said):
        create_data_loader(config_of(tmp_path, lerobot_data(**changes)))


@pytest.mark.parametrize(
    ("batch_size", "options", "said"),
    [
        (48, {}, "`batch_size` is 48.*only 46 steps"),
        (12, {}, "`batch_size` is 12.*8 devices"),
        (0, {}, "`batch_size` must be at least 1"),
        (8, {"start": -1}, "`start`"),
        (8, {"batch_options": {"on_error": "mask"}}, "on_error='mask'.*zeros"),
        (8, {"batch_options": {"remainder": "pad"}}, "remainder='pad'"),
        (8, {"batch_options": {"device": "all"}}, "`sharding`"),
        (8, {"load_options": {"keys": "action"}}, "`data.repack_transforms`"),
    ],
)
def test_wrong_arguments(batch_size, options, said, tmp_path):
    with pytest.raises(ValueError, match=said):
        create_data_loader(config_of(tmp_path, lerobot_data(), batch_size), **options)


def test_edits_reach_the_batches(tmp_path):
    (tmp_path / "edits.jsonl").write_text(
        '{"episode": "episode_000000", "drop": true}\n'
        '{"episode": "episode_000001", "keep": [[2, 7]], "task": "wave"}\n'
        '{"episode": "episode_000002", "steps": [0, 3], "valid": false}\n'
    )
    options = {"edits": tmp_path / "edits.jsonl"}
    found = take(config_of(tmp_path, lerobot_data()), 1, load_options=options)
    np.testing.assert_array_equal(marks(found["base_0_rgb"]), np.r_[9:14, 22:25])
    assert found["prompt"].tolist()[:5] == ["wave"] * 5
    # The segment's last chunk repeats its own last action.
    np.testing.assert_array_equal(found["actions"][4], DELTAS[13, [0] * HORIZON])


def test_the_call_that_the_refusal_of_masking_offers(tmp_path, home):
    folder = shutil.copytree(home / "lab/pictures", tmp_path / "damaged")
    path = folder / "data/chunk-000/episode_000001.parquet"
    table = pq.read_table(path)
    junk = pa.array([{"bytes": b"junk", "path": "frame.png"}] * len(table))
    pq.write_table(table.set_column(0, table.column_names[0], junk), path)
    config = config_of(tmp_path, lerobot_data(repo_id=str(folder)))
    with pytest.warns(UserWarning, match="episode_000001"):
        found = take(config, 2, load_options={"on_error": "skip", "cache": "disk"})
    assert_steps(found, np.r_[:7, 19:28])


@pytest.mark.slow
def test_openpi_is_imported_only_when_called(tmp_path):
    code = """
import sys, jaxtraj.openpi
assert not {"openpi", "torch", "tensorflow"} & set(sys.modules)
sys.modules["openpi"], sys.stderr = None, sys.stdout
from jaxtraj.openpi.__main__ import main
assert main(["norm-stats", "toy"]) == 1
"""
    assert "needs openpi" in run_script(tmp_path, code)
    with pytest.raises(TypeError, match="TrainConfig.*get_config"):
        create_data_loader("pi05_libero")


def test_every_argument_is_described():
    for name in inspect.signature(create_data_loader).parameters:
        assert f"    {name}: " in create_data_loader.__doc__


def needs_the_stored_size(sample):
    assert sample["observation/image"].shape == (3, 64, 64)
    return sample


@pytest.mark.parametrize("first", ["repack", "own transform"])
def test_statistics_count_padded_actions_and_need_no_video(first, tmp_path, home, monkeypatch):
    shutil.copytree(home / "lab", tmp_path / "lab", ignore=shutil.ignore_patterns("videos"))
    monkeypatch.setenv("HF_LEROBOT_HOME", str(tmp_path))
    data = lerobot_data(norm_stats=None)
    if first == "own transform":
        steps = [dict, *data["repack_transforms"].inputs, needs_the_stored_size]
        data["repack_transforms"] = group(*steps)
    found = norm_stats(config_of(tmp_path, data), monkeypatch)
    # The last 6 steps make no whole batch.
    assert_stats(found["state"], STEPS["observation.state"][:40])
    assert_stats(found["actions"], DELTAS[:40])


def test_statistics_from_the_hub_download_no_video(tmp_path, hub, monkeypatch):
    write_dataset(tmp_path / "far", EPISODES)
    found = norm_stats(config_of(tmp_path, lerobot_data(repo_id="lab/far"), 2), monkeypatch)
    assert_stats(found["actions"], DELTAS)
    # Any load looks at the header of each camera's first file.
    videos = [name for name in hub.bytes_by_file() if name.endswith(".mp4")]
    assert all(name.endswith("chunk-000/file-000.mp4") for name in videos)


def test_a_state_that_is_made_from_pixels_gets_the_real_ones(tmp_path, monkeypatch, capsys):
    def brightness(sample):
        return sample | {"state": sample["image"]["base_0_rgb"].mean(axis=(0, 1))}

    data = lerobot_data(
        repo_id="lab/pictures", data_transforms=group(LiberoInputs(PI0), brightness)
    )
    found = norm_stats(config_of(tmp_path, data, 2), monkeypatch)
    expected = STEPS["observation.images.front"].mean(axis=(1, 2))
    np.testing.assert_allclose(found["state"]["mean"], expected.mean(0), rtol=1e-6)
    assert "frames are decoded" in capsys.readouterr().out


def test_max_frames_and_load_options(tmp_path, monkeypatch, capsys):
    config = config_of(tmp_path, lerobot_data(), 1)
    found = norm_stats(config, monkeypatch, "--load-options", '{"limit": 2}')
    assert_stats(found["actions"], DELTAS[:19])
    found = norm_stats(config, monkeypatch, "--max-frames", "20")
    assert "from 20 samples" in capsys.readouterr().out
    drawn = jaxtraj.Sampler(jaxtraj.StepSource(jaxtraj.from_steps(STEPS, [COUNT]))).indices(0, 20)
    assert_stats(found["actions"], DELTAS[drawn])


@pytest.mark.slow
def test_the_command_uses_every_core_for_the_same_statistics(tmp_path):
    code = """
import os, sys
from openpi_configs import *
from jaxtraj.openpi import _norm_stats, _processes

def note_the_process(sample):
    open(f"{sys.argv[1]}/{os.getpid()}.pid", "w").close()
    return sample

_norm_stats._BLOCK_RECORDS, _processes.default_threads = 3, lambda: 2
data = lerobot_data()
data["data_transforms"] = group(*data["data_transforms"].inputs, note_the_process)
configs._CONFIGS_DICT[sys.argv[1]] = config_of(sys.argv[1], data, 2)
from jaxtraj.openpi.__main__ import main
assert main(["norm-stats", sys.argv[1]]) == 0
"""
    run_script(tmp_path, code, tmp_path, timeout=400)
    found = json.loads((tmp_path / "assets/toy/lab/toy/norm_stats.json").read_text())
    assert_stats(found["norm_stats"]["actions"], DELTAS)
    assert len(list(tmp_path.glob("*.pid"))) > 1 or sys.platform != "linux"


def test_the_command_says_what_is_wrong(tmp_path, monkeypatch, capsys):
    def spoil(sample):
        return sample | {"state": np.where(sample["state"] > 2, np.nan, sample["state"])}

    data = lerobot_data(data_transforms=group(LiberoInputs(PI0), spoil, spell))
    monkeypatch.setitem(configs._CONFIGS_DICT, "toy", config_of(tmp_path, data))
    assert main(["norm-stats", "toy"]) == main(["norm-stats", "typo"]) == 1
    said = capsys.readouterr().err
    assert "'state' is NaN" in said and "'typo'" in said
    assert not list(tmp_path.rglob("norm_stats.json"))
