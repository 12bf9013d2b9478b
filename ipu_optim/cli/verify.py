"""`ipu-optim verify`"""

from __future__ import annotations

import collections

import click

from ipu_optim.backend import backend
from ipu_optim.cli._errors import user_errors
from ipu_optim.errors import suggest

_CAVEATS = {
    "cpu": " This is the CPU fallback, so the result says nothing about an IPU.",
    "ipu_model": " This is the SDK's emulator: it checks the compiler, but not the hardware.",
}


@click.command()
@click.argument("names", nargs=-1)
@click.option("--ipus", type=click.IntRange(min=1), default=4, show_default=True, help="Use at most this many IPUs.")
def verify(names: tuple[str, ...], ipus: int) -> None:
    """Check every optimizer on this machine's device against reference values.

    Each check compiles and runs a small pipeline. NAMES chooses among them. The exit code is 1 if any fails,
    or if none could run.
    """
    with user_errors():
        where = backend()
    from ipu_optim.verification import checks, running

    known = {check.name: check for check in checks.all_checks()}
    for name in names:
        if name.lower() not in known:
            raise click.UsageError(f"There is no check {name!r}.{suggest(name, known)} Choose from {', '.join(known)}.")
    verdicts: collections.Counter[str] = collections.Counter()
    for name in [name.lower() for name in names] or known:
        outcome = running.run(known[name], ipus)
        verdicts[outcome.verdict] += 1
        click.echo(f"{name:<20}{outcome.verdict:<9}{outcome.detail}")
    counts = ", ".join(f"{verdicts[verdict]} {verdict.lower()}" for verdict in ("passed", "FAILED", "skipped"))
    click.echo(f"{counts}, on backend {where}.{_CAVEATS.get(where, '')}")
    if verdicts["FAILED"] or not verdicts["passed"]:
        raise SystemExit(1)
