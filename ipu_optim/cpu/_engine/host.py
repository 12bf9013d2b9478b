"""Ops that reach the Python program at run time: warnings, and errors of the types that an IPU raises."""

from __future__ import annotations

import contextlib
import re
import warnings
from typing import Any, Callable, Iterator

import numpy as np
import tensorflow as tf

from ipu_optim.cpu import _compat
from ipu_optim.errors import IpuWarning


def run(function: Callable[..., None], *arguments: tf.Tensor) -> tf.Tensor:
    def call(*values: Any) -> bool:
        function(*values)
        return True

    return tf.numpy_function(call, list(arguments), tf.bool)


@contextlib.contextmanager
def raising_warnings() -> Iterator[None]:
    """Where warnings are errors, TensorFlow wraps one that an op gives in an error of its own. Take it out again."""
    try:
        yield
    except tf.errors.UnknownError as error:
        found = re.search(rf"\b{IpuWarning.__name__}: (.*)", error.message)
        if found:
            raise IpuWarning(found[1]) from None
        raise


def warn(message: str, value: tf.Tensor) -> tf.Tensor:
    if _compat.compiling_with_xla():  # Compiled code has no way out to the host, except its variables.
        warnings.warn("Under jit_compile a stall shows only in the metrics.", IpuWarning, stacklevel=2)
        return tf.identity(True)
    return run(lambda number: warnings.warn(f"{message}: {number}", IpuWarning, stacklevel=2), value)


def fail(error: str, message: str) -> tf.Tensor:
    """Return an op that raises the class of this name in `tf.errors`. In eager mode, raise it.

    No stock op raises a given status with a given text, so each type borrows an op that quotes its input.
    """
    if tf.executing_eagerly():
        raise getattr(tf.errors, error)(None, None, message)
    if error == "FailedPreconditionError":
        missing = tf.raw_ops.VarHandleOp(dtype=tf.bool, shape=[], shared_name=_framed(message))
        value = tf.raw_ops.ReadVariableOp(resource=missing, dtype=tf.bool)
        return run(lambda _: None, value)  # A read whose value nothing needs would be optimized away.
    if error == "NotFoundError":
        missing = tf.raw_ops.VarHandleOp(dtype=tf.bool, shape=[], shared_name=_framed(message))
        with tf.control_dependencies([tf.raw_ops.DestroyResourceOp(resource=missing, ignore_lookup_error=False)]):
            return tf.identity(True)
    if error == "InternalError":
        return fail_internally(lambda: message)

    def refuse() -> None:
        raise {"UnimplementedError": NotImplementedError, "InvalidArgumentError": ValueError}[error](message)

    return run(refuse)


def fail_internally(problem: Callable[..., str | None], *arguments: tf.Tensor) -> tf.Tensor:
    """Return an op that raises `InternalError` whenever `problem` returns a message."""

    def call(*values: Any) -> Any:
        message = problem(*values)
        return np.array([type(_framed(message), (), {})()]) if message else b""

    return tf.numpy_function(call, list(arguments), tf.string)


def _framed(message: str) -> str:
    return f"...\n\nRefused, as on an IPU: {message}\n\n(The text around this is from the op that carries the error.)"
