"""`ipu-optim convert`"""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import click

from ipu_optim.cli._errors import user_errors
from ipu_optim.cli._source import load_source, source_options

_SHORTHANDS = {"loss_scale": "dynamic", "moving_average": {"decay": 0.999}}


@click.command()
@source_options
@click.option("-o", "--output", metavar="FILE", help="Write to this file instead.")
def convert(output: str | None, **source: Any) -> None:
    """Print the config in FILE as native YAML. Warnings go to standard error."""
    from ipu_optim.config.formats import yaml_text

    with user_errors():
        inputs = [path for path in (source["file"], source["base"]) if path and os.path.exists(path)]
        if output and os.path.exists(output) and any(os.path.samefile(output, path) for path in inputs):
            raise click.ClickException(
                f"{output} is being read, and its other settings would be lost. Pick another name."
            )
        loaded = load_source(**source)
        text = yaml_text.dump({**_tidy(loaded.function.to_config()), **loaded.sections})
        for message in loaded.warnings:
            click.echo(f"Warning: {message}", err=True)
        if output:
            Path(output).write_text(text, encoding="utf-8")
        else:
            click.echo(text, nl=False)


def _tidy(value: Any, key: str = "") -> Any:
    """Spell values as a person would: step counts as whole numbers, and no empty mappings."""
    if value == {} and key in _SHORTHANDS:
        return _SHORTHANDS[key]
    if isinstance(value, dict):
        return {inner: _tidy(item, inner) for inner, item in value.items()}
    counts = key.endswith(("steps", "offset", "cooldown_start", "loss_scale"))
    return int(value) if counts and isinstance(value, float) and value.is_integer() else value
