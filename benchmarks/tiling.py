"""Larger datasets made of copies of the real recordings. `Group.copy` keeps their chunks."""

import json
from pathlib import Path

import h5py
from harness import SCRATCH


def tiled_maniskill(source: Path, times: int) -> Path:
    target = SCRATCH / f"{source.stem}.x{times}.h5"
    if not target.exists():
        sidecar = json.loads(source.with_suffix(".json").read_text())
        records = sidecar["episodes"] * times
        _copy_groups(source, target, [f"traj_{r['episode_id']}" for r in records], "traj_")
        sidecar["episodes"] = [record | {"episode_id": n} for n, record in enumerate(records)]
        target.with_suffix(".json").write_text(json.dumps(sidecar))
    return target


def tiled_robomimic(source: Path, times: int) -> Path:
    target = SCRATCH / f"{source.stem}.x{times}.hdf5"
    if not target.exists():
        with h5py.File(source) as file:
            names = [f"data/{name}" for name in file["data"]]
        _copy_groups(source, target, names * times, "data/demo_")
    return target


def _copy_groups(source: Path, target: Path, names: list[str], prefix: str) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_suffix(".partial")
    with h5py.File(source) as old, h5py.File(partial, "w") as new:
        if "data" in old:
            new.create_group("data").attrs.update(old["data"].attrs)
        for number, name in enumerate(names):
            old.copy(old[name], new, f"{prefix}{number}")
    partial.rename(target)
