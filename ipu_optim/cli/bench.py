"""`ipu-optim bench`"""

from __future__ import annotations

import dataclasses
import re
import signal
from pathlib import Path
from typing import TYPE_CHECKING, Any, Iterator, Mapping, Sequence

import click

from ipu_optim.cli import _script
from ipu_optim.cli._display import columns, console, heading
from ipu_optim.cli._errors import user_errors
from ipu_optim.cli._source import check_ipu_version, ipu_version_option

if TYPE_CHECKING:
    from ipu_optim.benchmarking.grid import Grid
    from ipu_optim.benchmarking.results import Benchmark, Result

_WORKER = "ipu_optim.cli._bench_variant:measure"
_SECONDS = 15.0
_POSITIVE = click.FloatRange(min=0, max=10**6, min_open=True)
_COLUMNS = {
    "examples_per_second": ("examples/s", "{:,.1f}"),
    "spread": ("spread", "{:.1%}"),
    "ratio": ("of the best", "{:.2f}"),
    "loss_is_finite": ("finite", ""),
    "compile_seconds": ("compile s", "{:,.1f}"),
    "fits": ("fits", ""),
    "tile_bytes": ("bytes/tile", "{:,}"),
    "cycles_per_micro_batch": ("cycles/micro-batch", "{:,.0f}"),
    "batch_size": ("micro-batch", "{}"),
    "ipus": ("IPUs", "{}"),
}


@click.command(context_settings=_script.COMMAND)
@click.option("--vary", multiple=True, metavar="NAME=A,B", help="Try these values. Several make a grid.")
@click.option("--set", "settings", multiple=True, metavar="KEY=VALUE", help="Change a config for all variants.")
@click.option("--json", "as_json", is_flag=True, help="Print the results as JSON.")
@click.option(
    "--baseline",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="The JSON of an earlier benchmark. Exit with 1 on a slowdown beyond the noise.",
)
@click.option(
    "--output",
    type=click.Path(file_okay=False, path_type=Path),
    default="bench-results",
    show_default=True,
    help="Each benchmark gets a new folder in this one, with JSON, CSV and a plot.",
)
@click.option("--seconds", type=_POSITIVE, help=f"How long to wait for a steady speed.  [default: {_SECONDS:g}]")
@click.option("--timeout", type=_POSITIVE, default=1800, show_default=True, help="A variant's time limit in seconds.")
@click.option("--compile-only", is_flag=True, help="Only say whether each variant fits. It needs the SDK, and no IPU.")
@ipu_version_option
@_script.tf1_option
@click.argument("source", type=click.Path(exists=True, dir_okay=False))
@click.argument("args", nargs=-1, type=click.UNPROCESSED)
def bench(
    vary: tuple[str, ...],
    settings: tuple[str, ...],
    as_json: bool,
    baseline: Path | None,
    output: Path,
    seconds: float | None,
    timeout: float,
    compile_only: bool,
    ipu_version: str | None,
    tf1: bool,
    source: str,
    args: tuple[str, ...],
) -> None:
    """Measure how many examples per second SOURCE trains on, and then stop it.

    SOURCE is a script with pipeline() or Keras, in whose ARGS each {NAME} is filled in, or a trainer's config, where
    NAME is any key. Options come before SOURCE. An interrupted grid goes on when the same command is run again.
    """
    _script.check_usage(source, args, tf1=tf1)
    check_ipu_version(ipu_version, compile_only)
    if compile_only and (baseline or seconds):
        raise click.UsageError("--compile-only times nothing. Remove --baseline and --seconds.")
    from ipu_optim.benchmarking import grid, poplar

    with user_errors():
        variants = grid.variants_of(vary)
        jobs = [grid.Job(each, {**_program(source, args, settings, each), "tf1": tf1}) for each in variants]
        if compile_only:
            poplar.require_compiler()
        options = {"seconds": seconds or _SECONDS, "compile_only": compile_only, "ipu_version": ipu_version}
        made = grid.Grid(Path(source), jobs, _WORKER, options, output, timeout)
        earlier = baseline and _baseline(baseline, made.benchmark, variants)
        _run(made, len(jobs))
    slowdowns = list(made.benchmark.slowdowns_since(earlier)) if earlier else []
    if as_json:
        click.echo(made.benchmark.to_json())
    else:
        _show(made.benchmark, compile_only)
    click.echo(_as_text(f"The results are in {made.folder}."), err=as_json)
    for line in slowdowns or (["No variant is slower than in the baseline."] if earlier else []):
        click.echo(_as_text(line), err=as_json)
    if slowdowns or all(result.error for result in made.benchmark.results):
        raise SystemExit(1)


def _program(source: str, args: Sequence[str], settings: Sequence[str], variant: Mapping[str, str]) -> dict[str, Any]:
    if _script.is_config(source):
        return {"source": source, "args": [], "settings": [*settings, *(f"{k}={v}" for k, v in variant.items())]}
    if settings:
        raise click.UsageError("--set changes a config. Give a script's own arguments after it.")
    if not variant and any(arg.partition("=")[0] == "--vary" for arg in args):
        raise click.UsageError(f"--vary comes before {source}. What comes after goes to the script.")
    for name in (name for name in variant if not any(f"{{{name}}}" in arg for arg in args)):
        raise click.UsageError(f"--vary {name}: no argument has {{{name}}}. Write, say, {source} --{name} {{{name}}}.")
    filled = [re.sub(r"\{([^{}]+)\}", lambda found: variant.get(found[1], found[0]), arg) for arg in args]
    return {"source": source, "args": filled, "settings": []}


def _baseline(path: Path, benchmark: Benchmark, variants: Sequence[dict[str, str]]) -> Benchmark:
    """Refuse one that cannot be compared, before the benchmark takes its time."""
    from ipu_optim import passwords

    earlier, now = benchmark.read(path), benchmark.machine["backend"]
    if earlier.machine.get("backend", now) != now:
        raise click.ClickException(f"{path} is of the backend {earlier.machine['backend']}, and this is {now}.")
    missing = [variant for variant in passwords.hidden(variants) if not earlier.timed(variant)]
    if len(missing) == len(variants):
        raise click.ClickException(f"{path} has a speed for none of these variants. Give the same --vary as then.")
    for variant in missing:
        click.echo(_as_text(f"The baseline has no speed for {variant}."), err=True)
    return earlier


def _run(grid: Grid, total: int) -> None:
    from rich import progress
    from rich.console import Console

    from ipu_optim.benchmarking.results import Result
    from ipu_optim.passwords import hidden

    out, results = Console(stderr=True), grid.benchmark.results
    if results:
        click.echo(_as_text(f"Going on with {grid.folder}, which has {len(results)} of {total} variants."), err=True)
    parts = progress.MofNCompleteColumn(), progress.BarColumn(), progress.TimeElapsedColumn()
    text = progress.TextColumn("{task.description}", markup=False)
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)  # Or the variant would keep its IPUs.
    try:
        with progress.Progress(*parts, text, console=out, transient=True, disable=not out.is_terminal) as bar:
            task = bar.add_task("", total=total)
            for job in grid.run():
                name = _as_text(Result(hidden(job.settings)).name)
                bar.update(task, completed=len(results), description=name)
                if not out.is_terminal:
                    click.echo(f"{len(results) + 1}/{total} {name}", err=True)
    except KeyboardInterrupt:
        click.echo(f"Stopped after {len(results)} of {total} variants. Run the same command to go on.", err=True)
        raise click.exceptions.Exit(128 + signal.SIGINT) from None
    finally:
        signal.signal(signal.SIGTERM, previous)


def _show(benchmark: Benchmark, compile_only: bool) -> None:
    from ipu_optim.benchmarking import reporting

    out, results, backend = console(), benchmark.results, benchmark.machine["backend"]
    heading(out, _as_text(benchmark.source))
    out.print(f"  {'Compiled only, with no IPU' if compile_only else reporting.where(benchmark.machine)}.")
    if backend != "ipu":
        out.print("  These times tell nothing of an IPU's.")
    out.print()
    titles, *figures = reporting.cells([dataclasses.asdict(result) for result in results], _COLUMNS)
    widths = [max(map(len, column)) for column in zip(titles, *figures)]
    names = [_as_text(result.name) for result in results]
    for name, cells, result in zip(["", *names], [titles, *figures], [None, *results]):
        line = "  ".join([name.ljust(max(map(len, names))), *map(str.rjust, cells, widths)])
        line = f"{line.rstrip() if not any(cells) else line}  failed" if result and result.error else line
        out.print(f"  {line.rstrip()}", style=None if result else "bold", soft_wrap=True)
    remarks = [(_as_text(result.name), _as_text(" ".join(_remarks(result)))) for result in results]
    for name, remark in (pair for pair in remarks if pair[1]):
        heading(out, name, style="cyan")
        columns(out, [("", remark)], ["", ""])
    out.print()


def _remarks(result: Result) -> Iterator[str]:
    yield from filter(None, [result.error])
    if result.input_is_the_limit:
        yield (
            f"The input pipeline is the limit: by itself it gives {result.input_examples_per_second:,.1f} examples/s. "
            "Cache the dataset, or map it in parallel."
        )
    if result.loss_is_finite is False:
        yield "The loss, or another output, was not finite."
    yield from result.notes


def _as_text(text: str) -> str:
    """A program's message, or a value, may hold a password or a terminal's control codes."""
    from ipu_optim.errors import printable

    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in printable(text))
