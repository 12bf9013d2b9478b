"""What surrounds an update. An adapter finds it once, and everything below takes it as a value."""

from __future__ import annotations

from typing import NamedTuple

from ipu_optim.targets import Accumulation, Target


class UpdateContext(NamedTuple):
    target: Target
    accumulation: Accumulation | None
    """That of a pipeline or an accumulation wrapper. Without one, the step accumulates by itself."""
    wrapper_scales: bool
    """Whether a mixed-precision wrapper scales the loss, and hands over true gradients."""
    synchronous_replicas: int | None
    """How many gradients a `SyncReplicasOptimizer` around the step has averaged."""
