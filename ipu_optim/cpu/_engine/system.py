"""The state that `IPUConfig.configure_ipu_system` and its relatives leave behind."""

from __future__ import annotations

import contextvars
import itertools
from dataclasses import dataclass, field
from typing import Any, Iterator, NamedTuple

import tensorflow as tf

from ipu_optim.device.arithmetic import Behaviour
from ipu_optim.device.memory import RemoteMemory


class Configuration(NamedTuple):
    ipus: tuple[int | None, ...]
    """For each device. None stands for one that was chosen by its hardware id."""
    io_tiles: bool
    overflow_is_visible: bool
    recomputes: bool = False
    remote_memory: RemoteMemory = RemoteMemory()
    attaches_on_demand: bool = False


@dataclass
class System:
    configuration: Configuration | None = None
    behaviour: Behaviour = field(default_factory=Behaviour)
    generators: dict[int, Any] = field(default_factory=dict)
    """For each device that `reset_ipu_seed` has seeded, the generator of its keys."""
    identical_replicas: bool = False
    has_run: bool = False
    """Whether a program has run eagerly since the system was configured."""
    changes: int = 0
    """How often it has been configured or seeded."""
    names: Iterator[int] = field(default_factory=itertools.count)


LOOP_COUNT = "_ipu_optim_loop_count"
"""The attribute in which the graph of a loop's body says how often it runs, if that is known."""

MICRO_BATCH_INDEX, SCHEDULE = "_ipu_optim_micro_batch_index", "_ipu_optim_schedule"
"""The attributes in which the graph of a pipeline's micro-batch has its place in the window, and the schedule."""

STRATEGY_ORDINAL = "_device_ordinal"
"""The attribute in which an `IPUStrategy`, Graphcore's or ours, says which device is its own."""

EXTENDS_KERAS = "_ipu_optim_extends_keras"
"""The attribute in which ours says whether the Keras models that are made in its scope get Graphcore's methods."""

state = System()

scoped_ordinal: contextvars.ContextVar[int | None] = contextvars.ContextVar("ipu_device", default=None)
"""The device that `ipu_scope` or `IPUStrategy` selects."""


def unique_name(kind: str) -> str:
    return f"ipu_optim_{kind}_{next(state.names)}"


def ordinal_of(device: str) -> int | None:
    """Return N for `/device:IPU:N`, and None for any other kind of device."""
    spec = tf.DeviceSpec.from_string(device)
    return (spec.device_index or 0) if spec.device_type == "IPU" else None
