"""Calling an algorithm's builder, and setting up what it returns as the options ask."""

from __future__ import annotations

import contextlib
from typing import Iterator, Mapping

import tensorflow as tf
from typing_extensions import TypeAlias

from ipu_optim import _compat, schema
from ipu_optim.device.numbers import FLOAT_TYPES
from ipu_optim.errors import ConfigError, suggest
from ipu_optim.spec.specification import Spec
from ipu_optim.step import rule as rules
from ipu_optim.step.rule import UpdateRule
from ipu_optim.targets import Target

Optimizer: TypeAlias = tf.compat.v1.train.Optimizer


def build(
    spec: Spec, rate: tf.Tensor, changing: Mapping[str, tf.Tensor], target: Target, updates: tf.Variable
) -> Optimizer:
    """Return the optimizer for these values, set up for the precision that the options ask for.

    `updates` counts those that were applied.
    """
    optimizer = _call_builder(spec, rate, changing)
    if isinstance(optimizer, UpdateRule):
        _set_up_rule(optimizer, spec, target, updates)
    else:
        _set_up_stock(optimizer, spec, target)
    return optimizer


def updates_each_weight_alone(optimizer: Optimizer) -> bool:
    return type(optimizer).apply_gradients is Optimizer.apply_gradients


def slot_names(spec: Spec) -> set[str]:
    """Return the names of the algorithm's slots, without creating any state. A stock one has to be tried out."""
    with tf.Graph().as_default(), _compat.sole_variable_creator(lambda create, **kwargs: create(**kwargs)):
        optimizer = _call_builder(spec, tf.constant(1.0), dict.fromkeys(spec.changing, tf.constant(0.5)))
        if isinstance(optimizer, UpdateRule):
            return set(rules.declared_slots(optimizer))
        optimizer.apply_gradients([(tf.ones([1, 1]), tf.Variable([[0.0]]))])
        return set(optimizer.get_slot_names())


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


def _call_builder(spec: Spec, rate: tf.Tensor, changing: Mapping[str, tf.Tensor]) -> Optimizer:
    algorithm, options = spec.algorithm, spec.options
    if _decay_taken(spec) == ("weight_decay",) and options.exclude_from_weight_decay:
        problem = f"{algorithm.name} decays weights itself: give its builder this parameter too."
        schema.refuse("exclude_from_weight_decay", options.exclude_from_weight_decay, problem)
    values = {**spec.own_values, **{key: getattr(options, key) for key in algorithm.decay_options}}
    values = {key: changing.get(key, value) for key, value in values.items()}
    if options.decouples and algorithm.decays:
        values["weight_decay"] = 0.0
    optimizer = algorithm.builder(rate, **values)
    if not isinstance(optimizer, tf.compat.v1.train.Optimizer):
        raise TypeError(
            f"The builder of {algorithm.name!r} returned a {type(optimizer).__name__}. Return a "
            "tf.compat.v1.train.Optimizer or an ipu_optim.UpdateRule; a pipeline refuses Keras optimizers."
        )
    return optimizer


def _set_up_rule(rule: UpdateRule, spec: Spec, target: Target, updates: tf.Variable) -> None:
    slots, chosen = rules.declared_slots(rule), spec.options.state_dtype
    usual, named = (chosen, {}) if isinstance(chosen, str) else ("float32", chosen)
    for name in set(named) - set(slots):
        problem = f"{spec.algorithm.name} has no such slot (it has {', '.join(slots) or 'none'}).{suggest(name, slots)}"
        schema.refuse(f"state_dtype.{name}", named[name], problem)
    dtypes = {name: named.get(name) or slot.dtype or usual for name, slot in slots.items()}
    for dtype in set(dtypes.values()) - set(FLOAT_TYPES) if target.is_ipu else ():
        schema.refuse("state_dtype", dtype, "an IPU has no such type. Use float16 or float32.")
    rules.set_up(rule, dtypes, target.outlined if spec.options.outline_updates else None, updates)


def _set_up_stock(optimizer: Optimizer, spec: Spec, target: Target) -> None:
    name, options = spec.algorithm.name, spec.options
    fix = "Write it as an ipu_optim.UpdateRule, or remove this option."
    # Its kernels work on variables in place, and compiled code cannot create float32 ones for the moment.
    if set(tf.nest.flatten(options.state_dtype)) - {"float32"}:
        problem = f"{name} computes in the dtype of its state, and 16 bits are too few for that. {fix}"
        schema.refuse("state_dtype", options.state_dtype, problem)
    if options.outline_updates:
        if not updates_each_weight_alone(optimizer):
            problem = f"{name} overrides apply_gradients, so it has no update per weight. {fix}"
            schema.refuse("outline_updates", True, problem)
        _compat.wrap_weight_update(optimizer, lambda apply: _outlined(apply, target))
    if type(optimizer).compute_gradients.__qualname__.split(".")[0] not in ("Optimizer", "IpuOptimizer"):
        raise ConfigError(
            f"{name} overrides compute_gradients, which the step never calls. Move its work to apply_gradients, or "
            "use the options clip_norm, clip_tensor_norm and clip_value.",
            key="optimizer",
        )


def _outlined(apply: _compat.WeightUpdate, target: Target) -> _compat.WeightUpdate:
    def apply_outlined(grad: tf.Tensor, handle: tf.Variable) -> tf.Operation:
        def update(gradient: tf.Tensor) -> tf.Tensor:
            with tf.control_dependencies([apply(gradient, handle)]):
                return tf.identity(True)

        return tf.group(target.outlined(update)(grad))

    return apply_outlined
