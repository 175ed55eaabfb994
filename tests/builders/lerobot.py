"""Small LeRobot datasets, and the edits that people make to them by hand."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import flat, load
from samples.lerobot import expected, marks, stored_episodes, write_dataset, write_lines

import jaxtraj


def written(folder, version="v3.0", cameras=(), change=None, **options):
    episodes = stored_episodes(np.random.default_rng(0), cameras=cameras)
    episodes = [change(episode) for episode in episodes] if change else episodes
    write_dataset(folder, episodes, version, **options)
    return [expected(episode) for episode in episodes]


def edit_info(folder, change):
    path = folder / "meta/info.json"
    info = json.loads(path.read_text())
    change(info)
    path.write_text(json.dumps(info))


def set_column(path, name, values):
    table = pq.read_table(path)
    table = table.drop_columns([name] if name in table.column_names else [])
    pq.write_table(table.append_column(name, values), path)


CAMERA = "obs/images/front"
# The files of episode 1 in v2.1, and of episodes 0 to 2 (video) or 0 to 3 in v3.0.
VIDEO = {
    "v2.1": "videos/chunk-000/observation.images.front/episode_000001.mp4",
    "v3.0": "videos/observation.images.front/chunk-000/file-000.mp4",
}
TABLE = {"v2.1": "data/chunk-000/episode_000001.parquet", "v3.0": "data/chunk-000/file-000.parquet"}
LIST = "meta/episodes/chunk-000/file-000.parquet"
both_versions = pytest.mark.parametrize("version", ["v2.1", "v3.0"])


def survivors(folder, **arguments):
    """The episodes that on_error="skip" keeps, which must have their own frames."""
    with pytest.warns(UserWarning, match="Skipped"):
        episodes = jaxtraj.load(folder, on_error="skip", **arguments)
    for episode in map(flat, episodes):
        assert (marks(episode[CAMERA]) == episode["index"]).all()
    return [meta["episode_index"] for meta in episodes.meta]


def refused(folder, pattern, **arguments):
    with pytest.raises(jaxtraj.FormatError, match=pattern):
        load(folder, **arguments)


def edit_list(folder, version, change):
    """`change` takes and gives the records; in v3.0, those of the first four episodes."""
    if version == "v3.0":
        records = change(pq.read_table(folder / LIST).to_pylist())
        pq.write_table(pa.Table.from_pylist(records), folder / LIST)
    else:
        path = folder / "meta/episodes.jsonl"
        write_lines(path, change([json.loads(line) for line in path.read_bytes().splitlines()]))


FIELD = "videos/observation.images.front/"


def edit_clips(folder, changes):
    """`changes` has `{field: value}` for some of the first four episodes."""

    def changed(record):
        fields = changes.get(record["episode_index"], {})
        return record | {FIELD + name: value for name, value in fields.items()}

    edit_list(folder, "v3.0", lambda records: [changed(record) for record in records])
