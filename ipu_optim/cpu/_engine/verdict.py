"""What a device would make of a program: a number of replicas, or a refusal."""

from __future__ import annotations

from typing import Any, Mapping, NamedTuple, Sequence

from ipu_optim.cpu._engine.system import Configuration

_FEED_TYPES = ("float32", "float16", "int32", "int8", "uint8", "bool")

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
        io_tiles = bool(configuration and configuration.io_tiles)
        problem = pipeline["count"] is not None and count_problem(**pipeline, io_tiles=io_tiles)
        if problem:
            return Verdict(1, "FailedPreconditionError", problem)
    if configuration is None:
        return Verdict()
    if ordinal >= len(configuration.ipus):
        message = f"/device:IPU:{ordinal} is not configured. Give it a count in IPUConfig.auto_select_ipus."
        return Verdict(1, "FailedPreconditionError", message)
    ipus, needed = configuration.ipus[ordinal], 1 << max(facts.get("highest_ipu", [0])).bit_length()
    if ipus is not None and ipus % needed:
        message = (
            f"The program needs {needed} IPUs per replica (its highest IPU index plus one, rounded up to a "
            f"power of two), but the device has {ipus}. Set IPUConfig.auto_select_ipus to a multiple of {needed}."
        )
        return Verdict(1, "InternalError", message)
    replicas = (ipus or needed) // needed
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
    if not (configuration and configuration.overflow_is_visible):
        found += facts.get("warn_if_overflow_is_hidden", ())[:1]
    return found


def feed_refusal(kind: str, tensors: Sequence[Any]) -> tuple[str, str] | None:
    """Return the error and the message if a queue cannot carry these tensors, or tensors of these specs."""
    for position, tensor in enumerate(tensors):
        which = f"Tensor {position} of the {kind}"
        if tensor.dtype.name not in _FEED_TYPES:
            return "FailedPreconditionError", f"{which} is {tensor.dtype.name}. Cast it to one of {_FEED_TYPES}."
        if tensor.shape.num_elements() == 0:
            return "InvalidArgumentError", f"{which} has the empty shape {tensor.shape}. Leave it out."
    return None


def count_problem(count: int, schedule: str, devices: Sequence[int], training: bool, io_tiles: bool) -> str | None:
    """Say why a schedule forbids an accumulation count, or return None."""
    phases = [*devices, *reversed(devices)] if training else list(devices)
    kind = f"the {schedule} schedule with {len(devices)} stages in {'training' if training else 'inference'}"
    if schedule == "Grouped" and io_tiles:
        multiple, least = 1, len(phases) + 2
        need = f"at least {least} when there are I/O tiles"
    else:
        multiple = least = {"Grouped": len(phases), "Interleaved": _in_flight(phases), "Sequential": 1}[schedule]
        need = f"a positive multiple of {multiple}"
    if count >= least and count % multiple == 0:
        return None
    nearest = max(least, -(-count // multiple) * multiple)
    other = "" if schedule == "Sequential" else ", or PipelineSchedule.Sequential"
    return f"gradient_accumulation_count is {count}, but {kind} needs {need}. Use {nearest}{other}."


def _in_flight(phases: Sequence[int]) -> int:
    """Count the micro-batches that can be under way at once without two of them meeting on an IPU."""
    delays: list[int] = []
    for delay in range(len(phases)):
        gaps = (delay - earlier for earlier in delays)
        if not any(ipu == phases[i - gap] for gap in gaps for i, ipu in enumerate(phases)):
            delays.append(delay)
    return len(delays)
