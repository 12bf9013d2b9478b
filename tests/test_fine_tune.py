"""The example that fine-tunes MiniLM, in a short form. The model comes from the Hugging Face hub."""

import importlib
import re
import shutil

import numpy as np
import pytest
import safetensors.numpy
import tensorflow as tf
from click.testing import CliRunner
from numpy.testing import assert_allclose

from ipu_optim.cli import main
from ipu_optim.training import train
from tests.shared import ROOT, full, python

EXAMPLES = ROOT / "examples"


@pytest.fixture
def minilm(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    return importlib.import_module("minilm")


@pytest.fixture
def folder(minilm):
    try:
        return minilm.locate(minilm.DEFAULT)
    except OSError as error:
        pytest.skip(f"needs the Hugging Face hub: {error}")


def table(*arguments):
    printed = python(EXAMPLES / "fine_tune.py", *arguments, timeout=3600).stdout
    rows = re.findall(r"^(\w+) +([\d.]+)% +([\d.]+) MB$", printed, re.MULTILINE)
    return {name: (float(accuracy), float(size)) for name, accuracy, size in rows}


def test_the_encoder_gives_what_transformers_does(minilm, folder):
    encoder = minilm.Encoder(folder)
    x, mask = encoder.embed(tf.constant(encoder.tokenize(["Return the number of items in the queue."], 16)))
    pooled = encoder.pool(encoder.layers(range(6), x, mask), mask)
    assert_allclose(pooled[0, :6], [0.096763, 0.136955, -0.378445, 0.353702, -0.399146, 0.102540], atol=1e-5)


@pytest.mark.slow
def test_the_config_unfreezes_from_the_top_at_falling_rates(folder, tmp_path):
    settings = ["first_step=27", "total_steps=150", "task.held_out=8", "task.length=8"]  # Layer 3 starts at 28.
    train(EXAMPLES / "fine_tune.yaml", run_dir=tmp_path, steps=2, settings=settings, quiet=True)
    CliRunner().invoke(main, ["export", str(tmp_path), "--output", str(tmp_path / "model.safetensors")])
    before, after = (safetensors.numpy.load_file(each / "model.safetensors") for each in (folder, tmp_path))

    def moved(part):
        return max(np.abs(after[name] - before[name]).max() for name in after if part in name and "bias" in name)

    assert set(after) - set(before) == {"head.weight", "head.bias"}
    assert [moved(part) for part in ("embeddings", "layer.0", "layer.1", "layer.2")] == [0, 0, 0, 0]
    rate = 0.04 * (150 - 28) / (150 - 8)
    assert moved("layer.3") == pytest.approx(0.0032 * rate, rel=0.02)  # Adam's first step is as long as its rate.
    assert moved("layer.4") / moved("layer.5") == pytest.approx(0.8, rel=0.02)
    state = importlib.import_module("fine_tune").state_bytes(tmp_path)
    assert state == pytest.approx(8 * sum(weight.size for weight in after.values()), rel=1e-4)
    shutil.rmtree(tmp_path)


@pytest.mark.slow
def test_the_script_with_a_folder(folder):
    rows = table("--model", folder, "--runs", "head", "adafactor", "--steps", 5, "--set", "task.held_out=128")
    assert rows["head"][1] == 0.05 and 0.4 < rows["adafactor"][1] < 0.5
    assert min(accuracy for accuracy, _ in rows.values()) > 25  # The commonest module has about 12%.


def test_a_folder_that_lacks_files(minilm, tmp_path):
    (tmp_path / "config.json").write_text("{}")
    with pytest.raises(OSError, match=r"lacks model\.safetensors, tokenizer\.json"):
        minilm.locate(str(tmp_path))


@full
@pytest.mark.slow
def test_fine_tuning_beats_the_head_alone(folder):
    rows = table()
    assert min(rows["adamw"][0], rows["adafactor"][0]) > rows["head"][0] > 75
