"""The graph of objects that `tf.train.Checkpoint` stores beside its tensors."""

from __future__ import annotations

from typing import Any, Sequence

from tensorflow.core.protobuf import trackable_object_graph_pb2

_KEY = "_CHECKPOINTABLE_OBJECT_GRAPH"


def checkpointed_objects(reader: Any) -> Sequence[Any]:
    """Return the nodes of a checkpoint's graph. One that `Saver` wrote has none."""
    if not reader.has_tensor(_KEY):
        return []
    return list(trackable_object_graph_pb2.TrackableObjectGraph.FromString(reader.get_tensor(_KEY)).nodes)
