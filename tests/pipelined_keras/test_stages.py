"""Assigning stages and setting options, and what is refused."""

import warnings

import numpy as np
import pytest
import tensorflow as tf

from ipu_optim import IpuWarning, ipu
from ipu_optim._compat.keras import keras
from ipu_optim.cpu import keras as keras_ipu
from ipu_optim.cpu.keras import PipelineStage
from tests.harness import configure
from tests.pipelined_keras import models
from tests.pipelined_keras.models import QUIET, X, Y, assign, dense, fit, ready, scope, stages_of
from tests.shared import python


@pytest.fixture
def in_scope():
    with scope(2):
        yield


def shared_layer():
    x, layer = keras.Input([4], name="x"), dense(1)
    return keras.Model(x, keras.layers.Add(name="add")([x, layer(layer(x))]), name="shared")


def test_there_is_one_assignment_for_each_call(in_scope):
    model = shared_layer()
    listed = model.get_pipeline_stage_assignment()
    assert [a.layer.name for a in listed] == ["dense1", "dense1", "add"]
    assert listed[0].node_index < listed[1].node_index
    assert [[layer.name for layer in a.inbound_layers] for a in listed] == [["x"], ["dense1"], ["x", "dense1"]]
    assert {type(a) for a in listed} == {keras_ipu.FunctionalLayerPipelineStageAssignment}
    assert stages_of(listed) == [None] * 3
    assign(model, 0, 0, 1).get_pipeline_stage_assignment()[2].pipeline_stage = 5
    assert stages_of(model.get_pipeline_stage_assignment()) == [0, 0, 1]
    model.reset_pipeline_stage_assignment()
    assert stages_of(model.get_pipeline_stage_assignment()) == [None] * 3


def test_a_calls_stage_wins_over_its_layers(in_scope):
    assert stages_of(models.functional().get_pipeline_stage_assignment()) == [0, 1, 1]
    x = keras.Input([3])
    with PipelineStage(0):
        first = dense(0)
    with PipelineStage(1):
        second = dense(1)
    assert stages_of(keras.Model(x, second(first(x))).get_pipeline_stage_assignment()) == [0, 1]
    with pytest.raises(ValueError, match="dense2 is in stage None"):
        keras.Model(x, dense(2)(first(x)))


def test_a_list_or_a_reset_overrules_the_scopes_in_call(in_scope):
    model = models.Scoped()
    model.build((None, 3))
    assert stages_of(model.get_pipeline_stage_assignment()) == [0, 1, 1]
    assign(model, 0, 0, 1).compile(steps_per_execution=2)
    model.predict(X, **QUIET)
    assert stages_of(model.get_pipeline_stage_assignment()) == [0, 0, 1]
    model.reset_pipeline_stage_assignment()
    assert stages_of(model.get_pipeline_stage_assignment()) == [None] * 3


def test_the_summary(in_scope):
    lines = []
    model = keras.Sequential([keras.Sequential([dense(0)], name="inner"), dense(1)], name="outer")
    assign(model, 0, 1).print_pipeline_stage_assignment_summary(32, lines.append)
    assert [line.rstrip() for line in lines] == [
        *['Model: "outer"', "_" * 32, "Layer (type)    Pipeline Stage", "=" * 32],
        *['Nested Model: "inner"', "-" * 32, "dense0 (Dense)  0", "=" * 32, "dense1 (Dense)  1", "=" * 32],
    ]
    assign(shared_layer(), 0, 0, 1).print_pipeline_stage_assignment_summary(print_fn=lines.append)
    assert [(line.split()[0], line.split()[-1]) for line in lines[-3:-1]] == [("add", "1"), ("dense1", "dense1")]


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda listed: tuple(listed), "give a list"),
        (lambda listed: listed[1:], "makes 3 layer calls, but has 2"),
        (lambda listed: [0, 0, 1], "needs a FunctionalLayerPipelineStageAssignment"),
        (lambda listed: listed[::-1], "assignment for add where shared calls dense1"),
        (lambda listed: [listed[1], listed[0], listed[2]], "has node_index"),
        (lambda listed: setattr(listed[0], "pipeline_stage", None) or listed, "each call of a layer needs one"),
        (lambda listed: setattr(listed[0], "pipeline_stage", 1) or listed, "only flow to later stages"),
    ],
)
def test_a_bad_list_is_refused_and_changes_nothing(in_scope, edit, message):
    model = assign(shared_layer(), 0, 0, 1)
    with pytest.raises(ValueError, match=message):
        model.set_pipeline_stage_assignment(edit(model.get_pipeline_stage_assignment()))
    assert stages_of(model.get_pipeline_stage_assignment()) == [0, 0, 1]


@pytest.mark.parametrize("stages", [[1, 1, 2], [0, 2, 2], [0, 1, 0], [0, 1]])
def test_the_stages_of_a_sequential_model_rise_by_one(in_scope, stages):
    with pytest.raises(ValueError, match=r"stage|assignments"):
        models.plain().set_pipeline_stage_assignment(stages)


def test_where_a_stage_scope_is_refused():
    with pytest.raises(RuntimeError, match="scope of an IPUStrategy"), PipelineStage(0):
        pass
    with scope(2):
        with pytest.raises(ValueError, match="from 0"), PipelineStage(-1):
            pass
        with PipelineStage(0), pytest.raises(RuntimeError, match="nested"), PipelineStage(1):
            pass
    with ipu.ipu_strategy.IPUStrategy(enable_keras_extensions=False).scope():
        with pytest.warns(IpuWarning, match="does nothing"):
            model = models.functional()
        assert not hasattr(model, "set_pipelining_options")
    with pytest.raises(AttributeError, match="Make it inside"):
        models.plain().set_pipelining_options(4)


def test_a_subclassed_model_needs_its_inputs_first(in_scope):
    class Embeds(keras.Model):
        def __init__(self):
            super().__init__()
            self.table, self.bits = keras.layers.Embedding(4, 2), keras.layers.Lambda(lambda x: x & 3, (2,))

        def call(self, inputs):
            return self.table(self.bits(inputs["ids"]))

    model = Embeds()
    with pytest.raises(RuntimeError, match="Call build"):
        model.get_pipeline_stage_assignment()
    model.build({"ids": keras.Input([2], dtype="int32")})
    assign(model, 0, 1).compile(steps_per_execution=2)
    ids = np.int32([[1, 6], [7, 0]])
    assert (model.predict({"ids": ids}, batch_size=1, verbose=0) == model.get_weights()[0][ids & 3]).all()


@pytest.mark.parametrize(
    ("method", "options", "message"),
    [
        ("set_pipelining_options", {"gradient_accumulation_steps_per_replica": 0}, "positive int"),
        ("set_pipelining_options", {"device_mapping": (0, 1)}, "list of ints"),
        ("set_pipelining_options", {"gradient_accumulation_count": 4}, "Give gradient_accumulation_steps_per"),
        ("set_pipelining_options", {"outfeed_loss": True}, "sets it itself"),
        ("set_pipelining_options", {"gradient_accumulation_reduction_method": "avg"}, "RUNNING_MEAN"),
        ("set_gradient_accumulation_options", {"gradient_accumulation_steps_per_replica": 2.0}, "positive int"),
        ("set_gradient_accumulation_options", {"opt": None}, "sets it itself"),
        ("set_replication_options", {"replicated_metric_reduction_method": "max"}, "NONE, LIST, SUM, MEAN"),
        ("set_infeed_queue_options", {"dataset": None}, "sets it itself"),
        ("set_outfeed_queue_options", {"outfeed_mode": None}, "sets it itself"),
    ],
)
def test_bad_options(in_scope, method, options, message):
    with pytest.raises(ValueError, match=message):
        getattr(models.plain(), method)(**options)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda m: m.set_pipelining_options(3), RuntimeError, "no multiple of the 3"),
        (lambda m: m.set_pipelining_options(2), tf.errors.FailedPreconditionError, "multiple of 4"),
        (lambda m: m.set_pipelining_options(device_mapping=[0, 2]), ValueError, "needs 4 IPUs per replica"),
        (lambda m: m.set_pipelining_options(offload_weight=True), TypeError, "Did you mean 'offload_weights'"),
        (lambda m: m.set_infeed_queue_options(prefetch_depth=300), ValueError, "prefetch_depth"),
        (lambda m: m.compile("sgd", "mse", run_eagerly=True), RuntimeError, "run_eagerly"),
        (lambda m: m.add(dense(2).__class__(2)), ValueError, "makes 4 layer calls"),
        (lambda m: vars(m).update(train_step=lambda data: {}), RuntimeError, "overrides train_step"),
    ],
)
def test_what_is_refused_when_the_model_runs(in_scope, change, error, message):
    model = ready(models.sequential)
    change(model)
    with pytest.raises(error, match=message):
        fit(model)
    assert (model.get_weights()[0] == models.START[0]).all()


def test_stages_need_a_count_and_no_gap(in_scope):
    model = models.assigned()
    model.compile("sgd", "mse")
    with pytest.raises(ValueError, match="set_pipelining_options"):
        fit(model)
    with pytest.raises(RuntimeError, match="No layer is in stage 1"):
        assign(model, 0, 0, 2).predict(X, **QUIET)


def staged(*layers, shape=(3,), dtype="float32"):
    """The last layer is in a stage of its own."""
    model = keras.Sequential([keras.Input(shape, dtype=dtype), *layers])
    model.set_pipeline_stage_assignment([*[0] * (len(layers) - 1), 1])
    model.set_pipelining_options(4)
    model.compile("sgd", "mse", steps_per_execution=4)
    return model


def test_losses_belong_to_the_last_stage(in_scope):
    with pytest.raises(tf.errors.UnimplementedError, match="lives on one IPU"):
        fit(staged(keras.layers.Dense(4, kernel_regularizer="l2"), dense(2)))
    model = staged(keras.layers.Dense(4, activity_regularizer="l2"), dense(2))
    with pytest.raises(ValueError, match="A layer in stage 0 adds a loss"):
        fit(model)
    assert model.predict(X, **QUIET).shape == Y.shape


def test_batch_norm_is_reported_and_dropout_is_not(in_scope):
    fit(staged(dense(0), keras.layers.Dropout(0.5), dense(2)))
    with pytest.warns(IpuWarning, match="assigns to .*moving_mean"):
        fit(staged(dense(0), keras.layers.BatchNormalization(), dense(2)))


def test_what_a_pipeline_loses_is_reported(in_scope):
    layers = keras.layers.Embedding(3, 2, mask_zero=True), keras.layers.GlobalAveragePooling1D()
    with pytest.warns(IpuWarning, match="The mask of embedding.* is lost"):
        staged(*layers, dtype="int32").predict(np.int32(X > 0), **QUIET)
    x = keras.Input([3])
    model = assign(keras.Model(x, models.plain()(x, training=False)), 0, 0, 1)
    model.compile(steps_per_execution=2)
    with pytest.warns(IpuWarning, match="such as training=False"):
        model.predict(X, **QUIET)


def test_options_that_do_not_act_are_reported(in_scope):
    with PipelineStage(1):
        model = models.plain()
    model.set_pipelining_options(4)
    model.compile("sgd", "mse", steps_per_execution=4)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        fit(model)
        configure(1)
        model.compile("sgd", "mse")
        model.train_on_batch(X, Y)
    said = " ".join(str(each.message) for each in caught if each.category is IpuWarning)
    for part in ("Sequential model ignores PipelineStage", "set_pipelining_options has no effect", "train_on_batch"):
        assert part in said


@pytest.mark.processes
def test_every_spelling_of_the_module():
    program = """
import os, sys, ipu_optim
ipu_optim.install()
import tensorflow as tf
keras = __import__("tf_keras" if os.environ.get("TF_USE_LEGACY_KERAS") else "keras")
from tensorflow.keras import ipu
from tensorflow.keras.ipu import PipelineStage
from keras.ipu.extensions.pipeline_stage_assignment import PipelineStage as same
import keras.ipu.optimizers
assert keras.ipu is tf.keras.ipu is ipu is sys.modules["ipu_optim.cpu.keras"]
assert PipelineStage is same is ipu.PipelineStage and ipu.__name__ == ipu.__spec__.name
try:
    import keras.ipu.nothing
except ModuleNotFoundError as error:
    print(error)
"""
    assert "has no keras.ipu.nothing" in python("-c", program).stdout
