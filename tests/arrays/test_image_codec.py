"""The frame decoder against Pillow, and on damaged frames."""

import io
import struct
import sys

import imagecodecs
import numpy as np
import pytest
from PIL import Image

from jaxtraj import FormatError
from jaxtraj._arrays.image_codec import _inflated_png, decode_image, image_layout


def encoded(mode, format, **options):
    pixels = np.random.default_rng(0).integers(0, 256, (19, 27, 4), np.uint8)
    image = Image.fromarray(pixels[..., :2].copy().view("u2")[..., 0] if mode == "I;16" else pixels)
    stream = io.BytesIO()
    image = image.convert("RGB") if mode == "P" else image
    image.convert(mode).save(stream, format, **options)
    return stream.getvalue()


def decoded(data):
    out = np.empty(*image_layout(data))
    decode_image(data, out)
    return out


@pytest.mark.parametrize(
    ("mode", "format", "options", "shown_as"),
    [
        *((mode, "PNG", {}, mode) for mode in ["L", "LA", "RGB", "RGBA", "I;16"]),
        ("P", "PNG", {}, "RGB"),
        ("P", "PNG", {"transparency": 3}, "RGBA"),
        ("L", "PNG", {"transparency": 3}, "LA"),
        ("L", "JPEG", {}, "L"),
        *((mode, "TIFF", {}, mode) for mode in ["L", "RGB", "I;16", "I", "F"]),
        ("I;16", "TIFF", {"compression": "tiff_lzw"}, "I;16"),
        ("RGB", "JPEG", {}, "RGB"),
        ("RGB", "JPEG", {"subsampling": 0, "progressive": True}, "RGB"),
    ],
)
def test_pixels_are_those_of_pillow(mode, format, options, shown_as):
    data = encoded(mode, format, **options)
    expected = np.atleast_3d(Image.open(io.BytesIO(data)).convert(shown_as))
    for form in [data, data + bytes(99), bytearray(data), np.frombuffer(data, np.int8)]:
        np.testing.assert_array_equal(decoded(form), expected, strict=True)
    backwards = np.empty_like(expected).squeeze()[..., ::-1]
    decode_image(data, backwards)
    np.testing.assert_array_equal(backwards, expected.squeeze())


@pytest.mark.parametrize("format", ["JPEG", "PNG"])
def test_a_cut_frame_is_an_error_even_if_padded(format):
    data = encoded("RGB", format)
    for length in range(0, len(data) - 20, 7):
        for padding in (0, len(data)):
            with pytest.raises(FormatError, match="does not decode"):
                decoded(data[:length] + bytes(padding))


def test_a_cut_tiff_is_an_error():
    data = encoded("I;16", "TIFF")
    for length in range(0, len(data), 7):
        with pytest.raises(FormatError, match="does not decode"):
            decoded(data[:length])


@pytest.mark.parametrize("format", ["JPEG", "PNG", "TIFF"])
def test_altered_bytes_give_pixels_or_a_format_error(format):
    rng, data = np.random.default_rng(0), encoded("RGB", format)
    errors = 0
    for _ in range(500):
        altered, out = bytearray(data), np.empty((19, 27, 3), np.uint8)
        altered[rng.integers(len(data))] ^= int(rng.integers(1, 256))
        try:
            decode_image(altered, out)
        except FormatError:
            errors += 1
        else:
            assert format != "PNG" or (out == decoded(data)).all()  # Only PNG has checksums.
    assert errors > (20 if format == "TIFF" else 50)  # Most of a raw TIFF is pixels.


@pytest.mark.parametrize("format", ["JPEG", "PNG"])
@pytest.mark.parametrize("shape", [(27, 19, 3), (4, 4, 3), (40, 40, 3), (19, 27), (19, 27, 4)])
def test_another_shape_is_refused(format, shape):
    with pytest.raises(FormatError, match=r"\(19, 27, 3\), where uint8 of shape"):
        decode_image(encoded("RGB", format), np.empty(shape, np.uint8))


def test_an_absurd_size_is_refused():
    data = encoded("RGB", "PNG")
    with pytest.raises(FormatError, match="claims 60000 x 60000 pixels"):
        image_layout(data[:16] + struct.pack(">II", 60000, 60000) + data[24:])


@pytest.mark.parametrize(("module", "format"), [("simplejpeg", "JPEG"), ("imagecodecs", "PNG")])
def test_a_missing_extra_gives_the_install_command(module, format, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ImportError, match=r"jaxtraj\[images\]"):
        decoded(encoded("RGB", format))


def test_a_grey_jpeg_fills_three_channels_alike():
    data, out = encoded("L", "JPEG"), np.empty((19, 27, 3), np.uint8)
    decode_image(data, out)
    np.testing.assert_array_equal(out, decoded(data).repeat(3, -1))


def test_no_error_carries_text_from_the_png_decoder():
    stream = io.BytesIO()
    Image.new("RGB", (2, 2)).save(stream, "PNG")
    data = stream.getvalue().replace(b"IDAT", b"IDAT\xff")
    with pytest.raises(FormatError, match="libpng refuses it") as caught:
        decode_image(data, np.empty((2, 2, 3), np.uint8))
    assert caught.value.__cause__.__context__ is None


@pytest.mark.parametrize("mode", ["1", "L", "P", "LA", "RGB", "RGBA", "I;16"])
@pytest.mark.parametrize("size", [(1, 1), (255, 256), (301, 333)])
def test_inflating_a_png_first_changes_no_pixel_and_no_verdict(mode, size):
    rng = np.random.default_rng(0)
    pixels = rng.integers(-2, 3, (*size, 3)).cumsum(1).astype(np.uint8)
    image = Image.fromarray(pixels[..., 0] * np.uint16(200) if mode == "I;16" else pixels)
    image.convert(mode).save(stream := io.BytesIO(), "PNG")
    data = stream.getvalue()
    assert isinstance(_inflated_png(memoryview(data)), bytes) == (len(data) >= 4096)
    expected = np.atleast_3d(imagecodecs.png_decode(data))
    np.testing.assert_array_equal(decoded(data), expected, strict=True)
    first = data.index(b"IDAT") + 4
    for at in [len(data) - 13, len(data) - 17, *rng.integers(first, len(data) - 12, 8)]:
        damaged = bytearray(data)
        damaged[at] ^= 4
        with pytest.raises(FormatError, match="does not decode"):
            decoded(damaged)
