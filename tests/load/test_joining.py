"""What `load` of several files and `concat` of a list join means the same."""

import json
import pickle
import re

import h5py
import numpy as np
import pytest
from helpers import CACHE_MODES, assert_same, load

import jaxtraj

pytest.importorskip("pyarrow")
JOINTS = ["base", "elbow", "wrist", "grip"]
KEYS = {"keys": ["obs", "action", "next_obs", "goal_obs"], "align": "drop_last_action"}


def values(names, offset):
    """Each joint has values of its own, wherever it is stored."""
    return np.stack([np.arange(5.0) + offset + sum(map(ord, name)) * 10 for name in names], axis=1)


def record(path, action=JOINTS, state=None, fps=10, nest=lambda names: names):
    state = state or action
    with jaxtraj.Writer(path, format="lerobot", fps=fps) as writer:
        for offset in (0, 0.5):
            tree = {"obs": {"state": -values(state, offset)}, "action": values(action, offset)}
            writer.add(tree, {"task": path.name})
    info = json.loads((path / "meta/info.json").read_text())
    info["features"]["action"]["names"] = nest(action)
    info["features"]["observation.state"]["names"] = nest(state)
    (path / "meta/info.json").write_text(json.dumps(info))
    return path


def offered(error, argument):
    """The code that a message gives, up to the end of its sentence."""
    return re.search(rf"{re.escape(argument)}.*?(?=\.( |$))", str(error.value))[0]


@pytest.fixture(scope="module")
def arms(tmp_path_factory):
    folder = tmp_path_factory.mktemp("arms")
    rolled, swapped = JOINTS[1:] + JOINTS[:1], ["elbow", "base", "grip", "wrist"]
    return [
        record(folder / "a"),
        record(folder / "b", rolled, swapped, nest=lambda names: {"motors": names}),
        record(folder / "c", swapped, JOINTS, nest=lambda names: [names]),
    ]


def assert_in_one_order(joined, first, paths=("obs", "action", "next_obs", "goal_obs")):
    for number, episode in enumerate(joined):
        assert_same({p: episode[p] for p in paths}, {p: first[number % 2][p] for p in paths})
    assert joined.info["names"]["action"] == joined.info["names"]["obs/state"] == JOINTS


@pytest.mark.parametrize("cache", CACHE_MODES)
def test_joints_get_the_first_order(arms, cache):
    parts = [load(path, cache=cache, **KEYS) for path in arms]
    for joined in (
        load(arms, cache=cache, **KEYS),
        jaxtraj.concat(parts),
        jaxtraj.concat(parts, pad=True),
        jaxtraj.concat([jaxtraj.concat(parts[:2]), parts[2]]),
        jaxtraj.concat([parts[0], jaxtraj.concat(parts[1:])]),
    ):
        assert len(joined) == 6
        assert_in_one_order(joined, parts[0])
        assert_in_one_order(pickle.loads(pickle.dumps(joined[2:])), parts[0])
        assert {"action", "obs/state"} <= {entry["key"] for entry in joined.info["corrections"]}


def test_joints_get_one_order_in_an_index_a_stream_and_under_new_paths(arms, tmp_path):
    first = load(arms[0], **KEYS)
    for more in ({"stream": True}, *[{"index": tmp_path / "index"}] * 2):
        joined = load(arms, **KEYS, **more)
        assert_in_one_order(joined, first)
        assert joined.info["corrections"] == load(arms, **KEYS).info["corrections"]
    renamed = load(arms, rename={"obs/q": "obs/state"}, keys="obs")
    np.testing.assert_array_equal(renamed[2]["obs"]["q"], -values(JOINTS, 0))
    goals = load(arms, keys="goal_obs")
    np.testing.assert_array_equal(goals[2]["goal_obs"]["state"][0], -values(JOINTS, 0)[-1])


def test_two_selections_from_the_same_files_have_one_order(arms):
    chosen = load(arms, where=lambda meta: meta["task"] == "b", **KEYS)
    assert_in_one_order(chosen, load(arms[0], **KEYS))


@pytest.mark.slow
def test_wide_vectors_are_reordered_also_in_the_disk_cache(tmp_path):
    names = [chr(0x100 + number) for number in range(600)]
    paths = [record(tmp_path / "a", names), record(tmp_path / "b", names[::-1])]
    for more in ({"cache": "disk"}, {"cache": "low_dim", "index": tmp_path / "index"}):
        for first, order in ((paths, names), (paths[::-1], names[::-1])):
            (tmp_path / "index").unlink(missing_ok=True)
            last = load(first, where=lambda meta: meta["task"] == "b", **more)[0]
            np.testing.assert_array_equal(last["action"], values(order, 0))


def test_a_mapping_goes_by_position_and_its_parts_can_be_joined_again(arms):
    a, b = (load(path) for path in arms[:2])
    mixed = jaxtraj.concat({"a": a, "b": b}, pad={"action": 6})
    again = jaxtraj.concat([mixed[:1], mixed[1:]])
    np.testing.assert_array_equal(again[2]["action"][:, :4], b[0]["action"])
    assert "corrections" not in again.info
    later = jaxtraj.concat([mixed[:2], jaxtraj.concat({"a": b}, pad={"action": 6})])
    np.testing.assert_array_equal(later[2]["action"], mixed[0]["action"])
    with pytest.raises(jaxtraj.FormatError, match="only some parts"):
        jaxtraj.concat([mixed, a], pad=True)


def test_each_robot_of_a_padded_list_gets_its_own_order(tmp_path, arms):
    short = [load(record(tmp_path / name, list(name))) for name in ("xy", "yx")]
    joined = jaxtraj.concat([load(arms[0]), short[0], load(arms[1]), short[1]], pad=True)
    for number in range(4):
        assert_same(joined[number + 4], joined[number])


def test_names_follow_select(arms):
    parts = [load(path, **KEYS).select({"action": "next_obs/state"}) for path in arms]
    joined = jaxtraj.concat(parts)
    for number in (0, 2, 4):
        np.testing.assert_array_equal(joined[number]["action"], -values(JOINTS, 0)[1:])


def test_joints_that_a_user_reordered_are_not_reordered_again(arms, tmp_path):
    a, b = (load(path, keys="action") for path in arms[:2])
    mapped = b.map({"action": lambda rows: np.roll(rows, 1, axis=1)})
    derived = b.derive("action", lambda e, _: np.roll(e["action"], 1, axis=1), keys="action")
    mapped.save(tmp_path / "saved")
    with pytest.warns(UserWarning, match="need a vector at 'obs/state'"):
        mapped.save(tmp_path / "exported", format="lerobot")
    stored = [load(tmp_path / name, keys="action") for name in ("saved", "exported")]
    for changed in (mapped, derived, *stored):
        with pytest.raises(jaxtraj.FormatError, match="after `map` or `derive`"):
            jaxtraj.concat([a, changed])
        assert_same(jaxtraj.concat({"a": a, "b": changed})[2], a[0])
        assert len(jaxtraj.concat([changed, changed])) == 4


def test_other_names_go_by_position_unless_the_shared_ones_are_swapped(tmp_path, arms):
    for name, names in (("other", ["j0", "j1", "j2", "grip"]), ("twice", ["m", "m", "n", "n"])):
        joined = load([arms[0], record(tmp_path / name, names)])
        np.testing.assert_array_equal(joined[2]["action"], values(names, 0))
    swapped = record(tmp_path / "swapped", ["elbow", "base", "wrist", "gripper"], JOINTS)
    with pytest.raises(jaxtraj.FormatError, match="whose joints are"):
        load([arms[0], swapped])
    assert len(load([arms[0], swapped], keys="obs")) == 4


def at_rate(folder, fps):
    jaxtraj.from_steps({"action": np.zeros((6, 2))}, [6]).save(folder / str(fps), fps=fps)
    return folder / str(fps)


def test_rates_must_be_within_one_percent(tmp_path):
    paths = {fps: at_rate(tmp_path, fps) for fps in (10, 29.8, 29.97, 30, 30.25, None)}
    at = {fps: load(path) for fps, path in paths.items()}
    for join in (
        lambda *rates: load([paths[fps] for fps in rates]),
        lambda *rates: jaxtraj.concat([at[fps] for fps in rates]),
        lambda *rates: jaxtraj.concat([at[fps] for fps in rates], pad=True),
    ):
        assert join(30, 29.97).info["fps"] == 30
        assert join(30, None).info["fps"] is None
        with pytest.raises(jaxtraj.FormatError, match=r"fps is 10 in .*, but 30 in"):
            join(30, None, 10)
        for joined, more in ((join(30, None), 10), (join(30, 30.25), 29.8)):
            with pytest.raises(jaxtraj.FormatError, match="different rates"):
                jaxtraj.concat([joined, at[more]], pad=True)
    assert load([paths[10], paths[30]], limit=1).info["fps"] == 10
    slower = jaxtraj.concat([at[30], at[None]]).subsample(3, reduce={"action": "sum"})
    assert len(jaxtraj.concat([at[10], slower])) == 3

    mixed = jaxtraj.concat({"a": at[10], "b": at[30]})
    mixed.save(tmp_path / "mixed")
    assert len(jaxtraj.concat([mixed, load(tmp_path / "mixed")])) == 4
    assert len(load([tmp_path / "mixed"] * 2)) == 4
    assert jaxtraj.concat([mixed.filter(dataset="b"), at[30]]).info["fps"] == 30
    for more in (at[10], jaxtraj.concat({"a": at[30]})):
        with pytest.raises(jaxtraj.FormatError, match="different rates"):
            jaxtraj.concat([mixed, more])


def maniskill(path, *modes):
    with h5py.File(path, "w") as file:
        for number in range(len(modes)):
            file[f"traj_{number}/obs"] = np.zeros((4, 5))
            file[f"traj_{number}/actions"] = np.zeros((3, 8))
    records = [{"episode_id": n, "control_mode": mode} for n, mode in enumerate(modes)]
    path.with_suffix(".json").write_text(json.dumps({"episodes": records}))
    return path


@pytest.mark.parametrize("other", ["pd_joint_delta_pos", {"left": "pd_joint_pos"}])
def test_control_modes_are_not_mixed_by_accident(tmp_path, other):
    paths = [maniskill(tmp_path / "a.h5", "pd_joint_pos"), maniskill(tmp_path / "b.h5", other)]
    merged = maniskill(tmp_path / "merged.h5", "pd_joint_pos", other)
    for path in (paths, merged):
        with pytest.raises(jaxtraj.FormatError, match="control modes") as error:
            load(path, on_error="skip")
        assert len(eval(f"load(path, {offered(error, 'where=')})")) == 1
        assert len(load(path, keys="obs")) == 2
        with pytest.raises(jaxtraj.FormatError, match="control modes"):
            load(path, rename={"command": "action"})

    a, b = map(load, paths)
    with pytest.raises(jaxtraj.FormatError, match="control modes"):
        jaxtraj.concat([part.select({"command": "action"}) for part in (a, b)])
    with pytest.raises(jaxtraj.FormatError, match="control modes") as error:
        jaxtraj.concat([a, b])
    kept = [eval(offered(error, "episodes.filter"), {"episodes": part}) for part in (a, b)]
    assert len(jaxtraj.concat(kept)) == 1
    mixed = eval("jaxtraj." + offered(error, "concat({"))
    mixed.save(tmp_path / "mixed")
    assert len(jaxtraj.concat([mixed[:1], load(tmp_path / "mixed")[1:]])) == 2
    with pytest.raises(jaxtraj.FormatError, match="control modes"):
        jaxtraj.concat([mixed, a])


def test_quaternion_orders_are_joined_once_converted(tmp_path):
    for version, identity in enumerate(([1.0, 0, 0, 0], [0, 0, 0, 1.0])):
        with h5py.File(tmp_path / f"{version}.hdf5", "w") as file:
            file.attrs["format_version"] = version
            file.create_group("data").attrs["env_args"] = json.dumps({"type": 2})
            file["data/demo_0/actions"] = np.zeros((3, 2))
            file["data/demo_0/obs/quat"] = np.tile(identity, (3, 1))
    with pytest.raises(jaxtraj.FormatError, match=r"'wxyz' in .*0.hdf5, but 'xyzw'") as error:
        load(tmp_path)
    assert len(eval(f"load(tmp_path, {offered(error, 'where=')})")) == 1
    assert len(load(tmp_path, keys="action")) == 2

    old, new = load(tmp_path / "0.hdf5"), load(tmp_path / "1.hdf5")
    with pytest.raises(jaxtraj.FormatError, match="quaternions") as error:
        jaxtraj.concat([old, new])
    converted = new.map({"obs/quat": lambda rows: np.roll(rows, 1, axis=1)})
    converted = eval(offered(error, "episodes.with_meta"), {"episodes": converted})
    assert (jaxtraj.concat([old, converted]).steps()["obs"]["quat"] == [1, 0, 0, 0]).all()
