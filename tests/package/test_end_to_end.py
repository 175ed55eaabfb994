"""From bags to a resumed run, through the public names alone. As a script, it is one host."""

import itertools
import json
import shutil
import sys
import uuid
import zlib
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxtraj

ROOT = Path(__file__).parents[2]
BATCH, STOP, END = 16, 6, 12
SHARES = [(0, {"lab": 1, "arm": 1, "rlds": 2}), (4 * BATCH, {"lab": 3, "arm": 1})]
OPTIONS = {
    "fps": 25,
    "topics": {
        "obs/state": "/joint_states",
        "obs/image": "/front/compressed",
        "action": {"topic": "/arm/commands", "names": ["shoulder", "elbow"]},
    },
}


def mixture(lab, arm, rlds, **options):
    options |= {"keys": ["obs/image", "obs/state", "action"], "resize": {"obs/image": (24, 32)}}
    parts = {
        "lab": jaxtraj.load(lab, **options),
        "arm": jaxtraj.load(arm, rename={"obs/image": "obs/images/front"}, **options),
        "rlds": jaxtraj.load(rlds, **options).select(
            {"obs": "obs", "action": "action/world_vector"}
        ),
    }
    return jaxtraj.WindowSource(jaxtraj.concat(parts, pad=True), {"action": range(8)})


def training_batches(source, **options):
    order = {"balance": "dataset", "weights": SHARES, "pool": 8, "run": 16}
    return iter(jaxtraj.batches(source, BATCH, **order, **options))


def streamed(top, storage_options):
    urls = (f"{top}/{name}" for name in ("lab", "arm", "rlds"))
    return mixture(*urls, stream=True, storage_options=storage_options)


def checksums(batch):
    """One for each record."""
    leaves = [np.asarray(leaf) for leaf in jax.tree.leaves(batch)]
    narrow = [leaf.astype(jax.dtypes.canonicalize_dtype(leaf.dtype)) for leaf in leaves]
    return [zlib.crc32(b"".join(row.tobytes() for row in record)) for record in zip(*narrow)]


def record_bags(folder):
    """Three takes, of which the last is a copy of the first."""
    program = (ROOT / "examples/data/record_bag.py").read_text()
    assert "tick / 50" in program
    for take in range(2):
        own = program.replace("demo_bag", f"{folder}/take_{take}")
        exec(own.replace("tick / 50", f"tick / {50 + 10 * take}"), {})
    shutil.copytree(folder / "take_0", folder / "take_2")


@pytest.mark.slow
def test_bags_are_curated_converted_mixed_streamed_and_resumed(s3, tmp_path):
    import fsspec
    from executors import dask_cluster
    from helpers import run_two_hosts

    from jaxtraj.__main__ import main

    record_bags(bags := tmp_path / "bags")
    edits, top = tmp_path / "edits.jsonl", f"s3://lab/{uuid.uuid4().hex}"
    flags = [f"{name}={json.dumps(value)}" for name, value in OPTIONS.items()]
    main(["check", str(bags), "--propose", str(edits), "--options", *flags])
    with edits.open("a") as file:
        file.write('{"episode": "take_1", "keep": [[0, 40], [70, null]], "why": "a fumble"}\n')
    lab = jaxtraj.load(bags, options=OPTIONS, edits=edits)
    assert [meta["name"] for meta in lab.meta] == ["take_0", "take_1[0:40]", "take_1[70:100]"]
    assert len(jaxtraj.StepSource(lab)) < lab.num_steps  # The camera dropped out.

    with dask_cluster() as client:
        lab.save(f"{top}/lab", executor=client.get_executor(pure=False), storage_options=s3)
    arm, rlds = (
        ROOT / "tests/recordings" / name for name in ("lerobot/v30_video", "rlds/toy_rlds")
    )
    for name, folder in {"arm": arm, "rlds": rlds}.items():
        fsspec.filesystem("s3", **s3).put(str(folder), f"{top}/{name}", recursive=True)

    hosts = run_two_hosts(__file__, top, json.dumps(s3))
    assert hosts[0]["state"] == hosts[1]["state"]
    seen = [ours + theirs for ours, theirs in zip(hosts[0]["batches"], hosts[1]["batches"])]
    resumed = training_batches(streamed(top, s3))
    resumed.set_state(hosts[0]["state"])
    seen += map(checksums, itertools.islice(resumed, END - STOP))

    # The same run in one go, on one host, from local files that are wholly in RAM.
    lab.save(tmp_path / "lab")
    local = mixture(tmp_path / "lab", arm, rlds, cache="all")
    expected = list(itertools.islice(training_batches(local), END))
    assert seen == list(map(checksums, expected))
    parts = np.concatenate([batch["dataset_id"] for batch in expected])
    assert np.bincount(parts[: 4 * BATCH]).tolist() == [16, 16, 32]
    assert np.bincount(parts[4 * BATCH :]).tolist() == [96, 32]


def host(port, process, top, storage_options):
    address = f"127.0.0.1:{port}"
    jax.config.update("jax_num_cpu_devices", 1)
    jax.config.update("jax_cpu_collectives_implementation", "gloo")
    jax.distributed.initialize(
        address, 2, process, cluster_detection_method="deactivate", coordinator_bind_address=address
    )
    iterator = training_batches(streamed(top, storage_options), device="all")
    own = (
        jax.tree.map(lambda leaf: leaf.addressable_data(0), batch)
        for batch in itertools.islice(iterator, STOP)
    )
    report = {"batches": list(map(checksums, own)), "state": iterator.get_state()}
    print("\nreport", json.dumps(report), flush=True)


if __name__ == "__main__":
    host(sys.argv[1], int(sys.argv[2]), sys.argv[3], json.loads(sys.argv[4]))
