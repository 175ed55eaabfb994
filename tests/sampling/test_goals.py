"""`Future` goals. Each value tells its episode and step, so a goal shows where it is from."""

import itertools
import pickle

import h5py
import jax
import numpy as np
import pytest
from builders.damage import STEPS, write_damaged
from helpers import CACHE_MODES, assert_same, flat, load, random_trees

import jaxtraj
from jaxtraj import Future
from jaxtraj._sampling import goals as draws

LENGTHS = (9, 1, 14, 2, 6)
GOALS = {
    "goal": Future("obs"),
    "near": Future("obs/where", max_steps=3),
    "later/reward": Future("reward", discount=0.8),
}


def numbered(lengths=LENGTHS, terminal=True, first=0):
    """Every leaf holds 1000 * (episode + 1) + step."""
    trees = []
    for number, length in enumerate(lengths, first):
        where = 1000 * (number + 1) + np.arange(length + terminal, dtype=np.int32)
        obs = {"where": where, "pair": np.stack([where, where], axis=1).astype(np.float32)}
        steps = where[:length]
        trees.append({"obs": obs, "action": steps, "reward": steps, "odd": steps % 2 == 1})
    return jaxtraj.from_episodes(trees)


def many(source, times=200):
    """Every record `times` times, as `batches` draws them."""
    return next(iter(jaxtraj.batches(source, times * len(source), num_threads=0)))


def pairs(batch, name, goal):
    """The distinct (where t is, where the goal is). The distance must be the one between them."""
    here = np.asarray(batch["obs"]["where"]).ravel()
    steps_to = np.asarray(batch["steps_to"][name]).ravel()
    assert steps_to.dtype == np.int32
    np.testing.assert_array_equal(np.asarray(flat(batch)[goal]).ravel(), here + steps_to)
    return set(zip(here.tolist(), (here + steps_to).tolist()))


def possible(here, last, max_steps=1000):
    """Every pair that may be drawn, where `last[episode + 1]` is an episode's last value."""
    found = set()
    for t in set(np.ravel(here).tolist()):
        later = range(t + 1, min(last[t // 1000], t + max_steps) + 1)
        found |= {(t, step) for step in later or [t]}
    return found


def assert_all_and_only_later_steps(batch, episodes, terminal):
    here = np.asarray(batch["obs"]["where"])
    last = {int(e["reward"][-1]) // 1000: int(e["reward"][-1]) for e in episodes}
    last_obs = {number: value + terminal(number - 1) for number, value in last.items()}
    assert pairs(batch, "goal", "goal/where") == possible(here, last_obs)
    assert pairs(batch, "near", "near") == possible(here, last_obs, 3)
    assert pairs(batch, "later/reward", "later/reward") == possible(here, last)
    np.testing.assert_array_equal(batch["goal"]["pair"][:, 1], batch["goal"]["where"])


VIEWS = {
    "all": lambda episodes: episodes,
    "subset": lambda episodes: episodes[[4, 0, 2]],
    "trim": lambda episodes: episodes[[0, 2, 4]].trim(start=2, end=3),
    "concat": lambda episodes: jaxtraj.concat([episodes[3:], episodes[:1].trim(end=1)]),
}
OPTIONS = {
    "plain": {},
    "drop": {"pad": "drop"},
    "stride": {"stride": 2, "pad": "zero"},
    "anchors": {"anchors": "odd"},
}


@pytest.mark.filterwarnings("ignore:.*give no record")
@pytest.mark.parametrize("terminal", [True, False])
@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize("view", VIEWS)
def test_a_goal_is_any_later_step_of_its_episode_and_nothing_else(view, options, terminal):
    episodes = VIEWS[view](numbered(terminal=terminal))
    arguments = {"offsets": {"action": [-1, 2]}, **OPTIONS[options]}
    source = jaxtraj.WindowSource(episodes, **arguments, goals=GOALS)
    batch = many(source, 300)
    assert_all_and_only_later_steps(batch, episodes, lambda _: terminal)
    assert_same(many(pickle.loads(pickle.dumps(source)), 300), batch)

    for key in ("goal", "near", "later", "steps_to"):
        del batch[key]
    assert_same(batch, many(jaxtraj.WindowSource(episodes, **arguments), 300))


def assert_frequencies(values, chances):
    """Within five standard errors, for the values 1, 2, ..."""
    counts, expected = np.bincount(values)[1:], np.array(chances) * len(values)
    assert len(counts) == len(expected) and sum(counts) == len(values)
    assert (np.abs(counts - expected) < 5 * np.sqrt(expected)).all()


DRAWERS = {
    "batches": lambda source, count: many(source, count),
    "sample": lambda source, count: jaxtraj.DeviceSource(source).sample(jax.random.key(1), count),
}


@pytest.mark.slow
@pytest.mark.parametrize("drawer", DRAWERS)
def test_the_distributions(drawer):
    first = numbered([12]).derive("first", lambda e, _: e["action"] == 1000, keys="action")
    goals = {
        "uniform": Future("obs"),
        "twin": Future("obs"),
        "near": Future("obs", max_steps=5),
        "geometric": Future("obs", discount=0.8),
        "both": Future("obs", discount=0.8, max_steps=3),
    }
    source = jaxtraj.StepSource(first, anchors="first", goals=goals)
    drawn = jax.device_get(DRAWERS[drawer](source, 200_000)["steps_to"])
    assert_frequencies(drawn["uniform"], [1 / 12] * 12)
    assert_frequencies(drawn["near"], [1 / 5] * 5)
    assert_frequencies(drawn["geometric"], [0.2 * 0.8**k for k in range(11)] + [0.8**11])
    assert_frequencies(drawn["both"], [0.2, 0.16, 0.64])
    # Goals are independent of each other, and of the row before.
    assert_frequencies(12 * (drawn["uniform"] - 1) + drawn["twin"], [1 / 144] * 144)
    assert_frequencies(12 * (drawn["twin"][1:] - 1) + drawn["twin"][:-1], [1 / 144] * 144)


def test_seeds_are_independent_for_one_record():
    source = jaxtraj.StepSource(numbered([4]), goals={"goal": Future("obs")})
    drawn = np.array([source.take(0, seed=seed)["steps_to"]["goal"] for seed in range(2001)])
    assert_frequencies(4 * (drawn[1:] - 1) + drawn[:-1], [1 / 16] * 16)


def test_in_take_a_goal_follows_from_the_seed_and_the_record():
    source = jaxtraj.StepSource(numbered(), goals=GOALS)
    whole = source.take(range(len(source)), seed=3)
    for indices in ([7, 7, -1, 12], [[1, 2], [20, 0]], 11, []):
        expected = jax.tree.map(lambda leaf, at=indices: leaf[np.array(at, int)], whole)
        assert_same(source.take(indices, seed=3), expected)
    assert_same(source[11], source.take(11))
    for other in (0, 3 + 2**32):
        assert (source.take(range(len(source)), seed=other)["near"] != whole["near"]).any()
    alone = jaxtraj.StepSource(numbered(), goals={"near": GOALS["near"]})
    assert (alone.take(range(len(source)), seed=3)["near"] == whole["near"]).all()


def test_in_batches_a_goal_follows_from_the_seed_and_the_position():
    source = jaxtraj.StepSource(numbered(), goals=GOALS)
    size, options = len(source), {"seed": 5, "shuffle": False, "num_epochs": 3}
    [whole] = jaxtraj.batches(source, 3 * size, **options)
    assert (whole["near"][:size] != whole["near"][size : 2 * size]).any()
    for more in ({"num_threads": 0}, {"start": 2}, {"remainder": "pad", "device": "all"}):
        found = list(jaxtraj.batches(source, 40, **options, **more))
        assert len(found) == 3 - more.get("start", 0)
        for number, batch in enumerate(found, more.get("start", 0)):
            rows = np.arange(40 * number, 40 * number + len(batch["action"])).clip(0, 3 * size - 1)
            batch.pop("mask", None)
            assert_same(batch, jax.tree.map(lambda leaf, rows=rows: leaf[rows], whole))

    plain, sliced = (jaxtraj.batches(source, 4, seed=5) for _ in range(2))
    sliced.set_slice(slice(1, None, 3))
    for batch, expected in zip(sliced, itertools.islice(plain, 1, 12, 3)):
        assert_same(batch, expected)


def test_a_state_belongs_to_its_goals():
    def iterator(**goal):
        goals = {"goal": Future("obs", **goal)} if goal else None
        return iter(jaxtraj.batches(jaxtraj.StepSource(numbered(), goals=goals), 8))

    first, second = iterator(max_steps=3), iterator(max_steps=np.int8(3))
    next(first)
    second.set_state(first.get_state())
    assert_same(next(second), next(first))
    for other in (iterator(), iterator(max_steps=4), iterator(max_steps=3, discount=0.5)):
        with pytest.raises(ValueError, match="other data or sampling options"):
            other.set_state(first.get_state())
    assert repr(jaxtraj.StepSource(numbered(), goals={})) == repr(jaxtraj.StepSource(numbered()))


@pytest.mark.slow
@pytest.mark.parametrize("device", ["all", "pmap"])
def test_on_devices_take_gives_the_hosts_goals(device):
    episodes = numbered()[[4, 0, 2]].trim(start=1, end=1)
    source = jaxtraj.WindowSource(episodes, {"action": [0, 1]}, goals=GOALS)
    on_device, indices = jaxtraj.DeviceSource(source, device), np.arange(24) % len(source)
    for seed in (0, 2**40 + 1):
        expected = jaxtraj.device_put(source.take(indices, seed=seed), device)
        assert_same(on_device.take(indices, seed=seed), expected)
    traced = jax.jit(lambda data, seed: data.take(indices, seed=seed))(on_device, 7)
    assert_same(traced, jaxtraj.device_put(source.take(indices, seed=7), device))


@pytest.mark.slow
def test_sample_draws_goals_from_its_key_and_keeps_its_records():
    episodes = numbered()[[4, 0, 1]]
    data = jaxtraj.DeviceSource(jaxtraj.StepSource(episodes, goals=GOALS))

    @jax.jit
    def scanned(data, keys):
        return jax.lax.scan(lambda _, key: (None, data.sample(key, 4000)), None, keys)[1]

    keys = jax.random.split(jax.random.key(0))
    both = jax.device_get(scanned(data, keys))
    batch = jax.tree.map(lambda leaf: leaf[0], both)
    assert_all_and_only_later_steps(batch, episodes, lambda _: True)
    assert_same(data.sample(keys[0], 4000), batch)
    plain = jaxtraj.DeviceSource(jaxtraj.StepSource(episodes)).sample(keys[0], 4000)
    np.testing.assert_array_equal(plain["action"], batch["action"])
    far = (both["action"] % 1000 == 0).all(axis=0) & (both["action"][0] == both["action"][1])
    assert (both["near"][0, far] != both["near"][1, far]).any()


@pytest.mark.slow
def test_a_stored_next_obs_gives_the_terminal_observation():
    steps = np.arange(4)
    trees = [{"obs": steps + n, "next_obs": -steps - n, "action": steps} for n in (10, 20)]
    source = jaxtraj.StepSource(jaxtraj.from_episodes(trees)[1:], goals={"goal": Future("obs")})
    for batch in (many(source), jaxtraj.DeviceSource(source).sample(jax.random.key(0), 800)):
        step = np.asarray(batch["action"] + batch["steps_to"]["goal"])
        assert set(step.tolist()) == {1, 2, 3, 4}
        np.testing.assert_array_equal(batch["goal"], np.array([20, 21, 22, 23, -23])[step])


def test_the_leaves_of_a_subtree_come_from_one_step_that_all_have():
    episodes = numbered().derive("obs/twice", lambda e, _: 2 * e["action"], keys="action")
    batch = many(jaxtraj.StepSource(episodes, goals=GOALS))
    np.testing.assert_array_equal(batch["goal"]["twice"], 2 * batch["goal"]["where"])
    assert (batch["goal"]["where"].max(), batch["near"].max()) == (5005, 5006)


@pytest.mark.parametrize("cache", CACHE_MODES)
def test_every_cache_mode_gives_the_files_frames(tmp_path, cache):
    path, _ = write_damaged(tmp_path, [])
    episodes = load(path, keys=["*", "episode_id", "step_id"], cache=cache)[1:]
    source = jaxtraj.WindowSource(episodes, {"obs": [-1, 0]}, goals={"goal": Future("obs/rgb")})
    batch = many(source, 2)
    steps = batch["step_id"] + batch["steps_to"]["goal"]
    with h5py.File(path) as file:
        frames = np.stack([file[f"traj_{number}/obs/rgb"] for number in range(5)])
    np.testing.assert_array_equal(batch["goal"], frames[batch["episode_id"], steps])
    assert steps.max() == STEPS
    assert_same(many(pickle.loads(pickle.dumps(source)), 2), batch)


@pytest.mark.filterwarnings("ignore:(?s).*are masked")
def test_a_record_is_masked_if_the_goal_that_it_drew_does_not_decode(tmp_path_factory):
    def batch_of(frames):
        path, _ = write_damaged(tmp_path_factory.mktemp("data"), frames, chunk=1, episodes=2)
        episodes = load(path, keys=["*", "episode_id", "step_id"], cache="low_dim")
        source = jaxtraj.StepSource(episodes, goals={"goal": Future("obs/rgb")})
        return next(iter(jaxtraj.batches(source, 96, on_error="mask", num_threads=0)))

    sound, found = batch_of([]), batch_of([(1, 10)])
    t, in_episode = sound["step_id"], sound["episode_id"] == 1
    lost = in_episode & ((t == 10) | (t + sound["steps_to"]["goal"] == 10))
    assert set(t[lost]) & set(t[in_episode & ~lost])  # The same record, with another goal.
    for leaf in flat(sound).values():
        leaf[lost] = 0
    assert_same(found, sound)


def on_host_and_device(source):
    yield many(source, 300)
    yield many(pickle.loads(pickle.dumps(source)), 300)
    data = jaxtraj.DeviceSource(source, jax.devices()[0])
    yield jax.device_get(data.sample(jax.random.key(0), 300 * len(source)))


def mixture():
    """Episodes 0 and 1 have a terminal observation, 2 and 3 a camera, and 4 a stored `next_obs`."""
    camera = numbered([4, 1], terminal=False, first=2).derive(
        "obs/rgb",
        lambda e, _: np.ones((1, 2, 2, 3), int) * e["action"][:, None, None, None],
        keys="action",
    )
    [tree] = numbered([3], first=4).select(["*", "next_obs"])
    parts = {"a": numbered([3, 2]), "b": camera, "c": jaxtraj.from_episodes([tree])}
    return jaxtraj.concat(parts, pad={"obs/pair": 3})


@pytest.mark.slow
def test_in_a_mixture_each_part_keeps_its_last_observation_and_absent_goals_are_zeros():
    episodes = mixture()[::-1]
    source = jaxtraj.StepSource(episodes, goals=GOALS)
    for batch in on_host_and_device(source):
        assert_all_and_only_later_steps(batch, episodes, lambda number: number not in (2, 3))
        goal, has_camera = batch["goal"], batch["dataset_id"] == 1
        np.testing.assert_array_equal(goal["rgb"][:, 1, 1, 2], goal["where"] * has_camera)
        assert not goal["pair"][:, 2].any()
        assert_same(batch["present"]["goal"], batch["present"]["obs"])
        assert batch["present"]["later"]["reward"].all()


@pytest.mark.slow
def test_a_mixtures_marks_have_no_time_axis_in_any_source():
    episodes = mixture()
    steps = jaxtraj.StepSource(episodes).take([0, 5])
    for source, indices in [
        (jaxtraj.EpisodeSource(episodes), [0, 2]),
        (jaxtraj.WindowSource(episodes, {"*": range(4)}, pad="zero"), [0, 5]),
    ]:
        batch = source.take(indices)
        assert batch["obs"]["pair"].shape == (2, 4, 3)
        assert not {"present", "dataset_id"} & set(batch["mask"])
        assert_same(batch["present"], steps["present"])
        assert batch["dataset_id"].tolist() == [0, 1]
        on_device = jaxtraj.DeviceSource(source, jax.devices()[0]).take(range(len(source)))
        assert_same(
            on_device, jaxtraj.device_put(source.take(range(len(source))), jax.devices()[0])
        )


def test_an_absent_camera_takes_one_row_on_a_device():
    frames = jaxtraj.from_steps({"obs": {"rgb": np.ones((3, 64, 64, 3), np.uint8)}}, [3])
    mixed = jaxtraj.concat([numbered([500]), frames], pad=True)
    data = jaxtraj.DeviceSource(jaxtraj.StepSource(mixed, goals={"goal": Future("obs")}))
    assert [len(array) for array in jax.tree.leaves(data) if array.ndim == 4] == [3 + 1]


@pytest.mark.slow
@pytest.mark.parametrize("terminal", [True, False])
def test_goals_follow_map_and_subsample(terminal):
    episodes = (
        numbered([7, 6, 1], terminal)
        .map({"obs/pair": np.negative})
        .subsample(3, reduce={"action": "first"})
    )
    ends = {1: [3, 6, 7], 2: [3, 6], 3: [1]} if terminal else {1: [3, 6], 2: [3], 3: []}
    for batch in on_host_and_device(jaxtraj.StepSource(episodes, goals={"goal": Future("obs")})):
        here, goal = batch["obs"]["where"], batch["goal"]["where"]
        found = set(zip(here.tolist(), goal.tolist(), batch["steps_to"]["goal"].tolist()))
        expected = set()
        for t in set(here.tolist()):
            later = [t - t % 1000 + step for step in ends[t // 1000] if step > t % 1000]
            expected |= {(t, step, k) for k, step in enumerate(later, 1)} or {(t, t, 0)}
        assert found == expected
        np.testing.assert_array_equal(batch["goal"]["pair"][:, 0], -goal)


def test_a_saved_copy_gives_the_same_goals(tmp_path):
    episodes = numbered([9, 14]).trim(start=1, end=3)
    episodes.save(tmp_path / "saved")
    sources = [jaxtraj.StepSource(e, goals=GOALS) for e in (episodes, load(tmp_path / "saved"))]
    assert_same(*map(many, sources))


def test_a_seed_keeps_its_goals():
    """These values never change. If this fails, the code is wrong, not the value."""
    goals = {"goal": Future("obs"), "far": Future("obs", discount=0.99, max_steps=200)}
    source = jaxtraj.StepSource(numbered([1000, 300]), goals=goals)

    def drawn(batch):
        return [batch["steps_to"][name].tolist() for name in goals]

    def streamed(**options):
        return drawn(next(iter(jaxtraj.batches(source, 4, **options))))

    records = [0, 1, 500, 1290]
    assert drawn(source.take(records)) == [[687, 980, 157, 4], [152, 57, 51, 10]]
    assert drawn(source.take(records, seed=2**63 + 1)) == [[856, 139, 100, 3], [200, 4, 15, 10]]
    assert streamed(seed=1) == [[21, 53, 271, 600], [80, 61, 100, 200]]
    assert streamed(seed=1, start=2**40) == [[188, 293, 337, 138], [88, 66, 27, 115]]
    assert "fingerprint='da826611dfcc80db3d7289f564d75767'" in repr(source)


EPISODES = jaxtraj.from_episodes(random_trees(np.random.default_rng(0), [3]))


@pytest.mark.parametrize(
    ("goals", "error", "message"),
    [
        (Future("obs"), TypeError, "maps new keys to goals"),
        ({"goal": "obs"}, TypeError, "maps new keys to goals"),
        ({"goal": Future("obs/stat")}, ValueError, "Did you mean 'obs/state'"),
        ({"": Future("obs")}, ValueError, "Use a name"),
        ({"obs": Future("obs")}, ValueError, "'obs' has no place"),
        ({"action/goal": Future("obs")}, ValueError, "has 'action' already"),
        ({"mask": Future("obs")}, ValueError, "'mask' has no place"),
        ({"steps_to/x": Future("obs")}, ValueError, "has 'steps_to' already"),
        ({"a": Future("obs"), "a/b": Future("obs")}, ValueError, "has 'a/b' already"),
    ],
)
def test_goals_that_make_no_sense_are_refused(goals, error, message):
    with pytest.raises(error, match=message):
        jaxtraj.StepSource(EPISODES, goals=goals)


def test_other_refusals():
    for options in ({"max_steps": 0}, {"discount": 1}, {"discount": 0}, {"discount": np.nan}):
        with pytest.raises(ValueError, match=next(iter(options))):
            Future("obs", **options)
    with pytest.raises(TypeError, match="slash paths"):
        Future(["obs"])
    clashing = EPISODES.select({"steps_to": "reward", "obs": "obs"})
    assert "steps_to" in jaxtraj.StepSource(clashing)[0]
    with pytest.raises(ValueError, match="key named 'steps_to'"):
        jaxtraj.StepSource(clashing, goals={"goal": Future("obs")})
    source = jaxtraj.StepSource(EPISODES, goals={"goal": Future("obs")})
    for taker in (source, jaxtraj.DeviceSource(source)):
        with pytest.raises(TypeError, match="`seed` must be an integer"):
            taker.take([0], seed=jax.random.key(0))


def test_one_draw_is_that_of_a_batch_for_any_record_number():
    numbers, room = np.array([0, 2**32 - 1, 2**32, 2**42 + 5]), np.array([7, 0, 2**31, 900])
    key = draws.host_key("goal", 0)
    for quantiles in (None, draws.quantiles_of(0.99)):
        expected = draws.distances(np, draws.random_bits(key, numbers), room, None, quantiles)
        pairs = zip(numbers.tolist(), room.tolist())
        found = [draws.one_distance(key.item(), *pair, None, quantiles) for pair in pairs]
        assert found == expected.tolist()
