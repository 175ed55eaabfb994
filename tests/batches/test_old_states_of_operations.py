"""Iterator states that jaxtraj 0.2 saved: they resume on the same records, or say how to."""

import json

import old_states
import pytest
from helpers import ROOT

import jaxtraj

SAVED = json.loads((ROOT / "tests" / "recordings" / "states_of_0.2.json").read_text())


def assert_resumes(name, **undo):
    batches = old_states.iterator(getattr(old_states, name)(**undo))
    batches.set_state(SAVED[name]["state"])
    assert next(batches)["action"].ravel().tolist() == SAVED[name]["next"]


@pytest.mark.parametrize("name", ["split", "stable_split", "subsample_without_reward"])
def test_a_state_resumes_where_the_records_are_the_same(name):
    assert_resumes(name)


@pytest.mark.parametrize(
    ("name", "offer", "undo"),
    [
        ("split_of_copies", 'by="id"', {"by": "id"}),
        ("stable_split_of_export", 'by="name"', {"by": "name"}),
        ("filtered", "splits=('train',)", {"splits": ("train",)}),
        ("derived", "'x' among the `keys`", {"keys": ["action", "x"]}),
        ("subsample", None, {"reduce": {"action": "sum", "reward": "first"}}),
        ("subsample_of_action_dict", None, {"reduce": {"action": "sum", "action_dict": "first"}}),
    ],
)
def test_a_state_of_other_records_names_the_argument_that_gives_them_back(name, offer, undo):
    with pytest.raises(jaxtraj.JaxtrajError, match="start=1") as refusal:
        assert_resumes(name)
    assert (offer or f"reduce={undo['reduce']}") in str(refusal.value)
    assert_resumes(name, **undo)
