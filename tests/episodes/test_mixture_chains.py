"""Random chains over padded mixtures, against a reference that keeps each episode unpadded."""

import contextlib
import dataclasses
import itertools

import cloudpickle
import jax
import numpy as np
import pytest
from helpers import CACHE_MODES, flat, load

import jaxtraj

pytestmark = pytest.mark.filterwarnings("ignore:.*give no record")
OBSERVATIONS = ("obs/state", "obs/camera", "obs/pose")
ENDINGS = ("none", "terminal", "views", "stored next_obs")
FOLDS = {
    "first": lambda run: run[0],
    "last": lambda run: run[-1],
    "sum": lambda run: run.sum(axis=0),
    "any": lambda run: run.any(axis=0),
}


@dataclasses.dataclass
class Naive:
    """One episode, with only what its robot has. `after` is the observation after the last step.

    `unnamed` are the views that were not selected, which `concat` may make for another part's sake.
    """

    robot: str | None
    task: str | None
    steps: dict
    after: dict
    unnamed: set

    def __len__(self):
        return len(self.steps["action"])

    def changed(self, steps, after):
        return dataclasses.replace(self, steps=steps, after=after)

    def rows(self, path):
        return [*self.steps[path], *([self.after[path]] if path in self.after else [])]


def origin(path):
    return path.removeprefix("next_").removeprefix("goal_")


def robot(rng, folder, endings=ENDINGS):
    """A dataset with random leaves, widths and dtypes, in a random cache mode."""
    shapes = {"obs/state": (rng.integers(1, 5),), "obs/camera": (40, 36, 3), "obs/pose": (2, 2)}
    shapes = {p: shape for p, shape in (shapes | {"reward": ()}).items() if rng.random() < 0.7}
    dtypes = {path: rng.choice(["f4", "f8", "i2"]) for path in shapes} | {"obs/camera": "u1"}
    if rng.random() < 0.5:
        shapes["done"], dtypes["done"] = (), "?"
    shapes["action"], dtypes["action"] = (rng.integers(1, 5),), rng.choice(["f4", "f8"])
    ending = rng.choice(endings)
    ended = [path for path in shapes if path in OBSERVATIONS and ending != "none"]
    has_tasks, naive, trees = rng.random() < 0.7, [], []
    for length in rng.integers(1, 14, rng.integers(2, 5)):
        rows = {p: rng.integers(1, 99, (length + 1, *s), "i2") for p, s in shapes.items()}
        rows |= {path: rows[path] > 70 for path in rows.keys() & {"done"}}
        rows = {path: values.astype(dtypes[path]) for path, values in rows.items()}
        steps = {path: values[:-1] for path, values in rows.items()}
        following = {f"next_{path}": rows[path][1:] for path in ended}
        trees.append(steps | (following if "stored" in ending else {p: rows[p] for p in ended}))
        last = [length - (ending == "none")] * length
        goals = {f"goal_{path}": rows[path][last] for path in shapes if path in OBSERVATIONS}
        unnamed = {"views": {}, "terminal": following | goals}.get(str(ending), goals)
        after = {path: rows[path][-1] for path in ended}
        task = f"task {rng.integers(5)}" if has_tasks else None
        naive.append(Naive(None, task, steps | following | goals, after, set(unnamed)))
    episodes = jaxtraj.from_episodes(trees, meta={"task": [e.task for e in naive]})
    named = [path for path in naive[0].steps if path not in unnamed]
    return through_a_file(episodes.select(named), naive, rng, folder)


def through_a_file(episodes, naive, rng, folder):
    path = folder / str(len(list(folder.iterdir())))
    episodes.save(path)
    return load(path, cache=str(rng.choice(CACHE_MODES))), naive


def through_pickle(episodes, naive, rng, folder):
    return cloudpickle.loads(cloudpickle.dumps(episodes)), naive


def subset(episodes, naive, rng, folder):
    numbers = rng.integers(0, len(naive), rng.integers(3, 9)).tolist()
    return episodes[numbers], [naive[number] for number in numbers]


def trim(episodes, naive, rng, folder):
    start, end = rng.integers(0, 3, 2).tolist()
    kept = [number for number, episode in enumerate(naive) if len(episode) > start + end]
    if not kept:
        return episodes, naive

    def trimmed(episode):
        stop = len(episode) - end
        after = {p: episode.rows(p)[stop] for p in episode.after}
        return episode.changed({p: v[start:stop] for p, v in episode.steps.items()}, after)

    return episodes[kept].trim(start, end), [trimmed(naive[number]) for number in kept]


def subsample(episodes, naive, rng, folder):
    k, fold = int(rng.integers(1, 4)), str(rng.choice(["first", "sum", "last"]))

    def fewer(episode):
        steps = {path: values[::k] for path, values in episode.steps.items()}
        for path in (path for path in steps if path.startswith("next_")):
            later = np.minimum(np.arange(0, len(episode), k) + k, len(episode))
            steps[path] = np.stack(episode.rows(origin(path)))[later]
        for path, how in {"action": fold, "reward": "sum", "done": "any"}.items():
            if path in steps:
                runs = [episode.steps[path][t : t + k] for t in range(0, len(episode), k)]
                steps[path] = np.stack([FOLDS[how](run) for run in runs])
        return episode.changed(steps, episode.after)

    return episodes.subsample(k, reduce={"action": fold}), list(map(fewer, naive))


def with_a_view(episodes, naive, rng, folder):
    """Names `next_obs` or `goal_obs`, unless a robot cannot make it."""
    view = str(rng.choice(["next_obs", "goal_obs"]))
    try:
        return episodes.select(["*", view]), naive
    except jaxtraj.JaxtrajError:
        return episodes, naive


def mapped(episodes, naive, rng, folder):
    functions = {"obs/camera": lambda x: 255 - x[:, ::-1], "obs/pose": lambda x: x * 2 + 1}
    functions |= {"obs/state": lambda x: 1 - x, "action": lambda x: x + 3}
    chosen = {p: fn for p, fn in functions.items() if p in episodes.paths and rng.random() < 0.6}

    def changed(e):
        steps = {p: chosen.get(origin(p), np.copy)(v) for p, v in e.steps.items()}
        after = {p: chosen.get(p, np.copy)(v[None])[0] for p, v in e.after.items()}
        return e.changed(steps, after)

    return episodes.map(chosen), list(map(changed, naive))


def without_a_leaf(episodes, naive, rng, folder):
    gone = rng.choice([*OBSERVATIONS, "reward"])
    kept = [p for p in episodes.paths if origin(p) != gone and not p.startswith("present")]

    def rest(leaves):
        return {path: values for path, values in leaves.items() if origin(path) != gone}

    episodes = episodes.select(kept + ["present"] * ("present" in episodes.spec))
    return episodes, [e.changed(rest(e.steps), rest(e.after)) for e in naive]


def branch_and_join(episodes, naive, rng, folder):
    parts = [chain(episodes, naive, rng, folder, 1, RESHAPINGS[:-1]) for _ in range(2)]
    whole = jaxtraj.concat([part for part, _ in parts], pad=True)
    return whole, parts[0][1] + parts[1][1]


RESHAPINGS = [subset, trim, subsample, mapped, without_a_leaf, with_a_view, through_pickle]
RESHAPINGS += [through_a_file, branch_and_join]


def chain(episodes, naive, rng, folder, length, reshapings=RESHAPINGS):
    for number in rng.integers(0, len(reshapings), length):
        print(reshapings[number].__name__)
        episodes, naive = reshapings[number](episodes, naive, rng, folder)
    return episodes, naive


def mixture(rng, folder):
    parts = {name: chain(*robot(rng, folder), rng, folder, 2, RESHAPINGS[:-2]) for name in "cab"}
    pad = {"action": 6} if rng.random() < 0.5 else True
    episodes = jaxtraj.concat({name: part for name, (part, _) in parts.items()}, pad=pad)
    naive = [dataclasses.replace(e, robot=name) for name, (_, own) in parts.items() for e in own]
    return chain(episodes, naive, rng, folder, rng.integers(0, 5))


def counters(episode, tasks):
    told = {"task_id": np.full(len(episode), tasks.index(episode.task))} if episode.task else {}
    return told | {"step_id": np.arange(len(episode))}


def assert_padded(found, present, real, label):
    """`found` is one step of a leaf. `real` is what the robot has of it, or None."""
    expected, is_real = np.zeros(found.shape), np.zeros(found.shape * (found.ndim == 1), bool)
    if real is not None:
        own = slice(len(real)) if found.ndim == 1 else ...
        expected[own], is_real[own] = real, True
    assert np.allclose(found, expected, rtol=1e-5, atol=1e-4), label
    assert np.array_equal(present, is_real), label


def scaled(naive, modes):
    """Each robot's episodes, by the mean and deviation of its own steps."""

    def scale(episode, path, values):
        if (path := origin(path)) not in modes:
            return values
        own = [e.steps[path] for e in naive if e.robot == episode.robot and path in e.steps]
        own = np.concatenate(own).astype(np.float64)
        return (values - own.mean(0)) / np.where(own.std(0) < 1e-6, 1, own.std(0))

    return [
        e.changed(*({p: scale(e, p, v) for p, v in own.items()} for own in (e.steps, e.after)))
        for e in naive
    ]


def assert_records(batch, records, paths, offsets, future):
    """`records` has an episode and a step for each row of the batch."""
    batch = flat(jax.device_get(batch))
    for row, (episode, t) in enumerate(records):
        found = {path: values[row] for path, values in batch.items()}
        assert found["dataset_id"] == "cab".index(episode.robot)
        for path in paths:
            steps, values = offsets.get(path, [0]), episode.steps.get(path)
            if path in episode.unnamed and not found[f"present/{path}"].any():
                values = None
            for step, value in zip(steps, found[path] if path in offsets else [found[path]]):
                real = None if values is None else values[np.clip(t + step, 0, len(episode) - 1)]
                assert_padded(value, found[f"present/{path}"], real, (path, row))

        goals = {
            "goal" + p.removeprefix(future.path): p for p in paths if p.startswith(future.path)
        }
        ends = [len(episode.rows(path)) - 1 for path in goals.values() if path in episode.steps]
        ahead, distance = min(ends, default=len(episode) - 1) - t, found["steps_to/goal"]
        assert min(ahead, 1) <= distance <= min(ahead, future.max_steps or ahead)
        for name, path in goals.items():
            real = episode.rows(path)[t + distance] if path in episode.steps else None
            assert_padded(found[name], found[f"present/{name}"], real, (name, row))


def check_a_mixture(seed, folder, on_device=False):
    rng = np.random.default_rng(seed)
    episodes, naive = mixture(rng, folder)
    assert [(m["dataset"], m["task"]) for m in episodes.meta] == [(e.robot, e.task) for e in naive]
    episodes = episodes.select(["*", "step_id", "task_id"])
    naive = [e.changed(e.steps | counters(e, episodes.tasks), e.after) for e in naive]
    paths = [path for path in episodes.paths if not path.startswith(("present", "dataset_id"))]
    assert set(paths) >= {path for e in naive for path in e.steps.keys() - e.unnamed}

    offsets, stride = {"action": [-1, 0, 2]}, int(rng.integers(1, 3))
    wanted = str(rng.choice([*map(origin, paths)] + ["obs"] * 3 * ("obs" in episodes.spec)))
    future = jaxtraj.Future(
        wanted, max_steps=rng.choice([None, 2]), discount=rng.choice([None, 0.9])
    )
    source = jaxtraj.WindowSource(episodes, offsets, stride=stride, goals={"goal": future})
    places = [(n, t) for n, episode in enumerate(naive) for t in range(0, len(episode), stride)]
    assert len(source) == len(places)
    order = jaxtraj.Sampler(source, seed=seed).indices(0, 32)

    def check(batch, naive):
        records = [(naive[places[n][0]], places[n][1]) for n in order]
        assert_records(batch, records, paths, offsets, future)

    check(source.take(order, seed=seed), naive)
    if on_device:
        check(jaxtraj.DeviceSource(source, jax.devices()[0]).take(order, seed=seed), naive)

    has_data = {origin(path) for episode in naive for path in episode.steps}
    modes = dict.fromkeys(has_data - {"obs/camera", "done", "step_id", "task_id"}, "standard")
    # Fitted on one step of each record, the goals are scaled and every step still counts once.
    steps = jaxtraj.StepSource(episodes, goals={"goal": future})
    jaxtraj.Normalizer.fit(steps, modes, by="dataset").save(folder / "normalizer.json")
    norm = jaxtraj.Normalizer.load(folder / "normalizer.json")
    stream = jaxtraj.batches(source, 16, seed=seed, transform=None if on_device else norm)
    batch = jax.tree.map(lambda *x: np.concatenate(x), *itertools.islice(stream, 2))
    check(jax.jit(norm)(batch) if on_device else batch, scaled(naive, modes))


@pytest.mark.parametrize("seed", range(12))
def test_a_random_mixture(seed, tmp_path):
    check_a_mixture(seed, tmp_path, on_device=seed < 2)


def assert_episodes(episodes, naive):
    """The first, middle and last step of every leaf, also of views that could be named now."""
    for view in ("next_obs", "goal_obs"):
        with contextlib.suppress(jaxtraj.JaxtrajError):
            episodes = episodes.select(["*", view])
    episodes = cloudpickle.loads(cloudpickle.dumps(episodes))
    paths = [path for path in episodes.paths if not path.startswith(("present", "dataset_id"))]
    for found, episode in zip(map(flat, episodes), naive, strict=True):
        for path in paths:
            values, present = episode.steps.get(path), found[f"present/{path}"]
            if path in episode.unnamed and not present.any():
                values = None
            assert len(found[path]) == len(episode)
            for t in {0, len(episode) // 2, len(episode) - 1}:
                real = None if values is None else values[t]
                assert_padded(found[path][t], present[t], real, (path, t))


def check_each_operation(seed, folder):
    """Parts that end alike keep their views as views, which unlike ones seldom do."""
    rng = np.random.default_rng(seed)
    endings = rng.choice(ENDINGS, 2)
    parts = {name: robot(rng, folder, endings) for name in "ab"}
    episodes = jaxtraj.concat({name: part for name, (part, _) in parts.items()}, pad=True)
    naive = [episode for _, own in parts.values() for episode in own]
    for reshaping in RESHAPINGS[:-1]:
        print(reshaping.__name__)
        assert_episodes(*reshaping(episodes, naive, rng, folder))
    for _ in range(4):
        episodes, naive = chain(episodes, naive, rng, folder, 1)
        assert_episodes(episodes, naive)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(12))
def test_views_are_right_after_each_operation(seed, tmp_path):
    check_each_operation(seed, tmp_path)


def check_folded_observations(seed, folder):
    """Subsampling a mixture must give what mixing the subsampled parts gives."""
    rng = np.random.default_rng(seed)
    endings = rng.choice(ENDINGS, 2)
    parts = [chain(*robot(rng, folder, endings), rng, folder, 1, [trim])[0] for _ in range(2)]
    k, how = int(rng.integers(2, 4)), rng.integers(3)

    def fewer(episodes):
        folds = ["first", "last", lambda steps: steps.max(axis=1)]
        observed = {"obs": folds[how]} if "obs" in episodes.spec else {}
        return episodes.subsample(k, reduce={"action": "last"} | observed)

    whole = fewer(jaxtraj.concat(parts, pad=True))
    expected = jaxtraj.concat(list(map(fewer, parts)), pad=True)
    with contextlib.suppress(jaxtraj.JaxtrajError):
        whole, expected = (own.select(["*", "goal_obs"]) for own in (whole, expected))
    found = flat(whole.steps())
    for path, values in flat(expected.steps()).items():
        np.testing.assert_array_equal(found[path], values, path)


@pytest.mark.parametrize("seed", range(8))
def test_folded_observations_of_a_mixture_are_those_of_its_parts(seed, tmp_path):
    check_folded_observations(seed, tmp_path)
