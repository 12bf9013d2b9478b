"""The stand-in runs good hand-written optimizer functions, and refuses those that the SDK would refuse."""

import numpy as np
import pytest
import tensorflow as tf

from tests import harness
from tests.harness import Runner, train

v1 = tf.compat.v1
SGD = v1.train.GradientDescentOptimizer
ONES = [np.ones((4, 2)), np.ones((4, 2))]


def returning(sdk, optimizer):
    return lambda loss: sdk.pipelining_ops.OptimizerFunctionOutput(optimizer(), loss)


def sgd_with(computing=lambda pairs: pairs, applying=lambda pairs: pairs):
    class Changed(SGD):
        def compute_gradients(self, loss, *args, **kwargs):
            return computing(super().compute_gradients(loss))

        def apply_gradients(self, grads_and_vars, global_step=None, name=None):
            return tf.group([w.assign_sub(g) for g, w in applying(grads_and_vars)])

    return lambda: Changed(1.0)


def watched():
    return [w for w in v1.get_default_graph()._watched_variables if w.trainable]


def variable(value):
    with tf.init_scope():
        return tf.Variable(value, trainable=False)


@pytest.mark.parametrize(("method", "right"), [("sum", -10), ("mean", -2.5), ("running_mean", -2.5)])
def test_the_reductions(sdk, method, right):
    result = train(returning(sdk, lambda: SGD(1.0)), [[1, 2, 3, 4]], "graph", count=4, reduction_method=method)
    assert result.w == pytest.approx(right)


def test_replicas_diverge_unless_they_are_averaged(sdk):
    averaged = returning(sdk, lambda: sdk.optimizers.CrossReplicaOptimizer(SGD(1.0)))
    assert train(averaged, [[1, 3]], "graph", replicas=2).w == -2 and not sdk.log.replicas_diverged
    assert train(returning(sdk, lambda: SGD(1.0)), [[1, 3]], "graph", replicas=2).w == -1
    assert sdk.log.replicas_diverged


def test_under_a_strategy_a_stock_optimizer_sums_over_replicas(sdk):
    def function(loss):
        return sdk.pipelining_ops.OptimizerFunctionOutput(SGD(1.0), loss, (watched(),))

    assert train(function, [[1, 3]], "function", replicas=2).w == -4


class Annotated(SGD):
    def apply_gradients(self, grads_and_vars, global_step=None, name=None) -> tf.Operation:
        return super().apply_gradients(grads_and_vars)


class KeywordOnly(SGD):
    def apply_gradients(self, grads_and_vars, *, name=None):
        return super().apply_gradients(grads_and_vars)


@pytest.mark.parametrize("optimizer", [Annotated, KeywordOnly])
def test_a_signature_that_getargspec_cannot_read(sdk, optimizer):
    with pytest.raises(ValueError, match="keyword-only parameters or annotations"):
        train(returning(sdk, lambda: optimizer(1.0)), ONES, "graph")


def test_a_keras_optimizer(sdk):
    with pytest.raises(TypeError, match="must be a TensorFlow Optimizer"):
        sdk.pipelining_ops.OptimizerFunctionOutput(tf.keras.optimizers.SGD(), tf.constant(0.0))


def test_a_captured_tensor(sdk):
    def function(loss):
        with tf.init_scope():
            rate = tf.constant(1.0) + 1
        return sdk.pipelining_ops.OptimizerFunctionOutput(SGD(rate), loss)

    with pytest.raises(ValueError, match="not a resource"):
        train(function, ONES, "graph")


def unscale_early(pairs):
    scale = variable(2.0)
    return [(gradient / scale, weight) for gradient, weight in pairs]


def clip_early(pairs):
    return list(zip(tf.clip_by_global_norm([gradient for gradient, _ in pairs], 1.0)[0], (w for _, w in pairs)))


def count_early(pairs):
    with tf.control_dependencies([variable(0).assign_add(1)]):
        return [(tf.identity(gradient), weight) for gradient, weight in pairs]


def on_each(function):
    return lambda pairs: [(function(gradient), weight) for gradient, weight in pairs]


REFUSED = {
    "same IPU": sgd_with(computing=unscale_early),
    "accumulated by pipeline stages on the same IPU": sgd_with(computing=clip_early),
    "outside the weight update": sgd_with(computing=count_early),
    "no float64": sgd_with(applying=on_each(lambda g: tf.cast(tf.cast(g, tf.float64), tf.float32))),
    "No registered 'PyFunc'": sgd_with(applying=on_each(lambda g: tf.numpy_function(np.abs, [g], g.dtype))),
    "should have been lowered": lambda: SGD(0.5 ** variable(1.0)),
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_the_compiler_refuses(sdk, message):
    with pytest.raises(tf.errors.OpError, match=message):
        train(returning(sdk, REFUSED[message]), ONES, "graph")


def test_unscaling_early_is_allowed_on_one_ipu(sdk, monkeypatch):
    monkeypatch.setattr(harness, "configure", lambda *_, configure=harness.configure, **__: configure(1))
    function = returning(sdk, sgd_with(computing=unscale_early))
    np.testing.assert_array_equal(train(function, ONES, "graph", device_mapping=[0, 0]).history[0], -0.5)


def test_a_forward_output_in_a_variables_accumulator(sdk):
    def function(loss):
        optimizer = sgd_with(computing=lambda pairs: [*pairs, (loss, variable(0.0))])
        return sdk.pipelining_ops.OptimizerFunctionOutput(optimizer(), loss)

    with pytest.raises(tf.errors.OpError, match="only be used by backward stages"):
        train(function, ONES, "graph")


def test_a_collective_in_a_branch(sdk):
    def mean_if_positive(g):
        return tf.cond(g[0] > 0, lambda: sdk.cross_replica_ops.cross_replica_mean(g), lambda: g)

    with pytest.raises(tf.errors.OpError, match="Divergent control flow"):
        train(returning(sdk, sgd_with(applying=on_each(mean_if_positive))), ONES, "graph")


def test_an_assignment_that_does_not_hang_from_the_result_is_lost(sdk):
    def forgetful(pairs):
        pairs[0][1].assign_add([5.0, 5.0])
        return pairs[1:]

    np.testing.assert_array_equal(train(returning(sdk, sgd_with(applying=forgetful)), ONES, "graph").w, 0)


def test_a_count_that_the_schedule_cannot_run(sdk):
    with pytest.raises(tf.errors.OpError, match="multiple of 4"):
        train(returning(sdk, lambda: SGD(1.0)), ONES, "graph", count=2, pipeline_schedule=None)


def test_float16_saturates_by_default(sdk):
    function = returning(sdk, lambda: SGD(1.0))
    assert train(function, [[1e6]], "graph", dtype=tf.float16, expose_overflow=False).w == -65504
    assert np.isnan(train(function, [[1e6]], "graph", dtype=tf.float16).w)


def test_its_ops_do_not_run_on_the_host(sdk, mode):
    with Runner(mode) as runner, pytest.raises(tf.errors.OpError, match="IpuCrossReplicaSum"):
        runner.read(sdk.cross_replica_ops.cross_replica_sum(1.0))
