"""`ipu_optim.device` and the stand-in each state the device's rules, independently. They must agree."""

import itertools
from types import SimpleNamespace

import pytest
import tensorflow as tf

import ipu_optim
from ipu_optim.device import numbers, pipelines, replication
from tests import harness
from tests.sdk import stand_in


def refusal(action):
    try:
        action()
    except tf.errors.OpError as error:
        return type(error).__name__
    return None


@pytest.mark.parametrize("schedule", ["Grouped", "Interleaved", "Sequential"])
def test_accumulation_counts(sdk, schedule):
    config = sdk.config.IPUConfig()
    for stages, training, tiles, count in itertools.product(range(2, 9), [False, True], [0, 32], range(40)):
        config.io_tiles.num_io_tiles = tiles
        theirs = SimpleNamespace(schedule=schedule, mapping=range(stages), trains=training)
        ours = pipelines.Pipeline(schedule, range(stages), training, io_tiles=tiles > 0)
        expected = pipelines.ILLEGAL_COUNT if ours.count_problem(count) else None
        assert refusal(lambda: sdk._rules.check_count(count, theirs, config)) == expected, (ours, count)  # noqa: B023


@pytest.mark.representatives(3)
@pytest.mark.parametrize(("stages", "ipus"), [(2, 1), (2, 3), (2, 4), (3, 2), (3, 6), (3, 8)])
def test_ipus_per_replica(stages, ipus, monkeypatch):
    def outcome():
        function = ipu_optim.sgd(1, scale_learning_rate="linear")
        error = refusal(lambda: harness.train(function, [[1, 1]], "function", stages=stages, replicas=2))
        return error or function.metrics["learning_rate"].numpy()

    configure = harness.configure
    monkeypatch.setattr(harness, "configure", lambda *_, **__: configure(ipus))
    with stand_in.in_use():
        theirs = outcome()
    refused = replication.ipus_problem(ipus, stages - 1)
    assert (
        outcome()
        == theirs
        == (replication.UNEVEN_IPUS if refused else ipus // replication.ipus_per_replica(stages - 1))
    )


@pytest.mark.parametrize("on", [*itertools.combinations(["nanoo", "oflo", "inv", "set_all"], 2), ["nanoo"], []])
def test_whether_overflow_is_visible(sdk, on):
    config = sdk.config.IPUConfig()
    config.auto_select_ipus = 1
    for name in on:
        setattr(config.floating_point_behaviour, name, True)
    config.configure_ipu_system()
    squares, square = [], tf.function(lambda x: x * x, jit_compile=True)
    refusal(lambda: squares.append(sdk.ipu_strategy.IPUStrategy().run(square, [tf.constant(1e4, tf.float16)])))
    assert numbers.overflow_is_visible(config.floating_point_behaviour) == any(map(tf.math.is_nan, squares))
