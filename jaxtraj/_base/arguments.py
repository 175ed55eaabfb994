"""Checks of the arguments that several public functions take."""

import operator
from collections.abc import Collection
from typing import Any

from jaxtraj._base.errors import listing


def whole_number(name: str, value: Any, *, least: int | None = None) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"`{name}` must be an integer, not {value!r}.")
    number = operator.index(value)
    if least is not None and number < least:
        raise ValueError(f"`{name}` must be at least {least}, not {number}.")
    return number


def seed_number(value: Any) -> int:
    seed = whole_number("seed", value, least=0)
    if seed >= 2**64:
        raise ValueError(f"`seed` must be under 2**64, not {seed}.")
    return seed


def one_of(name: str, value: Any, choices: Collection[str | None]) -> Any:
    if not (value is None or isinstance(value, str)) or value not in choices:
        raise ValueError(f"`{name}` must be one of {listing(choices, 20)}, not {value!r}.")
    return value
