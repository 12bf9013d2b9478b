"""Running a `tf.function` as a program of the device."""

from __future__ import annotations

import functools
import weakref
from typing import Any, Callable, Mapping, Sequence

import tensorflow as tf

from ipu_optim.cpu import _compat
from ipu_optim.cpu._engine import arithmetic, functions, host, markers, program, system
from ipu_optim.cpu.ops import cross_replica_ops

_KERAS_STEP = (
    "Stock Keras's loop, which train_on_batch and enable_keras_extensions=False use, reads one batch for all replicas. "
    "Use fit, evaluate or predict with the extensions, or select the IPUs of one replica."
)
_SHARED_BATCH = (
    "A batch is read outside IPUStrategy.run, so on the CPU fallback all replicas get the same one. Select one "
    "replica's IPUs, or read the data in the function."
)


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
        setattr(self, system.EXTENDS_KERAS, enable_keras_extensions)
        if enable_keras_extensions:
            _extend_keras()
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
            with host.raising_warnings():
                return super().run(self._as_program(fn), args, kwargs, options)
        finally:
            system.scoped_ordinal.reset(token)

    def distribute_datasets_from_function(self, dataset_fn: Callable[[Any], Any], options: Any = None) -> Any:
        """Return the function's own dataset. It is an infeed that divides one among the replicas."""
        return dataset_fn(tf.distribute.InputContext())

    def _as_program(self, fn: Any) -> Callable[..., Any]:
        feeding = _feeding_of(fn)
        is_function = hasattr(fn, "python_function")
        if not (is_function or tf.executing_eagerly()):
            return _program_of(_compat.converted_like_caller(fn), feeding)
        key = system.state.configuration, arithmetic.is_the_ipus() and system.state.behaviour, feeding
        if fn not in self._programs or self._programs[fn][0] != key:
            if is_function:
                body = _program_of(_refusing_float64(_compat.python_function_of(fn)), feeding)
            else:  # A concrete function, which its entry here must not keep alive.
                body = _program_of(weakref.proxy(fn), feeding)
            signature = fn.input_signature if is_function else None
            body = functools.partial(body)  # TensorFlow counts traces by code object, which all programs share.
            self._programs[fn] = (key, tf.function(body, input_signature=signature, autograph=False))
        return self._programs[fn][1]


IPUStrategy = IPUStrategyV1


def _program_of(function: Callable[..., Any], feeding: tuple[str, str] | None) -> Callable[..., Any]:
    def run(*args: Any, **kwargs: Any) -> Any:
        def traced() -> Any:
            if feeding:
                markers.declare(**dict([feeding]))
            return function(*args, **kwargs)

        return tf.nest.map_structure(lambda x: None if isinstance(x, tf.Operation) else x, program.run(traced))

    return run


def _refusing_float64(function: Callable[..., Any]) -> Callable[..., Any]:
    def run(*args: Any, **kwargs: Any) -> Any:
        result = function(*args, **kwargs)
        if any(isinstance(x, tf.Tensor) and x.dtype == tf.float64 for x in tf.nest.flatten([args, kwargs, result])):
            raise TypeError("IPUStrategy.run takes and returns no float64, which an IPU lacks. Cast to float32.")
        return result

    return run


def _feeding_of(fn: Any) -> tuple[str, str] | None:
    """Return the fact to declare, and its message, if all replicas would get a batch that the caller has read."""
    graph = tf.compat.v1.get_default_graph()
    is_keras_own = str(getattr(fn, "__module__", "")).partition(".")[0] in ("keras", "tf_keras")
    if graph.building_function and (is_keras_own or isinstance(getattr(fn, "__self__", None), tf.keras.Model)):
        return "refuse_if_replicated", _KERAS_STEP
    if graph.building_function and any(op.type in functions.INFEEDS for op in graph.get_operations()):
        return "warn_if_replicated", _SHARED_BATCH
    return None


def _extend_keras() -> None:
    from ipu_optim.cpu.keras import _alias
    from ipu_optim.cpu.keras._model import hooks  # It imports Keras.

    _alias.install()
    hooks.install()


def _reduce(reduce_op: tf.distribute.ReduceOp, value: Any) -> Any:
    if not program.is_tracing():
        return value
    mean = reduce_op == tf.distribute.ReduceOp.MEAN
    return (cross_replica_ops.cross_replica_mean if mean else cross_replica_ops.cross_replica_sum)(value)
