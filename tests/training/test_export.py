"""`ipu-optim export --output`, read back with each format's own library."""

import json

import numpy as np
import pytest
import safetensors
import safetensors.numpy
import tensorflow as tf
from click.testing import CliRunner

from ipu_optim.cli import main
from ipu_optim.training import warm_start
from tests.training.test_checkpoints import assert_same_bits, save
from tests.training.test_saved_model import run, scalar_task

BITS = np.random.RandomState(0).randint(0, 0x7F00_0000, (2, 5, 3)).astype(np.uint32)
VALUES = {
    "dense/kernel": BITS.view(np.float32),
    "half": (BITS[0] >> 17).astype(np.uint16).view(np.float16),
    "file": np.float64(np.pi),
    "empty": np.zeros((0, 3), np.float32),
    "größe": np.int64([2**60 + 1]),
    "flags": np.array([True, False]),
}
READERS = {".npz": lambda path: dict(np.load(path)), ".safetensors": safetensors.numpy.load_file}


def export(folder, *arguments):
    return CliRunner().invoke(main, ["export", *map(str, (folder, *arguments))])


@pytest.mark.parametrize("suffix", READERS)
def test_every_bit_is_written(suffix, tmp_path):
    save(tmp_path, 7, **{f"weights/{name}": value for name, value in VALUES.items()}, other=np.float32(1))
    path = tmp_path / "new folder" / f"model{suffix}"
    result = export(tmp_path, "--output", path)
    assert (result.exit_code, result.output) == (0, "")
    assert_same_bits(READERS[suffix](path), VALUES)
    export(tmp_path, "--all", "--output", path)
    assert set(READERS[suffix](path)) == {"other", *(f"weights/{name}" for name in VALUES)}
    assert list(path.parent.iterdir()) == [path]


def test_bfloat16_and_text(tmp_path):
    brain = tf.constant([1.5, -3e30], tf.bfloat16)
    save(tmp_path, 7, **{"weights/brain": brain, "weights/words": tf.constant(["a", "é"]), "weights/one": "text"})
    export(tmp_path, "-o", tmp_path / "model.NPZ"), export(tmp_path, "-o", tmp_path / "model.safetensors")
    arrays = np.load(tmp_path / "model.NPZ")
    assert_same_bits({"brain": arrays["brain"]}, {"brain": tf.cast(brain, tf.float32).numpy()})
    assert (arrays["words"].tolist(), arrays["one"].tolist()) == ([b"a", "é".encode()], b"text")
    ((name, stored),) = safetensors.deserialize((tmp_path / "model.safetensors").read_bytes())
    assert (name, stored["dtype"], bytes(stored["data"])) == ("brain", "BF16", brain.numpy().tobytes())
    with safetensors.safe_open(tmp_path / "model.safetensors", "np") as file:
        assert file.metadata()["step"] == "7"
        assert json.loads(file.metadata()["strings"]) == {"words": ["a", "é"], "one": "text"}


def test_a_failure_leaves_the_earlier_file(tmp_path):
    save(tmp_path, 1, **{"weights/w": np.complex128(1j)})
    path = tmp_path / "model.safetensors"
    path.write_text("earlier")
    assert "Write an .npz file" in export(tmp_path, "-o", path).output
    assert "could not be written" in export(tmp_path, "-o", path / "model.npz").output
    assert "must end in .safetensors or .npz" in export(tmp_path, "-o", tmp_path / "model.h5").output
    assert path.read_text() == "earlier"
    assert {each.name for each in tmp_path.iterdir()} == {"checkpoints", path.name}


@pytest.mark.parametrize(("damaged", "flags"), [(3, []), (1, ["--best"])])
@pytest.mark.parametrize("file", ["state.index", "state.data-00000-of-00001"])
def test_no_other_checkpoint_is_taken_for_a_damaged_one(tmp_path, damaged, flags, file):
    for step in 1, 2, 3:
        save(tmp_path, step, score=step)
    folder = tmp_path / f"checkpoints/step-{damaged:08d}"
    (folder / file).write_bytes(b"")
    result = export(tmp_path, *flags)
    assert (result.exit_code, f"{folder} is damaged" in result.output) == (1, True)
    folder.rename(tmp_path / "aside")
    assert export(tmp_path, *flags).output.startswith("# step 2\n")


def test_a_schedule_free_run_validates_and_exports_its_average(tmp_path):
    def exported(*flags):
        export(tmp_path, "-o", tmp_path / "model.npz", *flags)
        return float(*np.load(tmp_path / "model.npz").values())

    task = scalar_task(validation=np.float32([1]))
    for steps in 2, 3:  # z goes from 1 to 0, -1 and -2.
        result = run(tmp_path, steps, task, optimizer="schedule_free_adamw", learning_rate=1.0)
    assert [exported(), exported("--best"), result.best_score] == pytest.approx([-1] * 3, rel=1e-4)
    weight = tf.Variable(0.0, name="w")
    warm_start(tmp_path, [weight])
    assert result.weights["w"] == weight.numpy() == exported()
    assert exported("--raw") == pytest.approx(-1.1, rel=1e-4)
