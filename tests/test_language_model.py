"""The float16 transformer of the examples, in a short run."""

import re

import pytest

from tests.shared import FULL, ROOT, python


@pytest.mark.slow
def test_float16_learns_as_float32_does():
    arguments = ["--updates", 600 if FULL else 20, "--precision", "float32", "float16", "pure-float16"]
    done = python("-W", "error::UserWarning", ROOT / "examples" / "language_model.py", *arguments)
    losses = {name: float(loss) for name, loss in re.findall(r"(\S+) validation loss: (\S+)", done.stdout)}
    assert losses["float32"] < 3.5  # Guessing gives 4.85, and the characters' frequencies about 3.27.
    assert [abs(losses[name] / losses["float32"] - 1) < 0.02 for name in ("float16", "pure-float16")] == [True, True]
