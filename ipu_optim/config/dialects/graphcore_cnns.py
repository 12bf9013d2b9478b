"""Graphcore's CNNs: flat blocks, whose defaults depend on the model and the dataset."""

from __future__ import annotations

import re
from typing import Any, Mapping, Tuple

import msgspec
from typing_extensions import Annotated

from ipu_optim.config.dialects._evidence import Fit, by_common_keys, has_any, is_flat_app
from ipu_optim.config.dialects._shared import Exponent, Share, apps_patterns, passed_total, unless_zero
from ipu_optim.config.document import lookup, normalize_key
from ipu_optim.config.section import Declaration, Request, Section, Traced, argument
from ipu_optim.schema import Count, Fraction, NonNegative, Positive

Epochs = Annotated[float, msgspec.Meta(ge=1e-9)]

SETTINGS: Declaration = {
    "model": (str, "resnet"),
    "dataset": (str, None),
    "data_dir": (str, ""),
    "micro_batch_size": (Count, None),
    "gradient_accumulation_count": (Count, 1),
    "replicas": (Count, 1),
    "epochs": (Epochs, None),
    "iterations": (Count, None),
    "loss_scaling": (Positive, 128),
    "optimiser": (str, "sgd"),
    "momentum": (Fraction, 0.9),
    "weight_decay": (NonNegative, None),
    "wd_exclude": (Any, ()),
    "rmsprop_decay": (Fraction, None),
    "rmsprop_base_decay_exp": (Exponent, None),
    "rmsprop_epsilon": (Positive, 1e-3),
    "lars_weight_decay": (NonNegative, None),
    "lars_eeta": (Positive, 0.001),
    "lars_epsilon": (NonNegative, 0.0),
    "lars_skip_list": (Any, ("beta", "gamma", "bias")),
    "variable_filter": (Any, ()),
    "offload_fp32_weight_copy": (bool, False),
    "proxy_norm": (bool, False),
    "lr_schedule": (str, "stepped"),
    "abs_learning_rate": (Positive, None),
    "base_learning_rate_exponent": (Exponent, None),
    "warmup_epochs": (NonNegative, 5),
    "learning_rate_decay": (Share, 0.1),
    "learning_rate_schedule": (Any, None),
    "lr_decay_rate": (Share, None),
    "lr_drops": (Count, None),
    "poly_lr_decay_power": (NonNegative, 2.0),
    "poly_lr_end_ratio": (NonNegative, 1e-5),
    "abs_end_learning_rate": (NonNegative, None),
}
_OPTIMIZERS = {"sgd": "sgd", "momentum": "sgdm", "rmsprop": "rmsprop", "lars": "lars"}
_SCHEDULES = ("stepped", "cosine", "exponential", "polynomial_decay_lr")
_MODELS = ("resnet", "resnext", "efficientnet")
_IMAGES = {"imagenet": 1281167, "cifar_10": 50000, "cifar_100": 50000}
_OWN_KEYS = ("base_learning_rate_exponent", "abs_learning_rate", "rmsprop_base_decay_exp", "poly_lr_decay_power")
_OWN_FLAGS = ("normalise_input", "enable_half_partials", "disable_variable_offloading")


def recognises(data: Mapping[Any, Any]) -> Fit:
    has_model = normalize_key(lookup(data, "model")) in _MODELS
    if not is_flat_app(data, *_OWN_KEYS, "optimiser", "pipeline_splits", "model_size", *["dataset"] * has_model):
        return Fit.NO
    if has_any(data, *_OWN_KEYS, *_OWN_FLAGS):
        return Fit.SURE
    if has_any(data, "num_epochs", "num_replicas", "model_name"):  # The TensorFlow 2 app's words for the same things.
        return Fit.NO
    return by_common_keys(data, SETTINGS, ("model_size",), names_optimizer=has_model or has_any(data, "optimiser"))


def translate(config: Section, request: Request) -> dict[str, Any]:
    config.declare(SETTINGS).check_open()
    if "micro_batch_size" not in config and "gradient_accumulation_count" not in config:
        fix = "The rate depends on the batch size. Set one of them, or pick a block that is not just a fragment."
        config.lacks(["micro_batch_size", "gradient_accumulation_count"], fix)
    name, dataset = config.optimizer("optimiser", _OPTIMIZERS, request), _dataset(config)
    defaults = _defaults(config.choice("model", _MODELS), dataset, name)
    config.declare({key: (SETTINGS[key][0], value) for key, value in defaults.items()})
    sizes = [config.take(key) for key in ("micro_batch_size", "gradient_accumulation_count", "replicas")]
    batch = config.trace(sizes[0].value * sizes[1].value * sizes[2].value, *sizes)
    if config["proxy_norm"]:
        config.cannot_honour("proxy_norm", "cannot be honoured: the app's optimizer also normalises the proxies.")
    return {
        "optimizer": config.trace(_OPTIMIZERS.get(name or ""), "optimiser"),
        **_algorithm(config, name, batch),
        **({} if request.has_rate else _rate(config, request, dataset, batch)),
        "loss_scale": config.take("loss_scaling"),
        "gradient_accumulation_count": sizes[1],
        "replicas": sizes[2],
        "master_weights": unless_zero(config, "offload_fp32_weight_copy"),
        "var_list": _substrings(config, "variable_filter"),
    }


def _dataset(config: Section) -> str:
    if "dataset" in config:
        return config.choice("dataset", _IMAGES)
    folder = config["data_dir"].lower()
    if "imagenet" not in folder and "cifar" not in folder:
        config.missing("dataset", "The app's defaults depend on it: set it to imagenet, cifar-10 or cifar-100.")
    return "imagenet" if "imagenet" in folder else "cifar_10"


def _defaults(model: str, dataset: str, optimizer: str | None) -> dict[str, Any]:
    efficient = model == "efficientnet"
    defaults: dict[str, Any] = {"lr_decay_rate": 0.97, "lr_drops": 146} if efficient else {}
    exponent: int | None
    if dataset != "imagenet":
        decay, exponent, drops = 1e-6, -6, [0.5, 0.75]
        defaults.update(epochs=300 if efficient else 160, micro_batch_size=32 if model == "resnet" else 8)
    elif efficient:
        exponent = {"sgd": -7, "momentum": -10, "rmsprop": -14}.get(optimizer or "")
        decay, drops = 1e-5, [0.3, 0.6, 0.8, 0.9]
        excluded = ("beta", "gamma", "proxy", "moving_")
        defaults.update(epochs=350, micro_batch_size=4, wd_exclude=excluded, rmsprop_base_decay_exp=-14)
    else:
        decay, exponent, drops = 1e-4, {"sgd": -8, "momentum": -11}.get(optimizer or ""), [0.3, 0.6, 0.8, 0.9]
        defaults.update(epochs=100, micro_batch_size=4 if model == "resnet" else 1, wd_exclude=("beta", "gamma"))
    return {
        **defaults,
        "weight_decay": 0 if optimizer == "lars" else decay,
        "lars_weight_decay": decay,
        "base_learning_rate_exponent": exponent,
        "learning_rate_schedule": drops,
    }


def _substrings(config: Section, key: str) -> Traced | None:
    given = config[key]
    names = config.convert(key, [given] if isinstance(given, str) else given, Tuple[str, ...])
    patterns = [re.escape(name) for name in names]
    return config.trace(patterns if key in config else apps_patterns(patterns), key) if names else None


def _algorithm(config: Section, name: str | None, batch: Traced) -> dict[str, Any]:
    if name == "lars":
        return _lars(config)
    options = {
        "weight_decay": config.take("weight_decay"),
        "exclude_from_weight_decay": _substrings(config, "wd_exclude"),
    }
    if name in ("momentum", "rmsprop"):
        options["momentum"] = config.take("momentum")
    if name == "rmsprop":
        decay, exponent = config.take("rmsprop_decay"), config.take("rmsprop_base_decay_exp")
        if decay.value is None and exponent.value is None:
            config.missing("rmsprop_decay", "Set it, or rmsprop_base_decay_exp.")
        if decay.value is None:
            decay = config.trace(1 - batch.value * 2.0**exponent.value, exponent, batch)
        options.update(decay=decay, epsilon=config.take("rmsprop_epsilon"))
    return options


def _lars(config: Section) -> dict[str, Any]:
    plain = config.take("weight_decay")
    decay = config.take("lars_weight_decay") if config["lars_weight_decay"] else plain
    return {
        "momentum": config.take("momentum"),
        "trust_coefficient": config.take("lars_eeta"),
        "epsilon": config.take("lars_epsilon"),
        "denominator": "sum_of_norms",
        "weight_decay": decay,
        "exclude_from_weight_decay": _substrings(config, "lars_skip_list"),
        "gradient_decay": plain if plain.value else None,
        "exclude_from_gradient_decay": _substrings(config, "wd_exclude") if plain.value else None,
    }


def _length(config: Section, request: Request, dataset: str, batch: Traced) -> tuple[Traced, Traced]:
    """Return the run's length in steps, and in epochs."""
    total, epochs = passed_total(request) or config.take("iterations"), config.take("epochs")
    if total.value and ("epochs" in config or "iterations" not in config):
        return total, epochs
    if not request.num_examples:
        size = f"{_IMAGES[dataset]} for all of {dataset.replace('_', '-')}"
        config.lacks(["the dataset's size"], f"Lengths are in epochs: pass {argument('num_examples')}, {size}.")
    if total.value:
        return total, config.trace(total.value * batch.value / request.num_examples, total, batch)
    steps = int(request.num_examples * epochs.value // batch.value)
    if steps < 1:
        config.refuse("epochs", f"{request.num_examples} examples make no batch of {batch.value} in that time.")
    return config.trace(steps, epochs, batch), epochs


def _peak(config: Section, batch: Traced) -> Traced:
    if "abs_learning_rate" in config:
        return config.take("abs_learning_rate")
    exponent = config.take("base_learning_rate_exponent")
    if exponent.value is None:
        config.missing("base_learning_rate_exponent", "Set it, or abs_learning_rate.")
    return config.trace(batch.value * 2.0**exponent.value, exponent, batch)


def _rate(config: Section, request: Request, dataset: str, batch: Traced) -> dict[str, Any]:
    kind, peak = config.choice("lr_schedule", _SCHEDULES), _peak(config, batch)
    total, epochs = _length(config, request, dataset, batch)
    ramp = total.value * config["warmup_epochs"]
    ramp = ramp / epochs.value if kind == "exponential" else ramp // epochs.value
    warmup = config.trace(ramp, "warmup_epochs", total, epochs)
    rate: dict[str, Any]
    if kind == "stepped":
        name, rate = "stepwise", _stepped(config, peak, total)
    elif kind == "cosine":
        name, rate = kind, {"initial": peak, "decay_steps": total}
    elif kind == "exponential":
        for key in ("lr_decay_rate", "lr_drops"):
            if config[key] is None:
                config.missing(key, "The exponential schedule needs it.")
        period = config.trace(total.value / config["lr_drops"], "lr_drops", total)
        name = kind
        rate = {"initial": peak, "decay_rate": config.take("lr_decay_rate"), "decay_steps": period, "staircase": True}
    else:
        if ramp >= total.value:
            config.refuse("warmup_epochs", f"the run has only {epochs.value:g} epochs. Warm up for fewer.")
        final = config.take("abs_end_learning_rate")
        if final.value is None:
            final = config.trace(peak.value * config["poly_lr_end_ratio"], "poly_lr_end_ratio", peak)
        steps, power = config.trace(total.value - ramp, total, warmup), config.take("poly_lr_decay_power")
        name, rate = "polynomial", {"initial": peak, "decay_steps": steps, "final": final, "power": power}
    return {
        "learning_rate": {"schedule": config.trace(name, "lr_schedule"), **rate},
        "warmup": {"steps": warmup, "mode": "shift" if name == "polynomial" else "multiply"} if ramp >= 1 else None,
        "total_steps": total,
    }


def _stepped(config: Section, peak: Traced, total: Traced) -> dict[str, Any]:
    key = "learning_rate_schedule"
    given = config[key].split(",") if isinstance(config[key], str) else config[key]
    shares = config.convert(key, given if isinstance(given, list) else [given], Tuple[Share, ...])
    values = [peak.value * config["learning_rate_decay"] ** drops for drops in range(len(shares) + 1)]
    return {
        "boundaries": config.trace([int(share * total.value) for share in shares], key, total),
        "values": config.trace(values, "learning_rate_decay", peak),
    }
