"""The command line."""

from __future__ import annotations

import importlib
from pathlib import Path

import click

from benchmarks import report
from benchmarks.timing import Effort, Table

SECTIONS = ("update", "pipeline", "keras_fit", "factory", "startup", "growth", "float16", "cost")


@click.command(context_settings={"help_option_names": ["-h", "--help"]})
@click.argument("sections", nargs=-1, type=click.Choice(SECTIONS))
@click.option(
    "--output", type=click.Path(file_okay=False, path_type=Path), default="build/benchmarks", show_default=True
)
@click.option("--rounds", type=click.IntRange(min=2), default=9, show_default=True, help="Turns for each contestant.")
@click.option("--peers/--no-peers", default=True, help="Include Keras 3, optax and PyTorch, where installed.")
@click.option("--smoke", is_flag=True, help="Only show that everything runs: tiny sizes, and meaningless times.")
def main(sections: tuple[str, ...], output: Path, rounds: int, peers: bool, smoke: bool) -> None:
    """Run the benchmarks, or the named sections. Writes results.json, results.md and results.png."""
    output.mkdir(parents=True, exist_ok=True)
    effort = Effort(2 if smoke else rounds, peers, smoke)
    machine = report.machine(smoke)
    click.echo(report.heading(machine))
    tables: list[Table] = []
    for name in sections or SECTIONS:
        for table in importlib.import_module(f"benchmarks.sections.{name}").run(effort):
            tables.append(table)
            click.echo(report.markdown(table))
            report.write(output, machine, tables)  # What is measured so far outlives a later failure.
    click.echo(report.plot(output / "results.png", machine, tables) or f"The results are in {output}.")


if __name__ == "__main__":
    main()
