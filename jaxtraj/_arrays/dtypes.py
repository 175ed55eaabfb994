"""Which dtypes a leaf may have, and conversions that never change a value unnoticed."""

from collections.abc import Iterable

import numpy as np

from jaxtraj._arrays.array import TEXT
from jaxtraj._base.errors import FormatError

# From here on, float32 cannot tell neighbouring whole numbers apart.
_LARGE = 2**24


def is_numeric(dtype: np.dtype) -> bool:
    # bfloat16 and its kin have kind "V", like structs and opaque bytes.
    return dtype.kind in "biufc" or dtype.type.__module__ == "ml_dtypes"


def native(dtype: np.dtype) -> np.dtype:
    return dtype if dtype.isnative else dtype.newbyteorder("=")


def common_dtype(dtypes: Iterable[np.dtype]) -> np.dtype | None:
    """The native dtype that holds all of these exactly, if there is one."""
    distinct = {native(dtype) for dtype in dtypes}
    if len(distinct) == 1:
        return distinct.pop()
    if TEXT in distinct:
        return None
    try:
        common = np.result_type(*distinct)
    except TypeError:  # As for bfloat16 and float16.
        return None
    rounds = common.kind in "fc" and any(d.kind in "iu" and d.itemsize == 8 for d in distinct)
    return None if rounds else common


def misfit(values: np.ndarray, dtype: np.dtype) -> object | None:
    """A value that would wrap in the integer `dtype`, or `None` if all fit."""
    if dtype.kind not in "iu" or not values.size or np.can_cast(values.dtype, dtype):
        return None
    limits = np.iinfo(dtype)
    extremes = values.min().item(), values.max().item()
    return next((value for value in extremes if not limits.min <= value <= limits.max), None)


def rounded(values: np.ndarray, narrowed: np.ndarray) -> object | None:
    """A value of 2**24 or more in size that changed in `narrowed`, its copy as floats, or `None`.

    Below that, float32 errs by less than any sensor. Larger values are times and counters, whose
    meaning lies in their differences: in float32, Unix times are 128 seconds apart.
    """
    if narrowed.dtype.kind == "c":
        return rounded(values.real, narrowed.real) or rounded(values.imag, narrowed.imag)
    if not values.size or (float(narrowed.min()) > -_LARGE and float(narrowed.max()) < _LARGE):
        return None
    with np.errstate(all="ignore"):
        is_large = np.abs(values.astype(float)) >= _LARGE
        large, results = values[is_large], narrowed[is_large]
        has_changed = results.astype(values.dtype) != large
    if values.dtype.kind in "iu":  # Some CPUs cast back to the largest integer, and hide a change.
        has_changed |= results.astype(float) >= float(np.iinfo(values.dtype).max + 1)
    return next(iter(large[has_changed][:1].tolist()), None)


def convert(values: np.ndarray, out: np.ndarray) -> None:
    """Copies into `out`, as `astype` would, but never wrapping or overflowing."""
    problem = misfit(values, out.dtype)
    if problem is None:
        with np.errstate(over="ignore", invalid="ignore"):
            np.copyto(out, values, casting="unsafe")
        if out.dtype.kind not in "biu" and not (finite := np.isfinite(out)).all():
            problem = next(iter(values[~finite & np.isfinite(values)].tolist()), None)
    if problem is not None:
        raise FormatError(
            f"the value {problem} does not fit in {out.dtype}. Give `dtypes` a wider type."
        )


def as_text(values: np.ndarray) -> np.ndarray:
    """Strings or UTF-8 bytes as an object array of `str`."""
    text = np.empty(values.size, TEXT)
    text[:] = [
        value.decode(errors="replace") if isinstance(value, bytes) else str(value)
        for value in values.ravel().tolist()
    ]
    return text.reshape(values.shape)
