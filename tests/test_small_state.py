"""Adafactor, Lion, Muon and schedule-free AdamW: against optax and PyTorch, and the state that they keep."""

import json

import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose, assert_array_equal

import ipu_optim
from ipu_optim.verification import reference
from tests.harness import train, updated
from tests.sdk import stand_in
from tests.shared import ROOT

DATA = json.loads((ROOT / "tests/data/trajectories.json").read_text())
NAMES = "adafactor", "lion", "muon", "schedule_free_adamw"
DECAY = {"weight_decay": 0.1, "exclude_from_weight_decay": "bias"}
SMALL = {"min_dim_size_to_factor": 3}
OURS = {
    "optax.lion": ("lion", DECAY),
    "optax.lion, other betas": ("lion", {"beta1": 0.5, "beta2": 0.8}),
    "optax.adafactor": ("adafactor", {}),
    "optax.adafactor, factored": ("adafactor", SMALL),
    "optax.adafactor, with momentum": (
        "adafactor",
        {**SMALL, "momentum": 0.9, "decay_exponent": 0.5, "clipping_threshold": 0.5, "epsilon": 0.01},
    ),
    "optax.adafactor, bare": (
        "adafactor",
        {**SMALL, "factored": False, "multiply_by_parameter_scale": False, "clipping_threshold": None},
    ),
    "optax.adafactor, with decay": ("adafactor", {**SMALL, **DECAY, "decay_with_rate": False}),
    "torch.optim.Adafactor": ("adafactor", {**DECAY, "min_dim_size_to_factor": 1, "relative_step": True}),
    "optax.contrib.muon, no nesterov": (
        "muon",
        {"nesterov": False, "momentum": 0.8, "ns_steps": 3, "beta1": 0.7, "beta2": 0.9},
    ),
    "torch.optim.Muon": ("muon", DECAY),
    "torch.optim.Muon, no bfloat16": ("muon", {**DECAY, "adam_rate_scale": 0.25}),
    "torch.optim.Muon, no bfloat16, match_rms_adamw": ("muon", {**DECAY, "scaling": "match_rms_adamw"}),
    "schedulefree.AdamWScheduleFree": ("schedule_free_adamw", DECAY),
    "schedulefree.AdamWScheduleFree, other options": (
        "schedule_free_adamw",
        {"beta1": 0.5, "beta2": 0.9, "epsilon": 0.1, "weight_lr_power": 1},
    ),
    "optax.contrib.schedule_free_adamw": ("schedule_free_adamw", {"learning_rate": 0.1, "weight_decay": 0.1}),
}


def joined(weights):
    return np.concatenate([np.ravel(weight) for weight in weights])


def run(function, gradients, start):
    weight, optimizer = tf.Variable(start, name="w"), function.optimizer()
    for gradient in gradients:
        optimizer.apply_gradients([(tf.constant(gradient, tf.float32), weight)])
    return weight


def shapes(function, weight):
    slots = {name: function.get_slot(weight, name) for name in function.get_slot_names()}
    return {name: slot.shape.as_list() for name, slot in slots.items() if slot is not None}


@pytest.mark.parametrize("case", OURS)
def test_trajectory(case):
    name, options = OURS[case]
    options = {"learning_rate": lambda step: tf.gather(DATA["rates"], step), **options}
    function = ipu_optim.get(name)(loss_scale=512, **options)
    gradients = [dict(zip(DATA["gradients"], each)) for each in zip(*DATA["gradients"].values())]
    weights, history = updated(function, DATA["initial"], gradients)
    ours = [joined(history[updates - 1]) for updates in DATA["after_updates"]]
    assert_allclose(ours, DATA["cases"][case], rtol=0, atol=0.03 if case == "torch.optim.Muon" else 1e-5)
    if name == "schedule_free_adamw":
        with function.averaged_weights():
            assert_allclose(joined(weights), DATA["cases"][f"{case}, averaged"][-1], rtol=0, atol=1e-5)
        assert_array_equal(joined(weights), ours[-1])


@pytest.mark.parametrize(
    ("name", "shape", "expected"),
    [
        ("adafactor", [200, 128], {"v_rows": [200], "v_columns": [128]}),
        ("adafactor", [3, 130, 2, 128], {"v_rows": [3, 130, 2], "v_columns": [3, 2, 128]}),
        ("adafactor", [200, 127], {"v": [200, 127]}),
        ("adafactor", [], {"v": []}),
        ("lion", [4, 3], {"m": [4, 3]}),
        ("muon", [4, 3], {"momentum": [4, 3]}),
        ("muon", [0, 3], {"momentum": [0, 3]}),
        ("muon", [2, 4, 3], {"m": [2, 4, 3], "v": [2, 4, 3]}),
        ("schedule_free_adamw", [4], {"average_offset": [4], "v": [4]}),
    ],
)
def test_a_float16_weight_has_these_slots_and_no_copy(name, shape, expected):
    function = ipu_optim.get(name)(0.1, master_weights=False)
    weight = run(function, [np.ones(shape)], np.ones(shape, np.float16))
    assert shapes(function, weight) == expected
    assert np.all(weight.numpy() < 1)


@pytest.mark.representatives(3)
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("narrow", [False, True])
def test_matrices_on_the_stand_in(name, narrow):
    gradients, start = np.float32(DATA["gradients"]["tall"][:4]), np.float16(DATA["initial"]["tall"])
    own = {"weight_decay": 0.1, **(SMALL if name == "adafactor" else {})}
    state = {"muon": "float16", "schedule_free_adamw": {"average_offset": "float16"}}.get(name, "float32")
    options = {"state_dtype": state, "outline_updates": True, "skip_nonfinite": True} if narrow else {}
    with stand_in.in_use():
        function, dtype = ipu_optim.get(name)(0.1, **own, **options), tf.float16 if narrow else tf.float32
        result = train(function, [gradients], "function", initial=[start], replicas=2, dtype=dtype)
    right = reference.trained(name, start, [(0.1, g) for g in gradients.reshape(2, 2, 5, 3).mean(1)], **own)
    assert_allclose(result.w, right, atol=2e-3 if narrow else 1e-5)


@pytest.mark.parametrize("state_dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("size", [1e-5, 1, 3e4])
def test_adafactor_with_rows_and_columns_that_get_no_gradient(size, state_dtype):
    """As in an embedding, most of whose rows are not looked up."""
    gradients = np.random.RandomState(0).uniform(0.5, 1, (3, 4, 5)) * size
    gradients[:, 0], gradients[:, :, 1] = 0, 0
    weight = run(ipu_optim.adafactor(0.1, state_dtype=state_dtype, **SMALL), gradients, np.ones((4, 5), "f"))
    right = reference.trained("adafactor", np.ones((4, 5)), [(0.1, g) for g in gradients], **SMALL)
    assert_allclose(weight, right, atol=2e-3 if state_dtype == "bfloat16" else 1e-6)


@pytest.mark.representatives(1)
@pytest.mark.parametrize("name", NAMES)
def test_a_group_starts_as_a_fresh_optimizer(name, mode):
    gradients, start = np.float32(DATA["gradients"]["tall"][:5]), DATA["initial"]["tall"]
    own = {"weight_decay": 0.1, **(SMALL if name == "adafactor" else {})}
    group = {"match": "w1", "optimizer": name, "start_step": 2, "learning_rate_scale": 0.5, **own}
    result = train(ipu_optim.sgd(0.2, groups=[group]), [gradients] * 2, mode, initial=[start] * 2)
    assert_allclose(result.weights[0], start - 0.2 * gradients.sum(0), atol=1e-5)
    assert_allclose(
        result.weights[1], reference.trained(name, start, [(0.1, g) for g in gradients[2:]], **own), atol=1e-5
    )


def test_only_a_schedule_free_group_is_averaged():
    groups = [
        {"match": "w1", "optimizer": "schedule_free_adamw"},
        {"match": "w2", "optimizer": "schedule_free_adamw", "start_step": 9},
    ]
    function = ipu_optim.sgd(1.0, groups=groups)
    result = train(function, [[1, 1, 1]] * 3, "function", initial=[0, 0, 5])
    with function.averaged_weights():
        assert_allclose(joined(result.variables), [-3, -2, 5], rtol=1e-4)


BETAS = [0.9, 0.2, 0.0, 0.6]


def test_schedule_free_adamw_with_a_changing_beta1():
    function = ipu_optim.schedule_free_adamw(1.0, beta1=lambda step: tf.gather(BETAS, step))
    result, z = train(function, [[1] * 4], "function"), -np.arange(1, 5)
    x = np.cumsum(z) / np.arange(1, 5)
    assert_allclose(joined(result.history), z + BETAS * (x - z), rtol=1e-4)
    with function.averaged_weights():
        assert_allclose(result.variables[0], x[-1], rtol=1e-4)


@pytest.mark.representatives(2)
@pytest.mark.parametrize(("name", "option"), [("lion", "beta1"), ("muon", "momentum"), ("adafactor", "momentum")])
def test_changing_options_equal_new_optimizers_that_take_the_state_over(name, option, tmp_path):
    gradients, start = DATA["gradients"]["wide"][:3], np.float32(DATA["initial"]["wide"])
    values, weight, path = [0.9, 0.2, 0.6], tf.Variable(start), str(tmp_path / "state")
    for step, (value, gradient) in enumerate(zip(values, gradients)):
        fixed = ipu_optim.get(name)(0.1, weight_decay=value, **{option: value})
        checkpoint = tf.train.Checkpoint(optimizer=fixed, w=weight)
        if step:
            checkpoint.read(path)
        fixed.optimizer().apply_gradients([(tf.constant(gradient), weight)])
        checkpoint.write(path)
    changing = dict.fromkeys([option, "weight_decay"], lambda step: tf.gather(values, step))
    assert_allclose(run(ipu_optim.get(name)(0.1, **changing), gradients, start), weight, atol=1e-6)


def test_a_warm_up_from_zero_leaves_the_average_finite():
    function = ipu_optim.schedule_free_adamw(1.0, warmup_steps=2)
    weight = run(function, [1, 1, 1], np.float32(0))
    with function.averaged_weights():  # z is 0, -0.5 and -1.5, at the rates 0, 0.5 and 1.
        assert_allclose(weight, np.average([0, -0.5, -1.5], weights=[0, 0.25, 1]), rtol=1e-4)


def test_the_average_is_restored_before_any_update(tmp_path):
    first, second, restored = ipu_optim.schedule_free_adamw(1.0), ipu_optim.schedule_free_adamw(1.0), tf.Variable(0.0)
    path = tf.train.Checkpoint(optimizer=first, w=run(first, [1, 1, 1], np.float32(0))).write(str(tmp_path / "state"))
    tf.train.Checkpoint(optimizer=second, w=restored).read(path)
    with second.averaged_weights():
        assert_allclose(restored, -2, rtol=1e-4)


def test_the_average_in_graph_mode():
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        weight, function = tf.Variable(0.0), ipu_optim.schedule_free_adamw(1.0)
        update = function.optimizer().minimize(1 * weight)
        session.run(tf.compat.v1.global_variables_initializer())
        for _ in range(3):
            session.run(update)
        with function.averaged_weights(session):
            assert_allclose(session.run(weight), -2, rtol=1e-4)
        assert_allclose(session.run(weight), -2.1, rtol=1e-4)
