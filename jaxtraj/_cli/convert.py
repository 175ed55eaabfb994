"""`jaxtraj convert`: `load`, then `save`."""

import argparse
import json
from typing import Any

from jaxtraj._base.errors import counted, printable
from jaxtraj._cli.arguments import add_command, add_dataset, load_arguments
from jaxtraj._cli.output import ExitCode
from jaxtraj._episodes.episodes import Episodes
from jaxtraj._load.load import load
from jaxtraj._write.writer import WRITERS, save


def register(commands: Any) -> None:
    parser = add_command(
        commands,
        "convert",
        "save a dataset, or a part of it, in another format",
        "convert demo.h5 curated --success-only --keys obs action",
        "convert my_dataset small --resize obs/images=168x224 --jpeg 95",
        "convert demo.h5 for_lerobot --to lerobot --fps 20",
        "convert lift.hdf5 for_lerobot --to lerobot --fps 20 --split all",
    )
    add_dataset(parser)
    parser.usage = "%(prog)s PATH [PATH ...] OUT [options]"
    add = parser.add_argument
    add("output", metavar="OUT", help="a new folder")
    add("--to", choices=list(WRITERS), default="arrays", help="the format (default: %(default)s)")
    add("--jpeg", type=int, metavar="QUALITY", help="store colour frames as JPEG, such as 95")
    add("--fps", type=float, help="steps per second, in place of the dataset's own")
    add("--overwrite", action="store_true", help="replace a saved dataset at OUT")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> ExitCode:
    episodes = _episodes(arguments)
    saved = save(
        episodes,
        arguments.output,
        format=arguments.to,
        jpeg=arguments.jpeg,
        fps=arguments.fps,
        overwrite=arguments.overwrite,
        skips=arguments.on_error == "skip",
    )
    episodes = episodes[saved]
    amount = f"{counted(len(episodes), 'episode')}, {counted(episodes.num_steps, 'step')}"
    print(printable(f"Saved {amount} in {arguments.output}"))
    return ExitCode.DONE


def _episodes(arguments: argparse.Namespace) -> Episodes:
    """With `--split all`, those of every split, which for LeRobot become one."""
    # Frames are read once, so keeping them would gain nothing.
    options = load_arguments(arguments)
    options["cache"] = "low_dim"
    if arguments.split != "all":
        return load(**options)
    options["split"] = None
    episodes = load(**options)
    if "all" in episodes.info["splits"]:
        options["split"] = "all"
        episodes = load(**options)
    if arguments.to != "lerobot":
        return episodes
    before = [json.dumps(meta["splits"]) if meta["splits"] else None for meta in episodes.meta]
    return episodes.with_meta(splits=["train"] * len(episodes), source_splits=before)
