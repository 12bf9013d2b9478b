"""`ipu-optim audit`"""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any, Iterator

import click

from ipu_optim.cli import _script
from ipu_optim.cli._display import columns, console, heading, shown
from ipu_optim.cli._errors import user_errors

if TYPE_CHECKING:
    from ipu_optim.auditing import Audit

_OF_THE_PROGRAM = ("optimizer", "outputs", "gradient_accumulation_count")


@click.command(context_settings=_script.COMMAND)
@click.option("--json", "as_json", is_flag=True, help="Print the audit as JSON.")
@click.option("--against", metavar="CONFIG", help="Say whether this config makes the same updates.")
@click.option(
    "--output",
    metavar="CONFIG",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Write the factory's config, as YAML or JSON.",
)
@_script.tf1_option
@click.argument("script", type=click.Path(exists=True, dir_okay=False))
@click.argument("args", nargs=-1, type=click.UNPROCESSED)
def audit(
    as_json: bool, against: str | None, output: Path | None, tf1: bool, script: str, args: tuple[str, ...]
) -> None:
    """Say what the optimizer in SCRIPT really does, what is wrong with it, and which factory replaces it.

    SCRIPT runs on the CPU fallback up to its first training. What it prints goes to standard error. Options come before
    SCRIPT. The exit status is 1 if there are findings, or if the config to check makes other updates.
    """
    target = output and output.resolve()  # The script may change the directory.
    if target and (target.exists() or not target.parent.is_dir()):
        raise click.BadParameter("give a file that does not exist yet, in a folder that does.", param_hint="--output")
    os.environ["IPU_OPTIM_BACKEND"] = "cpu"
    import ipu_optim
    from ipu_optim.config.formats import yaml_text

    with user_errors():
        function = ipu_optim.from_config(against) if against else None
        made = _script.examined(
            script,
            args,
            lambda program: ipu_optim.audit(program, function),
            tf1=tf1,
            command="audit",
            goal="it trained",
        )
        if as_json:
            click.echo(json.dumps(made.to_dict(), indent=2, default=repr))
        else:
            _show(made, against)
        if target and made.config is None:
            raise click.ClickException(f"No factory makes the same updates, so {output} was not written.")
        if target:
            config = dict(made.config or {})
            target.write_text(
                json.dumps(config, indent=2) if target.suffix == ".json" else yaml_text.dump(config), "utf-8"
            )
    if made.findings or made.equivalent is False:
        raise SystemExit(1)


def _show(made: Audit, against: str | None) -> None:
    out, setting = console(), made.setting
    window = f"{setting['count']} micro-batches ({setting['reduction']})"
    heading(out, "What it does", f"{setting['weights']} weights, {window}, {setting['replicas']} replicas")
    columns(out, _rows(made), ["cyan", "", "dim"])
    heading(out, "Findings", "" if made.findings else "none", "bold red" if made.findings else "bold")
    columns(out, [(finding.kind, finding.message) for finding in made.findings], ["red", ""])
    if made.code:
        heading(out, "The factory that makes the same updates", "both were run on gradients from 1e-14 to 1e7")
        out.print(f"  {made.code}", soft_wrap=True)
        _listed(made.instructions)
    else:
        heading(out, "No factory makes the same updates")
        out.print(f"  The nearest is {shown(dict(made.nearest))}." if made.nearest else "  None comes near.")
        _listed(made.differences)
    if against:
        heading(out, f"{against} makes {'the same' if made.equivalent else 'other'} updates")
        _listed(made.differences_from_against)
    heading(out, "Not seen")
    _listed(made.unseen)


def _listed(items: Any) -> None:
    columns(console(), [("-", item) for item in items], ["dim", ""])


def _rows(made: Audit) -> Iterator[tuple[str, str, str]]:
    options, multiple = dict(made.config or made.nearest or {}), dict(made.multiple)
    total, names = multiple.pop("total", None), {"loss_scale": "loss scale", "other": "the rest"}
    factors = " x ".join(f"{shown(value)} ({names.get(key, key)})" for key, value in multiple.items() if value != 1)
    if options:
        yield "algorithm", options["optimizer"] if made.config else f"near {options['optimizer']}", ""
    if total is not None:
        yield "gradient", f"{shown(total)} x the true one", factors
    elif factors:
        yield "gradient", f"{factors} before the optimizer", "what that divides by does not show"
    for key, value in options.items():
        if key not in _OF_THE_PROGRAM and key != "loss_scale":
            yield key, shown(value), f"stated: {shown(made.stated[key])}" if key in made.stated else ""
    if "epsilon" in made.stated and options and "epsilon" not in options and options["optimizer"] != "sgd":
        yield "epsilon", "the factory's default", f"stated: {shown(made.stated['epsilon'])}"
    if len(set(made.rates.values())) > 1:
        yield "rate by step", ", ".join(f"{step:,}: {shown(rate)}" for step, rate in made.rates.items()), ""
