"""A pipeline's legal counts and its timing (`visitors/pipeline_visitor.cc` and its overlapping variant)."""

from __future__ import annotations

from typing import NamedTuple, Sequence

ILLEGAL_COUNT = "FailedPreconditionError"
"""The class in `tf.errors` that the compiler raises for one that it does not."""


class Pipeline(NamedTuple):
    schedule: str
    """The name of a `PipelineSchedule`."""
    devices: Sequence[int]
    """The IPU of each stage."""
    training: bool
    io_tiles: bool

    def nearest_count(self, count: int) -> int:
        """Return the smallest allowed count that is at least `count`."""
        multiple, least = self._rule()
        return max(least, -(-count // multiple) * multiple)

    def count_problem(self, count: int) -> str | None:
        """Say why an accumulation count is forbidden, or return None."""
        nearest, (multiple, least) = self.nearest_count(count), self._rule()
        if nearest == count:
            return None
        work = "training" if self.training else "inference"
        kind = f"the {self.schedule} schedule with {len(self.devices)} stages in {work}"
        need = f"a positive multiple of {least}" if multiple == least else f"at least {least} when there are I/O tiles"
        other = "" if self.schedule == "Sequential" else ", or PipelineSchedule.Sequential"
        return f"gradient_accumulation_count is {count}, but {kind} needs {need}. Use {nearest}{other}."

    def stash_depth(self, stage: int) -> int:
        """Return for how many micro-batches a stage's activations wait (`passes/pipeline_fifo_inserter.cc`)."""
        per_later_stage = {"Grouped": 2, "Interleaved": 1, "Sequential": 0}[self.schedule]
        return per_later_stage * (len(self.devices) - 1 - stage) if self.training else 0

    def ramp(self, count: int) -> float:
        """Return the share of a window in which an IPU works, if all stages take equally long."""
        stages = len(self.devices)
        if self.schedule == "Sequential":
            return 1 / len(set(self.devices))
        return count / (count + (2 * stages - 2 if self.training and self.schedule == "Grouped" else stages - 1))

    def _rule(self) -> tuple[int, int]:
        """Return what the count must be a multiple of, and its least value."""
        phases = [*self.devices, *reversed(self.devices)] if self.training else list(self.devices)
        if self.schedule == "Grouped" and self.io_tiles:
            return 1, len(phases) + 2
        depth = {"Grouped": len(phases), "Interleaved": _in_flight(phases), "Sequential": 1}[self.schedule]
        return depth, depth


def _in_flight(phases: Sequence[int]) -> int:
    """Count the micro-batches that can be under way at once without two of them meeting on an IPU."""
    delays: list[int] = []
    for delay in range(len(phases)):
        gaps = (delay - earlier for earlier in delays)
        if not any(ipu == phases[i - gap] for gap in gaps for i, ipu in enumerate(phases)):
            delays.append(delay)
    return len(delays)
