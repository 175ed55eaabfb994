"""Reading an edits file: JSON objects, one a line, as people type them and as tools write them."""

import dataclasses
import difflib
import itertools
import json
import posixpath
import re
import unicodedata
from collections.abc import Iterator, Mapping
from typing import Any

from jaxtraj._base.errors import SelectionError, listing
from jaxtraj._base.loose_values import as_bool, as_int
from jaxtraj._episodes.meta import COMPUTED_KEYS, SEGMENT_OF, SEGMENT_START, make_meta
from jaxtraj._io.locations import Location
from jaxtraj._io.metadata import read_json_text

# A stop of `None` is the episode's end.
StepRange = tuple[int, int | None]

_KEYS = ("episode", "file", "length", "why", "drop", "keep", "meta", "steps", "task", "valid")
# `load` has gone by these before it gets to the edits.
_FIXED_META = (*COMPUTED_KEYS, "name", "file", "splits", SEGMENT_OF, SEGMENT_START)
# Between objects: blanks, comments, and what makes the lines one JSON list.
_BETWEEN = re.compile(r"(?:[\s,\[\]\ufeff]|(?:#|//)[^\n]*)*")
_EXAMPLE = '{"episode": "traj_3", "drop": true}'


@dataclasses.dataclass(frozen=True)
class Decision:
    """One line. `task` is about `steps`, as `valid` is; for a whole episode it is in `meta`."""

    path: str
    line: int
    episode: str
    file: str | None
    length: int | None
    drop: bool
    keep: list[StepRange] | None
    meta: Mapping[str, Any]
    steps: StepRange | None
    task: str | None
    valid: bool | None

    def error(self, message: str) -> SelectionError:
        return _error(self.path, self.line, message)

    def essence(self) -> str:
        """The same wherever the line stands, however it is spelled, and whatever its reason."""
        said = {k: v for k, v in vars(self).items() if k not in ("path", "line", "length")}
        return json.dumps(said, sort_keys=True)


def read_decisions(path: str) -> list[Decision]:
    """Raises `SelectionError`, with the number of the first wrong line."""
    decisions = []
    if (file := Location(path).find()) is None:
        raise FileNotFoundError(f"`edits` is {path!r}, but there is no such file.")
    text = read_json_text(file).replace("\r\n", "\n").replace("\r", "\n")
    for line, fields in _objects(text, path):
        try:
            decisions.append(_decision(path, line, fields))
        except ValueError as error:
            raise _error(path, line, str(error)) from None
    return decisions


def comparable_name(name: str) -> str:
    """macOS spells an accent in a file's name otherwise than a keyboard does."""
    return unicodedata.normalize("NFC", name)


def _error(path: str, line: int, message: str) -> SelectionError:
    return SelectionError(f"{path}, line {line}: {message}")


def _objects(text: str, path: str) -> Iterator[tuple[int, Any]]:
    """Each value with its line. It may go on over several, as after `jq`."""
    decoder = json.JSONDecoder(object_pairs_hook=_without_repeats)
    line, counted, end = 1, 0, 0
    while (start := _BETWEEN.match(text, end).end()) < len(text):  # type: ignore[union-attr]
        line, counted = line + text.count("\n", counted, start), start
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            message = (
                f"it is not JSON ({error.msg}: line {error.lineno}, column {error.colno}). Write "
                f"it as {_EXAMPLE}, with straight double quotes, and no comma before a bracket."
            )
            raise _error(path, line, message) from None
        except (ValueError, RecursionError) as error:
            raise _error(path, line, str(error)) from None
        yield line, value


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        keys = sorted(key for key, _ in pairs)
        twice = next(key for key, other in itertools.pairwise(keys) if key == other)
        raise ValueError(f"it has {twice!r} twice. Keep one, or give each its own line.")
    return fields


def _decision(path: str, line: int, given: Any) -> Decision:
    if not isinstance(given, dict):
        raise ValueError(f"expected an object such as {_EXAMPLE}, not {given!r:.60}.")
    # A table that is written as JSON has null in its empty cells.
    fields = {key: value for key, value in given.items() if value is not None}
    if unknown := [key for key in fields if key not in _KEYS]:
        near = difflib.get_close_matches(unknown[0].strip().lower(), _KEYS, n=1, cutoff=0.7)
        hint = f"Did you mean {near[0]!r}?" if near else 'Metadata goes under "meta".'
        raise ValueError(f"{unknown[0]!r} is none of {listing(_KEYS, len(_KEYS))}. {hint}")
    episode = fields.get("episode")
    if not isinstance(episode, str | int) or isinstance(episode, bool):
        raise ValueError(f'"episode" must be an episode\'s name, as in {_EXAMPLE}.')
    if fields.keys().isdisjoint(("drop", "keep", "meta", "task", "valid")):
        raise ValueError('it decides nothing. Add "drop", "keep", "meta", "task" or "valid".')

    steps = _range("steps", fields["steps"]) if "steps" in fields else None
    drop, task, meta = _flag(fields, "drop"), _text(fields, "task"), _meta(fields, str(episode))
    if steps and (drop or "keep" in fields or meta):
        raise ValueError(
            '"steps" goes with "task" or "valid". To leave steps out, set "valid": false, or '
            '"keep" the others.'
        )
    if drop and "keep" in fields:
        raise ValueError('it has both "drop" and "keep". Remove one.')
    if task is not None and not steps:
        if meta.setdefault("task", task) != task:
            raise ValueError('it has one "task", and another in "meta". Remove one.')
        task = None
    length, file = fields.get("length"), _text(fields, "file")
    if length is not None and as_int(length) is None:
        raise ValueError(f'"length" must be the episode\'s number of steps, not {length!r}.')
    return Decision(
        path,
        line,
        comparable_name(str(episode)),
        comparable_name(posixpath.normpath(file.replace("\\", "/"))) if file else None,
        as_int(length),
        bool(drop),
        _ranges(fields["keep"]) if "keep" in fields else None,
        meta,
        steps,
        task,
        _flag(fields, "valid"),
    )


def _flag(fields: Mapping[str, Any], key: str) -> bool | None:
    flag = as_bool(fields.get(key))
    if flag is None and key in fields:
        raise ValueError(f'"{key}" must be true or false, not {fields[key]!r}.')
    return flag


def _text(fields: Mapping[str, Any], key: str) -> str | None:
    text = fields.get(key)
    if not isinstance(text, str | None):
        raise ValueError(f'"{key}" must be text, not {text!r}.')
    return text


def _meta(fields: Mapping[str, Any], name: str) -> dict[str, Any]:
    meta = fields.get("meta", {})
    if not isinstance(meta, dict):
        raise ValueError(f'"meta" must be an object such as {{"success": false}}, not {meta!r}.')
    if fixed := [key for key in meta if key in _FIXED_META]:
        raise ValueError(f"an edit cannot change meta[{fixed[0]!r}]. Choose another key.")
    _text(meta, "task")
    if "success" in meta:
        meta["success"] = make_meta(0, name, None, 0, meta)["success"]
    return meta


def _ranges(given: Any) -> list[StepRange]:
    if not isinstance(given, list) or not given:
        raise ValueError(
            f'"keep" must be like [[12, 80], [95, 140]], not {given!r}. For no step, use "drop".'
        )
    pairs = given if isinstance(given[0], list) else [given]
    ranges = sorted((_range("keep", pair) for pair in pairs), key=lambda pair: pair[0])
    for (start, stop), (following, _) in itertools.pairwise(ranges):
        if stop is None or stop > following:
            raise ValueError(f'the ranges of "keep" from {start} and from {following} overlap.')
    return ranges


def _range(key: str, given: Any) -> StepRange:
    if isinstance(given, list) and len(given) == 2 and not any(isinstance(x, list) for x in given):
        start, stop = map(as_int, given)
        if start is not None and start >= 0 and (given[1] is None or (stop or 0) > start):
            return start, stop
    raise ValueError(
        f'"{key}" has {json.dumps(given)}, but a range is [start, stop] in whole steps, with '
        "0 <= start < stop. Step `stop` is not in it, and null is the episode's end."
    )
