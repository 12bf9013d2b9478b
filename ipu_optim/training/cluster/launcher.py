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
from typing import NamedTuple, Sequence

from ipu_optim.training.errors import TrainingError
from ipu_optim.training.signals import STOP_SIGNALS, fate

_INHERITED = "IPU_OPTIM_LAUNCHER"
"""The variable that tells a worker its place, and the file descriptors that it has inherited."""
_GRACE_SECONDS = 5.0
"""How long the others have to tell of their own errors, once one worker has failed."""


class Place(NamedTuple):
    """A worker's place in the run. The chief has a socket to each other worker, and each of those one to the chief."""

    worker: int
    workers: int
    peers: list[socket.socket]


def launch(command: Sequence[str], count: int, timeout: float) -> int:
    """Run `command` as `count` workers, pass signals on to them, and return the run's exit status."""
    pairs = [socket.socketpair() for _ in range(count - 1)]
    ends = [[chiefs for chiefs, _ in pairs], *([others] for _, others in pairs)]
    workers: list[subprocess.Popen[bytes]] = []

    def forward(number: int, frame: object) -> None:
        for worker in workers:
            worker.send_signal(number)

    previous = {number: signal.signal(number, forward) for number in STOP_SIGNALS}
    reader, writer = os.pipe()
    try:
        for index, peers in enumerate(ends):
            descriptors = [reader, *(peer.fileno() for peer in peers)]
            environment = {**os.environ, _INHERITED: json.dumps([index, count, *descriptors])}
            # In a group of its own, a worker gets Ctrl-C only once, and a hang-up if it is stopped when we die.
            workers.append(
                subprocess.Popen(
                    command, env=environment, stdin=subprocess.DEVNULL, pass_fds=descriptors, preexec_fn=os.setpgrp
                )
            )
            for peer in peers:  # While we hold a copy, the other end cannot tell that this worker has died.
                peer.close()
        return _supervise(workers, timeout)
    finally:
        for worker in workers:
            worker.kill()
            worker.wait()
        os.close(reader)
        os.close(writer)
        for number, handler in previous.items():
            signal.signal(number, handler)


def attach() -> Place | None:
    """In a worker that `launch` has started, return its place, and end the process as soon as the launcher is gone."""
    if _INHERITED not in os.environ:
        return None
    index, count, lifeline, *peers = json.loads(os.environ.pop(_INHERITED))
    for descriptor in (lifeline, *peers):
        os.set_inheritable(descriptor, False)

    def watch() -> None:
        os.read(lifeline, 1)  # Nothing is ever written, so this returns when the other end closes.
        with contextlib.suppress(OSError):
            print("Error: the launcher has died. Run the same command to go on.", file=sys.stderr, flush=True)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
    return Place(index, count, [socket.socket(fileno=peer) for peer in peers])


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
