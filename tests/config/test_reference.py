"""Real configs against what their own apps make of them."""

import numpy as np
import pytest
import tensorflow as tf
from click.testing import CliRunner

import ipu_optim
from ipu_optim import ConfigError
from ipu_optim.cli import main
from ipu_optim.config.formats import yaml_text
from ipu_optim.config.loading import describe, load
from ipu_optim.config.translation import translate
from ipu_optim.factory import spec_of
from ipu_optim.spec import rate
from tests.shared import SHARED, cases, needs_shared, reference

pytestmark = needs_shared
ENTRIES = {e.get("key") or e.get("id") or e["file"].split("configs/", 1)[1]: e for e in reference("schedules.json", [])}
WITH_RATES = [name for name, entry in ENTRIES.items() if entry["status"] != "no_schedule"]
WITHOUT = [name for name in ENTRIES if name not in WITH_RATES]
REPLACEMENTS = {"HybridMuon": "adamw", "sgd_torch": "sgdm"}
HELD = {
    "step_cosine_with_offset": (800, 0.001),
    "bert_cosine_decay": (1001, 1e-7),
    **{
        name: (entry["total_steps"] + 1, 0.0)
        for name, entry in ENTRIES.items()
        if entry["dialect"] == "graphcore_cnns" and entry.get("schedule", {}).get("type") == "cosine"
    },
}
"""From this step upstream gives NaN or rises again, and we hold the last rate."""
WITHOUT_STOP_LR = "deepmd/water_tensor/dipole/dipole_input.json"
"""Its default depends on the version, and the file is the same in all of them."""
REFUSED_FOR = {
    "l2_weight_decay": (
        *("resnet50_tpu", "mobilenetv2", "mobilenetv3small", "resnetrs101"),
        *("mobiledetcpu", "darknet53", "maxvit_tiny", "movinet"),
    ),
    "trainable_weights_only": ("mobilenetv3small", "yolov4_tiny", "maxvit"),
    "warmup": (
        *("mobilenetv3large", "yt8m_exponential_plain", "power_linear", "power_with_offset"),
        *("step_cosine_with_offset", "_no_warmup"),
    ),
    "gradient_clip_norm": ("vitl16", "glue_mnli", "lra_listops"),
    "weight_decay_rate": ("glue_mnli", "lra_listops", "polynomial_cycle", "stepwise_offset"),
    "weight_decay": ("power_with_offset",),
    "global_clipnorm": ("power_with_offset",),
    "end_learning_rate": ("polynomial_cycle",),
    "stop_lr": ("dipole",),
}
"""The keys that cannot be honoured, or that are absent and not ours to guess, with parts of their configs' names."""
each_with_rates = pytest.mark.parametrize("name", cases(WITH_RATES, 70))


def source_of(entry):
    return SHARED / entry["file"] if "file" in entry else entry["config"]


def refused_keys(entry):
    name = entry.get("id") or entry["file"]
    return [key for key, parts in REFUSED_FOR.items() if any(part in name for part in parts)]


def arguments_of(entry):
    arguments = {"key": entry.get("key"), **entry.get("inputs", {}), "ignore": refused_keys(entry)}
    if entry["status"] == "needs_experiment":
        arguments["base"] = entry["experiment"]["optimizer_config"]
    if entry["optimizer"] and entry["optimizer"]["name"] in REPLACEMENTS:
        arguments["overrides"] = {"optimizer": REPLACEMENTS[entry["optimizer"]["name"]]}
    return arguments


def loaded(name):
    return load(source_of(ENTRIES[name]), **arguments_of(ENTRIES[name]))


def test_the_reference_is_whole():
    assert (len(WITH_RATES), len(WITHOUT)) == (70, 8)


@pytest.mark.representatives(26)
@each_with_rates
def test_rates(name):
    entry, result = ENTRIES[name], loaded(name)
    assert result.dialect == entry["dialect"]
    start, last = HELD.get(name, (np.inf, None))
    expected = [last if step >= start else value for step, value in zip(entry["steps"], entry["learning_rates"])]
    is_single = entry["dialect"] == "model_garden" or name == WITHOUT_STOP_LR
    if name == WITHOUT_STOP_LR:
        expected = [max(value, 1e-8) for value in entry["learning_rates_v2_2_11"]]
    single = {"rtol": 1e-4, "atol": 1e-6 * max(expected)}
    on_host = [result.function.learning_rate_at(step) for step in entry["steps"]]
    np.testing.assert_allclose(on_host, expected, **(single if is_single else {"rtol": 1e-9, "atol": 1e-15}))
    on_device = [rate.on_device(spec_of(result.function).options, tf.constant(step)) for step in entry["steps"]]
    np.testing.assert_allclose(on_device, expected, **single)
    if entry["status"] != "needs_experiment" and name != "bert_custom":  # Those need not know the run's length.
        assert result.function.to_config().get("total_steps") == entry.get("total_steps")


@each_with_rates
def test_only_those_keys_are_refused(name):
    arguments = {**arguments_of(ENTRIES[name]), "ignore": ()}
    refusals = describe(translate(source_of(ENTRIES[name]), **arguments)).refusals
    assert {refusal.key.rpartition(".")[2] for refusal in refusals} == set(refused_keys(ENTRIES[name]))


def expected_options(entry):
    """Say in our terms what the reference says in the app's. A key that this does not know fails the test."""
    theirs, scaling, dialect = dict(entry["optimizer"]), entry.get("scaling", {}), entry["dialect"]
    name = theirs.pop("name").lower().replace("_experimental", "")
    ours = {"optimizer": {"momentum": "sgdm", "mpadamw": "adamw"}.get(name, name)}
    if dialect == "model_garden":
        limits = [theirs.pop(key, None) for key in ("global_clipnorm", "gradient_clip_norm")]
        ours["clip_norm"] = min(filter(None, limits), default=None)
        assert not theirs.pop("decay", 0)
        assert not theirs.pop("include_in_weight_decay", None) or not theirs["exclude_from_weight_decay"]
        if name == "sgd" and theirs["momentum"]:
            ours.update(optimizer="sgdm", rate_in_momentum=True)
        elif name == "sgd":
            del theirs["momentum"], theirs["nesterov"]
        if name == "rmsprop":
            ours.update(initial_mean_square=0, epsilon_inside_root=theirs["momentum"] > 0)
        average = entry["ema"] and {key: entry["ema"][key] for key in ("start_step", "dynamic_decay")}
        ours["moving_average"] = average and {"decay": entry["ema"]["average_decay"], **average}
    if dialect == "graphcore_bert":
        # The app divides the mean over replicas of scaled sums by `gradient_divisor`.
        count = scaling["gradient_accumulation_count"] if scaling["reduction_type"] == "mean" else 1
        divisor = scaling["loss_scaling"] * count
        ours.update(reduction=scaling["reduction_type"], clip_norm=None)
        if "epsilon" in theirs:
            theirs["epsilon"] *= scaling["gradient_divisor"] / divisor
        if theirs.pop("global_norm_clipping", False):
            ours["clip_norm"] = scaling["clip_norm_on_scaled_gradients"] / divisor
        assert not theirs.pop("use_nvlamb", False)
    if dialect == "graphcore_cnns" and name == "lars":
        theirs["gradient_decay"], theirs["weight_decay"] = theirs["weight_decay"], theirs.pop("lars_weight_decay")
        ours["denominator"] = "sum_of_norms"
    renamed = {
        **dict.fromkeys(["beta_1", "adam_beta1"], "beta1"),
        **dict.fromkeys(["beta_2", "adam_beta2"], "beta2"),
        **dict.fromkeys(["rho", "rmsprop_decay"], "decay"),
        **dict.fromkeys(["eeta", "lars_eeta"], "trust_coefficient"),
        **dict.fromkeys(["lars_epsilon", "rmsprop_epsilon"], "epsilon"),
        "weight_decay_rate": "weight_decay",
        "clipnorm": "clip_tensor_norm",
        "clipvalue": "clip_value",
        "gradient_max_norm": "clip_norm",
        "classic_momentum": "rate_in_momentum",
        "debiasing": "bias_correction",
        "lars_skip_list": "exclude_from_weight_decay",
        "loss_scaling": "loss_scale",
        "replica": "replicas",
    }
    kept = ("loss_scale", "loss_scaling", "replica", "replicas", "gradient_accumulation_count")
    theirs.update({key: value for key, value in scaling.items() if key in kept})
    irrelevant = ("jit_compile", "high_precision", "high_precision_lr")
    return {**ours, **{renamed.get(key, key): value for key, value in theirs.items() if key not in irrelevant}}


@each_with_rates
def test_optimizer(name):
    entry = ENTRIES[name]
    if entry["optimizer"]["name"] in REPLACEMENTS:
        with pytest.raises(ConfigError, match=rf"line \d+: .*'{entry['optimizer']['name']}'.*optimizer="):
            ipu_optim.from_config(source_of(entry))
        assert loaded(name).function.to_config()["weight_decay"] == entry["optimizer"]["weight_decay"]
        return
    function = loaded(name).function
    actual = {
        "optimizer": spec_of(function).algorithm.name,
        **spec_of(function).own_values,
        **vars(spec_of(function).options),
    }
    actual["moving_average"] = actual["moving_average"] and vars(actual["moving_average"])
    for key, value in expected_options(entry).items():
        if key.startswith("exclude"):
            assert [each for each in actual[key] or [] if each != "(?!)"] == (value or []), key
        else:
            assert actual[key] == (pytest.approx(value, rel=1e-12) if isinstance(value, float) else value), key


@pytest.mark.parametrize(
    "name", cases([name for name in WITH_RATES if ENTRIES[name].get("differs_under_experiment")], 5)
)
def test_a_complete_file_changes_on_its_experiment(name):
    entry = ENTRIES[name]
    changed = {**entry, **entry["differs_under_experiment"]}
    function = describe(translate(source_of(entry), base=entry["experiment"]["optimizer_config"])).function
    rates = [function.learning_rate_at(step) for step in entry["steps"]]
    np.testing.assert_allclose(rates, changed["learning_rates"], rtol=1e-4, atol=1e-6 * max(rates))
    expected = expected_options(changed)
    assert spec_of(function).options.clip_norm == expected["clip_norm"]
    assert spec_of(function).options.weight_decay == expected.get("weight_decay", 0)


@pytest.mark.parametrize("name", cases(WITHOUT, 8))
def test_a_file_that_trains_nothing_says_what_is_missing(name):
    entry = ENTRIES[name]
    with pytest.raises(ConfigError, match=" missing") as caught:
        ipu_optim.from_config(source_of(entry), key=entry.get("key"), num_examples=1000)
    assert str(caught.value).startswith(str(source_of(entry)))
    for missing in entry.get("missing", ["micro_batch_size"]):
        assert missing in str(caught.value)


@pytest.mark.parametrize("name", cases([name for name in WITH_RATES if ENTRIES[name]["status"] != "complete"], 29))
def test_a_file_that_lacks_something_says_what_to_pass(name):
    entry = ENTRIES[name]
    (argument,) = entry.get("inputs", ["base"])
    with pytest.raises(ConfigError, match=f"{argument}="):
        ipu_optim.from_config(source_of(entry), key=entry.get("key"))


@pytest.mark.representatives(34)
@each_with_rates
def test_convert_then_from_config_gives_an_equal_function(name, tmp_path):
    entry, options = ENTRIES[name], []
    arguments = {**arguments_of(entry), "file": source_of(entry)}
    arguments.update(arguments.pop("overrides", {}))
    options += [f"--ignore={key}" for key in arguments.pop("ignore")]
    for key, value in arguments.items():
        if isinstance(value, dict):
            (tmp_path / f"{key}.yaml").write_text(yaml_text.dump(value))
            value = tmp_path / f"{key}.yaml"
        if value is not None:
            options += [str(value)] if key == "file" else [f"--{key.replace('_', '-')}", str(value)]
    result = CliRunner().invoke(main, ["convert", *options, "--output", str(tmp_path / "native.yaml")])
    assert result.exit_code == 0, result.output
    again = load(tmp_path / "native.yaml")
    assert (again.dialect, again.function, again.warnings) == ("native", loaded(name).function, [])
