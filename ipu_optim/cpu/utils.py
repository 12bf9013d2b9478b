"""Questions about the system, and its random seed."""

from __future__ import annotations

import numpy as np
import tensorflow as tf

from ipu_optim.cpu._engine import program, system
from ipu_optim.cpu.config import (  # noqa: F401  (programs find these here too)
    DeviceConnectionType,
    ExecutionProfileType,
    IPUConfig,
    MergeRemoteBuffersBehaviour,
    SchedulingAlgorithm,
    SelectionOrder,
    configure_ipu_system,
)


def running_on_ipu_model() -> bool:
    """Return False: the IPU Model is part of the SDK."""
    return False


def get_num_of_ipus_in_device(ipu_device: str, device: str = "cpu") -> int:
    ordinal, configuration = system.ordinal_of(ipu_device), system.state.configuration
    count = None if ordinal is None or configuration is None else dict(enumerate(configuration.ipus)).get(ordinal)
    if count is None:
        message = f"{ipu_device} has no known IPU count. Set IPUConfig.auto_select_ipus, and configure the system."
        raise tf.errors.FailedPreconditionError(None, None, message)
    return count


def move_variable_initialization_to_cpu(graph: tf.Graph | None = None) -> None:
    program.move_to_cpu(graph or tf.compat.v1.get_default_graph())


def reset_ipu_seed(
    seed: int, device: str = "/device:IPU:0", cpu_device: str = "cpu", experimental_identical_replicas: bool = False
) -> None:
    """Seed the device's random ops and its stochastic rounding, from the next run on."""
    system.state.generators[system.ordinal_of(device) or 0] = np.random.default_rng(seed % 2**64)
    system.state.identical_replicas = experimental_identical_replicas
    system.state.changes += 1
