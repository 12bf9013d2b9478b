"""An optimizer from a formula."""

from __future__ import annotations

from typing import Any, Callable, Collection, Mapping, NamedTuple, Sequence

import tensorflow as tf

from ipu_optim.step import variables
from ipu_optim.target import outlined

Scalars = Mapping[str, tf.Tensor]


class Parameter(NamedTuple):
    """One weight at one update. Its tensors are float32, however the weight is stored."""

    name: str
    value: tf.Tensor
    gradient: tf.Tensor
    scalars: Scalars

    def matches(self, patterns: Sequence[str]) -> bool:
        """Whether any of these regular expressions is found in the weight's name."""
        return variables.matches(self.name, patterns)


class UpdateRule(tf.compat.v1.train.Optimizer):
    """A version 1 optimizer, given as a pure function on float32 tensors.

    Unlike a stock optimizer it needs no float32 copy of 16-bit weights, and can store 16-bit state.

    Args:
        name: The last part of its state's variable names.
        update: Takes a weight (with `name`, `value`, `gradient`, `scalars` and `matches(patterns)`) and its
            slots. Returns a tuple of the new value and the new slots.
        slots: The state of each weight: names and initial values.
        squares: The slots that hold squared gradients. float16 stores their roots, which do not underflow.
        scalars: State that all weights share: for each name an initial value, and a function from all
            the current values to the next one.
        kernel: Optionally, a fused op for `update`, used where everything is float32. It takes the
            gradient, the scalars, and the handles of the weight and of its slots.
    """

    def __init__(
        self,
        name: str,
        update: Callable[..., Sequence[tf.Tensor]],
        slots: Mapping[str, float] | None = None,
        *,
        squares: Collection[str] = (),
        scalars: Mapping[str, tuple[float, Callable[[Scalars], tf.Tensor]]] | None = None,
        kernel: Callable[..., tf.Operation] | None = None,
    ) -> None:
        super().__init__(use_locking=False, name=name)
        self._update, self._kernel, self._squares = update, kernel, squares
        self._initial_slots, self._scalar_rules = dict(slots or {}), dict(scalars or {})
        # The step sets these two from its options.
        self._dtypes = dict.fromkeys(self._initial_slots, tf.float32)
        self._outline = False

    def _stores_root(self, slot: str) -> bool:
        return slot in self._squares and self._dtypes[slot] == tf.float16

    def _create_slots(self, var_list: Sequence[tf.Variable]) -> None:
        self._scalar_variables = {
            name: self._create_non_slot_variable(initial, name, colocate_with=var_list[0])
            for name, (initial, _) in self._scalar_rules.items()
        }
        for weight in var_list:
            for slot, initial in self._initial_slots.items():
                value = initial**0.5 if self._stores_root(slot) else initial
                self._get_or_make_slot_with_initializer(
                    weight, _filled_with(value), weight.shape, self._dtypes[slot], slot, self.get_name()
                )

    def _prepare(self) -> None:
        self._scalars = {name: variable.read_value() for name, variable in self._scalar_variables.items()}

    def _resource_apply_dense(self, grad: tf.Tensor, handle: tf.Variable) -> tf.Operation:
        stored = [handle, *(self.get_slot(handle, slot) for slot in self._initial_slots)]
        if self._kernel and not self._outline and all(v.dtype == tf.float32 for v in stored):
            return self._kernel(grad, self._scalars, *(v.handle for v in stored))
        roots = [False, *map(self._stores_root, self._initial_slots)]

        def update(gradient: tf.Tensor, *old: tf.Tensor) -> list[tf.Tensor]:
            wide = [tf.cast(x, tf.float32) for x in old]
            value, *slots = (tf.square(x) if root else x for x, root in zip(wide, roots))
            weight = Parameter(variables.name_of(handle), value, tf.cast(gradient, tf.float32), self._scalars)
            new = self._update(weight, *slots)
            if not isinstance(new, (tuple, list)) or len(new) != len(old):
                raise TypeError(f"{self.get_name()}: update must return a tuple of the weight and each slot.")
            value, *slots = (tf.sqrt(x) if root else x for x, root in zip(new, roots))
            return [tf.cast(value, old[0].dtype), *(_narrowed(x, o.dtype) for x, o in zip(slots, old[1:]))]

        values = (outlined(update) if self._outline else update)(grad, *(v.read_value() for v in stored))
        return tf.group([v.assign(value, read_value=False) for v, value in zip(stored, values)])

    def _resource_apply_sparse_duplicate_indices(self, grad: Any, handle: Any, indices: Any) -> tf.Operation:
        return self._resource_apply_dense(tf.math.unsorted_segment_sum(grad, indices, handle.shape[0]), handle)

    def _finish(self, update_ops: Sequence[tf.Operation], name_scope: str) -> tf.Operation:
        with tf.control_dependencies(update_ops):
            advanced = [
                self._scalar_variables[name].assign(advance(self._scalars), read_value=False)
                for name, (_, advance) in self._scalar_rules.items()
            ]
        return tf.group(*update_ops, *advanced, name=name_scope)


def _narrowed(state: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    """Saturate state that float16 cannot hold: one large gradient must not leave it infinite for good."""
    return tf.cast(tf.clip_by_value(state, dtype.min, dtype.max) if dtype == tf.float16 else state, dtype)


def _filled_with(value: float) -> Callable[..., tf.Tensor]:
    return lambda shape, dtype, **_: tf.fill(shape, tf.constant(value, dtype))
