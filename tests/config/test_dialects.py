"""What each app does with its settings, in the cases that the real files do not reach."""

import math
import re

import numpy as np
import pytest
import tensorflow as tf

import ipu_optim
from ipu_optim import ConfigError, from_config
from ipu_optim.config.loading import load
from ipu_optim.config.overrides import apply_settings
from ipu_optim.factory import spec_of
from ipu_optim.training import newbob
from tests.config.samples import (
    BERT,
    BERT_TF2,
    CNNS,
    CNNS_TF2,
    CONFORMER,
    DEEPMD,
    GARDEN,
    KERAS_ADAM,
    OPTIMIZER_CONFIG,
    RETURNN,
)
from tests.harness import train, updated
from tests.shared import newbob_cases

pytestmark = pytest.mark.filterwarnings("error::ipu_optim.ConfigWarning")


def changed(config, *settings, **arguments):
    return load(apply_settings(config, settings), **arguments)


def rates(result, *steps):
    return pytest.approx([result.function.learning_rate_at(step) for step in steps], rel=1e-9)


def test_three_conformer_keys_with_the_rate_from_the_last_stage(mode):
    function = from_config({"optimizer": "AdamL", "loss_scale": 512, "replica": 2})
    assert function == ipu_optim.adaml(loss_scale=512, replicas=2, reduction="sum", outputs=("learning_rate", "loss"))
    result = train(
        function,
        [[1.0, 3.0]],
        mode,
        replicas=2,
        extra=[np.float32([0.5, 0.5])],
        returns=lambda loss, lr: (lr, loss, 0.0),
    )
    assert result.w == pytest.approx(-0.5 * 0.2 / (math.sqrt(0.004) + 1e-6), rel=1e-4)


def test_the_conformers_file_in_the_conformer(mode):
    """Its last stage returns the rate, the loss, the predictions and the targets."""
    function, app = from_config({**CONFORMER, "optimizer": "sgd"}), {"extra": [np.float32([0.25, 0.25])]}
    app["returns"] = lambda loss, rate: (rate, loss, tf.zeros(3, tf.int32), tf.zeros(3, tf.int32))
    with pytest.raises(ConfigError, match=r"not the loss.*outputs=\('learning_rate', 'loss'\)"):
        train(function, [[1.0, 3.0]], mode, **app)
    function = from_config({**CONFORMER, "optimizer": "sgd"}, outputs=("learning_rate", "loss"))
    assert train(function, [[1.0, 3.0]], mode, **app).w == pytest.approx(-1)


def test_the_loss_is_followed_through_stages_that_are_functions():
    """The SDK makes each stage one op, all of whose outputs seem to depend on all of its inputs."""
    with tf.Graph().as_default():
        weight = tf.Variable(1.0)
        first = tf.function(lambda rate, x: (rate, weight * x))
        last = tf.function(lambda rate, x: (2 * rate, x * x))
        rate, loss = last(*first(*(tf.compat.v1.placeholder(tf.float32, []) for _ in range(2))))
        assert from_config(CONFORMER)(loss, rate).loss is loss
        with pytest.raises(ConfigError, match=r"outputs=\('learning_rate', 'loss'\)"):
            from_config(CONFORMER)(rate, loss)


def test_conformers_sgdm_gets_scaled_gradients_summed_from_step_one(mode):
    function = from_config({**CONFORMER, "optimizer": "sgdm"})
    first, second = (2 * 16**-0.5 * step * 4**-1.5 for step in (1, 2))
    assert train(function, [[1.0] * 4], mode).w == pytest.approx(-512 * 2 * (first + 1.9 * second))


def test_conformers_sgdm_with_a_rate_from_elsewhere():
    config = {"optimizer": "sgdm", "loss_scale": 512, "replica": 2}
    app = {"replicas": 2, "extra": [np.float32([0.5, 0.5])], "returns": lambda loss, rate: (rate, loss)}
    assert train(from_config(config), [[1.0, 3.0]], "graph", **app).w == pytest.approx(-0.5 * 512 * 2)
    assert from_config({**CONFORMER, **config}, learning_rate=0.5).learning_rate_at(9) == 0.5


def stock_adams_step(gradient, rate, **options):
    weight = tf.Variable(np.zeros(len(gradient), np.float32))
    tf.compat.v1.train.AdamOptimizer(rate, **options).apply_gradients([(tf.constant(gradient, tf.float32), weight)])
    return weight.numpy()


def test_conformers_adam_gets_scaled_gradients():
    function, gradient = from_config({**CONFORMER, "optimizer": "adam"}), np.array([1e-8, 1.0])
    expected = stock_adams_step(512 * 2 * gradient, 2 * 16**-0.5 * 4**-1.5, beta2=0.98, epsilon=1e-6)
    assert train(function, [[gradient] * 2], "graph").w == pytest.approx(expected, rel=1e-4)


@pytest.mark.representatives(1)
@pytest.mark.parametrize("reduction", ["mean", "sum"])
@pytest.mark.parametrize("optimizer", ["sgd", "adam", "adamw"])
@pytest.mark.parametrize("size", [1e-4, 5.0])
def test_berts_update_over_replicas_and_micro_batches(reduction, optimizer, size):
    """The app's arithmetic, in its order, with gradients near epsilon and with clipped ones."""
    config = {**BERT, "optimizer": optimizer, "reduction_type": reduction, "lr_schedule": "custom"}
    function = from_config({**config, "lr_schedule_by_step": {"0": 0.5}})
    gradients = size * np.array([[1.0, 0.0], [2.0, 1e-4], [3.0, 0.0], [4.0, 0.0]])
    scaled, divisor = 8 * gradients.sum(axis=0) / 2, 8 * 2 if reduction == "mean" else 8 / 2
    if optimizer == "sgd":
        step = scaled / divisor
    elif optimizer == "adam":
        step = -stock_adams_step(scaled, 1 / divisor, epsilon=1e-4)
    else:
        g = scaled * min(1, divisor * 2 / np.linalg.norm(scaled)) / divisor
        step = 0.1 * g / (np.sqrt(0.001 * g**2) + 1e-4)
    np.testing.assert_allclose(train(function, [gradients], "graph", replicas=2).w, -0.5 * step, rtol=1e-4)


def test_berts_lengths():
    assert rates(load(BERT), 0, 50, 100, 775, 2000) == [1e-7, 0.0025, 0.01, 1e-7 + (0.01 - 1e-7) / 2, 1e-7]
    assert changed(BERT, "warmup=1.0").to_config()["warmup"]["steps"] == 1
    assert changed(BERT, "device_iterations=300").to_config()["total_steps"] == 900
    squad = changed(BERT, "task=SQuAD", "num_train_steps=null", "epochs=2.5", num_examples=170).to_config()
    assert (squad["total_steps"], squad["first_step"]) == (25, 1)
    derived = changed(BERT, "gradient_accumulation_count=null", "global_batch_size=96", "pipeline_stages=[[a],[b]]")
    assert derived.to_config()["gradient_accumulation_count"] == 16
    assert changed(BERT, "optimizer=lamb", "use_nvlamb=true").to_config()["clip_norm"] == 1


BERTS_CURVES = {
    "lr_power=1": lambda s, w, t: max(1e-7, 0.01 * (s / w if s <= w else (t - s - 1) / (t - w))),
    "lr_schedule=cosine_decay lr_power=1": lambda s, w, t: max(
        1e-7, 0.01 * (s / w if s <= w else (1 + math.cos(math.pi * (s - w) / (t - w))) / 2)
    ),
    "lr_schedule=natural_exponential decay_steps=3 decay_rate=0.5": lambda s, w, t: (
        0.01 * (s / w if s <= w else math.exp(-0.5 * ((s - w) // 3)))
    ),
    "lr_schedule=custom lr_schedule_by_step={0: 3, 6: 2}": lambda s, w, t: 3 - (s >= 6),
}


@pytest.mark.parametrize("curve", BERTS_CURVES)
@pytest.mark.parametrize("warmup", [4, 5])
@pytest.mark.parametrize("task", ["pretraining", "SQuAD"])
def test_bert_has_one_rate_for_each_device_loop(task, warmup, curve):
    """Pretraining reads its schedule at the loop's first update, and fine-tuning at the loop's number."""
    settings = f"task={task}", "device_iterations=4", "num_train_steps=20", f"warmup={warmup}"
    result = changed(BERT, *settings, *re.split(r" (?=\w+=)", curve))
    total, first = (20, 0) if task == "pretraining" else (80, result.to_config()["first_step"])
    read_at = [update // 4 * 4 if task == "pretraining" else update // 4 + 1 for update in range(total)]
    assert [BERTS_CURVES[curve](step, warmup, total) for step in read_at] == rates(result, *range(first, first + total))


def test_berts_loss_scale_by_step():
    settings = "optimizer=sgd", "loss_scaling_by_step={0: 1, 2: 512}", "replicas=1", "gradient_accumulation_count=1"
    function, scales = changed(BERT, *settings, overrides={"learning_rate": 1}).function, []
    weight = tf.Variable(0.0)
    for _ in range(3):
        function.optimizer().minimize(lambda: 2 * weight)
        scales.append(float(function.metrics["loss_scale"]))
    assert (scales, weight.numpy()) == ([1, 1, 512], -6)


def test_berts_lamb_takes_three_norms_of_a_fused_weight():
    settings = "optimizer=lamb", "weight_decay_rate=0.1", "replicas=1", "gradient_accumulation_count=1"
    value, gradient = np.random.RandomState(0).normal(size=(2, 2, 6)) * [1, 1, 5, 5, 0.1, 0.1]
    function = changed(BERT, *settings, overrides={"learning_rate": 0.5}).function
    _, history = updated(function, {"qkv_weight": value}, [{"qkv_weight": gradient}])
    u = 0.1 * gradient / (np.sqrt(0.001 * gradient**2) + 1e-4) + 0.1 * value
    ratios = [np.linalg.norm(value[:, i : i + 2]) / np.linalg.norm(u[:, i : i + 2]) for i in (0, 2, 4)]
    np.testing.assert_allclose(history[0][0], value - 0.5 * np.repeat(ratios, 2) * u, rtol=1e-4)
    with pytest.raises(ConfigError, match=r"fused_qkv.*three equal parts"):
        updated(ipu_optim.lamb(1, fused_qkv=["qkv"]), {"qkv": [1.0, 2.0]}, [{"qkv": [1, 1]}])


def test_the_cnns_add_their_decay_to_the_gradient_before_lars():
    settings = "optimiser=LARS", "weight_decay=0.5", "lars_weight_decay=0.25", "gradient_accumulation_count=1"
    function = changed(CNNS, *settings, overrides={"learning_rate": 1}).function
    w, g, names = np.array([3.0, 4.0]), np.array([1.0, -1.0]), ("kernel", "bias", "gamma")
    _, history = updated(function, dict.fromkeys(names, w), [dict.fromkeys(names, g)])
    decayed = g + 0.5 * w
    kernels = 0.001 * 5 / (np.linalg.norm(decayed) + 0.25 * 5) * (decayed + 0.25 * w)
    np.testing.assert_allclose(history[0], w - [kernels, decayed, g], rtol=1e-6)


@pytest.mark.parametrize(
    ("config", "settings"),
    [
        *((BERT, [f"optimizer={name}"]) for name in ("adamw", "lamb")),
        *((CNNS, [f"optimiser={name}", "abs_learning_rate=1", "weight_decay=0.1"]) for name in ("SGD", "LARS")),
        (CNNS_TF2, ["optimizer=lars", "optimizer-params={momentum: 0, weight_decay: 1, eeta: 1, epsilon: 0}"]),
        (BERT_TF2, []),
        (RETURNN, ["backend=torch", "optimizer={class: adamw, weight_decay: 0.1}"]),
    ],
)
def test_an_apps_own_patterns_need_not_match(config, settings):
    lists = spec_of(load(changed(config, *settings).to_config()).function).patterns.values()
    assert {patterns[-1] for patterns in lists} == {"(?!)"}


def test_gardens_decay():
    config = {"optimizer": {"type": "sgd", "sgd": {"decay": 1}}, "learning_rate": {"type": "constant"}}
    assert rates(load(config), 0, 9) == [0.1, 0.01]
    cosine = changed(OPTIMIZER_CONFIG, "optimizer={type: sgd, sgd: {decay: 0.02}}", "warmup.type=null")
    assert rates(cosine, 150) == [0.2 / 4]


def test_cnn_defaults_and_lengths():
    peak = 32 * 2**-11
    assert rates(load(CNNS), 0, 50, 500, 501, 751) == [0, peak / 2, peak, peak / 10, peak / 100]
    assert load(CNNS).to_config()["exclude_from_weight_decay"] == ["beta", "gamma", "(?!)"]
    assert changed(CNNS, "epochs=null", num_examples=1600).to_config()["warmup"]["steps"] == 50
    lars = changed(CNNS, "optimiser=LARS", "abs_learning_rate=1", "variable_filter=[a.b]").to_config()
    assert (lars["weight_decay"], lars["var_list"]) == (1e-4, [r"a\.b"])
    assert changed(CNNS, "dataset=null", "data_dir=/data/CIFAR10").to_config()["weight_decay"] == 1e-6


def test_garden_layouts():
    bare = from_config(OPTIMIZER_CONFIG)
    assert from_config({"optimizer_config": OPTIMIZER_CONFIG}) == bare
    assert from_config(GARDEN) == from_config(OPTIMIZER_CONFIG, total_steps=300, loss_scale="dynamic")
    overlay = {"learning_rate": {"cosine": {"initial_learning_rate": 0.8}}, "warmup": {"type": None}}
    for top in (overlay, {"optimizer_config": overlay}, {"trainer": {"optimizer_config": overlay}}):
        for base in (OPTIMIZER_CONFIG, {"optimizer_config": OPTIMIZER_CONFIG}, GARDEN):
            assert rates(load(top, base=base), 0, 150) == [0.8, 0.4]


def test_gardens_include_list_takes_back_exclusions(mode):
    lists = "optimizer.adamw.exclude_from_weight_decay=[norm]", "optimizer.adamw.include_in_weight_decay=['gamma:0$']"
    function = changed(OPTIMIZER_CONFIG, *lists, overrides={"learning_rate": 1}).function
    result = train(function, [[0.0]] * 3, mode, initial=[1.0] * 3, names=["kernel", "norm/gamma", "norm/beta"])
    assert result.weights == pytest.approx([0.9, 0.9, 1.0])


def test_deepmd_backends_and_older_keys():
    assert load(DEEPMD).function == ipu_optim.adamw(
        {
            "schedule": "exponential",
            "initial": 1e-3,
            "decay_rate": 0.1,
            "decay_steps": 500,
            "staircase": True,
            "minimum": 1e-5,
        },
        epsilon_after_correction=True,
        weight_decay=0.001,
        clip_norm=5,
        total_steps=1000,
    )
    assert changed(DEEPMD, "optimizer=null").to_config()["scale_learning_rate"] == "linear"
    assert changed(DEEPMD, "optimizer=null", "training.opt_type=AdamW").function == load(DEEPMD).function
    assert rates(changed(DEEPMD, "training.warmup_steps=100", "training.warmup_start_factor=0.5"), 0, 100) == [
        5e-4,
        1e-3,
    ]
    linear = changed(DEEPMD, "learning_rate={type: wsd, start_lr: 1, stop_lr: 0.5, decay_type: linear}")
    assert rates(linear, 900, 950, 2000) == [1, 0.75, 0.5]


def test_deepmd_defaults_follow_the_keys_that_show_a_version():
    assert rates(changed(DEEPMD, "learning_rate.stop_lr=null"), 1000) == [5e-8]
    assert rates(changed(DEEPMD, "learning_rate.stop_lr=1e-13"), 1000) == [1e-10]
    first = changed(DEEPMD, "learning_rate.stop_lr=null", "training.systems=[data]", ignore=["stop_lr"])
    assert rates(first, 1000) == [5e-8]
    both = changed(DEEPMD, "optimizer.adam_beta1=0.5", "training.adam_beta1=0.7")
    assert both.to_config()["beta1"] == 0.7 and "optimizer.adam_beta1: 0.5 is not used" in both.warnings[0]


def test_deepmd_sums_batches_and_moves_its_schedule_with_updates():
    result = changed(DEEPMD, "training.acc_freq=2")
    config = result.to_config()
    assert (config["gradient_accumulation_count"], config["reduction"], config["total_steps"]) == (2, "sum", 500)
    assert rates(result, 499, 500) == [1e-3, 1e-4]


TORCH = {"backend": "torch", "learning_rate": 0.1, "optimizer": {"class": "adam"}}


@pytest.mark.representatives(1)
@pytest.mark.parametrize(
    ("block", "pytorchs"),
    [
        ({"class": "AdamW"}, [0.824279, -0.15101]),
        ({"class": "adam", "weight_decay": 0.5, "amsgrad": True}, [0.717675, 0.0480579]),
        ({"class": "adam", "weight_decay": 0.5, "decoupled_weight_decay": True}, [0.696162, -0.143337]),
        ({"class": "nadam", "betas": [0.8, 0.9]}, [0.908189, -0.126853]),
        ({"class": "adagrad"}, [0.928462, -0.188054]),
        ({"class": "rmsprop", "alpha": 0.9, "centered": True}, [0.761974, -0.19909]),
        ({"class": "torch.optim.SGD", "momentum": 0.5, "nesterov": True}, [0.95975, -5.375e-09]),
    ],
)
def test_returnn_on_pytorch(block, pytorchs):
    """The expected weights are those of `torch.optim` 2.13."""
    function = from_config({**TORCH, "optimizer": block})
    gradients = [[0.3, 1e-8], [-0.1, 2e-8], [0.01, 0.0]]
    result = train(function, [gradients, [0.0] * 3], "graph", initial=[[1.0, 0.0], 0.0], names=["kernel", "bias"])
    assert result.w == pytest.approx(pytorchs, rel=1e-4)


def test_pytorchs_rmsprop_applies_the_rate_after_the_momentum():
    block = {"class": "rmsprop", "alpha": 0.75, "momentum": 0.5}
    rate = {"schedule": "stepwise", "boundaries": [0], "values": [1, 0.1]}
    _, history = updated(from_config({**TORCH, "optimizer": block}, learning_rate=rate), {"w": 0.0}, [{"w": 2}] * 2)
    first, second = 2 / math.sqrt(1), 2 / math.sqrt(1.75)
    assert history[-1][0] == pytest.approx(-first - 0.1 * (0.5 * first + second))


def test_returnn_sums_over_workers():
    config = {"learning_rate": 1, "optimizer": {"class": "sgd"}, "use_horovod": True}
    assert train(from_config(config), [[1.0, 3.0]], "graph", replicas=2).w == -4
    assert from_config({**config, "horovod_avg_grad": True}) == ipu_optim.sgd(1)


def test_returnn_on_pytorch_in_float16():
    scaler = changed(TORCH, "torch_amp={dtype: float16, grad_scaler: {init_scale: 8, growth_interval: 5}}")
    assert scaler.to_config()["loss_scale"] == {"initial": 8, "growth_interval": 5}
    assert changed(TORCH, "torch_amp=float16", "grad_scaler.enabled=false").function == from_config(TORCH)
    assert changed(TORCH, "torch_amp=float16").to_config()["loss_scale"] == {"initial": 65536}
    for settings in (["torch_amp=bfloat16"], ["torch_amp={dtype: float16, grad_scaler: null}"]):
        assert changed(TORCH, *settings).function == from_config(TORCH)
    assert changed(TORCH, "num_allowed_consec_invalid_gradient_steps=5").to_config()["skip_nonfinite"]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"nadam": True}, {"optimizer": "nadam", "epsilon": 1e-16}),
        ({"adam": "yes", "optimizer_epsilon": "1e-6"}, {"optimizer": "adam", "epsilon": 1e-6}),
        ({"optimizer": {"class": "AdamOptimizer", "epsilon": 0.1}}, {"optimizer": "adam", "epsilon": 0.1}),
        ({"rmsprop": 0.5, "momentum": 0.8}, {"optimizer": "rmsprop", "decay": 0.5, "momentum": 0.8, "epsilon": 1e-16}),
        ({"network": {"output": {"eval": len}}, "momentum": 0.5}, {"optimizer": "sgdm", "momentum": 0.5}),
        (
            {"optimizer": {"class": "momentum", "momentum": 0.9, "use_nesterov": True}},
            {"optimizer": "sgdm", "nesterov": True},
        ),
        ({"optimizer": {"class": "sgd", "learning_rate_multiplier": 2}}, {"optimizer": "sgd", "learning_rate": 1}),
        ({"adagrad": True, "gradient_clip_norm": 2}, {"optimizer": "adagrad", "clip_tensor_norm": 2}),
        ({"gradient_clip_global_norm": 2, "gradient_clip": 0}, {"optimizer": "sgd", "clip_norm": 2}),
        ({"accum_grad_multiple_step": 3}, {"optimizer": "sgd", "gradient_accumulation_count": 3, "reduction": "sum"}),
    ],
)
def test_returnn_optimizers(settings, expected):
    assert from_config({"learning_rate": 0.5, **settings}).to_config() == {"learning_rate": 0.5, **expected}


def test_returnns_newbob_is_the_trainers():
    assert load(RETURNN).function == ipu_optim.nadam(0.01, beta1=0.8, epsilon=1e-16, clip_value=5)
    rule = {"mode": "multi_epoch", "window": 3, "preset_rates": [0.001]}
    assert load(RETURNN).sections == {"trainer": {"epochs": 20, "newbob": rule}}


@pytest.mark.parametrize("case", newbob_cases())
def test_translated_newbob_gives_returnns_rates(case):
    config = load(case["settings"]).to_config()
    rule, history = newbob.parse("newbob", config["trainer"]["newbob"]), []
    for epoch in range(len(case["learning_rates"])):
        history.append(rule.next_rate(config["learning_rate"], history, case["errors"][:epoch]))
    assert history == pytest.approx(case["learning_rates"])


WARNED = [
    ({"lr": 2, "replica": 2}, [], "lr: 2 is a factor"),
    (CONFORMER, ["lr=null"], "warmup_steps: 4 is not used"),
    (CONFORMER, ["loss_scale=null"], "loss_scale is empty, so the app's default is used: 512"),
    (BERT, ["optimizer=momentum", "weight_decay_rate=0.1"], "weight_decay_rate: 0.1 is not used"),
    (OPTIMIZER_CONFIG, ["optimizer.adamw.include_in_weight_decay=[a]"], "every variable decays"),
    (GARDEN, ["runtime={loss_scale: 128}"], "runtime.loss_scale: 128 is not used"),
    ({"adam": True, "learning_rate_file": "lr.log"}, [], "learning_rate is not set.*default of 1"),
    (RETURNN, ["momentum=0.5"], "momentum: 0.5 is not used by nadam"),
    (TORCH, ["optimizer_epsilon=0.1"], "optimizer_epsilon: 0.1 is not used"),
    (CNNS_TF2, ["auto-loss-scaling=true"], "loss-scaling: 4 is not used"),
    (CNNS_TF2, ["training=false"], "trains nothing"),
    (BERT_TF2, ["num_epochs=1"], "loss_scaling: 16 is not used"),
    (KERAS_ADAM, ["config.learning_rate.config.warmup_steps=5"], "there is no warmup_target"),
    (BERT, ["task=SQuAD", "loss_scaling_by_step={0: 2}"], "only pretraining reads it"),
    (DEEPMD, ["learning_rate.scale_by_worker=sqrt"], "only its TensorFlow trainer reads it"),
    (KERAS_ADAM, ["config.use_ema=false", "config.clipvalue=1"], "clipvalue: 1 is not used, as in Keras 2.11"),
]


@pytest.mark.parametrize(("config", "settings", "message"), WARNED, ids=[message for *_, message in WARNED])
def test_what_the_app_does_too_gets_a_warning(config, settings, message):
    (warning,) = changed(config, *settings).warnings
    assert re.search(message, warning), warning


REFUSED = [
    (BERT, ["num_train_steps=null"], "num_train_steps is missing.*total_steps="),
    (BERT, ["optimizer=custom"], "optimizer: 'custom'.*optimizer="),
    (BERT, ["warmup=1.5"], "warmup: 1.5 .*whole number"),
    (BERT, ["lr_schedule=custom", "lr_schedule_by_step={5: 1}"], "no rate for the first step"),
    (CNNS, ["iterations=null"], "num_examples=.*1281167"),
    (CNNS, ["optimiser=LARS"], "base_learning_rate_exponent is missing"),
    (CNNS, ["lr_schedule=exponential"], "lr_decay_rate is missing"),
    (DEEPMD, ["training={numb_epoch: 3}"], "training.numb_epoch.*total_steps="),
    (DEEPMD, ["training.stop_batch=5"], "training.stop_batch: 5 .*numb_steps means the same"),
    (DEEPMD, ["learning_rate.stop_lr_ratio=0.1"], "stop_lr is set too"),
    (DEEPMD, ["optimizer.type=LKF"], "optimizer.type: 'LKF'.*optimizer="),
    (OPTIMIZER_CONFIG, ["learning_rate.cosine.decay_steps=null"], "cosine.decay_steps is missing.*base="),
    (RETURNN, ["optimizer=null", "adadelta=true"], "adadelta: True .*optimizer="),
    (RETURNN, ["learning_rate_control=plateau"], "learning_rate_control: 'plateau' .*newbob_abs"),
    (RETURNN, ["learning_rates='[0.1] * 3'"], "learning_rates: .*never runs code"),
    (RETURNN, ["learning_rates={0: 1}"], "learning_rates: 0 .*>= 1"),
    (KERAS_ADAM, ["class_name=Nadam"], "does not show its version.*config.decay=0.*config.use_ema=false"),
    (
        OPTIMIZER_CONFIG,
        ["learning_rate={type: step_cosine_with_offset, step_cosine_with_offset: {boundaries: [5], values: [1]}}"],
        "boundaries: .*Start at 0",
    ),
    (BERT, ["micro_batch_size=null", "gradient_accumulation_count=null", "gradient_acumulation_count=2"], "Did you"),
    (TORCH, ["backend=pytorch"], "backend: 'pytorch' .*Did you mean 'torch'"),
    (CNNS_TF2, ["gradient-accumulation-count=2"], "global-batch-size is set too"),
    (CNNS_TF2, ["global-batch-size=10"], "global-batch-size: 10 .*makes 50 already"),
    (CNNS_TF2, ["dataset=flowers"], "size is missing.*num_examples="),
    (CNNS_TF2, ["precision=32.16"], "precision: 32.16 .*16.16, 16.32, 32.32"),
    (CNNS_TF2, ["optimizer=lars"], "weight_decay and .*epsilon and .*eeta are missing"),
    (BERT_TF2, ["total_num_train_samples=null", "num_epochs=2"], "num_examples=.*total_steps="),
    (BERT_TF2, ["total_num_train_samples=null", "max_seq_length=64"], "total_num_train_samples is missing"),
    (BERT_TF2, ["total_num_train_samples=15"], "15 examples are fewer than the 16"),
    (KERAS_ADAM, ["class_name=Ftrl"], "class_name: 'Ftrl' .*optimizer="),
    (KERAS_ADAM, ["module=my_project.optimizers"], "only Keras's own"),
    (KERAS_ADAM, ["config.learning_rate.class_name=Noam"], "'Noam' .*learning_rate="),
]


@pytest.mark.parametrize(("config", "settings", "message"), REFUSED, ids=[message for *_, message in REFUSED])
def test_what_cannot_be_built_says_what_to_do(config, settings, message):
    with pytest.raises(ConfigError, match=message):
        changed(config, *settings)
