"""Every factory passes every check of the fallback, with every option. The checks' warnings are errors here."""

import dataclasses

import numpy as np
import pytest
import tensorflow as tf

import ipu_optim
from ipu_optim.spec.options import Options
from tests.cpu.programs import pipelining
from tests.harness import train

SCHEDULED = {
    "learning_rate": {"schedule": "cosine", "initial": 0.1},
    "warmup_steps": 2,
    "first_step": 1,
    "total_steps": 10,
    "num_examples": 80,
    "batch_size": 8,
    "loss_scale": {"initial": 4},
    "stall_after": 3,
    "gradient_accumulation_count": 4,
    "replicas": 2,
    "scale_learning_rate": "sqrt",
    "clip_norm": 1.0,
    "clip_tensor_norm": 0.9,
    "clip_value": 0.8,
    "skip_norm": 100,
    "weight_decay": 0.01,
    "l2_regularization": 0.01,
    "exclude_from_weight_decay": ["w1"],
    "master_weights": True,
    "state_dtype": "float16",
    "outline_updates": True,
    "moving_average": 0.9,
    "var_list": ["w"],
}
SUPPLIED = {
    "outputs": ("loss", "learning_rate", "weight"),
    "loss_scale": 8,
    "gradient_dtype": "float16",
    "skip_nonfinite": True,
    "weight_decay": 0.01,
    "decoupled_decay": True,
}
STEPPED = {
    "outputs": ("loss", None, None, "global_step"),
    "learning_rate": lambda step: 0.1 / tf.cast(step, tf.float32),
    "warmup": {"steps": 2},
    "reduction": "sum",
    "weight_decay": 0.01,
    "decay_with_rate": False,
    "groups": [{"name": "late", "match": "w0", "start_step": 9}, {"match": "w1", "learning_rate_scale": 0.5}],
}


def check(function, mode, dtype):
    gradients = np.random.RandomState(0).uniform(0.5, 1, (2, 8, 3))
    result = train(
        function,
        gradients,
        mode,
        initial=np.ones((2, 3)),
        count=4,
        replicas=2,
        dtype=dtype,
        extra=[np.full(8, 0.1, "f"), np.arange(8, dtype="f"), np.full(8, 5, np.int32)],
        pipeline_schedule=pipelining.PipelineSchedule.Grouped,
    )
    assert result.metrics["applied_steps"] == 1
    assert np.all(np.isfinite(result.weights)) and np.all(result.weights[1] < 1)


@pytest.mark.parametrize("name", ipu_optim.available())
def test_every_factory(name, mode):
    check(ipu_optim.get(name)(**SCHEDULED), mode, tf.float32 if mode == "graph" else tf.float16)


@pytest.mark.parametrize("options", [SUPPLIED, STEPPED], ids=["supplied", "stepped"])
@pytest.mark.parametrize("name", ipu_optim.available())
def test_every_factory_with_values_from_the_last_stage(name, options):
    check(ipu_optim.get(name)(**options), "graph", tf.float32)


def test_variables_as_options():
    step = tf.Variable(0, trainable=False)
    check(ipu_optim.sgd(tf.Variable(0.1, trainable=False), global_step=step), "function", tf.float32)
    assert step.numpy() == 1


def test_no_option_is_left_out_above():
    assert {field.name for field in dataclasses.fields(Options)} == {*SCHEDULED, *SUPPLIED, *STEPPED, "global_step"}
