"""Looking factories up, adding one's own, and the options that all of them take."""

import inspect
import re
import sys

import numpy as np
import pytest
import tensorflow as tf
from typing_extensions import Literal, get_args, get_origin

import ipu_optim
from ipu_optim import ConfigError, registry, schema
from ipu_optim.spec.options import Options
from ipu_optim.verification import checks
from tests.harness import train

v1 = tf.compat.v1


@pytest.fixture
def ftrl(scratch_registry):
    @ipu_optim.register("ftrl")
    def ftrl(learning_rate, l1: float = 0.0):
        """Follow the regularized leader.

        Args:
            l1: The strength of the L1 penalty.
        """
        return v1.train.FtrlOptimizer(learning_rate, l1_regularization_strength=l1)

    return ftrl


def test_names_are_found_in_any_case():
    assert ipu_optim.get("AdamL") is ipu_optim.adaml


def test_every_built_in_is_exported():
    assert {"sgd", "sgdm", "adam", "adaml"} < set(ipu_optim.available())
    for name in ipu_optim.available():
        assert getattr(ipu_optim, name) is ipu_optim.get(name)
        assert name in ipu_optim.__all__


def test_an_unknown_name_lists_the_known_ones():
    with pytest.raises(ValueError, match=r"adagrad, adam, .* Did you mean 'sgdm'"):
        ipu_optim.get("sgdmm")


def test_a_users_optimizer_gets_the_whole_step(ftrl, mode):
    gradients = np.float32([[3, -4], [1, 2], [0.3, 0.1], [0.1, 0.3]])
    config = {"optimizer": "FTRL", "learning_rate": 0.5, "l1": "1e-2", "loss_scale": 512, "clip_norm": 1}
    ours = train(ipu_optim.from_config(config, gradient_accumulation_count=2), [gradients], mode).w
    weight, stock = tf.Variable([0.0, 0.0]), v1.train.FtrlOptimizer(0.5, l1_regularization_strength=0.01)
    for mean in gradients.reshape(2, 2, 2).mean(1):
        stock.apply_gradients([(tf.clip_by_norm(mean, 1), weight)])
    np.testing.assert_allclose(ours, weight.numpy(), rtol=1e-5)


def test_a_users_options_are_checked_and_documented(ftrl):
    assert "l1: The strength of the L1 penalty." in ftrl.__doc__
    assert list(inspect.signature(ftrl).parameters)[:2] == ["learning_rate", "l1"]
    with pytest.raises(ConfigError, match="l1: 'much'"):
        ftrl(1, l1="much")


@pytest.mark.parametrize("name", ipu_optim.available())
def test_help_shows_every_option(name):
    factory = ipu_optim.get(name)
    assert {"learning_rate", "loss_scale", "clip_norm"} < set(inspect.signature(factory).parameters)
    for option in inspect.signature(factory).parameters:
        assert re.search(rf"^    {option}: \w", factory.__doc__, re.MULTILINE), option


COMMON = [
    {
        "learning_rate": {"schedule": "cosine", "initial": 1.6},
        **{"warmup_steps": 5, "first_step": 1, "total_steps": 90, "num_examples": 64, "batch_size": 8},
        **{"loss_scale": "dynamic", "stall_after": 3, "skip_nonfinite": True, "skip_norm": 100},
        **{"gradient_accumulation_count": 4, "reduction": "sum", "gradient_dtype": "float16"},
        **{"replicas": 2, "scale_learning_rate": "sqrt", "clip_norm": 1, "clip_tensor_norm": 0.9, "clip_value": 0.8},
        **{"learning_rate_factor": 2, "clip_value_first": True},
        **{"weight_decay": 0.01, "exclude_from_weight_decay": ["bias"], "l2_regularization": 0.02},
        **{"decoupled_decay": True, "decay_with_rate": False, "master_weights": True, "state_dtype": "bfloat16"},
        **{"outline_updates": True, "moving_average": 0.9, "var_list": ["w"], "outputs": (None, "loss")},
        "groups": [{"name": "late", "match": "w0", "start_step": 9}],
    },
    {"learning_rate": 0.5, "warmup": {"steps": 2}, "global_step": tf.Variable(0)},
]


def another_value(option):
    """Return a valid value of an algorithm's own option that is not its default."""
    kinds = [option.type, *get_args(option.type)]
    choices = [choice for kind in kinds if get_origin(kind) is Literal for choice in get_args(kind)]
    if choices:
        return next(choice for choice in choices if choice != option.default)
    if schema.takes_patterns(option.type):
        return ["other"]
    if isinstance(option.default, bool):
        return not option.default
    return option.default + 1 if isinstance(option.default, int) else (option.default or 1) / 2


@pytest.mark.parametrize("name", ipu_optim.available())
def test_every_option_round_trips_through_a_config(name):
    assert {*COMMON[0], *COMMON[1]} == {option.name for option in schema.options_of(Options)}
    own = {option.name: another_value(option) for option in registry.own_options(name)}
    plain = ipu_optim.get(name)(0.5)
    for given in [*COMMON, own, *({key: value} for key, value in own.items())]:
        function = ipu_optim.get(name)(**{"learning_rate": 0.5, **given})
        assert function.to_config().keys() == {"optimizer", "learning_rate", *given}
        again = ipu_optim.from_config(function.to_config())
        assert again == function and hash(again) == hash(function)
        assert (again != plain) == bool(given)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"loss_scael": 128}, "loss_scael: 128 .* Did you mean 'loss_scale'"),
        ({"lr": 0.1}, "Did you mean 'learning_rate'"),
        ({"loss_scale": 0}, "loss_scale: 0"),
        ({"loss_scale": float("nan")}, "loss_scale: nan"),
        ({"learning_rate": -1}, "learning_rate: -1"),
        ({"learning_rate": None}, "learning_rate is missing"),
        ({"gradient_accumulation_count": 2.5}, "gradient_accumulation_count: 2.5"),
        ({"reduction": "meen"}, "Did you mean 'mean'"),
        ({"outputs": ("learning_rate", "loss")}, "last stage supplies the rate"),
        ({"exclude_from_weight_decay": ["("]}, "regular expression"),
    ],
)
def test_bad_options(options, message):
    for name in ipu_optim.available():
        with pytest.raises(ConfigError, match=message):
            ipu_optim.get(name)(**{"learning_rate": 1, **options})


@pytest.mark.parametrize(
    ("name", "builder", "error", "message"),
    [
        ("mine", lambda rate, groups=1: None, TypeError, "option of every factory"),
        ("mine", lambda: None, TypeError, "must take the learning rate"),
        ("mine", lambda rate, **options: None, TypeError, "each option by its name"),
        ("mine", lambda rate, clip_norm=1.0: None, TypeError, "option of every factory"),
        ("my own", lambda rate: None, TypeError, "name of letters"),
    ],
)
def test_bad_registrations(name, builder, error, message, scratch_registry):
    with pytest.raises(error, match=message):
        ipu_optim.register(name)(builder)


def test_a_builder_that_returns_a_keras_optimizer(scratch_registry):
    factory = ipu_optim.register("keras")(lambda rate: tf.keras.optimizers.SGD(0.1))
    with pytest.raises(TypeError, match=r"Return a tf\.compat\.v1\.train\.Optimizer"):
        train(factory(1), [[1]], "graph")


def test_other_packages_add_optimizers(tmp_path, monkeypatch, scratch_registry):
    (tmp_path / "doubling.py").write_text(
        "import tensorflow as tf\n"
        "def build(rate, by: float = 2.0): return tf.compat.v1.train.GradientDescentOptimizer(rate * by)\n"
    )
    metadata = tmp_path / "doubling-1.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Name: doubling\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text("[ipu_optim.optimizers]\nDoubling = doubling:build\nbroken = gone:x\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert {"doubling", "broken"} < set(ipu_optim.available())
    assert "doubling" not in sys.modules
    assert train(ipu_optim.get("doubling")(1, loss_scale=8), [[3]], "graph").w == -6
    with pytest.raises(ConfigError, match="gone:x, does not load"):
        ipu_optim.get("broken")


def descent(learning_rate):
    return v1.train.GradientDescentOptimizer(learning_rate)


@pytest.mark.parametrize("name", ["adam", "schedule_free_adamw"])
def test_a_users_registration_wins_over_a_built_in(name, scratch_registry):
    built_in = ipu_optim.get(name)
    theirs = ipu_optim.register(name.upper())(descent)
    assert ipu_optim.get(name) is getattr(ipu_optim, name) is theirs is not built_in
    function = ipu_optim.from_config({"optimizer": name, "learning_rate": 1})
    assert train(function, [[3]], "graph").w == -3
    assert ipu_optim.available().count(name) == 1
    with pytest.raises(ValueError, match="no moving average"), function.averaged_weights():
        pass
    with pytest.raises(ValueError, match="already registered"):
        ipu_optim.register(name)(lambda rate: None)
    (check,) = (check for check in checks.all_checks() if check.name == name)
    data = checks.data_for(check)
    right = checks.expected_weights(check._replace(optimizer="sgd"), data)
    np.testing.assert_allclose(checks.expected_weights(check, data)[0], right[0], atol=1e-6)


def test_a_checkpoint_of_a_users_lion_goes_on_with_either(scratch_registry, tmp_path):
    def lion(learning_rate, weight_decay, exclude_from_weight_decay, beta1: float = 0.9, beta2: float = 0.99):
        def update(w, m):
            step = tf.sign(beta1 * m + (1 - beta1) * w.gradient)
            return w.value - learning_rate * step, beta2 * m + (1 - beta2) * w.gradient

        return ipu_optim.UpdateRule("Lion", update, slots={"m": 0.0})

    factories = ipu_optim.lion, ipu_optim.register("lion")(lion)
    first, weight = factories[1](1), tf.Variable(0.0)
    first.optimizer().minimize(lambda: 100 * weight)
    path = tf.train.Checkpoint(optimizer=first, w=weight).write(str(tmp_path / "state"))
    for function in (factory(1) for factory in factories):
        tf.train.Checkpoint(optimizer=function, w=weight).read(path)
        function.optimizer().minimize(lambda: -weight)
        assert weight.numpy() == -2


def test_an_entry_point_wins_over_a_built_in(tmp_path, monkeypatch, scratch_registry):
    metadata = tmp_path / "theirs-1.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Name: theirs\nVersion: 1\n")
    points = f"[ipu_optim.optimizers]\nlion = {__name__}:descent\nadam = {__name__}:descent\n"
    (metadata / "entry_points.txt").write_text(points)
    monkeypatch.syspath_prepend(tmp_path)
    assert (ipu_optim.lion.__name__, ipu_optim.adam.__name__) == ("descent", "descent")
