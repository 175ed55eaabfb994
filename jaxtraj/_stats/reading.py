"""Reading records for statistics, without the frames that they do not depend on.

A transform gets a stand-in for each leaf of frames. Trying it on made-up frames would prove nothing
about real ones. A stand-in has no values at all: what NumPy makes of it is a stand-in too, and any
other use stops the transform. So every array that does come out is the one that real frames would
have given.
"""

import copy
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NoReturn

import jax
import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from jaxtraj._base.arguments import Transform
from jaxtraj._base.paths import Tree, flatten_tree, nest
from jaxtraj._base.segments import Ranges
from jaxtraj._sampling.plan import SourcePlan
from jaxtraj._sampling.windows import AT_T
from jaxtraj._stats.masks import TransformedBlock

_BLOCK_BYTES = 8 << 20
# Of unread frames in a block, once the transform has asked for their shape.
_UNREAD_BYTES = 32 << 20
_PROBE_RECORDS = 8

# Each gives one array, whose shape and dtype follow from those of its arguments.
_FUNCTIONS = (
    {"astype", "copy", "view", "full_like", "ones_like", "zeros_like", "concatenate", "stack"}
    | {"expand_dims", "flatten", "moveaxis", "ravel", "reshape", "squeeze", "swapaxes", "transpose"}
    | {"flip", "pad", "repeat", "roll", "rot90", "tile", "clip", "nan_to_num", "round", "where"}
    | {"all", "any", "max", "mean", "min", "std", "sum", "var"}
)


class RecordReader:
    """A transform gets a stand-in for each costly leaf, until it turns out to need that leaf.

    A stand-in cannot show what shape the transform's results have, and so which of them a key
    names. So the first records go through twice: with frames of ones to choose the paths, and then
    with stand-ins. If a chosen leaf needs frames, those are read from then on, and it starts over.

    Args:
        plan: With all the leaves that the transform may use.
        transform: The user's.
        choose: From the first records, the paths to measure.

    Attributes:
        probe: The first records, in which only `paths` are sure to have their real values.
        paths: What `choose` gave.
    """

    def __init__(
        self,
        plan: SourcePlan,
        transform: Transform | None,
        choose: Callable[[TransformedBlock], list[str]],
    ) -> None:
        self._plan, self._transform = plan, transform
        self._has_shapes = False
        self._kept = Ranges.whole(len(plan))  # The source's numbers for the records of `_plan`.
        self._leave_unread(
            path
            for path, leaf in plan.leaves.items()
            if transform is not None
            and (leaf.column.is_large or not (leaf.column.is_low_dim or leaf.column.is_in_memory))
        )
        first = np.arange(min(len(plan), _PROBE_RECORDS))
        while self._unread:
            try:
                with np.errstate(all="ignore"):
                    self.probe = TransformedBlock.read(plan, self._with_ones, first, transform)
                self.paths = choose(self.probe)
            except OSError:
                raise
            except Exception:  # Made-up frames won't do; if it is simply broken, it fails below.
                self._leave_unread(())
                continue
            if self._try(first) is not None:
                return
        self.probe = TransformedBlock.read(plan, self._plan.take, first, transform)
        self.paths = choose(self.probe)

    @property
    def block_size(self) -> int:
        """In records."""
        size = _BLOCK_BYTES // max(self._read_plan.record_bytes, 1)
        if self._has_shapes:  # It may make an array of that shape, such as noise.
            size = min(size, _UNREAD_BYTES // max(self._plan.record_bytes, 1))
        return max(size, 1)

    def to_send(self, episodes: np.ndarray) -> "RecordReader":
        """To be pickled, with only these episodes. Their records keep their numbers."""
        reader, records = copy.copy(self), self._plan.records.episodes
        reader._kept = Ranges.covering(records.starts[episodes], records.ends[episodes])
        reader._plan = self._plan.of_episodes(episodes)
        reader._leave_unread(self._unread)
        del reader.probe
        return reader

    def blocks(
        self, positions: range, numbers: Callable[[np.ndarray], np.ndarray]
    ) -> Iterator[TransformedBlock]:
        """Of the records that `numbers` gives for these positions.

        A transform may ask for frames only at some late record. A copy learns that, so that what
        one call yields never depends on which calls ran before it.
        """
        reader = copy.copy(self)
        start = positions.start
        while start < positions.stop:
            stop = min(start + reader.block_size, positions.stop)
            block = reader._try(numbers(np.arange(start, stop)))
            if block is not None:
                start = stop
                yield block

    def _try(self, records: np.ndarray) -> TransformedBlock | None:
        """`None` if the transform wanted more than it got. Then it gets that from here on."""
        wants: list[MoreNeeded] = []

        def stand_in(path: str, like: np.ndarray) -> Unread:
            return Unread(frozenset([path]), lambda: like, wants, self._has_shapes, is_stored=True)

        def take(records: np.ndarray) -> Tree:
            return self._take(records, stand_in)

        try:
            own, seed = self._kept.packed(records), int(records[0])
            block = TransformedBlock.read(self._plan, take, own, self._transform, self.paths, seed)
        except (MoreNeeded, Exception) as error:
            if not wants and (isinstance(error, OSError) or not self._unread):
                raise
            # Some code, such as a jitted function, takes nothing but real arrays.
            wants.append(MoreNeeded(frozenset(self._unread)))
        if not wants:
            return block
        if wants[0].is_shape:
            self._has_shapes = True
        else:
            self._leave_unread(self._unread - wants[0].paths)
        return None

    def _with_ones(self, records: np.ndarray) -> Tree:
        return self._take(records, lambda path, like: like.copy())

    def _take(self, records: np.ndarray, fill: Callable[[str, np.ndarray], object]) -> Tree:
        """A batch with what `fill` makes of an array of ones in each unread leaf's place."""
        goals = self._plan.draw(0, self._kept.original(records))
        batch = self._read_plan.gather(records, goals, np.empty)
        if not self._unread:
            return batch
        flat, leaves = flatten_tree(batch), {}
        for read in self._plan.addressing.reads:
            path, column = read.path, self._plan.leaves[read.path].column
            if path in self._unread:
                time = np.shape(self._plan.windows.get(path, AT_T).offsets)
                shape = (len(records), *time, *column.row_shape)
                flat[path] = fill(path, np.broadcast_to(np.ones((), column.dtype), shape))
            leaves[path] = flat[path]
        tree = nest(leaves)
        return tree | {key: value for key, value in batch.items() if key not in tree}

    def _leave_unread(self, paths: Iterable[str]) -> None:
        self._unread = set(paths)
        self._read_plan = self._plan.only(
            {r.path for r in self._plan.addressing.reads} - self._unread
        )


class MoreNeeded(BaseException):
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
        wants: Gets each `MoreNeeded` before it is raised, since a bare `except` may swallow it.
        has_shape: False where the shape is too large for a transform to make an array of.
        is_stored: Whether it is a leaf as it is, for which `like` costs nothing.
    """

    def __init__(
        self,
        paths: frozenset[str],
        like: Callable[[], Any],
        wants: list[MoreNeeded],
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
        self._wants.append(MoreNeeded(self._paths, is_shape))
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
