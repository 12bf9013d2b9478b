"""Accumulating gradients as the device does, and the weight update that follows."""

from __future__ import annotations

import contextlib
import contextvars
import inspect
from typing import Any, Callable, Iterator, NamedTuple

import tensorflow as tf

from ipu_optim.cpu import _compat
from ipu_optim.cpu._engine import arithmetic, markers
from ipu_optim.cpu.gradient_accumulation import GradientAccumulationReductionMethod as Method

_DEFERRED = "_ipu_optim_deferred"


class Update(NamedTuple):
    """What lies behind a weight update."""

    count: Any
    """As the user gave it."""
    method: Method
    serial: int = 1
    """`batch_serialization_iterations`: how many micro-batches each of the count stands for."""
    shards_state: bool = False
    highest_ipu: int = 0


_current: contextvars.ContextVar[Update | None] = contextvars.ContextVar("update", default=None)


def current() -> Update | None:
    """Describe the weight update that is being traced."""
    return _current.get()


@contextlib.contextmanager
def weight_update(update: Update) -> Iterator[None]:
    token = _current.set(update)
    try:
        with arithmetic.place("the weight update"):
            for work, flags in _deferred().items():
                work()
                for flag in flags:
                    _compat.set_constant(flag, True)
            yield
    finally:
        _current.reset(token)


def defer(work: Callable[[], None]) -> tf.Tensor:
    """Have `work` traced into the program's weight update. The result tells at run time whether there was one."""
    flag = tf.constant(False)
    _deferred().setdefault(work, []).append(flag)
    return tf.raw_ops.Snapshot(input=flag)  # So that nothing takes its value for settled.


def _deferred() -> dict[Callable[[], None], list[tf.Tensor]]:
    """Return what was deferred in the outermost function that is being traced."""
    functions = [graph for graph in _compat.enclosing_graphs() if graph.building_function]
    if functions and not hasattr(functions[-1], _DEFERRED):
        setattr(functions[-1], _DEFERRED, {})
    return getattr(functions[-1], _DEFERRED) if functions else {}


def dtype_for(value: Any, choice: Any) -> tf.DType:
    """Resolve an accumulator's dtype: the value's own, a given one, or a function of the value."""
    if choice is None:
        return value.dtype.base_dtype
    is_function = callable(choice) and not isinstance(choice, (tf.DType, type))
    return tf.as_dtype(choice(value) if is_function else choice)


def add(total: tf.Tensor, gradient: tf.Tensor, method: Method, index: tf.Tensor, count: Any) -> tf.Tensor:
    """Add the gradient of micro-batch `index`, in the wider of its dtype and the total's.

    Graphcore's compiler fuses a mean's two products and the sum into one op, so a float16 total is rounded once.
    """
    wide = max(total.dtype, gradient.dtype, key=lambda dtype: dtype.size)
    wide = tf.float32 if wide == tf.float16 else wide
    with arithmetic.place("the accumulators"):
        kept, added = markers.lone_cast(total, wide), markers.lone_cast(gradient, wide)
        if method is not Method.SUM:
            share = 1 / tf.cast(count if method is Method.MEAN else index + 1, tf.float32)
            added = added * tf.cast(share, wide)
            if method is Method.RUNNING_MEAN:
                kept = kept * tf.cast(tf.cast(index, tf.float32) * share, wide)
        return markers.lone_cast(kept + added, total.dtype)


def check_state_sharding(offload: bool | None, sharding: bool | None) -> None:
    if sharding and offload is not None and not offload:
        raise ValueError(
            "replicated_optimizer_state_sharding shards offloaded state, but offload_weight_update_variables "
            "is False. Remove one of the two."
        )


def check_signature(optimizer: Any) -> None:
    spec = inspect.getfullargspec(type(optimizer).apply_gradients)
    if spec.annotations or spec.kwonlyargs:
        raise ValueError(
            f"{type(optimizer).__name__}.apply_gradients has annotations or keyword-only parameters, on which "
            "the inspect.getargspec in Graphcore's pipeline raises. Remove them."
        )
