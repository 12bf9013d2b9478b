"""Hand-written optimizers, right and faulty. Each right config below is worked out by hand from the function."""

import json
import re

import numpy as np
import pytest
import tensorflow as tf

import ipu_optim
from ipu_optim import ConfigError, audit, ipu
from ipu_optim._compat.keras import IS_KERAS_3, keras
from ipu_optim.auditing import capture, sampling
from ipu_optim.auditing.probe import Probe
from ipu_optim.cpu import hooks
from tests import registered
from tests.auditing.programs import Mapped, Output, OwnAdam, configure, dense, loop, model, pipeline
from tests.shared import ROOT, python

v1, train = tf.compat.v1, tf.compat.v1.train
factory = registered.factory
pytestmark = pytest.mark.filterwarnings("ignore::ipu_optim.IpuWarning")  # The fallback sees some of the faults too.
across = ipu.optimizers.CrossReplicaOptimizer
optimizers = keras.optimizers if IS_KERAS_3 else getattr(keras.optimizers, "legacy", keras.optimizers)


def by_hand(make, scale=1.0, *, stepped=False, **options):
    def function(loss):
        arguments = {"global_step": train.get_or_create_global_step()} if stepped else {}
        return Output(make(*arguments.values()), loss * scale, apply_gradients_kwargs=arguments)

    return pipeline(function, **options)


def by_norm(limit):
    return lambda gradients, _: tf.clip_by_global_norm(gradients, limit)[0]


def each(change):
    return lambda gradients, weights: list(map(change, gradients, weights))


def sgd(rate=0.1):
    return train.GradientDescentOptimizer(rate)


def warm_then_linear(step):
    step = tf.cast(step, tf.float32)
    return tf.where(step < 100, 0.01 * step / 100, 0.01 * (1100 - step) / 1000)


def accumulated(optimizer, **options):
    return ipu.optimizers.GradientAccumulationOptimizerV2(optimizer, 4, **options)


def wrapped_with_a_schedule(_, loss):
    step = train.get_or_create_global_step()
    rate = train.piecewise_constant(step, [10, 5000], [0.4, 0.04, 0.004])
    return accumulated(across(sgd(rate)), reduction_method="mean").minimize(loss, step)


class CountingItsCalls(keras.optimizers.schedules.LearningRateSchedule):
    def __init__(self):
        self.calls = tf.Variable(0.0, trainable=False)

    def __call__(self, _):
        return tf.where(self.calls.assign_add(1) <= 50, 0.1, 0.01)


RIGHT = {
    "a_sum_that_is_not_undone": (by_hand(lambda: across(sgd())), {"optimizer": "sgd", "learning_rate": 0.4}),
    "momentum_unscaled_by_the_rate": (
        by_hand(lambda: across(train.MomentumOptimizer(0.1 / 512 / 4, 0.95, use_nesterov=True)), 512),
        {"optimizer": "sgdm", "learning_rate": 0.1, "momentum": 0.95, "nesterov": True, "loss_scale": 512},
    ),
    "a_division_on_top_of_a_running_mean": (
        by_hand(lambda: across(Mapped(sgd(), each(lambda g, _: g / 4))), reduction_method="running_mean"),
        {"optimizer": "sgd", "learning_rate": 0.025},
    ),
    "adam_on_scaled_sums": (
        by_hand(lambda: across(train.AdamOptimizer(1e-3)), 128, count=32),
        {"optimizer": "adam", "learning_rate": 1e-3, "epsilon": 1e-8 / 4096, "loss_scale": 128},
    ),
    "adam_that_clips_before_it_unscales": (
        by_hand(lambda: across(Mapped(train.AdamOptimizer(1e-3, 0.8, 0.99, 1e-4), by_norm(1.0))), 16),
        {
            **{"optimizer": "adam", "learning_rate": 1e-3, "beta1": 0.8, "beta2": 0.99},
            **{"epsilon": 1e-4 / 64, "clip_norm": 1 / 64, "loss_scale": 16},
        },
    ),
    "each_tensor_clipped": (
        by_hand(lambda: across(Mapped(sgd(), each(lambda g, _: tf.clip_by_norm(g, 2.0))))),
        {"optimizer": "sgd", "learning_rate": 0.4, "clip_tensor_norm": 0.5},
    ),
    "each_element_clipped": (
        by_hand(lambda: across(Mapped(train.AdamOptimizer(0.01), each(lambda g, _: tf.clip_by_value(g, -1, 1))))),
        {"optimizer": "adam", "learning_rate": 0.01, "epsilon": 2.5e-9, "clip_value": 0.25},
    ),
    "l2_in_each_micro_batch": (
        by_hand(lambda: across(Mapped(sgd(), each(lambda g, w: g if "bias" in w.name else g + 0.01 * w), each=True))),
        {"optimizer": "sgd", "learning_rate": 0.4, "weight_decay": 0.01, "exclude_from_weight_decay": ["bias$"]},
    ),
    "an_own_adam_with_a_schedule": (
        by_hand(lambda step: across(OwnAdam(warm_then_linear(step), decay=0.1)), stepped=True),
        {
            **{"optimizer": "adamw", "beta1": 0.8, "beta2": 0.98, "epsilon": 2.5e-7, "bias_correction": False},
            **{"weight_decay": 0.1, "exclude_from_weight_decay": ["bias$"], "warmup_steps": 100},
            "learning_rate": {"schedule": "polynomial", "initial": 0.01, "decay_steps": 1000},
        },
    ),
    "a_decay_of_a_few_last_digits": (
        by_hand(lambda: across(OwnAdam(1e-3, corrected=True, decay=1e-3)), reduction_method="mean"),
        {
            **{"optimizer": "adamw", "learning_rate": 1e-3, "beta1": 0.8, "beta2": 0.98, "epsilon": 1e-6},
            **{"epsilon_after_correction": True, "weight_decay": 1e-3, "exclude_from_weight_decay": ["bias$"]},
        },
    ),
    "an_own_lamb": (
        by_hand(lambda: across(OwnAdam(0.01, corrected=True, decay=0.1, layerwise=True)), reduction_method="mean"),
        {
            **{"optimizer": "lamb", "learning_rate": 0.01, "beta1": 0.8, "beta2": 0.98},
            **{"weight_decay": 0.1, "exclude_from_weight_decay": ["bias$"]},
        },
    ),
    "a_rate_from_the_last_stage": (
        pipeline(
            lambda rate, loss, _: Output(across(train.MomentumOptimizer(rate / 8, 0.9)), 8 * loss),
            last=lambda rate, loss: (rate, loss, 2 * loss),
        ),
        {"optimizer": "sgdm", "outputs": ["learning_rate", "loss"], "learning_rate_factor": 4, "loss_scale": 8},
    ),
    "a_sum_of_two_losses": (
        pipeline(lambda a, b: Output(across(sgd()), a + b), last=lambda _, loss: (loss, loss**2)),
        {"optimizer": "sgd", "learning_rate": 0.4, "outputs": [None, None, "loss"]},
    ),
    "a_scale_from_the_last_stage": (
        pipeline(
            lambda scale, loss: Output(across(sgd(tf.cast(0.1 / scale, tf.float16))), loss * scale),
            last=lambda rate, loss: (rate * 64, loss),
            dtype=tf.float16,
            reduction_method="running_mean",
        ),
        {"optimizer": "sgd", "learning_rate": 0.1, "outputs": [None, "loss"]},
    ),
    "a_faster_head": (
        by_hand(lambda: across(Mapped(sgd(), each(lambda g, w: g * 10 if "head/bias" in w.name else g)))),
        {"optimizer": "sgd", "learning_rate": 0.4, "groups": [{"match": ["^head/bias$"], "learning_rate_scale": 10}]},
    ),
    "rmsprop_on_a_cosine": (
        by_hand(
            lambda step: across(train.RMSPropOptimizer(train.cosine_decay(0.01, step, 3000), 0.95, epsilon=1e-3)),
            stepped=True,
            reduction_method="mean",
        ),
        {
            **{"optimizer": "rmsprop", "decay": 0.95, "epsilon": 1e-3},
            "learning_rate": {"schedule": "cosine", "initial": 0.01, "decay_steps": 3000},
        },
    ),
    "a_wrapper_with_a_fed_rate": (
        loop(lambda rate, loss: accumulated(across(train.AdagradOptimizer(rate))).minimize(loss)),
        {"optimizer": "adagrad", "initial_accumulator_value": 0.1 / 16, "outputs": ["loss", "learning_rate"]},
    ),
    "a_wrapper_with_a_schedule": (
        loop(wrapped_with_a_schedule),
        {
            "optimizer": "sgd",
            "learning_rate": {"schedule": "stepwise", "boundaries": [10, 5000], "values": [0.4, 0.04, 0.004]},
        },
    ),
    "keras_sums_over_everything": (
        model(lambda: optimizers.SGD(0.1, 0.9)),
        {"optimizer": "sgdm", "learning_rate": 0.8, "rate_in_momentum": True},
    ),
    "keras_adam_on_a_schedule": (
        model(lambda: optimizers.Adam(keras.optimizers.schedules.ExponentialDecay(0.01, 1000, 0.5)), method="mean"),
        {
            **{"optimizer": "adam", "epsilon": 5e-8},
            "learning_rate": {"schedule": "exponential", "initial": 0.01, "decay_rate": 0.5, "decay_steps": 1000},
        },
    ),
    "keras_with_a_schedule_that_counts_for_itself": (
        model(lambda: optimizers.SGD(CountingItsCalls()), replicas=1, method="mean"),
        {"optimizer": "sgd", "learning_rate": {"schedule": "stepwise", "boundaries": [49], "values": [0.1, 0.01]}},
    ),
    "keras_that_clips_without_stages": (
        model(lambda: optimizers.SGD(0.1, global_clipnorm=2.0), pipelined=False, replicas=1),
        {"optimizer": "sgd", "learning_rate": 0.4, "clip_norm": 0.5},
    ),
}


def counting_micro_batches(loss):
    step = train.get_or_create_global_step().assign_add(1)
    return Output(across(sgd(train.exponential_decay(0.1, step, 100, 0.5))), loss)


def counted_by_a_stage(_, loss):
    return train.exponential_decay(0.1, train.get_or_create_global_step().assign_add(1), 100, 0.5), loss


def only_the_head(loss):
    return Output(across(sgd()), loss, compute_gradients_args=(v1.trainable_variables("head"),))


FAULTY = {
    "no_cross_replica_step": (by_hand(sgd), "replicas_drift", "each train their own body/bias"),
    "nor_in_a_wrapper": (loop(lambda _, loss: accumulated(sgd()).minimize(loss)), "replicas_drift", "2 replicas"),
    "clipped_micro_batches": (
        by_hand(lambda: across(Mapped(train.AdamOptimizer(), by_norm(1.0), each=True))),
        "depends_on_split",
        "dealt to the micro-batches",
    ),
    "clipped_replicas": (by_hand(lambda: Mapped(across(sgd()), by_norm(1.0))), "depends_on_split", "the 2 replicas"),
    "a_forgotten_layer": (pipeline(only_the_head), "never_updated", "body/kernel, body/bias"),
    "a_counter_in_the_function": (pipeline(counting_micro_batches), "schedule_counts_micro_batches", "by 4 in each"),
    "a_counter_in_a_stage": (
        pipeline(lambda rate, loss: Output(across(sgd(rate)), loss), last=counted_by_a_stage),
        "schedule_counts_micro_batches",
        "global_step",
    ),
    "a_float16_sum": (by_hand(lambda: across(sgd()), 512, dtype=tf.float16), "float16_sum_overflows", r"from 31\.98"),
}


def assert_matches(found, right):
    if isinstance(right, dict):
        assert found.keys() == right.keys(), found
        found, right = [found[key] for key in right], list(right.values())
    if isinstance(right, list):
        assert len(found) == len(right), found
        list(map(assert_matches, found, right))
    else:
        assert found == (pytest.approx(right, rel=3e-4) if isinstance(right, float) else right)


@pytest.mark.representatives(2)
@pytest.mark.parametrize("name", RIGHT)
def test_a_right_function_is_translated_exactly(name):
    made = audit(RIGHT[name][0])
    assert (made.findings, made.differences) == ([], [])
    config = {key: value for key, value in made.config.items() if key != "gradient_accumulation_count"}
    assert_matches(config, RIGHT[name][1])
    assert eval(made.code) == ipu_optim.from_config(made.config)


@pytest.mark.representatives(1)
@pytest.mark.parametrize("name", FAULTY)
def test_a_faulty_one_gets_its_finding(name):
    program, kind, evidence = FAULTY[name]
    made = audit(program)
    assert {finding.kind for finding in made.findings} == {kind}
    assert any(re.search(evidence, finding.message) for finding in made.findings)
    assert made.config is None or kind not in ("replicas_drift", "depends_on_split")


@pytest.mark.slow
def test_a_factory_gets_no_finding_and_is_its_own_translation(factory):
    function = factory(0.01, loss_scale=64, clip_norm=1.0, gradient_accumulation_count=4)
    made = audit(pipeline(None, **function.pipeline_kwargs))
    assert (made.findings, made.config) == ([], function.to_config())


def test_a_translation_that_constant_clipping_would_hide_is_told_apart():
    program, config = RIGHT["adam_that_clips_before_it_unscales"]
    made = audit(program, ipu_optim.from_config({**config, "clip_norm": 1.0, "epsilon": 1e-4}))
    assert made.equivalent is False
    assert sorted(line.partition(" times")[0] for line in made.differences_from_against[1:]) == [
        "clip_norm is 1, which is 64",
        "epsilon is 0.0001, which is 64",
    ]
    assert made.multiple == {"total": 64, "loss_scale": 16, "count": 4, "replicas": 1, "other": 1}
    assert made.stated == {"learning_rate": 1e-3, "epsilon": 1e-4}


@pytest.mark.slow
@pytest.mark.parametrize("wrong", [{"weight_decay": 1.1e-3}, {"weight_decay": 0}, {"optimizer": "adam"}])
def test_a_translation_with_another_tiny_decay_is_told_apart(wrong):
    program, config = RIGHT["a_decay_of_a_few_last_digits"]
    assert audit(program, ipu_optim.from_config({**config, **wrong})).equivalent is False


@pytest.mark.slow
@pytest.mark.parametrize(("last", "equivalent"), [(0.004, True), (0.04, False)])
def test_a_translation_is_held_against_the_whole_schedule(last, equivalent):
    rate = {"schedule": "stepwise", "boundaries": [10, 5000], "values": [0.4, 0.04, last]}
    assert audit(loop(wrapped_with_a_schedule), ipu_optim.sgd(rate)).equivalent is equivalent


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "difference"),
    [
        (lambda step: across(train.AdadeltaOptimizer(0.1)), "its steps differ"),
        (lambda step: across(sgd(0.1 + 0.05 * tf.sin(tf.cast(step, tf.float32)))), "no named schedule"),
        (lambda step: across(Mapped(sgd(), each(lambda g, w: g + 0.01 * tf.sign(w)))), "not those of any decay"),
        (
            lambda step: across(
                Mapped(sgd(), each(lambda g, w: g * tf.cast((step > 99) | ("head" in w.name), g.dtype)))
            ),
            "body/kernel begins to train later",
        ),
    ],
)
def test_what_no_factory_does_is_not_guessed(make, difference):
    made = audit(by_hand(make, stepped=True))
    assert made.config is None and made.nearest and difference in made.differences[0] and not made.findings


def test_a_program_that_does_not_train():
    with pytest.raises(ConfigError, match="ended without training"):
        audit(lambda: None)
    with pytest.raises(ZeroDivisionError):
        audit(lambda: 1 / 0)


@pytest.mark.slow
def test_a_model_outside_a_strategy_is_not_trained_either():
    made = keras.Sequential([keras.Input([1]), keras.layers.Dense(1)])
    made.compile(optimizers.SGD(0.5), "mse")
    before = made.get_weights()
    assert audit(lambda: made.fit(np.ones([2, 1]), np.ones([2, 1]))).config == {
        "optimizer": "sgd",
        "learning_rate": 0.5,
    }
    assert all(map(np.array_equal, made.get_weights(), before))


@pytest.mark.processes
@pytest.mark.parametrize(("case", "status"), [("RIGHT['a_sum_that_is_not_undone']", 0), ("FAULTY['a_float16_sum']", 1)])
def test_the_command(case, status, tmp_path):
    (tmp_path / "program.py").write_text(f"from tests.auditing.test_audit import *\nprint('noise')\n{case}[0]()\n")
    arguments = "audit", "--json", "--output", tmp_path / "found.yaml", tmp_path / "program.py"
    done = python("-m", "ipu_optim", *arguments, cwd=ROOT, check=False)
    assert done.returncode == status, done.stderr
    assert ipu_optim.from_config(tmp_path / "found.yaml") == ipu_optim.from_config(json.loads(done.stdout)["config"])


@pytest.mark.slow
@pytest.mark.parametrize("own", [True, False])
def test_a_pipeline_under_a_strategy(own, tmp_path):
    def program():
        configure(4)
        strategy = ipu.ipu_strategy.IPUStrategy()
        with strategy.scope():
            weight, idle = tf.Variable(1.0, name="w"), tf.Variable(1.0, name="idle")
            made.append(ipu_optim.sgd(0.1, var_list=[weight]))
            optimizer = v1.train.GradientDescentOptimizer(0.1)
            function = (lambda loss: Output(optimizer, loss, ([weight],))) if own else made[0]
            tf.train.Checkpoint(weight=weight).save(str(tmp_path / "first"))
            stages = [lambda: weight * (1 if own else idle), tf.square]
            strategy.run(
                tf.function(
                    lambda: ipu.pipelining_ops.pipeline(stages, 4, optimizer_function=function, outfeed_mask=[True])
                )
            )

    made = []
    found = audit(program)
    expected = (
        {"learning_rate": 0.8, "gradient_accumulation_count": 4} if own else {"learning_rate": 0.1, "var_list": ["w$"]}
    )
    assert (found.findings, found.config) == ([], {"optimizer": "sgd", **expected})
    assert list(tmp_path.iterdir()) == [] and int(made[0].metrics["applied_steps"]) == 0


def deep_loss(rate, value):
    x = tf.fill([1, 2], value)
    for number in range(28):
        x = dense(f"block_{number}", x)
    return tf.reduce_mean(x)


def deep(change, replicas=1):
    """60 weights in 30 layers. `change` takes a weight's name and its gradient."""

    def function(loss):
        optimizer = v1.train.GradientDescentOptimizer(0.5)
        return Output(Mapped(optimizer, lambda gradients, ws: map(change, [w.name for w in ws], gradients)), loss)

    return pipeline(function, replicas=replicas, last=deep_loss)


@pytest.mark.slow
def test_one_weight_of_many_that_is_not_averaged_over_replicas():
    def averaged(name, gradient):
        return gradient if "block_17/bias" in name else ipu_optim.ipu.cross_replica_ops.cross_replica_mean(gradient)

    made = audit(deep(averaged, replicas=2))
    assert [finding.kind for finding in made.findings] == ["replicas_drift"] and made.config is None
    assert "their own block_17/bias," in made.findings[0].message
    assert not tf.config.optimizer.get_experimental_options()["disable_meta_optimizer"]


def clipped_in_halves(gradients, weights):
    clipped = {}
    for ends in "02468", "13579":
        half = [i for i, weight in enumerate(weights) if re.match(rf"block_\d*[{ends}]/", weight.name)]
        clipped.update(zip(half, tf.clip_by_global_norm([gradients[i] for i in half], 1)[0]))
    return [clipped.get(i, gradient) for i, gradient in enumerate(gradients)]


def clipped_with_one_higher_limit(gradients, weights):
    return [tf.clip_by_norm(g, 5 if "block_17/" in w.name else 1) for g, w in zip(gradients, weights)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("clip", "is_alike"),
    [(by_norm(1.0), True), (clipped_in_halves, False), (clipped_with_one_higher_limit, False)],
    ids=["one_norm", "two_norms", "two_limits"],
)
def test_layers_that_are_clipped_apart_stand_for_no_others(clip, is_alike):
    def function(loss):
        return Output(Mapped(v1.train.AdamOptimizer(0.5, epsilon=1e-12), clip), loss)

    recipe = capture.recipe_of(pipeline(function, replicas=1, last=deep_loss))
    with hooks.replicated(1):
        assert bool(sampling.stand_ins(Probe(recipe))) == is_alike


@pytest.mark.slow
def test_a_few_weights_stand_for_many_only_if_they_are_treated_alike(monkeypatch):
    sizes, build = [], Probe.__init__
    monkeypatch.setattr(Probe, "__init__", lambda p, r, **k: (sizes.append(len(r.weights)), build(p, r, **k))[1])
    alike = audit(deep(lambda name, g: g / (8 if "bias" in name else 4)))
    assert (sizes, alike.setting["weights"], alike.findings) == ([60, 6, 6], 60, [])
    assert alike.config["learning_rate"] * alike.config["groups"][0]["learning_rate_scale"] in (
        0.25,
        0.5,
    )
    (finding,) = audit(deep(lambda name, g: g * ("block_17/bias" not in name))).findings
    assert "depends on block_17/bias, but" in finding.message
    blocks = audit(deep(lambda name, g: g * (1 if "block" in name else 2)))
    assert ipu_optim.from_config(blocks.config).learning_rate_at(0) == 2 and len(blocks.config["groups"]) == 1
