"""Running float16 programs under either arithmetic."""

import numpy as np
import tensorflow as tf

from ipu_optim import ipu
from tests.harness import Runner

Esr = ipu.config.StochasticRoundingBehaviour
FINITE = np.arange(0x7C00, dtype=np.uint16).view(np.float16).astype(np.float64)
"""Every float16 from 0 to 65504, in order."""


def configure(ipus=1, *, stable=False, **switches):
    config = ipu.config.IPUConfig()
    config.auto_select_ipus = ipus
    config.experimental.enable_prng_stability = stable
    for name, value in switches.items():
        setattr(config.floating_point_behaviour, name, value)
    config.configure_ipu_system()


class Device(Runner):
    def program(self, function, *inputs, ipus=1, **switches):
        """Return a function that runs `function(*inputs)` once. The inputs are fed, so that nothing is folded."""
        if not self.graph_mode:
            configure(ipus, **switches)
            traced = tf.function(lambda *xs: _tensors(function(*xs)), autograph=False)
            return lambda: self.read(self.strategy.run(traced, [tf.constant(x) for x in inputs]))
        holders = [tf.compat.v1.placeholder(x.dtype, x.shape) for x in inputs]
        with ipu.scopes.ipu_scope("/device:IPU:0"):
            compiled = ipu.ipu_compiler.compile(function, holders)
        configure(ipus, **switches)
        self.session.run([tf.compat.v1.global_variables_initializer(), self._infeeds])
        single = isinstance(compiled, list) and len(compiled) == 1
        return lambda: self.session.run(compiled[0] if single else compiled, dict(zip(holders, inputs)))


def _tensors(result):
    return None if isinstance(result, tf.Operation) else result


def compute(function, *inputs, mode="function", **options):
    with Device(mode) as device:
        return device.program(function, *inputs, **options)()


def half(*values):
    return np.array(values, np.float16)


def to_half(x):
    return tf.cast(x, tf.float16)


def neighbours(values):
    """Return the float16 at or below each magnitude, and the one at or above it, found by search."""
    size = np.abs(values).astype(np.float64)
    return FINITE[np.searchsorted(FINITE, size, "right") - 1], FINITE[np.searchsorted(FINITE, size, "left")]


def hard_cases():
    """Return float32s at, between and right beside the float16s and their midpoints, of both signs."""
    points = np.concatenate([FINITE, (FINITE[:-1] + FINITE[1:]) / 2, [1e-30, 65519.99]]).astype(np.float32)
    points = np.concatenate(
        [points, np.nextafter(points[1:-1], np.float32(0)), np.nextafter(points[1:-1], np.inf, dtype="f")]
    )
    return np.concatenate([points, -points])
