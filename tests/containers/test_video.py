"""The very frame, whatever the codec and the structure of the file."""

import json
import multiprocessing
import os
import pickle
from concurrent.futures import ThreadPoolExecutor

import av
import numpy as np
import psutil
import pytest
from builders.videos import (
    CODINGS,
    REORDERED,
    VIDEO,
    dataset,
    depth_dataset,
    mark_as,
    played,
    remux,
    without_display_times,
    x264,
    x265,
)
from helpers import load
from samples.lerobot import ENCODERS, marked, marks, stored_episodes, write_dataset, write_video

import jaxtraj
from jaxtraj._arrays.array import Chunk
from jaxtraj._arrays.chunk_cache import NO_CACHE
from jaxtraj._arrays.chunked import WantedRows, gather
from jaxtraj._base.lru import LRU_CACHE
from jaxtraj._containers.video import arrays as video_arrays
from jaxtraj._containers.video import decoder as video_decoder
from jaxtraj._containers.video import display_times
from jaxtraj._containers.video.arrays import VideoArray, VideoFile
from jaxtraj._containers.video.mp4_index import read_index
from jaxtraj._io.files import File

CAMERA = "obs/images/front"


@pytest.fixture
def packets(monkeypatch):
    """The number of every packet that is decoded."""
    numbers, decode = [], video_decoder.Decoder._decode

    def recording(decoder, runs):
        for run in runs:
            frames = [packet.pts for packet, _ in run.packets if packet is not None]
            numbers.extend(int(run.request.index.packet_of[frame]) for frame in frames)
        decode(decoder, runs)

    monkeypatch.setattr(video_decoder.Decoder, "_decode", recording)
    return numbers


def frames_of(folder, cache="low_dim", **arguments):
    source = jaxtraj.StepSource(load(folder, keys=[CAMERA], cache=cache, **arguments))
    return lambda indices: source.take(indices)["obs"]["images"]["front"]


@pytest.mark.parametrize("coding", CODINGS)
def test_any_frames_in_any_order_are_those_of_playing_the_file(tmp_path, coding):
    dataset(tmp_path, **CODINGS[coding])
    expected = played(tmp_path / VIDEO)
    assert marks(expected).tolist() == list(range(100))
    rng = np.random.default_rng(1)
    take = frames_of(tmp_path)
    singles = [[n] for n in (*range(100), *range(99, -1, -1))]
    for indices in (*singles, *(rng.integers(0, 100, count) for count in range(1, 30))):
        np.testing.assert_array_equal(take(indices), expected[indices])
    for cache in ("all", "disk"):
        np.testing.assert_array_equal(frames_of(tmp_path, cache)(range(100)), expected)


@pytest.mark.parametrize("coding", ["h264, B pyramid", "hevc, 10 bits"])
def test_frames_that_nothing_refers_to_are_skipped(tmp_path, coding, monkeypatch):
    expected = played(dataset(tmp_path, **CODINGS[coding]) / VIDEO)
    take, counts = frames_of(tmp_path), []
    monkeypatch.setattr(Chunk, "count_decoded", lambda _, rows, array: counts.append(rows))
    np.testing.assert_array_equal(take([28]), expected[[28]])
    assert 1 < sum(counts) < 20


@pytest.mark.parametrize("coding", CODINGS)
def test_a_plan_names_the_bytes_that_reading_each_group_fetches(tmp_path, coding, monkeypatch):
    dataset(tmp_path, **CODINGS[coding])
    arrays, chunks = [], VideoArray.chunks
    monkeypatch.setattr(VideoArray, "chunks", lambda *own: arrays.append(own[0]) or chunks(*own))
    monkeypatch.setattr(video_arrays, "_MAX_JOINED_BYTES", 0)
    monkeypatch.setattr(video_arrays, "_MAX_FETCHED_BYTES", 1 << 30)
    frames_of(tmp_path)(range(100))
    for array in arrays:
        for rows in (range(array.rows), np.arange(array.rows)[::-7][::-1], range(1)):
            assert chunks(array, rows)[:5] == chunks(array, rows, NO_CACHE)[:5]
    assert arrays


COPIES = {
    "from 0": {},
    "with a hidden start": {"first": -2},
    "with one delay for all": {"first": -1, "delay": 1},
    "in fragments": {"movflags": "frag_keyframe+empty_moov"},
}


@pytest.mark.parametrize(
    ("coding", "copy"),
    [(coding, "from 0") for coding in REORDERED]
    + [(f"{codec}, open groups", copy) for codec in ("h264", "hevc") for copy in list(COPIES)[1:]],
)
def test_b_frames_in_a_file_with_no_display_times(tmp_path, coding, copy):
    video = dataset(tmp_path, **REORDERED[coding]) / VIDEO
    expected = played(video)
    assert read_index(File(video)).reordering
    without_display_times(video, **COPIES[copy])
    take = frames_of(tmp_path)
    for frame in np.random.default_rng(0).permutation(100)[:40]:
        np.testing.assert_array_equal(take([frame]), expected[[frame]])
    np.testing.assert_array_equal(frames_of(tmp_path, "all")(range(100)), expected)


@pytest.mark.parametrize(("early", "is_declared"), [("P", True), ("P", False), ("I", True)])
def test_b_frames_that_begin_late_in_a_file_with_no_display_times(
    tmp_path, early, is_declared, monkeypatch
):
    if not is_declared:
        monkeypatch.setattr(display_times, "_delay", lambda *_: None)
    video = dataset(tmp_path) / VIDEO
    video.parent.mkdir(parents=True)
    with av.open(video, "w") as writer:
        stream = writer.add_stream("libx264", 30, options=x264("bframes=2:min-keyint=1")[1])
        stream.width = stream.height = 64
        for number, pixels in enumerate(marked(range(100))):
            frame = av.VideoFrame.from_ndarray(pixels, "rgb24").reformat(format="yuv420p")
            if 0 < number < 80:
                frame.pict_type = getattr(av.video.frame.PictureType, early)
            writer.mux(stream.encode(frame))
        writer.mux(stream.encode())
    without_display_times(video)
    assert read_index(File(video)).frame_of[:80].tolist() == list(range(80))
    take = frames_of(tmp_path, stream=True)
    assert [marks(take([n]))[0] for n in range(99, 69, -1)] == list(range(99, 69, -1))


def test_b_frames_that_the_header_does_not_declare(tmp_path, monkeypatch):
    without_display_times(dataset(tmp_path, **CODINGS["h264, B pyramid"]) / VIDEO)
    monkeypatch.setattr(display_times, "_delay", lambda *_: None)
    assert marks(frames_of(tmp_path)([77, 3, 41])).tolist() == [77, 3, 41]
    monkeypatch.setattr(display_times, "_delay", lambda *_: 0)
    with pytest.raises(jaxtraj.FormatError, match="another order than its timestamps"):
        frames_of(tmp_path, "all")


def test_a_cut_off_file_with_no_display_times_is_refused_whole(tmp_path):
    video = dataset(tmp_path, **CODINGS["h264, B pyramid"]) / VIDEO
    os.truncate(without_display_times(video, movflags="faststart"), video.stat().st_size - 30)
    with pytest.raises(jaxtraj.FormatError, match="no display times.*cut off"):
        frames_of(tmp_path, limit=1)


@pytest.mark.parametrize(
    "encoder",
    [x264("keyint=2"), x264("bframes=0"), x264("bframes=3"), x265("keyint=2"), ("mpeg4", {})],
)
def test_an_ordinary_video_is_indexed_from_its_header_alone(tmp_path, encoder, count_calls):
    video = write_video(tmp_path / "a.mp4", marked(range(15)), encoder)
    orders_from_packets = count_calls(display_times, "_order")
    assert len(read_index(File(video)).times) == 15
    assert not orders_from_packets


def test_a_picture_s_own_checksum_is_verified(tmp_path):
    video = dataset(tmp_path, (4,), encoder=x265("hash=1:bframes=0")) / VIDEO
    assert marks(frames_of(tmp_path, "all")(range(4))).tolist() == list(range(4))
    data = bytearray(video.read_bytes())
    data[read_index(File(video)).ends[-1] - 5] ^= 0x10  # In the hash, so the picture decodes.
    video.write_bytes(data)
    with pytest.raises(jaxtraj.FormatError, match="frame 3 .* does not decode"):
        frames_of(tmp_path, "all")


def test_a_tag_that_is_not_utf8_is_no_obstacle(tmp_path):
    video = dataset(tmp_path, (9,), **CODINGS["av1"]) / VIDEO
    assert b"VideoHandler" in video.read_bytes()
    video.write_bytes(video.read_bytes().replace(b"VideoHandler", b"Vid\xe9oHandler"))
    assert marks(frames_of(tmp_path)(range(9))).tolist() == list(range(9))


def test_a_start_that_an_edit_list_hides_is_not_counted(tmp_path):
    whole = write_video(tmp_path / "whole.mp4", marked(range(27)), x264("keyint=12:bframes=2"))
    folder = dataset(tmp_path / "data", (9, 11))
    (folder / VIDEO).parent.mkdir(parents=True)
    remux(whole, folder / VIDEO, shift=7)
    assert marks(played(folder / VIDEO)).tolist() == list(range(7, 27))
    take = frames_of(folder)
    assert [marks(take([n]))[0] for n in range(19, -1, -1)] == list(range(26, 6, -1))


def moving_colours(count):
    cells = np.random.default_rng(0).integers(0, 256, (16, 16, 3), np.uint8)
    picture = cells.repeat(10, 0).repeat(10, 1)
    return np.stack([np.roll(picture, (2 * t, -5 * t), (0, 1)) for t in range(count)])


@pytest.mark.parametrize("coding", ["h264, key frames only", "mpeg4, as from OpenCV"])
def test_colour_tags_that_only_the_container_holds(tmp_path, coding):
    plain = write_video(tmp_path / "plain.mp4", moving_colours(5), **CODINGS[coding])
    folder = dataset(tmp_path / "data", (5,))
    (folder / VIDEO).parent.mkdir(parents=True)
    remux(plain, folder / VIDEO, colorspace=1, color_primaries=1, color_trc=1, color_range=2)
    assert np.abs(played(folder / VIDEO).astype(int) - played(plain)).max() > 20
    np.testing.assert_array_equal(frames_of(folder)(range(5)), played(folder / VIDEO))


@pytest.mark.parametrize("coding", [name for name in CODINGS if "intra refresh" in name])
def test_intra_refresh_gives_whole_pictures_under_motion(tmp_path, coding):
    write_video(dataset(tmp_path, (40,)) / VIDEO, moving_colours(40), **CODINGS[coding])
    take = frames_of(tmp_path)
    found = np.concatenate([take([n]) for n in range(39, -1, -1)])
    np.testing.assert_array_equal(found[::-1], played(tmp_path / VIDEO))


@pytest.mark.slow
def test_an_hour_long_file(tmp_path, monkeypatch):
    monkeypatch.setattr("samples.lerobot.FPS", 10)
    period, lengths = 997, (12_001, 11_999, 12_876, 13)
    part = write_video(tmp_path / "part.mp4", marked(range(period), 24), x264("keyint=50"), fps=10)
    episodes = stored_episodes(np.random.default_rng(0), lengths, [])
    for episode in episodes:
        episode["observation.images.front"] = np.zeros((0, 24, 24, 3))
    folder = write_dataset(
        tmp_path / "data", episodes, frames=None, per_file=5, row_group_size=None
    )
    (folder / VIDEO).parent.mkdir(parents=True)
    remux(part, folder / VIDEO, repeats=37)
    edges = np.cumsum(lengths)
    indices = np.r_[edges - 1, edges[:-1], np.random.default_rng(0).integers(0, edges[-1], 40)]
    assert edges[-1] / 10 > 3600
    np.testing.assert_array_equal(marks(frames_of(folder)(indices)), indices % period)


def test_a_batch_decodes_only_its_groups_and_each_once(tmp_path, packets):
    dataset(tmp_path, (100,), encoder=x264("keyint=10:bframes=0"))
    take = frames_of(tmp_path)
    assert not packets
    assert marks(take([57, 12, 53, 57, 10, 90])).tolist() == [57, 12, 53, 57, 10, 90]
    assert len(packets) == len(set(packets)) == 3 + 8 + 1


def test_reading_on_in_a_long_group_does_not_begin_again(tmp_path, packets):
    dataset(tmp_path, encoder=x264("keyint=1000:bframes=3"))
    episodes = load(tmp_path, keys=[CAMERA], cache="low_dim")
    found = np.concatenate([marks(episode["obs"]["images"]["front"]) for episode in episodes])
    assert found.tolist() == list(range(100))
    assert packets == list(range(100))


@pytest.mark.parametrize("cache", ["all", "disk"])
def test_filling_a_cache_decodes_each_packet_once(tmp_path, packets, cache, limits):
    limits(fill_block_bytes=7 * 64 * 64 * 3)
    dataset(tmp_path, (50, 20, 30), encoder=x264("keyint=10:bframes=2"))
    assert marks(frames_of(tmp_path, cache)(range(100))).tolist() == list(range(100))
    assert len(packets) == len(set(packets)) == 100


@pytest.mark.slow
def test_many_files_and_threads_keep_few_decoders_and_no_open_file(tmp_path):
    episodes = stored_episodes(np.random.default_rng(0), [3] * 40, ["front"])
    take = frames_of(write_dataset(tmp_path, episodes, "v2.1"))
    batches = np.random.default_rng(0).integers(0, 120, (40, 12))
    with ThreadPoolExecutor(8) as threads:
        np.testing.assert_array_equal([marks(b) for b in threads.map(take, batches)], batches)
    assert len(video_decoder.DECODERS.idle) <= video_decoder.MAX_IDLE_DECODERS
    assert not [file for file in psutil.Process().open_files() if str(tmp_path) in file.path]


def test_a_decoder_that_goes_on_to_another_file_takes_no_colours_along(
    tmp_path, limits, count_calls
):
    """The headers are alike, but one file's packets have tags, as after a merge."""
    codec, settings = ENCODERS["av1"]
    tags = {"colorspace": "bt709", "color_primaries": "bt709", "color_range": "pc"}
    plain = write_video(tmp_path / "plain.mp4", moving_colours(4), (codec, settings))
    tagged = write_video(tmp_path / "tagged.mp4", moving_colours(4), (codec, settings | tags))
    mixed = tmp_path / "mixed.mp4"
    with av.open(plain) as header, av.open(tagged) as content, av.open(mixed, "w") as writer:
        stream = writer.add_stream_from_template(header.streams.video[0], opaque=True)
        for packet in filter(lambda packet: packet.size, content.demux()):
            packet.stream = stream
            writer.mux(packet)

    def array(path):
        return VideoArray((4, 160, 160, 3), (), VideoFile(File(path)), (0, None, 30))

    video_decoder.DECODERS.idle.clear()
    limits(idle_decoders=1, default_threads=lambda: 1)  # A second thread would need its own.
    np.testing.assert_array_equal(array(plain).load(), played(plain))
    new_decoders = count_calls(video_decoder, "new_context")
    for path in (mixed, plain, mixed):
        np.testing.assert_array_equal(array(path).load(), played(path))
    assert not new_decoders

    # The same where one task decodes them all.
    paths = (mixed, plain, plain, mixed, plain)
    out = np.empty((len(paths), 160, 160, 3), np.uint8)
    gather(
        [WantedRows(array(path), range(3, 4), np.array([n])) for n, path in enumerate(paths)],
        out,
        NO_CACHE,
    )
    np.testing.assert_array_equal(out, [played(path)[3] for path in paths])
    assert not new_decoders


@pytest.fixture
def av1_episodes(tmp_path, limits):
    """Twelve files of 6 frames, whose short groups one task decodes together."""
    limits(default_threads=lambda: 1)
    episodes = stored_episodes(np.random.default_rng(0), [6] * 12, ["front"])
    write_dataset(tmp_path, episodes, "v2.1", frames="av1")
    return sorted(tmp_path.glob("videos/**/*.mp4"))


@pytest.mark.parametrize("waiting_pixels", [1, 3 * 64 * 64, 1 << 20])
@pytest.mark.parametrize("size", [None, (32, 50, "pad")])
def test_frames_of_many_files_are_decoded_together_and_each_packet_once(
    tmp_path, av1_episodes, size, waiting_pixels, packets, monkeypatch
):
    monkeypatch.setattr(video_decoder, "_WAITING_PIXELS", waiting_pixels)
    monkeypatch.setattr(video_decoder, "_RUNS_AT_ONCE", 5)
    monkeypatch.setattr(video_decoder, "DECODERS", video_decoder.DecoderPool())
    expected = np.concatenate([played(path) for path in av1_episodes])
    expected = jaxtraj.resize(expected, size) if size else expected
    take, rng = frames_of(tmp_path, resize=size and {CAMERA: size}), np.random.default_rng(0)
    np.testing.assert_array_equal(take(range(1, 72, 6)), expected[1::6])
    assert packets == [0, 1] * 12 and len(video_decoder.DECODERS.idle) == 1
    for count in range(1, 60, 3):
        indices = rng.integers(0, 72, count)
        np.testing.assert_array_equal(take(indices), expected[indices])


def test_a_damaged_frame_among_many_files_fails_alone(tmp_path, av1_episodes):
    expected, damaged = np.concatenate([played(path) for path in av1_episodes]), av1_episodes[5]
    index, data = read_index(File(damaged)), bytearray(damaged.read_bytes())
    data[index.offsets[2] : index.ends[2]] = b"\xff" * int(index.ends[2] - index.offsets[2])
    damaged.write_bytes(data)
    take = frames_of(tmp_path)
    with pytest.raises(jaxtraj.FormatError, match=f"frame 3 of .*{damaged.name} does not decode"):
        take(range(3, 72, 6))
    intact = np.setdiff1d(range(72), [32, 33])
    np.testing.assert_array_equal(take(intact), expected[intact])


def test_a_decoder_that_holds_frames_back_still_gives_each_file_its_own(
    tmp_path, av1_episodes, monkeypatch
):
    class Late:
        def __init__(self, index):
            vars(self).update(real=new_context(index), held=[])

        def __getattr__(self, name):
            return getattr(self.real, name)

        def flush_buffers(self):
            self.real.flush_buffers()
            self.held.clear()

        def decode(self, packet):
            earlier, self.held = self.held, self.real.decode(packet)
            return earlier + self.held if packet is None else earlier

    new_context = video_decoder.new_context
    monkeypatch.setattr(video_decoder, "new_context", Late)
    monkeypatch.setattr(video_decoder, "DECODERS", video_decoder.DecoderPool())
    indices = np.random.default_rng(0).permutation(72)[:30]
    assert marks(frames_of(tmp_path)(indices)).tolist() == indices.tolist()


def send_marks(source, pipe):
    pipe.send(marks(source.take([5, 40, 20])["obs"]["images"]["front"]).tolist())


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("frames", ["av1", "image"])
def test_a_forked_worker_reads_whatever_locks_its_parent_held(tmp_path, frames):
    if not hasattr(os, "fork"):
        pytest.skip("this platform does not fork")
    write_dataset(tmp_path, stored_episodes(np.random.default_rng(0)), frames=frames)
    source = jaxtraj.StepSource(load(tmp_path, cache="none"))
    source.take(range(len(source)))
    ours, theirs = multiprocessing.Pipe()
    worker = multiprocessing.get_context("fork").Process(target=send_marks, args=(source, theirs))
    with LRU_CACHE._lock:
        worker.start()
    try:
        assert ours.poll(60) and ours.recv() == [5, 40, 20]
    finally:
        worker.kill()


def test_a_pickle_holds_no_index(tmp_path):
    dataset(tmp_path, (2000,), size=40, encoder=x264("keyint=10"))
    data = pickle.dumps(jaxtraj.StepSource(load(tmp_path, keys=[CAMERA], cache="low_dim")))
    assert len(data) < 8000
    assert marks(pickle.loads(data)[1234]["obs"]["images"]["front"]) == 1234


def test_channels_keep_their_order_at_an_odd_size(tmp_path):
    folder = dataset(tmp_path, (4,))
    frames = np.broadcast_to(np.uint8([200, 100, 30]), (4, 37, 51, 3)).copy()
    write_video(folder / VIDEO, frames, pixel_format="yuv444p")
    np.testing.assert_allclose(frames_of(folder)(range(4)).astype(int), frames, atol=3)


@pytest.mark.parametrize("cache", ["all", "low_dim"])
def test_depth_is_in_millimetres(tmp_path, cache):
    share = depth_dataset(tmp_path)
    mark_as(tmp_path, is_depth_map=True)
    found = frames_of(tmp_path, cache)(range(6))
    assert found.dtype == np.uint16 and found[0, 0, :2, 0].tolist() == [10, 10_000]
    np.testing.assert_allclose(found, 1000 * (3.51 * (13.5 / 3.51) ** share - 3.5), atol=0.501)

    settings = {"is_depth_map": True, "depth_min": 0.5, "depth_max": 2, "use_log": False}
    mark_as(tmp_path, **{f"video.{key}": value for key, value in settings.items()})
    np.testing.assert_allclose(frames_of(tmp_path, cache)(range(6)), 500 + 1500 * share, atol=0.501)


def test_depth_settings_that_are_null_or_reach_beyond_16_bits(tmp_path):
    share = depth_dataset(tmp_path)
    mark_as(tmp_path, **{"is_depth_map": True, "video.shift": None, "video.depth_max": 100})
    exact = 1000 * (3.51 * (103.5 / 3.51) ** share - 3.5)
    np.testing.assert_allclose(frames_of(tmp_path)(range(6)), exact.clip(0, 65535), atol=0.55)


@pytest.mark.parametrize("cache", ["all", "low_dim"])
@pytest.mark.parametrize(
    ("is_grey", "info"),
    [
        (False, {"is_depth_map": True}),
        (False, {"video.is_depth_map": True, "video.pix_fmt": "yuv420p"}),
        (True, {"is_depth_map": True, "video.depth_max": 0.001}),
        (True, {"is_depth_map": True, "video.shift": "some"}),
        (True, {"video.pix_fmt": "gray12le"}),
        (True, {}),
    ],
)
def test_depth_of_an_unknown_scale_is_refused_by_name(tmp_path, is_grey, info, cache):
    depth_dataset(tmp_path) if is_grey else dataset(tmp_path, (2, 4), encoder=ENCODERS["av1"])
    mark_as(tmp_path, **info)
    with pytest.raises(jaxtraj.FormatError, match=f"'{CAMERA}'.*depth.*`exclude`"):
        frames_of(tmp_path, cache)([0]) if not info else load(tmp_path, cache=cache)
    assert len(load(tmp_path, exclude=CAMERA)) == 2


def test_a_declared_rate_below_the_video_s_shifts_no_frame(tmp_path):
    dataset(tmp_path, encoder=x264("keyint=9"))
    info = tmp_path / "meta" / "info.json"
    info.write_text(json.dumps(json.loads(info.read_text()) | {"fps": 10}))
    take = frames_of(tmp_path, where=lambda meta: meta["id"] == 2)
    assert marks(take(range(45))).tolist() == list(range(32, 77))
