"""Real servers on loopback: SeaweedFS for S3, and gcp-storage-emulator."""

import contextlib
import os
import shutil
import socket
import subprocess
import sys
import time

import fsspec
import pytest

KEYS = {"key": "dummy", "secret": "dummydummy"}


def free_ports(count):
    with contextlib.ExitStack() as stack:
        listeners = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [listener.getsockname()[1] for listener in listeners]


@contextlib.contextmanager
def running(command, port, **environment):
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, env=os.environ | environment, **quiet) as process:
        try:
            for _ in range(600):
                assert process.poll() is None, f"{command[0]} ended"
                with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                    break
                time.sleep(0.1)
            yield f"http://127.0.0.1:{port}"
        finally:
            process.kill()


@pytest.fixture(scope="session")
def s3(tmp_path_factory):
    if (weed := shutil.which("weed")) is None:
        pytest.skip("SeaweedFS is absent; install seaweedfs from conda-forge")
    parts = [
        f"{part}.port{kind}"
        for part in ("s3", "master", "volume", "filer")
        for kind in ("", ".grpc")
    ]
    ports = dict(zip(parts, free_ports(len(parts))))
    command = [
        *(weed, "server", f"-dir={tmp_path_factory.mktemp('weed')}", "-s3", "-s3.port.iceberg=0"),
        *("-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false"),
        "-master.volumeSizeLimitMB=64",
        *(f"-{part}={port}" for part, port in ports.items()),
    ]
    keys = {"AWS_ACCESS_KEY_ID": KEYS["key"], "AWS_SECRET_ACCESS_KEY": KEYS["secret"]}
    with running(command, ports["s3.port"], **keys) as endpoint:
        options = {"endpoint_url": endpoint, **KEYS}
        fsspec.filesystem("s3", **options).mkdir("lab")
        yield options


@pytest.fixture(scope="session")
def gs():
    [port] = free_ports(1)
    command = [sys.executable, "-m", "gcp_storage_emulator", "start", "--host", "127.0.0.1"]
    with running(
        [*command, "--port", str(port), "--in-memory", "--default-bucket", "lab"], port
    ) as at:
        yield {"endpoint_url": at, "token": "anon"}
