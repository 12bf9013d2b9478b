"""One trial in a process of its own.

TensorFlow never frees a traced program, and a model that is too large can take its process down. Neither
touches the study this way, and each trial finds the IPUs free.
"""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import signal
import sys
import threading
import traceback
from multiprocessing import forkserver
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Callable, Mapping, NamedTuple

from ipu_optim.errors import ConfigError, printable
from ipu_optim.training.errors import TrainingError
from ipu_optim.training.signals import StopRequest, fate


class Outcome(NamedTuple):
    """A score, or an error, or neither if the trial was cancelled."""

    score: float | None = None
    error: str | None = None


def run(config: Mapping[str, Any], folder: Path, report: Callable[[int, float], bool], request: StopRequest) -> Outcome:
    """Train in `folder`. `report` takes the step and score of each validation, and says whether to stop."""
    context = _started_server()
    ours, theirs = context.Pipe()
    process = context.Process(target=_train, args=(config, folder, theirs))
    with ours:
        with theirs:
            process.start()
        try:
            outcome = _listen(ours, report, request, process)
            process.join()
        finally:
            process.kill()
            process.join()
    if outcome or request.signal:
        return outcome or Outcome()
    return Outcome(error=f"Its process {fate(process.exitcode or 0)}.")


def _started_server() -> Any:
    """Start the process that imports TensorFlow once, and of which each trial is a fork."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tensorflow", "ipu_optim.training.loop"])
    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():  # It inherits this, and sits out a Ctrl-C.
            stack.callback(signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, signal.SIG_IGN))
        forkserver.ensure_running()
    return context


def _listen(pipe: Connection, report: Callable[[int, float], bool], request: StopRequest, process: Any) -> Any:
    told = False
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            if request.signal and not told:
                process.terminate()
                told = True
            if pipe.poll(0.05):
                message = pipe.recv()
                if isinstance(message, Outcome):
                    return message
                pipe.send(report(*message))
    return None


def _train(config: Mapping[str, Any], folder: Path, pipe: Connection) -> None:
    from ipu_optim.training.loop import train

    def end_with_parent() -> None:
        multiprocessing.parent_process().join()  # type: ignore[union-attr]
        os._exit(1)

    def on_validation(step: int, scores: Mapping[str, float]) -> bool:
        pipe.send((step, scores[config["trainer"].get("score", "loss")]))
        return pipe.recv()

    os.setpgrp()  # Ctrl-C reaches the study alone, which passes it on.
    threading.Thread(target=end_with_parent, daemon=True).start()
    try:
        with open(folder / "output.txt", "a") as output:
            for descriptor in 1, 2:
                os.dup2(output.fileno(), descriptor)
        outcome = Outcome(train(config, run_dir=folder, on_validation=on_validation).best_score)
    except KeyboardInterrupt:
        outcome = Outcome()
    except Exception as error:
        with contextlib.suppress(OSError):  # The error may be that the disk is full.
            print(printable(traceback.format_exc()), end="", file=sys.stderr, flush=True)
        known = isinstance(error, (ConfigError, TrainingError))
        outcome = Outcome(error=printable(str(error) if known else f"{type(error).__name__}: {error}"))
    pipe.send(outcome)
