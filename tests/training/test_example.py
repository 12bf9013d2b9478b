import runpy
import sys

from ipu_optim.training import train
from tests.shared import ROOT


def test_the_answers_follow_the_rules_of_12ax():
    answers = runpy.run_path(str(ROOT / "examples/twelve_ax.py"))["answers"]
    assert "".join("LR"[answer] for answer in answers("AX1AXBYCZAX2AXBYBX")) == "LLLLRLLLLLRLLLLRLL"


def test_the_lstm_solves_12ax(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    result = train(ROOT / "examples/twelve_ax.yaml", run_dir=tmp_path, steps=120, quiet=True)
    assert result.scores["perfect_sequences"] > 0.95
