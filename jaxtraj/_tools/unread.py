"""Stand-ins for frames, which let a transform run without their being decoded.

Trying a transform on made-up frames would prove nothing about real ones. A stand-in has no values
at all: what NumPy makes of it is a stand-in too, and any other use stops the transform. So every
array that does come out is the one that real frames would have given.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import jax
import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

# Each gives one array, whose shape and dtype follow from those of its arguments.
_FUNCTIONS = (
    {"astype", "copy", "view", "full_like", "ones_like", "zeros_like", "concatenate", "stack"}
    | {"expand_dims", "flatten", "moveaxis", "ravel", "reshape", "squeeze", "swapaxes", "transpose"}
    | {"flip", "pad", "repeat", "roll", "rot90", "tile", "clip", "nan_to_num", "round", "where"}
    | {"all", "any", "max", "mean", "min", "std", "sum", "var"}
)


class Wanted(BaseException):
    """The transform needs more than a stand-in has. Its own `except Exception` must not hide that.

    Attributes:
        paths: The leaves that the stand-in comes from.
        is_shape: Whether their shapes would do.
    """

    def __init__(self, paths: frozenset[str], is_shape: bool = False) -> None:
        self.paths, self.is_shape = paths, is_shape


class Unread(NDArrayOperatorsMixin):
    """An array that was not read, or that is made from such arrays.

    Args:
        paths: The leaves that it comes from.
        like: Gives an array of its shape and dtype.
        wants: Gets each `Wanted` before it is raised, since a bare `except` may swallow it.
        has_shape: False where the shape is too large for a transform to make an array of.
        is_stored: Whether it is a leaf as it is, for which `like` costs nothing.
    """

    def __init__(
        self,
        paths: frozenset[str],
        like: Callable[[], Any],
        wants: list[Wanted],
        has_shape: bool,
        is_stored: bool = False,
    ) -> None:
        self._paths, self._like, self._wants = paths, functools.cache(like), wants
        self._has_shape, self._is_stored = has_shape, is_stored

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """A transform that asks `isinstance` must take the branch that it takes for frames."""
        return np.ndarray

    def __getattr__(self, name: str) -> Any:
        if name in ("dtype", "ndim", "itemsize") and self._is_stored:
            return getattr(self._like(), name)
        if name in ("dtype", "ndim", "itemsize", "shape", "size", "nbytes"):
            if not self._has_shape:
                self._want(is_shape=True)
            return getattr(self._like(), name)
        if not hasattr(np.ndarray, name):
            raise AttributeError(name)
        if name not in _FUNCTIONS:
            self._want()
        method = getattr(np.ndarray, name)
        return lambda *args, **kwargs: self._call(method, (self, *args), kwargs)

    def __len__(self) -> int:
        return len(self._like()) if self._is_stored else int(self.shape[0])

    def __iter__(self) -> Any:
        return (self[n] for n in range(len(self)))

    def __getitem__(self, index: Any) -> "Unread":
        for part in _stand_ins(index):  # The result's shape would depend on its values.
            part._want()
        return self._made(lambda array, at: array[at], (self, index), {})

    def __setitem__(self, index: Any, value: Any) -> None:
        self._paths = self._paths.union(*(part._paths for part in _stand_ins((index, value))))

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
        out = kwargs.pop("out", ())
        if method != "__call__" or ufunc.nout > 1 or len(_stand_ins(out)) < len(out):
            self._want()
        result = self._made(ufunc, args, kwargs)
        for target in out:
            target[...] = result
        return out[0] if out else result

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if function is np.shape:
            return self.shape
        if function.__name__ not in _FUNCTIONS or (function is np.where and len(args) < 3):
            self._want()
        return self._call(function, args, kwargs)

    def _through(self, function: Any, *args: Any) -> "Unread":
        """For our own functions of frames, which NumPy does not dispatch."""
        return self._made(function, (self, *args), {})

    def _call(self, function: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> "Unread":
        # A real array after the first argument may be where the result is to be written.
        others = [] if function is np.where else [*args[1:], *kwargs.values()]
        if any(isinstance(x, np.ndarray) for x in others):
            self._want()
        return self._made(function, args, kwargs)

    def _made(self, function: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> "Unread":
        def like() -> Any:
            given, named = jax.tree.map(lambda x: x._like() if is_unread(x) else x, (args, kwargs))
            with np.errstate(all="ignore"):
                return function(*given, **named)

        paths = self._paths.union(*(part._paths for part in _stand_ins((args, kwargs))))
        return Unread(paths, like, self._wants, self._has_shape)

    def _want(self, is_shape: bool = False) -> NoReturn:
        self._wants.append(Wanted(self._paths, is_shape))
        raise self._wants[-1]

    def _want_values(self, *args: Any, **kwargs: Any) -> NoReturn:
        self._want()

    __array__ = __bool__ = __int__ = __float__ = __complex__ = __index__ = _want_values
    __contains__ = __repr__ = __format__ = __reduce_ex__ = _want_values

    def __copy__(self) -> "Unread":
        return self._made(np.copy, (self,), {})

    def __deepcopy__(self, memo: Any) -> "Unread":
        return self.__copy__()


def is_unread(value: Any) -> bool:
    return type(value) is Unread


def _stand_ins(tree: Any) -> list[Unread]:
    return list(filter(is_unread, jax.tree.leaves(tree)))
