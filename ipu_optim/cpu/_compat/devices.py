"""Graphcore's TensorFlow lists IPUs even on a machine that has none: one physical device, and two logical ones."""

from __future__ import annotations

import functools
from typing import Any, Callable

import tensorflow as tf

from ipu_optim._compat.intercepting import intercept

_IPUS = {
    "list_physical_devices": [tf.config.PhysicalDevice("/physical_device:IPU:0", "IPU")],
    "list_logical_devices": [tf.config.LogicalDevice(f"/device:IPU:{ordinal}", "IPU") for ordinal in range(2)],
}


def list_ipus() -> None:
    """This changes only calls that ask for IPUs. Keras 3 turns XLA on if the list of all devices has more than CPUs."""
    configs = {tf.config, tf.compat.v1.config, tf.compat.v2.config}
    for module in configs | {config.experimental for config in configs}:
        for name, ipus in _IPUS.items():
            intercept(module, name, functools.partial(_listed, ipus))


def _listed(ipus: list[Any], stock: Callable[..., Any], device_type: str | None = None) -> list[Any]:
    return list(ipus if device_type == "IPU" else stock(device_type))
