"""The public names."""

from jaxtraj._arrays.resize import resize
from jaxtraj._base.errors import FormatError, JaxtrajError
from jaxtraj._batches.batches import batches
from jaxtraj._checks.check import check
from jaxtraj._devices.device_source import DeviceSource
from jaxtraj._devices.transfer import device_put
from jaxtraj._episodes import pytree  # noqa: F401
from jaxtraj._episodes.build import from_episodes, from_steps
from jaxtraj._episodes.concat import concat
from jaxtraj._episodes.episodes import Episodes
from jaxtraj._episodes.synchronize import synchronize
from jaxtraj._load.load import load
from jaxtraj._normalize.flatten import flatten
from jaxtraj._normalize.normalizer import Normalizer
from jaxtraj._sampling.goals import Future
from jaxtraj._sampling.sampler import Sampler
from jaxtraj._sampling.sources import EpisodeSource, StepSource, WindowSource
from jaxtraj._stats.accumulators import Stats
from jaxtraj._stats.stats import stats
from jaxtraj._write.writer import Writer

__all__ = [
    "DeviceSource",
    "EpisodeSource",
    "Episodes",
    "FormatError",
    "Future",
    "JaxtrajError",
    "Normalizer",
    "Sampler",
    "Stats",
    "StepSource",
    "WindowSource",
    "Writer",
    "batches",
    "check",
    "concat",
    "device_put",
    "flatten",
    "from_episodes",
    "from_steps",
    "load",
    "resize",
    "stats",
    "synchronize",
]
