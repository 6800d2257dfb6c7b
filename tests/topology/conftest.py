import itertools
import threading

import pytest

import rqlimit
from tests.support.servers import wait_until

TASKS = """
slots, pace = Concurrency("slots", 2), Rate("pace", 2000)

@task(limits=[slots.by(lambda number: number % 3), pace])
async def double(number):
    began = time.monotonic()
    await asyncio.sleep(0.002)
    record("ran", number=number, began=began)
    return 2 * number
"""


class Load:
    """A client that enqueues jobs and waits for each, from the start of a `with` block to its end."""

    def __init__(self, task):
        self.results = {}
        """A future for each acknowledged job, by its argument."""
        self.unacknowledged = []
        self._task = task
        self._is_over = threading.Event()
        self._thread = threading.Thread(target=self._produce, daemon=True)

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *exc_info):
        self._is_over.set()
        self._thread.join()

    def see_progress(self, count=100):
        """Wait for the results of jobs that are enqueued from now on."""
        first = len(self.results)
        wait_until(
            lambda: sum(future.done() for future in list(self.results.values())[first:]) >= count,
            f"{count} more results",
            timeout=60,
        )

    def assert_all_answered(self):
        answers = {number: future.result(60) for number, future in self.results.items()}
        assert answers == {number: 2 * number for number in self.results}

    def _produce(self):
        for number in itertools.count():
            if self._is_over.wait(0.002):
                return
            try:
                self.results[number] = self._task.enqueue(number).future()
            except (rqlimit.EnqueueUncertain, rqlimit.RedisUnavailable):
                self.unacknowledged.append(number)


@pytest.fixture
def load_on(project, monkeypatch, needs_server_binary):
    """`load_on(url)` starts two workers there, and gives a Load for them."""

    def start(url):
        monkeypatch.setenv("RQLIMIT_URL", url)
        tasks = project.tasks(TASKS)
        for worker in [project.worker(), project.worker()]:
            worker.ready()
        return Load(tasks.double)

    return start
