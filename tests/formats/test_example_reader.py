"""The reader that the manual gives as its example, on files that this module writes."""

import json
import pickle
import re

import numpy as np
import pytest
from helpers import CACHE_MODES, ROOT, assert_same, load

import jaxtraj
from jaxtraj._load import discover

PAGE = (ROOT / "docs/architecture.md").read_text("utf-8")
[SOURCE] = re.findall(r"^```python\n(.*?)^```", PAGE, re.DOTALL | re.MULTILINE)
KEYS = {"obs/camera": ["uint8", [48, 64, 3]], "action": ["float32", [7]]}


@pytest.fixture(autouse=True)
def reader(monkeypatch):
    names = {"__name__": "manual"}
    exec(SOURCE, names)
    monkeypatch.setattr(discover, "READERS", (names["RobologReader"], *discover.READERS))
    return names["RobologReader"]


def write(path, keys=KEYS):
    random, episodes, records, data = np.random.default_rng(0), [], [], b""
    for steps in (5, 3, 8):
        episode, offsets = {}, {}
        for key, (dtype, shape) in keys.items():
            episode[key] = random.integers(0, 256, (steps, *shape)).astype(dtype)
            offsets[key] = len(data)
            data += episode[key].tobytes()
        episodes.append(episode)
        records.append({"steps": steps, "success": steps > 4, "task": "lift", "offsets": offsets})
    header = json.dumps({"fps": 30, "keys": keys, "episodes": records}).encode()
    path.write_bytes(b"ROBOLOG1" + len(header).to_bytes(4, "little") + header + data)
    return episodes


def assert_episodes(found, expected):
    for own, written in zip(found, expected, strict=True):
        assert_same(own, written)


def test_it_has_under_80_lines():
    assert len(SOURCE.splitlines()) < 80


@pytest.mark.parametrize("cache", CACHE_MODES)
def test_every_cache_mode_gives_what_was_written(tmp_path, cache):
    written = write(tmp_path / "a.log")
    episodes = load(tmp_path / "a.log", cache=cache)
    assert_episodes(episodes, written)
    assert_episodes(pickle.loads(pickle.dumps(load(tmp_path, cache="low_dim"))), written)
    assert (episodes.cache, episodes.info["format"], episodes.info["fps"]) == (cache, "robolog", 30)
    assert [meta["success"] for meta in episodes.meta] == [True, False, True]


@pytest.mark.parametrize("cache", CACHE_MODES)
def test_an_index_spares_the_reader(tmp_path, reader, monkeypatch, cache):
    written = write(tmp_path / "a.log")
    assert_episodes(load(tmp_path / "a.log", cache=cache, index=tmp_path / "index"), written)
    monkeypatch.setattr(reader, "listing", lambda self: pytest.fail("It was listed again."))
    assert_episodes(load(tmp_path / "a.log", cache=cache, index=tmp_path / "index"), written)


def test_the_shared_arguments_work_unaided(tmp_path):
    written = write(tmp_path / "a.log")
    episodes = load(tmp_path, success_only=True, rename={"command": "action"}, keys="command")
    assert_episodes(episodes, [{"command": written[n]["action"]} for n in (0, 2)])


def test_a_cut_file_costs_only_the_key_that_it_cuts(tmp_path):
    path = tmp_path / "a.log"
    written = write(path)
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(jaxtraj.FormatError, match="episode_2.*'action'.*ends before it"):
        load(path)
    assert len(load(path, keys="obs")) == 3
    with pytest.warns(UserWarning, match="Skipped 1"):
        assert_episodes(load(path, on_error="skip"), written[:2])


def test_a_header_that_is_not_understood_names_its_file(tmp_path):
    write(tmp_path / "a.log", {"action": ["complex64", [2]]})
    with pytest.raises(jaxtraj.FormatError, match=r"a\.log.*header is damaged"):
        load(tmp_path / "a.log")
