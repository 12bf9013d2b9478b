"""The configuration of an estimator's IPUs."""

from __future__ import annotations

import copy
from typing import Any, NamedTuple

from ipu_optim.cpu._compat import estimators
from ipu_optim.cpu._engine import arguments
from ipu_optim.cpu.config import IPUConfig


class _Fields(NamedTuple):
    iterations_per_loop: int
    ipu_options: IPUConfig | None
    num_replicas: int
    num_shards: int
    ordinal: int
    prefetch_depth: int | None


class IPURunConfig(_Fields):
    """`iterations_per_loop` is the number of batches that each replica takes in one `Session.run`."""

    def __new__(
        cls,
        iterations_per_loop: int = 1,
        ipu_options: IPUConfig | None = None,
        num_replicas: int = 1,
        num_shards: int = 1,
        ordinal: int = 0,
        prefetch_depth: int | None = None,
    ) -> IPURunConfig:
        counts = {"iterations_per_loop": iterations_per_loop, "num_replicas": num_replicas, "num_shards": num_shards}
        for key, count in counts.items():
            if count < 1:
                raise ValueError(f"{key} is {count}: give at least 1.")
        needed, selected = num_replicas * num_shards, _ipus_selected(ipu_options, ordinal)
        if selected not in (needed, None):
            raise ValueError(
                f"num_replicas * num_shards is {num_replicas} * {num_shards}, but ipu_options selects {selected} "
                f"IPU(s). Pass an IPUConfig with auto_select_ipus = {needed}."
            )
        return super().__new__(cls, iterations_per_loop, ipu_options, num_replicas, num_shards, ordinal, prefetch_depth)


def _ipus_selected(options: IPUConfig | None, ordinal: int) -> int | None:
    """Return None for a device that is chosen by its hardware id."""
    if options is None:
        return 1
    if not isinstance(options, IPUConfig):
        raise TypeError(f"ipu_options must be an IPUConfig, not a {type(options).__name__}.")
    counts = arguments.as_list(options.auto_select_ipus) or [None] * len(arguments.as_list(options.select_ipus))
    if ordinal >= len(counts):
        raise ValueError(
            f"ordinal is {ordinal}, but ipu_options selects {len(counts)} device(s). Give each a count in "
            "auto_select_ipus."
        )
    return counts[ordinal]


def configure(config: IPURunConfig) -> None:
    """Configure the system, if there are options. Devices that are chosen by id get the IPUs that the run expects."""
    options = copy.deepcopy(config.ipu_options)
    if options is None:
        return
    if not arguments.as_list(options.auto_select_ipus):
        devices = len(arguments.as_list(options.select_ipus))
        options.auto_select_ipus, options.select_ipus = [config.num_replicas * config.num_shards] * devices, []
    options.configure_ipu_system()


class RunConfig(estimators.RunConfig):
    """TensorFlow's `RunConfig`, which takes the other keywords, with an `IPURunConfig`."""

    def __init__(self, ipu_run_config: IPURunConfig | None = None, master: str | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._ipu_run_config, self._given_master = ipu_run_config or IPURunConfig(), master

    @property
    def ipu_run_config(self) -> IPURunConfig:
        return self._ipu_run_config

    @property
    def master(self) -> str:
        return super().master if self._given_master is None else self._given_master
