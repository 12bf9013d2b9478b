"""The functions that `pipeline()` calls for the stages of a model."""

from __future__ import annotations

import contextlib
import functools
import warnings
from typing import Any, Callable, Iterator

import tensorflow as tf

from ipu_optim._compat.keras import keras
from ipu_optim.cpu import _compat
from ipu_optim.cpu._compat import keras_graphs, keras_loops
from ipu_optim.cpu._engine import watching
from ipu_optim.cpu.keras._model import tracing
from ipu_optim.cpu.keras._model.extension import overrides
from ipu_optim.cpu.keras._model.layout import Layout, Step, Value
from ipu_optim.errors import IpuWarning

Finish = Callable[[Any, Any, Any, Any], Any]
"""Takes a batch's inputs, targets, predictions and sample weights, and returns the last stage's outputs."""


class Stages:
    """Whatever a later stage needs passes through all stages before it, and so do targets and sample weights."""

    def __init__(self, model: Any, layout: Layout, batch_spec: Any, kind: str, finish: Finish) -> None:
        self._model, self._layout, self._batch_spec = model, layout, batch_spec
        self._kind, self._finish = kind, finish
        self._batch = Value()
        self._batch.last_use = layout.stages - 1
        self._live: dict[Value, Any] = {}

    def functions(self) -> list[Callable[..., Any]]:
        return [functools.partial(self._stage, number) for number in range(self._layout.stages)]

    def _stage(self, number: int, *tensors: Any) -> Any:
        if number == 0:
            self._start(tf.nest.pack_sequence_as(self._batch_spec, list(tensors)))
        else:
            received = iter(tensors)
            self._live = {value: _with_tensors(held, received) for value, held in self._live.items()}
        with _compat.autograph_enabled():
            for position, step in enumerate(self._layout.steps):
                if step.stage == number:
                    with self._shown(position, step):
                        self._run(step)
            if number == self._layout.stages - 1:
                x, y, weight = self._live[self._batch]
                return self._finish(x, y, self._filled(self._layout.outputs), weight)
        return self._pass_on(number)

    def _start(self, batch: Any) -> None:
        model, (x, y, weight) = self._model, keras_loops.unpacked(batch)
        keras_graphs.forget_losses(model)
        needs_inputs = overrides(model, "compute_loss") or overrides(model, "compute_metrics")
        shapes = tf.nest.map_structure(lambda each: tf.TensorSpec(each.shape, each.dtype), x)
        self._live = {self._batch: (x if needs_inputs else shapes, y, weight)}
        if not isinstance(model, keras.Sequential):
            self._live.update(zip(self._layout.inputs, keras_graphs.conformed(tracing.graph_of(model), x)))
        elif keras_graphs.graph_of_sequential(model):
            (self._live[self._layout.inputs],) = keras_graphs.conformed(keras_graphs.graph_of_sequential(model), x)
        else:
            raise RuntimeError(
                f"{model.name} cannot be pipelined: a Sequential model needs one input, and layers that can be called "
                "symbolically. Write it as a functional model."
            )

    @contextlib.contextmanager
    def _shown(self, position: int, step: Step) -> Iterator[None]:
        watcher, graph = watching.current(), tf.compat.v1.get_default_graph()
        if watcher is None:
            yield
            return
        start, losses = len(graph.get_operations()), keras_graphs.losses_of_calls(self._model)
        yield
        adds_loss = keras_graphs.losses_of_calls(self._model) > losses
        watcher.see_layer(position, step.layer.name, graph.get_operations()[start:], adds_loss)

    def _run(self, step: Step) -> None:
        args, kwargs = self._filled(step.arguments)
        if kwargs.get("training", ...) is None:
            del kwargs["training"]
        with keras_graphs.in_call_of(self._model, self._kind == "train"):
            outputs = step.layer(*args, **kwargs)
        if isinstance(step.results, Value):
            self._live[step.results] = outputs
        else:
            self._live.update(zip(step.results, tf.nest.flatten(outputs)))

    def _filled(self, structure: Any) -> Any:
        return tf.nest.map_structure(lambda each: self._live[each] if isinstance(each, Value) else each, structure)

    def _pass_on(self, number: int) -> list[tf.Tensor]:
        if keras_graphs.losses_of_calls(self._model) and self._kind != "predict":
            raise ValueError(
                f"A layer in stage {number} adds a loss, by add_loss or an activity_regularizer, but a pipeline "
                "computes losses in its last stage. Move the layer there, or pass its output on and add the loss there."
            )
        self._live = {value: held for value, held in self._live.items() if value.last_use > number}
        for value, held in self._live.items():
            if any(map(keras_graphs.has_mask, tf.nest.flatten(held))):
                message = (
                    f"The mask of {value.source} is lost after stage {number}, since only tensors are passed on. "
                    "Compute it as a tensor, and give it to the later layers as an argument."
                )
                warnings.warn(message, IpuWarning, stacklevel=2)
        return [each for each in tf.nest.flatten(list(self._live.values())) if tf.is_tensor(each)]


def _with_tensors(structure: Any, tensors: Any) -> Any:
    return tf.nest.map_structure(lambda each: next(tensors) if tf.is_tensor(each) else each, structure)
