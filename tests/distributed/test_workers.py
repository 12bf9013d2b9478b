"""Real processes on each synchronous engine, against one process's answer from NumPy."""

import importlib.util
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose

from tests.distributed import cluster, problem
from tests.shared import ROOT, python

needs_horovod = pytest.mark.skipif(not importlib.util.find_spec("horovod"), reason="needs Horovod")
OVERFLOW = problem.BATCH + 1
"""An example that the second replica reads in the second update."""


def check(result, replicas, overflow_at=None):
    assert_allclose(result["weights"], problem.expected(replicas, overflow_at), rtol=0, atol=1e-5)
    if overflow_at:
        assert (result["applied_steps"], result["skipped_steps"], result["loss_scale"]) == (3, 1, 32)


def check_connected(results, count):
    assert len(results) == count
    chiefs = [np.float16([0, np.nan, -0.0]), np.int64(2**62 + 1), np.bool_(True)]
    for index, result in enumerate(results):
        assert result["host"] == {
            "broadcast": [value.tobytes().hex() for value in chiefs],
            "mean": [(count - 1) / 2, 1e-300],
            "shard": [index, count + index],
            "is_chief": index == 0,
        }
        check(result["function"], count)
        assert result["function"]["weights"] == results[0]["function"]["weights"]
        if count == 2:
            check(result["graph"], 2)
            check(result["replicas"], 4)
            check(result["overflow"], 2, OVERFLOW)
            check(result["loop"], 2)
            assert (result["loop"]["exchanges"], result["loop"]["unconditional"]) == (1, [])
            assert "workers.broadcast()" in result["apart"]


@pytest.mark.parametrize("jobs", [{"worker": 2}, {"chief": 1, "worker": 3}], ids=["two", "four"])
@pytest.mark.slow
def test_collectives(jobs, tmp_path):
    check_connected(cluster.run(tmp_path, "together", **jobs), sum(jobs.values()))


@needs_horovod
@pytest.mark.slow
def test_horovod(tmp_path):
    done = cluster.horovodrun(tmp_path, "together")
    assert done.returncode == 0, done.stderr[-4000:]
    check_connected(cluster.results(tmp_path), 2)


@pytest.mark.processes
@pytest.mark.parametrize("processes", [1, 2])
def test_mirrored_strategies(processes, tmp_path):
    if processes == 1:
        python(*cluster.WORKER[1:], tmp_path, "mirrored", cwd=ROOT)
    results = cluster.results(tmp_path) if processes == 1 else cluster.run(tmp_path, "mirrored", worker=2)
    for case, overflow_at in {"plain": None, "accumulating": None, "overflow": OVERFLOW, "keras": None}.items():
        copies = [copy for result in results for copy in result[case]]
        assert len(copies) == 2
        for copy in copies:
            check(copy, 2, overflow_at)
            assert case == "keras" or copy["global_step"] == copy["applied_steps"]


@pytest.mark.parametrize(
    ("signal", "victim", "mode"), [("SIGKILL", 0, "function"), ("SIGSTOP", 1, "function"), ("SIGSTOP", 0, "graph")]
)
@pytest.mark.slow
def test_a_lost_worker_ends_the_other(signal, victim, mode, tmp_path):
    with cluster.started(tmp_path, f"losing {signal} {victim} {mode}", {"worker": 2}) as processes:
        survivor = processes["worker"][1 - victim]
        assert survivor.wait(300) == 1
        assert f"WorkerError: Worker {1 - victim} of 2 lost touch" in survivor.log.read_text()
    assert (tmp_path / "lost").exists()


@needs_horovod
@pytest.mark.parametrize("signal", ["SIGKILL", "SIGSTOP"])
@pytest.mark.slow
def test_a_lost_horovod_worker_ends_the_run(signal, tmp_path):
    done = cluster.horovodrun(tmp_path, f"losing {signal} 1 function")
    assert done.returncode == 1
    assert not cluster.is_running(int((tmp_path / "lost").read_text()))
    # horovodrun reports a death itself, and may end the other worker before that notices.
    assert ("WorkerError: Worker 0 of 2" if signal == "SIGSTOP" else "exited with non-zero status") in done.stderr


@pytest.mark.slow
def test_synchronous_parameter_servers(tmp_path):
    results = cluster.run(tmp_path, "synchronous_servers", worker=2, ps=1)
    assert len(results) == 2
    for result in results:
        check(result, 2, OVERFLOW)
        assert (result["global_step"], result["devices"]) == (problem.UPDATES, ["/job:ps/task:0"])


@pytest.mark.slow
def test_a_worker_that_never_starts(tmp_path):
    command = [sys.executable, "-c", "import ipu_optim, sys, json, os\n" + _ONLY_THE_SECOND]
    with cluster.started(tmp_path, "", {"worker": 2}, command) as processes:
        assert processes["worker"][1].wait(300) == 1
        assert "WorkerError: Worker 1 of 2" in processes["worker"][1].log.read_text()


_ONLY_THE_SECOND = "if json.loads(os.environ['TF_CONFIG'])['task']['index']: ipu_optim.connect(timeout=2)"
