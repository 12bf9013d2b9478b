"""`ipu-optim verify`"""

from __future__ import annotations

import collections
import os
import tempfile

import click

from ipu_optim.backend import backend
from ipu_optim.cli._errors import user_errors
from ipu_optim.cli._source import check_ipu_version, ipu_version_option
from ipu_optim.errors import suggest

_CAVEATS = {
    "cpu": " This is the CPU fallback, so the result says nothing about an IPU.",
    "ipu_model": " This is the SDK's emulator: it checks the compiler, but not the hardware.",
}


@click.command()
@click.argument("names", nargs=-1)
@click.option("--ipus", type=click.IntRange(min=1), default=4, show_default=True, help="Use at most this many IPUs.")
@click.option("--compile-only", is_flag=True, help="Only compile each check. This needs the SDK, and no IPU.")
@ipu_version_option
def verify(names: tuple[str, ...], ipus: int, compile_only: bool, ipu_version: str | None) -> None:
    """Check every optimizer on this machine's device against reference values.

    Each check compiles and runs a small pipeline. NAMES chooses among them. The exit code is 1 if any fails,
    or if none could run.
    """
    check_ipu_version(ipu_version, compile_only)
    from ipu_optim.benchmarking import poplar

    if compile_only:  # The SDK then insists on a cache.
        cache = click.get_current_context().with_resource(tempfile.TemporaryDirectory(prefix="ipu-optim-"))
        os.environ.update(poplar.flags_with(executable_cache_path=cache))
    with user_errors():
        where = backend()
        if compile_only:
            poplar.require_compiler()
    from ipu_optim.verification import checks, running

    known = {check.name: check for check in checks.all_checks()}
    for name in names:
        if name.lower() not in known:
            raise click.UsageError(f"There is no check {name!r}.{suggest(name, known)} Choose from {', '.join(known)}.")
    verdicts: collections.Counter[str] = collections.Counter()
    for name in [name.lower() for name in names] or known:
        outcome = running.run(known[name], ipus, (ipu_version or "ipu2") if compile_only else None)
        verdicts[outcome.verdict] += 1
        click.echo(f"{name:<20}{outcome.verdict:<9}{outcome.detail}")
    success = "compiled" if compile_only else "passed"
    counts = ", ".join(f"{verdicts[verdict]} {verdict.lower()}" for verdict in (success, "FAILED", "skipped"))
    caveat = " Nothing has run, so no result was checked." if compile_only else _CAVEATS.get(where, "")
    click.echo(f"{counts}, on backend {where}.{caveat}")
    if verdicts["FAILED"] or not verdicts[success]:
        raise SystemExit(1)
