"""Reference data that is kept beside the repository."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]
SHARED = ROOT.parent / "shared"

needs_shared = pytest.mark.skipif(
    not (SHARED / "reference").is_dir(), reason="needs the reference data in a folder 'shared' beside the checkout"
)


def reference(name, default=None):
    path = SHARED / "reference" / name
    return json.loads(path.read_text()) if path.exists() else default


def python(*args, check=True, **kwargs):
    """Run this Python in a new process."""
    done = subprocess.run([sys.executable, *map(str, args)], capture_output=True, text=True, timeout=600, **kwargs)
    assert not check or done.returncode == 0, done.stdout[-4000:] + done.stderr[-4000:]
    return done
