"""`jaxtraj check`."""

import argparse
import dataclasses
import sys
import warnings
from typing import Any

from jaxtraj._base.errors import counted, place
from jaxtraj._checks.check import check
from jaxtraj._checks.findings import SEVERITIES, Finding, Findings, finding
from jaxtraj._cli.common import ExitCode, add_command, add_dataset, load_arguments, print_json
from jaxtraj._cli.propose import require_place, write_proposals
from jaxtraj._cli.workers import add_workers, executor_of, streamed_if_possible
from jaxtraj._io.urls import is_url
from jaxtraj._load.load import open_dataset


def register(commands: Any) -> None:
    parser = add_command(
        commands,
        "check",
        "look for what silently ruins training; exits with 1 if there are errors",
        "check demo.h5",
        "check demo.h5 --exclude 'obs/sensor_data' --json",
        "check demo.h5 --propose edits.jsonl",
        "check recordings/ --strict --ignore no_failures constant_dimension",
    )
    parser.add_argument("--json", action="store_true", help="print JSON, with every finding")
    parser.add_argument("--strict", action="store_true", help="exit with 1 for warnings too")
    parser.add_argument("--propose", metavar="FILE", help="write a new file of edits, to review")
    parser.add_argument(
        "--ignore",
        nargs="+",
        action="extend",
        default=[],
        choices=list(SEVERITIES),
        metavar="KIND",
        help="leave out these kinds: %(choices)s",
    )
    add_workers(parser)
    add_dataset(parser, on_error="skip")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> ExitCode:
    proposed = None if arguments.propose is None else require_place(arguments)
    # A cluster's workers would not see what this machine has downloaded.
    streams = bool(arguments.dask) and any(map(is_url, arguments.path))
    with executor_of(arguments) as executor:
        given = load_arguments(arguments) | {"cache": "none", "executor": executor}
        dataset, _ = streamed_if_possible(open_dataset, given, streams)
        with warnings.catch_warnings(action="ignore"):  # What these would say becomes findings.
            dataset.keep_columns()  # Keeps nothing, but lets the readers verify their files.
            episodes = dataset.finish()
        checked = check(episodes, executor=executor)
    skipped = [_unreadable(entry) for entry in episodes.info["skipped"]]
    findings = Findings(
        (found for found in (*skipped, *checked) if found.kind not in arguments.ignore),
        [*episodes.meta, *({"file": f.file, "name": f.episode} for f in skipped if f.episode)],
    )
    errors = sum(found.severity == "error" for found in findings)
    others = len(findings) - errors
    if arguments.json:
        counts = {"episodes": len(episodes), "errors": errors, "warnings": others}
        print_json(counts | {"findings": [dataclasses.asdict(found) for found in findings]})
    else:
        unchecked = any(found.kind == "unchecked" for found in findings)
        if findings:
            print(findings, end="\n\n")
        print(
            f"Checked {counted(len(episodes), 'episode')} ({counted(episodes.num_steps, 'step')}): "
            f"{counted(errors, 'error')}, {counted(others, 'warning')}."
            + (" Some checks could not run." if unchecked else "")
        )
    if proposed is not None:
        told = write_proposals(
            proposed, episodes, findings, dataset.telling_files(), arguments.align
        )
        print(told, file=sys.stderr if arguments.json else sys.stdout)
    return ExitCode.FOUND_ERRORS if errors or (arguments.strict and others) else ExitCode.DONE


def _unreadable(skipped: dict[str, Any]) -> Finding:
    reason, file, name = skipped["reason"], skipped["file"], skipped["episode"]
    if name is not None:
        reason = reason.removeprefix(place(file, name)).lstrip(":, ")
    return finding("unreadable", reason.replace("\n", " "), {"name": name, "file": file})
