"""The values of the options that several layers take. Type checkers and `one_of` share them."""

from typing import Literal

Align = Literal["drop_last_action", "drop_first_action", "as_stored"]
CacheMode = Literal["all", "low_dim", "disk", "none"]
Cache = Literal["auto", CacheMode]
LoadFormat = Literal[
    "arrays", "maniskill", "robomimic", "lerobot", "rlds", "aloha", "minari", "zarr"
]
OnLoadError = Literal["raise", "skip"]
SaveFormat = Literal["arrays", "lerobot"]
Filter = Literal["nearest", "bilinear"]
SizeArgument = (
    tuple[int, int]
    | tuple[int, int, Literal["pad"] | Filter]
    | tuple[int, int, Literal["pad"], Filter]
)
