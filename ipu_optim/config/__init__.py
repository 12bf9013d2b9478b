"""Optimizer functions from config files and mappings.

`reading` turns a file into data, `translation` turns that into native options with one of the `dialects`, and
`loading` builds the function. Only the last imports TensorFlow.
"""

from __future__ import annotations

import warnings
from typing import TYPE_CHECKING, Any, Iterable

from ipu_optim.errors import ConfigWarning

if TYPE_CHECKING:
    from ipu_optim.config.reading import Source
    from ipu_optim.factory import OptimizerFunction


def from_config(
    source: Source,
    *,
    dialect: str | None = None,
    key: str | None = None,
    base: Source | None = None,
    total_steps: int | None = None,
    num_examples: int | None = None,
    ignore: Iterable[str] = (),
    **overrides: Any,
) -> OptimizerFunction:
    """Build an optimizer function from a YAML, JSON or TOML file, or from a mapping.

    The function trains as the config does in its own program. A setting that cannot be honoured is refused.

    Args:
        source: A file's path, or a mapping.
        dialect: native, keras, model_garden, graphcore_cnns_tf2, graphcore_bert_tf2, graphcore_cnns, graphcore_bert,
            graphcore_conformer, deepmd or returnn. Unset, it is recognised from the keys.
        key: The block to read, in a file that holds several configs.
        base: A file or mapping that `source` is laid over, such as a Model Garden experiment's defaults.
        total_steps: The run's length in updates. It wins over the config's.
        num_examples: Examples per epoch, for lengths in epochs.
        ignore: Keys to read the config without, such as those that are refused. Dots lead into sections.
        **overrides: Native options, which win over the config's. `optimizer` replaces the algorithm.

    Raises:
        ConfigError: With the file, the line, the key, the value and the fix.

    Example:
        config = {"optimizer": "adam", "learning_rate": 0.001}
        assert ipu_optim.from_config(config, clip_norm=1.0) == ipu_optim.adam(0.001, clip_norm=1.0)
    """
    from ipu_optim.config.loading import load
    from ipu_optim.config.refusals import raise_if_any

    sizes: dict[str, Any] = {"total_steps": total_steps, "num_examples": num_examples}
    loaded = load(source, dialect=dialect, key=key, base=base, ignore=ignore, overrides=overrides, **sizes)
    raise_if_any(loaded.trainer_only)
    for message in loaded.warnings:
        warnings.warn(message, ConfigWarning, stacklevel=2)
    return loaded.function
