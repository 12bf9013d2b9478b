"""`ipu-optim export`"""

from __future__ import annotations

from pathlib import Path
from typing import Any, Iterator

import click

from ipu_optim.cli._errors import user_errors


@click.command()
@click.argument("run_dir", metavar="DIR", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option(
    "--output",
    "-o",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Write a .safetensors or .npz file, and print nothing.",
)
@click.option("--best", is_flag=True, help="Take the weights that had the best validation score.")
@click.option("--raw", is_flag=True, help="Take the trained weights, where the run keeps an average of them.")
@click.option("--all", "everything", is_flag=True, help="Take everything as it is stored, with the optimizer's state.")
def export(run_dir: Path, output: Path | None, best: bool, raw: bool, everything: bool) -> None:
    """Write the newest weights of a run to a file, or print them with every digit that it takes to read them back."""
    if output and output.suffix.lower() not in (".safetensors", ".npz"):
        problem = f"{output.name!r} must end in .safetensors or .npz. For text, redirect what is printed without it."
        raise click.BadParameter(problem, param_hint="--output")
    from ipu_optim.training.storage import exporting
    from ipu_optim.training.storage.checkpoints import Checkpoints
    from ipu_optim.training.storage.state import scored_slot, weights_in

    with user_errors():
        checkpoint = Checkpoints(run_dir).chosen(best)
    slot = None if raw else scored_slot(checkpoint.record, checkpoint.tensors)
    tensors = checkpoint.tensors if everything else weights_in(checkpoint, slot)
    if output:
        with user_errors():
            exporting.write(output, tensors, checkpoint.record.step)
        return
    click.echo(f"# step {checkpoint.record.step}")
    for name, value in tensors.items():
        for line in _lines(name, value):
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
