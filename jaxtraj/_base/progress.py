"""Progress bars that stay out of logs and out of quick work."""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator

Advance = Callable[[int], object]


@contextlib.contextmanager
def progress_bar(show: bool | None, label: str, total: int, unit: str) -> Iterator[Advance]:
    """Yields a thread-safe `advance(amount)`. `None` shows the bar after a second, if watched."""
    watched = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
    if not total or not (watched if show is None else show):
        yield lambda amount: None
        return

    from tqdm import tqdm

    lock = threading.Lock()
    with tqdm(
        desc=label,
        total=total,
        unit=unit,
        unit_scale=unit == "B",
        delay=0 if show else 1,
        leave=bool(show),
    ) as bar:

        def advance(amount: int) -> None:
            with lock:
                bar.update(amount)

        yield advance
