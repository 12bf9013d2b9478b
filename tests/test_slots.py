"""Slots of any shape."""

import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose

import ipu_optim
from ipu_optim import ConfigError, Slot
from tests import registered
from tests.harness import train
from tests.sdk import stand_in

factory = registered.factory


@pytest.fixture
def by_rows(scratch_registry):
    """Adagrad with one sum for each row of a matrix, and one for each element of anything else."""

    @ipu_optim.register("by_rows")
    def by_rows(learning_rate):
        def update(w, rows, elements, t):
            if rows is None:
                elements = total = elements + tf.square(w.gradient)
            else:
                rows = rows + tf.reduce_mean(tf.square(w.gradient), 1)
                total = rows[:, None]
            return w.value - learning_rate / t * w.gradient / tf.sqrt(total), rows, elements, t + 1

        slots = {
            "rows": Slot(0.25, lambda shape: shape[:1] if len(shape) == 2 else None),
            "elements": Slot(0.25, lambda shape: None if len(shape) == 2 else shape),
            "t": Slot(1, lambda shape: (), dtype="float32"),
        }
        return ipu_optim.UpdateRule("ByRows", update, slots, squares=("rows", "elements"))

    return by_rows


MATRIX, VECTOR = np.random.RandomState(0).randn(3, 2, 4), np.random.RandomState(1).randn(3, 4)


def check(function, mode):
    result, t = train(function, [MATRIX, VECTOR], mode), np.arange(1, 4)
    rows = np.sqrt(0.25 + np.cumsum(np.mean(MATRIX**2, 2, keepdims=True), 0))
    assert_allclose(result.weights[0], -np.sum(MATRIX / rows / t[:, None, None], 0), atol=3e-3)
    assert_allclose(
        result.weights[1], -np.sum(VECTOR / np.sqrt(0.25 + np.cumsum(VECTOR**2, 0)) / t[:, None], 0), atol=3e-3
    )
    return result.variables


@pytest.mark.representatives(1)
@pytest.mark.parametrize("options", [{}, {"state_dtype": "float16", "outline_updates": True, "loss_scale": "dynamic"}])
def test_factored_state(by_rows, options, mode):
    function = by_rows(1, **options)
    matrix, vector = check(function, mode)
    slots = [function.get_slot(matrix, name) for name in ("rows", "t")]
    assert [(s.shape, s.dtype.name) for s in slots] == [([2], options.get("state_dtype", "float32")), ([], "float32")]
    assert function.get_slot(matrix, "elements") is function.get_slot(vector, "rows") is None


def test_factored_state_on_the_stand_in(by_rows):
    with stand_in.in_use():
        check(by_rows(1, skip_nonfinite=True), "function")


def test_factored_state_is_restored(by_rows, tmp_path):
    def step(function, weight, gradient):
        function.optimizer().apply_gradients([(tf.constant(gradient, tf.float32), weight)])

    runs = [(by_rows(1), tf.Variable(tf.zeros([2, 4]))) for _ in range(2)]
    step(*runs[0], MATRIX[0])
    first, second = (tf.train.Checkpoint(optimizer=function, w=weight) for function, weight in runs)
    second.read(first.write(str(tmp_path / "state")))
    step(*runs[0], MATRIX[1]), step(*runs[1], MATRIX[1])
    assert_allclose(runs[1][1], runs[0][1])


@pytest.mark.parametrize(("arguments", "key"), [({"shape": (3,)}, "Slot.shape"), ({"dtype": "int8"}, "Slot.dtype")])
def test_a_bad_slot(arguments, key):
    with pytest.raises(ConfigError, match=key) as caught:
        Slot(**arguments)
    assert caught.value.key == key


def test_a_mistyped_slot_is_refused_even_before_there_is_state(factory):
    function, weight, frozen = factory(0.1), tf.Variable(tf.ones([200, 200]), name="w"), tf.Variable(0.0)
    with pytest.raises(ValueError, match="has no slot 'Adam_1'") as caught:
        function.get_slot(weight, "Adam_1")
    with pytest.raises(TypeError, match="slots"):
        function.get_slot("w", "m")
    function.optimizer().apply_gradients([(weight * 1, weight)])
    for name, slot in function.slots().get("w", {}).items():
        assert name in str(caught.value)
        assert (function.get_slot(weight, name) is slot, function.get_slot(frozen, name)) == (True, None)
    assert sorted(function.slots().get("w", {})) == function.get_slot_names()
    assert function.get_slot(weight, "master") is None
