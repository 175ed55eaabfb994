"""Pipelines whose iterator states jaxtraj 0.2 saved in `recordings/states_of_0.2.json`.

Run this file with that release to print them. Each function takes the arguments that an error
offers, which 0.2 needs none of.
"""

import json
import sys
import warnings

import numpy as np

import jaxtraj


def tree(number, length=6):
    steps = 100.0 * number + np.arange(length)
    ends = np.arange(length) == length - 1
    return {"obs": {"state": steps[:, None]}, "action": -steps[:, None], "reward": 1.0 * ends}


def episodes(numbers=range(8), **meta):
    return jaxtraj.from_episodes([tree(number) for number in numbers], meta=meta)


def split(**undo):
    return episodes().split(0.3, **undo)[0]


def split_of_copies(**undo):
    return episodes([0, 1, 2, 3, 0, 1, 2, 3]).split(0.3, **undo)[0]


def stable_split(**undo):
    return episodes().split(0.4, stable=True, **undo)[0]


def stable_split_of_export(**undo):
    return episodes(source_name=list("abcdefgh")).split(0.4, stable=True, **undo)[0]


def subsample(reduce=None):
    return episodes().subsample(2, reduce=reduce or {"action": "sum"})


def subsample_without_reward():
    return subsample().select(["obs", "action"])


def subsample_of_action_dict(reduce=None):
    both = episodes().select({"action": "action", "action_dict/rel_pos": "action"})
    with warnings.catch_warnings(action="ignore"):
        return both.subsample(2, reduce=reduce or {"action": "sum"})


def filtered(splits=None):
    named = episodes(splits=[("train",), ("train", "small")] * 4)
    return named.filter(splits=splits or ["train"])


def derived(keys=("action",)):
    """The part that lacks the leaf is too small for the state's sample of values."""
    many = jaxtraj.from_steps({"action": np.arange(1200.0), "x": np.ones(1200)}, [2] * 600)
    mixed = jaxtraj.concat([many[:1], many[1:2].select("action"), many[2:]], pad=True)
    return mixed.derive("x", lambda steps, meta: steps["action"], keys=list(keys))


PIPELINES = [
    *(split, split_of_copies, stable_split, stable_split_of_export, filtered, derived),
    *(subsample, subsample_without_reward, subsample_of_action_dict),
]


def iterator(data):
    return iter(jaxtraj.batches(jaxtraj.StepSource(data), 4, seed=1))


def saved(data):
    """The state after one batch, and the actions of the next."""
    batches = iterator(data)
    next(batches)
    return {"state": batches.get_state(), "next": next(batches)["action"].ravel().tolist()}


if __name__ == "__main__":
    json.dump({make.__name__: saved(make()) for make in PIPELINES}, sys.stdout, indent=1)
