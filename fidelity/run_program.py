"""`python -m fidelity.run_program FILE [ARGUMENT...]`, in a copy of the file's folder."""

import re
import sys
from pathlib import Path

import ipu_optim
from fidelity import offline
from ipu_optim.cli import main

if __name__ == "__main__":
    ipu_optim.install()
    offline.install(examples=3200)
    for settings in Path().glob("AdGMoM_conf_default.yaml"):  # That program has no flag for its length.
        settings.write_text(re.sub(r"(?m)^(n_steps|iterations_per_loop): \d+", r"\1: 10", settings.read_text()))
    main(["run", Path(sys.argv[1]).name, *sys.argv[2:]])
