"""Choosing the reader for a config."""

from typing import Any

import numpy as np

import jaxtraj
from jaxtraj.openpi._config import openpi_module
from jaxtraj.openpi._droid import Droid
from jaxtraj.openpi._lerobot import LeRobot
from jaxtraj.openpi._samples import Dataset, FrameSize, Samples

FAKE = "fake"
_FAKE_SAMPLES = 1024


def dataset_of(config: Any, data: Any, load_options: dict[str, Any]) -> Dataset:
    if data.rlds_data_dir is not None:
        return Droid(data, config.model.action_horizon, load_options)
    if not isinstance(data.repo_id, str) or not data.repo_id:
        raise ValueError(
            f"`data.repo_id` is {data.repo_id!r}. Set it to a LeRobot dataset, such as "
            "'lab/folding', or set `data.rlds_data_dir`."
        )
    if data.repo_id == FAKE:
        return Fake(config.model)
    return LeRobot(data, config.model.action_horizon, config.batch_size, load_options)


class Fake:
    """The random samples of openpi's debug configs, which openpi itself makes."""

    def __init__(self, model: Any) -> None:
        self._samples = openpi_module("training.data_loader").FakeDataset(model, _FAKE_SAMPLES)

    def read(self, *, frames: bool = True, size: FrameSize | None = None) -> Samples:
        numbers = jaxtraj.from_steps({"number": np.arange(_FAKE_SAMPLES)}, [_FAKE_SAMPLES])
        source = jaxtraj.StepSource(numbers)
        return Samples(source, lambda record, rng: self._samples[int(record["number"])])
