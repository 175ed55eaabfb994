"""Decoding one JPEG, PNG or TIFF file into pixels as they were stored, channels last.

The decoders release the GIL and write into the output. They are the ones that report damage:
Pillow gives made-up pixels for a cut-off frame that is padded with zeros.
"""

import contextlib
import struct
from collections.abc import Sequence
from typing import Any

import deflate
import numpy as np

from jaxtraj._base.errors import LEAVE_OUT, FormatError, require

MAX_PIXELS = 8192 * 8192

_ShapeAndDtype = tuple[tuple[int, int, int], np.dtype]
_UINT8, _UINT16 = np.dtype(np.uint8), np.dtype(np.uint16)
_JPEG_START, _PNG_START = b"\xff\xd8", b"\x89PNG\r\n\x1a\n"
_PNG_HEADER = struct.Struct(">8x4x4sIIBB")
_PNG_CHUNK = struct.Struct(">I4s")
# By colour type: grey, RGB, palette, grey with alpha, RGBA.
_PNG_CHANNELS = {0: 1, 2: 3, 3: 3, 4: 2, 6: 4}
_STORED_BLOCK = struct.Struct("<?HH")
_STORED_BYTES = 0xFFFF
_TIFF_ORDERS = {b"II*\0": "<", b"MM\0*": ">"}
# Width, height, bits, channels and kind of number, each with its value where the tag is absent.
_TIFF_TAGS = {256: 0, 257: 0, 258: 1, 277: 1, 339: 1}
# By kind of number and bits.
_TIFF_DTYPES = {(1, 8): "u1", (1, 16): "u2", (2, 16): "i2", (2, 32): "i4", (3, 32): "f4"}
_PURPOSE = "Decoding JPEG, PNG or TIFF frames"


def require_decoders(extra: str) -> None:
    """For a format whose own extra brings them, so that the error names that one."""
    for module in ("simplejpeg", "imagecodecs"):
        require(module, extra, _PURPOSE)


def image_layout(data: Any) -> _ShapeAndDtype:
    """The `(height, width, channels)` and dtype of an encoded image, from its header."""
    shape, dtype = _layout(memoryview(data).cast("B"))
    if not 0 < shape[0] * shape[1] <= MAX_PIXELS:
        raise _damaged(f"it claims {shape[0]} x {shape[1]} pixels; the limit is {MAX_PIXELS:,}")
    return shape, dtype


def image_format(data: Any) -> str:
    """The name of the kind of file. Raises if it is none that is known."""
    data = memoryview(data).cast("B")
    _layout(data)
    return {_JPEG_START[0]: "jpeg", _PNG_START[0]: "png"}.get(data[0], "tiff")


def decode_image(data: Any, out: np.ndarray) -> None:
    """Fills `out`, of shape `(height, width[, channels])`. Bytes after the image are ignored."""
    data = memoryview(data).cast("B")
    if data[:2] == _JPEG_START and decode_rgb_jpegs([data], [out]):
        return
    shape, dtype = _layout(data)
    if shape != (out.shape if out.ndim != 2 else (*out.shape, 1)) or dtype != out.dtype:
        raise FormatError(
            f"a frame is {dtype} of shape {shape}, where {out.dtype} of shape {out.shape} was "
            f"expected. {LEAVE_OUT}"
        )
    pixels = out if out.flags.c_contiguous else np.empty(out.shape, dtype)
    try:
        if data[0] == _JPEG_START[0]:
            colours = "GRAY" if shape[2] == 1 else "RGB"
            require("simplejpeg", "images", _PURPOSE).decode_jpeg(data, colours, buffer=pixels)
        elif data[0] == _PNG_START[0]:
            decode_png(_inflated_png(data), pixels.reshape(shape[:2] if shape[2] == 1 else shape))
        else:
            codecs = require("imagecodecs", "images", _PURPOSE)
            codecs.tiff_decode(data, out=pixels.reshape(shape[:2] if shape[2] == 1 else shape))
    except (ValueError, RuntimeError, IndexError) as error:
        raise _damaged(error) from error
    if pixels is not out:
        out[...] = pixels


def decode_rgb_jpegs(files: Sequence[Any], frames: Sequence[np.ndarray], order: str = "RGB") -> int:
    """The usual case, in one call for each of `frames`, which are alike. A grey JPEG is spread.

    Returns how many it filled before a file that is anything else, or is damaged.
    """
    if not len(files) or bytes(files[0][:2]) != _JPEG_START:
        return 0
    like = frames[0]
    is_rgb = like.shape[2:] == (3,) and like.dtype == _UINT8 and like.flags.c_contiguous
    if not is_rgb:
        return 0
    decode, shape = require("simplejpeg", "images", _PURPOSE).decode_jpeg, like.shape
    for count, (data, frame) in enumerate(zip(files, frames)):
        try:
            if decode(data, order, buffer=frame).shape != shape:
                return count
        except ValueError:  # Also for a frame that is larger than the buffer.
            return count
    return len(frames)


def encode_jpeg(frame: np.ndarray, quality: int) -> bytes:
    """Of contiguous uint8 RGB. Colour is kept at half the resolution, as in a video."""
    codec = require("simplejpeg", "images", "Encoding JPEG frames")
    return codec.encode_jpeg(frame, quality, "RGB", colorsubsampling="420", fastdct=False)


def decode_png(data: Any, out: np.ndarray) -> np.ndarray:
    """The decoder's own message is dropped: it can come from freed memory, and crash Python."""
    with contextlib.suppress(ValueError, RuntimeError):
        return require("imagecodecs", "images", _PURPOSE).png_decode(data, out=out)
    raise ValueError("libpng refuses it")


def _inflated_png(data: memoryview) -> Any:
    """The same PNG file without compression, or else the file as it is, for libpng to judge.

    libpng inflates a row at a time with zlib, which is two thirds of its work on a photograph.
    libdeflate does it at once in a third of the time, and libpng is left with the rows' filters.
    """
    _, width, height, bits, colours = _PNG_HEADER.unpack_from(data)
    samples = 1 if colours == 3 else _PNG_CHANNELS[colours]
    size = height * (1 + (width * samples * bits + 7) // 8)
    # Interlacing adds rows. Nothing is gained on a tiny file, or on one that is mostly repeats.
    if data[28] or len(data) < max(4096, size // 16):
        return data
    try:
        head, parts, tail = _split_png(data)
        rows = memoryview(deflate.zlib_decompress(b"".join(parts), size))
    except (deflate.DeflateError, struct.error, ValueError):
        return data
    parts = [b"IDAT\x78\x01"]
    for at in range(0, len(rows), _STORED_BYTES):
        block = rows[at : at + _STORED_BYTES]
        is_last = at + len(block) == len(rows)
        parts += _STORED_BLOCK.pack(is_last, len(block), len(block) ^ 0xFFFF), block
    parts.append(deflate.adler32(rows).to_bytes(4))
    checksum = 0
    for part in parts:
        checksum = deflate.crc32(part, checksum)
    length = sum(map(len, parts)) - len(b"IDAT")
    return b"".join([head, length.to_bytes(4), *parts, checksum.to_bytes(4), tail])


def _split_png(data: memoryview) -> tuple[memoryview, list[Any], memoryview]:
    """What comes before the IDAT chunks, their checked contents, and what comes after them."""
    at = head = len(_PNG_START)
    parts = []
    while True:
        size, name = _PNG_CHUNK.unpack_from(data, at)
        end = at + 8 + size
        if name == b"IDAT":
            if deflate.crc32(data[at + 4 : end]).to_bytes(4) != data[end : end + 4]:
                raise ValueError("wrong checksum")
            parts.append(data[at + 8 : end])
        elif parts:
            return data[:head], parts, data[at:]
        else:
            head = end + 4
        at = end + 4


def _layout(data: memoryview) -> _ShapeAndDtype:
    try:
        if data[:2] == _JPEG_START:
            jpeg = require("simplejpeg", "images", _PURPOSE)
            height, width, colours, _ = jpeg.decode_jpeg_header(data)
            return (height, width, 1 if colours == "Gray" else 3), _UINT8
        if data[:8] == _PNG_START:
            return _png_layout(data)
        if (order := _TIFF_ORDERS.get(bytes(data[:4]))) is not None:
            return _tiff_layout(data, order)
    except (ValueError, KeyError, struct.error) as error:
        raise _damaged(f"its header is not valid: {error}") from error
    raise _damaged(f"it begins with {bytes(data[:8])!r}" if data else "it is empty")


def _png_layout(data: memoryview) -> _ShapeAndDtype:
    name, width, height, bits, colours = _PNG_HEADER.unpack_from(data)
    channels = _PNG_CHANNELS[colours]
    at = len(_PNG_START)
    while name not in (b"IDAT", b"tRNS"):
        size, name = _PNG_CHUNK.unpack_from(data, at)
        at += size + 12
    has_added_alpha = name == b"tRNS" and channels % 2 == 1
    return (height, width, channels + has_added_alpha), _UINT16 if bits == 16 else _UINT8


def _tiff_layout(data: memoryview, order: str) -> _ShapeAndDtype:
    """Of the first page. Depth maps are stored so, since PNG has no floats."""
    (directory,) = struct.unpack_from(order + "I", data, 4)
    (count,) = struct.unpack_from(order + "H", data, directory)
    tags = dict(_TIFF_TAGS)
    for at in range(directory + 2, directory + 2 + 12 * count, 12):
        tag, kind, length, offset = struct.unpack_from(order + "HHII", data, at)
        if tag in tags:
            item = struct.Struct(order + {3: "H", 4: "I"}[kind])
            (tags[tag],) = item.unpack_from(data, at + 8 if length * item.size <= 4 else offset)
    width, height, bits, channels, kind = tags.values()
    if not 1 <= channels <= 4:
        raise ValueError(f"it claims {channels} channels")
    return (height, width, channels), np.dtype(_TIFF_DTYPES[kind, bits])


def _damaged(cause: object) -> FormatError:
    return FormatError(
        f"a frame does not decode as JPEG or PNG, or as TIFF ({cause}). The data is damaged; "
        "fetch it again, or leave the episode out."
    )
