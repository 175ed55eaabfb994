"""Files in odd layouts are cut rightly or refused, and every call that an error offers works."""

import re
import warnings

import numpy as np
import pytest
from builders.public_layouts import flags, hdf5, ramp
from helpers import flat, load

import jaxtraj

STEPS = {"observations": ramp(12, 5), "actions": ramp(12, 3)}
ENDS = flags(12, 3, 8, 11)
STARTS = flags(12, 0, 4, 9)
COUNTS = np.array([0, 1, 2, 3, 0, 1, 2, 3, 4, 0, 1, 2])


def write(path, arrays):
    if path.suffix == ".h5":
        return hdf5(path, arrays)
    np.savez(path, **arrays)
    return path


def offered(path, **arguments):
    """What the load gives, or else what each call in its error gives."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            return [load(path, **arguments)], ""
        except jaxtraj.FormatError as error:
            calls = re.findall(r"^ +(jaxtraj\.load\(.*\))$", str(error), re.MULTILINE)
            return [eval(call, {"jaxtraj": jaxtraj}) for call in calls], str(error)


def columns(values, count=2):
    return np.repeat(values[:, None], count, axis=1)


@pytest.mark.parametrize("suffix", [".npz", ".h5"])
@pytest.mark.parametrize(
    ("marks", "is_usual"),
    [
        ({"episode_terminals": ENDS * 1.0, "terminals": np.zeros(12)}, True),
        ({"episode_terminals": ENDS, "terminals": flags(12, 2, 3)}, False),
        ({"dones": columns(ENDS, 4)}, True),
        ({"terminals": ENDS[:, None, None]}, True),
        ({"terminals": ENDS[None]}, True),
        ({"episode_ends": np.array([[4, 9, 12]])}, True),
        ({"done": columns(ENDS)}, False),
        ({"is_first": columns(STARTS)[..., None]}, False),
        *(({name: ENDS}, False) for name in ("episode_done", "isTerminal", "end_of_episode")),
        *(({name: ENDS}, False) for name in ("dones/agent_0", "infos/TimeLimit.truncated")),
        *(({name: STARTS}, False) for name in ("new_episode", "is_init", "episodeStart")),
    ],
    ids=lambda value: " ".join(value) if isinstance(value, dict) else "",
)
def test_marks_of_any_usual_spelling_and_shape_cut(tmp_path, suffix, marks, is_usual):
    results, message = offered(write(tmp_path / f"a{suffix}", STEPS | marks))
    assert bool(message) != is_usual
    assert results[0].lengths.tolist() == [4, 5, 3]


@pytest.mark.parametrize(
    "marks",
    [
        {"done": np.stack([ENDS, ENDS | flags(12, 1)], axis=1)},
        {"done": np.stack([flags(12, 3), flags(12, 4)], axis=1)},
        {"done": ENDS * 255},
        {"done": np.append(ENDS, False)},
        {"done": ENDS.astype(object)},
        {"not_done": columns(~ENDS)},
        {"masks": 1.0 - ENDS},
        {"episode_id": columns(STARTS.cumsum())},
        {"episode_step": COUNTS},
        {"timestamp": COUNTS / 30},
    ],
    ids=" ".join,
)
def test_marks_that_no_option_takes_are_refused(tmp_path, marks):
    results, message = offered(write(tmp_path / "a.npz", STEPS | marks))
    assert f"{next(iter(marks))!r} may mark episodes" in message
    assert [episodes.lengths.tolist() for episodes in results] == [[12]]


def test_arrays_that_only_resemble_marks_are_leaves(tmp_path):
    rng = np.random.default_rng(0)
    others = {"t": rng.normal(size=(12, 3)), "end": rng.normal(size=(12, 2)), "grasp_done": ENDS}
    others |= {"timestamp": np.arange(12) + rng.normal(size=12), "done": columns(flags(12, 11))}
    assert load(write(tmp_path / "a.npz", STEPS | others)).lengths.tolist() == [12]
    solved = {"terminals": ENDS, "masks": 1.0 - flags(12, 6)}
    assert load(write(tmp_path / "b.npz", STEPS | solved)).lengths.tolist() == [4, 5, 3]


@pytest.mark.parametrize(("ended", "lengths"), [((), [12]), ((3,), [4, 8])])
def test_cutting_by_episode_terminals_can_be_undone(tmp_path, ended, lengths):
    marks = {"episode_terminals": ENDS, "terminals": flags(12, *ended)}
    path = write(tmp_path / "a.h5", STEPS | marks)
    undone = eval(f"load(path, {load(path).info['corrections'][0]['undo']})")
    assert undone.lengths.tolist() == lengths and "corrections" not in undone.info


def test_a_next_state_is_not_taken_for_an_observation_by_its_prefix(tmp_path):
    names = ["obs_state", "obs_next", "observation.next_state", "actions"]
    path = write(tmp_path / "a.npz", {name: ramp(6, 2, n) for n, name in enumerate(names)})
    episodes = load(path)
    assert episodes.paths == ["obs/state", "obs_next", "observation.next_state", "action"]
    undone = eval(f"load(path, {episodes.info['corrections'][0]['undo']})")
    assert undone.paths == ["obs/state", "obs/next", "obs/next_state", "action"]


def test_actions_of_several_shapes_are_no_stack(tmp_path):
    arrays = {"action/pose": ramp(9, 6), "action/ok": np.ones(9, bool), "obs/pose": ramp(9, 6)}
    assert load(write(tmp_path / "a.h5", arrays)).lengths.tolist() == [9]


@pytest.mark.parametrize(
    ("name", "rename"), [("observations", {}), ("obs_q", {}), ("q", {"obs": "q"})]
)
def test_the_rename_offered_for_a_terminal_row_works(tmp_path, name, rename):
    path = write(tmp_path / "a.npz", {name: ramp(6, 2), "cmd": ramp(6, 3), "pose": ramp(7, 4)})
    with pytest.warns(UserWarning, match="left out 'pose'") as caught:
        load(path, rename=rename | {"action": "cmd"})
    rename = eval(re.search("rename=({.*})", str(caught[0].message))[1])
    steps = flat(load(path, rename=rename, keys=["*", "next_obs/pose"]).steps())
    assert len(steps) == 4 and steps["next_obs/pose"][:, 0].tolist() == [1, 2, 3, 4, 5, 6]


def odd_layout(rng):
    """Stacked, flat or grouped arrays with any names, and some that fit nothing."""

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    action, obs = pick("actions", "action/arm", "cmd", "u"), pick("obs", "obs_q", "state", "obs/q")
    width, more = pick((), (1,), (3,), (5,), (2, 2)), pick(0, 0, 1)

    def arrays(*lead, count=1):
        rows = (*lead[:-1], lead[-1] + more * count)
        made = {action: rng.normal(size=lead + width), obs: rng.normal(size=(*rows, pick(3, 3, 5)))}
        extras = {
            "action/grip": rng.integers(0, 2, lead),
            "rewards": rng.normal(size=pick(lead, lead, lead[:1], (7,))),
            "obs_goal": rng.normal(size=(lead[0], 3)),
            "next_obs": rng.normal(size=(*lead, 3)),
            "calibration": np.eye(3),
            "note": np.full(lead, b"go"),
            "length": pick(2, lead[-1]),
        }
        is_free = {name: name != "action/grip" or "/" in action for name in extras}
        return made | {n: x for n, x in extras.items() if is_free[n] and rng.random() < 0.25}

    lengths = rng.integers(2, 7, rng.integers(2, 5))
    total, stops = int(lengths.sum()), lengths.cumsum()
    kind = pick("stack", "flat", "groups")
    if kind == "stack":
        return arrays(len(lengths), 6) | pick({}, {"lengths": lengths}, {"ep_len": lengths + 9})
    if kind == "groups":
        top = pick("", "runs/")
        groups = {f"{top}ep{n}": arrays(pick(int(x), int(x), 0)) for n, x in enumerate(lengths)}
        groups |= pick({}, {f"{top}ep9": {"mean": np.ones(3), "std": np.ones(3)}})
        return {f"{group}/{name}": x for group, own in groups.items() for name, x in own.items()}
    ends = flags(total, *(stops - 1))
    marks = {
        pick("done", "dones", "terminal"): pick(ends, columns(ends), ends | np.roll(ends, 1)),
        pick("episode_ends", "traj_bounds", "starts"): pick(stops, stops - 1, stops - lengths),
        pick("episode_id", "timeouts"): pick(ends.cumsum(), flags(total, 0)),
    }
    return arrays(total, count=len(lengths)) | {
        n: x for n, x in marks.items() if rng.random() < 0.5
    }


@pytest.mark.slow
@pytest.mark.parametrize("suffix", [".npz", ".h5"])
def test_every_offered_call_works(tmp_path, suffix):
    calls = 0
    for seed in range(100):
        path = write(tmp_path / f"{seed}{suffix}", odd_layout(np.random.default_rng(seed)))
        results, message = offered(path)
        for episodes in results:
            assert episodes.paths
            assert {len(x) for x in flat(episodes.steps()).values()} == {episodes.lengths.sum()}
        calls += len(results) * bool(message)
    assert calls > 100
