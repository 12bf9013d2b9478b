"""A serialized Keras optimizer, from Keras 2 or 3: by itself, or inside what a compiled model saves."""

from __future__ import annotations

from typing import Any, Mapping

from ipu_optim.config.dialects._evidence import Fit, has_any
from ipu_optim.config.dialects._shared import dynamic_scale_from, passed_total
from ipu_optim.config.dialects.keras.objects import settings_of
from ipu_optim.config.dialects.keras.optimizers import CLASSES, COMMON, read_optimizer
from ipu_optim.config.dialects.keras.rates import read_rate
from ipu_optim.config.document import lookup, normalize_key
from ipu_optim.config.section import Declaration, Request, Section
from ipu_optim.schema import Count, Positive

SETTINGS: Declaration = {}

_PLACES = (
    (),
    ("optimizer",),
    ("optimizer_config",),  # An HDF5 file's training_config.
    ("training_config", "optimizer_config"),
    ("modeltopology", "training_config", "optimizer_config"),  # A model that was converted for TensorFlow.js.
    ("compile_config", "optimizer"),  # A `.keras` file's config.json.
)
_WRAPPER: Declaration = {
    "inner_optimizer": (Any, None),
    "dynamic": (bool, True),
    "initial_scale": (Positive, 2**15),
    "dynamic_growth_steps": (Count, 2000),
    "name": (Any, None),
}


def recognises(data: Mapping[Any, Any]) -> Fit:
    return Fit.NO if _place(data) is None else Fit.SURE


def _place(data: Mapping[Any, Any]) -> tuple[str, ...] | None:
    return next((path for path in _PLACES if _is_optimizer(lookup(data, *path))), None)


def _is_optimizer(data: Any) -> bool:
    """Layers and losses are serialized in the same form."""
    name, settings = lookup(data, "class_name"), lookup(data, "config")
    if not (isinstance(name, str) and isinstance(settings, dict)):
        return False
    return normalize_key(name) in CLASSES or has_any(settings, "learning_rate", "lr", "inner_optimizer")


def translate(config: Section, request: Request) -> dict[str, Any]:
    serialized = config
    for key in _place(config.data) or ():
        serialized = serialized.declare({key: (Any, None)}).section(key)
    scale = None
    if normalize_key(serialized.raw("class_name")).startswith("lossscaleoptimizer"):
        wrapper = settings_of(serialized).declare(_WRAPPER).check_closed()
        scale, serialized = _loss_scale(wrapper), wrapper.section("inner_optimizer")
    settings = settings_of(serialized).declare(COMMON)
    options = read_optimizer(serialized, settings, request)
    if not request.has_rate:
        options.update(read_rate(settings, serialized.raw("class_name")))
    if scale is not None:  # The wrapper takes the place of the optimizer's own factor.
        options["loss_scale"] = scale
    return {**options, "total_steps": passed_total(request)}


def _loss_scale(wrapper: Section) -> Any:
    initial = wrapper.take("initial_scale")
    if not wrapper["dynamic"]:
        return initial
    interval = wrapper.take("dynamic_growth_steps") if "dynamic_growth_steps" in wrapper else None
    return {**dynamic_scale_from(initial), "growth_interval": interval}
