"""From a config in any dialect to the native form. Nothing here needs TensorFlow."""

from __future__ import annotations

from typing import Any, Iterable, Mapping, NamedTuple, Optional

from ipu_optim import schema
from ipu_optim.config import dialects
from ipu_optim.config.detection import dialect_of
from ipu_optim.config.dialects import model_garden, native
from ipu_optim.config.dialects._evidence import unread_settings
from ipu_optim.config.document import Document, KeyPath, Place, find_key, lookup, normalize_key
from ipu_optim.config.overrides import COMMAND_LINE, Setting, with_settings
from ipu_optim.config.reading import Source, read
from ipu_optim.config.refusals import Ignored, Refusal, raise_if_any
from ipu_optim.config.section import MOST_WARNINGS, Findings, Origin, Request, Section, Traced, readable
from ipu_optim.errors import ConfigError, listed, suggest

_ALTERNATIVES = {"warmup": ("warmup_steps",), "warmup_steps": ("warmup",)}
_RATE_OPTIONS = ("learning_rate", "warmup", "warmup_steps", "first_step")


class Translation(NamedTuple):
    source: str
    """The file's name, or nothing for a mapping."""
    dialect: str
    options: dict[str, Any]
    sections: dict[str, Any]
    """`task`, `trainer` and `tune`, where there are any."""
    origins: dict[KeyPath, tuple[Origin, ...]]
    """The user's keys behind each option that was set. An app's default has none."""
    overridden: frozenset[str]
    replaced_optimizer: Any
    """The config's own optimizer, if the caller named one."""
    unread: tuple[Origin, ...]
    """The top-level settings that the dialect does not know."""
    warnings: list[str]
    refusals: list[Refusal]
    """The settings that cannot be honoured. With any, `options` are only the nearest that can be built."""
    unrecognised: Mapping[str, Any]
    """The config's own settings, if it is taken as native only because no other dialect fits."""


def translate(
    source: Source,
    settings: Iterable[str] = (),
    *,
    dialect: str | None = None,
    key: str | None = None,
    base: Source | None = None,
    total_steps: int | None = None,
    num_examples: int | None = None,
    ignore: str | Iterable[str] = (),
    overrides: Mapping[str, Any] | None = None,
) -> Translation:
    """Read a config, and return it as native options. These are checked when the function is built from them.

    Each of the `settings` is `key=value`, for one of the dialect's own keys or else for a native option.
    `overrides` are native options. The rest is as in `from_config`.
    """
    whole, below = read(source), None if base is None else read(base)
    document = _select(whole, key)
    ignored, siblings = Ignored(ignore), whole.data.values() if key else ()
    found = dialect_of(document, below, dialect, siblings)
    if not found and ignore:  # An ignored key may be what shows the dialect, or what speaks against it.
        found = dialect_of(ignored.removed_from(document), below, dialect, siblings)
    name = found or "native"
    if below is not None:
        document, below = model_garden.aligned(document, below) if name == "model_garden" else (document, below)
        document = document.over(below)
    parsed = [Setting.parse(text) for text in settings]
    theirs = [setting for setting in parsed if _is_dialects_key(setting, document, name)]
    document = with_settings(document, theirs)

    passed = Place(f"{document.source} (override)" if document.source else "")
    changes = [(Setting((option,), value), passed) for option, value in (overrides or {}).items()]
    changes += [(setting, COMMAND_LINE) for setting in parsed if setting not in theirs]
    sizes = {"total_steps": total_steps, "num_examples": num_examples}
    changes += [(Setting((size,), value), passed) for size, value in sizes.items() if value is not None]
    request = _request(changes, has_base=below is not None)

    findings = Findings()
    config = Section(ignored.removed_from(document), findings)
    try:
        translated = dialects.DIALECTS[name].translate(config, request)
    except ConfigError:  # A key that is missing may only be misspelt.
        raise_if_any([refusal for refusal in findings.refusals if refusal.is_misspelt])
        raise
    origins: dict[KeyPath, tuple[Origin, ...]] = {}
    options = _untraced(translated, (), origins, name == "native")
    unrecognised = {} if found else {option: options[option] for option in options if option not in native.SECTIONS}
    _refuse_unread(config, name, request)
    refusals = ignored.lifted(findings.refusals, document)
    replaced = options.get("optimizer") if request.optimizer else None
    for setting, _ in changes:
        _make_room(options, setting)
    for setting, place in changes:
        _override(options, origins, setting, place, name)
    sections = {section: options.pop(section) for section in native.SECTIONS if section in options}
    rest = config.trace(None, *config.undeclared()).origins if name != "native" else ()
    parts = options, sections, origins, request.options, replaced, rest
    return Translation(document.source, name, *parts, readable(findings.warnings), refusals, unrecognised)


def _select(document: Document, key: str | None) -> Document:
    """Pick one of a file's several configs. Dots lead further down."""
    if key is None:
        return document
    key = str(key)
    for part in [key] if find_key(document.data, key) in document.data else key.split("."):
        blocks = [str(name) for name, value in document.data.items() if isinstance(value, dict)]
        if not isinstance(lookup(document.data, part), dict):
            fix = suggest(part, blocks) or (f" It has {listed(blocks, 40)}." if blocks else " Leave the key out.")
            Place(document.source).fail(f"key: {key!r} is not valid: the config has no block {part!r}.{fix}")
        document = document.inside(find_key(document.data, part))
    return document


def _refuse_unread(config: Section, dialect: str, request: Request) -> None:
    """A dialect that does not recognise a file may still be told to read it, and may then miss what matters."""
    module = dialects.DIALECTS[dialect]
    if dialect != "native" and not module.recognises(config.data):
        for key in unread_settings(dict.fromkeys(config.undeclared()), ())[: MOST_WARNINGS + 1]:
            if key not in request.options:
                config.cannot_honour(key, unread(dialect))


def unread(dialect: str) -> str:
    return f"is not read: the {dialect} dialect has no such setting there. To apply it, pass it as an override."


def _is_dialects_key(setting: Setting, document: Document, dialect: str) -> bool:
    top, *inner = setting.path
    if inner:
        return dialect != "native" and isinstance(lookup(document.data, top), dict)
    return top != "optimizer" and top in dialects.DIALECTS[dialect].SETTINGS and not isinstance(setting.value, dict)


def _request(changes: list[tuple[Setting, Place]], has_base: bool) -> Request:
    given = {setting.path[0]: setting.value for setting, _ in changes if len(setting.path) == 1}
    sizes = [schema.convert(key, given.get(key), Optional[schema.Count]) for key in ("total_steps", "num_examples")]
    optimizer = None if given.get("optimizer") is None else normalize_key(given["optimizer"])
    options = frozenset(name for setting, _ in changes for name in (setting.path[0], ".".join(setting.path)))
    replaces_rate = given.get("learning_rate") is not None
    has_rate = replaces_rate or _supplies_rate(given.get("outputs"))
    return Request(optimizer, sizes[0], sizes[1], has_base, has_rate, options, replaces_rate)


def _supplies_rate(outputs: Any) -> bool:
    return isinstance(outputs, (list, tuple)) and "learning_rate" in map(normalize_key, outputs)


def _untraced(value: Any, path: KeyPath, origins: dict[KeyPath, tuple[Origin, ...]], is_native: bool) -> Any:
    """Return plain values, and move their origins into `origins`."""
    if isinstance(value, Traced):
        origins[path] = value.origins
        return value.value
    if not isinstance(value, dict) or (is_native and path and path[0] in native.SECTIONS):
        if value is not None:
            origins[path] = ()
        return value
    items = {key: _untraced(item, (*path, key), origins, is_native) for key, item in value.items()}
    return {key: item for key, item in items.items() if item is not None or is_native}


def _make_room(options: dict[str, Any], setting: Setting) -> None:
    """Remove those of the config's options that a change takes the place of."""
    top, *inner = setting.path
    if top == "warmup" and inner and "warmup_steps" in options:
        options["warmup"] = {"steps": options["warmup_steps"]}
    if top == "loss_scale" and inner and normalize_key(options.get(top)) == "auto":
        options[top] = {"mode": "auto"}
    replaced = _RATE_OPTIONS if top == "outputs" and _supplies_rate(setting.value) else _ALTERNATIVES.get(top, ())
    for option in replaced:
        options.pop(option, None)


def _override(
    options: dict[str, Any], origins: dict[KeyPath, tuple[Origin, ...]], setting: Setting, place: Place, dialect: str
) -> None:
    """Apply one change to the native options."""
    top = setting.path[0]
    if top == "num_examples" and dialect != "native":
        return  # The dialect has turned its epochs into steps.
    parent = (setting if top in native.SECTIONS else setting._replace(keys=setting.path)).apply(options)
    if setting.value is None and place == COMMAND_LINE:
        del parent[find_key(parent, setting.path[-1])]
    for path in [path for path in origins if path[: len(setting.path)] == setting.path]:
        del origins[path]
    origins[setting.path] = (Origin(".".join(setting.keys), setting.value, place),)
