"""Sharing compiled code between calls."""

from __future__ import annotations

import functools
from typing import Any, Callable

import tensorflow as tf

from ipu_optim.cpu._engine import arguments, markers

_convert_to_list = arguments.as_list  # Private in the SDK, but its examples and tests use it.


def outlined_function(
    func: Callable[..., Any] | None = None,
    unique_sharding: bool = False,
    keep_input_layouts: bool | None = None,
    name: str | None = None,
) -> Callable[..., Any]:
    """Decorate a function of positional tensors. That saves code memory on an IPU, and changes no value.

    An argument is never a constant to the compiler. A shape or an axis must come from the function's closure.
    """
    if func is None:
        return functools.partial(outlined_function, name=name)

    def call(*args: Any) -> Any:
        tensors = map(tf.convert_to_tensor, args)
        return func(*(markers.parameter(x) if x.dtype.is_integer else x for x in tensors))  # Those may fix a shape.

    return call
