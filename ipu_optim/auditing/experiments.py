"""The first experiments on a probe, whatever its algorithm: what it clips, which weights move, and what it is fed."""

from __future__ import annotations

import numpy as np

from ipu_optim.auditing import schedules
from ipu_optim.auditing.fitting import CLOSE, rounded
from ipu_optim.auditing.probe import Probe, Trial
from ipu_optim.errors import ConfigError

TINY, HUGE = 1e-14, 1e7
"""The range of the gradients. Their squares stay within float32, also at a large loss scale."""
UPDATES = 6
_LATE_STEPS = (2**5, 2**10, 2**15, 2**20)


class Experiments:
    def __init__(self, probe: Probe) -> None:
        self._probe, self.random = probe, np.random.RandomState(0)
        self.clipping, self.unclipped = self._norm_clipping()
        """The kind of clipping by a norm, and a size of the elements that it leaves alone."""
        self.usual = min(self.unclipped, 1e-2)
        steps = np.abs(probe.run(Trial(np.full((UPDATES, probe.size), self.usual)))).sum(0)
        if not np.isfinite(steps).all():
            name = probe.names[probe.weight_of[np.argmin(np.isfinite(steps))]]
            raise ConfigError(
                f"In {UPDATES} updates from a value of 0, the optimizer makes {name} NaN or infinite, so it cannot be "
                "audited. If its schedule ends that soon, audit a longer run."
            )
        by_weight = np.bincount(probe.weight_of, steps) / np.bincount(probe.weight_of)
        moving = [rounded(step) for step in by_weight if step]
        self.reference = int(np.argmin(np.abs(by_weight - max(moving, key=moving.count)))) if moving else 0
        """The number of a weight that has the most common rate."""
        self.scales = [rounded(step / by_weight[self.reference]) if step else 0.0 for step in by_weight]
        """Each weight's rate over the most common one."""
        later = [
            probe.run(Trial(np.full((1, probe.size), self.usual), start=step))[0]
            for step in _LATE_STEPS
            if 0 in self.scales
        ]
        moves = np.bincount(probe.weight_of, np.nansum(np.abs(later), 0)) if later else by_weight
        self.late = [name for name, scale, step in zip(probe.names, self.scales, moves) if step and not scale]
        """The weights that only begin to move after the first updates."""
        self.scale_inputs: list[str] = []
        """Those that multiply the loss."""
        self.rate_input, self.step_input, self.other_inputs = self._roles()

    def _norm_clipping(self) -> tuple[str | None, float]:
        """A large element then shrinks the small ones beside it, or also those of other weights."""
        probe = self._probe
        large = int(np.argmax(probe.weight_of == np.argmax(np.bincount(probe.weight_of))))
        is_beside, is_other = probe.weight_of == probe.weight_of[large], np.arange(probe.size) != large

        def steps(size: float) -> np.ndarray:
            gradients = np.full((3, probe.size), 1e-11)
            gradients[:2, large] = size
            return probe.run(Trial(gradients))

        plain = steps(1e-11)
        for size in 10.0 ** np.arange(-8, 9, 2) if not _is_close(steps(1e8)[:, is_other], plain[:, is_other]) else ():
            found = steps(size)
            if not _is_close(found[:, is_other], plain[:, is_other]):
                is_global = not _is_close(found[:, ~is_beside], plain[:, ~is_beside]) or is_beside.all()
                return "clip_norm" if is_global else "clip_tensor_norm", size / 200 / np.sqrt(probe.size)
        return None, HUGE

    def _roles(self) -> tuple[str | None, str | None, list[str]]:
        """Return the input that is the rate, the one that is the step, and any others that the update depends on."""
        probe, gradients = self._probe, np.full((3, self._probe.size), self.usual)
        rate_input, step_input, others = None, None, []
        plain = probe.run(Trial(gradients)) if probe.fed else gradients
        multiplier = probe.loss_multiplier
        for name, variable in probe.fed.items():
            if variable.dtype.is_integer:
                later = (probe.run(Trial(gradients, fed={name: step})) for step in (7, schedules.LAST_STEP))
                step_input = step_input if all(_is_close(steps, plain) for steps in later) else name
                continue
            halved = probe.run(Trial(gradients, fed={name: 0.5}))
            self.scale_inputs += [name] * (probe.loss_multiplier != multiplier)
            if not rate_input and plain.any() and _is_close(halved, plain / 2):
                rate_input = name
            elif not _is_close(halved, plain):
                others.append(name)
        return rate_input, step_input, others

    def varying_rate(self) -> dict[str, np.ndarray]:
        return {self.rate_input: np.array([1, 0.5, 0.75, 0.25, 1.25, 0.5])} if self.rate_input else {}

    def random_gradients(self, smallest: float, largest: float, updates: int = UPDATES) -> np.ndarray:
        """Each element has a size and a sign of its own, and now and then no gradient."""
        shape, random = (updates, self._probe.size), self.random
        sizes = np.exp(random.uniform(np.log(smallest), np.log(largest), shape[1])) * random.choice([-1, 1], shape[1])
        is_kept = (random.uniform(size=shape) > 0.2) | (np.arange(updates) < 2)[:, None]
        return in_float32(sizes * 10 ** random.uniform(-1.5, 0, shape) * is_kept)


def in_float32(values: np.ndarray) -> np.ndarray:
    """Round as the probe will, and keep the precision that predictions need."""
    return values.astype(np.float32).astype(np.float64)


def tolerance(steps: np.ndarray, weights: np.ndarray | float) -> np.ndarray:
    """Return how far two float32 computations of these steps may be apart. Each has its weight's precision."""
    return (
        3 * CLOSE * np.abs(steps)
        + 2 * np.spacing(np.float32(np.abs(weights) + np.abs(steps))) * (np.abs(weights) > 0)
        + 1e-33
    )


def _is_close(first: np.ndarray, second: np.ndarray) -> bool:
    return bool(np.all(np.abs(first - second) <= tolerance(second, 0.0)))
