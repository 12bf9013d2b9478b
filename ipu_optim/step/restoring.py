"""Holding what a checkpoint has against what an optimizer declares, before anything is loaded."""

from __future__ import annotations

import warnings
from typing import Collection, Iterable

from ipu_optim import _compat
from ipu_optim.errors import ConfigWarning
from ipu_optim.spec import catalog
from ipu_optim.spec.options import Options
from ipu_optim.spec.specification import Spec
from ipu_optim.step import building, moving_average, update, windows
from ipu_optim.step.store import PER_WEIGHT


def algorithm_slots(names: Iterable[str]) -> set[str]:
    """Leave out the slots that the step keeps for itself."""
    steps = (update.MASTER, moving_average.SLOT, *windows.SLOTS.values())
    return {name for name in names if name not in steps and not name.endswith(PER_WEIGHT)}


def unfit(spec: Spec, saved: _compat.SavedObject, slots: Collection[str]) -> set[str]:
    """Return the names of the saved scalars and slots that would make the next update wrong, and warn of them."""
    if _is_foreign(spec, saved, algorithm_slots(slots)):
        return {*saved.names, *slots}
    options = spec.options
    pending = int(saved.read(windows.SEEN)) if windows.SEEN in saved.names else 0
    if pending and (options.gradient_accumulation_count or 1) == 1:
        change = f"gradient_accumulation_count is now {options.gradient_accumulation_count or 'unset'}"
    elif pending and options.weighted != (windows.CARRIER in saved.names):
        change = f"outputs now has {'a' if options.weighted else 'no'} 'weight'"
    elif pending and (windows.SLOTS["float16"] in slots) != (options.gradient_dtype == "float16"):
        change = f"gradient_dtype is now {options.gradient_dtype}"
    else:
        return set()
    _warn(
        f"The checkpoint holds {pending} micro-batches of an unfinished update, which are dropped, since {change}. "
        "To keep them, finish that update before you change the option."
    )
    return set(windows.NAMES)


def _is_foreign(spec: Spec, saved: _compat.SavedObject, theirs: set[str]) -> bool:
    """Whether another algorithm has saved it, whose state this one cannot take over."""
    name = spec.algorithm.name
    never_updated = not theirs and not ("applied_steps" in saved.names and saved.read("applied_steps"))
    ours = None if saved.label == name or never_updated else _slots_of(spec)
    if ours is None:
        return False
    if ours == theirs or ours & theirs:
        if saved.label:
            _warn(f"The checkpoint is {saved.label}'s. This optimizer is {name}, and takes over what fits it.")
        return False
    _warn(
        f"The checkpoint holds the state of {saved.label or _likely_author(theirs)}, but this optimizer is {name}. "
        f"None of that state is loaded, not even the step count, so a new {name} starts afresh."
    )
    return True


def _likely_author(slots: set[str]) -> str:
    """Format 1 does not name the algorithm."""
    fitting = []
    for algorithm in catalog.loaded():
        defaults = {option.name: option.default for option in algorithm.own_options}
        if _slots_of(Spec(algorithm, defaults, Options())) == slots:
            fitting.append(algorithm.name)
    return " or ".join(fitting) or f"an optimizer with the slots {', '.join(sorted(slots))}"


def _slots_of(spec: Spec) -> set[str] | None:
    try:
        return building.slot_names(spec)
    except Exception:  # A user's builder may need the program's graph, or an option that has no default.
        return None


def _warn(message: str) -> None:
    warnings.warn(message, ConfigWarning, stacklevel=3)
