"""Keeping held-out episodes away from the others, since LeRobot trains on a whole dataset."""

import re
from collections.abc import Collection, Iterable

from jaxtraj._base.errors import FormatError, listing

# In the list of episodes: JSON of an episode's splits, unless it has none but `train`.
SOURCE_SPLITS = "source_splits"

_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_HELD_OUT = re.compile(r"(val(id|idation)?|test(ing)?|eval(uation)?|dev|h[eo]ld(out)?)(set)?")
_TRAINING = re.compile(r"train(ing)?(set)?")

Splits = tuple[str, ...]


def are_mixed(episodes: Collection[Splits]) -> bool:
    """Whether some of these episodes are held out, and others are not.

    robomimic divides each of its subsets anew, so an episode may be in `train` and in
    `20_percent_valid`. Either of those splits may be exported.
    """
    held_out = [set(_named(_HELD_OUT, own)) for own in episodes]
    is_training = [bool(_named(_TRAINING, own)) for own in episodes]
    only_held_out = [bool(names) and not both for names, both in zip(held_out, is_training)]
    return any(only_held_out) and not all(only_held_out) and not set.intersection(*held_out)


def require_unmixed(episodes: Collection[Splits]) -> None:
    if not are_mixed(episodes):
        return
    names = sorted({name for own in episodes for name in own}, key=str)
    training = "train" if "train" in names else next(iter(_named(_TRAINING, names)), None)
    choose = (
        f"Load with split={training!r}, or --split {training} on the command line"
        if training
        else "Leave those out with `filter`"
    )
    raise FormatError(
        "LeRobot trains on all episodes of a dataset, and so would train on those held out in "
        f"{listing(_named(_HELD_OUT, names))}. {choose}, and save them to another folder. To train "
        "on all, put them into one split: `with_meta(splits=['train'] * len(episodes))`, "
        "`splits` in the `meta` of `add`, or --split all."
    )


def _named(pattern: re.Pattern[str], names: Iterable[str]) -> list[str]:
    """Those with such a word."""
    return [n for n in names if any(pattern.fullmatch(w.lower()) for w in _WORD.findall(str(n)))]
