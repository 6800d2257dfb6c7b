"""Optional dependencies."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from rqlimit._errors import RqlimitError


class MissingExtra(RqlimitError, ImportError):
    """A feature's libraries are not installed."""


@contextlib.contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Around imports: if one is missing, say how to install it."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise MissingExtra(
            f'This needs {error.name}. Run this in the rqlimit checkout: pip install ".[{extra}]"'
        ) from None
