"""Random chains of reshaping, over every format, against a reference that copies everything."""

import dataclasses
import itertools
import pickle
import warnings

import numpy as np
import pytest
from helpers import assert_same, flat, load, naive_windows, stack
from samples import write_sample, writers

import jaxtraj

COUNTERS = ["episode_id", "step_id", "task_id", "step_valid"]


@dataclasses.dataclass
class Naive:
    """One episode. `steps` has every leaf but the counters, and `tasks` a text for each step.

    `valid` has a bool for each step, and `origin` is the stored episode's number. If its end was
    trimmed after it was `marked`, the goal may have moved to a valid step, and is not compared.
    """

    id: int
    steps: dict
    tasks: list
    valid: list
    origin: object
    marked: bool = False
    knows_goal: bool = True

    def part(self, start, stop):
        return dataclasses.replace(
            self,
            steps={path: values[start:stop] for path, values in self.steps.items()},
            tasks=self.tasks[start:stop],
            valid=self.valid[start:stop],
            knows_goal=self.knows_goal and not (self.marked and stop < len(self.tasks)),
        )


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chains")
    return {name: write_sample(name, folder) for name in writers()}


def rerooted(steps, root):
    return {root + p[p.index("obs") + 3 :]: v for p, v in steps.items() if "obs" in p.split("/")[0]}


def stored_tasks(sample):
    """The text at each step, from a load on which nothing else is done."""
    if None in (meta["task"] for meta in load(sample.path, keys="action").meta):
        return None
    episodes = load(sample.path, keys="task_id")
    return [[episodes.tasks[n] for n in episode["task_id"]] for episode in episodes]


def begin(sample, rng):
    """The dataset with all views of its observations, aligned if it must be, and its reference."""
    align = None
    if sample.next_obs is None:
        align = str(rng.choice(["drop_last_action", "drop_first_action"]))
    cache = str(rng.choice(["all", "low_dim", "disk", "none"]))
    keys = ["obs", "action", "next_obs", "goal_obs"]
    episodes = load(sample.path, keys=keys, align=align, cache=cache)
    tasks, naive = stored_tasks(sample), []
    for number, stored in enumerate(sample.episodes):
        obs = {p: v for p, v in stored.items() if p.split("/")[0] == "obs"}
        steps = {p: v for p, v in stored.items() if p.split("/")[0] == "action"}
        texts = tasks[number] if tasks else [f"task {number % 3}"] * len(next(iter(obs.values())))
        following = sample.next_obs and sample.next_obs[number]
        if align:
            kept = slice(1, None) if align == "drop_first_action" else slice(-1)
            steps, texts = {p: v[kept] for p, v in steps.items()}, texts[kept]
            following = rerooted({p: v[1:] for p, v in obs.items()}, "next_obs")
            obs = {p: v[:-1] for p, v in obs.items()}
        goal = {p: np.broadcast_to(v[-1], v.shape) for p, v in following.items()}
        steps |= obs | following | rerooted(goal, "goal_obs")
        naive.append(Naive(number, steps, texts, [True] * len(texts), (sample.path, number)))
    if not tasks:
        episodes = episodes.with_meta(task=[episode.tasks[0] for episode in naive])
    return episodes.select(["*", *COUNTERS]), naive


def subset(episodes, naive, rng):
    numbers = rng.integers(0, len(naive), rng.integers(2, 7)).tolist()
    return episodes[numbers], [naive[number] for number in numbers]


def trim(episodes, naive, rng):
    start, end = rng.integers(0, 4, 2).tolist()
    kept = [number for number, e in enumerate(naive) if len(e.tasks) > start + end]
    if not kept:
        return episodes, naive

    return episodes[kept].trim(start, end), [
        naive[number].part(start, len(naive[number].tasks) - end) for number in kept
    ]


def some_steps(episode, rng):
    return sorted(rng.choice(len(episode.tasks) + 1, 2, replace=False).tolist())


def trim_each(episodes, naive, rng):
    ranges = [some_steps(episode, rng) for episode in naive]
    starts, stops = np.array(ranges).T
    parts = [episode.part(*steps) for episode, steps in zip(naive, ranges)]
    return episodes.trim(starts, (episodes.lengths - stops).tolist()), parts


def as_segments(naive, segments):
    parts = []
    for number, segment in enumerate(segments):
        whole = naive[segment["episode"]]
        part = dataclasses.replace(whole.part(segment["start"], segment["stop"]), id=number)
        if segment["stop"] < len(whole.tasks):
            following = {p: v for p, v in part.steps.items() if p.startswith("next_obs")}
            goal = {p: np.broadcast_to(v[-1], v.shape) for p, v in following.items()}
            part.steps |= rerooted(goal, "goal_obs")
            part.knows_goal = True
        if "task" in segment:
            part.tasks = [segment["task"]] * len(part.tasks)
        parts.append(part)
    return parts


def cut(episodes, naive, rng):
    segments = []
    for number in rng.integers(0, len(naive), rng.integers(2, 7)).tolist():
        start, stop = some_steps(naive[number], rng)
        task = {"task": f"part {start}"} if rng.random() < 0.3 else {}
        segments.append({"episode": number, "start": start, "stop": stop, **task})
    return episodes.cut(segments), as_segments(naive, segments)


def cut_by_validity(episodes, naive, rng):
    segments = []
    for number, episode in enumerate(naive):
        for is_valid, run in itertools.groupby(
            range(len(episode.valid)), episode.valid.__getitem__
        ):
            steps = list(run)
            segments += [{"episode": number, "start": steps[0], "stop": steps[-1] + 1}] * is_valid
    if not segments:
        return episodes, naive
    return episodes.cut(by="step_valid"), as_segments(naive, segments)


def invalidate(episodes, naive, rng):
    valid = [(rng.random(len(episode.tasks)) < 0.85).tolist() for episode in naive]
    flags = iter(valid)
    marked = episodes.derive("step_valid", lambda episode, meta: next(flags), keys=[])
    return marked, [
        dataclasses.replace(e, valid=own, marked=e.marked or not all(own))
        for e, own in zip(naive, valid)
    ]


def relabel_one(episodes, naive, rng):
    number = int(rng.integers(len(naive)))
    changed = dataclasses.replace(naive[number], tasks=["one"] * len(naive[number].tasks))
    return episodes.with_meta(task={number: "one"}), [
        *naive[:number],
        changed,
        *naive[number + 1 :],
    ]


def subsample(episodes, naive, rng):
    k, how = int(rng.integers(2, 4)), str(rng.choice(["first", "last"]))

    def fewer(episode):
        firsts = np.arange(0, len(episode.tasks), k)
        lasts = np.minimum(firsts + k, len(episode.tasks)) - 1
        at_last = ("next_obs", "action") if how == "last" else ("next_obs",)
        steps = {p: v[lasts if p.startswith(at_last) else firsts] for p, v in episode.steps.items()}
        valid = [all(episode.valid[first : first + k]) for first in firsts]
        return dataclasses.replace(episode, steps=steps, tasks=episode.tasks[::k], valid=valid)

    return episodes.subsample(k, reduce={"action": how}), list(map(fewer, naive))


def relabel(episodes, naive, rng):
    texts = [f"label {number}" for number in rng.integers(0, 4, len(naive))]
    relabelled = [dataclasses.replace(e, tasks=[t] * len(e.tasks)) for e, t in zip(naive, texts)]
    return episodes.with_meta(task=texts), relabelled


def select_again(episodes, naive, rng):
    """Drops some of what costs no storage, and has it made anew."""
    dropped = [str(rng.choice(COUNTERS)), "goal_obs"]
    kept = [path for path in episodes.paths if path.split("/")[0] not in dropped]
    return episodes.select(kept).select(["*", *dropped]), naive


def through_pickle(episodes, naive, rng):
    return pickle.loads(pickle.dumps(episodes)), naive


def joined(parts, as_mixture=False):
    naive = [episode for _, own in parts for episode in own]
    renumbered = [dataclasses.replace(episode, id=n) for n, episode in enumerate(naive)]
    members = [episodes for episodes, _ in parts]
    return jaxtraj.concat(dict(enumerate(members)) if as_mixture else members), renumbered


def branch_and_join(episodes, naive, rng):
    parts = [chain(episodes, naive, rng, RESHAPINGS[:-1], 2) for _ in range(2)]
    rates = {part.info["fps"] for part, _ in parts}  # `subsample` may have made them differ.
    return joined(parts, as_mixture=len(rates) > 1 or "datasets" in episodes.info)


CURATINGS = [trim_each, cut, cut_by_validity, invalidate, invalidate, relabel_one]
RESHAPINGS = [subset, trim, subsample, relabel, select_again, through_pickle]
RESHAPINGS += [*CURATINGS, branch_and_join]


def chain(episodes, naive, rng, reshapings=RESHAPINGS, length=6):
    for number in rng.integers(0, len(reshapings), length):
        episodes, naive = reshapings[number](episodes, naive, rng)
    return episodes, naive


def in_common(episodes, naive):
    """Only leaves that every format can have, the task's under another name."""

    def total(steps):
        parts = [v.reshape(len(v), -1) for p, v in steps.items() if p.startswith("action")]
        return np.concatenate(parts, axis=1).astype(np.float64).max(axis=1)

    derived = episodes.derive("most", lambda episode, _: total(flat(episode)), keys="action")
    renamed = derived.select(
        {name: name for name in ("most", *COUNTERS[:2], "step_valid")} | {"said": "task_id"}
    )
    return renamed, [dataclasses.replace(e, steps={"most": total(e.steps)}) for e in naive]


def assert_agree(episodes, naive, atol=0, task_key="task_id"):
    assert [meta["task"] for meta in episodes.meta] == [episode.tasks[0] for episode in naive]
    expected = [
        episode.steps
        | {
            "episode_id": np.full(len(episode.tasks), episode.id, np.int32),
            "step_id": np.arange(len(episode.tasks), dtype=np.int32),
            "step_valid": np.array(episode.valid),
            task_key: np.array([episodes.tasks.index(text) for text in episode.tasks], np.int32),
        }
        for episode in naive
    ]
    for found, own, episode in zip(episodes, expected, naive, strict=True):
        if not episode.knows_goal:
            own |= {path: x for path, x in flat(found).items() if path.startswith("goal_obs")}
        assert_same(found, own, atol)
    order = np.random.default_rng(0).integers(0, episodes.num_steps, 40)
    steps = {path: np.concatenate([own[path] for own in expected])[order] for path in expected[0]}
    assert_same(jaxtraj.StepSource(episodes, valid=False).take(order), steps, atol)

    small = [path for path in episodes.paths if path.split("/")[0] in ("action", "most", "step_id")]
    offsets, trees = {"step_id": range(-2, 3)}, [{p: own[p] for p in small} for own in expected]
    windows = naive_windows(trees, offsets, valid=[episode.valid for episode in naive])
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* give no record")
        if windows:
            source = jaxtraj.WindowSource(episodes.select(small), offsets)
            assert_same(source.take(np.arange(len(source))), stack(windows))
    if len({episode.origin for episode in naive}) > 1:
        numbered = episodes.select("step_id").with_meta(n=range(len(naive)))
        sides = [{naive[m["n"]].origin for m in side.meta} for side in numbered.split(0.5)]
        assert not sides[0] & sides[1]


@pytest.mark.parametrize("name", sorted(writers()))
def test_chains_on_one_format(samples, name):
    for seed in range(3):
        rng = np.random.default_rng([seed, *name.encode()])
        start = begin(samples[name], rng)
        for _ in range(2):
            assert_agree(*chain(*start, rng), samples[name].atol)


@pytest.mark.parametrize("seed", range(8))
def test_a_chain_is_saved_as_it_is(samples, seed, tmp_path):
    rng = np.random.default_rng(seed)
    sample = samples[sorted(samples)[seed % len(samples)]]
    episodes, naive = chain(*begin(sample, rng), rng, CURATINGS, 4)
    episodes.save(tmp_path / "saved")
    assert_agree(load(tmp_path / "saved"), naive, sample.atol)


@pytest.mark.parametrize("seed", range(6))
def test_chains_across_formats(samples, seed):
    rng = np.random.default_rng(seed)
    names = ["lerobot_dataset", *rng.choice(sorted(samples), 3)]  # That one changes task midway.
    parts = [in_common(*chain(*begin(samples[name], rng), rng, length=seed % 3)) for name in names]
    # Their rates differ, which only a mixture may.
    whole = joined([parts[number] for number in rng.permutation(len(parts))], as_mixture=True)
    assert_agree(*whole, task_key="said")
    reshapings = [subset, trim, relabel, through_pickle, *CURATINGS]
    assert_agree(*chain(*whole, rng, reshapings), task_key="said")


def test_the_instructions_of_two_real_datasets_stay_with_their_episodes(real_data):
    paths = "recorded/lerobot/v30_video", "public/rlds_bridge"
    parts = [load(real_data / path, keys="task_id") for path in paths]
    both = jaxtraj.concat(parts)
    texts = [[e.tasks[n] for n in e.steps()["task_id"]] for e in (*parts, both)]
    assert texts[2] == texts[0] + texts[1]


def test_different_counters_under_one_name_are_not_joined():
    episodes = jaxtraj.from_steps({"action": np.zeros(4)}, [2, 2])
    with pytest.raises(jaxtraj.FormatError, match="as step_id.*as episode_id"):
        jaxtraj.concat([episodes.select({"n": name}) for name in ("step_id", "episode_id")])


@pytest.mark.parametrize("row", [(), (3,), (0,), (40, 40)])
def test_a_hundred_appends_stay_flat_and_right(row):
    rng = np.random.default_rng(0)
    values = [rng.random((int(rng.integers(1, 6)), *row)) for _ in range(100)]
    whole = jaxtraj.from_steps({"action": values[0]}, [len(values[0])])
    for more in values[1:]:
        whole = jaxtraj.concat([whole, jaxtraj.from_steps({"action": more}, [len(more)])])
    parts = whole._leaves["action"].column.parts
    assert len(parts) == 100 and not any(hasattr(part, "parts") for part in parts)
    order = rng.integers(0, whole.num_steps, 500)
    for copy in (whole, pickle.loads(pickle.dumps(whole))):
        assert_same(jaxtraj.StepSource(copy).take(order), {"action": np.concatenate(values)[order]})


@pytest.mark.parametrize("cache", ["all", "low_dim", "disk"])
def test_a_shuffled_batch_of_joined_frames_takes_only_its_own_memory(tmp_path, cache):
    import tracemalloc

    import h5py

    frames = np.random.default_rng(0).integers(0, 4, (5, 128, 128, 3), np.uint8)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        for number in range(40):
            file[f"traj_{number}/actions"] = np.zeros((4, 2))
            layout = {"chunks": (1, 128, 128, 3), "compression": "gzip"}
            file.create_dataset(f"traj_{number}/obs", data=frames + number, **layout)
    both = jaxtraj.concat([load(tmp_path / "a.h5", cache=cache) for _ in range(2)])
    source, order = jaxtraj.StepSource(both), np.random.default_rng(0).integers(0, 320, 200)
    tracemalloc.start()
    batch = source.take(order)["obs"]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    expected = frames[order % 4] + (order % 160 // 4).astype(np.uint8)[:, None, None, None]
    np.testing.assert_array_equal(batch, expected)
    assert peak < 1.2 * batch.nbytes


@pytest.mark.parametrize("cache", ["all", "low_dim", "disk", "none"])
def test_a_subsets_pickle_holds_only_its_own_rows(tmp_path, cache):
    import h5py

    with h5py.File(tmp_path / "a.h5", "w") as file:
        for number in range(100):
            file[f"traj_{number}/actions"] = np.full((20, 30), number, np.float64)
            file[f"traj_{number}/obs"] = np.full((21, 5000), number, np.uint8)
    episodes = load(tmp_path / "a.h5", cache=cache)
    whole, part = (pickle.dumps(jaxtraj.StepSource(e)) for e in (episodes, episodes[[70, 3]]))
    assert len(part) < len(whole) / 8
    batch = pickle.loads(part).take([0, 39])
    assert batch["action"][:, 0].tolist() == batch["obs"][:, 0].tolist() == [70, 3]
