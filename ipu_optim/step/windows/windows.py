"""The windows' variables, and the ops of one call: add, and if a window is full, update and clear."""

from __future__ import annotations

import functools
from typing import Callable, Iterable, Mapping, NamedTuple, Sequence

import tensorflow as tf

from ipu_optim.errors import ConfigError
from ipu_optim.spec.options import Options
from ipu_optim.state import names, variables
from ipu_optim.state.layout import WindowRole
from ipu_optim.state.store import Store
from ipu_optim.step.context import UpdateContext
from ipu_optim.step.counters import Counters
from ipu_optim.step.gradients import Gradients
from ipu_optim.step.windows.accumulator import Accumulator, Tally
from ipu_optim.step.windows.assignment import FIRST, Assignment, WindowId

Apply = Callable[[Gradients], tf.Operation]
_TAKING_TURNS = (
    "If the two take turns within a window, give both a gradient for every weight, zeros if need be. If they train "
    "separate models, give each its own var_list."
)


class Call(NamedTuple):
    windows: Sequence[WindowId]
    """Those that it adds to, which is one unless it joins two models."""
    weights: Sequence[tf.Variable]
    """Those that it updates when a window is full."""
    unknown_to_others: Sequence[tf.Variable] = ()
    """The weights that a call which was traced earlier knows nothing of, though it may close their window."""


class Windows:
    def __init__(self, options: Options, store: Store, counters: Counters, token_count: tf.Variable | None) -> None:
        self._options, self._store, self._counters, self._token_count = options, store, counters, token_count
        self._slot = names.ACCUMULATORS[options.gradient_dtype]
        self._assignment = Assignment()
        self._accumulators: dict[WindowId, Accumulator] = {}
        self._weights: dict[int, tf.Variable] = {}
        self._first_traces: dict[WindowId, tuple[set[int], set[int]]] = {}
        """For each window, the weights that its first traced call updates, and those that it only had None for."""
        self.counts_examples = False
        """Whether micro-batches are weighted by their sizes. Set it before any window exists."""

    def create(self, weights: Sequence[tf.Variable]) -> None:
        """Create the accumulators of these weights, and the windows that are known to exist."""
        self._window(FIRST)
        for weight in weights:
            self._accumulator_of(weight)
            if id(weight) in self._store.restored_window_owners:
                self._weights[id(weight)] = weight
                self._window(id(weight))

    def role_of(self, weight: tf.Variable) -> WindowRole | None:
        if id(weight) not in self._assignment.window_of:
            return None
        roles = {FIRST: WindowRole.IN_THE_FIRST, id(weight): WindowRole.OWNER}
        return roles.get(self._assignment.window_of[id(weight)], WindowRole.IN_ANOTHERS)

    def counts_of(self, weights: Sequence[tf.Variable]) -> list[tf.Variable]:
        """Return, for each window that some of these weights are in, how many micro-batches it holds."""
        window_of = self._assignment.window_of
        return [self._window(each).micro_batches for each in {window_of[id(w)] for w in weights if id(w) in window_of}]

    def plan(self, gradients: Gradients) -> Call:
        """Find or create the state for a call. Do that outside any branch."""
        store, given = self._store, [*gradients.weights, *gradients.idle]
        self._weights.update({**store.restored_in_windows, **{id(weight): weight for weight in given}})
        windows = self._assignment.place(list(map(id, given)), store.restored_in_windows, store.restored_window_owners)
        new = list(gradients.weights)
        if tf.inside_function() and tf.compat.v1.executing_eagerly_outside_functions():
            # This trace may close a window to which a later one has added, so it must know those weights already.
            unused = [weight for weight in gradients.idle if not self._has_accumulator(weight) and weight.trainable]
            store.reserve(w for w in unused if not store.has_state_for(w))
            new += unused
        for window in (FIRST, *windows):
            self._window(window)
        self.create([*new, *store.restored_in_windows.values()])
        members = [self._weights[key] for window in windows for key in self._assignment.members[window]]
        weights = [weight for weight in members if self._has_accumulator(weight)]
        return Call(windows, weights, self._unknown_to_others(windows, weights, gradients))

    def _unknown_to_others(
        self, windows: Sequence[WindowId], weights: Sequence[tf.Variable], gradients: Gradients
    ) -> list[tf.Variable]:
        """A graph updates only the weights that it knew of when it was built, and cannot learn of later ones."""
        for window in () if tf.executing_eagerly() else windows:
            self._first_traces.setdefault(window, (set(map(id, weights)), set(map(id, gradients.idle))))
        if windows[0] not in self._first_traces:
            return []
        known, idle = self._first_traces[windows[0]]
        unknown = [weight for weight in gradients.weights if id(weight) not in known]
        for weight in (weight for weight in unknown if id(weight) in idle):
            raise ConfigError(
                f"{variables.name_of(weight)} has a gradient here, and had None in an update that is built already. "
                f"That one would close their window without it. {_TAKING_TURNS}",
                key="gradient_accumulation_count",
            )
        return unknown

    def add(self, call: Call, gradients: Gradients, context: UpdateContext, apply: Apply) -> tf.Operation:
        """Add one micro-batch, and hand the accumulators to `apply` if that fills the window."""
        given = dict(zip(map(id, gradients.weights), gradients.values))
        with tf.control_dependencies(self._check_nothing_was_left_behind(call)):
            tallies = {window: self._tally(window, gradients, context) for window in call.windows}
        totals = []
        for weight in call.weights:
            window = self._assignment.window_of[id(weight)]
            total = self._accumulator_of(weight).read_value()
            totals.append(self._window(window).add(total, given.get(id(weight)), tallies[window]))
        changed = [pair for window in call.windows for pair in self._window(window).assignments(tallies[window])]
        all_change = self._window(FIRST).keeps_mean or any(tally.share is not None for tally in tallies.values())
        changed += [(self._accumulator_of(w), x) for w, x in zip(call.weights, totals) if id(w) in given or all_change]
        idle = [weight for weight in call.weights if id(weight) not in given]
        full = tf.reduce_any([self._window(window).is_full(tally) for window, tally in tallies.items()])
        with tf.control_dependencies([value for _, value in changed]):
            closing = functools.partial(self._close, call, tallies, totals, idle, apply)
            return tf.group(tf.cond(context.target.assume_equal(full), lambda: closing(), lambda: _assigned(changed)))

    def _check_nothing_was_left_behind(self, call: Call) -> list[tf.Operation]:
        """The earlier call may be out of use, as after unfreezing a layer. So only what it leaves behind is refused."""
        if not call.unknown_to_others:
            return []
        left = tf.reduce_any([tf.reduce_any(tf.not_equal(self._accumulator_of(w), 0)) for w in call.unknown_to_others])
        message = (
            f"An update that was built without {variables.name_of(call.unknown_to_others[0])} has closed a window that "
            f"held gradients of it. {_TAKING_TURNS}"
        )
        is_open = self._window(call.windows[0]).micro_batches > 0
        return [tf.debugging.Assert(is_open | ~left, [message], name="a_window_was_closed_without_some_weights")]

    def close(self, call: Call, apply: Apply) -> tf.Operation:
        """Hand the accumulators to `apply` before the window is full. A weight with only zeros may have been idle."""
        tallies = {window: self._window(window).tally(self._counters.loss_scale()) for window in call.windows}
        totals = [self._accumulator_of(weight).read_value() for weight in call.weights]
        return tf.group(self._close(call, tallies, totals, call.weights, apply))

    def _close(
        self,
        call: Call,
        tallies: Mapping[WindowId, Tally],
        totals: Sequence[tf.Tensor],
        idle: Sequence[tf.Variable],
        apply: Apply,
    ) -> tf.Tensor:
        first = tallies[call.windows[0]]
        factors = {window: self._window(window).to_full_count(tallies[window], first) for window in call.windows}
        values = [_times(x, factors[self._assignment.window_of[id(w)]]) for w, x in zip(call.weights, totals)]
        closed = Gradients(call.weights, values, self._window(FIRST).reduced_token_count(first), idle)
        done = self._keeping_first_in_scale(call, lambda: apply(closed))
        emptied = [v for window in call.windows for v in self._window(window).cleared_on_closing()]
        emptied += map(self._accumulator_of, call.weights)
        return _assigned([(v, tf.zeros(v.shape, v.dtype)) for v in emptied], after=[done])

    def _tally(self, window: WindowId, gradients: Gradients, context: UpdateContext) -> Tally:
        tally, before = self._window(window).counted(gradients)
        if context.wrapper_scales:
            return tally
        if window is FIRST and self._options.dynamic_scale:  # Its accumulators follow the current scale.
            if gradients.scale is None or set(self._assignment.members) == {FIRST}:
                return tally
            return tally._replace(gain=self._counters.loss_scale() / gradients.scale)
        return self._window(window).in_own_scale(tally, before, self._counters.loss_scale(), gradients.scale)

    def _keeping_first_in_scale(self, call: Call, apply: Callable[[], tf.Operation]) -> tf.Operation:
        """Another window's update may change the variable that says which scale the first one's accumulators have."""
        if FIRST in call.windows:
            return apply()
        scale = self._window(FIRST).loss_scale
        before = scale.read_value()
        with tf.control_dependencies([before]):
            done = apply()
        with tf.control_dependencies([done]):
            ratio = scale.read_value() / before
        weights = [w for key, w in self._weights.items() if self._assignment.window_of.get(key, FIRST) is FIRST]
        totals = [self._accumulator_of(weight) for weight in weights if self._has_accumulator(weight)]
        return tf.group(done, _assigned([(total, _times(total, ratio)) for total in totals]))

    def _accumulator_of(self, weight: tf.Variable) -> tf.Variable:
        return self._store.slot(weight, self._slot, dtype=tf.as_dtype(self._options.gradient_dtype))

    def _has_accumulator(self, weight: tf.Variable) -> bool:
        return self._slot in self._store.slots_of(weight)

    def _window(self, window: WindowId) -> Accumulator:
        """Return a window, whose scalars are created if need be."""
        if window in self._accumulators:
            return self._accumulators[window]
        store, metrics, counts_tokens = self._store, self._counters.metrics, self._token_count is not None
        if window is None:
            count = metrics["pending_micro_batches"] = store.scalar(names.MICRO_BATCHES, dtype=tf.int32)
            scale = metrics[names.LOSS_SCALE]
            tokens = store.slot(self._token_count, names.ACCUMULATORS["float32"]) if counts_tokens else None
            examples = store.scalar(names.EXAMPLES) if self.counts_examples else None
        else:
            own = functools.partial(store.own_scalar, self._weights[window])
            count, scale = own(names.MICRO_BATCHES, 0, tf.int32), own(names.LOSS_SCALE, 1, tf.float32)
            tokens = own(names.TOKEN_COUNT, 0, tf.float32) if counts_tokens else None
            examples = own(names.EXAMPLES, 0, tf.float32) if self.counts_examples else None
        self._accumulators[window] = Accumulator(self._options, count, scale, tokens, examples)
        return self._accumulators[window]


def _times(tensor: tf.Tensor | tf.Variable, factor: tf.Tensor) -> tf.Tensor:
    return tf.cast(tf.cast(tensor, tf.float32) * factor, tensor.dtype.base_dtype)


def _assigned(pairs: Iterable[tuple[tf.Variable, tf.Tensor]], after: Sequence[tf.Operation] = ()) -> tf.Tensor:
    with tf.control_dependencies([op for op in after if op is not None]):
        stored = [variable.assign(value) for variable, value in pairs]
    with tf.control_dependencies([tf.group(stored)]):
        return tf.identity(True)
