"""What a server may do wrong, and what must never leave the process."""

import json
import pickle
import time
import traceback

import numpy as np
import pytest
from helpers import assert_whole, from_hub, load, read_in_child
from insides import forget_cached
from samples import write_sample
from stand_in import TOKEN

import jaxtraj
from jaxtraj.__main__ import main
from jaxtraj._io import faults


@pytest.fixture
def sample(tmp_path):
    return write_sample("rlds_dataset", tmp_path)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("kind", ["api", "resolve", "file"])
@pytest.mark.parametrize("fault", [429, 500, 503, "cut", "drop", "stall"])
def test_a_passing_fault_is_retried(sample, server, fault, kind, stream, limits):
    if fault == "stall":
        limits(stall_seconds=0.4, retry_wait_seconds=0.2)
    server.fail(fault, kind=kind, after=1)
    assert_whole(from_hub(server, stream=stream), sample)
    assert not server._faults


@pytest.mark.parametrize("kind", ["api", "resolve"])
def test_the_wait_that_a_429_asks_for_is_kept(sample, server, kind):
    server.fail(429, kind=kind, wait=1)
    began = time.monotonic()
    assert_whole(from_hub(server), sample)
    assert time.monotonic() - began >= 1


def test_a_wait_past_the_bound_is_an_error_at_once(sample, server):
    server.fail(429, kind="resolve", wait=faults.MAX_WAIT_SECONDS + 1)
    with pytest.raises(OSError, match="429.*Try again in 331 s"):
        from_hub(server)


@pytest.mark.slow
@pytest.mark.parametrize("fault", [503, "cut", "drop"])
def test_a_lasting_fault_is_never_skipped(sample, server, fault):
    server.fail(fault, times=10_000, after=2)
    with pytest.raises(OSError, match="fault of the storage") as caught:
        from_hub(server, on_error="skip")
    assert not isinstance(caught.value, jaxtraj.FormatError)
    assert caught.value.filename.startswith(server.hub("rlds_dataset"))
    assert server.counts()["file"] < 150


def test_a_server_that_ignores_ranges_is_an_error(sample, server):
    server.honours_ranges = False
    with pytest.raises(OSError, match="ignores requests for a range"):
        load(server.url("rlds_dataset/1.0.0"))


@pytest.mark.parametrize("honours_conditions", [True, False])
def test_a_file_of_the_same_size_that_changes_is_an_error(sample, server, honours_conditions):
    server.honours_conditions = honours_conditions
    episodes = load(server.url("rlds_dataset/1.0.0"), stream=True)
    for shard in sample.path.rglob("*.tfrecord-*"):
        shard.write_bytes(shard.read_bytes())
    forget_cached()
    with pytest.raises(OSError, match="was changed after it was loaded"):
        episodes[0]


def test_each_refusal_has_its_own_remedy(sample, server):
    with pytest.raises(PermissionError, match="private or does not exist.*hf auth login"):
        from_hub(server, "absent")
    with pytest.raises(FileNotFoundError, match="does not exist.*Check its name"):
        from_hub(server, "absent", TOKEN)
    with pytest.raises(FileNotFoundError, match="no revision 'v9'"):
        from_hub(server, "rlds_dataset@v9")
    with pytest.raises(FileNotFoundError, match="rlds_dataset/nothing"):
        from_hub(server, "rlds_dataset/nothing")
    with pytest.raises(ValueError, match="hf://datasets/ORG/NAME"):
        load("hf://lab/rlds_dataset", storage_options=server.options)
    server.gated.add("rlds_dataset")
    with pytest.raises(PermissionError, match="is gated. Accept its terms"):
        from_hub(server)
    server.close()
    with pytest.raises(ConnectionError, match="Offline, only what was downloaded"):
        from_hub(server, "never_loaded")


def test_a_name_of_the_hub_without_its_scheme_gets_the_address():
    with pytest.raises(FileNotFoundError, match="hf://datasets/lerobot/pusht"):
        load("lerobot/pusht")


@pytest.mark.parametrize("stream", [False, True])
def test_a_token_reaches_only_the_hub(sample, server, tmp_path_factory, cache_folder, stream):
    server.private.add("rlds_dataset")
    index = tmp_path_factory.mktemp("index") / "index"
    episodes = from_hub(server, token=TOKEN, stream=stream, index=index)
    assert_whole(episodes, sample)
    home = int(server.endpoint.rpartition(":")[2])
    assert {(r.port == home, TOKEN in repr(r)) for r in server.log} == {
        (True, True),
        (False, False),
    }
    assert TOKEN not in repr([episodes, episodes.info, [*map(dict, episodes.meta)]])
    for path in tmp_path_factory.getbasetemp().glob("hub*/**/*"), cache_folder.rglob("*"), [index]:
        assert not any(TOKEN.encode() in file.read_bytes() for file in path if file.is_file())


@pytest.mark.slow
@pytest.mark.parametrize("fault", [401, 403, 503, "drop"])
def test_no_secret_is_in_an_error(sample, server, fault, capsys):
    secret = "s3cretvalue"
    host = server.endpoint.removeprefix("http://")
    signed = f"http://me:{secret}@{host}/rlds_dataset/1.0.0?signature={secret}"
    headers = {"headers": {"Authorization": f"Bearer {secret}"}}
    for kind, call in [
        ("file", lambda: load(signed)),
        ("file", lambda: load(server.url("rlds_dataset/1.0.0"), storage_options=headers)),
        ("api", lambda: from_hub(server, token=secret)),
        ("resolve", lambda: from_hub(server, token=secret)),
    ]:
        server.fail(fault, times=10_000, kind=kind)
        with pytest.raises(OSError) as caught:
            call()
        assert secret not in "".join(traceback.format_exception(caught.value))
    server.fail(fault, times=10_000)
    assert main(["info", signed]) and secret not in repr(capsys.readouterr())


def test_a_signed_address_loads_and_its_signature_is_not_kept(server, tmp_path, cache_folder):
    sample = write_sample("robomimic.hdf5", tmp_path)
    episodes = load(server.url("robomimic.hdf5") + "?signature=s3cretvalue")
    assert_whole(episodes, sample)
    assert all("s3cretvalue" in request.target for request in server.log if request.nbytes)
    assert "s3cretvalue" not in repr([episodes.info, [*map(dict, episodes.meta)]])
    assert not any(b"s3cretvalue" in p.read_bytes() for p in cache_folder.rglob("*") if p.is_file())


@pytest.mark.parametrize("field", ["data_path", "video_path"])
@pytest.mark.parametrize("lead", ["../beside/", "/beside/", "data/../../beside/", "URL"])
@pytest.mark.parametrize("stream", [False, True])
def test_metadata_never_leads_outside_the_dataset(server, tmp_path, field, lead, stream):
    path = write_sample("lerobot_v21", tmp_path).path / "meta" / "info.json"
    (tmp_path / "beside").symlink_to(tmp_path / "lerobot_v21")
    info = json.loads(path.read_text())
    info[field] = lead.replace("URL", server.url("beside/")) + info[field]
    path.write_text(json.dumps(info))
    with pytest.raises(jaxtraj.FormatError):
        load(server.url("lerobot_v21"), stream=stream)
    assert not any(request.name.startswith("beside") for request in server.log)


@pytest.mark.parametrize("how", ["virtual", "link"])
def test_a_remote_hdf5_file_never_reads_a_file_of_this_machine(server, tmp_path, how):
    import h5py

    with h5py.File(private := tmp_path / "private.h5", "w") as file:
        file["values"] = np.ones((5, 2))
    (tmp_path / "repo").mkdir()
    with h5py.File(tmp_path / "repo" / "run.h5", "w") as file:
        if how == "link":
            file["action"] = h5py.ExternalLink(str(private), "values")
        else:
            layout = h5py.VirtualLayout((5, 2), float)
            layout[:] = h5py.VirtualSource(str(private), "values", (5, 2))
            file.create_virtual_dataset("action", layout)
    assert load(tmp_path / "repo").num_steps == 5
    with pytest.raises(jaxtraj.FormatError):
        from_hub(server, "repo")


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_child_process_gets_a_client_of_its_own(sample, server, method):
    episodes = from_hub(server, stream=True)
    episodes[0]
    found = read_in_child(episodes, 1, method, forget_cached)
    np.testing.assert_array_equal(
        found["obs"]["wrist_image"], sample.episodes[1]["obs/wrist_image"]
    )
    forget_cached()
    assert_whole(episodes, sample)


def test_an_error_survives_the_way_from_a_worker(server):
    with pytest.raises(OSError) as caught:
        from_hub(server, "absent")
    again = pickle.loads(pickle.dumps(caught.value))
    assert (type(again), str(again)) == (caught.type, str(caught.value))
