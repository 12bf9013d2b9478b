"""An optimizer from a formula."""

from __future__ import annotations

from typing import Any, Callable, Collection, Mapping, NamedTuple, Sequence

import tensorflow as tf

from ipu_optim import _compat
from ipu_optim.spec.slots import Slot
from ipu_optim.step import narrowing, variables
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
        unfit: For a slot and a 16-bit dtype, why storing it so would give wrong updates. That is then refused.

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

    _dtypes: Mapping[str, tf.DType]
    _outline: Callable[[Any], Any] | None
    _updates: tf.Variable | None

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
    ) -> None:
        super().__init__(use_locking=False, name=name)
        self._update, self._kernel, self._squares = update, kernel, squares
        self._declared = {key: s if isinstance(s, Slot) else Slot(s) for key, s in (slots or {}).items()}
        self._scalar_rules, self._unfit = dict(scalars or {}), dict(unfit or {})
        set_up(self, {key: slot.dtype or "float32" for key, slot in self._declared.items()}, outline=None, updates=None)

    def _stores_root(self, slot: str) -> bool:
        return slot in self._squares and self._dtypes[slot] == tf.float16

    def _create_state(self, weights: Sequence[tf.Variable]) -> None:
        rules = self._scalar_rules.items()
        self._scalar_variables = {name: self._make_scalar(name, initial, weights[0]) for name, (initial, _) in rules}
        for weight in weights:
            for name, slot in self._declared.items():
                shape = slot.shape_for(weight.shape.as_list())
                if shape is not None:
                    initial = slot.initial**0.5 if self._stores_root(name) else slot.initial
                    self._make_slot(weight, name, initial, shape, self._dtypes[name])

    def _begin_update(self) -> None:
        self._scalars = {name: variable.read_value() for name, variable in self._scalar_variables.items()}
        if set(self._dtypes.values()) - {tf.float32}:
            self._dither = (
                tf.constant(0.5) if self._updates is None else narrowing.dither_at(self._updates.read_value())
            )

    def _update_weight(self, gradient: tf.Tensor, weight: tf.Variable) -> tf.Operation:
        slots = {name: self.get_slot(weight, name) for name in self._declared}
        kept = {name: slot for name, slot in slots.items() if slot is not None}
        stored = [weight, *kept.values()]
        if self._kernel and not self._outline and all(v.dtype == tf.float32 for v in stored):
            handles = [None if slot is None else slot.handle for slot in slots.values()]
            return self._kernel(gradient, self._scalars, weight.handle, *handles)

        def update(gradient: tf.Tensor, value: tf.Tensor, *old: tf.Tensor) -> list[tf.Tensor]:
            wide = {name: tf.cast(x, tf.float32) for name, x in zip(kept, old)}
            state = {name: tf.square(x) if self._stores_root(name) else x for name, x in wide.items()}
            w = Parameter(
                variables.name_of(weight), tf.cast(value, tf.float32), tf.cast(gradient, tf.float32), self._scalars
            )
            new = self._update(w, *map(state.get, slots))
            if not isinstance(new, (tuple, list)) or len(new) != 1 + len(slots):
                raise TypeError(f"{self.get_name()}: update must return a tuple of the weight and each slot.")
            state = {name: x for name, x in zip(slots, new[1:]) if name in kept}
            state = {name: tf.sqrt(x) if self._stores_root(name) else x for name, x in state.items()}
            return [tf.cast(new[0], value.dtype), *(self._to_store(name, x, wide[name]) for name, x in state.items())]

        values = (self._outline(update) if self._outline else update)(gradient, *(v.read_value() for v in stored))
        return tf.group([v.assign(value, read_value=False) for v, value in zip(stored, values)])

    def _to_store(self, slot: str, new: tf.Tensor, old: tf.Tensor) -> tf.Tensor:
        dtype = self._dtypes[slot]
        return tf.cast(new, dtype) if dtype == tf.float32 else narrowing.narrowed(new, old, self._dither, dtype)

    def _end_update(self) -> list[tf.Operation]:
        return [
            self._scalar_variables[name].assign(advance(self._scalars), read_value=False)
            for name, (_, advance) in self._scalar_rules.items()
        ]


def declared_slots(rule: UpdateRule) -> Mapping[str, Slot]:
    return rule._declared


def unfit_slots(rule: UpdateRule) -> dict[str, tuple[str, str]]:
    """Return the dtype and the reason, for each slot that some weight has in a dtype which does not suit it."""
    stored = {slot: rule._dtypes[slot].name for slot in rule.get_slot_names()}
    return {slot: (dtype, rule._unfit[slot, dtype]) for slot, dtype in stored.items() if (slot, dtype) in rule._unfit}


def has_scalars(rule: UpdateRule) -> bool:
    return bool(rule._scalar_rules)


def set_up(rule: UpdateRule, dtypes: Mapping[str, Any], outline: Callable[[Any], Any] | None, updates: Any) -> None:
    """Say how a rule stores each slot, what wraps the update of each weight, and which variable counts updates."""
    rule._updates = updates
    rule._dtypes, rule._outline = {name: tf.as_dtype(dtype) for name, dtype in dtypes.items()}, outline


def amend(rule: UpdateRule, change: Callable[[Parameter, tf.Tensor], tf.Tensor]) -> None:
    """Pass each weight's new value through `change`, before it is rounded."""
    update = rule._update

    def amended(w: Parameter, *slots: tf.Tensor) -> Any:
        new = update(w, *slots)
        return (change(w, new[0]), *new[1:]) if isinstance(new, (tuple, list)) and new else new

    rule._update, rule._kernel = amended, None
