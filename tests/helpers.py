"""What many tests share. Nothing here uses the library's insides."""

import itertools
import json
import multiprocessing
import re
import shutil
import socket
import subprocess
import sys
import textwrap
import warnings
from pathlib import Path

import numpy as np

import jaxtraj

ROOT = Path(__file__).parent.parent
CACHE_MODES = ("all", "low_dim", "disk", "none")


def flat(tree, prefix=""):
    """`{"a": {"b": x}}` as `{"a/b": x}`."""
    leaves = {}
    for key, value in tree.items():
        leaves |= (
            flat(value, f"{prefix}{key}/") if isinstance(value, dict) else {prefix + key: value}
        )
    return leaves


def assert_same(found, expected, atol=0):
    """Equal paths, shapes, dtypes and values. `atol` is for lossy uint8 images only."""
    found, expected = flat(found), flat(expected)
    assert sorted(found) == sorted(expected)
    for path, value in expected.items():
        got, value = np.asarray(found[path]), np.asarray(value)
        assert (got.shape, got.dtype) == (value.shape, value.dtype), path
        if atol and value.dtype == np.uint8:
            np.testing.assert_allclose(got.astype(int), value.astype(int), atol=atol, err_msg=path)
        else:
            np.testing.assert_array_equal(got, value, err_msg=path)


def assert_all_same(found, expected, atol=0):
    for one, other in zip(found, expected, strict=True):
        assert_same(one, other, atol)


def assert_whole(episodes, sample):
    """The episodes are those that the `samples.Sample` was written with."""
    assert_all_same(episodes, sample.episodes, sample.atol)


def first(items, count):
    return list(itertools.islice(items, count))


def stack(records):
    records = [flat(record) for record in records]
    return {path: np.stack([record[path] for record in records]) for path in records[0]}


def load(path, **arguments):
    """`jaxtraj.load` without the warning that cache="none" always gives."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "cache='none' reads")
        return jaxtraj.load(path, **arguments)


def naive_windows(episodes, offsets, pad="edge", stride=1, anchors=None, valid=None):
    """Every record of a window source, built one sample at a time from a list of trees.

    `valid` has a list of bools for each episode.
    """
    mode = {key: pad if isinstance(pad, str) else pad.get(key, "edge") for key in offsets}
    records = []
    for number, episode in enumerate(map(flat, episodes)):
        length = len(next(iter(episode.values())))
        good = [t for t in range(length) if valid is None or valid[number][t]]
        for t in (t for t in good if t % stride == 0):
            real = {key: np.isin(t + np.array(o), good) for key, o in offsets.items()}
            if any(mode[key] == "drop" and not real[key].all() for key in offsets):
                continue
            if anchors is not None and not episode[anchors][t]:
                continue
            record = {f"mask/{key}": value for key, value in real.items()}
            for path, values in episode.items():
                keys = [key for key in offsets if f"{path}/".startswith(f"{key}/")]
                key = max(keys, key=len, default=None)
                steps = offsets.get(key, 0)
                rows = []
                for step in t + np.atleast_1d(steps):
                    nearest = step
                    while nearest not in good:
                        nearest += 1 if step < t else -1
                    row = values[nearest]
                    rows.append(row if step in good or mode[key] == "edge" else np.zeros_like(row))
                record[path] = np.stack(rows) if np.ndim(steps) else rows[0]
            records.append(record)
    return records


def random_trees(rng, lengths, terminal=True):
    """Episodes in which no two values are alike, and none is zero."""

    def values(rows, *shape):
        return rng.uniform(1, 2, (rows, *shape)).astype(np.float32)

    return [
        {
            "obs": {
                "state": values(n + terminal, 3),
                "arm": {"joints": values(n + terminal, 2, 2)},
            },
            "action": values(n, 2),
            "reward": values(n),
            "flag": rng.random(n) < 0.6,
        }
        for n in lengths
    ]


def without_terminal(trees):
    return [{p: v[: len(t["action"])] for p, v in flat(t).items()} for t in trees]


def run_script(folder, code, *arguments, timeout=120, **options):
    """Runs the code as a plain script in a fresh interpreter, and returns what it printed."""
    script = Path(folder) / "script.py"
    script.write_text(textwrap.dedent(code))
    command = [sys.executable, script, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=timeout, **options)
    assert done.returncode == 0, f"exit code {done.returncode}\n{done.stderr[-4000:]}"
    return done.stdout


def random_case(seed):
    """Episodes, and the arguments of a window source."""
    rng = np.random.default_rng(seed)
    trees = random_trees(rng, [*rng.integers(1, 12, rng.integers(1, 6)), 16], terminal=seed % 2)
    trees[-1]["flag"][:] = True

    def steps():
        low = int(rng.integers(-4, 3))
        return [low, range(low, low + int(rng.integers(1, 5))), rng.integers(-5, 6, 3)][
            rng.integers(3)
        ]

    keys = rng.choice(["obs", "obs/arm", "obs/state", "action", "flag"], rng.integers(1, 5), False)
    offsets = {str(key): steps() for key in keys}
    modes = ["edge", "zero", "drop"]
    pad = (
        {key: modes[rng.integers(3)] for key in list(offsets)[1:]}
        if seed % 3
        else modes[rng.integers(3)]
    )
    options = {
        "pad": pad,
        "stride": int(rng.choice([1, 1, 2, 3])),
        "anchors": [None, None, "flag"][rng.integers(3)],
    }
    return trees, offsets, options


def as_a_clone(folder):
    """Copies the data that ships into `folder`, where the manual's examples may then write."""
    for data in ("examples/data", "tests/recordings"):
        shutil.copytree(ROOT / data, folder / data)
    return folder


def python_blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)


def blocks_on_shipped_data(page):
    """Those before the first that says that it needs a download."""
    return list(itertools.takewhile(lambda block: "# Needs" not in block, python_blocks(page)))


def from_hub(server, name="rlds_dataset", token=None, **options):
    storage = server.options | ({"token": token} if token else {})
    return load(server.hub(name), storage_options=storage, **options)


def run_two_hosts(script, *arguments, timeout=400):
    """Runs `script PORT HOST *arguments` twice at once, and returns the report of each."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    command = [sys.executable, script, str(port)]
    hosts = [
        subprocess.Popen([*command, str(n), *arguments], stdout=subprocess.PIPE, text=True)
        for n in range(2)
    ]
    try:
        printed = [host.communicate(timeout=timeout)[0] for host in hosts]
    finally:
        for host in hosts:
            host.kill()
    assert [host.returncode for host in hosts] == [0, 0]
    return [json.loads(text.split("\nreport ")[1].splitlines()[0]) for text in printed]


def _send_episode(episodes, number, results, prepare):
    if prepare:
        prepare()
    results.put(episodes[number])


def read_in_child(episodes, number, method, prepare=None):
    """An episode as a new process reads it, after it has called `prepare`."""
    context = multiprocessing.get_context(method)
    results = context.Queue()
    child = context.Process(target=_send_episode, args=(episodes, number, results, prepare))
    child.start()
    try:
        return results.get(timeout=60)
    finally:
        child.kill()
