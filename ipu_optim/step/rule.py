"""An optimizer from a formula."""

from __future__ import annotations

from typing import Any, Callable, Collection, Mapping, NamedTuple, Sequence

import numpy as np
import tensorflow as tf

from ipu_optim import _compat
from ipu_optim.spec.slots import Shape, Slot
from ipu_optim.state import variables
from ipu_optim.step import narrowing
from ipu_optim.step.patterns import matches

Scalars = Mapping[str, tf.Tensor]


class Parameter(NamedTuple):
    """One weight at one update. Its tensors are float32, however the weight is stored."""

    name: str
    value: tf.Tensor
    gradient: tf.Tensor
    scalars: Scalars

    def matches(self, patterns: Sequence[str]) -> bool:
        """Whether any of these regular expressions is found in the weight's name."""
        return matches(self.name, patterns)


class Formula(NamedTuple):
    """The arguments of an `UpdateRule`, and the ops that they stand for. It holds no variable."""

    name: str
    update: Callable[..., Sequence[tf.Tensor]]
    slots: Mapping[str, Slot]
    dtypes: Mapping[str, tf.DType]
    """How each slot is stored."""
    squares: Collection[str]
    scalars: Mapping[str, tuple[float, Callable[[Scalars], tf.Tensor]]]
    kernel: Callable[..., tf.Operation] | None
    unfit: Mapping[tuple[str, str], str]
    unshardable: Mapping[str, str]

    def initial_scalars(self) -> dict[str, tuple[Any, str]]:
        """Return the first value of each scalar, and its dtype."""
        found = {name: tf.get_static_value(v) if tf.is_tensor(v) else v for name, (v, _) in self.scalars.items()}
        return {name: (value, _dtype_of(value)) for name, value in found.items()}

    def slots_for(self, weight: tf.Variable) -> dict[str, tuple[Shape, float]]:
        """Return the shape and the first stored value of each slot that this weight has."""
        shapes = {name: slot.shape_for(weight.shape.as_list()) for name, slot in self.slots.items()}
        return {
            name: (shape, self.slots[name].initial ** (0.5 if self._stores_root(name) else 1))
            for name, shape in shapes.items()
            if shape is not None
        }

    def apply(
        self,
        weight: tf.Variable,
        gradient: tf.Tensor,
        slots: Mapping[str, tf.Variable | None],
        scalars: Scalars,
        dither: tf.Tensor | float | None,
        outline: Callable[[Any], Any] | None,
    ) -> tf.Operation:
        """Update a weight and its slots. `dither` rounds 16-bit slots, and `outline` wraps the arithmetic."""
        kept = {name: slot for name, slot in slots.items() if slot is not None}
        stored = [weight, *kept.values()]
        if self.kernel and not outline and all(v.dtype == tf.float32 for v in stored):
            handles = [None if slot is None else slot.handle for slot in slots.values()]
            return self.kernel(gradient, scalars, weight.handle, *handles)

        def update(gradient: tf.Tensor, value: tf.Tensor, *old: tf.Tensor) -> list[tf.Tensor]:
            wide = {name: tf.cast(x, tf.float32) for name, x in zip(kept, old)}
            state = {name: tf.square(x) if self._stores_root(name) else x for name, x in wide.items()}
            w = Parameter(variables.name_of(weight), tf.cast(value, tf.float32), tf.cast(gradient, tf.float32), scalars)
            new = self.update(w, *map(state.get, slots))
            if not isinstance(new, (tuple, list)) or len(new) != 1 + len(slots):
                raise TypeError(f"{self.name}: update must return a tuple of the weight and each slot.")
            state = {name: x for name, x in zip(slots, new[1:]) if name in kept}
            return [tf.cast(new[0], value.dtype), *(self._to_store(n, x, wide[n], dither) for n, x in state.items())]

        values = (outline(update) if outline else update)(gradient, *(v.read_value() for v in stored))
        return tf.group([v.assign(value, read_value=False) for v, value in zip(stored, values)])

    def advance(self, stored: Mapping[str, tf.Variable], scalars: Scalars) -> list[tf.Operation]:
        """Give the scalars their next values."""
        return [stored[name].assign(advance(scalars), read_value=False) for name, (_, advance) in self.scalars.items()]

    def _stores_root(self, slot: str) -> bool:
        return slot in self.squares and self.dtypes[slot] == tf.float16

    def _to_store(self, slot: str, new: tf.Tensor, old: tf.Tensor, dither: tf.Tensor | float | None) -> tf.Tensor:
        new, dtype = tf.sqrt(new) if self._stores_root(slot) else new, self.dtypes[slot]
        return tf.cast(new, dtype) if dtype == tf.float32 else narrowing.narrowed(new, old, dither, dtype)


def _dtype_of(value: Any) -> str:
    """Name the dtype that TensorFlow would give a value."""
    return {bool: "bool", int: "int32", float: "float32"}.get(type(value)) or np.asarray(value).dtype.name


class UpdateRule(_compat.DenseOptimizer):
    """A version 1 optimizer, given as a pure function on float32 tensors.

    Unlike a stock optimizer it needs no float32 copy of 16-bit weights, and can store 16-bit state.

    Args:
        name: The last part of its state's variable names.
        update: Takes a weight (with `name`, `value`, `gradient`, `scalars` and `matches(patterns)`) and its
            slots. Returns a tuple of the new value and the new slots.
        slots: The state of each weight, by name: a `Slot`, or the initial value of one with the weight's shape.
        squares: The slots that hold squared gradients. float16 stores their roots, which do not underflow.
        scalars: State that all weights share: for each name an initial value, and a function from all
            the current values to the next one. A weight that joins a running optimizer gets a fresh set.
        kernel: Optionally, a fused op for `update`, used where everything is float32. It takes the
            gradient, the scalars, and the handles of the weight and of its slots.
        unfit: For a slot and a 16-bit dtype, why storing it so would give wrong updates. It then stays float32.
        unshardable: For a slot, why Graphcore's compiler cannot shard it over replicas, and what to change. That is
            then refused.

    Example:
        @ipu_optim.register("signum")
        def signum(learning_rate):
            def update(weight, m):
                m = 0.9 * m + 0.1 * weight.gradient
                return weight.value - learning_rate * tf.sign(m), m

            return ipu_optim.UpdateRule("Signum", update, slots={"m": 0.0})

        x = tf.Variable(1.0)
        signum(0.25).optimizer().minimize(lambda: 3 * x)
        assert x.numpy() == 0.75
    """

    def __init__(
        self,
        name: str,
        update: Callable[..., Sequence[tf.Tensor]],
        slots: Mapping[str, float | Slot] | None = None,
        *,
        squares: Collection[str] = (),
        scalars: Mapping[str, tuple[float, Callable[[Scalars], tf.Tensor]]] | None = None,
        kernel: Callable[..., tf.Operation] | None = None,
        unfit: Mapping[tuple[str, str], str] | None = None,
        unshardable: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(use_locking=False, name=name)
        declared = {key: slot if isinstance(slot, Slot) else Slot(slot) for key, slot in (slots or {}).items()}
        dtypes = {key: tf.as_dtype(slot.dtype or "float32") for key, slot in declared.items()}
        self._formula = Formula(
            name,
            update,
            declared,
            dtypes,
            squares,
            dict(scalars or {}),
            kernel,
            dict(unfit or {}),
            dict(unshardable or {}),
        )

    # The step runs the formula itself. These methods serve a rule that is used on its own.

    def _create_state(self, weights: Sequence[tf.Variable]) -> None:
        formula, first = self._formula, self._formula.initial_scalars().items()
        self._scalar_variables = {name: self._make_scalar(name, value, weights[0]) for name, (value, _) in first}
        for weight in weights:
            for name, (shape, initial) in formula.slots_for(weight).items():
                self._make_slot(weight, name, initial, shape, formula.dtypes[name])

    def _begin_update(self) -> None:
        self._scalars = {name: variable.read_value() for name, variable in self._scalar_variables.items()}

    def _update_weight(self, gradient: tf.Tensor, weight: tf.Variable) -> tf.Operation:
        slots = {name: self.get_slot(weight, name) for name in self._formula.slots}
        return self._formula.apply(weight, gradient, slots, self._scalars, dither=0.5, outline=None)

    def _end_update(self) -> list[tf.Operation]:
        return self._formula.advance(self._scalar_variables, self._scalars)


def formula_of(rule: UpdateRule) -> Formula:
    return rule._formula
