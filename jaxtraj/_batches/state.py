"""The iterator's state. Every released version must stay readable."""

from collections.abc import Mapping
from typing import Any

from jaxtraj._base.errors import JaxtrajError
from jaxtraj._batches.stream import Stream

STATE_VERSION = 1

_MEANINGS = {
    "source": "episodes, keys or window options",
    "order": "number of records, seed, shuffle, balance or weights",
    "batch_size": "batch size",
}


class StateError(JaxtrajError, ValueError):
    """A saved state does not belong to this stream of batches."""


def make_state(stream: Stream, next_batch: int, every: int) -> dict[str, Any]:
    """`every` is 1, or the number of `mp_prefetch` workers that take turns."""
    return {
        "version": STATE_VERSION,
        "next_batch": next_batch,
        "every": every,
        "batch_size": stream.batch_size,
        "source": stream.source._fingerprint,
        "order": stream.sampler._fingerprint,
    }


def read_state(stream: Stream, state: Any) -> tuple[int, int]:
    """The state's `next_batch` and `every`, if it belongs to this stream."""
    own = make_state(stream, 0, 1)
    if isinstance(state, Mapping) and state.get("version", STATE_VERSION) != STATE_VERSION:
        raise StateError(
            f"This state has version {state['version']!r}, and this jaxtraj reads version "
            f"{STATE_VERSION}. Upgrade jaxtraj."
        )
    if not isinstance(state, Mapping) or not own.keys() <= state.keys():
        raise StateError(
            f"Expected the dict from `get_state` of this same pipeline, with the keys "
            f"{list(own)}, but got {state!r:.200}."
        )
    numbers = state["next_batch"], state["every"]
    if not all(hasattr(number, "__index__") and number >= 0 for number in numbers):
        raise StateError(f"The state is damaged: its position is {state['next_batch']!r}.")
    if differences := [
        f"\n  {meaning}: saved {state[key]!r}, now {own[key]!r}"
        for key, meaning in _MEANINGS.items()
        if state[key] != own[key]
    ]:
        raise StateError(
            f"This state is from other data or sampling options:{''.join(differences)}\n"
            "Build the batches as they were, or go on regardless with "
            f"batches(..., start={state['next_batch']})."
        )
    return int(numbers[0]), int(numbers[1])
