"""Logging: readable on a terminal, and JSON lines elsewhere."""

from __future__ import annotations

import logging
import re
import sys
from contextvars import ContextVar
from typing import Any

import structlog
from structlog.typing import EventDict, Processor

from rqlimit._current import running

log: structlog.typing.FilteringBoundLogger = structlog.get_logger("rqlimit")

logged_job_id: ContextVar[str] = ContextVar(f"{structlog.contextvars.STRUCTLOG_KEY_PREFIX}job_id")
"""Named as structlog names its own, so that any configuration with `merge_contextvars` shows it."""

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def configure(level: str) -> None:
    """Send structlog's and the logging module's lines to standard error. A task module may then change that."""
    is_terminal = sys.stderr.isatty()
    shared: list[Processor] = [
        structlog.contextvars.merge_contextvars,
        _add_task,
        structlog.processors.add_log_level,
        structlog.processors.TimeStamper(fmt="%H:%M:%S" if is_terminal else "iso", utc=not is_terminal),
        structlog.processors.format_exc_info,
    ]
    if is_terminal:
        plain = structlog.dev.plain_traceback
        render: list[Processor] = [
            _defuse,
            structlog.dev.ConsoleRenderer(sort_keys=False, exception_formatter=plain),
        ]
    else:
        render = [structlog.processors.JSONRenderer()]
    number = logging.getLevelNamesMapping()[level.upper()]
    structlog.configure(
        processors=[*shared, *render],
        wrapper_class=structlog.make_filtering_bound_logger(number),
        logger_factory=structlog.WriteLoggerFactory(sys.stderr),
    )
    formatter = structlog.stdlib.ProcessorFormatter
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(
        formatter(
            foreign_pre_chain=[structlog.stdlib.add_logger_name, *shared],
            processors=[formatter.remove_processors_meta, *render],
        )
    )
    logging.basicConfig(level=number, handlers=[handler], force=True)
    logging.captureWarnings(True)


def is_debugging() -> bool:
    return logging.getLogger("rqlimit").isEnabledFor(logging.DEBUG)


def _add_task(_logger: Any, _method: str, event: EventDict) -> EventDict:
    if job := running.get():
        event.setdefault("job_id", job.job_id)
        event.setdefault("task", job.task_name)
    return event


def _defuse(_logger: Any, _method: str, event: EventDict) -> EventDict:
    """Keep users' text from moving the cursor, or from passing for a line of its own."""
    event["event"] = str(event.get("event", ""))
    for name, value in event.items():
        if isinstance(value, str):
            text = _CONTROL.sub(lambda match: repr(match[0])[1:-1], value)
            event[name] = text.replace("\n", "\n    " if name == "exception" else "\\n")
    return event
