"""Bags that `mcap` and `rosbags` write, and a naive reference for their alignment.

A message is `(topic, nanoseconds, type, fields)`, with the fields as nested dicts.
"""

import functools
import io
import itertools
import statistics
from fractions import Fraction

import numpy as np
from helpers import assert_same
from mcap.writer import CompressionType, Writer
from rosbags import rosbag1, rosbag2
from rosbags.interfaces import Nodetype
from rosbags.typesys import Stores, get_types_from_msg, get_typestore
from samples.frames import decoded, encoded, smooth_frames

EPOCH, SECOND, MS = 1_750_000_000 * 10**9, 10**9, 10**6
ARM = ["shoulder", "elbow", "wrist"]
JOINTS = [*ARM, "gripper"]
JOINT_STATE, FLOATS = "sensor_msgs/msg/JointState", "std_msgs/msg/Float64MultiArray"
COMPRESSED, IMAGE = "sensor_msgs/msg/CompressedImage", "sensor_msgs/msg/Image"
VIDEO, GRASP = "foxglove_msgs/msg/CompressedVideo", "lab_msgs/msg/Grasp"
CUSTOM = {
    VIDEO: "builtin_interfaces/Time timestamp\nstring frame_id\nuint8[] data\nstring format\n",
    GRASP: "uint8 ON=1\ngeometry_msgs/Pose[] poses\nfloat32[2] force\nbool closed\nint32 lambda\n",
    "lab_msgs/msg/Path": "string[] joint_names\ntrajectory_msgs/JointTrajectoryPoint[] points\n",
}
OPTIONS = {
    "fps": 20,
    "topics": {
        "obs/state": {"topic": "/joint_states", "field": "position", "names": JOINTS},
        "obs/images/front": "/front/image_raw/compressed",
        "action": {"topic": "/arm/commands", "field": "data"},
    },
}
KINDS = [
    *("mcap", "mcap-zstd", "mcap-lz4", "mcap-unchunked"),
    *("ros2-mcap", "ros2-mcap-message", "ros2-mcap-file", "ros2-mcap-storage"),
    *("ros2-sqlite3", "ros2-sqlite3-message", "ros2-sqlite3-file"),
    *("ros1", "ros1-bz2", "ros1-lz4"),
]


@functools.cache
def typestore(is_ros1=False):
    store = get_typestore(Stores.ROS1_NOETIC if is_ros1 else Stores.ROS2_HUMBLE)
    for name, text in CUSTOM.items():
        store.register(get_types_from_msg(text, name))
    return store


def built(store, name, given):
    """A message, with zeros for what is not given."""
    values = {}
    for field, (kind, about) in store.fielddefs[name][1]:
        if kind == Nodetype.NAME:
            value = built(store, about, given.get(field, {}))
        elif kind == Nodetype.BASE:
            value = given.get(field, "" if about[0] == "string" else 0)
        else:
            (item_kind, item), count = about
            value = given.get(field, [0] * count)
            if item_kind == Nodetype.NAME:
                value = [built(store, item, own) for own in value]
            elif isinstance(value, bytes):
                value = np.frombuffer(value, np.uint8)
            elif item[0] != "string":
                value = np.array(value, item[0])
        values[field] = value
    return store.types[name](*values.values())


def assert_frames(found, expected, atol=0):
    assert_same({"frames": found}, {"frames": expected}, atol)


def stamp(time):
    return {"sec": time // SECOND, "nanosec": time % SECOND}


def write_bag(path, messages, kind="mcap", little_endian=True):
    """Returns the file or folder."""
    family, *settings = kind.split("-")
    store = typestore(family == "ros1")
    serialize = functools.partial(store.serialize_cdr, little_endian=little_endian)
    topics = {topic: name for topic, _, name, _ in messages}
    messages = [message for message in messages if message[1] is not None]
    if family == "mcap":
        definitions = {name: store.generate_msgdef(name, 2)[0] for name in topics.values()}
        data = [(t, at, serialize(built(store, n, own), n)) for t, at, n, own in messages]
        schemas = {topic: (n, "ros2msg", definitions[n].encode()) for topic, n in topics.items()}
        return write_mcap(path.with_suffix(".mcap"), schemas, data, *settings)
    if family == "ros1":
        writer, serialize = rosbag1.Writer(path := path.with_suffix(".bag")), store.serialize_ros1
        writer.chunk_threshold = 16 << 10
        if settings:
            writer.set_compression(writer.CompressionFormat[settings[0].upper()])
    else:
        plugin = rosbag2.StoragePlugin[settings[0].upper()]
        writer = rosbag2.Writer(path, version=9, storage_plugin=plugin)
        if settings[1:]:
            mode = rosbag2.CompressionMode[settings[1].upper()]
            writer.set_compression(mode, rosbag2.CompressionFormat.ZSTD)
    with writer:
        channels = {t: writer.add_connection(t, n, typestore=store) for t, n in topics.items()}
        for topic, time, name, fields in messages:
            writer.write(channels[topic], time, serialize(built(store, name, fields), name))
    return path


def write_mcap(path, schemas, messages, compression="none", chunk_size=16 << 10):
    """`schemas` has each topic's type, language and definition."""
    with open(path, "wb") as stream:
        packing = CompressionType[compression.replace("unchunked", "none").upper()]
        writer = Writer(stream, chunk_size, packing, use_chunking=compression != "unchunked")
        writer.start("ros2")
        channels = {}
        for topic, schema in schemas.items():
            encoding = "protobuf" if schema[1] == "protobuf" else "cdr"
            channels[topic] = writer.register_channel(
                topic, encoding, writer.register_schema(*schema)
            )
        for topic, time, data in messages:
            writer.add_message(channels[topic], time, bytes(data), time)
        writer.finish()
    return path


def arrivals(rng, rate, seconds, drops=0.0):
    """With a start of its own, jitter, and lost messages."""
    times = (np.arange(int(rate * seconds)) + rng.uniform(0, 0.4, int(rate * seconds))) / rate
    times = times[rng.random(len(times)) >= drops] + rng.uniform(0, 0.05)
    return (EPOCH + (times * SECOND).astype(np.int64)).tolist()


def recording(rng, seconds=1.5, drops=0.05):
    """An arm and a gripper on one topic, with shuffled joints; commands; and a late camera."""
    messages = []
    for names, rate in ((ARM, 100), (["gripper"], 40)):
        for time in arrivals(rng, rate, seconds, drops):
            own = rng.permutation(names).tolist() if rng.random() < 0.3 else names
            fields = {"name": own, "position": rng.normal(size=len(own))}
            fields["header"] = {"stamp": stamp(time - 2 * MS)}
            messages.append(("/joint_states", time, JOINT_STATE, fields))
    for time in arrivals(rng, 50, seconds, drops):
        messages.append(("/arm/commands", time, FLOATS, {"data": rng.normal(size=4)}))
    times = arrivals(rng, 30, seconds, drops)
    for time, frame in zip(times, smooth_frames(rng, len(times))):
        fields = {"format": "rgb8; jpeg compressed bgr8", "data": encoded(frame)}
        fields["header"] = {"stamp": stamp(time - 80 * MS)}
        messages.append(("/front/image_raw/compressed", time, COMPRESSED, fields))
    return sorted(messages, key=lambda message: message[1])


def streams_of(messages):
    """Of a `recording`: `{name: [(time, value), ...]}`, with a stream for each joint."""
    streams = {}
    for topic, time, _, fields in messages:
        pairs = zip(fields["name"], fields["position"]) if "name" in fields else None
        for name, value in pairs or [(topic, fields["data"])]:
            streams.setdefault(name, []).append((time, value))
    return streams


def naive_steps(streams, fps, actions, ticks=None):
    """The values of each stream, and whether each step is valid, by looking at every message."""
    begin = max(stream[0][0] for stream in streams.values())
    end = min(stream[-1][0] for stream in streams.values())
    ticks = ticks or (
        begin + round(Fraction(n * SECOND) / Fraction(fps)) for n in itertools.count()
    )
    values, valid = {name: [] for name in streams}, []
    for tick in itertools.takewhile(lambda tick: tick <= end, ticks):
        if tick < begin:
            continue
        valid.append(True)
        for name, stream in streams.items():
            if name in actions:
                time, value = next(message for message in stream if message[0] >= tick)
            else:
                time, value = [message for message in stream if message[0] <= tick][-1]
            period = statistics.median_low(b[0] - a[0] for a, b in itertools.pairwise(stream))
            valid[-1] &= abs(time - tick) <= 3 * period
            values[name].append(value)
    return values, np.array(valid)


def naive_episode(messages, fps=OPTIONS["fps"], ticks=None):
    """What `OPTIONS` must give for a `recording`."""
    values, valid = naive_steps(streams_of(messages), fps, ["/arm/commands"], ticks)
    return {
        "obs/state": np.array([values[name] for name in JOINTS]).T,
        "obs/images/front": decoded(values["/front/image_raw/compressed"]),
        "action": np.array(values["/arm/commands"]),
        "step_valid": valid,
    }


def video_packets(frames, codec, b_frames=0, is_open=False):
    """Annex B with a key frame every 8, and the frames that decoding all in turn gives."""
    import av

    encoder = av.CodecContext.create({"h264": "libx264", "h265": "libx265"}[codec], "w")
    encoder.height, encoder.width = frames.shape[1:3]
    encoder.pix_fmt, encoder.time_base, encoder.thread_count = "yuv420p", Fraction(1, 30), 1
    settings = f"keyint=8:min-keyint=8:scenecut=0:bframes={b_frames}:b-adapt=0:open-gop={is_open:d}"
    quiet = ":log-level=none:pools=none" * (codec == "h265")
    encoder.options = {f"x{codec[1:]}-params": settings + quiet}
    packets = []
    for number, pixels in enumerate(frames):
        frame = av.VideoFrame.from_ndarray(pixels, "rgb24")
        frame.pts = number
        packets += map(bytes, encoder.encode(frame))
    packets += map(bytes, encoder.encode(None))
    with av.open(io.BytesIO(b"".join(packets)), format=codec.replace("h265", "hevc")) as video:
        return packets, np.stack([own.to_ndarray(format="rgb24") for own in video.decode()])
