"""Short digests that are the same on every machine."""

import hashlib
import json
from typing import Any

import numpy as np


def digest(*parts: Any) -> str:
    """32 hex digits for JSON-like values and integer arrays."""
    return hashlib.sha256(json.dumps(parts, default=_encode).encode()).hexdigest()[:32]


def _encode(value: Any) -> str:
    if isinstance(value, np.ndarray):
        return hashlib.sha256(value.astype("<i8").tobytes()).hexdigest()
    raise TypeError(f"{value!r} has no stable digest.")
