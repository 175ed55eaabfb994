"""Numbers in groups of seven bits, as protocol buffers, Thrift, Snappy and Parquet have them."""

from typing import Any

MAX_VARINT_BYTES = 10


def read_varint(data: Any, at: int) -> tuple[int, int]:
    """The number that begins at `at`, and where it ends.

    Raises:
        IndexError: If it is cut off.
        OverflowError: If it is too long for 64 bits.
    """
    value = 0
    for shift in range(0, 7 * MAX_VARINT_BYTES, 7):
        byte = data[at]
        at += 1
        value |= (byte & 127) << shift
        if byte < 128:
            return value, at
    raise OverflowError(f"an integer has over {MAX_VARINT_BYTES} bytes")
