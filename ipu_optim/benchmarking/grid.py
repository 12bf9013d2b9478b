"""A benchmark's variants, each in a process of its own, and the folder to which their results are written."""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import itertools
import json
import re
import time
from pathlib import Path
from typing import Any, Iterator, Mapping, Sequence

import regex

from ipu_optim import passwords
from ipu_optim.benchmarking import poplar, processes, reporting
from ipu_optim.benchmarking.results import Benchmark, Result
from ipu_optim.errors import ConfigError, printable, shortened
from ipu_optim.training.storage.files import locked, replace_text

_RESULTS = "results.json"
_COMMA_OUTSIDE_BRACKETS = regex.compile(r"([\[{](?:[^\[\]{}]|(?1))*[\]}])(*SKIP)(?!)|,")


def variants_of(varied: Sequence[str]) -> list[dict[str, str]]:
    """Return each combination of `NAME=a,b`. A comma inside brackets or braces belongs to its value."""
    axes: dict[str, list[str]] = {}
    for text in varied:
        name, _, listed = (part.strip() for part in text.partition("="))
        values = [value.strip() for value in _COMMA_OUTSIDE_BRACKETS.split(listed)[::2]]
        if not name or not all(values) or name in axes or len(set(values)) < len(values):
            raise ConfigError(f"--vary {text}: write NAME=a,b with each name once, and each value once.")
        axes[name] = values
    return [dict(zip(axes, values)) for values in itertools.product(*axes.values())]


@dataclasses.dataclass(frozen=True)
class Job:
    """What one process is to do."""

    settings: Mapping[str, str]
    program: Mapping[str, Any]
    """The keywords that say which program to run."""


class Grid:
    """It goes on with the newest benchmark under `parent` if that is the same one, and was interrupted."""

    def __init__(
        self, source: Path, jobs: Sequence[Job], worker: str, options: Mapping[str, Any], parent: Path, timeout: float
    ) -> None:
        self._jobs, self._worker, self._options, self._parent, self._timeout = jobs, worker, options, parent, timeout
        self._started, machine = time.time(), reporting.machine()
        key = _hash([source.read_bytes().hex(), [job.program for job in jobs], options, machine])
        self.benchmark = Benchmark([], printable(source.name), machine, key, self._started)
        numbered = [re.fullmatch(rf"{re.escape(source.stem)}-(\d+)", path.name) for path in parent.glob("*")]
        numbers = sorted((int(match[1]) for match in numbered if match), reverse=True)
        self.folder = parent / f"{source.stem}-{max(numbers, default=0) + 1}"
        for path in filter(Path.exists, (parent / f"{source.stem}-{number}" / _RESULTS for number in numbers)):
            with contextlib.suppress(ConfigError):
                earlier = Benchmark.read(path)
                if earlier.key == key and not earlier.finished:
                    self.benchmark, self.folder = earlier, path.parent
                    break

    def run(self) -> Iterator[Job]:
        """Yield each variant that is left, just before it is measured."""
        self.folder.mkdir(parents=True, exist_ok=True)
        with locked(self.folder):
            self._save()
            for job in self._jobs[len(self.benchmark.results) :]:
                yield job
                self.benchmark.add(self._measure(job))
                self.benchmark.finished = len(self.benchmark.results) == len(self._jobs)
                self._save()

    def _measure(self, job: Job) -> Result:
        on_sdk = self.benchmark.machine["backend"] != "cpu"
        cache = (self._parent / "cache" / _hash([str(Path.cwd()), job.program])).resolve()
        arguments = {**job.program, **self._options, "older_than": self._started}
        arguments["cache"] = str(cache) if on_sdk else None
        environment = poplar.Cache(cache).environment() if on_sdk else {}
        outcome = processes.call(self._worker, arguments, self._timeout, environment)
        result = Result(**outcome.result) if outcome.result else Result(error=outcome.failure)
        result.settings = passwords.hidden(dict(job.settings))
        if result.error:
            log = self.folder / f"variant-{len(self.benchmark.results) + 1}.log"
            log.write_text(_without_secrets(outcome.output, job.settings), "utf-8")
            result.error = shortened(" ".join(_without_secrets(result.error, job.settings).split()))
            result.notes = [f"Its output is in {log.name}."]
            result.fits = False if poplar.is_out_of_memory(result.error + outcome.output) else None
        elif result.examples_per_second:
            cycles = poplar.cycles_per_run(outcome.output, result.runs)
            result.cycles_per_micro_batch = cycles and cycles / result.micro_batches_per_run
        return result

    def _save(self) -> None:
        benchmark = self.benchmark
        replace_text(self.folder / _RESULTS, benchmark.to_json())
        if benchmark.results:
            replace_text(self.folder / "results.csv", reporting.as_csv(benchmark))
        bars = [reporting.Bar(r.name, r.examples_per_second or 0, r.samples) for r in benchmark.results]
        if any(bar.value for bar in bars):
            title = reporting.where(benchmark.machine)
            reporting.plot(self.folder / "results.png", title, "examples per second", {benchmark.source: bars})


def _without_secrets(text: str, settings: Mapping[str, str]) -> str:
    """A program may quote its arguments."""
    for name in filter(passwords.is_secret, settings):
        text = text.replace(settings[name], passwords.MASK)
    return printable(text)


def _hash(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]
