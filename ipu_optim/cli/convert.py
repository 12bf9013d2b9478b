"""`ipu-optim convert`"""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import click

from ipu_optim import passwords
from ipu_optim.cli._errors import show_warning, user_errors
from ipu_optim.cli._source import load_source, source_options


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
        config = loaded.to_config()
        shown = passwords.hidden_in_data(config)
        has_password = yaml_text.dump(shown) != yaml_text.dump(config)
        for message in loaded.warnings:
            show_warning(message)
        if output:
            Path(output).touch(0o600 if has_password else 0o666)
            Path(output).write_text(yaml_text.dump(config), encoding="utf-8")
            return
        if has_password:
            show_warning(f"A password is shown as {passwords.MASK}. --output writes a file that keeps it.")
        click.echo(yaml_text.dump(shown), nl=False)
