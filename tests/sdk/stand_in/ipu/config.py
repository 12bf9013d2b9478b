import copy
import enum
from dataclasses import dataclass, field, replace
from types import SimpleNamespace

import tensorflow as tf

attachable_ipus = 64
"""How many IPUs the machine has. Tests change it."""
_configured = None


class StochasticRoundingBehaviour(enum.Enum):
    OFF = 0
    ON = 1
    REPLICA_IDENTICAL_ONLY = 2


class DeviceConnectionType(enum.Enum):
    ALWAYS = 0
    PRE_COMPILE = 2


class _Closed:
    def __setattr__(self, name, value):
        if name not in self.__dataclass_fields__:
            raise ValueError(f"'{name}' is not a valid attribute of this config.")
        super().__setattr__(name, value)


@dataclass
class _FloatingPointBehaviour(_Closed):
    inv: bool = False
    div0: bool = False
    oflo: bool = False
    nanoo: bool = False
    esr: StochasticRoundingBehaviour = StochasticRoundingBehaviour.OFF
    set_all: bool = False


@dataclass
class _IoTiles(_Closed):
    num_io_tiles: int = 0


@dataclass
class _Optimizations(_Closed):
    maximum_cross_replica_sum_buffer_size: int = 0


@dataclass
class _Experimental(_Closed):
    enable_prng_stability: bool = False


@dataclass
class _Connection(_Closed):
    type: DeviceConnectionType = DeviceConnectionType.ALWAYS
    version: str = ""
    enable_remote_buffers: bool = False


@dataclass
class IPUConfig(_Closed):
    device_connection: _Connection = field(default_factory=_Connection)
    auto_select_ipus: int = 0
    floating_point_behaviour: _FloatingPointBehaviour = field(default_factory=_FloatingPointBehaviour)
    io_tiles: _IoTiles = field(default_factory=_IoTiles)
    optimizations: _Optimizations = field(default_factory=_Optimizations)
    experimental: _Experimental = field(default_factory=_Experimental)
    _process_count: int = 1

    def configure_ipu_system(self, device="cpu"):
        configure_ipu_system(self, device)


def configure_ipu_system(config, device="cpu"):
    global _configured
    if config.auto_select_ipus > attachable_ipus and config.device_connection.type is DeviceConnectionType.ALWAYS:
        raise tf.errors.ResourceExhaustedError(None, None, "Could not attach to any device with these IPUs.")
    _configured = copy.deepcopy(config)
    if config.floating_point_behaviour.set_all:
        on = StochasticRoundingBehaviour.ON
        _configured.floating_point_behaviour = _FloatingPointBehaviour(True, True, True, True, on)


def get_ipu_config(session=None):
    if _configured is None:
        raise RuntimeError("No IPU devices configured.")
    behaviour = _configured.floating_point_behaviour  # The SDK returns a proto, whose enums are numbers.
    return [
        SimpleNamespace(
            **{**vars(_configured), "floating_point_behaviour": replace(behaviour, esr=behaviour.esr.value)},
            device_config=[SimpleNamespace(auto_count=_configured.auto_select_ipus)],
            minimum_remote_tensor_size=128,
            multi_replica_process_count=_configured._process_count,
            enable_experimental_prng_stability=_configured.experimental.enable_prng_stability,
        )
    ]


def reset_ipu_configuration():
    global _configured
    _configured = None
