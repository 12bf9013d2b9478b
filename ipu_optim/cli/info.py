"""`ipu-optim info`"""

from __future__ import annotations

import platform
import re
from importlib import metadata

import click

from ipu_optim import __version__
from ipu_optim.backend import backend, choice
from ipu_optim.cli._errors import show_warning, user_errors

_TENSORFLOW = re.compile(r"(intel-)?(tensorflow|tf-nightly)(-(cpu|gpu|cpu-aws|aarch64|intel|macos|rocm))?")


@click.command()
def info() -> None:
    """Print versions, the backend in use, and why it was chosen."""
    builds = _tensorflow_builds()
    if len(builds) > 1:  # Said first, since the mixture may not even import.
        show_warning(
            f"There are {len(builds)} TensorFlows: {' and '.join(f'{name} {builds[name]}' for name in builds)}. They "
            f"overwrite each other's files. Run `pip uninstall {' '.join(builds)}`, and install the one that you want."
        )
    import keras
    import numpy
    import tensorflow

    click.echo(f"ipu-optim   {__version__}")
    click.echo(f"python      {platform.python_version()}")
    for module in (tensorflow, keras, numpy):
        click.echo(f"{module.__name__:<12}{module.__version__}")
    with user_errors():
        click.echo(f"backend     {backend()}, because {choice().reason}")


def _tensorflow_builds() -> dict[str, str]:
    """Return the versions of the installed distributions that bring the package `tensorflow`."""
    builds: dict[str, str] = {}
    for each in metadata.distributions():
        name = (each.metadata["Name"] or "").lower().replace("_", "-")
        # On some systems, `tensorflow` has no code and only requires the real build.
        if _TENSORFLOW.fullmatch(name) and (not each.files or any(f.parts[0] == "tensorflow" for f in each.files)):
            builds.setdefault(name, each.version)
    return dict(sorted(builds.items()))
