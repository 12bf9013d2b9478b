"""PopDist's part in configuring the system."""

from __future__ import annotations

from ipu_optim.cpu._engine import arguments
from ipu_optim.cpu._poplar.popdist import _layout
from ipu_optim.cpu.config import IPUConfig


def set_ipu_config(config: IPUConfig, ipus_per_replica: int | None = None, configure_device: bool = True) -> None:
    """Select one replica's IPUs. If `config.auto_select_ipus` is set already, that decides the number of replicas."""
    each = 1 if ipus_per_replica is None else ipus_per_replica
    ipus, *_ = arguments.as_list(config.auto_select_ipus) or [each]
    if each < 1 or ipus % each:
        raise ValueError(f"ipus_per_replica is {each}: give a positive divisor of the {ipus} IPUs.")
    if configure_device and not config.auto_select_ipus and config.select_ipus == []:
        config.auto_select_ipus = ipus
    _layout.current = _layout.Layout(ipus // each, each)
