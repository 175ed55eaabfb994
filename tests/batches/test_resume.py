"""Which data a saved state is accepted for."""

import errno
import os
import pickle
import shutil

import h5py
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from helpers import CACHE_MODES, assert_same, load

import jaxtraj


def start(episodes):
    return iter(jaxtraj.batches(jaxtraj.StepSource(episodes), 4))


def state_of(tree):
    length = len(next(iter(tree.values())))
    return start(jaxtraj.from_steps(tree, [length])).get_state()


def write_task(folder, seed, dtype="<f8"):
    """As all ALOHA tasks are: the same names and lengths, and the same pose at either end."""
    folder.mkdir()
    rng = np.random.default_rng(seed)
    for number in range(5):
        values = rng.random((2, 40, 14))
        values[:, :3] = values[:, -3:] = 0
        with h5py.File(folder / f"episode_{number}.hdf5", "w") as file:
            file["action"], file["observations/qpos"] = values.astype(dtype)
    return folder


@pytest.fixture
def tasks(tmp_path):
    return write_task(tmp_path / "a", 0), write_task(tmp_path / "b", 1)


OTHER_DATA = {
    "another task": lambda a, b: (load(a), load(b)),
    "concat": lambda a, b: (jaxtraj.concat([load(a), load(b)]), jaxtraj.concat([load(b), load(a)])),
    "trim": lambda a, b: (load(a).trim(start=2), load(a).trim(end=2)),
    "align": lambda a, b: (load(a, align="drop_first_action"), load(a, align="drop_last_action")),
    "list order": lambda a, b: (load([a, b]), load([b, a])),
}


@pytest.mark.parametrize("case", OTHER_DATA)
def test_other_values_under_the_same_names_and_lengths_are_refused(tasks, case):
    saved, other = OTHER_DATA[case](*tasks)
    assert repr(jaxtraj.StepSource(saved)) == repr(jaxtraj.StepSource(other))
    with pytest.raises(jaxtraj.JaxtrajError, match="(?s)their values.*start=0"):
        start(other).set_state(start(saved).get_state())


def test_the_same_values_are_accepted_however_they_are_stored(tasks, tmp_path):
    iterator = start(load(tasks[0]))
    next(iterator)
    state, expected = iterator.get_state(), next(iterator)
    for episodes in (
        *(load(tasks[0], cache=cache) for cache in CACHE_MODES),
        load(shutil.copytree(tasks[0], tmp_path / "moved")),
        load(write_task(tmp_path / "swapped", 0, ">f8"), cache="none"),
        load(tasks[0]).select(["obs", "action"]),
        jaxtraj.concat([load(tasks[0])[:2], load(tasks[0], cache="none")[2:]]),
        pickle.loads(pickle.dumps(load(tasks[0]))),
    ):
        resumed = start(episodes)
        resumed.set_state(state)
        assert_same(next(resumed), expected)


def test_all_nans_are_one_value():
    bits = (0x7FC00000, 0xFFC00000, 0x7F800001, 0x7F800000)  # The last is infinity.
    states = [state_of({"x": np.full(4, n, np.uint32).view(np.float32)}) for n in bits]
    assert states[0] == states[1] == states[2] != states[3]


@pytest.mark.parametrize(
    "dtype", [bool, np.uint64, np.float16, jnp.bfloat16, np.longdouble, np.complex64, str]
)
def test_every_kind_of_small_leaf_counts(dtype):
    states = [state_of({"x": np.array(x).astype(dtype)}) for x in ([0, 1], [0, 1], [1, 0])]
    assert states[0] == states[1] != states[2]


@pytest.mark.parametrize("shape", [(8, 8, 3), (4096,)])
def test_frames_and_large_leaves_do_not_count(shape):
    states = [state_of({"x": np.full((2, *shape), n, np.uint8)}) for n in (0, 1)]
    assert states[0] == states[1]


def test_the_sample_is_small_and_is_read_once(before_reads):
    episodes = jaxtraj.from_steps({"x": np.arange(30_000)}, [3] * 10_000)
    counts = []
    before_reads(lambda array, rows: counts.append(len(rows)), "memory")
    for _ in range(3):
        iterator = start(episodes)
        iterator.set_state(iterator.get_state())
    assert counts == [256]


def test_an_outage_is_not_taken_for_the_values_and_does_not_stop_a_save(tasks, monkeypatch):
    def failing(*arguments):
        raise OSError(errno.EIO, "Input/output error")

    episodes, expected = load(tasks[0], cache="none"), start(load(tasks[0])).get_state()
    with monkeypatch.context() as patch:
        patch.setattr(os, "preadv", failing)
        with pytest.raises(OSError, match="episode_0.hdf5"):
            start(episodes)
    iterator = start(episodes)
    monkeypatch.setattr(os, "preadv", failing)
    assert iterator.get_state() == expected


def test_orbax_restores_a_state_of_version_1_into_a_fresh_iterators_tree(tasks, tmp_path):
    iterator, resumed = start(load(tasks[0])), start(load(tasks[0]))
    next(iterator)
    state = iterator.get_state()
    old = state | {"version": 1, "source": state["source"][:32]}
    with ocp.PyTreeCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "old", old)
        resumed.set_state(checkpointer.restore(tmp_path / "old", item=resumed.get_state()))
    assert resumed.get_state() == state
    assert_same(next(resumed), next(iterator))


def sliced(*slices, start=0):
    source = jaxtraj.StepSource(jaxtraj.from_steps({"x": np.arange(500)}, [500]))
    dataset = jaxtraj.batches(source, 1, shuffle=False, start=start, num_threads=0)
    for first, every in slices:
        dataset.set_slice(slice(first, None, every))
    return iter(dataset)


@pytest.mark.parametrize("seed", range(20))
def test_a_slice_goes_on_with_its_own_batches_from_any_siblings_state(seed):
    rng = np.random.default_rng(seed)
    counts, start = rng.integers(1, 4, rng.integers(1, 3)).tolist(), int(rng.integers(9))
    saver, own = ([(int(rng.integers(n)), n) for n in counts] for _ in range(2))
    first, second = sliced(*saver, start=start), sliced(*own, start=start)
    for _ in range(rng.integers(5)):
        next(first), next(second)
    resumed = sliced(*own, start=int(rng.choice([0, start])))
    resumed.set_state(first.get_state())
    assert [next(resumed)["x"] for _ in range(3)] == [next(second)["x"] for _ in range(3)]


def as_of_version(version, state):
    source = state["source"] if version == 2 else state["source"][:32]
    return state | {"version": version, "source": source, "order": state["order"][:32]}


def test_an_old_state_of_a_slice_fits_only_that_slice():
    saver, own = sliced((1, 2), start=3), sliced((1, 2), start=3)
    next(saver)
    state = as_of_version(2, saver.get_state())
    own.set_state(state)
    assert next(own)["x"] == 6
    with pytest.raises(jaxtraj.JaxtrajError, match="another of 2 slices"):
        sliced((0, 2), start=3).set_state(state)
