"""Small datasets of every format, written without the library, with the values they hold.

Each module here has `WRITERS`, a mapping from a file or folder name to `write(path, rng)`, which
returns a `Sample`. The conformance tests run over all of them, and the manual's examples find
each under its name. Those that load only with `options` are in `NEEDING_OPTIONS` instead.
"""

import dataclasses
import importlib
import pkgutil
from pathlib import Path

import numpy as np


@dataclasses.dataclass
class Sample:
    """At least four episodes of at least two steps, with `action` and a leaf of 4 KiB a step.

    Attributes:
        episodes: For each episode, the default selection as `{path: array of T rows}`.
        next_obs: For each, `{"next_obs/...": array}`; `None` if the format cannot give it.
        atol: How far uint8 pixels may be off, for a lossy codec.
    """

    path: Path
    format: str
    episodes: list
    next_obs: list | None = None
    atol: int = 0
    options: dict | None = None


def writers(with_options=False):
    names = (module.name for module in pkgutil.iter_modules(__path__))
    modules = [importlib.import_module(f"{__name__}.{name}") for name in names]
    tables = [module.WRITERS for module in modules]
    tables += [getattr(module, "NEEDING_OPTIONS", {}) for module in modules if with_options]
    return {name: write for table in tables for name, write in table.items()}


def write_sample(name, folder):
    return writers(with_options=True)[name](Path(folder) / name, np.random.default_rng(0))
