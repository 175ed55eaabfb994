"""One of two processes on loopback, with two CPU devices each. `test_hosts.py` starts them."""

import itertools
import json
import sys

import jax
import numpy as np
from helpers import flat, random_trees
from jax.sharding import Mesh

import jaxtraj


def make_source(seed=0, lengths=(40, 13, 50)):
    trees = random_trees(np.random.default_rng(seed), lengths)
    episodes = jaxtraj.from_episodes(trees, meta={"task": list("abb")})
    return jaxtraj.WindowSource(episodes, {"obs": [-1, 0], "action": range(3)})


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


def main(port, process, saved_state):
    address = f"127.0.0.1:{port}"
    jax.config.update("jax_num_cpu_devices", 2)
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

    iterator.set_state(saved_state | {"next_batch": process})
    attempts = {
        "position": lambda: next(iterator),
        "seed": lambda: jaxtraj.batches(source, 16, device="all", seed=process),
        "batch_size": lambda: jaxtraj.batches(source, 16 + process, device="pmap"),
        "episodes": lambda: jaxtraj.batches(make_source(0, (9, 9, 9 + process)), 4, device="all"),
        "values": lambda: jaxtraj.DeviceSource(make_source(process)),
        "local": lambda: jaxtraj.device_put(own),
    }
    report["refusals"] = {name: refusal(attempt) for name, attempt in attempts.items()}
    print("\nreport", json.dumps(report))


if __name__ == "__main__":
    main(*map(json.loads, sys.argv[1:]))
