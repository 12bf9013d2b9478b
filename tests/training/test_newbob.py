import json

import numpy as np
import pytest
import tensorflow as tf

import ipu_optim
from ipu_optim import RestoreError
from ipu_optim.config.translation import translate
from ipu_optim.training import Newbob, Task, train
from tests.harness import Runner
from tests.shared import newbob_cases
from tests.test_sharing import looping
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


@pytest.mark.parametrize("way", ["checkpoint", "checkpoint_in_graph", "saver"])
def test_a_restored_rate_follows_a_new_learning_rate(way, tmp_path):
    path = str(tmp_path / "state")
    for rate in 1.0, 0.01:
        with looping("eager" if way == "checkpoint" else "graph") as loop:
            newbob = Newbob(rate)
            saved, saver = tf.train.Checkpoint(newbob=newbob), loop.session and tf.compat.v1.train.Saver()
            if rate == 1:
                loop.start()
                assert [newbob.update(score) for score in (1, 1)] == [1, 0.5]
                saver.save(loop.session, path) if way == "saver" else saved.write(path)
                continue
            if way == "saver":
                saver.restore(loop.session, path)
                with pytest.raises(RestoreError, match=r"newbob\.resume"):
                    newbob.update(1)
                newbob.resume()
            else:
                saved.read(path).assert_consumed().run_restore_ops(loop.session)
            assert loop.read([newbob.learning_rate]) == [np.float32(0.005)]
            assert newbob.update(1) == 0.0025


def test_so_does_the_trainers(tmp_path):
    def task():
        w = tf.Variable(0.0, name="w")
        return Task([lambda x: w * x, tf.reduce_sum], np.ones(4, np.float32), 1, validation=np.zeros(4, np.float32))

    config = {"optimizer": "sgd", "task": task, "trainer": {"newbob": "relative", "validation_interval": 1}}
    train({**config, "learning_rate": 1}, run_dir=tmp_path, steps=2, quiet=True)
    assert train({**config, "learning_rate": 0.25}, run_dir=tmp_path, steps=3, quiet=True).weights["w"] == -2.125
