"""Running a config's transforms, and finding out what they do with frames."""

import sys
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import numpy as np

import jaxtraj
from jaxtraj._base.errors import listing
from jaxtraj._base.paths import flatten_tree
from jaxtraj.openpi._samples import FlatRecord, FrameSize, Sample, Samples, resize_argument

# openpi's transforms that hand frames on with at most another name, dtype or order of axes.
_KEEP_PIXELS = {
    "openpi.policies.aloha_policy.AlohaInputs",
    "openpi.policies.droid_policy.DroidInputs",
    "openpi.policies.libero_policy.LiberoInputs",
    "openpi.transforms.AbsoluteActions",
    "openpi.transforms.DeltaActions",
    "openpi.transforms.InjectDefaultPrompt",
    "openpi.transforms.Normalize",
    "openpi.transforms.PadStatesAndActions",
    "openpi.transforms.RepackTransform",
    "openpi.transforms.SubsampleActions",
    "openpi.transforms.TokenizeFASTInputs",
    "openpi.transforms.TokenizePrompt",
}
_RESIZE = "openpi.transforms.ResizeImages"

# Transforms, each with the field of the config that it comes from.
Steps = list[tuple[str, Any]]


def steps_of(data: Any, *groups: str) -> Steps:
    return [(f"data.{group}", step) for group in groups for step in getattr(data, group).inputs]


class Pipeline:
    """From a record to what the last transform returns."""

    def __init__(self, samples: Samples, steps: Steps) -> None:
        self._make, self._steps = samples.make, steps
        self._torch: Any = None

    def __call__(self, record: FlatRecord, rng: np.random.Generator) -> Sample:
        sample = self._make(record, rng)
        if self._torch is not None:
            sample = {key: self._as_tensor(value) for key, value in sample.items()}
        for field, step in self._steps:
            try:
                sample = step(sample)
            except Exception as error:
                if type(step).__module__.startswith("openpi."):  # So the config is at fault.
                    raise ValueError(f"{error!r}. {_blame(field, step, sample)}") from error
                error.add_note(_blame(field, step, sample))
                raise
            if sample is None:
                raise TypeError(f"{type(step).__name__} in `{field}` returned None.")
        return sample

    def try_on(self, record: FlatRecord) -> Sample:
        """The result for one record, which also settles what kind of arrays the transforms get.

        openpi promises them NumPy arrays, but LeRobot hands them tensors, and some rely on that.
        Those get tensors of the PyTorch that openpi has imported.
        """
        try:
            return self(record, np.random.default_rng(0))
        except Exception as error:
            if self._torch is not None or "torch" not in sys.modules:
                raise
            self._torch = sys.modules["torch"]
            try:
                return self(record, np.random.default_rng(0))
            except Exception:
                self._torch = None
                raise error from error.__cause__

    def _as_tensor(self, value: Any) -> Any:
        return self._torch.from_numpy(value) if isinstance(value, np.ndarray) else value


def record_at(samples: Samples, index: int) -> FlatRecord:
    return {path: rows[0, ...] for path, rows in flatten_tree(samples.source.take([index])).items()}


def require_keys(sample: Any, keys: Iterable[str]) -> None:
    for key in keys:
        if not isinstance(sample, Mapping) or key not in sample:
            raise ValueError(
                f"The transforms give no {key!r}, only {listing(sample, 30)}. It must come from "
                "`data.repack_transforms` or `data.data_transforms`."
            )


def size_to_shrink_to(steps: Steps) -> FrameSize | None:
    """The size of openpi's own resize, if only its own transforms see the frames before that."""
    for _, step in steps:
        name = f"{type(step).__module__}.{type(step).__qualname__}"
        if name == _RESIZE:
            return step.height, step.width
        if name not in _KEEP_PIXELS:
            return None
    return None


def shrinking_keeps_the_picture(samples: Samples, steps: Steps, size: FrameSize) -> bool:
    """Tried on noise, since people edit those transforms in their checkouts."""
    last = next(n for n, (_, step) in enumerate(steps) if type(step).__name__ == "ResizeImages")
    pipeline, record = Pipeline(samples, steps[: last + 1]), record_at(samples, 0)
    colour = {path: shape for path, shape in samples.cameras.items() if shape[-1] == 3}
    whole = noise_frames(colour)
    shrunk = {path: jaxtraj.resize(frame, resize_argument(size)) for path, frame in whole.items()}
    expected = pipeline.try_on(record | whole)
    try:
        found = pipeline.try_on(record | shrunk)
        return jax.tree.all(jax.tree.map(_within_a_level, found, expected))
    except Exception:  # They need the stored size.
        return False


def noise_frames(shapes: Mapping[str, tuple[int, ...]]) -> FlatRecord:
    rng = np.random.default_rng(0)
    return {path: rng.integers(256, size=shape, dtype=np.uint8) for path, shape in shapes.items()}


def _within_a_level(found: Any, expected: Any) -> bool:
    found, expected = np.asarray(found), np.asarray(expected)
    if found.dtype == expected.dtype == np.uint8 and found.shape == expected.shape:
        return bool((np.abs(found.astype(np.int16) - expected) <= 1).all())
    return np.array_equal(found, expected)


def _blame(field: str, step: Any, sample: Any) -> str:
    name = type(step).__name__
    note = f"Raised by {name} in `{field}`, on a sample with {listing(sample, 30)}."
    if name.startswith("Tokenize"):
        note += (
            " A prompt comes from `data.prompt_from_task`, if `data.repack_transforms` keeps "
            "'prompt', or from `default_prompt`."
        )
    return note
