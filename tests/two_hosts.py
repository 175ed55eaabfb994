"""One of two processes on loopback, with two CPU devices each. `test_hosts.py` starts them."""

import functools
import itertools
import json
import sys
import threading
import warnings
from unittest import mock

import grain
import jax
import numpy as np
from helpers import flat, random_trees
from jax.sharding import Mesh

import jaxtraj
from jaxtraj._batches import dataset, prefetch

SCHEDULE = [(0, {"a": 1}), (40, {"a": 1, "b": 2})]
WEIGHTED = {"balance": "task", "weights": SCHEDULE, "step_weights": "weight", "pool": 16, "run": 4}


def make_source(seed=0, lengths=(40, 13, 50)):
    trees = random_trees(np.random.default_rng(seed), lengths)
    episodes = jaxtraj.from_episodes(trees, meta={"task": list("abb")})
    episodes = episodes.derive("weight", lambda _, meta: np.arange(meta["length"]), keys=[])
    goals = {"goal": jaxtraj.Future("obs/state"), "soon": jaxtraj.Future("reward", discount=0.5)}
    return jaxtraj.WindowSource(episodes, {"obs": [-1, 0], "action": range(3)}, goals=goals)


def assert_shards(batch, whole):
    whole = flat(whole)
    for path, leaf in flat(batch).items():
        assert leaf.shape == whole[path].shape
        for shard in leaf.addressable_shards:
            np.testing.assert_array_equal(shard.data, whole[path][shard.index])


def refusal(attempt):
    try:
        attempt()
    except ValueError as error:
        return str(error)
    return "accepted"


def collectives_after_a_restore(source, saved_state):
    """The threads that compare positions, with and without Grain's thread above the iterator."""
    threads, compare = [], dataset.require_agreement

    def noting(*arguments):
        threads.append(threading.current_thread().name)
        compare(*arguments)

    plain = jaxtraj.batches(source, 16, device="all")
    prefetched = grain.experimental.ThreadPrefetchIterDataset(plain, prefetch_buffer_size=2)
    with mock.patch.object(dataset, "require_agreement", noting):
        for iterator in map(iter, (plain, prefetched)):
            iterator.set_state(saved_state)
            iterator.start_prefetch()
            assert_shards(next(iterator), next(iter(jaxtraj.batches(source, 16, start=5))))
            iterator.close()
    return threads


def stacks_for_a_local_device(source):
    with mock.patch.object(prefetch, "put_stacked", wraps=prefetch.put_stacked) as put_stacked:
        next(iter(jaxtraj.batches(source, 8, device=jax.local_devices()[0])))
    return put_stacked.call_count


def under_the_transfer_guard(source):
    whole = source.take(range(8))
    jax.config.update("jax_transfer_guard", "disallow")  # For the reading threads too.
    try:
        found = [
            next(iter(jaxtraj.batches(source, 8, shuffle=False, device="all"))),
            jaxtraj.device_put(whole, local=False),
            jaxtraj.DeviceSource(source).take(range(8)),
        ]
        next(iter(jaxtraj.batches(source, 8, device="pmap")))
    finally:
        jax.config.update("jax_transfer_guard", "allow")
    for batch in found:
        assert_shards(batch, whole)


def warnings_while_masking(path):
    """Only the host that holds a damaged record meets it, and the two stay in step."""
    source = jaxtraj.StepSource(jaxtraj.load(path, cache="low_dim"))
    options = {"num_epochs": 1, "shuffle": False, "remainder": "pad", "on_error": "mask"}
    with warnings.catch_warnings(action="ignore"):
        wholes = list(jaxtraj.batches(source, 16, **options))
    with warnings.catch_warnings(record=True, action="always") as caught:
        masked = jaxtraj.batches(source, 16, device="all", **options)
        for batch, whole in zip(masked, wholes, strict=True):
            assert_shards(batch, whole)
    return [str(warning.message) for warning in caught if warning.category is UserWarning]


def refusals_of_one_late_value():
    """It falls to the second host, in the third batch."""
    refusals = []
    for value in (1.75e9 + 0.1, 2**40):
        steps = {"stamp": np.where(np.arange(64) == 45, value, 0), "x": np.arange(64.0)}
        episodes = jaxtraj.from_steps(steps, [30, 34])
        source = jaxtraj.StepSource(episodes)
        batches = functools.partial(jaxtraj.batches, batch_size=16, shuffle=False, device="all")
        attempts = [
            functools.partial(batches, source),
            functools.partial(
                batches, jaxtraj.WindowSource(episodes, {"stamp": range(4)}, stride=4)
            ),
            functools.partial(batches, source, transform=lambda batch, _: batch),
            functools.partial(batches, source, record_transform=lambda record, _: record),
            functools.partial(
                batches, source, transform=jaxtraj.Normalizer.fit(source, {"x": "standard"})
            ),
            functools.partial(jaxtraj.DeviceSource, source),
            functools.partial(jaxtraj.device_put, steps, local=False),
        ]
        refusals += map(refusal, attempts)
        scaled = jaxtraj.Normalizer.fit(source, {"stamp": "standard"})
        for harmless in (lambda batch, _: batch["x"], scaled):
            assert len(list(batches(source, transform=harmless, num_epochs=1))) == 4
    return refusals


def under_a_schedule_and_step_weights(source):
    """Returns the state, from inside the second stage."""
    options = WEIGHTED
    iterator = iter(jaxtraj.batches(source, 16, device="all", **options))
    for whole in itertools.islice(jaxtraj.batches(source, 16, **options), 6):
        assert_shards(next(iterator), whole)
    shares = {"balance": "task", "step_weights": "weight"}
    spread = jaxtraj.DeviceSource(source, **shares)
    alone = jaxtraj.DeviceSource(source, jax.local_devices()[0], **shares)
    key = jax.random.key(0)
    assert_shards(spread.sample(key, 8), jax.device_get(alone.sample(key, 8)))
    return iterator.get_state()


def main(port, process, saved_state, damaged_file):
    address = f"127.0.0.1:{port}"
    jax.config.update("jax_num_cpu_devices", 2)
    jax.config.update("jax_cpu_collectives_implementation", "gloo")  # Old JAX has no default.
    jax.distributed.initialize(
        address, 2, process, cluster_detection_method="deactivate", coordinator_bind_address=address
    )
    source, devices = make_source(), np.array(jax.devices())
    forms = {
        "all": "all",
        "model spans hosts": Mesh(devices.reshape(2, 2).T, ("data", "model")),
        "model within hosts": Mesh(devices.reshape(2, 2), ("data", "model")),
        "interleaved": Mesh(devices[[0, 2, 3, 1]], ("data",)),
    }
    options = {"num_epochs": 2, "remainder": "pad", "balance": "task"}
    wholes = list(jaxtraj.batches(source, 16, **options))
    report = {}
    for name, device in forms.items():
        read = set()

        def record_size(batch, _, read=read):
            read.add(len(batch["action"]))
            return batch

        batches = jaxtraj.batches(source, 16, device=device, transform=record_size, **options)
        for batch, whole in zip(batches, wholes, strict=True):
            assert_shards(batch, whole)
        report[name] = read.pop()
        assert_shards(jaxtraj.device_put(wholes[0], device, local=False), wholes[0])
        assert_shards(jaxtraj.DeviceSource(source, device).take(range(8)), source.take(range(8)))

    sampled = jaxtraj.DeviceSource(source).sample(jax.random.key(0), 8)
    alone = jaxtraj.DeviceSource(source, jax.local_devices()[0]).sample(jax.random.key(0), 8)
    assert_shards(sampled, jax.device_get(alone))

    own = jax.tree.map(lambda leaf: leaf[8 * process : 8 * process + 8], wholes[0])
    assert_shards(jaxtraj.device_put(own, local=True), wholes[0])
    total = jax.pmap(lambda batch: jax.lax.psum(batch["reward"].sum(), "i"), "i")
    for batch in (
        next(iter(jaxtraj.batches(source, 16, device="pmap", **options))),
        jaxtraj.device_put(own, "pmap", local=True),
        jaxtraj.device_put(wholes[0], "pmap", local=False),
        jaxtraj.DeviceSource(source, "pmap").take(
            jaxtraj.Sampler(source, balance="task").indices(0, 16)
        ),
    ):
        np.testing.assert_array_equal(batch["reward"], own["reward"].reshape(2, 4))
        np.testing.assert_allclose(total(batch), wholes[0]["reward"].sum(), rtol=1e-5)

    noise = jaxtraj.batches(source, 4, device="all", transform=lambda _, rng: rng.random(2))
    report["noise"] = next(iter(noise)).addressable_data(0).item()

    iterator = iter(jaxtraj.batches(source, 16, device="all"))
    iterator.set_state(saved_state)
    for batch, whole in itertools.islice(zip(iterator, jaxtraj.batches(source, 16, start=5)), 3):
        assert_shards(batch, whole)
    report["state"] = iterator.get_state()

    report["collectives"] = collectives_after_a_restore(source, saved_state)
    report["weighted"] = under_a_schedule_and_step_weights(source)
    report["stacks"] = stacks_for_a_local_device(source)
    report["warnings"] = warnings_while_masking(damaged_file)
    report["late"] = refusals_of_one_late_value()
    under_the_transfer_guard(source)

    iterator.set_state(saved_state | {"next_batch": process})
    attempts = {
        "position": lambda: next(iterator),
        "seed": lambda: jaxtraj.batches(source, 16, device="all", seed=process),
        "sampler": lambda: jaxtraj.batches(
            source, 16, device="all", balance="task", weights=[*SCHEDULE, (99 + process, {"b": 1})]
        ),
        "shares": lambda: jaxtraj.DeviceSource(
            source, balance="task", weights={"a": process, "b": 1}
        ),
        "on_error": lambda: jaxtraj.batches(
            source, 16, device="all", on_error=("raise", "mask")[process]
        ),
        "batch_size": lambda: jaxtraj.batches(source, 16 + process, device="pmap"),
        "episodes": lambda: jaxtraj.batches(make_source(0, (9, 9, 9 + process)), 4, device="all"),
        "values": lambda: jaxtraj.DeviceSource(make_source(process)),
        "local": lambda: jaxtraj.device_put(own),
    }
    report["refusals"] = {name: refusal(attempt) for name, attempt in attempts.items()}
    print("\nreport", json.dumps(report))


if __name__ == "__main__":
    main(*map(json.loads, sys.argv[1:]))
