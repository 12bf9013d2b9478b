"""Graphcore's TensorFlow 2 CNNs: blocks of the command line's flags, with lengths in epochs."""

from __future__ import annotations

from typing import Any, Mapping, Tuple

from typing_extensions import Literal

from ipu_optim.config.dialects._evidence import Fit, by_common_keys, has_any, is_flat_app
from ipu_optim.config.dialects._shared import Exponent, apps_patterns, passed_total, unless_zero
from ipu_optim.config.document import lookup, normalize_key
from ipu_optim.config.section import Declaration, Request, Section, Traced, argument
from ipu_optim.schema import REQUIRED, Count, Fraction, NonNegative, Positive

SETTINGS: Declaration = {
    "dataset": (str, "cifar10"),
    "training": (bool, True),
    "micro_batch_size": (Count, 1),
    "num_replicas": (Count, 1),
    "gradient_accumulation_count": (Count, 1),
    "global_batch_size": (Count, None),
    "num_epochs": (Count, 1),
    "weight_updates_per_epoch": (int, -1),
    "precision": (Any, "16.16"),
    "optimizer": (str, "sgd"),
    "loss_scaling": (NonNegative, 0),
    "auto_loss_scaling": (bool, False),
    "weight_decay": (NonNegative, 0),
    "l2_regularization": (NonNegative, 0),
    "lr_schedule": (str, "const"),
    "lr_staircase": (bool, False),
    **dict.fromkeys(("optimizer_params", "lr_schedule_params", "lr_warmup_params", "norm_layer"), (Any, None)),
}
_MOMENTUM: Declaration = {"momentum": (Fraction, REQUIRED)}
_OPTIMIZERS: dict[str, Declaration] = {
    "sgd": {"momentum": (Fraction, 0), "nesterov": (bool, False)},
    "lars": {
        **_MOMENTUM,
        **dict.fromkeys(("weight_decay", "epsilon"), (NonNegative, REQUIRED)),
        "eeta": (Positive, REQUIRED),
        "use_nesterov": (bool, False),
    },
    "rmsprop": {
        **_MOMENTUM,
        "base_decay_exponent": (Exponent, REQUIRED),
        "epsilon": (Positive, REQUIRED),
        "centered": (bool, False),
    },
}
_DECAY: Declaration = {"initial_learning_rate": (NonNegative, REQUIRED), "epochs_to_total_decay": (Positive, REQUIRED)}
_SCHEDULES: dict[str, Declaration] = {
    "const": {"initial_learning_rate": (NonNegative, 1e-4)},
    "cosine": _DECAY,
    "polynomial": {**_DECAY, **dict.fromkeys(("end_learning_rate_ratio", "power"), (NonNegative, REQUIRED))},
    "stepped": dict.fromkeys(("boundaries", "values"), (Tuple[NonNegative, ...], REQUIRED)),
}
_WARMUP: Declaration = {"warmup_mode": (Literal["shift", "mask"], REQUIRED), "warmup_epochs": (NonNegative, REQUIRED)}
_IMAGES = {"imagenet": 1281167, "cifar10": 50000, "mnist": 60000}
_SIZES = ("micro_batch_size", "global_batch_size", "gradient_accumulation_count")
_OWN_KEYS = ("eight_bit_transfer", "accelerator_side_preprocess", "lr_staircase", "weight_updates_per_epoch")
_MODEL_AND_DATA = ("model_name", "dataset_path", "validation", "pipeline_splits", "half_partials", "recomputation")


def recognises(data: Mapping[Any, Any]) -> Fit:
    has_rate = has_any(lookup(data, "lr_schedule_params"), "initial_learning_rate", "boundaries")
    if has_rate or has_any(lookup(data, "lr_warmup_params"), "warmup_mode"):
        return Fit.SURE
    if not (is_flat_app(data, "model_name", "num_replicas", "num_epochs") and has_any(data, "micro_batch_size")):
        return Fit.NO
    if has_any(data, *_OWN_KEYS) and not has_any(data, "lr"):
        return Fit.SURE
    if normalize_key(lookup(data, "dataset")) not in _IMAGES:
        return Fit.NO
    return by_common_keys(data, SETTINGS, _MODEL_AND_DATA, names_optimizer=False)


def translate(config: Section, request: Request) -> dict[str, Any]:
    config.declare(SETTINGS).check_open()
    if not any(key in config for key in (*_SIZES, "lr_schedule_params", "optimizer_params")):
        fix = "The rate depends on the batch size. Set one of them, or pick a block that is not just a fragment."
        config.lacks(["micro-batch-size", "global-batch-size"], fix)
    if not config["training"]:
        config.warn("training", "says that the app trains nothing with this config.")
    if normalize_key(lookup(config.raw("norm_layer"), "name")) == "custom_batch_norm":
        cause = "the app's layer leaves its moving statistics to the app's optimizer, and ours would train them"
        config.section("norm_layer").cannot_honour("name", f"cannot be honoured: {cause}. Use batch_norm.")
    count = _accumulation_count(config)
    sizes = config.take("micro_batch_size"), count, config.take("num_replicas")
    batch = config.trace(sizes[0].value * sizes[1].value * sizes[2].value, *sizes)
    return {
        **_algorithm(config, request, batch),
        **({} if request.has_rate else _rate(config, request, batch)),
        "loss_scale": _loss_scale(config),
        "gradient_accumulation_count": count,
        "replicas": sizes[2],
        "gradient_dtype": _gradient_dtype(config),
    }


def _accumulation_count(config: Section) -> Traced:
    if "global_batch_size" not in config:
        return config.take("gradient_accumulation_count")
    if "gradient_accumulation_count" in config:
        config.refuse(
            "gradient_accumulation_count", f"{config.name('global_batch_size')} is set too; keep one of them."
        )
    count = round(config["global_batch_size"] / config["micro_batch_size"] / config["num_replicas"])
    if count < 1:
        least = config["micro_batch_size"] * config["num_replicas"]
        config.refuse("global_batch_size", f"one micro-batch on each replica makes {least} already. Raise it.")
    return config.trace(count, "global_batch_size", "micro_batch_size", "num_replicas")


def _gradient_dtype(config: Section) -> Traced:
    """The app keeps a running mean in the weights' own dtype."""
    dtypes = {"16.16": "float16", "16.32": "float32", "32.32": "float32"}
    precision = config["precision"]
    if not isinstance(precision, (str, float)) or str(precision).strip() not in dtypes:
        config.refuse("precision", f"choose one of {', '.join(dtypes)}.")
    return config.trace(dtypes[str(precision).strip()], "precision")


def _loss_scale(config: Section) -> Traced | None:
    if config["auto_loss_scaling"]:
        if config["loss_scaling"]:
            config.warn("loss_scaling", "is not used, as in the app: the scale is automatic.")
        return config.trace("auto", "auto_loss_scaling")
    scale = config["loss_scaling"] * config["num_replicas"]
    return config.trace(scale, "loss_scaling", "num_replicas") if scale else None


def _algorithm(config: Section, request: Request, batch: Traced) -> dict[str, Any]:
    theirs = normalize_key(config["optimizer"])
    config.optimizer("optimizer", _OPTIMIZERS, request)
    name = theirs if theirs in _OPTIMIZERS else None  # The parameters are those of the file's own optimizer.
    params = config.section("optimizer_params").declare(_OPTIMIZERS.get(theirs, {}))
    params.check_closed(is_replaced=name is None).check_complete()
    decoupled = name == "sgd" and not config["auto_loss_scaling"]
    if config["weight_decay"] and not decoupled:
        config.warn("weight_decay", "is not used, as in the app: only sgd with a fixed loss scale reads it.")
    l2 = unless_zero(config, "l2_regularization")
    options: dict[str, Any] = {"weight_decay": l2}
    if decoupled and config["weight_decay"]:
        decay = config.take("weight_decay")
        options = {"weight_decay": decay, "decoupled_decay": config.trace(True, decay), "l2_regularization": l2}
    elif request.optimizer not in (None, "sgd", "sgdm", "rmsprop"):  # Whose weight_decay may be no L2.
        options = {"l2_regularization": l2}
    if name == "sgd" and params["momentum"]:
        name = "sgdm"
        options.update(momentum=params.take("momentum"), nesterov=params.take("nesterov"), rate_in_momentum=True)
    elif name == "lars":
        options = {**_lars(params), "l2_regularization": l2}
    elif name == "rmsprop":
        options.update(_rmsprop(params, batch))
    return {"optimizer": config.trace(name, "optimizer"), **options}


def _lars(params: Section) -> dict[str, Any]:
    return {
        "momentum": params.take("momentum"),
        "nesterov": params.take("use_nesterov"),
        "trust_coefficient": params.take("eeta"),
        "epsilon": params.trace(params["epsilon"] or 1e-7, "epsilon"),
        "denominator": "sum_of_norms",
        "weight_decay": params.take("weight_decay"),
        "exclude_from_weight_decay": apps_patterns(["beta", "gamma", "bias"]),
    }


def _rmsprop(params: Section, batch: Traced) -> dict[str, Any]:
    return {
        "decay": params.trace(1 - batch.value * 2.0 ** params["base_decay_exponent"], "base_decay_exponent", batch),
        **{key: params.take(key) for key in ("momentum", "epsilon", "centered")},
        "initial_mean_square": 0,
        "epsilon_inside_root": params.trace(params["momentum"] > 0, "momentum"),
    }


def _epoch(config: Section, request: Request, batch: Traced) -> Traced:
    """Return the number of updates in an epoch. A length that the caller gives is shared out over the epochs."""
    if request.total_steps:
        return config.trace(request.total_steps / config["num_epochs"], "num_epochs")
    key = "weight_updates_per_epoch"
    if config[key] != -1:
        return config.trace(config.convert(key, config[key], Count), key)
    examples = request.num_examples or _IMAGES.get(normalize_key(config["dataset"]).replace("_", ""))
    if not examples:
        config.lacks(["the dataset's size"], f"Lengths are in epochs: pass {argument('num_examples')}.")
    if examples < batch.value:
        key = next((key for key in _SIZES[::-1] if key in config), "num_replicas")
        config.refuse(key, f"{examples} examples make no batch of {batch.value}. Lower it.")
    return config.trace(examples // batch.value, batch, *([] if request.num_examples else ["dataset"]))


def _rate(config: Section, request: Request, batch: Traced) -> dict[str, Any]:
    kind, epoch = config.choice("lr_schedule", _SCHEDULES), _epoch(config, request, batch)
    params = config.section("lr_schedule_params").declare(_SCHEDULES[kind]).check_closed().check_complete()
    rate = _schedule(kind, params, batch, epoch)
    rate["schedule"] = config.trace({"const": "constant", "stepped": "stepwise"}.get(kind, kind), "lr_schedule")
    interval = config.trace(max(int(epoch.value), 1), "lr_staircase", epoch) if config["lr_staircase"] else None
    warmup = _warmup(config.section("lr_warmup_params"), epoch, interval)
    if warmup and interval and warmup["mode"].value == "shift" and warmup["steps"].value % interval.value:
        # The stairs start with the run, and not where a warm-up ends within an epoch.
        rate["offset"], warmup["mode"] = warmup["steps"], warmup["mode"]._replace(value="join")
    return {
        "learning_rate": rate["value"] if kind == "const" else {**rate, "interval": interval},
        "warmup": warmup,
        "total_steps": passed_total(request) or config.trace(epoch.value * config["num_epochs"], "num_epochs", epoch),
    }


def _schedule(kind: str, params: Section, batch: Traced, epoch: Traced) -> dict[str, Any]:
    if kind == "stepped":
        steps = [int(boundary * epoch.value) for boundary in params["boundaries"]]
        return {"boundaries": params.trace(steps, "boundaries", epoch), "values": params.take("values")}
    peak = params.trace(params["initial_learning_rate"] * batch.value, "initial_learning_rate", batch)
    if kind == "const":
        return {"value": peak}
    length = params["epochs_to_total_decay"] * epoch.value
    length = max(int(length) if kind == "cosine" else length, 1)
    rate = {"initial": peak, "decay_steps": params.trace(length, "epochs_to_total_decay", epoch)}
    if kind == "polynomial":
        final = params.trace(peak.value * params["end_learning_rate_ratio"], "end_learning_rate_ratio", peak)
        rate.update(final=final, power=params.take("power"))
    return rate


def _warmup(params: Section, epoch: Traced, interval: Traced | None) -> dict[str, Any] | None:
    if not params.data:
        return None
    params.declare(_WARMUP).check_closed().check_complete()
    steps = params.trace(int(params["warmup_epochs"] * epoch.value), "warmup_epochs", epoch)
    ramp = {
        "steps": steps,
        "mode": params.trace("shift" if params["warmup_mode"] == "shift" else "multiply", "warmup_mode"),
        "initial_share": params.trace(1 / (steps.value + 1), steps),  # The app's factor is (step + 1) / (steps + 1).
        "interval": interval,
    }
    return ramp if steps.value else None
