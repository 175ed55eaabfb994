"""Reading records for statistics, without the frames that they do not depend on."""

from collections.abc import Callable, Iterable, Iterator

import numpy as np

from jaxtraj._base.paths import Tree, flatten_tree, nest
from jaxtraj._batches.stream import Transform
from jaxtraj._sampling.source import Source
from jaxtraj._sampling.windows import AT_T
from jaxtraj._tools.masks import Block
from jaxtraj._tools.unread import Unread, Wanted

_BLOCK_BYTES = 8 << 20
# Of unread frames in a block, once the transform has asked for their shape.
_UNREAD_BYTES = 32 << 20
_PROBE_RECORDS = 8


class Reading:
    """A transform gets a stand-in for each costly leaf, until it turns out to need that leaf.

    Args:
        source: With all the leaves that the transform may use.
        transform: The user's.
        choose: From the first records, the paths to measure.

    Attributes:
        probe: The first records, in which only `paths` are sure to have their real values.
        paths: What `choose` gave.
    """

    def __init__(
        self, source: Source, transform: Transform | None, choose: Callable[[Block], list[str]]
    ) -> None:
        self._source, self._transform = source, transform
        self._has_shapes = False
        self._leave_unread(
            path
            for path, leaf in source._record_leaves.items()
            if transform is not None
            and (leaf.column.is_large or not (leaf.column.is_low_dim or leaf.column.is_in_memory))
        )
        first = np.arange(min(len(source), _PROBE_RECORDS))
        while self._unread:
            try:
                with np.errstate(all="ignore"):
                    self.probe = Block.read(source, self._with_ones, first, transform)
                self.paths = choose(self.probe)
            except OSError:
                raise
            except Exception:  # Made-up frames won't do; if it is simply broken, it fails below.
                self._leave_unread(())
                continue
            if self._try(first) is not None:
                return
        self.probe = Block.read(source, source.take, first, transform)
        self.paths = choose(self.probe)

    def blocks(self, count: int, numbers: Callable[[np.ndarray], np.ndarray]) -> Iterator[Block]:
        """Of the records that `numbers` gives for the positions below `count`."""
        start = 0
        while start < count:
            records = numbers(np.arange(start, min(start + self._block_size(), count)))
            if (block := self._try(records)) is not None:
                start += len(records)
                yield block

    def _try(self, records: np.ndarray) -> Block | None:
        """`None` if the transform wanted more than it got. Then it gets that from here on."""
        wants: list[Wanted] = []

        def stand_in(path: str, like: np.ndarray) -> Unread:
            return Unread(frozenset([path]), lambda: like, wants, self._has_shapes, is_stored=True)

        def take(records: np.ndarray) -> Tree:
            return self._take(records, stand_in)

        try:
            block = Block.read(self._source, take, records, self._transform, self.paths)
        except (Wanted, Exception) as error:
            if not wants and (isinstance(error, OSError) or not self._unread):
                raise
            # Some code, such as a jitted function, takes nothing but real arrays.
            wants.append(Wanted(frozenset(self._unread)))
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
        batch = self._reader.take(records)
        if not self._unread:
            return batch
        flat, leaves = flatten_tree(batch), {}
        for read in self._source._plan.reads:
            path, column = read.path, self._source._record_leaves[read.path].column
            if path in self._unread:
                time = np.shape(self._source._windows.get(path, AT_T).offsets)
                shape = (len(records), *time, *column.row_shape)
                flat[path] = fill(path, np.broadcast_to(np.ones((), column.dtype), shape))
            leaves[path] = flat[path]
        tree = nest(leaves)
        return tree | {key: value for key, value in batch.items() if key not in tree}

    def _leave_unread(self, paths: Iterable[str]) -> None:
        self._unread = set(paths)
        self._reader = self._source._only({r.path for r in self._source._plan.reads} - self._unread)

    def _block_size(self) -> int:
        size = _BLOCK_BYTES // max(self._reader._record_bytes, 1)
        if self._has_shapes:  # It may make an array of that shape, such as noise.
            size = min(size, _UNREAD_BYTES // max(self._source._record_bytes, 1))
        return max(size, 1)
