"""Sums over processes with Horovod."""

from __future__ import annotations

import math
import os
import sys
from typing import Any

import tensorflow as tf

from ipu_optim.errors import BackendError

_MODULE = "horovod.tensorflow"


def is_running() -> bool:
    """Whether the program has called `hvd.init()` itself."""
    return _MODULE in sys.modules and bool(sys.modules[_MODULE].is_initialized())


def was_launched() -> bool:
    """Whether `horovodrun`, or the `mpirun` behind it, started several processes."""
    return any(int(os.environ.get(name) or 1) > 1 for name in ("HOROVOD_SIZE", "OMPI_COMM_WORLD_SIZE"))


class Horovod:
    failures = (tf.errors.UnknownError,)

    def __init__(self, timeout: float) -> None:
        seconds = str(math.ceil(timeout))
        for name in ("GLOO_TIMEOUT_SECONDS", "STALL_CHECK_TIME_SECONDS", "STALL_SHUTDOWN_TIME_SECONDS"):
            os.environ.setdefault(f"HOROVOD_{name}", seconds)
        try:
            import horovod.tensorflow as hvd
        except ImportError as error:
            raise BackendError(
                f"Horovod does not load ({error}). Install ipu-optim's horovod extra with "
                "HOROVOD_WITH_TENSORFLOW=1, or start the workers with TF_CONFIG instead."
            ) from error
        hvd.init()
        self._hvd, self.index, self.count = hvd, hvd.rank(), hvd.size()

    def sum(self, tensor: tf.Tensor, key: int) -> tf.Tensor:
        # Horovod pairs ops by name, and the scopes around them may differ between workers.
        return self._hvd.allreduce(tensor, op=self._hvd.Sum, name=f"ipu_optim_{key}", ignore_name_scope=True)

    def session(self, graph: tf.Graph | None) -> Any:
        return tf.compat.v1.Session(graph=graph)
