"""Schedules and warm-ups against Keras and plain formulas, on the host and on the device."""

import itertools
import math
from fractions import Fraction

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

import ipu_optim
from ipu_optim import ConfigError, schema, sgd
from ipu_optim.factory import spec_of
from ipu_optim.spec import rate
from ipu_optim.spec.schedules import HOST, SCHEDULES, RunLength, Warmup, parse_schedule
from ipu_optim.spec.schedules.parsing import needs_total_steps
from tests.harness import train

keras = tf.keras.optimizers.schedules
STEPS = [0, 1, 2, 9, 10, 11, 19, 20, 21, 29, 30, 31, 59, 60, 61, 99, 100, 101, 1000]
DECAY = {"initial": 0.5, "decay_steps": 30}
RESTARTS = keras.CosineDecayRestarts
CASES = {
    "constant": ({"schedule": "constant", "value": 0.5}, lambda s: 0.5),
    "stepwise": (
        {"schedule": "stepwise", "boundaries": [10, 30], "values": [1, 0.1, 0.5]},
        keras.PiecewiseConstantDecay([10, 30], [1.0, 0.1, 0.5]),
    ),
    "exponential": ({"schedule": "exponential", **DECAY, "decay_rate": 0.5}, keras.ExponentialDecay(0.5, 30, 0.5)),
    "staircase": (
        {"schedule": "exponential", **DECAY, "decay_rate": 0.5, "staircase": True},
        keras.ExponentialDecay(0.5, 30, 0.5, staircase=True),
    ),
    "polynomial": (
        {"schedule": "polynomial", **DECAY, "final": 0.1, "power": 0.5},
        keras.PolynomialDecay(0.5, 30, 0.1, 0.5),
    ),
    "cycle": ({"schedule": "polynomial", **DECAY, "cycle": True}, keras.PolynomialDecay(0.5, 30, 0.0, cycle=True)),
    "cosine": ({"schedule": "cosine", **DECAY, "final": 0.05}, keras.CosineDecay(0.5, 30, alpha=0.1)),
    "restarts": (
        {"schedule": "cosine_restarts", "initial": 0.5, "period": 10, "final": 0.05, "peak_decay": 0.5},
        RESTARTS(0.5, 10, t_mul=1.0, m_mul=0.5, alpha=0.1),
    ),
    "growing restarts": (
        {"schedule": "cosine_restarts", "initial": 0.5, "period": 7, "period_growth": 1.5},
        RESTARTS(0.5, 7, t_mul=1.5),
    ),
    "inverse_time": ({"schedule": "inverse_time", **DECAY, "decay_rate": 2}, keras.InverseTimeDecay(0.5, 30, 2.0)),
    "stepped inverse_time": (
        {"schedule": "inverse_time", **DECAY, "decay_rate": 2, "staircase": True},
        keras.InverseTimeDecay(0.5, 30, 2.0, staircase=True),
    ),
    "inverse_sqrt": (
        {"schedule": "inverse_sqrt", "initial": 2, "hold_steps": 10},
        lambda s: 2 * min(1, math.sqrt(10 / max(s, 1))),
    ),
    "power": ({"schedule": "power", "initial": 2, "power": -0.3}, lambda s: 2 * max(s, 1) ** -0.3),
    "inverse_linear": (
        {"schedule": "inverse_linear", **DECAY, "final": 0.1},
        lambda s: 1 / np.interp(s, [0, 30], [2, 10]),
    ),
    "interpolated": (
        {"schedule": "interpolated", "boundaries": [10, 20, 60], "values": [0.1, 1, 0]},
        lambda s: np.interp(s, [10, 20, 60], [0.1, 1, 0]),
    ),
    "half cosines": (
        {"schedule": "interpolated", "boundaries": [0, 30, 60], "values": [1, 0, 1], "shape": "cosine"},
        lambda s: (1 + math.cos(math.pi * min(s, 60) / 30)) / 2,
    ),
}


def on_device(function, steps):
    return [float(rate.on_device(spec_of(function).options, tf.constant(step))) for step in steps]


def assert_rates(function, expected, steps=STEPS):
    wanted = [float(expected(step)) for step in steps]
    np.testing.assert_allclose([function.learning_rate_at(step) for step in steps], wanted, rtol=1e-5, atol=1e-7)
    np.testing.assert_allclose(on_device(function, steps), wanted, rtol=1e-5, atol=1e-7)


def test_every_schedule_has_a_case():
    assert {config["schedule"] for config, _ in CASES.values()} == set(SCHEDULES)


@pytest.mark.representatives(5)
@pytest.mark.parametrize("name", CASES)
def test_alone_and_with_the_options_of_every_schedule(name):
    config, expected = CASES[name]
    assert_rates(sgd(config), expected)
    bounded = sgd({**config, "offset": 10, "minimum": 0.2, "maximum": 0.45})
    assert_rates(bounded, lambda s: np.clip(expected(max(s - 10, 0)), 0.2, 0.45))
    cooled = sgd({**config, "offset": 10, "before_offset": 7, "cooldown_start": 10, "cooldown_steps": 40})
    assert_rates(cooled, lambda s: 7 if s <= 10 else expected(s - 10) * np.interp(s, [20, 60], [1, 0]))


def test_extrapolating_before_the_offset():
    config, expected = CASES["staircase"]
    assert_rates(sgd({**config, "offset": 60, "before_offset": "extrapolate"}), lambda s: expected(s - 60))


@pytest.mark.parametrize("source", ["schedule", "function"])
def test_warm_ups(source):
    config, f = CASES["cosine"]
    base = config if source == "schedule" else f
    assert_rates(sgd(base, warmup_steps=20), lambda s: 0.5 * s / 20 if s < 20 else f(s - 20))
    assert_rates(sgd(base, warmup={"steps": 20, "mode": "join"}), lambda s: f(20) * s / 20 if s < 20 else f(s))
    assert_rates(sgd(base, warmup={"steps": 20, "mode": "multiply"}), lambda s: f(s) * min(s / 20, 1))
    curved = {"steps": 20, "initial": 0.1, "power": 2, "target": 0.9, "min_step": 2}
    assert_rates(sgd(base, warmup=curved), lambda s: 0.1 + 0.8 * (max(s, 2) / 20) ** 2 if s <= 20 else f(s - 20))
    assert_rates(sgd(base, warmup={"steps": 20, "minimum": 0.1}), lambda s: max(s / 40, 0.1) if s < 20 else f(s - 20))
    scaling = {"steps": 20, "mode": "multiply", "initial_share": 1 / 21}
    assert_rates(sgd(base, warmup=scaling), lambda s: f(s) * min((s + 1) / 21, 1))
    assert_rates(sgd(base, warmup={"steps": 0}), f)


@pytest.mark.parametrize("name", ["stepwise", "polynomial", "cosine", "inverse_linear", "interpolated"])
def test_the_last_value_is_held(name):
    config, expected = CASES[name]
    assert_rates(sgd(config, warmup_steps=5), lambda s: expected(60), [65, 66, 10**6, 2**31 - 1])


def test_a_staircase_drops_at_exactly_its_step_in_a_long_run():
    function = sgd(
        {"schedule": "exponential", "initial": 1, "decay_rate": 0.5, "decay_steps": 3_000_001, "staircase": True}
    )
    steps = [k * 3_000_001 + d for k in range(1, 6) for d in (-1, 0)]
    assert_rates(function, lambda s: 0.5 ** (s // 3_000_001), steps)
    compiled = tf.function(lambda step: rate.on_device(spec_of(function).options, step), jit_compile=True)
    assert [float(compiled(tf.constant(step))) for step in steps] == pytest.approx(on_device(function, steps))


@pytest.mark.representatives(2)
@pytest.mark.parametrize(("period", "growth"), [(1000, 1), (1, 2), (10, 3), (100, 1.1), (3, 1.01), (3_000_001, 1)])
def test_a_restart_comes_at_exactly_its_step(period, growth):
    function = sgd({"schedule": "cosine_restarts", "initial": 1, "period": period, "period_growth": growth})
    ends = itertools.accumulate(period * Fraction(str(growth)) ** i for i in range(1, 300))
    steps = [math.ceil(period + end) for end in ends if period + end < 2**24]
    for rates in (lambda some: on_device(function, some), lambda some: list(map(function.learning_rate_at, some))):
        assert max(rates([step - 1 for step in steps])) < 0.5 < min(rates(steps))


@pytest.mark.parametrize("ramp", [None, {"steps": 20}, {"fraction": 0.2}, {"steps": 20, "mode": "join"}])
@pytest.mark.parametrize("cooldown", [{"cooldown_steps": 30}, {"cooldown_epochs": 3}, {"cooldown_fraction": 0.3}])
def test_a_cooldown_counts_back_from_the_end(ramp, cooldown):
    config = {"schedule": "constant", "value": 2, "offset": 5, **cooldown}
    function = sgd(config, warmup=ramp, total_steps=100, num_examples=100, batch_size=10)
    assert_rates(function, lambda s: np.interp(s, [0, 20, 70, 100], [0 if ramp else 2, 2, 2, 0]), [*STEPS, 70, 71])
    assert ipu_optim.from_config(function.to_config()) == function


@pytest.mark.parametrize("name", CASES)
def test_the_host_takes_many_steps_at_once(name):
    schedule = parse_schedule(CASES[name][0], RunLength(None, None, None), None)
    one_by_one = [schedule.rate(HOST, np.float64(step)) for step in STEPS]
    np.testing.assert_allclose(schedule.rate(HOST, np.float64(STEPS)), one_by_one)


def test_a_share_of_the_run_takes_the_trainers_length(tmp_path):
    path = tmp_path / "run.yaml"
    path.write_text("optimizer: sgd\nlearning_rate: 1\nwarmup: {fraction: 0.1}\ntrainer: {train_steps: 200}\n")
    assert ipu_optim.from_config(path).learning_rate_at(5) == 0.25


def test_an_interval_holds_the_rate():
    cosine, ramp = {"schedule": "cosine", **DECAY, "offset": 3}, {"steps": 20, "mode": "multiply"}
    smooth = sgd(cosine).learning_rate_at
    assert_rates(sgd({**cosine, "interval": 7}), lambda s: smooth(s // 7 * 7), range(40))
    smooth = sgd(cosine, warmup=ramp).learning_rate_at
    both = sgd({**cosine, "interval": 7}, warmup={**ramp, "interval_epochs": 1}, num_examples=70, batch_size=10)
    assert_rates(both, lambda s: smooth(s // 7 * 7), range(40))


def test_a_warm_up_as_a_fraction_of_the_run():
    cosine = {"schedule": "cosine", "initial": 1}
    for total, steps in [(1000, 60), (110, 7), (5, 1)]:
        in_steps = sgd(cosine, warmup={"steps": steps}, total_steps=total)
        assert sgd(cosine, warmup={"fraction": 0.06}, total_steps=total) == in_steps


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"learning_rate": 1, "warmup": {"steps": 5}}, False),
        ({"learning_rate": 1, "warmup": {"fraction": 0.1}}, True),
        ({"learning_rate": {"schedule": "cosine", **DECAY}}, False),
        ({"learning_rate": {"schedule": "cosine", **DECAY, "cooldown_steps": 5, "cooldown_start": 0}}, False),
        ({"learning_rate": {"schedule": "cosine", **DECAY, "cooldown_fraction": 0.1, "cooldown_start": 0}}, True),
        ({"learning_rate": {"schedule": "constant", "value": 1, "cooldown_steps": 5}}, True),
        ({"groups": [{"weight_decay": {"schedule": "cosine", "initial": 1}}]}, True),
    ],
)
def test_what_needs_the_runs_length(options, expected):
    assert needs_total_steps(options) == expected


@pytest.mark.parametrize("name", ["stepwise", "interpolated"])
def test_a_long_list_adds_no_ops(name):
    def ops(count):
        values = list(range(count + (name == "stepwise")))
        function = sgd({"schedule": name, "boundaries": list(range(0, 2 * count, 2)), "values": values})
        assert_rates(function, lambda s: min(s / 2 if name == "interpolated" else math.ceil(s / 2), values[-1]))
        with tf.Graph().as_default() as graph:
            rate.on_device(spec_of(function).options, tf.constant(0))
        return len(graph.get_operations())

    assert ops(1) == ops(5000)


def test_errors_name_the_option_that_is_scheduled():
    with pytest.raises(ConfigError, match=r"^weight_decay\.values: .* give 2") as caught:
        parse_schedule({**CASES["stepwise"][0], "boundaries": [1]}, RunLength(1, 1, 1), None, "weight_decay")
    assert caught.value.key == "weight_decay.values"


def test_lengths_in_epochs_and_from_the_run():
    sizes = {"num_examples": 1000, "batch_size": 64}
    in_epochs = sgd(
        {"schedule": "cosine", "initial": 1, "decay_epochs": 8, "offset_epochs": 0.5}, warmup={"epochs": 2}, **sizes
    )
    assert in_epochs == sgd(
        {"schedule": "cosine", "initial": 1, "decay_steps": 125, "offset": 8}, warmup={"steps": 31}, **sizes
    )
    stepwise = sgd({"schedule": "stepwise", "boundary_epochs": [8, 16], "values": [3, 2, 1]}, **sizes)
    assert [stepwise.learning_rate_at(step) for step in (125, 126, 250, 251)] == [3, 2, 2, 1]
    for ramp in ({"steps": 20}, {"steps": 20, "mode": "join"}):
        function = sgd({"schedule": "polynomial", "initial": 1, "offset": 5}, warmup=ramp, total_steps=100)
        assert function.learning_rate_at(99) > function.learning_rate_at(100) == 0


@pytest.mark.representatives(2)
@pytest.mark.parametrize("name", CASES)
def test_in_a_pipeline_the_schedule_counts_applied_updates(name, mode):
    config, expected = CASES[name]
    function = sgd(config, warmup_steps=2, first_step=1, gradient_accumulation_count=2, skip_nonfinite=True)
    result = train(function, [np.repeat([1, 1, np.inf, *[1] * 12], 2)], mode)
    wanted = [float(expected(0)) / 2, float(expected(0)), 0, *(float(expected(step)) for step in range(1, 13))]
    np.testing.assert_allclose(-np.ravel(result.history), np.cumsum(wanted), rtol=1e-5)


@pytest.mark.representatives(1)
@pytest.mark.parametrize(("scaling", "factor"), [("none", 1), ("linear", 4), ("sqrt", 2)])
def test_scaling_by_the_replica_count(scaling, factor):
    function = sgd(CASES["cosine"][0], scale_learning_rate=scaling)
    assert train(function, [[1.0] * 4], "graph", replicas=4).w == pytest.approx(-0.5 * factor)
    assert function.learning_rate_at(0) == 0.5


def test_a_variable_is_warmed_up_and_read_anew():
    variable = tf.Variable(1.0)
    function = sgd(variable, warmup_steps=4)
    variable.assign(0.5)
    assert_rates(function, lambda s: 0.5 * min(s / 4, 1))


NUMBERS = st.sampled_from([0, 1e-45, 1e-30, 1e-3, 0.5, 1, 1.5, 3, 1000, 2**24 + 1, 2**31 - 1, 1e30, 3e38, -0.5, -1e9])
SPECIAL = {
    "before_offset": st.sampled_from(["hold", "extrapolate", 0, 1e30]),
    "boundaries": st.sampled_from([[0, 1], [5, 2**31 - 1], [2**24, 2**24 + 1]]),
    "values": st.lists(NUMBERS.map(abs), min_size=2, max_size=3),
    "shape": st.sampled_from(["linear", "cosine"]),
    "mode": st.sampled_from(["shift", "join", "multiply"]),
    **dict.fromkeys(["staircase", "cycle"], st.booleans()),
}


def accepts(option, value):
    try:
        schema.convert("", value, option.type)
    except ConfigError:
        return False
    return True


def records(cls):
    groups = {True: {}, False: {}}
    for o in schema.options_of(cls):
        values = SPECIAL[o.name] if o.name in SPECIAL else NUMBERS.filter(lambda value, o=o: accepts(o, value))
        groups[o.default is schema.REQUIRED][o.name] = values
    return st.fixed_dictionaries(groups[True], optional=groups[False])


@pytest.mark.representatives(2)
@pytest.mark.parametrize("name", SCHEDULES)
@settings(max_examples=60)
@given(data=st.data())
def test_never_nan(name, data):
    config = {"schedule": name, **data.draw(records(SCHEDULES[name]))}
    if ("cooldown_start" in config) != ("cooldown_steps" in config):
        config = {"cooldown_start": 2, "cooldown_steps": 1, **config}
    try:
        function = sgd(config, warmup=data.draw(st.none() | records(Warmup)))
    except ConfigError:
        return
    steps = [0, 1, 2, 1000, 2**24 + 1, 2**31 - 1]
    device = rate.on_device(spec_of(function).options, tf.constant(steps)).numpy()
    rates = np.append(device, [function.learning_rate_at(step) for step in steps])
    assert np.all(np.isfinite(rates) & (rates >= 0))


@pytest.mark.parametrize(
    ("config", "options", "message"),
    [
        ({"schedule": "cosin"}, {}, "Did you mean 'cosine'"),
        ({"schedule": "cosine", "initial": 1}, {}, "decay_steps is missing.*total_steps"),
        ({"schedule": "cosine", "initial": 1, "decay_step": 5}, {}, "Did you mean 'decay_steps'"),
        ({"schedule": "cosine", "initial": 1, "decay_steps": 0}, {}, "decay_steps: 0"),
        ({"schedule": "cosine", "initial": 1, "decay_epochs": 5}, {}, "num_examples, and batch_size"),
        ({"schedule": "cosine", **DECAY, "decay_epochs": 5}, {}, "decay_steps is set too"),
        ({"schedule": "cosine", "initial": 1}, {"total_steps": 5, "warmup_steps": 5}, "only starts at step 5"),
        ({"schedule": "cosine", **DECAY, "minimum": 2, "maximum": 1}, {}, "at least the minimum"),
        ({"schedule": "cosine", **DECAY, "cooldown_start": 2}, {}, "give both"),
        ({"schedule": "cosine", **DECAY, "cooldown_steps": 2}, {}, "Give total_steps .* or cooldown_start"),
        ({"schedule": "cosine", **DECAY, "cooldown_steps": 6}, {"total_steps": 9, "warmup_steps": 4}, "only 5 steps"),
        ({"schedule": "cosine_restarts", "initial": 1}, {"total_steps": 9}, "period is missing"),
        ({**CASES["restarts"][0], "period_growth": 1.001}, {}, "use 1, or at least 1.01"),
        (1, {"warmup": {"fraction": 0.1}}, "also give total_steps"),
        (1, {"warmup": {"fraction": 10}, "total_steps": 9}, "0.1 for 10%"),
        (1, {"warmup": {"fraction": 0.1, "steps": 1}, "total_steps": 9}, "steps is set too"),
        (1, {"warmup": {"fraction": 0.1, "epochs": 1}, "num_examples": 9, "batch_size": 1}, "epochs is set too"),
        (1, {"warmup": {"steps": 1, "initial": 0.1, "initial_share": 0.1}}, "initial is set too"),
        ({"schedule": "stepwise", "boundaries": [1], "values": [1]}, {}, "give 2"),
        ({"schedule": "stepwise", "boundaries": [2, 1], "values": [1, 1, 1]}, {}, "greater than the one before"),
        ({"schedule": "exponential", **DECAY, "decay_rate": 2}, {}, "grow without end"),
        ({**CASES["exponential"][0], "offset": 10**6, "before_offset": "extrapolate"}, {}, "overflows"),
        (1, {"warmup": 100}, "warmup_steps"),
        (1, {"warmup": {"steps": 0.1}}, "not a share"),
        (1, {"warmup": {"steps": 1}, "warmup_steps": 1}, "keep one"),
    ],
)
def test_refusals(config, options, message):
    with pytest.raises(ConfigError, match=message):
        sgd(config, **options)


def test_speed_and_time_decay():
    options = {"schedule": "cosine", **DECAY, "speed": 3, "offset": -2, "time_decay": 0.5}
    function = sgd(options)
    expected = [float(keras.CosineDecay(0.5, 30)(3 * step + 2)) / (1 + 0.5 * step) for step in STEPS]
    on_device = [rate.on_device(spec_of(function).options, tf.constant(step)) for step in STEPS]
    np.testing.assert_allclose([[*map(function.learning_rate_at, STEPS)], on_device], [expected] * 2, atol=1e-7)
    with pytest.raises(ConfigError, match=r"speed: 3 .*lengths too"):
        sgd({"schedule": "cosine", "initial": 1, "speed": 3}, total_steps=30)
