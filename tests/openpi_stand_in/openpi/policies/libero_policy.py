from dataclasses import dataclass

import numpy as np


def model_inputs(sample, state, base, wrist):
    """Three cameras as uint8 with their channels last; the third is black and masked."""
    frames = [np.asarray(sample[f"observation/{camera}"]) for camera in (base, wrist)]
    frames = [x if x.dtype == np.uint8 else np.uint8(x.transpose(1, 2, 0) * 255) for x in frames]
    names = [f"{place}_0_rgb" for place in ("base", "left_wrist", "right_wrist")]
    return {key: sample[key] for key in ("actions", "prompt") if key in sample} | {
        "state": state,
        "image": dict(zip(names, [*frames, 0 * frames[0]])),
        "image_mask": dict(zip(names, np.array([True, True, False]))),
    }


@dataclass
class LiberoInputs:
    model_type: object

    def __call__(self, sample):
        return model_inputs(sample, sample["observation/state"], "image", "wrist_image")
