"""The file that `jaxtraj check --propose` writes."""

import argparse
import json
import shlex
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from jaxtraj._base.errors import counted, printable
from jaxtraj._checks.findings import Finding, key_of
from jaxtraj._checks.proposals import proposals, spoiled_leaves
from jaxtraj._episodes.episodes import Episodes
from jaxtraj._io.atomic import AtomicFile
from jaxtraj._io.locations import Location
from jaxtraj._io.urls import local_path

_HEADER = (
    "Proposed by `jaxtraj check`. Nothing applies until you load with edits=THIS_FILE.",
    "Look at an episode with `jaxtraj plot --episode NAME`, and delete the lines that are wrong.",
)


def require_place(arguments: argparse.Namespace) -> Path:
    """Before the check, which may take hours."""
    path = Path(local_path(arguments.propose, "--propose"))
    if arguments.edits is not None:
        raise ValueError(
            "--propose counts steps in the episodes as they are stored, so leave out --edits. "
            "Then copy the lines that you want into your file."
        )
    if Location(path).exists():
        raise FileExistsError(
            f"{path} exists, and --propose replaces no file. Choose another name."
        )
    try:
        with AtomicFile(path.parent):
            return path
    except OSError as error:
        raise ValueError(f"Cannot write {path}: {error.strerror}. Choose another.") from error


def write_proposals(
    path: Path,
    episodes: Episodes,
    findings: Sequence[Finding],
    files: Mapping[tuple[str | None, str | None], str],
    align: str | None,
) -> str:
    """Returns what to tell the user. `files` has the `"file"` of each episode that needs one."""
    edits = [
        {"episode": meta["name"]}
        | ({"file": files[key_of(meta)]} if key_of(meta) in files else {})
        | edit
        for meta, edit in proposals(episodes, findings)
    ]
    lines = [f"# {printable(text)}" for text in _comments(episodes, findings, align)]
    for edit in edits:
        line = json.dumps(edit, ensure_ascii=False)
        lines.append(line if line.isprintable() else json.dumps(edit))
    with AtomicFile(path.parent) as file:
        file.stream.write("".join(f"{line}\n" for line in lines).encode())
        if not file.publish(path.name):
            raise FileExistsError(f"{path} was made meanwhile, and stays. Choose another name.")
    return printable(f"Wrote {counted(len(edits), 'edit')} to {path}. None is applied yet.")


def _comments(episodes: Episodes, findings: Sequence[Finding], align: str | None) -> Iterator[str]:
    yield from _HEADER
    if align is not None:
        yield f"Steps count as with --align {align}."
    for leaf, count in spoiled_leaves(episodes, findings).items():
        yield (
            f"{leaf} is of no use in {count:,} of {len(episodes):,} episodes, which no edit "
            f"mends. Load with --exclude {shlex.quote(leaf)}."
        )
