"""What jaxtraj's own exports hold beyond LeRobot's format, in places that LeRobot passes over."""

import json
from collections.abc import Mapping
from typing import Any

from jaxtraj._base.errors import FormatError
from jaxtraj._formats.saved.manifest import MALFORMED
from jaxtraj._formats.saved.metadata import from_json
from jaxtraj._io.locations import Location
from jaxtraj._io.metadata import read_json

# The file that marks an export. It has the keys of `info` that `meta/info.json` has no place for.
MARK = "meta/jaxtraj.json"
# In the list of episodes: JSON of the metadata that the other columns do not give back as it was.
EXACT_META = "meta/jaxtraj"


def exported_info(root: Location) -> dict[str, Any] | None:
    """`None` if the dataset is no export of ours."""
    if (file := (root / MARK).find()) is None:
        return None
    stored = read_json(file)
    try:
        return {**from_json(stored.get("info", {}))}
    except MALFORMED as error:
        raise _damaged("`info`", file.path) from error


def exact_meta(record: Mapping[str, Any], file: str) -> dict[str, Any]:
    if not (text := record.get(EXACT_META)):
        return {}
    try:
        return {**from_json(json.loads(text))}
    except MALFORMED as error:
        raise _damaged(f"column {EXACT_META!r}", file) from error


def _damaged(what: str, file: str) -> FormatError:
    return FormatError(
        f"its {what} is not as jaxtraj wrote it. Restore the file, or export the dataset again.",
        file=file,
    )
