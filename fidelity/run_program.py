"""`python -m fidelity.run_program FILE [ARGUMENT...]`, in a copy of the file's folder."""

import sys
from pathlib import Path

import ipu_optim
from fidelity import offline
from ipu_optim.cli import main

if __name__ == "__main__":
    ipu_optim.install()
    offline.install(examples=3200)
    main(["run", Path(sys.argv[1]).name, *sys.argv[2:]])
