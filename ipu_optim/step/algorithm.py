"""A registered optimizer with the values of its own options."""

from __future__ import annotations

import warnings
from typing import Any, Callable, Mapping, NamedTuple

import tensorflow as tf
from typing_extensions import TypeAlias

from ipu_optim import _compat, schema
from ipu_optim.errors import ConfigWarning, suggest
from ipu_optim.spec.options import Options
from ipu_optim.step.rule import UpdateRule
from ipu_optim.target import building_for_sdk, outlined

Optimizer: TypeAlias = tf.compat.v1.train.Optimizer

DECAY_OPTIONS = ("weight_decay", "exclude_from_weight_decay")
"""A builder that has these parameters is given the common options, and decays the weights itself."""


class Algorithm(NamedTuple):
    name: str
    builder: Callable[..., Optimizer]
    options: tuple[schema.Option, ...]
    values: Mapping[str, Any]
    decay_options: tuple[str, ...]

    @property
    def decays(self) -> bool:
        return "weight_decay" in self.decay_options

    def build(self, rate: tf.Tensor, options: Options) -> Optimizer:
        """Return the optimizer for this rate, set up for the precision that the options ask for."""
        if self.decays and options.exclude_from_weight_decay and len(self.decay_options) == 1:
            problem = f"{self.name} decays weights itself: give its builder this parameter too."
            schema.refuse("exclude_from_weight_decay", options.exclude_from_weight_decay, problem)
        optimizer = self.builder(rate, **self.values, **{key: getattr(options, key) for key in self.decay_options})
        if not isinstance(optimizer, tf.compat.v1.train.Optimizer):
            raise TypeError(
                f"The builder of {self.name!r} returned a {type(optimizer).__name__}. Return a "
                "tf.compat.v1.train.Optimizer or an ipu_optim.UpdateRule; a pipeline refuses Keras optimizers."
            )
        if isinstance(optimizer, UpdateRule):
            self._set_up_rule(optimizer, options)
        else:
            self._set_up_stock(optimizer, options)
        return optimizer

    def _set_up_rule(self, rule: UpdateRule, options: Options) -> None:
        dtypes = options.state_dtype
        for slot, dtype in (dict.fromkeys(rule._dtypes, dtypes) if isinstance(dtypes, str) else dtypes).items():
            if slot not in rule._dtypes:
                known = ", ".join(rule._dtypes) or "none"
                problem = f"{self.name} has no such slot (it has {known}).{suggest(slot, rule._dtypes)}"
                schema.refuse(f"state_dtype.{slot}", dtype, problem)
            if dtype == "bfloat16" and building_for_sdk():
                schema.refuse("state_dtype", dtype, "an IPU has no such type. Use float16 or float32.")
            rule._dtypes[slot] = tf.as_dtype(dtype)
        rule._outline = options.outline_updates

    def _set_up_stock(self, optimizer: Optimizer, options: Options) -> None:
        fix = "Write it as an ipu_optim.UpdateRule, or remove this option."
        # Its kernels work on variables in place, and compiled code cannot create float32 ones for the moment.
        if set(tf.nest.flatten(options.state_dtype)) - {"float32"}:
            problem = f"{self.name} computes in the dtype of its state, and 16 bits are too few for that. {fix}"
            schema.refuse("state_dtype", options.state_dtype, problem)
        if options.outline_updates:
            if type(optimizer).apply_gradients is not Optimizer.apply_gradients:
                problem = f"{self.name} overrides apply_gradients, so it has no update per weight. {fix}"
                schema.refuse("outline_updates", True, problem)
            _compat.wrap_weight_update(optimizer, _outline_method)
        if type(optimizer).compute_gradients.__qualname__.split(".")[0] not in ("Optimizer", "IpuOptimizer"):
            message = f"The compute_gradients of {self.name!r} is never called. Move its work to apply_gradients."
            warnings.warn(message, ConfigWarning, stacklevel=2)


def _outline_method(apply: Callable[[tf.Tensor, tf.Variable], Any]) -> Callable[[tf.Tensor, tf.Variable], Any]:
    def apply_outlined(grad: tf.Tensor, handle: tf.Variable) -> tf.Operation:
        def update(gradient: tf.Tensor) -> tf.Tensor:
            with tf.control_dependencies([apply(gradient, handle)]):
                return tf.identity(True)

        return tf.group(outlined(update)(grad))

    return apply_outlined
