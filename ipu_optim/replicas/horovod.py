"""Sums over processes with Horovod."""

from __future__ import annotations

import math
import os
import sys
from typing import Any

import tensorflow as tf

from ipu_optim.errors import BackendError
from ipu_optim.replicas import environment

_MODULE = "horovod.tensorflow"


def is_running() -> bool:
    """Whether the program has called `hvd.init()` itself."""
    return _MODULE in sys.modules and bool(sys.modules[_MODULE].is_initialized())


class Horovod:
    failures = (tf.errors.UnknownError,)

    def __init__(self, timeout: float) -> None:
        size, seconds = environment.launcher_size(), str(math.ceil(timeout))
        for name in ("GLOO_TIMEOUT_SECONDS", "STALL_CHECK_TIME_SECONDS", "STALL_SHUTDOWN_TIME_SECONDS"):
            os.environ.setdefault(f"HOROVOD_{name}", seconds)
        try:
            import horovod.tensorflow as hvd
        except ImportError as error:
            raise BackendError(
                f"{size} says that several processes were started, but Horovod does not load ({error}). To join them, "
                "install ipu-optim's horovod extra with HOROVOD_WITH_TENSORFLOW=1, or start them with TF_CONFIG "
                f"instead. {environment.HOW_TO_TRAIN_ALONE}"
            ) from error
        hvd.init()
        self._hvd, self.index, self.count = hvd, hvd.rank(), hvd.size()
        if size and self.count == 1:
            raise BackendError(
                f"{size} says that several processes were started, but Horovod finds only this one. Build Horovod "
                f"with the launcher's MPI, or use horovodrun --gloo. {environment.HOW_TO_TRAIN_ALONE}"
            )

    def sum(self, tensor: tf.Tensor, key: int) -> tf.Tensor:
        # Horovod pairs ops by name, and the scopes around them may differ between workers.
        return self._hvd.allreduce(tensor, op=self._hvd.Sum, name=f"ipu_optim_{key}", ignore_name_scope=True)

    def session(self, graph: tf.Graph | None) -> Any:
        return tf.compat.v1.Session(graph=graph)
