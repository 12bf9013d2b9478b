"""What ships with Poplar and not with Graphcore's TensorFlow: a stand-in where one can be had, or else an error."""

from __future__ import annotations

from typing import Any, Callable, NoReturn


def needed_by(name: str, instead: str) -> Callable[..., NoReturn]:
    """Return a function that a program can import, and that fails when it is called."""

    def refuse(*_: Any, **__: Any) -> NoReturn:
        raise NotImplementedError(f"ipu.{name} needs Graphcore's Poplar SDK, which the CPU fallback lacks. {instead}")

    return refuse
