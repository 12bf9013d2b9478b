"""One small network as every kind of model, and its training in NumPy."""

import numpy as np
import pytest

from ipu_optim import ipu
from ipu_optim._compat.keras import keras
from ipu_optim.cpu.keras import PipelineStage
from tests.harness import configure

RANDOM = np.random.RandomState(0)
X, Y = RANDOM.randn(32, 3).astype("f"), RANDOM.randn(32, 2).astype("f")
START = [RANDOM.randn(*shape).astype("f") / 2 for shape in ((3, 4), (4, 4), (4, 2))]
BATCH, RATE = 2, 0.02
QUIET = {"batch_size": BATCH, "verbose": 0}


def forward(weights, x):
    first = np.tanh(x @ weights[0])
    second = np.tanh(first @ weights[1])
    return first, second, second @ weights[2]


def gradients(weights, x, y, sample_weight=None):
    """Of the mean squared error."""
    first, second, predicted = forward(weights, x)
    last = 2 * (predicted - y) / y.size * (1 if sample_weight is None else sample_weight[:, None])
    middle = last @ weights[2].T * (1 - second**2)
    return [x.T @ (middle @ weights[1].T * (1 - first**2)), first.T @ middle, second.T @ last]


def trained(batches, multiple=1, epochs=1, weights=START, sample_weight=None):
    """Return the weights after steps of `multiple` mean gradients, each over so many batches."""
    for start in [*range(0, len(X), batches * BATCH)] * epochs:
        part = slice(start, start + batches * BATCH)
        found = gradients(weights, X[part], Y[part], None if sample_weight is None else sample_weight[part])
        weights = [weight - RATE * multiple * gradient for weight, gradient in zip(weights, found)]
    return weights


def error(weights, rows=slice(None)):
    return np.mean((forward(weights, X[rows])[2] - Y[rows]) ** 2)


def assert_weights(model, expected, **tolerance):
    found = sorted(model.get_weights(), key=lambda weight: [each.shape for each in START].index(weight.shape))
    for weight, reference in zip(found, expected):
        np.testing.assert_allclose(weight, reference, **{"atol": 2e-6, **tolerance})
    assert len(found) == len(expected)


def dense(number):
    weight = START[number]
    return keras.layers.Dense(
        weight.shape[1],
        activation="tanh" if number < 2 else None,
        use_bias=False,
        kernel_initializer=keras.initializers.Constant(weight.tolist()),
        name=f"dense{number}",
    )


def assign(model, *stages):
    """Give the stages to the layer calls in their order, through any nested models."""
    remaining = iter(stages)

    def fill(assignments):
        for each in assignments:
            if each.is_nested_model:
                fill(each.pipeline_stage_assignments)
            else:
                each.pipeline_stage = next(remaining)
        return assignments

    model.set_pipeline_stage_assignment(fill(model.get_pipeline_stage_assignment()))
    return model


def stages_of(assignments):
    return [stages_of(a.pipeline_stage_assignments) if a.is_nested_model else a.pipeline_stage for a in assignments]


def plain():
    return keras.Sequential([keras.Input([3]), dense(0), dense(1), dense(2)])


def sequential():
    model = plain()
    model.set_pipeline_stage_assignment([0, 0, 1])
    return model


def deferred():
    model = keras.Sequential([dense(0), dense(1), dense(2)])
    model.set_pipeline_stage_assignment([0, 1, 1])
    return model


def functional():
    x = keras.Input([3])
    with PipelineStage(0):
        last, hidden = dense(2), dense(0)(x)
    with PipelineStage(1):
        return keras.Model(x, last(dense(1)(hidden)))


def assigned():
    x = keras.Input([3])
    return assign(keras.Model(x, dense(2)(dense(1)(dense(0)(x)))), 0, 0, 1)


def nested():
    """The stages' border runs through the innermost of three models."""
    x, inner = keras.Input([3]), keras.Input([3])
    block = keras.Model(inner, dense(1)(dense(0)(inner)), name="block")
    return assign(keras.Model(x, keras.Sequential([block, dense(2)], name="chain")(x)), 0, 1, 1)


class Subclassed(keras.Model):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.first, self.second, self.third = dense(0), dense(1), dense(2)

    def call(self, x):
        return self.third(self.second(self.first(x)))


class Scoped(Subclassed):
    def call(self, x):
        with PipelineStage(0):
            x = self.first(x)
        with PipelineStage(1):
            return self.third(self.second(x))


def subclassed():
    model = Subclassed()
    model.build((None, 3))
    return assign(model, 0, 0, 1)


PIPELINED = [sequential, deferred, functional, assigned, nested, subclassed, Scoped]
every_pipelined = pytest.mark.parametrize("make", PIPELINED, ids=lambda make: make.__name__)


def scope(ipus):
    configure(ipus)
    return ipu.ipu_strategy.IPUStrategy().scope()


def ready(make, optimizer=None, count=4, reduction="sum", steps=None, **options):
    """Make a model, and set it to accumulate in the way that fits it."""
    model = make()
    setter = model.set_pipelining_options if make in PIPELINED else model.set_gradient_accumulation_options
    setter(gradient_accumulation_steps_per_replica=count, gradient_accumulation_reduction_method=reduction)
    model.compile(optimizer or keras.optimizers.SGD(RATE), "mse", steps_per_execution=steps or count, **options)
    return model


def fit(model, **options):
    return model.fit(X, Y, shuffle=False, **QUIET, **options).history
