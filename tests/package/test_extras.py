"""The requirements admit openpi's versions, and a missing decoder names the format's own extra."""

import sys
import tomllib

import pytest
from helpers import CACHE_MODES, ROOT, load
from packaging.requirements import Requirement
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


def test_every_requirement_admits_openpis_versions():
    lines = (ROOT / ".ci/openpi_versions.txt").read_text().splitlines()
    pins = dict(line.split("==") for line in lines if "==" in line)
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    for_users = [
        line
        for name in ("images", "lerobot", "rlds", "http", "hub", "gcs")
        for line in extras[name]
    ]
    needs = [Requirement(line) for line in project["dependencies"] + for_users]
    pinned = [need for need in needs if need.name in pins]
    assert {"jax", "numpy", "fsspec", "huggingface_hub"} <= {need.name for need in pinned}
    assert [str(need) for need in pinned if pins[need.name] not in need.specifier] == []
