"""An index that workers build, or that lies in a bucket, gives what a plain load gives."""

import shutil
import uuid

import fsspec
import pytest
from executors import Unkind
from helpers import assert_all_same, load
from samples import write_sample

import jaxtraj

SAMPLES = ["maniskill.h5", "aloha_dataset", "lerobot_dataset", "rlds_dataset"]


def assert_as_without(found, path, **arguments):
    expected = load(path, **arguments)
    assert_all_same(found, expected)
    assert [meta | {"file": ""} for meta in found.meta] == [m | {"file": ""} for m in expected.meta]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("name", SAMPLES)
def test_workers_build_it(name, stream, tmp_path):
    path, executor = write_sample(name, tmp_path).path, Unkind()
    for _ in ("writes it", "reads it"):
        before = len(executor.sent)
        found = load(path, index=tmp_path / "index", stream=stream, executor=executor)
        assert_as_without(found, path)
    assert 0 < before == len(executor.sent)


def test_only_workers_read_the_shards_at_a_url(tmp_path, server):
    class Counting(Unkind):
        def work(self):
            by_driver.extend(server.log)
            super().work()
            server.log.clear()

    path, by_driver = write_sample("rlds_dataset", tmp_path).path, []
    url = server.url(min(path.rglob("features.json")).parent.relative_to(tmp_path))
    found = load(url, stream=True, index=tmp_path / "index", executor=Counting())
    assert sum(x.nbytes for x in (*by_driver, *server.log) if "tfrecord" in x.name) < 100
    assert_as_without(found, path)


def test_a_change_to_what_only_workers_read_is_seen(tmp_path):
    episodes = jaxtraj.from_episodes([{"action": [1.5, 2.5]}] * 2)
    episodes.save(path := tmp_path / "saved")
    load(path, index=tmp_path / "index", executor=Unkind())
    file = path / "episode_000001.h5"
    old, new = (episodes[0]["action"] * n for n in (1, 2))
    file.write_bytes(file.read_bytes().replace(old.tobytes(), new.tobytes()))
    with pytest.warns(UserWarning, match="does not fit"):
        assert jaxtraj.load(path, index=tmp_path / "index")[1]["action"].tolist() == [3, 5]


@pytest.mark.filterwarnings("ignore:Skipped")
def test_the_same_episodes_are_skipped(tmp_path):
    path = write_sample("rlds_dataset", tmp_path).path
    data = bytearray((shard := min(path.rglob("*.tfrecord-*"))).read_bytes())
    data[-20] ^= 1
    shard.write_bytes(data)
    with pytest.raises(jaxtraj.FormatError, match=shard.name):
        load(path, index=tmp_path / "index", executor=Unkind())
    found = load(path, index=tmp_path / "index", executor=Unkind(), on_error="skip")
    assert_as_without(found, path, on_error="skip")
    assert len(found.info["skipped"]) == 1


@pytest.mark.slow
def test_it_lies_in_a_bucket_beside_its_dataset(s3, tmp_path, cache_folder):
    path, client = write_sample("lerobot_dataset", tmp_path).path, fsspec.filesystem("s3", **s3)
    client.put(f"{path}/", url := f"s3://lab/{uuid.uuid4().hex}", recursive=True)
    options = {"stream": True, "storage_options": s3}
    for _ in ("writes it", "reads it on another host"):
        assert_as_without(jaxtraj.load(url, index=f"{url}/index", **options), path)
        shutil.rmtree(cache_folder)
    with pytest.warns(UserWarning, match="another `limit`"):
        jaxtraj.load(url, index=f"{url}/index", limit=1, **options)
    assert len(jaxtraj.load(url, index=f"{url}/index", limit=1, **options)) == 1
    with pytest.raises(OSError, match="is not an index"):
        jaxtraj.load(url, index=f"{url}/meta/info.json", **options)
    assert client.cat_file(f"{url}/meta/info.json") == (path / "meta/info.json").read_bytes()
