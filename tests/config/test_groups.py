"""Groups, and options that change, in native files and on the command line."""

import pytest
import yaml

import ipu_optim
from ipu_optim import ConfigError
from tests.config import test_cli
from tests.config.test_cli import has_row

run = test_cli.run

CONFIG = {
    "optimizer": "adamw",
    "learning_rate": 0.1,
    "Weight-Decay": {"Schedule": "cosine", "initial": 0.2},
    "decay_with_rate": False,
    "skip_norm": 5,
    "groups": [
        {"Name": "top-layer", "match": ["^head/", "pooler"], "learning-rate-scale": "2"},
        {"match": "embed", "optimizer": "SGDM", "start_step": 50, "momentum": {"schedule": "Cosine", "Initial": 0.9}},
    ],
    "trainer": {"train_steps": 100},
}


def test_explain_shows_the_groups(run):
    text = run("explain", CONFIG, "--steps", "0,50", "--set", "groups.top-layer.learning_rate_scale=3")
    assert has_row(text, "weight_decay.initial", "0.2", "line 5")
    assert has_row(text, "top-layer", "^head/ or pooler", "learning_rate_scale=3")
    assert has_row(text, "top-layer", "0.3", "0.3") and has_row(text, "1", "frozen", "0.1")
    assert has_row(text, "4 bytes per float32 parameter of group 1", "momentum 4")
    assert "by taking a share off each weight: the scheduled weight_decay\n" in text
    assert "their norm is at most 5" in text


def test_convert_writes_an_equal_config(run):
    converted = yaml.safe_load(run("convert", CONFIG, "--set", "groups.1.start_step=null"))
    cosine = {"schedule": "cosine", "initial": 0.9, "decay_steps": 100}
    assert converted["groups"][1] == {"match": ["embed"], "optimizer": "sgdm", "momentum": cosine}
    assert yaml.safe_load(run("convert", converted)) == converted


def test_mistakes_are_located(run):
    assert "there is no group 'top'" in run("explain", CONFIG, "--set", "groups.top.start_step=1", fails=True)
    text = run("explain", {**CONFIG, "groups": [{"match": "a", "start_stp": 1}]}, fails=True)
    assert "run.yaml, line 8: groups.0.start_stp" in text and "Did you mean 'start_step'?" in text
    assert "give a list of mappings" in run("explain", {**CONFIG, "groups": {"head": {"match": "a"}}}, fails=True)
    with pytest.raises(ConfigError, match="start_step is set twice"):
        ipu_optim.from_config({**CONFIG, "groups": [{"match": "a", "start_step": 1, "start-step": 2}]})
