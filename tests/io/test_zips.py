"""Zips that hold a dataset, on the disk or at a URL."""

import json
import shutil
import stat
import zipfile

import pytest
from helpers import assert_whole, load
from samples import write_sample, writers

import jaxtraj
from jaxtraj.__main__ import main


def zipped(name, folder):
    """The sample in a folder of a zip, as ManiSkill publishes them."""
    (folder / "top" / "Task-v1").mkdir(parents=True)
    sample = write_sample(name, folder / "top" / "Task-v1")
    path = shutil.make_archive(str(folder / "demos"), "zip", folder / "top")
    shutil.rmtree(folder / "top")
    return path, sample


@pytest.mark.parametrize("name", writers())
def test_every_format_loads_from_a_zip(name, tmp_path):
    path, sample = zipped(name, tmp_path)
    assert_whole(load(path, cache="low_dim"), sample)
    assert [file.name for file in tmp_path.iterdir()] == ["demos.zip"]


@pytest.mark.slow
def test_a_zip_at_a_url_and_a_path_into_it(server, tmp_path):
    path, sample = zipped("maniskill.h5", tmp_path / "repo")
    for place in (path, server.url("repo/demos.zip"), server.hub("repo/demos.zip")):
        for inside in ("", "/Task-v1/maniskill.h5"):
            options = server.options if place.startswith("hf") else None
            episodes = load(place + inside, storage_options=options)
            assert_whole(episodes, sample)
            assert episodes.meta[1]["seed"] == 101
    with pytest.raises(ValueError, match="is a zip.*Leave out stream=True"):
        load(server.url("repo/demos.zip"), stream=True)


def test_what_macos_adds_and_windows_writes_does_no_harm(tmp_path):
    sample = write_sample("maniskill.h5", tmp_path)
    with zipfile.ZipFile(path := tmp_path / "demos.zip", "w") as archive:
        archive.writestr("__MACOSX/demos/._maniskill.h5", b"\0\5\26\7" + bytes(200))
        archive.writestr("demos/.DS_Store", bytes(100))
        archive.writestr("demos\\maniskill.h5", sample.path.read_bytes())
    assert_whole(load(path), sample)


def test_it_is_unpacked_once_again_when_it_changes_and_can_be_cleared(
    tmp_path, cache_folder, capsys
):
    def unpacked():
        return {
            p.resolve(): p.stat().st_mtime_ns for p in cache_folder.rglob("*.h5") if p.is_file()
        }

    path, _ = zipped("maniskill.h5", tmp_path)
    load(path)
    before = unpacked()
    load(path)
    assert unpacked() == before and len(before) == 1
    path, other = zipped("robomimic.hdf5", tmp_path)
    assert_whole(load(path), other)
    assert main(["cache", "list", "--json"]) == 0
    [entry] = json.loads(capsys.readouterr().out)["entries"]
    assert (entry["dataset"], entry["key"]) == (path, "(unpacked)")
    assert main(["cache", "clear", path]) == 0 and not unpacked()


@pytest.mark.parametrize(
    "name", ["../out.h5", "/tmp/out.h5", "a/../../out.h5", "C:\\out.h5", "link"]
)
def test_a_member_that_would_escape_is_refused(tmp_path, cache_folder, name):
    path, _ = zipped("maniskill.h5", tmp_path)
    member = zipfile.ZipInfo(name)
    member.external_attr = (stat.S_IFLNK if name == "link" else stat.S_IFREG) << 16
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr(member, "..")
    with pytest.raises(jaxtraj.FormatError, match="would land outside|is a symbolic link"):
        load(path)
    assert not list(cache_folder.rglob("*.h5"))


def test_a_zip_that_inflates_past_the_limit_is_refused(tmp_path, limits):
    limits(unzip_free_bytes=1 << 20)
    with zipfile.ZipFile(path := tmp_path / "a.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("run.h5", bytes(8 << 20))
    with pytest.raises(jaxtraj.FormatError, match=r"would unpack to 8\.4 MB, over the limit"):
        load(path)


@pytest.mark.parametrize("damage", ["cut", "flip"])
def test_a_damaged_zip_gives_no_value(tmp_path, damage):
    path, _ = zipped("maniskill.h5", tmp_path)
    data = bytearray((tmp_path / "demos.zip").read_bytes())
    data[len(data) // 2] ^= 1
    (tmp_path / "demos.zip").write_bytes(data[: len(data) // 2] if damage == "cut" else data)
    with pytest.raises(jaxtraj.FormatError, match="Download (it|the zip) again"):
        load(path)
