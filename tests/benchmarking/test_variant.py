"""Taking over a program. The clock is its own count of updates, so the right speed is its examples per update."""

import functools

import numpy as np
import pytest
import tensorflow as tf

from ipu_optim import ConfigError, ipu
from ipu_optim.benchmarking import feeds, timing, variant
from ipu_optim.training import train
from tests.benchmarking.programs import BATCH, COUNT, Keras, Pipeline, data, v1
from tests.training import tasks


class Finished(BaseException):
    pass


def finish(result):
    raise Finished(result)


def measured(program, **options):
    with pytest.raises(Finished) as stop:
        variant.measure(program, finish, **{"seconds": 1e-6, **options})
    return stop.value.args[0]


@pytest.fixture
def by_updates(monkeypatch):
    def measure(owner, method, *args):
        monkeypatch.setattr(timing, "Stopwatch", functools.partial(timing.Stopwatch, clock=lambda: owner.updates()))
        monkeypatch.setattr(feeds, "elements_per_second", lambda *_: None)
        return measured(functools.partial(getattr(owner, method), *args))

    return measure


@pytest.mark.parametrize("way", ["in_a_session", "in_a_strategy", "traced_ahead"])
def test_a_pipeline_is_counted(by_updates, way):
    result = by_updates(Pipeline(), way)
    assert (result.examples_per_second, result.spread) == (2 * COUNT * BATCH, 0)
    assert (result.ipus, result.replicas, result.loss_is_finite, result.notes) == (4, 2, True, [])
    assert result.compile_seconds > 0


@pytest.mark.representatives(2)
@pytest.mark.parametrize(
    ("options", "micro_batches"),
    [
        ({"device_mapping": [0, 0], "pipeline_schedule": ipu.pipelining_ops.PipelineSchedule.Sequential}, 4 * COUNT),
        ({"batch_serialization_iterations": 2}, 4 * COUNT * 2),
        ({"outfeed_mode": "LAST", "ipus": 2}, COUNT),
        ({"accumulate_outfeed": True, "ipus": 8}, 4 * COUNT),
    ],
)
def test_replicas_and_serialization_are_counted(by_updates, options, micro_batches):
    assert by_updates(Pipeline(**options), "in_a_session").examples_per_second == micro_batches * BATCH


def test_a_run_that_would_take_days_is_cut(by_updates):
    result = by_updates(Pipeline(repeat_count=10**9, ipus=2), "in_a_strategy")
    assert result.examples_per_second == COUNT * BATCH
    assert result.notes == ["A run was cut to 128 updates from 1,000,000,000, so that the measurement could end."]


def thrice(strategy, train):
    return tf.function(lambda: [strategy.run(train) for _ in range(3)])


def test_each_run_of_a_pipeline_in_one_call_is_counted(by_updates):
    result = by_updates(Pipeline(), "in_a_strategy", thrice)
    assert (result.examples_per_second, result.micro_batches_per_run) == (2 * COUNT * BATCH, 3 * 2 * COUNT)


@pytest.mark.representatives(2)
@pytest.mark.parametrize(
    "options",
    [
        {"steps_per_epoch": 4 * COUNT, "validation_split": 0.5},
        {"pipelined": False, "as_dataset": True},
        {"as_dataset": True, "steps_per_epoch": 4 * COUNT},
        {},
        {"steps_per_execution": COUNT * 3 * 67},
    ],
)
def test_keras_is_counted_and_its_callbacks_are_left_out(by_updates, options, tmp_path):
    callbacks = [tf.keras.callbacks.CSVLogger(str(tmp_path / "log.csv"))]
    result = by_updates(Keras(**options, callbacks=callbacks), "fit")
    assert (result.examples_per_second, result.replicas, result.loss_is_finite) == (2 * COUNT * BATCH, 2, True)
    assert result.micro_batches_per_run == COUNT * (67 if "steps_per_execution" in options else 2)
    assert list(tmp_path.iterdir()) == []


def test_a_loss_that_is_not_finite(by_updates):
    assert by_updates(Pipeline(lambda: data(np.nan)), "in_a_session").loss_is_finite is False


def test_a_monitored_session_saves_nothing(by_updates, tmp_path):
    session = functools.partial(
        v1.train.MonitoredTrainingSession, checkpoint_dir=str(tmp_path), save_checkpoint_steps=1
    )
    program = Pipeline()
    result = measured(lambda: program.in_a_session(session))
    assert result.examples_per_second > 0 and result.input_examples_per_second > 0
    assert list(tmp_path.iterdir()) == []
    assert tf.train.Checkpoint(x=tf.Variable(1)).save(str(tmp_path / "afterwards")).endswith("-1")


@pytest.mark.slow
def test_the_trainers_folder_is_left_alone(tmp_path):
    tasks.run(tmp_path, 2)
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    result = measured(lambda: train(tasks.config(replicas=2), run_dir=tmp_path, steps=20, quiet=True))
    assert (result.batch_size, result.micro_batches_per_run, result.replicas) == (tasks.BATCH, 40, 2)
    assert {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()} == before


def on_the_host():
    model = tf.keras.Sequential([tf.keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    model.fit(np.ones((2, 1)), np.ones((2, 1)))


def in_a_loop(strategy, train):
    return lambda: strategy.run(tf.function(lambda: ipu.loops.repeat(3, lambda: train.python_function())))


def traced_and_then_looped(strategy, train):
    train.get_concrete_function()
    return lambda: strategy.run(tf.function(lambda: ipu.loops.repeat(3, lambda: train())))


@pytest.mark.parametrize(
    ("program", "message"),
    [
        (lambda: None, "ended without training"),
        (on_the_host, "outside the scope of an IPUStrategy"),
        (lambda: Pipeline().in_a_strategy(in_a_loop), "only known at run time"),
        (lambda: Pipeline().in_a_strategy(traced_and_then_looped), "only known at run time"),
    ],
)
def test_what_cannot_be_timed_is_refused(program, message):
    with pytest.raises(ConfigError, match=message):
        variant.measure(program, finish, seconds=1)


def test_a_batch_is_as_long_as_most_of_its_tensors():
    specs = {
        "table": tf.TensorSpec([9, 2]),
        "x": tf.TensorSpec([4, 9]),
        "y": tf.TensorSpec([4]),
        "z": tf.TensorSpec([]),
    }
    assert (feeds.batch_size_of(specs), feeds.batch_size_of(specs["z"]), feeds.batch_size_of(None)) == (4, 1, 1)


def test_the_trainers_seed_is_no_part_of_the_batch():
    seed = tf.TensorSpec([2], tf.int32)
    assert (feeds.batch_size_of([seed, tf.TensorSpec([1])]), feeds.batch_size_of(seed)) == (1, 2)
