"""Graphcore's BERT: flat JSON, for pretraining, SQuAD and GLUE."""

from __future__ import annotations

import math
from typing import Any, Dict, List, Mapping, Tuple

from typing_extensions import Literal

from ipu_optim.config.dialects._evidence import Fit, by_common_keys, has_any, is_flat_app
from ipu_optim.config.dialects._shared import passed_total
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
    "loss_scaling_by_step": (Any, None),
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
    if config["loss_scaling_by_step"]:
        config.warn(
            "loss_scaling_by_step", "is not honoured: the scale stays at loss_scaling. Try loss_scale='dynamic'."
        )
    return {
        "optimizer": config.trace(_OPTIMIZERS.get(name or ""), "optimizer"),
        **_algorithm(config, name, count.value),
        **({} if request.has_rate else _rate(config, request, count)),
        "loss_scale": config.take("loss_scaling"),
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


def _algorithm(config: Section, name: str | None, count: int) -> dict[str, Any]:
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
        divisor = config["loss_scaling"] * (1 / replicas if summed else count)
        if divisor != 1:
            config.warn(
                "optimizer",
                f"gets its full rate here. Results will differ: the app divides the rate by {divisor:g} to undo "
                "the gradients' scale, which Adam does not depend on.",
            )
        return options
    limits = []
    if name in ("adamw", "mpadamw") or (name == "lamb" and config["use_mpclip"]):
        limits.append(config.trace(replicas / factor.value, "replicas", factor))
    if name == "lamb" and config["use_nvlamb"]:
        limits.append(config.trace(1 / factor.value, "use_nvlamb", factor))
    return {
        **options,
        "bias_correction": config.take("use_debiasing"),
        "weight_decay": config.take("weight_decay_rate"),
        "clip_norm": limits[-1] if limits else None,
        **(_lamb(config) if name == "lamb" else _adamw(config)),
    }


def _adamw(config: Section) -> dict[str, Any]:
    if config["use_debiasing"]:
        problem = "is the usual correction here. The app counts from 2, and corrects its weight decay too"
        config.warn("use_debiasing", f"{problem}, so early steps will differ.")
    return {"exclude_from_weight_decay": ["GroupNorm", "Group_Norm", "LayerNorm", "Layer_Norm", "bias"]}


def _lamb(config: Section) -> dict[str, Any]:
    if not config["use_qkv_split"]:
        problem = "is off, and the app's LAMB takes three norms of a weight named qkv. Here each weight has one."
        config.warn("use_qkv_split", problem)
    excluded = ["bias", "beta", "gamma"] if config["groupbert"] else ["bias", "beta"]
    return {
        "exclude_from_weight_decay": config.trace(excluded, "groupbert"),
        "exclude_from_layer_adaptation": ["bias", "beta", "gamma"],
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
    return config.trace(int(request.num_examples // batch * config["epochs"]) // loop * loop, "epochs", count)


def _rate(config: Section, request: Request, count: Traced) -> dict[str, Any]:
    kind = config.choice("lr_schedule", _SCHEDULES)
    options: dict[str, Any] = {"first_step": None if _pretrains(config) else config.trace(1, "task")}
    if not _pretrains(config) and config["device_iterations"] > 1:
        slower = f"{config['device_iterations']} times more slowly, as it counts device loops"
        config.warn(
            "device_iterations", f"does not slow the schedule here. Results will differ: the app's runs {slower}."
        )
    if kind == "custom":
        return {**options, "learning_rate": _custom(config), "total_steps": passed_total(request)}
    total, peak = passed_total(request) or _total(config, request, count), config.take("base_learning_rate")
    warmup = config.take("warmup")
    if warmup.value % 1:
        if warmup.value > 1:
            config.refuse("warmup", "give a whole number of steps, or a share of the run below 1.")
        warmup = config.trace(int(total.value * warmup.value), warmup, total)
    if warmup.value >= total.value:
        config.refuse("warmup", f"the run has only {total.value} steps. Warm up for fewer, or run for longer.")
    rate, ramp = {"initial": peak}, {"steps": warmup}
    if kind == "natural_exponential":
        factor = config.trace(math.exp(-config["decay_rate"]), "decay_rate")
        name, more = "exponential", {"decay_rate": factor, "decay_steps": config.take("decay_steps"), "staircase": True}
    else:
        powers = _powers(config)
        ramp.update(power=config.trace(powers[0], "lr_power"), minimum=Traced(_FLOOR, ()))
        name = "cosine" if kind == "cosine_decay" else "polynomial"
        more = {"decay_steps": config.trace(total.value - warmup.value, total, warmup), "minimum": _FLOOR}
        if name == "polynomial" and powers == (1,):  # The app's straight line runs one step ahead of its ramp.
            more["offset"], ramp["target"] = -1, peak
        elif name == "polynomial":
            more.update(power=config.trace(powers[-1], "lr_power"), final=_FLOOR)
    schedule = {"schedule": config.trace(name, "lr_schedule"), **rate, **more}
    return {**options, "learning_rate": schedule, "warmup": ramp if warmup.value else None, "total_steps": total}


def _powers(config: Section) -> tuple[float, ...]:
    given = config["lr_power"]
    powers = config.convert("lr_power", given if isinstance(given, list) else [given], Tuple[Positive, ...])
    if len(powers) not in (1, 2):
        config.refuse("lr_power", "give one power, or two: the warm-up's and the decay's.")
    return powers


def _custom(config: Section) -> dict[str, Any]:
    key = "lr_schedule_by_step"
    rates = {config.convert(key, k, Steps): config.convert(key, v, NonNegative) for k, v in config[key].items()}
    if len(rates) < len(config[key]):
        config.refuse(key, "it has one step twice. Keep one of them.")
    starts = sorted(rates)
    if not starts or starts[0] > (0 if _pretrains(config) else 1):
        config.refuse(key, 'it has no rate for the first step. Add one under "0".')
    return {
        "schedule": config.trace("stepwise", "lr_schedule"),
        "boundaries": config.trace([start - 1 for start in starts[1:]], key),
        "values": config.trace([rates[start] for start in starts], key),
    }
