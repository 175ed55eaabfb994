"""Executors for tests: a real Dask cluster on loopback, and one that is as unkind as is allowed."""

import concurrent.futures
import contextlib
import pickle

import pytest


@contextlib.contextmanager
def dask_cluster(workers=2):
    """Yields its client. Any other protocol or host would look for this machine's address."""
    distributed = pytest.importorskip("distributed")
    with (
        distributed.LocalCluster(
            n_workers=workers,
            threads_per_worker=1,
            host="127.0.0.1",
            protocol="tcp",
            processes=True,
            dashboard_address=None,
            silence_logs=50,
        ) as cluster,
        distributed.Client(cluster, set_as_default=False) as client,
    ):
        yield client


class Unkind:
    """Runs what was submitted only when a result is wanted: backwards, and each task twice.

    Attributes:
        sent: Each task, pickled.
        most: After so many tasks it raises, as when a cluster is lost.
    """

    def __init__(self, most=None):
        self.sent, self.most, self._waiting = [], most, []

    def submit(self, fn, *arguments):
        self.sent.append(pickle.dumps((fn, arguments)))
        self._waiting.append(job := _Job(self, self.sent[-1]))
        return job

    def work(self):
        while self._waiting:
            if self.most == 0:
                raise concurrent.futures.BrokenExecutor
            self.most = self.most and self.most - 1
            job = self._waiting.pop()
            job.value = pickle.dumps(run_sent(job.sent))
            run_sent(job.sent)


def run_sent(sent):
    fn, arguments = pickle.loads(sent)
    return fn(*arguments)


class _Job:
    """It has nothing but `result`."""

    def __init__(self, executor, sent):
        self._executor, self.sent = executor, sent

    def result(self):
        self._executor.work()
        return pickle.loads(self.value)
