"""Dask, a process pool and submitit, with workers and drivers that are really killed."""

import os
import platform
import signal
import subprocess
import sys
import time
import uuid
from pathlib import Path

import numpy as np
import psutil
import pytest
from builders.exports import frames
from executors import dask_cluster
from helpers import ROOT, assert_all_same, load

import jaxtraj
from jaxtraj.__main__ import main
from jaxtraj._io.remote.download import CachedRemoteFile

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform == "win32", reason="SIGKILL")]

VIDEO = ROOT / "tests/recordings/lerobot/v30_video"


@pytest.fixture(scope="module")
def client():
    with dask_cluster() as client:
        yield client


@pytest.fixture
def source(tmp_path):
    trees = [{"obs": frames([n, n + 1]), "action": np.full(2, n)} for n in range(8)]
    jaxtraj.from_episodes(trees).save(tmp_path / "source")
    return tmp_path / "source"


def test_from_bucket_to_bucket_on_dask(client, s3, tmp_path, count_calls):
    top, options = f"s3://lab/{uuid.uuid4().hex}", {"storage_options": s3}
    executor = client.get_executor(pure=False)
    flags = ["--dask", client.scheduler.address, "--storage-options"]
    flags += [f"{key}={value}" for key, value in s3.items()]
    load(VIDEO).save(f"{top}/video", format="lerobot", executor=executor, **options)
    assert main(["convert", f"{top}/video", f"{top}/jpeg", "--jpeg", "95", *flags]) == 0
    assert main(["index", f"{top}/video", "-o", f"{top}/video.index", *flags]) == 0
    downloads = count_calls(CachedRemoteFile, "download")
    assert main(["check", f"{top}/jpeg", *flags]) == 0
    assert not downloads

    load(VIDEO).save(tmp_path / "video", format="lerobot")
    load(tmp_path / "video").save(tmp_path / "jpeg", jpeg=95)
    indexed = load(f"{top}/video", stream=True, index=f"{top}/video.index", **options)
    assert_all_same(indexed, load(tmp_path / "video"))
    streamed = load(f"{top}/jpeg", stream=True, **options)
    assert_all_same(streamed, expected := load(tmp_path / "jpeg"))
    modes = {"obs/images": "standard", "action": "quantile"}
    fitted = jaxtraj.Normalizer.fit(streamed, modes, executor=executor)
    assert fitted == jaxtraj.Normalizer.fit(expected, modes)
    with pytest.raises(TypeError, match="get_executor"):
        jaxtraj.check(streamed, executor=client)


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="Dask's setting is glibc's")
def test_a_dask_worker_uses_freed_memory_again(client, source):
    def page_faults():
        import resource

        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        for _ in range(100):
            np.ones(1 << 20, np.uint8)
        return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before

    [worker, _] = client.run(os.getpid)
    executor = client.get_executor(pure=False, workers=[worker])
    load(source).save(source.with_name("out"), executor=executor)
    assert executor.submit(page_faults).result() < 2000  # Otherwise 256 for each array.


def test_a_dask_worker_is_killed_in_the_middle_of_an_episode(client, source, s3, tmp_path):
    driver, mark, fatal = os.getpid(), tmp_path / "killed", frames([5])[0]

    def deadly(images):
        if os.getpid() != driver and (images[0] == fatal).all() and not mark.exists():
            mark.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return images

    url, episodes = f"s3://lab/{uuid.uuid4().hex}", load(source, cache="low_dim")
    executor = client.get_executor(pure=False)
    episodes.map({"obs": deadly}).save(url, executor=executor, storage_options=s3)
    assert mark.exists()
    assert_all_same(load(url, storage_options=s3), episodes)


# It stops for good at one episode, wherever that is read, for as long as the file `gate` exists.
DRIVER = """
import os, sys, time
import distributed, jaxtraj
from builders.exports import frames

source, out, gate, scheduler, endpoint = sys.argv[1:]
fatal = frames([5])[0]

def stalling(images):
    while len(images) > 1 and (images[0] == fatal).all() and os.path.exists(gate):
        open(gate + ".reached", "w").close()
        time.sleep(0.05)
    return images

episodes = jaxtraj.load(source, cache="low_dim").map({"obs": stalling})
executor = distributed.Client(scheduler).get_executor(pure=False) if scheduler else None
options = {"endpoint_url": endpoint, "key": "dummy", "secret": "dummydummy"} if endpoint else None
episodes.save(out, executor=executor, storage_options=options)
"""


def wait_until(condition):
    for _ in range(2400):
        if condition():
            return
        time.sleep(0.05)
    pytest.fail("It never happened.")


@pytest.mark.parametrize("place", ["dask and s3", "one process"])
def test_a_killed_driver_is_resumed(place, source, tmp_path, request):
    out, options, addresses = str(tmp_path / "out"), None, ["", ""]
    if place != "one process":
        out, options = f"s3://lab/{uuid.uuid4().hex}", request.getfixturevalue("s3")
        addresses = [request.getfixturevalue("client").scheduler.address, options["endpoint_url"]]
    (gate := tmp_path / "gate").touch()
    with subprocess.Popen([sys.executable, "-c", DRIVER, source, out, gate, *addresses]) as driver:
        try:
            wait_until(lambda: Path(f"{gate}.reached").exists() or driver.poll() is not None)
        finally:
            driver.kill()
    with pytest.raises((jaxtraj.FormatError, FileNotFoundError), match="not finished|No such"):
        load(out, storage_options=options)
    read = []
    episodes = load(source, cache="low_dim").map({"obs": lambda x: read.append(len(x)) or x})
    episodes.save(out, resume=True, storage_options=options)
    gate.unlink()  # The worker that stalled now goes on, late.
    assert 1 <= read.count(2) < len(episodes) - 1
    assert_all_same(load(out, storage_options=options), load(source))


def test_workers_of_the_command_line_end_with_their_driver(source, tmp_path):
    command = [sys.executable, "-m", "jaxtraj", "convert", source, tmp_path / "out"]
    with subprocess.Popen([*command, "--workers", "2"], stderr=subprocess.DEVNULL) as driver:
        try:
            wait_until(lambda: len(psutil.Process(driver.pid).children()) > 1)
            workers = psutil.Process(driver.pid).children()
        finally:
            driver.kill()
    wait_until(lambda: all(has_ended(worker) for worker in workers))
    assert main([*map(str, command[3:]), "--workers", "2", "--resume"]) == 0
    assert_all_same(load(tmp_path / "out"), load(source))


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_submitit(source, tmp_path):
    executor = pytest.importorskip("submitit").LocalExecutor(tmp_path / "jobs")
    (episodes := load(source)[:1]).save(tmp_path / "out", executor=executor)
    assert_all_same(load(tmp_path / "out"), episodes)
