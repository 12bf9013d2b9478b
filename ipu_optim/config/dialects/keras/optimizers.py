"""A Keras optimizer's algorithm, and the settings that all of them have."""

from __future__ import annotations

import enum
from typing import Any

import msgspec
from typing_extensions import Annotated

from ipu_optim.config.dialects._shared import keras_clipping, unless_zero
from ipu_optim.config.dialects.keras.objects import is_stock
from ipu_optim.config.document import normalize_key
from ipu_optim.config.section import Declaration, Request, Section, argument
from ipu_optim.schema import Count, Fraction, NonNegative, Positive

_CLIPPING = ("clipvalue", "clipnorm", "global_clipnorm")
COMMON: Declaration = {
    **dict.fromkeys(("name", "learning_rate", "lr", "jit_compile"), (Any, None)),
    **dict.fromkeys(("decay", "weight_decay", *_CLIPPING), (NonNegative, 0)),
    "is_legacy_optimizer": (bool, False),
    "use_ema": (bool, False),
    "ema_momentum": (Fraction, 0.99),
    "ema_overwrite_frequency": (Count, None),
    "loss_scale_factor": (Positive, None),
    "gradient_accumulation_steps": (Count, None),
}
_EPSILON: Declaration = {"epsilon": (Positive, 1e-7)}
_MOMENTS: Declaration = {"beta_1": (Fraction, 0.9), "beta_2": (Fraction, 0.999), **_EPSILON}
CLASSES: dict[str, Declaration] = {
    "sgd": {"momentum": (Fraction, 0), "nesterov": (bool, False)},
    "adam": {**_MOMENTS, "amsgrad": (bool, False)},
    "adamw": {**_MOMENTS, "amsgrad": (bool, False), "weight_decay": (NonNegative, 0.004)},
    "nadam": _MOMENTS,
    "lamb": _MOMENTS,
    "lion": {"beta_1": (Fraction, 0.9), "beta_2": (Fraction, 0.99)},
    "rmsprop": {"rho": (Fraction, 0.9), "momentum": (Fraction, 0), "centered": (bool, False), **_EPSILON},
    "adagrad": {"initial_accumulator_value": (NonNegative, 0.1), "epsilon": (NonNegative, 1e-7)},
    "adafactor": {
        "beta_2_decay": (Annotated[float, msgspec.Meta(lt=0)], -0.8),
        "epsilon_1": (Positive, 1e-30),
        "epsilon_2": (NonNegative, 1e-3),
        "clip_threshold": (Positive, 1.0),
    },
}
_RENAMED = {
    "beta_1": "beta1",
    "beta_2": "beta2",
    "rho": "decay",
    "epsilon_1": "epsilon",
    "epsilon_2": "min_parameter_scale",
    "clip_threshold": "clipping_threshold",
}
_DECOUPLED_ALREADY = ("adamw", "lion")
_MEASURE_THE_WEIGHT = ("lamb", "adafactor")


class _Generation(enum.Enum):
    """Keras rewrote its optimizers in 2.11, and changed some formulas."""

    LEGACY = "up to 2.10"
    SECOND = "2.11 to 2.15"
    THIRD = "3"


def read_optimizer(serialized: Section, settings: Section, request: Request) -> dict[str, Any]:
    kind = _kind(serialized, settings, request)
    # Of a class that we lack, and that the caller replaces, the usual settings carry over.
    declared = CLASSES[kind] if kind else {key: each for key, each in _MOMENTS.items() if key in settings}
    settings.declare(declared)
    if kind in ("nadam", "adafactor"):
        settings.declare({"schedule_decay" if kind == "nadam" else "relative_step": (Any, None)})
    settings.check_closed(is_replaced=kind is None)
    generation = _generation(serialized, settings, kind)
    options = {_RENAMED.get(key, key): settings.take(key) for key in declared}
    options.update(_formula(kind, settings, generation))
    name = options.pop("optimizer", kind)
    if settings["weight_decay"]:
        name = "adamw" if name == "adam" else name
        options["weight_decay"] = settings.take("weight_decay")
        if (request.optimizer or name) in _MEASURE_THE_WEIGHT:
            options["decay_first"] = settings.trace(True, "weight_decay")
        elif (request.optimizer or name) not in _DECOUPLED_ALREADY:
            options["decoupled_decay"] = settings.trace(True, "weight_decay")
    return {"optimizer": serialized.trace(name, "class_name"), **options, **_common(settings, request, generation)}


def _kind(serialized: Section, settings: Section, request: Request) -> str | None:
    kind = normalize_key(serialized["class_name"])
    if settings.mentions("is_legacy_optimizer") and kind.startswith("custom>"):  # As Keras 2.11 names its own.
        kind = kind[len("custom>") :]
    if kind in CLASSES and is_stock(serialized):
        return kind
    if not request.optimizer:
        known = ", ".join(CLASSES)
        serialized.refuse(
            "class_name",
            f"only Keras's own {known} are read. Replace it with {argument('optimizer')}, or let ipu-optim audit find "
            "the factory for the program that has this class.",
        )
    return None


def _generation(serialized: Section, settings: Section, kind: str | None) -> _Generation:
    if settings["is_legacy_optimizer"] or "legacy" in serialized["module"]:
        return _Generation.LEGACY
    if any(map(settings.mentions, ("jit_compile", "is_legacy_optimizer"))):
        return _Generation.SECOND
    if any(map(settings.mentions, ("decay", "schedule_decay", "lr"))):
        return _Generation.LEGACY
    if settings["clipvalue"] and (settings["clipnorm"] or settings["global_clipnorm"]):  # Keras 3 refuses that.
        return _Generation.SECOND if settings.mentions("use_ema") else _Generation.LEGACY
    is_sure = serialized["module"] or any(map(settings.mentions, ("use_ema", "weight_decay", "loss_scale_factor")))
    if not is_sure and (kind in ("nadam", "adagrad") or (kind == "rmsprop" and not settings["momentum"])):
        problem = (
            "has another formula since Keras 2.11, and the config does not show its version. Add what Keras would have "
            f"written: {settings.name('decay')}=0 for an older one, or {settings.name('use_ema')}=false for a newer."
        )
        serialized.cannot_honour("class_name", problem, can_be_ignored=False)
    return _Generation.THIRD


def _formula(kind: str | None, settings: Section, generation: _Generation) -> dict[str, Any]:
    """Return the options that make our algorithm compute what Keras's does."""
    is_legacy = generation is _Generation.LEGACY
    if kind == "sgd":
        with_momentum = {"optimizer": "sgdm", "rate_in_momentum": True}
        return with_momentum if settings["momentum"] else {"momentum": None, "nesterov": None}
    if kind == "rmsprop":
        inside = settings.trace(settings["momentum"] > 0, "momentum") if is_legacy else True
        return {"initial_mean_square": 0, "epsilon_inside_root": inside}
    if kind == "adagrad" and not is_legacy:  # Epsilon is under the root, and so a part of the sum.
        keys = "initial_accumulator_value", "epsilon"
        return {keys[0]: settings.trace(settings[keys[0]] + settings[keys[1]], *keys), "epsilon": None}
    if kind == "nadam" and is_legacy:
        key = "schedule_decay" if "schedule_decay" in settings else "decay"
        decay = settings.declare({key: (NonNegative, 0.004)})[key]
        return {"momentum_decay": settings.trace(max(decay, 1e-30), key)}  # Unset, ours is another formula.
    if kind == "nadam":
        return {"momentum_decay": 1}
    if kind == "adafactor":  # Keras limits the rate whatever relative_step says.
        exponent = settings.trace(-settings["beta_2_decay"], "beta_2_decay")
        factoring = {"min_dim_size_to_factor": 1, "factored_axes": "last"}
        return {"beta_2_decay": None, "decay_exponent": exponent, "relative_step": True, **factoring}
    return {}


def _common(settings: Section, request: Request, generation: _Generation) -> dict[str, Any]:
    options = keras_clipping(settings, request, is_legacy=generation is _Generation.LEGACY)
    if settings["use_ema"]:
        start = 1 if generation is _Generation.THIRD else None  # Keras 3 starts from the first update's result.
        options["moving_average"] = {"decay": settings.take("ema_momentum"), "start_step": start}
        if "ema_overwrite_frequency" in settings:
            problem = "cannot be honoured: the average does not replace the weights during training."
            settings.cannot_honour("ema_overwrite_frequency", problem)
        if (settings["gradient_accumulation_steps"] or 1) > 1 and "moving_average" not in request.options:
            cause = "with gradient_accumulation_steps, Keras moves its average at every batch, and ours at every update"
            settings.cannot_honour("use_ema", f"cannot be honoured: {cause}. Pass moving_average for ours.")
    return {
        **options,
        "loss_scale": unless_zero(settings, "loss_scale_factor"),
        "gradient_accumulation_count": unless_zero(settings, "gradient_accumulation_steps"),
    }
