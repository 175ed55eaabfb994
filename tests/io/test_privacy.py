"""Copies of a dataset, and pickles of it, show nobody more than the dataset does."""

import contextlib
import os
import pickle
import shutil
import stat
from pathlib import Path

import pytest
from builders.runs import write_run
from helpers import assert_same, load
from samples import write_sample, writers
from stand_in import TOKEN

import jaxtraj
from jaxtraj.__main__ import main


@pytest.fixture(autouse=True)
def usual_umask():
    previous = os.umask(0o022)
    yield
    os.umask(previous)


def mode_of(path):
    return stat.S_IMODE(os.stat(path).st_mode)


COPYING = {
    "disk cache": lambda folder, server: load(folder / "data", cache="disk"),
    "zip": lambda folder, server: load(shutil.make_archive(folder / "z", "zip", folder / "data")),
    "download": lambda folder, server: load(server.url("data/run.h5")),
}


@pytest.mark.parametrize("exists", [False, True])
@pytest.mark.parametrize("way", COPYING)
def test_a_new_cache_folder_is_private_and_a_teams_keeps_its_mode(
    tmp_path, cache_folder, server, monkeypatch, way, exists
):
    write_run(tmp_path / "data/run.h5")
    cache = cache_folder / "a/b"
    monkeypatch.setenv("JAXTRAJ_CACHE_DIR", str(cache))
    if exists:
        cache.mkdir(parents=True)
    COPYING[way](tmp_path, server)
    assert any(cache.iterdir()) and mode_of(cache) == (0o755 if exists else 0o700)


def test_a_new_cache_of_the_hub_is_private(tmp_path, cache_folder, server, monkeypatch):
    write_run(tmp_path / "data/run.h5")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(cache_folder / "hub"))
    load(server.hub("data"), storage_options=server.options)
    assert mode_of(cache_folder / "hub") == 0o700


@pytest.mark.parametrize(
    ("file", "folder", "index", "expected"),
    [
        (0o644, 0o755, "i", 0o644),
        (0o640, 0o755, "i", 0o640),
        (0o600, 0o755, "i", 0o600),
        (0o644, 0o700, "i", 0o600),
        (0o644, 0o750, "i", 0o640),
        (0o644, 0o700, "home/i", 0o644),  # Behind the same door.
    ],
)
def test_an_index_is_no_more_readable_than_its_dataset(tmp_path, file, folder, index, expected):
    path = write_run(tmp_path / "home/data/run.h5")
    path.chmod(file)
    (tmp_path / "home").chmod(folder)
    load(path, index=tmp_path / index)
    assert mode_of(tmp_path / index) == expected


def test_the_index_of_a_private_zip_or_of_a_url_is_private(tmp_path, server):
    write_run(tmp_path / "data/run.h5")
    os.chmod(archive := shutil.make_archive(tmp_path / "z", "zip", tmp_path / "data"), 0o600)
    for number, path in enumerate([archive, server.url("data/run.h5")]):
        load(path, index=tmp_path / f"{number}.index")
        assert mode_of(tmp_path / f"{number}.index") == 0o600


@pytest.mark.parametrize("cache", ["all", "low_dim", "disk", "none"])
def test_a_pickle_of_a_download_has_no_secret_and_needs_no_server(tmp_path, server, cache):
    write_run(tmp_path / "run.h5")
    url = server.url("run.h5").replace("://", "://me:dummy-password@") + "?key=dummy-signature"
    options = {"headers": {"X-Key": "dummy-token"}}
    pickled = pickle.dumps(load(url, storage_options=options, cache=cache))
    server.close()
    assert b"dummy-" not in pickled
    assert_same(pickle.loads(pickled)[0], load(tmp_path / "run.h5")[0])


@pytest.mark.slow
@pytest.mark.parametrize("name", writers())
def test_a_pickle_from_the_hub_has_no_token_in_any_format(tmp_path, server, name):
    (tmp_path / "data").mkdir()
    write_sample(name, tmp_path / "data")
    server.private.add("data")
    url = server.hub(f"data/{name}")
    episodes = load(url, storage_options=server.options | {"token": TOKEN}, cache="low_dim")
    pickled = pickle.dumps(jaxtraj.StepSource(episodes))
    server.close()
    assert TOKEN.encode() not in pickled
    assert_same(pickle.loads(pickled).episodes.steps(), episodes.steps())


@pytest.mark.parametrize("url", ["memory://bucket/x.png", Path("memory://bucket/x.png")])
def test_a_url_is_never_taken_for_a_local_path(tmp_path, monkeypatch, capsys, url):
    episodes = load(path := write_run(tmp_path / "run.h5"))
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    refused = pytest.raises(ValueError, match="local path, not the URL 'memory://bucket/x.png'")
    for attempt in (
        lambda: load(path, index=Path(url)),
        lambda: episodes.save(Path(url)),
        lambda: jaxtraj.Writer(url),
    ):
        with refused:
            attempt()
    for command, output in (("plot", url), ("index", Path(url))):
        with contextlib.suppress(SystemExit):
            main([command, str(path), "-o", str(output)])
        assert "not the URL" in capsys.readouterr().err
    monkeypatch.setenv("JAXTRAJ_CACHE_DIR", str(url))
    with refused:
        load(path, cache="disk")
    assert not os.listdir()
