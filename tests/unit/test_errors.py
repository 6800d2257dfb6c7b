"""Errors cross processes, as when an enqueue fails in a ProcessPoolExecutor."""

import copy
import pickle

import pytest

import rqlimit

FACTS = {
    rqlimit.CounterTimeout: ("open", 1, 3),
    rqlimit.EnqueueUncertain: (["a", "b"], "Redis is away."),
    rqlimit.JobCancelled: ("a", "late"),
    rqlimit.ResultTimeout: ("a", 1),
    rqlimit.RetryAfter: (5,),
    rqlimit.Snooze: (5,),
    rqlimit.TaskFailed: ("a", "add", "KeyError", "x", "Traceback", ["builtins.KeyError"]),
}
PUBLIC = [getattr(rqlimit, name) for name in rqlimit.__all__]
ERRORS = [each for each in PUBLIC if isinstance(each, type) and issubclass(each, rqlimit.RqlimitError)]


@pytest.mark.parametrize("cls", ERRORS)
def test_every_error_can_be_pickled_and_copied_with_its_facts(cls):
    error = cls(*FACTS.get(cls, ["It went wrong."]))
    for twin in pickle.loads(pickle.dumps(error)), copy.copy(error):
        assert (type(twin), str(twin), vars(twin)) == (cls, str(error), vars(error))
