"""Windows from robomimic files in each cache mode, beside `SequenceDataset`."""

import itertools
import json
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import psutil
from harness import DATA, ROOT, SCRATCH, Row, in_own_process, rates_in_turn, report, torch_peer
from limits import bare_gather
from tiling import tiled_robomimic

import jaxtraj

FOLDER = DATA / "recorded/robomimic"
LOW_DIM = ["object", "robot0_eef_pos", "robot0_eef_quat", "robot0_gripper_qpos"]
WITH_CAMERAS = [*LOW_DIM, "agentview_image"]
PEER = "robomimic"
# A tenth of the images, so that most are read from the file.
BUDGET = "27MB"


def rows() -> Iterator[Row]:
    os.environ["JAXTRAJ_CACHE_DIR"] = str(SCRATCH / "cache")
    check_windows_against_peer()
    low_dim = tiled_robomimic(FOLDER / "lift_low_dim.hdf5", 50)
    plain = tiled_robomimic(FOLDER / "lift_image.hdf5", 200)
    gzip = tiled_robomimic(FOLDER / "lift_image_compressed_no_next_obs.hdf5", 200)
    cases = [
        ("Low-dim", low_dim, LOW_DIM, 256, "all", {"all": 40}),
        ("Uncompressed image", plain, WITH_CAMERAS, 32, "low_dim", {"low_dim": 10}),
        ("gzip image", gzip, WITH_CAMERAS, 32, "low_dim", {"low_dim": 3, "disk": 30}),
    ]
    for kind, path, names, batch_size, peer_cache, targets in cases:
        peer = torch_peer("robomimic", path, batch_size, peer_cache, *names)
        for cache, target in targets.items():
            episodes = _load(
                path, names, cache=cache, max_memory=None if cache == "all" else BUDGET
            )
            bare = [] if cache == "low_dim" else [bare_gather(episodes, batch_size, 10)]
            rate, *limit = rates_in_turn([_batches(episodes, batch_size), *bare], batch_size)
            work = f'{kind} windows, batch {batch_size}, `"{cache}"`'
            if peer:
                yield Row(work, f'{PEER} `"{peer_cache}"`', "samples/s", rate, peer["rate"], target)
            if limit:
                share = 0.8 if cache == "disk" else None
                yield Row(work, "bare gather", "samples/s", rate, limit[0], share)

    run = in_own_process(Path(__file__), gzip)
    work = f"Memory after 4 epochs over {run['data']:,.0f} MB of gzip images, budget 64 MB"
    yield Row(work, "after half an epoch", "MB", run["late"], run["early"])


def _load(path: Path, names: list[str], **arguments) -> jaxtraj.Episodes:
    return jaxtraj.load(path, keys=["action", *(f"obs/{name}" for name in names)], **arguments)


def _batches(episodes: jaxtraj.Episodes, batch_size: int, steps: int = 10):
    source = jaxtraj.WindowSource(episodes, {"obs": range(steps), "action": range(10)})
    return jaxtraj.batches(source, batch_size)


def long_run(path: Path) -> dict[str, float]:
    """What the process has grown by since before `load`, early and late in a streamed run."""
    import grain  # noqa: F401  Its import is no part of the run.

    def megabytes() -> float:
        return psutil.Process().memory_info().rss / 1e6

    os.environ["JAXTRAJ_CACHE_DIR"] = str(SCRATCH / "no cache")  # Else "auto" finds a built one.
    before = megabytes()
    episodes = _load(path, WITH_CAMERAS, max_memory="64MB")
    assert episodes.cache == "low_dim"
    epoch = episodes.num_steps // 32
    sizes = [megabytes() - before for _ in itertools.islice(_batches(episodes, 32, 2), 4 * epoch)]
    data = episodes.num_steps * sum(leaf[0].nbytes for leaf in episodes[0]["obs"].values()) / 1e6
    return {"data": data, "early": max(sizes[: epoch // 2]), "late": max(sizes)}


def check_windows_against_peer() -> None:
    """The manual's translation gives `SequenceDataset`'s very windows and masks."""
    names = ("frame_stack", "seq_length", "pad_frame_stack", "pad_seq_length")
    grid = itertools.product((1, 3), (1, 10), (True, False), (True, False))
    settings = [dict(zip(names, values)) for values in grid]
    path, saved = FOLDER / "lift_low_dim.hdf5", SCRATCH / "windows.npz"
    SCRATCH.mkdir(parents=True, exist_ok=True)
    if torch_peer("robomimic_windows", path, saved, json.dumps(settings)) is None:
        return
    theirs = np.load(saved)
    page = (ROOT / "docs" / "migrating.md").read_text("utf-8")
    manual = {"np": np, "jaxtraj": jaxtraj}
    exec(re.findall(r"^def sequence_dataset.*?\n\n\n", page, re.DOTALL | re.MULTILINE)[0], manual)
    for number, options in enumerate(settings):
        source = manual["sequence_dataset"](_load(path, ["object"]), **options)
        ours = source.take(range(len(source)))
        # robomimic casts to float32.
        np.testing.assert_allclose(ours["obs"]["object"], theirs[f"{number} obs"], rtol=1e-6)
        np.testing.assert_allclose(ours["action"], theirs[f"{number} action"], rtol=1e-6)
        np.testing.assert_array_equal(ours["mask"]["obs"], theirs[f"{number} mask"])


if __name__ == "__main__":
    if sys.argv[1:]:
        print(json.dumps(long_run(Path(sys.argv[1]))))
    else:
        report(rows())
