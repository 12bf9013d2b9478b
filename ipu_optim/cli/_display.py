"""Tables and values in the terminal."""

from __future__ import annotations

import shutil
from typing import Any, Iterable, Sequence

from rich.console import Console
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

_MOST_ITEMS, _LONGEST_TEXT = 50, 1000


def console() -> Console:
    """Return a console that prints text as it is: a config's values may look like rich's markup."""
    width = min(shutil.get_terminal_size((100, 24)).columns, 120)
    return Console(width=max(width, 40), markup=False, highlight=False, emoji=False)


def shown(value: Any) -> str:
    """Return a value as a config would spell it, with numbers to six digits."""
    if value is None or isinstance(value, bool):
        return {None: "null", True: "true", False: "false"}[value]
    if isinstance(value, float):
        return str(int(value)) if value.is_integer() and abs(value) < 1e15 else f"{value:.6g}"
    if isinstance(value, (list, tuple)) and len(value) > _MOST_ITEMS:
        return f"{shown(value[:5])[:-1]}, ... {len(value):,} in all ..., {shown(value[-2:])[1:]}"
    if isinstance(value, (list, tuple)):
        return f"[{', '.join(map(shown, value))}]"
    if isinstance(value, dict):
        return f"{{{', '.join(f'{key}: {shown(item)}' for key, item in value.items())}}}"
    text = str(value)
    return text if len(text) <= _LONGEST_TEXT else f"{text[:100]}... {len(text):,} characters in all"


def heading(out: Console, title: str, remark: str = "", style: str = "bold") -> None:
    out.print(Text.assemble("\n", (title, style), (f"  {remark}" if remark else "", "dim")))


def columns(out: Console, rows: Iterable[Sequence[str | Text]], styles: Sequence[str]) -> None:
    """Print aligned columns, one for each style, with no spaces at the ends of lines."""
    table = Table.grid(padding=(0, 2))
    for number, style in enumerate(styles):
        table.add_column(style=style, overflow="fold", no_wrap=number == 0)
    for row in rows:
        table.add_row(*row)
    for segments in out.render_lines(Padding(table, (0, 0, 0, 2)), pad=False):
        line = Text.assemble(*((segment.text, segment.style or "") for segment in segments))
        line.rstrip()
        out.print(line)
