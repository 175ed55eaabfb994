"""Steps, windows and padded episodes against a reference that goes one sample at a time."""

import pickle

import grain
import numpy as np
import pytest
from helpers import (
    assert_same,
    flat,
    naive_windows,
    random_case,
    random_trees,
    run_script,
    stack,
    without_terminal,
)
from samples import write_sample

import jaxtraj


@pytest.fixture
def trees():
    return random_trees(np.random.default_rng(0), [4, 1, 7])


@pytest.mark.filterwarnings("ignore:.*give no record")
@pytest.mark.parametrize("seed", range(150))
def test_windows_equal_the_reference_for_any_subset(seed, limits):
    if seed % 5 == 0:
        limits(lookup_table_entries=0)  # As in a dataset of many million steps.
    trees, offsets, options = random_case(seed)
    rng = np.random.default_rng(seed)
    subset = [*rng.integers(0, len(trees), 3), len(trees) - 1]
    for numbers in (range(len(trees)), subset):
        source = jaxtraj.WindowSource(
            jaxtraj.from_episodes(trees)[list(numbers)], offsets, **options
        )
        records = naive_windows(without_terminal([trees[n] for n in numbers]), offsets, **options)
        assert len(source) == len(records)
        order = rng.permutation(len(records))
        assert_same(source.take(order), stack([records[n] for n in order]))
        assert_same(source[-1], records[-1])


@pytest.fixture
def episodes(trees):
    return jaxtraj.from_episodes(trees)


@pytest.mark.filterwarnings("ignore:.*give no record")
@pytest.mark.parametrize("anchors", [None, "flag"])
def test_steps(episodes, trees, anchors):
    source = jaxtraj.StepSource(episodes, anchors=anchors)
    assert_same(stack(source), stack(naive_windows(without_terminal(trees), {}, anchors=anchors)))


@pytest.mark.parametrize(("pad", "mode"), [("zero", "constant"), ("edge", "edge")])
@pytest.mark.parametrize("length", [None, 9])
def test_padded_episodes(episodes, trees, pad, mode, length):
    source, size = jaxtraj.EpisodeSource(episodes, length=length, pad=pad), length or 7
    for record, tree in zip(source, without_terminal(trees), strict=True):
        real = len(tree["action"])
        expected = {
            p: np.pad(v, [(0, size - real)] + [(0, 0)] * (v.ndim - 1), mode)
            for p, v in tree.items()
        }
        masks = {key: np.arange(size) < real for key in ("obs", "action", "reward", "flag")}
        assert_same(record, expected | {"mask": masks})


def test_mask_keys_are_flat_and_patterns_work(episodes):
    record = jaxtraj.WindowSource(episodes, {"obs/*": [0, 1], "obs/arm": -1})[0]
    assert list(record["mask"]) == ["obs/*", "obs/arm"]
    assert (record["obs"]["state"].shape, record["obs"]["arm"]["joints"].shape) == ((2, 3), (2, 2))


def test_changing_a_batch_changes_nothing_else(episodes):
    source = jaxtraj.WindowSource(episodes, {"obs": [0, 1], "action": [0, 1]})
    for get in (
        lambda: source.take([0, 1, 2]),
        lambda: source[0],
        lambda: next(iter(jaxtraj.batches(source, 3))),
    ):
        expected, leaves = pickle.loads(pickle.dumps(flat(get()))), flat(get())
        for path, leaf in leaves.items():
            assert_same({path: leaf}, {path: expected[path]})
            leaf[...] = 0
        assert_same(get(), expected)


def test_indices(episodes):
    source = jaxtraj.WindowSource(episodes, {"action": range(3)})
    assert source.take([])["action"].shape == (0, 3, 2)
    assert source.take(np.zeros((4, 5), np.uint8))["mask"]["action"].shape == (4, 5, 3)
    for indices, error in (
        ([12], IndexError),
        ([-13], IndexError),
        ([0.0], TypeError),
        ([True], TypeError),
    ):
        with pytest.raises(error):
            source.take(indices)


def test_episodes_without_a_record_get_one_warning(episodes):
    with pytest.warns(UserWarning, match="2 of 3 episodes.*'episode_0', 'episode_1'") as caught:
        assert len(jaxtraj.WindowSource(episodes, {"action": range(5)}, pad="drop")) == 3
    assert len(caught) == 1


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda e: jaxtraj.WindowSource(e, {"actions": [0]}), "Did you mean 'action'"),
        (lambda e: jaxtraj.WindowSource(e, {"action": []}), "at least one"),
        (lambda e: jaxtraj.WindowSource(e, {"action": [0.5]}), "integer"),
        (lambda e: jaxtraj.WindowSource(e, 4), "maps paths"),
        (lambda e: jaxtraj.WindowSource(e, {"action": 0}, pad="wrap"), "'edge'"),
        (lambda e: jaxtraj.WindowSource(e, {"action": 0}, pad={"obs": "zero"}), "only 'action'"),
        (lambda e: jaxtraj.WindowSource(e, {"action": 0}, stride=0), "at least 1"),
        (lambda e: jaxtraj.WindowSource(e, {"action": 8}, pad="drop"), "longest has 7"),
        (lambda e: jaxtraj.WindowSource(e, {"obs/*": 0, "*/state": 1}), "both claim"),
        (lambda e: jaxtraj.WindowSource(e.select({"mask": "flag"}), {"mask": 0}), "`select`"),
        (lambda e: jaxtraj.EpisodeSource(e.select({"mask/a": "flag"})), "`select`"),
        (lambda e: jaxtraj.EpisodeSource(e, length=6), "'episode_2': has 7 steps"),
        (lambda e: jaxtraj.StepSource(e, anchors="reward"), "one bool"),
        (lambda e: jaxtraj.StepSource(e[:0]), "no episode"),
        (lambda e: jaxtraj.StepSource(list(e)), "from_episodes"),
    ],
)
def test_bad_arguments(episodes, make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make(episodes)


def test_repr_follows_layout_and_options_but_not_values_or_files(episodes):
    def window(data=episodes, steps=(0, 1), **options):
        return repr(jaxtraj.WindowSource(data, {"action": steps}, **options))

    other_values = random_trees(np.random.default_rng(1), [4, 1, 7], terminal=False)
    assert window() == window(jaxtraj.from_episodes(other_values, meta={"file": ["a", "b", "c"]}))
    variants = [window(), window(steps=(0, 2)), window(pad="zero"), window(stride=2)]
    variants += [
        window(data)
        for data in (
            episodes[::-1],
            episodes.select("action"),
            episodes.with_meta(name=["x", "y", "z"]),
        )
    ]
    assert len(set(variants)) == len(variants)


def test_in_a_stock_grain_dataset(episodes):
    source = jaxtraj.WindowSource(episodes, {"action": range(3)})
    assert isinstance(source, grain.sources.RandomAccessDataSource)
    order = grain.MapDataset.range(len(source)).shuffle(3).batch(4)
    batches = grain.MapDataset.source(source).shuffle(3).batch(4)
    assert_same(batches[1], source.take(order[1]))


@pytest.mark.slow
def test_in_a_stock_data_loader_with_workers_and_a_restore(tmp_path):
    script = """
        import sys, grain, numpy as np, jaxtraj
        from helpers import assert_same

        def loader():
            source = jaxtraj.WindowSource(jaxtraj.load(sys.argv[1]), {"obs": [-1, 0]})
            sampler = jaxtraj.Sampler(source, seed=1, num_epochs=1)
            return source, sampler, grain.DataLoader(
                data_source=source, sampler=sampler, worker_count=2,
                read_options=grain.ReadOptions(1, 2),
            )

        if __name__ == "__main__":
            source, sampler, first = loader()
            records = iter(first)
            seen = [next(records) for _ in range(10)]
            restored = iter(loader()[2])
            restored.set_state(records.get_state())
            for record, index in zip([*seen, *restored], sampler.indices(0, 10**6), strict=True):
                assert_same(record, source[index])
            print(len(source))
    """
    assert run_script(tmp_path, script, write_sample("maniskill.h5", tmp_path).path) == "77\n"
