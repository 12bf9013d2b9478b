"""How an IPU rounds float16, and which floating-point exceptions stop it.

The switches are those of `ipu/config.py`. Which seed rounds an op is from `passes/add_stochastic_rounding_options.cc`.
"""

from __future__ import annotations

import enum
from typing import Any, NamedTuple, Sequence

import numpy as np

LARGEST = 65504.0
OVERFLOW = 65520.0
"""From here on, the nearest float16 would be beyond the largest."""


class Rounding(enum.Enum):
    NEAREST, OWN_SEED, SHARED_SEED = range(3)


class Behaviour(NamedTuple):
    """`IPUConfig.floating_point_behaviour`, and `experimental.enable_prng_stability`."""

    inv: bool = False
    div0: bool = False
    oflo: bool = False
    nanoo: bool = False
    esr: str = "OFF"
    """The name of a `StochasticRoundingBehaviour`."""
    prng_stability: bool = False

    @classmethod
    def of(cls, config: Any) -> Behaviour:
        given, stable = config.floating_point_behaviour, config.experimental.enable_prng_stability
        if given.set_all:
            return cls(inv=True, div0=True, oflo=True, nanoo=True, esr="ON", prng_stability=stable)
        return cls(given.inv, given.div0, given.oflo, given.nanoo, given.esr.name, stable)

    @property
    def has_traps(self) -> bool:
        return self.inv or self.div0 or self.oflo

    @property
    def rounds_updates(self) -> bool:
        """Whether the update of a float16 weight, which is the same on all replicas, is rounded stochastically."""
        return self.rounding(override=None, identical=True, all_reduce=False) is not Rounding.NEAREST

    def rounding(self, *, override: bool | None, identical: bool, all_reduce: bool) -> Rounding:
        """Say how one op rounds.

        Args:
            override: What a `stochastic_rounding` scope around it says.
            identical: Whether the compiler can tell that it has the same value on all replicas.
            all_reduce: Whether it is a sum or a mean over replicas.
        """
        by_default = self.esr == "ON" or (self.esr == "REPLICA_IDENTICAL_ONLY" and self.prng_stability)
        if not (by_default if override is None else override):
            return Rounding.NEAREST
        if not self.prng_stability:
            return Rounding.OWN_SEED
        if all_reduce:
            return Rounding.NEAREST
        if identical:
            return Rounding.SHARED_SEED
        return Rounding.OWN_SEED if self.esr == "ON" else Rounding.NEAREST

    def trap(self, operands: Sequence[Any], results: Sequence[Any], *, float16: bool, divides: bool) -> str | None:
        """Return the switch that stops the run at an op, if any does. The results are float32, and not yet rounded."""
        from_finite = all(np.isfinite(x).all() for x in operands)
        infinite = from_finite and any(np.isinf(x).any() for x in results)
        by_zero = infinite and divides and not all(np.all(x) for x in operands)
        too_large = float16 and any((np.isfinite(x) & (np.abs(x) >= OVERFLOW)).any() for x in results)
        overflow = too_large or (infinite and not by_zero)
        invalid = any(np.isnan(x).any() for x in (*operands, *results)) or (overflow and float16 and self.nanoo)
        raised = {"div0": by_zero, "oflo": overflow, "inv": invalid}
        return next((switch for switch, flag in raised.items() if flag and getattr(self, switch)), None)
