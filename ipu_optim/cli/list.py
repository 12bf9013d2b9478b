"""`ipu-optim list`"""

from __future__ import annotations

import inspect
from typing import TYPE_CHECKING, Sequence

import click

from ipu_optim.cli._errors import user_errors
from ipu_optim.cli._source import quiet_tensorflow
from ipu_optim.errors import ConfigError, suggest

if TYPE_CHECKING:
    from ipu_optim.schema import Option


@click.command("list")
@click.argument("name", required=False)
def list(name: str | None) -> None:
    """List the optimizers and schedules with their options, or only NAME."""
    from ipu_optim import schema
    from ipu_optim.cli._display import columns, console, heading, shown

    quiet_tensorflow()
    with user_errors():
        entries = _entries()
        if name is not None and name.lower() not in entries:
            raise ConfigError(f"There is no {name!r}. Choose one of {', '.join(entries)}.{suggest(name, entries)}")
    out, last_kind = console(), None
    for title, (kind, summary, options) in entries.items():
        if name is not None and name.lower() != title:
            continue
        if name is None and kind != last_kind:
            heading(out, kind.upper())
        last_kind = kind
        heading(out, title, summary.replace("`", ""), "bold cyan")
        defaults = ["required" if o.default is schema.REQUIRED else shown(o.default) for o in options]
        columns(out, [(o.name, d, o.doc.replace("`", "")) for o, d in zip(options, defaults)], ("", "green", "dim"))


def _entries() -> dict[str, tuple[str, str, Sequence[Option]]]:
    """Return, by name, each entry's kind, summary and options."""
    import ipu_optim
    from ipu_optim import registry, schema
    from ipu_optim.spec import schedules
    from ipu_optim.spec.loss_scale import AutoLossScale, DynamicLossScale
    from ipu_optim.spec.moving_average import MovingAverage
    from ipu_optim.spec.options import Options

    def summary(thing: object) -> str:
        first = (inspect.getdoc(thing) or "").split("\n\n")[0]
        return "" if first.startswith("Args:") else " ".join(first.split())

    entries: dict[str, tuple[str, str, Sequence[Option]]] = {}
    for name in ipu_optim.available():
        try:
            entries[name] = "optimizers", summary(registry.get(name)), registry.own_options(name)
        except ConfigError as error:  # One broken plug-in should not hide the rest.
            entries[name] = "optimizers", str(error), ()
    shared = schema.options_of(schedules.Schedule)
    for name, cls in schedules.SCHEDULES.items():
        entries.setdefault(name, ("schedules", summary(cls), schema.options_of(cls)[len(shared) :]))
    entries["schedule"] = "schedules", "The options of every schedule. Above, x is step - offset.", shared
    entries["common"] = "common options", "The options of every optimizer.", schema.options_of(Options)
    records = {
        "warmup": schedules.Warmup,
        "loss_scale": DynamicLossScale,
        "auto": AutoLossScale,
        "moving_average": MovingAverage,
    }
    entries.update({name: ("common options", summary(cls), schema.options_of(cls)) for name, cls in records.items()})
    return entries
