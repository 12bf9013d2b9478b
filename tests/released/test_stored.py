"""What users stored with a release opens whole, and goes on to the numbers that the release gave."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose

import ipu_optim
from tests.keras_optimizer.networks import IS_KERAS_3
from tests.released import programs, with_groups, with_notes
from tests.released.storing import gone_on
from tests.shared import ROOT, python

FIXTURES = Path(__file__).parent / "format-1"
SETS = {
    FIXTURES: programs,
    FIXTURES.with_name("format-1-with-groups"): with_groups,
    FIXTURES.with_name("format-1-with-notes"): with_notes,
}
ENVIRONMENTS = ["sdk-like", "current"]

pytestmark = pytest.mark.filterwarnings("error::ipu_optim.ConfigWarning")


def stored_by(kind):
    return [
        pytest.param(
            folder, name, program, id=f"{folder.name}/{name}", marks=[pytest.mark.processes] * (name == "study")
        )
        for folder, module in SETS.items()
        for name, program in getattr(module, kind).items()
    ]


def check(program, stored, scratch):
    expected = json.loads((stored.parent / "expected.json").read_text())[stored.name]
    assert_allclose(gone_on(program, stored, scratch), expected, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("written_in", ENVIRONMENTS)
@pytest.mark.parametrize(("folder", "name", "program"), stored_by("PORTABLE"))
@pytest.mark.representatives(12)
def test_pickles_checkpoints_and_runs(folder, name, program, written_in, tmp_path, scratch_registry, monkeypatch):
    monkeypatch.delitem(sys.modules, "tests.released.users_optimizer", raising=False)  # The pickle must import it.
    check(program, folder / written_in / name, tmp_path)


@pytest.mark.parametrize(("folder", "name", "program"), stored_by("OWN"))
@pytest.mark.representatives(5)
def test_keras_models_and_studies(folder, name, program, tmp_path):
    if name == "study":
        pytest.importorskip("optuna")
    check(program, folder / ENVIRONMENTS[IS_KERAS_3] / name, tmp_path)


@pytest.mark.processes
@pytest.mark.parametrize("stored_by", ["the release", "this version"])
def test_under_a_mirrored_strategy(stored_by, tmp_path):
    def numbers(*arguments):
        return json.loads(python("-m", "tests.released.mirrored", *arguments, cwd=ROOT).stdout.splitlines()[-1])

    folder = FIXTURES / ("current" if IS_KERAS_3 else "sdk-like") / "mirrored"
    expected = json.loads((folder / "expected.json").read_text())
    if stored_by == "this version":
        folder = tmp_path
        assert_allclose(numbers("store", folder), expected, rtol=1e-5)
        assert "w/.OPTIMIZER_SLOT/optimizer/momentum" in str(tf.train.list_variables(str(folder / "sgdm")))
    assert_allclose(numbers(folder), expected, rtol=1e-5)


def test_a_saver_that_lists_the_functions_variables():
    with tf.Graph().as_default(), programs.v1.Session() as session:
        weights = [tf.Variable(np.float16([1, -1]), name="a"), tf.Variable(np.float32([2, 3]), name="b")]
        function = ipu_optim.adam(**programs.OPTIONS)
        for some in weights[:1], weights:
            function.optimizer().minimize(sum(tf.reduce_sum(tf.cast(w, tf.float32)) for w in some), var_list=some)
        saver = programs.v1.train.Saver([*weights, *function.variables()])
        saver.restore(session, str(FIXTURES / "sdk-like" / "saver_widened" / "state"))
        assert_allclose(session.run(function.get_slot(weights[1], "beta1_power.per_weight")), 0.9**3, rtol=1e-6)
