"""`jaxtraj plot`."""

import argparse
import io
import os
import warnings
from pathlib import Path
from typing import Any

from jaxtraj._base.errors import SelectionError, listing, printable, require
from jaxtraj._cli.arguments import add_command, add_dataset, open_episodes
from jaxtraj._cli.drawing import STYLE
from jaxtraj._cli.figures import episode_figure, overview_figure
from jaxtraj._cli.output import ExitCode
from jaxtraj._episodes.episodes import Episodes
from jaxtraj._io.own_files import written_atomically

_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".svg", ".pdf")


def register(commands: Any) -> None:
    parser = add_command(
        commands,
        "plot",
        "draw an overview of a dataset, or one episode",
        "plot demo.h5 -o overview.png",
        "plot demo.h5 --episode 3 -o episode.png",
        "plot demo.h5 --episode traj_3 -o episode.pdf",
    )
    parser.add_argument(
        "-o", "--output", required=True, type=_picture, metavar="FILE", help=", ".join(_SUFFIXES)
    )
    parser.add_argument("--episode", metavar="N", help="its position from 0, or its name")
    add_dataset(parser)
    parser.usage = "%(prog)s PATH [PATH ...] -o FILE [options]"
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> ExitCode:
    style = require("matplotlib.style", "plot", "`jaxtraj plot`")
    episodes = open_episodes(arguments)
    name = episodes.info.get("env_id") or os.path.basename(os.path.abspath(arguments.path[0]))
    picture = io.BytesIO()
    with style.context(["default", STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        if arguments.episode is None:
            figure = overview_figure(episodes, str(name))
        else:
            figure = episode_figure(episodes, _position(episodes, arguments.episode), str(name))
        figure.savefig(picture, format=arguments.output.suffix[1:].lower())
    _write(arguments.output, picture.getvalue())
    print(printable(f"Wrote {arguments.output}"))
    return ExitCode.DONE


def _picture(text: str) -> Path:
    path = Path(os.path.expanduser(text))
    if path.suffix.lower() not in _SUFFIXES:
        raise argparse.ArgumentTypeError(f"{text!r} must end in one of {', '.join(_SUFFIXES)}")
    if not path.parent.is_dir():
        raise argparse.ArgumentTypeError(f"the folder {str(path.parent)!r} does not exist")
    return path


def _position(episodes: Episodes, wanted: str) -> int:
    count, names = len(episodes), [entry["name"] for entry in episodes.meta]
    if wanted.removeprefix("-").isdecimal() and -count <= int(wanted) < count:
        return int(wanted) % count
    matches = [number for number, name in enumerate(names) if name == wanted]
    if len(matches) > 1:
        raise SelectionError(
            f"Several files have an episode {wanted!r}. Name one file, or one of the positions "
            f"{listing(matches)}."
        )
    if not matches:
        raise SelectionError(
            f"There is no episode {wanted!r}. Give a position from 0 to {count - 1}, or a name: "
            f"{listing(names, 4)}."
        )
    return matches[0]


def _write(path: Path, content: bytes) -> None:
    try:
        with written_atomically(path) as stream:
            stream.write(content)
    except OSError as error:
        raise OSError(f"Cannot write {path}: {error.strerror}. Choose another -o.") from error
