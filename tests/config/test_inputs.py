"""Small files in other programs' formats. The expected values come from running or reading those programs."""

import json
import re
from pathlib import Path

import pytest

from ipu_optim import ConfigError
from ipu_optim.config.loading import load
from ipu_optim.factory import spec_of
from ipu_optim.training import newbob
from tests.harness import train

INPUTS = Path(__file__).parent / "inputs"


def check(name, dialect, rates, *, key=None, examples=None, warning=None, ignore=(), **options):
    loaded = load(INPUTS / name, key=key, ignore=ignore, num_examples=examples)
    spec = spec_of(loaded.function)
    actual = {"optimizer": spec.algorithm.name, **spec.own_values, **vars(spec.options)}
    assert (loaded.dialect, {option: actual[option] for option in options}) == (dialect, options)
    assert {step: loaded.function.learning_rate_at(step) for step in rates} == pytest.approx(rates, rel=1e-4, abs=0)
    assert [bool(re.search(warning or "", each)) for each in loaded.warnings] == [True] * bool(warning)
    assert load(loaded.to_config()).function == loaded.function
    return loaded.function


@pytest.mark.parametrize("examples", [1281167, None])
def test_cnns_with_a_large_batch(examples):
    function = check(
        "cnns_tf2.yml",
        "graphcore_cnns_tf2",
        {0: 0.00511509, 77: 0.00511509, 78: 0.404092, 390: 2, 4095: 1.016534, 7799: 0.000546753},
        key="large_batch",
        examples=examples,
        optimizer="sgdm",
        momentum=0.9,
        rate_in_momentum=True,
        replicas=4,
        gradient_accumulation_count=256,
        total_steps=7800,
        loss_scale=512,
        weight_decay=1e-4,
        exclude_from_weight_decay=(),
        gradient_dtype="float32",
    )
    assert function.to_config()["warmup"]["steps"] == 390


def test_cnns_with_lars():
    check(
        "cnns_tf2.yml",
        "graphcore_cnns_tf2",
        {0: 0.00914286, 50: 0.422966, 104: 0.779424, 520: 0.2472, 1039: 0.00960088},
        key="small_lars",
        examples=50000,
        optimizer="lars",
        momentum=0.8,
        trust_coefficient=0.002,
        weight_decay=2e-4,
        epsilon=1e-7,
        replicas=2,
        gradient_accumulation_count=24,
        total_steps=1040,
        gradient_dtype="float16",
    )


def test_bert_pretraining():
    check(
        "bert_tf2_pretrain.json",
        "graphcore_bert_tf2",
        {0: 1e-7, 125: 0.002, 250: 0.004, 251: 0.00398933, 625: 0.00199467, 999: 1e-7},
        optimizer="lamb",
        bias_correction=True,
        epsilon=1e-6,
        weight_decay=0.01,
        replicas=2,
        gradient_accumulation_count=80,
        loss_scale=1024,
        total_steps=1000,
    )


def test_bert_fine_tuning():
    function = check(
        "bert_tf2_finetune.json",
        "graphcore_bert_tf2",
        {0: 1e-7, 25: 1.5e-5, 50: 3e-5, 275: 1.49333e-5, 499: 1e-7},
        examples=5000,
        warning="weight_decay_rate: 0.01 is not multiplied by the rate",
        optimizer="adamw",
        epsilon=1e-6,
        epsilon_after_correction=True,
        replicas=1,
        gradient_accumulation_count=10,
        loss_scale=1,
        total_steps=500,
    )
    assert train(function, [[0.0] * 10], "graph", initial=[1.0]).w == pytest.approx(0.99)


@pytest.mark.parametrize(
    ("name", "rates", "warning"),
    [
        ("comments", {500_000: 1e-5}, None),
        ("v1_decay_rate", {1_000_000: 3.50527e-8, 1_995_000: 1.29336e-12}, "no floor, as in DeePMD-kit 1.1"),
    ],
)
def test_deepmds_rates(name, rates, warning):
    check(f"deepmd_{name}.json", "deepmd", rates, warning=warning, optimizer="adam")


def test_deepmds_default_final_rate_depends_on_the_version():
    with pytest.raises(ConfigError, match=r"stop_lr is not set.*1e-8 in DeePMD-kit 2\.0 to 3\.1\.2"):
        load(INPUTS / "deepmd_no_stop_lr.json")
    check("deepmd_no_stop_lr.json", "deepmd", {500_000: 3.16228e-6, 1_000_000: 1e-8}, ignore=["stop_lr"])


def test_the_error_for_a_tiny_final_rate_has_each_versions_decay():
    with pytest.raises(ConfigError) as caught:
        load(INPUTS / "deepmd_tiny_stop_lr.json")
    decays = re.search(r"decay_rate to (\S+) for the former, or to (\S+)\.$", str(caught.value)).groups()
    for decay, expected in zip(decays, ([1e-8, 1e-13], [3.16228e-7, 1e-10])):
        function = load(INPUTS / "deepmd_tiny_stop_lr.json", [f"learning_rate.decay_rate={decay}"]).function
        assert [*map(function.learning_rate_at, (500_000, 1_000_000))] == pytest.approx(expected, rel=1e-4, abs=0)


def test_deepmds_betas_under_training():
    check("deepmd_training_betas.json", "deepmd", {}, optimizer="adamw", beta1=0.8, beta2=0.95, weight_decay=0.05)


def test_returnns_adam_on_pytorch():
    options = {"optimizer": "adam", "epsilon": 1e-8, "epsilon_after_correction": True}
    function = check("returnn_torch_adam.json", "returnn", {0: 1e-3}, **options)
    assert train(function, [[1e-8]], "graph").w == pytest.approx(-5e-4, rel=1e-4)


def test_returnns_adamw_on_pytorch():
    options = {"optimizer": "adamw", "beta1": 0.9, "beta2": 0.98, "epsilon": 1e-9, "epsilon_after_correction": True}
    function = check("returnn_torch_adamw.json", "returnn", {0: 5e-4}, **options)
    names = ["dense/kernel", "batch_norm/gamma", "dense/bias", "layer_normalization/gamma", "embedding/embeddings"]
    result = train(function, [[0.0]] * 5, "graph", initial=[1.0] * 5, names=names)
    assert result.weights == pytest.approx([1 - 1e-5] * 2 + [1] * 3, abs=2e-7)


def test_a_keras_optimizer():
    rates = {0: 0.002, 99: 0.002, 100: 0.001, 250: 0.0005}
    check("keras_adam.json", "keras", rates, optimizer="adam", beta1=0.85, beta2=0.98, epsilon=1e-7, clip_norm=2)


def test_a_model_for_tensorflow_js():
    check("tfjs_model.json", "keras", {0: 0.03}, optimizer="sgdm", momentum=0.8, rate_in_momentum=True)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ([], [0.002] * 3 + [0.001] * 5 + [0.00025] * 4),
        (["learning_rates='{3: 1e-4}'"], [0.002] * 2 + [1e-4] * 10),
        (["learning_rates=[0.5, 0.25]"], [0.5] + [0.25] * 11),
    ],
)
def test_returnns_rates_by_epoch(settings, expected):
    config = load(INPUTS / "returnn_rates_by_epoch.json", settings).to_config()
    rule, rates = newbob.parse("newbob", config["trainer"]["newbob"]), []
    for epoch in range(config["trainer"]["epochs"]):
        rates.append(rule.next_rate(config["learning_rate"], rates, [1.0] * epoch))
    assert (config["optimizer"], rates) == ("nadam", expected)


def test_returnns_rates_by_epoch_as_a_mapping():
    path = INPUTS / "returnn_rates_by_epoch.json"
    config = {**json.loads(path.read_text()), "learning_rates": {"9": 0.00025, 1: 0.002, 4: 0.001}}
    assert load(config).sections == load(path).sections


@pytest.mark.parametrize("overrides", [{}, {"learning_rate": 0.1}, {"optimizer": "adamw"}])
@pytest.mark.parametrize(
    ("name", "key"),
    [
        *(("mae_like.yml", key) for key in (None, "pretrain")),
        *(("dino_like.yml", key) for key in (None, "no_optimizer_named", "optimizer_named")),
        ("deepspeed.json", None),
        ("hugging_face.json", None),
    ],
)
def test_other_programs_files_get_one_error(name, key, overrides):
    with pytest.raises(ConfigError, match=f"{name}: no dialect fits.*native config, such as .optimizer: adamw"):
        load(INPUTS / name, key=key, overrides=overrides)
