"""Finding an observation that is named as an action, and is the label of its own step."""

import contextlib
import itertools
from collections.abc import Sequence

import numpy as np

from jaxtraj._arrays.stored import Arrays, StoredArray
from jaxtraj._base.errors import FormatError
from jaxtraj._base.paths import root, under
from jaxtraj._episodes.kinds import names_an_action
from jaxtraj._formats.reader import Contents
from jaxtraj._load.catalog import Described

_SAMPLED_EPISODES = 8
_SAMPLED_STEPS = 4096
# Values that hardly ever change can be equal by chance.
_LEAST_CHANGES = 3


def named_as_actions(found: Arrays) -> list[str]:
    return [path for path in found if root(path) == "obs" and names_an_action(path)]


def is_leaked_label(described: Sequence[Described], path: str) -> bool:
    """Whether it equals the action in any dataset, by the first of its episodes that can tell."""

    def wants(other: str) -> bool:
        return root(other) == "action" or under(path, other)

    for reader, episodes in itertools.groupby(described, lambda episode: episode.reader):
        verdict = None
        with contextlib.closing(reader):
            for episode in itertools.islice(episodes, _SAMPLED_EPISODES):
                with contextlib.suppress(FormatError):  # It is reported when the leaf is read.
                    verdict = _is_label(episode, reader.contents(episode.entry, wants), path)
                if verdict is not None:
                    break
        if verdict:
            return True
    return False


def _is_label(episode: Described, contents: Contents, path: str) -> bool | None:
    """`None` if this episode cannot tell."""
    if not isinstance(observed := contents.arrays.get(path), StoredArray):
        return None
    if observed.dtype.kind not in "biuf" or len(observed.shape) > 3:
        return False
    rows = (contents.start or 0) + np.arange(min(episode.meta["length"], _SAMPLED_STEPS))
    seen = _steps(observed, rows)
    verdict: bool | None = False
    for name, action in contents.arrays.items():
        if root(name) != "action" or not isinstance(action, StoredArray):
            continue
        label = _steps(action, rows + episode.first_step)
        width = label.shape[1]
        # One dimension among many, such as a gripper's, may be equal by chance.
        offsets = range(seen.shape[1] - width + 1) if width > 1 or seen.shape[1] == 1 else ()
        if any(np.array_equal(seen[:, at : at + width], label, equal_nan=True) for at in offsets):
            if np.count_nonzero((label[1:] != label[:-1]).any(axis=1)) >= _LEAST_CHANGES:
                return True
            verdict = None
    return verdict


def _steps(array: StoredArray, rows: np.ndarray) -> np.ndarray:
    """As float32, since one of two equal leaves may have been stored at lower precision."""
    if rows[-1] >= array.shape[0] or array.dtype.kind not in "biuf":
        raise FormatError("it has no numbers for each step.")
    return array.take(rows).reshape(len(rows), -1).astype(np.float32)
