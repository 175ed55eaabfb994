"""Exceptions, warnings, and the wording that they share with what is printed or drawn."""

import contextlib
import contextvars
import importlib
import os
import sys
import warnings
from collections.abc import Iterable, Iterator
from types import FrameType, ModuleType
from typing import Self

# The remedy for one key of one episode that cannot be read.
LEAVE_OUT = "Leave the key out with `exclude`, or the episode with on_error='skip'."

_PACKAGE_FOLDER = os.path.dirname(os.path.dirname(os.path.abspath(__file__))) + os.sep
_said: contextvars.ContextVar[list[str] | None] = contextvars.ContextVar("said", default=None)
_is_muted = contextvars.ContextVar("is_muted", default=False)
_imported: dict[str, ModuleType] = {}


class JaxtrajError(Exception):
    """The base of every error that is about a dataset, a cache or this machine's limits.

    Args:
        message: What is wrong, and the remedy. Control characters in it are spelled out.

    Examples:
        >>> try:
        ...     jaxtraj.load("demo.h5", keys=["acton"])
        ... except jaxtraj.JaxtrajError as error:
        ...     print("'action'" in str(error))
        True
    """

    __module__ = "jaxtraj"

    def __init__(self, message: str) -> None:
        super().__init__("\n".join(printable(line) for line in message.split("\n")))


class FormatError(JaxtrajError, ValueError):
    """The data is unreadable or inconsistent. The message names the file, episode and key.

    Args:
        message: What is wrong, and the remedy. The other three are also attributes.
        file: As in `meta["file"]`, or the file that is at fault if no episode is.
        episode: As in `meta["name"]`.
        key: The leaf's path. Each of the three is `None` where the error is not about one.

    Examples:
        >>> jaxtraj.from_steps({"action": np.zeros((5, 2))}, [2, 2])
        Traceback (most recent call last):
        jaxtraj.FormatError: key 'action': has 5 rows, but the lengths add up to 4. ...
    """

    __module__ = "jaxtraj"

    def __init__(
        self,
        message: str,
        *,
        file: str | None = None,
        episode: str | None = None,
        key: str | None = None,
    ) -> None:
        where = place(file, episode, key)
        super().__init__(f"{where}: {message}" if where else message)
        self.file, self.episode, self.key = file, episode, key

    def within(
        self, file: str | None = None, episode: str | None = None, key: str | None = None
    ) -> Self:
        """The same error, from code that knows more of where it is."""
        message = str(self)
        if file is not None and self.episode is self.key is None:
            message = message.removeprefix(printable(f"{file}: "))
        error = type(self)(message, file=file, episode=episode, key=key)
        error.file, error.episode = file or self.file, episode or self.episode
        error.key, error.__cause__ = key or self.key, self.__cause__
        return error


class Unsupported(FormatError):
    """A sound array that cannot be a leaf. It is left out with a warning unless `keys` names it."""


class SelectionError(JaxtrajError, ValueError):
    """The arguments ask for keys or episodes that the dataset does not have."""


class MemoryLimitError(JaxtrajError, MemoryError):
    """The request needs more memory than the process or a device may use."""


class CacheError(JaxtrajError, OSError):
    """The disk cache cannot be written or read."""


def printable(text: str) -> str:
    """Spells out control characters, so that text from a dataset cannot steer a terminal."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def place(file: object = None, episode: str | None = None, key: str | None = None) -> str:
    """The start of a message: `demo.h5, episode 'traj_3', key 'obs'`."""
    parts = [] if file is None else [str(file)]
    if episode is not None:
        parts.append(f"episode {episode!r}")
    if key is not None:
        parts.append(f"key {key!r}")
    return ", ".join(parts)


def listing(items: Iterable[object], most: int = 8) -> str:
    """`'a', 'b' and 3 more`."""
    items = list(items)
    shown = ", ".join(repr(item) for item in items[:most]) or "none"
    return shown if len(items) <= most else f"{shown} and {len(items) - most} more"


@contextlib.contextmanager
def warnings_noted() -> Iterator[list[str]]:
    """Also lists what `warn` says in this thread, so that an index can say it again."""
    said: list[str] = []
    token = _said.set(said)
    try:
        yield said
    finally:
        _said.reset(token)


@contextlib.contextmanager
def warnings_muted() -> Iterator[None]:
    """For a trial that the user did not ask for. Python's own filters would mute all threads."""
    token = _is_muted.set(True)
    try:
        yield
    finally:
        _is_muted.reset(token)


def warn(message: str) -> None:
    """Warns at the line of the user's code that called into the library."""
    if _is_muted.get():
        return
    said = _said.get()
    if said is not None:
        said.append(message)
    frame: FrameType | None = sys._getframe()
    level = 1
    while frame is not None and frame.f_code.co_filename.startswith(_PACKAGE_FOLDER):
        frame, level = frame.f_back, level + 1
    warnings.warn("\n".join(map(printable, message.split("\n"))), stacklevel=level)


def require(module: str, extra: str, purpose: str) -> ModuleType:
    """Imports an optional dependency, or says how to install it."""
    # Decoders ask for each frame. `sys.modules` alone may hold what another thread is importing.
    known = _imported.get(module)
    if known is not None and sys.modules.get(module) is known:
        return known
    try:
        _imported[module] = importlib.import_module(module)
        return _imported[module]
    except ImportError as error:
        raise ImportError(
            f"{purpose} needs the module {module!r}. Install it with: "
            f'pip install "jaxtraj[{extra}]" (in a checkout: pip install ".[{extra}]")'
        ) from error


def counted(count: int, noun: str, plural: str | None = None) -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def shortened(text: object, most: int) -> str:
    shown = printable(str(text)[: most + 1])
    return shown if len(shown) <= most else shown[: most - 3] + "..."
