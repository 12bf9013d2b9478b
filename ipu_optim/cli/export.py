"""`ipu-optim export`"""

from __future__ import annotations

from pathlib import Path
from typing import Any, Iterator

import click

from ipu_optim.cli._errors import user_errors


@click.command()
@click.argument("run_dir", metavar="DIR", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--best", is_flag=True, help="Print the weights that had the best validation score.")
@click.option("--raw", is_flag=True, help="With --best, print the trained weights and not their moving average.")
@click.option("--all", "everything", is_flag=True, help="Print everything as it is stored, with the optimizer's state.")
def export(run_dir: Path, best: bool, raw: bool, everything: bool) -> None:
    """Print the newest weights of a run as text, with every digit that it takes to read them back exactly."""
    from ipu_optim.training.storage.checkpoints import Checkpoints
    from ipu_optim.training.storage.state import WEIGHTS, scored_weights

    with user_errors():
        checkpoints = Checkpoints(run_dir)
        checkpoint = checkpoints.best() if best else checkpoints.newest()
    if checkpoint is None:
        missing = "checkpoint with a validation score" if best and checkpoints.paths() else "checkpoint"
        raise click.ClickException(f"{run_dir} has no {missing}. Give the --run-dir of a run that has saved one.")
    click.echo(f"# step {checkpoint.record.step}")
    tensors = scored_weights(checkpoint) if best and not (raw or everything) else checkpoint.tensors
    for key, value in tensors.items():
        if everything or key.startswith(WEIGHTS):
            for line in _lines(key if everything else key[len(WEIGHTS) :], value):
                click.echo(line)


def _lines(name: str, value: Any) -> Iterator[str]:
    """Yield a heading, and a line for each row along the last axis."""
    if value.dtype.kind in "SO":
        yield f"# {name} string {list(value.shape)}"
        yield from (item.decode(errors="backslashreplace") for item in value.ravel().tolist())
        return
    yield f"# {name} {value.dtype.name} {list(value.shape)}"
    narrow = "float" in value.dtype.name and value.dtype.itemsize <= 4  # Nine digits tell any two float32 apart.
    for row in value.reshape(-1, value.shape[-1] if value.ndim else 1) if value.size else ():
        yield " ".join([f"{x:.9g}" for x in row.astype("float32").tolist()] if narrow else map(str, row.tolist()))
