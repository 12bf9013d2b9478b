"""What the installed Keras serializes, against what that optimizer then does."""

import json

import numpy as np
import pytest
import tensorflow as tf

import ipu_optim
from ipu_optim import from_config
from ipu_optim._compat.keras import IS_KERAS_3, keras
from tests.config.samples import KERAS, KERAS_ADAM
from tests.harness import updated

pytestmark = pytest.mark.filterwarnings("error::ipu_optim.ConfigWarning")
schedules = keras.optimizers.schedules
HAS_DECAY = hasattr(keras.optimizers, "AdamW")
LEGACY = None if IS_KERAS_3 else getattr(keras.optimizers, "legacy", keras.optimizers)
RANDOM = np.random.RandomState(0)
INITIAL = [RANDOM.uniform(-1, 1, shape).astype(np.float32) for shape in ((4, 2, 3), (3,))]
GRADIENTS = [[np.float32(RANDOM.uniform(-1, 1, w.shape) * [1, 0.01, 1e-4]) for w in INITIAL] for _ in range(6)]
EVERYWHERE = [
    ("SGD", {"clipvalue": 0.2}),
    ("SGD", {"momentum": 0.5, "nesterov": True, "learning_rate": schedules.ExponentialDecay(0.1, 2, 0.5)}),
    ("Adam", {"beta_1": 0.8, "epsilon": 1e-4, "amsgrad": True, "global_clipnorm": 0.5}),
    ("Nadam", {"clipnorm": 0.5}),
    ("RMSprop", {"rho": 0.8}),
    ("RMSprop", {"momentum": 0.5, "centered": True}),
    ("Adagrad", {"initial_accumulator_value": 1e-4, "epsilon": 1e-3}),
]
HALVING = schedules.ExponentialDecay(1.0, 1, 0.5)
ONLY_LEGACY = [
    ("SGD", {"decay": 0.5}),
    ("Nadam", {"schedule_decay": 0.5}),
    ("SGD", {"decay": 1.0, "learning_rate": HALVING}),
    ("SGD", {"clipvalue": 0.1, "clipnorm": 0.1}),
]
ONLY_NEWER = [
    ("AdamW", {}),
    ("Adafactor", {"beta_2_decay": -0.5, "clip_threshold": 0.8}),
    ("Adafactor", {"weight_decay": 0.5}),
    ("Lion", {"weight_decay": 0.1}),
    *((name, {"weight_decay": 0.5}) for name in ("Adam", "SGD", "RMSprop")),
]
ONLY_THIRD = [
    ("Lamb", {}),
    ("Lamb", {"weight_decay": 0.5}),
    ("Adam", {"gradient_accumulation_steps": 2, "weight_decay": 0.5}),
    ("SGD", {"gradient_accumulation_steps": 2, "learning_rate": HALVING}),
]
CASES = [
    *((keras.optimizers, *case) for case in EVERYWHERE + ONLY_NEWER * HAS_DECAY + ONLY_THIRD * IS_KERAS_3),
    *((LEGACY, *case) for case in (EVERYWHERE * HAS_DECAY + ONLY_LEGACY if LEGACY else [])),
]


def saved(optimizer):
    return json.loads(json.dumps(keras.optimizers.serialize(optimizer), default=float))


def trained(optimizer, make=tf.Variable):
    weights = [make(value) for value in INITIAL]
    for gradients in GRADIENTS:
        optimizer.apply_gradients(list(zip(map(tf.constant, gradients), weights)))
    return weights


def flat(weights):
    return np.concatenate([weight.numpy().ravel() for weight in weights])


def by_keras(optimizer):
    return trained(optimizer, keras.Variable if IS_KERAS_3 else tf.Variable)


@pytest.mark.representatives(4)
@pytest.mark.parametrize(("module", "name", "settings"), CASES, ids=[f"{name} {[*keys]}" for _, name, keys in CASES])
def test_the_same_weights(module, name, settings):
    theirs = getattr(module, name)(**{"learning_rate": 0.05, **settings})
    ours = from_config(saved(theirs)).optimizer()
    np.testing.assert_allclose(flat(trained(ours)), flat(by_keras(theirs)), atol=5e-6)


@pytest.mark.skipif(not HAS_DECAY, reason="Keras has had a moving average since 2.11")
def test_the_same_moving_average():
    theirs = keras.optimizers.SGD(0.1, use_ema=True, ema_momentum=0.8)
    function = from_config(saved(theirs))
    expected, weights = by_keras(theirs), trained(function.optimizer())
    theirs.finalize_variable_values(expected)
    with function.averaged_weights():
        np.testing.assert_allclose(flat(weights), flat(expected), atol=1e-6)


SCHEDULES = [
    schedules.ExponentialDecay(0.1, 7, 0.5, staircase=True),
    schedules.InverseTimeDecay(0.1, 7, 0.5),
    schedules.PiecewiseConstantDecay((3, 10), (0.3, 0.2, 0.1)),
    schedules.PolynomialDecay(0.1, 20, power=2),
    schedules.PolynomialDecay(0.1, 20, 0.01, cycle=True),
    schedules.CosineDecay(0.1, 30, alpha=0.1),
    schedules.CosineDecayRestarts(0.1, 7.5, t_mul=1.5, m_mul=0.5, alpha=0.2),
    *([schedules.CosineDecay(0.01, 30, 0.1, warmup_target=0.2, warmup_steps=5)] if HAS_DECAY else []),
]


@pytest.mark.parametrize("schedule", SCHEDULES, ids=lambda schedule: type(schedule).__name__)
def test_the_same_rates(schedule):
    function, steps = from_config(saved(keras.optimizers.SGD(schedule))), range(50)
    expected = [float(schedule(step)) for step in steps]
    np.testing.assert_allclose([function.learning_rate_at(step) for step in steps], expected, rtol=1e-4)


@pytest.mark.skipif(not IS_KERAS_3, reason="only Keras 3 accumulates")
@pytest.mark.parametrize("count", [2, 3, 4, 6, 7])
def test_a_schedule_counts_batches(count):
    for schedule in SCHEDULES:
        function = from_config(saved(keras.optimizers.SGD(schedule, gradient_accumulation_steps=count)))
        expected = [float(schedule(count * step + count - 1)) for step in range(8)]
        np.testing.assert_allclose([*map(function.learning_rate_at, range(8))], expected, rtol=1e-4)


def test_keras_2s_order_of_clipping_and_its_decay():
    """The expected values are those of Keras 2.6."""
    clipped = {"class_name": "SGD", "config": {"learning_rate": 1, "decay": 0, "clipvalue": 1, "clipnorm": 1}}
    _, history = updated(from_config(clipped), {"w": [0.0, 0.0]}, [{"w": [10, 1]}])
    assert history[0][0] == pytest.approx([-(0.5**0.5)] * 2)
    rate = {"class_name": "ExponentialDecay", "config": HALVING.get_config()}
    assert from_config({"class_name": "SGD", "config": {"learning_rate": rate, "decay": 1}}).learning_rate_at(1) == 0.25


def test_a_wrapper_that_scales_the_loss():
    wrapper = keras.mixed_precision.LossScaleOptimizer
    scale = {"initial": 2**25, "maximum": 2**25, "growth_interval": 7}
    dynamic = wrapper(keras.optimizers.SGD(0.5), initial_scale=2**25, dynamic_growth_steps=7)
    assert from_config(saved(dynamic)) == ipu_optim.sgd(0.5, loss_scale=scale)
    if IS_KERAS_3:
        fixed = keras.optimizers.SGD(0.5, loss_scale_factor=8)
    else:
        fixed = wrapper(keras.optimizers.SGD(0.5), dynamic=False, initial_scale=8)
    assert from_config(saved(fixed)) == ipu_optim.sgd(0.5, loss_scale=8)


def test_where_a_compiled_model_keeps_it():
    model = {"class_name": "Sequential", "config": {"layers": []}, "compile_config": {"optimizer": KERAS}}
    for config in (model, {"optimizer": KERAS, "loss": "mse"}, {"optimizer_config": KERAS, "loss": "mse"}):
        assert from_config(config) == from_config(KERAS)


def test_what_we_lack_can_be_replaced():
    rate = {"class_name": "Noam", "config": {"depth": 8}}
    config = {"class_name": "Adamax", "config": {**KERAS_ADAM["config"], "learning_rate": rate}}
    assert from_config(config, optimizer="adam", learning_rate=1) == ipu_optim.adam(1, beta1=0.8, clip_tensor_norm=2)


def test_a_subclass_with_a_stock_name_is_refused():
    """Keras gives a class of the main script no module."""
    serialized = {"module": None, "class_name": "SGD", "registered_name": "SGD", "config": {"learning_rate": 0.1}}
    with pytest.raises(ValueError, match="ipu-optim audit"):
        from_config(serialized)
