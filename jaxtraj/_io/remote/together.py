"""Many small requests from one thread, which hands them to fsspec's event loop all at once.

A thread for each spends longer waiting for the GIL than its request takes, and keeps the decoders
from it. This is only a first try, which takes nothing but a perfect answer. All else is left to
`Store.ask`, which renews addresses, tries again and explains.
"""

import asyncio
import functools
from collections.abc import Awaitable, Callable, Sequence
from typing import TypeVar

from jaxtraj._base.errors import require
from jaxtraj._io import faults
from jaxtraj._io.remote.store import MAX_IN_FLIGHT, Get, in_flight

_POLL_SECONDS = 0.005

_Result = TypeVar("_Result")


def run_in_loop(work: Callable[[], Awaitable[_Result]]) -> _Result:
    asyn = require("fsspec.asyn", "http", "Reading from a URL")
    return asyn.sync(asyn.get_loop(), work)


def try_together(gets: Sequence[Get]) -> list[bool]:
    """Which succeeded. None begins once one has failed, and a rate limit is waited out."""
    if not gets:
        return []
    waits: list[float] = []

    async def attempt(get: Get) -> bool:
        async with _turns(asyncio.get_running_loop()):
            # Threads have a share in the limit, and the loop must not block for them.
            while not (permits := in_flight()).acquire(blocking=False):
                await asyncio.sleep(_POLL_SECONDS)
            try:
                if not waits:
                    await get()
                    return True
            except Exception as error:
                waits.append(getattr(error, "wait", 0))
            finally:
                permits.release()
            return False

    async def attempt_all() -> list[bool]:
        return await asyncio.gather(*map(attempt, gets))

    succeeded = run_in_loop(attempt_all)
    if 0 < (wait := max(waits, default=0)) <= faults.MAX_WAIT_SECONDS:
        faults.wait_out(wait)
    return succeeded


@functools.lru_cache(maxsize=1)
def _turns(loop: asyncio.AbstractEventLoop) -> asyncio.Semaphore:
    """Starts requests in the order of their batches. A forked process has another loop."""
    return asyncio.Semaphore(MAX_IN_FLIGHT)
