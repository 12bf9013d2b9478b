"""`ipu-optim verify`: its formulas are right, it passes on both backends, and it can fail."""

import json
import os

import numpy as np
import pytest
import tensorflow as tf
from click.testing import CliRunner

import ipu_optim
from ipu_optim.cli import main
from ipu_optim.replicas.device import DeviceReplicas
from ipu_optim.targets.compiler import Compiler
from ipu_optim.verification import checks, reference, running
from tests.sdk import stand_in
from tests.shared import ROOT, needs_shared
from tests.shared import reference as shared_reference

NAMES = [check.name for check in checks.all_checks()]
RECORDED = {
    "sgd": ("v1_sgd", {}),
    "sgdm": ("v1_momentum", {}),
    "adagrad": ("v1_adagrad", {}),
    "rmsprop": ("v1_rmsprop_defaults", {}),
    "adam": ("v1_adam_defaults", {}),
    "adaml": ("conformer_adaml_unscaled", {}),
    "nadam": ("returnn_nadam", {}),
    "adamw": ("keras3_adamw", {"weight_decay": 0.1, "epsilon": 1e-7}),
    "lamb": ("garden_lamb", {"weight_decay": 0.01}),
    "lars": ("garden_lars", {"weight_decay": 0.01}),
}
PEERS = {
    "adafactor": ("torch.optim.Adafactor", {"min_dim_size_to_factor": 1}),
    "lion": ("optax.lion", {}),
    "muon": ("torch.optim.Muon, no bfloat16", {}),
    "schedule_free_adamw": ("schedulefree.AdamWScheduleFree", {}),
}


def verify(*arguments):
    return CliRunner().invoke(main, ["verify", *arguments])


@needs_shared
@pytest.mark.parametrize("name", sorted(set(reference.FORMULAS) - set(PEERS)))
def test_a_formula_follows_the_real_implementation(name):
    data, key = shared_reference("updates.json"), "dense/kernel"
    (case,) = (case for case in data["cases"] if case["name"] == RECORDED[name][0])
    updates = list(zip(case["learning_rates"], (step[key] for step in data["gradients"])))
    for count, recorded in enumerate(case["weights"], 1):
        ours = reference.trained(name, data["initial_weights"][key], updates[:count], **RECORDED[name][1])
        np.testing.assert_allclose(ours, recorded[key], rtol=0, atol=5e-6)


@pytest.mark.parametrize("name", PEERS)
def test_a_formula_follows_optax_or_pytorch(name):
    data, (case, options) = json.loads((ROOT / "tests/data/trajectories.json").read_text()), PEERS[name]
    updates = list(zip(data["rates"], data["gradients"]["tall"]))[: data["after_updates"][1]]
    ours = reference.trained(name, data["initial"]["tall"], updates, weight_decay=0.1, **options)
    np.testing.assert_allclose(ours.ravel(), data["cases"][case][1][: ours.size], rtol=0, atol=1e-6)


@pytest.mark.representatives(3)
@pytest.mark.parametrize("name", NAMES)
def test_a_check_passes_on_the_stand_in(sdk, name):
    result = verify(name)
    assert "1 passed, 0 failed, 0 skipped, on backend ipu.\n" in result.output, result.output
    assert result.exit_code == 0 and not sdk.log.replicas_diverged


def test_the_features_pass_on_the_fallback_which_says_what_that_is_worth():
    features = [name for name in NAMES if name not in ipu_optim.available()]
    result = verify(*features)
    assert f"{len(features)} passed, 0 failed" in result.output, result.output
    assert "says nothing about an IPU" in result.output


def test_a_wrong_kernel_fails(sdk, monkeypatch):
    kernel = tf.raw_ops.ResourceApplyMomentum
    monkeypatch.setattr(tf.raw_ops, "ResourceApplyMomentum", lambda **given: kernel(**{**given, "momentum": 0.89}))
    result = verify("sgdm", "sgd")
    assert result.exit_code == 1 and "1 passed, 1 failed" in result.output
    assert result.output.startswith("sgdm                FAILED   error")


def test_replicas_that_are_not_averaged_fail(sdk, monkeypatch):
    monkeypatch.setattr(DeviceReplicas, "mean", lambda self, tensors: list(tensors))
    assert "FAILED   error" in verify("replicas").output


def test_a_device_that_saturates_float16_fails(sdk, monkeypatch):
    monkeypatch.setattr(running, "expose_overflow", lambda config: None)
    monkeypatch.setattr(Compiler, "require_visible_overflow", lambda self: None)  # As if it ignored its config.
    assert "6 of 6 updates were applied, not 4" in verify("float16-overflow").output


def test_an_error_fails_one_check_and_the_rest_run(sdk, monkeypatch):
    monkeypatch.delattr(sdk, "outlined_function")
    result = verify("outlining", "sgd")
    assert "FAILED   AttributeError" in result.output and "1 passed, 1 failed" in result.output


def test_too_few_ipus_skip_the_replicas(sdk, monkeypatch):
    monkeypatch.setattr(sdk.config, "attachable_ipus", 2)
    result = verify("replicas")
    assert "skipped  cannot attach 4 IPUs" in result.output and result.exit_code == 1
    assert "1 passed" in verify("replicas", "--ipus", "2").output
    result = verify("replicas", "sgd", "--ipus", "1")
    assert "1 passed, 0 failed, 1 skipped" in result.output and result.exit_code == 0


def test_the_ipu_model_skips_what_it_cannot_show(sdk, monkeypatch):
    monkeypatch.setenv("TF_POPLAR_FLAGS", "--use_ipu_model")
    output = verify("sgd", "replicas", "float16-overflow").output
    assert "1 passed, 0 failed, 2 skipped, on backend ipu_model. This is the SDK's emulator" in output


def test_a_registered_optimizer_is_compared_with_the_host(sdk, scratch_registry):
    @ipu_optim.register("adadelta")
    def adadelta(learning_rate):
        return tf.compat.v1.train.AdadeltaOptimizer(learning_rate, epsilon=0.1)

    result = verify("adadelta")
    assert "1 passed" in result.output, result.output


def test_an_unknown_check_lists_the_others():
    result = verify("clpping")
    assert result.exit_code == 2 and "Did you mean 'clipping'?" in result.output


def test_a_device_that_rounds_to_nearest_fails(sdk, monkeypatch):
    monkeypatch.setattr(sdk._device, "_either_neighbour", lambda x: x)
    assert "FAILED   error 1e+00" in verify("rounding").output


def test_a_master_weight_that_trusts_a_second_cast_fails(sdk, monkeypatch):
    def by_casting(master, weight):
        return tf.where(tf.cast(master, weight.dtype) == weight, master, tf.cast(weight, tf.float32))

    monkeypatch.setattr("ipu_optim.step.master_weights.current", by_casting)
    assert "FAILED   error" in verify("rounding-master").output


def test_compiling_needs_the_sdk_but_no_device(monkeypatch):
    monkeypatch.setenv("TF_POPLAR_FLAGS", "")
    assert "needs Graphcore's SDK" in verify("--compile-only").output
    with stand_in.in_use() as sdk:
        monkeypatch.setattr(sdk.config, "attachable_ipus", 0)
        result = verify("--compile-only", "--ipu-version=ipu21", "sgd", "graph-mode")
        assert (result.exit_code, len(sdk.log.programs)) == (0, 2), result.output
        assert "2 compiled, 0 failed" in result.output and "Nothing has run" in result.output
        assert sdk.config.get_ipu_config()[0].device_connection.version == "ipu21"
        monkeypatch.setattr(sdk._poplar, "TILE_BYTES", 0)
        os.environ.pop("TF_POPLAR_FLAGS")
        assert "Out of memory" in verify("--compile-only", "sgd").output
        os.environ.pop("TF_POPLAR_FLAGS")
