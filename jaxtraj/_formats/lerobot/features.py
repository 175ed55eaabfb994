"""The features that `meta/info.json` declares, and their paths in the episode tree."""

import dataclasses
import math
import re
from typing import Any

import numpy as np

from jaxtraj._base.errors import FormatError, Unsupported
from jaxtraj._base.lazy import cached_property
from jaxtraj._base.loose_values import as_bool, as_dict, as_int
from jaxtraj._columns.column import LARGE_ROW_BYTES
from jaxtraj._columns.stored import Unreadable
from jaxtraj._containers.video.arrays import DEPTH_FORMAT, is_deep_grey
from jaxtraj._formats.lerobot.layout import Layout, as_number

MAX_FEATURES = 10_000
MAX_DEPTH = 32
_RENAMES = {"next.reward": "reward", "next.done": "done", "next.success": "success"}
# What LeRobot assumes where a depth video does not say; in metres.
_DEPTH_DEFAULTS = {"depth_min": 0.01, "depth_max": 10.0, "shift": 3.5}
_DEPTH_CODES = 4096


@dataclasses.dataclass(eq=False)
class Feature:
    """One key of the dataset.

    Attributes:
        kind: `"video"`, `"image"`, or `"values"` for numbers and text.
        shape: As declared, which the data overrules.
        details: The encoder's settings, without their prefix `video.`.
        refusal: Why it cannot be given.
    """

    name: str
    path: str
    kind: str
    shape: tuple[int, ...]
    is_large: bool
    details: dict[str, Any]
    refusal: Unreadable | None = None

    @property
    def frame_shape(self) -> tuple[int, ...] | None:
        """Channels last; early writers declare them first."""
        if len(self.shape) != 3 or min(self.shape) < 1:
            return None
        is_first = self.shape[0] <= 4 < self.shape[2]
        return (*self.shape[1:], self.shape[0]) if is_first else self.shape

    @cached_property
    def depths(self) -> np.ndarray | None:
        """For a depth video, the millimetres that each code stands for."""
        pixel_format = str(self.details.get("pix_fmt", DEPTH_FORMAT))
        if not as_bool(self.details.get("is_depth_map")):
            if "pix_fmt" in self.details and is_deep_grey(pixel_format):
                raise _unknown_depth(f"its pixel format is {pixel_format!r}, but it is not marked")
            return None
        if pixel_format != DEPTH_FORMAT:
            raise _unknown_depth(f"its pixel format is {pixel_format!r}, not {DEPTH_FORMAT!r}")
        given = {key: self.details.get(key, usual) for key, usual in _DEPTH_DEFAULTS.items()}
        near, far, shift = (as_number(value) for value in given.values())
        is_log = as_bool(self.details.get("use_log", True))
        if near is None or far is None or shift is None or is_log is None:
            raise _unknown_depth(f"its settings are {given}")
        if not 0 <= near < far <= 65.535 or (is_log and not 0 < near + shift < 1e6):
            raise _unknown_depth(f"its settings, {given}, do not fit 16-bit millimetres")
        if is_log:
            metres = np.geomspace(near + shift, far + shift, _DEPTH_CODES) - shift
        else:
            metres = np.linspace(near, far, _DEPTH_CODES)
        return np.rint(metres * 1000).astype(np.uint16)


def list_features(layout: Layout) -> list[Feature]:
    declared = as_dict(layout.info["features"])
    if not 0 < len(declared) <= MAX_FEATURES:
        raise FormatError(
            f"`features` must be an object of 1 to {MAX_FEATURES} members. "
            "Repair the file, or download it again.",
            file=layout.info_path,
        )
    features: dict[str, Feature] = {}
    for name, declaration in declared.items():
        feature = _feature(name, as_dict(declaration), layout)
        if feature.kind == "video":
            layout.require_template("video_path", name)
        if (first := features.setdefault(feature.path, feature)) is not feature:
            first.refusal = FormatError(
                f"the features {first.name!r} and {name!r} would both have this path. Leave it "
                "out with `exclude`, or remove one of them from `meta/info.json`."
            )
    return list(features.values())


def _feature(name: str, declared: dict[str, Any], layout: Layout) -> Feature:
    parts = re.split(r"[./]", _RENAMES.get(name, name))
    if not all(parts) or len(parts) > MAX_DEPTH:
        raise FormatError(
            f"the feature {name[:200]!r} has an empty part between its dots, "
            f"or over {MAX_DEPTH} parts. Rename it, or remove it from this file.",
            file=layout.info_path,
        )
    if parts[0] == "observation":
        parts[0] = "obs"
    dtype, sizes = str(declared.get("dtype")), declared.get("shape")
    shape = (
        tuple(as_int(size) or 0 for size in sizes[:MAX_DEPTH]) if isinstance(sizes, list) else ()
    )
    settings = as_dict(declared.get("video_info")) | as_dict(declared.get("info"))
    details = {key.removeprefix("video."): value for key, value in settings.items()}
    # The mark has two spellings, and either one counts.
    if any(as_bool(settings.get(key)) for key in ("is_depth_map", "video.is_depth_map")):
        details["is_depth_map"] = True
    number = re.fullmatch(r"(?:u?int|float)(8|16|32|64)|bool", dtype)
    itemsize = int(number[1]) // 8 if number and number[1] else 1
    kind = dtype if dtype in ("video", "image") else "values"
    is_large = math.prod(shape) * itemsize >= LARGE_ROW_BYTES
    feature = Feature(name, "/".join(parts), kind, shape, is_large, details)
    if dtype in ("language", "audio"):
        feature.refusal = Unsupported(f"features of type {dtype!r} are not read.")
    return feature


def _unknown_depth(cause: str) -> FormatError:
    return FormatError(
        f"this is a depth video of an unknown scale: {cause}. Reading it as RGB would give wrong "
        "values. Leave the key out with `exclude`."
    )
