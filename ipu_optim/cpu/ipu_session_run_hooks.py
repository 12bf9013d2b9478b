"""Logging tensors from inside a program, in an estimator or any other monitored session."""

from __future__ import annotations

from typing import Any, Callable

import numpy as np
import tensorflow as tf

from ipu_optim.cpu._engine import arguments
from ipu_optim.cpu.ipu_outfeed_queue import IPUOutfeedMode, IPUOutfeedQueue

v1 = tf.compat.v1


class IPULoggingTensorHook(tf.compat.v1.train.SessionRunHook):
    """Logs what the program passes to `log`, at the level INFO. An iteration here is one `Session.run`."""

    LoggingMode = IPUOutfeedMode

    def __init__(
        self,
        every_n_iter: int | None = None,
        every_n_secs: float | None = None,
        at_end: bool = False,
        formatter: Callable[[dict[str, Any]], str] | None = None,
        logging_mode: IPUOutfeedMode = IPUOutfeedMode.LAST,
    ) -> None:
        periods = [period for period in (every_n_iter, every_n_secs) if period is not None]
        if len(periods) > 1 or not (periods or at_end):
            raise ValueError("Give one of every_n_iter and every_n_secs, or at_end=True, to say when to log.")
        self._schedule = v1.train.SecondOrStepTimer(every_n_secs, every_n_iter) if periods else None
        self._at_end, self._formatter, self._outfeed = at_end, formatter, IPUOutfeedQueue(logging_mode)

    def log(self, tensors: Any) -> tf.Operation:
        """Return the op that sends a tensor, a list or a dict to the host. The program must depend on it."""
        if self._outfeed.enqueued:
            raise RuntimeError("A hook's log() can be called once. Pass it all tensors together, or use a second hook.")
        if not isinstance(tensors, dict):
            if not all(map(tf.is_tensor, arguments.as_list(tensors))):
                raise TypeError(f"log() takes a tensor, or a list or dict of tensors, not {tensors!r}.")
            tensors = {tensor.name: tensor for tensor in arguments.as_list(tensors)}
        return self._outfeed.enqueue(tensors)

    def begin(self) -> None:
        if not self._outfeed.enqueued:
            raise RuntimeError("This hook has nothing to log. Call its log() inside the program.")
        self._logged, self._runs = self._outfeed.dequeue(), 0
        if self._schedule:
            self._schedule.reset()

    def after_run(self, run_context: Any, run_values: Any) -> None:
        self._has_news = True
        if self._schedule and self._schedule.should_trigger_for_step(self._runs):
            seconds, _ = self._schedule.update_last_triggered_step(self._runs)
            self._show(run_context.session, "" if seconds is None else f" ({seconds:.3f} sec)")
        self._runs += 1

    def end(self, session: Any) -> None:
        if self._at_end and self._runs and self._has_news:
            self._show(session, "")

    def _show(self, session: Any, elapsed: str) -> None:
        values, self._has_news = session.run(self._logged), False
        with np.printoptions(suppress=True):
            listed = ", ".join(f"{name} = {value}" for name, value in values.items()) + elapsed
            v1.logging.info("%s", self._formatter(values) if self._formatter else listed)
