"""What an operation is: a generator that yields requests and is sent their replies.

Operations do no I/O, so the sync and the async transport run the same ones.
"""

from __future__ import annotations

from collections.abc import Generator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

from rqlimit.store.scripts import Script

T = TypeVar("T")
Argument: TypeAlias = bytes | str | int | float


@dataclass(slots=True)
class Request:
    """One Redis command. Any request may be sent twice, so each must be safe to repeat."""

    command: Sequence[Argument]
    script: Script | None = None
    """The script that an EVALSHA command names. It may be sent in any of its forms."""
    blocks_seconds: float = 0
    """How long Redis may hold the reply back, on top of the transport's own timeout."""
    durable: bool = False
    """Whether to wait for replicas or the AOF, where the URL asks for that."""


Operation: TypeAlias = Generator[Request, Any, T]
