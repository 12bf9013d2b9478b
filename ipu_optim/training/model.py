"""A task's stages as the pipeline calls them, and the variables that they use."""

from __future__ import annotations

import inspect
import itertools
from typing import Any, Callable, Mapping, Sequence

import tensorflow as tf

from ipu_optim import _compat, schema
from ipu_optim._compat import random_ops
from ipu_optim.backend import api
from ipu_optim.errors import ConfigError
from ipu_optim.state.variables import named
from ipu_optim.training.data import Data
from ipu_optim.training.task import Task

Stage = Callable[..., Any]

_SEED_STRIDE = 0x1E3779B9
"""Sets the stages' seeds apart from each other, and from those of a run whose own seed is near."""


class Model:
    """Traces the stages once on their own, which builds their layers under the same names on any backend."""

    def __init__(self, task: Task, data: Data) -> None:
        self._task, self._data = task, data
        modes = [True, False] if data.validation_batches else [True]
        self._drawing: dict[bool, set[int]] = {training: set() for training in modes}
        """For training and for validation, the stages that have random ops with no seed tensor."""
        graphs = [self._trace(training, builds=training) for training in modes]
        # Only now do those ops follow the seed: one in a variable's initial value could not have.
        graphs = [self._trace(mode) if self._drawing[mode] else graph for mode, graph in zip(modes, graphs)]
        used = {id(v): v for graph in graphs for v, _ in _compat.variables_read_by(graph)}
        self.variables = named(used.values())
        self.trainable = _compat.unfrozen(list(used.values()))
        if not self.trainable:
            raise ConfigError("The task's stages use no trainable variable, so there is nothing to train.")
        self.unseeded_ops = random_ops.stateful_random_ops(graphs[0])
        """The types of the random ops in training that could not be made to follow the seed."""

    @property
    def parameter_count(self) -> int:
        return sum(v.shape.num_elements() for v in self.trainable)

    def stages(self, training: bool) -> list[Stage]:
        """Return stages that take an element of the data's streams, and pass its seed along where needed."""
        stages = self._task.stages
        drawing = frozenset(self._drawing[training])
        seeded = drawing | {number for number, stage in enumerate(stages) if _takes(stage, "seed")}
        last_seeded = max(seeded, default=-1)
        spec = self._data.element_spec if training else self._data.validation_spec

        def adapted(number: int, stage: Stage) -> Stage:
            def run(*values: Any) -> list[Any]:
                args = list(values)
                kwargs: dict[str, Any] = {}
                seed = args.pop(0) if number <= max(last_seeded, 0) else None
                if number == 0:
                    args, kwargs = _spread(tf.nest.pack_sequence_as(spec, args))
                own = tf.bitwise.bitwise_xor(seed, [number * _SEED_STRIDE % 2**31, 0]) if number in seeded else None
                if _takes(stage, "seed"):
                    kwargs["seed"] = own
                if _takes(stage, "training"):
                    kwargs["training"] = training
                with random_ops.following_seed(own if number in drawing else None, api()) as draws:
                    results = _call(number, stage, args, kwargs)
                if draws.count:
                    self._drawing[training].add(number)
                if number == len(stages) - 1:
                    return self._outputs(results)
                return [seed, *results] if number < last_seeded else results

            return run

        return [adapted(number, stage) for number, stage in enumerate(stages)]

    def _outputs(self, results: Sequence[Any]) -> list[tf.Tensor]:
        """Reduce the last stage's results to one number each."""
        names, outputs = self._task.outputs, []
        if len(results) != len(names):
            schema.refuse("Task.outputs", names, f"the last stage returns {len(results)} values. Name each of them.")
        for name, value in zip(names, map(tf.convert_to_tensor, results)):
            if name in self._task.scores:
                outputs.append(tf.reduce_mean(tf.cast(value, tf.float32)))
            elif value.shape.num_elements() == 1:
                outputs.append(tf.cast(tf.reshape(value, []), tf.int32 if name == "global_step" else tf.float32))
            else:
                schema.refuse("Task.outputs", names, f"the {name} has shape {value.shape}. Return one number for it.")
        return outputs

    def _trace(self, training: bool, builds: bool = False) -> tf.Graph:
        stages, traces = self.stages(training), itertools.count()

        def refuse_new(_: Any, **kwargs: Any) -> None:
            raise ConfigError(
                f"A stage creates the variable {kwargs.get('name') or ''} anew each time that it is called. Create "
                "layers and variables in the task's function, and only use them in the stages."
            )

        def forward(*values: Any) -> Any:
            again = next(traces) > 0 or not builds
            with tf.variable_creator_scope(refuse_new if again else lambda create, **kwargs: create(**kwargs)):
                for stage in stages:
                    values = tuple(stage(*values))
            return values

        spec = self._data.element_spec if training else self._data.validation_spec
        specs = [tf.TensorSpec([2], tf.int32), *tf.nest.flatten(spec)]
        return tf.function(forward, autograph=False).get_concrete_function(*specs).graph


def _takes(stage: Stage, name: str) -> bool:
    return name in inspect.signature(getattr(stage, "call", stage)).parameters  # A stage may be a Keras layer.


def _spread(batch: Any) -> tuple[list[Any], dict[str, Any]]:
    if isinstance(batch, Mapping):
        return [], dict(batch)
    return (list(batch) if isinstance(batch, tuple) else [batch]), {}


def _call(number: int, stage: Stage, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    try:
        inspect.signature(stage).bind(*args, **kwargs)
    except TypeError as error:
        source = f"stage {number - 1} returns" if number else "an example has"
        raise ConfigError(f"Stage {number} must take the values that {source}: {error}.") from None
    results = stage(*args, **kwargs)
    results = list(results) if isinstance(results, (list, tuple)) else [results]
    if any(result is None or tf.nest.is_nested(result) for result in results):
        raise ConfigError(f"Stage {number} must return tensors, by position, but returns {results}.")
    return results
