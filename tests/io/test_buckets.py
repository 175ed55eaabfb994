"""S3 and Cloud Storage, against real servers on loopback: SeaweedFS and gcp-storage-emulator."""

import itertools
import os
import re
import traceback
import uuid

import jax
import numpy as np
import pytest
from buckets import KEYS
from helpers import assert_same, load, read_in_child
from insides import forget_cached
from samples import write_sample

import jaxtraj

pytestmark = pytest.mark.slow


class Bucket:
    def __init__(self, scheme, options):
        from gcsfs.core import GCSFileSystem
        from s3fs import S3FileSystem

        self.scheme, self.options, self._folder = scheme, options, f"lab/{uuid.uuid4().hex}"
        self._client = (S3FileSystem if scheme == "s3" else GCSFileSystem)(**options)

    def upload(self, folder):
        for path in filter(os.path.isfile, folder.rglob("*")):
            self._client.pipe_file(f"{self._folder}/{path.relative_to(folder)}", path.read_bytes())

    def load(self, name, storage_options=(), **arguments):
        options = self.options | dict(storage_options)
        return load(f"{self.scheme}://{self._folder}/{name}", storage_options=options, **arguments)


@pytest.fixture(params=["s3", "gs"])
def bucket(request):
    return Bucket(request.param, request.getfixturevalue(request.param))


@pytest.mark.parametrize(
    "name", ["maniskill.h5", "aloha_dataset", "lerobot_dataset", "rlds_dataset"]
)
def test_a_download_has_the_files_values(bucket, name, tmp_path):
    sample = write_sample(name, tmp_path)
    bucket.upload(tmp_path)
    for found, expected in zip(bucket.load(name), sample.episodes, strict=True):
        assert_same(found, expected, sample.atol)


@pytest.mark.parametrize("name", ["lerobot_dataset", "rlds_dataset"])
def test_streamed_batches_are_the_local_ones(bucket, name, tmp_path, cache_folder):
    def epoch(episodes):
        pool = 4 if name == "rlds_dataset" else None
        return list(jaxtraj.batches(jaxtraj.StepSource(episodes), 4, pool=pool, num_epochs=1))

    sample = write_sample(name, tmp_path)
    bucket.upload(tmp_path)
    for _ in ("writes the index", "reads it"):
        streamed = bucket.load(name, stream=True, index=tmp_path / "index")
        jax.tree.map(np.testing.assert_array_equal, epoch(streamed), epoch(load(sample.path)))
    assert not list(cache_folder.iterdir())
    assert KEYS["secret"].encode() not in (tmp_path / "index").read_bytes()


def test_nothing_there_is_file_not_found(bucket):
    with pytest.raises(FileNotFoundError, match=f"{bucket.scheme}://lab/"):
        bucket.load("absent")


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_fork_gets_a_client_of_its_own(bucket, tmp_path):
    sample = write_sample("rlds_dataset", tmp_path)
    bucket.upload(tmp_path)
    episodes = bucket.load("rlds_dataset", stream=True)
    found = read_in_child(episodes, 1, "fork")
    np.testing.assert_array_equal(
        found["obs"]["wrist_image"], sample.episodes[1]["obs/wrist_image"]
    )
    assert_same(episodes[2], sample.episodes[2], sample.atol)


def test_an_s3_object_that_is_replaced_during_a_run_is_an_error(s3, tmp_path):
    bucket, sample = Bucket("s3", s3), write_sample("rlds_dataset", tmp_path)
    bucket.upload(tmp_path)
    episodes = bucket.load("rlds_dataset", stream=True)
    for shard in sample.path.rglob("*.tfrecord-*"):
        shard.write_bytes(shard.read_bytes()[::-1])
    bucket.upload(tmp_path)
    forget_cached()
    batches = jaxtraj.batches(jaxtraj.StepSource(episodes), 4, pool=4, on_error="mask")
    with pytest.raises(OSError, match="was changed after it was loaded"):
        list(itertools.islice(batches, 1))


def test_each_read_from_cloud_storage_names_the_generation(gs, tmp_path, monkeypatch):
    """The emulator serves the newest whatever is asked for, so this looks at the requests."""
    from gcsfs.core import GCSFileSystem

    request, addresses = GCSFileSystem._request, []

    async def noting(client, method, address, *args, **kwargs):
        addresses.append(address)
        return await request(client, method, address, *args, **kwargs)

    bucket = Bucket("gs", gs)
    write_sample("rlds_dataset", tmp_path)
    bucket.upload(tmp_path)
    monkeypatch.setattr(GCSFileSystem, "_request", noting)
    bucket.load("rlds_dataset", stream=True)[0]
    reads = [address for address in addresses if "alt=media" in address]
    assert reads and all(re.search(r"&generation=\d+$", address) for address in reads)


def test_a_wrong_s3_key_gets_a_remedy_and_is_not_shown(s3):
    secret = "".join(reversed("terces-gnorw"))
    with pytest.raises(PermissionError, match="AWS_PROFILE.*anon") as caught:
        Bucket("s3", s3).load("anything", {"secret": secret})
    assert secret not in "".join(traceback.format_exception(caught.value))
