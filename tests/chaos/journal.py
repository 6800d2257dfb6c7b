"""Each process appends what it does to a file of its own. A line is written in one call, so a kill loses none."""

import json
import os
import time
import uuid
from pathlib import Path


class Journal:
    def __init__(self, folder):
        path = Path(folder, f"{os.getpid()}-{uuid.uuid4().hex[:8]}.jsonl")
        self._file = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o644)

    def record(self, event, **facts):
        """The time is CLOCK_MONOTONIC, which all processes of a machine share."""
        os.write(self._file, json.dumps({"event": event, "at": time.monotonic(), **facts}).encode() + b"\n")

    def close(self):
        os.close(self._file)


def read_journals(folder):
    """The events of each process."""
    # Whatever follows the last newline was cut short by a kill.
    return [
        [json.loads(line) for line in path.read_text().split("\n")[:-1]]
        for path in sorted(Path(folder).glob("*.jsonl"))
    ]
