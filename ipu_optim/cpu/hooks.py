"""What the rest of the package may ask of the fallback, beyond Graphcore's names.

Nothing outside `cpu/` imports one of its private modules, which `make lint` enforces.
"""

from __future__ import annotations

import contextlib
import copy
import dataclasses
from typing import Any, Iterator

import tensorflow as tf

from ipu_optim.cpu import _alias, _compat
from ipu_optim.cpu._alias import served as api
from ipu_optim.cpu._engine import arithmetic, markers, program, system, verdict, watching
from ipu_optim.cpu._engine.accumulation import current as current_accumulation
from ipu_optim.cpu._engine.accumulation import dtype_for as accumulator_dtype
from ipu_optim.cpu._engine.arithmetic import NOT_FOR_THE_SDK as ARITHMETIC_IS_NOT_FOR_THE_SDK
from ipu_optim.cpu._engine.arithmetic import VARIABLE as ARITHMETIC_VARIABLE
from ipu_optim.cpu._engine.arithmetic import is_chosen as arithmetic_is_chosen
from ipu_optim.cpu._engine.arithmetic import is_the_ipus as uses_ipu_arithmetic
from ipu_optim.cpu._engine.compiling import Problem
from ipu_optim.cpu._engine.compiling import is_on as checks_compiling
from ipu_optim.cpu._engine.dataflow import is_bookkeeping
from ipu_optim.cpu._engine.functions import BRANCHES, CALLS, LOOPS
from ipu_optim.cpu._engine.host import run as run_on_host
from ipu_optim.cpu._engine.host import warn as warn_on_host
from ipu_optim.cpu._engine.markers import PROCESS_SUM
from ipu_optim.cpu._engine.sparse import dense as dense_gradient
from ipu_optim.cpu._engine.stages import ALL_DEVICES, Stage, differentiated_by
from ipu_optim.cpu._engine.tally import collecting as counting_lost_values
from ipu_optim.cpu._engine.watching import KerasTraining, Traced, Watcher, watched_by
from ipu_optim.cpu.optimizers import GradientAccumulationOptimizerV2
from ipu_optim.device.memory import RemoteMemory

__all__ = [  # noqa: RUF022
    # Setting it up.
    "api",
    "install",
    "system_setup",
    "restore_system",
    "ARITHMETIC_VARIABLE",
    "ARITHMETIC_IS_NOT_FOR_THE_SDK",
    "arithmetic_is_chosen",
    "uses_ipu_arithmetic",
    "counting_lost_values",
    # For code that is being traced into a program.
    "configuration",
    "is_tracing",
    "rounds_updates",
    "current_accumulation",
    "require_visible_overflow",
    "run_on_host",
    "warn_on_host",
    "PROCESS_SUM",
    # For looking at a traced pipeline.
    "watched_by",
    "Watcher",
    "Traced",
    "KerasTraining",
    "keras_training",
    "accumulation_of",
    "highest_ipu",
    "replicated",
    "Stage",
    "ALL_DEVICES",
    "refusals",
    "Problem",
    "checks_compiling",
    "remote_memory",
    "CALLS",
    "LOOPS",
    "BRANCHES",
    "differentiated_by",
    "is_checkpoint",
    "is_from_seed",
    "is_bookkeeping",
    "accumulator_dtype",
    "dense_gradient",
]


def install(name: str) -> None:
    """Make the fallback importable under this name, and its Keras part as `keras.ipu`."""
    from ipu_optim.cpu.keras import _alias as keras_alias

    _alias.install(name)
    keras_alias.install()


def configuration() -> system.Configuration | None:
    """Return what `configure_ipu_system` was last given, if it was called."""
    return system.state.configuration


def system_setup() -> system.System:
    """Return a copy of the system's configuration and seeds."""
    return dataclasses.replace(system.state, generators=copy.deepcopy(system.state.generators))


def restore_system(setup: system.System) -> None:
    program.configure(setup.configuration, setup.behaviour)
    system.state.generators, system.state.identical_replicas = copy.deepcopy(setup.generators), setup.identical_replicas


def remote_memory() -> RemoteMemory:
    """Return what the next program can offload to. Before the system is configured, that is the default."""
    return verdict.remote_memory(system.state.configuration, has_run=system.state.has_run)


def is_tracing() -> bool:
    """Whether ops that are built now belong to a program for the device."""
    return program.is_tracing()


def rounds_updates() -> bool:
    """Whether a float16 weight update will be rounded stochastically, as it never is under a CPU's arithmetic."""
    imitated = arithmetic.is_the_ipus() or watching.current() is not None  # A plan describes the device.
    return bool(imitated and system.state.configuration and system.state.behaviour.rounds_updates)


def require_visible_overflow(message: str) -> None:
    """Have the program that is being traced refused with `message`, on a system that hides float16 overflow."""
    markers.declare(needs_visible_overflow=message)


def refusals(graph: tf.Graph) -> list[str]:
    """Return the reasons for which an IPU would refuse what has been traced into this graph."""
    facts = markers.facts_in(op.node_def for op in graph.get_operations())
    return [message for _, message in facts.get("refusal", ())]


def is_checkpoint(op: tf.Operation) -> bool:
    """Whether an op is a recomputation checkpoint, whose value is always stashed."""
    return markers.CHECKPOINT in op.name


def is_from_seed(op: tf.Operation) -> bool:
    """Whether an IPU makes this op's value again from a seed, and so need not stash it."""
    return markers.FROM_SEED in op.name


def keras_training(model: Any) -> KerasTraining:
    """Describe the `fit` of a model that was made outside an `IPUStrategy`, which no watcher is shown."""
    from ipu_optim.cpu.keras._model import training

    return training.described(model)


def accumulation_of(optimizer: Any) -> tuple[int, str, Any]:
    """Return the count, the method and the dtype of the accumulation wrapper among an optimizer's, if there is one."""
    while optimizer is not None and not isinstance(optimizer, GradientAccumulationOptimizerV2):
        optimizer = vars(optimizer).get("_opt")
    return (1, "SUM", None) if optimizer is None else (optimizer._count, optimizer._method.name, optimizer._dtype)


def highest_ipu() -> int:
    """Return the highest IPU that the program which is being traced has used so far."""
    nodes = [
        op.node_def for graph in _compat.enclosing_graphs() if graph.building_function for op in graph.get_operations()
    ]
    return int(max(markers.facts_in(nodes).get("highest_ipu", [0])))


@contextlib.contextmanager
def replicated(replicas: int) -> Iterator[None]:
    """Give the programs of one IPU that are built inside so many replicas, and leave all others as they are."""
    before = system.state.configuration
    system.state.configuration = system.Configuration((replicas,), io_tiles=False, overflow_is_visible=True)
    try:
        yield
    finally:
        system.state.configuration = before
