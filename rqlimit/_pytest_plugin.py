"""The pytest plugin. pytest imports it at every start, so it imports nothing else until a test asks."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from rqlimit.testing import Sandbox


@pytest.fixture
def rqlimit_sandbox() -> Iterator[Sandbox]:
    """Every rqlimit app uses an empty Redis in memory. Run jobs with `drain()` and `advance("1h")`."""
    from rqlimit.testing import Sandbox

    with Sandbox() as sandbox:
        yield sandbox
