"""With a CPU's arithmetic, computing float16 in float32 changes results only by rounding."""

import numpy as np
import pytest
import tensorflow as tf

import ipu_optim
from benchmarks.sections import float16
from benchmarks.timing import Effort
from ipu_optim import ipu
from ipu_optim.cpu._engine import functions
from ipu_optim.cpu._engine.passes.library import Library
from tests.cpu.float16 import Device, compute, half, hard_cases, to_half
from tests.cpu.programs import pipelining, v1

RANDOM = np.random.RandomState(0)
X, Y = (RANDOM.uniform(0.5, 2, (4, 4)).astype(np.float16) for _ in range(2))


@pytest.fixture(autouse=True)
def cpu_arithmetic(monkeypatch):
    monkeypatch.setenv("IPU_OPTIM_ARITHMETIC", "cpu")


@pytest.mark.parametrize("size", [1000, 60000, None])
def test_each_result_is_rounded_as_numpy_rounds(size):
    values = np.concatenate([np.float32([65520, -1e30, np.inf, np.nan]), RANDOM.permutation(hard_cases())])[:size]
    with np.errstate(over="ignore"):
        expected = values.astype(np.float16).astype(np.float32)
    np.testing.assert_array_equal(compute(lambda x: tf.cast(to_half(x), tf.float32), values), expected)


def test_results_in_between_are_rounded_too(mode):
    lost, infinite = compute(lambda x, y: ((x + 1) - x, (y * y) / y), half(4096), half(300), mode=mode)
    assert (lost, infinite) == (0, np.inf)


def recurrent(x, y):
    result = tf.scan(lambda state, row: tf.tanh(state * row), x * y)
    return result, tf.gradients(tf.cond(x[0, 0] > 0, lambda: result * result, lambda: result), x)[0]


def convolution(x, y):
    image = tf.nn.max_pool2d(tf.nn.conv2d(x[None, :, :, None], y[:2, :2, None, None], 1, "SAME"), 2, 1, "SAME")
    normal = v1.nn.fused_batch_norm(image, [1.0], [0.0])[0]
    return normal, *tf.gradients(image, [x, y])


@pytest.mark.representatives(3)
@pytest.mark.parametrize(
    "function",
    [
        recurrent,
        convolution,
        lambda x, y: (tf.einsum("ij,kj->ik", x, y), tf.nn.top_k(x + y, 2).values, tf.nn.softmax(x)),
        lambda x, y: (tf.bitcast(x * y, tf.int16), tf.random.stateless_uniform([4], [1, 2], dtype=tf.float16) * 2),
        lambda x, y: (tf.numpy_function(lambda z: z + z.itemsize, [x * y], tf.float16) * x, x),
        lambda x, y: (tf.function(lambda z: z * z, jit_compile=True)(x * y) + y, tf.constant(half(0.1))),
    ],
)
@pytest.mark.usefixtures("no_compile_check")
def test_a_program_gives_what_tensorflow_gives(function):
    expected = tf.function(function, autograph=False)(X, Y)
    for ours, theirs in zip(compute(function, X, Y), expected):
        assert ours.dtype == theirs.numpy().dtype
        np.testing.assert_allclose(ours, theirs, rtol=0 if ours.dtype == np.int16 else 1e-2, atol=1e-2)


@pytest.mark.parametrize(
    "optimizer",
    [
        lambda: v1.train.GradientDescentOptimizer(0.25),
        lambda: v1.train.MomentumOptimizer(0.25, 0.5),
        lambda: v1.train.MomentumOptimizer(0.25, 0.5, use_nesterov=True),
        lambda: v1.train.AdamOptimizer(0.25, 0.5, 0.75, epsilon=0.25),
        lambda: v1.train.RMSPropOptimizer(0.25, 0.5, 0.5, epsilon=0.25),
        lambda: v1.train.AdagradOptimizer(0.25),
    ],
)
def test_a_stock_optimizer_takes_its_own_steps(optimizer):
    with Device("graph") as device:
        ours, theirs = tf.Variable(X), tf.Variable(np.float32(X))
        host = optimizer().apply_gradients([(tf.constant(np.float32(Y)), theirs)])
        run = device.program(lambda g: optimizer().apply_gradients([(g, ours)]), Y)
        for _ in range(3):
            run()
            device.read(host)
        np.testing.assert_allclose(device.read(ours), device.read(theirs), atol=4e-3)


@pytest.mark.parametrize(
    ("op", "arguments"),
    [
        ("ResourceApplyKerasMomentum", {"momentum": 0.5, "use_nesterov": False}),
        ("ResourceApplyKerasMomentum", {"momentum": 0.5, "use_nesterov": True}),
        ("ResourceApplyAdagradV2", {"epsilon": 0.25}),
    ],
)
def test_so_do_the_ops_of_keras_2(op, arguments):
    def apply(weight, slot, gradient):
        typed = {
            k: x if isinstance(x, bool) else tf.cast(x, weight.dtype) for k, x in {"lr": 0.25, **arguments}.items()
        }
        return getattr(tf.raw_ops, op)(var=weight.handle, accum=slot.handle, grad=gradient, **typed)

    with Device("graph") as device:
        ours, theirs = [tf.Variable(X), tf.Variable(Y)], [tf.Variable(np.float32(x)) for x in (X, Y)]
        device.program(lambda g: apply(*ours, g), Y)()
        device.read(apply(*theirs, np.float32(Y)))
        np.testing.assert_allclose(device.read(ours), device.read(theirs), atol=4e-3)


@pytest.mark.parametrize("arithmetic", ["cpu", "ipu"])
def test_a_rounded_scalar_times_thousands_of_rounded_values(arithmetic, monkeypatch):
    """On TensorFlow 2.6 both are rounded with tiny factors, which must not meet."""
    monkeypatch.setenv("IPU_OPTIM_ARITHMETIC", arithmetic)
    with Device("function") as device:
        weight, m, v = (tf.Variable(np.zeros(2**14, np.float16)) for _ in range(3))
        scalars = dict.fromkeys(("beta1_power", "beta2_power", "lr", "beta2", "epsilon"), np.float16(0.5))

        def adam(gradient, beta1):
            return tf.raw_ops.ResourceApplyAdam(
                var=weight.handle, m=m.handle, v=v.handle, grad=gradient, beta1=beta1, **scalars
            )

        device.program(adam, np.full(2**14, 2, np.float16), np.float16(0.75))()
        assert np.all(m.numpy() == 0.5)


def test_a_loop_sees_the_weights_that_it_changes(mode):
    with Device(mode) as device:
        fixed, changed = tf.Variable(half(2)), tf.Variable(half(1))

        def program():
            def body(total):
                return total + changed * fixed, changed.assign_add(half(1)).op

            total = ipu.loops.repeat(3, body, [half(0)])
            return ipu.loops.repeat(2, lambda x: x + changed, [total])

        assert device.program(program)() == (1 + 2 + 3) * 2 + 4 + 4


def bound_pipeline(dtype):
    """Return the functions that a pipeline runs, and its innermost loop's share of them."""
    with Device("graph") as device:
        weight = tf.Variable(np.ones((4, 4), dtype))
        stages = [lambda x: tf.matmul(x, weight), lambda x: tf.reduce_sum(tf.cast(x, tf.float32))]
        options = {**ipu_optim.sgd(0.1, gradient_accumulation_count=4).pipeline_kwargs, "outfeed_mask": [True]}
        device.program(lambda x: pipelining.pipeline(stages, inputs=[x], **options), X.astype(dtype), ipus=2)
        graph = v1.get_default_graph()
        (call,) = [op for op in graph.get_operations() if op.type == "StatefulPartitionedCall"]
        library = Library.read(graph, call.get_attr("f").name)
        loops = [node.attr["body"].func.name for node in library.nodes() if node.op in functions.LOOPS]
        bodies = [list(Library.read(graph, name).nodes()) for name in loops]
        return library, min((nodes for nodes in bodies if any(node.op == "MatMul" for node in nodes)), key=len)


def test_a_micro_batch_multiplies_in_float32_and_reads_no_weight():
    _, nodes = bound_pipeline(np.float16)
    assert {node.attr["T"].type for node in nodes if node.op == "MatMul"} == {tf.float32.as_datatype_enum}
    assert not [node for node in nodes if node.op == "ReadVariableOp"]


@pytest.mark.parametrize("arithmetic", ["cpu", "ipu"])
def test_a_program_with_no_float16_runs_as_it_was_traced(arithmetic, monkeypatch):
    monkeypatch.setenv("IPU_OPTIM_ARITHMETIC", arithmetic)
    assert not [name for name in bound_pipeline(np.float32)[0].functions if "rewritten" in name]
    assert [name for name in bound_pipeline(np.float16)[0].functions if "rewritten" in name]


def test_the_benchmark_runs():
    (table,) = float16.run(Effort(rounds=2, peers=False, smoke=True))
    assert [len(row["samples_ms"]) for row in table.rows] == [2, 2]
