"""The sample tables as we read them, against FFmpeg's reading of the same bytes."""

import dataclasses
import struct
import tracemalloc

import av
import numpy as np
import pytest
from builders.videos import CODINGS, REORDERED, remux, without_display_times, x264
from samples.lerobot import marked, marks, write_video

from jaxtraj import FormatError
from jaxtraj._containers.video import mp4_boxes, mp4_index
from jaxtraj._containers.video.arrays import VideoArray, VideoClips, VideoFile
from jaxtraj._containers.video.index import as_array
from jaxtraj._io.files import File, Handle

UNEVEN = np.cumsum([0, *np.random.default_rng(0).integers(1, 4, 29)])
MUXINGS = {
    "as it comes": {},
    "header first": {"movflags": "faststart"},
    "another clock": {"video_track_timescale": "90000", "movie_timescale": "600"},
    "an uneven rate": {"times": UNEVEN},
}
NOT_PLAIN = ("h264, fragments", "mpeg4, as from OpenCV", "mpeg4, B-frames", "png", "vp9")


def fields(index):
    values = {field.name: getattr(index, field.name) for field in dataclasses.fields(index)}
    return {
        name: as_array(value).tolist() if isinstance(value, range | np.ndarray) else value
        for name, value in values.items()
    }


def ours(path):
    """`None` if the file is left to FFmpeg."""
    file = File(path)
    index = mp4_index._plain_index(file, mp4_boxes.read_movie(file))
    return index and fields(index)


def by_tables(path):
    file = File(path)
    return fields(mp4_index._ffmpeg_index(file, mp4_boxes.read_movie(file)))


def by_packets(path):
    return fields(mp4_index._ffmpeg_index(File(path), None))


def box(name, *content):
    return struct.pack(">I4s", 8 + sum(map(len, content)), name) + b"".join(content)


def table(name, rows, dtype=">u4"):
    return box(name, struct.pack(">II", 0, len(rows)), np.array(rows, dtype).tobytes())


def replace_boxes(data, **new):
    """For a file whose header comes last, so that no packet moves."""
    parts = []
    while data:
        size, name = struct.unpack_from(">I4s", data)
        if name in (b"moov", b"trak", b"edts", b"mdia", b"minf", b"stbl"):
            parts.append(box(name, replace_boxes(data[8:size], **new)))
        else:
            parts.append(new.get(name.decode(), data[:size]))
        data = data[size:]
    return b"".join(parts)


@pytest.mark.parametrize("coding", CODINGS)
@pytest.mark.parametrize("muxing", MUXINGS)
def test_the_index_is_the_one_that_reading_every_packet_gives(tmp_path, coding, muxing):
    path = write_video(tmp_path / "a.mp4", marked(range(30)), **MUXINGS[muxing] | CODINGS[coding])
    expected = by_packets(path)
    assert fields(mp4_index.read_index(File(path))) == by_tables(path) == expected
    if muxing != "an uneven rate":  # With reordering, the muxer's edit can end before the frames.
        assert ours(path) == (None if coding in NOT_PLAIN else expected)


@pytest.mark.parametrize("coding", ["h264, open groups", "hevc, open groups"])
def test_a_copy_with_no_display_times_has_its_original_s_index(tmp_path, coding):
    path = write_video(tmp_path / "a.mp4", marked(range(30)), **REORDERED[coding])
    expected = by_packets(path)
    without_display_times(path, video_track_timescale=str(round(1 / expected["tick"])))
    assert ours(path) == by_tables(path) == by_packets(path) == expected


@pytest.mark.parametrize(
    ("coding", "count"),
    [(coding, count) for coding in ("av1", "h264, B pyramid") for count in (1, 2, 3, 9)]
    # With fewer frames than it reorders, x265 gives timestamps that the muxer can refuse.
    + [("hevc, open groups", 3), ("hevc, open groups", 9)],
)
def test_the_shortest_videos(tmp_path, coding, count):
    path = write_video(tmp_path / "a.mp4", marked(range(count)), **CODINGS[coding])
    assert fields(mp4_index.read_index(File(path))) == by_packets(path)


@pytest.mark.parametrize("coding", ["av1", "h264, key frames only", "hevc, 10 bits"])
def test_colour_tags_of_the_container(tmp_path, coding):
    plain = write_video(tmp_path / "plain.mp4", marked(range(5)), **CODINGS[coding])
    remux(plain, tmp_path / "a.mp4", colorspace=1, color_primaries=1, color_trc=1, color_range=2)
    assert ours(tmp_path / "a.mp4") == by_packets(tmp_path / "a.mp4")
    if coding == "av1" and int(av.__version__.split(".")[0]) < 18:
        pytest.skip("This PyAV takes the colours of AV1 from the stream alone.")
    assert ours(tmp_path / "a.mp4")["coding"].colours != ours(plain)["coding"].colours


@pytest.mark.parametrize("seed", range(8))
def test_chunks_anywhere_in_the_file(tmp_path, seed):
    rng = np.random.default_rng(seed)
    path = write_video(tmp_path / "a.mp4", marked(range(30)), x264("keyint=7:bframes=0"))
    data, index = path.read_bytes(), by_packets(path)
    firsts = [0, *np.sort(rng.choice(np.arange(1, 30), 12, replace=False)).tolist()]
    chunks, added = [], b""
    for first, stop in zip(firsts, [*firsts[1:], 30]):
        added += bytes(int(rng.integers(3)) * (seed // 2 % 2))
        chunks.append(index["offsets"][0] + len(added))
        added += data[index["offsets"][first] : index["ends"][stop - 1]]
    counts = np.diff([*firsts, 30])
    runs = [(n + 1, counts[n], 1) for n in np.flatnonzero(np.diff(counts, prepend=0))]
    offsets = table(b"co64", chunks, ">u8") if seed % 2 else table(b"stco", chunks)
    new = {"mdat": box(b"mdat", added), "stsc": table(b"stsc", runs), "stco": offsets}
    path.write_bytes(replace_boxes(data, **new))
    assert ours(path) == by_packets(path)
    with av.open(str(path)) as container:
        frames = [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]
    assert marks(np.stack(frames)).tolist() == list(range(30))


@pytest.mark.parametrize("coding", ["av1", "h264, key frames only", "h264, open groups"])
def test_edits_of_any_start_and_length(tmp_path, coding):
    path = write_video(tmp_path / "a.mp4", marked(range(14)), **CODINGS[coding])
    data = path.read_bytes()
    duration, start = struct.unpack_from(">II", data, data.index(b"elst") + 12)
    read_by_us = 0
    for length in (0, *range(duration - 120, duration + 40, 3), 10 * duration):
        for begin in (0, start, start + 1):
            edit = table(b"elst", [(length, begin, 1 << 16)])
            path.write_bytes(replace_boxes(data, elst=edit))
            if (index := ours(path)) is not None:
                assert index == by_tables(path), (length, begin)
                read_by_us += 1
    assert read_by_us > 10


@pytest.mark.slow
@pytest.mark.parametrize(
    ("coding", "muxing"),
    [
        ("av1", "as it comes"),
        ("h264, open groups", "header first"),
        ("h264, negative delays", "as it comes"),
        ("h264, one key frame", "an uneven rate"),
    ],
)
def test_a_damaged_header_is_read_as_ffmpeg_reads_it(tmp_path, coding, muxing):
    path = write_video(tmp_path / "a.mp4", marked(range(14)), **MUXINGS[muxing] | CODINGS[coding])
    data, sound = path.read_bytes(), ours(path)
    begin = data.index(b"moov") - 4
    end = begin + int.from_bytes(data[begin : begin + 4])
    rng, read_by_us = np.random.default_rng(0), 0
    for _ in range(400):
        damaged, at = bytearray(data), int(rng.integers(begin, end))
        damaged[at] = rng.choice([0, 1, 255, rng.integers(256), (data[at] + 1) % 256])
        path.write_bytes(damaged)
        try:
            index = ours(path)
        except FormatError:  # Damaged tables can make the pictures' order unknown.
            with pytest.raises(FormatError):
                by_tables(path)
            continue
        if index is None:
            continue
        read_by_us += 1
        if 0 <= at - (data.index(b"dinf") + 4) < 28:  # FFmpeg may give up; no frame depends on it.
            assert index == sound
            continue
        expected = by_tables(path)
        if coding == "av1":  # It repeats the first packet's tags, which the decoder sees anyway.
            expected["coding"] = expected["coding"]._replace(colours=index["coding"].colours)
        assert index == expected, (at - begin, damaged[at])
    assert 100 < read_by_us < 400


@pytest.mark.parametrize(
    "boxes",
    [
        {"stsz": box(b"stsz", struct.pack(">III", 0, 1, 2**31 - 1))},
        {"stsz": box(b"stsz", struct.pack(">III", 0, 0, 2**31 - 1))},
        {"stts": table(b"stts", [(2**31 - 1, 1)] * 2)},
        {"stss": table(b"ctts", [(2**31 - 1, 1)])},
        {"stsc": table(b"stsc", [(1, 2**31 - 1, 1)]), "stco": table(b"stco", [48, 48])},
        {"stco": table(b"co64", [2**63 - 1], ">u8")},
    ],
    ids=lambda boxes: "+".join(boxes),
)
def test_vast_counts_take_no_memory(tmp_path, boxes):
    path = write_video(tmp_path / "a.mp4", marked(range(14)), **CODINGS["av1"])
    path.write_bytes(replace_boxes(path.read_bytes(), **boxes))
    tracemalloc.start()
    try:
        assert ours(path) is None
        assert tracemalloc.get_traced_memory()[1] < 100_000
    finally:
        tracemalloc.stop()


def test_a_plain_file_takes_few_reads_and_bytes_and_no_demuxer(tmp_path, count_calls):
    part = write_video(tmp_path / "part.mp4", marked(range(31)), x264("keyint=2:bframes=0"))
    remux(part, tmp_path / "long.mp4", repeats=200)
    mp4_index.read_index(File(part))
    demuxers, reads = count_calls(av, "open"), count_calls(Handle, "read_into")
    tracemalloc.start()
    try:
        index = mp4_index.read_index(File(tmp_path / "long.mp4"))
        kept = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert len(index.times) == 6200 and kept < 8 * 6200 and len(reads) <= 3
    assert not demuxers


def raises(work):
    try:
        work()
    except FormatError:
        return True
    return False


@pytest.mark.slow
def test_clips_are_refused_together_just_when_one_is_alone(tmp_path, count_calls):
    frames, encoder = marked(range(30)), x264("keyint=5")
    paths = [
        write_video(tmp_path / "even.mp4", frames, encoder, fps=10),
        write_video(tmp_path / "double.mp4", frames, encoder, fps=20),
        write_video(tmp_path / "uneven.mp4", frames, x264("bframes=0"), fps=20, times=UNEVEN),
        write_video(tmp_path / "cut.mp4", frames, encoder, fps=10, movflags="faststart"),
        write_video(tmp_path / "small.mp4", marked(range(30), 32), encoder, fps=10),
    ]
    paths[3].write_bytes(paths[3].read_bytes()[:-200])
    videos, rng, outcomes = [VideoFile(File(path)) for path in paths], np.random.default_rng(0), []

    def clips_of(counts, rows):
        return VideoClips((64, 64, 3), counts, videos, rows, 10, (), None)

    for _ in range(1000):
        counts, firsts = rng.integers(1, 8, 2), rng.integers(0, 27, 2)
        edges = np.c_[firsts, firsts + counts] / 10 + rng.choice([0, 0, 0.04, -0.05, 0.05], (2, 2))
        edges[rng.random(2) < 0.1, 1] = np.inf
        clips = clips_of(counts, np.c_[rng.choice([0, 0, 1, 2, 2, 3, 4], 2), edges, [np.inf] * 2])
        outcomes.append(raises(clips.parts[0].prepare) or raises(clips.parts[1].prepare))
        assert raises(clips.prepare) == outcomes[-1]
    assert 100 < sum(outcomes) < 900

    taken_alone = count_calls(VideoArray, "prepare")
    rows = [(0, 0, 1, np.inf), (0, 1, np.inf, np.inf), (2, 0, np.inf, np.inf)]
    clips_of(np.array([10, 20, 30]), np.array(rows)).prepare()
    assert not taken_alone
