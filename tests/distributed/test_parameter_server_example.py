"""`examples/parameter_server.py`, as real processes."""

import re
import signal
import subprocess
import sys
import time

import pytest

from tests.distributed import cluster
from tests.shared import ROOT, full

EXAMPLE = [sys.executable, str(ROOT / "examples" / "parameter_server.py")]


def result_of(network, *arguments):
    done = subprocess.run([*network, *EXAMPLE, *arguments], capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr[-4000:]
    return tuple(map(float, re.search(r"accuracy: ([\d.]+)%, loss: ([\d.]+)", done.stdout).groups()))


@pytest.mark.slow
def test_asynchronous_workers_learn(network):
    assert result_of(network, "--stagger", "0.5")[0] >= 95


@full
@pytest.mark.slow
def test_a_synchronous_run_survives_a_frozen_worker(network, tmp_path):
    arguments = ["--synchronous", "--steps", "250"]
    saving = [*arguments, "--checkpoints", str(tmp_path / "run")]
    with cluster.started(tmp_path, "", {"ps": 1, "worker": 2}, [*EXAMPLE, *saving, "--timeout", "20"]) as processes:
        chief, other = processes["worker"]
        while not list(tmp_path.glob("run/model.ckpt-[1-9]*.index")):
            assert chief.poll() is None, chief.log.read_text()[-4000:]
            time.sleep(0.01)
        other.send_signal(signal.SIGSTOP)
        assert chief.wait(300) == 1
        assert "has not answered for 20 s" in chief.log.read_text()
    assert result_of(network, *saving) == result_of(network, *arguments)


@full
@pytest.mark.slow
def test_a_worker_waits_for_a_late_chief(tmp_path):
    command = [*EXAMPLE, "--synchronous", "--steps", "5", "--timeout", "29"]  # Below TensorFlow's retry interval.
    with cluster.started(tmp_path, "", {"ps": 1, "worker": 2}, command) as processes:
        chief, other = processes["worker"]
        chief.send_signal(signal.SIGSTOP)
        while "QueueRunner" not in other.log.read_text():  # TensorFlow's notice, once the model is built.
            assert other.poll() is None, other.log.read_text()[-4000:]
            time.sleep(0.01)
        chief.send_signal(signal.SIGCONT)
        for process in (other, chief):
            assert process.wait(300) == 0, process.log.read_text()[-4000:]
