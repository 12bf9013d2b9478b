"""Whether PopDist makes an IPU's replicas span the processes that `poprun` has started, through MPI."""

from __future__ import annotations

import sys

from ipu_optim.backend import api


def spans_processes() -> bool:
    """Only for the SDK. A graph may be built before the device is configured, and then `poprun` is all we know of."""
    try:
        return any(config.multi_replica_process_count > 1 for config in api().config.get_ipu_config())
    except RuntimeError:
        return "popdist" in sys.modules and bool(sys.modules["popdist"].isPopdistEnvSet())
