"""`--workers` and `--dask`."""

import argparse
import contextlib
import multiprocessing
import os
import signal
from collections.abc import Callable, Iterator
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from typing import Any, TypeVar

from jaxtraj._base.arguments import whole_number
from jaxtraj._base.errors import require
from jaxtraj._base.executors import Executor
from jaxtraj._base.threads import WAIT_SECONDS, ThreadPool, default_threads, thread_budget
from jaxtraj._io.remote.remotes import CannotStream

_Loaded = TypeVar("_Loaded")
# What lasts as long as a worker does.
_WORKER = contextlib.ExitStack()


def add_workers(parser: argparse.ArgumentParser) -> None:
    add = parser.add_mutually_exclusive_group().add_argument
    add("--workers", type=int, metavar="N", help="work in this many processes")
    add("--dask", metavar="ADDRESS", help="work on the Dask cluster with this scheduler")


@contextlib.contextmanager
def executor_of(arguments: argparse.Namespace) -> Iterator[Executor | None]:
    if arguments.dask is not None:
        distributed = require("distributed", "dask", "--dask")
        with (
            distributed.Client(arguments.dask, set_as_default=False) as client,
            _deaths_explained(distributed.KilledWorker),
        ):
            yield client.get_executor(pure=False)
    elif arguments.workers is not None:
        count = whole_number("--workers", arguments.workers, least=1)
        threads = max(1, default_threads() // count)
        spawn = multiprocessing.get_context("spawn")
        with (
            ProcessPoolExecutor(count, spawn, _begin_worker, (threads,)) as pool,
            _deaths_explained(BrokenExecutor),
        ):
            yield pool
    else:
        yield None


@contextlib.contextmanager
def _deaths_explained(kind: type[Exception]) -> Iterator[None]:
    try:
        yield
    except kind as error:
        raise ChildProcessError(
            "A worker was killed, perhaps for lack of memory. Run the command again, `convert` "
            "with --resume."
        ) from error


def _begin_worker(threads: int) -> None:
    _WORKER.enter_context(thread_budget(threads))
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C ends it at once, with no traceback.
    watcher = ThreadPool(1)
    watcher.submit(_end_with_parent, watcher)


def _end_with_parent(watcher: ThreadPool) -> None:
    """A pool's worker would wait for ever for a driver that was killed."""
    parent = multiprocessing.parent_process()
    while parent is not None and not watcher.stopped:
        parent.join(WAIT_SECONDS)
        if not parent.is_alive():
            os._exit(1)


def streamed_if_possible(
    load: Callable[..., _Loaded], options: dict[str, Any], is_wanted: bool
) -> tuple[_Loaded, bool]:
    """What `load(**options)` gives, and whether it is a stream."""
    if is_wanted and not options["stream"]:
        with contextlib.suppress(CannotStream):
            return load(**options | {"stream": True}), True
    return load(**options), options["stream"]
