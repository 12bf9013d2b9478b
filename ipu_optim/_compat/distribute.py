"""Clusters and distribution strategies."""

from __future__ import annotations

from typing import Any, ContextManager

import tensorflow as tf
from tensorflow.python.eager import context


def eager_mode() -> ContextManager[None]:
    return context.eager_mode()


def start_collectives(cluster: tf.train.ClusterSpec, job: str, task: int, leader: str) -> Any:
    """Start this task's server, for eager ops and sessions alike, and return the config for such a session.

    `MultiWorkerMirroredStrategy` does the same, but also starts health checks that ignore any timeout.
    """
    own = f"/job:{job}/task:{task}"
    context.context().configure_collective_ops(leader, scoped_allocator_enabled_ops=(), device_filters=(own,))
    config = context.context().config
    server = tf.train.ServerDef(
        cluster=cluster.as_cluster_def(), default_session_config=config, job_name=job, task_index=task, protocol="grpc"
    )
    context.context().enable_collective_ops(server)
    context.context().ensure_initialized()
    return config


def primary(variable: Any) -> Any:
    """Return the first copy of a mirrored variable, and anything else as it is."""
    mirrored = isinstance(variable, tf.Variable) and isinstance(variable, tf.distribute.DistributedValues)
    return variable._primary if mirrored else variable
