"""What a worker needs to know about all jobs that have one header, worked out once."""

from __future__ import annotations

from rqlimit._app import App
from rqlimit._errors import CorruptJob
from rqlimit._ledger import lateness
from rqlimit.store.exchanges import MOST_JOBS
from rqlimit.store.header import Header, read_header
from rqlimit.store.text import unquote


class Profile:
    def __init__(self, app: App, text: bytes, *, knows_modules: bool = False) -> None:
        """A worker that `knows_modules` can load any of its tasks in another process, by importing them."""
        self.text = text
        self.corruption: CorruptJob | None = None
        try:
            header = read_header(text)
        except CorruptJob as error:
            header, self.corruption = Header("unknown"), error
        self.header = header
        self.queue_and_task = header.queue, header.task
        self.task_name = unquote(header.task)
        self.definition = definition = app.definitions.get(self.task_name)

        self.lacks_limits = False
        """The code declares a limit, or a key for one, that the job was enqueued without."""
        bounds = []
        slots = {gate for gate in header.gates if gate[0] != "~"}
        for toll in definition.tolls if definition else ():
            gates = [
                gate
                for gate in header.gates
                if (gate.startswith(toll.gate) if toll.key else gate == toll.gate)
            ]
            self.lacks_limits |= not gates
            if toll.limit.declaration.period:
                slots.difference_update(gates)
                bounds.append(lateness(toll.limit.declaration))
        self.lateness = tuple(map(min, zip(*bounds, strict=True)))
        """For a job with rates, the tightest of each bound that `lateness` gives."""
        self.most_at_once = MOST_JOBS // (1 + sum("=" in gate for gate in header.gates))
        """How many such jobs keep one exchange short. Each may have keys of its own for Redis to read."""
        self.held_gates = frozenset(slots)
        self.holds_slots = bool(slots) or header.capped or bool(definition and definition.must_not_overlap)
        """It must have stopped by the time that its lease ends. A schedule's turn is a slot too."""

        self.is_async = definition is not None and definition.is_async
        self.is_isolated = definition is not None and (
            definition.executor == "process"
            or (header.suspect and (knows_modules or definition.is_importable))
        )
        self.is_ordinary = definition is not None and not (
            self.lacks_limits
            or self.is_isolated
            or header.big
            or header.batch
            or definition.batch
            or header.expires_at
            or definition.timeout
        )
        """It can go straight to its executor."""
