"""Telling of a run: on the terminal, in a JSON Lines log, and to TensorBoard."""

from __future__ import annotations

import contextlib
import json
import math
import os
import re
import socket
import time
from pathlib import Path
from typing import Any, Iterator, Mapping

import tensorflow as tf
from rich import progress
from rich.console import Console

from ipu_optim.errors import printable
from ipu_optim.training.errors import TrainingError, reason
from ipu_optim.training.storage.files import make_folder, replace_text

_WRITE_ERRORS = (OSError, tf.errors.OpError, UnicodeDecodeError)
_FORMATS = {"learning_rate": "rate {:.5g}", "loss_scale": "scale {:.8g}", "examples_per_second": "{:,.0f} examples/s"}
_LOGGED_ONLY = ("applied_steps", "skipped_steps", "consecutive_skipped_steps", "gradient_norm", "epoch")


class Display:
    """A progress bar on a terminal. Elsewhere, a line for each summary."""

    def __init__(self, quiet: bool) -> None:
        self._console = Console(quiet=quiet, highlight=False, markup=False, emoji=False)
        self._bar: progress.Progress | None = None

    @property
    def is_live(self) -> bool:
        return self._bar is not None

    def say(self, text: str) -> None:
        self._console.print(printable(text), soft_wrap=True)

    @contextlib.contextmanager
    def running(self, step: int, total: int) -> Iterator[None]:
        if not self._console.is_terminal or self._console.quiet:
            yield
            return
        columns = progress.MofNCompleteColumn(), progress.BarColumn(None), progress.TimeRemainingColumn()
        text = progress.TextColumn("{task.description}", markup=False)
        with progress.Progress(*columns, text, console=self._console, refresh_per_second=4) as self._bar:
            self._task = self._bar.add_task("starting", total=total, completed=step)
            yield

    def advance(self, step: int, values: Mapping[str, float]) -> None:
        if self._bar:
            brief = {key: values[key] for key in ("loss", *_FORMATS)}
            self._bar.update(self._task, completed=step, description=_describe(brief))

    def summary(self, kind: str, step: int, values: Mapping[str, float]) -> None:
        if kind != "train" or not self._bar:
            self.say(f"step {step}  {'' if kind == 'train' else kind + '  '}{_describe(values)}")


def _is_known(key: str, value: float) -> bool:
    """A run has no speed until it has made a second loop."""
    return key != "examples_per_second" or math.isfinite(value)


def _describe(values: Mapping[str, float]) -> str:
    parts = [
        _FORMATS[key].format(value) if key in _FORMATS else f"{key} {value:.5g}"
        for key, value in values.items()
        if key not in _LOGGED_ONLY
        and not key.startswith(("learning_rate/", "gradient_norm/"))
        and _is_known(key, value)
    ]
    return "  ".join([*parts, *([f"skipped {values['skipped_steps']}"] if values.get("skipped_steps") else [])])


class Logs:
    """Both logs forget what came after `step`, which a resumed run does again."""

    def __init__(self, run_dir: Path, step: int) -> None:
        self._path = run_dir / "log.jsonl"
        if self._path.exists():
            _cut_after(self._path, step)
        make_folder(run_dir / "events")
        name = f"events.out.tfevents.{time.time():.6f}.{socket.gethostname()}.{os.getpid()}"
        with self._writing():
            self._events = tf.io.TFRecordWriter(os.fsencode(run_dir / "events" / name))
        self._event(file_version="brain.Event:2")
        self._event(step=step + 1, session_log=tf.compat.v1.SessionLog(status=tf.compat.v1.SessionLog.START))

    def write(self, kind: str, step: int, values: Mapping[str, float]) -> None:
        finite = {key: value if math.isfinite(value) else None for key, value in values.items()}  # JSON has no NaN.
        line = json.dumps({"step": step, "kind": kind, "time": round(time.time(), 3), **finite})
        with self._writing(), self._path.open("a", encoding="utf-8") as file:
            file.write(line + "\n")
        summary = tf.compat.v1.Summary()
        for key, value in values.items():
            if _is_known(key, value):
                summary.value.add(tag=f"{kind}/{key}", simple_value=value)
        self._event(step=step, summary=summary)

    def close(self) -> None:
        with contextlib.suppress(*_WRITE_ERRORS):  # Each write was flushed, and has told of any failure.
            self._events.close()

    def _event(self, **fields: Any) -> None:
        with self._writing():
            self._events.write(tf.compat.v1.Event(wall_time=time.time(), **fields).SerializeToString())
            self._events.flush()

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except _WRITE_ERRORS as error:
            fix = "If the disk is full, free some space and run the same command again."
            raise TrainingError(
                f"The logs in {self._path.parent} could not be written: {reason(error)}. {fix}"
            ) from error


def write_history(run_dir: Path, history: list[dict[str, Any]]) -> None:
    replace_text(run_dir / "newbob.json", "[\n" + ",\n".join(map(json.dumps, history)) + "\n]\n")


def _cut_after(path: Path, step: int) -> None:
    """Drop the last entries if they come after `step`, and one that a kill has left half written."""
    with path.open("r+b") as file:
        end = position = 0
        for line in file:
            position += len(line)
            entry = re.match(rb'{"step": (\d+), "kind"', line)
            if line.endswith(b"\n") and not (entry and int(entry[1]) > step):
                end = position
        file.truncate(end)
