"""openpi's loader and statistics on DROID's RLDS, against what was written."""

import collections
import json
import shutil

import numpy as np
import pytest
from builders.open_x_layouts import INSTRUCTIONS, LENGTHS, droid_episode, features_of, numbers
from openpi_configs import (
    DROID_REPACK,
    HORIZON,
    assert_stats,
    config_of,
    droid_data,
    group,
    norm_stats,
    rlds,
    take,
    transforms,
)
from samples.rlds import write_dataset

from jaxtraj.openpi import create_data_loader

RANGES = {0: [[0, 12]], 1: [[2, 9], [20, 99]], 3: [[0, 19]]}
# Episode 3 failed, and the file does not list episodes 2 and 4.
KEPT = [(0, t) for t in range(12)] + [(1, t) for t in (*range(2, 9), *range(20, 30))]
SUCCESSFUL = [(n, t) for n, length in enumerate(LENGTHS) if n != 3 for t in range(length)]


def made(seed):
    rng = np.random.default_rng(seed)
    return [
        droid_episode(rng, length, number)
        | {"steps/action_dict/joint_velocity": numbers(rng, length, 7, np.float64)}
        for number, length in enumerate(LENGTHS)
    ]


DROID, OTHER = made(0), made(1)


def name_of(episode):
    fields = ("recording_folderpath", "file_path")
    return "--".join(episode[f"episode_metadata/{field}"] for field in fields)


def chunk(episode, step, joints="joint_position"):
    rows = np.hstack([episode[f"steps/action_dict/{key}"] for key in (joints, "gripper_position")])
    return rows[np.minimum(step + np.arange(HORIZON), len(rows) - 1)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rlds")
    splits = {"train": [DROID[:2], DROID[2:]], "val": [OTHER[:1]]}
    write_dataset(folder / "droid", features_of(DROID[0]), splits)
    write_dataset(folder / "other", features_of(DROID[0]), {"train": [OTHER[:2]]}, "2.0.0")
    (folder / "ranges.json").write_text(json.dumps({name_of(DROID[n]): RANGES[n] for n in RANGES}))
    return folder


def filtered(path):
    return [rlds.RLDSDataset("droid", "1.0.0", 1.0, str(path))]


def mixture():
    return [rlds.RLDSDataset("droid", "1.0.0", 0.25), rlds.RLDSDataset("other", "2.0.0", 0.75)]


@pytest.mark.parametrize("space", ["JOINT_POSITION", "JOINT_VELOCITY", None])
def test_a_sample_is_what_openpis_reader_gives(space, folder):
    seen = []
    repack = group(lambda x: seen.append(x) or x, transforms.RepackTransform(DROID_REPACK))
    space = space and rlds.DroidActionSpace[space]
    take(config_of(folder, droid_data(folder, action_space=space, repack_transforms=repack)), 7)
    ids = {f"{name_of(DROID[n])}--{step}".encode(): (DROID[n], step) for n, step in SUCCESSFUL}
    assert {sample["step_id"] for sample in seen} == set(ids)
    for sample in seen:
        episode, step = ids[sample["step_id"]]
        assert set(sample) == {"actions", "observation", "prompt", "step_id"}
        joints = space.name.lower() if space else "joint_velocity"
        np.testing.assert_array_equal(sample["actions"], chunk(episode, step, joints), strict=True)
        stored = {key.split("/")[-1]: x[step] for key, x in episode.items() if "observation" in key}
        stored["wrist_image"] = stored["wrist_image_left"]
        *others, image = sorted(sample["observation"], key="image".__eq__)
        assert sorted(others) == ["gripper_position", "joint_position", "wrist_image"]
        for key in others:
            np.testing.assert_array_equal(sample["observation"][key], stored[key], strict=True)
        exterior = [stored[f"exterior_image_{n}_left"] for n in (1, 2)]
        assert any(np.array_equal(sample["observation"][image], frame) for frame in exterior)
        assert sample["prompt"].decode() in [episode[f"steps/{key}"][step] for key in INSTRUCTIONS]


@pytest.mark.parametrize("place", ["disk", "bucket"])
def test_the_filter_file_chooses_the_steps(place, folder, tmp_path, monkeypatch):
    path = folder / "ranges.json"
    if place == "bucket":  # It is in openpi's cache, so nothing is fetched.
        monkeypatch.setenv("OPENPI_DATA_HOME", str(tmp_path))
        (tmp_path / "lab").mkdir()
        shutil.copy(path, tmp_path / "lab")
        path = "gs://lab/ranges.json"
    found = take(config_of(folder, droid_data(folder, datasets=filtered(path))), 8)
    expected = [chunk(DROID[n], step) for n, step in KEPT * 3]
    np.testing.assert_array_equal(found["actions"], expected[:64])


@pytest.mark.slow
def test_cameras_and_instructions_are_drawn_evenly_and_again_on_a_resume(folder):
    config = config_of(folder, droid_data(folder), 80)
    options = {"shuffle": True, "load_options": {"where": lambda meta: meta["length"] == 12}}
    found = take(config, 15, **options)
    first_camera = DROID[0]["steps/observation/exterior_image_1_left"][:, 0, 0].tolist()
    is_first = [colour in first_camera for colour in found["base_0_rgb"][:, 24, 24].tolist()]
    counts = collections.Counter(zip(is_first, found["prompt"]))
    assert len(counts) == 6 and all(150 < count < 250 for count in counts.values())
    for key, values in take(config, 1, start=14, **options).items():
        np.testing.assert_array_equal(values, found[key][-80:])


@pytest.mark.slow
def test_datasets_get_their_weights(folder, tmp_path):
    config = config_of(folder, droid_data(folder, datasets=mixture()))
    for _ in range(2):  # Each dataset has an index of its own, or one would warn.
        found = take(config, 10, shuffle=True, load_options={"index": tmp_path / "index"})
    own = [chunk(DROID[n], step).tolist() for n, step in SUCCESSFUL]
    assert sum(actions in own for actions in found["actions"].tolist()) == 20


@pytest.mark.slow
def test_a_url_is_streamed(folder, server, cache_folder):
    server.folder = folder
    data = droid_data(server.endpoint)
    found = take(config_of(folder, data), 2, shuffle=True, batch_options={"pool": 2})
    local = take(config_of(folder, droid_data(folder)), 2, shuffle=True, batch_options={"pool": 2})
    for key in local:
        np.testing.assert_array_equal(found[key], local[key])
    assert not [path for path in cache_folder.rglob("*") if "tfrecord" in path.name]


@pytest.mark.slow
def test_statistics(folder, tmp_path, monkeypatch):
    data = droid_data(folder, datasets=filtered(folder / "ranges.json"))
    found = norm_stats(config_of(tmp_path, data), monkeypatch)
    assert_stats(found["actions"], np.array([chunk(DROID[n], step) for n, step in KEPT]))

    found = norm_stats(config_of(tmp_path, droid_data(folder, datasets=mixture())), monkeypatch)
    first = np.mean([chunk(DROID[n], step) for n, step in SUCCESSFUL], axis=(0, 1))
    second = np.mean([chunk(OTHER[n], step) for n, step in SUCCESSFUL if n < 2], axis=(0, 1))
    np.testing.assert_allclose(found["actions"]["mean"], first / 4 + second * 3 / 4, atol=1e-3)


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"action_space": "position"}, "`data.action_space`"),
        ({"datasets": ()}, "`data.datasets`.*add up to 1"),
        ({"datasets": mixture()[:1]}, r"`data.datasets` has the weights \[0.25\]"),
        ({"datasets": [rlds.RLDSDataset("droid", "1.0.1", 1)]}, "`data.rlds_data_dir`.*1.0.1"),
        ({"datasets": filtered("absent.json")}, r"`data.datasets\[0\].filter_dict_path`"),
    ],
)
def test_a_wrong_config_names_its_field(changes, said, folder):
    with pytest.raises((ValueError, FileNotFoundError), match=said):
        create_data_loader(config_of(folder, droid_data(folder, **changes)))


def test_a_task_that_no_prompt_would_show_is_refused(folder, tmp_path):
    (tmp_path / "edits.jsonl").write_text('{"episode": "any", "task": "wave"}')
    options = {"edits": tmp_path / "edits.jsonl"}
    with pytest.raises(ValueError, match="`edits` gives tasks"):
        create_data_loader(config_of(folder, droid_data(folder)), load_options=options)


@pytest.mark.parametrize(
    ("text", "said"),
    [("{", "as JSON"), ('{"a": [0, 5]}', "start, stop"), ('{"a": [[0, 5]]}', "keeps no step")],
)
def test_a_wrong_filter_file(text, said, folder, tmp_path):
    (tmp_path / "ranges.json").write_text(text)
    data = droid_data(folder, datasets=filtered(tmp_path / "ranges.json"))
    with pytest.raises(ValueError, match=f"filter_dict_path`.*{said}"):
        create_data_loader(config_of(folder, data))
