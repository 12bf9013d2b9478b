"""The step's own accumulation, where no pipeline or wrapper does it.

Each call adds one micro-batch to a window, and the call that fills the window makes the update. Weights that are
passed in one call, with a gradient or with None, share a window. So a second model has one of its own.

A window knows how many micro-batches it holds and at which loss scale. It therefore stays right when a restore, or
another model's update, changes the count or the scale before it is full.
"""

from __future__ import annotations

import warnings
from dataclasses import dataclass, field
from typing import Callable, Iterable, NamedTuple, Sequence

import tensorflow as tf

from ipu_optim.errors import ConfigWarning
from ipu_optim.spec.options import Options
from ipu_optim.step import variables
from ipu_optim.step.counters import Counters
from ipu_optim.step.gradients import Gradients
from ipu_optim.step.store import PER_WEIGHT, Store
from ipu_optim.step.surroundings import Surroundings

SLOT, SEEN, CARRIER = "micro_batch_sum", "micro_batches", "weight"
BOOKKEEPING = tuple(name + PER_WEIGHT for name in (SEEN, "loss_scale", CARRIER))
"""The scalars of each window but the first, which are slots of one of its weights."""
NAMES = (SLOT, SEEN, *BOOKKEEPING)


@dataclass(eq=False)
class _Window:
    seen: tf.Variable
    scale: tf.Variable
    """That of its sums. For the first window it is the metric `loss_scale`, which format 1 stores already."""
    total: tf.Variable | None
    members: dict[int, tf.Variable] = field(default_factory=dict)
    is_traced: bool = False
    """Whether a graph holds a call for it, which cannot learn of later members."""


class Call(NamedTuple):
    """The windows that one call adds to, which is one unless it joins two models, and the weights that they update."""

    windows: Sequence[_Window]
    weights: Sequence[tf.Variable]


class Windows:
    def __init__(self, options: Options, store: Store, counters: Counters, carrier: tf.Variable | None) -> None:
        self._options, self._store, self._counters, self._carrier = options, store, counters, carrier
        self._first: _Window | None = None
        self._window_of: dict[int, _Window] = {}
        self._restored: dict[int, tf.Variable] = {}
        self._restored_owners: set[int] = set()

    def resume(self, weight: tf.Variable, slot: str) -> None:
        """Take note that a saved state has this slot for this weight."""
        if slot == SLOT and weight is not self._carrier:
            self._restored[id(weight)] = weight
        elif slot in BOOKKEEPING:
            self._restored_owners.add(id(weight))

    def create(self, weights: Sequence[tf.Variable]) -> None:
        """Create the sums of these weights, and the windows that are known to exist."""
        self._first_window()
        for weight in weights:
            self._store.slot(weight, SLOT)
            if id(weight) in self._restored_owners:
                self._later_window(weight)

    def counts_of(self, weights: Sequence[tf.Variable]) -> list[tf.Variable]:
        """Return, for each window that some of these weights are in, how many micro-batches it holds."""
        return [window.seen for window in {self._window_of[id(w)] for w in weights if id(w) in self._window_of}]

    def plan(self, gradients: Gradients) -> Call:
        """Find or create the state for a call. Do that outside any branch."""
        windows = self._windows_of([*gradients.weights, *gradients.idle])
        new = [weight for weight in gradients.weights if SLOT not in self._store.slots_of(weight)]
        if new and any(window.is_traced for window in windows):
            _warn_of_late_members(new)
        if tf.inside_function() and tf.compat.v1.executing_eagerly_outside_functions():
            # This trace may close a window to which a later one has added, so it must know those weights already.
            unused = [w for w in gradients.idle if SLOT not in self._store.slots_of(w) and w.trainable]
            self._store.reserve(w for w in unused if not self._store.slots_of(w) and id(w) not in self._restored)
            new += unused
        members = {key: weight for window in windows for key, weight in window.members.items()}
        self.create([*new, *(weight for key, weight in members.items() if key in self._restored)])
        for window in windows:
            window.is_traced |= not tf.executing_eagerly()
        return Call(windows, [weight for weight in members.values() if SLOT in self._store.slots_of(weight)])

    def add(
        self, call: Call, gradients: Gradients, around: Surroundings, apply: Callable[[Gradients], tf.Operation]
    ) -> tf.Operation:
        """Add one micro-batch, and hand the sums to `apply` if that fills the window."""
        count = self._options.gradient_accumulation_count
        given = dict(zip(map(id, gradients.weights), gradients.values))
        ratios, scalars = {}, {}
        for window in call.windows:
            ratios[window], scalars[window] = self._advanced(window, gradients.total, around)
        sums = {id(w): self._added(w, given.get(id(w)), ratios[self._window_of[id(w)]]) for w in call.weights}
        changed = [pair for window in call.windows for pair in scalars[window].values()]
        changed += [(self._store.slot(w, SLOT), sums[id(w)]) for w in call.weights if id(w) in given]

        def close() -> tf.Tensor:
            factors = {window: self._to_nominal(call, window, scalars, ratios[window]) for window in call.windows}
            values = [sums[id(w)] * factors[self._window_of[id(w)]] for w in call.weights]
            total = scalars[call.windows[0]]["total"][1] if self._options.weighted else None
            idle = [weight for weight in call.weights if id(weight) not in given]
            emptied = [v for each in scalars.values() for name, (v, _) in each.items() if name != "scale"]
            emptied += [self._store.slot(weight, SLOT) for weight in call.weights]
            done = self._keeping_first_in_scale(call, lambda: apply(Gradients(call.weights, values, total, idle)))
            return _assigned([(v, tf.zeros(v.shape, v.dtype)) for v in emptied], after=[done])

        full = tf.reduce_any([each["seen"][1] >= count for each in scalars.values()])
        with tf.control_dependencies([value for _, value in changed]):
            return tf.group(tf.cond(around.target.assume_equal(full), close, lambda: _assigned(changed)))

    def _advanced(
        self, window: _Window, total: tf.Tensor | None, around: Surroundings
    ) -> tuple[tf.Tensor | None, dict[str, tuple[tf.Variable, tf.Tensor]]]:
        """Return the window's scale over the current one, and its scalars, each with its value after this call."""
        seen = window.seen.read_value()
        scalars = {"seen": (window.seen, seen + 1)}
        if window.total is not None:
            scalars["total"] = (window.total, window.total + total)
        if around.wrapper_scales or (window is self._first and self._options.dynamic_scale):
            return None, scalars
        current = self._counters.loss_scale()
        scale = tf.where(tf.equal(seen, 0), current, window.scale)
        return scale / current, {**scalars, "scale": (window.scale, scale)}

    def _added(self, weight: tf.Variable, gradient: tf.Tensor | None, ratio: tf.Tensor | None) -> tf.Tensor:
        total = self._store.slot(weight, SLOT).read_value()
        return total if gradient is None else total + (gradient if ratio is None else gradient * ratio)

    def _to_nominal(self, call: Call, window: _Window, scalars: dict, ratio: tf.Tensor | None) -> tf.Tensor:
        """Return what makes a window's sums those that the step expects: of a full count, at the current scale."""
        options, own = self._options, scalars[window]
        if options.weighted:
            factor = tf.math.divide_no_nan(scalars[call.windows[0]]["total"][1], own["total"][1])
        elif options.reduction == "mean":
            factor = options.gradient_accumulation_count / tf.cast(own["seen"][1], tf.float32)
        else:
            factor = tf.constant(1.0)
        return factor if ratio is None else factor / ratio

    def _keeping_first_in_scale(self, call: Call, apply: Callable[[], tf.Operation]) -> tf.Operation:
        """Another window's update may change the variable that says which scale the first one's sums have."""
        first = self._first_window()
        if first in call.windows:
            return apply()
        before = first.scale.read_value()
        with tf.control_dependencies([before]):
            done = apply()
        with tf.control_dependencies([done]):
            ratio = first.scale.read_value() / before
        elsewhere = {key for key, window in self._window_of.items() if window is not first}
        weights = [w for key, w in {**self._restored, **first.members}.items() if key not in elsewhere]
        sums = [self._store.slots_of(w)[SLOT] for w in weights if SLOT in self._store.slots_of(w)]
        return tf.group(done, _assigned([(total, total * ratio) for total in sums]))

    def _windows_of(self, weights: Sequence[tf.Variable]) -> list[_Window]:
        self.create(list(self._restored.values()) if self._restored.keys() - self._window_of.keys() else [])
        found = list(dict.fromkeys(self._window_of[id(w)] for w in weights if id(w) in self._window_of))
        if not found:
            first, was_saved = self._first_window(), any(id(weight) in self._restored for weight in weights)
            is_free = not (first.members or self._restored)
            found = [first if was_saved or is_free else self._later_window(weights[0])]
        if self._first in found and not self._restored_owners:  # With one window, all that was saved is in it.
            weights = [*weights, *self._restored.values()]
        for weight in weights:
            self._window_of.setdefault(id(weight), found[0]).members[id(weight)] = weight
        return found

    def _first_window(self) -> _Window:
        if self._first is None:
            seen = self._counters.metrics["pending_micro_batches"] = self._store.scalar(SEEN, dtype=tf.int32)
            total = None if self._carrier is None else self._store.slot(self._carrier, SLOT)
            self._first = _Window(seen, self._counters.metrics["loss_scale"], total)
        return self._first

    def _later_window(self, owner: tf.Variable) -> _Window:
        if id(owner) not in self._window_of:
            seen = self._store.own_scalar(owner, SEEN, 0, tf.int32)
            scale = self._store.own_scalar(owner, "loss_scale", 1, tf.float32)
            total = self._store.own_scalar(owner, CARRIER, 0, tf.float32) if self._options.weighted else None
            self._window_of[id(owner)] = _Window(seen, scale, total, {id(owner): owner})
        return self._window_of[id(owner)]


def _assigned(pairs: Iterable[tuple[tf.Variable, tf.Tensor]], after: Sequence[tf.Operation] = ()) -> tf.Tensor:
    with tf.control_dependencies([op for op in after if op is not None]):
        stored = [variable.assign(value) for variable, value in pairs]
    with tf.control_dependencies([tf.group(stored)]):
        return tf.identity(True)


def _warn_of_late_members(weights: Sequence[tf.Variable]) -> None:
    message = (
        f"Weights such as {variables.name_of(weights[0])} join an accumulation for which an update without them was "
        "built already. Where that one ends a window, their gradients wait for a later window. If the two take "
        "turns within a window, give both a gradient for every weight, zeros if need be. If they train separate "
        "models, give each its own var_list."
    )
    warnings.warn(message, ConfigWarning, stacklevel=2)
