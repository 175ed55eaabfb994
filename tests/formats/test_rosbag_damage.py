"""Bags that a crash, a bad clock or a hostile definition has spoilt."""

import builtins
import contextlib
import shutil
import sqlite3
import struct

import numpy as np
import pytest
from builders import bags
from builders.bags import EPOCH, FLOATS, MS, OPTIONS, SECOND, write_bag
from helpers import assert_same, flat, load

import jaxtraj
from jaxtraj.__main__ import main

ALL = ["*", "step_valid"]
LINE = "=" * 80


@pytest.fixture(scope="module")
def messages():
    return bags.recording(np.random.default_rng(1), seconds=2, drops=0)


def salvaged(path):
    with pytest.raises(jaxtraj.FormatError, match=f"{path.name}.*not finished.*whole messages"):
        load(path, options=OPTIONS)
    with pytest.warns(UserWarning, match="not finished.*whole messages were loaded"):
        return flat(load(path, keys=ALL, options=OPTIONS, on_error="skip")[0])


# These two would have all their messages in one compressed block.
@pytest.mark.parametrize("kind", [k for k in bags.KINDS if not k.endswith(("-file", "-storage"))])
def test_a_bag_that_is_cut_off_gives_its_whole_messages_only_when_asked(kind, messages, tmp_path):
    path, expected = write_bag(tmp_path / "run", messages, kind), bags.naive_episode(messages)
    file = next(path.glob("run.*")) if path.is_dir() else path
    content, lengths = file.read_bytes(), []
    for size in (int(0.55 * len(content)), int(0.75 * len(content)), len(content) - 3):
        file.write_bytes(content[:size])
        found = salvaged(path)
        lengths.append(len(found["action"]))
        assert_same(found, {key: own[: lengths[-1]] for key, own in expected.items()}, atol=2)
    assert lengths == sorted(lengths) and lengths[-1] >= len(expected["action"]) - 3
    assert lengths[0] > 5


def test_a_compressed_file_that_is_cut_off_or_cleared_from_the_cache(messages, tmp_path, capsys):
    path = write_bag(tmp_path / "run", messages, "ros2-mcap-file")
    arguments = {"keys": ALL, "options": OPTIONS, "index": tmp_path / "index", "cache": "low_dim"}
    load(path, **arguments)
    assert main(["cache", "clear", str(path)]) == 0
    assert "Removed 1 entry" in capsys.readouterr().out
    with pytest.warns(UserWarning, match="Building it again"):
        assert_same(flat(load(path, **arguments)[0]), bags.naive_episode(messages), atol=2)
    [file] = path.glob("*.zstd")
    file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(jaxtraj.FormatError, match="run.mcap.zstd: "):
        load(path, options=OPTIONS)


def test_a_ros_1_bag_whose_last_chunk_was_never_closed(messages, tmp_path):
    content = bytearray(write_bag(tmp_path / "run", messages, "ros1").read_bytes())
    at = content.index(b"index_pos=") + 10
    content[at : at + 8] = bytes(8)
    at = content.rindex(b"size=") + 5
    (size,) = struct.unpack_from("<I", content, at)
    content[at : at + 8] = bytes(8)
    (path := tmp_path / "run.bag.active").write_bytes(content[: at + 8 + size])
    assert_same(salvaged(path), bags.naive_episode(messages), atol=2)


def test_a_ros_1_bag_with_unused_bytes_before_its_index(messages, tmp_path):
    content = bytearray((path := write_bag(tmp_path / "run", messages, "ros1")).read_bytes())
    (index,) = struct.unpack_from("<Q", content, at := content.index(b"index_pos=") + 10)
    struct.pack_into("<Q", content, at, index + 50)
    path.write_bytes(content[:index] + bytes(50) + content[index:])
    assert_same(flat(load(path, keys=ALL, options=OPTIONS)[0]), bags.naive_episode(messages), 2)


def test_messages_in_a_write_ahead_log_are_read(messages, tmp_path):
    path = write_bag(tmp_path / "run", messages, "ros2-sqlite3")
    with contextlib.closing(sqlite3.connect(path / "run.db3", isolation_level=None)) as database:
        late = database.execute("SELECT * FROM messages WHERE id > 200").fetchall()
        database.executescript("DELETE FROM messages WHERE id > 200; PRAGMA journal_mode = WAL")
        database.execute("BEGIN").executemany("INSERT INTO messages VALUES (?, ?, ?, ?)", late)
        database.execute("COMMIT")
        copy = shutil.copytree(path, tmp_path / "copy")
    [episode] = load(copy, keys=ALL, options=OPTIONS)
    assert_same(flat(episode), bags.naive_episode(messages), atol=2)


def test_a_flipped_bit_or_a_pointer_is_an_error_that_skips_one_bag(messages, tmp_path):
    content = bytearray(write_bag(tmp_path / "a", messages).read_bytes())
    content[content.index(messages[99][3].get("position", [0.0])[0].tobytes())] ^= 1
    (tmp_path / "b.mcap").write_bytes(content)
    (tmp_path / "c.mcap").write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(jaxtraj.FormatError, match="b.mcap.*fails its checksum"):
        load(tmp_path, options=OPTIONS)
    assert len(load(tmp_path, options=OPTIONS, limit=1)) == 1  # The others are not read.
    with pytest.warns(UserWarning, match="Git LFS"):
        assert len(load(tmp_path, options=OPTIONS, on_error="skip")) == 1


def moved(messages, by, topic=""):
    """From the first second on."""
    return [(t, at + by * (at > EPOCH + SECOND and topic in t), *rest) for t, at, *rest in messages]


FAULTS = {
    "backwards": (lambda ms: moved(ms, -SECOND // 2), "'/joint_states' runs backwards, from 17"),
    "jump": (lambda ms: moved(ms, 3600 * SECOND), "'/joint_states' jumps from 17.* to 1750003601"),
    "jump of one": (lambda ms: moved(ms, 99 * SECOND, "arm"), "'/arm/commands' jumps from 17"),
    "empty": (
        lambda ms: [(t, None if "arm" in t else at, *rest) for t, at, *rest in ms],
        "'/arm/commands' is empty: it has no messages from 17",
    ),
    "missing": (
        lambda ms: [m for m in ms if m[1] < EPOCH + SECOND or m[3].get("name") != ["gripper"]],
        "'gripper' of topic '/joint_states' goes missing at 1750000000.9",
    ),
    "absent": (
        lambda ms: [m for m in ms if m[3].get("name") != ["gripper"]],
        "'/joint_states' never has the joint 'gripper', from 17",
    ),
    "apart": (
        lambda ms: [(t, at + 5 * SECOND * ("arm" in t), *rest) for t, at, *rest in ms],
        "never overlap: .* ends at 17.*'/arm/commands' begins at 1750000005",
    ),
    "width": (
        lambda ms: [
            *ms[:300],
            *((*m[:3], {"data": [1]}) if "arm" in m[0] else m for m in ms[300:]),
        ],
        "'/arm/commands' at 17.* has 1 numbers, where the first has 4",
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("kind", ["mcap", "ros2-sqlite3", "ros1"])
def test_faults_of_time_name_the_file_topic_and_time(fault, kind, messages, tmp_path):
    change, message = FAULTS[fault]
    with pytest.raises(jaxtraj.FormatError, match=f"run.*{message}"):
        load(write_bag(tmp_path / "run", change(messages), kind), options=OPTIONS)


def test_stamps_that_jump_against_the_recorders_clock(messages, tmp_path):
    def late(time):
        return {"header": {"stamp": bags.stamp(time + 8 * SECOND * (time > EPOCH + SECOND))}}

    path = write_bag(tmp_path / "run", [(*m[:3], m[3] | late(m[1])) for m in messages])
    topics = OPTIONS["topics"] | {"obs/state": {"topic": "/joint_states", "time": "header"}}
    with pytest.raises(jaxtraj.FormatError, match="'/joint_states' at 17.*stamps jumps"):
        load(path, options={"fps": 10, "topics": topics})


def test_a_pause_is_accepted_with_a_max_age_and_warned_of(tmp_path):
    times = [*range(0, 1000, 100), *range(20_000, 21_000, 100)]
    path = write_bag(
        tmp_path / "run", [("/x", EPOCH + t * MS, FLOATS, {"data": [t]}) for t in times]
    )
    with pytest.warns(UserWarning, match="Of 210 steps, 190 are not valid"):
        episodes = load(path, options={"fps": 10, "topics": {"obs": {"topic": "/x", "max_age": 0}}})
    assert jaxtraj.StepSource(episodes).take(np.arange(20))["obs"].ravel().tolist() == times


def defined(folder, text, language="ros2msg", name="lab/msg/A"):
    """Its messages are the float 1.5."""
    data = [("/x", EPOCH + n * SECOND, b"\0\1\0\0" + struct.pack("<d", 1.5)) for n in range(2)]
    path = bags.write_mcap(folder / "run.mcap", {"/x": (name, language, text.encode())}, data)
    return load(path, options={"fps": 1, "topics": {"obs": "/x"}})[0]["obs"].ravel().tolist()


def idl(body):
    return f"{LINE}\nIDL: lab/msg/A\nmodule lab {{ module msg {{ {body} }}; }};"


DOUBLING = "".join(f"T{n} a\nT{n} b\n{LINE}\nMSG: lab/T{n}\n" for n in range(30))
ABSURD = {
    "itself": ("A inner", "ros2msg"),
    "deep": ("".join(f"T{n} a\n{LINE}\nMSG: lab/T{n}\n" for n in range(99)) + "int8 x", "ros2msg"),
    "doubling": (DOUBLING + "int8 x", "ros2msg"),
    "unrolled": ("string[2000000000] x", "ros2msg"),
    "nothings": (f"E[] x\n{LINE}\nMSG: lab/E\nint8[0] y", "ros2msg"),
    "fields": ("".join(f"int8 x{n}\n" for n in range(50_000)), "ros2msg"),
    "long": ("#" * (2 << 20), "ros2msg"),
    "code": ("__import__('os').getpid() x", "ros2msg"),
    "shift": (idl("struct A { double x[1 << 99999999999]; };"), "ros2idl"),
    "brackets": (idl("struct A { double x[" + "(" * 50 + "1" + ")" * 50 + "]; };"), "ros2idl"),
    "sequences": (idl("struct A { " + "sequence<" * 50 + "double x; };"), "ros2idl"),
    "modules": (idl("module a { " * 40), "ros2idl"),
    "typedefs": (idl("typedef B C; typedef C B; struct A { B x; };"), "ros2idl"),
    "comments": (idl('/* " @a( const ' * 60_000), "ros2idl"),
    "descriptors": ("no descriptor", "protobuf"),
}


@pytest.mark.parametrize("name", ABSURD)
def test_an_absurd_definition_is_refused(name, tmp_path):
    with pytest.raises(jaxtraj.FormatError, match="'/x'.*definition of lab/msg/A is refused"):
        defined(tmp_path, *ABSURD[name])


def test_no_text_of_a_definition_reaches_generated_code(tmp_path, monkeypatch):
    sources, real = [], builtins.exec

    def watched(source, *arguments, **options):
        sources.append(source)
        return real(source, *arguments, **options)

    monkeypatch.setattr(builtins, "exec", watched)
    text = "string MARKER='''\r\nint8 marker_low = 1 # It is no field.\r\nfloat64 marker 3.0\r\n"
    assert defined(tmp_path, text, name="marker/msg/Marker") == [1.5, 1.5]
    body = 'module A_Constants { const double MARKER = 1 << 99999999999; }; // A "comment\n'
    body += '@verbatim (language="comment", text="a (b) \\" ;") struct A { double marker; };'
    assert defined(tmp_path, idl(body), "ros2idl") == [1.5, 1.5]
    generated = [source for source in sources if isinstance(source, str) and "bag/msg" in source]
    assert generated and not any("marker" in source.lower() for source in generated)
