import io
import sys
import types

import numpy as np
import pytest
import tensorflow as tf
from click.testing import CliRunner

from ipu_optim import ConfigError, ConfigWarning, ipu
from ipu_optim.cli import main
from ipu_optim.training import Task, TrainingError, train
from tests.training import tasks
from tests.training.tasks import X, Y, assert_close, config, log, numpy_adam, run, saved_steps

IN_ORDER = {"shuffle": "no"}
SEQUENTIAL = {"pipeline_schedule": ipu.pipelining_ops.PipelineSchedule.Sequential}


def scalar_task(loss=lambda h: h, data=None, **fields):
    """A task whose first stage multiplies each example by one weight, which starts at 1."""

    def task():
        w = tf.Variable(1.0, name="w")
        examples = np.ones(8, np.float32) if data is None else data
        defaults = {"batch_size": 1, "shuffle_buffer": 0, "pipeline_options": SEQUENTIAL}
        return Task([lambda x: w * x, lambda h: loss(h)], examples, **{**defaults, **fields})

    return task


@pytest.mark.representatives(1)
@pytest.mark.parametrize("replicas", [1, 2])
def test_weights_and_logs_match_numpy(tmp_path, replicas):
    trainer = {"summary_interval": 4, "validation_interval": 6, "steps_per_loop": 2}
    rate = {"schedule": "cosine", "initial": 0.05}  # Its length is the run's.
    result = run(tmp_path, 12, IN_ORDER, trainer, learning_rate=rate, replicas=replicas, loss_scale=128)

    rates = 0.025 * (1 + np.cos(np.pi * np.arange(12) / 12))
    weights, losses = numpy_adam(rates, 8 * replicas)
    assert_close(result.weights, weights)
    error = X[50:] @ weights["first"] @ weights["second"] - Y[50:]
    assert result.scores == pytest.approx({"loss": np.mean(error**2), "close": np.mean(abs(error) < 0.5)}, rel=1e-4)

    entries = log(tmp_path, "train")
    assert [entry["step"] for entry in entries] == [4, 8, 12]
    assert [entry["loss"] for entry in entries] == pytest.approx(np.reshape(losses, (3, 4)).mean(1), rel=1e-4)
    assert [entry["learning_rate"] for entry in entries] == pytest.approx(rates[3::4], rel=1e-4)
    assert (entries[-1]["loss_scale"], entries[-1]["epoch"]) == (128, 12 * 8 * replicas / 50)
    assert [entry["step"] for entry in log(tmp_path, "validation")] == [6, 12]

    (path,) = (tmp_path / "events").iterdir()
    events = [tf.compat.v1.Event.FromString(record.numpy()) for record in tf.data.TFRecordDataset(str(path))]
    curve = {e.step: v.simple_value for e in events for v in e.summary.value if v.tag == "train/loss"}
    assert curve == pytest.approx({entry["step"]: entry["loss"] for entry in entries})


def test_the_bare_command_learns_text(tmp_path):
    result = CliRunner().invoke(main, ["train", "--run-dir", str(tmp_path), "--steps", "100", "--set", "task.width=32"])
    assert result.exit_code == 0, result.output
    assert f"{256 * 16 + 128 * 32 + 32 + 32 * 256 + 256:,} parameters" in result.output
    assert log(tmp_path, "validation")[0]["loss"] < 3.0  # Letter frequencies alone give about 3.2.


def test_a_terminal_gets_a_progress_bar(tmp_path, monkeypatch):
    screen = io.StringIO()
    screen.isatty = lambda: True
    monkeypatch.setattr(sys, "stdout", screen)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "100")
    train(config(scalar_task(), optimizer="sgd", loss_scale=8), run_dir=tmp_path, steps=20)
    assert all(part in screen.getvalue() for part in ("20/20", "loss 0.855", "rate 0.01", "scale 8", "examples/s"))


def test_each_epoch_has_every_example_once_in_a_new_order(tmp_path):
    task = scalar_task(data=np.arange(8, dtype=np.float32), shuffle_buffer=None)
    run(tmp_path, None, task, {"epochs": 3, "summary_interval": 1}, learning_rate=0.0)
    epochs = np.reshape([entry["loss"] for entry in log(tmp_path, "train")], (3, 8))
    assert (np.sort(epochs) == np.arange(8)).all()
    assert len({tuple(epoch) for epoch in epochs}) == 3


def test_seeds_differ_by_stage_and_micro_batch(tmp_path):
    def task():
        w = tf.Variable(1.0)

        def last(h, early, seed):
            return h, early, tf.random.stateless_uniform([], seed)

        stages = [lambda x, seed: (w * x, tf.random.stateless_uniform([], seed)), lambda h, early: (h, early), last]
        return Task(stages, {"x": np.ones(2, np.float32)}, 1, outputs=("loss", "early", "late"))

    run(tmp_path, 5, task, {"summary_interval": 1})
    assert len({entry[name] for entry in log(tmp_path, "train") for name in ("early", "late")}) == 10


def test_a_weight_output_weights_the_update_and_the_reported_means(tmp_path):
    def task():
        w = tf.Variable(1.0, name="w")
        data = np.array([4.0, 0.0]), np.array([1, 3])  # 64 bits each.
        stages = [lambda x, n: (w * x, n), lambda h, n: (n, h)]
        return Task(stages, data, 1, data, ("weight", "loss"), pipeline_options=SEQUENTIAL)

    result = run(tmp_path, 1, task, optimizer="sgd", learning_rate=0.5, gradient_accumulation_count=2)
    assert (result.weights["w"], log(tmp_path, "train")[0]["loss"], result.scores["loss"]) == (0.5, 1.0, 0.5)


def test_validation_sees_the_moving_average(tmp_path):
    task = scalar_task(validation=np.float32([1, 1, 100]))
    result = run(tmp_path, 1, task, {"validation_steps": 2}, optimizer="sgd", learning_rate=0.5, moving_average=0.5)
    assert (result.weights["w"], result.scores["loss"]) == (0.75, 0.75)


def test_keras_layers_keep_their_names_from_run_to_run(tmp_path):
    def task():
        layers = tf.keras.layers.Dense(4), tf.keras.layers.Dense(1)
        return Task([lambda x, y: (layers[0](x), y), lambda h, y: (layers[1](h) - y) ** 2], (X, Y), 2)

    run(tmp_path / "broken", 2, task)
    tasks.assert_same_bits(run(tmp_path / "broken", 4, task).weights, run(tmp_path / "whole", 4, task).weights)


def test_a_config_in_another_dialect_trains(tmp_path):
    returnn = {"adam": True, "optimizer_epsilon": 1e-8, "learning_rate": 0.01, "learning_rates": [0.1], "num_epochs": 2}
    result = train(returnn, run_dir=tmp_path, settings=[f"task={tasks.NAME}", "task.shuffle=none"], quiet=True)
    assert_close(result.weights, numpy_adam([0.1] * 12)[0])


def test_the_hook_ends_a_run_with_a_checkpoint(tmp_path):
    source = config(trainer={"validation_interval": 2})
    result = train(source, run_dir=tmp_path, on_validation=lambda step, scores: step == 4, quiet=True)
    assert result.step == saved_steps(tmp_path)[-1] == 4
    with pytest.raises(ConfigError, match="no validation data"):
        train(config(scalar_task()), run_dir=tmp_path / "other", on_validation=print)


def test_a_nonfinite_loss_names_its_step_and_spares_the_checkpoint(tmp_path):
    arguments = tmp_path, 20, {**IN_ORDER, "nan_at": 43}  # Eight examples to a step.
    with pytest.raises(TrainingError, match=r"not finite at step 6\. The checkpoint of step 4 is untouched"):
        run(*arguments, {"checkpoint_interval": 4})
    assert saved_steps(tmp_path) == [4]
    with pytest.raises(TrainingError, match=r"step 6\..*tensor 0 of the data.*NaN, in micro-batch 1"):
        run(*arguments, {"debug_nonfinite": True})
    result = run(*arguments, {"allow_nonfinite_loss": True}, skip_nonfinite=True)
    assert np.isfinite(result.weights["first"]).all()
    assert (log(tmp_path, "train")[-1]["skipped_steps"], log(tmp_path, "train")[-1]["loss"]) == (3, None)


def test_the_first_bad_tensor_is_named_and_a_harmless_mask_is_not(tmp_path):
    def loss(h):
        masked = tf.reduce_max(tf.concat([h, h - np.inf], 0))
        return 2 * tf.math.log(masked, name="culprit") + 1

    with pytest.raises(TrainingError, match=r"step 2\..*culprit:0 \(Log\) of stage 1, float32 \(\), which holds NaN"):
        run(tmp_path, 5, scalar_task(loss), {"debug_nonfinite": True}, optimizer="sgd", learning_rate=1.0)


def test_weights_that_the_last_update_ruined_are_not_saved(tmp_path):
    task = scalar_task(lambda h: tf.sqrt(h - 1))  # The loss is 0, and its gradient infinite.
    with pytest.raises(TrainingError, match="weights/w is not finite after step 1"):
        run(tmp_path, 1, task)
    assert saved_steps(tmp_path) == []
    with pytest.raises(TrainingError, match=r"Step 1 .*\(SqrtGrad\) of the backward pass.*an infinity"):
        run(tmp_path, 1, task, {"debug_nonfinite": True})


def test_a_loop_that_had_to_be_shorter_is_told(tmp_path):
    with pytest.warns(ConfigWarning, match="a loop has 3 steps"):
        run(tmp_path, 9, scalar_task(), {"steps_per_loop": 4})


@pytest.mark.filterwarnings("ignore:Training has stalled")
def test_a_run_that_has_stalled_is_stopped(tmp_path):
    task = scalar_task(lambda h: tf.sqrt(tf.abs(h)), np.float32([1, 0, 0, 0, 1, *[0] * 20]))  # No gradient at 0.
    with pytest.raises(TrainingError, match=r"stalled: the 4 updates up to step 9 .*step 5 is untouched.*stall_after"):
        run(tmp_path, 21, task, {"checkpoint_interval": 5}, loss_scale="auto", stall_after=4)


def test_a_short_run_that_has_applied_nothing_fails_and_can_be_run_again(tmp_path):
    with pytest.raises(TrainingError, match=r"every update up to step 3 was skipped\. Nothing was saved"):
        run(tmp_path, 3, scalar_task(), optimizer="sgd", skip_norm=0.5)
    assert run(tmp_path, 3, scalar_task(), optimizer="sgd", skip_norm=2).weights["w"] == pytest.approx(0.97)


def test_what_the_device_or_the_dataset_refuses_is_one_line(tmp_path):
    with pytest.raises(TrainingError, match=r"\A.*gradient_accumulation_count is 3.*Use 4.*\Z"):
        run(tmp_path, 1, gradient_accumulation_count=3)

    def miscounted():
        return scalar_task(
            data=tf.data.Dataset.from_tensor_slices(tf.ones(99)).filter(lambda x: True), num_examples=100
        )()

    with pytest.raises(TrainingError, match=r"\A.*expected to contain 100 elements but contained only 99.*\Z"):
        run(tmp_path, 200, miscounted)


def new_variable_each_time(h):
    return h * tf.Variable(1.0, name="inner")


def empty():
    return tf.data.Dataset.from_tensors(1.0).filter(lambda x: x > 9)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (config(trainer={"train_step": 5}), "trainer.train_step.*Did you mean 'train_steps'"),
        (config(trainer={"train_steps": 0}), "trainer.train_steps"),
        (config(trainer={"train_steps": 5, "epochs": 1}), "keep one"),
        (config(trainer={"score": "accuracy"}), "reports loss, close"),
        (config(trainer={"newbob": {"mode": "absolute", "window": 3}}), "trainer.newbob.window"),
        (config(trainer={"newbob": "relative"}, learning_rate={"schedule": "cosine"}), "place of a schedule"),
        (config(trainer={"allow_nonfinite_loss": True}), "skip_nonfinite"),
        (config(outputs=["learning_rate", "loss"]), "task's outputs"),
        (config(loss_scael=3), "Did you mean 'loss_scale'"),
        (config({"widht": 5}), "task.widht.*Did you mean 'width'"),
        (config({"width": "wide"}), "task.width"),
        (config("txet"), "module:function"),
        (config("no_such_module:task"), "no module 'no_such_module'"),
        (config("json:nothing"), "no function 'nothing'"),
        (config(lambda: None), "returned a NoneType"),
        (config(scalar_task(num_examples=0)), "at least one example"),
        (config(scalar_task(num_examples=-3)), "at least one example"),
        (config(scalar_task(num_examples=9)), "has 8 examples"),
        (config(scalar_task(data=np.zeros(0, np.float32))), "no examples"),
        (config(lambda: scalar_task(data=empty())()), "no examples"),
        (config(lambda: scalar_task(data=tf.data.Dataset.from_tensors(1.0).repeat())()), "never ends"),
        (config(lambda: scalar_task(data=tf.data.Dataset.range(4).batch(3))()), "one shape"),
        (config(scalar_task(data=np.int64([2**40]))), "has int64.*Cast it"),
        (config(scalar_task(validation=np.zeros(0, np.float32))), "Task.validation has no examples"),
        (config(scalar_task(), {"newbob": "relative"}), "no validation data"),
        (config(scalar_task(lambda h: (h, h))), "returns 2 values"),
        (config(scalar_task(outputs=("loss", "step"))), "a 'step' of their own"),
        (config(scalar_task(data=(X, Y))), "Stage 0 must take"),
        (config(scalar_task(new_variable_each_time)), "inner anew"),
        (config(scalar_task(pipeline_options={"repeat_count": 2})), "the trainer sets it"),
    ],
)
def test_bad_input_is_refused_by_name(tmp_path, source, message):
    with pytest.raises(ConfigError, match=message):
        train(source, run_dir=tmp_path, quiet=True)


def test_a_task_is_found_beside_its_config_and_errors_name_the_file(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "beside_config.py").write_text("def task(size: int):\n    raise OSError(f'called with {size}')\n")
    (tmp_path / "run.yaml").write_text("optimizer: sgd\nlearning_rate: 1e-3\ntask: beside_config:task\n")
    command = ["train", str(tmp_path / "run.yaml"), "--run-dir", str(tmp_path / "run")]
    assert "run.yaml: task.size is missing" in CliRunner().invoke(main, command).output
    assert "Error: called with 3" in CliRunner().invoke(main, [*command, "--set", "task.size=3"]).output


def test_a_bad_option_is_named_with_its_line(tmp_path):
    path = tmp_path / "run.yaml"
    path.write_text(f"optimizer: sgd\nlearning_rate: 0.1\nloss_scale: 0\ntask: {tasks.NAME}\n")
    with pytest.raises(ConfigError) as caught:
        train(path, run_dir=tmp_path, quiet=True)
    assert str(caught.value).startswith(f"{path}, line 3: loss_scale: 0 is not valid")


def test_the_speed_leaves_out_the_loop_that_compiles(tmp_path, monkeypatch):
    times = iter([0, 100, 100.5, 101, 103])
    monkeypatch.setattr("ipu_optim.training.loop.time", types.SimpleNamespace(perf_counter=lambda: next(times)))
    run(tmp_path, 3, trainer={"summary_interval": 1})
    assert [entry["examples_per_second"] for entry in log(tmp_path, "train")] == [None, 16, 4]
