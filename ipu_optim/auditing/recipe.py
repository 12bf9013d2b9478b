"""What would update a program's weights, in one form for pipelines, Keras and accumulation wrappers."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Callable, Collection, Mapping, Sequence

import tensorflow as tf

from ipu_optim.adapters.v1 import StepOptimizer
from ipu_optim.factory import OptimizerFunction, spec_of
from ipu_optim.spec.specification import Spec

_WRAPPED = ("_opt", "_optimizer", "inner_optimizer", "optimizer", "opt")
_STATED = {"learning_rate": ("_lr", "_learning_rate", "learning_rate", "lr"), "epsilon": ("_epsilon", "epsilon")}


@dataclass(frozen=True)
class Recipe:
    weights: Sequence[Any]
    """The trainable variables that the loss depends on."""
    function: Callable[..., Any]
    """From the probe's weights, and then the outputs, to what an optimizer function returns."""
    optimizer: Any
    """The outermost one, as the program has built it."""
    outputs: Sequence[tf.TensorSpec] = (tf.TensorSpec([]),)
    losses: Sequence[int] = (0,)
    """The positions of the outputs that the loss is made of."""
    is_pipeline: bool = True
    is_keras: bool = False
    count: int = 1
    method: str = "SUM"
    accumulator_dtypes: Collection[tf.DType] = ()
    highest_ipu: int = 0
    replicas: int = 1
    strategy: tf.distribute.Strategy | None = None
    graphs: Sequence[tf.Graph] = ()
    """Those in which the program was being traced. In graph mode the last is its own."""
    counted_in_stages: Sequence[str] = ()
    """The names of counters that a stage advances, and that the update reads."""
    unseen: Sequence[str] = ()

    @property
    def in_graph_mode(self) -> bool:
        return bool(self.graphs) and not self.graphs[-1].building_function

    def optimizers(self) -> list[Any]:
        """Return the optimizer, the one that it wraps, and so on."""
        chain = [self.optimizer]
        for outer in chain:
            inner = (vars(outer).get(name) for name in _WRAPPED)
            chain += [each for each in inner if hasattr(each, "apply_gradients") and each not in chain][:1]
        return chain

    def factory(self) -> Spec | None:
        """Return the options of the innermost optimizer, if that is a factory's."""
        last = self.optimizers()[-1]
        if isinstance(last, StepOptimizer):
            return last.spec
        function = getattr(last, "optimizer_function", None)
        return spec_of(function) if isinstance(function, OptimizerFunction) else None

    def stated(self) -> Mapping[str, float]:
        """Return the rate and the epsilon that the innermost optimizer was given, where they are plain numbers."""
        optimizer, found = self.optimizers()[-1], {}
        members = {**vars(optimizer), **vars(optimizer).get("_hyper", {})}
        for option, names in _STATED.items():
            value: Any = next((members[name] for name in names if name in members), None)
            if hasattr(value, "numpy") and tf.executing_eagerly() and not self.in_graph_mode:
                value = value.numpy()
            number = tf.get_static_value(value) if not callable(value) and not isinstance(value, tf.Variable) else None
            if number is not None and getattr(number, "size", 1) == 1:
                found[option] = float(f"{float(number):.7g}")
        return found
