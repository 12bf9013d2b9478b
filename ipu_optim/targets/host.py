"""The host of a machine with the SDK. The SDK's ops have no kernels there, and there is one replica."""

from __future__ import annotations

import contextlib
from typing import Any, Callable, ContextManager

import tensorflow as tf

from ipu_optim import _compat
from ipu_optim.targets.base import Target, under_an_ipu_strategy
from ipu_optim.targets.compiler import sdk_rounds_stochastically


class Host(Target):
    def accumulation(self, callers: _compat.Callers) -> None:
        return None

    def tell(self, message: str, value: Any) -> Any:
        return tf.print(f"{message}:", value)

    def require_visible_overflow(self) -> None:
        """A CPU overflows to infinity."""

    def rounds_stochastically(self) -> bool:
        return under_an_ipu_strategy() and sdk_rounds_stochastically()

    def outlined(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return function

    def rounding_to_nearest(self) -> ContextManager[None]:
        return contextlib.nullcontext()

    def assume_equal(self, tensor: Any) -> Any:
        return tensor

    def replica_mean(self, tensor: tf.Tensor) -> tf.Tensor:
        return tensor

    def replica_count(self) -> tf.Tensor:
        return tf.constant(1.0)
