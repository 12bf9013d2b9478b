"""The `learning_rate` and `warmup` parts."""

from __future__ import annotations

from typing import Any, Tuple

from ipu_optim.config.dialects._shared import Share
from ipu_optim.config.dialects.model_garden.blocks import AMOUNT, renamed, typed_block
from ipu_optim.config.section import Declaration, Section
from ipu_optim.schema import REQUIRED, Count, NonNegative, Positive, Steps

_INITIAL: Declaration = {"initial_learning_rate": (NonNegative, REQUIRED)}
_OFFSET: Declaration = {"offset": (Steps, 0)}
_OVER_STEPS: Declaration = {**_INITIAL, "decay_steps": (Positive, REQUIRED), **_OFFSET}
_POWER: Declaration = {**_INITIAL, "power": (float, -0.5)}
_POINTS: Declaration = {
    "boundaries": (Tuple[Steps, ...], REQUIRED),
    "values": (Tuple[NonNegative, ...], REQUIRED),
    **_OFFSET,
}
SCHEDULES: dict[str, tuple[str, Declaration]] = {
    "constant": ("constant", {"learning_rate": (NonNegative, 0.1)}),
    "stepwise": ("stepwise", _POINTS),
    "exponential": ("exponential", {**_OVER_STEPS, "decay_rate": (Share, REQUIRED), "staircase": (bool, False)}),
    "polynomial": (
        "polynomial",
        {**_OVER_STEPS, "end_learning_rate": (NonNegative, 1e-4), "power": (NonNegative, 1), "cycle": (bool, False)},
    ),
    "cosine": ("cosine", {**_OVER_STEPS, "alpha": AMOUNT}),
    "power": ("power", _POWER),
    "power_linear": (
        "power",
        {**_POWER, **_OFFSET, "total_decay_steps": (Count, REQUIRED), "linear_decay_fraction": (Share, 0.1)},
    ),
    "power_with_offset": ("power", {**_POWER, **_OFFSET, "pre_offset_learning_rate": (NonNegative, 1e6)}),
    "step_cosine_with_offset": ("interpolated", _POINTS),
}
_WARMUPS: dict[str, Declaration] = {
    "linear": {"warmup_steps": (Steps, REQUIRED), "warmup_learning_rate": AMOUNT},
    "polynomial": {"warmup_steps": (Steps, REQUIRED), "power": (Positive, 1)},
}


def read_warmup(part: Section) -> dict[str, Any] | None:
    if "type" not in part:
        return None
    kind = part.choice("type", _WARMUPS)
    block = typed_block(part, kind, _WARMUPS[kind])
    ramp: dict[str, Any] = {"steps": block.take("warmup_steps"), "mode": "join"}
    if kind == "linear":
        ramp["initial"] = block.take("warmup_learning_rate")
    else:
        ramp.update(power=block.take("power"), min_step=1)
    return ramp if block["warmup_steps"] else None


def read_rate(part: Section, warmup_steps: int) -> Any:
    kind = part.choice("type", SCHEDULES)
    name, declaration = SCHEDULES[kind]
    block = typed_block(part, kind, declaration)
    if kind == "constant":
        return block.take("learning_rate")
    rate = {"schedule": part.trace(name, "type"), **renamed(block, declaration)}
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
            cause = "Model Garden starts its first cosine at step 0 whatever the first boundary, and then rises again"
            fix = "Start at 0, or pass learning_rate=."
            block.cannot_honour("boundaries", f"cannot be honoured: {cause}. {fix}", can_be_ignored=False)
    return rate
