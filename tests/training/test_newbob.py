import json

import numpy as np
import pytest
import tensorflow as tf

import ipu_optim
from ipu_optim.config.translation import translate
from ipu_optim.training import Newbob
from tests.harness import Runner
from tests.shared import newbob_cases
from tests.training.tasks import assert_close, log, numpy_adam, run


def rates(newbob, scores):
    return [newbob.history()[0]["learning_rate"], *map(newbob.update, scores)]


@pytest.mark.parametrize("case", newbob_cases())
def test_rates_equal_returnns(case):
    translation = translate(case["settings"], dialect="returnn")
    newbob = Newbob(translation.options["learning_rate"], **translation.sections["trainer"]["newbob"])
    assert rates(newbob, case["errors"]) == pytest.approx(case["learning_rates"], rel=1e-12)


@pytest.mark.parametrize(
    ("options", "scores", "expected"),
    [
        ({}, [10, 9, 8.95, 8], [1, 1, 1, 0.5, 0.5]),
        ({"mode": "absolute"}, [10, 9, 8.95, 8.945], [1, 1, 1, 1, 0.5]),
        ({"mode": "multi_epoch", "window": 2, "update_interval": 1}, [10, 9, 9, 9], [1, 1, 1, 1, 0.5]),
        ({"minimum": 0.3, "growth": 2}, [1, 1, 1, 0.5], [1, 1, 0.5, 0.3, 0.6]),
        ({}, [1, 0, 0, -1, 0], [1, 1, 1, 0.5, 0.5, 0.25]),
    ],
)
def test_rates_worked_out_by_hand(options, scores, expected):
    assert rates(Newbob(1.0, **options), scores) == expected


def test_a_nonfinite_score_changes_nothing():
    newbob = Newbob(1.0)
    with pytest.raises(ValueError, match="finite"):
        newbob.update(float("nan"))
    assert newbob.history() == [{"epoch": 1, "learning_rate": 1.0, "score": None}]


def test_in_an_own_loop_the_rate_changes_without_a_new_trace_and_is_saved(mode, tmp_path):
    def session(scores, restore):
        with Runner(mode) as runner:
            newbob, w, traces = Newbob(1.0), tf.Variable(0.0, name="w"), []
            optimizer = ipu_optim.sgd(newbob.learning_rate).optimizer()

            def program():
                traces.append(1)
                return optimizer.apply_gradients([(tf.constant(1.0), w)])

            step, prefix = runner.compile(program, 1), str(tmp_path / "own")
            saver = tf.compat.v1.train.Saver() if runner.graph_mode else tf.train.Checkpoint(w=w, newbob=newbob)
            arguments = (runner.session, prefix) if runner.graph_mode else (prefix,)
            if restore:
                saver.restore(*arguments)
            for score in scores:
                step()
                newbob.update(score, runner.session)
            (saver.save if runner.graph_mode else saver.write)(*arguments)
            assert len(traces) == 1
            return runner.read(w)

    assert session([5, 5, 5], restore=False) == -(1 + 1 + 0.5)
    assert session([5, 5], restore=True) == -(1 + 1 + 0.5 + 0.25 + 0.125)


@pytest.mark.representatives(1)
@pytest.mark.parametrize("trainer", [{}, {"score": "close", "maximize": True}])
def test_the_trainer_follows_the_validation_scores(tmp_path, trainer):
    newbob = {"mode": "absolute", "threshold": -0.05}
    result = run(tmp_path, None, {"shuffle": "no"}, {"epochs": 8, "newbob": newbob, **trainer}, learning_rate=0.05)
    scores = [-e["close"] if trainer else e["loss"] for e in log(tmp_path, "validation")]
    expected = 0.05 * np.cumprod([1, 1, *np.where(np.diff(scores) > -0.05, 0.5, 1)])
    assert expected[-2] < 0.05
    history = json.loads((tmp_path / "newbob.json").read_text())
    assert [epoch["score"] for epoch in history] == [*scores, None]
    assert [epoch["learning_rate"] for epoch in history] == list(expected)
    assert_close(result.weights, numpy_adam(np.repeat(expected[:-1], 6))[0])
