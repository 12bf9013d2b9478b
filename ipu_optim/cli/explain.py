"""`ipu-optim explain`"""

from __future__ import annotations

import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from ipu_optim.cli._errors import user_errors
from ipu_optim.cli._source import load_source, source_options

if TYPE_CHECKING:
    from ipu_optim.config.explanation import Curve
    from ipu_optim.config.loading import Loaded


def _steps(context: click.Context, parameter: click.Parameter, text: str | None) -> list[int] | None:
    if text is None:
        return None
    from ipu_optim.schema import Steps, convert

    try:
        return [convert("--steps", part, Steps) for part in text.rstrip(", ").split(",")]
    except ValueError:
        raise click.BadParameter(
            f"{text!r}: give whole numbers from 0, with commas between, as in 0,100,5000."
        ) from None


def _image(context: click.Context, parameter: click.Parameter, path: str | None) -> str | None:
    if path is not None and Path(path).suffix.lower() not in (".png", ".svg", ".pdf"):
        raise click.BadParameter(f"{path!r}: end the name in .png, .svg or .pdf.")
    return path


@click.command()
@source_options
@click.option("--steps", callback=_steps, metavar="0,100,...", help="The steps at which to give the rate.")
@click.option("--plot", callback=_image, metavar="FILE.png", help="Also draw the rate's curve into this file.")
@click.option("--json", "as_json", is_flag=True, help="Print the config, rates, warnings and refusals as JSON.")
def explain(steps: list[int] | None, plot: str | None, as_json: bool, **source: Any) -> None:
    """Show what the config in FILE will do: its options, step, memory and rate.

    A file that would be refused is described too, with the reasons.
    """
    with user_errors():
        loaded = load_source(**source, even_if_refused=True)
        from ipu_optim.cli import _report
        from ipu_optim.config import explanation

        # Measured whatever is shown, since building the update is the last check of the options.
        memory = {dtype: explanation.state_bytes(loaded.function, dtype) for dtype in ("float32", "float16")}
        in_groups = {
            label: explanation.state_bytes(loaded.function, "float32", group)
            for label, group in explanation.groups(loaded.function).items()
            if set(group.stated) - {"learning_rate", "weight_decay"}
        }
        curve = explanation.curve(loaded.function)
        steps = steps or (curve.landmarks() if curve else [])
        name = f"{source['file']}, {source['key']}" if source["key"] else source["file"]
        name = click.format_filename(name)
        if plot:
            _plot(loaded, curve, Path(name).name, plot)
        if as_json:
            click.echo(json.dumps(_summary(loaded, curve, steps), indent=2))
        else:
            _report.show(loaded, name, curve, steps, memory, in_groups)
    if plot:
        click.echo(f"Wrote {plot}", err=True)


def _summary(loaded: Loaded, curve: Curve | None, steps: list[int]) -> dict[str, Any]:
    return {
        "dialect": loaded.dialect,
        "config": loaded.to_config(),
        "steps": steps,
        "learning_rates": [loaded.function.learning_rate_at(step) if curve else None for step in steps],
        "warnings": loaded.warnings,
        "refusals": [str(refusal) for refusal in (*loaded.refusals, *loaded.trainer_only)],
    }


def _plot(loaded: Loaded, curve: Curve | None, name: str, path: str) -> None:
    from ipu_optim.cli._charts import save_image

    if curve is None:
        raise click.ClickException("--plot has no curve to draw: the last stage supplies the rate.")
    config = loaded.function.to_config()
    rate = config["learning_rate"]
    kind = rate["schedule"] if isinstance(rate, dict) else "constant"
    save_image(curve, loaded.function.learning_rate_at, f"{name}: {config['optimizer']}, {kind} rate", path)
