"""The ways of combining the gradients of micro-batches."""

from __future__ import annotations

import enum


class GradientAccumulationReductionMethod(enum.Enum):
    SUM = 0
    MEAN = 1
    RUNNING_MEAN = 2

    @classmethod
    def parse(cls, reduction_method: object) -> GradientAccumulationReductionMethod:
        """Accept a member, or its name in any letter case."""
        if isinstance(reduction_method, cls):
            return reduction_method
        if isinstance(reduction_method, str) and reduction_method.upper() in cls.__members__:
            return cls[reduction_method.upper()]
        raise ValueError(f"reduction_method is {reduction_method!r}: choose one of {', '.join(cls.__members__)}.")
