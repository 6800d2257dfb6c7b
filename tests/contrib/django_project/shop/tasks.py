import os
import time

from django.db.backends.signals import connection_created
from django.dispatch import receiver
from django.tasks import task
from django.tasks.signals import task_finished, task_started

import rqlimit
from rqlimit.contrib.django import options
from shop.models import Note

opened = []


@receiver(connection_created)
def note_connection(connection, **_):
    opened.append(connection)


@receiver([task_started, task_finished])
def note_signal(task_result, **_):
    Note.objects.create(text=f"{task_result.id} {task_result.status}")


@task
def echo(value, **others):
    return value


@task(queue_name="mail", priority=5)
async def count_notes(text):
    return await Note.objects.filter(text=text).acount()


@task(takes_context=True)
@options(retry=rqlimit.Retry(1, backoff=0))
def flaky(context, failures):
    if context.attempt <= failures:
        raise KeyError(context.attempt)
    return [context.attempt, context.task_result.id, context.task_result.status]


@task
def unstorable():
    return object()


@task
@options(concurrency=1, key="customer")
def wait_for_note(customer, text):
    while not Note.objects.filter(text=text).exists():
        time.sleep(0.02)


@task
@options(executor="process")
def whose_process():
    return os.getppid()


@rqlimit.task
def plain_query():
    return Note.objects.count()


@rqlimit.task
def connections_opened_and_still_open():
    return len(opened), sum(each.connection is not None for each in opened)
