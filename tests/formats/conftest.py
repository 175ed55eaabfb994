import shutil

import pytest
from builders.lerobot import written


@pytest.fixture(scope="module")
def copy_of(tmp_path_factory):
    """Gives a fresh copy of a LeRobot dataset with one camera, which is written only once."""
    clean = {}

    def copy(version, frames="h264"):
        if (version, frames) not in clean:
            clean[version, frames] = tmp_path_factory.mktemp("clean")
            written(clean[version, frames], version, ["front"], frames=frames)
        return shutil.copytree(clean[version, frames], tmp_path_factory.mktemp("copy") / "set")

    return copy
