"""Looking at workers and their jobs from outside."""

import contextlib
import signal
import sys

import psutil
import pytest

from rqlimit import TaskFailed
from tests.support.servers import wait_until

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="relies on Linux's signal for a closed pipe")

HOLD_THE_GIL = """
import ctypes

def hold_the_gil(seconds):
    ctypes.PyDLL(None).sleep(seconds)  # PyDLL, unlike CDLL, keeps the lock during the call.
"""


def failure(job):
    with pytest.raises(TaskFailed) as caught:
        job.result(60)
    return caught.value


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def wait_until_gone(*pids):
    wait_until(lambda: not any(map(is_running, pids)), f"the processes {pids} to end")


@contextlib.contextmanager
def frozen(*processes):
    for process in processes:
        process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(signal.SIGCONT)
