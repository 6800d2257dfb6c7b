"""The progress bar of groups and maps."""

from __future__ import annotations

import time


class ProgressBar:
    """Draws on standard error: live on a terminal, and once at the end elsewhere."""

    def __init__(self, label: str) -> None:
        from rich import progress
        from rich.console import Console

        self._display = progress.Progress(
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            progress.MofNCompleteColumn(),
            progress.TextColumn("{task.fields[note]}"),
            progress.TextColumn("ETA"),
            progress.TimeRemainingColumn(),
            console=Console(stderr=True),
            redirect_stdout=False,
        )
        self._row = self._display.add_task(label, total=None, note="")
        self._first: tuple[float, int] | None = None
        self._display.start()

    def show(self, done: int, total: int | None, failed: int) -> None:
        now = time.monotonic()
        began, done_before = self._first = self._first or (now, done)
        note = f"{(done - done_before) / max(now - began, 0.001):,.1f}/s"
        note += f" [red]{failed:,} failed[/]" if failed else ""
        self._display.update(self._row, completed=done, total=total, note=note)

    def close(self) -> None:
        self._display.stop()
