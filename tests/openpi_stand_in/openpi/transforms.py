"""Transforms with the names and effects of openpi's, as far as the tests use them."""

from dataclasses import dataclass

import numpy as np
from helpers import flat
from PIL import Image


@dataclass
class Group:
    inputs: tuple = ()


@dataclass
class RepackTransform:
    structure: dict

    def __call__(self, sample):
        leaves = flat(sample)

        def pick(wanted):
            if isinstance(wanted, str):
                return leaves[wanted]
            return {key: pick(branch) for key, branch in wanted.items()}

        return pick(self.structure)


@dataclass
class DeltaActions:
    """It edits the actions in place."""

    mask: tuple

    def __call__(self, sample):
        for dimension in np.flatnonzero(self.mask):
            sample["actions"][:, dimension] -= sample["state"][dimension]
        return sample


@dataclass
class Normalize:
    norm_stats: dict
    use_quantiles: bool = False

    def __call__(self, sample):
        for key, own in self.norm_stats.items():
            if self.use_quantiles:
                sample[key] = 2 * (sample[key] - own.q01) / (1e-6 + own.q99 - own.q01) - 1
            else:
                sample[key] = (sample[key] - own.mean) / (1e-6 + own.std)
        return sample


@dataclass
class PadStatesAndActions:
    model_action_dim: int

    def __call__(self, sample):
        for key in ("state", "actions"):
            *others, width = sample[key].shape
            zeros = np.zeros((*others, max(self.model_action_dim - width, 0)), sample[key].dtype)
            sample[key] = np.concatenate([sample[key], zeros], axis=-1)
        return sample


@dataclass
class ResizeImages:
    height: int
    width: int

    def __call__(self, sample):
        return sample | {"image": {name: self._fit(x) for name, x in sample["image"].items()}}

    def _fit(self, frame):
        shrink = max(frame.shape[0] / self.height, frame.shape[1] / self.width)
        rows, columns = (int(side / shrink) for side in frame.shape[:2])
        top, left = (self.height - rows) // 2, (self.width - columns) // 2
        fitted = np.zeros((self.height, self.width, 3), np.uint8)
        picture = Image.fromarray(frame).resize((columns, rows), Image.BILINEAR)
        fitted[top : top + rows, left : left + columns] = picture
        return fitted
