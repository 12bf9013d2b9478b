"""What a process's environment variables say about the others that were started with it."""

from __future__ import annotations

import json
import os
from typing import NamedTuple, NoReturn

from ipu_optim import schema

ALONE = "IPU_OPTIM_TRAIN_ALONE"
HOW_TO_TRAIN_ALONE = f"If each process is meant to train by itself, set {ALONE}=1."

_HOROVOD_SIZES = ("HOROVOD_SIZE", "OMPI_COMM_WORLD_SIZE")
_SCHEDULER_SIZES = ("PMI_SIZE", "MV2_COMM_WORLD_SIZE", "JSM_NAMESPACE_SIZE")
"""Those of MPICH and Intel MPI, MVAPICH, and jsrun. Schedulers also set them for jobs that have no use for Horovod."""

_EXAMPLE = '{"cluster": {"worker": ["host0:2222", "host1:2222"]}, "task": {"type": "worker", "index": 0}}'


class Cluster(NamedTuple):
    jobs: dict[str, list[str]]
    job: str
    task: int


def is_set(switch: str) -> bool:
    """Read a variable that is 1, or else 0 or unset."""
    value = os.environ.get(switch, "").strip()
    if value not in ("", "0", "1"):
        schema.refuse(switch, value, "set it to 1, or to 0.")
    return value == "1"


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


def launcher_size() -> str | None:
    """Return the variable by which `horovodrun` or MPI counts several processes, as `NAME=value`, if there is one."""
    # Beside a TF_CONFIG, a scheduler has only started TensorFlow's workers.
    for name in _HOROVOD_SIZES if described_cluster() else (*_HOROVOD_SIZES, *_SCHEDULER_SIZES):
        if schema.convert(name, os.environ.get(name) or 1, int) > 1:
            return f"{name}={os.environ[name]}"
    return None


def several_workers() -> str | None:
    """Return a clause that says how we know of other workers. None without any, or if each is to train alone."""
    if is_set(ALONE):
        return None
    cluster, size = described_cluster(), launcher_size()
    count = sum(len(tasks) for job, tasks in cluster.jobs.items() if job not in ("ps", "evaluator")) if cluster else 1
    if count > 1:
        return f"TF_CONFIG names {count} workers"
    return f"{size} says that several processes were started" if size else None
