"""Moments and durations in an episode's meta stay what they are."""

import datetime
import hashlib
import json

import numpy as np
import pytest
from helpers import load

import jaxtraj
from jaxtraj.__main__ import main

MOMENTS = np.datetime64("2025-03-04", "ns") + np.array([0, 1, 1000, 10**12], "m8[ns]")
TIMES = {"recorded": MOMENTS, "took": MOMENTS - MOMENTS[0], "age": np.arange(4).astype("m8[M]")}


def timed(**more):
    steps = dict.fromkeys(("obs/state", "action"), np.arange(16.0).reshape(8, 2))
    episodes = jaxtraj.from_steps(steps, [2] * 4, meta={"task": ["go"] * 4})
    return episodes.with_meta(**TIMES | more)


def assert_times(episodes):
    for key, times in TIMES.items():
        found = [meta[key] for meta in episodes.meta]
        assert [time.dtype for time in found] == [times.dtype] * 4 and found == list(times)


def test_times_are_kept_as_given():
    assert_times(timed())
    rows = [{key: times[n] for key, times in TIMES.items()} for n in range(4)]
    assert_times(jaxtraj.from_episodes(timed(), meta=rows))


def test_filter_knows_a_moment_in_any_type():
    def found(**equals):
        return [meta["id"] for meta in timed().filter(**equals).meta]

    day = datetime.date(2025, 3, 4)
    for midnight in (MOMENTS[0], np.datetime64(day), day, datetime.datetime(2025, 3, 4)):
        assert found(recorded=midnight) == [0]
    assert found(recorded=MOMENTS[1:3]) == [1, 2]
    assert found(took=datetime.timedelta(seconds=1000)) == found(age=np.timedelta64(3, "M")) == [3]
    assert found(took=1) == []


def test_a_stable_split_by_nanoseconds_hashes_their_count():
    digests = [hashlib.sha256(f"0:{n}".encode()).hexdigest() for n in MOMENTS.astype(np.int64)]
    held = timed().split(0.5, stable=True, by="recorded")[1]
    assert [meta["id"] for meta in held.meta] == [n for n, x in enumerate(digests) if x[0] < "8"]


def test_the_command_line_chooses_by_a_moment(tmp_path):
    timed().save(tmp_path / "set")
    for number, text in enumerate(("2025-03-04", "2025-03-04T00:00:00.000000001")):
        main(
            ["convert", str(tmp_path / "set"), str(tmp_path / text), "--where", f"recorded={text}"]
        )
        assert [meta["recorded"] for meta in load(tmp_path / text).meta] == [MOMENTS[number]]


@pytest.mark.parametrize("format", ["arrays", "lerobot"])
def test_times_come_back_from_a_save_and_its_index(format, tmp_path, capsys):
    if format == "lerobot":
        pytest.importorskip("pyarrow")
    timed(log=[{"at": MOMENTS}] * 4).save(tmp_path / "set", format=format, fps=10)
    for index in (None, tmp_path / "index", tmp_path / "index"):
        episodes = load(tmp_path / "set", index=index)
        assert_times(episodes)
        np.testing.assert_array_equal(episodes.meta[0]["log"]["at"], MOMENTS, strict=True)
    main(["info", str(tmp_path / "set"), "--by", "recorded", "--json"])
    assert "2025-03-04T00:00:00.000000001" in json.dumps(json.loads(capsys.readouterr().out))


def test_the_nanoseconds_of_pandas_are_saved(tmp_path):
    pandas = pytest.importorskip("pandas")
    given = [
        pandas.Timestamp(MOMENTS[1]),
        pandas.Timedelta(1),
        pandas.NaT,
        pandas.Timestamp(MOMENTS[3]),
    ]
    timed(given=given).save(tmp_path / "set")
    episodes = load(tmp_path / "set")
    for number, value in enumerate(given):
        assert [meta["id"] for meta in episodes.filter(given=value).meta] == [number]
