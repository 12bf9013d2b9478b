"""The compile check: what an IPU would not compile is refused, and nothing else."""

import json
import re
import warnings

import numpy as np
import pytest
import tensorflow as tf

import ipu_optim
from ipu_optim import IpuWarning, ipu
from ipu_optim.device import ops
from tests import shared
from tests.cpu.programs import pipelining, plain, run_pipeline, scaled, v1
from tests.harness import Runner, configure

errors, layers = tf.errors, tf.keras.layers
INVALID, UNIMPLEMENTED, PRECONDITION = (
    errors.InvalidArgumentError,
    errors.UnimplementedError,
    errors.FailedPreconditionError,
)


def trace(function):
    """Build a program of `x`, a float32 matrix, and `n`, an int32 scalar. Both are only known as it runs."""

    def program():
        x = tf.random.normal([4, 6])
        return function(x, tf.cast(x[0, 0], tf.int32))

    with ipu.scopes.ipu_scope("/device:IPU:0"):
        tf.function(lambda: ipu.ipu_compiler.compile(program), autograph=False).get_concrete_function()


def differentiated(function):
    return lambda x, n: tf.gradients([tf.square(y) for y in tf.nest.flatten(function(x, n))], x)


def looped(x, limit, **options):
    return tf.while_loop(
        lambda i, _: i < limit, lambda i, y: (i + 1, tf.tanh(y[:, :, None])[..., 0]), [0, x], **options
    )[1]


def ranged(x, limit):
    @tf.function  # A new one each time, since it is traced otherwise for XLA.
    def loop(x):
        for i in tf.range(limit):
            x = tf.tanh(x) * tf.reduce_sum(x[i])
        return x

    return loop(x)


@tf.function
def zeros(size):
    return tf.zeros([size])


@tf.function
def with_a_mask(x):
    return x + 1, tf.boolean_mask(x, x > 0)


def in_a_loop(body):
    return tf.while_loop(lambda i, _: i < 3, lambda i, total: (i + 1, total + tf.reduce_sum(body(i))), [0, 0.0])[1]


def growing(x, n):
    return tf.TensorArray(tf.float32, 0, dynamic_size=True).write(n, x).stack()


def unused(x, n):
    tf.unique(tf.cast(x[0], tf.float64))
    return x


def asserted(x, n):
    with tf.control_dependencies([tf.debugging.assert_positive(x, "positive"), tf.Assert(n > 0, ["n is", x])]):
        return tf.identity(x)


def printed(x, n):
    tf.print(x)
    return x


OF_SHAPES = {
    # Each is held against stock XLA too, whose kernels for these ops an IPU shares.
    "size from data": (lambda x, n: tf.zeros([n]), "Fill.*'dims' must be known.*sequence_mask"),
    "axis from data": (lambda x, n: tf.concat([x, x], n), "ConcatV2.*'axis'"),
    "size through a call": (lambda x, n: zeros(n), "Fill"),
    "size from a loop's counter": (lambda x, n: in_a_loop(lambda i: tf.ones([i])), "Fill"),
    "size through a branch": (lambda x, n: tf.cond(n > 0, lambda: tf.reduce_sum(tf.ones([n])), lambda: 0.0), "Fill"),
    "array of a size from data": (lambda x, n: tf.TensorArray(tf.float32, n).write(0, x).stack(), "'num_elements'"),
    "growing array": (growing, "dynamic_size"),
    "step with a position from data": (lambda x, n: x[n::2], "step other than 1"),
    "gradient of a loop with no bound": (differentiated(lambda x, n: looped(x, 3)), "maximum_iterations"),
    "gradient of a loop with a bound from data": (
        differentiated(lambda x, n: looped(x, 3, maximum_iterations=n)),
        "maximum_iterations",
    ),
    "gradient of a range from data": (differentiated(ranged), "maximum_iterations"),
    "size from a shape": (lambda x, n: tf.zeros(tf.shape(tf.cond(n > 0, lambda: x, lambda: -x)) * 2), None),
    "constant through a call": (lambda x, n: zeros(tf.constant(2) + 1), None),
    "constant into a loop": (lambda x, n: (lambda k: in_a_loop(lambda i: tf.ones([k])))(tf.size(x) + 1), None),
    "position from data": (differentiated(lambda x, n: [x[n], x[1:3, n], tf.slice(x, [n, 0], [2, 2])]), None),
    "loop that ends on data": (lambda x, n: looped(x, n), None),
    "gradient of a bounded loop": (differentiated(lambda x, n: looped(x, n, maximum_iterations=3)), None),
    "gradient of a constant range": (differentiated(lambda x, n: ranged(x, 3)), None),
    "gradient of a scan": (differentiated(lambda x, n: tf.scan(lambda a, b: a * b, x)), None),
    "gradient of a branch": (
        differentiated(lambda x, n: tf.cond(n > 0, lambda: tf.reduce_prod(x, 0), lambda: tf.reduce_max(x, 0))),
        None,
    ),
    "assertions": (asserted, None),
    "constants that fold": (lambda x, n: x + tf.cast(tf.boolean_mask(np.arange(7.0), np.arange(7) > 0), x.dtype), None),
    "repeats that fold": (lambda x, n: tf.repeat(x, [1, 2, 0, 1], 0), None),
}
OF_THE_IPU = {
    "boolean_mask": (lambda x, n: x[x > 0], r"Where of bool.*tf\.where\(mask, x, 0\)"),
    "unique": (lambda x, n: tf.unique(x[0]).y, "Unique of float32"),
    "callback": (lambda x, n: tf.py_function(abs, [x], tf.float32), "EagerPyFunc.*dataset"),
    "print with no user": (printed, "PrintV2.*print_tensor"),
    "strings": (lambda x, n: tf.strings.length(tf.strings.as_string(n)), "AsString.*ids"),
    "sorted segments": (lambda x, n: tf.math.segment_sum(x, [0, 0, 1, 1]), "unsorted_segment_sum"),
    "fft": (lambda x, n: tf.abs(tf.signal.rfft(x)), "RFFT"),
    "float64": (lambda x, n: n / 2, "RealDiv of float64.*float32"),
    "bfloat16": (lambda x, n: tf.cast(tf.cast(x, tf.bfloat16) * 2, tf.float32), "Mul of bfloat16"),
    "uint8 slice": (lambda x, n: tf.cast(x, tf.uint8)[1:], "StridedSlice of uint8"),
    "stateless int64": (lambda x, n: tf.random.stateless_uniform([2], [n, 1], 0, 9, tf.int64), "no int64 as dtype"),
    "only the gradient": (
        differentiated(lambda x, n: tf.image.resize(x[None, ..., None], [8, 12], "nearest")),
        "ResizeNearestNeighborGrad.*tf.repeat",
    ),
    "unused ops": (unused, None),
    "used result of a call": (lambda x, n: with_a_mask(x)[1], "Where"),
    "unused result of a call": (lambda x, n: with_a_mask(x)[0], None),
    "size from the replica": (lambda x, n: tf.zeros([ipu.replication_ops.replication_index()]), "Fill"),
    "uint8 cast": (lambda x, n: tf.cast(tf.reshape(tf.cast(x, tf.uint8), [-1]), tf.float32), None),
    "own kernels": (lambda x, n: [tf.argmax(x), tf.sort(x), tf.random.truncated_normal([2], dtype=tf.float16)], None),
    "float bounds from data": (lambda x, n: tf.random.uniform([2], 0.0, x[0, 0]), None),
    "print_tensor": (lambda x, n: [x, ipu.internal_ops.print_tensor(x)], None),
    "gradient of repeat": (differentiated(lambda x, n: ipu.loops.repeat(3, tf.tanh, [x])), None),
}
PROGRAMS = {**OF_SHAPES, **OF_THE_IPU}


@pytest.mark.parametrize("name", PROGRAMS)
def test_programs(name):
    function, message = PROGRAMS[name]
    if message is None:
        trace(function)
    else:
        with pytest.raises(INVALID, match=message):
            trace(function)


@pytest.mark.slow
@pytest.mark.skipif(not tf.__version__.startswith("2.6."), reason="It needs the XLA that the SDK is built on.")
@pytest.mark.parametrize("name", OF_SHAPES)
def test_stock_xla_agrees_on_shapes(name):
    function, message = OF_SHAPES[name]

    @tf.function(jit_compile=True, autograph=False)
    def program():
        x = tf.random.normal([4, 6])
        return function(x, tf.cast(x[0, 0], tf.int32))

    if message is None:
        assert program.experimental_get_compiler_ir()(stage="hlo")
    else:
        with pytest.raises(ValueError, match=r"constant|fixed tensor list|TensorListResize|Strides"):
            program.experimental_get_compiler_ir()(stage="hlo")


def test_what_the_backend_cannot_lower():
    with pytest.raises(UNIMPLEMENTED, match="bounds of random integers"):
        trace(lambda x, n: tf.random.uniform([2], 0, n, tf.int32))
    generator = tf.random.Generator.from_seed(0)
    with pytest.raises(INVALID, match=r"no tf\.random\.Generator"):
        trace(lambda x, n: generator.normal([2]))


@pytest.mark.parametrize(
    "function, message",
    [
        (lambda x, n: x[:n], "StridedSlice.*size of its result"),
        (lambda x, n: tf.slice(x, [n, 0], [-1, 2]), "Slice.*size of its result"),
        (lambda x, n: tf.range(tf.minimum(n, 4)), "Range.*size of its result"),
        (lambda x, n: tf.linalg.svd(x)[0], "does not test"),
    ],
)
def test_what_the_source_leaves_open_is_a_warning(function, message):
    with pytest.warns(IpuWarning, match=message):
        trace(function)


@pytest.mark.skipif(not hasattr(tf.raw_ops, "StatelessShuffle"), reason="It needs an op that TensorFlow 2.6 lacks.")
def test_a_newer_op_is_a_warning():
    with pytest.warns(IpuWarning, match="StatelessShuffle.*2.6 does not have"):
        trace(lambda x, n: tf.random.experimental.stateless_shuffle(x, [1, 2]))


def masking(x):
    return tf.reduce_sum(tf.boolean_mask(x[None], x[None] > 0))


def widening(x):
    return tf.cast(tf.square(tf.cast(x, tf.float64)), tf.float32)


def line_in(function):
    return re.escape(f"{__file__}:{function.__code__.co_firstlineno + 1} ")


def test_all_problems_are_reported_with_their_stage_and_line(mode):
    class Printing(v1.train.GradientDescentOptimizer):
        def apply_gradients(self, pairs):
            return tf.group(super().apply_gradients(pairs), tf.print(pairs[0][0]))

    options = {"optimizer_function": plain(Printing(1.0)), "pipeline_schedule": None, "count": 3}
    with pytest.raises(INVALID) as raised:
        run_pipeline(mode, lambda w: [lambda x: widening(w * x), masking], **options)
    for expected in (
        "for 4 reasons",
        f"Square of float64 in stage 0 at {line_in(widening)}",
        f"Where of bool in stage 1 at {line_in(masking)}",
        "PrintV2 of string in the weight update",
        "gradient_accumulation_count is 3",
        "IPU_OPTIM_COMPILE_CHECK=off",
    ):
        assert re.search(expected, raised.value.message), raised.value.message


def test_the_line_is_the_users_under_autograph():
    with Runner("function") as runner, pytest.raises(INVALID, match=line_in(masking)):
        runner.compile(lambda: masking(tf.random.normal([])), 1)()

    def stages(w):
        return [abs, lambda x: tf.unique(x[None]).y]  # It is converted with `stages`, and runs after that has returned.

    with pytest.raises(INVALID, match=line_in(stages)):
        run_pipeline("function", stages, count=2)


def test_it_can_be_turned_off(monkeypatch):
    monkeypatch.setenv("IPU_OPTIM_COMPILE_CHECK", "off")
    options = {"replicated_weight_sharding": True, "offload_weights": False, "count": 2}
    assert run_pipeline("function", lambda w: [lambda x: widening(w * x), masking], **options).tolist() == [0, 1]
    monkeypatch.setenv("IPU_OPTIM_COMPILE_CHECK", "of")
    with pytest.raises(ipu_optim.ConfigError, match="Did you mean 'off'"):
        trace(lambda x, n: x)


def test_a_plan_lists_the_problems():
    options = {"optimizer_function": plain(), "replicated_weight_sharding": True, "offload_weights": False}
    made = ipu_optim.plan(lambda: run_pipeline("function", lambda w: [lambda x: widening(w * x), masking], **options))
    assert len(made.problems) == 3 and made.stages[0].parameters == 1
    for problem, expected in zip(made.problems, ("float64 in stage 0", "Where of bool in stage 1", "offload_weights")):
        assert problem.startswith("An IPU would refuse this") and expected in problem


def test_arguments_fix_shapes_but_do_not_fold(mode):
    with Runner(mode) as runner:
        compile = ipu.ipu_compiler.compile
        assert runner.compile(lambda: tf.ones([tf.constant(2)]), 1)().tolist() == [1, 1]
        with ipu.scopes.ipu_scope("/device:IPU:0"):
            assert runner.read(compile(lambda n: tf.ones([n]), [np.int32(2)]))[0].tolist() == [1, 1]
    with Runner(mode) as runner, ipu.scopes.ipu_scope("/device:IPU:0"), pytest.raises(INVALID, match="Unique"):
        runner.read(compile(lambda x: tf.unique(x).y, [np.int32([1, 1])]))


def test_a_variable_fixes_no_shape_in_a_pipeline():
    with pytest.raises(INVALID, match=r"Fill of int32 in stage 0.*from a variable"):
        run_pipeline("function", lambda w: [lambda x: x * tf.reduce_sum(tf.ones([tf.cast(w, tf.int32)])), abs])


def test_datasets_and_initial_values_are_free():
    dataset = tf.data.Dataset.from_tensor_slices(["a", "bcd"]).map(
        lambda s: tf.cast(tf.strings.length(s) / 2, tf.float32)
    )
    made = []

    def first(x):
        made[:] = made or [tf.Variable(lambda: tf.cast(tf.random.uniform([], 2, 2, tf.float64), tf.float32))]
        return made[0] * x

    assert run_pipeline("function", lambda _: [first, abs], dataset, count=2).tolist() == [1, 3]


def test_a_session_drops_an_effect_that_nothing_asks_for():
    def asked_for():
        with tf.control_dependencies([tf.print("")]):
            return tf.constant(1.0) + 1

    with Runner("graph") as runner:
        assert runner.compile(lambda: printed(tf.constant(""), 0) is None or tf.constant(1), 1)() == 1
    with Runner("graph") as runner, pytest.raises(INVALID, match="PrintV2"):
        runner.compile(asked_for, 1)()


def test_a_loop_on_the_host_is_free():
    configure(1)
    assert ipu.loops.repeat(2, widening, [tf.constant(2.0)]).numpy() == 16


@pytest.mark.parametrize("second, message", [(0, "second time in one block"), (1, "second infeed")])
def test_one_infeed_is_read_once(second, message):
    with Runner("function") as runner:
        feeds = [iter(tf.data.Dataset.from_tensors(1.0).repeat()) for _ in range(2)]
        read = tf.function(lambda feed: next(feed))
        with pytest.raises(PRECONDITION, match=message):
            runner.compile(lambda: in_a_loop(lambda _: read(feeds[0]) + read(feeds[second])), 1)()
        assert (
            runner.compile(lambda: in_a_loop(lambda _: read(feeds[0])) + in_a_loop(lambda _: read(feeds[0])), 1)() == 6
        )


def test_an_infeed_serves_one_number_of_replicas():
    with Runner("function") as runner:
        infeed = runner.infeed(np.ones(64, np.float32))
        on_one_ipu = runner.compile(lambda: ipu.loops.repeat(1, tf.add, [0.0], infeed), 2)
        on_two = tf.function(lambda: pipelining.pipeline([abs, lambda _: None], 2, infeed_queue=infeed) and None)
        assert on_one_ipu() == 1
        with pytest.raises(PRECONDITION, match="another number of replicas"):
            runner.strategy.run(on_two)
        infeed.initializer  # noqa: B018
        runner.strategy.run(on_two)


def test_gradients_pass_through_a_stage_once(mode):
    class Twice(v1.train.GradientDescentOptimizer):
        def compute_gradients(self, loss, weights):
            return [(tf.gradients(loss, w)[0] + tf.gradients(loss**2, w)[0], w) for w in weights]

    with pytest.raises(PRECONDITION, match=r"in stage 0, backward.*second time"):
        run_pipeline(mode, scaled, optimizer_function=plain(Twice(1.0)))


def test_keras_models_are_checked():
    configure(1)
    with ipu.ipu_strategy.IPUStrategy().scope():
        model = tf.keras.Sequential([layers.Dense(1), layers.Lambda(lambda x: widening(x), output_shape=(1,))])
        model.compile("sgd", "mse")
        with pytest.raises(INVALID, match=line_in(widening)):
            model.fit(np.ones([4, 2], "f"), np.ones([4, 1], "f"), batch_size=2, verbose=0)


STOCK_LAYERS = {
    "normalized": lambda: [layers.Conv1D(2, 2), layers.BatchNormalization(), layers.LayerNormalization()],
    "random": lambda: [layers.Dropout(0.1), layers.GaussianNoise(0.1), layers.SpatialDropout1D(0.1)],
    "pooled": lambda: [layers.MaxPooling1D(), layers.UpSampling1D(), layers.GlobalAveragePooling1D()],
    "lstm": lambda: [layers.Masking(), layers.LSTM(2)],
    "rnn": lambda: [layers.SimpleRNN(2, return_sequences=True), layers.TimeDistributed(layers.Dense(1))],
}


@pytest.mark.representatives(3)
@pytest.mark.parametrize("name", STOCK_LAYERS)
def test_stock_layers_pass(name):
    model = tf.keras.Sequential(STOCK_LAYERS[name]())
    model.build([1, 4, 6])
    trace(differentiated(lambda x, n: model(x[None], training=True)))


def on_demand(ipus=2, remote=False):
    config = ipu.config.IPUConfig()
    config.auto_select_ipus, config.device_connection.type = ipus, ipu.config.DeviceConnectionType.ON_DEMAND
    config.device_connection.enable_remote_buffers = remote
    config.configure_ipu_system()


@pytest.mark.parametrize(
    "options, optimizer, error",
    [
        ({"offload_weight_update_variables": True}, "momentum", PRECONDITION),
        ({"offload_weight_update_variables": True}, "sgd", None),  # It has no state.
        ({"offload_gradient_accumulation_buffers": True}, "sgd", PRECONDITION),
        ({"offload_activations": True}, "sgd", PRECONDITION),
        ({"replicated_weight_sharding": True}, "sgd", PRECONDITION),
        ({"batch_serialization_iterations": 2, "offload_weights": False}, "sgd", None),
        ({"batch_serialization_iterations": 2, "offload_weights": False, "remote": True}, "sgd", UNIMPLEMENTED),
        ({"offload_weights": True, "offload_weight_update_variables": True, "remote": True}, "momentum", None),
    ],
)
def test_offloading_needs_remote_memory(monkeypatch, mode, options, optimizer, error):
    options = dict(options)
    remote = options.pop("remote", False)
    monkeypatch.setattr("tests.harness.configure", lambda ipus: on_demand(ipus, remote))
    options["ipus"] = 1 if "batch_serialization_iterations" in options else 2
    options["optimizer_function"] = plain(v1.train.MomentumOptimizer(1.0, 0.9) if optimizer == "momentum" else None)
    if error:
        with pytest.raises(error, match=r"remote|offload"):
            run_pipeline(mode, scaled, **options)
    else:
        assert run_pipeline(mode, scaled, **options)[0][0] == 0


def test_a_device_that_has_run_shows_its_remote_memory():
    def program():
        pipelining.pipeline([lambda: tf.constant(1.0), lambda _: None], 2, offload_activations=True)

    on_demand()
    strategy = ipu.ipu_strategy.IPUStrategy()
    with pytest.raises(PRECONDITION, match="enable_remote_buffers"):
        strategy.run(tf.function(program))
    strategy.run(tf.function(lambda: tf.constant(1.0) + 1))
    strategy.run(tf.function(program))


@pytest.mark.parametrize("replicas", [1, 2])
def test_int64_has_32_bits(mode, replicas):
    with Runner(mode) as runner:
        total = tf.Variable(2**31 - 2, dtype=tf.int64)

        def program():
            three = tf.cast(tf.random.uniform([], 3, 4, tf.int32), tf.int64)
            return [three * 5, three * 2**30, total.assign_add(three), tf.minimum(three, tf.int64.max)]

        run = runner.compile(program, replicas)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            assert list(run()) == [15, -(2**30), -(2**31) + 1, -1]
        assert sum("keeps 32 bits" in str(each.message) for each in caught) == 1


def test_an_int64_argument_is_cut_and_its_warning_can_be_an_error():
    configure(1)
    run, same = ipu.ipu_strategy.IPUStrategy().run, tf.function(lambda x: x)
    assert run(same, [tf.constant(-5, tf.int64)]) == -5
    with pytest.raises(IpuWarning, match=f"argument of the program has the int64 value {2**32 + 7}.*becomes 7"):
        run(same, [tf.constant(2**32 + 7, tf.int64)])


@shared.needs_shared
def test_the_table_is_that_of_the_sdk():
    derived = json.loads((shared.SHARED / "supported_ops.json").read_text())
    public = {name: op for name, op in derived["ops"].items() if not name.startswith("_")}
    assert {name for name, kernel in ops.kernels().items() if kernel} == set(public)
    for name, op in public.items():
        dtypes = {key: set(names) for key, names in op.get("types", {}).items()}
        assert ops.kernels()[name] == (dtypes, tuple(op.get("constant_inputs", ())))
    assert all(ops.kernels()[name] is None for name in derived["in_stock_2_6_but_not_on_the_ipu"])


@pytest.mark.skipif(not tf.__version__.startswith("2.6."), reason="It needs the ops of the SDK's TensorFlow.")
def test_no_op_of_the_sdks_tensorflow_is_taken_for_a_newer_one():
    known = [name for name in vars(tf.raw_ops) if name[0].isupper() and not re.search("TPU|^Risc", name)]
    objections = {name: ops.op_objection(name) for name in known}
    assert len(known) > 1000 and not [name for name, each in objections.items() if each and "2.6" in each.reason]
