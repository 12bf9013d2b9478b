"""Keras layers outside `fit`: in a pipeline, under `optimizer()` and in the trainer."""

import copy
import gc
import weakref

import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose, assert_array_equal

from ipu_optim import UpdateRule, adamw, ipu, register, sgd
from ipu_optim._compat import unwrap
from ipu_optim._compat.keras import keras
from ipu_optim.training import Task, train
from tests.harness import SEQUENTIAL, Runner
from tests.keras_optimizer.networks import keras_3, policy
from tests.shared import python

X = np.ones((4, 1, 1), np.float32)


def doubling(name, **options):
    layer = keras.layers.Dense(
        1, use_bias=False, kernel_initializer=keras.initializers.Constant(2), name=name, **options
    )
    layer.build((1, 1))
    return layer


def after_an_update(front_end, make, **options):
    """The loss is the product of two weights, so both gradients are 2, and a weight that trains ends at 1.5."""
    function = sgd(0.25, **options)
    with Runner("graph" if front_end == "graph" else "function") as runner:
        first, second = make()

        def last_stage(h):
            return tf.reduce_sum(second(h))

        def minimize():
            function.optimizer().minimize(lambda: last_stage(first(X[0])))

        if front_end in ("graph", "function"):
            queues = {"infeed_queue": runner.infeed(X), "outfeed_queue": ipu.ipu_outfeed_queue.IPUOutfeedQueue()}
            arguments = {"pipeline_schedule": SEQUENTIAL, **queues, **function.pipeline_kwargs}
            runner.compile(lambda: ipu.pipelining_ops.pipeline([first, last_stage], 1, **arguments), 2)()
        else:
            runner.compile(minimize, 1)()
        return [value.item() for value in runner.read([tf.convert_to_tensor(x.kernel) for x in (first, second)])]


@pytest.fixture(params=["graph", "function", "minimize"])
def front_end(request):
    return request.param


def frozen_later():
    first, second = doubling("first"), doubling("second")
    first.trainable = False
    return first, second


@pytest.mark.parametrize("make", [frozen_later, lambda: (doubling("first", trainable=False), doubling("second"))])
@pytest.mark.parametrize("var_list", [None, "kernel"])
def test_a_frozen_layer_stays_as_it_is(front_end, make, var_list):
    assert after_an_update(front_end, make, var_list=var_list) == [2, 1.5]


def test_a_frozen_layer_trains_if_it_is_listed(front_end):
    layers = []

    def make():
        layers.extend(frozen_later())
        return layers

    assert after_an_update(front_end, make, var_list=lambda: [layer.kernel for layer in layers]) == [1.5, 1.5]


@pytest.mark.parametrize(("dtype", "master_weights"), [("float32", False), ("float16", False), ("float16", True)])
def test_a_constraint_is_applied_once(front_end, dtype, master_weights):
    class Halve(keras.constraints.Constraint):
        def __call__(self, weight):
            return weight / 2

    with policy(dtype):
        weights = after_an_update(
            front_end,
            lambda: (doubling("first", kernel_constraint=Halve()), doubling("second")),
            master_weights=master_weights,
        )
    assert weights == [0.75, 1.5]


@pytest.mark.parametrize("name", ["float32", "mixed_float16"])
def test_a_model_can_be_frozen_and_thawed_between_steps(name):
    with policy(name):
        inner = keras.Sequential([keras.Input([1]), doubling("inner")])
        head = doubling("head")
    optimizer, seen = sgd(0.25).optimizer(), []
    for inner.trainable in False, True:
        optimizer.minimize(lambda: tf.reduce_sum(head(inner(X[0]))))
        seen.append([layer.get_weights()[0].item() for layer in (inner, head)])
    assert_allclose(seen, [[2, 1.5], [1.625, 1]])


def test_a_model_that_is_all_frozen_is_refused():
    layer = doubling("only", trainable=False)
    with pytest.raises(ValueError, match="no trainable variable"):
        sgd(1.0).optimizer().minimize(lambda: tf.reduce_sum(layer(X[0])))


def test_looking_for_a_layer_does_not_keep_it_alive():
    layer = doubling("only")
    sgd(1.0).optimizer().minimize(lambda layer=layer: tf.reduce_sum(layer(X[0])))
    alive = weakref.ref(layer)
    del layer
    gc.collect()
    assert alive() is None


def test_the_trainer_neither_counts_nor_trains_a_frozen_layer(tmp_path, capsys):
    def task():
        first, second = frozen_later()
        return Task([lambda x: first(x), lambda h: second(h)], X[:, 0], 1)

    config = {"optimizer": "sgd", "learning_rate": 0.25, "task": task, "trainer": {"train_steps": 1}}
    weights = train(config, run_dir=tmp_path).weights
    assert_array_equal(list(weights.values()), [[[2]], [[1.5]]])
    assert "1 parameter" in capsys.readouterr().out


@pytest.mark.parametrize("collects", [False, True])
def test_layers_that_are_made_inside_a_stage(collects):
    kernels = []

    def made(x, frozen=False, **options):
        layer = keras.layers.Dense(1, use_bias=False, **options)
        layer.build((1, 1))
        layer.trainable = not frozen
        kernels.append(unwrap(layer.kernel))
        return layer(x)

    def first(x):
        constrained = made(x, kernel_initializer="zeros", kernel_constraint=keras.constraints.NonNeg())
        return constrained + made(x, frozen=True, kernel_initializer="ones") + made(x, kernel_initializer="zeros")

    def last(h):
        gc.collect() if collects else None
        return tf.reduce_sum(h)

    with Runner("graph") as runner:
        queues = {"infeed_queue": runner.infeed(X), "outfeed_queue": ipu.ipu_outfeed_queue.IPUOutfeedQueue()}
        arguments = {"pipeline_schedule": SEQUENTIAL, **queues, **sgd(1.0).pipeline_kwargs}
        runner.compile(lambda: ipu.pipelining_ops.pipeline([first, last], 1, **arguments), 2)()
        assert [value.item() for value in runner.read(kernels[:3])] == [0, 1, -1]


def test_a_frozen_layer_stays_after_gc_freeze(front_end):
    def make():
        layers = frozen_later()
        gc.freeze()
        return layers

    try:
        assert after_an_update(front_end, make) == [2, 1.5]
    finally:
        gc.unfreeze()


def test_a_frozen_layer_of_tensorflows_own_keras_stays():
    core = pytest.importorskip("tensorflow.python.keras.layers.core")
    layers = [core.Dense(1, use_bias=False, kernel_initializer="ones") for _ in range(2)]
    for layer in layers:
        layer.build((1, 1))
    layers[0].trainable = False
    sgd(1.0).optimizer().minimize(lambda: tf.reduce_sum(layers[0].kernel * layers[1].kernel))
    assert [layer.kernel.numpy().item() for layer in layers] == [1, 0]


@pytest.mark.processes
def test_layers_that_were_hidden_before_the_import_need_a_var_list():
    script = """if True:
        import gc, tensorflow as tf
        layer = tf.keras.layers.Dense(1, use_bias=False, kernel_initializer="ones")
        layer.build((1, 1))
        gc.freeze()
        import ipu_optim
        for var_list in None, "kernel", [layer.kernel]:
            try:
                ipu_optim.sgd(1, var_list=var_list).optimizer().minimize(lambda: tf.reduce_sum(layer(tf.ones((1, 1)))))
            except ipu_optim.ConfigError as error:
                print("var_list" in str(error), end=" ")
            print(layer.kernel.numpy().item(), end=" ")
    """
    assert python("-c", script).stdout.split()[-5:] == ["True", "1.0", "True", "1.0", "0.0"]


@pytest.mark.processes
def test_gc_freeze_after_the_watch_began_is_not_refused():
    script = """if True:
        import gc, tensorflow as tf, ipu_optim
        tf.keras.layers.Dense(1)
        function, weight = ipu_optim.sgd(1), tf.Variable(0.0)
        function.pipeline_kwargs
        gc.freeze()
        function.optimizer().minimize(lambda: weight * 1)
        print(weight.numpy())
    """
    assert python("-c", script).stdout.split()[-1] == "-1.0"


@keras_3
def test_a_copied_variable_can_be_frozen():
    frozen, other = copy.deepcopy(keras.Variable(0.0)), tf.Variable(0.0)
    frozen.trainable = False
    sgd(1.0).optimizer().minimize(lambda: frozen + other)
    assert (frozen.numpy(), other.numpy()) == (0, -1)


class Block(keras.layers.Layer):
    """Its layers are built as it runs, so TensorFlow's name for both kernels is `block/kernel` under Keras 3."""

    def __init__(self):
        super().__init__(name="block")
        self.parts = [keras.layers.Dense(1, use_bias=False, kernel_initializer="ones", name=name) for name in "ab"]

    def call(self, x):
        return self.parts[1](self.parts[0](x))


def nested():
    block = Block()
    block(tf.ones((1, 1)))
    return block.parts


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"var_list": "^block/b/kernel$"}, [1, 0.75]),
        ({"groups": [{"match": "block/a/", "learning_rate_scale": 2}]}, [0.5, 0.75]),
        ({"weight_decay": 1, "exclude_from_weight_decay": ["/a/"]}, [0.75, 0.5]),
    ],
)
def test_patterns_see_the_names_of_nested_layers(front_end, options, expected):
    assert after_an_update(front_end, nested, **options) == expected


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_fit_excludes_a_nested_layer_from_decay(dtype):
    with policy(dtype):
        model = keras.Sequential([keras.Input([1]), Block()])
    function = adamw(0.25, weight_decay=1, exclude_from_weight_decay=["/a/"], master_weights=True)
    model.compile(function.keras_optimizer(), lambda _, prediction: 0 * prediction)
    model.train_on_batch(X[0], X[0])
    assert [weight.item() for weight in model.get_weights()] == [1, 0.75]


def test_a_rule_sees_the_names_of_nested_layers_that_are_gone(scratch_registry):
    seen = set()

    def update(weight):
        seen.add(weight.name)
        return (weight.value,)

    factory = register("naming")(lambda learning_rate: UpdateRule("Naming", update))
    kernels = [unwrap(layer.kernel) for layer in nested()]
    gc.collect()
    factory(1.0).optimizer().minimize(lambda: tf.reduce_sum(kernels[0] * kernels[1]))
    assert seen == {"block/a/kernel", "block/b/kernel"}


@keras_3
def test_state_in_a_graph_keeps_the_names_that_a_saver_has_stored():
    with tf.Graph().as_default():
        kernel, function = unwrap(nested()[0].kernel), sgd(1.0, moving_average=0.5)
        function.optimizer().minimize(tf.reduce_sum(kernel), var_list=[kernel])
        assert function.get_slot(kernel, "average").op.name == f"{kernel.op.name}/average"


@keras_3
def test_a_variable_that_keras_only_wraps_keeps_its_name():
    weight = tf.Variable(1.0, name="mine")
    wrapper = keras.Variable(weight)
    sgd(1.0, var_list="^mine$").optimizer().minimize(lambda: wrapper * 1)
    assert weight.numpy() == 0
