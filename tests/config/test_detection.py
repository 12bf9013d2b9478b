"""A config is read in a dialect only on good evidence."""

import itertools
import re

import pytest

import ipu_optim
from ipu_optim import ConfigError
from ipu_optim.config.formats import yaml_text
from ipu_optim.config.loading import load
from tests.config.samples import BERT, CNNS, CNNS_TF2, CONFORMER, DEEPMD, GARDEN, KERAS, NATIVE, RETURNN
from tests.config.test_inputs import INPUTS

FOREIGN = {
    "replica": {"replica": 4, "hidden_size": 8},
    "replica and a rate": {"replica": 4, "optimizer": "adam", "lr": 1e-3, "model": "vit"},
    "ESPnet": {"adim": 256, "opt": "noam", "accum-grad": 2, "transformer-lr": 10, "transformer-warmup-steps": 25000},
    "num_train_steps": {"num_train_steps": 1000, "optimizer": "adamw", "peak_lr": 1e-4, "warmup_ratio": 0.1},
    "base_learning_rate": {"base_learning_rate": 1e-4, "beta_1": 0.9, "encoder_layers": 4},
    "optimiser": {"optimiser": "sgd", "lr": 0.1, "micro_batch_size": 8, "dataset": "imagenet", "nesterov": True},
    "model and dataset": {"model": "resnet", "dataset": "imagenet", "micro_batch_size": 8, "lr": 0.1, "betas": [0, 1]},
    "num_epochs": {"model_name": "resnet50", "dataset": "imagenet", "micro_batch_size": 8, "lr": 0.1, "lr_gamma": 1},
    "an image model's sizes": {"model_name": "vit", "dataset": "imagenet", "micro_batch_size": 8, "betas": [0, 1]},
    "type and args": {"optimizer": {"type": "Adam", "args": {"lr": 3e-5}}, "arch": {"type": "Frozen"}},
    "type and settings": {"optimizer": {"type": "SGD", "lr": 0.02}, "total_epochs": 12},
    "MMDetection": {"optimizer": {"type": "SGD"}, "optimizer_config": {"grad_clip": None}, "lr_config": {"step": 8}},
    "PopXL": {"steps": 100, "optimizer": {"optimizer": "adamw", "learning_rate": {"maximum": 5e-4}}},
    "class and kwargs": {"optimizer": {"class": "Adam", "kwargs": {"lr": 0.1}}, "epochs": 3},
    "network": {"network": {"depth": 3}, "learning_rate": 0.1, "optimizer": "adam", "epochs": 3},
    "gradient_clip": {"learning_rate": 0.1, "gradient_clip": 1, "hidden_size": 8},
    "a Keras layer": {"class_name": "Dense", "config": {"units": 3}},
    "runtime": {"runtime": {"python": "3.8"}, "lr": 0.1},
}


@pytest.mark.parametrize("overrides", [{}, {"learning_rate": 0.1}])
@pytest.mark.parametrize("name", FOREIGN)
def test_a_common_key_is_no_evidence(name, overrides):
    for config, key in ((FOREIGN[name], None), ({"a": FOREIGN[name]}, None), ({"a": FOREIGN[name], "b": BERT}, "a")):
        with pytest.raises(ConfigError, match=r"^no dialect fits"):
            load(config, key=key, overrides=overrides)


@pytest.mark.parametrize(
    ("config", "dialect"),
    [
        ({"optimizer": "adam", "loss_scale": 8, "replica": 2, "my_folder": "x"}, "graphcore_conformer"),
        ({"adim": 16, "lr": 2, "epochs": 3, "my_folder": "x"}, "graphcore_conformer"),
        ({"replica": 2, "gradient_accumulation_count": 4, "elayers": 3}, "graphcore_conformer"),
        ({**BERT, "lr_power": None, "my_folder": "x"}, "graphcore_bert"),
        ({**CNNS, "pipeline_schedule": "Grouped", "my_folder": "x"}, "graphcore_cnns"),
        ({"dataset": "mnist", "model-name": "toy_model", "micro-batch-size": 8}, "graphcore_cnns_tf2"),
        ({"adam": True, "learning_rate": 0.1, "my_folder": "x"}, "returnn"),
        ({"optimizer": {"type": "sgd"}, "learning_rate": {"type": "constant"}}, "model_garden"),
    ],
)
def test_common_keys_do_if_nothing_speaks_against_them(config, dialect):
    assert load(config).dialect == dialect


@pytest.mark.parametrize(
    "pair", itertools.combinations([CONFORMER, GARDEN, KERAS, {"training": DEEPMD["training"]}], 2)
)
def test_a_file_that_fits_two_dialects(pair):
    with pytest.raises(ConfigError, match=r"more than one dialect fits: \w+, \w+\. .*dialect=.*native config"):
        load({**pair[0], **pair[1]})


def test_naming_the_dialect_settles_it():
    assert load({**CONFORMER, **GARDEN}, dialect="graphcore_conformer").function == load(CONFORMER).function


def test_the_config_in_the_error_loads():
    with pytest.raises(ConfigError) as caught:
        load(FOREIGN["replica"])
    example = yaml_text.parse(re.search(r"\{.*\}", str(caught.value))[0], "")
    assert load(example).function == ipu_optim.adamw(0.001, warmup_steps=100, weight_decay=0.01)


def test_only_blocks_that_can_be_read_are_offered():
    fragment = {key: CNNS[key] for key in ("model", "dataset", "optimiser")}
    blocks = {"a": CNNS_TF2, "fragment": fragment, "other": FOREIGN["ESPnet"], "b": {**CNNS, "iterations": None}}
    with pytest.raises(ConfigError, match=r"\(--key\): a, b\. For lengths in epochs, pass num_examples="):
        load(blocks)
    with pytest.raises(ConfigError, match=r"\(--key\): ours\.$"):
        load({"ours": NATIVE, "theirs": FOREIGN["network"]})
    with pytest.raises(ConfigError, match=r"^no dialect fits"):
        load({"paths": {"folder": "x"}, "run": RETURNN}, key="paths")


def test_a_dialect_that_is_forced_on_a_file_names_what_it_leaves_unread():
    with pytest.raises(ConfigError, match=r"\(--key\): pretrain"):
        load(INPUTS / "mae_like.yml", dialect="graphcore_conformer")
    with pytest.raises(ConfigError) as caught:
        load(INPUTS / "mae_like.yml", dialect="graphcore_conformer", key="pretrain")
    assert sorted(re.findall(r"(\w+): \S+ is not read", str(caught.value))) == ["blr", "warmup_epochs", "weight_decay"]
    with pytest.raises(ConfigError, match=r"optimizer\.params"):
        load(INPUTS / "deepspeed.json", dialect="model_garden", overrides={"learning_rate": 1})


def test_a_native_config_with_keys_that_are_unset_or_of_an_absent_optimizer():
    config = {"optimizer": "sgd", "learning_rate": 1, "owner": "x", "folder": "y"}
    assert load(config, ["owner=null", "folder=null"]).function == ipu_optim.sgd(1)
    with pytest.raises(ConfigError, match="a native one has no optimizer 'ftrl', l1, l2"):
        load({"optimizer": "ftrl", "learning_rate": 1, "l1": 0, "l2": 0})
