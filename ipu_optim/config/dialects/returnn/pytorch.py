"""RETURNN's PyTorch backend, which hands the `optimizer` block to `torch.optim`."""

from __future__ import annotations

from typing import Any, Tuple

from ipu_optim.config.dialects._shared import apps_patterns, dynamic_scale_from
from ipu_optim.config.document import lookup, normalize_key
from ipu_optim.config.section import Declaration, Section, Traced
from ipu_optim.schema import Count, Fraction, NonNegative, Positive

_ADAM: Declaration = {"betas": (Tuple[Fraction, Fraction], (0.9, 0.999)), "eps": (Positive, 1e-8)}
_DECOUPLED: Declaration = {"decoupled_weight_decay": (bool, False)}
CLASSES: dict[str, Declaration] = {
    "adam": {**_ADAM, **_DECOUPLED, "amsgrad": (bool, False)},
    "adamw": {**_ADAM, "amsgrad": (bool, False), "weight_decay": (NonNegative, 0.01)},
    "nadam": {**_ADAM, **_DECOUPLED, "momentum_decay": (Positive, 0.004)},
    "adagrad": {"initial_accumulator_value": (NonNegative, 0), "eps": (NonNegative, 1e-10)},
    "rmsprop": {
        "alpha": (Fraction, 0.99),
        "eps": (Positive, 1e-8),
        "momentum": (Fraction, 0),
        "centered": (bool, False),
    },
    "sgd": {"momentum": (Fraction, 0), "nesterov": (bool, False)},
}
_FIXED: dict[str | None, dict[str, Any]] = {
    "adam": {"epsilon_after_correction": True},
    "adamw": {"epsilon_after_correction": True},
    "rmsprop": {"initial_mean_square": 0, "epsilon_inside_root": False},
}
_RENAMED = {"alpha": "decay", "eps": "epsilon", "decoupled_weight_decay": "decoupled_decay"}
_LABELS: Declaration = dict.fromkeys(("class", "fused", "foreach", "capturable"), (Any, None))
_NOT_DECAYED = "(?i)bias|/beta|layer_?norm|embedding"
"""RETURNN goes by the type of a weight's layer. These are the names that TensorFlow's layers give such weights."""
_SCALER: Declaration = {
    "init_scale": (Positive, 2**16),
    "growth_factor": (Positive, 2.0),
    "backoff_factor": (Positive, 0.5),
    "growth_interval": (Count, 2000),
    "enabled": (bool, True),
    "device": (Any, None),
}


def algorithm(config: Section, block: Section, name: Traced) -> dict[str, Any]:
    """Return the optimizer with its options. `name` is one of `CLASSES`, or None if the caller replaces it."""
    declared = {"weight_decay": (NonNegative, 0), **CLASSES.get(name.value, {})}
    block.declare({**declared, **_LABELS, **({"epsilon": declared["eps"]} if "eps" in declared else {})})
    options: dict[str, Any] = {_RENAMED.get(key, key): block.take(key) for key in declared if key != "betas"}
    if "eps" in declared and "epsilon" in block:
        options["epsilon"] = block.take("epsilon")
        if "eps" in block:
            block.warn("eps", "is not used, as in RETURNN: epsilon is set too.")
    if "betas" in declared:
        options.update(zip(("beta1", "beta2"), (block.trace(beta, "betas") for beta in block["betas"])))
    if "decoupled_weight_decay" in declared and not block["decoupled_weight_decay"]:
        del options["decoupled_decay"]
    if block["weight_decay"] and "weight_decay" in block:  # AdamW's own default reaches every weight.
        options["exclude_from_weight_decay"] = block.trace(apps_patterns([_NOT_DECAYED]), "weight_decay")
    ours = name.value
    if ours == "sgd" and block["momentum"]:
        ours = "sgdm"
    elif ours == "sgd":
        options.update(momentum=None, nesterov=None)
    elif ours == "rmsprop" and block["momentum"]:
        options["rate_in_momentum"] = block.trace(False, "momentum")
    for key in ("optimizer_epsilon", "momentum"):
        if config[key] and key in config:
            config.warn(key, "is not used, as in RETURNN: with PyTorch, only the optimizer block sets it.")
    return {"optimizer": config.trace(ours, name), **options, **_FIXED.get(name.value, {}), **_overflows(config)}


def _overflows(config: Section) -> dict[str, Any]:
    options: dict[str, Any] = {}
    if "num_allowed_consec_invalid_gradient_steps" in config:
        options["skip_nonfinite"] = config.trace(True, "num_allowed_consec_invalid_gradient_steps")
    amp = config.raw("torch_amp")
    holder = config.section("torch_amp") if isinstance(amp, dict) else config.blank()
    dtype = lookup(amp, "dtype") if isinstance(amp, dict) else amp
    holder = holder if holder.mentions("grad_scaler") else config
    in_float16 = amp is not None and "bfloat16" not in normalize_key(dtype) and "float32" not in normalize_key(dtype)
    has_scaler = "grad_scaler" in holder if holder.mentions("grad_scaler") else in_float16  # Null turns it off.
    scaler = holder.section("grad_scaler").declare(_SCALER).check_closed()
    if has_scaler and scaler["enabled"]:
        initial = scaler.trace(scaler["init_scale"], "init_scale", config.trace(None, "torch_amp"))
        stated = [key for key in ("growth_factor", "backoff_factor", "growth_interval") if key in scaler]
        options["loss_scale"] = {**dynamic_scale_from(initial), **{key: scaler.take(key) for key in stated}}
    return options
