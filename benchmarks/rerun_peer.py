"""Rerun's block shuffle over a LeRobot dataset. Runs in its environment, and prints JSON.

It needs `rerun-sdk[catalog,dataloader]`. It also needs `ffmpeg`.
Its server listens on loopback, and its analytics are off.
"""

import itertools
import json
import os
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

BLOCK, BUFFER, WARM_BATCHES, BATCHES = 128, 256, 8, 64


def switch_off_analytics(folder: Path) -> None:
    """In both ways that Rerun honours: the variable `CI`, and a config file."""
    for name in list(os.environ):
        if name.startswith(("OTEL_", "RERUN_", "FORCE_RERUN_", "TELEMETRY_")):
            del os.environ[name]
    os.environ["CI"] = "1"
    os.environ.update({f"XDG_{kind}_HOME": str(folder) for kind in ("CONFIG", "DATA", "CACHE")})
    config = folder / "rerun/analytics.json"
    config.parent.mkdir()
    settings = {"analytics_enabled": False, "analytics_id": "off", "metadata": {}}
    paths = {"config_file_path": str(config), "data_dir_path": str(folder / "pending")}
    config.write_text(json.dumps(settings | paths))


def resized(cameras: list[str], size: list[int], samples: list[dict[str, Any]]) -> Any:
    """Each frame before it is stacked, with PyTorch's quick filter for uint8."""
    import torch

    for sample, key in itertools.product(samples, cameras):
        frame = sample[key][None]
        sample[key] = torch.nn.functional.interpolate(frame, size, mode="bilinear", antialias=True)[
            0
        ]
    return torch.utils.data.default_collate(samples)


def measure(folder: Path, root: Path, actions: int, size: list[int], batch_size: int) -> dict:
    """Samples a second, by the number of workers. Converting the dataset is not timed."""
    switch_off_analytics(folder)
    import rerun
    import torch
    from rerun.chunk import OptimizationProfile
    from rerun.experimental import LeRobotReader, dataloader

    reader, converted = LeRobotReader(root), folder / "rrd"
    converted.mkdir()
    # Rerun encodes video with B-frames anew, which is slow. All episodes have the same frames.
    store = reader.stream(0).collect(optimize=OptimizationProfile.OBJECT_STORE)
    for episode in reader.episodes():
        name = f"episode_{episode:06}"
        store.write_rrd(converted / f"{name}.rrd", application_id="peer", recording_id=name)

    features = json.loads((root / "meta/info.json").read_text())["features"]
    cameras = [key for key, feature in features.items() if feature["dtype"] == "video"]
    field, numbers = dataloader.Field, dataloader.NumericDecoder
    fields = {
        key: field(f"/{key}:VideoStream:sample", dataloader.VideoFrameDecoder(codec="h264"))
        for key in cameras
    }
    fields["state"] = field("/observation.state:Scalars:scalars", numbers())
    fields["action"] = field("/action:Scalars:scalars", numbers(), window=tuple(range(actions)))

    rates = {}
    with rerun.server.Server(
        host="127.0.0.1", datasets={"peer": converted}, temporary=True
    ) as host:
        for workers in (2, 0):
            dataset = dataloader.RerunIterableDataset(
                dataloader.DataSource(host.client().get_dataset("peer")),
                "frame_index",
                fields,
                fetch_block_size=BLOCK,
                shuffle_strategy=dataloader.BlockShuffle(BUFFER),
            )
            batches = iter(
                torch.utils.data.DataLoader(
                    dataset,
                    batch_size,
                    num_workers=workers,
                    collate_fn=partial(resized, cameras, size),
                    multiprocessing_context="spawn" if workers else None,
                )
            )
            for batch in itertools.islice(batches, WARM_BATCHES):
                assert list(batch[cameras[0]].shape) == [batch_size, 3, *size]
            began = time.perf_counter()
            count = sum(len(batch["state"]) for batch in itertools.islice(batches, BATCHES))
            rates[workers] = count / (time.perf_counter() - began)
            del batches
    return rates


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        found = measure(Path(scratch), Path(sys.argv[1]), *map(json.loads, sys.argv[2:]))
    print("\n" + json.dumps(found))
