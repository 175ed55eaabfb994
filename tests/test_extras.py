"""A missing decoder shows at load, in every cache mode, and names the format's own extra."""

import sys

import pytest
from helpers import CACHE_MODES, load
from samples import write_sample

EXTRAS = {
    "aloha_compressed": "images",
    "lerobot_images": "lerobot",
    "minari_jpeg": "minari",
    "minari_parquet": "minari",
    "rlds_dataset": "rlds",
}


@pytest.mark.parametrize("name", EXTRAS)
def test_without_image_decoders(name, tmp_path, monkeypatch):
    sample = write_sample(name, tmp_path)
    for module in ("simplejpeg", "imagecodecs", "PIL.Image"):
        monkeypatch.setitem(sys.modules, module, None)
    for cache in CACHE_MODES:
        with pytest.raises(ImportError, match=rf'pip install "jaxtraj\[{EXTRAS[name]}\]"'):
            load(sample.path, cache=cache, on_error="skip")
    assert len(load(sample.path, keys="action")) == len(sample.episodes)
