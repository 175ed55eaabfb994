"""The normaliser's JSON file. Every released version must stay readable."""

import json
import os
import uuid
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from jaxtraj._base.errors import FormatError
from jaxtraj._io.locations import Location
from jaxtraj._io.metadata import read_json
from jaxtraj._tools.scaling import Scaling
from jaxtraj._tools.summaries import Stats

FORMAT = "jaxtraj.Normalizer"
VERSION = 1


def to_text(scalings: Mapping[str, Scaling], clip: bool) -> str:
    """One line for each field. Floats are written so that they read back exactly."""
    leaves = []
    for path, scaling in sorted(scalings.items()):
        known = {k: np.asarray(v).tolist() for k, v in scaling.stats._asdict().items()}
        fields = {"mode": scaling.mode, "skip": scaling.skip} | known
        lines = [f'      "{k}": {json.dumps(v)}' for k, v in fields.items() if v is not None]
        leaves.append(f"    {json.dumps(path)}: {{\n" + ",\n".join(lines) + "\n    }")
    head = f'  "format": "{FORMAT}",\n  "version": {VERSION},\n  "clip": {json.dumps(clip)},\n'
    return "{\n" + head + '  "leaves": {\n' + ",\n".join(leaves) + "\n  }\n}\n"


def write(path: str | os.PathLike[str], text: str) -> None:
    target = Path(path).expanduser().resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with open(draft, "xb") as stream:
            stream.write(text.encode())
            stream.flush()
            os.fsync(stream.fileno())
        os.replace(draft, target)
    finally:
        draft.unlink(missing_ok=True)


def read(path: str | os.PathLike[str]) -> tuple[dict[str, Scaling], bool]:
    file = os.path.expanduser(path)
    os.stat(file)  # A missing path is a FileNotFoundError, not a damaged dataset.
    content = read_json(Location(file).file())
    if content.get("format") != FORMAT:
        raise FormatError(
            "not a file from `Normalizer.save`. For another tool's statistics, read "
            "them with `json` and pass them to Normalizer(stats, modes).",
            file=str(file),
        )
    if content.get("version") != VERSION:
        raise FormatError(
            f"has version {content.get('version')!r}, and this jaxtraj reads version "
            f"{VERSION}. Upgrade jaxtraj.",
            file=str(file),
        )
    clip, leaves = content.get("clip"), content.get("leaves")
    try:
        if not (isinstance(clip, bool) and isinstance(leaves, dict) and leaves):
            raise ValueError("It needs 'clip', true or false, and an object 'leaves'.")
        scalings = {}
        for key, fields in leaves.items():
            if not (isinstance(fields, dict) and {"mode", "skip"} <= fields.keys()):
                raise ValueError(f"The leaf {key!r} needs a 'mode' and a 'skip'.")
            stats = Stats(*map(fields.get, Stats._fields))
            scalings[key] = Scaling(key, stats, fields["mode"], fields["skip"], clip)
    except (TypeError, ValueError) as error:
        raise FormatError(f"{error} Repair the file, or save it again.", file=str(file)) from error
    return scalings, clip
