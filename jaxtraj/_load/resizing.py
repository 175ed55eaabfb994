"""Which leaves the `resize` argument reaches, and their sizes."""

from collections.abc import Mapping, Sequence

from jaxtraj._arrays.frames import can_be_frames, frames_in, is_coded
from jaxtraj._arrays.resize import Size
from jaxtraj._arrays.stored import StoredArray
from jaxtraj._base.errors import SelectionError, listing
from jaxtraj._base.paths import covers, depth, reroot, root, under
from jaxtraj._episodes.selection import OBS_VIEWS, deciding_keys
from jaxtraj._load.catalog import Described
from jaxtraj._load.leaf_plan import LeafPlan


def leaf_sizes(
    table: Mapping[str, Size],
    plan: LeafPlan,
    described: Sequence[Described],
    renames: Mapping[str, str],
) -> dict[str, Size]:
    """By leaf. A prefix or `*` reaches only frames; `obs` also stands for its views."""
    if not table:
        return {}
    arrays = {
        path: array
        for path, source in plan.sources.items()
        if source and (array := _example(described, source))
    }
    unreadable = [path for path, source in plan.sources.items() if source and path not in arrays]
    views = {path: reroot(path, "obs") for path in arrays if root(path) in OBS_VIEWS}
    keys = deciding_keys("resize", table, plan.sources)

    def has_frames(key: str, path: str) -> bool:
        is_named = depth(key.strip("/")) == depth(path) and "*" not in key.rpartition("/")[2]
        step, dtype = arrays[path].shape[1:], arrays[path].dtype
        frames = frames_in(path, step, dtype)
        return bool(frames and frames.is_certain) or (is_named and can_be_frames(step, dtype))

    for key in table:
        pattern = key.strip("/")
        reached = [p for p in arrays if covers(pattern, p) or covers(pattern, views.get(p, p))]
        if any(covers(pattern, path) for path in unreadable):
            continue  # Their own error says why, such as a missing file.
        if arrays and not any(has_frames(key, path) for path in reached):
            shapes = listing(f"{p}: {arrays[p].dtype} {arrays[p].shape[1:]}" for p in reached)
            raise SelectionError(
                f"{described[0].entry.file}: `resize` has {key!r}, which holds no frames: a step "
                f"is {shapes}. Frames are (H, W, C) or (H, W), channels last. For a leaf of "
                "unusual shape, give its full path."
            )
    sizes = {p: table[keys[p]] for p in arrays if p in keys and has_frames(keys[p], p)}
    for path, size in sizes.items():
        if size.filter is None and _holds_labels([path, plan.sources[path] or path], renames):
            sizes[path] = size._replace(filter="nearest")
    return sizes


def stored_sizes(sizes: Mapping[str, Size], plan: LeafPlan) -> dict[str, Size]:
    """By stored path, where no leaf keeps the stored size, which may then vary."""
    kept = {source for path, source in plan.sources.items() if path not in sizes}
    sources = {plan.sources[path]: size for path, size in sizes.items()}
    return {source: size for source, size in sources.items() if source and source not in kept}


def _holds_labels(paths: list[str], renames: Mapping[str, str]) -> bool:
    """Any of a leaf's names may tell: labels stay labels under a new one."""
    paths = paths + [reroot(path, "obs") for path in paths if root(path) in OBS_VIEWS]
    stored = [old for new, old in renames.items() if any(under(path, new) for path in paths)]
    return any(map(is_coded, paths + stored))


def _example(described: Sequence[Described], source: str) -> StoredArray | None:
    arrays = (episode.contents.arrays.get(source) for episode in described)
    return next((array for array in arrays if isinstance(array, StoredArray)), None)
