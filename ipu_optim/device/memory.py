"""What a pipeline keeps in an IPU's own memory, and how much of that there is."""

from __future__ import annotations

from typing import Iterator, NamedTuple

from ipu_optim.device.replication import replica_count

IPU_BYTES = 1472 * 624 * 1024
"""The tiles of a Mk2 IPU, such as the GC200 and the Bow."""


class RemoteMemory(NamedTuple):
    """What an `IPUConfig` says about offloading. The defaults are those of an attached device."""

    available: bool = True
    smallest: int = 128
    """`optimizations.minimum_remote_tensor_size`, in bytes. A sharded tensor needs that much on each replica."""

    def smallest_sharded(self, ipus: int | None, highest_ipu: int) -> int | None:
        """Return the bytes from which state is sharded, or None for one replica. An unknown device may have two."""
        replicas = 2 if ipus is None else replica_count(ipus, highest_ipu)
        return self.smallest * replicas if replicas > 1 else None


class Offloading(NamedTuple):
    """Arguments of `pipeline()`. What is left at None follows the compiler's default.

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
    state_sharding: bool | None = False

    def smallest_offloaded(self, remote: RemoteMemory, replicas: int) -> dict[str, int]:
        """Return the kinds of tensors that leave their IPU, each with the bytes from which they do."""
        kinds = {
            "weights": (self._or_default(self._weights), replicas if self._shards_weights(remote) else 1),
            "accumulators": (self._or_default(self.accumulators), 1),
            "state": (self.state is not False, replicas if self.shards_state else 1),
            "stash": (bool(self.activations), 0),
        }
        return {kind: remote.smallest * parts for kind, (leaves, parts) in kinds.items() if leaves and remote.available}

    def problems(self, remote: RemoteMemory) -> Iterator[tuple[str, str]]:
        """Yield the class in `tf.errors` and the message of each refusal."""
        if self._shards_weights(remote) and self._weights is False:
            why = "is True" if self.weight_sharding else "is on by default with batch_serialization_iterations"
            yield (
                "UnimplementedError",
                f"replicated_weight_sharding {why}, and shards offloaded weights, but offload_weights is False. "
                "Leave offload_weights out, or pass replicated_weight_sharding=False.",
            )
        asked = {
            "offload_weight_update_variables": self.state,
            "offload_gradient_accumulation_buffers": self.accumulators,
            "offload_weights" if self.weights else "replicated_weight_sharding": self._weights,
            "offload_activations": self.activations,
        }
        for name in () if remote.available else (name for name, value in asked.items() if value):
            yield (
                "FailedPreconditionError",
                f"{name}=True needs remote memory, and a device that is not attached yet is taken to have none. "
                "Set IPUConfig.device_connection.enable_remote_buffers, or leave the argument out.",
            )

    @property
    def shards_state(self) -> bool:
        """Left at None, sharding follows offloading."""
        return self.state is not False and self.state_sharding is not False

    @property
    def _weights(self) -> bool | None:
        return self.weight_sharding if self.weights is None else self.weights

    def _shards_weights(self, remote: RemoteMemory) -> bool:
        return self.serializes and remote.available if self.weight_sharding is None else self.weight_sharding

    def _or_default(self, choice: bool | None) -> bool:
        return self.serializes if choice is None else choice
