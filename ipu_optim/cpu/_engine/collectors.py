"""Gathering a pipeline's outputs over one accumulation window.

Enqueuing each in the outfeed as it comes would make the next micro-batch wait, where it could run beside this one.
"""

from __future__ import annotations

from typing import Any, Callable, Sequence

import tensorflow as tf

Enqueue = Callable[[Sequence[tf.Tensor]], Any]


def zeros(spec: tf.TensorSpec) -> tf.Tensor:
    return tf.zeros(spec.shape if spec.shape.is_fully_defined() else [], spec.dtype)


def invariant(spec: tf.TensorSpec) -> tf.TensorShape:
    return spec.shape if spec.shape.is_fully_defined() else tf.TensorShape(None)


class Sums:
    """Enqueues the sum of each output."""

    def __init__(self, specs: Sequence[tf.TensorSpec]) -> None:
        self._specs, self.invariants = specs, [invariant(spec) for spec in specs]

    def start(self) -> list[tf.Tensor]:
        return [zeros(spec) for spec in self._specs]

    def add(self, state: Sequence[tf.Tensor], index: tf.Tensor, values: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        return [total + tf.cast(value, total.dtype) for total, value in zip(state, values)]

    def flush(self, state: Sequence[tf.Tensor], enqueue: Enqueue) -> None:
        enqueue(state)


class Lists:
    """Keeps the outputs of the last `size` micro-batches, which are all of them or one."""

    def __init__(self, specs: Sequence[tf.TensorSpec], size: Any) -> None:
        self._specs, self._size, self.invariants = specs, size, [tf.TensorShape([])] * len(specs)

    def start(self) -> list[tf.Tensor]:
        return [
            tf.raw_ops.TensorListReserve(element_shape=-1, num_elements=self._size, element_dtype=spec.dtype)
            for spec in self._specs
        ]

    def add(self, state: Sequence[tf.Tensor], index: tf.Tensor, values: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        place = index % self._size
        return [tf.raw_ops.TensorListSetItem(input_handle=h, index=place, item=x) for h, x in zip(state, values)]

    def joined(self, state: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        """Return the rows of each output as one matrix. This needs matrices of static shapes."""
        stacks = [
            tf.raw_ops.TensorListStack(
                input_handle=h, element_shape=spec.shape.as_list(), element_dtype=spec.dtype, num_elements=self._size
            )
            for h, spec in zip(state, self._specs)
        ]
        return [tf.reshape(stack, [-1, int(stack.shape[-1])]) for stack in stacks]

    def flush(self, state: Sequence[tf.Tensor], enqueue: Enqueue) -> None:
        def enqueue_one(index: tf.Tensor) -> list[tf.Tensor]:
            values = []
            for handle, spec in zip(state, self._specs):
                item = tf.raw_ops.TensorListGetItem(
                    input_handle=handle, index=index, element_shape=-1, element_dtype=spec.dtype
                )
                item.set_shape(spec.shape)
                values.append(item)
            enqueue(values)
            return [index + 1]

        tf.while_loop(lambda index: index < self._size, enqueue_one, [0], parallel_iterations=1)
