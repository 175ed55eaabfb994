"""What an array's name says that it is, for formats that have to guess their observations."""

import functools
import re

_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")


def names_an_action(name: str) -> bool:
    """By whole words: `base_action` and `leftActions`, but not `interaction_force`."""
    return not {"action", "actions"}.isdisjoint(words(name))


def names_the_future(name: str) -> bool:
    """A next state, or the pose at which UMI's demonstration ends."""
    return "next" in words(name) or words(name)[-3:] == ("demo", "end", "pose")


def is_label_or_future(name: str) -> bool:
    """Whether it names what a policy cannot have when it runs."""
    is_past = not {"last", "prev", "previous"}.isdisjoint(words(name))
    return names_the_future(name) or (names_an_action(name) and not is_past)


@functools.lru_cache(maxsize=1024)
def words(name: str) -> tuple[str, ...]:
    """In lower case, whether capitals, digits or punctuation part them."""
    return tuple(word.lower() for word in _WORD.findall(name))
