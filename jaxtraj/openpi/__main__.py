"""`python -m jaxtraj.openpi norm-stats CONFIG_NAME`."""

import argparse
import json
import sys
from collections.abc import Sequence

from jaxtraj._base.errors import JaxtrajError
from jaxtraj.openpi._config import openpi_module
from jaxtraj.openpi._norm_stats import write_norm_stats


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m jaxtraj.openpi")
    about = "Write the norm_stats.json of one of openpi's configs, without decoding a frame."
    commands = parser.add_subparsers(dest="command", required=True)
    command = commands.add_parser("norm-stats", help=about, description=about)
    command.add_argument("config_name", metavar="CONFIG_NAME", help="such as pi05_libero")
    command.add_argument("--max-frames", type=int, metavar="N", help="use N random samples")
    command.add_argument(
        "--load-options", type=json.loads, metavar="JSON", help="arguments for jaxtraj.load"
    )
    args = parser.parse_args(arguments)
    try:
        config = openpi_module("training.config").get_config(args.config_name)
        write_norm_stats(config, args.max_frames, args.load_options)
    except (JaxtrajError, ImportError, OSError, TypeError, ValueError) as error:
        print(f"error: {error}", *getattr(error, "__notes__", ()), sep="\n", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
