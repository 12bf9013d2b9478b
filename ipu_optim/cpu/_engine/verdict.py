"""What a device would make of a program: a number of replicas, or a refusal."""

from __future__ import annotations

from typing import Any, Mapping, NamedTuple, Sequence

from ipu_optim.cpu._engine.system import Configuration
from ipu_optim.device import pipelines, replication
from ipu_optim.device.numbers import FEED_TYPES

Facts = Mapping[str, Sequence[Any]]


class Verdict(NamedTuple):
    replicas: int = 1
    error: str = ""
    """The name of a class in `tf.errors`, if the program is refused."""
    message: str = ""


def judge(facts: Facts, configuration: Configuration | None, ordinal: int) -> Verdict:
    for error, message in facts.get("refusal", ()):
        return Verdict(1, error, message)
    if len(facts.get("pipeline", ())) > 1:
        return Verdict(1, "FailedPreconditionError", "A program can hold one pipeline only. Compile each by itself.")
    for pipeline in facts.get("pipeline", ()):
        problem = pipeline["count"] is not None and count_problem(configuration, **pipeline)
        if problem:
            return Verdict(1, pipelines.ILLEGAL_COUNT, problem)
    if configuration is None:
        return Verdict()
    if ordinal >= len(configuration.ipus):
        message = f"/device:IPU:{ordinal} is not configured. Give it a count in IPUConfig.auto_select_ipus."
        return Verdict(1, "FailedPreconditionError", message)
    for message in () if configuration.overflow_is_visible else facts.get("needs_visible_overflow", ()):
        return Verdict(1, "InvalidArgumentError", message)
    ipus, highest = configuration.ipus[ordinal], max(facts.get("highest_ipu", [0]))
    problem = ipus is not None and replication.ipus_problem(ipus, highest)
    if problem:
        return Verdict(1, replication.UNEVEN_IPUS, problem)
    replicas = ipus // replication.ipus_per_replica(highest) if ipus else 1
    for message in facts.get("refuse_if_replicated", ()) if replicas > 1 else ():
        return Verdict(1, "UnimplementedError", message)
    for size in facts.get("group_size", ()):
        if replicas % size:
            message = f"replica_group_size is {size}, which does not divide the {replicas} replicas. Change either."
            return Verdict(1, "InvalidArgumentError", message)
    return Verdict(replicas)


def doubts(facts: Facts, configuration: Configuration | None, ordinal: int) -> list[str]:
    """Return warnings about a program that is allowed to run."""
    found = []
    if configuration is None:
        found.append(
            "No IPU system is configured, so this runs as one replica; an IPU would not run it. Set "
            "auto_select_ipus on an IPUConfig, and call its configure_ipu_system()."
        )
    elif configuration.ipus[ordinal] is None:
        found.append("select_ipus does not say how many IPUs there are, so this runs as one replica.")
    for other in set(facts.get("feed_ordinal", ())) - {ordinal}:
        found.append(f"A queue of /device:IPU:{other} is used on /device:IPU:{ordinal}. Set its device_ordinal.")
    return found


def feed_refusal(kind: str, tensors: Sequence[Any]) -> tuple[str, str] | None:
    """Return the error and the message if a queue cannot carry these tensors, or tensors of these specs."""
    for position, tensor in enumerate(tensors):
        which = f"Tensor {position} of the {kind}"
        if tensor.dtype.name not in FEED_TYPES:
            return "FailedPreconditionError", f"{which} is {tensor.dtype.name}. Cast it to one of {FEED_TYPES}."
        if tensor.shape.num_elements() == 0:
            return "InvalidArgumentError", f"{which} has the empty shape {tensor.shape}. Leave it out."
    return None


def count_problem(configuration: Configuration | None, count: int, **layout: Any) -> str | None:
    return pipelines.Pipeline(**layout, io_tiles=bool(configuration and configuration.io_tiles)).count_problem(count)
