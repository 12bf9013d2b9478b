"""`ipu-optim convert`"""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import click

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
        whole, shown = yaml_text.dump(loaded.to_config(with_secrets=True)), yaml_text.dump(loaded.to_config())
        for message in loaded.warnings:
            show_warning(message)
        if output:
            Path(output).touch(0o666 if shown == whole else 0o600)
            Path(output).write_text(whole, encoding="utf-8")
            return
        if shown != whole:
            show_warning("A password is shown as ***. --output writes a file that keeps it.")
        click.echo(shown, nl=False)
