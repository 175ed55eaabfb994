"""A zarr array's layout, and the decoding of one chunk with only codecs that hold plain numbers.

zarr interprets the metadata. Chunks of format 2 go straight to its codec library, numcodecs:
zarr's own reading passes every chunk through one event loop, and fills in for those it lacks.
"""

import bz2
import importlib
import lzma
import math
import warnings
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxtraj._base.errors import FormatError, require
from jaxtraj._columns.column import TEXT
from jaxtraj._columns.dtypes import as_text
from jaxtraj._columns.image_codec import decode_png

_IMAGE_PREFIX = "imagecodecs_"
# Not JPEG, for which imagecodecs makes up the pixels of a chunk that is cut off.
_IMAGE_CODECS = {_IMAGE_PREFIX + name for name in ("jpegxl", "jpeg2k", "png")}
_STREAMS: dict[str, Any] = {
    "zlib": zlib.decompressobj,
    "gzip": lambda: zlib.decompressobj(zlib.MAX_WBITS | 16),
    "bz2": bz2.BZ2Decompressor,
    "lzma": lzma.LZMADecompressor,
}
_PLAIN_CODECS = {
    *(*_STREAMS, "blosc", "zstd", "lz4"),
    *("delta", "fixedscaleoffset", "quantize", "bitround", "shuffle", "packbits"),
    *("crc32", "crc32c", "adler32", "fletcher32"),
    *("bytes", "transpose", "sharding_indexed"),
}
# Between codecs, a chunk may be held in a wider type than its own.
_MAX_WIDENING = 16


class ChunkCodec:
    """How the chunks of one array are named and decoded.

    Attributes:
        shape: Of the whole array.
        chunk: The shape that one stored piece holds: a chunk, or a shard of them.
        dtype: Of the decoded values; `TEXT` for strings of a fixed length.
        fill_value: What a chunk that was never written stands for.
        omits_fill: Whether zarr 3 wrote it, which leaves out chunks of only the fill value.
    """

    def __init__(self, metadata: dict[str, Any]) -> None:
        """Raises `ImportError` if a codec's package is missing."""
        _zarr()
        self._is_v3 = metadata.get("zarr_format") == 3
        # zarr 2 sorts the keys.
        self.omits_fill = self._is_v3 or list(metadata)[:2] == ["shape", "chunks"]
        try:
            self._codecs = list(_codecs(metadata))
            _require_plain(self._codecs)
            self._metadata: dict[str, Any] = metadata | {"attributes": {}}
            if not self._is_v3:
                self._metadata |= {"compressor": None, "filters": None}
            with warnings.catch_warnings(action="ignore"):  # On what other readers may lack.
                array = _open(self._metadata, {})
            self.shape, self.chunk = array.shape, array.shards or array.chunks
            self._stored_dtype, self._order = array.dtype, array.order
            self.fill_value = array.fill_value
        except (FormatError, ImportError):
            raise
        except Exception as error:  # zarr raises all kinds on metadata that it does not expect.
            raise FormatError(
                f"zarr cannot interpret its metadata ({error}). Download the dataset again, or "
                "leave the key out with `exclude`."
            ) from error
        if self._stored_dtype.kind not in "biufcSU":
            raise FormatError(
                f"its type {self._stored_dtype} is neither numbers nor fixed-length text. Leave "
                "the key out with `exclude`."
            )
        if len(self.chunk) != len(self.shape) or not all(self.chunk):
            raise FormatError(f"its chunks {self.chunk} do not fit its shape {self.shape}.")
        self.dtype = TEXT if self._stored_dtype.kind in "SU" else self._stored_dtype
        self.nbytes = math.prod(self.chunk) * self._stored_dtype.itemsize
        self.name_of = array.metadata.encode_chunk_key

    def __reduce__(self) -> tuple[Any, ...]:
        codecs = {} if self._is_v3 else {"compressor": None, "filters": self._codecs}
        return ChunkCodec, (self._metadata | codecs,)

    @property
    def max_stored_bytes(self) -> int:
        return _MAX_WIDENING * self.nbytes + (1 << 20)

    def decode(self, data: Any) -> np.ndarray:
        try:
            values = self._decode_v3(data) if self._is_v3 else self._decode_v2(data)
        except ImportError:
            raise
        except Exception as error:  # Each codec has errors of its own.
            raise FormatError(
                f"it does not decode ({error}); it begins with {bytes(data[:16])!r}. It is "
                "damaged or cut off. Download it again, or leave its episodes out with "
                "on_error='skip'."
            ) from error
        return as_text(values) if self.dtype == TEXT else values

    def _decode_v2(self, data: Any) -> np.ndarray:
        for settings in reversed(self._codecs):
            if settings["id"] in _IMAGE_CODECS:
                data = _decode_image(settings, data, np.empty(self.chunk, self._stored_dtype))
            else:
                data = _undo(settings, data, self.max_stored_bytes)
        flat = data.ravel("A").view("u1") if isinstance(data, np.ndarray) else data
        if len(flat) != self.nbytes:
            raise ValueError(f"it holds {len(flat)} bytes, where {self.nbytes} were expected")
        return np.frombuffer(flat, self._stored_dtype).reshape(self.chunk, order=self._order)

    def _decode_v3(self, data: Any) -> np.ndarray:
        """zarr reads the piece as an array of its own."""
        outermost = self._metadata["codecs"][-1]
        _check_header(outermost["name"], data, self.max_stored_bytes)
        buffer = importlib.import_module("zarr.buffer.cpu").Buffer.from_bytes(data)
        pieces = {self.name_of((0,) * len(self.chunk)): buffer}
        return np.asarray(_open(self._metadata | {"shape": self.chunk}, pieces)[...])


def _zarr() -> Any:
    return require("zarr", "zarr", "Reading a zarr replay buffer")


def _open(metadata: dict[str, Any], pieces: dict[str, Any]) -> Any:
    storage = _zarr().storage
    return _zarr().Array.from_dict(storage.StorePath(storage.MemoryStore(pieces)), dict(metadata))


def _codecs(metadata: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Each codec's settings with its `id`, in the order in which they were applied."""
    if metadata.get("zarr_format") == 2:
        yield from filter(None, [*(metadata.get("filters") or ()), metadata.get("compressor")])
        return
    for codec in (*metadata.get("codecs", ()), *metadata.get("index_codecs", ())):
        yield {"id": codec["name"].removeprefix("numcodecs.")}
        yield from _codecs(codec.get("configuration", {}) | {"zarr_format": 3})


def _require_plain(codecs: list[dict[str, Any]]) -> None:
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
        elif name not in _PLAIN_CODECS or any(
            np.dtype(settings.get(key) or "u1").hasobject for key in ("dtype", "astype")
        ):
            raise FormatError(
                f"its codec {name!r} is refused: only known codecs for plain numbers are used, "
                "since those for objects, such as pickle, can run code. Leave the key out with "
                "`exclude`, or save it as numbers with Blosc or Zstandard."
            )


def _decode_image(settings: dict[str, Any], data: Any, out: np.ndarray) -> np.ndarray:
    name = settings["id"].removeprefix(_IMAGE_PREFIX)
    if name == "png":
        return decode_png(data, out)
    # The other settings are the encoder's, and differ between versions of imagecodecs.
    option = {"jpegxl": "keeporientation", "jpeg2k": "planar"}.get(name)
    options = {option: True} if option and settings.get(option) else {}
    decode = getattr(importlib.import_module("imagecodecs"), f"{name}_decode")
    return decode(data, out=out, **options)


def _undo(settings: dict[str, Any], data: Any, limit: int) -> Any:
    name = settings["id"]
    if name in _STREAMS:
        stream = _STREAMS[name]()
        data = stream.decompress(data, limit)
        if not stream.eof:
            raise ValueError(f"its {name} stream does not end where it should")
        return data
    _check_header(name, data, limit)
    return importlib.import_module("numcodecs").get_codec(settings).decode(data)


def _check_header(name: str, data: Any, limit: int) -> None:
    """These codecs allocate whatever the header says, and Blosc reads past a short buffer."""

    def number(start: int, size: int) -> int:
        return int.from_bytes(data[start : start + size], "little")

    declared = 0
    if name == "blosc":
        declared = number(4, 4)
        if len(data) < max(16, number(12, 4)):
            raise ValueError(f"it has {len(data)} bytes of {max(16, number(12, 4))}")
    elif name == "lz4":
        declared = number(0, 4)
    elif name == "zstd":
        flags = number(4, 1)
        is_single = flags >> 5 & 1
        declared = number(6 - is_single + (0, 1, 2, 4)[flags & 3], (0, 2, 4, 8)[flags >> 6])
    if declared > limit:
        raise ValueError(f"it declares {declared} bytes, far more than its shape holds")
