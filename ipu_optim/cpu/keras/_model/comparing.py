"""Holds a model's stages against the model itself.

Graphcore's Keras runs a pipeline as a flat list of layer calls, and loses without a word whatever else a model does.
The fallback computes the same, and warns. It finds out by running both forms on one made-up batch: they must read the
same weights, and give the same outputs and losses.
"""

from __future__ import annotations

import inspect
import warnings
from typing import Any, Callable, Iterator

import numpy as np
import tensorflow as tf

from ipu_optim.cpu import _compat
from ipu_optim.cpu._compat import keras_graphs, keras_loops
from ipu_optim.cpu._engine import watching
from ipu_optim.cpu.keras._model.extension import is_subclassed, overrides_call
from ipu_optim.cpu.keras._model.layout import Layout
from ipu_optim.cpu.keras._model.stages import Stages
from ipu_optim.errors import IpuWarning

_TRACED_ONCE = (
    "A subclassed model's call runs once, when its stages are found. Move what depends on a weight, on training or on "
    "Python's state into a layer."
)


def warn_of_differences(model: Any, layout: Layout, batch_spec: Any, kind: str) -> None:
    """Only a model with code or a regularizer of its own can differ, so no other is run."""
    has_own_parts = any(is_subclassed(m) or overrides_call(m) or m.activity_regularizer for m in layout.models)
    if has_own_parts and not watching.current():
        for message in _differences(model, layout, batch_spec, kind):
            warnings.warn(message, IpuWarning, stacklevel=2)


def _differences(model: Any, layout: Layout, batch_spec: Any, kind: str) -> Iterator[str]:
    def results(predicted: Any) -> list[tf.Tensor]:
        losses = [] if kind == "predict" else [tf.reduce_sum(tf.cast(loss, tf.float32)) for loss in model.losses]
        return [tf.add_n([tf.zeros([]), *losses]), *tf.nest.flatten(predicted)]

    def as_called(*tensors: tf.Tensor) -> list[tf.Tensor]:
        x = keras_loops.unpacked(tf.nest.pack_sequence_as(batch_spec, list(tensors)))[0]
        with _compat.autograph_enabled():
            return results(keras_loops.forward(model, x, kind == "train"))

    def as_staged(*tensors: tf.Tensor) -> Any:
        for stage in Stages(model, layout, batch_spec, kind, lambda x, y, predicted, _: results(predicted)).functions():
            tensors = stage(*tensors)
        return tensors

    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            whole, staged = (_Probe(each, tf.nest.flatten(batch_spec)) for each in (as_called, as_staged))
    except (TypeError, ValueError, RuntimeError):  # If that is the stages' fault, the pipeline will say so.
        return
    finally:
        keras_graphs.forget_losses(model)
    lost = [weight for weight in model.weights if whole.reads(weight) and not staged.reads(weight)]
    if lost:
        yield _lost_weights(model, lost)
        return
    same_losses, same_outputs = _compare(whole, staged)
    if not same_outputs and not layout.drops_arguments:  # That has its own warning.
        causes = list(_causes(layout, kind == "train"))
        causes += [_TRACED_ONCE] if any(map(is_subclassed, layout.models)) or not causes else []
        yield " ".join([f"The stages of {model.name} compute other outputs than the model.", *causes])
    elif not same_losses:
        owners = [each.name for each in layout.models if each.activity_regularizer] or [model.name]
        yield (
            f"The stages of {model.name} add other losses than the model. A pipeline calls only layers, so an "
            f"activity_regularizer or an add_loss of {', '.join(owners)} itself is lost. Move it to a layer."
        )


def _compare(whole: _Probe, staged: _Probe) -> tuple[bool, bool]:
    """Return whether the losses agree, and whether the outputs do.

    The weights are moved first. Zeros would hide a branch, and a copy that was taken of a weight would still equal it.
    """
    before = [(variable, variable.numpy()) for variable in whole.variables]
    try:
        for variable, value in before:
            if variable.trainable and variable.dtype.is_floating:
                variable.assign(1.1 * value + 0.02 * (_made_up(variable).numpy() - 0.5))
        expected, found = whole.run(), staged.run()
        verdict = _agree(expected[:1], found[:1]), _agree(expected[1:], found[1:])
        is_repeatable = all(verdict) or _agree(expected, whole.run())  # A loop may draw random numbers.
        return verdict if is_repeatable else (True, True)
    except tf.errors.OpError:  # The model does not take made-up data.
        return True, True
    finally:
        for variable, value in before:
            variable.assign(value)


def _lost_weights(model: Any, lost: list[Any]) -> str:
    owners = {id(weight): layer.name for layer in keras_graphs.all_layers(model) for weight in layer.weights}
    names = ", ".join(f"{weight.name} of {owners[id(weight)]}" for weight in lost)
    return (
        f"The stages of {model.name} never read {names}, though the model does. So that does not train, and keeps any "
        "effect that it had when the stages were found. Use a weight only in the call of a layer that is no model."
    )


def _causes(layout: Layout, training: bool) -> Iterator[str]:
    for model in layout.models:
        parameter = inspect.signature(model.call).parameters.get("training")
        if overrides_call(model):
            yield (
                f"A pipeline calls the layers of {model.name} one by one, and never {type(model).__name__}.call. "
                "Write it as a functional model, or as a keras.layers.Layer."
            )
        elif is_subclassed(model) and parameter and (training or parameter.default is True):
            given = False if parameter.default is parameter.empty else parameter.default
            fixed = [step.layer.name for step in layout.steps if step.arguments[1].get("training") is False]
            traced = f"A pipeline traces {type(model).__name__}.call with training={given}"
            if fixed and given is False:
                yield f"{traced}, so {', '.join(fixed)} will never be in training mode. Make None its default."
            else:
                yield f"{traced}, and keeps the branches that it then takes."


class _Probe:
    """What a function returns, without its side effects, and with fixed numbers in the place of its random ones."""

    def __init__(self, function: Callable[..., Any], specs: list[tf.TensorSpec]) -> None:
        self._traced = tf.compat.v1.wrap_function(function, specs)
        self._outputs, self._feeds = tf.nest.flatten(self._traced.structured_outputs), self._traced.inputs[: len(specs)]
        needed, waiting = set(), [tensor.op for tensor in self._outputs]
        while waiting:
            op = waiting.pop()
            if op not in needed:
                needed.add(op)
                is_random = "Random" in op.type or op.type.endswith(("TruncatedNormal", "TruncatedNormalV2"))
                if is_random and op.outputs[0].dtype.is_floating and op.outputs[0].shape.is_fully_defined():
                    self._feeds.append(op.outputs[0])
                else:
                    waiting += [tensor.op for tensor in op.inputs]
        self.variables = [v for v, handle in _compat.variables_read_by(self._traced.graph) if handle.op in needed]
        self._handles = {id(variable.handle) for variable in self.variables}

    def reads(self, weight: Any) -> bool:
        return id(_compat.unwrap(weight).handle) in self._handles

    def run(self) -> list[np.ndarray]:
        return [each.numpy() for each in self._traced.prune(self._feeds, self._outputs)(*map(_made_up, self._feeds))]


def _made_up(like: tf.Tensor | tf.Variable) -> tf.Tensor:
    """Return numbers between 0 and 1 that depend only on the shape. Integers are 0 or 1, which any table has."""
    values = np.random.RandomState(0).uniform(size=like.shape.as_list())
    return tf.cast(values if like.dtype.is_floating else np.round(values), like.dtype)


def _agree(first: list[np.ndarray], second: list[np.ndarray]) -> bool:
    def close(a: np.ndarray, b: np.ndarray) -> bool:
        tolerance = 1e-2 if a.dtype.itemsize == 2 else 1e-4
        a, b = np.nan_to_num(a.astype(np.float32)), np.nan_to_num(b.astype(np.float32))
        return a.shape == b.shape and bool(np.allclose(a, b, rtol=0, atol=tolerance * np.abs(a).max(initial=0)))

    return len(first) == len(second) and all(map(close, first, second))
