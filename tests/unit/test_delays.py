import random
from statistics import mean, median, stdev

import pytest

from rqlimit import _delays
from rqlimit._delays import Exponential, Normal, Pareto, Uniform
from rqlimit._durations import LONGEST_SECONDS
from rqlimit._errors import ConfigurationError


@pytest.fixture
def draw(monkeypatch):
    monkeypatch.setattr(_delays, "entropy", random.Random(1))
    return lambda delay: [delay.sample() for _ in range(5000)]


@pytest.mark.parametrize(
    ("delay", "centre", "spread"),
    [
        (Uniform("1s", "3s"), 2, 0.577),
        (Normal(10, 1), 10, 1),
        (Normal(10, 1, skew=8), 10, 1),
        (Exponential("2s"), 2, 2),
        (Pareto(1, 10), 1.111, 0.124),
    ],
    ids=repr,
)
def test_mean_and_deviation(draw, delay, centre, spread):
    samples = draw(delay)
    assert mean(samples) == pytest.approx(centre, rel=0.04)
    assert stdev(samples) == pytest.approx(spread, rel=0.08)


def test_skew_moves_the_tail(draw):
    assert median(draw(Normal(10, 1, skew=8))) < 9.9 < 10.1 < median(draw(Normal(10, 1, skew=-8)))


def test_samples_stay_in_bounds(draw):
    samples = draw(Normal(1, 10, cap="2s"))
    assert (min(samples), max(samples)) == (0, 2)
    assert max(draw(Pareto(1, 1e-9))) == LONGEST_SECONDS


def test_the_global_generator_is_neither_used_nor_moved():
    samples = set()
    state = random.getstate()
    for _ in range(2):
        random.setstate(state)
        samples.add(Uniform(0, 1).sample())
        assert random.getstate() == state
    assert len(samples) == 2


@pytest.mark.parametrize(
    "make", [lambda: Uniform(2, 1), lambda: Normal(1, 1, "a"), lambda: Exponential(-1), lambda: Pareto(1, 0)]
)
def test_bad_settings(make):
    with pytest.raises(ConfigurationError):
        make()
