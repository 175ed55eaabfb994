"""`features.json`: which fields an episode has, and how each is encoded."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from jaxtraj._arrays.array import TEXT
from jaxtraj._base.errors import FormatError, listing
from jaxtraj._base.loose_values import as_dict, as_int
from jaxtraj._base.paths import reroot, root
from jaxtraj._containers.tfrecord.features import Feature, Features
from jaxtraj._io.files import File
from jaxtraj._io.metadata import embedded_json, read_json

FEATURES_FILE = "features.json"
MAX_DEPTH = 32
MAX_META_VALUES = 4096

_MAX_AXES = 16
_INTEGERS = ("bool", *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)))
_FLOATS = ("bfloat16", "float16", "float32", "float64")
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
    *("language_instruction", "natural_language_instruction", "instruction"),
    *("multimodal_instruction", "task"),  # VIMA's `task` is only the family of its instruction.
    *("language_instruction_2", "language_instruction_3"),  # DROID's other annotators.
)


class EpisodeField(NamedTuple):
    """One of the episode's own. `is_list` if it has any number of rows rather than one."""

    feature: Feature
    is_list: bool


class _Declared(NamedTuple):
    """The arguments of a `Feature` that a node of the file gives."""

    key: str
    encoding: str
    dtype: np.dtype
    outer: tuple[int, ...]
    inner: tuple[int, ...]


class RLDSSchema:
    """The fields of a dataset.

    TFDS flattens an episode's tree into one list for each leaf, with all steps end to end. This
    is what it takes to undo that.

    Attributes:
        features: Every list that can be read.
        steps: By path in the episode tree; or the reason why it cannot be read.
        fields: The episode's own small fields, by their key in `meta`.
        unread_fields: The reason for each of its fields of a type that cannot be read.
        counters: The step features from which an episode's length can be had, best first.
        instructions: The features that may hold the task, best first.
        step_success: BC-Z's label of the whole episode, which every step repeats.
    """

    def __init__(self, file: File) -> None:
        self.file = file
        self.steps: dict[str, Feature | str] = {}
        self.fields: dict[str, EpisodeField] = {}
        self.unread_fields: dict[str, str] = {}
        self._features: list[Feature] = []
        fields = _children(read_json(file))
        steps, sequence = _content(fields.get("steps"))
        if steps != "sequence" or not _children(sequence.get("feature")):
            raise FormatError(
                f"this TFDS dataset is not RLDS: it has {listing(fields)}, but no "
                "sequence `steps`. Read it with TFDS, and see `jaxtraj.from_episodes`.",
                file=file.path,
            )
        for name, node, lengths in self._leaves(sequence["feature"], "", (), 0):
            self._add_step(name, node, lengths)
        for field in [name for name in fields if name != "steps"]:
            for name, node, lengths in self._leaves(fields[field], field, (), 0):
                self._add_field(name, node, lengths, fields)
        self.features = Features(self._features)

        readable = {p: f for p, f in self.steps.items() if isinstance(f, Feature) and f.per_row}
        order = sorted(
            readable,
            key=lambda p: (root(p) != "action", readable[p].is_large, readable[p].row_bytes),
        )
        self.counters = [readable[path] for path in order]
        own = {key: field.feature for key, field in self.fields.items()}
        tables = [(readable, ""), (readable, "obs/"), (own, "")]
        found = (table.get(prefix + name) for name in _INSTRUCTIONS for table, prefix in tables)
        self.instructions = [feature for feature in found if feature and _holds_text(feature)]
        label = readable.get("obs/episode_success")
        self.step_success = label if label and label.shape in ((), (1,)) else None

    def _add_step(self, name: str, node: Any, lengths: tuple[int, ...]) -> None:
        path = reroot(name, "obs") if root(name) == "observation" else name
        if path in self.steps:
            raise self._invalid(name, f"would be a second leaf {path!r}")
        declared = self._declared(f"steps/{name}", node, lengths, is_ragged=bool(lengths))
        if isinstance(declared, _Declared) and _is_variable(declared):
            declared = f"its shape {_shape_text(declared)} can differ from step to step"
        if isinstance(declared, str):
            self.steps[path] = f"{declared}, so it cannot be a leaf. Leave it out with `exclude`."
        else:
            self.steps[path] = self._add(declared)

    def _add_field(self, name: str, node: Any, lengths: tuple[int, ...], fields: Any) -> None:
        declared = self._declared(name, node, lengths, is_ragged=len(lengths) > 1)
        if isinstance(declared, str):
            self.unread_fields[name] = declared
            return
        is_list = declared.outer[:1] == (-1,)
        row = declared._replace(outer=declared.outer[is_list:])
        if _is_variable(row):
            self.unread_fields[name] = f"its shape {_shape_text(declared)} is ragged"
        elif row.dtype.kind == "c":
            self.unread_fields[name] = "its values are complex"
        elif row.encoding != "image" and 0 < math.prod(row.outer + row.inner) <= MAX_META_VALUES:
            key = name.removeprefix(_METADATA)
            if key in _TAKEN_META_KEYS or (key != name and key in fields):
                key = name if key != name else _METADATA + name
            self.fields[key] = EpisodeField(self._add(row), is_list)

    def _add(self, declared: _Declared) -> Feature:
        self._features.append(Feature(len(self._features), *declared, FEATURES_FILE))
        return self._features[-1]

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

    def _declared(
        self, key: str, node: Any, lengths: tuple[int, ...], is_ragged: bool
    ) -> _Declared | str:
        """How a leaf is stored; or the reason why it cannot be read."""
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
        return _Declared(key, encoding, stored, lengths, shape)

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
            f"the feature {name!r} {what}. Repair the file, or download it again.",
            file=self.file.path,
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


def _is_variable(declared: _Declared) -> bool:
    """An image's own size does not count, since its file tells it."""
    return -1 in declared.outer or (-1 in declared.inner and declared.encoding != "image")


def _shape_text(declared: _Declared) -> str:
    return str(declared.outer + declared.inner).replace("-1", "?")


def _holds_text(feature: Feature) -> bool:
    """Whether a row is one string, or its bytes padded with zeros, as in Language Table."""
    if feature.encoding == "text":
        return feature.shape in ((), (1,))
    is_codes = feature.encoding == "integers" and len(feature.shape) == 1
    return is_codes and feature.key == "steps/observation/instruction"
