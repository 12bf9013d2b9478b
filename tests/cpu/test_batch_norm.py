"""`fused_batch_norm` with float16 weights."""

import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose
from tensorflow.python.ops import gen_nn_ops

from ipu_optim.cpu._compat import batch_norm
from tests.harness import Runner


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_results_and_gradients_have_the_weights_dtype(dtype, mode, monkeypatch):
    monkeypatch.setattr(gen_nn_ops, "fused_batch_norm_v3", gen_nn_ops.fused_batch_norm_v3)  # To put it back.
    batch_norm.accept_float16_weights()
    x = np.float16(np.random.RandomState(0).randn(4, 2, 2, 3))
    with Runner(mode) as runner:
        scale, offset = (tf.Variable(np.array(each, dtype)) for each in ([1, 2, 3], [0, 1, -1]))

        def program():
            y, mean, variance = tf.compat.v1.nn.fused_batch_norm(x, scale, offset)
            return [y, mean, variance, *tf.gradients(y * x, scale)]

        y, *others = runner.compile(program, 1)()

    rows = np.float64(x).reshape(-1, 3)
    normal = (rows - rows.mean(0)) / np.sqrt(rows.var(0) + 0.001)
    assert_allclose(y.reshape(-1, 3), normal * [1, 2, 3] + [0, 1, -1], atol=5e-3)
    assert_allclose(others, [rows.mean(0), rows.var(0, ddof=1), (normal * rows).sum(0)], rtol=2e-3)
    assert [each.dtype for each in others] == [dtype] * 3
