"""DeePMD-kit's input files."""

from __future__ import annotations

from typing import Any, Mapping

from typing_extensions import Literal

from ipu_optim.config.dialects._shared import Share, passed_total, unless_zero
from ipu_optim.config.document import lookup
from ipu_optim.config.section import Declaration, Request, Section, Traced, argument
from ipu_optim.schema import Count, Fraction, NonNegative, Positive, Steps

SETTINGS: Declaration = {}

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


def recognises(data: Mapping[Any, Any]) -> bool:
    signs = [("learning_rate", "start_lr"), ("model", "descriptor"), *(("training", key) for key in _STEP_KEYS[:2])]
    return any(lookup(data, *path) is not None for path in signs)


def translate(config: Section, request: Request) -> dict[str, Any]:
    config.declare(dict.fromkeys(("training", "learning_rate", "optimizer"), (Any, None))).check_open()
    training = config.section("training").declare(_TRAINING).check_open()
    rate = config.section("learning_rate").declare(_RATE)
    optimizer = config.section("optimizer").declare(_OPTIMIZER)
    holder, key = (training, "opt_type") if "opt_type" in training else (optimizer, "type")
    name = holder.optimizer(key, ("adam", "adamw"), request)
    # HybridMuon and AdaMuon, which the caller may be replacing, decay by default as AdamW does.
    decays = str(holder[key]).lower() in ("adamw", "hybridmuon", "adamuon") or name == "adamw"
    optimizer.declare({"weight_decay": (NonNegative, 0.001 if decays else 0)}).check_closed()
    if training["acc_freq"] > 1:
        training.warn("acc_freq", "is not honoured. To accumulate gradients, pass gradient_accumulation_count.")
    options: dict[str, Any] = {
        "optimizer": holder.trace(name, key),
        "beta1": optimizer.take("adam_beta1"),
        "beta2": optimizer.take("adam_beta2"),
        "weight_decay": optimizer.take("weight_decay"),
        "clip_norm": unless_zero(training, "gradient_max_norm"),
        "moving_average": training.trace(training["ema_decay"], "ema_decay", "enable_ema")
        if training["enable_ema"]
        else None,
        "loss_scale": training.trace("dynamic", "mixed_precision") if training["mixed_precision"] else None,
    }
    # DeePMD's TensorFlow trainer has only plain Adam. The others use PyTorch's form, and do not scale the rate.
    on_tensorflow = name == "adam" and not optimizer["weight_decay"] and not decays
    if on_tensorflow or "scale_by_worker" in rate:
        options["scale_learning_rate"] = rate.take("scale_by_worker")
    if name and not on_tensorflow:
        options["epsilon_after_correction"] = True
    if not request.has_rate:
        if "learning_rate" not in config:
            config.missing("learning_rate", "Add that section, with start_lr and stop_lr.")
        options.update(_rate(rate, training, passed_total(request) or _total(training)))
    return options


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


def _rate(rate: Section, training: Section, total: Traced) -> dict[str, Any]:
    kind = rate.choice("type", _SCHEDULES)
    rate.declare(_SCHEDULES[kind]).check_closed()
    start, stop = rate.take("start_lr"), rate.take("stop_lr")
    if "stop_lr_ratio" in rate:
        if "stop_lr" in rate:
            rate.refuse("stop_lr_ratio", "stop_lr is set too; keep one of them.")
        stop = rate.trace(start.value * rate["stop_lr_ratio"], "stop_lr_ratio", start)
    warmup, factor = _warmup(rate, training, total)
    length = rate.trace(total.value - warmup.value, total, warmup)
    if kind == "exp":
        schedule = _exponential(rate, start, stop, length)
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
        "total_steps": total,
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


def _exponential(rate: Section, start: Traced, stop: Traced, length: Traced) -> dict[str, Any]:
    period, factor = rate.take("decay_steps"), rate.take("decay_rate")
    if factor.value is None:
        if stop.value > start.value:
            rate.refuse("start_lr", f"it must be at least the final rate, {stop.value:g}.")
        if period.value >= length.value:  # DeePMD then picks a period that fits into the run.
            period = rate.trace(100 if length.value // 10 > 100 else length.value // 100 + 1, period, length)
        overall = min(max(stop.value, 1e-10) / start.value, 1)
        factor = rate.trace(overall ** (period.value / length.value), stop, start, period, length)
    return {
        "schedule": rate.trace("exponential", "type"),
        "decay_rate": factor,
        "decay_steps": period,
        "staircase": rate.trace(not rate["smooth"], "smooth"),
        "minimum": stop,
    }
