import os
from pathlib import Path


def maybe_download(url):
    """Finds only what the cache has."""
    return Path(os.environ["OPENPI_DATA_HOME"], url.partition("://")[2])
