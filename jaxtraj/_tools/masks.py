"""Finding the padding mask that belongs to a leaf of a batch."""

from collections.abc import Mapping
from typing import Any

from jaxtraj._base.paths import covers, flatten_tree, most_specific


def masks_of(batch: Mapping[str, Any]) -> dict[str, Any]:
    masks = batch.get("mask")
    return flatten_tree(masks) if isinstance(masks, Mapping) else {}


def mask_key(path: str, masks: Mapping[str, Any]) -> str | None:
    """The most specific key of `masks` that covers the leaf."""
    keys = [key for key in masks if covers(key.strip("/"), path)]
    return most_specific("mask", keys, [path]).get(path)


def leads(mask: Any, leaf: Any) -> bool:
    """Whether the leaf's first axes are the mask's."""
    return bool(leaf.shape[: len(mask.shape)] == mask.shape)
