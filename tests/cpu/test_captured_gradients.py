"""The gradients of activations, on a tape and in a pipeline."""

import numpy as np
import pytest
import tensorflow as tf

from ipu_optim import ipu
from tests.cpu.programs import Outfeed, pipelining, refused, v1
from tests.harness import SEQUENTIAL, Runner

capture = ipu.grad_util_ops.capture_upstream_gradients
backprop = ipu.eager.backprop


@pytest.mark.parametrize("wrap", [tf.function, lambda function: function])
def test_a_tape_captures_each_tensor_and_changes_no_gradient(wrap):
    def gradients(x):
        with backprop.GradientCaptureTape() as tape:
            tape.watch(x)
            both = capture({"a": 2 * x, "b": x}, tag="both")
            loss = both["a"] ** 2 + 5 * both["b"]
        return tape.gradient(loss, x), tape.captured_gradients

    assert tf.nest.map_structure(float, wrap(gradients)(tf.constant(3.0))) == (29, {"both": [12, 5]})
    assert backprop.num_gradient_collection_tapes() == 0


@pytest.mark.parametrize(
    ("tape", "error", "message"),
    [(tf.GradientTape, RuntimeError, "Enter one of them"), (backprop.GradientCaptureTape, ValueError, "its own")],
)
def test_a_capture_needs_a_context_and_a_tag_of_its_own(tape, error, message):
    x = tf.Variable(1.0)
    with tape() as recording:
        loss = capture(capture(x))
    with refused(error, message):
        recording.gradient(loss, x)
    getattr(recording, "captured_gradients", None)


class Steered(v1.train.GradientDescentOptimizer):
    """Steps by the captured gradient, in place of the weight's."""

    supports_captured_grads = True

    def apply_gradients(self, grads_and_vars, captured_grads=None):
        return super().apply_gradients([(captured_grads["y"][0], weight) for _, weight in grads_and_vars])


@pytest.mark.parametrize(
    ("options", "expected"),
    [({}, 20), ({"reduction_method": "running_mean"}, 5), ({"gradient_accumulation_for_captured_grads": False}, 8)],
)
def test_a_pipeline_hands_them_to_the_optimizer_and_the_outfeed(mode, options, expected):
    with Runner(mode) as runner:
        weight, infeed, outfeed = tf.Variable(1.0), runner.infeed(np.float32([1, 2, 3, 4])), Outfeed()

        def program():
            def optimizer_function(loss):
                return pipelining.OptimizerFunctionOutput(
                    Steered(1.0), loss, ([weight],), gradient_capture_context=context, captured_gradient_outfeed=outfeed
                )

            with backprop.GradientCaptureContext() as context:
                return pipelining.pipeline(
                    [lambda x: capture(weight * x, tag="y"), tf.square],
                    4,
                    infeed_queue=infeed,
                    optimizer_function=optimizer_function,
                    outfeed_mask=[True],
                    pipeline_schedule=SEQUENTIAL,
                    **options,
                )

        runner.compile(program, 2)()
        np.testing.assert_allclose(runner.read(outfeed.dequeue())["y"], [[expected]])
        assert runner.read(weight) == pytest.approx(1 - expected)


def test_an_outfeed_for_them_needs_a_context():
    with refused(ValueError, "Pass a gradient_capture_context"):
        pipelining.OptimizerFunctionOutput(Steered(1.0), tf.constant(1.0), captured_gradient_outfeed=Outfeed())
