"""OpenTelemetry: one trace from a job's enqueue, through its wait, to its runs and their children."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator

from rqlimit._app import App
from rqlimit._app import app as default_app
from rqlimit._current import CurrentJob
from rqlimit._definition import Definition
from rqlimit._errors import JobTimeout, qualified_name
from rqlimit._extras import needs_extra
from rqlimit._retry import RetryAfter, Snooze
from rqlimit.runtime.run import Run
from rqlimit.runtime.verdicts import Stop
from rqlimit.store.header import Header
from rqlimit.store.text import unquote

with needs_extra("otel"):
    from opentelemetry import context, propagate, trace
    from opentelemetry.trace import Link, Span, SpanKind, StatusCode, TracerProvider


def instrument(app: App | None = None, *, tracer_provider: TracerProvider | None = None) -> None:
    """Trace an app's jobs. Call it in producers and in workers; a second call replaces the first."""
    app = app or default_app
    uninstrument(app)
    tracing = _Tracing(trace.get_tracer("rqlimit", tracer_provider=tracer_provider))
    app.hooks.trace = tracing
    app.hooks.job.setdefault("around", []).insert(0, tracing.around)


def uninstrument(app: App | None = None) -> None:
    """Undo `instrument`, after which tracing costs nothing."""
    hooks = (app or default_app).hooks
    if isinstance(tracing := hooks.trace, _Tracing):
        hooks.trace = None
        hooks.job["around"].remove(tracing.around)
        if not hooks.job["around"]:
            del hooks.job["around"]  # A run takes its short path only if there is no entry at all.


class _Tracing:
    def __init__(self, tracer: trace.Tracer) -> None:
        self._tracer = tracer

    def __call__(self, definition: Definition, header: Header) -> dict[str, str]:
        carrier: dict[str, str] = {}
        span = self._tracer.start_span(
            f"create {unquote(header.queue)}",
            kind=SpanKind.PRODUCER,
            attributes=_attributes("create", header),
        )
        propagate.inject(carrier, trace.set_span_in_context(span))
        span.end()
        return carrier

    @contextlib.contextmanager
    def around(self, run: CurrentJob) -> Iterator[None]:
        assert isinstance(run, Run)
        items = run.items or (run,)
        origins = [propagate.extract(item.profile.header.trace, context.Context()) for item in items]
        for item, origin in zip(items, origins, strict=True):
            self._record_wait(item, origin)
        header = run.profile.header
        attributes = _attributes("process", header)
        if run.items:
            attributes["messaging.batch.message_count"] = len(items)
        else:
            attributes |= {"messaging.message.id": run.job_id, "rqlimit.attempt": run.attempt}
        creators = [trace.get_current_span(origin).get_span_context() for origin in origins]
        parent = context.Context() if run.items else origins[0]  # A batch belongs to many traces.
        span = self._tracer.start_span(
            f"process {unquote(header.queue)}",
            parent,
            SpanKind.CONSUMER,
            attributes,
            [Link(creator) for creator in creators if creator.is_valid],
        )
        token = context.attach(trace.set_span_in_context(span, parent))
        try:
            yield
        except BaseException as error:
            _record_error(span, run, error)  # The run raises it on, whatever a hook does.
        finally:
            context.detach(token)
            span.end()

    def _record_wait(self, run: Run, origin: context.Context) -> None:
        """From when the job was due until it was claimed. Redis's clock gives the length, and ours the end."""
        if not trace.get_current_span(origin).get_span_context().is_valid:
            return
        header = run.profile.header
        ended = time.time_ns() - int((time.monotonic() - run.grant.sent_at) * 1e9)
        waited = max(0, run.grant.now_ms * 10**6 - int(float(run.place)) * 1000)
        attributes = {"messaging.message.id": run.job_id, "rqlimit.task": run.task_name}
        name = f"wait {unquote(header.queue)}"
        self._tracer.start_span(name, origin, attributes=attributes, start_time=ended - waited).end(ended)


def _attributes(operation: str, header: Header) -> dict[str, str | int]:
    return {
        "messaging.system": "rqlimit",
        "messaging.operation.name": operation,
        "messaging.operation.type": operation,
        "messaging.destination.name": unquote(header.queue),
        "rqlimit.task": unquote(header.task),
    }


def _record_error(span: Span, run: Run, error: BaseException) -> None:
    if isinstance(error, RetryAfter | Snooze):
        span.add_event("deferred", {"rqlimit.reason": type(error).__name__})
    elif run.stop and run.stop is not Stop.TIMEOUT:
        span.add_event("stopped", {"rqlimit.reason": run.stop.name.lower()})
    else:
        kind = JobTimeout if run.stop else type(error)
        span.record_exception(error)
        span.set_attribute("error.type", qualified_name(kind).removeprefix("builtins."))
        span.set_status(StatusCode.ERROR, kind.__name__)
