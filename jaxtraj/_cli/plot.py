"""`jaxtraj plot`."""

import argparse
import io
import os
from pathlib import Path
from typing import Any, BinaryIO

from jaxtraj._base.errors import printable
from jaxtraj._cli.common import ExitCode, add_command, add_dataset, open_episodes
from jaxtraj._io.atomic import written_atomically
from jaxtraj._io.urls import as_shown, local_path
from jaxtraj._view.figures import episode_figure, our_style, overview_figure
from jaxtraj._view.film import write_gif, write_mp4
from jaxtraj._view.player import write_page
from jaxtraj._view.scene import Scene

_PLAYING = {".mp4": write_mp4, ".gif": write_gif, ".html": write_page}
_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".svg", ".pdf", *_PLAYING)


def register(commands: Any) -> None:
    parser = add_command(
        commands,
        "plot",
        "draw an overview of a dataset, or one episode as a picture, a film or a page",
        "plot demo.h5 -o overview.png",
        "plot demo.h5 --episode 3 -o episode.png",
        "plot demo.h5 --episode traj_3 -o episode.mp4",
        "plot demo.h5 --episode 3 -o episode.html",
    )
    parser.add_argument(
        "-o", "--output", required=True, type=_picture, metavar="FILE", help=", ".join(_SUFFIXES)
    )
    parser.add_argument("--episode", metavar="N", help="its position from 0, or its name")
    add_dataset(parser)
    parser.usage = "%(prog)s PATH [PATH ...] -o FILE [options]"
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> ExitCode:
    # In memory first, so that a fault in reading the dataset is not taken for one in writing.
    content = io.BytesIO()
    _draw(content, arguments)
    _write(arguments.output, content.getvalue())
    print(printable(f"Wrote {arguments.output}"))
    return ExitCode.DONE


def _draw(stream: BinaryIO, arguments: argparse.Namespace) -> None:
    suffix, wanted = arguments.output.suffix.lower(), arguments.episode
    if suffix in _PLAYING and wanted is None:
        raise ValueError(f"A {suffix} file plays one episode. Choose it, as with --episode 0.")
    with our_style():
        episodes = open_episodes(arguments)
        name = os.path.basename(os.path.abspath(as_shown(arguments.path[0])))
        if wanted is None:
            overview_figure(episodes, name).savefig(stream, format=suffix[1:])
            return
        count = len(episodes)
        is_position = wanted.removeprefix("-").isdecimal() and -count <= int(wanted) < count
        scene = Scene(episodes, int(wanted) if is_position else wanted, name)
        if suffix in _PLAYING:
            _PLAYING[suffix](stream, scene)
        else:
            episode_figure(scene).savefig(stream, format=suffix[1:])


def _picture(text: str) -> Path:
    try:
        path = Path(local_path(text, "the output"))
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    if path.suffix.lower() not in _SUFFIXES:
        raise argparse.ArgumentTypeError(f"{text!r} must end in one of {', '.join(_SUFFIXES)}")
    if not path.parent.is_dir():
        raise argparse.ArgumentTypeError(f"the folder {str(path.parent)!r} does not exist")
    return path


def _write(path: Path, content: bytes) -> None:
    try:
        with written_atomically(path) as stream:
            stream.write(content)
    except OSError as error:
        raise OSError(f"Cannot write {path}: {error.strerror}. Choose another -o.") from error
