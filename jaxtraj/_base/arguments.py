"""The values of the arguments that several public functions take, and their checks.

Type checkers and `one_of` share the `Literal`s.
"""

import inspect
import operator
from collections.abc import Callable, Collection
from typing import Any, Literal

import numpy as np

from jaxtraj._base.errors import listing
from jaxtraj._base.paths import Tree

Align = Literal["drop_last_action", "drop_first_action", "as_stored"]
CacheMode = Literal["all", "low_dim", "disk", "none"]
Cache = Literal["auto", CacheMode]
LoadFormat = Literal[
    "arrays", "maniskill", "robomimic", "lerobot", "rlds", "aloha", "minari", "zarr", "rosbag"
]
OnLoadError = Literal["raise", "skip"]
SaveFormat = Literal["arrays", "lerobot"]
Filter = Literal["nearest", "bilinear"]
SizeArgument = (
    tuple[int, int]
    | tuple[int, int, Literal["pad"] | Filter]
    | tuple[int, int, Literal["pad"], Filter]
)

Transform = Callable[[Tree, "np.random.Generator"], Any]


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


def require_transform(transform: Any, name: str = "transform", noun: str = "batch") -> None:
    """Refuses what cannot be called with a tree and a generator. `None` is no transform."""
    expected = f"`{name}` must be a function of ({noun}, rng)"
    if transform is None:
        return
    if not callable(transform):
        raise TypeError(f"{expected}, not {transform!r}.")
    try:
        # A wrapper may take other arguments than the function that it wraps.
        inspect.signature(transform, follow_wrapped=False).bind(noun, "rng")
    except ValueError:  # Some built-in functions have no signature.
        pass
    except TypeError as error:
        own = getattr(transform, "__name__", type(transform).__name__)
        raise TypeError(
            f"{expected}, but `{own}` cannot be called so: {error}. `rng` is a NumPy Generator "
            f"for that {noun}. If you need none, pass {name}=lambda {noun}, rng: f({noun})."
        ) from None
