"""A Keras optimizer's rate: a number, or one of `keras.optimizers.schedules`."""

from __future__ import annotations

from typing import Any, Tuple

from ipu_optim.config.dialects._shared import Share, divide_by_time
from ipu_optim.config.dialects.keras.objects import is_stock, settings_of
from ipu_optim.config.document import normalize_key
from ipu_optim.config.section import Declaration, Section
from ipu_optim.schema import REQUIRED, NonNegative, Positive

_INITIAL: Declaration = {"initial_learning_rate": (NonNegative, REQUIRED)}
_OVER_STEPS: Declaration = {**_INITIAL, "decay_steps": (Positive, REQUIRED)}
_BY_RATE: Declaration = {**_OVER_STEPS, "decay_rate": (NonNegative, REQUIRED), "staircase": (bool, False)}
_SCHEDULES: dict[str, tuple[str, Declaration]] = {
    "ExponentialDecay": ("exponential", _BY_RATE),
    "InverseTimeDecay": ("inverse_time", _BY_RATE),
    "PiecewiseConstantDecay": (
        "stepwise",
        dict.fromkeys(("boundaries", "values"), (Tuple[NonNegative, ...], REQUIRED)),
    ),
    "PolynomialDecay": (
        "polynomial",
        {**_OVER_STEPS, "end_learning_rate": (NonNegative, 1e-4), "power": (NonNegative, 1), "cycle": (bool, False)},
    ),
    "CosineDecay": (
        "cosine",
        {
            **_OVER_STEPS,
            "alpha": (NonNegative, 0),
            "warmup_target": (NonNegative, None),
            "warmup_steps": (NonNegative, 0),
        },
    ),
    "CosineDecayRestarts": (
        "cosine_restarts",
        {
            **_INITIAL,
            "first_decay_steps": (Positive, REQUIRED),
            "t_mul": (Positive, 2),
            "m_mul": (Share, 1),
            "alpha": (NonNegative, 0),
        },
    ),
}
_RENAMED = {
    "initial_learning_rate": "initial",
    "end_learning_rate": "final",
    "first_decay_steps": "period",
    "t_mul": "period_growth",
    "m_mul": "peak_decay",
}


def read_rate(settings: Section, optimizer: str) -> dict[str, Any]:
    key, name = "lr" if "lr" in settings else "learning_rate", normalize_key(optimizer)
    if key == "lr" and "learning_rate" in settings:
        settings.warn("learning_rate", "is not used, as in Keras 2.6: lr is set too.")
    decays = settings["decay"] and name != "nadam"  # Nadam's `decay` is that of its momentum.
    if isinstance(settings.raw(key), dict):
        options = _schedule(settings.section(key))
        if "gradient_accumulation_steps" in settings:
            _count_batches(options, settings)
        if decays:
            divide_by_time(options, settings)
        return options
    rate = settings.declare({key: (NonNegative, {"sgd": 0.01}.get(name, 0.001))}).take(key)
    if not decays:
        return {"learning_rate": rate}
    falling = {"schedule": "inverse_time", "initial": rate, "decay_rate": settings.take("decay"), "decay_steps": 1}
    return {"learning_rate": falling}


def _count_batches(options: dict[str, Any], settings: Section) -> None:
    """Keras reads its schedule at the number of an update's last batch: `count * step + count - 1`."""
    count, rate, ramp = settings.take("gradient_accumulation_steps"), options["learning_rate"], options["warmup"]
    lead = count.value - 1
    if not lead:
        return
    length = ramp["steps"].value if ramp else 0
    rate.update(speed=count, offset=settings.trace(length - lead, count))
    options["warmup"] = None
    if length > lead:
        start, peak, steps = ramp["initial"], rate["initial"], (length - lead) / count.value
        first = settings.trace(start.value + (peak.value - start.value) * lead / length, start, count)
        if steps < 1:  # Only the first update falls into the warm-up.
            rate["before_offset"] = first
        else:
            options["warmup"] = {"steps": settings.trace(steps, ramp["steps"], count), "mode": "join", "initial": first}


def _schedule(serialized: Section) -> dict[str, Any]:
    block = settings_of(serialized)
    kind = next((name for name in _SCHEDULES if name.lower() == normalize_key(serialized["class_name"])), None)
    if kind is None or not is_stock(serialized):
        known = ", ".join(_SCHEDULES)
        serialized.refuse("class_name", f"only Keras's own {known} are read. Pass the schedule as learning_rate=.")
    name, declaration = _SCHEDULES[kind]
    block.declare({**declaration, "name": (Any, None)}).check_closed()
    rate: dict[str, Any] = {_RENAMED.get(key, key): block.take(key) for key in declaration}
    warmup = None
    if name == "stepwise":
        rate["boundaries"] = block.trace([int(step) for step in block["boundaries"]], "boundaries")
    if name == "cosine":
        target, steps = rate.pop("warmup_target"), rate.pop("warmup_steps")
        if target.value is not None:
            warmup = {"steps": steps, "initial": rate["initial"]} if steps.value else None
            rate["initial"] = target
        elif steps.value:
            block.warn("warmup_steps", "is not used, as in Keras: there is no warmup_target.")
    if "alpha" in rate:
        rate["final"] = block.trace(rate["initial"].value * block["alpha"], rate.pop("alpha"))
    return {"learning_rate": {"schedule": serialized.trace(name, "class_name"), **rate}, "warmup": warmup}
