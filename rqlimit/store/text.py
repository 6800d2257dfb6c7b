"""Users' text, made safe to be part of a key, a lane's name or a script's argument.

Lua sees only quoted text, so it can use "|", "=", "/", "~", "*" and the space as separators.
"""

from __future__ import annotations

import hashlib
import re
import urllib.parse

from rqlimit._errors import ConfigurationError

LONGEST_NAME = 200
_LONGEST_KEY = 160
_SAFE = r"\w.:@-"
_UNSAFE = re.compile(f"[^{_SAFE}]+", re.ASCII)
_is_plain_key = re.compile(f"[{_SAFE}]{{0,{_LONGEST_KEY}}}", re.ASCII).fullmatch


def quote(text: str) -> str:
    return _UNSAFE.sub(_escape, text)


def unquote(text: str | bytes) -> str:
    return urllib.parse.unquote(text, errors="surrogatepass")


def quote_key(key: str) -> str:
    """Like `quote`, for text of any length. A long key keeps its start, and a digest of the whole."""
    if _is_plain_key(key):
        return key
    if len(key) <= _LONGEST_KEY and len(quoted := quote(key)) <= _LONGEST_KEY:
        return quoted
    digest = hashlib.blake2b(key.encode(errors="surrogatepass"), digest_size=16).hexdigest()
    return f"{quote(key[:40])}#{digest}"


def gate_id(limit: str, key: str | None) -> str:
    """The gate for one key of a limit, or for a limit that has no keys."""
    return quote(limit) if key is None else f"{quote(limit)}={quote_key(key)}"


def split_gate(gate: str) -> tuple[str, str | None]:
    """A gate's limit and key. A group's limit is "~" and its id."""
    limit, has_key, key = gate.partition("=")
    return unquote(limit), unquote(key) if has_key else None


def group_gate(group_id: str) -> str:
    return f"~{quote(group_id)}"


def checked_name(name: str, what: str) -> str:
    """A name or id that people will read and type: printable, and not very long."""
    if not isinstance(name, str) or not name.strip() or len(name) > LONGEST_NAME or not name.isprintable():
        raise ConfigurationError(
            f"{what} must be printable text of 1 to {LONGEST_NAME} characters, not {name!r:.80}."
        )
    return name


def _escape(match: re.Match[str]) -> str:
    return "%" + match[0].encode(errors="surrogatepass").hex("%").upper()
