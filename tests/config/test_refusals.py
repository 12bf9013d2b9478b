"""A setting that cannot be honoured is refused, and `ignore` reads the config without it."""

import json
import re

import pytest
from click.testing import CliRunner

import ipu_optim
from ipu_optim import ConfigError, from_config
from ipu_optim.cli import main
from ipu_optim.config.loading import describe, load
from ipu_optim.config.overrides import apply_settings
from ipu_optim.config.translation import translate
from ipu_optim.training import settings as training_settings
from tests.config.samples import (
    BERT,
    BERT_TF2,
    CNNS,
    CNNS_TF2,
    CONFORMER,
    DEEPMD,
    GARDEN,
    KERAS_ADAM,
    NATIVE,
    OPTIMIZER_CONFIG,
    RETURNN,
)

pytestmark = pytest.mark.filterwarnings("error::ipu_optim.ConfigWarning")
PLAIN_RETURNN = {"learning_rate": 1, "learning_rate_control": "constant", "optimizer": {"class": "adam"}}
TORCH = {**PLAIN_RETURNN, "backend": "torch"}
KERAS_AVERAGE = apply_settings(KERAS_ADAM, ["config.use_ema=true"])
GARDEN_SGD = apply_settings(OPTIMIZER_CONFIG, ["optimizer={type: sgd, sgd: {global_clipnorm: 1}}"])
REFUSED = [
    (CONFORMER, "replcia=2", "Did you mean 'replica'"),
    (CONFORMER, "clip_norm=1", "pass it as an override"),
    (BERT, "use_debiasing=true", "as if it were the second"),
    ({**BERT, "optimizer": "momentum"}, "loss_scaling_by_step={0: 1, 5: 2}", "scaled gradients in its state"),
    (BERT_TF2, "optimizer_opts.beta1=0.5", "no counterpart"),
    (CNNS, "proxy_norm=true", "normalises the proxies"),
    (CNNS_TF2, "optimizer-params.clipnorm=1", "no counterpart"),
    (CNNS_TF2, "norm-layer.name=custom_batch_norm", "moving statistics"),
    (GARDEN_SGD, "optimizer.sgd.decay=0.1", "with a warm-up"),
    (GARDEN_SGD, "optimizer.sgd.clipvalue=1", "before global_clipnorm"),
    (OPTIMIZER_CONFIG, "optimizer.adamw.layer_decay=0.5", "no counterpart"),
    (OPTIMIZER_CONFIG, "optimizer.adamw.exclude_from_weight_decay=bias", "each letter"),
    (OPTIMIZER_CONFIG, "optimizer.params={eps: 1}", "go in optimizer.adamw"),
    (OPTIMIZER_CONFIG, "ema.trainable_weights_only=false", "only the weights that train"),
    (OPTIMIZER_CONFIG, "clip_norm=1", "no counterpart"),
    (GARDEN, "task.losses.l2_weight_decay=0.1", "a term of the loss"),
    (GARDEN, "optimizer=adam", "is not read"),
    (DEEPMD, "clip_norm=1", "is not read"),
    (DEEPMD, "learning_rate_dict={a: 1}", "the one rate"),
    (DEEPMD, "training.muon_momentum=0.9", "belongs to an optimizer"),
    (PLAIN_RETURNN, "learning_rats=0.001", "Did you mean 'learning_rates'"),
    (PLAIN_RETURNN, "clip_norm=1", "is not read"),
    (PLAIN_RETURNN, "gradient_noise=0.3", "no counterpart"),
    (PLAIN_RETURNN, "dynamic_learning_rate=noam", "no counterpart"),
    (PLAIN_RETURNN, "gradient_nan_inf_filter=true", "skip_nonfinite=True"),
    (PLAIN_RETURNN, "backend=jax", "only TensorFlow's and PyTorch's"),
    (PLAIN_RETURNN, "use_horovod=true", "sums its workers' gradients"),
    ({**PLAIN_RETURNN, "use_horovod": True, "horovod_avg_grad": True}, "horovod_reduce_type=param", "their weights"),
    ({**PLAIN_RETURNN, "gradient_clip_global_norm": 1}, "gradient_clip=1", "before gradient_clip_global_norm"),
    ({**PLAIN_RETURNN, "accum_grad_multiple_step": 2}, "gradient_clip_global_norm=1", "its last batch alone"),
    (RETURNN, "learning_rate_control_error_measure=dev_error", "trainer.score"),
    ({**RETURNN, "learning_rates": None}, "learning_rates={1: 1, 3: 2}", "every epoch up to the last"),
    (TORCH, "optimizer.maximize=true", "no counterpart"),
    (KERAS_ADAM, "config.gradient_noise=0.1", "no counterpart"),
    (KERAS_AVERAGE, "config.ema_overwrite_frequency=2", "does not replace the weights"),
    (apply_settings(KERAS_ADAM, ["config.gradient_accumulation_steps=2"]), "config.use_ema=true", "at every batch"),
]


@pytest.mark.parametrize(("config", "setting", "cause"), REFUSED, ids=[setting for _, setting, _ in REFUSED])
def test_the_error_names_the_key_the_cause_and_a_way_out_that_works(config, setting, cause):
    changed, key = apply_settings(config, [setting]), setting.partition("=")[0]
    with pytest.raises(ConfigError, match=f"^{key}: .*{re.escape(cause)}") as caught:
        load(changed)
    assert caught.value.key == key and f"ignore=[{key!r}] (--ignore {key})" in str(caught.value)
    assert load(changed, ignore=[key]).function == load(config).function
    assert [refusal.key for refusal in describe(translate(changed)).refusals] == [key]


def test_a_misspelt_rate_is_not_the_default_rate():
    with pytest.raises(ConfigError, match=r"learning_rat: 0\.001 .*Did you mean 'learning_rate'"):
        from_config({"learning_rat": 0.001, "learning_rate_control": "constant", "optimizer": {"class": "sgd"}})


def test_an_apps_real_key_is_no_misspelling():
    keys = {"decouple_constraints_factor": 0.1, "learning_rate_file": "rates.txt", "optimizer_use_locking": True}
    assert from_config({**PLAIN_RETURNN, **keys}) == from_config(PLAIN_RETURNN)
    assert load({**RETURNN, "learning_rate_control_error_measure": "dev_score"}).sections == load(RETURNN).sections


def test_one_error_names_every_key():
    keys = ["gradient_noise", "gradient_clip_avg_norm", "maximize_grad_norm", "extra_updates", "clip_norm"]
    with pytest.raises(ConfigError, match="(?s)" + ".*".join(keys)):
        from_config({**PLAIN_RETURNN, **dict.fromkeys(keys, 1)})


@pytest.mark.parametrize(
    ("config", "override"),
    [
        ({**PLAIN_RETURNN, "clip_norm": 1}, {"clip_norm": 1}),
        ({**PLAIN_RETURNN, "gradient_nan_inf_filter": True}, {"skip_nonfinite": True}),
        ({**PLAIN_RETURNN, "dynamic_learning_rate": "noam"}, {"learning_rate": 0.5}),
        ({**BERT, "use_debiasing": True}, {"bias_correction": False}),
    ],
)
def test_an_override_settles_what_the_file_leaves_open(config, override):
    assert override.items() <= from_config(config, **override).to_config().items()


def test_an_experiments_settings_are_not_guessed():
    block = {"optimizer": {"type": "adamw"}, "learning_rate": {"type": "constant"}}
    config, keys = {"trainer": {"optimizer_config": block}}, ["weight_decay_rate", "gradient_clip_norm", "warmup"]
    with pytest.raises(ConfigError, match="(?s)" + ".*".join(f"{key} is not set.*base=" for key in keys)):
        from_config(config)
    defaults = ipu_optim.adamw(0.1, epsilon=1e-7, clip_norm=1)
    assert from_config(config, base={}) == from_config(config, ignore=keys) == from_config(block) == defaults
    assert from_config(config, weight_decay=0, clip_norm=1, warmup_steps=0) == defaults


def test_newbob_needs_the_trainer():
    for config, keys in (RETURNN, ["learning_rate_control", "learning_rates"]), (load(RETURNN).to_config(), ["newbob"]):
        with pytest.raises(ConfigError, match=f"{keys[0]}: .*`ipu-optim train`.*Newbob as learning_rate="):
            from_config(config)
        assert from_config(config, ignore=keys) == from_config(config, learning_rate=0.01) == load(RETURNN).function
        assert training_settings.load(config)[0]["trainer"]["newbob"]["mode"] == "multi_epoch"


def test_how_ignored_keys_are_written():
    config = apply_settings(GARDEN, ["task.losses.l2_weight_decay=0.1"])
    for ignore in (["L2-Weight-Decay"], "losses.l2_weight_decay", ["task", "task.losses"], {"task.losses"}):
        assert from_config(config, ignore=ignore) == from_config(GARDEN)
    assert config["task"]["losses"] == {"l2_weight_decay": 0.1}
    assert from_config({**NATIVE, "owner": "x", "folder": "y"}, ignore=["owner", "folder"]) == from_config(NATIVE)


def test_an_ignored_key_may_be_evidence_for_a_dialect_or_against_it():
    config = {"learning_rate_control": "newbob", "learning_rate": 1, "optimizer": "adam"}
    assert from_config(config, ignore=["learning_rate_control"]) == ipu_optim.adam(1, epsilon=1e-16)
    config = {"optimizer": "sgd", "replica": 2, "warmup_ratio": 0.1}
    assert load(config, ignore=["warmup_ratio"]).dialect == "graphcore_conformer"


@pytest.mark.parametrize(
    ("ignore", "message"),
    [
        (["warmup_step"], "no such key. Did you mean 'warmup_steps'"),
        (["steps"], "no such key"),
        ([""], "no such key"),
        (["type"], "more than once.*optimizer.type"),
        ([3], "ignore: "),
        (True, "ignore: "),
    ],
)
def test_an_ignored_key_must_name_one_key(ignore, message):
    with pytest.raises(ConfigError, match=message):
        from_config(GARDEN, ignore=ignore)


@pytest.mark.parametrize("command", ["train", "tune"])
def test_the_training_commands_refuse_and_ignore(command, tmp_path):
    (tmp_path / "run.json").write_text(json.dumps({**PLAIN_RETURNN, "gradient_noise": 0.3, "clip_norm": 1}))
    arguments = [command, str(tmp_path / "run.json"), "--run-dir", str(tmp_path / "run")]
    both, one = (CliRunner().invoke(main, arguments + more) for more in ([], ["--ignore", "gradient_noise"]))
    assert re.findall(r"--ignore (\w+)", both.output) == ["gradient_noise", "clip_norm"]
    assert re.findall(r"--ignore (\w+)", one.output) == ["clip_norm"]
    assert both.exit_code == one.exit_code == 1 and not (tmp_path / "run").exists()
