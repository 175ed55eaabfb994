"""The `flatten` function."""

import itertools
import math
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxtraj._arrays.dtypes import is_numeric, rounded
from jaxtraj._base.paths import as_patterns, flatten_tree, matching, no_match, root
from jaxtraj._stats.masks import Shape, beside, leads, mask_key, masks_of, presence_of


def flatten(tree: Mapping[str, Any], paths: str | Iterable[str] | Mapping[str, Any]) -> Any:
    """Leaves side by side as one float32 array of shape `(..., D)`, on NumPy or under `jit`.

    The leading axes are those of the leaves' mask, else all that the leaves have in common; for
    leaves of one shape, all but the last. The tree's other leaves tell a position `(B, 3)` beside a
    rotation `(B, 3, 3)` from a window of 3 steps. Where they cannot, it asks for a spec, which says
    what one step is. A number that float32 would change, such as a Unix time, is an error too.

    In a padded mixture, `"present/obs"` gives 1 wherever `"obs"` gives a real value, and 0
    elsewhere. `"*"` takes neither that nor the masks, `dataset_id` or `steps_to`.

    Args:
        tree: A step, an episode or a batch.
        paths: Slash paths, in the order wanted. A prefix takes its subtree in sorted order, which
            is the same inside and outside `jit`. Or a spec, such as
            `episodes.select("obs").spec`, whose leaves come in its own order.

    Examples:
        >>> state = jaxtraj.flatten(episodes[0], ["obs", "success"])
        >>> state.shape, state.dtype
        ((74, 43), dtype('float32'))
    """
    if not isinstance(tree, Mapping):
        raise TypeError(f"`flatten` takes a dict of arrays, not {type(tree).__name__}.")
    flat = flatten_tree(tree)
    labels = _labels(tree, flat)
    data = {path: leaf for path, leaf in flat.items() if root(path) not in labels}
    spec = flatten_tree(paths) if isinstance(paths, Mapping) else None
    if spec is None:
        keys = as_patterns("paths", paths)
        found = (matching("paths", key, flat if root(key) in labels else data) for key in keys)
        names = [name for group in found for name in sorted(group, key=lambda p: p.split("/"))]
    else:
        names = list(spec)
    if not names:
        raise ValueError("`paths` is empty. Name at least one leaf.")
    leaves = {name: _numbers(name, flat) for name in names}

    masks = {key: mask for key, mask in masks_of(tree).items() if hasattr(mask, "shape")}
    # By paths, an entry of `present` stands for its leaf, so that the two come out alike.
    stand_ins = {}
    if spec is None and "present" in labels:
        for name in names:
            path = name.removeprefix("present/")
            if path != name and path in data:
                stand_ins[name] = path
    for name, path in stand_ins.items():
        leaves[name] = _spread(path, leaves[name], np.shape(data[path]), masks)

    shaped = {stand_ins.get(name, name): leaf for name, leaf in leaves.items()}
    leading = _inferred(shaped, masks, data, labels) if spec is None else _from_spec(leaves, spec)
    floats = [_as_float32(name, leaves[name]) for name in names]
    columns = [x.reshape(*leading, math.prod(x.shape[len(leading) :])) for x in floats]
    is_on_device = any(isinstance(column, jax.Array) for column in columns)
    return (jnp if is_on_device else np).concatenate(columns, axis=-1)


def _as_float32(path: str, leaf: Any) -> Any:
    """Under `jit`, or spread over hosts, the values cannot be seen."""
    with np.errstate(over="ignore"):
        narrowed = leaf.astype(np.float32, copy=False)
    if leaf.dtype.itemsize < 4 or leaf.dtype == np.float32:
        return narrowed
    if isinstance(leaf, jax.core.Tracer) or not getattr(leaf, "is_fully_addressable", True):
        return narrowed
    value = rounded(*map(np.atleast_1d, jax.device_get((leaf, narrowed))))
    if value is not None:
        raise ValueError(
            f"Cannot flatten {path!r}: float32 would change its value {value}. Count from the "
            "episode's start with `derive`, or accept the rounding with "
            f"load(..., dtypes={{{path!r}: 'float32'}}) or `astype`."
        )
    return narrowed


def _labels(tree: Mapping[str, Any], flat: Mapping[str, Any]) -> set[str]:
    """The top-level keys that describe the data. A dataset's own of such a name mirror nothing."""
    labels = {"mask"}
    if any(path in flat for path in presence_of(tree)):
        labels |= {"present", "dataset_id"}
    goals = tree.get("steps_to")
    if isinstance(goals, Mapping) and any(name in tree for name in goals):
        labels.add("steps_to")
    return labels


def _spread(path: str, present: Any, shape: Shape, masks: Mapping[str, Any]) -> Any:
    """With a value for each of the leaf's. Without a mask, it may be a vector or not."""
    mask = masks.get(mask_key(path, masks) or "")
    steps = [shape[-1:], ()] if mask is None else [shape[mask.ndim :]]
    tried = [beside(present, shape, step) for step in steps]
    fits = {x.shape: x for x in tried if x is not None}
    if len(fits) != 1:
        raise ValueError(
            f"Cannot tell how 'present/{path}', of shape {present.shape}, lies in its leaf, of "
            f"shape {shape}. Keep the batch's masks, and keep `present` right in a transform."
        )
    return (jnp if isinstance(present, jax.Array) else np).broadcast_to(*fits.values(), shape)


def _numbers(path: str, flat: Mapping[str, Any]) -> Any:
    if path not in flat:
        raise no_match("paths", path, flat)
    leaf = flat[path] if isinstance(flat[path], jax.Array) else np.asarray(flat[path])
    if not is_numeric(leaf.dtype) or leaf.dtype.kind == "c":
        raise TypeError(f"Cannot flatten {path!r}: it holds {leaf.dtype}, not real numbers.")
    return leaf


def _from_spec(leaves: Mapping[str, Any], spec: Mapping[str, Any]) -> Shape:
    leading = set()
    for path, leaf in leaves.items():
        if not hasattr(spec[path], "shape"):
            raise TypeError(f"`paths` is a mapping but no spec: {path!r} has no shape in it.")
        step = tuple(spec[path].shape)
        split = max(leaf.ndim - len(step), 0)
        if leaf.shape[split:] != step:
            raise ValueError(f"{path!r} has shape {leaf.shape}, but its steps have {step}.")
        leading.add(leaf.shape[:split])
    if len(leading) > 1:
        raise _unlike(leaves)
    return leading.pop()


def _inferred(
    leaves: Mapping[str, Any], masks: Mapping[str, Any], data: Mapping[str, Any], labels: set[str]
) -> Shape:
    """The leading axes where no spec tells them.

    A shape `(B, 3, 3)` may be a rotation for each record, or a window of three vectors. A wrong
    guess would flatten without an error and mix up steps. Masks have exactly the leading axes, so
    they decide where there are any. Otherwise the axes that the leaves share are a guess, which
    `_settled` holds against the rest of the tree.
    """
    keys = [None if root(path) in labels - {"mask"} else mask_key(path, masks) for path in leaves]
    own = [masks.get(key or "") for key in keys]
    if all(mask is not None and leads(mask, leaf) for mask, leaf in zip(own, leaves.values())):
        return _common(np.shape(mask) for mask in own)  # type: ignore[arg-type]

    shapes = {leaf.shape for leaf in leaves.values()}
    common = _common(shapes)
    windows = [m for m, leaf in zip(own, leaves.values()) if m is not None and leads(m, leaf)]
    if windows and all(mask.ndim > 1 for mask in windows):
        return common[: windows[0].ndim - 1]  # The others come at t, with no time axis.
    tree = [x.shape for x in data.values() if hasattr(x, "shape")]
    if len(shapes) > 1 and not common and min(map(len, shapes)) > 1:
        raise _unlike(leaves)
    # One number for each step, such as rewards, if the whole tree starts with their shape.
    are_scalars = len(set(tree)) > 1 and _common(tree) == common
    guess = common if len(shapes) > 1 or are_scalars else common[:-1]
    leading = _settled(guess, shapes, tree, [m.shape for m in masks.values()])
    if leading is None:
        raise ValueError(
            f"Cannot tell whether the leading axes of { {p: x.shape for p, x in leaves.items()} } "
            f"are {guess} or fewer. Pass a spec as `paths`, which says what one step is: "
            "`episodes.select(paths).spec`."
        )
    return leading


def _settled(guess: Shape, own: set[Shape], tree: list[Shape], masks: list[Shape]) -> Shape | None:
    """The guess, unless its last axis is the rows of a matrix; `None` if nothing tells."""
    if not guess:
        return guess
    last, whole = len(guess) - 1, _common([*own, *tree, *masks])
    if len(whole) > last:
        # Masks would be there if the leaves were windows, so other leaves prove nothing then.
        shapes = own if masks and last else {*own, *tree}
        if not last:  # A batch may happen to be as long as its vectors, but seldom that short.
            return None if shapes in ({(3,), (3, 3)}, {(4,), (4, 4)}) else guess
        return None if _are_matrices(shapes, last) else guess
    are_matrices = _are_matrices(own, last)
    if not are_matrices and guess not in own:
        return guess  # Windows that have lost their masks.
    # Only a leaf with no room for a time axis shows that the records end there.
    is_shown = any(len(shape) <= len(guess) for shape in [*tree, *masks] if shape not in own)
    is_plausible = are_matrices or last > 0  # One stray number should not undo a batch.
    return whole if len(whole) == last and is_shown and is_plausible else None


def _are_matrices(shapes: Iterable[Shape], start: int) -> bool:
    """Whether from that axis on they are rotations or poses, or vectors beside square matrices."""
    steps = {shape[start:] for shape in shapes}
    vectors = {step for step in steps if len(step) == 1}
    matrices = {(3, 3), (3, 4), (4, 4), *(vector * 2 for vector in vectors)}
    return steps != vectors and steps - vectors <= matrices


def _common(shapes: Iterable[Shape]) -> Shape:
    alike = itertools.takewhile(lambda sizes: len(set(sizes)) == 1, zip(*shapes))
    return tuple(sizes[0] for sizes in alike)


def _unlike(leaves: Mapping[str, Any]) -> ValueError:
    shapes = {path: leaf.shape for path, leaf in leaves.items()}
    return ValueError(
        f"Cannot put {shapes} side by side: their leading axes differ. Give them the same steps; "
        "for the matrices of a single step, pass `episodes.select(paths).spec` as `paths`."
    )
