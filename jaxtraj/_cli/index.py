"""`jaxtraj index`: building ahead of time the file that `load(index=...)` keeps."""

import argparse
from typing import Any

from jaxtraj._base.errors import printable
from jaxtraj._cli.arguments import add_command, add_dataset, load_arguments
from jaxtraj._cli.output import ExitCode, counted
from jaxtraj._load.load import open_dataset


def register(commands: Any) -> None:
    parser = add_command(
        commands,
        "index",
        "write a dataset's index, for a later `load` with the same arguments",
        "index demo.h5 -o demo.index",
        "index demo.h5 --keys obs action --stream -o demo.index",
    )
    parser.add_argument("-o", "--output", required=True, metavar="FILE", help="the index")
    add_dataset(parser)
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> ExitCode:
    # With this mode, the small leaves are not read back into RAM.
    episodes = open_dataset(
        **load_arguments(arguments), index=arguments.output, cache="none"
    ).finish()
    amount = f"{counted(len(episodes), 'episode')}, {counted(episodes.num_steps, 'step')}"
    print(printable(f"Indexed {amount} in {arguments.output}"))
    return ExitCode.DONE
