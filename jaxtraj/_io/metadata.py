"""Small files that describe a dataset: JSON, and what is often saved in a file's place."""

import json
import re
from typing import Any

from jaxtraj._base.errors import FormatError
from jaxtraj._base.memory import format_bytes
from jaxtraj._io.files import File

MAX_METADATA_BYTES = 512 << 20


def wrong_content(head: bytes) -> str | None:
    """The cause and remedy, if a file's first bytes show a known accident."""
    if not head:
        return "the file is empty (0 bytes). Record or download it again."
    if head.startswith(b"version https://git-lfs"):
        return (
            "this is a Git LFS pointer, not the data. Run `git lfs install && git lfs pull` "
            "in its repository."
        )
    if re.match(rb"(\xef\xbb\xbf)?\s*<(!doctype html|html|head|body|\?xml)", head, re.IGNORECASE):
        return (
            "this is a web page (HTML), probably an error or login page saved in place of the "
            "data. Download it again from its direct link."
        )
    return None


def read_json(file: File) -> dict[str, Any]:
    """The object in a JSON file."""
    return parse_json(_read(file), file.path)


def parse_json(data: bytes, where: str) -> dict[str, Any]:
    """The object in the bytes of a JSON file, such as one from an archive."""
    return _as_object(_loads(data, where), where)


def read_json_lines(file: File) -> list[dict[str, Any]]:
    """The object on each line that is not blank."""
    # Through `json.loads`, so that it turns the bytes into text as for any other JSON file.
    return _loads(_read(file), file.path, cls=_Lines, path=file.path)


def read_json_text(file: File) -> str:
    """A file of JSON that is not one value, in any encoding that `json.loads` takes."""
    return _loads(_read(file), file.path, cls=_Text) if file.size else ""


def embedded_json(text: Any) -> dict[str, Any] | None:
    """The object in an attribute's text, or `None` if it holds anything else."""
    try:
        value = json.loads(text)
    except (TypeError, ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None


class _Text(json.JSONDecoder):
    def decode(self, s: str, *_: Any) -> str:  # type: ignore[override]
        return s


class _Lines(json.JSONDecoder):
    def __init__(self, path: str) -> None:
        super().__init__()
        self._path = path

    def decode(self, s: str, *_: Any) -> list[dict[str, Any]]:  # type: ignore[override]
        objects = []
        # Not `splitlines`, which also splits at characters that a JSON string may hold.
        for number, line in enumerate(re.split(r"\r\n|\r|\n", s), 1):
            if line.strip():
                where = f"{self._path}, line {number}"
                # Files that were joined end to end have a byte order mark at each join.
                objects.append(_as_object(_loads(line.lstrip("\ufeff"), where), where))
        return objects


def _read(file: File) -> bytes:
    if file.size > MAX_METADATA_BYTES:
        raise FormatError(
            f"has {format_bytes(file.size)}, over the limit of "
            f"{format_bytes(MAX_METADATA_BYTES)} for metadata. Split the dataset.",
            file=file.path,
        )
    return file.head(file.size)


def _loads(data: bytes | str, where: str, **options: Any) -> Any:
    if isinstance(data, bytes) and (cause := wrong_content(data[:1024])):
        raise FormatError(cause, file=where)
    try:
        return json.loads(data, **options)
    except FormatError:
        raise
    except RecursionError as error:
        raise FormatError("the JSON nests too deeply to be metadata.", file=where) from error
    except UnicodeDecodeError as error:
        raise FormatError(
            f"byte {error.start} is not valid {error.encoding}. Save the file as UTF-8.", file=where
        ) from error
    except ValueError as error:
        cause = f"not valid JSON ({error}). Repair the file, or download it again."
        raise FormatError(cause, file=where) from error


def _as_object(value: Any, where: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise FormatError(
            f"expected a JSON object, found {type(value).__name__}. Repair the file, or download "
            "it again.",
            file=where,
        )
    return value
