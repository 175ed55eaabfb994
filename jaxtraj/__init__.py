"""Robot demonstration datasets as training batches for JAX."""

import importlib as _importlib
import typing as _typing

__version__ = "0.3.0"

if _typing.TYPE_CHECKING:
    from jaxtraj._public import *  # noqa: F403
else:
    # The names are imported when the first is used. They bring in JAX, which takes longer than
    # most commands of the command line, and those need none of it.

    def __getattr__(name: str) -> _typing.Any:
        if name == "__all__" or not name.startswith("_"):
            public = _importlib.import_module("jaxtraj._public")
            globals().update({key: getattr(public, key) for key in (*public.__all__, "__all__")})
        if name not in globals():
            raise AttributeError(f"module 'jaxtraj' has no attribute {name!r}")
        return globals()[name]

    def __dir__() -> list[str]:
        __getattr__("__all__")
        return sorted(globals())
