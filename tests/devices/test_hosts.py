"""Two real processes. `two_hosts.py` compares their shards with whole batches as it goes."""

import json

import pytest
import two_hosts
from builders.damage import write_damaged
from helpers import run_two_hosts

import jaxtraj

pytestmark = pytest.mark.slow


def state_at(start):
    return iter(jaxtraj.batches(two_hosts.make_source(), 16, start=start)).get_state()


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    # Records 2 and 27: in the first half of one batch of 16, and the second half of the next.
    path, _ = write_damaged(tmp_path_factory.mktemp("hosts"), [(0, 2), (2, 3)], chunk=1)
    arguments = [json.dumps(state_at(5)), json.dumps(str(path))]
    return run_two_hosts(two_hosts.__file__, *arguments, timeout=200)


def test_each_host_reads_only_the_rows_that_its_devices_hold(reports):
    rows = {"all": 8, "model spans hosts": 16, "model within hosts": 8, "interleaved": 8}
    for report in reports:
        assert {name: report[name] for name in rows} == rows


def test_hosts_get_their_own_noise_and_the_state_of_a_single_process(reports):
    assert reports[0]["noise"] != reports[1]["noise"]
    assert reports[0]["state"] == reports[1]["state"] == state_at(8)


def test_a_schedule_with_step_weights_has_the_state_of_a_single_process(reports):
    alone = jaxtraj.batches(two_hosts.make_source(), 16, start=6, **two_hosts.WEIGHTED)
    assert reports[0]["weighted"] == reports[1]["weighted"] == iter(alone).get_state()


def test_only_the_training_thread_starts_a_collective_and_readers_launch_no_program(reports):
    for report in reports:
        assert (report["collectives"], report["stacks"]) == (["MainThread"], 0)


def test_each_host_masks_and_reports_the_damage_in_its_own_rows(reports):
    for report, episode in zip(reports, ("traj_0", "traj_2")):
        [warning] = report["warnings"]
        assert episode in warning


def test_both_hosts_refuse_a_value_that_only_one_would_meet(reports):
    assert reports[0]["late"] == reports[1]["late"]
    assert all("The leaf 'stamp' holds" in message for message in reports[0]["late"])


@pytest.mark.parametrize(
    "cause",
    [
        "position",
        "seed",
        "batch_size",
        "on_error",
        "episodes",
        "values",
        "local",
        "sampler",
        "shares",
    ],
)
def test_hosts_that_differ_are_both_told(reports, cause):
    for report in reports:
        assert cause in report["refusals"][cause]
