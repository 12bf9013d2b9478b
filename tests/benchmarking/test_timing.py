"""The stopwatch, on a clock that the test moves."""

import itertools

import numpy as np
import pytest

from ipu_optim.benchmarking import timing


def timed(durations, most_seconds=15):
    """Return the result, and the time that it took."""
    now = [100.0]
    watch = timing.Stopwatch(most_seconds, lambda: now[0])
    for duration in durations:
        now[0] += duration
        pace = watch.lap()
        if pace:
            return pace, now[0] - 100 - pace.first_seconds
    raise AssertionError("It has not ended.")


def test_steady_runs_end_early_and_compilation_is_apart():
    pace, seconds = timed(itertools.chain([600], itertools.repeat(0.01)))
    assert (pace.first_seconds, pace.seconds) == pytest.approx((600, 0.01))
    assert seconds < 2.1 and timing.spread(pace.blocks) < 1e-6


def test_a_buffer_that_was_filled_during_compilation_does_not_count():
    pace, _ = timed(itertools.chain([5], [0.001] * 1000, itertools.repeat(0.05)))
    assert pace.seconds == pytest.approx(0.05, rel=timing.STEADY)


def test_stalls_count_though_the_typical_run_has_none():
    pace, _ = timed(itertools.cycle([0.01] * 99 + [0.51]))
    assert pace.seconds == pytest.approx(0.015, rel=0.05)


def test_noise_is_measured_for_longer_and_no_longer_than_allowed():
    random = np.random.RandomState(0)
    slight, wild = (timed(0.05 * random.lognormal(0, sigma, 10**4))[1] for sigma in (0.12, 1.5))
    assert 2.5 < slight < 15 <= wild < 17


def test_runs_that_are_longer_than_the_limit_are_still_repeated():
    pace, seconds = timed(itertools.repeat(60.0))
    assert (pace.blocks, seconds) == ([60] * 3, 240)


def test_the_spread_is_the_interquartile_range_over_the_median():
    assert timing.spread([1, 8, 10, 11, 500]) == pytest.approx(0.3)
