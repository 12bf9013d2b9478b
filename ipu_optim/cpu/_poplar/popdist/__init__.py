"""PopDist as a program sees it that `poprun` did not start: one instance, which has all the replicas."""

from __future__ import annotations

from ipu_optim.cpu._poplar.popdist import _layout, tensorflow


def init() -> None:
    """There is no other instance to connect to."""


def synchronize() -> None:
    """There is no other instance to wait for."""


def isPopdistEnvSet() -> bool:
    return False


def getNumInstances() -> int:
    return 1


def getInstanceIndex() -> int:
    return 0


def getLocalInstanceIndex() -> int:
    return 0


def getReplicaIndexOffset() -> int:
    return 0


def getNumTotalReplicas() -> int:
    return _layout.current.replicas


def getNumLocalReplicas() -> int:
    return _layout.current.replicas


def getNumIpusPerReplica() -> int:
    return _layout.current.ipus_per_replica
