"""The options that every factory has."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import Any, Mapping, Optional, Tuple

import tensorflow as tf
from typing_extensions import Literal

from ipu_optim import _compat, schema
from ipu_optim.errors import ConfigError
from ipu_optim.schema import Count, NonNegative, Patterns, Positive, Steps, option, refuse
from ipu_optim.spec import changing, schedules
from ipu_optim.spec.loss_scale import AutoLossScale, DynamicLossScale, parse_loss_scale
from ipu_optim.spec.moving_average import parse_moving_average

Output = Optional[Literal["loss", "learning_rate", "global_step", "weight"]]
StateDType = Literal["float32", "float16", "bfloat16"]


def _learning_rate(key: str, value: Any) -> Any:
    instead_of_a_tensor = (
        "Pass it in the pipeline's inputs, return it from the last stage, and set outputs=('learning_rate', 'loss'). "
        "With no pipeline, set that and call optimizer(learning_rate=tensor)."
    )
    value = changing.source_of(key, value, instead_of_a_tensor)
    return value if value is None or changing.changes(value) else schema.convert(key, value, NonNegative)


def _groups(key: str, value: Any) -> tuple[Any, ...]:
    """Only the outline is checked here. `Spec.parse` makes a `Group` of each mapping."""
    if value is not None and not (isinstance(value, (list, tuple)) and all(isinstance(g, Mapping) for g in value)):
        refuse(key, value, "give a list of mappings, as in [{name: head, match: dense, learning_rate_scale: 10}].")
    return tuple(value or ())


def _outputs(key: str, value: Any) -> tuple[Any, ...]:
    items = schema.convert(key, [value] if isinstance(value, str) else value, Tuple[Any, ...])
    names = [schema.convert(key, item, Output) for item in items]
    named = [name for name in names if name]
    if "loss" not in named or len(set(named)) != len(named):
        refuse(key, value, "name 'loss' once, and any other output at most once.")
    while names[-1] is None:
        names.pop()
    return tuple(names)


def _state_dtype(key: str, value: Any) -> Any:
    if isinstance(value, Mapping):
        return {str(slot): parse_dtype(f"{key}.{slot}", dtype) for slot, dtype in value.items()}
    return parse_dtype(key, value)


def parse_dtype(key: str, value: Any) -> str:
    return schema.convert(key, value.name if isinstance(value, tf.DType) else value, StateDType)


def _gradient_dtype(key: str, value: Any) -> str:
    return schema.convert(key, value.name if isinstance(value, tf.DType) else value, Literal["float32", "float16"])


def _var_list(key: str, value: Any) -> Any:
    if value is None or callable(value):
        return value
    items = list(value) if isinstance(value, (list, tuple)) else [value]
    if not items or not all(isinstance(item, str) or _compat.is_variable(item) for item in items):
        refuse(key, value, "give at least one variable or regular expression, or a function that returns them.")
    schema.convert(key, [item for item in items if isinstance(item, str)], Patterns)
    return tuple(map(_compat.unwrap, items))


def _global_step(key: str, value: Any) -> Any:
    if value is not None and not (_compat.is_variable(value) and value.shape == ()):
        refuse(key, value, "give a scalar variable.")
    return _compat.unwrap(value)


@dataclass(frozen=True, eq=False)
class Options(schema.Settings):
    learning_rate: Any = option(
        None,
        "A number, a variable, a function of the step, or a schedule. Left out if the last stage supplies it.",
        parser=_learning_rate,
        accepts="float | tf.Variable | tf.Tensor | Callable[[tf.Tensor], Any] | Mapping[str, Any] | None",
    )
    warmup_steps: Steps = option(0, "A linear ramp from 0, after which the schedule starts at its step 0.")
    warmup: Any = option(None, "The options of any other ramp.", accepts="Mapping[str, Any] | None")
    first_step: Steps = option(0, "The step at which the first update reads the schedule.")
    total_steps: Optional[Count] = option(None, "The run's length, where a schedule without decay_steps ends.")
    num_examples: Optional[Count] = option(None, "Examples per epoch, for lengths in epochs.")
    batch_size: Optional[Count] = option(None, "Examples per update over all replicas, for lengths in epochs.")
    outputs: Any = option(
        ("loss",),
        "What the last stage returns, by position: loss, learning_rate, global_step, weight, or None to ignore.",
        parser=_outputs,
        accepts="_Output | Sequence[_Output | None]",
    )
    loss_scale: Any = option(
        None,
        "A number, a variable, a function of the step or a schedule; or dynamic, auto, or the options of either. "
        "Unset, it is 1, or auto under Keras's mixed_float16.",
        parser=parse_loss_scale,
        accepts=f"{changing.ACCEPTS} | Literal['dynamic', 'auto'] | None",
    )
    skip_nonfinite: Optional[bool] = option(
        None, "Skip an update whose gradients or rate are not finite. On with a dynamic or auto scale, else off."
    )
    skip_norm: Any = changing.option(
        None, "Skip an update if the norm of all true gradients together is above this.", Optional[Positive]
    )
    stall_after: Count = option(50, "Report each time that this many more updates in a row were skipped.")
    gradient_accumulation_count: Optional[Count] = option(
        None, "Micro-batches per update and replica. Unset, the pipeline's."
    )
    reduction: Literal["mean", "sum"] = option("mean", "Whether those micro-batches are averaged or summed.")
    gradient_dtype: Any = option(
        "float32",
        "The dtype in which gradients are accumulated and exchanged. float16 keeps a running mean.",
        parser=_gradient_dtype,
        accepts="Literal['float32', 'float16'] | tf.DType",
    )
    replicas: Optional[Count] = option(None, "The total number of replicas, to be checked against the device.")
    scale_learning_rate: Literal["none", "linear", "sqrt"] = option(
        "none", "Multiply the rate by the number of replicas, or by its root."
    )
    learning_rate_factor: Positive = option(1.0, "Multiply the rate by this, also one that the last stage supplies.")
    clip_norm: Any = changing.option(None, "The largest norm of all true gradients together.", Optional[Positive])
    clip_tensor_norm: Optional[Positive] = option(None, "The largest norm of each true gradient.")
    clip_value: Optional[Positive] = option(None, "The largest magnitude of each element of a true gradient.")
    clip_value_first: bool = option(False, "Apply clip_value before clip_tensor_norm, as Keras 2.6 does.")
    weight_decay: Any = changing.option(
        0.0, "Decoupled in adamw and lamb, L2 on the true gradient in adam and sgd.", NonNegative
    )
    exclude_from_weight_decay: Patterns = option((), "Regular expressions, searched in variable names.")
    decoupled_decay: bool = option(False, "Decay by w -= rate * weight_decay * w, whatever the algorithm would do.")
    decay_with_rate: bool = option(True, "If false, decay by w -= weight_decay * w, whatever the rate and algorithm.")
    l2_regularization: Any = changing.option(
        0.0, "Add this times each weight to its true gradient, besides any weight_decay.", NonNegative
    )
    master_weights: Optional[bool] = option(
        None, "Keep a float32 copy of 16-bit weights. On, unless the IPU is configured to round stochastically."
    )
    state_dtype: Any = option(
        "float32",
        "How the optimizer's state is stored: a dtype, or one per slot name.",
        parser=_state_dtype,
        accepts="_DType | Mapping[str, _DType]",
    )
    outline_updates: bool = option(False, "On an IPU, share the update's code among weights of one shape.")
    moving_average: Any = option(
        None,
        "The decay of a moving average of the weights, or its options.",
        parser=parse_moving_average,
        accepts="float | Mapping[str, Any] | None",
    )
    var_list: Any = option(
        None,
        "What trains: variables, regular expressions on names, or a function that returns variables.",
        parser=_var_list,
        accepts="_Weights | Callable[[], _Weights] | None",
    )
    groups: Any = option(
        (),
        "Sets of weights with options of their own: match, and any of name, learning_rate, learning_rate_scale, "
        "weight_decay, start_step, optimizer and its options.",
        parser=_groups,
        accepts="Sequence[Mapping[str, Any]] | None",
    )
    global_step: Any = option(
        None, "A variable to advance with each applied update.", parser=_global_step, accepts="tf.Variable | None"
    )

    @classmethod
    def resolve(cls, values: Mapping[str, Any]) -> Options:
        """Build the options from values that were checked one by one, and check them together."""
        options = cls(**values)
        length = options.length
        options = cls(**changing.resolved(values, length))
        if options.warmup is not None:
            if options.warmup_steps:
                refuse("warmup_steps", options.warmup_steps, "warmup is set too; keep one of them.")
            options = dataclasses.replace(options, warmup=schedules.parse_warmup(options.warmup, length))
        if isinstance(options.learning_rate, Mapping):
            schedule = schedules.parse_schedule(options.learning_rate, length, options.ramp)
            options = dataclasses.replace(options, learning_rate=schedule)
        options._check()
        return options

    @property
    def length(self) -> schedules.RunLength:
        return schedules.RunLength(self.total_steps, self.num_examples, self.batch_size)

    @property
    def ramp(self) -> schedules.Warmup | None:
        return self.warmup or (schedules.Warmup(self.warmup_steps) if self.warmup_steps else None)

    @property
    def rate_is_foreign(self) -> bool:
        """Whether the rate comes from the user's code, and so was not checked with the options."""
        return not isinstance(self.learning_rate, (float, schedules.Schedule))

    @property
    def scales_loss(self) -> bool:
        return self.loss_scale not in (None, 1)

    @property
    def dynamic_scale(self) -> DynamicLossScale | None:
        """A scale that changes during the run, which an auto scale does too."""
        return self.loss_scale if isinstance(self.loss_scale, DynamicLossScale) else None

    @property
    def auto_scale(self) -> AutoLossScale | None:
        return self.loss_scale if isinstance(self.loss_scale, AutoLossScale) else None

    @property
    def accumulation_method(self) -> str:
        """The name of the reduction that suits `gradient_dtype`. A sum would overflow float16."""
        return "RUNNING_MEAN" if self.gradient_dtype == "float16" else "SUM"

    @property
    def skips(self) -> bool:
        return bool(self.dynamic_scale if self.skip_nonfinite is None else self.skip_nonfinite)

    @property
    def measures_norm(self) -> bool:
        return bool(self.skips or self.clip_norm or self.skip_norm)

    @property
    def decouples(self) -> bool:
        """Whether the step takes the decay off the weights, in place of the algorithm's own way."""
        return self.decoupled_decay or not self.decay_with_rate

    @property
    def weighted(self) -> bool:
        return "weight" in self.outputs

    def _check(self) -> None:
        if "learning_rate" in self.outputs:
            for key in ("learning_rate", "warmup_steps", "warmup", "first_step"):
                if key in self.to_config():
                    problem = "outputs says that the last stage supplies the rate. Remove one of the two."
                    refuse(key, schema.plain(getattr(self, key)), problem)
        elif self.learning_rate is None:
            raise ConfigError(
                "learning_rate is missing: set it, or return the rate from the last stage and say where, "
                "as in outputs=('learning_rate', 'loss').",
                key="learning_rate",
            )
        if self.dynamic_scale and not self.auto_scale and self.skip_nonfinite is False:
            refuse("skip_nonfinite", False, "a dynamic loss scale overflows by design. Remove it, or fix the scale.")
        if self.clip_value_first and not (self.clip_value and self.clip_tensor_norm):
            refuse("clip_value_first", True, "it orders clip_value and clip_tensor_norm. Set both, or remove it.")
        if self.weighted and self.reduction == "sum":
            refuse("reduction", "sum", "a 'weight' output asks for a weighted mean. Remove one of the two.")
