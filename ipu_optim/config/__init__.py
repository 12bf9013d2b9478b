"""Optimizer functions from config files and mappings."""

from __future__ import annotations

import os
from typing import Any, Mapping

from ipu_optim import optimizers, registry  # noqa: F401  (importing the optimizers registers them)
from ipu_optim.config.reading import read_file
from ipu_optim.errors import ConfigError
from ipu_optim.factory import OptimizerFunction


def from_config(source: str | os.PathLike[str] | Mapping[str, Any], **overrides: Any) -> OptimizerFunction:
    """Build an optimizer function from a mapping, or from a YAML or JSON file."""
    if isinstance(source, Mapping):
        config = {key: value for key, value in source.items() if key not in ("task", "trainer", "tune")}
        config.update(overrides)
        if "optimizer" not in config:
            raise ConfigError(f"optimizer is missing: choose one of {', '.join(registry.available())}.")
        return registry.get(config.pop("optimizer"))(**config)
    config = read_file(source)
    try:
        return from_config(config, **overrides)
    except ConfigError as error:
        raise ConfigError(f"{source}: {error}") from error
