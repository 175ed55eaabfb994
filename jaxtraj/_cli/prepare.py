"""`jaxtraj cache`, `index` and `convert`: work that is done once, ahead of training."""

import argparse
import json
import re
from typing import Any

import numpy as np

from jaxtraj._base.errors import CacheError, counted, printable
from jaxtraj._base.executors import Executor
from jaxtraj._base.memory import format_bytes
from jaxtraj._cli.common import (
    ExitCode,
    add_command,
    add_dataset,
    load_arguments,
    print_json,
    print_table,
)
from jaxtraj._cli.workers import add_workers, executor_of, streamed_if_possible
from jaxtraj._episodes.episodes import Episodes, leaves_of
from jaxtraj._io.disk import cache_folder
from jaxtraj._io.disk_cache import ListedEntry, list_entries
from jaxtraj._io.remote.download import list_downloads
from jaxtraj._io.urls import as_shown, is_url, shares_options
from jaxtraj._load.load import load, load_for_one_pass, open_dataset
from jaxtraj._write.save import save
from jaxtraj._write.writer import WRITERS


def register(commands: Any) -> None:
    _register_cache(commands)
    _register_index(commands)
    _register_convert(commands)


def _register_cache(commands: Any) -> None:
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
    busy = len(chosen) - len(removed)
    if busy:
        raise CacheError(
            f"Left {counted(busy, 'entry', 'entries')} that another process is writing. "
            "Clear again when it has ended."
        )
    return ExitCode.DONE


def _amount(entries: list[ListedEntry]) -> str:
    size = format_bytes(sum(entry.nbytes for entry in entries))
    return f"{counted(len(entries), 'entry', 'entries')} ({size})"


def _register_index(commands: Any) -> None:
    parser = add_command(
        commands,
        "index",
        "write a dataset's index, for a later `load` with the same arguments",
        "index demo.h5 -o demo.index",
        "index demo.h5 --keys obs action --stream -o demo.index",
        "index gs://gresearch/robotics/bridge/0.1.0 -o bridge.index",
    )
    parser.add_argument("-o", "--output", required=True, metavar="FILE", help="the index")
    add_workers(parser)
    add_dataset(parser)
    parser.set_defaults(run=_index)


def _index(arguments: argparse.Namespace) -> ExitCode:
    # With this mode, the small leaves are not read back into RAM.
    given: dict[str, Any] = load_arguments(arguments) | {"index": arguments.output, "cache": "none"}
    has_urls = any(map(is_url, arguments.path))
    with executor_of(arguments) as executor:
        given["executor"] = executor
        dataset, streams = streamed_if_possible(open_dataset, given, has_urls)
        episodes = dataset.finish()
    note = ", for stream=True" if streams and not arguments.stream else ""
    print(printable(f"Indexed {_extent(episodes)} in {as_shown(arguments.output)}{note}"))
    return ExitCode.DONE


def _extent(episodes: Episodes) -> str:
    return f"{counted(len(episodes), 'episode')}, {counted(episodes.num_steps, 'step')}"


def _register_convert(commands: Any) -> None:
    parser = add_command(
        commands,
        "convert",
        "save a dataset, or a part of it, in another format",
        "convert demo.h5 curated --success-only --keys obs action",
        "convert my_dataset small --resize obs/images=168x224 --jpeg 95",
        "convert s3://lab/raw s3://lab/small --jpeg 95 --dask tcp://scheduler:8786 --resume",
        "convert my_dataset small --jpeg 95 --shard $SLURM_ARRAY_TASK_ID/100",
        "convert demo.h5 for_lerobot --to lerobot --fps 20",
        "convert lift.hdf5 for_lerobot --to lerobot --fps 20 --split all",
    )
    add_dataset(parser)
    parser.usage = "%(prog)s PATH [PATH ...] OUT [options]"
    add = parser.add_argument
    add("output", metavar="OUT", help="a new folder, here or in a bucket")
    add("--to", choices=list(WRITERS), default="arrays", help="the format (default: %(default)s)")
    add("--jpeg", type=int, metavar="QUALITY", help="store colour frames as JPEG, such as 95")
    add("--fps", type=float, help="steps per second, in place of the dataset's own")
    add("--overwrite", action="store_true", help="replace a saved dataset at OUT")
    add("--resume", action="store_true", help="write only what an earlier run left undone")
    add("--shard", type=_shard, metavar="I/N", help="do share I of N, from 0; implies --resume")
    add_workers(parser)
    parser.set_defaults(run=_convert)


def _shard(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"([0-9]+)/([0-9]+)", text)
    if not match or int(match[1]) >= int(match[2]):
        raise argparse.ArgumentTypeError(f"expected I/N with I from 0 to N - 1, not {text!r}")
    return int(match[1]), int(match[2])


def _convert(arguments: argparse.Namespace) -> ExitCode:
    shares = shares_options(arguments.output, arguments.path)
    with executor_of(arguments) as executor:
        episodes = _episodes(arguments, executor)
        outcome = save(
            episodes,
            arguments.output,
            format=arguments.to,
            jpeg=arguments.jpeg,
            fps=arguments.fps,
            overwrite=arguments.overwrite,
            on_error=arguments.on_error,
            executor=executor,
            resume=arguments.resume,
            storage_options=dict(arguments.storage_options) if shares else None,
            shard=arguments.shard,
        )
    output = as_shown(arguments.output)
    if outcome.missing:
        left = counted(outcome.missing, "episode")
        print(printable(f"Saved this shard in {output}, which waits for {left} of other shards"))
    else:
        saved = episodes[np.delete(np.arange(len(episodes)), list(outcome.skipped))]
        print(printable(f"Saved {_extent(saved)} in {output}"))
    return ExitCode.DONE


def _to_convert(options: dict[str, Any], is_spread: bool) -> Episodes:
    """A job that is spread leaves the large leaves to its tasks, and downloads nothing."""
    return streamed_if_possible(load_for_one_pass, options, is_spread)[0]


def _episodes(arguments: argparse.Namespace, executor: Executor | None) -> Episodes:
    """With `--split all`, those of every split, which for LeRobot become one."""
    options = load_arguments(arguments) | {"executor": executor}
    is_spread = bool(executor or arguments.shard or arguments.resume or is_url(arguments.output))
    if arguments.split != "all":
        return _to_convert(options, is_spread)
    episodes = _to_convert(options | {"split": None}, is_spread)
    if "all" in episodes.info["splits"]:
        episodes = _to_convert(options, is_spread)
    if arguments.to != "lerobot":
        return episodes
    before = [json.dumps(meta["splits"]) if meta["splits"] else None for meta in episodes.meta]
    return episodes.with_meta(splits=["train"] * len(episodes), source_splits=before)
