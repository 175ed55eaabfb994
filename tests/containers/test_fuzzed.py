"""Inputs that `fuzz.py` found, each of which once gave a foreign error, a crash or a hang."""

import pytest
from fuzz import FOUND, TARGETS


@pytest.mark.usefixtures("server")  # For a hub cache of its own.
@pytest.mark.parametrize("name", TARGETS)
def test_what_was_found_gives_data_or_our_error(name, tmp_path):
    sound, check = TARGETS[name](tmp_path)
    assert len(check(sound)["action"]) > 1
    assert (check(sound[:10]) is None) == (name != "cache")  # That one is rebuilt.
    for path in sorted(FOUND.glob(f"{name}-*")):
        check(path.read_bytes())
