"""What every format must do, in every cache mode. The datasets come from `samples`."""

import pickle
import warnings

import numpy as np
import pytest
from helpers import CACHE_MODES, assert_same, flat, load, naive_windows, stack
from samples import write_sample, writers

import jaxtraj
from jaxtraj._formats import READERS

OFFSETS = {"obs": [-1, 0], "action": range(5)}


@pytest.fixture(scope="module", params=sorted(writers(with_options=True)))
def sample(request, tmp_path_factory):
    return write_sample(request.param, tmp_path_factory.mktemp("dätä [1] .h5"))


def load_sample(sample, **arguments):
    return load(sample.path, options=sample.options, **arguments)


def is_large(values):
    return values[0].nbytes >= 4096


def test_every_format_has_a_sample(tmp_path):
    formats = {write_sample(name, tmp_path).format for name in writers(with_options=True)}
    assert formats == {reader.format for reader in READERS}


@pytest.mark.parametrize("cache", CACHE_MODES)
def test_episodes_and_windows_hold_what_was_written(sample, cache):
    episodes = load_sample(sample, cache=cache)
    assert (episodes.cache, episodes.info["format"]) == (cache, sample.format)
    assert len(episodes) == len(sample.episodes)
    for found, expected in zip(episodes, sample.episodes):
        assert_same(found, expected, sample.atol)

    # Even a lossy codec gives the very same pixels in every mode.
    records = naive_windows(load_sample(sample, cache="all"), OFFSETS, {"action": "zero"})
    source = jaxtraj.WindowSource(episodes, OFFSETS, pad={"action": "zero"})
    indices = np.random.default_rng(0).integers(0, len(records), 48)
    expected = stack([records[index] for index in indices])
    assert_same(source.take(indices), expected)
    assert_same(pickle.loads(pickle.dumps(source)).take(indices), expected)


def test_repr_is_the_same_in_every_mode_and_pickles_carry_no_large_leaf(sample):
    large = sum(v.nbytes for e in sample.episodes for v in e.values() if is_large(v))
    sources = [jaxtraj.StepSource(load_sample(sample, cache=cache)) for cache in CACHE_MODES]
    assert len(set(map(repr, sources))) == 1
    for source in sources:
        assert len(pickle.dumps(source)) < large / 3


def test_meta_and_info_have_the_standard_keys(sample):
    episodes = load_sample(sample)
    assert {"format", "env_id", "fps", "splits", "skipped"} <= episodes.info.keys()
    for number, (meta, expected) in enumerate(zip(episodes.meta, sample.episodes)):
        assert list(meta)[:8] == [
            "id",
            "name",
            "file",
            "length",
            "success",
            "task",
            "seed",
            "splits",
        ]
        assert (meta["id"], meta["length"]) == (number, len(expected["action"]))
        assert meta["task"] is None or meta["task"] in episodes.tasks
        assert set(meta["splits"]) <= set(episodes.info["splits"])


@pytest.mark.parametrize("cache", ["all", "low_dim", "disk"])
def test_a_selection_gives_its_part_of_the_whole(sample, cache):
    load_sample(sample, cache=cache, limit=2)  # A cache of other episodes must not be taken.
    large = next(path for path, values in sample.episodes[0].items() if is_large(values))
    keys = [large, "action", "episode_id", "step_id"]
    episodes = load_sample(sample, keys=keys, where=lambda m: m["id"] % 2, limit=2, cache=cache)
    assert [meta["id"] for meta in episodes.meta] == [1, 3]
    for found, number in zip(episodes, [1, 3]):
        whole = sample.episodes[number]
        steps = np.arange(len(whole["action"]), dtype=np.int32)
        counters = {"step_id": steps, "episode_id": np.full_like(steps, number)}
        assert_same(found, {large: whole[large], "action": whole["action"]} | counters, sample.atol)


@pytest.mark.parametrize("cache", ["all", "none"])
def test_next_obs_and_goal_obs(sample, cache):
    if sample.next_obs is None:
        with pytest.raises(ValueError, match="align="):
            load_sample(sample, keys=["*", "next_obs"], cache=cache)
    else:
        episodes = load_sample(sample, keys=["next_obs"], cache=cache)
        for found, expected in zip(episodes, sample.next_obs):
            assert_same(found, expected, sample.atol)
    episodes = load_sample(sample, keys=["goal_obs"], cache=cache)
    for found, latest in zip(episodes, sample.next_obs or sample.episodes):
        goals = {
            "goal_" + path.removeprefix("next_"): np.broadcast_to(values[-1], values.shape)
            for path, values in latest.items()
            if path.split("/")[0] in ("obs", "next_obs")
        }
        assert_same(found, goals, sample.atol)


ENDINGS = {"reward", "done", "terminated", "truncated", "success", "is_last", "is_terminal"}


@pytest.mark.parametrize("align", ["drop_last_action", "drop_first_action"])
def test_align_gives_one_step_less_and_a_terminal_observation(sample, align):
    try:
        episodes = load_sample(sample, keys=["*", "next_obs"], align=align, cache="low_dim")
    except ValueError as error:
        refusal = str(error)
    else:
        kept = slice(None, -1) if align == "drop_last_action" else slice(1, None)
        for found, whole in zip(episodes, sample.episodes, strict=True):
            expected = {path: values[kept].copy() for path, values in whole.items()}
            if align == "drop_first_action" and "is_first" in whole:
                expected["is_first"][0] |= whole["is_first"][0]
            for path in whole.keys() & ENDINGS if align == "drop_last_action" else ():
                if not expected[path][-1 if path != "reward" else ...].any():
                    expected[path][-1] = whole[path][-1]
            for path in [path for path in whole if path.split("/")[0] == "obs"]:
                expected |= {path: whole[path][:-1], f"next_{path}": whole[path][1:]}
            assert_same(found, expected, sample.atol)
        return
    assert sample.next_obs is not None and "terminal observation already" in refusal


def test_the_dataset_is_found_from_the_folder_above_and_left_untouched(sample):
    def listing():
        return {path: path.stat().st_mtime_ns for path in sample.path.parent.rglob("*")}

    before = listing()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        episodes = load(sample.path.parent, options=sample.options, cache="disk")
    assert_same(flat(episodes[-1]), sample.episodes[-1], sample.atol)
    assert listing() == before
