"""What a pipeline keeps in an IPU's own memory, and how much of that there is."""

from __future__ import annotations

from typing import NamedTuple

IPU_BYTES = 1472 * 624 * 1024
"""The tiles of a Mk2 IPU, such as the GC200 and the Bow."""
SMALLEST_OFFLOADED = 128
"""The default of `IPUConfig.optimizations.minimum_remote_tensor_size`."""


class Offloading(NamedTuple):
    """Arguments of `pipeline()`. What is left at None follows the compiler's default for a machine with remote memory.

    The rules are in `passes/`: `variables_offload_and_partition.cc`, `gradient_accumulation_buffers_offload.cc` and
    `pipeline_fifo_inserter.cc`.
    """

    state: bool | None = None
    accumulators: bool | None = None
    weights: bool | None = None
    weight_sharding: bool | None = None
    activations: bool | None = None
    serializes: bool = False
    """Whether `batch_serialization_iterations` is above 1, which changes the defaults."""

    def on_chip(self) -> frozenset[str]:
        """Return which kinds of bytes stay whole on their IPU."""
        leaves = {
            "weights": self._or_default(self.weights) or self._or_default(self.weight_sharding),
            "accumulators": self._or_default(self.accumulators),
            "state": self.state is not False,
            "stash": bool(self.activations),
        }
        return frozenset(kind for kind, does in leaves.items() if not does)

    def _or_default(self, choice: bool | None) -> bool:
        return self.serializes if choice is None else choice
