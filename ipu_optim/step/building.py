"""Calling an algorithm's builder."""

from __future__ import annotations

import contextlib
from typing import Iterator, Mapping

import tensorflow as tf
from typing_extensions import TypeAlias

from ipu_optim import schema
from ipu_optim.errors import ConfigError
from ipu_optim.spec.specification import Spec
from ipu_optim.step.rule import UpdateRule

Optimizer: TypeAlias = tf.compat.v1.train.Optimizer


def updates_each_weight_alone(optimizer: Optimizer) -> bool:
    return type(optimizer).apply_gradients is Optimizer.apply_gradients


def is_rule(optimizer: Optimizer) -> bool:
    """Whether its formula is all there is to it. A subclass may add work in `apply_gradients`."""
    return isinstance(optimizer, UpdateRule) and updates_each_weight_alone(optimizer)


@contextlib.contextmanager
def needing_numbers(spec: Spec) -> Iterator[None]:
    """Explain why an algorithm fails that was written for a number, and is given a tensor."""
    try:
        yield
    except tf.errors.OperatorNotAllowedInGraphError as error:
        given = [value for name, value in spec.changing.items() if name in {*spec.own_values, *_decay_taken(spec)}]
        if not given:
            raise
        raise ConfigError(
            f"{given[0].key} changes over the run, so {spec.algorithm.name} is given a tensor, and tests it as a "
            "number. Test tf.is_tensor() first, or use tf.where in place of if.",
            key=given[0].key,
        ) from error


def _decay_taken(spec: Spec) -> tuple[str, ...]:
    """Name the options of decay that the builder sees to."""
    return () if spec.options.decouples else spec.algorithm.decay_options


def build(spec: Spec, rate: tf.Tensor, scheduled: Mapping[str, tf.Tensor]) -> Optimizer:
    """`scheduled` has the present values of the options that change over the run."""
    algorithm, options = spec.algorithm, spec.options
    if _decay_taken(spec) == ("weight_decay",) and options.exclude_from_weight_decay:
        problem = f"{algorithm.name} decays weights itself: give its builder this parameter too."
        schema.refuse("exclude_from_weight_decay", options.exclude_from_weight_decay, problem)
    values = {**spec.own_values, **{key: getattr(options, key) for key in algorithm.decay_options}}
    values = {key: scheduled.get(key, value) for key, value in values.items()}
    if options.decouples and algorithm.decays:
        values["weight_decay"] = 0.0
    optimizer = algorithm.builder(rate, **values)
    if not isinstance(optimizer, tf.compat.v1.train.Optimizer):
        raise TypeError(
            f"The builder of {algorithm.name!r} returned a {type(optimizer).__name__}. Return a "
            "tf.compat.v1.train.Optimizer or an ipu_optim.UpdateRule; a pipeline refuses Keras optimizers."
        )
    return optimizer
