import os

os.environ.update(JAX_PLATFORMS="cpu", AWS_EC2_METADATA_DISABLED="true", NO_GCE_CHECK="true")
# No client may leave this machine, also one that a test forgot to aim: these are read at import.
os.environ.update(
    dict.fromkeys(
        ["HF_ENDPOINT", "AWS_ENDPOINT_URL", "STORAGE_EMULATOR_HOST"], "http://127.0.0.1:9"
    )
)
os.environ.update(HF_HUB_DISABLE_XET="1", HF_HUB_DISABLE_TELEMETRY="1")
os.environ.update(HF_HUB_DISABLE_IMPLICIT_TOKEN="1", HF_HUB_OFFLINE="0")
# Most programs here run a few times, so compiling them well costs more than it saves.
os.environ["XLA_FLAGS"] = "--xla_backend_optimization_level=0"

import collections
import functools
import gc
import zlib
from pathlib import Path

import jax
import pytest
from buckets import gs, s3  # noqa: F401
from insides import set_limits, watch_reads

jax.config.update("jax_num_cpu_devices", 8)

ROOT = Path(__file__).parent.parent
# Scripts that tests start must import this checkout, and the helpers beside the tests.
os.environ["PYTHONPATH"] = os.pathsep.join([str(ROOT), str(ROOT / "tests")])
pytest.register_assert_rewrite("builders", "helpers")


@pytest.fixture(autouse=True)
def cache_folder(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("JAXTRAJ_CACHE_DIR", str(folder))
    return folder


@pytest.fixture
def limits(monkeypatch):
    """`limits(stats_block_bytes=56)` sets any of `insides.LIMITS` for one test."""
    return functools.partial(set_limits, monkeypatch)


@pytest.fixture(autouse=True)
def short_pauses(limits):
    """A fault that lasts would otherwise cost each test two seconds of retries."""
    limits(retry_pauses=(0.01, 0.02, 0.05, 0.1))


@pytest.fixture
def before_reads(monkeypatch):
    """`before_reads(act)` is `insides.watch_reads` for one test."""
    return functools.partial(watch_reads, monkeypatch)


@pytest.fixture
def count_calls(monkeypatch):
    """`count_calls(owner, name)` gives a list that grows by one with each call from then on."""

    def count(owner, name):
        calls, function = [], getattr(owner, name)

        def counted(*arguments, **options):
            calls.append(name)
            return function(*arguments, **options)

        monkeypatch.setattr(owner, name, counted)
        return calls

    return count


@pytest.fixture(scope="session")
def real_data():
    """The folder of real recordings with their expected values."""
    folder = Path(os.environ.get("JAXTRAJ_TEST_DATA", ROOT.parent / "shared" / "data"))
    if not (folder / "recorded").is_dir():
        pytest.skip("the real recordings are absent; set JAXTRAJ_TEST_DATA to their folder")
    return folder


@pytest.fixture
def recording(request):
    """Finds a path of the real data, such as `recorded/rlds/toy_rlds`, here if there is a copy."""

    def find(name):
        copy = ROOT / "tests" / "recordings" / name.removeprefix("recorded/")
        return copy if copy.exists() else request.getfixturevalue("real_data") / name

    return find


@pytest.hookimpl(tryfirst=True)
def pytest_cmdline_main(config):
    """The whole suite runs in three processes, as tests often wait; a part runs in this one."""
    is_whole = not config.option.file_or_dir and not config.option.usepdb
    is_undecided = getattr(config.option, "numprocesses", 0) is None
    if is_whole and is_undecided and not hasattr(config, "workerinput"):
        config.option.numprocesses = 3


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Marks all but one case of each parametrised test as slow.

    Most cases are the same test on another format, cache mode or seed. The test's name chooses
    the case that stays, so that the quick tests cover all of those between them.
    """
    cases_of = collections.defaultdict(list)
    for item in items:
        cases_of[item.nodeid.partition("[")[0]].append(item)
    for name, cases in cases_of.items():
        del cases[zlib.crc32(name.encode()) % len(cases)]
        for case in cases:
            case.add_marker(pytest.mark.slow)


def pytest_collection_finish():
    """Spares every later collection the modules and the tests, which stay to the end."""
    gc.collect()
    gc.freeze()


@pytest.fixture
def server(tmp_path, tmp_path_factory, monkeypatch):
    """A `StandIn` that serves `tmp_path`, and an empty cache for the hub's files."""
    from stand_in import StandIn

    hub_cache = str(tmp_path_factory.mktemp("hub"))
    monkeypatch.setenv("HF_HUB_CACHE", hub_cache)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", hub_cache)
    with StandIn(tmp_path) as stand_in:
        yield stand_in
