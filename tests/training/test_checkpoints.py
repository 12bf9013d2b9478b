import io
import os
import resource
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from click.testing import CliRunner

from ipu_optim.cli import main
from ipu_optim.training import Interrupted, TrainingError, train
from ipu_optim.training.storage import checkpoints
from ipu_optim.training.storage.checkpoints import Checkpoints, Record
from tests.shared import FULL, ROOT, full, python
from tests.training import tasks
from tests.training.tasks import assert_same_bits, everything, log, run, saved_steps, stored

KEPT = Path(__file__).parent / "format-1"
"""Written with Python 3.8 and TensorFlow 2.6.3, by four steps of KEPT_CONFIG. Never write it again."""
KEPT_CONFIG = tasks.config(
    {"shuffle": "no"},
    {"validation_interval": 2, "max_to_keep": 1, "newbob": {"threshold": -10.0}},
    loss_scale={"initial": 256, "growth_interval": 3},
    moving_average=0.9,
)


def save(folder, step, score=None, keep=5, **tensors):
    record = Record(step, 0, 1, "sgd", {}, {} if score is None else {"loss": score})
    Checkpoints(folder).save(record, tensors or {"weights/w": tf.range(300.0) + step}, keep)


def without_timing(entries):
    return [{key: e[key] for key in e.keys() - {"time", "examples_per_second"}} for e in entries]


@pytest.mark.representatives(1)
@pytest.mark.parametrize("shuffle", ["trainer", "task"])
def test_a_resumed_run_equals_an_unbroken_one(tmp_path, shuffle):
    options = {"settings": [f"task.shuffle={shuffle}"], "quiet": True}
    train(everything(), run_dir=tmp_path / "whole", steps=24, **options)
    train(everything(), run_dir=tmp_path / "parts", steps=15, **options)  # In the middle of everything.
    train(everything(), run_dir=tmp_path / "parts", steps=24, **options)
    assert_same_bits(stored(tmp_path / "parts"), stored(tmp_path / "whole"))
    assert stored(tmp_path / "whole")["newbob/learning_rate"] < 0.01


@pytest.mark.slow
def test_kills_at_random_moments_change_nothing(tmp_path):
    kills = 20 if FULL else 4
    report = python("-m", "tests.training.kills", tmp_path, kills, cwd=ROOT).stdout
    print(report)
    assert report.count("killed") == kills
    assert report.count("during a save") >= kills // 4
    assert_same_bits(stored(tmp_path / "broken"), stored(tmp_path / "whole"))
    for kind in "train", "validation":
        assert without_timing(log(tmp_path / "broken", kind)) == without_timing(log(tmp_path / "whole", kind))
    assert (tmp_path / "broken/newbob.json").read_text() == (tmp_path / "whole/newbob.json").read_text()
    assert sorted(os.listdir(tmp_path / "broken/checkpoints")) == sorted(os.listdir(tmp_path / "whole/checkpoints"))


def test_the_kept_checkpoint_resumes(tmp_path):
    shutil.copytree(KEPT, tmp_path / "checkpoints")
    result = train(KEPT_CONFIG, run_dir=tmp_path, steps=8, quiet=True)
    trained = {name: stored(tmp_path)[f"weights/{name}"] for name in result.weights}
    tasks.assert_close(trained, tasks.numpy_adam([0.01] * 4 + [0.005] * 2 + [0.0025] * 2)[0])
    assert [entry["step"] for entry in log(tmp_path, "validation")] == [6, 8]
    state = stored(tmp_path)
    assert (state["optimizer/applied_steps"], state["optimizer/loss_scale"]) == (8, 1024)


@pytest.mark.representatives(1)
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_first(tmp_path, number):
    before = signal.getsignal(number)
    source = tasks.config(trainer={"validation_interval": 4, "steps_per_loop": 2})
    with pytest.raises(Interrupted, match="saved step 6") as caught:
        train(source, run_dir=tmp_path, on_validation=lambda *_: os.kill(os.getpid(), number), quiet=True)
    assert (caught.value.signal, saved_steps(tmp_path)[-1], signal.getsignal(number)) == (number, 6, before)


def test_a_folder_in_use_is_refused(tmp_path):
    def intrude(step, scores):
        with pytest.raises(TrainingError, match="in use by another run"):
            run(tmp_path, 9)
        return True

    source = tasks.config(trainer={"validation_interval": 1})
    assert train(source, run_dir=tmp_path, on_validation=intrude, quiet=True).step == 1


def test_a_misfit_is_one_error_that_says_what_differs(tmp_path):
    run(tmp_path, 2)
    before = stored(tmp_path)
    with pytest.raises(TrainingError) as caught:
        run(tmp_path, 4, {"width": 5, "ballast": 1}, optimizer="sgdm")
    assert str(caught.value).splitlines()[1:-1] == [
        "  the optimizer was adam, and is now sgdm",
        "  weights/first was float32 [3, 4], and is now float32 [3, 5]",
        "  weights/ballast is not in the checkpoint",
        "  weights/second was float32 [4, 1], and is now float32 [5, 1]",
    ]
    with pytest.raises(TrainingError, match="it has m, v for first, where adam keeps m, v, vhat"):
        run(tmp_path, 4, amsgrad=True)
    assert_same_bits(stored(tmp_path), before)


def test_options_may_change_between_parts_of_a_run(tmp_path, capsys):
    run(tmp_path, 2, None, {"newbob": "relative"})
    source = tasks.config(None, {"newbob": "relative"}, learning_rate=0.5, clip_norm=1.0, loss_scale="dynamic")
    train(source, run_dir=tmp_path, steps=4)
    assert "clip_norm was unset and is 1.0" in capsys.readouterr().out
    assert (stored(tmp_path)["optimizer/applied_steps"], stored(tmp_path)["optimizer/loss_scale"]) == (4, 2**15)


def test_a_damaged_newest_checkpoint_gives_way_to_the_one_before(tmp_path):
    run(tmp_path, 4, None, {"checkpoint_interval": 2})
    expected = stored(tmp_path)
    (tmp_path / "checkpoints/step-00000004/state.data-00000-of-00001").write_bytes(b"")
    with (tmp_path / "log.jsonl").open("a") as file:
        file.write('{"step": 2, "kind": "tra')
    with pytest.warns(RuntimeWarning, match="step-00000004 is damaged.*Using step-00000002"):
        run(tmp_path, 4, None, {"checkpoint_interval": 2})
    assert_same_bits(stored(tmp_path), expected)
    assert (tmp_path / "checkpoints/step-00000004.damaged").is_dir()
    assert [entry["step"] for entry in log(tmp_path, "validation")] == [4]


@pytest.mark.filterwarnings("ignore:.*is damaged")
def test_any_damage_is_noticed(tmp_path):
    folder = tmp_path / "odd [name]*"
    save(folder, 1)
    save(folder, 2)
    for path in (folder / "checkpoints/step-00000002").iterdir():
        whole = path.read_bytes()
        places = range(0, len(whole), 7)
        flipped = [whole[:i] + bytes([whole[i] ^ 0x10]) + whole[i + 1 :] for i in places]
        for damaged in [None, *(whole[:i] for i in places), *flipped]:
            path.unlink() if damaged is None else path.write_bytes(damaged)
            found = Checkpoints(folder).newest(or_older=True)
            assert found.record.step == 1 or (damaged in flipped and path.suffix == ".index")  # That has padding.
            assert (found.tensors["weights/w"] == np.arange(300) + found.record.step).all()
        path.write_bytes(whole)


def test_with_no_whole_checkpoint_nothing_starts_again_unasked(tmp_path):
    save(tmp_path, 1)
    (tmp_path / "checkpoints/step-00000001/state.index").write_text("damaged")
    for _ in range(2):
        with pytest.raises(TrainingError, match="No checkpoint is whole"):
            run(tmp_path, 2)


def test_a_later_format_is_refused_and_left_alone(tmp_path, monkeypatch):
    save(tmp_path, 1)
    with monkeypatch.context() as patch:
        patch.setattr(checkpoints, "FORMAT_VERSION", 2)
        save(tmp_path, 2)
    with pytest.raises(TrainingError, match=r"format version 2.*Upgrade"):
        run(tmp_path, 3)
    assert saved_steps(tmp_path) == [1, 2]


def test_the_newest_and_the_best_are_kept(tmp_path):
    for step, score in enumerate([3.0, 2.0, None, 1.0, 1.0, None, 4.0, None], 1):
        save(tmp_path, step, score, keep=2)
    assert saved_steps(tmp_path) == [4, 7, 8]


def test_the_best_validation_gets_a_checkpoint(tmp_path):
    trainer = {"validation_interval": 1, "max_to_keep": 1, "maximize": True}  # So the first loss is the best.
    result = run(tmp_path, 5, None, trainer)
    assert saved_steps(tmp_path) == [1, 5]
    assert (result.best_step, result.best_score) == (1, log(tmp_path, "validation")[0]["loss"])
    assert CliRunner().invoke(main, ["export", "--best", str(tmp_path)]).output.startswith("# step 1\n")


@pytest.mark.parametrize("limit", [0, 1000, 2**16, 4 * 2**15 + 8])
def test_a_write_that_fails_loses_nothing(tmp_path, limit):
    """A limit on the size of files fails a write part of the way, as a full disk does."""
    save(tmp_path, 1)
    limits, large = resource.getrlimit(resource.RLIMIT_FSIZE), tf.zeros(2**15)
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limits[1]))
    try:
        with pytest.raises(TrainingError, match=r"Step 2 could not be saved.*earlier checkpoints are untouched"):
            save(tmp_path, 2, keep=1, large=large)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert os.listdir(tmp_path / "checkpoints") == ["step-00000001"]
    assert Checkpoints(tmp_path).newest().tensors["weights/w"][0] == 1


@full
@pytest.mark.slow
def test_a_full_disk_loses_nothing(tmp_path):
    (tmp_path / "disk").mkdir()
    mounted = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=1m none "$0" && exec "$@"', tmp_path / "disk"]
    if not shutil.which("unshare") or subprocess.run([*mounted, "true"]).returncode:
        pytest.skip("needs a mount namespace, for a small disk of its own")
    command = [*mounted, sys.executable, "-m", "tests.training.full_disk", tmp_path / "disk", tmp_path / "whole"]
    report = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, text=True, check=True).stdout
    print(report)
    assert report.count("could not be saved") >= 8


def test_export_prints_every_bit(tmp_path):
    bits = np.random.RandomState(0).randint(0, 0x7F00_0000, (2, 50, 10)).astype(np.uint32)
    values = {
        "single": bits.view(np.float32),
        "half": (bits[0] >> 17).astype(np.uint16).view(np.float16),
        "brain": tf.cast(bits[1].view(np.float32), tf.bfloat16).numpy(),
        "double": np.float64(np.pi),
        "count": np.int64([2**60 + 1]),
    }
    save(tmp_path, 7, **{f"weights/{name}": value for name, value in values.items()}, other=tf.constant("text"))
    heading, *blocks = CliRunner().invoke(main, ["export", str(tmp_path)]).output.split("\n# ")
    assert heading == "# step 7"
    printed = {}
    for block in blocks:
        title, _, rows = block.partition("\n")
        name, dtype, _ = title.split(" ", 2)
        numbers = np.int64(list(map(int, rows.split()))) if dtype == "int64" else np.loadtxt(io.StringIO(rows))
        printed[name] = numbers.astype(tf.as_dtype(dtype).as_numpy_dtype)
    assert_same_bits(printed, values)
    assert "# other string []\ntext" in CliRunner().invoke(main, ["export", "--all", str(tmp_path)]).output
    assert "has no checkpoint" in CliRunner().invoke(main, ["export", str(tmp_path / "checkpoints")]).output
