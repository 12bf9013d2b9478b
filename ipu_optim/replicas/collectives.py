"""Sums over processes with TensorFlow's collective ops, on the cluster that `TF_CONFIG` describes."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from ipu_optim import _compat, schema
from ipu_optim.replicas import listening
from ipu_optim.replicas.environment import Cluster

_KEYS = 0x1B0_0000
"""Where our group and instance keys start, clear of those that TensorFlow's strategies count up from 0."""


class Collectives:
    failures = (
        tf.errors.AbortedError,
        tf.errors.CancelledError,
        tf.errors.DeadlineExceededError,
        tf.errors.UnavailableError,
    )

    def __init__(self, cluster: Cluster, timeout: float) -> None:
        if "ps" in cluster.jobs:
            problem = (
                "connect() averages among workers and has no use for parameter servers. Remove them, or use "
                "optimizer() under tf.compat.v1.train.replica_device_setter, with no pipeline."
            )
            schema.refuse("TF_CONFIG's ps", cluster.jobs["ps"], problem)
        for job in cluster.jobs.keys() - {"chief", "worker", "evaluator"}:
            schema.refuse("TF_CONFIG's job", job, "its tasks would be left out of the mean. Name it chief or worker.")
        members = [(job, task) for job in ("chief", "worker") for task in range(len(cluster.jobs.get(job, ())))]
        if (cluster.job, cluster.task) not in members:
            schema.refuse("TF_CONFIG's task", cluster.job, "only a chief or a worker trains. Do not connect others.")
        address = cluster.jobs[cluster.job][cluster.task]
        listening.check(address)
        self.index, self.count = members.index((cluster.job, cluster.task)), len(members)
        self._timeout, self._target = timeout, f"grpc://{address}"
        leader = f"/job:{members[0][0]}/replica:0/task:0"
        try:
            self._config = _compat.start_collectives(
                tf.train.ClusterSpec(cluster.jobs), cluster.job, cluster.task, leader
            )
        except RuntimeError as error:
            raise RuntimeError(
                "TensorFlow can only join a cluster before it has run anything. Call ipu_optim.connect() "
                "first, and not beside a MultiWorkerMirroredStrategy, which needs no such call."
            ) from error
        except tf.errors.UnknownError as error:
            raise OSError(f"Cannot listen on {self._target}. Free that port, or change it in TF_CONFIG.") from error

    def sum(self, tensor: tf.Tensor, key: int) -> tf.Tensor:
        return tf.raw_ops.CollectiveReduceV2(
            input=tensor,
            group_size=self.count,
            group_key=_KEYS,
            instance_key=_KEYS + key,
            ordering_token=[],
            merge_op="Add",
            final_op="Id",
            timeout_seconds=self._timeout,
        )

    def session(self, graph: tf.Graph | None) -> Any:
        return tf.compat.v1.Session(self._target, graph, self._config)
