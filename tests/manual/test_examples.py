"""Short runs of the examples: in this process on 8 devices, and as processes of their own."""

import contextlib
import os
import re
import runpy
import shutil
import socket
import subprocess
import sys
import tempfile
import time

import flax.serialization
import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
from helpers import ROOT, flat
from samples import maniskill

import jaxtraj

pytestmark = pytest.mark.slow

EXAMPLES = ROOT / "examples"


def example_files():
    return {path for path in EXAMPLES.rglob("*") if "__pycache__" not in path.parts}


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs an example from an empty folder, which must stay so, and returns what it printed."""
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path / "elsewhere")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.syspath_prepend(EXAMPLES)  # As `python examples/NAME` does.

    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        before = example_files()
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        assert not os.listdir() and example_files() == before
        return capsys.readouterr().out

    return run


def held_out_losses(output):
    found = re.search(r"held-out loss (\S+); predicting the mean action gives (\S+)", output)
    return float(found[1]), float(found[2])


def losses(output):
    return [float(loss) for loss in re.findall(r"step \d+: loss (\S+)", output)]


def test_behaviour_cloning_beats_the_mean_action(run):
    output = run("train_bc.py", "--steps", 100, "--batch-size", 64)
    loss, baseline = held_out_losses(output)
    assert loss < baseline / 2
    assert re.search(r"[1-9][\d,]* samples per second on 8 device", output)

    train, held_out = jaxtraj.load(EXAMPLES / "data" / "pickcube.h5").split(0.1, seed=0)
    actions = train.steps()["action"]
    chunks = [e["action"][t : t + 16] for e in held_out for t in range(len(e["action"]))]
    errors = (np.concatenate(chunks) - actions.mean(0)) / actions.std(0)
    assert baseline == pytest.approx(np.square(errors).mean(), abs=1e-4)


def test_behaviour_cloning_takes_nested_data_and_reads_no_image(run, tmp_path, before_reads):
    rng = np.random.default_rng(0)
    episodes = [maniskill.stored_episode(rng, length) for length in maniskill.LENGTHS]
    for episode in episodes:
        actions = episode.pop("actions")
        episode |= {"actions/arm": actions[:, :3], "actions/gripper": actions[:, 3]}
    path = maniskill.write_file(tmp_path / "nested.h5", episodes)

    shapes = set()
    before_reads(lambda array, rows: shapes.add(array.row_shape))
    output = run("train_bc.py", path, "--steps", 2, "--batch-size", 8)
    assert all(len(shape) < 3 for shape in shapes)
    assert "action/gripper" in output and "obs/extra/is_grasped" in output
    assert np.isfinite(held_out_losses(output)).all()


def test_the_vision_policy_learns_and_is_saved_with_its_normaliser(run, tmp_path):
    loss, baseline = held_out_losses(run("train_chunked_vision.py", "--steps", 60))
    assert loss < baseline * 0.7
    [out] = tmp_path.glob("jaxtraj-vision-*")
    norm = jaxtraj.Normalizer.load(out / "normalizer.json")
    assert norm.modes == {"obs/state": "standard", "action": "minmax"}
    params = flax.serialization.msgpack_restore((out / "params.msgpack").read_bytes())
    assert params["params"]["Conv_0"]["kernel"].shape == (4, 4, 6, 16)


def test_training_in_one_scan(run):
    first, last = losses(run("train_scan.py", "--steps", 100, "--batch-size", 64))
    assert last < first / 2


def test_pmap_learns_as_jit_does(run):
    first, last = losses(run("train_pmap.py", "--steps", 40, "--batch-size", 64))
    [with_jit] = losses(run("train_distributed.py", "--steps", 40, "--batch-size", 64))
    assert last < first / 2
    assert last == pytest.approx(with_jit, abs=2e-4)


def test_the_generalist_beats_each_robots_mean_action_and_resumes(run, tmp_path):
    def reports(output):
        pattern = r"(\w+): held-out loss (\S+) by goal.*mean action gives (\S+)"
        return {name: tuple(map(float, pair)) for name, *pair in re.findall(pattern, output)}

    arguments = ["--checkpoints", tmp_path / "run", "--steps", 120, "--save-every", 100]
    whole = reports(run("train_generalist.py", *arguments, "--batch-size", 32))
    assert list(whole) == ["panda", "planar", "ball"]
    assert all(loss < baseline for loss, baseline in whole.values()), whole
    shutil.rmtree(tmp_path / "run" / "120")
    resumed = run("train_generalist.py", *arguments, "--batch-size", 32)
    assert "resumed after step 100" in resumed and reports(resumed) == whole


def options(folder, steps):
    return ["--checkpoints", folder, "--steps", steps, "--save-every", 10, "--batch-size", 64]


@contextlib.contextmanager
def started(log, devices, *arguments):
    command = [sys.executable, EXAMPLES / "train_distributed.py", *map(str, arguments)]
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(devices)}
    with (
        log.open("w") as output,
        subprocess.Popen(command, env=environment, stdout=output, stderr=output) as process,
    ):
        try:
            yield process
        finally:
            process.kill()


def saved_steps(folder):
    return sorted(int(path.name) for path in folder.glob("*") if path.name.isdigit())


def assert_same_parameters(folder, other, step):
    def parameters(folder):
        checkpointer, path = ocp.PyTreeCheckpointer(), folder / str(step) / "state"
        tree = checkpointer.metadata(path).item_metadata.tree
        on_host = jax.tree.map(lambda _: ocp.RestoreArgs(restore_type=np.ndarray), tree)
        return flat(checkpointer.restore(path, restore_args=on_host)["params"])

    found, expected = parameters(folder), parameters(other)
    assert len(expected) == 6
    for path, values in expected.items():
        # Only the order of the sums differs.
        np.testing.assert_allclose(found[path], values, atol=2e-5, err_msg=path)


def test_a_killed_run_resumes_exactly_on_other_devices(run, tmp_path):
    killed, whole, log = tmp_path / "killed", tmp_path / "whole", tmp_path / "log"
    with started(log, 1, *options(killed, 10**9)) as process:
        deadline = time.monotonic() + 300
        while not saved_steps(killed):
            assert process.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.02)
    last = saved_steps(killed)[-1]
    assert f"resumed after step {last}" in run("train_distributed.py", *options(killed, last + 15))
    run("train_distributed.py", *options(whole, last + 15))
    assert_same_parameters(killed, whole, last + 15)


def test_two_hosts_train_as_one_and_take_over_from_one(run, tmp_path):
    one, two = tmp_path / "one", tmp_path / "two"
    run("train_distributed.py", *options(one, 5))
    shutil.copytree(one, two)
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    hosts = [*options(two, 30), "--coordinator", address, "--num-processes", 2, "--process-id"]
    logs = [tmp_path / "log0", tmp_path / "log1"]
    with started(logs[0], 2, *hosts, 0) as first, started(logs[1], 2, *hosts, 1) as second:
        assert (first.wait(300), second.wait(300)) == (0, 0), [log.read_text() for log in logs]
    assert "4 device(s) on 2 host(s)" in logs[0].read_text()
    assert "resumed after step 5" in logs[0].read_text()

    # One host takes over again, beside a run that never left it.
    assert "resumed after step 30" in run("train_distributed.py", *options(two, 35))
    run("train_distributed.py", *options(one, 35))
    assert_same_parameters(two, one, 30)
    assert_same_parameters(two, one, 35)
