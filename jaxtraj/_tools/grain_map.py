"""A base class for Grain transformations that does not import Grain, which takes seconds."""

import sys


class GrainMap:
    """Counts as a `grain.transforms.Map`, whether Grain is imported before or after it is made.

    Grain tells transformations apart with `isinstance`, which reads `__class__` first. Whoever
    asks has imported Grain by then, also in a worker process, so that is when this registers.
    """

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        if (base := getattr(sys.modules.get("grain.transforms"), "Map", None)) is not None:
            base.register(GrainMap)
        return type(self)
