"""`jaxtraj index`: building ahead of time the file that `load(index=...)` keeps."""

import argparse
from typing import Any

from jaxtraj._base.errors import counted, printable
from jaxtraj._cli.arguments import add_command, add_dataset, load_arguments
from jaxtraj._cli.output import ExitCode
from jaxtraj._io.remote.remotes import CannotStream
from jaxtraj._io.urls import is_url
from jaxtraj._load.load import open_dataset


def register(commands: Any) -> None:
    parser = add_command(
        commands,
        "index",
        "write a dataset's index, for a later `load` with the same arguments",
        "index demo.h5 -o demo.index",
        "index demo.h5 --keys obs action --stream -o demo.index",
        "index gs://gresearch/robotics/bridge/0.1.0 -o bridge.index",
    )
    parser.add_argument("-o", "--output", required=True, metavar="FILE", help="the index")
    add_dataset(parser)
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> ExitCode:
    # With this mode, the small leaves are not read back into RAM.
    given: dict[str, Any] = load_arguments(arguments) | {"index": arguments.output, "cache": "none"}
    streams = arguments.stream or any(map(is_url, arguments.path))
    try:
        episodes = open_dataset(**{**given, "stream": streams}).finish()
    except CannotStream:
        if arguments.stream:
            raise
        episodes, streams = open_dataset(**given).finish(), False
    note = ", for stream=True" if streams and not arguments.stream else ""
    amount = f"{counted(len(episodes), 'episode')}, {counted(episodes.num_steps, 'step')}"
    print(printable(f"Indexed {amount} in {arguments.output}{note}"))
    return ExitCode.DONE
