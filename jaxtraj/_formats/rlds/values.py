"""Turning the lists of a record into arrays of the declared shape and dtype."""

import itertools
from collections.abc import Sequence
from typing import Any

import deflate
import numpy as np

from jaxtraj._base.errors import FormatError
from jaxtraj._columns.dtypes import misfit
from jaxtraj._columns.image_codec import decode_image
from jaxtraj._containers.tfrecord.wire import FLOATS, STRINGS, Wire, floats, integer_ends, integers
from jaxtraj._formats.rlds.features import Feature

# The most that one stored byte can stand for. A PNG adds a palette to deflate's 1032.
_MAX_EXPANSION = {"zlib": 1032, "image": 1032 * 32, "bytes": 1, "text": 4}


def least_bytes(feature: Feature, rows: int) -> int:
    """What a list must have, to hold that many rows."""
    if feature.kind == STRINGS:
        return rows * feature.row_bytes // _MAX_EXPANSION[feature.encoding]
    return rows * feature.per_row * (4 if feature.kind == FLOATS else 1)


def count_rows(feature: Feature, wire: Wire, start: int, stop: int) -> int:
    if feature.kind == STRINGS:
        count = sum(1 for _ in wire.strings(start, stop))
    elif feature.kind == FLOATS:
        begin, end = wire.packed(start, stop) or (0, len(wire.numbers(FLOATS, start, stop)))
        count = (end - begin) // 4
    else:
        count = len(integer_ends(wire.numbers(feature.kind, start, stop)))
    if count % feature.per_row:
        raise mismatch(f"{feature.key!r} has {count} values, not whole rows of {feature.shape}")
    return count // feature.per_row


def decode_list(feature: Feature, wire: Wire, start: int, stop: int, rows: int) -> np.ndarray:
    out = np.empty((rows, *feature.shape), feature.dtype)
    if feature.kind == STRINGS:
        spans = itertools.islice(wire.strings(start, stop), rows * feature.per_row + 1)
        decode_strings(feature, [wire.bytes(*span) for span in spans], out)
    else:
        decode_numbers(feature, wire.numbers(feature.kind, start, stop), out)
    return out


def decode_numbers(feature: Feature, data: Any, out: np.ndarray) -> None:
    values = floats(data) if feature.kind == FLOATS else integers(data)
    require_count(feature, len(values), len(out))
    if out.dtype == np.uint64:
        values = values.view(np.uint64)
    elif (value := misfit(values, out.dtype)) is not None:
        raise mismatch(f"{feature.key!r} holds {value}, which is no {out.dtype}")
    with np.errstate(invalid="ignore", over="ignore"):
        np.copyto(out, values.reshape(out.shape), casting="unsafe")


def decode_strings(feature: Feature, strings: Sequence[Any], out: np.ndarray) -> None:
    require_count(feature, len(strings), len(out))
    items = out.reshape(len(strings), *feature.inner) if feature.outer else out
    if feature.encoding == "image":
        # A float image is an RGBA one whose four bytes for a pixel are the float's.
        frames = items.view(np.uint8) if out.dtype.kind == "f" else items
        for data, frame in zip(strings, frames):
            decode_image(data, frame)
    elif feature.encoding == "text":
        # Some datasets keep binary data in strings, and this way none of it is lost.
        items[:] = [str(data, "utf-8", "surrogateescape") for data in strings]
    elif out.size:
        targets = items.reshape(len(items), -1).view(np.uint8)
        for data, target in zip(strings, targets):
            raw = _inflate(data, len(target)) if feature.encoding == "zlib" else data
            if len(raw) != len(target):
                raise mismatch(
                    f"{feature.key!r} has a value of {len(raw)} bytes, not {len(target)}"
                )
            target[:] = np.frombuffer(raw, np.uint8)


def require_count(feature: Feature, count: int, rows: int) -> None:
    expected = rows * feature.per_row
    if count != expected:
        raise mismatch(
            f"{feature.key!r} has {'more' if count > expected else count} values, where "
            f"{rows} row(s) of shape {feature.shape} take {expected}"
        )


def mismatch(what: str) -> FormatError:
    return FormatError(
        f"{what}. The record does not match features.json: take both from the same download, or "
        "leave the key out with `exclude`, or the episode with on_error='skip'."
    )


def _inflate(data: Any, size: int) -> Any:
    try:
        return deflate.zlib_decompress(data, size)
    except (deflate.DeflateError, ValueError) as error:
        raise mismatch(f"a zlib value does not decompress to {size} bytes") from error
