"""Every form of `device`, on 8 simulated devices."""

import ast
import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_same, flat, load, random_case, random_trees
from jax._src import mesh_utils
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from samples import write_sample

import jaxtraj
from jaxtraj._arrays.dtypes import rounded
from jaxtraj._devices.jax_versions import enable_x64, shard_map, use_mesh
from jaxtraj._devices.placement import Placement
from jaxtraj._devices.transfer import put_stacked

DEVICES = np.array(jax.devices())
AUTO = Mesh(DEVICES.reshape(4, 2), ("data", "model"))
EXPLICIT = jax.make_mesh((4, 2), ("data", "model"), axis_types=(AxisType.Explicit,) * 2)
ALL = NamedSharding(Mesh(DEVICES, ("data",)), P("data"))
# Each form, and the sharding that it should give.
ON_ONE = jax.device_put(0, DEVICES[5]).sharding
FORMS = {
    "all": ("all", ALL),
    "pmap": ("pmap", ALL),
    "device": (DEVICES[5], ON_ONE),
    "sharding of one device": (ON_ONE, ON_ONE),
    "auto mesh": (AUTO, NamedSharding(AUTO, P("data"))),
    "explicit mesh": (EXPLICIT, NamedSharding(EXPLICIT, P("data"))),
    "both axes": (NamedSharding(AUTO, P(("model", "data"))),) * 2,
    "long spec": (
        NamedSharding(EXPLICIT, P("model", None, None)),
        NamedSharding(EXPLICIT, P("model")),
    ),
    "replicated": (NamedSharding(AUTO, P()),) * 2,
}


@pytest.fixture(scope="module")
def source():
    episodes = jaxtraj.from_episodes(random_trees(np.random.default_rng(0), [40, 13, 51]))
    episodes = episodes.derive("wide", lambda _, meta: np.arange(meta["length"]), keys=[])
    return jaxtraj.WindowSource(
        episodes, {"obs": [-1, 0], "action": range(4)}, pad={"action": "zero"}
    )


def assert_placed(batch, host, form):
    host = flat(host)
    for path, leaf in flat(batch).items():
        expected = np.asarray(jnp.asarray(host.pop(path)))
        if form == "pmap":
            expected = expected.reshape(8, -1, *expected.shape[1:])
        assert_same({path: leaf}, {path: expected})
        assert leaf.sharding.is_equivalent_to(FORMS[form][1], leaf.ndim) and leaf.committed
    assert not host


@pytest.mark.parametrize("form", FORMS)
def test_every_route_places_the_same_batch(source, form):
    device, indices = FORMS[form][0], jaxtraj.Sampler(source).indices(0, 16)
    assert_placed(jaxtraj.device_put(source.take(indices), device), source.take(indices), form)
    assert_placed(jaxtraj.DeviceSource(source, device).take(indices), source.take(indices), form)
    # Long enough for batches that travel stacked, singly, and short.
    streams = [list(jaxtraj.batches(source, 16, num_epochs=21, device=d)) for d in (device, None)]
    assert len(streams[0]) == 137
    for number in (0, 127, 128, 136):
        assert_placed(streams[0][number], streams[1][number], form)


@pytest.mark.parametrize("transform", [None, lambda batch, _: batch])
@pytest.mark.parametrize("form", ["all", "auto mesh", "explicit mesh", "pmap"])
def test_batches_enter_programs_with_no_transfer_and_one_compilation(source, form, transform):
    device, sharding = FORMS[form]
    traces = []

    def total(batch):
        traces.append(1)
        return batch["action"].sum()

    def summed(batch):
        return jax.lax.psum(total(batch), "data")

    programs = [
        jax.jit(total, in_shardings=(sharding,)),
        jax.jit(shard_map(summed, mesh=sharding.mesh, in_specs=P("data"), out_specs=P())),
    ]
    if form == "pmap":
        programs = [jax.pmap(summed, "data")]
    options = {"transform": transform, "num_epochs": 12, "remainder": "drop"}
    with jax.transfer_guard("disallow"):
        for batch, host in zip(
            *(jaxtraj.batches(source, 16, device=d, **options) for d in (device, None))
        ):
            for program in programs:
                np.testing.assert_allclose(
                    jax.device_get(program(batch)), host["action"].sum(), 1e-5
                )
    assert len(traces) == len(programs)


@pytest.mark.slow
def test_a_loop_that_never_waits_stays_close_to_its_results(source):
    """Some 30 steps ahead, XLA's all-reduce deadlocks on simulated devices."""

    @jax.jit
    def slow_step(state, batch):
        return jax.lax.fori_loop(0, 20, lambda _, x: jnp.tanh(x @ x), state + batch["reward"].sum())

    states = [jnp.ones((64, 64))]
    for batch in itertools.islice(jaxtraj.batches(source, 8, device="all"), 20):
        assert all(state.is_ready() for state in states[:-5])
        states.append(slow_step(states[-1], batch))
    jax.block_until_ready(states)


@pytest.mark.parametrize("form", FORMS)
def test_batches_that_travel_stacked_are_placed_like_others(source, form):
    """Simulated devices never take this route by themselves; accelerators do."""
    indices = np.arange(48).reshape(3, 16)
    placed = put_stacked(source.take(indices), 3, Placement.of(FORMS[form][0]))
    for batch, own in zip(placed, indices, strict=True):
        assert_placed(batch, source.take(own), form)


def test_a_batch_that_does_not_divide_gives_both_numbers(source):
    for attempt in (
        lambda: jaxtraj.device_put(source.take(range(12))),
        lambda: jaxtraj.device_put(source.take(range(12)), "pmap"),
        lambda: jaxtraj.batches(source, 12, device="all"),
        lambda: jaxtraj.batches(source, 12, device="pmap"),
        lambda: jaxtraj.batches(
            jaxtraj.StepSource(source.episodes[1:].trim(2)), 16, num_epochs=1, device="all"
        ),
        lambda: jaxtraj.DeviceSource(source).sample(jax.random.key(0), 12),
    ):
        with pytest.raises(ValueError, match="12 rows.* 8 devices"):
            attempt()
    with pytest.raises(ValueError, match="Axis 1 of the leaf 'x' has size 3"):
        jaxtraj.device_put({"x": np.ones((4, 3))}, NamedSharding(AUTO, P("data", "model")))


def test_any_pytree_with_scalars_and_foreign_byte_order():
    batch = jaxtraj.device_put((np.arange(8, dtype=">i8"), [3.0, None], jnp.ones(8)))
    assert batch[0].dtype == np.int32 and batch[0].tolist() == list(range(8))
    assert batch[1][0].sharding.is_fully_replicated and batch[2].sharding == ALL


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (np.full(8, 1700000000123456789), "1700000000123456789.*int32"),
        (np.full(8, -(2**31) - 1), "-2147483649"),
        (np.full(8, 2**32, np.uint64), "uint32"),
        (1.75e9 + np.arange(8) / 10, "would become 1750000000.0 in float32"),
        (np.array([np.nan, *[0.1] * 6, -(2.0**24) - 1]), "-16777217.0"),
        (np.full(8, 1 + 1e10j + 1j), "complex64"),
        (np.full(8, 1e300), "does not fit in float32"),
        (np.array(["pick"] * 8), "is text"),
    ],
)
def test_what_would_wrap_or_round_or_is_text_names_the_leaf(values, message):
    source = jaxtraj.StepSource(jaxtraj.from_steps({"obs": {"stamp": values}}, [8]))
    for attempt in (
        lambda: jaxtraj.device_put(source.take(range(8))),
        lambda: next(iter(jaxtraj.batches(source, 8, device="all"))),
        lambda: jaxtraj.DeviceSource(source),
    ):
        with pytest.raises((TypeError, ValueError), match=f"'obs/stamp'.*{message}"):
            attempt()


def test_floats_that_are_small_or_exact_narrow():
    values = np.array([0.1, 2**24 - 0.25, -(2**24), 2.0**100, np.inf, -np.inf, np.nan, 1e-300])
    np.testing.assert_array_equal(jaxtraj.device_put(values), values.astype("f4"), strict=True)


@pytest.mark.parametrize("dtype", ["f8", ">f8", "i4", "i8", "u8"])
def test_the_rule_for_rounding_agrees_with_exact_arithmetic(dtype):
    rng = np.random.default_rng(0)
    largest = 2**63 if np.dtype(dtype).kind == "f" else int(np.iinfo(dtype).max)
    powers = rng.integers(20, largest.bit_length(), 200).tolist()
    for number in [largest, *(2**power + int(rng.integers(-2, 3)) for power in powers)]:
        values = np.array([1, number], dtype)
        value, result = values[1].item(), values.astype("f4")[1].item()
        expected = value if value >= 2**24 and value != result else None
        assert rounded(values, values.astype("f4")) == expected


@pytest.mark.parametrize("view", [None, "next_obs", "goal"])
def test_what_the_error_about_unix_times_offers_works(tmp_path, view):
    times = 1.75e9 + np.arange(9) / 10
    jaxtraj.from_episodes([{"obs": {"t": times}, "action": np.ones((8, 2))}]).save(tmp_path / "a")
    keys = ["*", "next_obs"] if view == "next_obs" else ["*"]
    goals = {"goal": jaxtraj.Future("obs")} if view == "goal" else {}

    def placed(episodes):
        return jaxtraj.device_put(jaxtraj.WindowSource(episodes, {}, goals=goals).take(range(8)))

    episodes = load(tmp_path / "a", keys=keys)
    with pytest.raises(ValueError, match="`derive`") as refusal:
        placed(episodes)
    dtypes = ast.literal_eval(re.search(r"dtypes=({.*})", str(refusal.value))[1])
    accepted = placed(load(tmp_path / "a", keys=keys, dtypes=dtypes))
    np.testing.assert_array_equal(accepted["obs"]["t"], times[:8].astype("f4"))
    assert ("episodes.derive(" in str(refusal.value)) == (view != "next_obs")
    if view != "next_obs":
        call = re.search(r"episodes\.derive\(.*?\)\.", str(refusal.value))[0][:-1]
        np.testing.assert_allclose(placed(eval(call))["obs"]["t"], np.arange(8) / 10, atol=1e-6)
    with enable_x64(True):
        np.testing.assert_array_equal(placed(episodes)["obs"]["t"], times[:8])


@pytest.mark.slow
def test_sixty_four_bit_mode_reaches_the_reading_threads():
    source = jaxtraj.StepSource(jaxtraj.from_steps({"stamp": np.full(8, 2**40)}, [8]))
    with enable_x64(True):
        assert next(iter(jaxtraj.batches(source, 8, device="all")))["stamp"].tolist() == [2**40] * 8
        assert (
            jaxtraj.DeviceSource(source).sample(jax.random.key(0), 8)["stamp"].tolist()
            == [2**40] * 8
        )


def test_a_transform_may_change_shapes_from_batch_to_batch(source):
    def ragged(batch, rng):
        return {"action": batch["action"][:, : rng.integers(1, 5)]}

    streams = [jaxtraj.batches(source, 8, transform=ragged, device=d) for d in (DEVICES[0], None)]
    for found, expected in itertools.islice(zip(*streams), 280):
        assert_same(found, expected)


@pytest.mark.filterwarnings("ignore:.*give no record")
@pytest.mark.parametrize("seed", range(12))
def test_device_windows_equal_the_hosts(seed):
    trees, offsets, options = random_case(seed)
    episodes = jaxtraj.from_episodes(trees).select(["*", "goal_obs", "episode_id", "step_id"])[::-2]
    source = (
        jaxtraj.WindowSource(episodes, offsets, **options)
        if seed % 4
        else jaxtraj.EpisodeSource(episodes)
    )
    indices = np.arange(-len(source), len(source))
    on_device = jaxtraj.DeviceSource(source, DEVICES[0])
    assert_same(jax.jit(lambda s, i: s.take(i))(on_device, indices), source.take(indices))


def test_only_a_subsets_rows_are_copied_and_next_obs_shares_them(tmp_path):
    episodes = load(
        write_sample("maniskill.h5", tmp_path).path,
        keys=["obs/camera/rgb", "next_obs"],
        cache="low_dim",
    )
    source = jaxtraj.StepSource(episodes[[6, 2]])
    on_device = jaxtraj.DeviceSource(source)
    assert [leaf.shape for leaf in jax.tree.leaves(on_device) if leaf.ndim > 1] == [(9, 40, 36, 3)]
    assert_same(on_device.take(np.arange(8) % 7), source.take(np.arange(8) % 7))


@pytest.mark.slow
@pytest.mark.parametrize("form", ["all", "explicit mesh", "device"])
def test_a_loop_in_scan_needs_no_host_and_holds_no_data_as_a_constant(form):
    values = np.arange(50_000, dtype=np.float32) % 10
    source = jaxtraj.StepSource(jaxtraj.from_steps({"x": values}, [20_000, 30_000]))
    on_device = jaxtraj.DeviceSource(source, FORMS[form][0])

    @jax.jit
    def run(source):
        def step(_, key):
            return None, source.sample(key, 64)["x"]

        return jax.lax.scan(step, None, jax.random.split(jax.random.key(0), 200))[1]

    with jax.transfer_guard("disallow"):
        drawn = jax.device_get(run(on_device))
    assert np.abs(np.bincount(drawn.ravel().astype(int)) / drawn.size - 0.1).max() < 0.012
    program = run.lower(on_device)
    assert len(program.as_text()) < 60_000 and "all-gather" not in program.compile().as_text()


@pytest.mark.slow
def test_inside_the_users_own_shard_map(source):
    def local(source, indices):
        return source.take(indices)["action"]

    gather = shard_map(local, mesh=ALL.mesh, in_specs=(P(), P("data")), out_specs=P("data"))
    found = gather(jaxtraj.DeviceSource(source), jnp.arange(8))
    np.testing.assert_array_equal(found, source.take(range(8))["action"])


def test_host_indices_are_checked_and_data_that_cannot_fit_is_refused(source, limits):
    with pytest.raises(IndexError, match="no record 104"):
        jaxtraj.DeviceSource(source).take([104] * 8)
    limits(device_free_memory=lambda: 8000)
    with pytest.raises(MemoryError, match=r"needs \d.\d kB on each device.*1.0 kB free.*joints"):
        jaxtraj.DeviceSource(source)


@pytest.mark.slow
def test_under_the_users_own_mesh_and_transfer_guard(source):
    elsewhere, on_mesh = jaxtraj.DeviceSource(source), jaxtraj.DeviceSource(source, EXPLICIT)
    with use_mesh(EXPLICIT), jax.transfer_guard("disallow"):
        found = [on_mesh.take(range(8))]
        for device, threads in itertools.product(("all", DEVICES[0], EXPLICIT), (0, 1)):
            batches = jaxtraj.batches(source, 8, shuffle=False, device=device, num_threads=threads)
            found.append(next(iter(batches)))
        with pytest.raises(ValueError, match="device=mesh"):
            elsewhere.take(range(8))
    for batch in found:
        np.testing.assert_array_equal(batch["action"], source.take(range(8))["action"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mesh", "spec"),
    [
        (Mesh(DEVICES[::-1], ("x",)), P("x")),
        (Mesh(DEVICES[2:6], ("data",)), P("data")),
        (AUTO, P(("data", "model"))),
        (EXPLICIT, P("data")),
        (jax.make_mesh((2, 4), ("model", "data"), axis_types=(AxisType.Explicit,) * 2), P("data")),
        (jax.make_mesh((4, 2), ("x", "model"), axis_types=(AxisType.Explicit,) * 2), P("x")),
    ],
)
def test_all_follows_the_mesh_that_is_set(source, mesh, spec):
    host = source.take(range(8))
    columns = P(None, "model") if "model" in mesh.axis_names else P()
    weights = jax.device_put(np.ones((2, 4), np.float32), NamedSharding(mesh, columns))
    loss = jax.jit(lambda weights, batch: (batch["action"] @ weights).sum())
    with use_mesh(mesh):
        for batch in (
            next(iter(jaxtraj.batches(source, 8, shuffle=False, device="all"))),
            jaxtraj.device_put(host),
            jaxtraj.DeviceSource(source).take(range(8)),
        ):
            assert batch["action"].sharding.is_equivalent_to(NamedSharding(mesh, spec), 3)
            assert batch["action"].sharding.mesh == mesh
            np.testing.assert_allclose(loss(weights, batch), 4 * host["action"].sum(), 1e-5)
        np.testing.assert_array_equal(jax.jit(jaxtraj.device_put)(host)["action"], host["action"])
        assert jaxtraj.device_put(host, "pmap")["action"].shape == (8, 1, 4, 2)


@pytest.mark.slow
def test_without_a_mesh_all_has_the_device_order_of_make_mesh(source, monkeypatch):
    """As on TPUs, where JAX orders the devices in a ring."""
    ring = [0, 2, 4, 6, 7, 5, 3, 1]
    monkeypatch.setitem(
        mesh_utils.device_kind_handler_dict,
        DEVICES[0].device_kind,
        lambda shape, devices, **_: np.array(devices)[ring].reshape(shape),
    )
    mesh = jax.make_mesh((8,), ("data",), axis_types=(AxisType.Auto,))
    assert [device.id for device in mesh.devices] == ring
    batch = next(iter(jaxtraj.batches(source, 8, shuffle=False, device="all")))
    assert batch["action"].sharding == NamedSharding(mesh, P("data"))
    np.testing.assert_array_equal(batch["action"], source.take(range(8))["action"])
    assert jaxtraj.device_put(source.take(range(8)), "pmap")["action"].sharding == ALL


@pytest.mark.parametrize(("flag", "value"), [("nans", np.nan), ("infs", np.inf)])
def test_data_that_is_not_finite_travels_stacked_while_jax_debugs(flag, value):
    values = np.where(np.arange(999) == 500, value, 1).astype(np.float32)
    source = jaxtraj.StepSource(jaxtraj.from_steps({"depth": values}, [999]))
    jax.config.update(f"jax_debug_{flag}", True)
    try:
        batches = jaxtraj.batches(source, 16, shuffle=False, device=DEVICES[0])
        found = [np.asarray(batch["depth"]) for batch in itertools.islice(batches, 62)]
    finally:
        jax.config.update(f"jax_debug_{flag}", False)
    np.testing.assert_array_equal(np.concatenate(found), values[:992])
