"""Optional dependencies."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator


@contextlib.contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Around the imports of an extra's libraries: if one is missing, the error names the install command."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise ImportError(
            f'This needs the extra "{extra}", since {error.name} is not installed. '
            f'Run this in the rqlimit checkout: pip install ".[{extra}]"'
        ) from None
