"""Coverage-guided fuzzing of our own parsers, under a cap on memory and time.

    pip install atheris && python tests/fuzz.py TARGET [SECONDS]

The targets are hdf5, mp4, tfrecord, parquet, index, edits, mcap, ros1 and definition.
Each input takes the place of one file of a tiny dataset, which must then load or raise one of our
errors. What does neither is written to `tests/fuzzed/`, and `test_fuzzed.py` replays it.
"""

import contextlib
import itertools
import os
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np

FOUND = Path(__file__).parent / "fuzzed"
_times = itertools.count(1)


def replace(path, content):
    """With a time of its own, so that nothing that is known of the last content serves for it."""
    path.write_bytes(content)
    os.utime(path, (0, next(_times)))


def steps_of(path, **options):
    """`None` for one of our errors."""
    import jaxtraj

    with warnings.catch_warnings(), contextlib.suppress(jaxtraj.JaxtrajError):
        warnings.simplefilter("ignore")
        return jaxtraj.load(path, cache="low_dim", max_memory="200MB", **options).steps()


def one_file(dataset, path, **options):
    def check(content):
        replace(path, content)
        return steps_of(dataset, **options)

    return path.read_bytes(), check


def hdf5(folder):
    import h5py

    with h5py.File(path := folder / "a.h5", "w") as file:
        file["data/demo_0/actions"] = np.ones((2, 1), "f4")
        file["data/demo_0"].attrs.update(num_samples=2, model_file="text")
        frames = np.ones((2, 48, 48, 2), "u1")
        file.create_dataset("data/demo_0/obs/x", data=frames, chunks=(1, 48, 48, 1), compression=1)
    return one_file(path, path)


def lerobot_dataset(folder, frames):
    from samples import lerobot

    [episode] = lerobot.stored_episodes(np.random.default_rng(0), [6], ["front"], size=40)
    del episode["observation.pose"], episode["next.reward"], episode["next.success"]
    return lerobot.write_dataset(folder / "data", [episode], "v2.1", frames)


def mp4(folder):
    dataset = lerobot_dataset(folder, "h264")
    return one_file(dataset, next(dataset.rglob("*.mp4")))


def parquet(folder):
    dataset = lerobot_dataset(folder, "image")
    return one_file(dataset, next(dataset.rglob("*.parquet")))


def tfrecord(folder):
    """The input is a record, which gets the right checksums, so that it reaches the parser."""
    from samples import rlds

    step = {"x": rlds.image("uint8", 40, 40, 3), "n": rlds.tensor("int64", 2), "s": rlds.text()}
    values = {
        "steps/x": np.zeros((3, 40, 40, 3), np.uint8),
        "steps/n": np.arange(-300, 300, 100).reshape(3, 2),
        "steps/s": np.array(["a", "bc", ""]),
    }
    dataset = rlds.write_steps(folder, step, [values])
    shard, check = one_file(dataset, next(dataset.glob("*.tfrecord-*")), keys=["*", "s"])
    return shard[12:-4], lambda record: check(rlds.framed(record))


def bag(folder, kind):
    from builders import bags

    messages = bags.recording(np.random.default_rng(0), seconds=0.25, drops=0)
    path = bags.write_bag(folder / "run", messages, kind)
    return one_file(path, path, options=bags.OPTIONS, on_error="skip")


def mcap(folder):
    """Without chunks, whose checksums would stop most inputs."""
    return bag(folder, "mcap-unchunked")


def ros1(folder):
    return bag(folder, "ros1")


def definition(folder):
    """The input is a message definition, in either language."""
    from builders import bags

    messages = [("/x", time * bags.SECOND, b"\0\1" + bytes(14)) for time in range(3)]

    def check(text):
        schema = "lab/msg/A", "ros2idl" if b"{" in text else "ros2msg", bytes(text)
        path = bags.write_mcap(folder / "run.mcap", {"/x": schema}, messages)
        return steps_of(path, options={"fps": 1, "topics": {"action": "/x"}})

    return b"int8 ON=1\nB[2] b\nstring[] c\n" + b"=" * 80 + b"\nMSG: lab/B\nint32 x 3\n", check


def index(folder):
    """Whatever is in an index, the values are the dataset's."""
    from helpers import assert_same

    hdf5(folder)
    dataset, path = folder / "a.h5", folder / "index"
    expected = steps_of(dataset, index=path)

    def check(content):
        replace(path, content)
        if (found := steps_of(dataset, index=path)) is not None:
            assert_same(found, expected)
        return found

    return path.read_bytes(), check


def edits(folder):
    import jaxtraj

    trees = [{"obs": np.arange(10.0), "action": np.arange(9.0)}] * 2
    jaxtraj.from_episodes(trees, meta={"name": ["a", "b"]}).save(folder / "data")
    (path := folder / "edits.jsonl").write_text(
        '{"episode": "a", "length": 9, "keep": [[1, 4], [5, null]], "meta": {"success": true}}\n'
        '{"episode": "b", "steps": [2, 4], "task": "lift", "valid": false} # why\n'
    )
    return one_file(folder / "data", path, edits=path)


# Each writes its dataset in a folder, and returns a sound input and the function that tries one.
TARGETS = {
    target.__name__: target
    for target in (hdf5, mp4, parquet, tfrecord, index, edits, mcap, ros1, definition)
}


def main(name, seconds=120):
    import atheris

    with atheris.instrument_imports(include=["jaxtraj"]):
        import jaxtraj._public  # noqa: F401

    with tempfile.TemporaryDirectory() as scratch:
        (corpus := Path(scratch, "corpus")).mkdir()
        sound, check = TARGETS[name](Path(scratch))
        (corpus / "sound").write_bytes(sound)
        FOUND.mkdir(exist_ok=True)
        limits = [f"-max_total_time={seconds}", "-timeout=20", "-rss_limit_mb=2048"]
        output = [f"-artifact_prefix={FOUND / name}-", f"-max_len={len(sound) + 256}"]
        atheris.Setup([sys.argv[0], str(corpus), *limits, *output], check)
        atheris.Fuzz()


if __name__ == "__main__":
    main(*sys.argv[1:])
