"""What a device would make of a program: a number of replicas, or a refusal."""

from __future__ import annotations

from typing import Any, Iterator, Mapping, NamedTuple, Sequence

from ipu_optim.cpu._engine.system import Configuration
from ipu_optim.device import pipelines, replication
from ipu_optim.device.memory import Offloading, RemoteMemory
from ipu_optim.device.numbers import FEED_TYPES
from ipu_optim.device.ops import INVALID

Facts = Mapping[str, Sequence[Any]]

_SWITCH = "If an IPU does compile this, set IPU_OPTIM_COMPILE_CHECK=off."


class Verdict(NamedTuple):
    replicas: int = 1
    error: str = ""
    """The name of a class in `tf.errors`, if the program is refused."""
    message: str = ""


def judge(facts: Facts, configuration: Configuration | None, ordinal: int) -> Verdict:
    """A refusal gives all of its reasons, and has the type of the one that the SDK comes to first."""
    uncompilable = list(_compile_refusals(facts, configuration))
    found = [*(tuple(each) for each in facts.get("refusal", ())), *_refusals(facts, configuration, ordinal)]
    found = sorted(
        dict.fromkeys([*found, *uncompilable]), key=lambda each: each not in uncompilable or each[0] != INVALID
    )
    if not found:
        return Verdict(_replicas(facts, configuration, ordinal))
    lines = [message for _, message in found]
    if len(lines) > 1:
        lines = [f"An IPU would refuse this program for {len(lines)} reasons.", *(f"- {line}" for line in lines)]
    return Verdict(1, found[0][0], "\n".join([*lines, _SWITCH] if uncompilable else lines))


def _compile_refusals(facts: Facts, configuration: Configuration | None) -> Iterator[tuple[str, str]]:
    """Yield those of the compile check, which can be turned off."""
    yield from ((error, message) for error, message in facts.get("uncompilable", ()))
    for options, has_run in facts.get("offloading", ()):
        yield from Offloading(*options).problems(remote_memory(configuration, has_run=has_run))


def remote_memory(configuration: Configuration | None, *, has_run: bool) -> RemoteMemory:
    """A device that is attached on demand shows its remote memory once a program has run (`poplar_executor.cc`)."""
    remote = configuration.remote_memory if configuration else RemoteMemory()
    return remote._replace(available=True) if configuration and configuration.attaches_on_demand and has_run else remote


def _refusals(facts: Facts, configuration: Configuration | None, ordinal: int) -> Iterator[tuple[str, str]]:
    if len(facts.get("pipeline", ())) > 1:
        yield "FailedPreconditionError", "A program can hold one pipeline only. Compile each by itself."
    for pipeline in facts.get("pipeline", ()):
        problem = pipeline["count"] is not None and count_problem(configuration, **pipeline)
        if problem:
            yield pipelines.ILLEGAL_COUNT, problem
    if configuration is None:
        return
    if ordinal >= len(configuration.ipus):
        message = f"/device:IPU:{ordinal} is not configured. Give it a count in IPUConfig.auto_select_ipus."
        yield "FailedPreconditionError", message
        return
    for message in () if configuration.overflow_is_visible else facts.get("needs_visible_overflow", ()):
        yield INVALID, message
    ipus = configuration.ipus[ordinal]
    problem = ipus is not None and replication.ipus_problem(ipus, max(facts.get("highest_ipu", [0])))
    if problem:
        yield replication.UNEVEN_IPUS, problem
        return
    replicas = _replicas(facts, configuration, ordinal)
    for message in facts.get("refuse_if_replicated", ()) if replicas > 1 else ():
        yield "UnimplementedError", message
    for size in facts.get("group_size", ()):
        if replicas % size:
            yield (
                INVALID,
                f"replica_group_size is {size}, which does not divide the {replicas} replicas. Change either.",
            )


def _replicas(facts: Facts, configuration: Configuration | None, ordinal: int) -> int:
    return replication.replica_count(
        configuration.ipus[ordinal] if configuration else 1, max(facts.get("highest_ipu", [0]))
    )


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
