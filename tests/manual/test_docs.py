"""Runs the manual's Python blocks and the docstrings' examples."""

import doctest
import shutil

import jax
import numpy as np
import pytest
from builders.open_x_layouts import write_open_x_layouts
from builders.public_layouts import write_public_layouts
from helpers import ROOT, as_a_clone, blocks_on_shipped_data, python_blocks
from samples import write_sample

import jaxtraj

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def write_downloads(folder):
    """Stand-ins for what a reader has to download."""
    for name in ("lerobot_dataset", "rlds_dataset"):
        write_sample(name, folder)
    write_public_layouts(folder)
    write_open_x_layouts(folder)


@pytest.mark.parametrize("page", list(filter(python_blocks, PAGES)), ids=lambda page: page.name)
def test_the_blocks_of_a_page_run_in_order(page, tmp_path, server, monkeypatch, capsys):
    monkeypatch.chdir(as_a_clone(tmp_path))
    template = server.endpoint + "/{repo_id}/resolve/{revision}/{filename}"
    for module in ("file_download", "constants"):  # Before 1.0, the first has its own copy.
        name = f"huggingface_hub.{module}.HUGGINGFACE_CO_URL_TEMPLATE"
        monkeypatch.setattr(name, template, raising=False)
    monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", server.endpoint)
    server.folder = tmp_path  # So that hf://datasets/lab/NAME is the sample of that name.
    names = {"__name__": "manual"}
    shipped = blocks_on_shipped_data(page)
    assert shipped, "The first block must run as it stands."
    for number, block in enumerate(python_blocks(page)):
        if number == len(shipped):
            write_downloads(tmp_path)
        exec(compile(block, f"{page.name}, block {number + 1}", "exec"), names)
        # A text block right after one that prints is its output.
        after = page.read_text("utf-8").partition(f"{block}```\n\n```text\n")[2]
        if (printed := capsys.readouterr().out) and after:
            assert printed.split() == after.partition("```")[0].split()


@pytest.mark.parametrize("name", jaxtraj.__all__)
def test_each_public_name_has_an_example_that_holds(name, tmp_path, monkeypatch):
    monkeypatch.chdir(as_a_clone(tmp_path))
    for suffix in (".h5", ".json"):
        shutil.copy(f"examples/data/pickcube{suffix}", f"demo{suffix}")
    names = {"jax": jax, "jaxtraj": jaxtraj, "np": np, "episodes": jaxtraj.load("demo.h5")}
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    for test in doctest.DocTestFinder().find(getattr(jaxtraj, name), name, False, names):
        runner.run(test)
    assert runner.tries and not runner.failures
