"""Videos in every coding, and copies of them as other tools leave them."""

import json

import av
import numpy as np
from samples.lerobot import ENCODERS, marked, stored_episodes, write_dataset, write_video

VIDEO = "videos/observation.images.front/chunk-000/file-000.mp4"
LENGTHS = (31, 1, 45, 23)


def x264(settings):
    return "libx264", {"crf": "15", "x264-params": f"scenecut=0:b-adapt=0:{settings}"}


def x265(settings):
    settings = f"log-level=none:pools=none:frame-threads=1:scenecut=0:b-adapt=0:{settings}"
    return "libx265", {"crf": "15", "preset": "ultrafast", "x265-params": settings}


CODINGS = {
    "av1": {"encoder": ENCODERS["av1"]},
    "av1, long groups": {"encoder": ("libsvtav1", ENCODERS["av1"][1] | {"g": "40"})},
    "h264, key frames only": {"encoder": x264("keyint=1")},
    "h264, one key frame": {"encoder": x264("keyint=1000:bframes=0")},
    "h264, B pyramid": {"encoder": x264("keyint=40:bframes=5:b-pyramid=normal")},
    "h264, open groups": {"encoder": x264("keyint=12:bframes=3:open-gop=1")},
    "h264, intra refresh": {"encoder": x264("keyint=5:bframes=0:ref=1:intra-refresh=1")},
    "h264, intra refresh, B-frames": {"encoder": x264("keyint=2:bframes=2:intra-refresh=1")},
    "h264, no edit list": {"encoder": x264("keyint=9:bframes=2"), "use_editlist": "0"},
    "h264, negative delays": {
        "encoder": x264("keyint=9:bframes=2"),
        "movflags": "negative_cts_offsets",
    },
    "h264, fragments": {
        "encoder": x264("keyint=9:bframes=2"),
        "movflags": "frag_keyframe+empty_moov",
    },
    "h264, 4:4:4": {"encoder": x264("keyint=9"), "pixel_format": "yuv444p"},
    "hevc, open groups": {"encoder": x265("keyint=12:bframes=4:open-gop=1")},
    "hevc, 10 bits": {"encoder": x265("keyint=30:open-gop=0"), "pixel_format": "yuv420p10le"},
    "mpeg4, as from OpenCV": {"encoder": ("mpeg4", {"g": "12"})},
    "mpeg4, B-frames": {"encoder": ("mpeg4", {"g": "12", "bf": "2"})},
    "png": {"encoder": ("png", {}), "pixel_format": "rgb24"},
    "vp9": {"encoder": ("libvpx-vp9", {"g": "20", "deadline": "realtime"})},
}


def dataset(folder, lengths=LENGTHS, size=64, **coding):
    """All episodes in one video, whose frames show their `index`."""
    episodes = stored_episodes(np.random.default_rng(0), lengths, ["front"], size)
    write_dataset(folder, episodes, frames=None, per_file=len(lengths) + 1, row_group_size=None)
    if coding:
        write_video(folder / VIDEO, marked(np.arange(sum(lengths)), size), **coding)
    return folder


def played(path):
    with av.open(str(path)) as container:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])


def remux(source, target, repeats=1, shift=0, **tags):
    """Copies the packets end to end, `shift` frames early."""
    with av.open(str(source)) as reader, av.open(str(target), "w", format="mp4") as writer:
        stream = writer.add_stream_from_template(reader.streams.video[0], opaque=True)
        for tag, value in tags.items():
            setattr(stream.codec_context, tag, value)
        packets = [(p, p.pts, p.dts) for p in reader.demux(video=0) if p.size]
        step = packets[0][0].duration
        for repeat in range(repeats):
            for old, pts, dts in packets:
                packet, start = av.Packet(bytes(old)), (repeat * len(packets) - shift) * step
                packet.pts, packet.dts, packet.duration = pts + start, dts + start, step
                packet.time_base, packet.is_keyframe = old.time_base, old.is_keyframe
                packet.stream = stream
                writer.mux(packet)


def without_display_times(path, first=0, delay=0, **muxer):
    """Shows each packet as it is decoded, as a copy of a raw stream or of an AVI file does."""
    source = path.rename(path.with_suffix(".source"))
    with av.open(source) as reader, av.open(path, "w", format="mp4", options=muxer) as writer:
        stream = writer.add_stream_from_template(reader.streams.video[0], opaque=True)
        for number, packet in enumerate(p for p in reader.demux(video=0) if p.size):
            packet.dts = (first + number) * packet.duration
            packet.pts, packet.stream = packet.dts + delay * packet.duration, stream
            writer.mux(packet)
    return path


REORDERED = {
    "h264, B pyramid": CODINGS["h264, B pyramid"],
    "h264, open groups": CODINGS["h264, open groups"],
    "h264, open groups of two": {"encoder": x264("keyint=2:bframes=1:open-gop=1")},
    "h264, counts that wrap, slices": {"encoder": x264("keyint=1000:bframes=2:slices=3:aud=1")},
    "h264, every optional header": {
        "encoder": x264(
            "keyint=30:bframes=2:cqm=jvt:sar=7/5:overscan=show:colorprim=bt709:chromaloc=1:"
            "nal-hrd=vbr:vbv-maxrate=9000:vbv-bufsize=9000:fake-interlaced=1:repeat-headers=1"
        )
    },
    "h264, 4:4:4": {"encoder": x264("keyint=9:bframes=2"), "pixel_format": "yuv444p"},
    "hevc, open groups": CODINGS["hevc, open groups"],
    "hevc, open groups of two": {"encoder": x265("keyint=2:bframes=1")},
    "hevc, leading pictures": {"encoder": x265("keyint=12:min-keyint=12:open-gop=0:radl=2")},
    "hevc, counts that wrap, layers": {
        "encoder": x265("keyint=1000:bframes=3:log2-max-poc-lsb=5:temporal-layers=2:aud=1")
    },
    "mpeg4, B-frames": CODINGS["mpeg4, B-frames"],
}


def mark_as(folder, **info):
    path = folder / "meta/info.json"
    stored = json.loads(path.read_text())
    stored["features"]["observation.images.front"]["info"] = info
    path.write_text(json.dumps(stored))


def depth_dataset(folder):
    codes = np.random.default_rng(0).integers(0, 4096, (6, 64, 64), np.uint16)
    codes[0, 0, :2] = 0, 4095
    write_video(dataset(folder, (2, 4)) / VIDEO, codes, x265("lossless=1:keyint=3"), "gray12le")
    return codes[..., None] / 4095
