"""What an array's name says that it is, for formats that have to guess their observations."""

import functools
import re

_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")


def names_an_action(name: str) -> bool:
    """By whole words: `base_action` and `leftActions`, but not `interaction_force`."""
    return not {"action", "actions"}.isdisjoint(_words(name))


def is_label_or_future(name: str) -> bool:
    """Whether it names what a policy cannot have when it runs: an action, a next state, an end."""
    words = _words(name)
    if "next" in words or words[-3:] == ("demo", "end", "pose"):
        return True
    return names_an_action(name) and {"last", "prev", "previous"}.isdisjoint(words)


@functools.lru_cache(maxsize=1024)
def _words(name: str) -> tuple[str, ...]:
    return tuple(word.lower() for word in _WORD.findall(name))
