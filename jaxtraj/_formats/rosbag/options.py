"""The options of the format, checked before any bag is read."""

import dataclasses
import math
import numbers
import re
from collections.abc import Mapping
from typing import Any

from jaxtraj._base.arguments import one_of
from jaxtraj._base.errors import listing
from jaxtraj._base.paths import find_clash
from jaxtraj._containers.bags.definitions import Definitions
from jaxtraj._episodes.synchronize import Take, checked_rate

OPTION_NAMES = ("topics", "fps", "clock", "episodes", "task", "definitions")
_SOURCE_KEYS = ("topic", "field", "names", "time", "take", "max_age")


@dataclasses.dataclass(frozen=True)
class TopicSource:
    """One field of one topic.

    Attributes:
        field: The steps of its dotted path; `None` for the usual one of the message's type.
    """

    topic: str
    field: tuple[str, ...] | None = None
    names: tuple[str, ...] | None = None
    time: str = "received"
    take: Take | None = None
    max_age: float | None = None


@dataclasses.dataclass(frozen=True)
class BagOptions:
    """`leaves` has, for each path, the sources that are laid side by side."""

    leaves: Mapping[str, list[TopicSource]]
    fps: float | None
    clock: str | None
    episodes: TopicSource | None
    task: TopicSource | None
    definitions: Definitions


def bag_options(options: Mapping[str, Any]) -> BagOptions:
    topics, fps, clock = options.get("topics", {}), options.get("fps"), options.get("clock")
    if not (isinstance(topics, Mapping) and all(isinstance(path, str) for path in topics)):
        raise TypeError(f"'topics' must be like {{'action': '/commands'}}, not {topics!r}.")
    if clash := find_clash([*topics, "step_valid"]):
        raise ValueError(f"'topics' cannot have both {clash[0]!r} and {clash[1]!r} as leaves.")
    if topics and (fps is None) == (clock is None):
        raise ValueError(
            "A bag has no steps of its own. In `options`, give either 'fps', or 'clock': the path "
            "of a leaf whose messages are the ticks."
        )
    if clock is not None:
        one_of("clock", clock, list(topics))
    definitions = options.get("definitions", {})
    if not (isinstance(definitions, Mapping) and _are_texts([*definitions, *definitions.values()])):
        raise TypeError("'definitions' must map each type's name to the text of its .msg file.")
    episodes, task = (_one_source(name, options.get(name)) for name in ("episodes", "task"))
    leaves = {path: _sources(path, given) for path, given in topics.items()}
    fps = None if fps is None else checked_rate(fps)
    return BagOptions(leaves, fps, clock, episodes, task, tuple(definitions.items()))


def _one_source(name: str, given: Any) -> TopicSource | None:
    if given is None:
        return None
    first, *others = _sources(name, given)
    if others:
        raise ValueError(f"{name!r} takes one field of one topic, not {given!r}.")
    return first


def _sources(path: str, given: Any) -> list[TopicSource]:
    if isinstance(given, list | tuple) and given:
        return [source for part in given for source in _sources(path, part)]
    given = {"topic": given} if isinstance(given, str) else given
    if not (isinstance(given, Mapping) and isinstance(given.get("topic"), str)):
        raise TypeError(
            f"{path!r} needs a topic, a mapping with 'topic', or a list of these, not {given!r}."
        )
    if unknown := set(given) - set(_SOURCE_KEYS):
        raise ValueError(f"{path!r} has {listing(unknown)}; it may have {listing(_SOURCE_KEYS)}.")
    fields, names, age = given.get("field"), given.get("names"), given.get("max_age")
    if not (fields is None or isinstance(fields, str) or _are_texts(fields)):
        raise TypeError(f"The 'field' of {path!r} must be a dotted path or a list, not {fields!r}.")
    if not (names is None or (_are_texts(names) and len(set(names)) == len(names) > 0)):
        raise TypeError(f"The 'names' of {path!r} must be a list of distinct names, not {names!r}.")
    if not (age is None or (isinstance(age, numbers.Real) and 0 <= float(age) <= math.inf)):
        raise ValueError(f"The 'max_age' of {path!r} must be a number of seconds, not {age!r}.")
    time = one_of("time", given.get("time", "received"), ("received", "header"))
    take = one_of("take", given.get("take"), (None, "latest", "sum"))
    paths = [fields] if fields is None or isinstance(fields, str) else fields or [None]
    steps = [None if own is None else tuple(re.findall(r"[^.\[\]]+", own)) for own in paths]
    names, age = None if names is None else tuple(names), None if age is None else float(age)
    return [TopicSource(given["topic"], own, names, time, take, age) for own in steps]


def _are_texts(values: Any) -> bool:
    return isinstance(values, list | tuple) and all(isinstance(value, str) for value in values)
