"""The faults, and a seeded plan of them."""

import collections
import contextlib
import os
import random
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import psutil

from tests.chaos.cluster import WORKERS
from tests.chaos.rules import LEASE
from tests.support.servers import forget_scripts, wait_until

SECONDS_APART = 0.8

# What each kind takes up while it lasts, and how many of it are in a deck. Faults on different parts overlap.
KINDS = {
    "kill_child": ("process", 2),
    "kill_supervisor": ("process", 1),
    "kill_worker": ("process", 1),
    "terminate": ("process", 1),
    "freeze_supervisor": ("process", 1),
    "freeze_worker": ("process", 2),
    "partition": ("link", 2),
    "lose_replies": ("link", 3),
    "withhold_reply": ("link", 1),
    "partition_producer": ("producer", 1),
    "lose_producer_replies": ("producer", 2),
    "withhold_producer_reply": ("producer", 1),
    "flush_scripts": ("redis", 1),
    "kill_redis": ("redis", 1),
}


class Fault(NamedTuple):
    at: float
    kind: str
    machine: str | None
    luck: float
    """From 0 to 1. It settles how long the fault lasts, or which child it hits."""


def plan(seed, count, kinds=()):
    """Every kind comes once before any comes again. Workers take turns, in a new order each time."""
    draw, faults = random.Random(seed), []
    kinds = list(kinds or KINDS)
    deck = [kind for kind in kinds for _ in range(KINDS[kind][1])]
    hand, victims = draw.sample(kinds, len(kinds)), []
    for index in range(count):
        hand = hand or draw.sample(deck, len(deck))
        victims = victims or draw.sample(list(WORKERS), len(WORKERS))
        kind = hand.pop()
        part = KINDS[kind][0]
        machine = None if part == "redis" else part if part == "producer" else victims.pop()
        faults.append(Fault((index + draw.random()) * SECONDS_APART, kind, machine, draw.random()))
    return faults


class Saboteur:
    """Has a method for each kind. Those that the checker must pin on certain processes return their ids."""

    def __init__(self, cluster):
        self._cluster = cluster
        self._locks = collections.defaultdict(threading.Lock)

    def inflict(self, faults):
        began, started = time.monotonic(), []
        with ThreadPoolExecutor(32) as threads:
            for fault in faults:
                time.sleep(max(0, began + fault.at - time.monotonic()))
                lock = self._locks[KINDS[fault.kind][0], fault.machine]
                started.append(threads.submit(self._inflict, fault, lock))
        for each in started:
            each.result()

    def _inflict(self, fault, lock):
        part, cluster = KINDS[fault.kind][0], self._cluster
        with lock:
            if part == "process":
                target = cluster.machines[fault.machine]
                wait_until(lambda: _children(target.ready().pid), "a child process", 90)
            else:
                target = cluster.server if part == "redis" else cluster.proxies[fault.machine]
            began = time.monotonic()
            children = getattr(self, fault.kind)(target, fault.luck)
            cluster.record("fault", kind=fault.kind, began=began, machine=fault.machine, children=children)

    def kill_child(self, machine, luck):
        children = wait_until(lambda: _children(machine.ready().pid), "a child process")
        child = children[int(luck * len(children))]
        with contextlib.suppress(ProcessLookupError):
            os.kill(child, signal.SIGKILL)
        return [child]

    def kill_supervisor(self, machine, luck):
        self._end(machine, signal.SIGKILL)

    def terminate(self, machine, luck):
        self._end(machine, signal.SIGTERM)

    def kill_worker(self, machine, luck):
        with machine.ending() as worker:
            worker.kill()

    def freeze_supervisor(self, machine, luck):
        with _frozen(machine.worker.pid):
            time.sleep(_past_the_lease(luck))

    def freeze_worker(self, machine, luck):
        family = [machine.worker.pid]
        with contextlib.ExitStack() as frozen:
            for pid in family:  # A parent stops first, so that it starts no more.
                frozen.enter_context(_frozen(pid))
                family += _children(pid)
            time.sleep(_past_the_lease(luck))
        return family

    def partition(self, proxy, luck):
        proxy.partition()
        time.sleep(_past_the_lease(luck))
        proxy.heal()

    def lose_replies(self, proxy, luck):
        _drop(proxy, 1 + int(luck * 4))

    def withhold_reply(self, proxy, luck):
        _drop(proxy, 1, silently=True)

    partition_producer = partition
    lose_producer_replies = lose_replies

    def withhold_producer_reply(self, proxy, luck):
        """The enqueue is sent again only after a timeout, by when its jobs have run."""
        _drop(proxy, 1, silently=True, matching=b'"quick"')

    def flush_scripts(self, server, luck):
        forget_scripts(server.client())

    def kill_redis(self, server, luck):
        server.kill()
        time.sleep(luck**2 * 1.5 * LEASE)
        server.start()

    def _end(self, machine, number):
        with machine.ending() as worker:
            family = worker.children(recursive=True)
            worker.signal(number)
            try:
                wait_until(lambda: not any(map(_is_alive, family)) and worker.process.poll() is not None)
            except AssertionError:
                self._cluster.record(
                    "trouble", what=f"Processes of worker {machine.name} outlived {number.name}."
                )
                worker.kill()
                for process in filter(_is_alive, family):
                    process.kill()


def _past_the_lease(luck):
    return LEASE * (1.3 + luck / 2)


def _children(pid):
    try:
        return sorted(child.pid for child in psutil.Process(pid).children())
    except psutil.NoSuchProcess:
        return []


def _is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@contextlib.contextmanager
def _frozen(pid):
    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGCONT)


def _drop(proxy, count, **how):
    """Gives up after a lease, as nothing may be passing."""
    goal, give_up_at = proxy.dropped + count, time.monotonic() + LEASE
    proxy.drop_replies(count, **how)
    wait_until(lambda: proxy.dropped >= goal or time.monotonic() > give_up_at)
    proxy.drop_replies(0)
