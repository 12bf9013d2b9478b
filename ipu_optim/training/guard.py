"""The checks that stop a run which has gone wrong, before it saves or returns a result."""

from __future__ import annotations

from typing import NoReturn

import numpy as np

from ipu_optim import _compat
from ipu_optim.factory import spec_of
from ipu_optim.replicas.workers import Workers
from ipu_optim.training import debugging
from ipu_optim.training.assembly import Assembly
from ipu_optim.training.cluster.agreement import gathered, together
from ipu_optim.training.errors import TrainingError

_WHY_SKIPPED = (
    "Look for a NaN in the data or the gradients, a loss scale that is too high, a skip_norm that is too low, "
    "or a weight output of zero."
)


class Guard:
    """Each check raises a `TrainingError` on all workers, or on none. `saved_step` is that of the newest checkpoint."""

    def __init__(self, parts: Assembly, workers: Workers, saved_step: int) -> None:
        self._parts, self._workers, self.saved_step = parts, workers, saved_step
        self._earliest_stall = 0

    def run_loop(self, step: int, position: int) -> dict[str, np.ndarray]:
        """Run the device's loop once, after `step` steps and `position` examples, and return its outputs."""
        parts = self._parts
        before = _compat.read_values(parts.state.numbers()) if parts.options.debug_nonfinite else None
        spoilt = parts.state.nonfinite_statistics() if before else []
        outputs = parts.training.run()

        counted = outputs.get("weight", 1) != 0  # The mean loss of no examples may well be NaN.
        bad = np.flatnonzero(~np.isfinite(outputs["loss"]) & counted & (not parts.options.allow_nonfinite_loss))
        bad_steps = gathered(self._workers, [step + 1 + bad[0] // parts.micro_batches if bad.size else 0])
        if bad_steps.any():
            self.fail(f"The loss is not finite at step {bad_steps[bad_steps > 0].min()}", before, position)
        if before:  # A loop is then one step, so this is the one that has made any state non-finite.
            ruined = parts.state.first_nonfinite()
            if ruined:
                self.fail(f"Step {step + 1} has made {ruined} non-finite", before, position)
            with together(self._workers):  # Statistics differ between workers.
                for name in (name for name in parts.state.nonfinite_statistics() if name not in spoilt):
                    self._stop(f"Step {step + 1} has made {name} non-finite", "Check its data.")
        self._check_stall(step + parts.loop)
        return outputs

    def check_has_trained(self, step: int) -> None:
        """A run that is too short to count as stalled must still have applied an update by its end."""
        if not int(self._parts.function.metrics["applied_steps"]):
            fix = f"{_WHY_SKIPPED} A dynamic loss scale may need more steps to settle."
            self._stop(f"Nothing has trained: every update up to step {step} was skipped", fix)

    def check_can_save(self, step: int) -> None:
        """The state can be ruined while every loss is still finite."""
        state = self._parts.state
        ruined = state.first_nonfinite()
        if ruined:
            self.fail(f"{ruined} is not finite after step {step}")
        with together(self._workers):  # The statistics that are saved are the chief's.
            for name in state.nonfinite_statistics() if self._workers.is_chief else []:
                fix = "Look for outliers in the data: trainer.debug_nonfinite names the step."
                self._stop(f"Step {step} cannot be saved, since {name} is not finite", fix)

    def fail(self, problem: str, before: list[np.ndarray] | None = None, position: int = 0) -> NoReturn:
        """Stop at a value that is not finite. The state `before` the step at `position` is to look for the cause."""
        parts = self._parts
        hint = "" if parts.options.debug_nonfinite else " trainer.debug_nonfinite names the first bad tensor."
        if before:
            _compat.load_values(parts.state.numbers(), before)
            found = debugging.first_bad_tensor(parts, position)
            elsewhere = "in another worker or in the update" if self._workers.count > 1 else "in the update"
            hint = f" The first bad tensor is {found or elsewhere}."
        self._stop(problem, f"Check the data, or lower the learning rate or the loss scale.{hint}")

    def _check_stall(self, step: int) -> None:
        """Reading a variable makes an IPU copy to the host, so the count is read only when it could be high enough."""
        counter = self._parts.function.metrics.get("consecutive_skipped_steps")
        if counter is None or step < self._earliest_stall:
            return
        skipped, limit = int(counter), spec_of(self._parts.function).options.stall_after
        if skipped >= limit:
            fix = f"{_WHY_SKIPPED} If so many are to be expected, raise stall_after."
            self._stop(f"Training has stalled: the {skipped} updates up to step {step} were all skipped", fix)
        self._earliest_stall = step + limit - skipped

    def _stop(self, problem: str, fix: str) -> NoReturn:
        kept = f"The checkpoint of step {self.saved_step} is untouched." if self.saved_step else "Nothing was saved."
        raise TrainingError(f"{problem}. {kept} {fix}")
