"""The one place where an adapter looks context.

Pipelines, loss-scaling wrappers and `SyncReplicasOptimizer` tell an optimizer nothing of themselves, so they are
found in the graph and on the call stack.
"""

from __future__ import annotations

import warnings

from ipu_optim import _compat, targets
from ipu_optim.errors import ConfigWarning
from ipu_optim.spec.options import Options
from ipu_optim.step.context import UpdateContext


def find_context(options: Options, *, in_pipeline: bool = False, in_keras: bool = False) -> UpdateContext:
    callers, target = _compat.Callers(), targets.current()
    accumulation = target.accumulation(callers) or (targets.Accumulation() if in_pipeline else None)
    accumulation = accumulation and accumulation._replace(by_keras=in_keras)
    context = UpdateContext(target, accumulation, callers.scale_the_loss(), callers.synchronous_replicas())
    if context.wrapper_scales and options.scales_loss:
        message = (
            "loss_scale is not used: the mixed-precision wrapper around this optimizer scales the loss itself. "
            "Set the scale on that wrapper, or turn its scaling off."
        )
        warnings.warn(message, ConfigWarning, stacklevel=2)
    return context
