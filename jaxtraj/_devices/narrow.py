"""Making a leaf fit for a device, where JAX would wrap integers without a word."""

from typing import Any

import jax
import numpy as np

from jaxtraj._columns.dtypes import is_numeric, misfit, native


def flatten_with_names(tree: Any) -> tuple[list[str], list[Any], Any]:
    keyed, structure = jax.tree.flatten_with_path(tree)
    names = [jax.tree_util.keystr(path, simple=True, separator="/") for path, _ in keyed]
    return names, [leaf for _, leaf in keyed], structure


def device_dtype(name: str, dtype: np.dtype) -> np.dtype:
    if not is_numeric(dtype):
        kind = "text" if dtype.kind in "OUST" else f"of dtype {dtype}"
        raise TypeError(
            f"The leaf {name!r} is {kind}, which cannot go on a device. Leave it out with "
            "`select`, or turn it into numbers in a `transform`; for tasks, load 'task_id'."
        )
    return jax.dtypes.canonicalize_dtype(native(dtype))


def narrow(name: str, leaf: Any) -> Any:
    """The leaf with the dtype that JAX gives it."""
    if isinstance(leaf, jax.Array):
        return leaf
    array = np.asarray(leaf)
    dtype = device_dtype(name, array.dtype)
    if dtype == array.dtype:
        return array
    if (value := misfit(array, dtype)) is not None:
        raise ValueError(
            f"The leaf {name!r} holds {value}, which does not fit in {dtype}, JAX's type for "
            f"{array.dtype}. Leave it out, subtract an offset first (such as the episode's first "
            "timestamp), or set jax_enable_x64."
        )
    return array.astype(dtype)
