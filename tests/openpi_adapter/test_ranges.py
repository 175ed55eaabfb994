"""openpi's file of ranges, as `anchors` of any dataset."""

import json

import numpy as np
import pytest

import jaxtraj
from jaxtraj.openpi import with_ranges

# As its script writes them: one range was shorter than the ten steps that it takes off the end.
RANGES = {"gs://a--a.h5": [[2, 5], [9, 4], [10, 12]], "gs://b--b.h5": [[3, -2]]}


@pytest.fixture
def file(tmp_path):
    (path := tmp_path / "ranges.json").write_text(json.dumps(RANGES), encoding="utf-8-sig")
    return path


@pytest.fixture
def episodes():
    meta = [{"recording_folderpath": f"gs://{n}", "file_path": f"{n}.h5"} for n in "abc"]
    trees = [{"action": 100 * number + np.arange(14)} for number in range(3)]
    return jaxtraj.from_episodes(trees, meta=meta)


def chunks(episodes, file):
    source = jaxtraj.WindowSource(
        with_ranges(episodes, file), {"action": [0, 4]}, anchors="in_ranges"
    )
    return [source[number]["action"].tolist() for number in range(len(source))]


@pytest.mark.filterwarnings("ignore:2 of 3 episodes give no record")
def test_chunks_begin_in_a_range_and_reach_outside_it(episodes, file):
    assert chunks(episodes, file) == [[2, 6], [3, 7], [4, 8], [10, 13], [11, 13]]
    segment = episodes.cut([{"episode": 0, "start": 4, "stop": 11}])
    assert chunks(segment, file) == [[4, 8], [10, 10]]
    segment = episodes.trim(start=3).cut([{"episode": 0, "start": 1, "stop": 8}])
    assert chunks(segment, file) == [[4, 8], [10, 10]]


def test_ranges_that_would_mean_other_steps_or_episodes_are_refused(episodes, file):
    segment = episodes.cut([{"episode": 0, "start": 4, "stop": 11}])
    for other in episodes.trim(start=1), segment.subsample(2, reduce={"action": "first"}):
        with pytest.raises(ValueError, match="before `trim` and `subsample`"):
            with_ranges(other, file)
    with pytest.raises(ValueError, match="must be like 'gs://c--c.h5'"):
        with_ranges(episodes[2:], file)
