import tempfile
import zipfile
from pathlib import Path

import numpy as np
import zarr

from samples import Sample

LENGTHS = (6, 13, 2, 9, 4, 11)
BLOSC = {"id": "blosc", "cname": "zstd", "clevel": 5, "shuffle": 2}


def stored_arrays(rng, rows):
    return {
        "action": rng.normal(size=(rows, 2)).astype(np.float32),
        "img": rng.integers(0, 256, (rows, 32, 32, 3)).astype(np.float32),
        "n_contacts": rng.integers(1, 9, rows),
        "reward": rng.random(rows),
        "state": rng.normal(size=(rows, 5)).astype(np.float32),
    }


def write_buffer(path, arrays, lengths, chunk_rows=5, zarr_format=2, **options):
    """`options` go to zarr for each array of `data`."""
    group = zarr.open_group(path, mode="w", zarr_format=zarr_format)
    group.create_group("meta").create_array("episode_ends", data=np.cumsum(lengths, dtype=np.int64))
    data = group.create_group("data")
    for name, values in arrays.items():
        defaults = {"chunks": (chunk_rows, *values.shape[1:])}
        if zarr_format == 2:
            defaults["compressors"] = BLOSC
        data.create_array(name, data=values, **(defaults | options))
    return path


def zipped(folder, path, compression=zipfile.ZIP_STORED, top=""):
    with zipfile.ZipFile(path, "w", compression) as archive:
        for file in sorted(filter(lambda file: file.is_file(), folder.rglob("*"))):
            archive.write(file, top + file.relative_to(folder).as_posix())
    return path


def expected(arrays, lengths):
    paths = {name: name if name in ("action", "reward") else f"obs/{name}" for name in arrays}
    return [
        {paths[name]: values[end - length : end] for name, values in arrays.items()}
        for length, end in zip(lengths, np.cumsum(lengths))
    ]


def write(path, rng, **options):
    arrays = stored_arrays(rng, sum(LENGTHS))
    return Sample(write_buffer(path, arrays, LENGTHS, **options), "zarr", expected(arrays, LENGTHS))


def write_zip(path, rng):
    with tempfile.TemporaryDirectory() as folder:
        sample = write(Path(folder), rng, chunk_rows=16)
        return Sample(zipped(sample.path, path), "zarr", sample.episodes)


WRITERS = {
    "replay_buffer.zarr": write,
    "replay_buffer.zarr.zip": write_zip,
    "replay_buffer_v3.zarr": lambda path, rng: write(path, rng, zarr_format=3, chunk_rows=16),
}
