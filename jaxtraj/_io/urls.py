"""Telling a URL from a local path, for code that compares or shortens either."""

import itertools
import os
import re
from collections.abc import Iterable

_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+://")
# `pathlib` makes one slash of the two. A drive has a single letter.
_URL_AS_PATH = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+:[/\\]")
_USUAL_SCHEMES = {"gcs": "gs", "s3a": "s3"}


def is_url(path: str) -> bool:
    return "://" in path and _URL.match(path) is not None


def local_path(path: str | os.PathLike[str], argument: str) -> str:
    """The path with `~` expanded. A URL is refused, or it would become a folder such as `gs:`."""
    name = os.fspath(path)
    if not name:
        raise ValueError(f"{argument} is empty. Give a local path.")
    if "://" in name or _URL_AS_PATH.match(name):
        shown = without_secrets(re.sub(r":/+", "://", name, count=1))
        raise ValueError(
            f"{argument} must be a local path, not the URL {shown!r}. Where a URL is allowed, "
            "pass it as a string, not as a `Path`."
        )
    return os.path.expanduser(name)


def without_secrets(text: str) -> str:
    """Without the user, password and query of any URL in it."""
    return re.sub(r"\?\S+|(?<=://)[^/\s]*@", "", text)


def as_shown(path: str) -> str:
    """A URL without its secrets. A local path stays as it is, also with a `?` in it."""
    return without_secrets(path) if is_url(path) else path


def real_path(path: str) -> str:
    """With every symbolic link followed. A URL stays as it is."""
    return path if is_url(path) else os.path.realpath(path)


def usual_spelling(path: str) -> str:
    """`gs://` for `gcs://`, and the like. A local path stays as it is."""
    scheme, _, rest = path.partition("://")
    return (
        f"{_USUAL_SCHEMES.get(scheme.lower(), scheme.lower())}://{rest}" if is_url(path) else path
    )


def shares_options(url: str, sources: Iterable[str]) -> bool:
    """Whether a dataset's `storage_options` go to this URL too. Another service gets no token."""
    urls = (usual_spelling(own) for own in (url, *sources) if is_url(own))
    return len({own.partition("://")[0] for own in urls}) <= 1


def is_under(path: str, top: str) -> bool:
    """Whether a path or URL is at or under another."""
    top = as_shown(top)
    own, other = (real_path(os.path.expanduser(name)).replace(os.sep, "/") for name in (path, top))
    return f"{own}/".startswith(f"{other.rstrip('/')}/")


def common_path(paths: list[str]) -> str:
    """The path that all are at or under; the first if there is none, as on several drives."""
    if any(map(is_url, paths)):
        levels = zip(*(path.split("/") for path in paths))
        shared = [own[0] for own in itertools.takewhile(lambda own: len(set(own)) == 1, levels)]
        return "/".join(shared) if len(shared) > 2 else paths[0]
    try:
        return os.path.commonpath(paths)
    except ValueError:
        return next(iter(paths), "")


def is_plain_name(name: str) -> bool:
    """Whether this slash path stays under the folder that it is joined to, on any system."""
    parts = name.split("/")
    has_odd_letter = "\\" in name or "\0" in name or (os.name == "nt" and ":" in name)
    return not has_odd_letter and not {"", ".", ".."}.intersection(parts)
