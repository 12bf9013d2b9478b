"""Running a `tf.function` as a program of the device."""

from __future__ import annotations

import weakref
from typing import Any, Callable, Mapping, Sequence

import tensorflow as tf

from ipu_optim import _compat
from ipu_optim.cpu._engine import program, system
from ipu_optim.cpu.ops import cross_replica_ops


class IPUStrategyV1(tf.distribute.OneDeviceStrategy):
    """Reports one replica in sync, yet reduces over the device's replicas, so stock optimizers sum over them."""

    def __init__(
        self,
        ipu_device: str = "/device:IPU:0",
        cpu_device: str = "/device:CPU:0",
        enable_dataset_iterators: bool = True,
        enable_keras_extensions: bool = True,
    ) -> None:
        self._device_ordinal = system.ordinal_of(ipu_device)
        if self._device_ordinal is None:
            raise ValueError(f"ipu_device is {ipu_device!r}: give one such as '/device:IPU:0'.")
        super().__init__(cpu_device)
        _compat.override_reduction(self, _reduce)
        self._programs: weakref.WeakKeyDictionary[Any, tuple[Any, Any]] = weakref.WeakKeyDictionary()

    def run(
        self,
        fn: Callable[..., Any],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        options: Any = None,
    ) -> Any:
        """Run `fn` on every replica, and return the first one's results.

        `jit_compile=True`, which the SDK needs, is left out: a CPU cannot compile the queues.
        """
        if tf.executing_eagerly() and not hasattr(fn, "get_concrete_function") and not hasattr(fn, "graph"):
            raise ValueError("IPUStrategy.run does not run Python eagerly. Decorate the function with tf.function.")
        token = system.scoped_ordinal.set(self._device_ordinal)
        try:
            return super().run(self._as_program(fn), args, kwargs, options)
        finally:
            system.scoped_ordinal.reset(token)

    def _as_program(self, fn: Any) -> Callable[..., Any]:
        if not hasattr(fn, "python_function"):
            return _program_of(fn)
        if fn not in self._programs or self._programs[fn][0] != system.state.configuration:
            body = _program_of(_compat.converted(fn.python_function))
            compiled = tf.function(body, input_signature=fn.input_signature, autograph=False)
            self._programs[fn] = (system.state.configuration, compiled)
        return self._programs[fn][1]


IPUStrategy = IPUStrategyV1


def _program_of(function: Callable[..., Any]) -> Callable[..., Any]:
    def run(*args: Any, **kwargs: Any) -> Any:
        result = program.run(lambda: function(*args, **kwargs))
        return tf.nest.map_structure(lambda x: None if isinstance(x, tf.Operation) else x, result)

    return run


def _reduce(reduce_op: tf.distribute.ReduceOp, value: Any) -> Any:
    if not program.is_tracing():
        return value
    mean = reduce_op == tf.distribute.ReduceOp.MEAN
    return (cross_replica_ops.cross_replica_mean if mean else cross_replica_ops.cross_replica_sum)(value)
