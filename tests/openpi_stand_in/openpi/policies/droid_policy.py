from dataclasses import dataclass

import numpy as np
from openpi.policies.libero_policy import model_inputs


@dataclass
class DroidInputs:
    model_type: object

    def __call__(self, sample):
        state = np.hstack([sample[f"observation/{part}_position"] for part in ("joint", "gripper")])
        inputs = model_inputs(sample, state, "exterior_image_1_left", "wrist_image_left")
        return inputs | {"prompt": sample["prompt"].decode()}
