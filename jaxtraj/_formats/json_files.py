"""JSON and JSON Lines as people's tools save them."""

import json
import os
import re
from typing import Any

from jaxtraj._base.errors import FormatError
from jaxtraj._base.memory import format_bytes
from jaxtraj._formats.diagnose import wrong_content

MAX_METADATA_BYTES = 512 << 20


def read_json(path: str) -> dict[str, Any]:
    """The object in a JSON file."""
    return _parse(_read_text(path), path)


def parse_json(data: bytes, where: str) -> dict[str, Any]:
    """The object in the bytes of a JSON file, such as one from an archive."""
    return _parse(_decode(data, where), where)


def read_json_lines(path: str) -> list[dict[str, Any]]:
    """The object on each line that is not blank."""
    # Not `splitlines`, which also splits at characters that a JSON string may hold.
    lines = enumerate(re.split(r"\r\n|\r|\n", _read_text(path)), 1)
    return [_parse(line, f"{path}, line {number}") for number, line in lines if line.strip()]


def embedded_json(text: Any) -> dict[str, Any] | None:
    """The object in an attribute's text, or `None` if it holds anything else."""
    try:
        value = json.loads(text)
    except (TypeError, ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None


def _read_text(path: str) -> str:
    try:
        size = os.path.getsize(path)
    except FileNotFoundError as error:
        raise FormatError(f"{path}: this file of the dataset is missing. Download it.") from error
    if size > MAX_METADATA_BYTES:
        raise FormatError(
            f"{path}: has {format_bytes(size)}, over the limit of "
            f"{format_bytes(MAX_METADATA_BYTES)} for metadata. Split the dataset."
        )
    with open(path, "rb") as stream:
        return _decode(stream.read(), path)


def _decode(data: bytes, path: str) -> str:
    if cause := wrong_content(data[:1024]):
        raise FormatError(f"{path}: {cause}")
    encoding = json.detect_encoding(data)
    try:
        return data.decode(encoding)
    except UnicodeDecodeError as error:
        raise FormatError(
            f"{path}: byte {error.start} is not valid {encoding}. Save the file as UTF-8."
        ) from error


def _parse(text: str, where: str) -> dict[str, Any]:
    try:
        value = json.loads(text.lstrip("\ufeff"))
    except RecursionError as error:
        raise FormatError(f"{where}: the JSON nests too deeply to be metadata.") from error
    except ValueError as error:
        raise FormatError(
            f"{where}: not valid JSON ({error}). Repair the file, or download it again."
        ) from error
    if not isinstance(value, dict):
        raise FormatError(
            f"{where}: expected a JSON object, found {type(value).__name__}. "
            "Repair the file, or download it again."
        )
    return value
