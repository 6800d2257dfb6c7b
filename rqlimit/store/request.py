"""What an operation is: a generator that yields requests and is sent their replies.

Operations do no I/O, so the sync and the async transport run the same ones.
"""

from __future__ import annotations

import hashlib
from collections.abc import Generator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

T = TypeVar("T")
Argument: TypeAlias = bytes | str | int | float


class Script:
    """Lua source, and the digest by which Redis knows it."""

    def __init__(self, source: str) -> None:
        self.source = source
        self.sha = hashlib.sha1(source.encode(), usedforsecurity=False).hexdigest()


@dataclass(slots=True)
class Request:
    """One Redis command. Any request may be sent twice, so each must be safe to repeat."""

    command: Sequence[Argument]
    script: Script | None = None
    """The script that an EVALSHA command names, for when Redis has forgotten it."""
    blocks_seconds: float = 0
    """How long Redis may hold the reply back, on top of the transport's own timeout."""
    durable: bool = False
    """Whether to wait for replicas or the AOF, where the URL asks for that."""


Operation: TypeAlias = Generator[Request, Any, T]
