"""`plan_restore`: what a snapshot assigns, what starts fresh, and what keeps it from being restored at all."""

from __future__ import annotations

import enum
from dataclasses import dataclass, field
from typing import Hashable, Iterator, Optional, Tuple

import numpy as np

from ipu_optim.state import names
from ipu_optim.state.layout import CohortLayout, Layout, SlotLayout, WeightLayout, WindowRole
from ipu_optim.state.snapshot import Key, Snapshot, Value, Values, WeightState, Window

Address = Tuple[Optional[Key], str]
"""A weight and the name of its slot, or None and the name of a scalar."""

FIRST_COHORT = "first"
_SAME_STATE = {"adamw": "adam"}
"""Algorithms that differ only in their weight decay, so that each can go on from the other's state."""


class Policy(enum.Enum):
    RESUME = enum.auto()
    """Go on with the saved run."""
    WEIGHTS_ADDED = enum.auto()
    """Go on with weights that did not exist yet when the rest was restored."""
    MOMENTS = enum.auto()
    """Begin a new run with the algorithm's state, whichever algorithm has saved it."""


@dataclass
class Plan:
    problems: list[str] = field(default_factory=list)
    """If there are any, nothing may be written."""
    assignments: dict[Address, Value] = field(default_factory=dict)
    """Every other variable of the restored weights goes back to its first value."""
    resets_scalars: bool = False
    """Whether that also holds for the step's own scalars."""
    fresh: list[Key] = field(default_factory=list)
    """The restored weights that the snapshot has no state for."""
    have_begun: list[Key] = field(default_factory=list)
    """Those whose scalars show that they have trained."""
    new_cohorts: dict[Key, Hashable] = field(default_factory=dict)
    """The weights that get a cohort at their next update. Those that meet there with equal tags share one."""
    first_cohort_is_taken: bool = False
    """Whether its scalars are closed to weights that start fresh."""
    in_windows: list[Key] = field(default_factory=list)
    window_owners: list[Key] = field(default_factory=list)


def plan_restore(snapshot: Snapshot, layout: Layout, policy: Policy) -> Plan:
    plan = Plan(resets_scalars=policy is Policy.RESUME)
    if policy is Policy.RESUME:
        plan.problems += _run_problems(snapshot, layout)
        if plan.problems:  # Those of each weight would only follow from these.
            return plan
        plan.problems += _window_problems(snapshot, layout)
        _plan_counters(plan, snapshot, layout)
    wanted = {key: _plan_weight(plan, key, snapshot, layout, policy) for key in layout.restored}
    if not plan.problems:
        _plan_cohorts(plan, wanted, snapshot, layout, policy)
    return plan


def _family(algorithm: str) -> str:
    return _SAME_STATE.get(algorithm, algorithm)


def _run_problems(snapshot: Snapshot, layout: Layout) -> Iterator[str]:
    notes, has_trained = snapshot.notes, snapshot.count("applied_steps") > 0
    algorithm = (notes.algorithms or layout.algorithm).partition("+")[0]
    has_state = snapshot.by_name or any(weight.slots for weight in snapshot.weights.values())
    if has_trained and _family(algorithm) != _family(layout.algorithm):
        yield f"the optimizer was {algorithm}, and is now {layout.algorithm}"
    elif has_trained and not (notes.algorithms or has_state) and layout.restored and layout.has_slots:
        yield f"the optimizer kept nothing for each weight, and is now {layout.algorithm}"
    if notes.saved_while_averaged:
        yield "it was saved inside averaged_weights(), so the weights that were trained are not in it"
    if snapshot.count(names.AVERAGE_CHECKSUM):
        is_moving = any(weight.average is not None for weight in snapshot.weights.values())
        if not layout.takes_back_averages:
            yield "Keras saved the averages as the weights, and only a keras_optimizer() that averages can undo that"
        elif snapshot.weights and is_moving != (layout.average_slot == names.AVERAGE):
            yield f"Keras saved the averages as the weights, and moving_average is now {'un' * is_moving}set"


def _window_problems(snapshot: Snapshot, layout: Layout) -> Iterator[str]:
    windows = snapshot.open_windows
    held = f"it holds {sum(window.micro_batches for window in windows)} micro-batches of an unfinished update"
    if windows and (layout.accumulation_count or 1) == 1:
        yield f"{held}, and gradient_accumulation_count is now {layout.accumulation_count or 'unset'}"
    elif any((window.token_count is not None) != layout.counts_tokens for window in windows):
        yield f"{held}, and outputs now has {'a' if layout.counts_tokens else 'no'} 'weight'"


def _plan_counters(plan: Plan, snapshot: Snapshot, layout: Layout) -> None:
    counters, window = dict(snapshot.counters), snapshot.first_window
    if window and window.micro_batches:
        stored = names.MICRO_BATCHES, names.LOSS_SCALE, names.FIRST_TOKEN_COUNT, names.EXAMPLES
        counters.update((name, value) for name, value in zip(stored, _scalars_of(window)) if value is not None)
    elif layout.adapts_loss_scale and names.FINITE_STREAK not in counters:
        counters.pop(names.LOSS_SCALE, None)  # A scale that was fixed until now starts as configured.
    if snapshot.notes.factory_rate not in (None, layout.factory_rate):
        counters.pop(names.BASE_RATE, None)  # Who gives the factory another rate expects to get that.
    plan.assignments.update(((None, name), value) for name, value in counters.items())


def _scalars_of(window: Window) -> tuple[Value | None, ...]:
    return np.asarray(window.micro_batches, np.int32), window.loss_scale, window.token_count, window.examples


def _plan_weight(plan: Plan, key: Key, snapshot: Snapshot, layout: Layout, policy: Policy) -> WeightState | None:
    """Plan a weight's slots. Return its state, with just the scalars that it needs, or None if it starts fresh."""
    ours, saved = layout.weights[key], snapshot.weights.get(key, WeightState())
    values: dict[str, Value | None] = {}
    if policy is not Policy.MOMENTS:
        values = {names.MASTER: saved.master, **_accumulation(plan, key, saved, snapshot, layout)}
        if layout.average_slot == names.AVERAGE or names.AVERAGE in (ours.slots or ()):
            values[names.AVERAGE] = saved.average
    plan.problems += [
        f"{ours.name} has the shape {list(ours.shape)}, and its {name} was saved as {list(value.shape)}"
        for name, value in values.items()
        if value is not None and tuple(value.shape) != ours.shape and not name.endswith(names.PER_WEIGHT)
    ]
    # A user's algorithm may have a slot with a name that the step takes only under some options.
    theirs = {names.MASTER: saved.master, names.AVERAGE: saved.average}
    slots = {**saved.slots, **{n: v for n, v in theirs.items() if v is not None and n in (ours.slots or ())}}
    has_state = bool(slots) or (key in snapshot.weights and not ours.slots)
    problem = _slot_problem(ours, slots, saved, snapshot, policy) if has_state else None
    if problem:
        plan.problems.append(problem)
        return None
    values.update({name: _converted(value, ours.slots[name]) if ours.slots else value for name, value in slots.items()})
    plan.assignments.update(((key, name), value) for name, value in values.items() if value is not None)
    if not has_state:
        plan.fresh.append(key)
        return None
    scalars = {name: saved.scalars[name] for name in ours.scalars}
    if scalars and _tag(scalars) == _tag(ours.scalars):  # Its state was only created in advance.
        return None
    return WeightState(scalars=scalars, in_first_cohort=saved.in_first_cohort)


def _slot_problem(ours: WeightLayout, slots: Values, saved: WeightState, snapshot: Snapshot, policy: Policy) -> str:
    algorithms = snapshot.notes.algorithms
    is_known = not algorithms or _family(ours.algorithm) in map(_family, algorithms.split("+"))
    if slots and not is_known and policy is not Policy.MOMENTS:
        return f"{ours.name} was trained by {str(algorithms).replace('+', ' or ')}, and is now by {ours.algorithm}"
    if ours.slots is None:
        return ""
    optional = {"vhat"} if policy is Policy.MOMENTS else set()  # AMSGrad's maximum can begin at any time.
    if not ours.slots.keys() - optional <= slots.keys() <= ours.slots.keys():
        had, needs = (", ".join(sorted(each)) or "nothing" for each in (slots, ours.slots))
        return f"it has {had} for {ours.name}, where {ours.algorithm} keeps {needs}"
    for name, value in slots.items():
        shape = ours.slots[name].shape
        if shape is not None and tuple(value.shape) != shape:
            return f"the {name} of {ours.name} was {list(value.shape)}, and is now {list(shape)}"
    missing = ", ".join(sorted(ours.scalars.keys() - saved.scalars.keys()))
    return missing and f"it has no {missing} for {ours.name}, which {ours.algorithm} needs with these options"


def _converted(value: Value, slot: SlotLayout) -> Value:
    """Return a slot's value for the `state_dtype` that it has now."""
    if value.dtype == slot.dtype:
        return value
    wide = np.asarray(value).astype(np.float32)
    if slot.holds_squares and np.float16 in (value.dtype, slot.dtype):
        wide = np.square(wide) if value.dtype == np.float16 else np.sqrt(wide)
    limit = float(np.finfo(np.float16).max) if slot.dtype == np.float16 else np.inf  # As in an update.
    return np.asarray(np.clip(wide, -limit, limit)).astype(slot.dtype)


def _accumulation(plan: Plan, key: Key, saved: WeightState, snapshot: Snapshot, layout: Layout) -> Values:
    """Return a weight's part in the windows. If all of them are empty, they begin anew."""
    counts, ours = {window.micro_batches for window in snapshot.open_windows}, layout.weights[key]
    if not counts or saved.accumulator is None:
        return {}
    plan.in_windows.append(key)
    has_others = any(weight.window for weight in snapshot.weights.values())
    if ours.window and (
        (ours.window is WindowRole.OWNER) != bool(saved.window)
        or (ours.window is WindowRole.IN_ANOTHERS and not has_others)
    ):
        plan.problems.append(f"it has micro-batches of {ours.name} in another window than the update here has")
    value = saved.accumulator
    if value.dtype != layout.gradient_dtype:
        if len(counts) > 1:  # No file says which weight is in which.
            plan.problems.append("its windows hold different numbers of micro-batches, and gradient_dtype has changed")
        factor = max(counts) if value.dtype == np.float16 else 1 / max(counts)
        with np.errstate(over="ignore"):  # The update then sees an overflow, as it would have in float16.
            value = np.asarray(np.asarray(value).astype(np.float32) * factor).astype(layout.gradient_dtype)
    values = {names.ACCUMULATORS[layout.gradient_dtype]: value}
    if saved.window:
        plan.window_owners.append(key)
        pairs = zip(names.WINDOW_SCALARS, _scalars_of(saved.window))
        values.update((name + names.PER_WEIGHT, value) for name, value in pairs if value is not None)
    return values


def _tag(scalars: Values) -> Hashable:
    return tuple((name, np.asarray(scalars[name]).tobytes()) for name in sorted(scalars))


def _plan_cohorts(
    plan: Plan, wanted: dict[Key, WeightState | None], snapshot: Snapshot, layout: Layout, policy: Policy
) -> None:
    """Give each weight its scalars: in the cohort that it is in if all of that can have the same, or in a new one."""
    all_share = _is_anonymous(snapshot, layout)
    has_begun = bool(snapshot.count("applied_steps") or any(wanted.values()))
    plan.first_cohort_is_taken = bool(snapshot.by_name) and has_begun and not all_share
    if policy is not Policy.WEIGHTS_ADDED:
        plan.assignments.update(((None, name), value) for name, value in snapshot.by_name.items())
    if all_share:
        shared = {name.rstrip("_"): snapshot.by_name[name] for name in sorted(snapshot.by_name)}
        for key in (key for key in plan.fresh if layout.weights[key].scalars.keys() <= shared.keys()):
            wanted[key] = WeightState(scalars={n: shared[n] for n in layout.weights[key].scalars}, in_first_cohort=True)
        plan.fresh = [key for key in plan.fresh if not wanted[key]]
    plan.have_begun = [key for key, state in wanted.items() if state]

    placed: set[Key] = set()
    first: Values | None = None
    for cohort in (cohort for cohort in layout.cohorts if cohort.members):
        scalars, staying = _agreed(plan, cohort, wanted, layout)
        placed.update(staying)
        first = scalars if cohort.is_first else first
        if wanted.keys() >= set(staying):
            for owner in [None] if cohort.is_first else staying:
                _assign_scalars(plan, owner, scalars, snapshot)
        elif cohort.is_first:  # It keeps its values, for members that are not being restored.
            for name in layout.weights[staying[0]].scalars:
                plan.assignments.pop((None, name), None)

    for key, state in ((key, state) for key, state in wanted.items() if key not in placed):
        may_share = state and state.in_first_cohort and not layout.weights[key].is_grouped
        if state is None:
            plan.new_cohorts[key] = None
        elif may_share and (first is None or _tag(first) == _tag(state.scalars)):
            plan.new_cohorts[key] = FIRST_COHORT
            _assign_scalars(plan, None, state.scalars, snapshot)
        else:
            plan.new_cohorts[key] = _tag(state.scalars)
            _assign_scalars(plan, key, state.scalars, snapshot)


def _is_anonymous(snapshot: Snapshot, layout: Layout) -> bool:
    """Whether a snapshot cannot say which weights have trained: the algorithm has no slots, or they go by name."""
    slots_go_by_name = not snapshot.weights and any("." in name for name in snapshot.by_name)
    return bool(snapshot.by_name) and (slots_go_by_name or not layout.has_slots)


def _assign_scalars(plan: Plan, owner: Key | None, scalars: Values, snapshot: Snapshot) -> None:
    for name, value in scalars.items():
        clashes = name in snapshot.counters or f"{name}_" in snapshot.by_name
        plan.assignments[owner, name + ("_" * clashes if owner is None else names.PER_WEIGHT)] = value


def _agreed(
    plan: Plan, cohort: CohortLayout, wanted: dict[Key, WeightState | None], layout: Layout
) -> tuple[Values, list[Key]]:
    """Return the scalars that a cohort will have, and the members that those are right for."""
    needs: dict[Key, Values | None] = {}
    for key in cohort.members:
        state, initial = wanted.get(key), layout.weights[key].scalars
        needs[key] = state.scalars if state else initial if key in wanted or not initial else cohort.values
    tags = {key: scalars if scalars is None else _tag(scalars) for key, scalars in needs.items()}

    def rank(key: Key) -> int:
        state = wanted.get(key)
        return 0 if key not in wanted else 3 if state is None else 1 if state.in_first_cohort else 2

    leader = min(needs, key=rank)
    leaving = [key for key in needs if tags[key] != tags[leader]]
    if leaving and cohort.is_traced:
        plan.problems.append(
            f"{layout.weights[leaving[0]].name} and {layout.weights[leader].name} have trained for different numbers "
            "of steps, but the update that is built already gives them one bias correction. Restore before the first "
            "update is built, or put one of them in a group of its own"
        )
    return needs[leader] or {}, [key for key in needs if key not in leaving]
