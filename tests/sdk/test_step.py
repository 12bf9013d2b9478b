"""Factories on the stand-in SDK."""

import dataclasses

import numpy as np
import pytest
import tensorflow as tf

import ipu_optim
from ipu_optim import ConfigError
from ipu_optim._compat import Callers
from ipu_optim.spec.options import Options
from ipu_optim.step import variables
from ipu_optim.verification import reference
from tests import harness
from tests.harness import Runner, train
from tests.sdk import stand_in

INF = np.inf
RANDOM = np.random.RandomState(0)
INITIAL = [RANDOM.uniform(-1, 1, (2, 3)), RANDOM.uniform(-1, 1, 3)]
GRADIENTS = [RANDOM.uniform(-1, 1, (12, *weight.shape)) for weight in INITIAL]


def sgd(**options):
    return ipu_optim.sgd(**{"learning_rate": 1, **options})


def test_a_factory_returns_the_sdks_own_class(sdk):
    with tf.Graph().as_default():
        assert type(sgd()(tf.constant(0.0))) is sdk.pipelining_ops.OptimizerFunctionOutput


@pytest.mark.representatives(2)
@pytest.mark.parametrize("name", reference.FORMULAS)
def test_every_optimizer_with_replicas_and_an_overflow(sdk, mode, name):
    gradients = [GRADIENTS[0], GRADIENTS[1].copy()]
    gradients[1][5, 0] = INF
    config = sdk.config.IPUConfig()
    ipu_optim.expose_overflow(config)  # Graph mode is traced before the system is configured.
    function = ipu_optim.get(name)(learning_rate=0.1, gradient_accumulation_count=2, loss_scale="dynamic")
    result = train(function, gradients, mode, initial=INITIAL, replicas=2, stages=3)
    for actual, start, gradient in zip(result.weights, INITIAL, gradients):
        right = reference.trained(name, start, [(0.1, gradient[:4].mean(0)), (0.1, gradient[8:].mean(0))])
        np.testing.assert_allclose(actual, right, atol=1e-5)
    assert (result.metrics["skipped_steps"], result.metrics["loss_scale"]) == (1, 2**14)
    assert not sdk.log.replicas_diverged


EPOCHS = {"num_examples": 8, "batch_size": 4}
FALLING = {"schedule": "cosine", "initial": 0.5, "decay_steps": 5, "minimum": 0.01}
OPTIONS = {
    "schedule": {"learning_rate": {"schedule": "cosine", "initial": 0.1}, "total_steps": 5, "warmup_steps": 1},
    "epochs": {"learning_rate": 0.1, "warmup": {"epochs": 2}, "first_step": 1, **EPOCHS},
    "function": {"learning_rate": lambda step: 0.1 / (1 + tf.cast(step, tf.float32))},
    "replicas": {"replicas": 2, "scale_learning_rate": "sqrt", "reduction": "sum", "learning_rate_factor": 0.5},
    "clipping": {
        "clip_norm": 0.5,
        "clip_tensor_norm": 0.3,
        "clip_value": 0.1,
        "clip_value_first": True,
        "loss_scale": 8,
    },
    "decay": {"weight_decay": 0.1, "exclude_from_weight_decay": ["w1"], "var_list": ["w"]},
    "precision": {"master_weights": True, "state_dtype": "float16", "outline_updates": True},
    "average": {"moving_average": 0.5, "skip_nonfinite": True, "stall_after": 1},
    "changing": {
        **dict.fromkeys(["weight_decay", "l2_regularization", "beta1", "clip_norm"], FALLING),
        "loss_scale": {"schedule": "stepwise", "boundaries": [0], "values": [8, 512]},
        "decoupled_decay": True,
    },
    "groups": {
        "groups": [
            {"name": "late", "match": "w0", "start_step": 1, "learning_rate_scale": 0.5, "decay_with_rate": False},
            {"match": "w1", "optimizer": "sgdm", "learning_rate": FALLING},
        ],
        **{"weight_decay": 0.1, "decay_with_rate": True, "clip_norm": 0.5, "skip_norm": 100, "loss_scale": "auto"},
    },
}


def test_every_option_is_tested_here():
    in_own_tests = {"outputs", "global_step", "gradient_accumulation_count", "gradient_dtype"}
    assert in_own_tests.union(*OPTIONS.values()) - {"beta1"} == {field.name for field in dataclasses.fields(Options)}


@pytest.mark.representatives(1)
@pytest.mark.parametrize("case", OPTIONS)
def test_options_give_what_they_give_on_the_fallback(mode, case):
    def run():
        function = ipu_optim.adam(
            **{"learning_rate": 0.1, "epsilon": 0.1, **OPTIONS[case]}, gradient_accumulation_count=2
        )
        dtype = tf.float16 if case == "precision" else tf.float32
        return train(function, GRADIENTS, mode, initial=INITIAL, replicas=2, dtype=dtype)

    with stand_in.in_use() as sdk:
        ours = run()
        assert not sdk.log.replicas_diverged
    theirs = run()
    for actual, right in zip(ours.weights, theirs.weights):
        np.testing.assert_allclose(actual, right, atol=1e-6)
    assert ours.metrics == pytest.approx(theirs.metrics, rel=1e-5)


@pytest.mark.parametrize("method", ["sum", "mean", "running_mean"])
def test_a_weighted_mean(sdk, mode, method):
    function = sgd(outputs=("loss", "weight"), loss_scale=4)
    result = train(function, [[4, 0, 9, 9]], mode, count=2, extra=[np.int32([1, 3, 0, 0])], reduction_method=method)
    assert [w[0] for w in result.history] == pytest.approx([-1, -1])


@pytest.mark.parametrize(
    ("output", "options", "right"),
    [
        ("learning_rate", {"learning_rate": None}, -3),
        ("global_step", {"learning_rate": lambda step: 2 * tf.cast(step, tf.float32)}, -6),
    ],
)
def test_the_last_stage_supplies_the_rate(sdk, mode, output, options, right):
    values = np.float32([3]) if output == "learning_rate" else np.int32([3])
    assert train(sgd(outputs=("loss", output), **options), [[1]], mode, extra=[values]).w == right


def test_a_global_step_and_a_variable_rate(sdk):
    step, rate = tf.Variable(0, dtype=tf.int64, trainable=False), tf.Variable(0.5, trainable=False)
    result = train(sgd(learning_rate=rate, global_step=step, skip_nonfinite=True), [[1, INF, 1]], "function")
    assert (result.w, step.numpy()) == (-1, 2)


@pytest.mark.parametrize("outline", [False, True])
def test_a_stock_optimizer_is_averaged_once_and_can_skip(sdk, mode, scratch_registry, outline):
    factory = ipu_optim.register("stock")(lambda learning_rate: tf.compat.v1.train.AdamOptimizer(learning_rate))
    function = factory(learning_rate=0.1, skip_nonfinite=True, outline_updates=outline)
    result = train(function, [[1e-7, 3e-7, INF, 1, -1e-7, 0]], mode, replicas=2)
    assert result.w == pytest.approx(reference.trained("adam", 0, [(0.1, 2e-7), (0.1, -5e-8)]), rel=1e-4)


def test_variables_that_stages_create_are_found(sdk, mode):
    layers = [tf.keras.layers.Dense(1, use_bias=False, kernel_initializer="ones") for _ in range(2)]
    with Runner(mode) as runner:
        infeed, outfeed = runner.infeed(np.full((1, 1, 1), 2, np.float32)), sdk.ipu_outfeed_queue.IPUOutfeedQueue()
        stages = [lambda x: layers[0](x), lambda x: tf.reduce_sum(layers[1](x))]
        queues = {"infeed_queue": infeed, "outfeed_queue": outfeed, "pipeline_schedule": harness.SEQUENTIAL}
        kwargs = sgd(gradient_accumulation_count=1).pipeline_kwargs
        runner.compile(lambda: sdk.pipelining_ops.pipeline(stages, **queues, **kwargs), 2)()
        assert runner.read([tf.convert_to_tensor(layer.kernel) for layer in layers]) == [-1, -1]


def test_skipping_puts_no_weight_in_a_branch(sdk):
    train(ipu_optim.adam(learning_rate=1, loss_scale="dynamic"), GRADIENTS, "function", count=12)
    branches = [op for op in sdk._functions.all_ops(sdk.log.programs[-1]) if op.type.endswith("If")]
    assert branches and all(x.dtype != tf.resource and x.shape == [] for op in branches for x in op.inputs)


def test_a_stall_is_printed_from_the_device(sdk, mode):
    train(sgd(skip_nonfinite=True, stall_after=2), [[INF] * 10], mode, replicas=2)
    assert [(message[:20], count) for message, count in sdk.log.printed] == [
        ("Training has stalled", n) for n in (2, 4)
    ]


def test_a_wrong_replica_count_stops_the_device(sdk, mode):
    with pytest.raises(tf.errors.OpError, match="replicas_option_differs"):
        train(sgd(replicas=4), [[1, 1]], mode, replicas=2)


def test_a_pipeline_that_accumulates_otherwise_is_refused(sdk, mode):
    with pytest.raises(ConfigError, match="the pipeline accumulates 4"):
        train(sgd(gradient_accumulation_count=2), [[1] * 4], mode, count=4)


def test_a_count_that_is_known_only_at_run_time_is_checked_on_the_device(sdk):
    with Runner("function") as runner:
        weight, count = tf.Variable(0.0), tf.Variable(2, trainable=False)
        kwargs = {**sgd(gradient_accumulation_count=2).pipeline_kwargs, "gradient_accumulation_count": count}
        stages = [lambda: weight * 1, lambda loss: loss]
        kwargs.update(outfeed_queue=sdk.ipu_outfeed_queue.IPUOutfeedQueue(), pipeline_schedule=harness.SEQUENTIAL)
        run = runner.compile(lambda: sdk.pipelining_ops.pipeline(stages, **kwargs), 2)
        run()
        assert weight.numpy() == -1
        count.assign(3)
        with pytest.raises(tf.errors.OpError, match="gradient_accumulation_count_differs"):
            run()


@pytest.mark.parametrize("wrapper", [None, "sum", "mean"])
def test_accumulating_in_a_loop_without_a_pipeline(sdk, mode, wrapper):
    with Runner(mode) as runner:
        weight, infeed = tf.Variable(0.0), runner.infeed(np.arange(8, dtype=np.float32))
        function = sgd(gradient_accumulation_count=2, skip_nonfinite=True)

        def body(gradient):
            optimizer = function.optimizer()
            if wrapper:
                optimizer = sdk.optimizers.GradientAccumulationOptimizerV2(optimizer, 2, reduction_method=wrapper)
            return optimizer.minimize(weight * gradient)

        runner.compile(lambda: sdk.loops.repeat(4, body, infeed_queue=infeed), 2)()
        assert runner.read(weight) == -(1.5 + 5.5)


def test_hidden_float16_overflow_is_refused(sdk, mode):
    assert train(sgd(loss_scale="dynamic"), [[1]], mode, expose_overflow=False).w == -1
    with pytest.raises(ipu_optim.ConfigError, match="expose_overflow"):
        train(sgd(loss_scale="dynamic"), [[1]], mode, dtype=tf.float16, expose_overflow=False)


@pytest.mark.parametrize("setting", ["set_all", "inv", "oflo"])
def test_expose_overflow_undoes_the_traps_that_overflow_would_spring(sdk, monkeypatch, setting):
    def configure(ipus, **_):
        config = sdk.config.IPUConfig()
        config.auto_select_ipus = ipus
        setattr(config.floating_point_behaviour, setting, True)
        ipu_optim.expose_overflow(config)
        config.configure_ipu_system()

    monkeypatch.setattr(harness, "configure", configure)
    result = train(sgd(loss_scale="dynamic"), [[3, 3]], "function", dtype=tf.float16)
    assert (result.w, result.metrics["skipped_steps"]) == (-3, 1)


@pytest.mark.representatives(3)
@pytest.mark.parametrize("name", ipu_optim.available())
def test_zeros_do_not_spring_the_division_trap(sdk, name):
    config = sdk.config.IPUConfig()
    config.auto_select_ipus, config.floating_point_behaviour.div0 = 2, True
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(harness, "configure", lambda *_, **__: config.configure_ipu_system())
        function = ipu_optim.get(name)(learning_rate=1, clip_norm=1, outputs=("loss", "weight"))
        assert train(function, [[0, 0]], "function", extra=[np.float32([0, 1])]).w == 0


def test_bfloat16_state_is_refused_by_name(sdk):
    with pytest.raises(ConfigError, match="bfloat16"):
        train(ipu_optim.adam(learning_rate=1, state_dtype="bfloat16"), [[1]], "function")


def test_a_program_on_the_host_uses_none_of_the_sdks_ops(sdk, capfd):
    weight = tf.Variable(0.0)
    options = {"loss_scale": "dynamic", "stall_after": 1, "outline_updates": True, "replicas": 1}
    optimizer = sgd(gradient_accumulation_count=2, **options).optimizer()
    for gradient in 1, 3, INF, 1:
        optimizer.minimize(lambda gradient=gradient: weight * gradient)
    assert weight.numpy() == -2 and "Training has stalled" in capfd.readouterr().err


@pytest.mark.representatives(2)
@pytest.mark.parametrize("name", ipu_optim.available())
def test_a_schedule_with_state_sharding(sdk, name):
    schedule = {"schedule": "exponential", "initial": 0.1, "decay_rate": 0.5, "decay_steps": 1}
    function = ipu_optim.get(name)(schedule, gradient_accumulation_count=3, clip_norm=100, skip_nonfinite=True)
    result = train(
        function, GRADIENTS, "function", initial=INITIAL, replicas=2, replicated_optimizer_state_sharding=True
    )
    right = reference.trained(name, INITIAL[0], [(0.1, GRADIENTS[0][:6].mean(0)), (0.05, GRADIENTS[0][6:].mean(0))])
    np.testing.assert_allclose(result.w, right, atol=1e-5)


def test_groups_and_options_that_change_with_state_sharding(sdk):
    def run(**pipeline):
        options = {**OPTIONS["changing"], **OPTIONS["groups"], "weight_decay": FALLING, "clip_norm": FALLING}
        function = ipu_optim.lamb(FALLING, gradient_accumulation_count=3, **options)
        return train(function, GRADIENTS, "function", initial=INITIAL, replicas=2, **pipeline).weights

    for actual, right in zip(run(replicated_optimizer_state_sharding=True), run()):
        np.testing.assert_allclose(actual, right, atol=1e-6)


def test_the_stand_in_refuses_a_schedule_that_ends_up_in_a_shard(sdk, monkeypatch):
    monkeypatch.setattr(Callers, "sdk_accumulation", lambda *_: {})
    function = ipu_optim.lamb({"schedule": "cosine", "initial": 0.1, "decay_steps": 9})
    with pytest.raises(tf.errors.OpError, match="scalar output"):
        train(function, GRADIENTS, "function", replicas=2, replicated_optimizer_state_sharding=True)


def test_no_accumulator_is_left_without_a_user(sdk):
    def differentiating_all(function):
        def optimizer_function(loss):
            result = function(loss)
            result.compute_gradients_kwargs = {"var_list": variables.trainable()}
            return result

        return optimizer_function

    assert train(differentiating_all(sgd(var_list="w1")), [[1], [2]], "function").weights == [0, -2]
    with pytest.MonkeyPatch.context() as patch, pytest.raises(tf.errors.OpError, match="has no user"):
        patch.setattr("ipu_optim.step.gradients.without_unused", lambda pairs, _: pairs)
        train(differentiating_all(sgd(var_list="w1")), [[1], [2]], "function")


@pytest.mark.parametrize("esr", ["OFF", "ON", "REPLICA_IDENTICAL_ONLY"])
def test_a_copy_is_kept_unless_the_configured_device_rounds_stochastically(sdk, esr, monkeypatch):
    def configure(ipus, **_):
        config = sdk.config.IPUConfig()
        config.auto_select_ipus, config.floating_point_behaviour.esr = ipus, sdk.config.StochasticRoundingBehaviour[esr]
        config.configure_ipu_system()

    monkeypatch.setattr("tests.harness.configure", configure)
    function = ipu_optim.sgd(1)
    assert train(function, [[1]], "function", dtype=tf.float16).w == -1
    assert function.get_slot_names() == ["master"] * (esr != "ON")
