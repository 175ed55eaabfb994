"""`rlds_data_dir`: DROID's samples as openpi draws them, without TensorFlow."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

import jaxtraj
from jaxtraj._load.edits import Edits
from jaxtraj.openpi._ranges import name_of, read_ranges, steps_in
from jaxtraj.openpi._samples import FlatRecord, FrameSize, Sample, Samples, load, resize_argument

_EXTERIOR = ("obs/exterior_image_1_left", "obs/exterior_image_2_left")
_WRIST = "obs/wrist_image_left"
_CAMERAS = (*_EXTERIOR, _WRIST)
_FRAME_SHAPE = (180, 320, 3)
_JOINTS, _GRIPPER = "obs/joint_position", "obs/gripper_position"
_GRIPPER_ACTION = "action_dict/gripper_position"
_JOINT_ACTIONS = {
    "JOINT_POSITION": "action_dict/joint_position",
    "JOINT_VELOCITY": "action_dict/joint_velocity",
}
_INSTRUCTIONS = ("language_instruction", "language_instruction_2", "language_instruction_3")


class Droid:
    def __init__(self, data: Any, horizon: int, options: dict[str, Any]) -> None:
        # Without an action space, openpi takes the velocities.
        space = data.action_space
        name = "JOINT_VELOCITY" if space is None else getattr(space, "name", None)
        if name not in _JOINT_ACTIONS:
            raise ValueError(
                "`data.action_space` must be DroidActionSpace.JOINT_POSITION or JOINT_VELOCITY, "
                f"not {space!r}."
            )
        weights = [dataset.weight for dataset in data.datasets]
        if not math.isclose(sum(weights), 1) or min(weights) < 0:
            raise ValueError(
                f"`data.datasets` has the weights {weights}. They must add up to 1, and none may "
                "be negative."
            )
        if Edits(options.get("edits")).tasks():
            raise ValueError(
                "`edits` gives tasks, but DROID's prompts are drawn from its three stored "
                "instructions. Remove those lines, or drop their episodes."
            )
        self._folder = str(data.rlds_data_dir).rstrip("/")
        self._datasets = {n: d for n, d in enumerate(data.datasets) if d.weight > 0}
        self._actions = (_JOINT_ACTIONS[name], _GRIPPER_ACTION)
        self._horizon, self._options = horizon, options

    def read(self, *, frames: bool = True, size: FrameSize | None = None) -> Samples:
        parts = {n: self._episodes(n, frames, size) for n in self._datasets}
        episodes = jaxtraj.concat({str(n): part for n, part in parts.items()})
        episodes = episodes.select(["*", *_INSTRUCTIONS, "episode_id", "step_id"])
        offsets = dict.fromkeys(self._actions, range(self._horizon))
        source = jaxtraj.WindowSource(episodes, offsets, anchors="kept")
        names = [name_of(meta) for meta in episodes.meta]

        def make(record: FlatRecord, rng: np.random.Generator) -> Sample:
            camera, instruction = divmod(rng.integers(6), 3)
            text = record[_INSTRUCTIONS[instruction]].item()
            step = f"{names[int(record['episode_id'])]}--{int(record['step_id'])}"
            return {
                "actions": np.concatenate([record[path] for path in self._actions], axis=-1),
                "observation": {
                    "image": record[_EXTERIOR[camera]].copy(),
                    "wrist_image": record[_WRIST].copy(),
                    "joint_position": record[_JOINTS].copy(),
                    "gripper_position": record[_GRIPPER].copy(),
                },
                "prompt": text.encode(errors="surrogateescape"),
                "step_id": step.encode(errors="surrogateescape"),
            }

        weights = {str(n): dataset.weight for n, dataset in self._datasets.items()}
        shares = {"balance": "dataset", "weights": weights} if len(weights) > 1 else {}
        return Samples(source, make, dict.fromkeys(_CAMERAS, _FRAME_SHAPE), shares)

    def _episodes(self, number: int, frames: bool, size: FrameSize | None) -> "jaxtraj.Episodes":
        """The successful episodes of one dataset. The leaf `kept` marks the steps to train on."""
        dataset, field = self._datasets[number], f"data.datasets[{number}]"
        path = f"{self._folder}/{dataset.name}/{dataset.version}"
        listed = dataset.filter_dict_path
        ranges = None if listed is None else read_ranges(listed, f"{field}.filter_dict_path")
        numbers = [_JOINTS, _GRIPPER, *self._actions]
        options: dict[str, Any] = {
            "format": "rlds",
            "split": "train",
            "keys": [*(_CAMERAS if frames else ()), *numbers, *_INSTRUCTIONS],
            "resize": dict.fromkeys(_CAMERAS, resize_argument(size)) if size else None,
            "stream": "://" in path,
        } | self._options
        if not frames:
            del options["resize"]
        if options.get("index") is not None and len(self._datasets) > 1:
            options["index"] = f"{options['index']}.{number}"
        own_choice = options.pop("where", None) or (lambda meta: True)
        has_steps: dict[str, bool] = {}

        def is_chosen(meta: Mapping[str, Any]) -> bool:
            if "success" not in meta.get("file_path", "") or not own_choice(meta):
                return False
            has_steps[name_of(meta)] = bool(steps_in(meta, ranges).any())
            return has_steps[name_of(meta)]

        try:
            episodes = load(path, where=is_chosen, **options)
        except FileNotFoundError as error:
            raise FileNotFoundError(
                f"`data.rlds_data_dir` and `{field}` lead to {path}, which is no dataset. "
                f"`data.rlds_data_dir` is the folder above {dataset.name!r}."
            ) from error
        except jaxtraj.JaxtrajError as error:
            if has_steps and not any(has_steps.values()):
                raise ValueError(
                    f"`{field}.filter_dict_path` keeps no step of {path}. Its keys must be like "
                    f"{next(iter(has_steps))!r}; it may be for another version of the dataset."
                ) from None
            error.add_note(
                f"`{field}` must have DROID's layout, and episodes with 'success' in `file_path`."
            )
            raise
        return episodes.derive("kept", lambda _, meta: steps_in(meta, ranges), keys=[])
