"""A zarr array's layout, and the decoding of its chunks with codecs that cannot run code.

zarr interprets the metadata, once for each array. The chunks go straight to its codec library,
numcodecs: zarr's own reading passes every chunk through one event loop, which costs many times
the decoding, and silently fills in for the chunks that it lacks.
"""

import bz2
import functools
import importlib
import itertools
import lzma
import math
import re
import warnings
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from jaxtraj._arrays.array import TEXT
from jaxtraj._arrays.dtypes import as_text
from jaxtraj._arrays.image_codec import decode_png
from jaxtraj._base.errors import FormatError, Unsupported, require
from jaxtraj._base.lazy import cached_property
from jaxtraj._base.storable import storable
from jaxtraj._io.files import bytes_of

Shape = tuple[int, ...]
Settings = dict[str, Any]
# Gives so many bytes from an offset.
ReadRange = Callable[[int, int], Any]
# Turns a chunk's bytes into its values. It may use the second argument, a C-contiguous array of
# the chunk's shape and dtype, as their memory.
_Decompress = Callable[[Any, np.ndarray | None], np.ndarray]

_IMAGE_PREFIX = "imagecodecs_"
# Not JPEG, for which imagecodecs makes up the pixels of a chunk that is cut off.
_IMAGE_CODECS = {_IMAGE_PREFIX + name for name in ("jpegxl", "jpeg2k", "png")}
# These are run without numcodecs, which would let them expand without limit.
_STREAMS: dict[str, Callable[[Settings], Any]] = {
    "zlib": lambda settings: zlib.decompressobj(),
    "gzip": lambda settings: zlib.decompressobj(zlib.MAX_WBITS | 16),
    "bz2": lambda settings: bz2.BZ2Decompressor(),
    "lzma": lambda settings: (
        lzma.LZMADecompressor(lzma.FORMAT_RAW, filters=settings["filters"])
        if settings.get("format") == lzma.FORMAT_RAW
        else lzma.LZMADecompressor()
    ),
}
_SAFE_CODECS = {
    *(*_STREAMS, "blosc", "zstd", "lz4"),
    *("astype", "delta", "fixedscaleoffset", "quantize", "bitround", "shuffle", "packbits"),
    *("crc32", "crc32c", "adler32", "fletcher32", "jenkins_lookup3"),
    *("bytes", "transpose", "sharding_indexed", "vlen-utf8"),
}
_DTYPE_SETTINGS = ("dtype", "astype", "encode_dtype", "decode_dtype")
# Numbers and text, as formats 2 and 3 name them.
_LEAF_TYPES = re.compile(
    r"[<>|=]?[biufcSU]\d+|bool|(u?int|float|complex)\d+"
    r"|string|fixed_length_utf32|null_terminated_bytes"
)
# Between codecs, a chunk may be held in a wider type than its own.
_MAX_WIDENING = 16
_MAX_TEXT_BYTES = 256 << 20
_NOT_IN_SHARD = 2**64 - 1


@storable("zarr_codec", slots=False)
class ChunkCodec:
    """How the chunks of one array are named and decoded. All of the array's readers share it.

    Attributes:
        shape: Of the whole array.
        blob_shape: What is stored under one key: a chunk, or a shard of them.
        chunk: The least that can be decoded.
        sharding: Set if a blob holds chunks that can be read one by one.
        dtype: Of the decoded values; `TEXT` for strings.
        fill_value: What a chunk that was never written stands for.
        blob_bytes: The size of a blob's values.
        max_stored_bytes: More than any sound blob has.
    """

    metadata: dict[str, Any]

    def __post_init__(self) -> None:
        """Raises `ImportError` if a codec's package is missing."""
        zarr = require("zarr", "zarr", "Reading zarr arrays")
        self.metadata = self.metadata | {"attributes": {}}
        try:
            _require_safe(list(_all_codecs(self.metadata)))
            self._interpret(zarr)
        except (FormatError, ImportError, MemoryError):
            raise
        except Exception as error:  # zarr raises all kinds on metadata that it does not expect.
            raise FormatError(
                f"zarr cannot interpret its metadata ({error}). Download the dataset again, or "
                "leave the key out with `exclude`."
            ) from error

    def _interpret(self, zarr: Any) -> None:
        metadata, is_v3 = dict(self.metadata), self.metadata.get("zarr_format") == 3
        has_strings = any(codec["id"] == "vlen-utf8" for codec in _all_codecs(metadata))
        if not is_v3:
            # zarr needs neither the codecs nor an object type to tell the layout.
            metadata |= {"compressor": None, "filters": None}
            if has_strings:
                metadata |= {"dtype": "<U1", "fill_value": None}
        declared = metadata["data_type" if is_v3 else "dtype"]
        name = declared.get("name") if isinstance(declared, dict) else declared
        if not _LEAF_TYPES.fullmatch(str(name)):
            raise Unsupported(f"its type {name} is neither numbers nor text. Save it as either.")
        with warnings.catch_warnings(action="ignore"):  # On what other readers may lack.
            path = zarr.storage.StorePath(zarr.storage.MemoryStore())
            array = zarr.Array.from_dict(path, metadata)
            completed = array.metadata.to_dict()

        self.shape: Shape = array.shape
        self.blob_shape: Shape = array.shards or array.chunks
        if len(self.blob_shape) != len(self.shape) or not all(self.blob_shape):
            raise FormatError(f"its chunks {self.blob_shape} do not fit its shape {self.shape}.")
        stored = TEXT if has_strings else array.dtype
        self.dtype: np.dtype = TEXT if stored.kind in "OSU" else stored
        self.key_of: Callable[[Shape], str] = array.metadata.encode_chunk_key
        self.blob_bytes = math.prod(self.blob_shape) * stored.itemsize
        limit = _MAX_TEXT_BYTES if has_strings else _MAX_WIDENING * self.blob_bytes + (1 << 20)
        self.max_stored_bytes = limit
        fill = self.metadata.get("fill_value") if has_strings else array.fill_value
        if self.dtype == TEXT:
            self.fill_value = as_text(np.array(fill if isinstance(fill, str | bytes) else ""))
        else:
            self.fill_value = np.array(0 if fill is None else fill, stored)

        self.chunk, self.sharding = self.blob_shape, None
        if not is_v3:
            codecs = list(_all_codecs(self.metadata))
            self._decode = _serialized(codecs, self.chunk, stored, array.order, limit)
            return
        codecs = _settings(completed["codecs"])
        if [codec["id"] for codec in codecs] == ["sharding_indexed"]:
            self.sharding = Sharding(codecs[0], self.blob_shape, stored, self.fill_value, limit)
            self.chunk, self._decode = self.sharding.chunk, self.sharding.decode_chunk
        else:
            self._decode = _pipeline(codecs, self.chunk, stored, self.fill_value, limit)

    @cached_property
    def blobs_across(self) -> list[Shape]:
        """The position of each blob among those that hold the same rows, in C order."""
        return list(grid(self.shape[1:], self.blob_shape[1:]))

    def decode(self, data: Any, out: np.ndarray | None = None) -> np.ndarray:
        """One chunk's values. They may, but need not, be put in `out`, which would fit them."""
        if self.dtype == TEXT:
            return as_text(_as_damage(self._decode, data, None))
        return _as_damage(self._decode, data, out)


class Sharding:
    """How a shard holds its chunks: end to end, with an index of their offsets and lengths."""

    def __init__(
        self, settings: Settings, shape: Shape, dtype: np.dtype, fill: np.ndarray, limit: int
    ) -> None:
        self.chunk: Shape = tuple(settings["chunk_shape"])
        self._shape, self._dtype, self._fill = shape, dtype, fill
        self.decode_chunk = _pipeline(_settings(settings["codecs"]), self.chunk, dtype, fill, limit)
        index_shape = (*(size // side for size, side in zip(shape, self.chunk, strict=True)), 2)
        index_codecs = _settings(settings["index_codecs"])
        checksums = sum(codec["id"] not in ("bytes", "transpose") for codec in index_codecs)
        self._index_bytes = 8 * math.prod(index_shape) + 4 * checksums
        self._index_is_first = settings.get("index_location") == "start"
        self._decode_index = _pipeline(index_codecs, index_shape, np.dtype("u8"), fill, limit)

    def read_index(self, read: ReadRange, size: int) -> np.ndarray:
        """Each chunk's offset and length. The length is 0 where the writer left a chunk out."""
        if size >= self._index_bytes:
            data = read(0 if self._index_is_first else size - self._index_bytes, self._index_bytes)
            index = _as_damage(self._decode_index, data, None)
            is_stored = (index != _NOT_IN_SHARD).any(axis=-1, keepdims=True)
            stored = index[is_stored[..., 0]]
            if (
                (stored <= size).all()
                and (stored.sum(axis=-1) <= size).all()
                and stored[:, 1].all()
            ):
                return np.where(is_stored, index, 0).astype(np.int64)
        raise FormatError(f"its index does not fit its {size} bytes. {_DAMAGED}")

    def decode_whole(self, data: Any, out: np.ndarray | None) -> np.ndarray:
        """For a shard inside other codecs, whose chunks cannot be reached one by one."""
        data, values = memoryview(_flat(data)), np.empty(self._shape, self._dtype)
        index = self.read_index(lambda offset, count: data[offset : offset + count], len(data))
        for position in grid(self._shape, self.chunk):
            offset, count = index[position].tolist()
            chunk = self.decode_chunk(data[offset : offset + count], None) if count else self._fill
            values[region(position, self.chunk)] = chunk
        return values


def grid(shape: Sequence[int], chunk: Sequence[int]) -> Iterator[Shape]:
    """The position of each chunk that the shape reaches into, counted in chunks."""
    return itertools.product(*(range(-(-size // side)) for size, side in zip(shape, chunk)))


def region(position: Shape, chunk: Sequence[int]) -> tuple[slice, ...]:
    return tuple(slice(at * side, (at + 1) * side) for at, side in zip(position, chunk))


_DAMAGED = (
    "It is damaged or cut off. Download it again, or leave its episodes out with on_error='skip'."
)


def _as_damage(decode: _Decompress, data: Any, out: np.ndarray | None) -> np.ndarray:
    """No file is read in here, so no fault of the storage can pass for damage."""
    try:
        return decode(data, out)
    except (FormatError, ImportError, MemoryError):
        raise
    except Exception as error:  # Each codec has errors of its own.
        raise FormatError(
            f"it does not decode ({error}); it begins with {bytes(data[:16])!r}. {_DAMAGED}"
        ) from error


def _settings(codecs: Sequence[dict[str, Any]]) -> list[Settings]:
    """Codecs of format 3 as numcodecs and format 2 write them."""
    return [
        codec.get("configuration", {}) | {"id": codec["name"].removeprefix("numcodecs.")}
        for codec in codecs
    ]


def _all_codecs(metadata: dict[str, Any]) -> Iterator[Settings]:
    """In the order in which they were applied, with those inside shards."""
    if metadata.get("zarr_format") == 2:
        yield from filter(None, [*(metadata.get("filters") or ()), metadata.get("compressor")])
        return
    for codec in _settings([*metadata.get("codecs", ()), *metadata.get("index_codecs", ())]):
        yield codec
        yield from _all_codecs(codec)


def _require_safe(codecs: list[Settings]) -> None:
    for settings in codecs:
        if (name := settings["id"]) in _IMAGE_CODECS:
            try:
                importlib.import_module("imagecodecs")
            except ImportError as error:
                raise ImportError(
                    f"its chunks are {name!r}, which needs the package imagecodecs. Install it "
                    "with: pip install imagecodecs"
                    ' (or pip install "jaxtraj[images]"). Or leave the key out with `exclude`.'
                ) from error
        elif name not in _SAFE_CODECS or any(
            np.dtype(settings.get(key) or "u1").hasobject for key in _DTYPE_SETTINGS
        ):
            raise Unsupported(
                f"its codec {name!r} is refused: only known codecs for numbers and text are used, "
                "since those for objects, such as pickle, can run code. Save it with Blosc or "
                "Zstandard."
            )


def _pipeline(
    codecs: list[Settings], shape: Shape, dtype: np.dtype, fill: np.ndarray, limit: int
) -> _Decompress:
    """The decoder for a list of codecs of format 3.

    The list has filters from array to array, then one codec from array to bytes, then codecs from
    bytes to bytes. A filter may change the shape and type that the rest of the list sees, so the
    first codec is undone around the decoder for the rest.
    """
    first, rest = codecs[0], codecs[1:]
    name = first["id"]
    if name == "bytes":
        dtype = dtype.newbyteorder(">" if first.get("endian") == "big" else "<")
        return _serialized(rest, shape, dtype, "C", limit)
    if name == "vlen-utf8":
        return _serialized(codecs, shape, dtype, "C", limit)
    if name == "sharding_indexed":
        sharding, unpack = Sharding(first, shape, dtype, fill, limit), _unpacker(rest, limit)
        return lambda data, out: sharding.decode_whole(unpack(data, None), None)
    if name == "transpose":
        inner = _pipeline(rest, tuple(shape[axis] for axis in first["order"]), dtype, fill, limit)
        axes = np.argsort(first["order"]).tolist()
        return lambda data, out: inner(data, None).transpose(axes)
    encoded, inner_shape = (
        np.dtype(first.get("astype") or first.get("encode_dtype") or dtype),
        shape,
    )
    if name == "packbits":
        encoded, inner_shape = np.dtype("u1"), (1 + -(-math.prod(shape) // 8),)
    inner, undo = _pipeline(rest, inner_shape, encoded, fill, limit), _numcodec(first).decode
    return lambda data, out: undo(np.ascontiguousarray(inner(data, None), encoded)).reshape(shape)


def _serialized(
    codecs: list[Settings], shape: Shape, dtype: np.dtype, order: Any, limit: int
) -> _Decompress:
    """The decoder for values that were laid out in `order`, and then passed through `codecs`."""
    count, nbytes = math.prod(shape), math.prod(shape) * dtype.itemsize
    first = codecs[0]["id"] if codecs else None
    is_image, is_text = first in _IMAGE_CODECS, first == "vlen-utf8"
    unpack = _unpacker(codecs[1:] if is_image or is_text else codecs, limit)

    def strings(data: Any, out: np.ndarray | None) -> np.ndarray:
        data = _flat(unpack(data, None))
        # The codec allocates for whatever number of strings the chunk declares.
        if (declared := _number(data, 0, 4)) != count:
            raise ValueError(f"it declares {declared} strings, where {count} were expected")
        return _numcodec(codecs[0]).decode(data).reshape(shape, order=order)

    def numbers(data: Any, out: np.ndarray | None) -> np.ndarray:
        if out is not None and (order != "C" or out.dtype != dtype):
            out = None
        if is_image:
            out = np.empty(shape, dtype) if out is None else out
            data = _flat(_decode_image(codecs[0], unpack(data, None), out))
        else:
            data = _flat(unpack(data, out))
        if len(data) != nbytes:
            raise ValueError(f"it holds {len(data)} bytes, where {nbytes} were expected")
        return np.frombuffer(data, dtype).reshape(shape, order=order)

    return strings if is_text else numbers


def _unpacker(codecs: list[Settings], limit: int) -> Callable[[Any, np.ndarray | None], Any]:
    """Undoes codecs from bytes to bytes. The last to be undone may write to the given array."""
    steps = [
        functools.partial(_undo, s, None if s["id"] in _STREAMS else _numcodec(s), limit)
        for s in reversed(codecs)
    ]

    def unpack(data: Any, out: np.ndarray | None) -> Any:
        for step in steps:
            data = step(data, out if step is steps[-1] else None)
        return data

    return unpack


def _numcodec(settings: Settings) -> Any:
    # Blosc's settings are the encoder's, and format 3 names them differently.
    needed = {"id": "blosc"} if settings["id"] == "blosc" else settings
    return importlib.import_module("numcodecs").get_codec(needed)


def _undo(settings: Settings, codec: Any, limit: int, data: Any, out: np.ndarray | None) -> Any:
    name = settings["id"]
    if codec is None:
        stream = _STREAMS[name](settings)
        data = stream.decompress(data, limit)
        if not stream.eof:
            raise ValueError(f"its {name} stream does not end where it should")
        return data
    if (declared := _declared_size(name, data)) > limit:
        raise ValueError(f"it declares {declared} bytes, far more than its shape holds")
    # With less than `out` holds, the codecs would leave the rest as it was.
    if out is not None and declared == out.nbytes:
        codec.decode(data, target := bytes_of(out))
        return target
    return codec.decode(data)


def _declared_size(name: str, data: Any) -> int:
    """What the header says, or 0. Codecs allocate that, and Blosc reads past a short buffer."""
    if name == "blosc":
        data = _flat(data)
        if len(data) < (packed := max(16, _number(data, 12, 4))):
            raise ValueError(f"it has {len(data)} bytes of {packed}")
        return _number(data, 4, 4)
    if name == "lz4":
        return _number(_flat(data), 0, 4)
    if name == "zstd":
        data = _flat(data)
        flags = _number(data, 4, 1)
        is_one_segment = flags >> 5 & 1
        width = (is_one_segment, 2, 4, 8)[flags >> 6]
        size = _number(data, 6 - is_one_segment + (0, 1, 2, 4)[flags & 3], width)
        return size + 256 * (width == 2)
    return 0


def _decode_image(settings: Settings, data: Any, out: np.ndarray) -> np.ndarray:
    name = settings["id"].removeprefix(_IMAGE_PREFIX)
    if name == "png":
        # When it fails, imagecodecs frees a view that it had to reshape. So it gets no view.
        return decode_png(data, np.empty_like(out))
    # The other settings are the encoder's, and differ between versions of imagecodecs.
    option = {"jpegxl": "keeporientation", "jpeg2k": "planar"}.get(name)
    options = {option: True} if option and settings.get(option) else {}
    decode = getattr(importlib.import_module("imagecodecs"), f"{name}_decode")
    return decode(data, out=out, **options)


def _flat(data: Any) -> Any:
    """What a codec gave, as bytes."""
    return data.ravel("A").view("u1") if isinstance(data, np.ndarray) else data


def _number(data: Any, start: int, size: int) -> int:
    return int.from_bytes(data[start : start + size], "little")
