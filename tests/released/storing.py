"""Writing a set of fixtures, and going on from one.

`python -m tests.released.storing MODULE FOLDER`, run with a release's code, writes what the programs of a module store
in one environment, and the numbers to which that release goes on from each. Fixtures are never written again.
"""

import importlib
import json
import shutil
import sys
import tempfile
from pathlib import Path


def gone_on(program, stored, scratch):
    """Go on from a copy, which leaves the fixture as it is."""
    (shutil.copytree if stored.is_dir() else shutil.copy)(stored, scratch / stored.name)
    return program.go_on(scratch / stored.name)


if __name__ == "__main__":
    module, folder, expected = importlib.import_module(sys.argv[1]), Path(sys.argv[2]), {}
    folder.mkdir(parents=True)
    for name, program in {**module.PORTABLE, **module.OWN}.items():
        program.store(folder / name)
        with tempfile.TemporaryDirectory() as scratch:
            expected[name] = gone_on(program, folder / name, Path(scratch))
    rows = [f"{json.dumps(name)}: {json.dumps(values)}" for name, values in expected.items()]
    (folder / "expected.json").write_text("{\n" + ",\n".join(rows) + "\n}\n")
