"""Habits of the hub, of web servers and of buckets, as their clients and manuals tell them."""

import asyncio
import http.server
import json
import shutil
import ssl
import threading
import tracemalloc
from pathlib import Path
from urllib.parse import urlsplit

import aiohttp
import huggingface_hub
import numpy as np
import pytest
from builders.runs import write_run
from helpers import assert_all_same, assert_whole, from_hub, load
from insides import forget_cached
from samples import rlds, write_sample
from stand_in import TOKEN


@pytest.fixture
def runs(tmp_path):
    """The repository "repo", with three files."""
    for number in range(3):
        write_run(tmp_path / "repo" / f"run_{number}.h5", number)
    return load(tmp_path / "repo")


@pytest.fixture
def hub_cache(server):
    return Path(huggingface_hub.constants.HF_HUB_CACHE)


@pytest.fixture
def new_hub_client():
    """The hub's client reads its settings once."""
    reset = getattr(huggingface_hub, "close_session", None) or huggingface_hub.utils.reset_sessions
    reset()
    yield
    reset()


def test_a_gated_dataset_loads_once_there_is_a_token(runs, server):
    server.gated.add("repo")
    with pytest.raises(PermissionError, match="is gated. Accept its terms"):
        from_hub(server, "repo")
    assert_all_same(from_hub(server, "repo", TOKEN), runs)


def test_a_listing_with_masked_hashes_that_was_kept_is_not_believed(runs, server, hub_cache):
    from_hub(server, "repo", stream=False)
    [listing] = [path for path in hub_cache.rglob("answers/*/*") if "run_0" in path.read_text()]
    files = json.loads(listing.read_text())["answer"]
    listing.write_text(json.dumps({"answer": [[n, size, "*" * 64, None] for n, size, *_ in files]}))
    assert_all_same(from_hub(server, "repo"), runs)


@pytest.mark.parametrize("fault", [None, 429, 503])
def test_each_large_file_is_resolved_once(server, tmp_path, fault):
    sample = write_sample("rlds_dataset", tmp_path)
    episodes = from_hub(server, stream=True)
    server.expire_redirects()
    server.fail(fault, kind="resolve")
    server.counts()
    for _ in range(3):
        forget_cached()
        assert_whole(episodes, sample)
    shards = len(list(sample.path.rglob("*.tfrecord-*")))
    assert server.counts()["resolve"] == shards + (fault is not None)


def test_a_web_address_that_is_signed_for_one_range_is_asked_for_without(server, tmp_path):
    sample = write_sample("rlds_dataset", tmp_path)
    episodes = load(server.url("datasets/lab/rlds_dataset/resolve/main/1.0.0"), stream=True)
    assert_whole(episodes, sample)
    server.counts()
    forget_cached()
    assert_whole(episodes, sample)
    assert not server.counts()["resolve"]


@pytest.mark.slow
def test_a_listing_goes_on_from_its_page_after_a_rate_limit(runs, server, limits):
    limits(stall_seconds=0.5)
    server.page_entries = 1
    server.fail(429, kind="api", after=2, wait=1)
    assert_all_same(from_hub(server, "repo"), runs)
    pages = [request.target for request in server.log if "/tree/" in request.target]
    assert len(pages) == 4 and pages[1] == pages[2]


def test_an_allowance_that_is_used_up_is_named(runs, server):
    server.fail(402, times=100, kind="resolve")
    with pytest.raises(OSError, match=r"egress \(download\) allowance"):
        from_hub(server, "repo")


@pytest.mark.parametrize("where", ["hub", "web"])
def test_all_goes_through_a_proxy_and_a_netrc_beside_a_token_does_no_harm(
    runs, server, tmp_path, monkeypatch, new_hub_client, where
):
    """The stand-in serves as its own proxy, which is asked for whole addresses."""
    (tmp_path / "netrc").write_text("machine 127.0.0.1 login someone password dummy\n")
    for name in ("no_proxy", "NO_PROXY", "http_proxy", "HTTP_PROXY", "all_proxy"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    monkeypatch.setenv("ALL_PROXY", server.endpoint)
    if where == "hub":
        assert_all_same(from_hub(server, "repo", TOKEN), runs)
    else:
        login = {"headers": {"Authorization": f"Bearer {TOKEN}"}}
        assert_all_same(load(server.url("repo/run_0.h5"), storage_options=login), runs[:1])
    assert all(request.target.startswith("http://") for request in server.log)


def test_a_certificate_that_only_the_hubs_client_trusts_will_do(runs, server, monkeypatch):
    refused = []

    async def refuse(*_, **__):
        refused.append(True)
        raise aiohttp.ClientConnectorCertificateError(None, ssl.SSLCertVerificationError())

    monkeypatch.setattr(aiohttp.ClientConnectorCertificateError, "__str__", lambda _: "untrusted")
    monkeypatch.setattr(aiohttp.TCPConnector, "connect", refuse)
    assert_all_same(from_hub(server, "repo"), runs)
    assert refused


@pytest.mark.parametrize("has_listing", [True, False])
@pytest.mark.parametrize("name", ["repo", "repo@main/run_1.h5", "lerobot_dataset"])
def test_what_the_hubs_client_downloaded_loads_offline(
    runs, server, tmp_path, hub_cache, monkeypatch, name, has_listing
):
    write_sample("lerobot_dataset", tmp_path)
    repository = f"lab/{name.partition('@')[0]}"
    huggingface_hub.snapshot_download(repository, repo_type="dataset", **server.options)
    for trees in () if has_listing else list(hub_cache.glob("*/trees")):
        shutil.rmtree(trees)
    server.close()
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    for _ in range(2):
        assert_all_same(from_hub(server, name), load(tmp_path / name.replace("@main", "")))


def test_a_part_of_a_download_is_not_taken_for_the_whole(runs, server, hub_cache, monkeypatch):
    if not hasattr(huggingface_hub, "get_cached_repo_tree"):
        pytest.skip("this huggingface_hub keeps no listing")
    part = {"repo_type": "dataset", "allow_patterns": "run_0.h5", **server.options}
    huggingface_hub.snapshot_download("lab/repo", **part)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(ConnectionError, match=r"run_[12].h5 is not in the hub's cache"):
        from_hub(server, "repo", on_error="skip")


@pytest.mark.parametrize("forbids", ["folders", "absent"])
@pytest.mark.parametrize("name", ["lerobot_dataset", "rlds_dataset/1.0.0"])
def test_a_folder_loads_from_a_server_that_forbids_probes(server, tmp_path, name, forbids):
    sample = write_sample(name.split("/")[0], tmp_path)
    server.forbids = {forbids}
    assert_all_same(load(server.url(name)), sample.episodes, sample.atol)


def test_a_forbidden_file_is_never_skipped_as_a_missing_one(server, tmp_path):
    video = min(write_sample("lerobot_v21", tmp_path).path.rglob("episode_000001.mp4"))
    server.forbids = {"folders", video.relative_to(tmp_path).as_posix()}
    with pytest.raises(PermissionError, match=r"episode_000001.mp4 is not open to you"):
        load(server.url("lerobot_v21"), on_error="skip")


def test_a_refusal_of_everything_is_reported_and_spoils_no_download(runs, server):
    load(url := server.url("repo/run_0.h5"))
    server.forbids = {"absent", "repo/run_0.h5"}
    with pytest.raises(PermissionError, match="is not open to you: the server answers 403"):
        load(url)
    server.close()
    with pytest.warns(match="cannot be reached"):
        assert_all_same(load(url), runs[:1])


@pytest.fixture(params=["s3", "gs"])
def from_bucket(request, monkeypatch):
    """`from_bucket(status, encoding)` loads an object whose reads get that status."""
    pytest.importorskip("s3fs" if request.param == "s3" else "gcsfs")
    sleep, told = asyncio.sleep, {}
    monkeypatch.setattr(asyncio, "sleep", lambda seconds, result=None: sleep(0, result))

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            status, body = 200, b"12345678"
            if urlsplit(self.path).path.startswith("/storage/"):
                about = {"name": "run.npz", "size": 8, "generation": "1"}
                body = json.dumps(about | {"contentEncoding": told["encoding"]}).encode()
            elif self.command == "GET":
                run.reads += 1
                status = told["status"]
                body = body if status == 200 else b"<Error><Code>SlowDown</Code></Error>"
            self.send_response(status)
            self.send_header("Content-Length", str(len(body)))
            self.send_header("ETag", '"1"')
            if request.param == "s3":
                self.send_header("Content-Encoding", told["encoding"])
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

        do_HEAD = do_GET

    def run(status, encoding="identity"):
        told.update(status=status, encoding=encoding)
        options = {"anon": True} if request.param == "s3" else {"token": "anon"}
        options["endpoint_url"] = f"http://127.0.0.1:{server.server_port}"
        load(f"{request.param}://lab/run.npz", storage_options=options)

    run.reads = 0
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield run
        server.shutdown()


@pytest.mark.slow
def test_a_buckets_client_adds_no_tries_of_its_own(from_bucket, limits):
    limits(retry_pauses=(0.001,) * 4)
    with pytest.raises(OSError, match="in 7 tries.*Try again later"):
        from_bucket(503)
    assert from_bucket.reads == 7


@pytest.mark.slow
def test_an_object_that_is_stored_gzipped_is_named(from_bucket):
    with pytest.raises(OSError, match="Content-Encoding: gzip.*Upload it without"):
        from_bucket(200, "gzip")


@pytest.mark.slow
@pytest.mark.parametrize("has_index", [True, False])
def test_embeddings_of_a_stream_are_held_within_max_memory(server, tmp_path, has_index):
    """Without an index they have no other place than RAM, but are not there twice."""
    step = {"action": rlds.tensor("float32", 7), "embedding": rlds.tensor("float32", 512)}
    values = np.random.default_rng(0).random((300, 50, 512), np.float32)
    shards = [[{"steps/action": own[:, :7], "steps/embedding": own}] for own in values]
    features = rlds.group({"steps": rlds.sequence(rlds.group(step))})
    rlds.write_dataset(tmp_path, features, {"train": shards})
    options = {"stream": True, "max_memory": "1MB"}
    load(server.url("1.0.0"), limit=1, **options)  # Imports are not to be counted.
    tracemalloc.start()
    episodes = load(server.url("1.0.0"), index=tmp_path / "i" if has_index else None, **options)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < values.nbytes * (0.7 if has_index else 1.7)
    np.testing.assert_array_equal(episodes.steps()["embedding"], values.reshape(-1, 512))
