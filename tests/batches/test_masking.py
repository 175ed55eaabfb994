"""`batches(on_error="mask")`, on damaged chunks, against the arrays that were written."""

import errno
import itertools
import os
import re
import threading
import warnings

import grain
import jax
import numpy as np
import pytest
from builders.damage import STEPS, write_damaged
from helpers import assert_same, flat, load, naive_windows, run_script, stack

import jaxtraj

OFFSETS = {"obs/rgb": [-1, 0], "action": range(3)}
pytestmark = pytest.mark.filterwarnings("ignore:(?s).*are masked")


@pytest.fixture
def damaged(tmp_path):
    """Windows over a file with three bad chunks, and what each of its records should be."""
    path, trees = write_damaged(tmp_path, [(1, 4), (3, 0), (3, 8)])
    lost = {1: range(4, 8), 3: [*range(4), *range(8, 12)]}
    records = naive_windows(trees, OFFSETS)
    for number, record in enumerate(records):
        episode, t = divmod(number, STEPS)
        record["mask/record"] = np.True_
        if {max(t - 1, 0), t} & set(lost.get(episode, ())):
            records[number] = {path: np.zeros_like(value) for path, value in record.items()}
    return jaxtraj.WindowSource(load(path, cache="low_dim"), OFFSETS), records


def expected_batch(source, records, number, size=8):
    indices = jaxtraj.Sampler(source).indices(number * size, (number + 1) * size)
    return stack(records[index] for index in indices)


@pytest.mark.parametrize(
    "options",
    [
        {"num_threads": 0},
        {"num_threads": 3},
        {"device": "all"},
        {"device": jax.devices()[0]},
        {"transform": lambda batch, rng: flat(batch)},
    ],
)
def test_only_the_records_that_do_not_decode_are_masked(damaged, options):
    source, records = damaged
    batches = jaxtraj.batches(source, 8, on_error="mask", **options)
    for number, batch in enumerate(itertools.islice(batches, 20)):
        assert_same(batch, expected_batch(source, records, number))


@pytest.mark.parametrize("remainder", ["keep", "pad"])
def test_a_short_batch_and_batches_with_no_sound_record(damaged, remainder):
    source, records = damaged
    options = {"shuffle": False, "num_epochs": 1, "remainder": remainder, "on_error": "mask"}
    for size in (2, 37):
        batches = list(jaxtraj.batches(source, size, **options))
        assert len({tuple(flat(batch)) for batch in batches}) == 1
        joined = flat(jax.tree.map(lambda *leaves: np.concatenate(leaves), *batches))
        assert_same({path: leaf[:60] for path, leaf in joined.items()}, stack(records))
        assert not any(leaf[60:].any() for path, leaf in joined.items() if path.startswith("mask"))


def test_text_is_masked_as_empty_and_a_mixture_keeps_its_sound_part(tmp_path):
    path, trees = write_damaged(tmp_path, [(0, 5)], chunk=1, episodes=1)
    mixed = jaxtraj.concat([jaxtraj.from_episodes(trees), load(path, cache="low_dim")])
    mixed = mixed.derive("text", lambda _, meta: ["pick"] * meta["length"], keys=[])
    options = {"shuffle": False, "on_error": "mask"}
    batch = next(iter(jaxtraj.batches(jaxtraj.StepSource(mixed), 24, **options)))
    sound = np.arange(24) != STEPS + 5
    assert batch["text"].tolist() == ["pick" if flag else "" for flag in sound]
    np.testing.assert_array_equal(batch["mask"]["record"], sound)
    frames = np.concatenate([trees[0]["obs"]["rgb"]] * 2)
    np.testing.assert_array_equal(batch["obs"]["rgb"], frames * sound[:, None, None, None])


def test_one_warning_for_each_episode_in_the_consumers_thread_at_its_batch(damaged):
    dataset = jaxtraj.batches(damaged[0], 1, shuffle=False, num_epochs=2, on_error="mask")
    seen, taken = [], 0

    def show(message, *_):
        seen.append((taken, re.search(r"traj_\d", str(message))[0]))
        assert threading.current_thread() is threading.main_thread()

    with warnings.catch_warnings(action="always"):
        warnings.showwarning = show
        for _ in itertools.chain(dataset, dataset):
            taken += 1
    assert seen == [(16, "traj_1"), (36, "traj_3")] and taken == 240


def test_a_warning_that_is_an_error_costs_no_batch(damaged):
    iterator = iter(jaxtraj.batches(damaged[0], 20, shuffle=False, on_error="mask"))
    with warnings.catch_warnings(action="error"):
        with pytest.raises(UserWarning, match="traj_1"):
            next(iterator)
        assert_same(next(iterator), stack(damaged[1][:20]))


def test_warnings_thin_out_where_very_many_episodes_are_damaged(tmp_path, limits):
    limits(damage_warnings=3)
    path, _ = write_damaged(tmp_path, [(number, 5) for number in range(10)], episodes=10)
    source = jaxtraj.StepSource(load(path, cache="low_dim"))
    with pytest.warns(UserWarning, match="masked") as caught:
        list(jaxtraj.batches(source, 8, num_epochs=1, on_error="mask"))
    counts = [re.findall(r"(\d+) episodes have", str(warning.message)) for warning in caught]
    assert counts == [[], [], ["3"], ["4"], ["8"]]


@pytest.mark.parametrize(("key", "cache"), [("obs/rgb", "low_dim"), ("actions", "none")])
def test_the_error_points_to_masking_and_the_state_there_resumes_with_it(tmp_path, key, cache):
    path, _ = write_damaged(tmp_path, [(3, 5)], key=key)

    def start(**options):
        source = jaxtraj.StepSource(load(path, cache=cache))
        return iter(jaxtraj.batches(source, 8, shuffle=False, **options))

    iterator, resumed = start(), start(on_error="mask")
    with pytest.raises(jaxtraj.FormatError) as caught:
        list(itertools.islice(iterator, 8))
    error = caught.value
    assert str(error).count('on_error="mask"') == 1
    assert (os.path.basename(error.file), error.episode) == ("damaged.h5", "traj_3")
    assert error.key == ("action" if key == "actions" else key)
    resumed.set_state(iterator.get_state())
    assert resumed.get_state() == iterator.get_state() and resumed.get_state()["next_batch"] == 5
    assert next(resumed)["mask"]["record"].tolist() == [False] * 4 + [True] * 4


@pytest.mark.parametrize("sound_reads", [0, 3, 6])
def test_a_fault_of_the_storage_is_never_masked(damaged, monkeypatch, sound_reads):
    """Nor when it begins while the damaged records are being searched for."""
    source, records = damaged
    iterator = iter(jaxtraj.batches(source, 60, on_error="mask", num_threads=0))
    calls, preadv = itertools.count(), os.preadv

    def failing(*arguments):
        if next(calls) >= sound_reads * 4:
            raise OSError(errno.EIO, "Input/output error")
        return preadv(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(os, "preadv", failing)
        with pytest.raises(OSError, match="damaged.h5") as caught:
            next(iterator)
    assert not isinstance(caught.value, jaxtraj.FormatError)
    assert_same(next(iterator), expected_batch(source, records, 0, 60))


@pytest.mark.parametrize("on_error", ["raise", "mask"])
def test_a_file_that_changed_is_never_masked(tmp_path, on_error):
    path, _ = write_damaged(tmp_path, [])
    dataset = jaxtraj.batches(jaxtraj.StepSource(load(path, cache="low_dim")), 8, on_error=on_error)
    write_damaged(tmp_path, [], episodes=6)
    with pytest.raises(OSError, match="damaged.h5") as caught:
        next(iter(dataset))
    assert "on_error" not in str(caught.value)


def test_the_transforms_own_error_is_never_masked(damaged):
    def transform(batch, rng):
        raise jaxtraj.FormatError("mine")

    with pytest.raises(jaxtraj.FormatError, match="mine"):
        next(iter(jaxtraj.batches(damaged[0], 8, on_error="mask", transform=transform)))


@pytest.mark.parametrize(("key", "message"), [("mask", "named 'mask'"), ("record", "on_error")])
def test_a_key_in_the_masks_way_is_refused(key, message):
    episodes = jaxtraj.from_steps({key: np.ones(4)}, [4])
    source = jaxtraj.StepSource(episodes) if key == "mask" else jaxtraj.EpisodeSource(episodes)
    with pytest.raises(ValueError, match=message):
        jaxtraj.batches(source, 1, on_error="mask")


def test_under_grains_threads(damaged):
    source, records = damaged
    dataset = grain.experimental.multithread_prefetch(
        jaxtraj.batches(source, 4, num_epochs=1, on_error="mask"), 2, 1
    )
    with pytest.warns(UserWarning, match="masked") as caught:
        batches = list(dataset)
    assert len(batches) == 15 and len(caught) == 2
    for number, batch in enumerate(batches):
        assert_same(batch, expected_batch(source, records, number, 4))


@pytest.mark.slow
def test_in_worker_processes(tmp_path):
    script = """
        import sys, grain, jaxtraj
        from helpers import assert_same

        if __name__ == "__main__":
            source = jaxtraj.StepSource(jaxtraj.load(sys.argv[1], cache="low_dim"))
            dataset = jaxtraj.batches(source, 4, num_epochs=1, on_error="mask")
            found = list(dataset.mp_prefetch(grain.MultiprocessingOptions(2)))
            for batch, expected in zip(found, dataset, strict=True):
                assert_same(batch, expected)
            print(sum((~batch["mask"]["record"]).sum() for batch in found))
    """
    assert run_script(tmp_path, script, write_damaged(tmp_path, [(1, 4)])[0]) == "4\n"
