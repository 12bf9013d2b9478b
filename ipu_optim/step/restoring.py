"""Holding what a checkpoint has against what an optimizer declares, before anything is loaded."""

from __future__ import annotations

import re
import warnings
from typing import Collection, Iterable

from ipu_optim import _compat
from ipu_optim.errors import ConfigWarning
from ipu_optim.spec import catalog
from ipu_optim.spec.options import Options
from ipu_optim.spec.specification import Spec
from ipu_optim.step import building, moving_average, update, windows
from ipu_optim.step.counters import is_group_report
from ipu_optim.step.handing_out import CHECKSUM
from ipu_optim.step.store import PER_WEIGHT


def algorithm_slots(names: Iterable[str]) -> set[str]:
    """Leave out the slots that the step keeps for itself."""
    steps = (update.MASTER, moving_average.SLOT, *windows.SLOTS.values())
    return {name for name in names if name not in steps and not name.endswith(PER_WEIGHT)}


def only_informs(name: str) -> bool:
    """Whether a scalar comes and goes with options that may change between two parts of a run, such as clipping."""
    return is_group_report(name) or name in ("gradient_norm", "consecutive_skipped_steps", "finite_streak")


def may_be_absent(name: str) -> bool:
    """Whether zeros can stand for a scalar or a slot. A float32 copy then starts from its weight."""
    return only_informs(name) or name in (update.MASTER, CHECKSUM, windows.EXAMPLES, windows.EXAMPLES + PER_WEIGHT)


def unfit(spec: Spec, saved: _compat.SavedObject, slots: Collection[str]) -> set[str]:
    """Return the names of the saved scalars and slots that would make the next update wrong, and warn of them."""
    if _is_foreign(spec, saved, algorithm_slots(slots)):
        return {*saved.names, *slots}
    options = spec.options
    pending = int(sum([*saved.read_all(windows.SEEN), *saved.read_all(windows.SEEN + PER_WEIGHT)]))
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
    if saved.label and saved.label.partition("+")[0] == name:
        if saved.label != spec.label:
            _warn(
                f"The checkpoint is of {saved.label}, and with its groups this optimizer is {spec.label}. A weight "
                "whose algorithm has changed keeps only the slots that have the same name in both."
            )
        return False
    never_updated = not theirs and not ("applied_steps" in saved.names and saved.read("applied_steps"))
    # Under a mirrored strategy, format 1 has its slots among the scalars, named after their weights.
    cannot_tell = not (saved.label or theirs) and any(
        re.search(r"[./]", each) for each in saved.names if not each.startswith("weight_")
    )
    ours = None if never_updated or cannot_tell else _slots_of(spec)
    if ours is None:
        return False
    if ours == theirs:
        if saved.label:
            _warn(f"The checkpoint is {saved.label}'s. This optimizer is {name}, and takes its state over.")
        return False
    authors = [saved.label] if saved.label else _likely_authors(theirs)
    if ours & theirs and (name in authors or not authors):  # An option that adds a slot was turned on or off.
        return False
    author = " or ".join(authors) or f"an optimizer with the slots {', '.join(sorted(theirs))}"
    _warn(
        f"The checkpoint holds the state of {author}, but this optimizer is {name}. "
        f"None of that state is loaded, not even the step count, so a new {name} starts afresh."
    )
    return True


def _likely_authors(slots: set[str]) -> list[str]:
    """Format 1 does not name the algorithm. Return those that have these slots by default."""
    specs = (Spec(each, {o.name: o.default for o in each.own_options}, Options()) for each in catalog.loaded())
    return [spec.algorithm.name for spec in specs if _slots_of(spec) == slots]


def _slots_of(spec: Spec) -> set[str] | None:
    try:
        return {name for group in (None, *spec.options.groups) for name in building.slot_names(spec.of(group))}
    except Exception:  # A user's builder may need the program's graph, or an option that has no default.
        return None


def _warn(message: str) -> None:
    warnings.warn(message, ConfigWarning, stacklevel=3)
