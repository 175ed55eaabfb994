"""Runs the manual's Python blocks and the docstrings' examples."""

import doctest
import shutil

import jax
import numpy as np
import pytest
from builders.public_layouts import write_public_layouts
from helpers import ROOT, python_blocks
from samples import write_sample, writers

import jaxtraj

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.fixture(scope="module")
def datasets(tmp_path_factory):
    """`demo.h5`, `examples/data`, and each format's sample under its name."""
    folder = tmp_path_factory.mktemp("manual")
    shutil.copytree(ROOT / "examples" / "data", folder / "examples" / "data")
    for suffix in (".h5", ".json"):
        shutil.copy(ROOT / "examples" / "data" / f"pickcube{suffix}", folder / f"demo{suffix}")
    for name in writers():
        write_sample(name, folder)
    write_public_layouts(folder)
    return folder


# test_generalist_recipes.py runs that page, beside the datasets that only it needs.
RUN_HERE = [page for page in PAGES if python_blocks(page) and page.stem != "generalist-recipes"]


@pytest.mark.parametrize("page", RUN_HERE, ids=lambda page: page.name)
def test_the_blocks_of_a_page_run_in_order(page, datasets, server, monkeypatch, capsys):
    monkeypatch.chdir(datasets)
    template = server.endpoint + "/{repo_id}/resolve/{revision}/{filename}"
    for module in ("file_download", "constants"):  # Before 1.0, the first has its own copy.
        name = f"huggingface_hub.{module}.HUGGINGFACE_CO_URL_TEMPLATE"
        monkeypatch.setattr(name, template, raising=False)
    monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", server.endpoint)
    server.folder = datasets  # So that hf://datasets/lab/NAME is the sample of that name.
    names = {"__name__": "manual"}
    for number, block in enumerate(python_blocks(page)):
        exec(compile(block, f"{page.name}, block {number + 1}", "exec"), names)
        # A text block right after one that prints is its output.
        after = page.read_text("utf-8").partition(f"{block}```\n\n```text\n")[2]
        if (printed := capsys.readouterr().out) and after:
            assert printed.split() == after.partition("```")[0].split()


@pytest.mark.parametrize("name", jaxtraj.__all__)
def test_each_public_name_has_an_example_that_holds(name, datasets, monkeypatch):
    monkeypatch.chdir(datasets)
    names = {"jax": jax, "jaxtraj": jaxtraj, "np": np, "episodes": jaxtraj.load("demo.h5")}
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    for test in doctest.DocTestFinder().find(getattr(jaxtraj, name), name, False, names):
        runner.run(test)
    assert runner.tries and not runner.failures
