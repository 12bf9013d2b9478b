"""How a device's IPUs are divided among replicas (`poplar_compiler.cc`)."""

from __future__ import annotations

UNEVEN_IPUS = "InternalError"
"""The class in `tf.errors` that the compiler raises where they do not divide, and so for too few."""


def ipus_per_replica(highest_ipu: int) -> int:
    """A replica takes its highest IPU index plus one, rounded up to a power of two."""
    return 1 << highest_ipu.bit_length()


def replica_count(ipus: int | None, highest_ipu: int) -> int:
    """A device that was chosen by its hardware id has None, and is taken to hold one replica."""
    return max((ipus or 1) // ipus_per_replica(highest_ipu), 1)


def ipus_problem(ipus: int, highest_ipu: int) -> str | None:
    """Say why a device of so many IPUs cannot run a program, or return None."""
    needed = ipus_per_replica(highest_ipu)
    if ipus % needed == 0:
        return None
    return (
        f"The program needs {needed} IPUs per replica (its highest IPU index plus one, rounded up to a "
        f"power of two), but the device has {ipus}. Set IPUConfig.auto_select_ipus to a multiple of {needed}."
    )
