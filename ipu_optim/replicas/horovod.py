"""Sums over processes with Horovod."""

from __future__ import annotations

import importlib.util
import math
import os
import sys
import warnings
from typing import Any

import tensorflow as tf

from ipu_optim.backend import backend
from ipu_optim.errors import BackendError, ConfigWarning
from ipu_optim.replicas import collectives

_MODULE = "horovod.tensorflow"
_SIZES = ("HOROVOD_SIZE", "OMPI_COMM_WORLD_SIZE")
_SHARED_SIZES = ("PMI_SIZE", "MV2_COMM_WORLD_SIZE", "JSM_NAMESPACE_SIZE")
"""Those of MPICH and Intel MPI, MVAPICH, and jsrun. Schedulers also set them for jobs that have no use for Horovod."""


def is_running() -> bool:
    """Whether the program has called `hvd.init()` itself."""
    return _MODULE in sys.modules and bool(sys.modules[_MODULE].is_initialized())


def was_launched() -> bool:
    """Whether `horovodrun`, or the `mpirun` behind it, started several processes."""
    if _several(_SIZES):
        return True
    setting = _several(_SHARED_SIZES)
    if not setting or collectives.described_cluster():  # The launcher has only started TensorFlow's workers.
        return False
    if backend() != "cpu":
        _warn_alone(setting, "A program on an IPU cannot use Horovod's collectives: start it with poprun.")
    elif not importlib.util.find_spec("horovod"):
        _warn_alone(setting, "To join them, install Horovod with MPI, or give each a TF_CONFIG.")
    else:
        return True
    return False


def _several(names: tuple[str, ...]) -> str | None:
    """Return the first of these variables that counts several processes, with its value."""
    return next((f"{name}={os.environ[name]}" for name in names if int(os.environ.get(name) or 1) > 1), None)


def _warn_alone(setting: str, fix: str) -> None:
    message = f"{setting} says that several processes were started, but this one trains alone. {fix}"
    warnings.warn(message, ConfigWarning, stacklevel=4)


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
        setting = _several((*_SIZES, *_SHARED_SIZES))
        if setting and self.count == 1:
            _warn_alone(setting, "Build Horovod with the launcher's MPI, or use horovodrun --gloo.")

    def sum(self, tensor: tf.Tensor, key: int) -> tf.Tensor:
        # Horovod pairs ops by name, and the scopes around them may differ between workers.
        return self._hvd.allreduce(tensor, op=self._hvd.Sum, name=f"ipu_optim_{key}", ignore_name_scope=True)

    def session(self, graph: tf.Graph | None) -> Any:
        return tf.compat.v1.Session(graph=graph)
