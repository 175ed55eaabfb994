"""What a bag holds, and a call that loads it, for a user who has not yet chosen topics."""

import re
from typing import Any

import numpy as np

from jaxtraj._base.errors import FormatError, SelectionError, listing, shortened
from jaxtraj._base.paths import words
from jaxtraj._containers.bags.definitions import Definitions, fields_of
from jaxtraj._episodes.synchronize import Timeline, ticks_of, usual_rate
from jaxtraj._formats.reader import ReadOptions
from jaxtraj._formats.rosbag import columns
from jaxtraj._formats.rosbag.bag import scan_bag
from jaxtraj._formats.rosbag.fields import find
from jaxtraj._formats.rosbag.options import TopicSource
from jaxtraj._formats.rosbag.tracks import Track
from jaxtraj._io.locations import Location

_COMMAND = re.compile(r"cmds?|commands?|actions?|targets?|goals?|leader|master|trajectory")
# A controller or an action server also reports under its name.
_REPORT = re.compile(r"controller.*state$|(feedback|status|result)$")
_TASK = re.compile(r"(instruction|task|prompt)$")
_NOT_A_NAME = {"image", "raw", "rect", "compressed", "color", "video"}
_HOUSEKEEPING = re.compile(r"rosout|diagnostic|parameter_events|^/?(tf|clock)|info$|statistics")
_USUAL_FPS, _TRIED_FPS, _MAX_WIDTH = 30, 100, 64


class NoTopics(SelectionError):
    """Its message is the overview. `jaxtraj info` prints that as its answer."""

    def __init__(self, summary: Any) -> None:
        self.summary = summary
        super().__init__(summary if isinstance(summary, str) else _text(summary))


def overview(location: Location, options: ReadOptions, definitions: Definitions) -> dict[str, Any]:
    """Each topic that the proposed call has was tried, together with the others."""
    faults: dict[str, FormatError] = {}
    scan, found = scan_bag(location, options, definitions, lambda t: [TopicSource(t)], faults)
    types = {channel.topic: channel.type for channel in scan.channels}
    tracks = sorted(found.values(), key=lambda track: track.source.topic)
    topics: dict[str, dict[str, Any]] = {}
    for track in tracks:
        topic, times = track.source.topic, track.times
        topics[topic] = {
            "type": types[topic],
            "messages": None if topic in faults else len(times),
            "rate": None if topic in faults else usual_rate(times),
            "joints": track.joints,
            "fields": list(fields_of(track.first) or ()),
            "frames": track.layout and track.layout.format,
            "error": str(faults[topic]) if topic in faults else None,
        }

    # The longest first, so that a topic that was published for a moment cuts no other short.
    usable = [track for track in tracks if topics[track.source.topic]["rate"]]
    usable.sort(key=lambda track: -np.ptp(track.times))
    lines: list[Timeline] = []
    kept = []
    for track in usable:
        if _is_text(track) or (_HOUSEKEEPING.search(track.source.topic) and not track.layout):
            continue
        try:
            strands = columns.strands_of(track, _is_command(track), track.joints)
            ticks, step = ticks_of([*lines, *(strand.line for strand in strands)], _TRIED_FPS)
            if lines and len(ticks) < len(ticks_of(lines, _TRIED_FPS)[0]) / 2:
                continue
            for strand in strands:
                strand.picks = [strand.line.pick(ticks[:: max(1, len(ticks) // 16)], step)]
            columns.read_values(scan, strands)
            array = columns.array_of(scan, strands, 0)
            if isinstance(array, FormatError):
                raise array
        except FormatError as error:
            topics[track.source.topic]["error"] = str(error)
            continue
        if track.layout or array.row_bytes <= _MAX_WIDTH * array.dtype.itemsize:
            lines += [strand.line for strand in strands]
            kept.append(track)
    rates = [topics[track.source.topic]["rate"] for track in kept if track.layout]
    fps = max(1, round(min(rates, default=_USUAL_FPS)))
    proposed = {"fps": fps, "topics": _leaves([track for track in tracks if track in kept])}
    texts = (track.source.topic for track in tracks if _is_text(track))
    if task := next(filter(_TASK.search, texts), None):
        proposed["task"] = task
    if definitions:
        proposed["definitions"] = dict(definitions)
    return {"format": "rosbag", "file": location.path, "topics": topics, "options": proposed}


def _is_text(track: Track) -> bool:
    return isinstance(find(track.first, track.field), str)


def _is_command(track: Track) -> bool:
    topic = track.source.topic
    return not (track.layout or _REPORT.search(topic)) and any(
        map(_COMMAND.fullmatch, words(topic))
    )


def _leaves(tracks: list[Track]) -> dict[str, Any]:
    """Joints make the state and commands the action. Any other topic is a leaf of its own."""
    leaves: dict[str, list[Any]] = {}
    for track in tracks:
        topic = track.source.topic
        parts = re.findall(r"[^\W_]+", topic)
        name = "_".join(part for part in parts if part not in _NOT_A_NAME) or "camera"
        source: Any = {"topic": topic, "field": ".".join(track.field)} if track.field else topic
        if track.layout:
            path, source = f"obs/images/{name}", topic
        elif _is_command(track):
            path = "action"
        elif track.joints or track.field == ("position",):
            path = "obs/state"
        else:
            path = f"obs/{name}"
        while path not in ("action", "obs/state") and path in {*leaves, "obs/images"}:
            path += "_"
        if track.joints:
            source["names"] = track.joints
        leaves.setdefault(path, []).append(source)
    # A command's joints are in the order of the state's.
    named = [s for p in ("obs/state", "action") for s in leaves.get(p, ()) if isinstance(s, dict)]
    order = [name for source in named for name in source.get("names", ())]
    for source in named:
        source.get("names", []).sort(key=order.index)
    return {path: own[0] if len(own) == 1 else own for path, own in leaves.items()}


def _text(summary: dict[str, Any]) -> str:
    rows = [("topic", "type", "messages", "rate", "")]
    for topic, own in summary["topics"].items():
        if own["joints"]:
            about = f"joints {listing(own['joints'], 64)}"
        else:
            about = own["frames"] or ", ".join(own["fields"])
        if own["error"]:
            about += f" ({own['error'].removeprefix(f'topic {topic!r} ')})"
        count = "" if own["messages"] is None else f"{own['messages']:,}"
        rate = f"{own['rate']:.1f} Hz" if own["rate"] else ""
        rows.append((shortened(topic, 100), shortened(own["type"], 100), count, rate, about))
    widths = [max(len(row[column]) for row in rows) for column in range(4)]
    lines = [f"{summary['file']} is a recording, so `options` must say which topics to load.", ""]
    for *cells, about in rows:
        padded = (f"{cell:{side}{width}}" for cell, side, width in zip(cells, "<<>>", widths))
        lines.append("  ".join([*padded, shortened(about, 2000)]).rstrip())
    options = dict(summary["options"])
    if not (leaves := options.pop("topics")):
        return "\n".join([*lines, "", "No topic is a stream of numbers or frames."])
    others = "".join(f"{name!r}: {value!r}, " for name, value in options.items())
    lines += ["", "This call loads it. Check that 'action' has the commands, and no more:", ""]
    lines.append(f"jaxtraj.load({summary['file']!r}, options={{{others}'topics': {{")
    lines += [f"    {path!r}: {source!r}," for path, source in leaves.items()]
    return "\n".join([*lines, "}})"])
