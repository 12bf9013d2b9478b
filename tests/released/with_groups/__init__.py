"""The programs behind `format-1-with-groups`: what version 0.2 stored, and how each goes on from it.

Each has `store(path)`, which was run once with that release, and `go_on(path)`, which returns numbers.
"""

from tests.released.with_groups import keras_models, loops, pickles, runs

PORTABLE = {**loops.PROGRAMS, **pickles.PROGRAMS, **runs.PORTABLE}
"""What any environment can open, wherever it was written."""
OWN = {**keras_models.PROGRAMS, **runs.OWN}
"""What depends on the versions of Keras and Optuna that wrote it."""
