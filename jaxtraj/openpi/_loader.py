"""`create_data_loader`."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np

import jaxtraj
from jaxtraj._base.arguments import whole_number
from jaxtraj._base.paths import Tree, flatten_tree
from jaxtraj.openpi._config import (
    checked_load_options,
    checked_options,
    data_config_of,
    openpi_module,
)
from jaxtraj.openpi._datasets import FAKE, dataset_of
from jaxtraj.openpi._samples import Dataset, Sample, Samples
from jaxtraj.openpi._transforms import (
    Pipeline,
    Steps,
    record_at,
    require_keys,
    shrinking_keeps_the_picture,
    size_to_shrink_to,
    steps_of,
)

_SET_FOR_BATCHES = {
    "batch_size": "`config.batch_size`",
    "device": "the argument `sharding`",
    "shuffle": "the argument `shuffle`",
    "start": "the argument `start`",
    "record_transform": "`data.data_transforms`",
}


class DataLoader:
    """What `create_data_loader` returns. Each `iter` of it begins at batch `start`."""

    def __init__(self, data_config: Any, batches: Any, num_batches: int | None) -> None:
        self._data_config, self._batches, self._num_batches = data_config, batches, num_batches

    def data_config(self) -> Any:
        """openpi's `DataConfig`, whose statistics go into each checkpoint."""
        return self._data_config

    def __iter__(self) -> Iterator[tuple[Any, jax.Array]]:
        observation = openpi_module("models.model").Observation
        batches = iter(self._batches)
        try:
            for batch in itertools.islice(batches, self._num_batches):
                yield observation.from_dict(batch), batch["actions"]
        finally:
            batches.close()


def create_data_loader(
    config: Any,
    *,
    sharding: jax.sharding.Sharding | None = None,
    shuffle: bool = False,
    num_batches: int | None = None,
    skip_norm_stats: bool = False,
    start: int | None = None,
    load_options: Mapping[str, Any] | None = None,
    batch_options: Mapping[str, Any] | None = None,
) -> DataLoader:
    """Takes the place of openpi's function of this name, and gives `(Observation, actions)`.

    The config's own transforms run on each sample. On several hosts, each reads its own rows of
    the batch, and all must make this call.

    Args:
        config: openpi's `TrainConfig`.
        sharding: Of each batch. By default, its rows are split over all devices.
        shuffle: Whether the order is random, by `config.seed`.
        num_batches: How many batches to give, from `start` on. `None` goes on for ever.
        skip_norm_stats: Leaves states and actions unnormalised.
        start: The number of the first batch. By default 0, or with `config.resume` the step
            after the latest checkpoint.
        load_options: More arguments for `jaxtraj.load`, such as `cache`.
        batch_options: More arguments for `jaxtraj.batches`, such as `num_threads`.

    Examples:
        >>> loader = jaxtraj.openpi.create_data_loader(config, shuffle=True)
        >>> observation, actions = next(iter(loader))
        >>> actions.shape == (config.batch_size, config.model.action_horizon, 32)
        True
    """
    load_options = checked_load_options(load_options)
    batch_options = _checked_batch_options(batch_options)
    if num_batches is not None:
        num_batches = whole_number("num_batches", num_batches, least=0)
    data = data_config_of(config)
    start = _first_step(config) if start is None else whole_number("start", start, least=0)
    seed = whole_number("seed", config.seed, least=0)
    _require_even_split(config.batch_size, sharding)
    steps = [
        *steps_of(data, "repack_transforms", "data_transforms"),
        ("data.norm_stats", _normalize(config, data, skip_norm_stats)),
        *steps_of(data, "model_transforms"),
    ]
    samples = _read(dataset_of(config, data, load_options), steps, "resize" not in load_options)
    checked_options(
        "batch_options", batch_options, dict.fromkeys(samples.shares, "`data.datasets`")
    )
    pipeline = Pipeline(samples, steps)
    _require_model_inputs(pipeline.try_on(record_at(samples, 0)), steps)

    def transform(record: Tree, rng: np.random.Generator) -> Sample:
        return _for_devices(pipeline(flatten_tree(record), rng))

    options: dict[str, Any] = {"seed": seed, "remainder": "drop"}
    if data.repo_id == FAKE:
        # openpi makes these with JAX, which from our threads can deadlock simulated devices.
        options["num_threads"] = 0
    batches = jaxtraj.batches(
        samples.source,
        config.batch_size,
        shuffle=shuffle,
        start=start,
        record_transform=transform,
        device="all" if sharding is None else sharding,
        **(options | samples.shares | batch_options),
    )
    return DataLoader(data, batches, num_batches)


def _checked_batch_options(options: Any) -> dict[str, Any]:
    options = checked_options("batch_options", options, _SET_FOR_BATCHES)
    if options.get("on_error") == "mask":
        raise ValueError(
            "`batch_options` cannot have on_error='mask': openpi knows no such mask, and would "
            "train on the zeros. Leave damaged episodes out with load_options={'on_error': "
            "'skip', 'cache': 'disk'}."
        )
    if options.get("remainder") == "pad":
        raise ValueError(
            "`batch_options` cannot have remainder='pad': openpi knows no such mask, and would "
            "train on the filling. Use 'drop' or 'keep'."
        )
    return options


def _require_even_split(batch_size: int, sharding: jax.sharding.Sharding | None) -> None:
    parts = jax.device_count()
    if sharding is not None:
        parts = sharding.num_devices // sharding.shard_shape((sharding.num_devices,))[0]
    if batch_size % parts:
        raise ValueError(
            f"`batch_size` is {batch_size}, which cannot be split evenly over {parts} devices."
        )


def _require_model_inputs(sample: Sample, steps: Steps) -> None:
    require_keys(sample, ("image", "image_mask", "state", "actions"))
    width = np.shape(sample["actions"])[-1]
    for _, step in steps:
        # openpi's padding lets wider actions pass, and its model then fails on their shape.
        if type(step).__name__ == "PadStatesAndActions" and width > step.model_action_dim:
            raise ValueError(
                f"`model.action_dim` is {step.model_action_dim}, but the actions have {width} "
                "dimensions."
            )


def _first_step(config: Any) -> int:
    """Checkpoint n is saved after step n, which took batch n."""
    if not config.resume or not config.checkpoint_dir.exists():
        return 0
    # Orbax gives a checkpoint its plain number only once it is complete.
    folders = [path for path in config.checkpoint_dir.iterdir() if path.is_dir()]
    latest = max((int(path.name) for path in folders if path.name.isdecimal()), default=0)
    return latest + 1 if latest else 0  # openpi starts afresh if it has only checkpoint 0.


def _normalize(config: Any, data: Any, skip: bool) -> Any:
    is_needed = not skip and data.repo_id != FAKE
    if is_needed and data.norm_stats is None:
        raise ValueError(
            f"`data.norm_stats` is None: openpi found no norm_stats.json for {data.asset_id!r}. "
            f"Run `python -m jaxtraj.openpi norm-stats {config.name}`, or correct `data.assets`."
        )
    norm_stats = data.norm_stats if is_needed else {}
    return openpi_module("transforms").Normalize(norm_stats, use_quantiles=data.use_quantile_norm)


def _read(dataset: Dataset, steps: Steps, may_shrink: bool) -> Samples:
    size = size_to_shrink_to(steps) if may_shrink else None
    samples = dataset.read(size=size)
    if size is None or shrinking_keeps_the_picture(samples, steps, size):
        return samples
    del samples  # Its frames may fill much of the memory.
    return dataset.read()


def _for_devices(sample: Sample) -> Sample:
    """Without text, and with floats narrowed as they are on openpi's way to a device."""
    result: Sample = {}
    for key, value in sample.items():
        if isinstance(value, Mapping):
            result[key] = _for_devices(dict(value))
        elif value is not None:
            array = np.asarray(value)
            if array.dtype.kind == "f":
                result[key] = array.astype(jax.dtypes.canonicalize_dtype(array.dtype), copy=False)
            elif array.dtype.kind not in "OSTU":
                result[key] = array
    return result
