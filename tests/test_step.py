"""The meaning of a step, case by case. Unless a test says otherwise: SGD at rate 1, with weights from 0."""

import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose

import ipu_optim
from ipu_optim import ConfigError, IpuWarning, ipu, sgd, sgdm
from ipu_optim.step import patterns
from tests.harness import SEQUENTIAL, Runner, train, updated
from tests.registered import own_momentum

INF, NAN = float("inf"), float("nan")


def test_momentum_is_unscaled(mode):
    assert_allclose(train(sgdm(1, loss_scale=512), [[1, 1]], mode).w, -2.9, rtol=1e-6)


def test_reported_loss_is_the_true_one(mode):
    result = train(sgd(1, loss_scale=512), [[2, 2]], mode, initial=[3], outfeed_loss=True)
    assert_allclose(result.outfeed, [6, 2])


def test_clip_norm_spans_stages_and_sees_true_gradients(mode):
    result = train(sgd(1, loss_scale=1024, clip_norm=1), [[3], [4]], mode)
    assert_allclose(result.weights, [-0.6, -0.8], rtol=1e-6)
    assert_allclose(result.metrics["gradient_norm"], 5, rtol=1e-6)


@pytest.mark.representatives(2)
@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"clip_norm": 100}, [[-3, 4], [-0.3, -0.4]]),
        ({"clip_value": 0.35}, [[-0.35, 0.35], [-0.3, -0.35]]),
        ({"clip_tensor_norm": 1}, [[-0.6, 0.8], [-0.3, -0.4]]),
    ],
)
def test_other_limits(options, expected, mode):
    result = train(sgd(1, loss_scale=64, **options), [[[3, -4]], [[0.3, 0.4]]], mode)
    assert_allclose(result.weights, expected, rtol=1e-6)


def test_clipping_a_zero_gradient_gives_zero(mode):
    assert train(sgd(1, clip_norm=1, clip_tensor_norm=1), [[0]], mode).w == 0


@pytest.mark.parametrize(("count", "replicas"), [(8, 1), (4, 2)])
def test_mean_over_micro_batches_and_replicas(count, replicas, mode):
    result = train(sgd(1, gradient_accumulation_count=count), [np.arange(8) - 2.5], mode, replicas=replicas)
    assert_allclose(result.w, -1)


def test_sum_reduction_still_averages_replicas(mode):
    function = sgd(1, gradient_accumulation_count=4, reduction="sum")
    assert_allclose(train(function, [np.ones(8)], mode, replicas=2).w, -4)


@pytest.mark.representatives(2)
@pytest.mark.parametrize("method", ["sum", "mean", "running_mean"])
@pytest.mark.parametrize(("options", "expected"), [({}, -3), ({"reduction": "sum"}, -12)])
def test_without_a_count_the_pipelines_is_used(method, options, expected, mode):
    result = train(sgd(1, **options), [[1, 2, 3, 6]], mode, count=4, reduction_method=method)
    assert_allclose(result.w, expected, rtol=1e-6)


def test_clipping_follows_the_replica_mean(mode):
    assert_allclose(train(sgd(1, clip_norm=2), [[4, -2]], mode, replicas=2).w, -1)


@pytest.mark.representatives(1)
@pytest.mark.parametrize("gradients", [[1, INF], [INF, 1]])
def test_replicas_agree_on_overflow(gradients, mode, skipping):
    # The second update sees each replica's own scale, so it is right only if both were halved.
    result = train(sgd(1, loss_scale={"initial": 1024}), [[*gradients, 1, 3]], mode, replicas=2, repeat_count=2)
    assert (result.w, result.metrics["loss_scale"], result.metrics["skipped_steps"]) == (-2, 512, 1)


def test_schedules_count_applied_updates(mode, skipping):
    function = sgd(lambda step: tf.gather([1, 0.1, 0.01], step), skip_nonfinite=True)
    result = train(function, [[1, INF, 1]], mode)
    assert_allclose(result.w, -1.1, rtol=1e-6)
    assert (result.metrics["applied_steps"], result.metrics["skipped_steps"]) == (2, 1)


def test_schedules_do_not_count_micro_batches(mode):
    function = sgd(lambda step: 1 - 0.1 * step, gradient_accumulation_count=4)
    result = train(function, [np.ones(8)], mode, repeat_count=2)
    assert_allclose([result.w, result.metrics["learning_rate"]], [-1.9, 0.9], rtol=1e-6)


@pytest.mark.representatives(1)
@pytest.mark.parametrize(("count", "replicas"), [(2, 1), (1, 2)])
def test_weighted_mean(count, replicas, mode):
    function = sgd(1, outputs=("loss", "weight"), loss_scale=8, gradient_accumulation_count=count)
    result = train(function, [[4, 0]], mode, replicas=replicas, extra=[np.int32([1, 3])])
    assert_allclose(result.w, -1)


def test_zero_total_weight_changes_nothing(mode, skipping):
    function = sgdm(1, outputs=("loss", "weight"), weight_decay=0.1, loss_scale={"initial": 4, "growth_interval": 1})
    result = train(function, [[4, 1]], mode, count=2, initial=[1], extra=[np.float32([0, 0])])
    assert (result.w, result.metrics["loss_scale"], result.metrics["applied_steps"]) == (1, 4, 0)


def test_float16_accumulates_in_float32(mode):
    result = train(sgd(1e-4, gradient_accumulation_count=4), [[40000] * 4], mode, dtype=tf.float16)
    assert result.w == -4


def test_weight_decay_is_not_unscaled(mode):
    assert_allclose(train(sgd(0.1, weight_decay=0.1, loss_scale=1024), [[0]], mode, initial=[1]).w, 0.99, rtol=1e-6)


def test_weight_decay_follows_clipping_and_honours_exclusions(mode):
    function = sgd(1, weight_decay=0.5, clip_norm=1, exclude_from_weight_decay="bias$")
    result = train(function, [[3], [4]], mode, initial=[2, 2], names=["bias_gate/kernel", "dense/bias"])
    assert_allclose(result.weights, [2 - 0.6 - 1, 2 - 0.8], rtol=1e-6)


def test_dynamic_scale_grows_to_its_ceiling(mode, skipping):
    function = sgd(1, loss_scale={"initial": 2, "growth_interval": 2, "maximum": 8})
    result = train(function, [[1, 1, 1, INF, 1, 1, 1, 1, 1, 1]], mode)
    assert (result.w, result.metrics["loss_scale"]) == (-9, 8)


def test_an_overflow_restarts_the_growth_interval(mode):
    result = train(sgd(1, loss_scale={"initial": 4, "growth_interval": 2}), [[1, INF, 1]], mode)
    assert result.metrics["loss_scale"] == 2


def test_a_stall_is_reported_and_keeps_the_floor(mode):
    with pytest.warns(IpuWarning, match="stalled") as caught:
        result = train(sgd(1, loss_scale="dynamic"), [[NAN] * 200], mode, repeat_count=200)
    assert [str(w.message).split()[-1] for w in caught if w.category is IpuWarning] == ["50", "100", "150", "200"]
    assert (result.w, result.metrics["loss_scale"], result.metrics["consecutive_skipped_steps"]) == (0, 1, 200)


def test_a_dynamic_scale_is_refused_where_float16_overflow_is_hidden(mode):
    assert train(sgd(1, loss_scale="dynamic"), [[1]], mode, expose_overflow=False).w == -1
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"'auto', or call ipu_optim\.expose_overflow"):
        train(sgd(1, loss_scale="dynamic"), [[1]], mode, dtype=tf.float16, expose_overflow=False)


def test_expose_overflow_keeps_the_rest_of_set_all():
    config = ipu.config.IPUConfig()
    behaviour = config.floating_point_behaviour
    behaviour.set_all = True
    ipu_optim.expose_overflow(config)
    assert (behaviour.nanoo, behaviour.oflo, behaviour.inv, behaviour.set_all) == (True, False, False, False)
    assert (behaviour.div0, behaviour.esr.name) == (True, "ON")


def test_without_skipping_a_nan_shows(mode):
    assert np.isnan(train(sgd(1), [[NAN]], mode).w)


@pytest.mark.representatives(2)
@pytest.mark.parametrize(
    ("outputs", "returns"),
    [
        (("loss",), lambda loss, rate, step: loss),
        (("loss",), lambda loss, rate, step: (loss, step, step)),
        (("learning_rate", "loss"), lambda loss, rate, step: (rate, loss)),
        (("learning_rate", "loss"), lambda loss, rate, step: (tf.cast(rate, tf.float16), loss, step, step)),
        (("loss", None, None, "learning_rate"), lambda loss, rate, step: (loss, step, step, rate)),
        (("global_step", "loss"), lambda loss, rate, step: (step, loss)),
    ],
)
def test_signatures_of_real_programs(outputs, returns, mode):
    rate = None if "learning_rate" in outputs else (lambda step: 2 / step) if "global_step" in outputs else 0.25
    result = train(sgd(rate, outputs=outputs), [[4]], mode, extra=[np.float32([0.25]), np.int32([8])], returns=returns)
    assert result.w == -1


@pytest.mark.parametrize(("key", "value"), [("loss_scael", 128), ("loss_scale", 0), ("loss_scale", NAN)])
def test_a_bad_option_is_named(key, value):
    with pytest.raises(ConfigError, match=f"^{key}: "):
        sgd(1, **{key: value})


def test_too_few_outputs(mode):
    with pytest.raises(ConfigError, match="returns only 1"):
        train(sgd(outputs=("learning_rate", "loss")), [[1]], mode)


def test_outputs_in_the_wrong_order(mode):
    with pytest.raises(ValueError, match=r"position 1 depends on no variable.*outputs=\('loss',\)"):
        train(sgd(outputs=("learning_rate", "loss")), [[1]], mode, returns=lambda loss: (loss, tf.constant(0.1)))


@pytest.mark.representatives(1)
@pytest.mark.parametrize(("scaling", "expected"), [("none", -1), ("linear", -4), ("sqrt", -2)])
def test_rate_scales_with_the_device_replicas(scaling, expected, mode):
    function = sgd(1, scale_learning_rate=scaling)
    assert_allclose(train(function, [np.ones(4)], mode, replicas=4).w, expected)
    assert function.learning_rate_at(0) == 1


def test_a_stated_replica_count_is_checked(mode):
    assert train(sgd(1, replicas=2), [[1, 3]], mode, replicas=2).w == -2
    with pytest.raises(tf.errors.InternalError, match="replicas is 2"):
        train(sgd(1, replicas=2), [[1]], mode)


def run_model(function_for, mode, runs=1):
    """Train `a + 2 * b`, where `c` is read but has no gradient. `function_for` takes the three variables."""
    with Runner(mode) as runner:
        a, b, c = variables = [tf.Variable(1.0, name=name) for name in "abc"]
        function, outfeed = function_for(*variables), ipu.ipu_outfeed_queue.IPUOutfeedQueue()
        stages = [lambda: a + tf.stop_gradient(c), lambda x: x + 2 * b]
        run = runner.compile(
            lambda: ipu.pipelining_ops.pipeline(
                stages, 1, outfeed_queue=outfeed, pipeline_schedule=SEQUENTIAL, **function.pipeline_kwargs
            ),
            ipus=2,
        )
        for _ in range(runs):
            run()
        return runner.read(variables), runner.read(function.to_config().get("global_step", a))


def test_a_variable_without_a_gradient_is_left_alone(mode):
    assert run_model(lambda *_: sgdm(1, weight_decay=1, clip_norm=10), mode)[0] == [-1, -2, 1]


@pytest.mark.parametrize("var_list", [lambda b: [b], lambda b: "^b$", lambda b: lambda: [b]])
def test_var_list(var_list, mode):
    assert run_model(lambda a, b, c: sgd(1, var_list=var_list(b)), mode)[0] == [1, -1, 1]


def test_a_pattern_that_matches_nothing_names_the_variables(mode):
    with pytest.raises(ValueError, match=r"'typo' matches no trainable variable. The model has: .*b"):
        run_model(lambda *_: sgd(1, var_list=["typo"]), mode)


def test_a_rate_variable_and_a_global_step(mode):
    def function_for(*_):
        step = tf.Variable(5, dtype=tf.int64, trainable=False)
        return sgd(tf.Variable(0.5, trainable=False), global_step=step, warmup_steps=2)

    assert run_model(function_for, mode, runs=3) == ([0.25, -0.5, 1], 8)


def test_a_model_without_trainable_variables(mode):
    with Runner(mode) as runner, pytest.raises(ValueError, match="no trainable variable"):
        outfeed = ipu.ipu_outfeed_queue.IPUOutfeedQueue()
        stages, kwargs = [lambda x: x, lambda x: x], sgd(1).pipeline_kwargs
        runner.compile(
            lambda: ipu.pipelining_ops.pipeline(stages, 4, inputs=[1.0], outfeed_queue=outfeed, **kwargs), 2
        )()


def test_a_pipeline_that_disagrees_with_the_factory(mode):
    with pytest.raises(ConfigError, match="accumulates 2 micro-batches"):
        train(sgd(1, gradient_accumulation_count=4), [np.ones(4)], mode, count=2)


def test_a_rate_taken_for_the_loss_is_refused(mode):
    with pytest.raises(ConfigError, match=r"depends on no variable.*outputs=\('learning_rate', 'loss'\)"):
        train(sgd(0.1), [[1]], mode, extra=[np.float32([0.1])], returns=lambda loss, rate: (rate, loss))


def test_eager_outputs_cannot_be_traced_to_a_variable_and_are_accepted():
    assert sgd(outputs=("loss", "learning_rate"))(tf.constant(3.0), 0.1).loss.numpy() == 3


@pytest.mark.parametrize(("reduction", "expected"), [("mean", -3), ("sum", -12)])
def test_a_loss_per_example(reduction, expected, mode):
    assert train(sgd(1, reduction=reduction), [[1]], mode, returns=lambda loss: loss * [1, 2, 3, 6]).w == expected


def test_a_loss_of_unknown_shape_is_averaged():
    weight, optimizer = tf.Variable(0.0), sgd(1).optimizer()
    tf.function(lambda x: [optimizer.minimize(lambda: weight * x)][:0], input_signature=[tf.TensorSpec(None)])([1.0, 5])
    assert weight.numpy() == -3


def test_a_registered_compute_gradients_is_refused(scratch_registry):
    class Clipping(tf.compat.v1.train.GradientDescentOptimizer):
        def compute_gradients(self, *args, **kwargs):
            return [(tf.clip_by_value(g, -1, 1), w) for g, w in super().compute_gradients(*args, **kwargs)]

    with pytest.raises(ConfigError, match="overrides compute_gradients"):
        updated(ipu_optim.register("clipping")(lambda rate: Clipping(rate))(1), {"w": 0}, [{"w": 10}])


@pytest.mark.parametrize("rate", [lambda: 0.1, lambda step: 0.1 if step < 1 else 0.01])
def test_a_rate_function_that_cannot_take_a_tensor(rate, mode):
    with pytest.raises(ConfigError, match="learning_rate is called with the step as a tensor"):
        train(sgd(rate), [[1]], mode)


def test_weights_of_one_name_never_share_state(scratch_registry):
    with pytest.raises(ValueError, match="already exists"):
        train(ipu_optim.register("own")(own_momentum)(1), [[1], [2]], "function", names=["w", "w"])


@pytest.mark.parametrize("source", ["last stage", "function"])
def test_a_rate_that_is_not_finite_is_skipped(source, mode, skipping):
    rate = {"outputs": ("loss", "learning_rate")}
    if source == "function":
        rate = {
            "outputs": ("loss", None, "global_step"),
            "learning_rate": lambda step: tf.gather([1, NAN, INF, 2], step),
        }
    function = sgdm(**rate, loss_scale={"initial": 8})
    result = train(function, [[1] * 4], mode, extra=[np.float32([1, NAN, INF, 2]), np.int32(range(4))])
    assert_allclose(result.w, -1 - 2 * 1.9, rtol=1e-6)
    assert (result.metrics["skipped_steps"], result.metrics["loss_scale"]) == (2, 8)


def decayed(names, **options):
    """Return which weights decay."""
    _, (values,) = updated(
        ipu_optim.lamb(1, weight_decay=1, **options), dict.fromkeys(names, 1), [dict.fromkeys(names, 0)]
    )
    return [name for name, value in zip(names, values) if value != 1]


@pytest.mark.parametrize("key", ["exclude_from_weight_decay", "exclude_from_layer_adaptation"])
def test_an_exclusion_that_matches_nothing_is_refused(key):
    with pytest.raises(ConfigError, match=rf"^{key}: .*'bais'.* matches none .* dense/bias"):
        decayed(["dense/bias"], **{key: "bais"})


@pytest.mark.filterwarnings("error::ipu_optim.ConfigWarning")
def test_patterns_that_need_not_match():
    names, waiting = ["dense/kernel", "LayerNorm/gamma"], tf.Variable(0.0, name="second_model/offset")
    assert decayed(names, exclude_from_weight_decay=["layer_norm", "LayerNorm", "bias"]) == names[:1]
    assert decayed(names, exclude_from_weight_decay=["bais", "(?!)"]) == names
    assert decayed(names, exclude_from_weight_decay=waiting.name) == names


def test_a_near_miss_beside_a_pattern_that_matches_is_reported():
    with pytest.warns(ipu_optim.ConfigWarning, match="'layer_norm' matches none .* meant for LayerNorm/gamma"):
        decayed(["LayerNorm/gamma", "dense/bias"], exclude_from_weight_decay=["layer_norm", "bias"])


@pytest.mark.parametrize("key", ["exclude_from_weight_decay", "exclude_from_layer_adaptation", "var_list"])
def test_a_pattern_that_backtracks_is_named(key, monkeypatch):
    monkeypatch.setattr(patterns, "_SECONDS", 0.1)
    weight = tf.Variable(1.0, name="bert/encoder/layer_11/attention/output/LayerNorm/gamma_of_the_last_block")
    with pytest.raises(ConfigError, match=rf"^{key}: .*\[a-z\].* does not end"):
        ipu_optim.lamb(1, weight_decay=0.1, **{key: r"(\w|[a-z]|/)+[!?]"}).optimizer().minimize(lambda: 2 * weight)


def test_a_pattern_that_only_might_backtrack_works():
    function = sgd(1, weight_decay=1, exclude_from_weight_decay=r"^(\w+/)+bias$")
    assert train(function, [[0], [0]], "graph", initial=[1, 1], names=["a/b/kernel", "a/b/bias"]).weights == [0, 1]


def test_statistics_that_come_as_gradients_are_refused():
    start, gradients = {"norm/gamma": 0, "norm/moving_mean": 0}, [{"norm/gamma": 1, "norm/moving_mean": 2}]
    with pytest.raises(ConfigError, match="norm/moving_mean has a gradient"):
        updated(sgd(1), start, gradients)
    assert updated(sgd(1, var_list="norm"), start, gradients)[1] == [[-1, -2]]
