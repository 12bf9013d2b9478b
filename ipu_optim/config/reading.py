"""From a file to a mapping."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any

import yaml

from ipu_optim.errors import ConfigError


def read_file(source: str | os.PathLike[str]) -> dict[str, Any]:
    path = Path(source)
    try:
        text = path.read_text(encoding="utf-8-sig")
        config = json.loads(text) if path.suffix == ".json" else yaml.safe_load(text)
    except (OSError, ValueError, yaml.YAMLError) as error:
        raise ConfigError(f"{path}: {error}") from error
    if not isinstance(config, dict):
        raise ConfigError(f"{path}: expected a mapping of options.")
    return config
