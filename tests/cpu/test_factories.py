"""Every option at once, through a pipeline with replicas, against NumPy. The fallback's warnings are errors here."""

import dataclasses

import numpy as np
import pytest
import tensorflow as tf
from numpy.linalg import norm
from numpy.testing import assert_allclose

import ipu_optim
from ipu_optim.spec import catalog
from ipu_optim.spec.options import Options
from ipu_optim.verification import reference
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
    "clip_tensor_norm": 0.7,
    "clip_value": 0.5,
    "clip_value_first": False,
    "skip_norm": 100,
    "weight_decay": 0.01,
    "l2_regularization": 0.01,
    "exclude_from_weight_decay": ["w1"],
    "master_weights": True,
    "state_dtype": "bfloat16",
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
    "learning_rate_factor": 3,
    "weight_decay": 0.01,
    "decay_with_rate": False,
    "groups": [{"name": "late", "match": "w0", "start_step": 9}, {"match": "w1", "learning_rate_scale": 0.5}],
}
START = np.array([[1, -0.5, 2], [0.25, 1, -1]])
GRADIENTS = np.random.RandomState(0).randint(32, 64, (2, 8, 3)) / 64 * [[[4, 1, 1]], [[1, 1, 2]]]
"""Those of two weights, in four micro-batches on each of two replicas. Each limit above is felt."""


def steps(function, mode):
    """Return how far one update moves the weights. The last stage also returns a rate, a token count and a step."""
    extra = [np.full(8, 0.1, "f"), np.arange(8, dtype="f"), np.full(8, 5, np.int32)]
    options = {"count": 4, "replicas": 2, "pipeline_schedule": pipelining.PipelineSchedule.Grouped}
    return train(function, GRADIENTS, mode, initial=START, extra=extra, **options).weights - START


def step_of(name, weight, rate, gradient, decay=0.0):
    if catalog.find(name).decays:
        return reference.trained(name, weight, [(rate, gradient)], weight_decay=decay) - weight
    return reference.trained(name, weight, [(rate, gradient + decay * weight)]) - weight


@pytest.mark.representatives(1)
@pytest.mark.parametrize("name", ipu_optim.available())
@pytest.mark.usefixtures("no_compile_check")
def test_a_schedule_with_clipping_and_decay(name):
    mean = GRADIENTS.mean(1)
    clipped = [np.clip(g * min(1, 0.7 / norm(g)), -0.5, 0.5) for g in mean / norm(mean)]
    rate = 0.1 / 2 * 2**0.5  # Half of the warm-up, on two replicas.
    right = [step_of(name, w, rate, g + 0.01 * w, decay) for w, g, decay in zip(START, clipped, [0.01, 0])]
    mode = ("graph", "function")[len(name) % 2]
    own = {"exclude_from_layer_adaptation": []} if name in ("lamb", "lars") else {}
    rtol = 2**-9 if name == "adagrad" else 1e-4  # bfloat16 rounds the sum that it starts with.
    assert_allclose(steps(ipu_optim.get(name)(**SCHEDULED, **own), mode), right, rtol=rtol, atol=3e-7)


@pytest.mark.representatives(1)
@pytest.mark.parametrize("name", ["sgdm", "adamw"])
def test_a_rate_and_token_counts_from_the_last_stage(name):
    means = np.average(GRADIENTS, 1, np.arange(8))
    right = [step_of(name, w, 0.1, g) - 0.1 * 0.01 * w for w, g in zip(START, means)]
    assert_allclose(steps(ipu_optim.get(name)(**SUPPLIED), "graph"), right, rtol=2e-3)


@pytest.mark.representatives(1)
@pytest.mark.parametrize("name", ["sgdm", "adamw"])
def test_a_step_from_the_last_stage_with_groups(name):
    rate = 3 * 0.5 * 0.1 / (5 - 2)
    second = step_of(name, START[1], rate, GRADIENTS[1].sum(0) / 2) - 0.01 * START[1]
    assert_allclose(steps(ipu_optim.get(name)(**STEPPED), "graph"), [np.zeros(3), second], rtol=1e-4)


def test_variables_as_options():
    step = tf.Variable(0, trainable=False)
    function = ipu_optim.sgd(tf.Variable(0.1, trainable=False), global_step=step)
    assert_allclose(steps(function, "function"), -0.1 * GRADIENTS.mean(1), rtol=1e-5)
    assert step.numpy() == 1


def test_no_option_is_left_out_above():
    assert {field.name for field in dataclasses.fields(Options)} == {*SCHEDULED, *SUPPLIED, *STEPPED, "global_step"}
