"""A distributed work queue over Redis that holds every limit exactly, and uses all of it."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rqlimit._public import *  # noqa: F403
else:

    def __getattr__(name: str) -> object:
        # On first use, so that `rqlimit --help` and the supervisor do not pay for what they do not need.
        if not name.startswith("_") or name == "__all__":
            public = importlib.import_module("rqlimit._public")
            globals().update({each: getattr(public, each) for each in ("__all__", *public.__all__)})
        if name in globals():
            return globals()[name]
        raise AttributeError(f"module 'rqlimit' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return list(__getattr__("__all__"))
