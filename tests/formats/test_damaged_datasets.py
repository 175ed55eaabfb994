"""ALOHA, Minari and zarr under damage, change and worker processes."""

import bz2
import json
import os
import sys
import warnings

import h5py
import numpy as np
import pytest
from helpers import load, run_script
from samples import write_sample, writers

import jaxtraj

NAMES = [name for name in writers() if name.startswith(("aloha", "minari", "replay_buffer"))]


def files_of(path):
    return [path] if path.is_file() else sorted(filter(os.path.isfile, path.rglob("*")))


@pytest.mark.parametrize("name", NAMES)
def test_cut_or_altered_files_give_data_or_our_error(tmp_path, name):
    path, rng = write_sample(name, tmp_path).path, np.random.default_rng(0)
    files, refusals = [file for file in files_of(path) if file.stat().st_size], 0
    for _ in range(int(os.environ.get("JAXTRAJ_TEST_TRIALS", 16))):
        file = files[rng.integers(len(files))]
        intact = file.read_bytes()
        data = np.frombuffer(intact, np.uint8).copy()
        if rng.random() < 0.3:
            data = data[: rng.integers(len(data))]
        else:  # Headers and footers hold the structure.
            reach = min(len(data), rng.choice([2000, len(data)]))
            data[rng.integers(-reach, reach, 4)] = rng.integers(0, 256, 4)
        file.write_bytes(data.tobytes())
        with warnings.catch_warnings(action="ignore"):
            try:
                assert load(path).steps()
            except jaxtraj.JaxtrajError:
                refusals += 1
        file.write_bytes(intact)
    assert refusals


@pytest.mark.parametrize("name", NAMES)
def test_files_that_are_cut_after_loading_raise(tmp_path, name):
    path = write_sample(name, tmp_path).path
    source = jaxtraj.StepSource(load(path, cache="low_dim"))
    source.take([5])
    for file in files_of(path):
        os.truncate(file, file.stat().st_size // 2)
    with pytest.raises(OSError, match="truncated"):
        source.take([5])


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_workers_read_the_same_while_threads_of_the_parent_are_reading(tmp_path):
    code = """
        import multiprocessing, sys, threading
        import numpy as np
        import jaxtraj
        from helpers import assert_same

        def read(sources):
            return [source.take(np.arange(1, len(source), 3)) for source in sources]

        def keep_reading():
            while not done.is_set():
                read(sources)

        if __name__ == "__main__":
            sources = [jaxtraj.StepSource(jaxtraj.load(p, cache="low_dim")) for p in sys.argv[1:]]
            expected, done = read(sources), threading.Event()
            (thread := threading.Thread(target=keep_reading, daemon=True)).start()
            for method in ("fork", "fork", "fork", "spawn"):
                if method == "spawn":
                    done.set()
                with multiprocessing.get_context(method).Pool(1) as pool:
                    batches = pool.apply_async(read, [sources]).get(60)
                for found, batch in zip(batches, expected, strict=True):
                    assert_same(found, batch)
                print(method)
            thread.join()
    """
    paths = [write_sample(name, tmp_path).path for name in NAMES]
    assert run_script(tmp_path, code, *paths).split() == ["fork"] * 3 + ["spawn"]


def claim(array, **changes):
    def edit(path):
        file = path / array / ".zarray"
        file.write_text(json.dumps(json.loads(file.read_text()) | changes))

    return edit


def inflating_chunk(path):
    claim("data/state", compressor={"id": "bz2"})(path)
    (path / "data/state/0.0").write_bytes(bz2.compress(bytes(1 << 23)))


def in_first_episode(change):
    def edit(path):
        with h5py.File(next(path.rglob("*.hdf5")), "a") as file:
            change(file.get("episode_0", file)["observations"])

    return edit


def huge_space(path):
    box = {"type": "Box", "shape": [60_000, 60_000, 60_000]}
    space = json.dumps({"type": "Dict", "subspaces": {"camera": box}})
    (path / "data/metadata.json").write_text(json.dumps({"observation_space": space}))


cycle = in_first_episode(lambda group: group.__setitem__("again", group))
unwritten = in_first_episode(
    lambda group: group.create_dataset("x", (10**12,), h5py.vlen_dtype("u1"), chunks=(8,))
)
CLAIMS = [
    ("replay_buffer.zarr", claim("meta/episode_ends", shape=[10**12]), "at most"),
    ("replay_buffer.zarr", claim("data/state", shape=[45, 0, 10**12], chunks=[5, 1, 1]), "limit"),
    (
        "replay_buffer.zarr",
        claim("data/state", shape=[45, 10**11], chunks=[5, 10**11]),
        "holds only",
    ),
    ("replay_buffer.zarr", inflating_chunk, "does not end"),
    ("aloha_dataset", cycle, "cycle"),
    ("aloha_dataset", unwritten, "holds only"),
    ("minari_dataset", cycle, "cycle"),
    ("minari_dataset", unwritten, "holds only"),
    ("minari_jpeg", huge_space, "over the limit"),
]


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="caps memory with RLIMIT_AS")
def test_claims_past_the_limits_get_a_quick_refusal(tmp_path):
    paths = []
    for number, (name, edit, _) in enumerate(CLAIMS):
        (folder := tmp_path / str(number)).mkdir()
        paths.append(write_sample(name, folder).path)
        edit(paths[-1])
    code = """
        import resource, sys, psutil, zarr, jaxtraj
        cap = psutil.Process().memory_info().vms + (2 << 30)
        resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
        for path in sys.argv[1:]:
            try:
                jaxtraj.load(path, cache="low_dim")
            except jaxtraj.FormatError as error:
                print(repr(str(error)))
    """
    messages = run_script(tmp_path, code, *paths, timeout=60).splitlines()
    for message, (_, _, cause) in zip(messages, CLAIMS, strict=True):
        assert cause in message
