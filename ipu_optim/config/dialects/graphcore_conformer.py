"""Graphcore's conformer: flat YAML, with the Transformer's warm-up and inverse square root."""

from __future__ import annotations

from typing import Any, Mapping

from ipu_optim.config.dialects._evidence import Fit, by_common_keys, has_any, is_flat_app
from ipu_optim.config.document import lookup, normalize_key
from ipu_optim.config.section import Declaration, Request, Section
from ipu_optim.schema import Count, NonNegative, Positive

SETTINGS: Declaration = {
    "optimizer": (str, "sgd"),
    "lr": (NonNegative, None),
    "adim": (Count, 256),
    "warmup_steps": (Count, 20000),
    "loss_scale": (Positive, 512),
    "replica": (Count, 1),
    "gradient_accumulation_count": (Count, 12),
}
_OPTIMIZERS: dict[str, dict[str, float]] = {
    "sgd": {},
    "sgdm": {},
    "adam": {"beta2": 0.98},
    "adaml": {},
}
_MODEL_AND_DATA = (
    *("dtype", "vocab_size", "elayers", "eunits", "dlayers", "dunits", "aheads", "kernel_size", "mtlalpha"),
    *("lsm_weight", "batch_size", "maxlen_in", "epochs", "dropout_rate", "attn_dropout_rate", "is_training"),
    *("initializer_range", "data_path", "dict_path", "use_synthetic_data", "wandb_name"),
)


def recognises(data: Mapping[Any, Any]) -> Fit:
    if not is_flat_app(data, "adim", "replica"):
        return Fit.NO
    optimizer, has_adim = normalize_key(lookup(data, "optimizer")), has_any(data, "adim")
    if optimizer == "adaml" or has_any(data, "use_ipu_dropout", "maxlen_tgt", "fbank_size"):
        return Fit.SURE
    if has_adim and has_any(data, "replica"):
        return Fit.SURE
    # Elsewhere `lr` is a rate, so it takes `adim` to make it the conformer's factor.
    is_clear = has_any(data, "lr") if has_adim else optimizer in _OPTIMIZERS and not has_any(data, "lr")
    return by_common_keys(data, SETTINGS, _MODEL_AND_DATA, names_optimizer=is_clear)


def translate(config: Section, request: Request) -> dict[str, Any]:
    config.declare(SETTINGS).check_open()
    name = config.optimizer("optimizer", _OPTIMIZERS, request)
    options = {
        "optimizer": config.trace(name, "optimizer"),
        **_OPTIMIZERS.get(name or "", {}),
        "loss_scale": config.take("loss_scale"),
        "replicas": config.take("replica"),
        "reduction": "sum",
    }
    # A mapping without `lr` describes only the optimizer function. Its program has the rate and the count.
    if "lr" in config or "gradient_accumulation_count" in config:
        options["gradient_accumulation_count"] = config.take("gradient_accumulation_count")
    if not request.has_rate:
        options.update(_rate(config))
    # The app undoes its loss scale only for sgd and adaml. The others get scaled gradients.
    scale = config.take("loss_scale")
    if name == "adam":
        options["epsilon"] = config.trace(1e-6 / scale.value, scale)
    if name == "sgdm" and request.optimizer in (None, name) and not request.replaces_rate:
        options["learning_rate_factor"] = scale
    return options


def _rate(config: Section) -> dict[str, Any]:
    if "lr" not in config:
        if "warmup_steps" in config:
            config.warn("warmup_steps", "is not used: without lr, the last stage supplies the rate.")
        return {"outputs": ["learning_rate", "loss"]}
    if "adim" not in config:
        config.warn(
            "lr", "is a factor, which the conformer divides by the root of adim (unset, so 256). It is no rate."
        )
    steps = config.take("warmup_steps")
    peak = config.trace(config["lr"] * (config["adim"] * steps.value) ** -0.5, "lr", "adim", steps)
    return {
        "learning_rate": {"schedule": "inverse_sqrt", "initial": peak, "hold_steps": steps},
        "warmup": {"steps": steps, "mode": "join"},
        "first_step": 1,
    }
