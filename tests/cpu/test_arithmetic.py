"""Saturation, NaN on overflow and traps. The numbers marked so are those of Graphcore's hardware tests."""

import textwrap

import numpy as np
import pytest
import tensorflow as tf

from ipu_optim import ConfigError, IpuWarning, ipu
from ipu_optim.cpu._engine import tally
from tests.cpu.float16 import Device, compute, half, to_half
from tests.cpu.programs import Outfeed, pipelining, plain, refused, v1
from tests.harness import SEQUENTIAL
from tests.shared import python

pytestmark = pytest.mark.usefixtures("ipu_arithmetic")
BIG, ZERO, NAN = half(10000), half(0), half(np.nan)
TRAPS = {"inv": True, "div0": True, "oflo": True}


def test_graphcores_numbers_with_every_switch_off(mode):
    product, quotient, integer = compute(
        lambda x, zero, nan: (x * x, x / zero, tf.cast(nan, tf.int32)), BIG, ZERO, NAN, mode=mode
    )
    assert (product, integer) == (65504, -(2**31))
    assert np.isnan(quotient)


def test_graphcores_overflow_is_nan_with_nanoo(mode):
    np.testing.assert_array_equal(compute(tf.square, half(10000, 100), mode=mode, nanoo=True), [np.nan, 10000])


def test_graphcores_mean_of_large_values_passes_every_trap():
    assert compute(tf.reduce_mean, np.full(10000, 32752, np.float16), **TRAPS) == 32752


@pytest.mark.parametrize(("method", "expected"), [("SUM", 524032), ("MEAN", 65504), ("RUNNING_MEAN", 65504)])
def test_graphcores_float32_accumulator_holds_eight_largest_gradients(method, expected):
    assert accumulated([65504] * 8, method, tf.float32) == pytest.approx(expected, rel=1e-6)


def accumulated(gradients, method, dtype, **switches):
    class Recorder(v1.train.GradientDescentOptimizer):
        def apply_gradients(self, grads_and_vars, global_step=None, name=None):
            return tf.group(total.assign(tf.cast(grads_and_vars[0][0], tf.float32)))

    with Device("function") as device:
        weight, total, infeed = tf.Variable(np.float16(1)), tf.Variable(0.0), device.infeed(half(*gradients))
        wrapper = ipu.optimizers.GradientAccumulationOptimizerV2(
            Recorder(1), len(gradients), dtype=dtype, reduction_method=method
        )

        def body(x):
            return wrapper.apply_gradients([(tf.gradients(weight * x, weight)[0], weight)])

        device.program(lambda: ipu.loops.repeat(len(gradients), body, [], infeed), **switches)()
        return total.numpy()


@pytest.mark.parametrize(("method", "expected"), [("SUM", 65504), ("RUNNING_MEAN", 60000)])
def test_a_float16_accumulator_saturates_only_if_it_sums(method, expected):
    assert accumulated([60000] * 8, method, None) == expected


def test_a_value_that_is_flushed_keeps_its_sign():
    assert np.signbit(compute(to_half, np.float32([-1e-30, -0.0, 0.0, 1e-30]))).tolist() == [True, True, False, False]


@pytest.mark.parametrize(("nanoo", "beyond"), [(False, 65504), (True, np.nan)])
def test_the_edge_of_the_range(nanoo, beyond):
    values = np.float32([65519.99, 65520, -3e38, np.inf, -np.inf, np.nan])
    expected = [65504, beyond, -beyond, np.inf, -np.inf, np.nan]
    np.testing.assert_array_equal(compute(to_half, values, nanoo=nanoo), expected)
    np.testing.assert_array_equal(compute(tf.exp, half(12, 100), nanoo=nanoo), [beyond, beyond])


def test_float32_overflows_to_infinity():
    assert compute(lambda x, y: (x * x, y * y), np.float32([1e30]), BIG) == (np.inf, 65504)


def test_a_cast_of_a_cast_is_one_cast():
    def there_and_back(x):
        return tf.cast(to_half(x), tf.float32), tf.cast(to_half(x) + to_half(0 * x), tf.float32)

    assert compute(there_and_back, np.float32([1e6])) == (1e6, 65504)


def test_it_reaches_into_branches_loops_and_compiled_functions(mode):
    square = tf.function(lambda x: x * x, jit_compile=True)

    def program(x):
        branch = tf.cond(x[0] > 0, lambda: x * x, lambda: x)
        return branch, ipu.loops.repeat(3, lambda y: y + y, [x]), tf.function(lambda y: square(y))(x)

    assert np.ravel(compute(program, BIG, mode=mode)).tolist() == [65504] * 3


UPDATES = {
    "assign_add": lambda w, g: w.assign_add(-g).op,
    "scatter_sub": lambda w, g: w.scatter_sub(tf.IndexedSlices(g, [0])).op,
    "sgd": lambda w, g: v1.train.GradientDescentOptimizer(1.0).apply_gradients([(g, w)]),
    "momentum": lambda w, g: v1.train.MomentumOptimizer(1.0, 0.9).apply_gradients([(g, w)]),
    "sparse momentum": lambda w, g: v1.train.MomentumOptimizer(1.0, 0.9).apply_gradients(
        [(tf.IndexedSlices(g, tf.constant([0])), w)]
    ),
    "proximal": lambda w, g: tf.raw_ops.ResourceApplyProximalGradientDescent(
        var=w.handle, alpha=np.float16(1), l1=ZERO[0], l2=ZERO[0], delta=g
    ),
}


@pytest.mark.representatives(3)
@pytest.mark.parametrize("update", UPDATES)
@pytest.mark.usefixtures("no_compile_check")
def test_an_update_inside_a_variable_saturates(update):
    with Device("graph") as device:
        weight = tf.Variable(half(-60000))
        device.program(lambda g: UPDATES[update](weight, g), BIG)()
        assert device.read(weight) == -65504


def test_a_sum_over_replicas_saturates_and_their_mean_does_not():
    ops = ipu.cross_replica_ops
    assert compute(lambda x: (ops.cross_replica_sum(x), ops.cross_replica_mean(x)), half(6e4), ipus=2) == (65504, 6e4)


RAISING = {
    "overflow": (lambda x, zero, nan: tf.multiply(x, x, name="culprit"), "oflo"),
    "float32 overflow": (lambda x, zero, nan: tf.exp(tf.cast(x, tf.float32), name="culprit"), "oflo"),
    "division": (lambda x, zero, nan: tf.realdiv(x, zero, name="culprit"), "div0"),
    "zero by zero": (lambda x, zero, nan: tf.realdiv(zero, zero, name="culprit"), "inv"),
    "cast of NaN": (lambda x, zero, nan: tf.cast(nan, tf.int32, name="culprit"), "inv"),
    "comparison": (lambda x, zero, nan: tf.less(nan, x, name="culprit"), "inv"),
}


@pytest.mark.parametrize("case", RAISING)
def test_each_trap_stops_at_its_own_exception_and_names_the_op(case):
    function, switch = RAISING[case]
    with refused(tf.errors.InternalError, "Tiles in excepted state: the op culprit ("):
        compute(function, BIG, ZERO, NAN, **{switch: True})
    compute(function, BIG, ZERO, NAN, **{**TRAPS, switch: False})


@pytest.mark.parametrize("switches", [{"nanoo": True, "inv": True}, {"set_all": True}])
def test_overflow_under_nanoo_is_invalid_too(switches):
    with refused(tf.errors.InternalError, "(Square)"):
        compute(tf.square, BIG, mode="graph", **switches)


def test_an_infinite_mask_and_unused_ops_pass_the_traps():
    def program(x, mask):
        x * x
        return tf.nn.softmax(x + mask)

    assert compute(program, half(1000, 1000), half(0, -np.inf), **TRAPS).tolist() == [1, 0]


def lossy_pipeline(device, **switches):
    """Stage 1 flushes half of its values, and the gradient of stage 0 overflows."""
    weight, infeed, outfeed = tf.Variable(half(1e-3, 1e-7)), device.infeed(np.full((8, 2), 1, np.float16)), Outfeed()
    stages = [
        lambda x: tf.multiply(weight * x, np.float16(1000), name="grow"),
        lambda x: tf.reduce_sum(tf.cast(x, tf.float32)) * 100 + 0 * tf.cast(tf.square(x, name="shrink")[0], tf.float32),
    ]
    options = {"optimizer_function": plain(), "pipeline_schedule": SEQUENTIAL, "outfeed_queue": outfeed}
    run = device.program(lambda: pipelining.pipeline(stages, 4, infeed_queue=infeed, **options), **switches)
    return run, weight


def test_a_trap_names_the_stage_and_spares_the_weights(mode):
    with Device(mode) as device:
        run, weight = lossy_pipeline(device, ipus=2, oflo=True)
        with refused(tf.errors.InternalError, "(Mul, in stage 0, backward) overflowed"):
            run()
        assert device.read(weight)[0] == np.float16(1e-3)


@pytest.mark.representatives(1)
@pytest.mark.filterwarnings("ignore:The 2 replicas will drift")
def test_counts_cover_all_micro_batches_and_replicas(mode):
    with tally.collecting() as counts, Device(mode) as device:
        lossy_pipeline(device, ipus=4)[0]()
    lost = {(site.place, site.op): values.tolist() for site, values in counts.items() if values[:2].any()}
    assert lost == {
        ("stage 0, backward", "Mul"): [16, 0, 16],
        ("stage 1", "Square"): [0, 8, 16],
        ("the accumulators", "Cast"): [12, 0, 16],
        **({("the weight update", "CrossReplicaSum"): [4, 0, 4]} if mode == "function" else {}),  # The strategy's.
    }


PROGRAM = """
    import tensorflow as tf
    from tensorflow.python import ipu

    ipu.config.IPUConfig().configure_ipu_system()
    values = tf.constant([1e4, 1e-4, 1e-4, 1], tf.float16)
    result = ipu.ipu_strategy.IPUStrategy().run(tf.function(lambda x: tf.square(x, name="mine")), [values])
"""


@pytest.mark.processes
def test_run_ends_with_a_table(tmp_path):
    (tmp_path / "a.py").write_text(textwrap.dedent(PROGRAM) + "print(float(result[0]))\nraise SystemExit(0)")
    done = python("-m", "ipu_optim", "run", "--lost-values", "a.py", cwd=tmp_path)
    assert done.stdout == "65504.0\n"
    assert done.stderr.splitlines()[-1].split() == ["-", "mine", "(Square)", "1", "(25%)", "2", "(50%)"]


@pytest.mark.processes
def test_the_pytest_flag(tmp_path, monkeypatch):
    monkeypatch.setenv("IPU_OPTIM_ARITHMETIC", "cpu")
    (tmp_path / "test_a.py").write_text(textwrap.dedent(PROGRAM) + "def test_it(): assert result[0] == 65504")
    assert "1 passed" in python("-m", "pytest", "--ipu-arithmetic", cwd=tmp_path).stdout


def test_the_variable_is_read_whenever_a_program_is_traced(monkeypatch):
    with Device("function") as device:
        run = device.program(tf.square, BIG)
        assert run() == 65504
        monkeypatch.setenv("IPU_OPTIM_ARITHMETIC", "cpu")
        assert run() == np.inf
        monkeypatch.setenv("IPU_OPTIM_ARITHMETIC", "ipus")
        with refused(ConfigError, "IPU_OPTIM_ARITHMETIC is 'ipus': choose one of cpu, ipu. Did you mean 'ipu'?"):
            run()


def test_arithmetic_outside_a_program_is_reported():
    with tf.Graph().as_default():
        with ipu.scopes.ipu_scope("/device:IPU:0"):
            weight = v1.get_variable("w", [2], tf.float16)
        with pytest.warns(IpuWarning, match="bare is computed under"), ipu.scopes.ipu_scope("/device:IPU:0"):
            tf.square(weight, name="bare")
