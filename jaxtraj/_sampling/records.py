"""Which steps of which episodes are records, numbered by episode and then by step."""

import dataclasses
from collections.abc import Iterable

import numpy as np

from jaxtraj._base.segments import Segments, expand, starts_of
from jaxtraj._sampling.windows import Window


@dataclasses.dataclass(frozen=True, eq=False)
class Records:
    """Evenly spaced steps in each episode, or the listed `steps` where anchors pick among them.

    Attributes:
        episodes: How many records each episode has.
        origins: The number that each episode's step 0 has, or would have.
    """

    episodes: Segments
    origins: np.ndarray
    stride: int
    steps: np.ndarray | None = None

    @classmethod
    def of(
        cls,
        lengths: np.ndarray,
        windows: Iterable[Window] = (),
        stride: int = 1,
        anchors: np.ndarray | None = None,
    ) -> "Records":
        """Each t that is a multiple of `stride`, an anchor, and leaves no `"drop"` window short.

        `anchors` has a bool for every step, episodes end to end.
        """
        reach = [0, *(step for w in windows if w.pad == "drop" for step in w.steps)]
        skipped = -(min(reach) // stride)
        counts = np.maximum((lengths - 1 - max(reach)) // stride + 1 - skipped, 0)
        origins = starts_of(counts) - skipped
        if anchors is None:
            return cls(Segments(counts), origins, stride)
        steps = expand(np.full(len(counts), skipped * stride), counts, stride)
        episode = np.repeat(np.arange(len(counts)), counts)
        kept = anchors[starts_of(lengths)[episode] + steps]
        counts = np.bincount(episode[kept], minlength=len(counts))
        return cls(Segments(counts), origins, stride, steps[kept])

    def find_one(self, index: int) -> tuple[int, int]:
        episode = int(self.episodes.ends.searchsorted(index, "right"))
        if self.steps is not None:
            return episode, self.steps.item(index)
        return episode, (index - self.origins.item(episode)) * self.stride

    def find(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The episode and the step t of each record."""
        episode = self.episodes.find(indices)
        if self.steps is not None:
            return episode, self.steps[indices]
        t = indices - self.origins[episode]
        return episode, t if self.stride == 1 else t * self.stride
