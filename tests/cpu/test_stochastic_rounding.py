"""Stochastic rounding: its odds against a search through all float16s, and Graphcore's hardware tests of its seeds."""

import contextlib

import numpy as np
import pytest
import tensorflow as tf

import ipu_optim
from ipu_optim import IpuWarning, ipu
from ipu_optim.cpu import _compat
from ipu_optim.cpu._engine.passes.library import Library
from tests.cpu.float16 import FINITE, Device, Esr, compute, hard_cases, neighbours, to_half
from tests.cpu.programs import Outfeed, pipelining, plain, v1
from tests.harness import SEQUENTIAL

pytestmark = pytest.mark.usefixtures("ipu_arithmetic")
SIZE = 4096
ONES, SMALL, TENTHS = np.ones(SIZE, np.float16), np.full(SIZE, 1e-3, np.float16), np.full(SIZE, 0.1, np.float32)


def is_stochastic(values):
    return len(np.unique(values)) == 2


@pytest.mark.parametrize("xla", [True, False])
def test_it_is_unbiased_within_its_standard_error(xla, monkeypatch):
    monkeypatch.setattr(_compat, "has_xla", lambda: xla)
    ipu.utils.reset_ipu_seed(1)
    normal = [0.1, -0.1, 1 + 2**-20, 1 - 2**-18, -2047.9, 65500]
    subnormal = [6.1e-5, 1e-6, -1.3e-7, 4e-8, -1e-9]
    values, draws = np.float32(normal + subnormal), 2**16
    rounded = np.float64(compute(to_half, np.tile(values[:, None], draws), esr=Esr.ON))
    below, above = neighbours(values)
    error = np.sqrt((np.abs(values) - below) * (above - np.abs(values)) / draws)
    assert np.all(np.abs(rounded.mean(1) - values) < 4 * error)
    ups = np.abs(rounded[:2]) == above[:2, None]
    for first, second in ((ups[0], ups[1]), (ups[0, 1:], ups[0, :-1])):
        assert abs(np.corrcoef(first, second)[0, 1]) < 4 / np.sqrt(draws)


def test_each_value_goes_to_a_neighbour_and_an_exact_one_stays():
    values = hard_cases()
    values = values[np.abs(values) <= 65504]
    rounded, (below, above) = compute(to_half, values, esr=Esr.ON), neighbours(values)
    assert np.sum(below == above) == 2 * len(FINITE)
    assert np.all((np.abs(rounded) == below) | (np.abs(rounded) == above))
    assert np.all(np.signbit(rounded) == np.signbit(values))


def test_nothing_rounds_up_beyond_the_largest():
    rounded = compute(to_half, np.repeat(np.float32([65504, 65519, 1e5]), SIZE), esr=Esr.ON)
    assert np.all(rounded == 65504)


def test_graphcores_sums_take_two_values_only_with_esr(mode):
    assert np.unique(compute(tf.add, ONES, SMALL, mode=mode)).tolist() == [np.float16(1.001)]
    assert is_stochastic(compute(tf.add, ONES, SMALL, mode=mode, esr=Esr.ON))


@pytest.mark.parametrize("esr", [Esr.OFF, Esr.ON])
def test_graphcores_scopes_override_esr(esr):
    scope = ipu.scopes.stochastic_rounding

    def program(x, y):
        sums = [x + y]
        for outer in (False, True):
            with scope(outer):
                with scope(not outer):
                    sums.append(x + y)
                sums += [x + y, tf.function(tf.add)(x, y)]
        return sums

    expected = [esr is Esr.ON, True, False, False, False, True, True]
    assert list(map(is_stochastic, compute(program, ONES, SMALL, esr=esr))) == expected


def test_a_scope_around_compile():
    with Device("graph") as device, ipu.scopes.stochastic_rounding(True):
        assert is_stochastic(device.program(to_half, TENTHS)())


def test_graphcores_seed_control(mode):
    with Device(mode) as device:
        run = device.program(to_half, TENTHS, esr=Esr.ON)

        def after(seed):
            ipu.utils.reset_ipu_seed(seed)
            return run().tobytes(), run().tobytes()

        assert run().tobytes() != run().tobytes()
        first = after(1)
        assert after(1) == first
        assert len({*first, *after(2)}) == 4


def on_two_replicas(**switches):
    """Describe the cast of an argument, of an infeed's element and of a sum, each as "nearest", "shared" or "own"."""
    with Device("function") as device:
        infeed, outfeed = device.infeed(np.tile(TENTHS, (2, 1))), Outfeed()

        def program(x):
            def body(fed):
                return outfeed.enqueue([to_half(x), to_half(fed), ipu.cross_replica_ops.cross_replica_sum(terms)])

            terms = tf.cond(tf.equal(ipu.replication_ops.replication_index(), 0), lambda: ONES, lambda: SMALL)
            return ipu.loops.repeat(1, body, [], infeed)

        device.program(program, TENTHS, ipus=2, **switches)()
        pairs = [values[0] for values in device.read(outfeed.dequeue())]
    return ["own" if np.any(a != b) else "shared" if is_stochastic(a) else "nearest" for a, b in pairs]


@pytest.mark.representatives(3)
@pytest.mark.parametrize(
    ("esr", "stable", "expected"),
    [
        (Esr.OFF, True, ["nearest", "nearest", "nearest"]),
        (Esr.ON, False, ["own", "own", "own"]),
        (Esr.ON, True, ["shared", "own", "nearest"]),
        (Esr.REPLICA_IDENTICAL_ONLY, False, ["nearest", "nearest", "nearest"]),
        (Esr.REPLICA_IDENTICAL_ONLY, True, ["shared", "nearest", "nearest"]),
    ],
)
def test_which_seed_rounds_what(esr, stable, expected):
    assert on_two_replicas(esr=esr, stable=stable) == expected


def test_graphcores_identical_seeds():
    ipu.utils.reset_ipu_seed(1, experimental_identical_replicas=True)
    assert on_two_replicas(esr=Esr.ON) == ["shared"] * 3


def train(mode, replicas=1, **switches):
    """Move weights of 1.5 by 1e-4, a tenth of their step, 64 times. Return them as the last micro-batch saw them."""
    with Device(mode) as device:
        weight = tf.Variable(np.full(SIZE, 1.5, np.float16), name="w")
        outfeed = Outfeed(ipu.ipu_outfeed_queue.IPUOutfeedMode.LAST)
        stages = [lambda: tf.cast(weight, tf.float32), lambda w: (tf.reduce_sum(w) * 2.5e-5, w)]
        optimizer = ipu.optimizers.CrossReplicaOptimizer(v1.train.GradientDescentOptimizer(1.0))
        options = {"optimizer_function": plain(optimizer), "pipeline_schedule": SEQUENTIAL, "outfeed_queue": outfeed}
        run = device.program(
            lambda: pipelining.pipeline(stages, 4, repeat_count=13, **options), ipus=2 * replicas, **switches
        )
        for _ in range(5):
            run()
        return device.read(outfeed.dequeue())[1]


@pytest.mark.representatives(1)
def test_small_updates_add_up_and_repeat(mode):
    assert np.all(train(mode) == 1.5)
    runs = []
    for _ in range(2):
        ipu.utils.reset_ipu_seed(3)
        runs.append(train(mode, esr=Esr.ON))
    np.testing.assert_array_equal(*runs)
    odds = 1e-4 * 2**10
    deviation = 2**-10 * np.sqrt(64 * odds * (1 - odds))  # It is this small only if each update draws anew.
    assert runs[0].mean(dtype=np.float64) == pytest.approx(1.5 - 64e-4, abs=4 * deviation / np.sqrt(SIZE))
    assert runs[0].std() == pytest.approx(deviation, rel=0.05)


@pytest.mark.representatives(1)
@pytest.mark.parametrize("stable", [False, True])
def test_replicas_drift_without_prng_stability_and_are_told(stable):
    told = pytest.warns(IpuWarning, match="drift apart: each rounds the update of w:0 stochastically")
    with contextlib.nullcontext() if stable else told:
        first, second = train("graph", replicas=2, esr=Esr.ON, stable=stable)
    assert first.mean() < 1.495
    assert np.mean(first != second) == 0 if stable else np.mean(first != second) > 0.8


def test_the_compiled_update_of_a_large_weight_rounds_stochastically():
    with Device("function") as device:
        weight, function = tf.Variable(np.full(2**20, 1.5, np.float16)), ipu_optim.sgd(1e-4)

        def program():
            output = function(tf.reduce_sum(tf.cast(weight, tf.float32)))
            return output.opt.minimize(output.loss, var_list=[weight])

        device.program(program, esr=Esr.ON)()
        assert weight.numpy().mean(dtype=np.float64) == pytest.approx(1.4999, abs=2e-6)


@pytest.mark.parametrize("stable", [False, True])
def test_processes_drift_without_prng_stability_and_share_a_seed_with_it(stable):
    def one_process(seed):
        """A group of one, which stands for any worker."""
        ipu.utils.reset_ipu_seed(seed)
        with Device("graph") as device:
            weight = tf.Variable(ONES, name="w")

            def program(x):
                keys = {"group_size": 1, "group_key": 1, "instance_key": 1, "ordering_token": []}
                total = tf.raw_ops.CollectiveReduceV2(input=x, merge_op="Add", final_op="Id", **keys)
                return weight.assign_add(total)

            return device.program(program, SMALL, esr=Esr.ON, stable=stable)()

    with contextlib.nullcontext() if stable else pytest.warns(IpuWarning, match="rounds the update of w:0"):
        first, second = one_process(1), one_process(2)
    assert is_stochastic(first)
    assert np.array_equal(first, second) == stable


def test_a_cpus_arithmetic_says_that_it_does_not_round_and_keeps_master_weights(monkeypatch):
    monkeypatch.setenv("IPU_OPTIM_ARITHMETIC", "cpu")
    with Device("function") as device:
        weight, function = tf.Variable(np.float16(1.5)), ipu_optim.sgd(1e-4)

        def body():
            output = function(tf.cast(weight, tf.float32))
            return output.opt.minimize(output.loss, var_list=[weight])

        with pytest.warns(IpuWarning, match="IPU_OPTIM_ARITHMETIC=cpu rounds float16 to nearest"):
            device.program(lambda: ipu.loops.repeat(1000, body), esr=Esr.ON)()
        assert weight.numpy() == np.float16(1.4)


def test_large_values_round_without_bias_in_a_loop():
    """They have a kernel of their own, and each iteration must draw anew."""
    ipu.utils.reset_ipu_seed(1)
    start, odds = np.full(2**16, 1.5, np.float16), float(np.float16(1e-4)) * 2**10
    steps = (
        np.float64(compute(lambda w: ipu.loops.repeat(50, lambda w: w + 1e-4, [w]), start, esr=Esr.ON)) - 1.5
    ) * 2**10
    assert steps.mean() == pytest.approx(50 * odds, abs=0.04)
    assert steps.var() == pytest.approx(50 * odds * (1 - odds), rel=0.03)


@pytest.mark.representatives(1)
@pytest.mark.parametrize("esr", [Esr.ON, Esr.OFF])
def test_small_values_need_no_compiler_and_replicas_that_agree_no_copies(esr, monkeypatch):
    """Either would make a program with many shapes slow to start."""
    bound = []
    monkeypatch.setattr(Library, "define", lambda *args, define=Library.define: (bound.append(args[0]), define(*args)))
    train("function", replicas=2, esr=esr, stable=True)
    ops = {node.op for library in bound for node in library.nodes()}
    assert "TensorListStack" in ops and "XlaLaunch" not in ops  # Only the loop over replicas keeps lists.
