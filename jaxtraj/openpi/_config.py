"""Importing openpi, and checking its `TrainConfig` and the options that come with it."""

import importlib
from collections.abc import Mapping
from types import ModuleType
from typing import Any

from jaxtraj._base.arguments import whole_number

_FIELDS = ("data", "model", "batch_size", "assets_dirs")
_SET_FOR_LOAD = dict.fromkeys(("keys", "exclude", "rename"), "`data.repack_transforms`")


def openpi_module(name: str) -> ModuleType:
    try:
        return importlib.import_module(f"openpi.{name}")
    except ModuleNotFoundError as error:
        if not f"openpi.{name}.".startswith(f"{error.name}."):  # One of its dependencies.
            raise
        raise ImportError(
            "jaxtraj.openpi needs openpi. Add jaxtraj to the environment of your openpi checkout, "
            "and run it there."
        ) from error


def data_config_of(config: Any) -> Any:
    """openpi's `DataConfig`, which has the dataset, the transforms and the statistics."""
    for field in _FIELDS:
        if not hasattr(config, field):
            raise TypeError(
                f"`config` must be openpi's TrainConfig, but this {type(config).__name__} has no "
                f"`{field}`. For a name, pass openpi.training.config.get_config(name)."
            )
    whole_number("batch_size", config.batch_size, least=1)
    whole_number("model.action_horizon", config.model.action_horizon, least=1)
    return config.data.create(config.assets_dirs, config.model)


def checked_options(name: str, options: Any, set_by: Mapping[str, str]) -> dict[str, Any]:
    """`set_by` has the options that may not be given, each with what decides it."""
    if options is None:
        return {}
    if not isinstance(options, Mapping):
        raise TypeError(f"`{name}` must be a dict of keyword arguments, not {options!r}.")
    for option, owner in set_by.items():
        if option in options:
            raise ValueError(f"`{name}` cannot have {option!r}, which follows from {owner}.")
    return dict(options)


def checked_load_options(options: Any) -> dict[str, Any]:
    return checked_options("load_options", options, _SET_FOR_LOAD)
