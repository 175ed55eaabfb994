"""Our table of a zip's members, against the standard library's."""

import zipfile

import pytest

from jaxtraj._io import zip as zips
from jaxtraj._io.files import File


@pytest.mark.parametrize("prefix", [b"", b"#!/bin/sh\n" * 300])
@pytest.mark.parametrize("comment", [b"", b"note " * 5000])
@pytest.mark.parametrize("is_wide", [False, True])
def test_members_are_those_that_zipfile_finds(tmp_path, monkeypatch, prefix, comment, is_wide):
    if is_wide:
        monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 10)
    with zipfile.ZipFile(path := tmp_path / "a.zip", "w") as archive:
        archive.comment = comment
        for number in range(40):
            method = zipfile.ZIP_DEFLATED if number % 2 else zipfile.ZIP_STORED
            archive.writestr(f"é/{number}", b"abc" * 50 * (number // 2), method)
    path.write_bytes(prefix + path.read_bytes())
    file = File(path)
    with zipfile.ZipFile(path) as archive, file.open() as handle:
        table = zips.read_table(handle, file.size)
        assert list(table) == archive.namelist()
        for name, member in table.items():
            found = zips.read_member(handle, zips.located(handle, file.size, member))
            assert found == archive.read(name)
