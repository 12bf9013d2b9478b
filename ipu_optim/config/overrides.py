"""Settings of the form `key.subkey=value`, as the command line gives them."""

from __future__ import annotations

import copy
from typing import Any, Iterable, Mapping

import yaml

from ipu_optim.errors import ConfigError


def apply_settings(config: Mapping[str, Any], settings: Iterable[str]) -> dict[str, Any]:
    """Return a copy of `config` with each setting applied. Values are read as YAML."""
    result = copy.deepcopy(dict(config))
    for setting in settings:
        key, equals, text = setting.partition("=")
        if not equals:
            raise ConfigError(f"--set {setting}: write it as key=value.")
        *parents, last = key.split(".")
        section = result
        for parent in parents:
            section = section.setdefault(parent, {})
        section[last] = yaml.safe_load(text)
    return result
