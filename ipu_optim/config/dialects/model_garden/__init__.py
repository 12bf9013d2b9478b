"""TensorFlow Model Garden: a whole experiment file, or a bare `optimizer_config`."""

from __future__ import annotations

from typing import Any, Iterable, Mapping

from ipu_optim.config.dialects._evidence import Fit, by_common_keys, concerns_the_update, has_any
from ipu_optim.config.dialects._shared import passed_total, unless_zero
from ipu_optim.config.dialects.model_garden.blocks import AMOUNT, FROM_BASE, LABELS, renamed
from ipu_optim.config.dialects.model_garden.optimizers import OPTIMIZERS, read_optimizer
from ipu_optim.config.dialects.model_garden.rates import SCHEDULES, read_rate, read_warmup
from ipu_optim.config.document import Document, lookup, normalize_key
from ipu_optim.config.section import Declaration, Request, Section, Traced, argument
from ipu_optim.schema import Fraction, Steps

SETTINGS: Declaration = {}

_PARTS = ("optimizer", "learning_rate", "warmup", "ema")
_SECTIONS = ("trainer", "task", "runtime")
_EMA: Declaration = {"average_decay": (Fraction, 0.99), "start_step": (Steps, 0), "dynamic_decay": (bool, True)}


def recognises(data: Mapping[Any, Any]) -> Fit:
    if lookup(data, "trainer", "optimizer_config") is not None:
        return Fit.SURE
    if has_any(data, "optimizer_config"):
        block = lookup(data, "optimizer_config")
        return Fit.SURE if not block or has_any(block, *_PARTS) else Fit.NO
    optimizer, rate = lookup(data, "optimizer"), lookup(data, "learning_rate")
    if optimizer is None and rate is None:  # A fragment of an experiment.
        signs = [("runtime",), ("task", "model"), ("task", "train_data")]
        is_fragment = any(isinstance(lookup(data, *path), dict) for path in signs)
        return Fit.LIKELY if is_fragment and not any(map(concerns_the_update, map(normalize_key, data))) else Fit.NO
    if not isinstance(optimizer, (dict, type(None))) or (optimizer is None and has_any(rate, "schedule")):
        return Fit.NO
    is_nested = isinstance(lookup(optimizer, "optimizer"), dict)
    if is_nested or _has_block(optimizer, OPTIMIZERS) or _has_block(rate, SCHEDULES):
        return Fit.SURE
    # Many programs name their optimizer by a `type`, and have its settings beside that, or under `params`.
    typed = [part for part in (optimizer, rate) if isinstance(part, dict)]
    if not typed or any(list(map(normalize_key, part)) != ["type"] for part in typed):
        return Fit.NO
    return by_common_keys(data, (*_PARTS, *_SECTIONS), names_optimizer=True)


def _has_block(part: Any, kinds: Iterable[str]) -> bool:
    """Whether a part keeps its settings under the name of a type."""
    return any(isinstance(lookup(part, kind), dict) for kind in kinds) or has_any(
        part, normalize_key(lookup(part, "type"))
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
    rate = {}
    if not request.has_rate:
        warmup = read_warmup(parts["warmup"])
        schedule = read_rate(parts["learning_rate"], warmup["steps"].value if warmup else 0)
        rate = {"learning_rate": schedule, "warmup": warmup}
    options = read_optimizer(parts["optimizer"], request, rate)
    if "ema" in root:
        options["moving_average"] = _moving_average(root.section("ema"))
    options["total_steps"] = passed_total(request) or unless_zero(trainer, "train_steps")
    options["loss_scale"] = _loss_scale(config.section("runtime"))
    losses = config.section("task").section("losses").declare({"l2_weight_decay": AMOUNT})
    if losses["l2_weight_decay"]:
        cause = "it is a term of the loss, for the weights that the model's layers choose"
        fix = "Give your layers the regularizer l2(l2_weight_decay / 2), and then ignore the key."
        losses.cannot_honour("l2_weight_decay", f"cannot be honoured: {cause}. {fix}")
    if "trainer" in config and not request.has_base:
        _refuse_inherited(root, options, request)
    return options


def _optimizer_config(config: Section, trainer: Section) -> Section:
    if "optimizer_config" in config:
        root = config.section("optimizer_config")
    elif isinstance(lookup(config.data, "optimizer", "optimizer"), dict):
        root = config.declare({"optimizer": (Any, None)}).section("optimizer")
    elif "optimizer_config" not in trainer and any(key in config for key in _PARTS):
        root = config.declare(dict.fromkeys(_SECTIONS, (Any, None)))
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
        root.lacks([parts[key].name("type") if key in root else root.name(key) for key in absent], FROM_BASE)


def _moving_average(block: Section) -> dict[str, Any]:
    block.declare({**_EMA, **LABELS, "trainable_weights_only": (bool, True)}).check_closed()
    if not block["trainable_weights_only"]:
        block.cannot_honour("trainable_weights_only", "cannot be honoured: only the weights that train are averaged.")
    return renamed(block, _EMA)


def _loss_scale(runtime: Section) -> Traced | None:
    """Model Garden scales the loss only in float16, and then dynamically unless told otherwise."""
    runtime.declare({"loss_scale": (Any, None), "mixed_precision_dtype": (str, "")})
    if runtime["mixed_precision_dtype"].lower() == "float16":
        scale = "dynamic" if runtime["loss_scale"] is None else runtime["loss_scale"]
        return runtime.trace(scale, "loss_scale", "mixed_precision_dtype")
    if "loss_scale" in runtime:
        runtime.warn("loss_scale", "is not used, as in Model Garden: mixed_precision_dtype is not float16.")
    return None


def _refuse_inherited(root: Section, options: Mapping[str, Any], request: Request) -> None:
    """Refuse to guess the absent settings that experiments are known to change from their classes' defaults."""

    def refuse(section: Section, key: str, default: str) -> None:
        fix = f"Set it, or pass that experiment's optimizer_config as {argument('base')}. Otherwise {default}."
        section.cannot_honour(key, f"is not set, so the file's experiment decides it. {fix}")

    kind = normalize_key(lookup(root.data, "optimizer", "type"))
    decay_key, clip_key = "weight_decay_rate", "gradient_clip_norm"
    if kind == "adamw_experimental":
        decay_key, clip_key = "weight_decay", "global_clipnorm"
    candidates = [("optimizer", decay_key, "weight_decay"), ("optimizer", clip_key, "clip_norm")]
    if normalize_key(lookup(root.data, "learning_rate", "type")) == "polynomial":
        candidates.append(("learning_rate", "end_learning_rate", "learning_rate.final"))
    for part, key, option in candidates:
        value, section = lookup(options, *option.split(".")), root.section(part)
        if value and not value.origins and option not in request.options:
            name = request.optimizer if request.optimizer and request.optimizer in section else section.raw("type")
            refuse(section.section(str(name or request.optimizer)), key, f"it would be {value.value:g}")
    if not (root.mentions("warmup") or request.has_rate or request.options & {"warmup", "warmup_steps"}):
        refuse(root, "warmup", "there would be no warm-up")
