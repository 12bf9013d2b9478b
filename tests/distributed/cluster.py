"""Starts the processes of `worker.py`, and collects what they leave."""

import contextlib
import json
import os
import subprocess
import sys
from pathlib import Path

from tests.shared import ROOT, private_network

WORKER = [sys.executable, "-m", "tests.distributed.worker"]


@contextlib.contextmanager
def started(folder, scenario, jobs, command=None):
    """Yield one process per task of a cluster, by job. Each writes to the file of its `log` attribute."""
    ports = iter(range(2222, 2300))
    cluster = {job: [f"127.0.0.1:{next(ports)}" for _ in range(count)] for job, count in jobs.items()}
    processes = {job: [] for job in jobs}
    with private_network() as network:
        try:
            for job, index in ((job, index) for job, count in jobs.items() for index in range(count)):
                config = json.dumps({"cluster": cluster, "task": {"type": job, "index": index}})
                log = folder / f"{job}{index}.log"
                with log.open("w") as output:
                    process = subprocess.Popen(
                        [*network, *(command or [*WORKER, str(folder), *scenario.split()])],
                        cwd=ROOT,
                        env={**os.environ, "TF_CONFIG": config},
                        stdout=output,
                        stderr=output,
                    )
                process.log = log
                processes[job].append(process)
            yield processes
        finally:
            for process in (process for job in processes.values() for process in job):
                process.kill()
                process.wait()


def is_running(pid):
    status = Path(f"/proc/{pid}/status")
    return status.exists() and "zombie" not in status.read_text()


def listening_sockets(pid):
    """Return the kernel's lines on those of a process's sockets that others could connect or send to."""
    held = set()
    for descriptor in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):  # It was closed meanwhile.
            held.add(os.readlink(descriptor))

    def rows(*tables):
        paths = [Path(f"/proc/{pid}/net/{table}") for table in tables]
        return [line.split() for path in paths if path.exists() for line in path.read_text().splitlines()[1:]]

    found = [(row, row[9]) for row in rows("tcp", "tcp6") if row[3] == "0A"]  # TCP_LISTEN
    found += [(row, row[9]) for row in rows("udp", "udp6")]
    found += [(row, row[6]) for row in rows("unix") if row[3] == "00010000"]  # __SO_ACCEPTCON
    return [" ".join(row) for row, inode in found if f"socket:[{inode}]" in held]


def results(folder):
    return [json.loads(path.read_text()) for path in sorted(folder.glob("*.json"))]


def run(folder, scenario, **jobs):
    with started(folder, scenario, jobs) as processes:
        for process in [*processes.get("chief", ()), *processes["worker"]]:
            assert process.wait(600) == 0, process.log.read_text()[-4000:]
    return results(folder)


def horovodrun(folder, scenario):
    launcher = [sys.executable, "-m", "horovod.runner.launch", "--gloo", "-np", "2", "-H", "127.0.0.1:2"]
    with private_network() as network:
        return subprocess.run(
            [*network, *launcher, "--start-timeout", "300", *WORKER, str(folder), *scenario.split()],
            cwd=ROOT,
            capture_output=True,
            text=True,
            timeout=600,
        )
