"""The loss scales at which float16 holds a model's gradients, from those of a few micro-batches in float32."""

from __future__ import annotations

import functools
import math
import threading
from dataclasses import dataclass, field
from typing import Any, Sequence

import numpy as np
import tensorflow as tf

from ipu_optim.cpu import hooks
from ipu_optim.cpu.hooks import Traced
from ipu_optim.device.arithmetic import LARGEST
from ipu_optim.errors import ConfigError
from ipu_optim.planning import flops
from ipu_optim.planning.results import Loss, Window

TOLERATED = 0.001
"""The share of the gradient values that may be lost at the floor."""
_LOWEST, _BINS = -150, 280
"""Bin i counts the values below 2^(i + _LOWEST), down to half of that. They span all of float32."""
_ROUNDS_TO_ZERO = -25
"""float16's least value is 2^-24."""
_MOVES = ("Identity", "IdentityN", "Reshape", "Transpose", "Squeeze", "ExpandDims", "Tile", "BroadcastTo", "Neg")
_SHAPE_ONLY = ("Shape", "ShapeN", "Size", "Rank", "ZerosLike")


@dataclass
class _Site:
    of_weight: bool
    summed: int = 0
    """Over how many micro-batches a float16 accumulator sums it."""
    largest: float = 0.0
    counts: np.ndarray = field(default_factory=lambda: np.zeros(_BINS, np.int64))

    def lost(self, power: int) -> int:
        return int(self.counts[: max(_ROUNDS_TO_ZERO - power - _LOWEST + 1, 0)].sum())


class Gauge:
    def __init__(self) -> None:
        self._sites: dict[str, _Site] = {}
        self._lock = threading.Lock()

    def attach(self, traced: Traced) -> None:
        """Add a backward pass of the unscaled loss to the micro-batch's graph, and record its values."""
        loss, weights = _unscaled_loss(traced), [variable for _, variable in traced.gradients]
        seed = tf.identity(tf.ones_like(loss))
        pairs = [
            (hooks.dense_gradient(g), w) for g, w in zip(tf.gradients(loss, weights, seed), weights) if g is not None
        ]
        tensors = _scaled_with(seed, [gradient for gradient, _ in pairs])
        in_float16 = [x for x in tensors if x.dtype == tf.float16]
        weight_of = {id(_before_casts(gradient)): weight for gradient, weight in pairs}
        stage_of = {op.name: stage.number for stage in traced.stages for op in stage.ops}
        for tensor in in_float16 or tensors:
            if id(tensor) in weight_of:
                self._record(tensor, f"the gradient of {weight_of[id(tensor)].name}", _Site(True))
            elif tensor is seed or tensor.op.type not in _MOVES:
                source = hooks.differentiated_by(tensor.op)
                name = (
                    f"the gradient through {source}, in stage {stage_of[source]}"
                    if source in stage_of
                    else tensor.op.name
                )
                self._record(tensor, "the loss's own gradient" if tensor is seed else name, _Site(False))
        for gradient, weight in (
            pairs if traced.plan.method.name == "SUM" and not tf.is_tensor(traced.plan.count) else ()
        ):
            if hooks.accumulator_dtype(weight, traced.plan.accumulator_dtype) == tf.float16:
                self._record(gradient, f"the sum for {weight.name}", _Site(True, traced.plan.count))

    def _record(self, tensor: tf.Tensor, name: str, site: _Site) -> None:
        hooks.run_on_host(functools.partial(self._add, self._sites.setdefault(name, site)), tf.cast(tensor, tf.float32))

    def _add(self, site: _Site, values: np.ndarray) -> None:
        sizes = np.abs(values[values != 0])
        counts = np.bincount(np.frexp(sizes)[1].ravel() - _LOWEST, minlength=_BINS)
        with self._lock:
            site.counts += counts
            site.largest = float(np.maximum(site.largest, sizes.max(initial=0)))

    def window(self, micro_batches: int) -> Window:
        sites = {name: site for name, site in self._sites.items() if not site.summed}
        for name, site in sites.items():
            if not math.isfinite(site.largest):
                raise ConfigError(
                    f"Even in float32, {name} is not finite, so no loss scale helps. Check the data and the model."
                )
        if not any(site.largest and site.of_weight for site in sites.values()):
            raise ConfigError("All the weights' gradients are zero, so no loss scale can be planned. Use real data.")
        top = max(sites, key=lambda name: sites[name].largest)
        ceiling = _highest_power(sites[top].largest)
        sums = [site.largest * site.summed for site in self._sites.values() if site.summed and site.largest]

        def loss_at(power: int) -> Loss:
            kinds = ([site for site in sites.values() if site.of_weight is kind] for kind in (True, False))
            return Loss(2.0**power, *(_share(own, power) for own in kinds))

        def is_enough(power: int) -> bool:
            loss = loss_at(power)
            return max(loss.of_weights, loss.of_activations) <= TOLERATED

        floor = next(filter(is_enough, range(_LOWEST, -_LOWEST)))
        below = loss_at(floor - 1)
        limiting = [name for name, site in sites.items() if site.of_weight is (below.of_weights > below.of_activations)]
        return Window(
            floor=2.0**floor,
            floor_tensor=max(limiting, key=lambda name: sites[name].lost(floor - 1)),
            ceiling=2.0**ceiling,
            ceiling_tensor=top,
            accumulated_ceiling=2.0 ** min(ceiling, _highest_power(max(sums))) if sums else None,
            underflow=[loss_at(power) for power in range(min(0, ceiling), ceiling + 1)],
            micro_batches=micro_batches,
        )


def _share(sites: Sequence[_Site], power: int) -> float:
    return sum(site.lost(power) for site in sites) / (sum(int(site.counts.sum()) for site in sites) or 1)


def _highest_power(largest: float) -> int:
    return math.floor(math.log2(LARGEST / largest))


def _unscaled_loss(traced: Traced) -> tf.Tensor:
    """Return the loss as the last stage gave it, unless the optimizer function computed it from several values.

    A factory that is given a `weight` multiplies the loss by it.
    """
    result = traced.result
    upstream = flops.needed_for([result.loss])
    sources = [x for x in traced.stages[-1].outputs if x.op in upstream]
    loss = sources[0] if len(sources) == 1 and sources[0].shape == result.loss.shape else result.loss
    weight = getattr(result.opt, "_supplied", {}).get("weight")
    return loss if weight is None else tf.cast(loss, tf.float32) * tf.stop_gradient(tf.cast(weight, tf.float32))


def _scaled_with(seed: tf.Tensor, gradients: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    """Return the values between a backward pass's start and its results. Each is proportional to the loss's scale."""
    needed, found = flops.needed_for(gradients), {id(seed): seed}
    for op in tf.compat.v1.get_default_graph().get_operations():
        if op in needed and op.type not in _SHAPE_ONLY and any(id(x) in found for x in op.inputs):
            found.update((id(x), x) for x in op.outputs if x.dtype.is_floating)
    used = {id(x) for op in needed for x in op.inputs} | set(map(id, gradients))
    return [tensor for key, tensor in found.items() if key in used]


def _before_casts(tensor: Any) -> tf.Tensor:
    while tensor.op.type in ("Cast", *_MOVES):
        tensor = tensor.op.inputs[tensor.value_index]
    return tensor
