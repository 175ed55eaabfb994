"""How the tests themselves are laid out."""

import re

from helpers import ROOT

TESTS = ROOT / "tests"


def test_the_folders_of_tests_mirror_the_package():
    packages = {path.parent.name.lstrip("_") for path in ROOT.glob("jaxtraj/*/__init__.py")}
    # `tests` is on the import path, so a folder named openpi would pass for that library.
    expected = packages - {"openpi"} | {"openpi_adapter", "manual", "package"}
    assert {path.parent.name for path in TESTS.rglob("test_*.py")} == expected


def test_no_test_file_is_imported():
    """What two files need belongs in `builders`, `helpers` or a `conftest.py`."""
    importing = re.compile(r"^\s*(?:from|import) (?:[\w.]+(?:\.| import ))?test_", re.MULTILINE)
    for path in TESTS.rglob("*.py"):
        assert not importing.search(path.read_text("utf-8")), path
