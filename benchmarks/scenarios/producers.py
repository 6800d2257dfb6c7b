"""What a caller sees: the cost of an enqueue, the wait for a result, and the room that a job takes."""

from __future__ import annotations

from collections.abc import Iterator
from statistics import median

from benchmarks.queues import BULLMQ_NODE, PYTHON_PEERS, RQLIMIT, RQLIMIT_SYNC, SPEED_PEERS, Queue
from benchmarks.report import Row
from benchmarks.run import LAPS, Run
from benchmarks.trial import fresh_trial

INTERFACES = {"sync": RQLIMIT_SYNC, "async": RQLIMIT}


def enqueue(run: Run) -> Iterator[Row]:
    def rate(queue: Queue, operation: str, jobs: int, **arguments: int) -> float:
        with fresh_trial() as trial:
            return float(median(trial.ask(queue, operation, jobs=run.size(jobs), laps=LAPS, **arguments)))

    def in_bulk(queue: Queue) -> float:
        return rate(queue, "bulk_rates", queue.lap)

    def one_by_one(queue: Queue) -> float:
        return rate(queue, "enqueue_rates", 1000, callers=1)

    def at_once(queue: Queue) -> float:
        return rate(queue, "enqueue_rates", queue.lap // 2, callers=100)

    python, node = run.measure_peers(PYTHON_PEERS, in_bulk), run.measure_peers([BULLMQ_NODE], in_bulk)
    yield Row("Bulk enqueue", "jobs/s", run.measure(RQLIMIT, in_bulk), ">= 5x", python, others=node)

    peers = run.measure_peers(SPEED_PEERS, one_by_one)
    for interface, queue in INTERFACES.items():
        yield Row(
            f"One enqueue at a time, {interface}", "jobs/s", run.measure(queue, one_by_one), "> 1x", peers
        )

    peers = run.measure_peers(SPEED_PEERS, at_once)
    yield Row("100 concurrent callers", "jobs/s", run.measure(RQLIMIT, at_once), ">= 4x", peers)


def latency(run: Run) -> Iterator[Row]:
    def p50(queue: Queue) -> float:
        with fresh_trial() as trial:
            trial.start_workers(queue, concurrency=10)
            return float(median(trial.ask(queue, "round_trips_ms", jobs=run.size(80), laps=LAPS)))

    peers = run.measure_peers(SPEED_PEERS, p50)
    for interface, queue in INTERFACES.items():
        yield Row(
            f"Enqueue to result, idle, p50, {interface}", "ms", run.measure(queue, p50), "<= 0.6x", peers
        )


def memory(run: Run) -> Iterator[Row]:
    def bytes_per_job(queue: Queue) -> float:
        jobs = run.size(2 * queue.lap, at_least=500)
        with fresh_trial() as trial:
            # The first job also loads scripts and creates the queue, which no later job pays for.
            trial.ask(queue, "fill", task="noop", values=[0])
            before = trial.redis_bytes()
            trial.ask(queue, "fill", task="noop", values=list(range(jobs)))
            trial.redis.slowlog_reset()  # It keeps copies of slow calls' arguments.
            return (trial.redis_bytes() - before) / jobs

    ours, peers = run.measure(RQLIMIT, bytes_per_job), run.measure_peers(SPEED_PEERS, bytes_per_job)
    yield Row("Redis memory per small queued job", "bytes", ours, "<= 200", peers)
