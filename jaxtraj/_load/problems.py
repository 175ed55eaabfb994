"""Raising or recording what is unreadable, as `on_error` says."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from jaxtraj._base.errors import FormatError, place, warn
from jaxtraj._containers.video.surplus import SurplusFrames
from jaxtraj._episodes.corrections import correction
from jaxtraj._formats.reader import REMARK

_SURPLUS = correction("skipped episodes with surplus frames", "options={'surplus_frames': 'end'}")


class Problems:
    """The files and episodes that one call of `load` leaves out."""

    def __init__(self, skips: bool) -> None:
        self.skips = skips
        self.skipped: list[dict[str, str | None]] = []
        self.corrections: list[Mapping[str, Any]] = []

    def add(self, error: FormatError, file: str, episode: str | None = None) -> None:
        error.file, error.episode = error.file or file, error.episode or episode
        if not self.skips:
            raise error from error.__cause__
        self.skipped.append({"file": file, "episode": episode, "reason": str(error)})
        if isinstance(error, SurplusFrames):
            self.corrections = [_SURPLUS]

    @contextlib.contextmanager
    def guard(self, file: str, episode: str | None = None) -> Iterator[None]:
        try:
            yield
        except FormatError as error:
            self.add(error, file, episode)

    def require_survivors(self, survivors: int) -> None:
        if self.skipped and not survivors:
            raise FormatError(
                f"No episode is left after skipping {len(self.skipped)} unreadable file(s) or "
                f"episode(s). The first: {self.skipped[0]['reason']}"
            )

    def report(self) -> None:
        if self.skipped:
            reasons = "".join(f"\n  {entry['reason']}" for entry in self.skipped[:3])
            warn(
                f"Skipped {len(self.skipped)} unreadable file(s) or episode(s); "
                f"info['skipped'] lists them all.{reasons}"
            )


def report_notices(notices: Iterable[Mapping[str, Any]]) -> None:
    """One warning for each code and key, but for what only `check` need tell."""
    alike: dict[tuple[str, str | None], list[Mapping[str, Any]]] = {}
    for notice in notices:
        if notice["code"] != REMARK:
            alike.setdefault((notice["code"], notice["key"]), []).append(notice)
    for first, *others in alike.values():
        more = f" So it is with {len(others)} more; see info['notices']." if others else ""
        warn(f"{place(first['file'], first['episode'], first['key'])}: {first['message']}{more}")
