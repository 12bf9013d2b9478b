"""Benchmarks on whichever backend is present: `python -m benchmarks --help`.

Pipelines use only what Graphcore's SDK has, so they run on IPUs unchanged. Peers always run on the host's CPU.
"""

import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
os.environ.setdefault("JAX_PLATFORMS", "cpu")
