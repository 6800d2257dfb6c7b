"""What task modules ask for, learnt in a throwaway process, so that their code never runs in ours."""

from __future__ import annotations

import asyncio
import contextlib
import os
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import msgspec

from rqlimit._errors import ConfigurationError, RqlimitError
from rqlimit.runtime.discovery import load_app


class Survey(msgspec.Struct):
    url: str
    namespace: str
    queues: list[str]


async def survey(modules: Sequence[str]) -> Survey:
    """Raises ConfigurationError if the modules do not import."""
    with tempfile.TemporaryDirectory(prefix="rqlimit-") as folder:
        answer = Path(folder, "answer")
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-P", "-m", __name__, str(answer), *modules),
            stdin=asyncio.subprocess.DEVNULL,
            stdout=asyncio.subprocess.DEVNULL,  # The worker imports them again, and shows what they print.
            start_new_session=True,
        )
        try:
            status = await process.wait()
        finally:
            with contextlib.suppress(ProcessLookupError):
                process.kill()
            await process.wait()
        if not answer.exists():
            raise ConfigurationError(
                f"Importing {', '.join(modules)} ended the process with status {status}."
            )
        found: Survey | str = msgspec.json.decode(answer.read_bytes(), type=Survey | str)
    if isinstance(found, str):
        raise ConfigurationError(found)
    return found


def _main(answer: str, *modules: str) -> None:
    found: Survey | str
    try:
        app = load_app(modules)
        named = {task._template.options.get("queue") or "default" for task in app.tasks.values()}
        found = Survey(app.url, app.namespace, sorted({"default", *named}))
    except RqlimitError as error:
        found = str(error)
    Path(answer).write_bytes(msgspec.json.encode(found))
    os._exit(0)  # The modules may have started threads.


if __name__ == "__main__":
    _main(*sys.argv[1:])
