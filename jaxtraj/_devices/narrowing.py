"""The dtypes that JAX has for host arrays, and the values that would not survive them."""

from collections.abc import Collection, Sequence
from typing import Any

import jax
import numpy as np

from jaxtraj._arrays.dtypes import is_numeric, misfit, native, rounded
from jaxtraj._base.paths import reroot, root
from jaxtraj._base.segments import starts_of
from jaxtraj._episodes.selection import OBS_VIEWS
from jaxtraj._sampling.plan import SourcePlan

_SCANNED_BYTES = 4 << 20


def device_dtype(name: str, dtype: np.dtype) -> np.dtype:
    """The dtype that JAX gives such a leaf. Raises for one that it has none for."""
    if not is_numeric(dtype):
        kind = "text" if dtype.kind in "OUST" else f"of dtype {dtype}"
        raise TypeError(
            f"The leaf {name!r} is {kind}, which cannot go on a device. Leave it out with "
            "`select`, or turn it into numbers in a `transform`; for tasks, load 'task_id'."
        )
    return jax.dtypes.canonicalize_dtype(native(dtype))


def narrow_all(names: Sequence[str], leaves: Sequence[Any]) -> list[Any]:
    """`narrow` for the leaves of a batch."""
    try:
        return [narrow(name, leaf, names) for name, leaf in zip(names, leaves)]
    except ValueError as error:
        refusal = error
    # A goal repeats another leaf, under a name that `load` does not know. So blame that leaf.
    for name, leaf in zip(names, leaves):
        if f"steps_to/{root(name)}" not in names:
            narrow(name, leaf, names)
    raise refusal


def narrow(name: str, leaf: Any, others: Collection[str] = ()) -> Any:
    """The leaf with the dtype that JAX gives it. JAX would wrap and round without a word.

    The names of the `others` in its batch decide which remedy an error can offer.
    """
    if isinstance(leaf, jax.Array):
        return leaf
    array = np.asarray(leaf)
    dtype = device_dtype(name, array.dtype)
    if dtype == array.dtype:
        return array
    narrowed, lost = _cast(array, dtype)
    if lost is not None:
        raise ValueError(_refusal(name, lost, array.dtype, dtype, others))
    return narrowed


def records_at_risk(plan: SourcePlan) -> list[int]:
    """For each small leaf with a value that `narrow` refuses, the records around that step.

    Leaves that would have to be read from the dataset's files are passed over.
    """
    records: set[int] = set()
    lengths = plan.episodes.lengths
    for path, leaf in plan.leaves.items():
        column = leaf.column
        if column.is_streamed or not column.is_low_dim or not is_numeric(column.dtype):
            continue
        dtype = device_dtype(path, column.dtype)
        if dtype.itemsize == column.dtype.itemsize:
            continue
        rows, count = leaf.rows(lengths), _SCANNED_BYTES // max(1, column.row_bytes)
        for start in range(0, len(rows), count):
            values = column.take(rows[start : start + count])
            _, lost = _cast(values, dtype)
            if lost is not None:
                position = start + np.argwhere(values == lost)[0, 0]
                records.update(_records_around(plan, position))
                break
    return sorted(records)


def _records_around(plan: SourcePlan, position: int) -> list[int]:
    """The last record up to this step and the first from it, with the episodes end to end."""
    episode, t = plan.records.find(np.arange(len(plan)))
    positions = starts_of(plan.episodes.lengths)[episode] + t
    around = [positions.searchsorted(position, "right") - 1, positions.searchsorted(position)]
    return np.clip(around, 0, len(plan) - 1).tolist()


def _cast(array: np.ndarray, dtype: np.dtype) -> tuple[np.ndarray, object | None]:
    """The array in `dtype`, and a value that this loses, if there is one."""
    with np.errstate(over="ignore"):
        narrowed = array.astype(dtype)
    return narrowed, rounded(array, narrowed) if dtype.kind in "fc" else misfit(array, dtype)


def _refusal(
    name: str, value: Any, stored: np.dtype, dtype: np.dtype, others: Collection[str]
) -> str:
    holds, why = f"The leaf {name!r} holds {value}", f"in {dtype}, JAX's type for {stored}"
    always = "Leave it out with `exclude`, or set jax_enable_x64."
    with np.errstate(over="ignore"):
        result = np.array(value, stored).astype(dtype).item()
    if dtype.kind in "iu" or not np.isfinite(result):
        return (
            f"{holds}, which does not fit {why}. {always} Or bring it into range with `derive`: a "
            "timestamp, say, as seconds since the episode's first."
        )
    path, call = reroot(name, "obs") if root(name) in OBS_VIEWS else name, ""
    has_views = root(path) == "obs" and any(reroot(path, view) in others for view in OBS_VIEWS)
    if not has_views:  # For those, the function would have to give the terminal observation too.
        steps = "steps" + "".join(f"[{key!r}]" for key in path.split("/"))
        call = f": episodes.derive({path!r}, lambda steps, _: {steps} - {steps}[0], keys={path!r})"
    return (
        f"{holds}, which would become {result} {why}. {always} If it is a time, count from each "
        f"episode's start with `derive`{call}. To accept the rounding, load with "
        f"dtypes={{{path!r}: '{dtype}'}}, or cast your own array with `astype`."
    )
