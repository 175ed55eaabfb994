"""ALOHA, Minari and zarr under damage, change and worker processes."""

import os
import warnings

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
    with pytest.raises(jaxtraj.FormatError, match="truncated"):
        source.take([5])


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
