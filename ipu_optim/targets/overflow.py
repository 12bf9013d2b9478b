"""Making float16 overflow visible on an IPU."""

from __future__ import annotations

import weakref
from typing import Any

from ipu_optim.backend import api

_exposed: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def expose_overflow(config: Any) -> None:
    """Set an `IPUConfig` so that float16 overflow gives NaN, as a dynamic loss scale needs.

    By default an IPU saturates at 65504, which looks finite. This turns `nanoo` on, and turns off `oflo` and
    `inv`: either would stop the run at the first overflow.

    Example:
        config = ipu_optim.ipu.config.IPUConfig()
        ipu_optim.expose_overflow(config)
        assert config.floating_point_behaviour.nanoo
    """
    behaviour = config.floating_point_behaviour
    if behaviour.set_all:  # It would override the other two, so spell out the rest of what it does.
        behaviour.set_all, behaviour.div0 = False, True
        behaviour.esr = api().config.StochasticRoundingBehaviour.ON
    behaviour.nanoo, behaviour.oflo, behaviour.inv = True, False, False
    _exposed[id(config)] = config


def exposed() -> list[Any]:
    """Return those of the configs above that the program still holds.

    A graph is often built before the SDK is configured, and then only they can say how it will be.
    """
    return list(_exposed.values())
