"""`OptimizerFunction`: what every factory returns."""

from __future__ import annotations

import contextlib
import importlib
from typing import Any, Iterator, Mapping, Sequence

import tensorflow as tf

from ipu_optim import _compat, schema
from ipu_optim.adapters.v1 import StepOptimizer
from ipu_optim.backend import api
from ipu_optim.spec import rate
from ipu_optim.spec.options import Options
from ipu_optim.step import accumulation, averaging, variables
from ipu_optim.step.algorithm import Algorithm
from ipu_optim.step.step import Step
from ipu_optim.step.store import Store


class OptimizerFunction(Store):
    """The `optimizer_function` of a pipeline. Get one from a factory or from `from_config`.

    It owns the optimizer's state, one set per graph, so use one function per model.
    `tf.train.Checkpoint(optimizer=function)` and `tf.compat.v1.train.Saver` both save that state.
    """

    # This class is public, so what it offers only to the rest of the package has an underscore: `_algorithm`,
    # `_options`, `_step` and `_create_state`, and the members that `Store` lists.

    def __init__(self, algorithm: Algorithm, options: Options) -> None:
        super().__init__()
        self._algorithm, self._options = algorithm, options
        self._steps: dict[tf.Graph | None, Step] = {}

    def __call__(self, *outputs: Any) -> Any:
        """Take the last stage's outputs, and return the backend's `OptimizerFunctionOutput`."""
        names = self._options.outputs
        if len(outputs) < len(names):
            problem = f"the last stage returns only {len(outputs)}. Return more, or name fewer."
            schema.refuse("outputs", names, problem)
        supplied = {name: value for name, value in zip(names, outputs) if name}
        _check_outputs(supplied, names)
        loss = supplied.pop("loss")
        optimizer = StepOptimizer(self, self._step, supplied, in_pipeline=True)
        return api().pipelining_ops.OptimizerFunctionOutput(optimizer, loss)

    @property
    def pipeline_kwargs(self) -> dict[str, Any]:
        """The arguments of `pipeline()` that must agree with this function.

        Micro-batches are summed in float32, and divided once in the update.
        """
        kwargs: dict[str, Any] = {"optimizer_function": self, "gradient_accumulation_dtype": tf.float32}
        count = self._options.gradient_accumulation_count
        if count:
            kwargs["gradient_accumulation_count"] = count
        if count or self._options.reduction == "sum":
            kwargs["reduction_method"] = api().optimizers.GradientAccumulationReductionMethod.SUM
        return kwargs

    def optimizer(self, **outputs: Any) -> tf.compat.v1.train.Optimizer:
        """Return the same step as a version 1 optimizer, for programs with no pipeline.

        With a `gradient_accumulation_count`, it updates the weights at every so many calls.

        Args:
            **outputs: The tensors that the `outputs` option names besides the loss, such as `weight=tokens`.
        """
        wanted = sorted(name for name in self._options.outputs if name not in (None, "loss"))
        if sorted(outputs) != wanted:
            call = ", ".join(f"{name}=..." for name in wanted)
            raise TypeError(f"With outputs={self._options.outputs}, call optimizer({call}).")
        _check_outputs(outputs, self._options.outputs)
        return StepOptimizer(self, self._step, outputs, in_pipeline=False)

    def keras_optimizer(self) -> Any:
        """Return the same step as an optimizer for `model.compile`, in whichever Keras is in use."""
        from ipu_optim.adapters.keras import Optimizer  # Only those who use Keras wait for it to load.

        return Optimizer(self)

    def learning_rate_at(self, step: int) -> float:
        """Return the scheduled rate at a step, before any replica factor."""
        return rate.on_host(self._options, step)

    @property
    def metrics(self) -> Mapping[str, tf.Variable]:
        """Scalar variables that describe the updates so far.

        Always `applied_steps`, `skipped_steps`, `loss_scale` and `learning_rate` (that of the last update).
        `gradient_norm` (true, before clipping) with `clip_norm` or skipping, and
        `consecutive_skipped_steps` where updates can be skipped.
        """
        return dict(self._latest_step().counters.metrics)

    @contextlib.contextmanager
    def averaged_weights(self, session: tf.compat.v1.Session | None = None) -> Iterator[None]:
        """Give the weights their moving average's values inside a `with` block, for evaluation or export."""
        if not self._options.moving_average:
            raise ValueError("There is no moving average of the weights: set the moving_average option.")
        self._complete_state()
        session = session or tf.compat.v1.get_default_session()
        step = self._steps[session.graph] if session and session.graph in self._steps else self._latest_step()
        pairs = [(weight, self.get_slot(weight, averaging.SLOT)) for weight in step.update.weights]
        with averaging.swapped_in(pairs, session):
            yield

    def to_config(self) -> dict[str, Any]:
        """Return the options that are not at their defaults, as a mapping that `from_config` accepts."""
        algorithm = self._algorithm
        own = schema.changed(algorithm.options, algorithm.values)
        return {"optimizer": algorithm.name, **own, **self._options.to_config()}

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, OptimizerFunction):
            return NotImplemented
        return bool(schema.key_of(self.to_config()) == schema.key_of(other.to_config()))

    def __hash__(self) -> int:
        return hash(schema.key_of(self.to_config()))

    def __repr__(self) -> str:
        config = self.to_config()
        return f"{config.pop('optimizer')}({', '.join(f'{key}={value!r}' for key, value in config.items())})"

    def __reduce__(self) -> tuple[Any, ...]:
        """A function that has not been used yet can be copied, or sent to another process."""
        if self._steps or self._pending or self._awaits_restore():
            raise TypeError(
                "This optimizer function has state, which a copy or a pickle would lose. Save it with "
                "tf.train.Checkpoint(optimizer=function), or get a fresh one with from_config(function.to_config())."
            )
        return _unpickled, (self._algorithm.builder.__module__, self.to_config())

    def _step(self) -> Step:
        graph = _compat.root_graph()
        if graph not in self._steps:
            self._steps[graph] = Step(self._algorithm, self._options, self)
        return self._steps[graph]

    def _create_state(self, weights: Sequence[tf.Variable], accumulators: bool) -> None:
        """Create the state that the first update of these weights would."""
        step = self._step()
        for weight in weights:
            variables.check_supported(weight)
        if weights:
            step.update.function_for(weights)
        if accumulators and weights and (self._options.gradient_accumulation_count or 1) > 1:
            accumulation.state(self, [*weights, step.weight_total] if self._options.weighted else weights)

    def _complete_state(self) -> None:
        """Give restored values their variables before the first update, so that they can be read or saved again."""
        eager = tf.executing_eagerly() and set(self._steps) <= {None}
        if eager and (self._pending or self._awaits_restore()):
            total = self._step().weight_total
            weights = {key: weight for (key, _), (weight, _) in self._pending.items() if weight is not total}
            self._create_state(list(weights.values()), any(name == accumulation.SLOT for _, name in self._pending))

    def _latest_step(self) -> Step:
        """Return the current graph's step, or, when asked from outside the graph that was built, that one's."""
        graph = _compat.root_graph()
        outside = graph is None or graph.version == 0
        if graph not in self._steps and self._steps and outside:
            return next(reversed(self._steps.values()))
        return self._step()


def _unpickled(module: str, config: dict[str, Any]) -> Any:
    """Pickles hold this function's name. Importing the builder's module registers a user's optimizer."""
    importlib.import_module(module)
    return importlib.import_module("ipu_optim").from_config(config, dialect="native")


def _check_outputs(supplied: Mapping[str, Any], names: tuple[Any, ...]) -> None:
    for name, value in supplied.items():
        if isinstance(value, (Mapping, list, tuple)) or value is None:
            schema.refuse("outputs", names, f"the {name} is a {type(value).__name__}. Return tensors, by position.")
        if name == "loss" and tf.is_tensor(value) and not value.dtype.is_floating:
            schema.refuse("outputs", names, f"the loss at that position is {value.dtype.name}. Check the order.")
        if name != "loss" and tf.is_tensor(value) and value.shape.num_elements() not in (1, None):
            schema.refuse("outputs", names, f"the {name} has shape {value.shape}. Return one number for it.")
