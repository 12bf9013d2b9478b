"""Graphcore's BERT: flat JSON, for pretraining, SQuAD and GLUE."""

from __future__ import annotations

import math
from typing import Any, Dict, List, Mapping, Tuple

from typing_extensions import Literal

from ipu_optim.config.dialects._evidence import Fit, by_common_keys, has_any, is_flat_app
from ipu_optim.config.dialects._shared import apps_patterns, passed_total
from ipu_optim.config.document import lookup, normalize_key
from ipu_optim.config.section import Declaration, Request, Section, Traced, argument
from ipu_optim.schema import REQUIRED, Count, Fraction, NonNegative, Positive, Steps

SETTINGS: Declaration = {
    "task": (str, "pretraining"),
    "optimizer": (str, "momentum"),
    "momentum": (Fraction, 0.984375),
    "beta1": (Fraction, 0.9),
    "beta2": (Fraction, 0.999),
    "epsilon": (Positive, 1e-4),
    "weight_decay_rate": (NonNegative, 0),
    **dict.fromkeys(("use_debiasing", "use_nvlamb", "use_mpclip", "use_qkv_split", "groupbert"), (bool, False)),
    "loss_scaling": (Positive, 1),
    "loss_scaling_by_step": (Dict[Any, Any], None),
    "reduction_type": (Literal["mean", "sum"], "mean"),
    "replicas": (Count, 1),
    "micro_batch_size": (Count, REQUIRED),
    "global_batch_size": (Count, None),
    "gradient_accumulation_count": (Count, REQUIRED),
    "pipeline_stages": (List[Any], REQUIRED),
    "device_iterations": (Count, 1),
    "num_train_steps": (Steps, 0),
    "epochs": (NonNegative, 0),
    "lr_schedule": (str, None),
    "base_learning_rate": (NonNegative, 2e-5),
    "warmup": (NonNegative, 0.1),
    "lr_power": (Any, 1.0),
    "decay_steps": (Count, REQUIRED),
    "decay_rate": (NonNegative, REQUIRED),
    "lr_schedule_by_step": (Dict[Any, Any], REQUIRED),
}
_OPTIMIZERS = {"sgd": "sgd", "momentum": "sgdm", "adam": "adam", "adamw": "adamw", "mpadamw": "adamw", "lamb": "lamb"}
_SCHEDULES = ("polynomial_decay", "cosine_decay", "natural_exponential", "custom")
_FLOOR = 1e-7
_OWN_KEYS = ("use_nvlamb", "use_debiasing", "use_mpclip", "groupbert", "loss_scaling_by_step", "lr_schedule_by_step")


def recognises(data: Mapping[Any, Any]) -> Fit:
    if not is_flat_app(data, "base_learning_rate", "num_train_steps", "reduction_type", "pipeline_stages", "lr_power"):
        return Fit.NO
    schedule, stages = normalize_key(lookup(data, "lr_schedule")), lookup(data, "pipeline_stages")
    names_layers = isinstance(stages, list) and any(isinstance(stage, list) and "hid" in stage for stage in stages)
    if has_any(data, *_OWN_KEYS) or names_layers:
        return Fit.SURE
    if schedule in _SCHEDULES and has_any(data, "base_learning_rate") and has_any(data, "reduction_type", "lr_power"):
        return Fit.SURE
    return by_common_keys(data, SETTINGS, names_optimizer=schedule in _SCHEDULES)


def translate(config: Section, request: Request) -> dict[str, Any]:
    config.declare(SETTINGS).check_open()
    if "lr_schedule" not in config and not request.has_rate:
        absent = ["lr_schedule"] if "optimizer" in config or request.optimizer else ["optimizer", "lr_schedule"]
        config.lacks(
            absent, f"Is this a file for inference? To train, set lr_schedule to one of {', '.join(_SCHEDULES)}."
        )
    name, count = config.optimizer("optimizer", _OPTIMIZERS, request), _accumulation_count(config)
    scale, first_scale = _loss_scale(config, name)
    return {
        "optimizer": config.trace(_OPTIMIZERS.get(name or ""), "optimizer"),
        **_algorithm(config, request, name, count, first_scale),
        **({} if request.has_rate else _rate(config, request, count)),
        "loss_scale": scale,
        "gradient_accumulation_count": count,
        "reduction": config.take("reduction_type"),
        "replicas": config.take("replicas"),
    }


def _pretrains(config: Section) -> bool:
    return bool(config["task"].lower() == "pretraining")


def _accumulation_count(config: Section) -> Traced:
    if "global_batch_size" not in config or not _pretrains(config):
        return config.take("gradient_accumulation_count")
    depth = 2 * max(len(config["pipeline_stages"]), 1)
    wanted = config["global_batch_size"] // (config["replicas"] * config["micro_batch_size"])
    count = depth * (wanted // depth + 1)  # The app moves on to the next multiple even from an exact one.
    if "gradient_accumulation_count" in config and config["gradient_accumulation_count"] != count:
        config.refuse("gradient_accumulation_count", f"global_batch_size makes it {count}. Keep one of them.")
    return config.trace(count, "global_batch_size", "replicas", "micro_batch_size")


def _loss_scale(config: Section, name: str | None) -> tuple[Any, Traced]:
    """Return the scale, and its first value."""
    key, fixed = "loss_scaling_by_step", config.take("loss_scaling")
    if not config[key]:
        return fixed, fixed
    if not _pretrains(config):
        config.warn(key, "is not used, as in the app: only pretraining reads it.")
        return fixed, fixed
    starts, scales = _by_step(config, key, Positive, "scale")
    first = config.trace(scales[0], key)
    if len(set(scales)) == 1:
        return first, first
    if name in ("momentum", "adam", "mpadamw"):
        cause = f"the app's {name} keeps scaled gradients in its state, which each change of the scale distorts"
        config.cannot_honour(key, f"cannot be honoured: {cause}.")
        return fixed, fixed
    steps = {"schedule": "stepwise", "boundaries": [start - 1 for start in starts[1:]], "values": scales}
    return config.trace({**steps, "interval": config["device_iterations"]}, key), first


def _algorithm(config: Section, request: Request, name: str | None, count: Traced, scale: Traced) -> dict[str, Any]:
    """With `sum`, the app's gradient is ours times the replica count, which these options make up for."""
    replicas, summed = config["replicas"], config["reduction_type"] == "sum"
    factor = config.trace(replicas, "reduction_type", "replicas") if summed else Traced(1, ())
    if name in ("sgd", "momentum", "adam") and config["weight_decay_rate"]:
        config.warn("weight_decay_rate", f"is not used, as in the app: its {name} has no weight decay.")
    if name in ("sgd", "momentum"):
        return {
            "momentum": config.take("momentum") if name == "momentum" else None,
            "scale_learning_rate": config.trace("linear", factor) if factor.value > 1 else None,
        }
    options = {
        "beta1": config.take("beta1"),
        "beta2": config.take("beta2"),
        "epsilon": config.trace(config["epsilon"] / factor.value, "epsilon", factor),
    }
    if name == "adam":
        # Adam gets scaled gradients. The app divides the rate to undo that, though only epsilon's share depends on it.
        size = scale if summed else config.trace(scale.value * count.value, scale, count)
        options["epsilon"] = config.trace(config["epsilon"] / size.value, "epsilon", size)
        if request.optimizer in (None, name) and not request.replaces_rate:
            options["learning_rate_factor"] = config.trace(factor.value / size.value, size, factor)
        return options
    limits = []
    if name in ("adamw", "mpadamw") or (name == "lamb" and config["use_mpclip"]):
        limits.append(config.trace(replicas / factor.value, "replicas", factor))
    if name == "lamb" and config["use_nvlamb"]:
        limits.append(config.trace(1 / factor.value, "use_nvlamb", factor))
    return {
        **options,
        "weight_decay": config.take("weight_decay_rate"),
        "clip_norm": limits[-1] if limits else None,
        **(_lamb(config) if name == "lamb" else _adamw(config, request)),
    }


def _adamw(config: Section, request: Request) -> dict[str, Any]:
    if config["use_debiasing"] and "bias_correction" not in request.options:
        cause = "the app's AdamW corrects its first update as if it were the second, and corrects its decay too"
        fix = "For the usual correction, pass bias_correction=True (--set bias_correction=true)."
        config.cannot_honour("use_debiasing", f"cannot be honoured: {cause}. {fix}")
    excluded = apps_patterns(["GroupNorm", "Group_Norm", "LayerNorm", "Layer_Norm", "bias"])
    return {"bias_correction": False, "exclude_from_weight_decay": excluded}


def _lamb(config: Section) -> dict[str, Any]:
    excluded = ["bias", "beta", "gamma"] if config["groupbert"] else ["bias", "beta"]
    return {
        "bias_correction": config.take("use_debiasing"),
        "exclude_from_weight_decay": config.trace(apps_patterns(excluded), "groupbert"),
        "exclude_from_layer_adaptation": apps_patterns(["bias", "beta", "gamma"]),
        "fused_qkv": None if config["use_qkv_split"] else config.trace(apps_patterns(["qkv"]), "use_qkv_split"),
    }


def _total(config: Section, request: Request, count: Traced) -> Traced:
    loop = config["device_iterations"]
    if config["num_train_steps"]:
        steps = config["num_train_steps"] // loop * loop if _pretrains(config) else config["num_train_steps"] * loop
        return config.trace(steps, "num_train_steps", "device_iterations")
    if not config["epochs"]:
        config.missing("num_train_steps", f"The schedule needs it: set it, or pass {argument('total_steps')}.")
    if not request.num_examples:
        fix = f"Its length is in epochs: pass {argument('num_examples')} or {argument('total_steps')}."
        config.lacks(["the run's number of steps"], fix)
    batch = config["micro_batch_size"] * count.value * config["replicas"]
    steps = int(request.num_examples // batch * config["epochs"])
    return config.trace(steps if config["task"].lower() == "glue" else steps // loop * loop, "epochs", count)


def _rate(config: Section, request: Request, count: Traced) -> dict[str, Any]:
    kind = config.choice("lr_schedule", _SCHEDULES)
    # The app holds one rate for a whole device loop. Fine-tuning reads its schedule at the loop's number, from 1.
    loop = config.take("device_iterations")
    stretch = Traced(1, ()) if _pretrains(config) or loop.value == 1 else loop
    interval = loop if loop.value > 1 else None

    def in_updates(length: Traced) -> Traced:
        return config.trace(length.value * stretch.value, length, stretch)

    options: dict[str, Any] = {"first_step": None if _pretrains(config) else in_updates(config.trace(1, "task"))}
    if kind == "custom":
        schedule = {**_custom(config, stretch), "interval": interval}
        return {**options, "learning_rate": schedule, "total_steps": passed_total(request)}
    total, peak = passed_total(request) or _total(config, request, count), config.take("base_learning_rate")
    warmup = config.take("warmup")
    if warmup.value % 1:
        if warmup.value > 1:
            config.refuse("warmup", "give a whole number of steps, or a share of the run below 1.")
        warmup = config.trace(int(total.value * warmup.value), warmup, total)
    if warmup.value >= total.value:
        config.refuse("warmup", f"the run has only {total.value} steps. Warm up for fewer, or run for longer.")
    rate = {"initial": peak, "interval": interval}
    ramp: dict[str, Any] = {"steps": in_updates(warmup), "interval": interval}
    if kind == "natural_exponential":
        factor = config.trace(math.exp(-config["decay_rate"]), "decay_rate")
        period = in_updates(config.take("decay_steps"))
        name, more = "exponential", {"decay_rate": factor, "decay_steps": period, "staircase": True}
    else:
        powers = _powers(config)
        ramp.update(power=config.trace(powers[0], "lr_power"), minimum=Traced(_FLOOR, ()))
        name = "cosine" if kind == "cosine_decay" else "polynomial"
        more = {"decay_steps": in_updates(config.trace(total.value - warmup.value, total, warmup)), "minimum": _FLOOR}
        if name == "polynomial" and powers == (1,):  # The app's straight line runs one step ahead of its ramp.
            more["offset"], ramp["target"] = -stretch.value, peak
        elif name == "polynomial":
            more.update(power=config.trace(powers[-1], "lr_power"), final=_FLOOR)
    if ramp["steps"].value % loop.value:  # The loops start with the run, and not where the warm-up ends.
        more["offset"], ramp["mode"] = config.trace(warmup.value + more.get("offset", 0), warmup), "join"
    schedule = {"schedule": config.trace(name, "lr_schedule"), **rate, **more}
    return {**options, "learning_rate": schedule, "warmup": ramp if warmup.value else None, "total_steps": total}


def _powers(config: Section) -> tuple[float, ...]:
    given = config["lr_power"]
    powers = config.convert("lr_power", given if isinstance(given, list) else [given], Tuple[Positive, ...])
    if len(powers) not in (1, 2):
        config.refuse("lr_power", "give one power, or two: the warm-up's and the decay's.")
    return powers


def _by_step(config: Section, key: str, annotation: Any, what: str) -> tuple[list[int], list[float]]:
    """Read a mapping from steps to values. Return the steps in their order, and the value that starts at each."""
    values = {config.convert(key, k, Steps): config.convert(key, v, annotation) for k, v in config[key].items()}
    if len(values) < len(config[key]):
        config.refuse(key, "it has one step twice. Keep one of them.")
    starts = sorted(values)
    if not starts or starts[0] > (0 if _pretrains(config) else 1):
        config.refuse(key, f'it has no {what} for the first step. Add one under "0".')
    return starts, [values[start] for start in starts]


def _custom(config: Section, stretch: Traced) -> dict[str, Any]:
    key = "lr_schedule_by_step"
    starts, rates = _by_step(config, key, NonNegative, "rate")
    return {
        "schedule": config.trace("stepwise", "lr_schedule"),
        "boundaries": config.trace([start * stretch.value - 1 for start in starts[1:]], key, stretch),
        "values": config.trace(rates, key),
    }
