"""Finding where a NaN or an infinity starts.

An IPU cannot run assertions. So the failed step's micro-batches go through the stages again, outside the
pipeline, in a program that only returns a flag for each of its tensors.
"""

from __future__ import annotations

from typing import Any, Callable, Sequence

import tensorflow as tf

from ipu_optim import _compat
from ipu_optim.step.state import state_of
from ipu_optim.training.assembly import Assembly
from ipu_optim.training.model import Model

_FINE, _INFINITE, _NAN = range(3)


def first_bad_tensor(parts: Assembly, position: int) -> str | None:
    """Describe the tensor behind the first bad loss or gradient of the step that follows `position` examples."""
    strategy, loss_scale = parts.strategy, float(state_of(parts.function).step().counters.loss_scale())
    batches = _compat.without_tuning_thread(parts.data.training(position).take(parts.micro_batches))
    probe = _Probe(parts.model, list(parts.task.outputs).index("loss"), loss_scale)
    compiled = tf.function(probe, jit_compile=True, autograph=False)
    for number, batch in enumerate(batches):
        with strategy.scope():
            flags = strategy.run(compiled, tuple(batch)).numpy()
        found = probe.explain(flags)
        if found:
            return f"{found}, in micro-batch {number} of the step"
    return None


class _Probe:
    __name__ = "probe"

    def __init__(self, model: Model, loss_index: int, loss_scale: float) -> None:
        self._model, self._loss_index, self._loss_scale = model, loss_index, loss_scale

    def __call__(self, *values: tf.Tensor) -> tf.Tensor:
        graph = tf.compat.v1.get_default_graph()
        self._places: dict[str, tuple[tf.Tensor, str]] = {}

        def part(place: str, function: Callable[..., Any], *args: Any) -> Any:
            start = len(graph.get_operations())
            results = function(*args)
            made = [x for op in graph.get_operations()[start:] for x in op.outputs if op.type != "Placeholder"]
            self._places.update((tensor.name, (tensor, place)) for tensor in made if tensor.dtype.is_floating)
            return results

        def gradients(loss: tf.Tensor) -> list[tf.Tensor]:
            found = tf.gradients(loss * self._loss_scale, self._model.trainable)
            return [tf.convert_to_tensor(gradient) for gradient in found if gradient is not None]

        values = part("the data", tf.nest.map_structure, tf.identity, values)
        self._inputs = {value.name: f"tensor {i} of the data" for i, value in enumerate(values[1:])}
        for number, stage in enumerate(self._model.stages(training=True)):
            values = part(f"stage {number}", stage, *values)
        loss = values[self._loss_index]
        self._ends = [loss, *part("the backward pass", gradients, loss)]
        return tf.stack([_flag(tensor) for tensor, _ in self._places.values()])

    def explain(self, flags: Sequence[int]) -> str | None:
        """Follow bad inputs back from a bad result. A mask of -inf that does no harm is not on that path."""
        badness = dict(zip(self._places, flags))
        origin = next((tensor for tensor in self._ends if badness.get(tensor.name)), None)
        if origin is None:
            return None
        while True:
            worst = max(origin.op.inputs, key=lambda tensor: badness.get(tensor.name, _FINE), default=None)
            if worst is None or not badness.get(worst.name):
                break
            origin = worst
        what = "NaN" if badness[origin.name] == _NAN else "an infinity"
        name = self._inputs.get(origin.name) or f"{origin.name} ({origin.op.type}) of {self._places[origin.name][1]}"
        return f"{name}, {origin.dtype.name} {origin.shape}, which holds {what}"


def _flag(tensor: tf.Tensor) -> tf.Tensor:
    infinite = tf.where(tf.reduce_any(tf.math.is_inf(tensor)), _INFINITE, _FINE)
    return tf.where(tf.reduce_any(tf.math.is_nan(tensor)), _NAN, infinite)
