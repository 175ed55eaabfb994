"""`split` keeps the repeats and copies of an episode on one side."""

import pickle

import numpy as np
import pytest
from helpers import CACHE_MODES, load

import jaxtraj


def recordings(count, seed=0):
    """Of few lengths, and alike but for one value, which is anywhere."""
    rng = np.random.default_rng(seed)
    trees = []
    for number in range(count):
        length = int(rng.integers(5, 7))
        tree = {"obs/state": np.zeros((length, 2)), "action": np.arange(length * 1.0)}
        tree[rng.choice(list(tree))][rng.integers(1, length)] = 100 + number
        trees.append(tree)
    return trees


def takes(trees, numbers):
    """`take` tells which recording it is. Frames and times differ between copies."""
    rng = np.random.default_rng(0)
    copies = []
    for number in numbers:
        length = len(trees[number]["action"])
        frames = rng.integers(0, 255, (length, 4, 4, 3), np.uint8)
        copies.append(trees[number] | {"obs/image": frames, "time": rng.random(length)})
    meta = {"take": numbers, "scene": np.arange(len(numbers)) // 2}
    return jaxtraj.from_episodes(copies, meta=meta | {"task": [f"{n % 2}" for n in numbers]})


def sides(episodes, key="take", fraction=0.3, **options):
    return [[meta[key] for meta in side.meta] for side in episodes.split(fraction, **options)]


@pytest.mark.parametrize("seed", range(4))
def test_copies_are_split_as_if_by_had_named_them(seed, tmp_path):
    numbers = np.random.default_rng(seed).permutation([*range(30), 0, 0, 1, 2, 3, 4])
    takes(recordings(30, seed), numbers).save(tmp_path / "set")
    episodes = load(tmp_path / "set", cache=CACHE_MODES[seed])
    renamed = episodes.select({"x": "obs/state", "y": "action", "t": "time"})
    blind = jaxtraj.from_steps({"action": np.zeros(3)}, [3], meta={"take": [99]})
    for own in (episodes, episodes.trim(1), renamed, jaxtraj.concat([blind, episodes], pad=True)):
        for options in ({"seed": seed}, {"stratify": "task"}):
            naive = own.select(own.paths).derive("action", unique_rows, keys=[])
            assert sides(own, **options) == sides(naive, by="take", **options)
        for key in ("take", "scene")[: 1 + (len(own) == len(episodes))]:
            rest, held = sides(own, key, by="scene", seed=seed)
            assert rest and held and not set(rest) & set(held)


def unique_rows(episode, meta):
    return np.full(meta["length"], meta["id"])


def test_only_a_changed_split_is_a_correction_and_by_id_undoes_it():
    distinct = takes(recordings(20), np.arange(20))
    assert sides(distinct, "id") == sides(distinct, "id", by="id")
    assert not any("corrections" in side.info for side in distinct.split(0.3))
    twice = takes(recordings(10), np.arange(20) % 10)
    for side in twice.split(0.3):
        assert [entry["undo"] for entry in side.info["corrections"]] == ['by="id"']
    assert sides(twice, "id", by="id") == sides(distinct, "id")


@pytest.mark.parametrize("is_stored", [False, True])
def test_repeats_stay_together_whatever_was_done_to_them(is_stored, tmp_path):
    first = again = takes(recordings(12), np.arange(12))
    if is_stored:
        first.save(tmp_path / "set")
        first, again = load(tmp_path / "set"), load(tmp_path / "set")
    changed = again.trim(1).map({"*": np.negative}).with_meta(name=["other"] * 12)
    both = pickle.loads(pickle.dumps(jaxtraj.concat([first, changed[::-1]])))
    for own in (
        both,
        both.select("obs/image"),
        first[[*range(12), *range(12)]].select("obs/image"),
    ):
        assert [set(side) for side in sides(own)] == [set(side) for side in sides(first)]


def test_episodes_that_only_share_a_name_or_a_constant_are_not_copies():
    parts = [takes(recordings(20), np.arange(10) + first) for first in (0, 10)]
    idle = {"obs/state": np.zeros((40, 2)), "action": np.ones(40)}
    for episodes in (jaxtraj.concat(parts), jaxtraj.from_steps(idle, [2] * 20)):
        assert sides(episodes, "id") == sides(episodes, "id", by="id")
    placed = jaxtraj.from_steps(idle | {"obs/state": np.arange(40) // 2 % 10}, [2] * 20)
    held = sides(placed, "id")[1]
    assert len(held) == 6 and {(n + 10) % 20 for n in held} == set(held)


def test_nothing_but_copies_cannot_be_split():
    episodes = takes(recordings(1), [0] * 4)
    with pytest.raises(jaxtraj.JaxtrajError, match="by='id'"):
        episodes.split(0.5)
    assert len(episodes.split(0.5, by="id")[1]) == 2


@pytest.mark.parametrize(("cache", "place"), [("all", "memory"), ("none", "files")])
def test_one_row_of_each_episode_is_read_and_no_frame(cache, place, tmp_path, before_reads):
    rng = np.random.default_rng(0)
    steps = {"obs/image": np.zeros((400, 4, 4, 3), np.uint8), "obs/state": rng.random(400)}
    np.savez(
        tmp_path / "a.npz", **steps, actions=rng.random((400, 2)), dones=np.arange(400) % 10 == 9
    )
    episodes, reads = load(tmp_path / "a.npz", cache=cache), []
    before_reads(lambda array, rows: reads.append((array.row_shape, len(rows))), place)
    episodes.split(0.5)
    assert reads == [((2,), 40)]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*LeRobot")
@pytest.mark.parametrize("format", ["arrays", "lerobot"])
def test_saved_repeats_stay_together(tmp_path, format):
    rng = np.random.default_rng(0)
    trees = [{"obs/state": rng.random((5, 2)), "action": rng.random((5, 2))} for _ in range(6)]
    episodes = jaxtraj.from_episodes(trees, meta={"take": range(6)})
    both = jaxtraj.concat([episodes, episodes[:4].map({"action": np.negative})])
    both.save(tmp_path / "first", format=format, fps=10)
    jaxtraj.load(tmp_path / "first").save(tmp_path / "second")
    for folder in ("first", "second", "second"):
        again = jaxtraj.load(tmp_path / folder, index=tmp_path / f"{folder}.index")
        assert not any("jaxtraj" in key for meta in again.meta for key in meta)
        for seed in range(3):
            assert sides(again, seed=seed) == sides(both, seed=seed)
