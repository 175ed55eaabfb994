"""The running statistics of one leaf, without its padding and without what a robot lacks."""

import math

import numpy as np

from jaxtraj._arrays.column import LARGE_ROW_BYTES
from jaxtraj._arrays.frames import MAX_POINT_FEATURES, frames_in, has_channels_first
from jaxtraj._base.errors import FormatError, SelectionError
from jaxtraj._stats.accumulators import ByDimension, Stats, accumulator_for
from jaxtraj._stats.masks import Block, beside

_FEWEST_POINTS = 128


class Measured:
    """A block's leaf is `(records, [time,] *step)`.

    Padding and absent steps are dropped, and what is left is cut into rows with a column for each
    dimension of `shape`: one row a step, or one for each pixel.

    Attributes:
        count: The steps that had any of the leaf.
        widths: For a vector of a padded mixture, where its real dimensions ended in those steps.
    """

    def __init__(self, path: str, probe: Block, records: int, room: int) -> None:
        leaf = probe.leaves[path]
        self.path, self.dtype, self.count = path, leaf.dtype, 0
        self._unpadded = 0
        self._mask_key = probe.mask_key(path)
        self._record_shape = leaf.shape[1:]
        leading = 1 if self._mask_key is None else probe.masks[self._mask_key].ndim
        self._step = step = leaf.shape[leading:]
        self._channels_first = has_channels_first(path, step, leaf.dtype)
        self.shape = (step[-3], 1, 1) if self._channels_first else _pooled(path, step, leaf.dtype)
        self._pixels = math.prod(step) // dims if (dims := math.prod(self.shape)) else 1

        self._has_presence = beside(probe.present.get(path), leaf.shape, step) is not None
        self._is_in_doubt = not self._has_presence and probe.may_be_absent(path)
        is_ragged = self._has_presence and len(step) == 1 and dims > 0
        self.widths: set[int] | None = set() if is_ragged else None
        most = records * math.prod(leaf.shape[1:leading]) * self._pixels
        self.summary = (ByDimension if is_ragged else accumulator_for)(leaf.dtype, dims, most, room)

    def require_known_presence(self) -> None:
        """Pooled with real values, one robot's zeros would shift the statistics without a sign."""
        if self._is_in_doubt:
            raise ValueError(
                f"`transform` gave {self.path!r} steps of shape {self._step}, and `present` does "
                f"not tell which of its values are real. Set batch['present'][{self.path!r}] in "
                "the transform: bools of shape (B, width) for a vector, and otherwise (B,)."
            )

    def ends_at(self, width: int) -> bool:
        """Whether that is known to be the leaf's real width in every step."""
        return not self._is_in_doubt and (self.widths or {width}) == {width}

    def add(self, block: Block) -> None:
        leaf = block.leaves.get(self.path, np.empty(()))
        expected = (len(block.records), *self._record_shape)
        if (leaf.shape, leaf.dtype) != (expected, self.dtype):
            raise ValueError(
                f"`transform` must give {self.path!r} one shape and dtype in every batch: "
                f"expected {self.dtype}{expected}, found {leaf.dtype}{leaf.shape}."
            )
        real = np.ones(len(leaf), bool) if self._mask_key is None else block.masks[self._mask_key]
        self._unpadded += int(real.sum())
        if self._has_presence:
            present = beside(block.present[self.path], leaf.shape, self._step)
            real = real & present.any(axis=tuple(range(real.ndim, leaf.ndim)))
        steps = leaf.reshape(real.size, *self._step)
        if not real.all():
            steps = steps.compress(real.ravel(), axis=0)
        self.count += len(steps)
        if isinstance(self.summary, ByDimension):
            self._add_ragged(block, real, steps, np.broadcast_to(present, leaf.shape)[real])
            return
        self._require_finite(block, real, steps)
        if self._channels_first:
            steps = np.moveaxis(steps, -3, -1)
        self.summary.add(steps.reshape(len(steps) * self._pixels, math.prod(self.shape)))

    def result(self) -> Stats:
        """Zeros where nothing was present, which a normaliser leaves as it is."""
        if not self._unpadded:
            raise SelectionError(f"{self.path!r} is padding in every record. Shorten its offsets.")
        if not self.count:
            return Stats(0, *(np.zeros(self.shape) for _ in Stats._fields[1:]))
        return Stats(
            self.count, *(field.reshape(self.shape) for field in self.summary.result()[1:])
        )

    def _add_ragged(
        self, block: Block, real: np.ndarray, steps: np.ndarray, present: np.ndarray
    ) -> None:
        assert isinstance(self.summary, ByDimension) and self.widths is not None
        self._require_finite(block, real, np.where(present, steps, 0))
        self.widths.update(np.unique(present.shape[1] - present[:, ::-1].argmax(axis=1)).tolist())
        self.summary.add(steps, present)

    def _require_finite(self, block: Block, real: np.ndarray, steps: np.ndarray) -> None:
        if self.dtype.kind not in "biu" and not (finite := np.isfinite(steps)).all():
            first = int(finite.argmin())
            row = int(np.nonzero(real)[0][first // steps[0].size])
            value = "NaN" if np.isnan(steps.flat[first]) else "an infinite value"
            raise FormatError(
                f"{block.where(self.path, row)}: holds {value}, which would spoil the statistics. "
                "Replace it in a `transform`; `jaxtraj.check` says how to leave out a stored one."
            )


def _pooled(path: str, step: tuple[int, ...], dtype: np.dtype) -> tuple[int, ...]:
    """The shape of the statistics: a step's own, or only the channels of pixels or points."""
    if len(step) == 2 and min(step) <= MAX_POINT_FEATURES:
        return step[1:] if step[0] >= _FEWEST_POINTS else step
    if frames := frames_in(path, step, dtype):
        return step[-1:] if frames.channels else ()
    # Feature maps, voxels and stacked point clouds have their channels last too.
    is_large = math.prod(step) * dtype.itemsize >= LARGE_ROW_BYTES
    return step[-1:] if len(step) > 2 and is_large else step
