"""Django's contract for a task backend. test_django.py runs this with Django's runner, beside a worker."""

import time
from datetime import timedelta
from unittest import TestCase

from asgiref.sync import async_to_sync
from django.db import transaction
from django.tasks import TaskResultStatus, default_task_backend
from django.tasks.exceptions import InvalidTask, TaskResultDoesNotExist, TaskResultMismatch
from django.tasks.signals import task_enqueued
from django.utils import timezone

import rqlimit
from rqlimit.contrib.django import options, records
from rqlimit.testing import Sandbox
from shop import tasks
from shop.documented import send_invoice
from shop.models import Note


def refreshed_until(result, condition=lambda result: result.is_finished):
    deadline = time.monotonic() + 30
    while not condition(result):
        assert time.monotonic() < deadline, result
        time.sleep(0.02)
        result.refresh()
    return result


def signals_of(result):
    notes = Note.objects.filter(text__startswith=result.id).order_by("id")
    return [note.text.split()[1] for note in notes]


class Contract(TestCase):
    def test_a_success(self):
        before = timezone.now()
        result = tasks.echo.enqueue((1, {"a": (2,)}), flag=TaskResultStatus.READY)
        assert (result.status, result.attempts, result.started_at) == (TaskResultStatus.READY, 0, None)
        with self.assertRaisesRegex(ValueError, "not finished"):
            result.return_value  # noqa: B018
        refreshed_until(result)
        assert result == tasks.echo.get_result(result.id)
        assert (result.args, result.kwargs) == ([[1, {"a": [2]}]], {"flag": "READY"})
        assert (result.return_value, result.errors, result.attempts) == ([1, {"a": [2]}], [], 1)
        assert before <= result.enqueued_at <= result.started_at == result.last_attempted_at
        assert result.started_at < result.finished_at + timedelta(milliseconds=1)
        assert signals_of(result) == ["RUNNING", "SUCCESSFUL"]

    def test_a_coroutine_through_the_async_methods(self):
        Note.objects.create(text="one")
        result = refreshed_until(async_to_sync(tasks.count_notes.aenqueue)("one"))
        again = async_to_sync(tasks.count_notes.aget_result)(result.id)
        assert (again.return_value, again.task.queue_name, again.task.priority) == (1, "mail", 5)
        assert signals_of(result) == ["RUNNING", "SUCCESSFUL"]

    def test_a_retry_and_the_context(self):
        result = refreshed_until(tasks.flaky.enqueue(1))
        assert (result.return_value, result.attempts) == ([2, result.id, "RUNNING"], 2)
        assert [error.exception_class for error in result.errors] == [KeyError]
        assert result.started_at < result.last_attempted_at

    def test_a_failure(self):
        result = refreshed_until(tasks.flaky.enqueue(2))
        assert (result.status, result.attempts) == (TaskResultStatus.FAILED, 2)
        assert "KeyError: 2" in result.errors[1].traceback
        assert "unknown" not in result.worker_ids
        assert signals_of(result) == ["RUNNING", "RUNNING", "FAILED"]
        assert refreshed_until(tasks.unstorable.enqueue()).errors[0].exception_class is TypeError

    def test_run_after_priority_and_cancelling(self):
        later = tasks.echo.using(run_after=timezone.now() + timedelta(hours=1), priority=-100)
        result = later.enqueue(1)
        info = rqlimit.app.job(result.id).info()
        assert (info.status, info.priority) == ("scheduled", -100)
        assert abs(info.run_at - later.run_after) < timedelta(milliseconds=1)
        assert default_task_backend.get_result(result.id).task == later
        rqlimit.app.job(result.id).cancel()
        assert refreshed_until(result).errors[0].exception_class is rqlimit.JobCancelled

    def test_what_is_refused(self):
        for missing in ("missing", "", tasks.plain_query.enqueue().id):
            self.assertRaises(TaskResultDoesNotExist, tasks.echo.get_result, missing)
        self.assertRaises(
            TaskResultMismatch, tasks.flaky.get_result, refreshed_until(tasks.echo.enqueue(1)).id
        )
        self.assertRaises(InvalidTask, tasks.echo.using, queue_name="unknown")
        self.assertRaises(TypeError, tasks.echo.enqueue, timezone.now())
        self.assertRaisesRegex(ValueError, "below", options(retry=1), tasks.echo)
        self.assertRaisesRegex(ValueError, "unique", options, unique=True)
        with transaction.atomic():
            self.assertRaises(TypeError, tasks.echo.enqueue)
        with self.assertRaisesRegex(ValueError, "imported"):
            records.StoredError(exception_class_path="smtplib.SMTPException", traceback="").exception_class  # noqa: B018

    def test_enqueue_on_commit(self):
        sent, idle = [], tasks.echo.using(queue_name="unserved")

        def note(task_result, **_):
            sent.append(task_result)

        task_enqueued.connect(note)
        with transaction.atomic("other"):
            with transaction.atomic():
                kept = idle.enqueue(1)
                with self.assertRaises(KeyError), transaction.atomic():
                    dropped = idle.enqueue(2)
                    raise KeyError
            assert (sent, kept.enqueued_at) == ([], None)
            self.assertRaises(TaskResultDoesNotExist, kept.refresh)
        assert sent == [kept] == [idle.get_result(kept.id)]
        self.assertRaises(TaskResultDoesNotExist, dropped.refresh)

    def test_limits_hold(self):
        first, second, other = (tasks.wait_for_note.enqueue(customer, "go") for customer in "aab")
        for result in (first, other):
            assert refreshed_until(result, lambda each: each.started_at).status == TaskResultStatus.RUNNING
        second.refresh()
        assert second.status == TaskResultStatus.READY
        Note.objects.create(text="go")
        assert {refreshed_until(each).status for each in (first, second, other)} == {"SUCCESSFUL"}

    def test_connections_are_closed_between_jobs(self):
        before, _ = tasks.connections_opened_and_still_open.enqueue().result(30)
        tasks.plain_query.enqueue().result(30)
        refreshed_until(tasks.count_notes.enqueue("none"))
        refreshed_until(tasks.flaky.enqueue(2))
        opened, still_open = tasks.connections_opened_and_still_open.enqueue().result(30)
        assert opened >= before + 4
        assert still_open == 0

    def test_a_process_of_its_own(self):
        assert refreshed_until(tasks.whose_process.enqueue()).return_value > 1

    def test_in_a_sandbox(self):
        with Sandbox() as sandbox:
            result = tasks.flaky.enqueue(1)
            assert sandbox.advance("1s") == 2
            result.refresh()
        assert result.return_value[0] == 2
        self.assertRaises(TaskResultDoesNotExist, result.refresh)

    def test_the_documented_task(self):
        assert refreshed_until(send_invoice.enqueue("ada", total=3)).return_value == "ada owes 3"
