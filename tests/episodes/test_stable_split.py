"""`split(stable=True)`: an episode's side depends on its name and the seed alone."""

import hashlib

import numpy as np
import pytest
from helpers import load

import jaxtraj


def named(count, **meta):
    return jaxtraj.from_steps({"action": np.arange(count)}, [1] * count, meta=meta or None)


def held_out(episodes, fraction=0.25, **options):
    return episodes.split(fraction, stable=True, **options)[1].steps()["action"].tolist()


def test_a_seed_keeps_its_stable_split_in_every_release():
    assert held_out(named(24)) == [2, 4, 12, 15, 17, 19, 23]
    assert held_out(named(24), 0.5, seed=2**64 - 1) == [
        2,
        7,
        8,
        9,
        10,
        11,
        13,
        14,
        19,
        20,
        21,
        22,
        23,
    ]
    scenes = ["a", 1, 2.5, None, ("b", 3), {"c": 4, "d": b"e"}, np.nan, 7, "7", True, -1, "é"]
    assert held_out(named(12, scene=scenes), 0.5, by="scene", seed=1) == [2, 3, 4, 5, 6, 7, 8]
    digests = [hashlib.sha256(f"0:'episode_{n}'".encode()).hexdigest() for n in range(24)]
    assert held_out(named(24)) == [n for n, digest in enumerate(digests) if digest[0] < "4"]


def test_an_episode_keeps_its_side_when_others_come_and_go():
    episodes = named(2000, scene=np.arange(2000) // 10)
    some = np.random.default_rng(0).permutation(2000)[:300]
    for by in (None, "scene"):
        whole = held_out(episodes, by=by)
        assert 400 < len(whole) < 600
        assert held_out(episodes[some], by=by) == [n for n in some if n in whole]
        assert set(held_out(episodes, 0.1, by=by)) < set(whole)
    assert whole == held_out(episodes.with_meta(scene=np.arange(2000.0) // 10), by="scene")
    assert set(np.bincount(np.array(whole) // 10)) == {0, 10}


def test_what_cannot_be_stable_is_refused_and_an_empty_side_is_said():
    with pytest.raises(ValueError, match="stratify"):
        held_out(named(9), stratify="task")
    with pytest.raises(ValueError, match="moved or saved"):
        held_out(named(9), by="file")
    with pytest.warns(UserWarning, match="holds out 0 of 2"):
        assert not len(named(2).split(0.001, stable=True)[1])


@pytest.mark.slow
def test_a_stable_split_survives_exports(tmp_path):
    pytest.importorskip("pyarrow")
    steps = {"obs/state": np.zeros((24, 2)), "action": np.arange(48.0).reshape(24, 2)}
    episodes = jaxtraj.from_steps(steps, [1] * 24, meta={"task": ["go"] * 24})
    expected = held_out(episodes)
    for number, format in enumerate(("lerobot", "arrays", "lerobot")):
        episodes[:0:-1].save(tmp_path / str(number), format=format, fps=10)
        episodes = load(tmp_path / str(number), keys=["obs", "action"])
        left = episodes.steps()["action"].tolist()
        assert held_out(episodes) == [n for n in left if n in expected]
    for side in episodes.split(0.25, stable=True):
        assert [entry["undo"] for entry in side.info["corrections"]] == ['by="name"']
    digests = [hashlib.sha256(f"0:'{m['name']}'".encode()).hexdigest() for m in episodes.meta]
    by_name = episodes.split(0.25, stable=True, by="name")[1]
    assert [m["id"] for m in by_name.meta] == [n for n, x in enumerate(digests) if x[0] < "4"]
    assert "corrections" not in by_name.info


def test_the_first_episode_of_a_growing_file_keeps_its_side(tmp_path):
    found = []
    for count in (1, 2, 3):
        for day in range(12):
            actions = np.repeat(day + 100 * np.arange(count), 2)
            np.savez(tmp_path / f"day_{day}.npz", actions=actions, dones=np.tile([0, 1], count))
        found.append(set(held_out(load(tmp_path), 0.5)))
    assert found[0] == {n for n in found[1] if n < 100}
    assert found[1] == {n for n in found[2] if n < 200}


def test_copies_on_opposite_sides_are_refused():
    steps = {"action": np.tile(np.arange(20), 2)}
    episodes = jaxtraj.from_steps(steps, [2] * 20, meta={"take": np.arange(20) % 10})
    for by in (None, "place"):
        with pytest.raises(jaxtraj.JaxtrajError, match="opposite sides.*`by`.*by='name'"):
            held_out(episodes.with_meta(place=range(20)), by=by)
    assert held_out(episodes, by="name")
    together = held_out(episodes, by="take")
    assert together == 2 * held_out(episodes[:10], by="take")
    assert held_out(jaxtraj.concat([episodes[:10]] * 2)) == 2 * held_out(episodes[:10])
