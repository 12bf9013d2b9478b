"""The learning rate of a step, on the device and on the host."""

from __future__ import annotations

from typing import Any, Callable

import numpy as np
import tensorflow as tf

from ipu_optim.spec import changing
from ipu_optim.spec.options import Options
from ipu_optim.spec.schedules import DEVICE, HOST, Schedule
from ipu_optim.spec.schedules.arithmetic import Arithmetic, Number


def on_device(options: Options, step: tf.Tensor) -> tf.Tensor:
    """Return the scheduled rate at an integer `step`, as a float32 tensor."""
    source = options.learning_rate
    if callable(source) and not options.ramp:  # The step has no need to pass through float32.
        return _call(source, step)

    def unscheduled(x: tf.Tensor) -> Any:
        return _call(source, tf.cast(x, step.dtype)) if callable(source) else source

    return _rate(options, DEVICE, step, unscheduled)


def on_host(options: Options, step: int) -> float:
    source = options.learning_rate
    if source is None:
        raise ValueError("The last stage supplies the rate, so only metrics['learning_rate'] knows it.")
    if not step >= 0:
        raise ValueError(f"Steps count from 0; got {step!r}.")

    def unscheduled(x: Number) -> float:
        if callable(source):
            return _evaluate(lambda: _call(source, tf.constant(int(x))))
        return _evaluate(lambda: source) if isinstance(source, tf.Variable) else source

    with np.errstate(all="ignore"):  # The branch that `where` drops may overflow.
        return float(_rate(options, HOST, step, unscheduled)) * options.learning_rate_factor


def _rate(options: Options, xp: Arithmetic, step: Any, unscheduled: Callable[[Number], Any]) -> Number:
    def schedule(x: Number) -> Number:
        source = options.learning_rate
        return source.rate(xp, x) if isinstance(source, Schedule) else xp.number(unscheduled(x))

    ramp = options.ramp
    return ramp.rate(xp, xp.number(step), schedule) if ramp else schedule(xp.number(step))


def _call(function: Callable[[tf.Tensor], Any], step: tf.Tensor) -> tf.Tensor:
    return changing.call(function, step, "learning_rate")


def _evaluate(build: Callable[[], Any]) -> float:
    if tf.executing_eagerly():
        return float(build().numpy())
    session = tf.compat.v1.get_default_session()
    if session:
        return float(session.run(build()))
    try:
        with tf.Graph().as_default(), tf.compat.v1.Session() as session:
            return float(session.run(build()))
    except ValueError as error:
        raise ValueError("This rate reads a variable: ask for it inside `with session.as_default():`.") from error
