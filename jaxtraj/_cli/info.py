"""`jaxtraj info`: what a dataset holds, from its metadata alone."""

import argparse
import collections
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxtraj._arrays.array import TEXT
from jaxtraj._base.errors import listing, shortened
from jaxtraj._base.memory import format_bytes, parse_bytes
from jaxtraj._cli.common import (
    ExitCode,
    add_command,
    add_dataset,
    load_arguments,
    print_json,
    print_table,
)
from jaxtraj._containers.codings import codings_of
from jaxtraj._episodes.episodes import Episodes, leaves_of
from jaxtraj._episodes.meta import column_of, comparable
from jaxtraj._episodes.subtasks import NO_SUBTASK, SUBTASK_ID
from jaxtraj._formats.rosbag.overview import NoTopics
from jaxtraj._io.disk_cache import list_entries
from jaxtraj._load.load import open_dataset

_MOST_TASKS_SHOWN = 20
_MEANINGS = {
    "all": "everything fits in RAM",
    "disk": "too large for RAM, and its disk cache is built",
    "low_dim": "too large for RAM; `jaxtraj cache build` would decode it once",
}


def register(commands: Any) -> None:
    parser = add_command(
        commands,
        "info",
        "show a dataset's episodes, outcomes, keys and sizes, without reading images",
        "info demo.h5",
        "info hf://datasets/lerobot/pusht",
        "info recordings/ --by file",
        "info demo.h5 --split train --json",
    )
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument("--by", metavar="KEY", help="a meta key to group by (default: task)")
    parser.add_argument("--max-memory", metavar="SIZE", help="the budget of 'auto', such as 8GB")
    add_dataset(parser)
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> ExitCode:
    size = arguments.max_memory
    budget = None if size is None else parse_bytes("--max-memory", size)
    # Whether a disk cache is current depends on every file.
    may_be_cached = any(entry.is_of(path) for entry in list_entries() for path in arguments.path)
    try:
        dataset = open_dataset(
            **load_arguments(arguments),
            cache="none",
            max_memory=budget,
            trusts_lists=not (may_be_cached or SUBTASK_ID in arguments.keys),
            reads_values=False,
        )
    except NoTopics as overview:
        print_json(overview.summary) if arguments.json else print(overview)
        return ExitCode.DONE
    summary = _summary(dataset.finish(), arguments.by, dataset.automatic_mode())
    if arguments.json:
        print_json(summary)
    else:
        _print_facts(summary)
        _print_leaves(summary["leaves"])
        _print_groups(summary, None if arguments.by else _MOST_TASKS_SHOWN)
    return ExitCode.DONE


def _summary(episodes: Episodes, by: str | None, mode: str) -> dict[str, Any]:
    meta, info = episodes.meta, episodes.info
    if by is None and len({entry["task"] for entry in meta}) > 1:
        by = "task"
    members = collections.Counter(name for entry in meta for name in entry["splits"])
    columns = {path: leaf.column for path, leaf in leaves_of(episodes).items()}
    codings = {column: codings_of(column) for column in set(columns.values())}
    return {
        **{key: info.get(key) for key in ("format", "env_id", "fps")},
        **{key: info[key] for key in ("revision", "commit") if key in info},
        "files": len({entry["file"] for entry in meta}),
        **_tally(meta),
        "splits": {name: members[name] for name in info.get("splits", ())},
        "tasks": episodes.tasks,
        "subtasks": [text for text in episodes.subtasks if text != NO_SUBTASK],
        "meta_keys": list({key: None for entry in meta for key in entry}),
        "leaves": {
            path: {
                "shape": column.row_shape,
                "dtype": "text" if column.dtype == TEXT else column.dtype.name,
                "bytes": None if column.dtype == TEXT else column.row_bytes * episodes.num_steps,
                "codings": [coding._asdict() for coding in codings[column]],
            }
            for path, column in columns.items()
        },
        # Terminal observations count, and views such as `next_obs` do not.
        "bytes": sum(column.nbytes for column in set(columns.values())),
        "cache": mode,
        "by": by,
        "groups": [] if by is None else _groups(meta, by),
        "skipped": info["skipped"],
    }


def _tally(meta: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    lengths = np.array([entry["length"] for entry in meta])
    outcomes = collections.Counter(entry["success"] for entry in meta)
    known = outcomes[True] + outcomes[False]
    return {
        "episodes": len(meta),
        "steps": int(lengths.sum()),
        "lengths": {"min": lengths.min(), "median": np.median(lengths), "max": lengths.max()},
        "successes": outcomes[True],
        "failures": outcomes[False],
        "success_rate": outcomes[True] / known if known else None,
    }


def _groups(meta: Sequence[Mapping[str, Any]], by: str) -> list[dict[str, Any]]:
    groups: dict[Any, tuple[Any, list[Mapping[str, Any]]]] = {}
    for entry, value in zip(meta, column_of(meta, by)):
        for label in (value or [None]) if by == "splits" else [value]:
            groups.setdefault(comparable(label), (label, []))[1].append(entry)
    return [{"value": label, **_tally(members)} for label, members in groups.values()]


def _print_facts(summary: dict[str, Any]) -> None:
    lengths, tasks, fps = summary["lengths"], summary["tasks"], summary["fps"]
    facts = {
        "format": summary["format"],
        "revision": summary.get("revision") != summary.get("commit") and summary.get("revision"),
        "commit": summary.get("commit"),
        "environment": summary["env_id"],
        "files": summary["files"] > 1 and f"{summary['files']:,}",
        "episodes": f"{summary['episodes']:,}",
        "skipped": summary["skipped"] and f"{len(summary['skipped']):,} unreadable",
        "steps": f"{summary['steps']:,}" + (f" at {fps} a second" if fps else ""),
        "lengths": f"{lengths['min']:,} to {lengths['max']:,}, median {lengths['median']:,g}",
        "success": _success(summary),
        "task": len(tasks) == 1 and shortened(tasks[0], 200),
        "tasks": len(tasks) > 1 and f"{len(tasks):,}",
        "subtasks": summary["subtasks"] and shortened(listing(summary["subtasks"]), 400),
        "splits": ", ".join(f"{name} ({count:,})" for name, count in summary["splits"].items()),
        "meta keys": shortened(", ".join(map(str, summary["meta_keys"])), 400),
        "decoded size": format_bytes(summary["bytes"]),
        "cache='auto'": f"{summary['cache']} ({_MEANINGS[summary['cache']]})",
    }
    print_table([(name, value) for name, value in facts.items() if value], "<<")


def _success(tally: dict[str, Any]) -> str:
    known = tally["successes"] + tally["failures"]
    if not known:
        return "unknown"
    text = f"{tally['successes']:,} of {known:,} ({tally['success_rate']:.1%})"
    return text if known == tally["episodes"] else f"{text}, {tally['episodes'] - known:,} unknown"


def _print_leaves(leaves: dict[str, Any]) -> None:
    rows = [("key", "shape", "dtype", "decoded", "codec")]
    for path, leaf in leaves.items():
        size = "" if leaf["bytes"] is None else format_bytes(leaf["bytes"])
        stored = "; ".join(_coding(**coding) for coding in leaf["codings"])
        rows.append((path, str(leaf["shape"]), leaf["dtype"], size, stored))
    if leaves:
        print()
        has_cameras = any(leaf["codings"] for leaf in leaves.values())
        print_table(rows if has_cameras else [row[:-1] for row in rows], "<<<><")


def _coding(codec: str, key_frame_interval: int) -> str:
    return codec if key_frame_interval == 1 else f"{codec}, key frame every {key_frame_interval:,}"


def _print_groups(summary: dict[str, Any], most: int | None) -> None:
    groups = summary["groups"]
    if not groups:
        return
    rows = [("episodes", "steps", "median length", "success", summary["by"])]
    for group in groups[:most]:
        sizes = f"{group['episodes']:,}", f"{group['steps']:,}", f"{group['lengths']['median']:,g}"
        rows.append((*sizes, _success(group), shortened(group["value"], 200)))
    print()
    print_table(rows, ">>>><")
    if len(groups) >= len(rows):
        print(f"and {len(groups) - len(rows) + 1:,} more; --by {summary['by']} shows all")
