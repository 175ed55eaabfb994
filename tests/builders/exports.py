"""Episodes to export to LeRobot, and what their files must hold."""

import numpy as np

import jaxtraj

COUNTERS = ["timestamp", "frame_index", "episode_index", "index", "task_index"]
TASK = {"task": "lift"}


def frames(numbers, height=32, width=48):
    """Smooth, and each more than a codec's error away from its neighbours."""
    ramp = np.linspace(0, 30, width)[:, None] + [0, 20, 40]
    levels = (np.asarray(numbers) * 37 % 180)[:, None, None, None]
    return np.broadcast_to(levels + ramp, (len(levels), height, width, 3)).astype(np.uint8)


def tree(seed, length=5, **more):
    rng = np.random.default_rng(seed)
    obs = {"state": rng.normal(seed, 1, (length, 3)), "image": frames(np.arange(length) + seed)}
    return {"obs": obs, "action": rng.normal(size=(length, 2)).astype(np.float32), **more}


def write(path, trees, meta=TASK, **options):
    with jaxtraj.Writer(path, format="lerobot", **{"fps": 10} | options) as writer:
        for number, own in enumerate(trees):
            writer.add(own, meta[number] if isinstance(meta, list) else meta)


def assert_statistics(found, values, count):
    values = values.astype(np.float64)
    expected = {name: getattr(values, name)(axis=0) for name in ("min", "max", "mean", "std")}
    expected |= {f"q{n:02d}": np.quantile(values, n / 100, axis=0) for n in (1, 10, 50, 90, 99)}
    assert set(found) == {*expected, "count"} and found["count"] == [count]
    for name, own in expected.items():
        np.testing.assert_allclose(np.ravel(found[name]), own, rtol=1e-9, atol=1e-12, err_msg=name)


def contents(path):
    return {str(p.relative_to(path)): p.read_bytes() for p in path.rglob("*") if p.is_file()}
