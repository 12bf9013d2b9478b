"""RETURNN's control of the rate between epochs, as the trainer's `newbob` section."""

from __future__ import annotations

from typing import Any, Tuple

from ipu_optim.config.formats import yaml_text
from ipu_optim.config.section import Declaration, Section, Traced
from ipu_optim.errors import ConfigError
from ipu_optim.schema import Count, NonNegative, Positive, Steps

_MODES = {
    **dict.fromkeys(["newbob", "newbob_rel", "newbob_relative"], "relative"),
    "newbob_abs": "absolute",
    "newbob_multi_epoch": "multi_epoch",
    "constant": "constant",
}
_RELATIVE = ("relative", "multi_epoch")
_ADAPTIVE = (*_RELATIVE, "absolute")
_NEWBOB: dict[str, tuple[str, Any, tuple[str, ...]]] = {
    # RETURNN's key: the trainer's key, its type, and the modes that use it. Of two spellings, the later wins.
    "newbob_learning_rate_decay": ("decay", Positive, _ADAPTIVE),
    "learning_rate_decay": ("decay", Positive, _ADAPTIVE),
    "newbob_learning_rate_growth": ("growth", Positive, _ADAPTIVE),
    "learning_rate_growth": ("growth", Positive, _ADAPTIVE),
    "newbob_error_threshold": ("threshold", float, ("absolute",)),
    "newbob_relative_error_threshold": ("threshold", float, _RELATIVE),
    "newbob_relative_error_grow_threshold": ("grow_threshold", float, ("multi_epoch",)),
    "newbob_relative_error_div_by_old": ("divide_by_old", bool, _RELATIVE),
    "learning_rate_control_relative_error_relative_lr": ("relative_to_rate", bool, _RELATIVE),
    "learning_rate_control_min_num_epochs_per_new_lr": ("min_epochs", Steps, _ADAPTIVE),
    "min_learning_rate": ("minimum", NonNegative, _ADAPTIVE),
    "newbob_multi_num_epochs": ("window", Count, ("multi_epoch",)),
    "newbob_multi_update_interval": ("update_interval", Count, ("multi_epoch",)),
    "learning_rates": ("preset_rates", Any, (*_ADAPTIVE, "constant")),
}
SETTINGS: Declaration = {
    "learning_rate_control": (str, "constant"),
    "learning_rate_control_error_measure": (Any, None),
    **{key: (annotation, None) for key, (_, annotation, _) in _NEWBOB.items()},
}
_VALIDATION_LOSS = ("dev_score", "dev_score_output", "dev_loss")
_MOST_EPOCHS = 100_000


def newbob(config: Section, multiplier: float) -> dict[str, Traced] | None:
    """Return None if the rate never changes. `multiplier` is the optimizer's factor on every rate."""
    mode = _MODES[config.choice("learning_rate_control", _MODES)]
    rule = {"mode": Traced(mode, ()) if mode == "constant" else config.trace(mode, "learning_rate_control")}
    for key, (ours, _, modes) in _NEWBOB.items():
        if key in config and mode in modes:
            value: Any = (
                [rate * multiplier for rate in _presets(config, mode)] if ours == "preset_rates" else config[key]
            )
            if value != []:
                rule[ours] = config.trace(value * multiplier if ours == "minimum" else value, key)
    key = "learning_rate_control_error_measure"
    if mode != "constant" and config[key] and config[key] not in _VALIDATION_LOSS:
        fix = "Name your task's output with --set trainer.score=NAME, and then ignore the key."
        config.cannot_honour(key, f"cannot be honoured: Newbob follows the validation loss here. {fix}")
    return rule if mode != "constant" or len(rule) > 1 else None


def _presets(config: Section, mode: str) -> list[float]:
    """Return the rate of each epoch from the first. RETURNN takes a list, a mapping by epoch, or a text with one."""
    key = "learning_rates"
    given = config[key]
    if isinstance(given, str):
        try:
            given = yaml_text.parse_value(given if given.lstrip().startswith(("{", "[")) else f"[{given}]", key)
        except ConfigError:
            config.refuse(key, "reading a config never runs code. Write the rates out, as in {1: 0.002, 4: 0.001}.")
    if not isinstance(given, dict):
        return list(config.convert(key, given, Tuple[NonNegative, ...]))
    by_epoch = {config.convert(key, k, Count): config.convert(key, v, NonNegative) for k, v in given.items()}
    if len(by_epoch) < len(given):
        config.refuse(key, "it has one epoch twice. Keep one of them.")
    last = max(by_epoch, default=0)
    if last > _MOST_EPOCHS:
        config.refuse(key, f"its keys are epochs, and at most {_MOST_EPOCHS:,}.")
    if mode != "constant" and any(epoch not in by_epoch for epoch in range(2, last)):
        fix = "Give a rate for every epoch up to the last."
        config.cannot_honour(key, f"cannot be honoured: Newbob takes over only after all preset rates. {fix}")
        return []
    rates = [config["learning_rate"]]
    for epoch in range(1, last + 1):
        rates.append(by_epoch.get(epoch, rates[-1]))
    return rates[1:]
