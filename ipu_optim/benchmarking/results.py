"""What a benchmark finds, and how that compares with an earlier one."""

from __future__ import annotations

import dataclasses
import json
from pathlib import Path
from typing import Any, Dict, Iterator, List, Optional

import msgspec

from ipu_optim.errors import ConfigError

_INPUT_MARGIN = 1.25
"""A dataset that is no faster than this, beside the training, holds it up."""
_LEAST_NOISE = 0.05
"""Two processes differ by more than the runs of one."""


@dataclasses.dataclass
class Result:
    """One variant. What was not measured is None. The manual describes each field."""

    settings: Dict[str, Any] = dataclasses.field(default_factory=dict)
    examples_per_second: Optional[float] = None
    spread: Optional[float] = None
    ratio: Optional[float] = None
    compile_seconds: Optional[float] = None
    loss_is_finite: Optional[bool] = None
    input_examples_per_second: Optional[float] = None
    input_is_the_limit: Optional[bool] = None
    fits: Optional[bool] = None
    tile_bytes: Optional[int] = None
    cycles_per_micro_batch: Optional[float] = None
    ipus: Optional[int] = None
    replicas: Optional[int] = None
    batch_size: Optional[int] = None
    micro_batches_per_run: int = 0
    runs: int = 0
    error: Optional[str] = None
    notes: List[str] = dataclasses.field(default_factory=list)
    samples: List[float] = dataclasses.field(default_factory=list)

    @property
    def name(self) -> str:
        return " ".join(f"{name}={value}" for name, value in self.settings.items()) or "as it is"


@dataclasses.dataclass
class Benchmark:
    results: List[Result]
    source: str = ""
    machine: Dict[str, Any] = dataclasses.field(default_factory=dict)
    key: str = ""
    """A hash of all that decides the measurements. Only a benchmark with the same key is continued."""
    started: float = 0.0
    finished: bool = False

    @classmethod
    def read(cls, path: Path) -> Benchmark:
        try:
            return msgspec.convert(json.loads(path.read_bytes(), parse_constant=str), cls)  # NaN is no speed.
        except (ValueError, msgspec.ValidationError) as error:
            raise ConfigError(f"{path} is not the JSON that ipu-optim bench writes: {error}.") from None

    def to_json(self) -> str:
        return json.dumps(dataclasses.asdict(self), indent=2)

    def add(self, result: Result) -> None:
        if result.examples_per_second and result.input_examples_per_second:
            result.input_is_the_limit = result.input_examples_per_second < _INPUT_MARGIN * result.examples_per_second
        self.results.append(result)
        rates = [(each, each.examples_per_second) for each in self.results if each.examples_per_second]
        for each, rate in rates:
            each.ratio = rate / max(rate for _, rate in rates)

    def timed(self, settings: dict[str, Any]) -> Result | None:
        """Return the variant with these settings, if it has a speed."""
        return next((each for each in self.results if each.settings == settings and each.examples_per_second), None)

    def slowdowns_since(self, baseline: Benchmark) -> Iterator[str]:
        for result in self.results:
            before = baseline.timed(result.settings)
            if not (before and before.examples_per_second):
                continue
            if not result.examples_per_second:
                yield f"{result.name}: it ran in the baseline, and fails now."
                continue
            noise = _LEAST_NOISE + (before.spread or 0) + (result.spread or 0)
            slowdown = before.examples_per_second / result.examples_per_second - 1
            if slowdown > noise:
                yield f"{result.name}: it takes {slowdown:.0%} longer than in the baseline. The noise is {noise:.0%}."
