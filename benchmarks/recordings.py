"""An hour of a ROS 2 bag in MCAP: joints at 500 Hz, commands, and two JPEG cameras at 30 Hz.

python benchmarks/recordings.py

The first run writes the bag and a saved copy, of about 3 GB each, in a few minutes.
"""

import heapq
import itertools
import json
import struct
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from harness import (
    DATA,
    SCRATCH,
    Row,
    in_own_process,
    median_seconds,
    peak_megabytes,
    rates_in_turn,
    report,
    warm_up,
)

import jaxtraj

SECONDS, SIZE, BATCH_SIZE = 3600, (240, 320), 64
BAG, SAVED, INDEX = (SCRATCH / f"recording{end}" for end in (".mcap", "_saved", ".index"))
CAMERAS = {f"obs/images/{name}": f"/{name}/image_raw/compressed" for name in ("front", "wrist")}
TOPICS = {"obs/state": "/joint_states", "action": "/arm/commands", **CAMERAS}
OPTIONS = {"fps": 30, "topics": TOPICS}


def write_bag(footage: Path) -> None:
    """Its frames are real ones, in a loop."""
    import av
    import simplejpeg
    from mcap.writer import CompressionType, Writer
    from rosbags.typesys import Stores, get_typestore

    store, rng = get_typestore(Stores.ROS2_HUMBLE), np.random.default_rng(0)
    types, empty = store.types, np.empty(0)
    header = types["std_msgs/msg/Header"](types["builtin_interfaces/msg/Time"](0, 0), "base")
    with av.open(footage) as video:
        frames = [
            frame.to_ndarray(height=SIZE[0], width=SIZE[1], format="rgb24").copy()
            for frame in itertools.islice(video.decode(video=0), 300)
        ]
    files = [simplejpeg.encode_jpeg(frame, 85, colorsubsampling="420") for frame in frames]
    image = types["sensor_msgs/msg/CompressedImage"]
    images = [image(header, "jpeg", np.frombuffer(file, np.uint8)) for file in files]
    state, names = types["sensor_msgs/msg/JointState"], [f"joint_{n}" for n in range(7)]
    states = [state(header, names, *rng.normal(size=(3, 7))) for _ in range(1000)]
    commands = [state(header, names, rng.normal(size=7), empty, empty) for _ in range(1000)]
    streams = {"/joint_states": (500, states), "/arm/commands": (30, commands)}
    streams |= dict.fromkeys(CAMERAS.values(), (30, images))

    with open(unfinished := BAG.with_suffix(".unfinished"), "wb") as file:
        writer = Writer(file, compression=CompressionType.NONE)
        writer.start("ros2")

        def messages(topic: str, rate: int, own: list) -> Iterator[tuple[int, int, bytes]]:
            name = own[0].__msgtype__
            definition = store.generate_msgdef(name, ros_version=2)[0].encode()
            schema = writer.register_schema(name, "ros2msg", definition)
            channel = writer.register_channel(topic, "cdr", schema)
            stored = [bytes(store.serialize_cdr(message, name)) for message in own]
            times = (np.arange(rate * SECONDS) + rng.uniform(0, 0.3, rate * SECONDS)) / rate
            for at, data in zip((times * 1e9).astype(np.int64).tolist(), itertools.cycle(stored)):
                at += 1_750_000_000 * 10**9
                yield at, channel, data[:4] + struct.pack("<iI", *divmod(at, 10**9)) + data[12:]

        for at, channel, data in heapq.merge(*(messages(t, *own) for t, own in streams.items())):
            writer.add_message(channel, at, data, at)
        writer.finish()
    unfinished.rename(BAG)


def plain_loop() -> None:
    from rosbags.highlevel import AnyReader

    with AnyReader([BAG]) as reader:
        for connection, _, data in reader.messages():
            reader.deserialize(data, connection.msgtype)


def load(**arguments: object) -> jaxtraj.Episodes:
    return jaxtraj.load(BAG, options=OPTIONS, cache="low_dim", **arguments)


def rows() -> Iterator[Row]:
    footage = min(DATA.glob("public/real_camera/*.mp4"), default=None)
    if footage is None:
        print("Skipping recordings: it needs a video in JAXTRAJ_TEST_DATA.", file=sys.stderr)
        return
    SCRATCH.mkdir(parents=True, exist_ok=True)
    if not BAG.exists():
        write_bag(footage)
    episodes = load(index=INDEX)
    if not SAVED.exists():
        episodes.save(SAVED)

    work, peer = "An hour of MCAP", "A `rosbags` loop that only deserialises"
    warm_up(BAG, 500)
    ours, theirs = (in_own_process(Path(__file__), name) for name in ("load", "plain_loop"))
    yield Row(f"{work}, first load", peer, "s", ours["seconds"], theirs["seconds"], 1)
    size = BAG.stat().st_size / 1e6
    yield Row(f"{work}, first load's peak memory", "The file", "MB", ours["megabytes"], size)
    seconds = median_seconds(lambda: load(index=INDEX))
    yield Row(f"{work}, load from an index", "One second", "s", seconds, 1, 1)

    warm_up(SAVED, 500)
    sources = map(jaxtraj.StepSource, (episodes, jaxtraj.load(SAVED, cache="low_dim")))
    rates = rates_in_turn([jaxtraj.batches(source, BATCH_SIZE) for source in sources], BATCH_SIZE)
    work = f"{work}, shuffled batches of two {SIZE[0]}x{SIZE[1]} JPEG cameras"
    yield Row(work, "The same frames, saved", "samples/s", *rates, 0.7)


if __name__ == "__main__" and sys.argv[1:]:
    measured = {"load": load, "plain_loop": plain_loop}[sys.argv[1]]
    before, began = peak_megabytes(), time.perf_counter()
    measured()
    took = time.perf_counter() - began
    print(json.dumps({"seconds": took, "megabytes": peak_megabytes() - before}))
elif __name__ == "__main__":
    report(rows())
