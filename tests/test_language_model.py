"""The float16 transformer of the examples, in a short run."""

import re

from tests.shared import ROOT, python


def test_float16_learns_as_float32_does():
    done = python("-W", "error::UserWarning", ROOT / "examples" / "language_model.py", "--updates", 20)
    losses = {name: float(loss) for name, loss in re.findall(r"(\w+) validation loss: (\S+)", done.stdout)}
    assert losses["float32"] < 3.5  # Guessing gives 4.85, and the characters' frequencies about 3.27.
    assert abs(losses["float16"] / losses["float32"] - 1) < 0.02
