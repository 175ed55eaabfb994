"""Bags of every kind against a naive alignment: their fields, clocks, episodes and overview."""

import contextlib
import json
import pickle
import shutil
import sqlite3

import numpy as np
import pytest
from builders import bags
from builders.bags import ARM, EPOCH, FLOATS, JOINT_STATE, JOINTS, MS, OPTIONS, SECOND, write_bag
from helpers import assert_same, flat, load
from ruamel.yaml import YAML
from samples.frames import encoded, smooth_frames

import jaxtraj
from jaxtraj.__main__ import main

ALL = ["*", "step_valid"]


@pytest.fixture(scope="module")
def messages():
    """With a dropout of the camera."""
    whole = bags.recording(np.random.default_rng(0))
    return [m for m in whole if "front" not in m[0] or not 600 * MS < m[1] - EPOCH < 850 * MS]


def loaded(path, topics, fps=10, **options):
    return flat(load(path, keys=ALL, options={"fps": fps, "topics": topics, **options})[0])


def floats(topic, milliseconds, values=None):
    pairs = zip(milliseconds, milliseconds if values is None else values)
    return [(topic, EPOCH + time * MS, FLOATS, {"data": [value]}) for time, value in pairs]


@pytest.mark.parametrize("kind", bags.KINDS)
def test_every_kind_of_bag_gives_the_naive_alignment(kind, messages, tmp_path):
    path, expected = write_bag(tmp_path / "run", messages, kind), bags.naive_episode(messages)
    assert not expected["step_valid"].all()
    arguments = {"keys": ALL, "options": OPTIONS, "cache": "low_dim", "index": tmp_path / "index"}
    for _ in range(2):
        episodes = load(path, **arguments)
        assert_same(flat(episodes[0]), expected, atol=2)
    assert (episodes.info["fps"], episodes.meta[0]["name"]) == (20, "run")
    assert episodes.info["names"] == {"obs/state": JOINTS}
    source = jaxtraj.StepSource(episodes)
    assert len(source) == expected["step_valid"].sum()
    rows = np.random.default_rng(0).integers(0, len(source), 16)
    frames = pickle.loads(pickle.dumps(source)).take(rows)["obs"]["images"]["front"]
    bags.assert_frames(frames, expected["obs/images/front"][expected["step_valid"]][rows], atol=2)


def test_big_endian_messages(messages, tmp_path):
    path = write_bag(tmp_path / "run", messages, little_endian=False)
    assert_same(loaded(path, **OPTIONS), bags.naive_episode(messages), atol=2)


@pytest.mark.parametrize("kind", ["ros2-mcap", "ros2-sqlite3"])
def test_split_files_are_one_episode_also_without_their_list(kind, messages, tmp_path):
    (folder := tmp_path / "bags/run").mkdir(parents=True)
    for number, rows in enumerate(np.array_split(np.arange(len(messages)), 11)):
        part = write_bag(tmp_path / f"run_{number}", [messages[row] for row in rows], kind)
        [file] = part.glob("run_*")
        file.rename(folder / file.name)
    described = YAML().load(part / "metadata.yaml")
    names = [f"run/run_{number}{file.suffix}" for number in range(11)]
    described["rosbag2_bagfile_information"]["relative_file_paths"] = names
    YAML().dump(described, folder / "metadata.yaml")
    assert_same(loaded(folder.parent, **OPTIONS), bags.naive_episode(messages), atol=2)

    (folder / file.name).rename(tmp_path / "away")
    with pytest.raises(jaxtraj.FormatError, match=f"{file.name}' is missing"):
        load(folder, options=OPTIONS)
    (tmp_path / "away").rename(folder / file.name)
    (folder / "metadata.yaml").unlink()
    with pytest.raises(jaxtraj.FormatError, match="not finished.*ros2 bag reindex"):
        load(folder, options=OPTIONS)
    with pytest.warns(UserWarning, match="whole messages were loaded"):
        [episode] = load(folder, keys=ALL, options=OPTIONS, on_error="skip")
    assert_same(flat(episode), bags.naive_episode(messages), atol=2)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.filterwarnings("ignore:.*dropout")
def test_no_observation_comes_from_after_its_tick_and_no_action_from_before(seed, tmp_path):
    """Each value is the time of its own message."""
    rng = np.random.default_rng(seed)
    for trial in range(10):
        paths, fps = ("obs/a", "obs/last_action", "action"), rng.uniform(5, 90)
        times = {path: bags.arrivals(rng, rng.uniform(8, 150), 1, 0.2) for path in paths}
        streams = {path: (own, np.array(own) - EPOCH) for path, own in times.items()}
        written = [(p, t, FLOATS, {"data": [t - EPOCH]}) for p, own in times.items() for t in own]
        bag = write_bag(tmp_path / str(trial), sorted(written, key=lambda message: message[1]))
        from_bag = loaded(bag, {path: path for path in paths}, fps)
        pairs = {path: list(zip(*pair)) for path, pair in streams.items()}
        expected, valid = bags.naive_steps(pairs, fps, ["action"])
        begin = max(own[0] for own in times.values()) - EPOCH
        ticks = begin + np.round(np.arange(len(valid)) * SECOND / fps)
        for found in (from_bag, flat(jaxtraj.synchronize(streams, fps=fps))):
            assert (found["obs/a"].ravel() <= ticks).all()
            assert (found["obs/last_action"].ravel() <= ticks).all()
            assert (found["action"].ravel() >= ticks).all()
            assert {path: found[path].ravel().tolist() for path in paths} == expected
            assert found["step_valid"].tolist() == valid.tolist()


@pytest.mark.parametrize("start", [0.0, 12.34, 1.75e9])
def test_regular_seconds_keep_every_message_despite_rounding(start):
    stream = start + np.arange(300) / 30, np.arange(300)
    episode = jaxtraj.synchronize({"obs": {"x": stream}, "action": stream}, fps=30)
    assert episode["obs"]["x"].tolist() == episode["action"].tolist() == list(range(300))
    assert episode["step_valid"].all()


def test_bursts_are_no_dropouts():
    times = (np.arange(50)[:, None] * 0.02 + np.arange(4) * 1e-5).ravel()
    assert jaxtraj.synchronize({"obs/x": (times, times)}, fps=33)["step_valid"].all()


@pytest.mark.parametrize(
    ("times", "message"),
    [
        ([0.0, 0.1, 0.05, 0.2], "'action' runs backwards, from 0.100 s to 0.050 s"),
        ([0.0, 0.1, 0.2, 3600.0], "'action' jumps from 0.200 s to 3600.000 s"),
        ([5.0, 5.1], "never overlap: stream 'obs' ends at 0.300 s.*begins at 5.000 s"),
        ([], "has no messages"),
        ([0.1, 0.1], "have the time 0.100 s"),
        ([0.0, np.nan], "NaN"),
        (np.float32([1.7e9, 1.8e9]), "too large"),
    ],
)
def test_synchronize_refuses_bad_clocks(times, message):
    streams = {"obs": ([0.0, 0.1, 0.2, 0.3], range(4)), "action": (times, times)}
    with pytest.raises(jaxtraj.FormatError, match=message):
        jaxtraj.synchronize(streams, fps=10)


@pytest.mark.parametrize("period", [33, 33_333, 33.3, 33_333.3])
def test_synchronize_refuses_milliseconds_and_microseconds(period):
    with pytest.raises(jaxtraj.FormatError, match="Integer times are nanoseconds"):
        jaxtraj.synchronize({"obs": (np.arange(9000) * period, range(9000))}, fps=10)


def test_converting_loses_nothing_and_does_not_grow(messages, tmp_path):
    path = write_bag(tmp_path / "run", messages)
    episodes = load(path, keys=ALL, options=OPTIONS)
    load(path, options=OPTIONS).save(tmp_path / "saved")
    streams = {name: tuple(zip(*own)) for name, own in bags.streams_of(messages).items()}
    camera, commands = streams.pop("/front/image_raw/compressed"), streams.pop("/arm/commands")
    tree = {"obs": {"images/front": camera, "joints": streams}, "action": commands}
    episode = jaxtraj.synchronize(tree, fps=20)
    joints = episode["obs"].pop("joints")
    episode["obs"]["state"] = np.stack([joints[name] for name in JOINTS], axis=1)
    with jaxtraj.Writer(tmp_path / "written", fps=20, names={"obs/state": JOINTS}) as writer:
        writer.add(episode)
    for name in ("saved", "written"):
        copy = load(tmp_path / name, keys=ALL)
        assert_same(flat(copy[0]), flat(episodes[0]))
        assert list(copy.info["names"]["obs/state"]) == JOINTS
        assert (
            sum(file.stat().st_size for file in (tmp_path / name).iterdir()) < path.stat().st_size
        )


def test_header_time_and_a_stream_as_the_clock(messages, tmp_path):
    path, camera = write_bag(tmp_path / "run", messages), "/front/image_raw/compressed"
    topics = OPTIONS["topics"] | {"obs/images/front": {"topic": camera, "time": "header"}}
    earlier = [(m[0], m[1] - 80 * MS * (m[0] == camera), *m[2:]) for m in messages]
    assert_same(loaded(path, topics, 20), bags.naive_episode(earlier), atol=2)

    options = {"clock": "obs/images/front", "topics": OPTIONS["topics"]}
    episodes = load(path, keys=ALL, options=options)
    ticks = [message[1] for message in messages if message[0] == camera]
    found, expected = flat(episodes[0]), bags.naive_episode(messages, ticks=ticks)
    is_valid = found["step_valid"]
    assert_same(
        {path: values[is_valid] for path, values in found.items()},
        {path: values[expected["step_valid"]] for path, values in expected.items()},
        atol=2,
    )
    assert episodes.info["fps"] == pytest.approx(30, abs=1)


def test_a_clocks_dropout_is_steps_that_are_not_valid(tmp_path):
    written = floats("/x", range(0, 1001, 10)) + floats("/tick", [0, 100, 200, 700, 800, 1000])
    options = {"clock": "obs/tick", "topics": {"obs/tick": "/tick", "action": "/x"}}
    [episode] = load(write_bag(tmp_path / "run", written), keys=ALL, options=options)
    assert episode["action"].ravel().tolist() == [*range(0, 801, 100), 1000]
    assert episode["step_valid"].tolist() == [True] * 3 + [False] * 4 + [True] * 3


@pytest.mark.parametrize("name", ["run_{n}", "run_2025-06-15-10-00-{n:02}_{n}"])
def test_the_split_files_of_a_ros_1_bag_are_one_episode(name, messages, tmp_path):
    (folder := tmp_path / "bags").mkdir()
    parts = [[messages[row] for row in rows] for rows in np.array_split(range(len(messages)), 11)]
    parts.append([(topic, time + 2 * SECOND, *rest) for topic, time, *rest in messages])
    paths = [write_bag(folder / name.format(n=n), part, "ros1") for n, part in enumerate(parts)]
    for _ in range(2):
        episodes = load(folder, keys=ALL, options=OPTIONS, index=tmp_path / "index")
        assert [meta["name"] for meta in episodes.meta] == [paths[0].stem, paths[-1].stem]
        for episode in episodes:
            assert_same(flat(episode), bags.naive_episode(messages), atol=2)
    assert_same(loaded(paths[0], **OPTIONS), bags.naive_episode(parts[0]), atol=2)


def test_numbered_episodes_stay_apart_though_one_begins_as_the_other_ends(tmp_path):
    for n in range(2):
        write_bag(
            tmp_path / f"episode_{n}", floats("/x", range(n * 500, n * 500 + 500, 10)), "ros1"
        )
    assert len(load(tmp_path, options={"fps": 10, "topics": {"obs": "/x"}})) == 2


def test_a_folder_for_each_episode_with_its_labels_in_a_file_of_their_own(tmp_path):
    for name in "ab":
        (tmp_path / name).mkdir()
        write_bag(tmp_path / name / "episode", floats("/x", range(0, 500, 10)))
        label = "/subtask", EPOCH, "std_msgs/msg/String", {"data": f"fold {name}"}
        write_bag(tmp_path / name / "annotation", [label])
    episodes = load(tmp_path, options={"fps": 10, "topics": {"obs": "/x"}, "task": "/subtask"})
    assert [(m["name"], m["task"]) for m in episodes.meta] == [("a", "fold a"), ("b", "fold b")]


@pytest.mark.parametrize(("later", "names"), [("bac", None), ("ba", None), ("abc", ["b", "a"])])
def test_joints_whose_names_do_not_fit_are_never_permuted(later, names, tmp_path):
    written = [
        ("/arm", EPOCH + n * 100 * MS, JOINT_STATE, {"name": list(own), "position": [1, 2]})
        for n, own in enumerate(["abc", later, later])
    ]
    with pytest.raises(jaxtraj.FormatError, match="'/arm' at 17.*cannot be matched with 'b', 'a'"):
        loaded(write_bag(tmp_path / "run", written), {"obs": {"topic": "/arm", "names": names}})


def test_the_proposed_call_takes_no_report_for_a_command_and_finds_the_task(tmp_path):
    times, controller = range(0, 500, 10), "/joint_trajectory_controller"
    written = floats(f"{controller}/controller_state", times) + floats("/goal/feedback", times)
    written += floats(f"{controller}/joint_trajectory", times, [7] * 50)
    written.append(("/instruction", EPOCH, "std_msgs/msg/String", {"data": "fold"}))
    episodes = proposed_call(write_bag(tmp_path / "run", written))
    assert (episodes[0]["action"][0].tolist(), episodes.meta[0]["task"]) == ([7], "fold")


def test_latest_sum_and_max_age(tmp_path):
    written = floats("/x", range(0, 501, 10)) + floats("/grip", [0, 150], [5, 7])
    written += floats("/delta", range(0, 526, 25), [1] * 22)
    path = write_bag(tmp_path / "run", sorted(written, key=lambda message: message[1]))
    grip, delta = {"topic": "/grip", "take": "latest"}, {"topic": "/delta", "take": "sum"}
    found = loaded(path, {"obs/x": "/x", "obs/moved": delta, "action": [delta, grip]})
    assert found["action"].T.tolist() == [[4, 4, 4, 4, 4, 2], [5, 5, 7, 7, 7, 7]]
    assert found["obs/moved"].ravel().tolist() == [1, 4, 4, 4, 4, 4]
    assert found["step_valid"].all()
    found = loaded(path, {"obs/x": "/x", "action": grip | {"max_age": 0.2}})
    assert found["step_valid"].tolist() == [True] * 4 + [False] * 2


def test_a_leaf_that_is_renamed_to_the_action_follows_its_tick(tmp_path):
    path = write_bag(tmp_path / "run", floats("/x", range(0, 200, 30)))
    options = {"fps": 10, "topics": {"obs": "/x", "cmd": "/x"}}
    [episode] = load(path, options=options, rename={"action": "cmd"})
    assert (episode["obs"][1], episode["action"][1]) == (90, 120)


def grasps():
    def grasp(n):
        poses = [{"position": {"x": n, "y": 2, "z": 3}, "orientation": {"w": 1}}]
        return {"poses": poses, "force": [n, 0.5], "closed": n > 0, "lambda": -n}

    return [("/grasp", EPOCH + n * 100 * MS, bags.GRASP, grasp(n)) for n in range(3)]


@pytest.mark.parametrize("kind", ["mcap", "ros1"])
def test_any_dotted_path_of_a_custom_message(kind, tmp_path):
    fields = {"obs/pose": "poses.0", "obs/x": "poses[-1].position.x", "obs/closed": "closed"}
    fields["action"] = ["force", "lambda", "poses.0.position"]
    topics = {path: {"topic": "/grasp", "field": field} for path, field in fields.items()}
    path = write_bag(tmp_path / "run", grasps(), kind)
    episodes = load(path, options={"fps": 10, "topics": topics})
    assert {path: values[2].tolist() for path, values in flat(episodes[0]).items()} == {
        "obs/pose": [2, 2, 3, 0, 0, 0, 1],
        "obs/x": 2,
        "obs/closed": True,
        "action": [2, 0.5, -2, 2, 2, 3],
    }
    assert episodes.info["names"]["obs/pose"][2:4] == ["position.z", "orientation.x"]
    with pytest.raises(jaxtraj.FormatError, match="'/grasp'.*no field 'forse'.*'force'"):
        loaded(path, {"obs": {"topic": "/grasp", "field": "forse"}})


def test_names_neither_reorder_fields_nor_stop_a_driver_that_has_one_for_its_arm(tmp_path):
    arm = [(t, at, JOINT_STATE, {"name": ["arm"], "position": [1, 2]}) for t, at, *_ in grasps()]
    assert loaded(write_bag(tmp_path / "arm", arm), {"obs": "/grasp"})["obs"][0].tolist() == [1, 2]
    source = {"topic": "/grasp", "field": "poses.0.position", "names": ["z", "y", "x"]}
    with pytest.raises(ValueError, match="does not pick or order"):
        loaded(write_bag(tmp_path / "run", grasps()), {"obs": source})


def test_a_topic_that_ends_early_is_warned_of(tmp_path):
    path = write_bag(tmp_path / "run", floats("/x", range(0, 3001, 100)) + floats("/y", [0, 500]))
    with pytest.warns(UserWarning, match="only 0.500 s of 3.000 s.*shortest is topic '/y'"):
        assert len(loaded(path, {"obs": "/x", "action": "/y"})["obs"]) == 6


@pytest.mark.parametrize("kind", ["mcap-zstd", "ros2-sqlite3"])
def test_a_bag_in_a_zip_at_a_url_with_edits(kind, messages, tmp_path, server):
    (folder := tmp_path / "bags").mkdir()
    write_bag(folder / "run", messages, kind)
    shutil.make_archive(str(folder), "zip", folder)
    (edits := tmp_path / "edits.jsonl").write_text('{"episode": "run", "keep": [[5, 20]]}')
    server.folder = tmp_path
    [episode] = load(server.url("bags.zip"), keys=ALL, options=OPTIONS, edits=edits)
    expected = {path: values[5:20] for path, values in bags.naive_episode(messages).items()}
    assert_same(flat(episode), expected, atol=2)


def test_a_database_without_definitions_takes_standard_and_given_ones(messages, tmp_path):
    path = write_bag(tmp_path / "run", messages + grasps(), "ros2-sqlite3")
    with contextlib.closing(sqlite3.connect(path / "run.db3")) as database:
        database.execute("DROP TABLE message_definitions")
    assert_same(loaded(path, **OPTIONS), bags.naive_episode(messages), atol=2)
    topics = {"obs": {"topic": "/grasp", "field": "lambda"}}
    with pytest.raises(jaxtraj.FormatError, match="does not define 'lab_msgs/msg/Grasp'"):
        loaded(path, topics)
    assert loaded(path, topics, definitions=bags.CUSTOM)["obs"].tolist() == [0, -1, -2]


def test_joints_have_one_order_in_every_topic_and_bag(tmp_path):
    for number, order in enumerate((ARM, ARM[::-1])):
        written = []
        for time in range(EPOCH, EPOCH + SECOND, 100 * MS):
            state = {"name": order, "position": list(map(len, order))}
            state["velocity"] = [-value for value in state["position"]]
            goal = {"joint_names": order[::-1], "points": [{"positions": state["position"][::-1]}]}
            written += [
                ("/state", time, JOINT_STATE, state),
                ("/goal", time, "lab_msgs/msg/Path", goal),
            ]
        write_bag(tmp_path / f"run{number}", written)
    topics = {"obs": {"topic": "/state", "field": ["position", "velocity"]}, "action": "/goal"}
    episodes = load(tmp_path, options={"fps": 10, "topics": topics})
    assert episodes.info["names"]["action"] == ARM
    assert episodes.info["names"]["obs"][2:4] == ["position.wrist", "velocity.shoulder"]
    assert (episodes.steps()["action"] == [8, 5, 5]).all()
    assert (episodes.steps()["obs"] == [8, 5, 5, -8, -5, -5]).all()


@pytest.mark.parametrize("marks", [[True, True, False, True], ["stop", "Start", "stop", "start"]])
def test_marks_cut_a_bag_into_episodes_with_their_tasks(marks, tmp_path):
    name = "std_msgs/msg/String" if isinstance(marks[0], str) else "std_msgs/msg/Bool"
    times = [105, 106, 405, 60_705] if marks[0] is True else [5, 105, 405, 60_705]
    written = floats("/x", [*range(0, 500, 10), *range(60_600, 61_000, 10)])
    written += [("/marks", EPOCH + t * MS, name, {"data": m}) for t, m in zip(times, marks)]
    for time, text in ((200, "fold"), (30_000, "stack")):
        written.append(("/say", EPOCH + time * MS, "std_msgs/msg/String", {"data": text}))
    path = write_bag(tmp_path / "day", sorted(written, key=lambda message: message[1]))
    options = {"fps": 10, "topics": {"obs": "/x"}, "episodes": "/marks", "task": "/say"}
    episodes = load(path, options=options)
    found = [episode["obs"].ravel().tolist() for episode in episodes]
    assert found == [[100, 200, 300], [60_700, 60_800, 60_900]]
    assert [(m["name"], m["task"]) for m in episodes.meta] == [
        ("day_0", "fold"),
        ("day_1", "stack"),
    ]


def test_protobuf_with_a_file_for_each_episode(tmp_path):
    from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, timestamp_pb2

    files = descriptor_pb2.FileDescriptorSet()
    timestamp_pb2.DESCRIPTOR.CopyToProto(files.file.add())
    own = files.file.add(name="a.proto", syntax="proto3", dependency=[files.file[0].name])
    types = {"RobotState": [("position", 1, 3)], "Video": [("data", 12, 1), ("format", 9, 1)]}
    for name, fields in types.items():
        added = own.message_type.add(name=name).field
        added.add(name="timestamp", number=1, type=11, type_name=".google.protobuf.Timestamp")
        for number, (field, kind, label) in enumerate(fields, 2):
            added.add(name=field, number=number, type=kind, label=label)
    classes = message_factory.GetMessages(files.file, descriptor_pool.DescriptorPool())
    packets, frames = bags.video_packets(smooth_frames(np.random.default_rng(0), 10), "h264")
    written, topics = [], {"/top-camera": "Video", "/left-arm-state": "RobotState"}
    topics |= {"/left-ee-state": "RobotState", "/left-arm-action": "RobotState"}
    for n, packet in enumerate(packets):
        values = [
            {"data": packet, "format": "h264"},
            *({"position": p} for p in ([n, 0], [7], [-n])),
        ]
        for (topic, name), fields in zip(topics.items(), values):
            message = classes[name](timestamp={"nanos": n * 100 * MS}, **fields)
            written.append((topic, EPOCH + n * 100 * MS, message.SerializeToString()))
    schemas = {t: (name, "protobuf", files.SerializeToString()) for t, name in topics.items()}
    path = bags.write_mcap(tmp_path / "episode.mcap", schemas, written, "zstd")
    steps = flat(proposed_call(path)[0])
    assert steps["obs/state"].tolist() == [[n, 0, 7] for n in range(10)]
    assert steps["action"].ravel().tolist() == [-n for n in range(10)]
    bags.assert_frames(steps["obs/images/top_camera"], frames)
    stamped = {"obs": {"topic": "/left-arm-state", "time": "header"}}
    assert loaded(path, stamped, 5)["obs"][:, 0].tolist() == [0, 2, 4, 6, 8]


def proposed_call(path):
    with pytest.raises(jaxtraj.JaxtrajError, match="must say which topics") as caught:
        jaxtraj.load(path)
    text = str(caught.value)
    return eval(text[text.index("jaxtraj.load(") :])


def test_without_options_the_topics_are_listed_with_a_call_that_works(messages, tmp_path, capsys):
    odd = floats("/it's \x1b[2J late", range(1000, 1100, 10)) + floats("/once", [700])
    odd += [("/empty", None, FLOATS, {})]
    odd += [("/broken", m[1], bags.COMPRESSED, {"data": b"?", "format": "x"}) for m in messages]
    frame = {"data": encoded(smooth_frames(np.random.default_rng(0), 1)[0]), "format": "jpeg"}
    odd += [(f"/cam{n}/image", m[1], bags.COMPRESSED, frame) for n in "01" for m in messages[::3]]
    path = write_bag(tmp_path / "run", messages + odd)
    episodes = proposed_call(path)
    cameras = {f"obs/images/{name}" for name in ("front", "cam0", "cam1")}
    assert set(episodes.paths) == {"obs/state", "action", *cameras}
    assert sorted(episodes.info["names"]["obs/state"]) == sorted(JOINTS)

    assert main(["info", str(path)]) == 0
    text = capsys.readouterr().out
    [line] = [line for line in text.split("\n") if line.startswith("/joint_states")]
    assert JOINT_STATE in line and " Hz" in line and all(name in line for name in JOINTS)
    assert "\x1b" not in text and "/empty" in text and "jaxtraj.load(" in text
    assert main(["info", str(path), "--json"]) == 0
    summary = json.loads(capsys.readouterr().out)
    assert summary["topics"]["/arm/commands"]["rate"] == pytest.approx(48, abs=3)
    assert (
        main(["info", str(path), "--options", "fps=20", f"topics={json.dumps(OPTIONS['topics'])}"])
        == 0
    )
    assert "jpeg" in capsys.readouterr().out


def test_bags_beside_a_dataset_load_only_when_they_are_asked_for(messages, tmp_path):
    write_bag(tmp_path / "run", messages)
    jaxtraj.from_episodes([{"action": np.ones((3, 2))}]).save(tmp_path / "converted")
    assert load(tmp_path).info["format"] == "arrays"
    assert load(tmp_path, options=OPTIONS).info["format"] == "rosbag"
    with pytest.raises(jaxtraj.FormatError, match="2 formats"):
        load([tmp_path / "converted", tmp_path / "run.mcap"])


def test_check_reports_dropouts_and_staleness(messages, tmp_path):
    episodes = load(write_bag(tmp_path / "run", messages), options=OPTIONS)
    found = {(f.kind, f.path): f.message for f in jaxtraj.check(episodes)}
    times = np.array([message[1] for message in messages if "front" in message[0]])
    gaps, lost = np.diff(times), (~bags.naive_episode(messages)["step_valid"]).sum()
    longest = f"{gaps.max() / SECOND:.3f} s from {times[gaps.argmax()] / SECOND:.3f} s"
    assert longest in found["dropout", "obs/images/front"]
    assert f" {lost} are not valid" in found["dropout", "obs/images/front"]
    worst = episodes.meta[0]["staleness"]["obs/images/front"]
    assert gaps.max() / SECOND - 0.05 <= worst < gaps.max() / SECOND
    assert f"at worst {worst * 1000:.1f} ms" in found["stale", "obs/images/front"]

    clean = write_bag(tmp_path / "clean", bags.recording(np.random.default_rng(0), drops=0))
    kinds = {found.kind for found in jaxtraj.check(load(clean, options=OPTIONS))}
    assert not kinds & {"dropout", "stale"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"topics": {"obs": "/x"}}, "either 'fps', or 'clock'"),
        ({"fps": 0, "topics": {"obs": "/x"}}, "positive"),
        ({"clock": "/x", "topics": {"obs": "/x"}}, "'obs'"),
        ({"fps": 1, "topics": ["/x"]}, "must be like"),
        ({"fps": 1, "topics": {"obs": "/x", "obs/y": "/x"}}, "cannot have both"),
        ({"fps": 1, "topics": {"obs": {"topic": "/x", "feild": "data"}}}, "'feild'"),
        ({"fps": 1, "topics": {"obs": {"topic": "/x", "take": "nearest"}}}, "'latest'"),
        ({"fps": 1, "topics": {"obs": {"topic": "/x", "names": ["a", "b"]}}}, "name them all"),
        ({"fps": 1, "topics": {"obs": {"topic": "/x", "time": "header"}}}, "no stamp"),
        ({"fps": 1, "topics": {"obs": "/x"}, "task": ["/a", "/b"]}, "one field of one topic"),
        ({"fps": 1, "topics": {"obs": "x"}}, "no topic 'x', but '/x'"),
    ],
)
def test_mistaken_options(options, message, tmp_path):
    with pytest.raises((ValueError, TypeError), match=message):
        load(write_bag(tmp_path / "run", floats("/x", [0, 10])), options=options)
