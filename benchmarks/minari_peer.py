"""Minari's own writer and reader. It runs in the peer's environment, which has no jaxtraj."""

import itertools
import json
import os
import sys
import time
import warnings
from pathlib import Path

import minari
import minari.dataset._storages.arrow_storage  # Imported on first use, which is not reading.
import minari.dataset._storages.hdf5_storage
from minari.data_collector import EpisodeBuffer


def write(source: str, target: str, data_format: str, count: str) -> None:
    """A dataset of `count` episodes, repeating those of `source`."""
    old = minari.MinariDataset(Path(source) / "data")
    names = ("observations", "actions", "rewards", "terminations", "truncations", "infos")
    episodes = list(old.iterate_episodes())
    for episode in episodes:  # Lists, as the recorder holds them.
        episode.infos.update({key: values.tolist() for key, values in episode.infos.items()})
    buffers = [
        EpisodeBuffer(id=number, seed=number, **{name: getattr(episode, name) for name in names})
        for number, episode in zip(range(int(count)), itertools.cycle(episodes))
    ]
    os.environ["MINARI_DATASETS_PATH"] = str(Path(target).parent)
    warnings.simplefilter("ignore")  # About the author's name and the like.
    spaces = {"observation_space": old.observation_space, "action_space": old.action_space}
    minari.create_dataset_from_buffers(
        Path(target).name, buffers, data_format=data_format, **spaces
    )


def read(path: str) -> dict[str, float]:
    began = time.perf_counter()
    episodes = list(minari.MinariDataset(Path(path) / "data").iterate_episodes())
    return {"seconds": time.perf_counter() - began, "episodes": len(episodes)}


if __name__ == "__main__":
    print(json.dumps({"write": write, "read": read}[sys.argv[1]](*sys.argv[2:])))
