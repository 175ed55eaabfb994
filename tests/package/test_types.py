"""What a type checker makes of a user's script, and that it agrees with what happens."""

import subprocess
import sys
from typing import get_args

import pytest
import typed_script
from helpers import ROOT

from jaxtraj._base.arguments import LoadFormat, SaveFormat
from jaxtraj._formats import FORMATS
from jaxtraj._write.writer import WRITERS

EXAMPLE = ROOT / "examples" / "data" / "pickcube.h5"


@pytest.mark.slow
def test_mypy_finds_each_mistake_and_nothing_else():
    # With the project's own settings, it reuses the cache of a plain `mypy`, which CI runs first.
    command = [sys.executable, "-m", "mypy", typed_script.__file__]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=600)
    assert done.stdout.startswith("Success"), done.stdout + done.stderr


def test_what_mypy_accepts_runs(tmp_path):
    typed_script.train(EXAMPLE, tmp_path / "saved")
    assert list((tmp_path / "saved").iterdir())


def test_what_mypy_refuses_fails(tmp_path):
    for mistake in typed_script.mistakes(EXAMPLE, tmp_path / "saved"):
        with pytest.raises((ValueError, TypeError, AttributeError)):
            mistake()


def test_the_formats_that_mypy_knows_are_those_there_are():
    assert set(get_args(LoadFormat)) == set(FORMATS)
    assert set(get_args(SaveFormat)) == set(WRITERS)
