"""Sums over processes with TensorFlow's collective ops, on the cluster that `TF_CONFIG` describes."""

from __future__ import annotations

import json
import os
from typing import Any, NamedTuple, NoReturn

import tensorflow as tf

from ipu_optim import _compat, schema

_KEYS = 0x1B0_0000
"""Where our group and instance keys start, clear of those that TensorFlow's strategies count up from 0."""

_EXAMPLE = '{"cluster": {"worker": ["host0:2222", "host1:2222"]}, "task": {"type": "worker", "index": 0}}'


class Cluster(NamedTuple):
    jobs: dict[str, list[str]]
    job: str
    task: int

    @property
    def members(self) -> list[tuple[str, int]]:
        """The tasks that train, the chief first."""
        return [(job, task) for job in ("chief", "worker") for task in range(len(self.jobs.get(job, ())))]


def described_cluster() -> Cluster | None:
    """Read `TF_CONFIG`. Returns None if it is unset or names no cluster."""
    text = os.environ.get("TF_CONFIG", "").strip()

    def refuse(problem: str) -> NoReturn:
        schema.refuse("TF_CONFIG", text, f"{problem} Write it as {_EXAMPLE}")

    try:
        config = json.loads(text or "{}")
        if not config or not config["cluster"]:
            return None
        cluster = Cluster(dict(config["cluster"]), config["task"]["type"], int(config["task"].get("index", 0)))
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        refuse(f"it is not JSON with a cluster and a task ({error!r}).")
    for job, addresses in cluster.jobs.items():
        if not isinstance(addresses, list) or not all(str(a).rpartition(":")[2].isdigit() for a in addresses):
            refuse(f"{job!r} is not a list of host:port.")
    if cluster.job != "evaluator" and not 0 <= cluster.task < len(cluster.jobs.get(cluster.job, ())):
        refuse(f"the cluster has no task {cluster.task} of type {cluster.job!r}.")
    return cluster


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
        if (cluster.job, cluster.task) not in cluster.members:
            schema.refuse("TF_CONFIG's task", cluster.job, "only a chief or a worker trains. Do not connect others.")
        self.index, self.count = cluster.members.index((cluster.job, cluster.task)), len(cluster.members)
        self._timeout, self._target = timeout, f"grpc://{cluster.jobs[cluster.job][cluster.task]}"
        leader = f"/job:{cluster.members[0][0]}/replica:0/task:0"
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
