import asyncio
import subprocess
import sys

import pytest
from opentelemetry import baggage, context
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.trace import SpanKind, StatusCode

from rqlimit import Retry, Snooze, TaskFailed, Worker, current
from rqlimit.contrib.opentelemetry import instrument, uninstrument


@pytest.fixture
def provider():
    return TracerProvider(shutdown_on_exit=False)


@pytest.fixture
def spans(app, provider):
    exporter = InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    instrument(app, tracer_provider=provider)
    return lambda name="": [span for span in exporter.get_finished_spans() if span.name.startswith(name)]


async def test_one_trace_runs_from_the_request_to_the_children(app, provider, spans):
    child = app.task(lambda: baggage.get_baggage("user"), name="child", queue="small things")

    @app.task
    async def parent():
        return await (await child.aenqueue()).aresult()

    token = context.attach(baggage.set_baggage("user", "ada"))
    with provider.get_tracer("test").start_as_current_span("request"):
        job = await parent.aenqueue()
    context.detach(token)
    await asyncio.sleep(0.2)
    async with Worker(app, queues=["default", "small things"]):
        assert await job.aresult(30) == "ada"

    names = {span.context.span_id: span.name for span in spans()}
    assert {span.name: span.parent and names[span.parent.span_id] for span in spans()} == {
        "request": None,
        "create default": "request",
        "wait default": "create default",
        "process default": "create default",
        "create small things": "process default",
        "wait small things": "create small things",
        "process small things": "create small things",
    }
    (create,), (wait,), (process,) = (spans(f"{name} default") for name in ("create", "wait", "process"))
    assert (create.kind, process.kind) == (SpanKind.PRODUCER, SpanKind.CONSUMER)
    assert 0.19e9 < wait.end_time - wait.start_time < 60e9
    assert wait.end_time <= process.start_time
    assert dict(process.attributes) == {
        "messaging.system": "rqlimit",
        "messaging.operation.name": "process",
        "messaging.operation.type": "process",
        "messaging.destination.name": "default",
        "messaging.message.id": job.id,
        "rqlimit.task": parent.name,
        "rqlimit.attempt": 1,
    }


async def test_errors_and_timeouts_are_marked_but_a_snooze_is_not(app, spans):
    errors = [Snooze(0.01), KeyError("x")]

    @app.task(retry=Retry(1, backoff=0), timeout=0.2)
    async def troubled():
        if errors:
            raise errors.pop(0)
        await asyncio.Future()

    async with Worker(app):
        with pytest.raises(TaskFailed):
            await (await troubled.aenqueue()).aresult(30)
    assert [(span.status.status_code, span.attributes.get("error.type")) for span in spans("process")] == [
        (StatusCode.UNSET, None),
        (StatusCode.ERROR, "KeyError"),
        (StatusCode.ERROR, "rqlimit._errors.JobTimeout"),
    ]
    assert len({span.context.trace_id for span in spans()}) == 1


async def test_a_batch_links_to_each_item(app, spans):
    same = app.batch_task(size=3, wait="1m")(lambda items: items)
    jobs = [await same.aenqueue(number) for number in range(3)]
    async with Worker(app):
        assert [await job.aresult(30) for job in jobs] == [0, 1, 2]
    (process,) = spans("process")
    assert [link.context.span_id for link in process.links] == [
        span.context.span_id for span in spans("create")
    ]
    assert (process.parent, process.attributes["messaging.batch.message_count"]) == (None, 3)


async def test_when_off_it_leaves_nothing_behind(app, provider, spans):
    instrument(app, tracer_provider=provider)
    uninstrument(app)
    assert (app.hooks.trace, app.hooks.job) == (None, {})
    job = await app.task(lambda: current().profile.header.trace, name="carrier").aenqueue()
    async with Worker(app):
        assert (await job.aresult(30), spans()) == ({}, [])
    program = "import sys; from rqlimit import *; sys.exit('opentelemetry' in sys.modules)"
    subprocess.run([sys.executable, "-c", program], check=True)
