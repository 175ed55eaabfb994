"""Coverage-guided fuzzing of our own parsers, under a cap on memory and time.

    pip install atheris && python tests/fuzz.py TARGET [SECONDS]

Each input takes the place of one file of a tiny dataset, which must then load or raise one of our
errors. What does neither is written to `tests/fuzzed/`, and `test_fuzzed.py` replays it.
`TARGETS` lists them.
"""

import contextlib
import functools
import gc
import inspect
import itertools
import json
import os
import random
import shutil
import sys
import tempfile
import traceback
import warnings
import weakref
from pathlib import Path

import numpy as np

FOUND = Path(__file__).parent / "fuzzed"
ODD_VALUES = [None, True, -1, 0, 1, 2, 3, 0.5, 10**9, 2**63, 10**30, 1e999, [], {}, [[]], [None]]
ODD_VALUES += ["", "*", "/", "obs", "action", "goal_obs", "step_valid", "text", "O", "\ud800", "\0"]
_times = itertools.count(1)


def replace(path, content):
    """With a time of its own, so that nothing that is known of the last content serves for it."""
    path.write_bytes(content)
    os.utime(path, (0, next(_times)))


def steps_of(path, cache="low_dim", **options):
    """`None` for one of our errors."""
    import jaxtraj

    with warnings.catch_warnings(), contextlib.suppress(jaxtraj.JaxtrajError):
        warnings.simplefilter("ignore")
        return jaxtraj.load(path, cache=cache, max_memory="200MB", **options).steps()


def one_file(dataset, path, **options):
    def check(content):
        replace(path, content)
        return steps_of(dataset, **options)

    return path.read_bytes(), check


def unchanged(sound, check):
    """For a file that only spares work: whatever is in it, the values are the dataset's."""
    from helpers import assert_same

    expected = check(sound)

    def compare(content):
        if (found := check(content)) is not None:
            assert_same(found, expected)
        return found

    return sound, compare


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


def reordered(folder, coding):
    """A video with B-frames and no display times."""
    from builders import videos

    dataset = videos.dataset(folder / "data", [6], encoder=coding)
    return one_file(dataset, videos.without_display_times(dataset / videos.VIDEO))


def h264(folder):
    from builders import videos

    return reordered(folder, videos.x264("keyint=4:bframes=2:open-gop=1:b-adapt=0:scenecut=0"))


def hevc(folder):
    from builders import videos

    return reordered(folder, videos.x265("keyint=4:bframes=2:open-gop=1:b-adapt=0:info=0"))


def pictures(folder):
    """The parsers of those headers alone, which is far quicker. Each gets every input."""
    import av

    from jaxtraj._containers.video.display_times import ORDERS

    h264(folder)
    with av.open(next(folder.rglob("*.mp4"))) as video:
        units = [video.streams.video[0].codec_context.extradata]
        units += [bytes(packet)[:60] for packet in video.demux(video=0) if packet.size][1:]

    def check(content):
        parameters, *packets = content.split(b"NEXT")
        for order in ORDERS.values():
            with contextlib.suppress(ValueError):
                parser = order(parameters)
                for data in map(memoryview, packets):
                    parser.place(lambda start, stop, own=data: own[start:stop], 0, len(data))
        return {"action": packets} if packets else None

    return b"NEXT".join(units), check


def parquet(folder):
    dataset = lerobot_dataset(folder, "image")
    return one_file(dataset, next(dataset.rglob("*.parquet")))


def info(folder):
    dataset = lerobot_dataset(folder, "h264")
    return one_file(dataset, dataset / "meta/info.json")


def modality(folder):
    dataset = lerobot_dataset(folder, "h264")
    sections = {
        "state": {"arm": {"start": 0, "end": 5}},
        "action": {"move": {"start": 1, "end": 3}, "turn": {"start": 3, "end": 4}},
        "video": {"ego": {"original_key": "observation.images.front"}},
        "annotation": {"human.task": {"original_key": "task_index"}},
    }
    (path := dataset / "meta/modality.json").write_text(json.dumps(sections))
    options = {"keys": ["*", "annotation/human/task"], "options": {"modality": True}}
    return one_file(dataset, path, **options)


def zarr(folder):
    from samples import replay_buffer

    arrays = {"action": np.ones((6, 2), "f4")}
    dataset = replay_buffer.write_buffer(folder / "a.zarr", arrays, [6], zarr_format=3)
    return one_file(dataset, dataset / "data/action/zarr.json")


def features(folder):
    tfrecord(folder)
    [path] = folder.rglob("features.json")
    return one_file(path.parent, path, keys=["*", "s"])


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


def npz(folder, save=np.savez):
    arrays = {"obs": np.ones((4, 2), "f4", order="F"), "actions": np.ones((3, 1)), "task": "lift"}
    save(path := folder / "a.npz", **arrays)
    return one_file(path, path)


def deflated(folder):
    return npz(folder, np.savez_compressed)


def index(folder):
    hdf5(folder)
    steps_of(dataset := folder / "a.h5", index=(path := folder / "index"))
    return unchanged(*one_file(dataset, path, index=path))


def cache(folder):
    hdf5(folder)
    steps_of(dataset := folder / "a.h5", cache="disk")
    [path] = Path(os.environ["JAXTRAJ_CACHE_DIR"]).glob("*/data.bin")
    return unchanged(*one_file(dataset, path, cache="disk"))


def saved_dataset(folder):
    """A padded mixture, with a step that is not valid and a task that changes."""
    import jaxtraj

    def part(width):
        tree = {
            "obs": np.ones((5, width)),
            "action": np.arange(4.0),
            "step_valid": np.arange(4) > 0,
        }
        episodes = jaxtraj.from_episodes([tree], meta={"task": ["lift"], "at": [(1, np.ones(2))]})
        return episodes.select(["*", "goal_obs"])

    mixed = jaxtraj.concat({"a": part(2), "b": part(3)}, pad=True).with_meta(task=["a", "b"])
    mixed.derive("task_id", lambda *_: np.arange(4) // 2, keys=[]).save(folder / "data")
    return folder / "data"


def manifest(folder):
    dataset = saved_dataset(folder)
    return one_file(dataset, dataset / "jaxtraj.json")


def attributes(folder):
    """The input is those of a saved episode's file, as one JSON object."""
    import h5py

    dataset = saved_dataset(folder)
    sound = shutil.copy(path := dataset / "episode_000000.h5", folder)
    with h5py.File(path) as file:
        found = {name: json.loads(str(value)) for name, value in file.attrs.items()}

    def check(content):
        try:
            given = json.loads(content)
        except ValueError:
            return None
        with h5py.File(edited := shutil.copy(sound, folder / "edited"), "r+") as file:
            file.attrs.clear()
            for name in found.keys() & (given if isinstance(given, dict) else ()):
                is_number = type(given[name]) is int and abs(given[name]) < 2**63
                file.attrs[name] = given[name] if is_number else json.dumps(given[name])
        replace(path, Path(edited).read_bytes())
        return steps_of(dataset)

    return json.dumps(found).encode(), check


def summary(folder):
    """Only a dataset at a URL is opened by its summaries."""
    from stand_in import StandIn

    [path] = saved_dataset(folder).glob("*.summary")
    server = StandIn(folder)
    options = {"stream": True, "storage_options": server.options}
    sound, check = unchanged(*one_file(server.hub("data"), path, **options))
    weakref.finalize(check, server.close)
    return sound, check


def state(folder):
    import jaxtraj

    part = jaxtraj.from_episodes([{"action": np.arange(9.0)}] * 2)
    source = jaxtraj.StepSource(jaxtraj.concat({"a": part, "b": part}))
    shares = [(0, {"a": 1, "b": 0}), (40, {"a": 1, "b": 2})]
    batches = jaxtraj.batches(source, 4, balance="dataset", weights=shares)
    batches.set_slice(slice(1, None, 2))

    def check(content):
        try:
            given = json.loads(content)
        except ValueError:
            return None
        with contextlib.closing(iter(batches)) as iterator:
            with contextlib.suppress(jaxtraj.JaxtrajError, StopIteration):
                iterator.set_state(given)
                return next(iterator)
            return None

    return json.dumps(iter(batches).get_state()).encode(), check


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
# Beside it are the modules whose coverage guides the search: with all, it is too slow.
_PARSERS = {
    hdf5: "_containers.hdf5",
    mp4: "_containers.video",
    h264: "_containers.video.display_times",
    hevc: "_containers.video.display_times",
    pictures: "_containers.video.display_times",
    parquet: "_containers.arrow",
    info: "_formats.lerobot",
    modality: "_formats.lerobot.modality",
    zarr: "_containers.zarr",
    features: "_formats.rlds.schema",
    tfrecord: "_containers.tfrecord",
    mcap: "_containers.bags _formats.rosbag",
    ros1: "_containers.bags _formats.rosbag",
    definition: "_containers.bags.definitions",
    npz: "_containers.npz _io.zip",
    deflated: "_containers.npz _io.zip",
    index: "_io.cache_file",
    cache: "_io.cache_file _io.disk_cache",
    manifest: "_formats.saved",
    attributes: "_formats.saved",
    summary: "_formats.saved.summary",
    state: "_batches.state",
    edits: "_load.edits",
}
TARGETS = {target.__name__: target for target in _PARSERS}


def with_odd_value(value, rng):
    """JSON with one part exchanged, repeated or left out. Changed bytes seldom parse."""
    if not (value and isinstance(value, dict | list)) or rng.random() < 0.1:
        return rng.choice(ODD_VALUES)
    key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if (chance := rng.random()) < 0.1:
        del value[key]
    elif chance < 0.2 and isinstance(value, list):
        value.append(value[key])
    else:
        value[key] = with_odd_value(value[key], rng)
    return value


def mutated(content, most, seed):
    import atheris

    rng = random.Random(seed)
    for texts in ([content], content.splitlines()) if rng.random() < 0.8 else ():
        with contextlib.suppress(ValueError):
            place = rng.randrange(len(texts))
            texts[place] = json.dumps(with_odd_value(json.loads(texts[place]), rng)).encode()
            return b"\n".join(texts)[:most]
    if not content or rng.random() < 0.4:
        return atheris.Mutate(content, most)
    changed = bytearray(content)  # In place, since a byte more or less spoils every later offset.
    for place in rng.choices(range(len(content)), k=rng.randint(1, 3)):
        changed[place] = rng.choice([0, 255, 127, content[place] ^ 1 << rng.randrange(8)])
    return bytes(changed)


def noting_errors(name, check, content):
    """Keeps the first input for each line that raises, and goes on."""
    try:
        check(content)
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        last = [frame for frame in frames if "site-packages" not in frame.filename][-1]
        if not (path := FOUND / f"{name}-{Path(last.filename).stem}-{last.lineno}").exists():
            path.write_bytes(content)
            traceback.print_exception(error, limit=-4)


def main(name, seconds=120):
    import atheris
    import conftest  # noqa: F401  It keeps every client on this machine.

    with tempfile.TemporaryDirectory() as scratch:
        os.environ.update(JAXTRAJ_CACHE_DIR=f"{scratch}/cache", HF_HUB_CACHE=f"{scratch}/hub")
        (corpus := Path(scratch, "corpus")).mkdir()
        sound, check = TARGETS[name](Path(scratch))
        assert check(sound) is not None
        modules = tuple(f"jaxtraj.{module}" for module in _PARSERS[TARGETS[name]].split())
        for function in filter(inspect.isfunction, gc.get_objects()):
            if str(function.__module__).startswith(modules):
                atheris.instrument_func(function)
        (corpus / "sound").write_bytes(sound)
        limits = [f"-max_total_time={seconds}", "-timeout=20", "-rss_limit_mb=2048"]
        output = [f"-artifact_prefix={FOUND / name}-", f"-max_len={len(sound) + 256}"]
        atheris.Setup(
            [sys.argv[0], str(corpus), *limits, *output, "-len_control=0", "-print_final_stats=1"],
            functools.partial(noting_errors, name, check),
            custom_mutator=mutated,
        )
        atheris.Fuzz()


if __name__ == "__main__":
    main(*sys.argv[1:])
