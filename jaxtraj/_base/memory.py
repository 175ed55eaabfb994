"""How much memory the process may still use, and sizes as text."""

import contextlib
import functools
import gc
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import psutil

from jaxtraj._base.arguments import whole_number
from jaxtraj._base.errors import MemoryLimitError

_PROC_CGROUP = Path("/proc/self/cgroup")
_CGROUP_ROOT = Path("/sys/fs/cgroup")
# Requests this small skip the look-up, which costs more than serving them.
_ALWAYS_FITS = 16 << 20


def available_memory() -> int:
    """Free and reclaimable bytes, within cgroup and address-space limits."""
    return max(0, min(psutil.virtual_memory().available, *_cgroup_room(), _address_room()))


def require_memory(nbytes: int, what: str, remedy: str) -> None:
    if nbytes <= _ALWAYS_FITS:
        return
    room = available_memory()
    if nbytes > room:
        raise MemoryLimitError(
            f"{what} needs {format_bytes(nbytes)}, but this process may use only "
            f"{format_bytes(room)} more. {remedy}"
        )


def _address_room() -> int:
    process = psutil.Process()
    if hasattr(psutil, "RLIMIT_AS"):
        limit = process.rlimit(psutil.RLIMIT_AS)[0]
        if limit != psutil.RLIM_INFINITY:
            return int(limit - process.memory_info().vms)
    return 2**63


def _cgroup_room() -> Iterator[int]:
    """The room left in the process's cgroup and in each one above it."""
    for group in cgroup_folders("memory"):
        for limit, usage, prefix in (
            ("memory.max", "memory.current", ""),
            # Above this one the kernel kills nothing, but slows the process almost to a halt.
            ("memory.high", "memory.current", ""),
            ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
        ):
            try:
                room = int((group / limit).read_text()) - int((group / usage).read_text())
                counters = dict(map(str.split, (group / "memory.stat").read_text().splitlines()))
            except (OSError, ValueError):  # Absent, or "max".
                continue
            # Usage counts the page cache, which the kernel gives back on demand.
            yield room + sum(
                int(counters.get(f"{prefix}{state}_file", 0)) for state in ("active", "inactive")
            )


def cgroup_folders(controller: str) -> Iterator[Path]:
    """The folders, of cgroup v1 or v2, whose limits for this controller bind the process."""
    try:
        lines = _PROC_CGROUP.read_text().splitlines()
    except OSError:
        return
    for line in lines:
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount = _CGROUP_ROOT / controller if controllers else _CGROUP_ROOT
            group = Path(name.lstrip("/"))
            yield from (mount / level for level in (group, *group.parents))


@functools.cache
def reuse_freed_frames() -> None:
    """For a library that allocates each frame anew.

    glibc returns such short-lived megabytes to the system, and faults them in again at a third of
    a frame's cost, until it has seen a larger block freed. This one is never touched.
    """
    np.empty(16 << 20, np.uint8)


@contextlib.contextmanager
def collection_paused() -> Iterator[None]:
    """For making many objects that stay, all of which the collector would go through repeatedly."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def parse_bytes(name: str, value: int | float | str) -> int:
    """Bytes from a number or text: `"8GB"` is 8e9, `"8GiB"` is 8 * 2**30."""
    if isinstance(value, float) and 0 <= value < float("inf"):
        return int(value)
    if not isinstance(value, str):
        return whole_number(name, value, least=0)
    match = re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)\s*(?:([kmgt])(i?))?b?\s*", value.lower())
    if match is None:
        raise ValueError(f"`{name}` must be bytes or text such as '8GB', not {value!r}.")
    number, prefix, binary = match.groups()
    return int(float(number) * (1024 if binary else 1000) ** " kmgt".index(prefix or " "))


def format_bytes(nbytes: float) -> str:
    for unit in ("B", "kB", "MB", "GB", "TB"):
        if nbytes < 1000 or unit == "TB":
            break
        nbytes /= 1000
    return f"{nbytes:.0f} B" if unit == "B" else f"{nbytes:,.1f} {unit}"
