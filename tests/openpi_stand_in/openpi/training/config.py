from pathlib import Path
from types import SimpleNamespace

from openpi.transforms import Group

_CONFIGS_DICT = {}


def get_config(name):
    if name not in _CONFIGS_DICT:
        raise ValueError(f"There is no config {name!r}.")
    return _CONFIGS_DICT[name]


class DataConfig(SimpleNamespace):
    repo_id = asset_id = norm_stats = rlds_data_dir = action_space = None
    repack_transforms = data_transforms = model_transforms = Group()
    use_quantile_norm = prompt_from_task = False
    action_sequence_keys, datasets = ("actions",), ()


class TrainConfig(SimpleNamespace):
    seed, resume = 42, False

    @property
    def assets_dirs(self):
        return Path(self.assets_base_dir, self.name)

    @property
    def checkpoint_dir(self):
        return Path(self.checkpoint_base_dir, self.name, self.exp_name)
