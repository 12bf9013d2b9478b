"""What a pipeline will cost an IPU, from the program as the fallback traces it."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any, Callable, Sequence

import tensorflow as tf

from ipu_optim import schema
from ipu_optim.cpu import hooks
from ipu_optim.device.memory import IPU_BYTES
from ipu_optim.errors import ConfigError
from ipu_optim.planning import estimate, inventory, scales
from ipu_optim.planning.results import Plan
from ipu_optim.stopping import Stop, run_until_stopped

__all__ = ["Plan", "plan"]


def plan(
    program: Callable[[], Any], *, loss_scale: bool = False, micro_batches: int = 4, ipu_memory: int = IPU_BYTES
) -> Plan:
    """Run a program up to its first pipeline, stop it there, and return what that pipeline will cost.

    Args:
        program: A function that calls `pipeline()`, or runs a pipelined Keras model. No weight is updated.
        loss_scale: Also find the loss scales that suit float16. The program then goes on until it first runs the
            pipeline, which computes the gradients of `micro_batches` micro-batches in float32.
        ipu_memory: The bytes of one IPU.
    """
    for name, value in (("micro_batches", micro_batches), ("ipu_memory", ipu_memory)):
        if not value >= 1:
            schema.refuse(name, value, "give at least 1.")
    planner = _Planner(micro_batches if loss_scale else 0, ipu_memory)
    run_until_stopped(program, planner, lambda: planner.is_done, "plan")
    return planner.finished()


class _Planner:
    def __init__(self, micro_batches: int, ipu_memory: int) -> None:
        self._micro_batches, self._ipu_memory = micro_batches, ipu_memory
        self._layers: list[inventory.Layer] = []
        self._plan: Plan | None = None
        self._gauge: scales.Gauge | None = None
        self._just_planned = self._just_measured = self._has_measured = self.is_done = False

    def see_layer(self, position: int, name: str, ops: Sequence[tf.Operation], adds_loss: bool) -> None:
        self._layers.append(inventory.Layer(position, name, ops, adds_loss))

    def see_keras(self, training: hooks.KerasTraining) -> None:
        """Its pipeline follows."""

    def see(self, traced: hooks.Traced) -> None:
        layers, self._layers = sorted(self._layers, key=lambda layer: layer.position), []
        self._just_measured = bool(self._micro_batches and traced.result)
        self._just_planned = self._plan is None and (self._just_measured or not self._micro_batches)
        if self._just_planned:
            self._plan = estimate.plan_of(traced, layers, self._ipu_memory)
        if self._just_measured:  # A tf.function that makes variables is traced twice.
            self._gauge = self._gauge or scales.Gauge()
            self._gauge.attach(traced)

    def see_problems(self, problems: Sequence[hooks.Problem]) -> None:
        if self._plan and self._just_planned:
            found = [f"An IPU {'would' if error else 'may'} refuse this. {message}" for error, message in problems]
            self._plan = dataclasses.replace(self._plan, problems=[*found, *self._plan.problems])
        if not self._micro_batches:
            raise Stop

    def run(self, micro_batch: Callable[[], Any]) -> tf.Operation:
        def step(done: tf.Tensor) -> list[tf.Tensor]:
            with tf.control_dependencies(tf.nest.flatten(micro_batch())):
                return [done + 1]

        done = tf.while_loop(lambda done: done < self._micro_batches, step, [0], parallel_iterations=1)
        return hooks.run_on_host(functools.partial(self._stop, self._just_measured), tf.nest.flatten(done)[0]).op

    def _stop(self, has_measured: bool, _: Any) -> None:
        self._has_measured, self.is_done = has_measured or self._has_measured, True
        raise RuntimeError("ipu_optim.plan stops the program here, after the first run of a pipeline.")

    def finished(self) -> Plan:
        if self.is_done and not self._has_measured:
            raise ConfigError(_NOT_TRAINING)
        if self._plan is None:
            raise ConfigError(_NO_PIPELINE)
        if self._gauge is None:
            return self._plan
        if not self.is_done:
            raise ConfigError("The program built a pipeline, but ended without running it. Leave the loss scale out.")
        return dataclasses.replace(self._plan, loss_scale=self._gauge.window(self._micro_batches))


_NO_PIPELINE = "The program ended without a pipeline. It must call pipeline(), or run a Keras model with stages."
_NOT_TRAINING = "A loss scale can only be planned if the first pipeline that the program runs trains a model."
