"""A trained policy as a controller. docs/rollout.md explains how to use it."""

import collections
import functools
import operator

import jax
import numpy as np

import jaxtraj


class Actor:
    """Call it at every step with the observation, for that step's action. One for each episode.

    Args:
        policy: From a normalised batch of one window to its normalised chunk of actions.
        norm: The normaliser of training.
        paths: The observation leaves of training: `episodes.select("obs").paths`.
        offsets: As given to `WindowSource`, with a range or list for `"action"`.
        execute: How many actions of a chunk to use before asking for the next.
        pad: How `WindowSource` padded the observations: `"edge"` or `"zero"`.
        resize: As given to `load`, but by the full path of each leaf.
    """

    def __init__(self, policy, norm, *, paths, offsets, execute, pad="edge", resize=None):
        self.policy, self.norm, self.paths = policy, norm, paths
        self.pad, self.resize = pad, resize or {}
        self.offsets = {key: steps for key, steps in offsets.items() if key != "action"}
        seen, predicted = np.hstack([0, *self.offsets.values()]), list(offsets["action"])
        if seen.max() > 0:
            raise ValueError(f"A robot cannot observe the future, as {self.offsets} would.")
        if execute < 1 or not set(range(execute)) <= set(predicted):
            raise ValueError(f"Cannot execute {execute} actions of a chunk for steps {predicted}.")
        self.rows = [predicted.index(step) for step in range(execute)]
        self.history = collections.deque(maxlen=1 - int(seen.min()))
        self.planned = collections.deque()

    def __call__(self, obs):
        self.history.append(self.as_loaded({"obs": obs}))
        if not self.planned:
            chunk = jax.device_get(self.policy(self.norm(self.window())))
            chunk = self.norm.invert({"action": chunk})["action"]
            self.planned.extend(jax.tree.map(operator.itemgetter((0, n)), chunk) for n in self.rows)
        return self.planned.popleft()

    def as_loaded(self, tree):
        step = {}
        for path in self.paths:
            # A copy, since a simulator may write the next observation into the same array.
            step[path] = np.array(functools.reduce(operator.getitem, path.split("/"), tree))
        return step | {path: jaxtraj.resize(step[path], size) for path, size in self.resize.items()}

    def window(self):
        """Cut by the code that cut the training windows, so padding and masks are the same."""
        recent = jaxtraj.from_episodes([jax.tree.map(lambda *x: np.stack(x), *self.history)])
        return jaxtraj.WindowSource(recent, self.offsets, pad=self.pad).take([-1])
