"""Lets a task note a number, usually the time, for the price of one list append.

Every queue's tasks use this, so all are timed by the same clock at the same place: inside the task.
A thread moves the notes to a file, one for each worker process, where `Trial` reads them. The file
appears on import, which tells the trial that the worker has loaded its tasks.
"""

import os
import threading
import time
from array import array
from pathlib import Path

_notes: list[float] = []
note = _notes.append


def tick() -> None:
    """Note the time."""
    note(time.time())


def _flush_forever(path: Path) -> None:
    with path.open("ab", buffering=0) as file:
        while True:
            time.sleep(0.05)
            batch = _notes[:]
            del _notes[: len(batch)]
            file.write(array("d", batch))


if folder := os.environ.get("BENCH_NOTES"):
    threading.Thread(target=_flush_forever, args=[Path(folder, f"{os.getpid()}.notes")], daemon=True).start()
