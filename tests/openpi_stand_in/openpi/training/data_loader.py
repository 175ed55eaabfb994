import numpy as np


class FakeDataset:
    def __init__(self, model, count):
        self._horizon = model.action_horizon

    def __getitem__(self, index):
        rng = np.random.default_rng(index)
        return {
            "image": {"base_0_rgb": rng.random((4, 4, 3))},
            "image_mask": {"base_0_rgb": False},
            "state": rng.random(32),
            "actions": rng.random((self._horizon, 32)),
            "token_ar_mask": None,
        }
