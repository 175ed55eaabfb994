"""Shuffled steps of an RLDS dataset with one camera, beside tf.data."""

import os
import sys
from collections.abc import Iterator

import numpy as np
from harness import DATA, ROOT, SCRATCH, Row, in_own_process, report, samples_per_second

import jaxtraj

FOLDER = DATA / "public/rlds_bridge/1.0.0"
CAMERA = "image_0"
KEYS = [f"obs/{CAMERA}", "obs/state", "action"]
BATCH_SIZE = 64
TARGETS = {"low_dim": 1, "disk": 20, "all": 20}
PEER = ROOT / "benchmarks" / "tfds_peer.py"


def rows() -> Iterator[Row]:
    python = os.environ.get("JAXTRAJ_PEER_TFDS")
    if python is None:
        print("Skipping the RLDS rows: JAXTRAJ_PEER_TFDS is not set.", file=sys.stderr)
        return
    os.environ["JAXTRAJ_CACHE_DIR"] = str(SCRATCH / "cache")
    check_steps_against_peer(python)
    theirs = max(in_own_process(PEER, "rates", FOLDER, CAMERA, BATCH_SIZE, python=python).values())
    for cache, target in TARGETS.items():
        source = jaxtraj.StepSource(jaxtraj.load(FOLDER, keys=KEYS, cache=cache))
        ours = samples_per_second(jaxtraj.batches(source, BATCH_SIZE), BATCH_SIZE)
        work = f'RLDS Bridge, one camera, batch {BATCH_SIZE}, global shuffle, `"{cache}"`'
        yield Row(work, "tf.data, 1,000-step buffer", "samples/s", ours, theirs, target)


def check_steps_against_peer(python: str) -> None:
    """Both sides read the very same numbers and pixels."""
    SCRATCH.mkdir(parents=True, exist_ok=True)
    saved = SCRATCH / "rlds_steps.npz"
    in_own_process(PEER, "save", FOLDER, CAMERA, saved, python=python)
    ours, theirs = jaxtraj.load(FOLDER, keys=KEYS).steps(), np.load(saved)
    np.testing.assert_array_equal(ours["obs"][CAMERA], theirs["frames"])
    np.testing.assert_array_equal(ours["obs"]["state"], theirs["state"])
    np.testing.assert_array_equal(ours["action"], theirs["action"])


if __name__ == "__main__":
    report(rows())
