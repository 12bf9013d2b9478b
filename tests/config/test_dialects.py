"""What each app does with its settings, in the cases that the real files do not reach."""

import math
import re
import warnings

import numpy as np
import pytest

import ipu_optim
from ipu_optim import ConfigError, ConfigWarning, from_config
from ipu_optim.config.loading import load
from ipu_optim.config.overrides import apply_settings
from ipu_optim.training import newbob
from tests.config.samples import BERT, CNNS, CONFORMER, DEEPMD, GARDEN, OPTIMIZER_CONFIG, RETURNN
from tests.harness import train
from tests.shared import newbob_cases

pytestmark = pytest.mark.filterwarnings("error::ipu_optim.ConfigWarning")


def changed(config, *settings, **arguments):
    return load(apply_settings(config, settings), **arguments)


def rates(result, *steps):
    return pytest.approx([result.function.learning_rate_at(step) for step in steps], rel=1e-9)


def test_three_conformer_keys_with_the_rate_from_the_last_stage(mode):
    function = from_config({"optimizer": "AdamL", "loss_scale": 512, "replica": 2})
    assert function == ipu_optim.adaml(loss_scale=512, replicas=2, outputs=("learning_rate", "loss"))
    result = train(
        function,
        [[1.0, 3.0]],
        mode,
        replicas=2,
        extra=[np.float32([0.5, 0.5])],
        returns=lambda loss, lr: (lr, loss, 0.0),
    )
    assert result.w == pytest.approx(-0.5 * 0.2 / (math.sqrt(0.004) + 1e-6), rel=1e-4)


def test_conformers_sgdm_gets_true_gradients_summed_from_step_one(mode):
    with pytest.warns(ConfigWarning, match="loss_scale: 512 .* Results will differ: its steps are 512 times"):
        function = from_config({**CONFORMER, "optimizer": "sgdm"})
    first, second = (2 * 16**-0.5 * step * 4**-1.5 for step in (1, 2))
    assert train(function, [[1.0] * 4], mode).w == pytest.approx(-2 * (first + 1.9 * second))


@pytest.mark.parametrize("reduction", ["mean", "sum"])
@pytest.mark.parametrize("optimizer", ["sgd", "adamw"])
@pytest.mark.parametrize("size", [1e-4, 5.0])
def test_berts_update_over_replicas_and_micro_batches(reduction, optimizer, size):
    """The app's arithmetic, in its order, with gradients near epsilon and with clipped ones."""
    warnings.filterwarnings("ignore", "exclude_from_weight_decay.* matches none")  # The model has no bias.
    config = {**BERT, "optimizer": optimizer, "reduction_type": reduction, "lr_schedule": "custom"}
    function = from_config({**config, "lr_schedule_by_step": {"0": 0.5}})
    gradients = size * np.array([[1.0, 0.0], [2.0, 1e-4], [3.0, 0.0], [4.0, 0.0]])
    scaled, divisor = 8 * gradients.sum(axis=0) / 2, 8 * 2 if reduction == "mean" else 8 / 2
    if optimizer == "sgd":
        step = scaled / divisor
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


def test_cnn_defaults_and_lengths():
    peak = 32 * 2**-11
    assert rates(load(CNNS), 0, 50, 500, 501, 751) == [0, peak / 2, peak, peak / 10, peak / 100]
    assert load(CNNS).to_config()["exclude_from_weight_decay"] == ["beta", "gamma"]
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
    with pytest.warns(ConfigWarning, match="learning_rate_control, newbob_multi_num_epochs, learning_rates.*train"):
        assert from_config(RETURNN) == ipu_optim.nadam(0.01, beta1=0.8, epsilon=1e-16, clip_value=5)
    rule = {"mode": "multi_epoch", "window": 3, "preset_rates": [0.001]}
    assert load(RETURNN).sections == {"trainer": {"epochs": 20, "newbob": rule}}


@pytest.mark.parametrize("case", newbob_cases())
def test_translated_newbob_gives_returnns_rates(case):
    config = load(case["settings"]).to_config()
    rule, history = newbob.parse("newbob", config["trainer"]["newbob"]), []
    for epoch in range(len(case["learning_rates"])):
        history.append(rule.next_rate(config["learning_rate"], history, case["errors"][:epoch]))
    assert history == pytest.approx(case["learning_rates"])


GARDEN_TYPE = "optimizer.type=sgd"
WARNED = [
    (CONFORMER, ["optimizer=adam"], "loss_scale: 512 .*epsilon acts 512 times smaller"),
    ({"lr": 2, "replica": 2}, [], "lr: 2 is a factor"),
    (CONFORMER, ["lr=null"], "warmup_steps: 4 is not used"),
    (CONFORMER, ["loss_scale=null"], "loss_scale is empty, so the app's default is used: 512"),
    (CONFORMER, ["replcia=2"], "replcia: 2 is not read. Did you mean 'replica'"),
    (CONFORMER, ["clip_norm=1"], "clip_norm: 1 is not read.*override"),
    (BERT, ["optimizer=adam"], "Results will differ: the app divides the rate by 16"),
    (BERT, ["optimizer=momentum", "weight_decay_rate=0.1"], "weight_decay_rate: 0.1 is not used"),
    (BERT, ["use_debiasing=true"], "use_debiasing.*counts from 2"),
    (BERT, ["optimizer=lamb"], "use_qkv_split is off"),
    (BERT, ["loss_scaling_by_step={0: 2}"], "loss_scaling_by_step.* not honoured"),
    (BERT, ["task=GLUE", "device_iterations=2"], "device_iterations: 2 .*2 times more slowly"),
    (CNNS, ["optimiser=LARS", "abs_learning_rate=1", "weight_decay=0.1"], "weight_decay: 0.1 .*added, to 0.1001"),
    (CNNS, ["proxy_norm=true"], "proxy_norm: True is not honoured"),
    (OPTIMIZER_CONFIG, [GARDEN_TYPE, "optimizer.sgd.decay=0.1"], "optimizer.sgd.decay: 0.1 is not honoured"),
    (OPTIMIZER_CONFIG, [GARDEN_TYPE, "optimizer.sgd={clipnorm: 1, clipvalue: 1}"], "clipvalue: 1 is applied after"),
    (OPTIMIZER_CONFIG, ["optimizer.adamw.layer_decay=0.5"], "layer_decay: 0.5 is not honoured"),
    (OPTIMIZER_CONFIG, ["optimizer.adamw.include_in_weight_decay=[a]"], "every variable decays"),
    (OPTIMIZER_CONFIG, ["optimizer.adamw.exclude_from_weight_decay=bias"], "'bias' is read as one pattern"),
    (OPTIMIZER_CONFIG, ["ema.trainable_weights_only=false"], "trainable_weights_only: False is not honoured"),
    (GARDEN, ["task.losses.l2_weight_decay=1e-4"], "l2_weight_decay: 0.0001 .*Add it to your loss"),
    (GARDEN, ["runtime={loss_scale: 128}"], "runtime.loss_scale: 128 is not used"),
    (GARDEN, ["trainer.optimizer_config.optimizer.adamw={}"], "weight_decay_rate 0, gradient_clip_norm 1.*base="),
    (GARDEN, ["optimizer=adam"], "optimizer: 'adam' is not read"),
    (OPTIMIZER_CONFIG, ["clip_norm=1"], "clip_norm: 1 is not honoured"),
    (DEEPMD, ["clip_norm=1"], "clip_norm: 1 is not read"),
    (DEEPMD, ["training.acc_freq=2"], "training.acc_freq: 2 is not honoured"),
    ({"adam": True, "learning_rate_file": "lr.log"}, [], "learning_rate is not set.*default of 1"),
    (RETURNN, ["gradient_noise=0.1"], "gradient_noise: 0.1 is not honoured"),
    (RETURNN, ["gradient_nan_inf_filter=true"], "skips the whole update"),
    (RETURNN, ["momentum=0.5"], "momentum: 0.5 is not used by nadam"),
]


@pytest.mark.parametrize(("config", "settings", "message"), WARNED, ids=[message for *_, message in WARNED])
def test_what_is_not_honoured_is_named(config, settings, message):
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
]


@pytest.mark.parametrize(("config", "settings", "message"), REFUSED, ids=[message for *_, message in REFUSED])
def test_what_cannot_be_built_says_what_to_do(config, settings, message):
    with pytest.raises(ConfigError, match=message):
        changed(config, *settings)
