"""`features.json`: which fields an episode has, and how each is encoded."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxtraj._base.errors import FormatError, listing
from jaxtraj._base.lazy import cached_property
from jaxtraj._base.loose_values import as_dict, as_int
from jaxtraj._base.paths import reroot, root
from jaxtraj._columns.column import TEXT
from jaxtraj._containers.tfrecord.wire import FLOATS, INTEGERS, STRINGS
from jaxtraj._io.locations import Location
from jaxtraj._io.metadata import embedded_json, read_json

MAX_DEPTH = 32
MAX_META_VALUES = 4096

_MAX_AXES = 16
_INTEGERS = ("bool", *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)))
_FLOATS = ("bfloat16", "float16", "float32", "float64")
_KINDS = {"floats": FLOATS, "integers": INTEGERS}
# The classes of TFDS before 4.5, and the fields that have taken their place.
_OLD_CLASSES = {
    "FeaturesDict": "featuresDict",
    "Dataset": "sequence",
    "Sequence": "sequence",
    "Tensor": "tensor",
    "Scalar": "tensor",
    "Image": "image",
    "Text": "text",
    "ClassLabel": "classLabel",
    "BBoxFeature": "boundingBox",
}
_METADATA = "episode_metadata/"
_TAKEN_META_KEYS = ("id", "name", "file", "length", "splits")
_INSTRUCTIONS = (
    *("language_instruction", "natural_language_instruction", "instruction", "task"),
    *("language_instruction_2", "language_instruction_3"),  # DROID's other annotators.
)


@dataclasses.dataclass(frozen=True, eq=False)
class Feature:
    """One list in each record, made of rows: the steps, or the values of an episode's field.

    Attributes:
        number: Its place in `Schema.features`.
        key: In the record.
        encoding: `"floats"` or `"integers"`; or, for a list of strings, `"text"`, `"bytes"`,
            `"zlib"` or `"image"`.
        outer: The axes of a row over which there is one string each.
        inner: The other axes.
        is_list: For an episode's field, that it has any number of rows rather than one.
    """

    number: int
    key: str
    encoding: str
    dtype: np.dtype
    outer: tuple[int, ...]
    inner: tuple[int, ...]
    is_list: bool = False

    @cached_property
    def kind(self) -> int:
        return _KINDS.get(self.encoding, STRINGS)

    @cached_property
    def shape(self) -> tuple[int, ...]:
        return *self.outer, *self.inner

    @cached_property
    def per_row(self) -> int:
        """The strings or numbers in a row."""
        return math.prod(self.outer if self.kind == STRINGS else self.shape)

    @cached_property
    def row_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class Schema:
    """The fields of a dataset.

    Attributes:
        features: Every one that can be read.
        steps: By path in the episode tree; or the reason why it cannot be read.
        meta: The episode's own small fields, by their key in `meta`.
        counters: The step features from which an episode's length can be had, best first.
        instructions: The features that may hold the task, best first.
    """

    def __init__(self, path: str) -> None:
        self.path = path
        self.features: list[Feature] = []
        self.steps: dict[str, Feature | str] = {}
        self.meta: dict[str, Feature] = {}
        fields = _children(read_json(Location(path).file()))
        steps, sequence = _content(fields.get("steps"))
        if steps != "sequence" or not _children(sequence.get("feature")):
            raise FormatError(
                f"this TFDS dataset is not RLDS: it has {listing(fields)}, but no "
                "sequence `steps`. Read it with TFDS, and see `jaxtraj.from_episodes`.",
                file=path,
            )
        for name, node, lengths in self._leaves(sequence["feature"], "", (), 0):
            self._add_step(name, node, lengths)
        for field in [name for name in fields if name != "steps"]:
            for name, node, lengths in self._leaves(fields[field], field, (), 0):
                self._add_meta(name, node, lengths, fields)

        readable = {p: f for p, f in self.steps.items() if isinstance(f, Feature) and f.per_row}
        order = sorted(readable, key=lambda p: (root(p) != "action", readable[p].row_bytes))
        self.counters = [readable[path] for path in order]
        places = [(readable, ""), (readable, "obs/"), (self.meta, "")]
        found = (table.get(prefix + name) for name in _INSTRUCTIONS for table, prefix in places)
        self.instructions = [feature for feature in found if feature and _spells_text(feature)]
        self.by_key = {f.key.encode(errors="replace"): f for f in self.features}

    def _add_step(self, name: str, node: Any, lengths: tuple[int, ...]) -> None:
        path = reroot(name, "obs") if root(name) == "observation" else name
        if path in self.steps:
            raise self._invalid(name, f"would be a second leaf {path!r}")
        feature = self._feature(f"steps/{name}", node, lengths, is_ragged=bool(lengths))
        if isinstance(feature, Feature) and -1 in feature.shape:
            shape = str(feature.shape).replace("-1", "?")
            feature = f"its shape {shape} can differ from step to step"
        if isinstance(feature, str):
            self.steps[path] = f"{feature}, so it cannot be a leaf. Leave it out with `exclude`."
        else:
            self.steps[path] = feature
            self.features.append(feature)

    def _add_meta(self, name: str, node: Any, lengths: tuple[int, ...], fields: Any) -> None:
        feature = self._feature(name, node, lengths, is_ragged=len(lengths) > 1)
        if isinstance(feature, str) or feature.encoding == "image":
            return
        if feature.outer[:1] == (-1,):
            feature = dataclasses.replace(feature, outer=feature.outer[1:], is_list=True)
        if all(side > 0 for side in feature.shape) and math.prod(feature.shape) <= MAX_META_VALUES:
            key = name.removeprefix(_METADATA)
            if key in _TAKEN_META_KEYS or (key != name and key in fields):
                key = name if key != name else _METADATA + name
            self.meta[key] = feature
            self.features.append(feature)

    def _leaves(
        self, node: Any, name: str, lengths: tuple[int, ...], depth: int
    ) -> Iterator[tuple[str, Any, tuple[int, ...]]]:
        """Each leaf under a node, with the lengths of the sequences around it."""
        if depth > MAX_DEPTH:
            raise self._invalid(name, f"nests over {MAX_DEPTH} levels deep")
        kind, content = _content(node)
        if kind == "featuresDict":
            for key, child in _children(node).items():
                yield from self._leaves(child, f"{name}/{key}".strip("/"), lengths, depth + 1)
        elif kind == "sequence":
            length = max(-1, as_int(content.get("length")) or -1)
            yield from self._leaves(content.get("feature"), name, (*lengths, length), depth + 1)
        else:
            yield name, node, lengths

    def _feature(
        self, key: str, node: Any, lengths: tuple[int, ...], is_ragged: bool
    ) -> Feature | str:
        kind, content = _content(node)
        implied = {"text": "string", "classLabel": "int64", "boundingBox": "float32"}
        if kind not in ("tensor", "image", *implied):
            label = as_dict(node).get("pythonClassName") or as_dict(node).get("type")
            return f"its feature type {label!r} is not a tensor, an image or text"
        dtype = implied.get(kind) or content.get("dtype")
        shape = (4,) if kind == "boundingBox" else self._shape(key, content.get("shape"))
        encoding = "image" if kind == "image" else str(content.get("encoding") or "none").lower()
        if encoding == "none":
            encoding = "text" if dtype == "string" else "floats" if dtype in _FLOATS else "integers"
            lengths, shape = (*lengths, *shape), ()
        raw = (*_INTEGERS, *_FLOATS, "complex64", "complex128")
        known = {"text": ["string"], "floats": _FLOATS, "integers": _INTEGERS}
        known |= {"bytes": raw, "zlib": raw, "image": ("uint8", "uint16", "float32")}
        if dtype not in known.get(encoding, ()):
            return f"its type {dtype!r} with the encoding {encoding!r} is unknown"
        is_float_image = encoding == "image" and dtype == "float32"
        if encoding == "image" and (len(shape) != 3 or (is_float_image and shape[2] != 1)):
            raise self._invalid(key, f"is a {dtype} image of shape {shape}")
        if len(lengths) + len(shape) > _MAX_AXES:
            raise self._invalid(key, f"has over {_MAX_AXES} axes")
        key += "/ragged_flat_values" * is_ragged
        stored = TEXT if dtype == "string" else np.dtype(str(dtype))
        return Feature(len(self.features), key, encoding, stored, lengths, shape)

    def _shape(self, key: str, value: Any) -> tuple[int, ...]:
        sides = value if isinstance(value, list) else as_dict(value).get("dimensions", [])
        if isinstance(sides, list):
            shape = [-1 if side is None else as_int(side) for side in sides]
            valid = tuple(side for side in shape if side is not None and -1 <= side < 2**31)
            if len(valid) == len(sides):
                return valid
        raise self._invalid(key, f"has the shape {sides!r}")

    def _invalid(self, name: str, what: str) -> FormatError:
        return FormatError(
            f"the feature {name!r} {what}. Repair the file, or download it again.", file=self.path
        )


def _content(node: Any) -> tuple[str | None, dict[str, Any]]:
    """Which kind of feature a node is, and its settings."""
    node = as_dict(node)
    if "type" not in node:
        kind = next((kind for kind in _OLD_CLASSES.values() if kind in node), None)
        return kind, as_dict(node.get(kind or ""))
    kind = _OLD_CLASSES.get(str(node["type"]).rpartition(".")[2])
    content = embedded_json(node.get("content")) or as_dict(node.get("content"))
    is_bare = kind == "featuresDict" and not node.get("proto_cls")
    return kind, {"features": content} if is_bare else content


def _children(node: Any) -> dict[str, Any]:
    kind, content = _content(node)
    return as_dict(content.get("features")) if kind == "featuresDict" else {}


def _spells_text(feature: Feature) -> bool:
    """Whether a row is one string, or its bytes padded with zeros, as in Language Table."""
    if feature.encoding == "text":
        return feature.shape in ((), (1,))
    is_codes = feature.encoding == "integers" and len(feature.shape) == 1
    return is_codes and feature.key == "steps/observation/instruction"
