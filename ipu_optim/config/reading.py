"""From a file to plain data."""

from __future__ import annotations

import io
import json
import os
import re
from pathlib import Path
from typing import Any, Callable, Mapping, Union

from bs4 import UnicodeDammit

from ipu_optim.config.document import MAX_BYTES, Document, Place
from ipu_optim.config.formats import json_text, toml_text, yaml_text
from ipu_optim.errors import ConfigError, suggest
from ipu_optim.schema import brief

Source = Union[str, "os.PathLike[str]", Mapping[str, Any]]

_PARSERS: dict[str, Callable[[str, str], Any]] = {
    **dict.fromkeys([".yaml", ".yml"], yaml_text.parse),
    **dict.fromkeys([".json", ".jsonc"], json_text.parse),
    ".toml": toml_text.parse,
}
SUFFIXES = tuple(_PARSERS)
_INVISIBLE = str.maketrans("\xa0", " ", "\ufeff\u200b\x1a")
"""Characters that pasted text brings along. YAML would take them for a part of a key, and so lose its indentation."""


def read(source: Source) -> Document:
    """Return a file's or a mapping's contents, as a copy that is within the limits."""
    if isinstance(source, Mapping):
        return Document.of(source)
    if not isinstance(source, (str, os.PathLike)):
        raise ConfigError(f"A config is a file's path or a mapping; got {brief(source)}.")
    name = os.fspath(source)
    text = _text(_contents(name))
    tree = _parser(name, text)(text, name)
    if tree is None:
        Place(name).fail("the file is empty. Start with 'optimizer: adam' and 'learning_rate: 0.001'.")
    if not isinstance(tree, dict):
        Place(name).fail(f"expected a mapping, such as 'optimizer: adam', and found {brief(tree)}.")
    return Document.of(tree, name)


def _contents(name: str) -> bytes:
    if "\n" in name or not name:
        raise ConfigError(f"{brief(name)} is not a path. Pass a file's path, or a mapping.")
    path = Path(os.path.expanduser(name))
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
    except FileNotFoundError:
        neighbours = os.listdir(path.parent) if os.access(path.parent, os.R_OK) else []
        Place(name).fail(f"there is no such file.{suggest(path.name, neighbours)}")
    except (OSError, ValueError) as error:
        Place(name).fail(f"it cannot be read: {str(getattr(error, 'strerror', None) or error).lower()}.")
    if len(raw) > MAX_BYTES:
        Place(name).fail(f"it is larger than {MAX_BYTES:,} bytes, which is the limit. Is it a config file?")
    return raw


def _text(raw: bytes) -> str:
    encoding = json.detect_encoding(raw)
    if encoding == "utf-32":  # Older versions of Beautiful Soup take its byte-order mark for that of UTF-16.
        raw, encoding = raw.decode(encoding, "replace").encode(), "utf-8"
    decoded = UnicodeDammit(raw, user_encodings=[encoding, "windows-1252"]).unicode_markup
    return io.StringIO(decoded, newline=None).read().translate(_INVISIBLE)


def _parser(name: str, text: str) -> Callable[[str, str], Any]:
    suffix = Path(name).suffix.lower()
    if suffix in _PARSERS:
        return _PARSERS[suffix]
    if suffix == ".py" or re.match(r"#!.*(python|rnn|returnn)", text):
        Place(name).fail(
            "this is Python, and reading a config never runs code. Pass its settings as a mapping or JSON."
        )
    first = next((line for line in map(str.strip, text.split("\n")) if line and not line.startswith("#")), "")
    if first.startswith(("{", "//", "/*")):
        return json_text.parse
    return toml_text.parse if re.match(r"""\[[\w."' -]+\]|[\w."'-]+\s*=""", first) else yaml_text.parse
