"""Which leaves the `resize` argument reaches, and their sizes."""

from collections.abc import Mapping, Sequence
from typing import Any

from jaxtraj._base.errors import SelectionError, listing
from jaxtraj._base.paths import covers, depth, reroot, root
from jaxtraj._columns.dtypes import is_numeric
from jaxtraj._columns.resize import FRAME_NAME, MAX_CHANNELS, Size, is_colour
from jaxtraj._columns.stored import StoredArray
from jaxtraj._episodes.selection import OBS_VIEWS, deciding_keys
from jaxtraj._load.catalog import Described
from jaxtraj._load.leaf_plan import LeafPlan

# Under a prefix, this tells frames from stacks of poses.
_MIN_SIDE = 8


def parse_sizes(table: Any) -> dict[str, Size]:
    if not (table is None or isinstance(table, Mapping)):
        raise TypeError(
            f"`resize` must map paths to sizes, as in {{'obs': (224, 224)}}, not {table!r}."
        )
    return {key: Size.parse(f"resize[{key!r}]", size) for key, size in (table or {}).items()}


def leaf_sizes(
    table: Mapping[str, Size], plan: LeafPlan, described: Sequence[Described]
) -> dict[str, Size]:
    """By leaf. A prefix or `*` reaches only frames; `obs` also stands for its views."""
    if not table:
        return {}
    arrays = {
        path: array
        for path, source in plan.sources.items()
        if source and (array := _example(described, source))
    }
    views = {path: reroot(path, "obs") for path in arrays if root(path) in OBS_VIEWS}
    keys = deciding_keys("resize", table, plan.sources)

    def has_frames(key: str, path: str) -> bool:
        is_named = depth(key.strip("/")) == depth(path) and "*" not in key.rpartition("/")[2]
        array = arrays[path]
        return _can_be_frames(path, array) and (is_named or _looks_like_frames(path, array))

    for key in table:
        pattern = key.strip("/")
        reached = [p for p in arrays if covers(pattern, p) or covers(pattern, views.get(p, p))]
        if arrays and not any(has_frames(key, path) for path in reached):
            shapes = listing(f"{p}: {arrays[p].dtype} {arrays[p].shape[1:]}" for p in reached)
            raise SelectionError(
                f"{described[0].entry.file}: `resize` has {key!r}, which holds no frames: a step "
                f"is {shapes}. Frames are (H, W, C) or (H, W), channels last. For a leaf of "
                "unusual shape, give its full path."
            )
    return {p: table[keys[p]] for p in arrays if p in keys and has_frames(keys[p], p)}


def stored_sizes(sizes: Mapping[str, Size], plan: LeafPlan) -> dict[str, Size]:
    """By stored path, where no leaf keeps the stored size, which may then vary."""
    kept = {source for path, source in plan.sources.items() if path not in sizes}
    sources = {plan.sources[path]: size for path, size in sizes.items()}
    return {source: size for source, size in sources.items() if source and source not in kept}


def _example(described: Sequence[Described], source: str) -> StoredArray | None:
    arrays = (episode.contents.arrays.get(source) for episode in described)
    return next((array for array in arrays if isinstance(array, StoredArray)), None)


def _can_be_frames(path: str, array: StoredArray) -> bool:
    step = array.shape[1:]
    if not is_numeric(array.dtype) or len(step) < 2 or 0 in step:
        return False
    if len(step) == 2:  # A narrow one is mostly a list of points.
        return step[-1] > MAX_CHANNELS or _looks_like_frames(path, array)
    return step[-1] <= MAX_CHANNELS


def _looks_like_frames(path: str, array: StoredArray) -> bool:
    step = array.shape[1:]
    if len(step) == 2:
        return min(step) >= _MIN_SIDE and bool(FRAME_NAME.search(path))
    if array.dtype == "uint8" and step[-1] == 3:
        return True
    is_plausible = is_colour(step[-1], array.dtype) or (len(step) == 3 and step[-1] <= 4)
    is_named_so = step[-1] in (1, 3) and bool(FRAME_NAME.search(path.rpartition("/")[2]))
    return is_plausible and (is_named_so or min(step[-3:-1]) >= _MIN_SIDE)
