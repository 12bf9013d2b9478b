"""TensorFlow Model Garden: a whole experiment file, or a bare `optimizer_config`."""

from __future__ import annotations

from typing import Any, Mapping, Tuple

from ipu_optim.config.dialects._shared import Share, has_any, passed_total, unless_zero
from ipu_optim.config.document import Document, fold, lookup
from ipu_optim.config.section import Declaration, Request, Section, Traced, argument
from ipu_optim.schema import REQUIRED, Count, Fraction, NonNegative, Patterns, Positive, Steps

SETTINGS: Declaration = {}

_FROM_BASE = (
    "Model Garden lays a file over an experiment that is defined in Python. Complete the file, or pass that "
    f"experiment's optimizer_config as {argument('base')}."
)
_PARTS = ("optimizer", "learning_rate", "warmup", "ema")
_LABELS: Declaration = dict.fromkeys(("name", "jit_compile"), (Any, None))
_CLIPPING: Declaration = dict.fromkeys(("clipnorm", "clipvalue", "global_clipnorm"), (NonNegative, 0))
_NAMES, _AMOUNT = (Patterns, ()), (NonNegative, 0)
_SGD: Declaration = {"momentum": (Fraction, 0), "nesterov": (bool, False)}
_BETAS: Declaration = {"beta_1": (Fraction, 0.9), "beta_2": (Fraction, 0.999)}
_ADAM: Declaration = {**_BETAS, "epsilon": (Positive, 1e-7), "amsgrad": (bool, False)}
_DECAY: Declaration = {"weight_decay_rate": _AMOUNT, "exclude_from_weight_decay": _NAMES}
_LAYERWISE: Declaration = {**_DECAY, "exclude_from_layer_adaptation": _NAMES}
_OPTIMIZERS: dict[str, Declaration] = {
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
    "adamw_experimental": {**_ADAM, "weight_decay": _AMOUNT},
}
_USUAL: Declaration = {**_SGD, **_ADAM, **_DECAY, "weight_decay": _AMOUNT}
"""The settings that carry over from an optimizer that we lack to the one that replaces it."""
_RENAMED = {
    "beta_1": "beta1",
    "beta_2": "beta2",
    "weight_decay_rate": "weight_decay",
    "eeta": "trust_coefficient",
    "classic_momentum": "rate_in_momentum",
    "rho": "decay",
    "learning_rate": "value",
    "initial_learning_rate": "initial",
    "end_learning_rate": "final",
    "average_decay": "decay",
}
_INITIAL: Declaration = {"initial_learning_rate": (NonNegative, REQUIRED)}
_OFFSET: Declaration = {"offset": (Steps, 0)}
_OVER_STEPS: Declaration = {**_INITIAL, "decay_steps": (Positive, REQUIRED), **_OFFSET}
_POWER: Declaration = {**_INITIAL, "power": (float, -0.5)}
_POINTS: Declaration = {
    "boundaries": (Tuple[Steps, ...], REQUIRED),
    "values": (Tuple[NonNegative, ...], REQUIRED),
    **_OFFSET,
}
_SCHEDULES: dict[str, tuple[str, Declaration]] = {
    "constant": ("constant", {"learning_rate": (NonNegative, 0.1)}),
    "stepwise": ("stepwise", _POINTS),
    "exponential": ("exponential", {**_OVER_STEPS, "decay_rate": (Share, REQUIRED), "staircase": (bool, False)}),
    "polynomial": (
        "polynomial",
        {**_OVER_STEPS, "end_learning_rate": (NonNegative, 1e-4), "power": (NonNegative, 1), "cycle": (bool, False)},
    ),
    "cosine": ("cosine", {**_OVER_STEPS, "alpha": _AMOUNT}),
    "power": ("power", _POWER),
    "power_linear": (
        "power",
        {**_POWER, **_OFFSET, "total_decay_steps": (Count, REQUIRED), "linear_decay_fraction": (Share, 0.1)},
    ),
    "power_with_offset": ("power", {**_POWER, **_OFFSET, "pre_offset_learning_rate": (NonNegative, 1e6)}),
    "step_cosine_with_offset": ("interpolated", _POINTS),
}
_WARMUPS: dict[str, Declaration] = {
    "linear": {"warmup_steps": (Steps, REQUIRED), "warmup_learning_rate": _AMOUNT},
    "polynomial": {"warmup_steps": (Steps, REQUIRED), "power": (Positive, 1)},
}
_EMA: Declaration = {"average_decay": (Fraction, 0.99), "start_step": (Steps, 0), "dynamic_decay": (bool, True)}


def recognises(data: Mapping[Any, Any]) -> bool:
    if lookup(data, "trainer", "optimizer_config") is not None or has_any(data, "optimizer_config"):
        return True
    optimizer, rate = lookup(data, "optimizer"), lookup(data, "learning_rate")
    if optimizer is None and rate is None:  # A fragment of an experiment.
        signs = [("runtime",), ("task", "model"), ("task", "train_data")]
        return any(isinstance(lookup(data, *path), dict) for path in signs)
    if isinstance(optimizer, dict):
        return has_any(optimizer, "type", "optimizer", *_OPTIMIZERS)
    return (
        optimizer is None
        and isinstance(rate, dict)
        and has_any(rate, "type", *_SCHEDULES)
        and not has_any(rate, "schedule")
    )


def aligned(first: Document, second: Document) -> list[Document]:
    """Give a file and its base the same layout, so that one can be laid over the other."""
    layout = ("trainer", "optimizer_config")
    depths = [_depth(document.data) for document in (first, second)]
    documents = []
    for document, depth in zip((first, second), depths):
        for key in layout[::-1][depth : max(depths)]:
            document = document.under(key)
        documents.append(document)
    return documents


def _depth(data: Mapping[Any, Any]) -> int:
    """Return how many levels down the optimizer's settings belong."""
    if has_any(data, *_PARTS):
        return 0
    return 1 if has_any(data, "optimizer_config") else 2


def translate(config: Section, request: Request) -> dict[str, Any]:
    trainer = config.section("trainer").declare({"train_steps": (Steps, 0)})
    root = _optimizer_config(config, trainer)
    parts = {key: root.section(key).declare({"type": (str, None)}) for key in _PARTS[:3]}
    _require_types(root, parts, request)
    options = _optimizer(parts["optimizer"], request)
    if not request.has_rate:
        warmup = _warmup(parts["warmup"])
        rate = _rate(parts["learning_rate"], warmup["steps"].value if warmup else 0)
        options.update(learning_rate=rate, warmup=warmup)
    if "ema" in root:
        options["moving_average"] = _moving_average(root.section("ema"))
    options["total_steps"] = passed_total(request) or unless_zero(trainer, "train_steps")
    options["loss_scale"] = _loss_scale(config.section("runtime"))
    losses = config.section("task").section("losses").declare({"l2_weight_decay": _AMOUNT})
    if losses["l2_weight_decay"]:
        losses.warn("l2_weight_decay", "is a term of the task's loss, not of the optimizer. Add it to your loss.")
    if "trainer" in config and not request.has_base:
        _warn_of_inherited(root, options, request)
    return options


def _optimizer_config(config: Section, trainer: Section) -> Section:
    if "optimizer_config" in config:
        root = config.section("optimizer_config")
    elif isinstance(lookup(config.data, "optimizer", "optimizer"), dict):
        root = config.declare({"optimizer": (Any, None)}).section("optimizer")
    elif "optimizer_config" not in trainer and any(key in config for key in _PARTS):
        root = config.declare(dict.fromkeys(("trainer", "task", "runtime"), (Any, None)))
    else:
        root = trainer.section("optimizer_config")
    return root.declare(dict.fromkeys(_PARTS, (Any, None))).check_closed()


def _require_types(root: Section, parts: Mapping[str, Section], request: Request) -> None:
    needed = {
        "optimizer": not request.optimizer,
        "learning_rate": not request.has_rate,
        "warmup": not request.has_rate and parts["warmup"].data and not parts["warmup"].mentions("type"),
    }
    absent = [key for key, part in parts.items() if needed[key] and "type" not in part]
    if absent:
        root.lacks([parts[key].name("type") if key in root else root.name(key) for key in absent], _FROM_BASE)


def _block(part: Section, kind: str, declaration: Declaration) -> Section:
    """Return the sub-block that `type` names. Its siblings are other types' settings, and are ignored."""
    for key in part.declare({kind: (Any, None)}).check_open().undeclared():
        if not isinstance(part.raw(key), dict):
            part.refuse(key, f"a type's settings go in a block of its name. Move it to {part.name(kind)}.")
    block = part.section(kind).declare({**declaration, **_LABELS}).check_closed()
    absent = [block.name(key) for key, (_, default) in declaration.items() if default is REQUIRED and key not in block]
    if absent:
        block.lacks(absent, _FROM_BASE)
    return block


def _renamed(block: Section, declaration: Declaration) -> dict[str, Any]:
    return {_RENAMED.get(key, key): block.take(key) for key in declaration}


def _optimizer(part: Section, request: Request) -> dict[str, Any]:
    if "type" not in part and request.optimizer not in _OPTIMIZERS:
        return {}
    # An optimizer that the caller names takes the settings of the file's, unless it has a block of its own.
    inherits = "type" in part and request.optimizer != fold(part["type"])
    known = [kind for kind in _OPTIMIZERS if kind != request.optimizer or kind in part or not inherits]
    kind = part.optimizer("type", known, request)
    declaration = _OPTIMIZERS[kind] if kind else _USUAL
    block = _block(part, kind or part["type"], {**_CLIPPING, "decay": _AMOUNT, **declaration})
    if not kind:
        declaration = {key: value for key, value in declaration.items() if key in block}
    options = {**_renamed(block, declaration), **_clipping(block, kind)}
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
    if block["decay"]:
        block.warn("decay", "is not honoured: Keras would also divide the rate by 1 + decay * step.")
    return {"optimizer": part.trace(name or None, "type"), **options}


def _clipping(block: Section, kind: str | None) -> dict[str, Any]:
    if kind == "adamw_experimental" and not block.mentions("global_clipnorm"):
        block.declare({"global_clipnorm": (NonNegative, 1.0)})
    keys = ["global_clipnorm", "gradient_clip_norm"] if kind == "adamw" else ["global_clipnorm"]
    limits = [block.take(key) for key in keys if block[key]]
    if block["clipvalue"] and (block["clipnorm"] or block["global_clipnorm"]):
        block.warn("clipvalue", "is applied after the limit on the norm here, and before it in Keras.")
    return {
        "clip_norm": min(limits, key=lambda limit: limit.value, default=None),
        "clip_tensor_norm": unless_zero(block, "clipnorm"),
        "clip_value": unless_zero(block, "clipvalue"),
    }


def _excluded(block: Section) -> Traced:
    """In Model Garden's AdamW, the include list only takes back exclusions."""
    include, exclude = keys = "include_in_weight_decay", "exclude_from_weight_decay"
    if not block[exclude]:
        if block[include] and block["weight_decay_rate"]:
            block.warn(include, f"has no effect without {exclude}: every variable decays, as in Model Garden.")
        return block.take(exclude)
    for key in keys:
        if isinstance(block.raw(key), str):
            block.warn(key, "is read as one pattern. Model Garden reads each letter as one, so results may differ.")
    if not block[include]:
        return block.take(exclude)
    not_included = rf"^(?=.*:\d+$)(?!.*(?:{'|'.join(block[include])}))"
    return block.trace([f"{not_included}.*(?:{pattern})" for pattern in block[exclude]], *keys)


def _warmup(part: Section) -> dict[str, Any] | None:
    if "type" not in part:
        return None
    kind = part.choice("type", _WARMUPS)
    block = _block(part, kind, _WARMUPS[kind])
    ramp: dict[str, Any] = {"steps": block.take("warmup_steps"), "mode": "join"}
    if kind == "linear":
        ramp["initial"] = block.take("warmup_learning_rate")
    else:
        ramp.update(power=block.take("power"), min_step=1)
    return ramp if block["warmup_steps"] else None


def _rate(part: Section, warmup_steps: int) -> Any:
    kind = part.choice("type", _SCHEDULES)
    name, declaration = _SCHEDULES[kind]
    block = _block(part, kind, declaration)
    if kind == "constant":
        return block.take("learning_rate")
    rate = {"schedule": part.trace(name, "type"), **_renamed(block, declaration)}
    if "decay_steps" in rate and block["offset"] > warmup_steps:
        rate["before_offset"] = "extrapolate"
    if kind == "cosine":
        rate["final"] = block.trace(block["initial_learning_rate"] * block["alpha"], rate.pop("alpha"))
    elif kind == "power_linear":
        end, share = rate.pop("total_decay_steps"), rate.pop("linear_decay_fraction")
        if share.value:
            steps = max(end.value * share.value, 1)
            rate["cooldown_start"] = block.trace(end.value - steps, end, share)
            rate["cooldown_steps"] = block.trace(steps, end, share)
    elif kind == "power_with_offset":
        rate["before_offset"] = rate["maximum"] = rate.pop("pre_offset_learning_rate")
        if "pre_offset_learning_rate" not in block and warmup_steps <= block["offset"]:
            block.warn("pre_offset_learning_rate", "is not set, so up to the offset the rate is Model Garden's 1e6.")
    elif kind == "step_cosine_with_offset":
        rate["shape"] = "cosine"
        if block["boundaries"] and block["boundaries"][0]:
            block.warn("boundaries", "starts above 0. The first rate is held until then; Model Garden falls at once.")
    return rate


def _moving_average(block: Section) -> dict[str, Any]:
    block.declare({**_EMA, **_LABELS, "trainable_weights_only": (bool, True)}).check_closed()
    if not block["trainable_weights_only"]:
        block.warn("trainable_weights_only", "is not honoured: only the weights that train are averaged.")
    return _renamed(block, _EMA)


def _loss_scale(runtime: Section) -> Traced | None:
    """Model Garden scales the loss only in float16, and then dynamically unless told otherwise."""
    runtime.declare({"loss_scale": (Any, None), "mixed_precision_dtype": (str, "")})
    if runtime["mixed_precision_dtype"].lower() == "float16":
        scale = "dynamic" if runtime["loss_scale"] is None else runtime["loss_scale"]
        return runtime.trace(scale, "loss_scale", "mixed_precision_dtype")
    if "loss_scale" in runtime:
        runtime.warn("loss_scale", "is not used, as in Model Garden: mixed_precision_dtype is not float16.")
    return None


def _warn_of_inherited(root: Section, options: Mapping[str, Any], request: Request) -> None:
    """Name the absent settings that experiments are known to change from their classes' defaults."""
    candidates = {"weight_decay_rate": options.get("weight_decay"), "gradient_clip_norm": options.get("clip_norm")}
    if fold(lookup(root.data, "learning_rate", "type")) == "polynomial":
        candidates["end_learning_rate"] = lookup(options, "learning_rate", "final")
    assumed = [f"{key} {each.value:g}" for key, each in candidates.items() if each and not each.origins]
    if not root.mentions("warmup") and not request.has_rate:
        assumed.append("no warmup")
    if assumed:
        fix = f"If the file's experiment sets these, pass its optimizer_config as {argument('base')}."
        root.note(f"Model Garden's class defaults are assumed: {', '.join(assumed)}. {fix}")
