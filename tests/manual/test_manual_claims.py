"""What the manual says without an example that shows it: its commands and "never"s."""

import re
import shlex
import sys

import numpy as np
import psutil
import pytest
from helpers import CACHE_MODES, ROOT, as_a_clone, flat, load
from samples import write_sample

import jaxtraj
from jaxtraj.__main__ import main
from jaxtraj._cli.main import _parser

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
OPTIONAL = {
    "images": {"imagecodecs", "PIL", "simplejpeg", "cykooz"},
    "video": {"av"},
    "arrow": {"pyarrow"},
    "crc": {"google_crc32c"},
    "zarr": {"zarr", "numcodecs"},
    "others": {"matplotlib", "fsspec", "huggingface_hub", "torch", "tensorflow"},
}


def commands_in(page):
    blocks = re.findall(r"^```sh\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)
    lines = "".join(blocks).replace("\\\n", "").replace("$SLURM_ARRAY_TASK_ID", "0").splitlines()
    commands = [shlex.split(line, comments=True) for line in lines if line.startswith("jaxtraj ")]
    # Brackets mark a synopsis.
    return [words[1:] for words in commands if not any(word[0] == "[" for word in words)]


@pytest.mark.parametrize("page", list(filter(commands_in, PAGES)), ids=lambda page: page.name)
def test_commands_have_only_options_that_exist(page):
    for arguments in commands_in(page):
        assert _parser(arguments).parse_args(arguments).run


def commands_on_shipped_data(page):
    shipped = ("examples/data/", "tests/recordings/")
    return [words for words in commands_in(page) if any(w.startswith(shipped) for w in words)]


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", list(filter(commands_on_shipped_data, PAGES)), ids=lambda page: page.name
)
def test_commands_on_shipped_data_run_in_a_clone(page, tmp_path, monkeypatch):
    monkeypatch.chdir(as_a_clone(tmp_path))
    for words in commands_on_shipped_data(page):
        assert main(words) == 0, words


@pytest.mark.parametrize(
    ("align", "obs", "action", "next_obs"),
    [
        ("drop_last_action", [0, 1, 2], [0, 1, 2], [1, 2, 3]),
        ("drop_first_action", [0, 1, 2], [1, 2, 3], [1, 2, 3]),
    ],
)
def test_align_pairs_rows_as_its_picture_does(align, obs, action, next_obs, tmp_path):
    rows = np.arange(4.0)[:, None]
    np.savez(tmp_path / "four.npz", obs=rows, action=rows, reward=rows[:, 0])
    [episode] = load(tmp_path / "four.npz", align=align, keys=["*", "next_obs"])
    found = {path: values.ravel().tolist() for path, values in episode.items()}
    assert found == {"obs": obs, "action": action, "reward": action, "next_obs": next_obs}


@pytest.mark.parametrize(
    ("name", "installed"),
    [
        ("maniskill.h5", []),
        ("robomimic.hdf5", []),
        ("aloha_compressed", ["images"]),
        ("lerobot_dataset", ["images", "video", "arrow"]),
        ("rlds_dataset", ["images", "crc"]),
        ("minari_parquet", ["images", "arrow"]),
        ("replay_buffer.zarr", ["zarr", "crc"]),
    ],
)
def test_a_format_needs_only_its_own_extra(name, installed, tmp_path, monkeypatch):
    sample = write_sample(name, tmp_path)
    absent = set().union(*(modules for key, modules in OPTIONAL.items() if key not in installed))
    for module in absent | {module for module in sys.modules if module.split(".")[0] in absent}:
        monkeypatch.setitem(sys.modules, module, None)
    assert flat(load(sample.path)[0]).keys() == sample.episodes[0].keys()


@pytest.mark.parametrize("cache", CACHE_MODES)
@pytest.mark.parametrize("name", ["maniskill.h5", "lerobot_dataset", "rlds_dataset"])
def test_only_what_is_chosen_is_decoded_and_no_file_stays_open(name, cache, tmp_path, before_reads):
    sample = write_sample(name, tmp_path)
    large = [path for path, values in sample.episodes[0].items() if values[0].nbytes >= 4096]
    decoded = set()
    before_reads(lambda array, rows: decoded.update([array.key] * array.is_large))
    source = jaxtraj.StepSource(load(sample.path, keys=["action", large[0]], cache=cache))
    source.take([0, 3])
    assert len(large) > 1 and decoded == {large[0]}
    assert [file for file in psutil.Process().open_files() if str(tmp_path) in file.path] == []


@pytest.mark.parametrize("cache", CACHE_MODES)
def test_writing_into_what_one_gets_never_changes_the_dataset(cache, tmp_path):
    sample = write_sample("maniskill.h5", tmp_path)
    episodes = load(sample.path, cache=cache)
    source = jaxtraj.StepSource(episodes)
    batch = next(iter(jaxtraj.batches(source, 2, shuffle=False)))
    for tree in (episodes[0], episodes.steps(), source[0], source.take([0, 1]), batch):
        for values in flat(tree).values():
            if values.flags.writeable:
                values[...] = 1
    for path, values in flat(episodes[0]).items():
        assert np.array_equal(values, sample.episodes[0][path]), path


def test_episodes_are_chosen_by_split_then_success_then_where_then_limit(tmp_path):
    with jaxtraj.Writer(tmp_path / "runs") as writer:
        for number in range(16):
            meta = {"splits": ["val" if number % 2 else "train"], "success": number % 4 == 3}
            writer.add({"action": np.full((2, 1), number)}, meta)
    asked = []

    def is_late(meta):
        asked.append(meta["id"])
        return meta["id"] > 4

    chosen = load(tmp_path / "runs", split="val", success_only=True, where=is_late, limit=2)
    assert [meta["id"] for meta in chosen.meta] == [7, 11]
    assert set(asked) <= {3, 7, 11, 15}
