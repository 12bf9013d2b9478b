"""What the process of one variant of `ipu-optim bench` runs."""

from __future__ import annotations

import dataclasses
from typing import Any, NoReturn

from ipu_optim.benchmarking import processes, variant
from ipu_optim.benchmarking.results import Result
from ipu_optim.cli import _script
from ipu_optim.errors import ConfigError
from ipu_optim.training.errors import TrainingError, reason


def measure(source: str, args: list[str], settings: list[str], tf1: bool, **options: Any) -> None:
    def finish(result: Result) -> NoReturn:
        processes.finish(dataclasses.asdict(result))

    try:
        variant.measure(lambda: _script.run(source, args, tf1=tf1, settings=settings), finish, **options)
    except Exception as error:
        _script.show_failure(error, source, tf1=tf1, command="bench")
        is_ours = isinstance(error, (ConfigError, TrainingError))
        finish(Result(error=str(error) if is_ours else f"{type(error).__name__}: {reason(error)}."))
