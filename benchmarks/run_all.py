"""Runs every benchmark, each in a process of its own, and draws the chart of the manual.

python benchmarks/run_all.py [--chart FILE] [NAME ...]
"""

import argparse
import dataclasses
import importlib
import json
from pathlib import Path

from harness import SCRATCH, Row, in_own_process, report

NAMES = [
    *("lerobot_video", "rlds_frames", "maniskill_demos", "robomimic_windows", "minari_and_zarr"),
    *("device_feeding", "mixtures", "normalisation", "billion_steps", "start_up"),
    *("own_arrays", "saved_jpeg", "goals", "grain_pipelines", "downloads", "streaming"),
    *("recordings", "segments", "openpi_loader", "clusters", "shuffled_video"),
    *("streamed_shuffle", "gil_share"),
]
LOADERS = ("ManiSkill", "robomimic", "`LeRobotDataset`", "tf.data", "iterate_episodes", "slicing")
LOADERS += ("openpi", "Rerun")
# In these rows we read a copy that is quicker to read, and the peer decodes the original.
PREPARED = ('"disk"', "jpeg=")
DARK, LIGHT = "#2a78b8", "#a9cce8"


def draw(rows: list[Row], path: Path) -> None:
    """How many times quicker than each format's own loader."""
    from matplotlib.figure import Figure
    from matplotlib.patches import Patch

    rows = [row for row in rows if row.against.startswith(LOADERS) and row.unit != "MB"][::-1]
    figure = Figure(figsize=(11, 0.3 * len(rows) + 1.3), layout="constrained")
    axes = figure.subplots()
    for place, row in enumerate(rows):
        is_prepared = any(sign in row.work for sign in PREPARED)
        axes.barh(place, row.ratio - 1, left=1, color=LIGHT if is_prepared else DARK)
        figures = f"{row.ratio:.{0 if row.ratio >= 10 else 1}f}x"
        axes.text(max(row.ratio, 1) * 1.05, place, figures, va="center")
    labels = [f"{row.work}  ({row.against.split()[0].strip(',')})" for row in rows]
    axes.set_yticks(range(len(rows)), [label.replace("`", "") for label in labels])
    axes.set(
        xscale="log", xlim=(0.7, 2 * max(row.ratio for row in rows)), ylim=(-0.6, len(rows) - 0.4)
    )
    axes.set_xlabel("Times the speed of the loader in brackets")
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.spines[["top", "right"]].set_visible(False)
    kinds = {DARK: "Both read the dataset as it is", LIGHT: "Ours was decoded or converted first"}
    handles = [Patch(color=colour, label=label) for colour, label in kinds.items()]
    figure.legend(handles=handles, loc="outside upper right", ncols=2, frameon=False)
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=NAMES, help="by default, all")
    parser.add_argument("--chart", type=Path, help="draws the latest result of every benchmark")
    parser.add_argument("--json", action="store_true", help="runs one here, and prints its rows")
    args = parser.parse_args()
    if args.json:
        rows = importlib.import_module(args.names[0]).rows()
        print(json.dumps(list(map(dataclasses.asdict, rows))))
        return

    SCRATCH.mkdir(parents=True, exist_ok=True)
    for name in args.names:
        results = in_own_process(Path(__file__), "--json", name, shows_log=True)
        (SCRATCH / f"{name}.json").write_text(json.dumps(results))
        print(f"\n{name}\n")
        report(Row(**fields) for fields in results)
    if args.chart:
        saved = [path for name in NAMES if (path := SCRATCH / f"{name}.json").exists()]
        draw(
            [Row(**fields) for path in saved for fields in json.loads(path.read_text())], args.chart
        )


if __name__ == "__main__":
    main()
