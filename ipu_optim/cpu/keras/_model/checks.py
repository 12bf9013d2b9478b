"""What Graphcore's Keras asks of a model before it runs it, and how it divides the IPUs."""

from __future__ import annotations

import warnings
from typing import Any

from ipu_optim.cpu._compat import keras_loops
from ipu_optim.cpu._engine import system
from ipu_optim.cpu.keras._model.extension import extension_of, overrides, overrides_call
from ipu_optim.cpu.keras._model.layout import Layout
from ipu_optim.cpu.keras._model.programs import TRAIN
from ipu_optim.cpu.keras._model.settings import ReplicatedMetricReductionMethod
from ipu_optim.device import replication
from ipu_optim.errors import IpuWarning


def check_methods(model: Any, kind: str, pipelined: bool = False) -> None:
    if model.run_eagerly:
        raise RuntimeError("An IPU runs nothing eagerly. Compile the model without run_eagerly.")
    replaced = [f"make_{kind}_function", *([f"{kind}_step"] if pipelined or kind == TRAIN else [])]
    for method in replaced:
        if overrides(model, method):
            raise RuntimeError(
                f"{model.name} overrides {method}, which Graphcore's Keras replaces. Remove the override, or make the "
                "IPUStrategy with enable_keras_extensions=False."
            )
    if pipelined and overrides_call(model):
        raise RuntimeError(
            f"{model.name} overrides call, but a pipeline calls its layers itself. Move that code into a layer."
        )


def check_optimizer(model: Any, count: int, pipelined: bool) -> None:
    """With no accumulation, Graphcore's Keras passes over `minimize` in silence."""
    optimizer = keras_loops.innermost(model.optimizer)
    owner = next((cls for cls in type(optimizer).__mro__ if "minimize" in vars(cls)), None)
    if owner is None or owner.__module__.partition(".")[0] in ("keras", "tf_keras", "tensorflow"):
        return
    message = (
        f"{owner.__name__} overrides minimize, which Graphcore's Keras never calls. Override get_gradients and "
        "apply_gradients instead."
    )
    if owner is type(optimizer) and (pipelined or count > 1):
        raise ValueError(message)
    warnings.warn(message, IpuWarning, stacklevel=2)


def replicas_for(model: Any, layout: Layout | None) -> int:
    configuration, ordinal = system.state.configuration, getattr(model.distribute_strategy, system.STRATEGY_ORDINAL)
    ipus = dict(enumerate(configuration.ipus if configuration else ())).get(ordinal)
    if ipus is None:  # The program will say why.
        return 1
    mapping = extension_of(model).settings.pipelining_device_mapping
    highest = max(mapping or [layout.stages - 1]) if layout else 0
    if highest >= ipus:
        raise ValueError(replication.ipus_problem(ipus, highest))
    return max(1, ipus // replication.ipus_per_replica(highest))


def count_for(model: Any, steps_per_execution: int, pipelined: bool) -> int:
    """Return how many micro-batches make an update."""
    settings = extension_of(model).settings
    alone, staged = (
        settings.gradient_accumulation_steps_per_replica,
        settings.pipelining_gradient_accumulation_steps_per_replica,
    )
    if pipelined and staged is None:
        raise ValueError(
            f"{model.name} has stages, so it accumulates gradients. Say how many with "
            "set_pipelining_options(gradient_accumulation_steps_per_replica=...)."
        )
    count = int((staged if pipelined else alone) or 1)
    if steps_per_execution % count:
        raise RuntimeError(
            f"An execution has {steps_per_execution} steps, which is no multiple of the {count} that are "
            "accumulated. Give compile a steps_per_execution that is one, and each replica at least as many batches."
        )
    if pipelined and alone not in (None, count):
        _unused(
            "The count of set_gradient_accumulation_options", "the model has stages. Use set_pipelining_options alone"
        )
    if not pipelined and staged not in (None, count):
        _unused(
            "set_pipelining_options", "the model has no stages. Assign some, or use set_gradient_accumulation_options"
        )
    return count


def check_metric_reduction(model: Any, replicas: int, pipelined: bool) -> None:
    method = extension_of(model).settings.replicated_metric_reduction_method
    if pipelined and replicas > 1 and method is not ReplicatedMetricReductionMethod.NONE:
        _unused("set_replication_options", "the model has stages. Its logs are those of the last replica")


def _unused(option: str, reason: str) -> None:
    warnings.warn(f"{option} has no effect, as {reason}.", IpuWarning, stacklevel=2)
