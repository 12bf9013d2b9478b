"""`OptimizerFunction`: what every factory returns."""

from __future__ import annotations

import contextlib
import importlib
from typing import Any, Iterator, Mapping

import tensorflow as tf

from ipu_optim import _compat, schema
from ipu_optim.adapters.outputs import check_loss
from ipu_optim.adapters.v1 import StepOptimizer
from ipu_optim.backend import api
from ipu_optim.spec import rate
from ipu_optim.spec.specification import Spec
from ipu_optim.state.names import AVERAGE_CHECKSUM
from ipu_optim.step import handing_out, moving_average
from ipu_optim.step.state import StateOwner, state_of


class OptimizerFunction(StateOwner):
    """The `optimizer_function` of a pipeline. Get one from a factory or from `from_config`.

    Two functions are equal if their options are, but each has a state of its own, one set per graph.
    `tf.train.Checkpoint(optimizer=function)` and `tf.compat.v1.train.Saver` both save that state.

    Example:
        function = ipu_optim.sgd(0.5, loss_scale=512, clip_norm=1.0)
        x = tf.Variable(1.0)
        function.optimizer().minimize(lambda: 4 * x)
        assert x.numpy() == 0.5 and function.metrics["gradient_norm"].numpy() == 4
    """

    def __init__(self, spec: Spec) -> None:
        super().__init__(spec)
        self._spec, self._options = spec, spec.options

    def __call__(self, *outputs: Any) -> Any:
        """Take the last stage's outputs, and return the backend's `OptimizerFunctionOutput`."""
        names = self._options.outputs
        if len(outputs) < len(names):
            problem = f"the last stage returns only {len(outputs)}. Return more, or name fewer."
            schema.refuse("outputs", names, problem)
        supplied = {name: value for name, value in zip(names, outputs) if name}
        _check_outputs(supplied, names)
        check_loss(outputs, names)
        loss = supplied.pop("loss")
        optimizer = StepOptimizer(self._state, supplied, in_pipeline=True)
        return api().pipelining_ops.OptimizerFunctionOutput(optimizer, loss)

    @property
    def pipeline_kwargs(self) -> dict[str, Any]:
        """The arguments of `pipeline()` that must agree with this function.

        Micro-batches are summed in float32 and divided once in the update, or kept as a running mean in float16.
        """
        _compat.watch_owners()  # Layers that the stages make may be gone by the time of the update.
        options = self._options
        dtype = tf.as_dtype(options.gradient_dtype)
        kwargs: dict[str, Any] = {"optimizer_function": self, "gradient_accumulation_dtype": dtype}
        if options.weighted and dtype != tf.float32:  # float16 would round the total of the weights.
            kwargs["gradient_accumulation_dtype"] = lambda v: (
                tf.float32 if v is self._state.step().token_count_variable else dtype
            )
        if options.gradient_accumulation_count:
            kwargs["gradient_accumulation_count"] = options.gradient_accumulation_count
        if options.gradient_accumulation_count or options.reduction == "sum" or dtype != tf.float32:
            kwargs["reduction_method"] = api().optimizers.GradientAccumulationReductionMethod[
                options.accumulation_method
            ]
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
        return StepOptimizer(self._state, outputs, in_pipeline=False)

    def keras_optimizer(self) -> Any:
        """Return the same step as an optimizer for `model.compile`, in whichever Keras is in use."""
        return keras_class()(self)

    def learning_rate_at(self, step: int) -> float:
        """Return the scheduled rate at a step, before any replica factor."""
        return rate.on_host(self._options, step)

    @property
    def metrics(self) -> Mapping[str, tf.Variable]:
        """Scalar variables that describe the updates so far.

        Always `applied_steps`, `skipped_steps`, `loss_scale` and `learning_rate` (that of the last update).
        `gradient_norm` (true, before clipping) with `clip_norm` or skipping, and
        `consecutive_skipped_steps` where updates can be skipped. Once the function has accumulated
        outside a pipeline, `pending_micro_batches`: how many wait for the next update. For each group that has a name,
        `learning_rate/<name>` and `gradient_norm/<name>`.
        """
        return self._state.metrics()

    @contextlib.contextmanager
    def averaged_weights(self, session: tf.compat.v1.Session | None = None) -> Iterator[None]:
        """Give the weights their averages inside a `with` block, for evaluation or export.

        Those are the `moving_average`, or else the average that `schedule_free_adamw` keeps.
        """
        slot = moving_average.slot_for(self._spec)
        if not slot:
            raise ValueError("There is no moving average of the weights: set the moving_average option.")
        session = session or tf.compat.v1.get_default_session()
        state = self._state
        pairs, checksum = state.averages(session and session.graph, slot), state.scalars.get(AVERAGE_CHECKSUM)
        if state.lends_averages or handing_out.is_handed_out(checksum, session):
            yield
            return
        with handing_out.for_a_while(pairs, slot, checksum, session):
            state.lends_averages = checksum is None
            try:
                yield
            finally:
                state.lends_averages = False

    def reset(self, session: tf.compat.v1.Session | None = None) -> None:
        """Go back to the state before the first update: step 0, the first loss scale, and empty slots.

        The weights, and a `global_step` of your own, stay as they are.
        """
        self._state.reset(session or tf.compat.v1.get_default_session())

    def get_slot_names(self) -> list[str]:
        """Return the names of the state that is kept per weight."""
        return self._state.slot_names()

    def get_slot(self, var: Any, name: str) -> tf.Variable | None:
        """Return one piece of a weight's state, or None if it has none. A name that no weight can have raises."""
        if isinstance(var, str):
            raise TypeError(f"get_slot takes the weight itself. By name, it is slots()[{var!r}][{name!r}].")
        slot = self._state.slot(var, name)
        if slot is None and name not in self.get_slot_names():
            self._state.check_slot_name(name)
        return slot

    def slots(self) -> dict[str, dict[str, tf.Variable]]:
        """Return the state of each weight that has some so far, as in `slots()["dense/kernel"]["m"]`.

        Weights that share a name are numbered in their order.
        """
        return self._state.slots_by_name()

    def variables(self) -> list[tf.Variable]:
        """Return all the state that exists so far. If several graphs have some, that of the current or latest."""
        return self._state.variables()

    def to_config(self) -> dict[str, Any]:
        """Return the options that are not at their defaults, as a mapping that `from_config` accepts."""
        return self._spec.to_config()

    def __setattr__(self, name: str, value: Any) -> None:
        if "_spec" in vars(self) and name in self._spec.option_names:
            raise AttributeError(
                f"{name} is fixed when the function is made. For one that changes, give the factory a tf.Variable or "
                f"a schedule. For another function, call ipu_optim.from_config(function.to_config(), {name}=...)."
            )
        super().__setattr__(name, value)

    def __eq__(self, other: object) -> bool:
        return self._spec == other._spec if isinstance(other, OptimizerFunction) else NotImplemented

    def __hash__(self) -> int:
        return hash(self._spec)

    def __repr__(self) -> str:
        return repr(self._spec)

    def __reduce__(self) -> tuple[Any, ...]:
        """A function that has not been used yet can be copied, or sent to another process."""
        if not self._state.is_unused:
            raise TypeError(
                "This optimizer function has state, which a copy or a pickle would lose. Save it with "
                "tf.train.Checkpoint(optimizer=function), or get a fresh one with from_config(function.to_config())."
            )
        module, *others = (algorithm.builder.__module__ for algorithm in self._spec.algorithms)
        return _unpickled, (module, self.to_config(), *others)


def spec_of(function: OptimizerFunction) -> Spec:
    return state_of(function).spec


def keras_class() -> Any:
    """Return the Keras optimizer's class, which Keras from then on knows by the name that saved models hold."""
    from ipu_optim.adapters import keras  # Only those who use Keras wait for it to load.

    return keras.optimizer_class(OptimizerFunction)


def _unpickled(module: str, config: dict[str, Any], *modules_of_groups: str) -> OptimizerFunction:
    """Pickles hold this function's name. Importing the builder's module registers the optimizer."""
    for each in (module, *modules_of_groups):
        importlib.import_module(each)
    return OptimizerFunction(Spec.from_config(config))


def _check_outputs(supplied: Mapping[str, Any], names: tuple[Any, ...]) -> None:
    for name, value in supplied.items():
        if isinstance(value, (Mapping, list, tuple)) or value is None:
            schema.refuse("outputs", names, f"the {name} is a {type(value).__name__}. Return tensors, by position.")
        if name == "loss" and tf.is_tensor(value) and not value.dtype.is_floating:
            schema.refuse("outputs", names, f"the loss at that position is {value.dtype.name}. Check the order.")
        if name != "loss" and tf.is_tensor(value) and value.shape.num_elements() not in (1, None):
            schema.refuse("outputs", names, f"the {name} has shape {value.shape}. Return one number for it.")
