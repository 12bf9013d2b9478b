"""DeePMD-kit's input files."""

from __future__ import annotations

import enum
from typing import Any, Mapping

from typing_extensions import Literal

from ipu_optim.config.dialects._evidence import Fit, has_any, unread_settings
from ipu_optim.config.dialects._shared import Share, passed_total, unless_zero
from ipu_optim.config.document import lookup, normalize_key
from ipu_optim.config.section import Declaration, Request, Section, Traced, argument
from ipu_optim.schema import Count, Fraction, NonNegative, Positive, Steps

SETTINGS: Declaration = {}

_SECTIONS = ("training", "learning_rate", "optimizer")
_STEP_KEYS = ("numb_steps", "stop_batch", "num_steps", "num_step", "numb_step")
_EPOCH_KEYS = ("numb_epoch", "num_epochs", "num_epoch", "numb_epochs", "num_epoch_dict")
_WARMUP: Declaration = {"warmup_steps": (Steps, 0), "warmup_ratio": (Share, 0), "warmup_start_factor": (NonNegative, 0)}
_TRAINING: Declaration = {
    **_WARMUP,
    **dict.fromkeys(_STEP_KEYS, (Count, None)),
    **dict.fromkeys(_EPOCH_KEYS, (Any, None)),
    "opt_type": (str, "adam"),
    "gradient_max_norm": (NonNegative, 0),
    "enable_ema": (bool, False),
    "ema_decay": (Fraction, 0.999),
    "acc_freq": (Count, 1),
    "mixed_precision": (Any, None),
    "adam_beta1": (Fraction, None),
    "adam_beta2": (Fraction, None),
    "weight_decay": (NonNegative, None),
}
_RATE: Declaration = {
    **_WARMUP,
    "type": (str, "exp"),
    "start_lr": (Positive, 1e-3),
    "stop_lr": (NonNegative, 5e-8),
    "stop_lr_ratio": (NonNegative, None),
    "scale_by_worker": (Literal["linear", "sqrt", "none"], "linear"),
}
_SCHEDULES: dict[str, Declaration] = {
    "exp": {"decay_steps": (Count, 5000), "decay_rate": (Share, None), "smooth": (bool, False)},
    "cosine": {},
    "wsd": {"decay_phase_ratio": (Share, 0.1), "decay_type": (Literal["inverse_linear", "cosine", "linear"], None)},
}
_OPTIMIZER: Declaration = {"type": (str, "adam"), "adam_beta1": (Fraction, 0.9), "adam_beta2": (Fraction, 0.999)}
_MOVED = ("adam_beta1", "adam_beta2", "weight_decay")
_OF_OTHER_OPTIMIZERS = ("momentum", "muon_momentum", "lr_adjust", "lr_adjust_coeff", "muon_2d_only", "min_2d_dim")
_LEAST_AIM = 1e-10


class _Version(enum.Enum):
    """A file does not state its version, but some keys show it."""

    FIRST = "1"
    MIDDLE = "2.0 to 3.1.2"
    NEWEST = "from 3.1.3"


def recognises(data: Mapping[Any, Any]) -> Fit:
    signs = [("learning_rate", "start_lr"), ("model", "descriptor"), *(("training", key) for key in _STEP_KEYS[:2])]
    found = sum(lookup(data, *path) is not None for path in signs)
    rate = lookup(data, "learning_rate")
    if found > 1 or (found and (rate is None or has_any(rate, "stop_lr", "stop_lr_ratio", "decay_steps", "type"))):
        return Fit.SURE
    return Fit.LIKELY if found and not unread_settings(data, _SECTIONS) else Fit.NO


def translate(config: Section, request: Request) -> dict[str, Any]:
    config.declare(dict.fromkeys(_SECTIONS, (Any, None))).check_open()
    if "learning_rate_dict" in config:
        problem = "cannot be honoured: every fitting net gets the one rate. Pass groups for rates of their own."
        config.cannot_honour("learning_rate_dict", problem)
    training = config.section("training").declare(_TRAINING).check_open()
    rate = config.section("learning_rate").declare(_RATE)
    optimizer = config.section("optimizer").declare(_OPTIMIZER)
    holder, key = (training, "opt_type") if "opt_type" in training else (optimizer, "type")
    name = holder.optimizer(key, ("adam", "adamw"), request)
    # HybridMuon and AdaMuon, which the caller may be replacing, decay by default as AdamW does.
    decays = str(holder[key]).lower() in ("adamw", "hybridmuon", "adamuon") or name == "adamw"
    optimizer.declare({"weight_decay": (NonNegative, 0.001 if decays else 0)})
    optimizer.check_closed(is_replaced=normalize_key(holder[key]) not in ("adam", "adamw"))
    beta1, beta2, decay = (_of_optimizer(key, training, optimizer) for key in _MOVED)
    for key in _OF_OTHER_OPTIMIZERS:
        if key in training:
            training.cannot_honour(key, "cannot be honoured: it belongs to an optimizer that there is not here.")
    count = training.take("acc_freq")
    options: dict[str, Any] = {
        "optimizer": holder.trace(name, key),
        "beta1": beta1,
        "beta2": beta2,
        "weight_decay": decay,
        "clip_norm": unless_zero(training, "gradient_max_norm"),
        "moving_average": training.trace(training["ema_decay"], "ema_decay", "enable_ema")
        if training["enable_ema"]
        else None,
        "loss_scale": training.trace("dynamic", "mixed_precision") if training["mixed_precision"] else None,
    }
    # DeePMD's TensorFlow trainer has only plain Adam. The others use PyTorch's form, and do not scale the rate.
    on_tensorflow = name == "adam" and not decay.value and not decays and count.value == 1
    if on_tensorflow:
        options["scale_learning_rate"] = rate.take("scale_by_worker")
    elif "scale_by_worker" in rate and rate["scale_by_worker"] != "none":
        rate.warn("scale_by_worker", "is not used, as in DeePMD-kit: only its TensorFlow trainer reads it.")
    if count.value > 1:  # Only the Paddle trainer has this.
        options.update(gradient_accumulation_count=count, reduction=training.trace("sum", count))
    if name and not on_tensorflow:
        options["epsilon_after_correction"] = True
    if not request.has_rate:
        if "learning_rate" not in config:
            config.missing("learning_rate", "Add that section, with start_lr and stop_lr.")
        # `numb_steps` counts batches. The schedule is that long, but moves on only with each update.
        passed = passed_total(request)
        total = Traced(passed.value * count.value, ()) if passed else _total(training)
        options.update(_rate(rate, training, total, _version(config, rate, training)))
        options["total_steps"] = training.trace(max(total.value // count.value, 1), total, count)
    return options


def _of_optimizer(key: str, training: Section, optimizer: Section) -> Traced:
    """Older files have the optimizer's settings in `training`, and those win."""
    if key not in training:
        return optimizer.take(key)
    if key in optimizer and optimizer[key] != training[key]:
        optimizer.warn(key, f"is not used, as in DeePMD-kit: {training.name(key)} is set too.")
    return training.take(key)


def _version(config: Section, rate: Section, training: Section) -> _Version:
    if "systems" in training:
        return _Version.FIRST
    newer_keys = any(key in rate for key in (*_WARMUP, "stop_lr_ratio", "smooth")) or "optimizer" in config
    newer_keys = newer_keys or any(key in training for key in (*_EPOCH_KEYS, "adam_beta1", "adam_beta2"))
    return _Version.NEWEST if newer_keys or rate["type"].lower() != "exp" else _Version.MIDDLE


def _final_rate(rate: Section, start: Traced, version: _Version) -> Traced:
    if "stop_lr_ratio" in rate:
        if "stop_lr" in rate:
            rate.refuse("stop_lr_ratio", "stop_lr is set too; keep one of them.")
        return rate.trace(start.value * rate["stop_lr_ratio"], "stop_lr_ratio", start)
    if version is _Version.FIRST and "decay_rate" in rate:
        problem = "is followed with no floor, as in DeePMD-kit 1.1 and 2. Versions 1.2 and 1.3 aim at stop_lr instead."
        rate.warn("decay_rate", problem)
        return Traced(0.0, ())
    if "stop_lr" in rate or version is _Version.NEWEST:
        return rate.take("stop_lr")
    guess = "5e-8" if version is _Version.FIRST else "1e-8"
    cause = "its default depends on the version: 1e-8 in DeePMD-kit 2.0 to 3.1.2, and 5e-8 before and after"
    rate.cannot_honour("stop_lr", f"is not set, and {cause}. Set it, or else it would be {guess}.")
    return Traced(float(guess), ())


def _total(training: Section) -> Traced:
    keys = [key for key in _STEP_KEYS if key in training]
    if not keys:
        epochs = [training.name(key) for key in _EPOCH_KEYS if key in training]
        why = f"The length of an epoch, for {epochs[0]}, depends on the data" if epochs else "The schedule needs it"
        training.missing("numb_steps", f"{why}: set it, or pass {argument('total_steps')}.")
    for other in keys[1:]:
        if training[other] != training[keys[0]]:
            training.refuse(other, f"{keys[0]} means the same, and is {training[keys[0]]}. Keep one of them.")
    return training.take(keys[0])


def _rate(rate: Section, training: Section, total: Traced, version: _Version) -> dict[str, Any]:
    kind = rate.choice("type", _SCHEDULES)
    rate.declare(_SCHEDULES[kind]).check_closed()
    start = rate.take("start_lr")
    stop = _final_rate(rate, start, version)
    warmup, factor = _warmup(rate, training, total)
    length = rate.trace(total.value - warmup.value, total, warmup)
    if kind == "exp":
        schedule = _exponential(rate, start, stop, length, version)
    elif kind == "cosine":
        schedule = {"schedule": rate.take("type"), "decay_steps": length, "final": stop}
    else:
        steps = max(1, min(int(total.value * rate["decay_phase_ratio"]), length.value))
        shape = {"cosine": "cosine", "linear": "polynomial"}.get(rate["decay_type"], "inverse_linear")
        schedule = {
            "schedule": rate.trace(shape, "type", "decay_type"),
            "decay_steps": rate.trace(steps, "decay_phase_ratio", total),
            "final": stop,
            "offset": rate.trace(length.value - steps, "decay_phase_ratio", length),
        }
    ramp = {"steps": warmup, "initial": rate.trace(start.value * factor.value, factor, start)}
    return {
        "learning_rate": {**schedule, "initial": start},
        "warmup": ramp if warmup.value else None,
    }


def _warmup(rate: Section, training: Section, total: Traced) -> tuple[Traced, Traced]:
    """Return the warm-up's length and starting factor. Older files have them in `training`."""
    holders = {key: training if key in training else rate for key in _WARMUP}
    for key in _WARMUP:
        if key in training and key in rate and training[key] != rate[key]:
            training.refuse(key, f"{rate.name(key)} is {rate[key]}. Keep one of them.")
    steps, ratio, factor = (holders[key].take(key) for key in _WARMUP)
    if steps.value and ratio.value:
        holders["warmup_ratio"].refuse("warmup_ratio", "warmup_steps is set too; keep one of them.")
    key = "warmup_ratio" if ratio.value else "warmup_steps"
    if ratio.value:
        steps = rate.trace(int(ratio.value * total.value), ratio, total)
    if steps.value >= total.value:
        holders[key].refuse(key, f"the run has only {total.value} steps. Warm up for fewer.")
    return steps, factor


def _exponential(rate: Section, start: Traced, stop: Traced, length: Traced, version: _Version) -> dict[str, Any]:
    period, factor = rate.take("decay_steps"), rate.take("decay_rate")
    if factor.value is None:
        if stop.value > start.value:
            rate.refuse("start_lr", f"it must be at least the final rate, {stop.value:g}.")
        if period.value >= length.value:  # DeePMD then picks a period that fits into the run.
            period = rate.trace(100 if length.value // 10 > 100 else length.value // 100 + 1, period, length)
        aim = max(stop.value, _LEAST_AIM)
        if 0 < stop.value < aim and version is not _Version.NEWEST:
            aim = stop.value
            older, newer = (min(each / start.value, 1) ** (period.value / length.value) for each in (aim, _LEAST_AIM))
            cause = "is reached in DeePMD-kit up to 3.1.2, whereas later versions aim at 1e-10"
            fix = f"Say which: set {rate.name('decay_rate')} to {older:.10g} for the former, or to {newer:.10g}."
            rate.cannot_honour("stop_lr", f"{cause}. {fix}", can_be_ignored=False)
        overall = min(aim / start.value, 1)
        factor = rate.trace(overall ** (period.value / length.value), stop, start, period, length)
    return {
        "schedule": rate.trace("exponential", "type"),
        "decay_rate": factor,
        "decay_steps": period,
        "staircase": rate.trace(not rate["smooth"], "smooth"),
        "minimum": stop,
    }
