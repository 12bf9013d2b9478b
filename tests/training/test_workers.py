"""Real workers, on a network that has only loopback. The launcher's own duties need no TensorFlow."""

import contextlib
import importlib.util
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from ipu_optim.training import train
from ipu_optim.training.cluster import launcher
from tests.distributed.cluster import listening_sockets
from tests.shared import FULL, full
from tests.training import tasks
from tests.training.tasks import assert_close, assert_same_bits, everything, log, saved_steps, stored

horovod = pytest.mark.skipif(not importlib.util.find_spec("horovod"), reason="needs Horovod")
CONFIG = everything(checkpoint_interval=4, summary_interval=4)
TRAIN = [sys.executable, "-m", "ipu_optim", "train"]


def wait_for(condition, process=None):
    deadline = time.monotonic() + 600
    while not condition():
        assert time.monotonic() < deadline
        assert process is None or process.poll() is None, process.stderr.read()
        time.sleep(0.01)


def children(process):
    return list(map(int, Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()))


def state_in(folder):
    return (folder / "stat").read_text().rpartition(")")[2].split()[0]


def is_gone(pid):
    try:
        return state_in(Path(f"/proc/{pid}")) == "Z"
    except (FileNotFoundError, ProcessLookupError):
        return True


@contextlib.contextmanager
def started(command):
    with subprocess.Popen(
        list(map(str, command)), stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def finish(command):
    with started(command) as process:
        output, errors = process.communicate(timeout=600)
    return process.returncode, output, errors


def in_workers(network, folder, count, *options, config=CONFIG):
    return [*network, *TRAIN, tasks.write(config, folder), "--run-dir", folder / "run", "--workers", count, *options]


def assert_equals_one_process(folder, count, steps):
    train({**CONFIG, "replicas": count}, run_dir=folder / "alone", steps=steps, quiet=True)
    expected = stored(folder / "alone")
    assert expected["newbob/learning_rate"] < 0.01
    assert_close(stored(folder / "run"), {key: value for key, value in expected.items() if key != "newbob/state"})
    for kind in "train", "validation":
        losses = [{entry["step"]: entry["loss"] for entry in log(folder / name, kind)} for name in ("run", "alone")]
        assert losses[0] == pytest.approx(losses[1], rel=1e-4)
        assert len(log(folder / "run", kind)) == len(losses[1])


@pytest.mark.parametrize(
    ("fault", "victim"),
    [(signal.SIGSTOP, 1), *(pytest.param(*case, marks=full) for case in [(signal.SIGKILL, 1), (signal.SIGKILL, 0)])],
)
@pytest.mark.slow
def test_nothing_listens_a_lost_worker_ends_the_run_and_a_restart_equals_one_process(tmp_path, network, fault, victim):
    # The timeout also covers the start, where a loaded machine can set workers far apart.
    with started(in_workers(network, tmp_path, 2, "--steps", 10**8, "--timeout", 20)) as process:
        wait_for(lambda: saved_steps(tmp_path / "run"), process)
        workers = children(process)
        assert [listening_sockets(pid) for pid in (process.pid, *workers)] == [[], [], []]
        os.kill(workers[victim], fault)
        _, errors = process.communicate(timeout=600)
    assert process.returncode == 1
    assert "The run has stopped" in errors
    assert "lost touch with the others" in errors
    assert "Traceback" not in errors
    assert all(map(is_gone, workers))

    steps = saved_steps(tmp_path / "run")[-1] + 32
    code, output, errors = finish(in_workers(network, tmp_path, 2, "--steps", steps))
    assert (code, output.count("Resuming from")) == (0, 1), errors
    assert_equals_one_process(tmp_path, 2, steps)
    if FULL:
        (tmp_path / "again").mkdir()
        assert finish(in_workers(network, tmp_path / "again", 2, "--steps", steps))[0] == 0
        assert_same_bits(stored(tmp_path / "run"), stored(tmp_path / "again/run"))


@full
@pytest.mark.slow
def test_four_workers_equal_one_process(tmp_path, network):
    code, _, errors = finish(in_workers(network, tmp_path, 4, "--steps", 40))
    assert code == 0, errors
    assert_equals_one_process(tmp_path, 4, 40)


@horovod
@pytest.mark.slow
def test_workers_under_horovod_equal_one_process(tmp_path, network):
    launch = [sys.executable, "-m", "horovod.runner.launch", "--gloo", "-np", 2, "-H", "127.0.0.1:2"]
    code, _, errors = finish([*network, *launch, *in_workers([], tmp_path, 1, "--steps", 40)])
    assert code == 0, errors
    assert_equals_one_process(tmp_path, 2, 40)


@pytest.mark.slow
def test_a_nonfinite_loss_in_one_worker_stops_both(tmp_path, network):
    config = tasks.config({"shuffle": "no", "nan_at": 43}, {"checkpoint_interval": 1})  # Micro-batch 21: worker 1's.
    code, _, errors = finish(in_workers(network, tmp_path, 2, config=config))
    assert (code, errors.count("The loss is not finite at step 3."), saved_steps(tmp_path / "run")) == (1, 2, [1, 2])


@full
@pytest.mark.slow
@pytest.mark.parametrize("target", ["launcher", "worker"])
def test_a_signal_to_any_one_saves_and_stops_all(tmp_path, network, target):
    with started(in_workers(network, tmp_path, 2, "--steps", 10**8)) as process:
        wait_for(lambda: saved_steps(tmp_path / "run"), process)
        os.kill(process.pid if target == "launcher" else children(process)[1], signal.SIGTERM)
        _, errors = process.communicate(timeout=600)
    assert process.returncode == 128 + signal.SIGTERM
    assert errors.count(f"SIGTERM: saved step {saved_steps(tmp_path / 'run')[-1]}.") == 2


@full
@pytest.mark.slow
def test_the_chiefs_error_stops_the_others_at_once(tmp_path, network):
    tasks.run(tmp_path / "run", 1, optimizer="sgd")
    code, _, errors = finish(in_workers(network, tmp_path, 2))
    assert code == 1
    assert "does not fit" in errors
    assert "Worker 1 stops because worker 0 has failed" in errors


IDLE = """
import os, signal, sys, time
from ipu_optim.training.cluster.launcher import attach
place = attach()
signal.signal(signal.SIGINT, lambda *_: sys.exit(130))
os.write(1, b"ready\\n")
time.sleep(600)
"""
LAUNCH = f"""
import sys
from ipu_optim.training.cluster import launcher
launcher._GRACE_SECONDS = 0.1
sys.exit(launcher.launch([sys.executable, "-c", {IDLE!r}], 3, 300))
"""


@pytest.fixture
def idle():
    with started([sys.executable, "-c", LAUNCH]) as process:
        assert [process.stdout.readline() for _ in range(3)] == ["ready\n"] * 3
        workers = children(process)
        yield process, workers
        wait_for(lambda: all(map(is_gone, workers)))


@pytest.mark.processes
def test_the_launcher_ends_the_rest_when_one_is_killed(idle):
    process, workers = idle
    os.kill(workers[0], signal.SIGSTOP)
    os.kill(workers[2], signal.SIGKILL)
    errors = process.communicate(timeout=600)[1]
    assert "worker 0 did not end, and was killed" in errors
    assert "worker 2 was ended by a signal (Killed)" in errors


@pytest.mark.processes
def test_workers_end_with_the_launcher_even_when_frozen(idle):
    process, workers = idle
    os.kill(workers[0], signal.SIGSTOP)
    # The system hangs up on an orphan only if all of its threads had stopped by then.
    wait_for(lambda: all(state_in(thread) == "T" for thread in Path(f"/proc/{workers[0]}/task").iterdir()))
    process.kill()
    assert process.communicate(timeout=600)[1].count("the launcher has died") >= 2


@pytest.mark.processes
def test_the_launcher_passes_ctrl_c_on(idle):
    idle[0].send_signal(signal.SIGINT)
    assert idle[0].wait(timeout=600) == 130


GREETING = """
import os
from ipu_optim.training.cluster.launcher import attach
index, count, peers = attach()
if index:
    peers[0].sendall(b"%d of %d" % (index, count))
else:  # Reading to the end returns only if no other process holds a copy of the socket that has closed.
    os.write(1, b", ".join(peer.makefile("rb").read() for peer in peers))
"""


@pytest.mark.processes
def test_the_chief_has_a_socket_to_each_worker_and_sees_it_close(capfd):
    assert launcher.launch([sys.executable, "-c", GREETING], 3, 60) == 0
    assert capfd.readouterr().out == "1 of 3, 2 of 3"
