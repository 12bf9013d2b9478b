"""Starting the workers of a run on this machine, and leaving none behind. It needs no TensorFlow."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from typing import Sequence

from ipu_optim.errors import ConfigError
from ipu_optim.training.errors import TrainingError
from ipu_optim.training.signals import STOP_SIGNALS, fate

_LIFELINE = "IPU_OPTIM_LAUNCHER_PIPE"
_LAUNCHED = ("TF_CONFIG", "HOROVOD_RANK", "OMPI_COMM_WORLD_RANK")
_GRACE_SECONDS = 5.0
"""How long the others have to tell of their own errors, once one worker has failed."""


def launch(command: Sequence[str], count: int, timeout: float) -> int:
    """Run `command` as `count` workers, pass signals on to them, and return the run's exit status."""
    for name in filter(os.environ.get, _LAUNCHED):
        raise ConfigError(f"--workers starts a cluster of its own, but {name} makes this one worker. Drop either.")
    cluster = {"worker": [f"127.0.0.1:{port}" for port in _free_ports(count)]}
    workers: list[subprocess.Popen[bytes]] = []

    def forward(number: int, frame: object) -> None:
        for worker in workers:
            worker.send_signal(number)

    previous = {number: signal.signal(number, forward) for number in STOP_SIGNALS}
    reader, writer = os.pipe()
    try:
        for index in range(count):
            config = json.dumps({"cluster": cluster, "task": {"type": "worker", "index": index}})
            environment = {**os.environ, "TF_CONFIG": config, _LIFELINE: str(reader)}
            # In a group of its own, a worker gets Ctrl-C only once, and a hang-up if it is stopped when we die.
            workers.append(
                subprocess.Popen(
                    command, env=environment, stdin=subprocess.DEVNULL, pass_fds=[reader], preexec_fn=os.setpgrp
                )
            )
        return _supervise(workers, timeout)
    finally:
        for worker in workers:
            worker.kill()
            worker.wait()
        os.close(reader)
        os.close(writer)
        for number, handler in previous.items():
            signal.signal(number, handler)


def end_with_launcher() -> None:
    """In a worker that `launch` has started, end this process as soon as the launcher is gone."""
    descriptor = os.environ.pop(_LIFELINE, None)

    def watch(pipe: int) -> None:
        os.read(pipe, 1)  # Nothing is ever written, so this returns when the other end closes.
        with contextlib.suppress(OSError):
            print("Error: the launcher has died. Run the same command to go on.", file=sys.stderr, flush=True)
        os._exit(1)

    if descriptor:
        threading.Thread(target=watch, args=[int(descriptor)], daemon=True).start()


def _supervise(workers: Sequence[subprocess.Popen[bytes]], timeout: float) -> int:
    orderly = {0, *(128 + number for number in STOP_SIGNALS)}
    deadline = float("inf")
    while True:
        codes = [worker.poll() for worker in workers]
        ended = {code for code in codes if code is not None}
        if ended:
            deadline = min(deadline, time.monotonic() + (timeout if ended <= orderly else _GRACE_SECONDS))
        if None not in codes or time.monotonic() > deadline:
            break
        time.sleep(0.05)
    if len(set(codes)) == 1 and min(ended) >= 0:
        return min(ended)
    endings = ["did not end, and was killed" if code is None else fate(code) for code in codes]
    fates = "; ".join(f"worker {index} {ending}" for index, ending in enumerate(endings))
    raise TrainingError(f"The run has stopped: {fates}. Run the same command to go on from the last checkpoint.")


def _free_ports(count: int) -> list[int]:
    with contextlib.ExitStack() as stack:
        sockets = [stack.enter_context(socket.socket()) for _ in range(count)]
        for each in sockets:
            each.bind(("127.0.0.1", 0))
        return [each.getsockname()[1] for each in sockets]
