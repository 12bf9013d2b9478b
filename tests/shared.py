"""Reference data that is kept beside the repository."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]
SHARED = ROOT.parent / "shared"

FULL = bool(os.environ.get("IPU_OPTIM_FULL_CHECKS"))
"""Runs the checks that take minutes at their full size."""
full = pytest.mark.skipif(not FULL, reason="takes minutes: set IPU_OPTIM_FULL_CHECKS=1")
_HAS_SHARED = (SHARED / "reference").is_dir()
needs_shared = pytest.mark.skipif(
    not _HAS_SHARED, reason="needs the reference data in a folder 'shared' beside the checkout"
)


def reference(name, default=None):
    path = SHARED / "reference" / name
    return json.loads(path.read_text()) if path.exists() else default


def cases(found, count):
    """Parameters that come from the reference data. Without it there are as many, which show as skipped."""
    if not _HAS_SHARED:
        return [pytest.param(None, id=f"case{number}", marks=needs_shared) for number in range(count)]
    found = list(found)
    assert len(found) == count, f"The reference data gives {len(found)} cases. Correct the count."
    return found


def newbob_cases():
    return cases((pytest.param(case, id=case["name"]) for case in reference("newbob.json", [])), 21)


def python(*args, check=True, timeout=600, **kwargs):
    """Run this Python in a new process."""
    done = subprocess.run([sys.executable, *map(str, args)], capture_output=True, text=True, timeout=timeout, **kwargs)
    assert not check or done.returncode == 0, done.stdout[-4000:] + done.stderr[-4000:]
    return done


_LOOPBACK_UP = """
import fcntl, socket, struct, sys
fcntl.ioctl(socket.socket(), 0x8914, struct.pack("16sH14x", b"lo", 1))  # SIOCSIFFLAGS, IFF_UP
print("up", flush=True)
sys.stdin.read()
"""


@contextlib.contextmanager
def private_network():
    """Yield the start of a command line that runs a program where loopback is the only interface.

    TensorFlow's and Horovod's servers listen on every interface that they can see.
    """
    if not (shutil.which("unshare") and shutil.which("nsenter")):
        pytest.skip("needs unshare and nsenter, to keep servers on loopback")
    root = os.geteuid() == 0
    command = ["unshare", "-n" if root else "-rn", sys.executable, "-c", _LOOPBACK_UP]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        if not holder.stdout.readline():
            pytest.skip("needs a network namespace, to keep servers on loopback")
        yield ["nsenter", f"--target={holder.pid}", "--net", *([] if root else ["--user", "--preserve-credentials"])]
