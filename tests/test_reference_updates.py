"""Every algorithm against trajectories from the real implementations."""

import numpy as np
import pytest
import tensorflow as tf

import ipu_optim
from tests.harness import updated
from tests.shared import needs_shared, reference

pytestmark = needs_shared
DATA = reference("updates.json", {"cases": []})

BIAS = {"exclude_from_weight_decay": ["bias"]}
KERAS = {"epsilon": 1e-7}
KERAS_RMS = {"initial_mean_square": 0}
BERT = {"weight_decay": 0.01, "loss_scale": 512, "epsilon": 1e-6}
BERT_LAMB = {
    **BERT,
    "exclude_from_weight_decay": ["bias", "beta"],
    "exclude_from_layer_adaptation": ["bias", "beta", "gamma"],
}
LARS = {"weight_decay": 0.01, **BIAS}
OURS = {
    "v1_sgd": ("sgd", {}),
    "v1_momentum": ("sgdm", {}),
    "v1_momentum_nesterov": ("sgdm", {"nesterov": True}),
    "v1_adam_conformer": ("adam", {"beta2": 0.98, "epsilon": 1e-6}),
    "v1_adam_defaults": ("adam", {}),
    "v1_rmsprop_defaults": ("rmsprop", {}),
    "v1_rmsprop_momentum": ("rmsprop", {"momentum": 0.9, "epsilon": 1e-3}),
    "v1_rmsprop_centered": ("rmsprop", {"momentum": 0.9, "epsilon": 1e-3, "centered": True}),
    "v1_adagrad": ("adagrad", {}),
    "conformer_adaml": ("adaml", {"loss_scale": 1024}),
    "conformer_adaml_unscaled": ("adaml", {}),
    # The app leaves Adam's gradients scaled, which is the same as a smaller epsilon.
    "conformer_adam_scaled": ("adam", {"beta2": 0.98, "epsilon": 1e-6 / 512, "loss_scale": 512}),
    "bert_lamb": ("lamb", {**BERT_LAMB, "bias_correction": False}),
    "bert_lamb_debiased": ("lamb", BERT_LAMB),
    "bert_adamw_fp16": ("adamw", {**BERT, **BIAS, "bias_correction": False}),
    "cnns_lars": ("lars", {**LARS, "denominator": "sum_of_norms"}),
    "returnn_nadam": ("nadam", {}),
    "returnn_nadam_eps1e-16": ("nadam", {"epsilon": 1e-16}),
    "keras_sgd_momentum": ("sgdm", {"rate_in_momentum": True}),
    "keras_sgd_nesterov": ("sgdm", {"rate_in_momentum": True, "nesterov": True}),
    "keras_adam": ("adam", KERAS),
    "keras_adam_amsgrad": ("adam", {**KERAS, "beta2": 0.9, "amsgrad": True}),
    "keras_rmsprop": ("rmsprop", {**KERAS, **KERAS_RMS, "epsilon_inside_root": False}),
    "keras_rmsprop_momentum": ("rmsprop", {**KERAS_RMS, "momentum": 0.9, "epsilon": 0.002}),
    "keras_adagrad": ("adagrad", KERAS),
    "keras_nadam": ("nadam", {**KERAS, "momentum_decay": 0.004}),
    "garden_adamw": ("adamw", {**KERAS, **BIAS, "weight_decay": 0.1, "clip_norm": 1}),
    "garden_adamw_unclipped": ("adamw", {**KERAS, **BIAS, "weight_decay": 0.1}),
    "garden_lamb": ("lamb", {**BIAS, "weight_decay": 0.01}),
    "garden_lamb_defaults": ("lamb", {}),
    "garden_lars": ("lars", LARS),
    "garden_lars_nesterov": ("lars", {**LARS, "nesterov": True}),
    "garden_lars_popular_momentum": ("lars", {**LARS, "rate_in_momentum": False}),
    "keras3_sgd_momentum": ("sgdm", {"rate_in_momentum": True}),
    "keras3_nadam": ("nadam", {**KERAS, "momentum_decay": 1}),
    "keras3_adamw": ("adamw", {**KERAS, "weight_decay": 0.1}),
}


def test_every_reference_case_is_covered():
    # That one debiases its first update as if it were the second, which we do not imitate.
    assert {case["name"] for case in DATA["cases"]} - set(OURS) == {"bert_mpadamw_debiased_fp16"}


@pytest.mark.parametrize("name", OURS)
def test_trajectory(name):
    (case,) = (case for case in DATA["cases"] if case["name"] == name)
    names, dtype = list(DATA["initial_weights"]), tf.as_dtype(case.get("dtype", "float32"))
    factory, options = OURS[name]
    function = ipu_optim.get(factory)(lambda step: tf.gather(np.float32(case["learning_rates"]), step), **options)
    _, history = updated(function, DATA["initial_weights"], DATA["gradients"], dtype)
    assert len(history) == len(case["weights"])
    for ours, theirs in zip(history, case["weights"]):
        for value, key in zip(ours, names):
            np.testing.assert_allclose(value, theirs[key], rtol=0, atol=2e-3 if dtype == tf.float16 else 2e-6)
