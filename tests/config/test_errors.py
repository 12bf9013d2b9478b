"""The fields of a `ConfigError`."""

import pickle

import pytest

from ipu_optim import ConfigError, from_config, sgd


def caught(action):
    with pytest.raises(ConfigError) as raised:
        action()
    return raised.value


def test_a_refused_value():
    error = caught(lambda: sgd(1, loss_scale={"initial": -3}))
    assert (error.key, error.value, error.source) == ("loss_scale.initial", -3, "")
    assert str(error).endswith(error.problem)


def test_a_missing_option():
    error = caught(sgd)
    assert (error.key, error.problem) == ("learning_rate", None)


def test_a_key_that_looks_like_a_message_keeps_its_line(tmp_path):
    path = tmp_path / "config.yaml"
    path.write_text("optimizer: sgd\nlearning_rate: 1\n'clip norm': 3\n")
    error = caught(lambda: from_config(path))
    assert (error.key, error.source) == ("clip norm", str(path))
    assert str(error).startswith(f"{path}, line 3: clip norm: 3 is not valid")


def test_an_error_about_a_function_can_be_pickled():
    error = caught(lambda: sgd(1, reduction=lambda: 1))
    copy = pickle.loads(pickle.dumps(error))
    assert (str(copy), copy.key) == (str(error), "reduction")
