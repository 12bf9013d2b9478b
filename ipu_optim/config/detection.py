"""Which dialect a config is in. Where that is not clear, one error says all that the user has to do."""

from __future__ import annotations

import difflib
import itertools
from typing import Any, Collection, Iterable, Mapping, NoReturn

from ipu_optim import schema
from ipu_optim.config.dialects import DIALECTS, native
from ipu_optim.config.dialects._evidence import Fit, has_any, unread_settings
from ipu_optim.config.document import Document, Normalized, Place, normalize_key
from ipu_optim.config.section import Findings, Request, Section, argument
from ipu_optim.errors import ConfigError, listed

_EXAMPLE = "{optimizer: adamw, learning_rate: 0.001, warmup_steps: 100, weight_decay: 0.01}"
_FOREIGN = [name for name in DIALECTS if name != "native"]
_MOST_BLOCKS = 40
_MOST_EXAMINED = 1000
"""How many blocks or keys are searched for advice, in a file that is refused or is read by one block."""


def fitting(data: Mapping[Any, Any]) -> list[str]:
    """Return the other programs' dialects that fit `data` best."""
    normalized = Normalized(data)
    fits = {name: DIALECTS[name].recognises(normalized) for name in _FOREIGN}
    best = max(fits.values())
    return [name for name, fit in fits.items() if fit == best != Fit.NO]


def dialect_of(document: Document, base: Document | None, chosen: str | None, siblings: Iterable[Any]) -> str | None:
    """Return the dialect's name. None: it is native, or else it fits no dialect, which `check_native` decides."""
    if chosen is not None and normalize_key(chosen) not in DIALECTS:
        schema.refuse("dialect", chosen, schema.choose(chosen, DIALECTS))
    names = fitting(document.data)
    if not names and base is not None:  # An overlay may be too short to show its dialect.
        names = fitting(base.data)
    if not names and not any(native.recognises(each.data) for each in (document, base) if each is not None):
        _check_blocks(document, chosen and normalize_key(chosen))
        names = _of_a_fragment(document.data, siblings)
    if chosen is not None:
        return normalize_key(chosen)
    if len(names) > 1:
        Place(document.source).fail(
            f"more than one dialect fits: {', '.join(names)}. Name the right one with {argument('dialect')}, or "
            f"write a native config, such as {_EXAMPLE}."
        )
    return names[0] if names else None


def check_native(options: Mapping[str, Any], known: Collection[str], optimizers: Collection[str], source: str) -> None:
    """Refuse another program's config as a whole. One mistake in a native config is left to its own error.

    Args:
        options: The config's own.
        known: The names of all native options.
        optimizers: The names of the factories.
    """
    unknown = [key for key in options if key not in known]
    blocks = [key for key in unknown if _is_native(options[key], known)]
    if blocks and not native.recognises(options):
        _pick_one(source, blocks)
    # Without the name of an optimizer or a rate, nothing says that this was meant to be a native config.
    allowed = int(native.recognises(options) and not isinstance(options.get("optimizer"), dict))
    foreign = (key for key in unknown[:_MOST_EXAMINED] if not difflib.get_close_matches(key, known, 1, 0.8))
    if len([key for _, key in zip(range(allowed + 1), foreign)]) > allowed:
        name = options.get("optimizer")
        is_unknown = isinstance(name, str) and name.strip().lower() not in optimizers
        _fits_none(source, [f"optimizer {schema.brief(name)}"] * is_unknown + unknown)


def _is_native(block: Any, known: Collection[str]) -> bool:
    if not (isinstance(block, dict) and native.recognises(block)):
        return False
    return all(key in known or key in native.SECTIONS for key in map(normalize_key, block))


def _fits_none(source: str, unknown: list[str]) -> NoReturn:
    Place(source).fail(
        f"no dialect fits this config, and a native one has no {listed(unknown, 4)}. Write the optimizer's settings "
        f"as a native config, such as {_EXAMPLE}. If it is in one of the dialects after all "
        f"({', '.join(_FOREIGN)}), name that with {argument('dialect')}."
    )


def _pick_one(source: str, blocks: list[str], also: str = "") -> NoReturn:
    problem = f"the settings are in named blocks. Pick one with {argument('key')}"
    Place(source).fail(f"{problem}: {listed(blocks, _MOST_BLOCKS)}.{also}")


def _check_blocks(document: Document, chosen: str | None) -> None:
    """Refuse a file of several configs, and offer those that can be read."""
    blocks = {
        key: block
        for key, block in itertools.islice(document.data.items(), _MOST_EXAMINED)
        if isinstance(block, dict) and normalize_key(key) not in native.SECTIONS
    }
    dialects = {key: names[0] for key, names in zip(blocks, map(fitting, blocks.values())) if len(names) == 1}
    settings = () if chosen is None else ("optimizer",) if chosen == "native" else DIALECTS[chosen].SETTINGS
    if chosen and not has_any(document.data, *settings):
        dialects.update({key: chosen for key, block in blocks.items() if has_any(block, *settings)})
    if not dialects:
        return
    problems = {key: _problem(blocks[key], dialects[key]) for key in list(dialects)[:_MOST_BLOCKS]}
    sizes = argument("num_examples")
    readable = [key for key in dialects if "= (--" in problems.get(key, "") or not problems.get(key)]
    needs_size = any(sizes in problem for problem in problems.values())
    also = f" For lengths in epochs, pass {sizes} too." if needs_size else ""
    _pick_one(document.source, [str(key) for key in readable or dialects], also)


def _problem(block: dict[Any, Any], dialect: str) -> str:
    """Return the error that reading a block with no arguments would give, if any."""
    try:
        DIALECTS[dialect].translate(Section(Document(block, "", {}), Findings()), Request())
    except ConfigError as error:
        return str(error)
    return ""


def _of_a_fragment(data: Mapping[Any, Any], siblings: Iterable[Any]) -> list[str]:
    """A fragment has the dialect of the configs around it, unless it sets the update in words of its own."""
    names = sorted(
        {
            name
            for each in itertools.islice(siblings, _MOST_EXAMINED)
            if isinstance(each, dict)
            for name in fitting(each)
        }
    )
    settings = {name: DIALECTS[name].SETTINGS for name in names}
    return [name for name, keys in settings.items() if has_any(data, *keys) and not unread_settings(data, keys)]
