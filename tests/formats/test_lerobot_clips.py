"""Whether the list of episodes, the tables and the videos agree, and faults of their storage."""

import errno
import itertools
import os
import shutil

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from builders.lerobot import (
    CAMERA,
    FIELD,
    TABLE,
    VIDEO,
    both_versions,
    edit_clips,
    edit_info,
    edit_list,
    refused,
    set_column,
    survivors,
    written,
)
from helpers import CACHE_MODES, flat, load
from samples.lerobot import FPS, marked, marks, write_video

import jaxtraj
from jaxtraj._formats.lerobot.cameras import _overlaps


@pytest.fixture
def folder(copy_of, request):
    parameters = getattr(getattr(request.node, "callspec", None), "params", {})
    return copy_of(parameters.get("version", "v3.0"), parameters.get("frames", "h264"))


def has_own_frames(episodes):
    return all((marks(e[CAMERA]) == e["index"]).all() for e in map(flat, episodes))


def noticed(episodes):
    return [(n["code"], n["episode"], n["key"]) for n in episodes.info["notices"]]


@pytest.mark.parametrize("arguments", [{}, {"cache": "low_dim"}, {"stream": True}, {"limit": 1}])
def test_episodes_that_claim_the_same_frames(folder, arguments):
    edit_clips(folder, {0: {"file_index": 1}})
    both = r"'episode_000000' and 'episode_000003' the same frames of \S+file-001\.mp4"
    refused(folder, both, **arguments)
    refused(folder, "'episode_000003' and 'episode_000000'", where=lambda meta: meta["id"] == 3)
    assert survivors(folder) == [1, 2, 4, 5]
    assert len(load(folder, exclude=CAMERA)) == 6


def test_one_shared_frame_is_an_overlap_but_a_late_end_is_not(folder):
    edit_clips(folder, {number: {"to_timestamp": 24 / FPS} for number in range(3)})
    assert has_own_frames(load(folder))
    edit_clips(folder, {1: {"from_timestamp": 6 / FPS}})
    assert survivors(folder) == [2, 3, 4, 5]


@both_versions
def test_a_template_that_gives_all_episodes_one_video(folder, version):
    edit_info(folder, lambda info: info.update(video_path=VIDEO[version]))
    refused(folder, "'episode_000000' and 'episode_00000[134]' the same.*mp4")


def test_overlaps_are_those_of_comparing_all_pairs():
    rng = np.random.default_rng(0)
    for _ in range(200):
        spans = sorted(zip(rng.integers(0, 3, 9), rng.integers(0, 40, 9), rng.integers(1, 9, 9)))
        files, begins, lengths = np.array(spans).T
        ends = begins + lengths
        meets = (files == files[:, None]) & (begins < ends[:, None]) & (ends > begins[:, None])
        np.fill_diagonal(meets, False)
        rivals = _overlaps(files, begins, ends)
        np.testing.assert_array_equal(rivals >= 0, meets.any(1))
        assert meets[np.arange(9), rivals][rivals >= 0].all()


@pytest.mark.parametrize("value", [None, -1, float("nan")])
@pytest.mark.parametrize("name", ["file_index", "to_timestamp"])
def test_a_clip_that_is_no_number_costs_its_episode(folder, name, value):
    edit_clips(folder, {1: {name: value}})
    refused(folder, f"'episode_000001'.*for its '{FIELD}{name}'")
    assert survivors(folder) == [0, 2, 3, 4, 5]


@pytest.mark.parametrize("per_file", [2, 4])
def test_an_end_that_is_the_last_frame_s_own_time(tmp_path, per_file):
    written(tmp_path, cameras=["front"], per_file=per_file)
    for path in tmp_path.glob("meta/episodes/*/*"):
        ends = np.array(pq.read_table(path)[FIELD + "to_timestamp"])
        set_column(path, FIELD + "to_timestamp", pa.array(ends - 1 / FPS))
    assert has_own_frames(episodes := load(tmp_path)) and len(episodes) == 6


def test_timestamps_reach_past_a_clip_s_end_but_not_into_the_next(folder):
    table = pq.read_table(folder / TABLE["v3.0"])
    pq.write_table(table[3:], folder / TABLE["v3.0"])
    trimmed = {"length": 4, FIELD + "to_timestamp": 4 / FPS}
    edit_list(folder, "v3.0", lambda records: [records[0] | trimmed, *records[1:]])
    assert has_own_frames(load(folder))
    # Timestamps that run on through the dataset say nothing of the clip.
    set_column(folder / TABLE["v3.0"], "timestamp", pa.array(np.array(table["index"])[3:] / FPS))
    assert has_own_frames(load(folder))


WAYS = [*({"cache": cache} for cache in ("auto", *CACHE_MODES)), {"stream": True}]
WAYS += [{"index": True}, {"index": True, "stream": True}, {"rename": {"obs/state2": "obs/state"}}]


@pytest.fixture(params=WAYS, ids=str)
def shown(request, tmp_path):
    """The marks of each episode's frames, by one of the ways to load."""

    def shown(folder, side=None, **arguments):
        arguments |= request.param | {"options": {"surplus_frames": side} if side else {}}
        if "index" in arguments:  # The second load finds it built.
            arguments["index"] = tmp_path / f"{len(list(tmp_path.iterdir()))}.index"
            load(folder, **arguments)
        return [marks(flat(episode)[CAMERA]).tolist() for episode in load(folder, **arguments)]

    return shown


def only(number):
    return lambda meta: meta["id"] == number


def test_surplus_frames_are_refused_until_their_side_is_given(copy_of, shown):
    folder = copy_of("v2.1")
    write_video(folder / VIDEO["v2.1"], marked(range(17)))
    with pytest.raises(jaxtraj.FormatError, match="'episode_000001'.*17 frames for 12 steps"):
        shown(folder)
    assert shown(folder, "end")[:2] == [[*range(7)], [*range(12)]]
    assert shown(folder, "start")[:2] == [[*range(7)], [*range(5, 17)]]
    assert shown(folder, where=only(0)) == [[*range(7)]]


@pytest.mark.parametrize("rate", [1, 3])
def test_one_surplus_step_needs_no_option(copy_of, rate):
    folder = copy_of("v2.1")

    def shown(count, **options):
        write_video(folder / VIDEO["v2.1"], marked(range(count)), fps=rate * FPS)
        return marks(flat(load(folder, where=only(1), options=options)[0])[CAMERA]).tolist()

    assert shown(13 * rate) == [*range(0, 12 * rate, rate)]
    assert shown(13 * rate, surplus_frames="start") == [*range(rate, 13 * rate, rate)]
    with pytest.raises(jaxtraj.FormatError, match="left over"):
        shown(13 * rate + 1)
    with pytest.raises(ValueError, match="'end' or 'start', not 'both'"):
        shown(13 * rate, surplus_frames="both")


def test_a_long_shared_video_is_refused_for_each_of_its_episodes(folder, shown):
    write_video(folder / VIDEO["v3.0"], marked(range(27)))
    for number in range(3):
        with pytest.raises(jaxtraj.FormatError, match="27 frames for the 24 steps"):
            shown(folder, where=only(number))
    assert shown(folder, where=only(3)) == [[*range(24, 33)]]
    assert shown(folder, "end", limit=3) == [[*range(7)], [*range(7, 19)], [*range(19, 24)]]
    assert shown(folder, "start", limit=3) == [[*range(3, 10)], [*range(10, 22)], [*range(22, 27)]]


@pytest.mark.parametrize("lost", [[8], [8, 9, 10], range(8, 18)], ids=len)
def test_a_short_shared_video_is_refused_for_each_of_its_episodes(folder, lost):
    write_video(folder / VIDEO["v3.0"], marked(np.delete(np.arange(24), lost)))
    assert survivors(folder) == survivors(folder, cache="low_dim") == [3, 4, 5]
    for number, stream in itertools.product(range(3), (False, True)):
        with pytest.raises(jaxtraj.FormatError, match="shorter than its episodes"):
            load(folder, where=only(number), stream=stream, options={"surplus_frames": "end"})[0]


@pytest.mark.parametrize("fps", [28, 32])
def test_a_shared_video_whose_clock_drifts_from_the_list_s(folder, fps):
    write_video(folder / VIDEO["v3.0"], marked(range(24)), fps=fps)
    assert survivors(folder) == [3, 4, 5]


def test_frames_that_the_list_accounts_for_shift_no_other_episode(folder):
    write_video(folder / VIDEO["v3.0"], marked([*range(19), 99, 99, *range(19, 24), 99, 99]))
    edit_clips(folder, {2: {"from_timestamp": 21 / FPS, "to_timestamp": 26 / FPS}})
    assert has_own_frames(load(folder))  # The list passes over those frames on purpose.
    write_video(folder / VIDEO["v3.0"], marked([*range(19), 99, 99, *range(19, 24)]))
    edit_clips(folder, {1: {"to_timestamp": 21 / FPS}})
    refused(folder, "'episode_000001'.*14 frames for 12 steps")
    assert survivors(folder) == [0, 2, 3, 4, 5]
    assert has_own_frames(load(folder, options={"surplus_frames": "end"}))


def test_surplus_frames_after_a_video_s_only_clip(tmp_path):
    written(tmp_path, cameras=["front"], per_file=1)
    write_video(tmp_path / VIDEO["v3.0"], marked([99, 99, *range(7)]))
    refused(tmp_path, "'episode_000000'.*9 frames for the 7 steps")
    assert has_own_frames(load(tmp_path, options={"surplus_frames": "start"}))
    write_video(tmp_path / VIDEO["v3.0"], marked(range(7)), fps=60)
    assert has_own_frames(load(tmp_path))


def test_one_surplus_frame_ends_a_shared_video(folder):
    write_video(folder / VIDEO["v3.0"], marked(range(25)))
    assert has_own_frames(load(folder))


def test_skipping_surplus_frames_is_recorded_with_the_way_back(folder):
    write_video(folder / VIDEO["v3.0"], marked(range(27)))
    with pytest.warns(UserWarning, match="Skipped 3"):
        [correction] = load(folder, on_error="skip").info["corrections"]
    assert correction["undo"] == "options={'surplus_frames': 'end'}"


@both_versions
def test_a_declared_camera_of_which_no_file_exists(folder, version):
    ghost = {"observation.images.ghost": {"dtype": "video", "shape": [8, 8, 3]}}
    edit_info(folder, lambda info: info["features"].update(ghost))
    with pytest.warns(UserWarning, match="'obs/images/ghost'.*none of its videos"):
        episodes = load(folder)
    assert len(episodes) == 6 and has_own_frames(episodes)
    assert noticed(episodes) == [("absent-key", None, "obs/images/ghost")]
    assert not noticed(load(folder, exclude="obs/images/ghost"))
    refused(folder, "none of its videos", keys=["*", "obs/images/ghost"])
    shutil.rmtree(folder / "videos")
    refused(folder, "is missing")


def test_an_absent_camera_is_one_warning(folder):
    edit_info(folder, lambda info: info["features"].update(ghost={"dtype": "video"}))
    with pytest.warns(UserWarning, match="none of its videos") as caught:
        load(folder)
    assert len(caught) == 1


@pytest.mark.parametrize(
    ("column", "code", "key"),
    [("action", "no-action", "action"), ("observation.state", "absent-key", "obs/state")],
)
def test_a_declared_column_that_no_table_has(folder, column, code, key):
    for path in folder.glob("data/*/*"):
        pq.write_table(pq.read_table(path).drop_columns(column), path)
    with pytest.warns(UserWarning, match=f"declares '{column}'.*no such column") as caught:
        episodes = load(folder)
    assert len(caught) == 1 and key not in episodes.paths
    assert noticed(episodes) == [(code, "episode_000000", key)]
    assert not noticed(load(folder, keys="reward"))


@both_versions
def test_streaming_opens_one_video_of_a_camera(folder, version, monkeypatch):
    opened, real_open = [], os.open
    monkeypatch.setattr(os, "open", lambda path, *a: opened.append(path) or real_open(path, *a))
    episodes = load(folder, stream=True)
    assert len([path for path in opened if str(path).endswith(".mp4")]) == 1
    assert has_own_frames(episodes)


def test_videos_are_read_through_a_stream_and_never_by_path(folder, monkeypatch):
    monkeypatch.setattr("jaxtraj._containers.video.mp4_boxes.plain_track", lambda *_: None)
    sources, real_open = [], av.open
    monkeypatch.setattr(av, "open", lambda f, *a, **k: sources.append(f) or real_open(f, *a, **k))
    assert has_own_frames(load(folder))
    assert sources and all(hasattr(source, "read") for source in sources)


class FailingReads:
    """Makes `os.<name>` fail with EIO from its `first` call on, `count` times."""

    def __init__(self, monkeypatch, name, first, count):
        self.calls, real = 0, getattr(os, name)

        def failing(*arguments, **options):
            if name == "preadv" or "/set/" in str(arguments[0]):
                self.calls += 1
                if first < self.calls <= first + count:
                    raise OSError(errno.EIO, "Input/output error")
            return real(*arguments, **options)

        monkeypatch.setattr(os, name, failing)


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(os, "preadv"), reason="this platform has no preadv")
@pytest.mark.parametrize(
    ("version", "frames"), [("v2.1", "h264"), ("v3.0", "av1"), ("v3.0", "image")]
)
@pytest.mark.parametrize("name", ["preadv", "open", "stat"])
def test_a_fault_at_any_call_is_never_damage(folder, version, frames, name, monkeypatch, limits):
    limits(retry_pauses=(0, 0))
    errors = []
    for first in itertools.count():
        for count in (1, 4):  # Four use up the retries, and then the storage is back.
            with monkeypatch.context() as patch:
                reads = FailingReads(patch, name, first, count)
                try:
                    episodes = load(folder, limit=1, cache="low_dim", on_error="skip")
                    batch = flat(jaxtraj.StepSource(episodes).take([3]))
                except OSError as error:
                    errors.append((count, error))
                else:
                    assert marks(batch[CAMERA]) == batch["index"] == 3
        if reads.calls <= first:
            break
    assert len(errors) > 3
    for count, error in errors:
        assert count == 4 and not isinstance(error, jaxtraj.FormatError)
        assert str(folder) in str(error)
