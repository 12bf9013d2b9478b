"""The step's own accumulation, where no pipeline or wrapper does it.

Each call adds one micro-batch to a window, and the call that fills the window makes the update. Weights that are
passed in one call, with a gradient or with None, share a window. So a second model has one of its own.

A window knows how many micro-batches it holds and at which loss scale. It therefore stays right when a restore, or
another model's update, changes the count or the scale before it is full.
"""

from __future__ import annotations

import functools
import warnings
from dataclasses import dataclass, field
from typing import Any, Callable, Iterable, Mapping, NamedTuple, Sequence

import tensorflow as tf

from ipu_optim.errors import ConfigWarning
from ipu_optim.spec.options import Options
from ipu_optim.step import variables
from ipu_optim.step.counters import Counters
from ipu_optim.step.gradients import Gradients
from ipu_optim.step.store import PER_WEIGHT, Store
from ipu_optim.step.surroundings import Surroundings

SLOTS = {"float32": "micro_batch_sum", "float16": "micro_batch_mean"}
"""What holds a weight's gradients in each `gradient_dtype`. Below, both are called sums."""
SEEN, CARRIER, EXAMPLES = "micro_batches", "weight", "window_examples"
BOOKKEEPING = tuple(name + PER_WEIGHT for name in (SEEN, "loss_scale", CARRIER, EXAMPLES))
"""The scalars of each window but the first, which are slots of one of its weights."""
NAMES = (*SLOTS.values(), SEEN, EXAMPLES, *BOOKKEEPING)


@dataclass(eq=False)
class _Window:
    seen: tf.Variable
    scale: tf.Variable
    """That of its sums. For the first window it is the metric `loss_scale`, which format 1 stores already."""
    total: tf.Variable | None
    examples: tf.Variable | None
    """How many its micro-batches had together, where they are weighted by that. 0 in a checkpoint that did not say."""
    members: dict[int, tf.Variable] = field(default_factory=dict)
    traced_with: set[int] | None = None
    """The weights that every call in a graph knows of, if there is such a call. It cannot learn of later ones."""


class _Scalars(NamedTuple):
    """A window's scalars after a call."""

    seen: tf.Tensor
    total: tf.Tensor | None
    scale: tf.Tensor | None = None
    ratio: tf.Tensor | None = None
    """The window's scale over the current one, unless they are sure to be equal."""
    gain: tf.Tensor | None = None
    """The window's scale over that of this call's gradients, likewise."""
    examples: tf.Tensor | None = None
    share: tf.Tensor | None = None
    """That of this call's examples among the window's."""


class Call(NamedTuple):
    """The windows that one call adds to, which is one unless it joins two models, and the weights that they update."""

    windows: Sequence[_Window]
    weights: Sequence[tf.Variable]


class Windows:
    def __init__(self, options: Options, store: Store, counters: Counters, carrier: tf.Variable | None) -> None:
        self._options, self._store, self._counters, self._carrier = options, store, counters, carrier
        self._slot, self._keeps_mean = SLOTS[options.gradient_dtype], options.accumulation_method != "SUM"
        self._first: _Window | None = None
        self._window_of: dict[int, _Window] = {}
        self._restored: dict[int, tf.Variable] = {}
        self._restored_owners: set[int] = set()
        self.counts_examples = False
        """Whether micro-batches are weighted by their sizes. Set it before any window exists."""

    def resume(self, weight: tf.Variable, slot: str) -> None:
        """Take note that a saved state has this slot for this weight."""
        if slot == self._slot and weight is not self._carrier:
            self._restored[id(weight)] = weight
        elif slot in BOOKKEEPING:
            self._restored_owners.add(id(weight))

    def create(self, weights: Sequence[tf.Variable]) -> None:
        """Create the sums of these weights, and the windows that are known to exist."""
        self._first_window()
        for weight in weights:
            self._sum_of(weight)
            if id(weight) in self._restored_owners:
                self._later_window(weight)

    def counts_of(self, weights: Sequence[tf.Variable]) -> list[tf.Variable]:
        """Return, for each window that some of these weights are in, how many micro-batches it holds."""
        return [window.seen for window in {self._window_of[id(w)] for w in weights if id(w) in self._window_of}]

    def plan(self, gradients: Gradients) -> Call:
        """Find or create the state for a call. Do that outside any branch."""
        windows = self._windows_of([*gradients.weights, *gradients.idle])
        new = [weight for weight in gradients.weights if not self._has_sum(weight)]
        known = windows[0].traced_with
        unknown = [] if known is None else [weight for weight in gradients.weights if id(weight) not in known]
        if unknown:
            _warn_of_late_members(unknown)
            windows[0].traced_with = {*(known or ()), *map(id, unknown)}  # Once is enough.
        if tf.inside_function() and tf.compat.v1.executing_eagerly_outside_functions():
            # This trace may close a window to which a later one has added, so it must know those weights already.
            unused = [w for w in gradients.idle if not self._has_sum(w) and w.trainable]
            self._store.reserve(w for w in unused if not self._store.slots_of(w) and id(w) not in self._restored)
            new += unused
        members = {key: weight for window in windows for key, weight in window.members.items()}
        self.create([*new, *(weight for key, weight in members.items() if key in self._restored)])
        weights = [weight for weight in members.values() if self._has_sum(weight)]
        for window in windows:
            if window.traced_with is None and not tf.executing_eagerly():  # Later calls know of these too.
                window.traced_with = set(map(id, weights))
        return Call(windows, weights)

    def clear(self) -> None:
        """Empty all windows, eagerly, before a restore that may not have all of their sums."""
        windows = set(self._window_of.values())
        sums = [self._sum_of(w) for window in windows for w in window.members.values() if self._has_sum(w)]
        for variable in [*sums, *(v for window in windows for v in _counters(window))]:
            variable.assign(tf.zeros(variable.shape, variable.dtype))

    def add(
        self, call: Call, gradients: Gradients, around: Surroundings, apply: Callable[[Gradients], tf.Operation]
    ) -> tf.Operation:
        """Add one micro-batch, and hand the sums to `apply` if that fills the window."""
        count = self._options.gradient_accumulation_count
        given = dict(zip(map(id, gradients.weights), gradients.values))
        after = {window: self._advanced(window, gradients, around) for window in call.windows}
        sums = [self._added(w, given.get(id(w)), after[self._window_of[id(w)]]) for w in call.weights]
        changed = [pair for window in call.windows for pair in _assignments(window, after[window])]
        all_change = self._keeps_mean or any(each.share is not None for each in after.values())
        changed += [(self._sum_of(w), x) for w, x in zip(call.weights, sums) if id(w) in given or all_change]
        idle = [weight for weight in call.weights if id(weight) not in given]
        full = tf.reduce_any([each.seen >= count for each in after.values()])
        with tf.control_dependencies([value for _, value in changed]):
            closing = functools.partial(self._close, call, after, sums, idle, apply)
            return tf.group(tf.cond(around.target.assume_equal(full), lambda: closing(), lambda: _assigned(changed)))

    def close(self, call: Call, apply: Callable[[Gradients], tf.Operation]) -> tf.Operation:
        """Hand the sums to `apply` before the window is full. A weight whose sum is all zeros may have been idle."""
        after = {window: self._as_it_is(window) for window in call.windows}
        sums = [self._sum_of(weight).read_value() for weight in call.weights]
        return tf.group(self._close(call, after, sums, call.weights, apply))

    def _close(
        self,
        call: Call,
        after: Mapping[_Window, _Scalars],
        sums: Sequence[tf.Tensor],
        idle: Sequence[tf.Variable],
        apply: Callable[[Gradients], tf.Operation],
    ) -> tf.Tensor:
        first = after[call.windows[0]]
        factors = {window: self._to_nominal(after[window], first) for window in call.windows}
        values = [_times(x, factors[self._window_of[id(w)]]) for w, x in zip(call.weights, sums)]
        closed = Gradients(call.weights, values, self._total_of(first), idle)
        done = self._keeping_first_in_scale(call, lambda: apply(closed))
        emptied = [*(v for window in call.windows for v in _counters(window)), *map(self._sum_of, call.weights)]
        return _assigned([(v, tf.zeros(v.shape, v.dtype)) for v in emptied], after=[done])

    def _as_it_is(self, window: _Window) -> _Scalars:
        total = None if window.total is None else window.total.read_value()
        return _Scalars(window.seen.read_value(), total, ratio=window.scale / self._counters.loss_scale())

    def _advanced(self, window: _Window, gradients: Gradients, around: Surroundings) -> _Scalars:
        seen = window.seen.read_value()
        after = _Scalars(seen + 1, None if window.total is None else window.total + gradients.total)
        if window.examples is not None and gradients.examples is not None:
            before = tf.where(window.examples > 0, window.examples, tf.cast(seen, tf.float32) * gradients.examples)
            examples = before + gradients.examples
            after = after._replace(examples=examples, share=tf.math.divide_no_nan(gradients.examples, examples))
        if around.wrapper_scales:
            return after
        if window is self._first and self._options.dynamic_scale:  # Its sums follow the current scale.
            if gradients.scale is None or set(self._window_of.values()) == {window}:
                return after
            return after._replace(gain=self._counters.loss_scale() / gradients.scale)
        current = self._counters.loss_scale()
        scale = tf.where(tf.equal(seen, 0), current, window.scale)
        ratio = scale / current
        return after._replace(
            scale=scale, ratio=ratio, gain=ratio if gradients.scale is None else scale / gradients.scale
        )

    def _added(self, weight: tf.Variable, gradient: tf.Tensor | None, after: _Scalars) -> tf.Tensor:
        total, seen = self._sum_of(weight).read_value(), tf.cast(after.seen, tf.float32)
        if gradient is not None and after.gain is not None:
            gradient = tf.cast(gradient, tf.float32) * after.gain
        if not self._keeps_mean and after.share is None:
            return total if gradient is None else total + gradient
        gradient = 0.0 if gradient is None else tf.cast(gradient, tf.float32)
        if not self._keeps_mean and after.share is not None:  # The sum stays `seen` times the mean over the examples.
            return total * (seen * (1 - after.share) / tf.maximum(seen - 1, 1.0)) + gradient * (seen * after.share)
        mean = tf.cast(total, tf.float32)
        step = (gradient - mean) / seen if after.share is None else (gradient - mean) * after.share
        return tf.cast(mean + step, total.dtype)

    def _total_of(self, after: _Scalars) -> tf.Tensor | None:
        """Return the total of a `weight` output, reduced as the gradients are."""
        is_mean = self._keeps_mean and after.total is not None
        return after.total / tf.cast(after.seen, tf.float32) if is_mean else after.total

    def _to_nominal(self, after: _Scalars, first: _Scalars) -> tf.Tensor:
        """Return what makes a window's sums those that the step expects: of a full count, at the current scale."""
        options = self._options
        if options.weighted:
            factor = tf.math.divide_no_nan(self._total_of(first), self._total_of(after))
        else:
            fullness = tf.cast(after.seen, tf.float32) / options.gradient_accumulation_count
            as_asked = self._keeps_mean == (options.reduction == "mean")
            factor = tf.constant(1.0) if as_asked else fullness if self._keeps_mean else 1 / fullness
        return factor if after.ratio is None else factor / after.ratio

    def _sum_of(self, weight: tf.Variable) -> tf.Variable:
        return self._store.slot(weight, self._slot, dtype=tf.as_dtype(self._options.gradient_dtype))

    def _has_sum(self, weight: tf.Variable) -> bool:
        return self._slot in self._store.slots_of(weight)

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
        sums = [self._sum_of(w) for w in weights if self._has_sum(w)]
        return tf.group(done, _assigned([(total, _times(total, ratio)) for total in sums]))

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
            total = None if self._carrier is None else self._store.slot(self._carrier, SLOTS["float32"])
            examples = self._store.scalar(EXAMPLES) if self.counts_examples else None
            self._first = _Window(seen, self._counters.metrics["loss_scale"], total, examples)
        return self._first

    def _later_window(self, owner: tf.Variable) -> _Window:
        if id(owner) not in self._window_of:
            seen = self._store.own_scalar(owner, SEEN, 0, tf.int32)
            scale = self._store.own_scalar(owner, "loss_scale", 1, tf.float32)
            total = self._store.own_scalar(owner, CARRIER, 0, tf.float32) if self._options.weighted else None
            examples = self._store.own_scalar(owner, EXAMPLES, 0, tf.float32) if self.counts_examples else None
            self._window_of[id(owner)] = _Window(seen, scale, total, examples, {id(owner): owner})
        return self._window_of[id(owner)]


def _assignments(window: _Window, after: _Scalars) -> list[tuple[tf.Variable, tf.Tensor]]:
    pairs = (window.seen, after.seen), (window.total, after.total), (window.scale, after.scale)
    return [(variable, value) for variable, value in (*pairs, (window.examples, after.examples)) if value is not None]


def _counters(window: _Window) -> list[tf.Variable]:
    return [variable for variable in (window.seen, window.total, window.examples) if variable is not None]


def _times(tensor: Any, factor: tf.Tensor) -> tf.Tensor:
    return tf.cast(tf.cast(tensor, tf.float32) * factor, tensor.dtype.base_dtype)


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
