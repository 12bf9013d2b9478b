"""`normalize`, the only code that knows how the stored layouts came about.

Format 1 has one set of the algorithm's scalars and one window. Later releases kept both as they were, and added
per-weight slots for a weight that needs another set, and for the scalars of further windows.

Under a mirrored strategy, format 1 has the algorithm's slots among the scalars, by their variables' names. They stay
there, in `Snapshot.by_name`, and the store matches them by the same names.
"""

from __future__ import annotations

import numpy as np

from ipu_optim.state import names
from ipu_optim.state.snapshot import Raw, Snapshot, Values, WeightState, Window


def normalize(raw: Raw) -> Snapshot:
    scalars = {names.flat(name): value for name, value in raw.scalars.items()}
    counters = {name: value for name, value in scalars.items() if names.is_counter(name)}
    if "applied_steps" in counters:  # Only Keras's optimizer has this second count.
        counters.setdefault("iterations", counters["applied_steps"])
    not_the_algorithms = {*counters, *names.WINDOW_SCALARS, names.FIRST_TOKEN_COUNT}
    by_name = {name: value for name, value in scalars.items() if name not in not_the_algorithms}
    weights = {key: _weight(slots, scalars) for key, slots in raw.slots.items() if slots}
    first_window = _window({**scalars, names.TOKEN_COUNT: scalars.get(names.FIRST_TOKEN_COUNT)})  # type: ignore[dict-item]
    return Snapshot(counters, by_name, weights, first_window, raw.notes)


def _weight(stored: Values, shared: Values) -> WeightState:
    slots = {name: value for name, value in stored.items() if not name.endswith(names.PER_WEIGHT)}
    own = {name[: -len(names.PER_WEIGHT)]: value for name, value in stored.items() if name not in slots}
    window = _window(own)
    own = {name: value for name, value in own.items() if not (window and name in names.WINDOW_SCALARS)}
    accumulators = [slots.pop(name) for name in names.ACCUMULATORS.values() if name in slots]
    master, average = slots.pop(names.MASTER, None), slots.pop(names.AVERAGE, None)
    # A shared scalar of the algorithm ends in an underscore if the step has one of its name.
    first = {name.rstrip("_"): shared[name] for name in sorted(shared)}
    # The rule that all of this is for: a weight that has no scalars of its own takes a copy of the shared ones.
    return WeightState(slots, own or first, not own, master, average, next(iter(accumulators), None), window)


def _window(scalars: Values) -> Window | None:
    count, scale, token_count, examples = map(scalars.get, names.WINDOW_SCALARS)
    return None if count is None else Window(int(np.asarray(count)), scale, token_count, examples)
