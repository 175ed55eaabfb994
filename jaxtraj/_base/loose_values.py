"""Values of metadata, however loosely they were typed."""

import math
import re
from typing import Any

_TRUTH = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
_MAX_RATE = 1e6


def as_bool(value: Any) -> bool | None:
    """True or false however it is written; `None` for anything else, such as NaN."""
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    if isinstance(value, str):
        return _TRUTH.get(value.strip().lower())
    return bool(value) if isinstance(value, int | float) and value in (0, 1) else None


def as_int(value: Any) -> int | None:
    """A whole number however it is written; `None` for anything else."""
    if type(value) is int:
        return value
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    if isinstance(value, str):
        match = re.fullmatch(r"\s*([-+]?[0-9]{1,30})(\.0*)?\s*", value)
        return int(match[1]) if match else None
    if isinstance(value, float):
        return int(value) if value.is_integer() else None
    return value if isinstance(value, int) and not isinstance(value, bool) else None


def as_number(value: Any) -> float | None:
    """A finite number however it is written; `None` for anything else."""
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        return None
    return number if math.isfinite(number) else None


def as_rate(value: Any) -> float | None:
    """Steps a second however they are written; `None` for anything else, such as 0."""
    rate = None if isinstance(value, bool) else as_number(value)
    return whole_if_possible(rate) if rate is not None and 0 < rate < _MAX_RATE else None


def whole_if_possible(value: float) -> float:
    """So that a rate of 30.0 is stored and shown as 30."""
    return int(value) if value.is_integer() else value


def as_dict(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}
