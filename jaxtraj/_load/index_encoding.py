"""Metadata and stored arrays as JSON and raw numbers, and back. Nothing here can run code.

Plain scalars stand for themselves. Any other value is a JSON list that begins with a tag. The only
objects that can be made are the library's own `storable` ones, through their constructors.
"""

import itertools
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from jaxtraj._arrays.resize import Size
from jaxtraj._base.errors import CacheError
from jaxtraj._base.storable import CLASSES, NAMES, arguments
from jaxtraj._episodes.meta import JSON_FORMS, numpy_time
from jaxtraj._io.files import File

_SCALARS = {type(None), bool, int, float, str}
_AS_TEXT: dict[type, tuple[Callable[[Any], Any], Callable[[Any], Any]]] = {
    **JSON_FORMS,
    range: (lambda numbers: [numbers.start, numbers.stop, numbers.step], lambda ends: range(*ends)),
    Size: (list, lambda fields: Size(*fields)),
}
_FROM_TEXT = {kind.__name__: ways[1] for kind, ways in _AS_TEXT.items()}


class IndexEncoder:
    """Collects the arrays' bytes in `blob`, and each storable once, as a line of `objects`."""

    def __init__(self, files: Iterable[File] = ()) -> None:
        self.blob = bytearray()
        self.objects: list[bytes] = []
        self.files = {file: number for number, file in enumerate(files)}
        self._numbers: dict[int, tuple[int, Any]] = {}

    def encode(self, value: Any) -> Any:
        if type(value) in _SCALARS:
            return value
        if isinstance(value, File):
            return ["file", self.files.setdefault(value, len(self.files))]
        if type(value) in NAMES:
            return ["object", self.number_of(value)]
        if isinstance(value, np.ndarray) and not value.dtype.hasobject:
            self.blob += bytes(-len(self.blob) % 16)
            start = len(self.blob)
            self.blob += value.tobytes()
            return ["array", dtype_name(value.dtype), value.shape, start]
        if isinstance(value, np.ndarray):
            return ["texts", value.shape, self.encode(value.ravel().tolist())]
        if isinstance(value, np.dtype):
            return ["dtype", dtype_name(value)]
        if (time := numpy_time(value)) is not None:
            return ["time64", time.dtype.name, int(time.astype(np.int64))]
        if isinstance(value, np.generic):
            return self.encode(value.item())
        for kind, (to_text, _) in _AS_TEXT.items():
            if isinstance(value, kind):
                return [kind.__name__, to_text(value)]
        if isinstance(value, Mapping):
            return ["dict", self.encode(list(value)), self.encode(list(value.values()))]
        if isinstance(value, list | tuple):
            tag = "list" if isinstance(value, list) else "tuple"
            if set(map(type, value)) <= _SCALARS:
                return [tag, value, "plain"]
            return [tag, [self.encode(item) for item in value]]
        raise CacheError(
            f"An index cannot hold the value {value!r:.80}, of type {type(value).__name__}. "
            "Load this dataset without `index`."
        )

    def number_of(self, value: Any) -> int:
        if id(value) not in self._numbers:
            line = [NAMES[type(value)], *map(self.encode, arguments(value))]
            self._numbers[id(value)] = len(self.objects), value  # Kept, so that its id is its own.
            self.objects.append(json.dumps(line, separators=(",", ":")).encode())
        return self._numbers[id(value)][0]

    def encode_table(self, rows: Sequence[Mapping[str, Any]]) -> list[Any]:
        """Many mappings with mostly the same keys, by column, which is far quicker to read."""
        runs = (list(run) for _, run in itertools.groupby(rows, tuple))
        return [{key: self._column([row[key] for row in run]) for key in run[0]} for run in runs]

    def _column(self, values: list[Any]) -> list[Any]:
        kinds = set(map(type, values))
        items = itertools.chain.from_iterable(values) if kinds == {tuple} else values
        if set(map(type, items)) <= {str, type(None)}:  # These repeat, and can be shared.
            distinct = {value: number for number, value in enumerate(dict.fromkeys(values))}
            numbers = np.array([distinct[value] for value in values], np.int32)
            return ["coded", self.encode(list(distinct)), self.encode(numbers)]
        return self.encode(values)


class IndexDecoder:
    """The inverse. An object is made when it is first asked for."""

    def __init__(self, blob: np.ndarray, objects: Sequence[bytes] = ()) -> None:
        self.files: Sequence[File] = ()
        self._blob = blob
        self._lines = objects
        self._objects: dict[int, Any] = {}

    def decode(self, value: Any) -> Any:
        if not isinstance(value, list):
            return value
        match value:
            case ["list" | "tuple" as tag, items, *is_plain]:
                items = items if is_plain else [self.decode(item) for item in items]
                return items if tag == "list" else tuple(items)
            case ["file", number]:
                return self.files[number]
            case ["object", number]:
                return self.object(number)
            case ["time64", name, ticks]:
                return np.int64(ticks).astype(name)
            case ["dtype", name]:
                return np.dtype(name)
            case ["array", name, shape, start]:
                # A copy, or it would keep the whole blob alive.
                dtype = np.dtype(name)
                nbytes = int(np.prod(shape, dtype=np.int64)) * dtype.itemsize
                return self._blob[start : start + nbytes].view(dtype).reshape(shape).copy()
            case ["texts", shape, items]:
                return np.array(self.decode(items), object).reshape(shape)
            case ["dict", keys, values]:
                return dict(zip(self.decode(keys), self.decode(values)))
            case ["coded", distinct, numbers]:
                return list(map(self.decode(distinct).__getitem__, self.decode(numbers).tolist()))
        return _FROM_TEXT[value[0]](value[1])

    def object(self, number: int) -> Any:
        if number not in self._objects:
            name, *fields = json.loads(self._lines[number])
            self._objects.setdefault(number, CLASSES[name](*map(self.decode, fields)))
        return self._objects[number]

    def decode_table(self, runs: list[Any]) -> list[dict[str, list[Any]]]:
        """The columns of each run of rows that have the same keys."""
        return [{key: self.decode(column) for key, column in run.items()} for run in runs]


class LazyObjects(Sequence[Any]):
    """Some of a decoder's objects, so that those of 100,000 episodes need not be made at load."""

    def __init__(self, decoder: IndexDecoder, numbers: list[int]) -> None:
        self._decoder, self._numbers = decoder, numbers

    def __len__(self) -> int:
        return len(self._numbers)

    def __getitem__(self, index: Any) -> Any:
        return self._decoder.object(self._numbers[index])


def dtype_name(dtype: np.dtype) -> str:
    """With the byte order. bfloat16 and its kin have only their name."""
    return dtype.name if dtype.type.__module__ == "ml_dtypes" else dtype.str
