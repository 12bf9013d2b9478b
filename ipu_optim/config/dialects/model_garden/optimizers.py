"""The `optimizer` part."""

from __future__ import annotations

from typing import Any

from ipu_optim.config.dialects._shared import apps_patterns, divide_by_time, keras_clipping
from ipu_optim.config.dialects.model_garden.blocks import AMOUNT, renamed, typed_block
from ipu_optim.config.document import normalize_key
from ipu_optim.config.section import Declaration, Request, Section, Traced
from ipu_optim.schema import Fraction, NonNegative, Patterns, Positive

_CLIPPING: Declaration = dict.fromkeys(("clipnorm", "clipvalue", "global_clipnorm"), (NonNegative, 0))
_NAMES = (Patterns, ())
_SGD: Declaration = {"momentum": (Fraction, 0), "nesterov": (bool, False)}
_BETAS: Declaration = {"beta_1": (Fraction, 0.9), "beta_2": (Fraction, 0.999)}
_ADAM: Declaration = {**_BETAS, "epsilon": (Positive, 1e-7), "amsgrad": (bool, False)}
_DECAY: Declaration = {"weight_decay_rate": AMOUNT, "exclude_from_weight_decay": _NAMES}
_LAYERWISE: Declaration = {**_DECAY, "exclude_from_layer_adaptation": _NAMES}
OPTIMIZERS: dict[str, Declaration] = {
    "sgd": _SGD,
    "adam": _ADAM,
    "adamw": {**_ADAM, **_DECAY, "include_in_weight_decay": _NAMES, "gradient_clip_norm": (NonNegative, 1.0)},
    "lamb": {**_BETAS, "epsilon": (Positive, 1e-6), **_LAYERWISE},
    "lars": {
        **_SGD,
        "momentum": (Fraction, 0.9),
        "eeta": (Positive, 0.001),
        "classic_momentum": (bool, True),
        **_LAYERWISE,
    },
    "rmsprop": {
        "rho": (Fraction, 0.9),
        "momentum": (Fraction, 0),
        "epsilon": (Positive, 1e-7),
        "centered": (bool, False),
    },
    "adagrad": {"initial_accumulator_value": (NonNegative, 0.1), "epsilon": (NonNegative, 1e-7)},
    "sgd_experimental": _SGD,
    "adam_experimental": _ADAM,
    "adamw_experimental": {**_ADAM, "weight_decay": AMOUNT},
}
_USUAL: Declaration = {**_SGD, **_ADAM, **_DECAY, "weight_decay": AMOUNT}
"""The settings that carry over from an optimizer that we lack to the one that replaces it."""


def read_optimizer(part: Section, request: Request, rate: dict[str, Any]) -> dict[str, Any]:
    """Return the optimizer's options, and those in `rate` as its `decay` leaves them."""
    if "type" not in part and request.optimizer not in OPTIMIZERS:
        return rate
    # An optimizer that the caller names takes the settings of the file's, unless it has a block of its own.
    inherits = "type" in part and request.optimizer != normalize_key(part["type"])
    known = [kind for kind in OPTIMIZERS if kind != request.optimizer or kind in part or not inherits]
    kind = part.optimizer("type", known, request)
    declaration = OPTIMIZERS[kind] if kind else _USUAL
    block = typed_block(part, kind or part["type"], {**_CLIPPING, "decay": AMOUNT, **declaration}, is_replaced=not kind)
    if not kind:
        declaration = {key: value for key, value in declaration.items() if key in block}
    options = {**renamed(block, declaration), **_clipping(block, kind, request), **rate}
    name = (kind or "").replace("_experimental", "")
    if name == "sgd" and (block["momentum"] or request.optimizer == "sgdm"):
        name, options["rate_in_momentum"] = "sgdm", True
    elif name == "sgd":
        options.update(momentum=None, nesterov=None)
    elif name == "rmsprop":
        options.update(initial_mean_square=0, epsilon_inside_root=block.trace(block["momentum"] > 0, "momentum"))
    if "exclude_from_layer_adaptation" in options and not block["exclude_from_layer_adaptation"]:
        options["exclude_from_layer_adaptation"] = None
    if kind == "adamw":
        options.update(
            exclude_from_weight_decay=_excluded(block), include_in_weight_decay=None, gradient_clip_norm=None
        )
    if block["decay"] and rate:
        divide_by_time(options, block)
    _check_lists(block, declaration)
    return {"optimizer": part.trace(name or None, "type"), **options}


def _clipping(block: Section, kind: str | None, request: Request) -> dict[str, Any]:
    if kind == "adamw_experimental" and not block.mentions("global_clipnorm"):
        block.declare({"global_clipnorm": (NonNegative, 1.0)})
    options = keras_clipping(block, request, is_legacy=not (kind or "").endswith("_experimental"))
    if kind == "adamw" and block["gradient_clip_norm"]:  # That one comes before all of Keras's.
        limits = filter(None, [options["clip_norm"], block.take("gradient_clip_norm")])
        options["clip_norm"] = min(limits, key=lambda limit: limit.value)
    return options


def _check_lists(block: Section, declaration: Declaration) -> None:
    for key in (key for key, declared in declaration.items() if declared == _NAMES):
        matters = key != "include_in_weight_decay" or block["exclude_from_weight_decay"]
        if matters and isinstance(block.raw(key), str):
            problem = "is one text, and Model Garden takes each letter of it for a pattern. Write it as a list."
            block.cannot_honour(key, problem)


def _excluded(block: Section) -> Traced:
    """In Model Garden's AdamW, the include list only takes back exclusions."""
    include, exclude = keys = "include_in_weight_decay", "exclude_from_weight_decay"
    if not block[exclude]:
        if block[include] and block["weight_decay_rate"]:
            block.warn(include, f"has no effect without {exclude}: every variable decays, as in Model Garden.")
        return block.take(exclude)
    if not block[include]:
        return block.take(exclude)
    not_included = rf"^(?=.*:\d+$)(?!.*(?:{'|'.join(block[include])}))"
    return block.trace(apps_patterns(f"{not_included}.*(?:{pattern})" for pattern in block[exclude]), *keys)
