"""Lets one watcher see a pipeline as it is traced, and run it in another way."""

from __future__ import annotations

import contextlib
from typing import Any, Callable, Iterator, NamedTuple, Sequence

import tensorflow as tf
from typing_extensions import Protocol

from ipu_optim.cpu._engine.compiling import Problem
from ipu_optim.cpu._engine.stages import Stage


class Traced(NamedTuple):
    """One micro-batch. The fields after `stages` are for training."""

    plan: Any
    stages: Sequence[Stage]
    result: Any = None
    """What the optimizer function returned."""
    gradients: Sequence[tuple[Any, tf.Variable]] = ()
    update: tf.Graph | None = None


class KerasTraining(NamedTuple):
    """A model's `fit`, before anything of it is traced."""

    model: Any
    optimizer_for: Callable[[Sequence[Any]], tf.compat.v1.train.Optimizer]
    """Returns what would take the gradients of these weights, if they were the model's."""
    is_pipelined: bool = False
    micro_batches: int = 1
    method: str = "SUM"
    accumulator_dtype: Any = None
    replicas: int = 1


class Watcher(Protocol):
    def see_keras(self, training: KerasTraining) -> None: ...

    def see_layer(self, position: int, name: str, ops: Sequence[tf.Operation], adds_loss: bool) -> None:
        """Take the ops of one call in a Keras model. `position` is its place among the stage assignments."""

    def see(self, traced: Traced) -> None:
        """Called inside the micro-batch's graph, to which it may add ops."""

    def see_problems(self, problems: Sequence[Problem]) -> None:
        """Take what the compile check finds in that pipeline. The program is not refused for it."""

    def run(self, micro_batch: Callable[[], Any]) -> tf.Operation:
        """Return what stands in the program in place of the pipeline. Its float16 results are not rounded."""


_watchers: list[Watcher] = []


def current() -> Watcher | None:
    return _watchers[-1] if _watchers else None


@contextlib.contextmanager
def watched_by(watcher: Watcher) -> Iterator[None]:
    _watchers.append(watcher)
    try:
        yield
    finally:
        _watchers.pop()
