"""URLs without `stream=True`: what is fetched, where it is kept, and that it loads again."""

import json
import os
import shutil
import subprocess
import sys
import time
import warnings
from pathlib import Path

import h5py
import huggingface_hub
import numpy as np
import pytest
from helpers import assert_all_same, assert_same, from_hub, load
from samples import lerobot, write_sample, writers

import jaxtraj
from jaxtraj.__main__ import main

LOAD = "import jaxtraj, sys; print(jaxtraj.load(sys.argv[1]).steps()['action'].sum())"


def write_large(path, megabytes=2, seed=0):
    """One episode of noise. Returns its actions."""
    action = np.random.default_rng(seed).random((megabytes << 8, 512))
    path.parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w") as file:
        file["action"] = action
    return action


def hub_cache():
    return Path(huggingface_hub.constants.HF_HUB_CACHE)


@pytest.mark.parametrize("name", writers())
def test_every_format_loads_from_the_hub_and_then_offline(name, server, tmp_path):
    (tmp_path / "repo").mkdir()
    sample = write_sample(name, tmp_path / "repo")
    episodes = from_hub(server, f"repo/{name}", cache="low_dim")
    server.close()
    assert_all_same(episodes, sample.episodes, sample.atol)
    with pytest.warns(match="cannot be reached"):
        assert_all_same(from_hub(server, f"repo/{name}"), episodes)
    local = load(sample.path)
    for ours, theirs in zip(episodes.meta, local.meta):
        assert ours["file"].startswith("hf://")
        assert repr({**ours, "file": 0}) == repr({**theirs, "file": 0})


@pytest.mark.parametrize(
    "name", ["maniskill.h5", "lerobot_dataset", "lerobot_v21", "rlds_dataset/1.0.0"]
)
@pytest.mark.parametrize("cache", ["all", "disk"])
def test_a_web_server_gives_what_needs_no_listing(name, cache, server, tmp_path):
    sample = write_sample(name.split("/")[0], tmp_path)
    assert_all_same(load(server.url(name), cache=cache), sample.episodes, sample.atol)
    server.counts()
    assert_all_same(load(server.url(name), cache=cache), sample.episodes, sample.atol)
    assert max(server.bytes_by_file().values()) == 1  # Each is only asked for its version.


def test_a_folder_on_a_web_server_says_what_would_work(server, tmp_path):
    write_sample("aloha_dataset", tmp_path)
    with pytest.raises(FileNotFoundError, match="cannot list"):
        load(server.url("aloha_dataset"))


def test_a_glob_and_a_list_of_urls_and_paths(server, tmp_path):
    actions = [write_large(tmp_path / "repo" / f"run_{n}.h5", 1, n) for n in (1, 2, 10)]
    found = from_hub(server, "repo/run_?.h5")
    assert_all_same(found, [{"action": action} for action in actions[:2]])
    found = load([server.url("repo/run_10.h5"), tmp_path / "repo" / "run_1.h5"])
    assert_all_same(found, [{"action": actions[2]}, {"action": actions[0]}])


def test_only_the_chosen_cameras_and_episodes_are_fetched(server, tmp_path):
    sample = write_sample("lerobot_v21", tmp_path)
    keys = ["obs/images/wrist", "action"]
    choice = {"split": "train", "where": lambda meta: meta["length"] != 12, "limit": 2}
    episodes = from_hub(server, "lerobot_v21", keys=keys, **choice)
    assert_all_same(episodes, [{k: sample.episodes[n][k] for k in keys} for n in (0, 2)], 24)
    fetched = {tuple(name.split("/")[-2:]) for name in server.bytes_by_file() if ".mp4" in name}
    fetched.discard(("observation.images.front", "episode_000000.mp4"))  # For the camera's size.
    assert fetched == {("observation.images.wrist", f"episode_00000{n}.mp4") for n in (0, 2)}


def test_only_the_chosen_shards_are_fetched(server, tmp_path):
    write_sample("rlds_dataset", tmp_path)
    from_hub(server, "rlds_dataset", split="train", limit=1)
    [shard] = [name for name in server.bytes_by_file() if "tfrecord" in name]
    assert "train.tfrecord-00000" in shard


def test_limit_fetches_only_the_first_files_of_a_folder(server, tmp_path):
    for number in range(6):
        write_large(tmp_path / "repo" / f"run_{number}.h5", seed=number)
    assert len(from_hub(server, "repo", limit=2)) == 2
    whole = [name for name, count in server.bytes_by_file().items() if count > 1 << 20]
    assert sorted(whole) == ["repo/run_0.h5", "repo/run_1.h5"]


def test_files_are_fetched_at_once_and_no_byte_twice(server, tmp_path, capsys):
    for number in range(8):
        write_large(tmp_path / "repo" / f"run_{number}.h5", 1, number)
    server.delay = 0.05
    from_hub(server, "repo", progress=True)
    assert "Downloading" in capsys.readouterr().err
    sizes = {f"repo/{path.name}": path.stat().st_size for path in (tmp_path / "repo").iterdir()}
    assert server.bytes_by_file() == sizes
    assert server.counts()["most_at_once"] >= 4


def test_a_commit_is_recorded_and_costs_no_request_a_second_time(server, tmp_path):
    sample = write_sample("lerobot_dataset", tmp_path)
    commit = from_hub(server, "lerobot_dataset").info["commit"]
    assert commit == server.commit("lerobot_dataset")
    shutil.rmtree(tmp_path / "lerobot_dataset" / "videos")
    server.counts()
    assert_all_same(from_hub(server, f"lerobot_dataset@{commit}"), sample.episodes, 24)
    assert not server.counts()["requests"]


def test_lerobot_defaults_to_its_version_tag_and_others_to_main(server, tmp_path):
    for folder, lengths in {"robot": [3], "tagged": [4, 5]}.items():
        episodes = lerobot.stored_episodes(np.random.default_rng(0), lengths, cameras=())
        lerobot.write_dataset(tmp_path / folder, episodes)
    write_large(tmp_path / "other" / "run.h5", 1)
    write_large(tmp_path / "older" / "run.h5", 2)
    server.tags = {"robot": {"v3.0": "tagged"}, "other": {"v3.0": "older"}}
    for name, revision, lengths in [
        ("robot", "v3.0", [4, 5]),
        ("robot@main", "main", [3]),
        ("other", "main", [256]),
        ("other@v3.0/run.h5", "v3.0", [512]),
    ]:
        episodes = from_hub(server, name)
        assert (episodes.info["revision"], episodes.lengths.tolist()) == (revision, lengths)


def test_the_cache_is_shared_with_the_hubs_own_client(server, tmp_path):
    actions = [write_large(tmp_path / "repo" / f"{name}.h5", 1, n) for n, name in enumerate("ab")]
    theirs = {"repo_type": "dataset", "cache_dir": hub_cache(), **server.options}
    huggingface_hub.hf_hub_download("lab/repo", "a.h5", **theirs)
    server.counts()
    assert_all_same(from_hub(server, "repo"), [{"action": action} for action in actions])
    assert list(server.bytes_by_file()) == ["repo/b.h5"]
    ours = huggingface_hub.hf_hub_download("lab/repo", "b.h5", local_files_only=True, **theirs)
    assert Path(ours).read_bytes() == (tmp_path / "repo" / "b.h5").read_bytes()
    scanned = huggingface_hub.scan_cache_dir(hub_cache())
    assert not scanned.warnings and [repo.nb_files for repo in scanned.repos] == [2]


@pytest.mark.parametrize("where", ["hub", "web"])
def test_a_new_version_is_fetched_and_never_mixed_with_the_old(where, server, tmp_path):
    def now():
        return from_hub(server, "repo") if where == "hub" else load(server.url("repo/run.h5"))

    for seed in (0, 1, 0):
        action = write_large(tmp_path / "repo" / "run.h5", seed=seed)
        assert_all_same(now(), [{"action": action}])


def test_hub_offline_mode_makes_no_request(server, tmp_path, monkeypatch):
    action = write_large(tmp_path / "repo" / "run.h5")
    write_large(tmp_path / "other" / "run.h5")
    from_hub(server, "repo")
    server.counts()
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert_all_same(from_hub(server, "repo"), [{"action": action}])
    with pytest.raises(ConnectionError, match="HF_HUB_OFFLINE"):
        from_hub(server, "other")
    assert not server.counts()["requests"]


@pytest.mark.slow
def test_a_download_goes_on_where_it_failed(server, tmp_path, limits):
    limits(download_part_bytes=1 << 18)
    action = write_large(tmp_path / "repo" / "run.h5", 8)
    server.fail(503, times=10_000, after=20)
    with pytest.raises(OSError, match="503"):
        from_hub(server, "repo")
    assert not list(hub_cache().rglob("run.h5"))
    server.fail(503, times=0)
    assert_all_same(from_hub(server, "repo"), [{"action": action}])
    assert server.counts()["bytes"] == (tmp_path / "repo" / "run.h5").stat().st_size


@pytest.mark.slow
def test_a_download_goes_on_after_a_kill(server, tmp_path, cache_folder):
    action = write_large(tmp_path / "run.h5", 24)
    server.fail("stall", after=4)  # After the version, the header, and two of the parts.
    with subprocess.Popen([sys.executable, "-c", LOAD, server.url("run.h5")]) as process:
        while sum(p.stat().st_blocks for p in cache_folder.rglob("*.partial")) * 512 < 15 << 20:
            assert process.poll() is None
            time.sleep(0.05)
        time.sleep(0.3)
        process.kill()
    server.counts()
    assert_all_same(load(server.url("run.h5")), [{"action": action}])
    assert 0 < server.counts()["bytes"] < 17 << 20


@pytest.mark.slow
def test_an_unfinished_download_that_was_damaged_on_the_disk_is_mended(
    server, tmp_path, cache_folder, limits
):
    limits(download_part_bytes=1 << 18)
    action = write_large(tmp_path / "run.h5")
    server.fail(503, times=10_000, after=6)
    with pytest.raises(OSError, match="503"):
        load(server.url("run.h5"))
    [draft] = cache_folder.rglob("*.partial")
    draft.write_bytes(b"\xff" * draft.stat().st_size)
    server.fail(503, times=0)
    assert_all_same(load(server.url("run.h5")), [{"action": action}])


def test_a_wrong_bit_never_reaches_the_cache(server, tmp_path):
    action = write_large(tmp_path / "repo" / "run.h5")
    server.fail("flip", after=1)
    with pytest.raises(OSError, match="without the checksum"):
        from_hub(server, "repo")
    assert not list(hub_cache().rglob("run.h5"))
    assert_all_same(from_hub(server, "repo"), [{"action": action}])


@pytest.mark.slow
def test_processes_share_one_download(server, tmp_path):
    action = write_large(tmp_path / "run.h5", 20)
    server.delay = 0.2
    command = [sys.executable, "-c", LOAD, server.url("run.h5")]
    processes = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for _ in range(3)]
    assert [float(process.communicate()[0]) for process in processes] == [action.sum()] * 3
    assert server.counts()["bytes"] < 1.05 * action.nbytes


def test_too_little_disk_is_an_error_beforehand(server, tmp_path, limits):
    write_large(tmp_path / "run.h5")
    limits(download_free_bytes=lambda path: 1 << 20)
    with pytest.raises(OSError, match=r"needs 2\.0 MB.*stream=True.*JAXTRAJ_CACHE_DIR"):
        load(server.url("run.h5"))
    assert server.counts()["bytes"] < 100_000


def test_a_format_that_cannot_be_streamed_says_so(server, tmp_path):
    write_sample("robomimic.hdf5", tmp_path)
    with pytest.raises(ValueError, match="'robomimic'.*Leave out stream=True"):
        load(server.url("robomimic.hdf5"), stream=True)


def test_the_command_line_lists_and_clears_downloads(server, tmp_path, cache_folder, capsys):
    def listed():
        assert main(["cache", "list", "--json"]) == 0
        entries = json.loads(capsys.readouterr().out)["entries"]
        return {entry["dataset"]: entry["bytes"] for entry in entries}

    for name in ("a.h5", "b.h5", "repo/c.h5"):
        write_large(tmp_path / name)
    from_hub(server, "repo")
    urls = [server.url(name) for name in ("a.h5", "b.h5")]
    for url in urls:
        load(url)
    assert listed() == dict.fromkeys(urls, os.path.getsize(tmp_path / "a.h5"))
    for arguments, left in ([urls[0]], urls[1:]), ([], []):
        assert main(["cache", "clear", *arguments]) == 0
        capsys.readouterr()
        assert list(listed()) == left
    assert not list(cache_folder.rglob("*.h5")) and list(hub_cache().rglob("c.h5"))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["lerobot", "rlds"])
def test_info_fetches_no_frames(kind, server, tmp_path, capsys):
    from samples import rlds

    rng = np.random.default_rng(0)
    if kind == "rlds":
        shards = [[rlds.stored_episode(rng, 250) for _ in range(2)]]
        rlds.write_dataset(tmp_path, rlds.FEATURES, {"train": shards}, version="repo")
    else:
        episodes = lerobot.stored_episodes(rng, [250, 250], cameras=["front"])
        for episode in episodes:
            episode["observation.images.front"] = rng.integers(0, 255, (250, 64, 64, 3), np.uint8)
        lerobot.write_dataset(tmp_path / "repo", episodes)
    endpoint = ["--storage-options", f"endpoint={server.endpoint}"]
    assert main(["info", server.hub("repo"), *endpoint]) == 0
    assert "500" in capsys.readouterr().out
    largest = max((tmp_path / "repo").rglob("*"), key=os.path.getsize)
    fetched = server.bytes_by_file()[largest.relative_to(tmp_path).as_posix()]
    assert fetched < 0.2 * largest.stat().st_size


@pytest.mark.slow
def test_other_commands_take_a_url(server, tmp_path, tmp_path_factory):
    sample, out = write_sample("lerobot_dataset", tmp_path), tmp_path_factory.mktemp("out")
    url = server.url("lerobot_dataset")
    assert main(["convert", url, str(out / "copy")]) == 0
    assert_all_same(load(out / "copy"), load(sample.path))
    assert main(["check", url]) == main(["check", str(sample.path)])
    assert main(["plot", url, "-o", str(out / "a.png")]) == 0
    assert main(["index", url, "--stream", "-o", str(out / "index")]) == 0
    server.counts()
    episodes = jaxtraj.load(url, stream=True, index=out / "index")
    assert max(server.bytes_by_file().values(), default=0) <= 1
    assert_all_same(episodes, load(sample.path))


@pytest.mark.parametrize("kept", ["index", "disk"])
@pytest.mark.parametrize("name", ["task{}/run.h5", "run.h5?version={}"])
def test_two_files_of_one_size_and_stamp_are_told_apart(server, tmp_path, monkeypatch, name, kept):
    monkeypatch.setattr("stand_in._etag", lambda path: '"the same"')
    options = {"index": tmp_path / "index"} if kept == "index" else {"cache": "disk"}
    for value in (1, 2):
        path = tmp_path / name.format(value).partition("?")[0]
        path.parent.mkdir(exist_ok=True)
        with h5py.File(path, "w") as file:
            file["action"] = np.full((5, 2), value, np.float32)
            file["obs/camera"] = np.full((5, 48, 48, 3), value, np.uint8)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The index .* does not fit")
            episodes = load(f"{server.endpoint}/{name.format(value)}", **options)
        assert_same(episodes[0], load(path)[0])
