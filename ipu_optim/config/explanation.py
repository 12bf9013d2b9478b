"""What an optimizer function will do, as data for `explain` to show."""

from __future__ import annotations

import dataclasses
import itertools
from typing import Any, Iterator, NamedTuple, Optional, Tuple

import tensorflow as tf

from ipu_optim import registry, schema
from ipu_optim.config.document import lookup, normalize_key
from ipu_optim.config.loading import Loaded
from ipu_optim.config.section import Origin
from ipu_optim.factory import OptimizerFunction, spec_of
from ipu_optim.spec import rate
from ipu_optim.spec.changing import Changing
from ipu_optim.spec.groups import Group
from ipu_optim.spec.loss_scale import DynamicLossScale
from ipu_optim.spec.options import Options
from ipu_optim.spec.schedules import Schedule


class Row(NamedTuple):
    key: str
    value: Any
    origins: tuple[Origin, ...]
    stated: bool
    """Whether the config or its dialect gives the value. If so and there are no origins, it is the app's default."""
    essential: bool = False
    """Whether it is the algorithm's name or one of its own options, which matter even at their defaults."""


def rows(loaded: Loaded) -> Iterator[Row]:
    """Yield every option with its value, those of schedules and the like under dotted keys. Groups are left out."""
    spec = spec_of(loaded.function)
    own, options = {"optimizer": spec.algorithm.name, **spec.own_values}, spec.options
    common = {name: value for name, value in vars(options).items() if name not in (*own, "groups")}
    for name, value in {**own, **common}.items():
        value = value.source if isinstance(value, Changing) else value
        origins, stated = loaded.origins.get((name,), ()), (name,) in loaded.origins
        if isinstance(value, DynamicLossScale):
            inner = [found for path, found in loaded.origins.items() if path[0] == name]
            yield Row(name, value.mode, inner[0] if inner else (), True)
        if isinstance(value, schema.Settings):
            yield from _fields(loaded, name, value)
        else:
            yield Row(name, schema.plain(value), origins, stated, name in own)


def _fields(loaded: Loaded, name: str, record: Any) -> Iterator[Row]:
    changed = record.to_config()
    in_epochs = {field.name: field.metadata.get("epochs") for field in dataclasses.fields(record)}
    for key, value in {**changed, **vars(record)}.items():
        if (name, key) == ("loss_scale", "mode"):  # The row above these shows it.
            continue
        paths: list[tuple[str, ...]] = [(name, key), (name, in_epochs.get(key) or key)]
        if key in changed or (name, key) == ("moving_average", "decay"):  # From a shorthand, or from the run's length.
            paths += [(name,), ("total_steps",)] if key == "decay_steps" else [(name,)]
        found = [loaded.origins[path] for path in paths if path in loaded.origins]
        yield Row(f"{name}.{key}", schema.plain(value), found[0] if found else (), bool(found))


def order_of_step(function: OptimizerFunction) -> list[tuple[str, str]]:
    """Return the parts of the step that these options turn on, each as a verb and its object."""
    options, algorithm = spec_of(function).options, spec_of(function).algorithm
    dynamic, average = options.dynamic_scale, options.moving_average
    scale = (
        f"{'an auto' if options.auto_scale else 'a dynamic'} scale, {dynamic.initial:g} at first"
        if dynamic
        else _amount(options, "loss_scale")
    )
    scaled = options.scales_loss
    count = options.gradient_accumulation_count
    combined = "weighted mean" if options.weighted else options.reduction
    accumulated = f"the {combined} of {_counted(count, 'micro-batch', 'es')}" if count else "as the pipeline does"
    accumulated += ", as a running mean in float16" if options.gradient_dtype == "float16" else ""
    decay, grouped = _amount(options, "weight_decay"), ", except where a group says otherwise" * bool(options.groups)
    coupled = options.weight_decay and not (algorithm.decays or options.decouples)
    share = f"{decay} times the rate" if options.decay_with_rate else decay
    l2 = _amount(options, "l2_regularization")
    source = "the rate from the last stage" if options.learning_rate is None else "the scheduled rate"
    source += {"none": "", "linear": " times the replica count", "sqrt": " times the replica count's root"}[
        options.scale_learning_rate
    ]
    source += f" times {options.learning_rate_factor:g}" if options.learning_rate_factor != 1 else ""
    by_value = options.clip_value and f"each element to {options.clip_value:g}"
    parts = [
        ("scale", scaled and f"the loss by {scale}"),
        ("accumulate", accumulated),
        ("average", f"over {_counted(options.replicas, 'replica', 's') if options.replicas else 'the replicas'}"),
        ("unscale", scaled and "the gradients"),
        ("check", options.skips and "that they are finite, or skip the update"),
        ("check", options.skip_norm and f"that their norm is at most {_amount(options, 'skip_norm')}, or skip it"),
        ("clip", options.clip_norm and f"their global norm to {_amount(options, 'clip_norm')}"),
        ("clip", options.clip_value_first and by_value),
        ("clip", options.clip_tensor_norm and f"each gradient's norm to {options.clip_tensor_norm:g}"),
        ("clip", not options.clip_value_first and by_value),
        ("decay", options.l2_regularization and f"by adding {l2} times every weight to its gradient"),
        ("decay", coupled and f"by adding {decay} times each weight to its gradient"),
        ("decay", options.weight_decay and options.decouples and f"by taking a share off each weight: {share}"),
        ("update", f"with {algorithm.name}, at {source}{grouped}"),
        ("follow", average and f"the weights with their moving average, at decay {average.decay:g}"),
        ("count", "the update, and adjust the loss scale" if dynamic else "the update"),
    ]
    return [(verb, text) for verb, text in parts if isinstance(text, str)]


def _amount(options: Options, name: str) -> str:
    value = getattr(options, name)
    return f"the scheduled {name}" if isinstance(value, Changing) else f"{value or 0:g}"


def groups(function: OptimizerFunction) -> dict[str, Group]:
    """Return the groups by what `--set` calls them: their names, or else their positions."""
    return {group.name or str(number): group for number, group in enumerate(spec_of(function).options.groups)}


def group_rate_at(function: OptimizerFunction, group: Group, step: int) -> float | str:
    """Return a group's rate before any replica factor, or a word for why there is no number."""
    if step < group.start_step:
        return "frozen"
    if group.options.learning_rate is None:
        return "supplied"
    return rate.on_host(group.options, step) * (1 if group.learning_rate_scale is None else group.learning_rate_scale)


def rates_by_epoch(loaded: Loaded) -> list[tuple[str, float | str]]:
    """Return spans of epochs with their rates, if the trainer sets the rate between epochs."""
    if not loaded.trainer_only:
        return []
    rule = lookup(loaded.sections, "trainer", "newbob")
    mode = normalize_key(rule if isinstance(rule, str) else lookup(rule, "mode") or "relative")
    presets = schema.convert("trainer.newbob.preset_rates", lookup(rule, "preset_rates") or (), Tuple[float, ...])
    last = schema.convert("trainer.epochs", lookup(loaded.sections, "trainer", "epochs"), Optional[float])
    rates: list[float | str] = [*(presets or [loaded.function.learning_rate_at(0)])]
    rates += [] if mode == "constant" else [f"as Newbob ({mode}) decides"]
    spans, first = [], 1
    for value, run in itertools.groupby(rates):
        following = first + len(list(run))
        end = last if following > len(rates) else min(following - 1, last or following)
        if not last or first <= last:
            span = f"epoch {first}" if end == first else f"epochs {first} to {end:g}" if end else f"from epoch {first}"
            spans.append((span, value))
        first = following
    return spans


def _counted(count: int, noun: str, plural: str) -> str:
    return f"{count} {noun}{plural if count > 1 else ''}"


def state_bytes(function: OptimizerFunction, dtype: str, group: Group | None = None) -> dict[str, float]:
    """Return each slot's bytes per parameter, measured by building the update for one matrix of this dtype."""
    spec = spec_of(function).of(group)
    config, relevant = spec.to_config(), ("state_dtype", "master_weights", "moving_average", "weight_decay")
    kept = {key: config[key] for key in (*relevant, *spec.own_values) if key in config and key not in spec.patterns}
    probe = registry.get(spec.algorithm.name)(1.0, **kept)
    size = 512  # Large enough for an algorithm to factor its state.
    with tf.Graph().as_default():
        weight = tf.Variable(tf.zeros([size, size], dtype), name="weight")
        probe.optimizer().apply_gradients([(tf.ones_like(weight), weight)])
    slots = {name: probe.get_slot(weight, name) for name in probe.get_slot_names()}
    return {
        name: slot.shape.num_elements() * slot.dtype.size / size**2 for name, slot in slots.items() if slot is not None
    }


class Curve(NamedTuple):
    """The span of steps over which a rate is worth showing."""

    first: int
    last: int
    warmup_end: int | None
    logarithmic: bool
    """Whether the rate falls through so many orders of magnitude that a linear axis would hide most of them."""

    def sample(self, count: int) -> list[int]:
        return [self.first + round(i * (self.last - self.first) / (count - 1)) for i in range(count)]

    def landmarks(self) -> list[int]:
        return sorted(
            {max(step, self.first) for step in (*(self.last * i // 4 for i in range(5)), self.warmup_end or 0)}
        )


def curve(function: OptimizerFunction) -> Curve | None:
    """Return None if the last stage supplies the rate."""
    options = spec_of(function).options
    if options.learning_rate is None:
        return None
    first, ramp = options.first_step, int(options.ramp.steps) if options.ramp else 0
    last = max(options.total_steps or _natural_length(options), first + 1)
    warmup_end = ramp if first < ramp <= last else None
    start, end = function.learning_rate_at(warmup_end or first), function.learning_rate_at(last)
    exponential = getattr(options.learning_rate, "name", None) == "exponential"
    return Curve(first, last, warmup_end, exponential and 0 < end < start / 1000)


def _natural_length(options: Options) -> int:
    """Return a number of steps that shows the shape of a schedule whose run has no stated length."""
    ramp, schedule = options.ramp.steps if options.ramp else 0, options.learning_rate
    ends = [0.0]
    if isinstance(schedule, Schedule):
        repeats = 10 if schedule.name == "exponential" else 4 if getattr(schedule, "cycle", False) else 1
        ends.append(repeats * getattr(schedule, "decay_steps", 0))
        ends.append(1.25 * max(getattr(schedule, "boundaries", ()), default=0))
        ends.append((schedule.cooldown_start or 0) + (schedule.cooldown_steps or 0))
    if max(ends) <= 0:  # A rate with no end.
        return int(max(1000, 10 * ramp, 10 * getattr(schedule, "hold_steps", 0), 10 * getattr(schedule, "offset", 0)))
    delay = ramp if options.ramp and options.ramp.mode == "shift" else 0
    return int(min(max(max(ends) + schedule.offset + delay, ramp), 2**31))
