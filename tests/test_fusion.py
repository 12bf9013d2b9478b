"""Large weights are updated by compiled code on the host, which must change nothing but the speed."""

import numpy as np
import pytest
import tensorflow as tf

import ipu_optim
from ipu_optim import targets
from ipu_optim.step import fusion
from tests.harness import train

pytestmark = pytest.mark.skipif(not fusion.is_possible(targets.current()), reason="needs XLA on a CPU")


@pytest.mark.parametrize("name", ipu_optim.available())
def test_compiled_updates_equal_plain_ones(name, monkeypatch):
    random = np.random.RandomState(0)
    gradients, initial = [random.randn(6, 8), random.randn(6, 2)], [random.randn(8), random.randn(2)]
    gradients[0][2, 0] = np.inf
    options = {"loss_scale": {"initial": 8}, "clip_norm": 1, "clip_value": 0.4, "weight_decay": 0.1}
    mode = ("graph", "function")[len(name) % 2]

    def trained():
        return np.concatenate(
            train(ipu_optim.get(name)(0.1, **options), gradients, mode, initial=initial, replicas=2).weights
        )

    plain = trained()
    monkeypatch.setattr(fusion, "_LARGE", 8)
    np.testing.assert_allclose(trained(), plain, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("dtype", [tf.float32, tf.float16, tf.bfloat16])
def test_only_a_large_weight_is_compiled(dtype):
    weights = [tf.Variable(tf.ones(shape, dtype)) for shape in ([1024, 1024], [1024])]
    function = ipu_optim.sgdm(0.25, loss_scale=4, master_weights=True, moving_average=0.5)

    @tf.function
    def step():
        function.optimizer().minimize(lambda: sum(tf.reduce_sum(tf.cast(w, tf.float32)) for w in weights))

    step()
    assert [np.unique(np.float32(w.numpy())).tolist() for w in weights] == [[0.75], [0.75]]
    with function.averaged_weights():
        assert [np.unique(np.float32(w.numpy())).tolist() for w in weights] == [[0.875], [0.875]]
    library = step.get_concrete_function().graph.as_graph_def().library.function
    assert sum("_XlaMustCompile" in each.attr and each.attr["_XlaMustCompile"].b for each in library) == 1
