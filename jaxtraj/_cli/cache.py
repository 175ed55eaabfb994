"""`jaxtraj cache list | build | clear`."""

import argparse
from typing import Any

from jaxtraj._base.errors import CacheError, counted, printable
from jaxtraj._base.memory import format_bytes
from jaxtraj._cli.arguments import add_command, add_dataset, load_arguments
from jaxtraj._cli.output import ExitCode, print_json, print_table
from jaxtraj._episodes.episodes import leaves_of
from jaxtraj._io.disk import cache_folder
from jaxtraj._io.disk_cache import ListedEntry, list_entries
from jaxtraj._io.remote.download import list_downloads
from jaxtraj._load.load import load


def register(commands: Any) -> None:
    parser = add_command(
        commands,
        "cache",
        "list, build or clear the disk cache of decoded images, downloads and unpacked zips",
        "cache build demo.h5",
        "cache list",
        "cache clear",
    )
    actions = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    lister = add_command(actions, "list", "show the entries and their sizes", "cache list --json")
    lister.add_argument("--json", action="store_true", help="print JSON")
    lister.set_defaults(run=_list)

    builder = add_command(
        actions,
        "build",
        "decode a dataset's large keys now, for a later `load` with the same arguments",
        "cache build demo.h5",
        "cache build demo.h5 --split train --resize obs/agentview_image=96x96",
    )
    add_dataset(builder)
    builder.set_defaults(run=_build)

    clearer = add_command(
        actions,
        "clear",
        "remove the entries that jaxtraj made, and nothing else",
        "cache clear",
        "cache clear demo.h5",
        "cache clear s3://bucket/demos",
    )
    clearer.add_argument("path", nargs="*", metavar="PATH", help="only those of these datasets")
    clearer.set_defaults(run=_clear)


def _list(arguments: argparse.Namespace) -> ExitCode:
    entries = [*list_entries(), *list_downloads()]
    entries.sort(key=lambda entry: (str(entry.dataset), str(entry.label)))
    if arguments.json:
        listed = [
            {"dataset": e.dataset, "key": e.label, "bytes": e.nbytes, "folder": e.folder}
            for e in entries
        ]
        print_json({"folder": cache_folder(), "entries": listed})
        return ExitCode.DONE
    if entries:
        rows = [
            (format_bytes(entry.nbytes), entry.label or "(unfinished)", entry.dataset or "")
            for entry in entries
        ]
        print_table([("size", "key", "dataset"), *rows], "><<")
        print()
    print(printable(f"{_amount(entries)} in {cache_folder()}"))
    return ExitCode.DONE


def _build(arguments: argparse.Namespace) -> ExitCode:
    episodes = load(**load_arguments(arguments), cache="disk")
    large: dict[Any, str] = {}
    for path, leaf in leaves_of(episodes).items():
        if leaf.column.is_large:
            large.setdefault(leaf.column, path)
    if not large:
        print("Nothing to cache: every key is under 4 KiB a step, and those are kept in RAM.")
        return ExitCode.DONE
    print_table([(format_bytes(column.nbytes), path) for column, path in large.items()], "><")
    print(printable(f"Cached {counted(len(episodes), 'episode')} in {cache_folder()}"))
    return ExitCode.DONE


def _clear(arguments: argparse.Namespace) -> ExitCode:
    chosen = [e for e in list_entries() if not arguments.path or any(map(e.is_of, arguments.path))]
    chosen += list_downloads(arguments.path)
    removed = [entry for entry in chosen if entry.remove()]
    print(printable(f"Removed {_amount(removed)} from {cache_folder()}"))
    if busy := len(chosen) - len(removed):
        raise CacheError(
            f"Left {counted(busy, 'entry', 'entries')} that another process is writing. "
            "Clear again when it has ended."
        )
    return ExitCode.DONE


def _amount(entries: list[ListedEntry]) -> str:
    size = format_bytes(sum(entry.nbytes for entry in entries))
    return f"{counted(len(entries), 'entry', 'entries')} ({size})"
