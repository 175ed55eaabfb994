"""Imports point down the table in the architecture page."""

import re

from helpers import ROOT

LAYERS = re.findall(r"^\| `(_\w+)` \|", (ROOT / "docs/architecture.md").read_text("utf-8"), re.M)


def test_every_package_is_in_the_table_and_imports_only_from_below():
    packages = {path.parent.name for path in (ROOT / "jaxtraj").glob("*/__init__.py")}
    assert packages == set(LAYERS)
    for rank, layer in enumerate(LAYERS):
        for module in (ROOT / "jaxtraj" / layer).rglob("*.py"):
            imported = re.findall(r"^\s*from jaxtraj\.(_\w+)", module.read_text("utf-8"), re.M)
            assert set(imported) <= set(LAYERS[rank:]), module
