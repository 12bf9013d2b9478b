"""The arguments of `from_config`, and what its messages say."""

import copy

import pytest
import tensorflow as tf

import ipu_optim
from ipu_optim import ConfigError, ConfigWarning, from_config
from ipu_optim.config.formats import yaml_text
from ipu_optim.config.loading import load
from ipu_optim.config.overrides import apply_settings
from tests.config.samples import BERT, CNNS, CONFORMER, DEEPMD, GARDEN, NATIVE, OPTIMIZER_CONFIG, SAMPLES

pytestmark = pytest.mark.filterwarnings("error::ipu_optim.ConfigWarning")


def saved(folder, config, name="run.yaml"):
    (folder / name).write_text(yaml_text.dump(config))
    return folder / name


def in_upper_case(value):
    return {key.upper(): in_upper_case(item) for key, item in value.items()} if isinstance(value, dict) else value


@pytest.mark.parametrize("dialect", SAMPLES)
def test_each_dialect_is_recognised_and_can_be_named(dialect):
    config = copy.deepcopy(SAMPLES[dialect])
    result = load(config)
    assert (result.dialect, result.warnings, config) == (dialect, [], SAMPLES[dialect])
    assert load(config, dialect=dialect.upper()).function == load(in_upper_case(config)).function == result.function
    assert load({"a": {"b": config}}, key="a.b").function == load(result.to_config()).function == result.function


@pytest.mark.parametrize("name", ipu_optim.available())
def test_every_factory_round_trips(name):
    function = ipu_optim.get(name)(0.1, loss_scale="dynamic", warmup={"steps": 5, "power": 2}, clip_norm=1)
    assert from_config(function.to_config()) == function


def test_several_options_that_only_one_optimizer_has():
    adafactor = ipu_optim.adafactor(0.01, relative_step=True, min_dim_size_to_factor=1)
    for function in adafactor, ipu_optim.muon(0.01, ns_steps=4, scaling="match_rms_adamw"):
        assert from_config(function.to_config()) == function


def test_a_schedule_with_no_length_ends_with_the_trainers_run():
    config = {"optimizer": "sgd", "learning_rate": {"schedule": "cosine", "initial": 2}, "trainer": {"train_steps": 50}}
    assert from_config(config).learning_rate_at(25) == pytest.approx(1)
    assert from_config(config, total_steps=100).learning_rate_at(50) == pytest.approx(1)
    with pytest.raises(ConfigError, match=r"trainer\.train_steps: 0 is not valid"):
        from_config({**config, "trainer": {"train_steps": 0}})


def test_the_sections_of_the_training_commands_are_left_to_them():
    sections = {key: NATIVE[key] for key in ("task", "trainer", "tune")}
    assert load(NATIVE).sections == sections
    assert from_config(NATIVE) == from_config({key: value for key, value in NATIVE.items() if key not in sections})
    assert from_config(
        {"task": {"name": "x"}, "trainer": {"train_steps": 5}}, optimizer="sgd", learning_rate=1
    ) == ipu_optim.sgd(1)


def test_a_mapping_may_hold_variables_and_functions():
    rate, weight = tf.Variable(0.5), tf.Variable(1.0)
    assert from_config({"optimizer": "sgd", "learning_rate": rate}, var_list=[weight]) == ipu_optim.sgd(
        rate, var_list=[weight]
    )


def test_a_registered_optimizer_is_found_with_its_own_spelling(scratch_registry):
    @ipu_optim.register("mine")
    def mine(learning_rate, L1: float = 0.0):
        return tf.compat.v1.train.FtrlOptimizer(learning_rate, l1_regularization_strength=L1)

    assert from_config({"optimizer": "Mine", "learning_rate": 1, "L1": "1e-3"}) == mine(1, L1=1e-3)
    assert from_config(DEEPMD, optimizer="mine").to_config()["clip_norm"] == 5


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"optimizer": "adam", "lr": 0.1}, "adam has no option 'lr'"),
        ({"optimizer": "adam", "learning_rate": 0.1, "replica": 2}, "Did you mean 'replicas'"),
        ({"optimizer": "adam", "learning_rate": 0.1, "loss_scaling": 2}, "Did you mean 'loss_scale'"),
        ({"optimizer": "adam", "learning_rate": 0.1, "gradient_clip": 2}, "no option 'gradient_clip'"),
        ({"optimiser": "adam", "learning_rate": 0.1}, "optimizer is missing"),
        ({"optimizer": {"name": "adam"}, "learning_rate": 0.1}, "give a name"),
        ({"optimizer": "adam", "learning_rate": {"type": "cosine"}}, "learning_rate.schedule is missing"),
        ({"width": 3}, "no dialect fits.*dialect="),
        ({"small": BERT, "large": BERT}, "key=.*small, large"),
    ],
)
def test_a_slip_in_a_native_config_is_not_taken_for_a_dialect(config, message):
    with pytest.raises(ConfigError, match=message):
        from_config(config)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"dialect": "deepmdd"}, "Did you mean 'deepmd'"),
        ({"key": "tsak"}, "no block 'tsak'. Did you mean 'task'"),
        ({"total_steps": 0}, "total_steps: 0"),
        ({"clip_nrom": 1}, r"run.yaml \(override\): clip_nrom: 1 .*'clip_norm'"),
        ({"optimizer": "adan"}, "optimizer: 'adan'.*Did you mean 'adam'"),
        ({"base": "absent.yaml"}, "absent.yaml: there is no such file"),
    ],
)
def test_bad_arguments(arguments, message, tmp_path):
    with pytest.raises(ConfigError, match=message):
        from_config(saved(tmp_path, NATIVE), **arguments)


@pytest.mark.parametrize(
    ("config", "setting", "line", "message"),
    [
        (BERT, "loss_scaling=-1", 8, "loss_scaling: -1 is not valid: expected a number > 0"),
        (BERT, "loss_scaling=1e20", 8, r"loss_scaling: 1e\+20 is not valid as loss_scale: .*2\*\*40"),
        (BERT, "warmup=1000", 6, "warmup: 1000 is not valid: the run has only 1000 steps"),
        (CNNS, "learning_rate_schedule='0.7,0.5'", 9, "learning_rate_schedule: '0.7,0.5' is not valid as .*greater"),
        (DEEPMD, "learning_rate.warmup_steps=1000", 7, "learning_rate.warmup_steps: 1000 .* has only 1000 steps"),
        (DEEPMD, "learning_rate.start_lr=fast", 4, "learning_rate.start_lr: 'fast' is not valid: expected a number"),
        (DEEPMD, "learning_rate.smoth=true", 7, "learning_rate.smoth: True .* Did you mean 'smooth'"),
        (OPTIMIZER_CONFIG, "optimizer.adamw.beta1=0.5", 6, "optimizer.adamw.beta1: 0.5 .* Did you mean 'beta_1'"),
        (OPTIMIZER_CONFIG, "optimizer.epsilon=0.5", 6, "optimizer.epsilon: 0.5 .* Move it to optimizer.adamw"),
        (OPTIMIZER_CONFIG, "optimizer.type=slide", 2, "optimizer.type: 'slide' .*optimizer="),
    ],
)
def test_errors_name_the_users_own_key_and_line(config, setting, line, message, tmp_path):
    with pytest.raises(ConfigError, match=f"run.yaml, line {line}: {message}"):
        from_config(saved(tmp_path, apply_settings(config, [setting])))


def test_an_error_in_the_base_names_the_base(tmp_path):
    base = saved(tmp_path, apply_settings(OPTIMIZER_CONFIG, ["optimizer.adamw.epsilon=-1"]), "base.yaml")
    with pytest.raises(ConfigError, match=r"base.yaml, line 6: trainer.optimizer_config.optimizer.adamw.epsilon: -1"):
        from_config(saved(tmp_path, GARDEN), base=base)


def test_a_native_file_over_a_base():
    changed = from_config({"learning_rate": {"initial": 0.5}}, base=NATIVE)
    assert changed == from_config(apply_settings(NATIVE, ["learning_rate.initial=0.5"]))
    other = {"schedule": "power", "initial": 0.5}
    assert from_config({"learning_rate": other}, base=NATIVE) == from_config(NATIVE, learning_rate=other)
    assert from_config({"replicas": 4}, base=BERT) == from_config({**BERT, "replicas": 4})


def test_overrides_take_the_place_of_what_they_exclude():
    assert "warmup_steps" not in from_config(NATIVE, warmup={"steps": 5}).to_config()
    assert from_config(GARDEN, warmup_steps=5).learning_rate_at(5) == 0.4
    for config in (NATIVE, GARDEN, CONFORMER, BERT, CNNS, DEEPMD):
        assert not {"learning_rate", "warmup"} & set(from_config(config, outputs=("learning_rate", "loss")).to_config())
        assert from_config(config, learning_rate=0.5).learning_rate_at(100) == 0.5
    with pytest.raises(ConfigError, match="last stage supplies the rate"):
        from_config(NATIVE, outputs=("learning_rate", "loss"), learning_rate=0.1)
    assert "replicas" not in from_config(BERT, replicas=None).to_config()


@pytest.mark.parametrize("config", [NATIVE, BERT, CNNS, DEEPMD])
def test_total_steps_moves_the_schedule(config):
    function = from_config(config, total_steps=5000)
    assert function.to_config()["total_steps"] == 5000
    assert function.learning_rate_at(1000) > 5 * from_config(config).learning_rate_at(1000)


def test_a_replaced_optimizer_keeps_what_fits_and_warns_of_the_rest():
    assert from_config(NATIVE, optimizer="lamb").to_config()["beta2"] == 0.98
    with pytest.warns(ConfigWarning, match="beta2: 0.98 is not used: sgd has no option") as caught:
        assert from_config(NATIVE, optimizer="sgd").to_config()["weight_decay"] == 0.1
    assert [warning.filename for warning in caught] == [__file__]
    with pytest.raises(ConfigError, match="beta3"):
        from_config({**NATIVE, "beta3": 1}, optimizer="sgd")
    assert from_config(GARDEN, optimizer="lamb").to_config()["weight_decay"] == 0.1
    assert from_config(CONFORMER, optimizer="Adam") == from_config({**CONFORMER, "optimizer": "adam"})


def test_a_setting_is_the_dialects_own_key_or_else_a_native_option():
    assert load(CONFORMER, ["warmup_steps=16"]).function == from_config({**CONFORMER, "warmup_steps": 16})
    assert load(CONFORMER, ["clip_norm=2"]).function == from_config(CONFORMER, clip_norm=2)
    assert load(DEEPMD, ["learning_rate.start_lr=0.5"]).function.learning_rate_at(0) == 0.5
    assert load(DEEPMD, ["learning_rate=0.5"]).function.learning_rate_at(999) == 0.5
    assert load(GARDEN, ["learning_rate.initial=0.8"]).function.learning_rate_at(150) == pytest.approx(0.4)
    assert load(GARDEN, ["trainer.optimizer_config.warmup.type=null"]).function.learning_rate_at(0) == 0.4
    assert load(NATIVE, ["warmup.power=2"]).function.learning_rate_at(50) == pytest.approx(0.00025)
    assert "weight_decay" not in load(NATIVE, ["weight_decay=null"]).to_config()
    assert load(NATIVE, ["task.Name=x"]).sections["task"]["name"] == "x"
    with pytest.raises(ConfigError, match="--set: lrr: 1 is not valid"):
        load(CONFORMER, ["lrr=1"])
