"""Graphcore's automatic loss scaling, which steers by the share of float16 gradients that are nearly too large."""

from __future__ import annotations

import dataclasses
import math
from typing import Any, Iterable, Mapping

import tensorflow as tf

from ipu_optim.cpu._compat import wrapped
from ipu_optim.cpu._compat.wrapped import Pairs
from ipu_optim.cpu.gradient_accumulation import GradientAccumulationReductionMethod as Method
from ipu_optim.cpu.keras.optimizers._wrapper import Wrapper, serializable
from ipu_optim.cpu.keras.optimizers.gradient_accumulation_optimizer import GradientAccumulationOptimizer
from ipu_optim.cpu.ops import statistics_ops


@dataclasses.dataclass(frozen=True)
class _Options:
    initial_loss_scaling_factor: float
    update_frequency: int
    increase_factor: float
    max_loss_scaling_factor: float
    accumulate_statistics_over_update_period: bool
    ratio_threshold: float
    captured_grads_only: bool
    lpf_alpha: float
    histogram_bin_edge: float

    def __post_init__(self) -> None:
        for key in ("initial_loss_scaling_factor", "increase_factor", "max_loss_scaling_factor"):
            if getattr(self, key) < 1 or math.frexp(getattr(self, key))[0] != 0.5:
                raise ValueError(f"{key} is {getattr(self, key)}: give a power of two, 1 or more.")
        if self.update_frequency < 1:
            raise ValueError(f"update_frequency is {self.update_frequency}: give at least 1.")
        if not 0 < self.ratio_threshold < 1:
            raise ValueError(f"ratio_threshold is {self.ratio_threshold}: give more than 0 and less than 1.")
        first_rise = self.initial_loss_scaling_factor * self.increase_factor
        if first_rise >= self.max_loss_scaling_factor:
            raise ValueError(
                f"max_loss_scaling_factor is {self.max_loss_scaling_factor}: give more than {first_rise}, "
                "which is initial_loss_scaling_factor times increase_factor."
            )


_OPTIONS = [field.name for field in dataclasses.fields(_Options)]
_RESETTING = ("captured_grads_only", "lpf_alpha", "histogram_bin_edge")
_READINGS = (
    "loss_scaling_factor",
    "previous_loss_scaling_factor",
    "histogram",
    "normalized_histogram",
    "update_counter",
    "decrease_factor",
)


@serializable
class ALSOptimizer(Wrapper):
    """Scales the loss in `get_gradients` or `minimize`, and unscales in `apply_gradients`.

    It counts the elements of float16 gradients that lie below and above `histogram_bin_edge`. After every
    `update_frequency` updates, the next one divides the scale by `increase_factor` if the share above exceeds
    `ratio_threshold`, and otherwise multiplies it. The scale stays at least 1 and *below* its maximum.

    As on an IPU, no update is skipped, and gradients are not reduced over replicas. The options may be set later.
    """

    supports_captured_grads = True

    def __init__(
        self,
        opt: Any,
        initial_loss_scaling_factor: float = 1,
        update_frequency: int = 8,
        increase_factor: float = 2,
        max_loss_scaling_factor: float = 32768,
        accumulate_statistics_over_update_period: bool = True,
        ratio_threshold: float = 1e-5,
        captured_grads_only: bool = False,
        lpf_alpha: float = 0.0,
        histogram_bin_edge: float = 8192,
        name: str | None = None,
    ) -> None:
        if isinstance(opt, Wrapper):
            raise TypeError(f"opt is a {type(opt).__name__}. Give a plain optimizer: accumulation goes outside.")
        chosen = _Options(
            initial_loss_scaling_factor,
            update_frequency,
            increase_factor,
            max_loss_scaling_factor,
            accumulate_statistics_over_update_period,
            ratio_threshold,
            captured_grads_only,
            lpf_alpha,
            histogram_bin_edge,
        )
        super().__init__(opt, name or type(self).__name__)
        self._options = chosen
        self._live_options = self._add_state("options", _numbers(chosen), "float32")
        self._hist = self._add_state("gradient_histogram", [0, 0], "float32")
        self._n = self._add_state("lsf_update_counter", 0, "int32")
        self._lsf = self._add_state("loss_scaling_factor", chosen.initial_loss_scaling_factor, "float32")
        self._prev_lsf = self._add_state("prev_loss_scaling_factor", chosen.initial_loss_scaling_factor, "float32")

    def __getattr__(self, name: str) -> Any:
        return getattr(self._options, name) if name in _OPTIONS else super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _READINGS:
            raise ValueError(f"{name} can only be read. To start from another scale, set the options and reset().")
        if name not in _OPTIONS:
            super().__setattr__(name, value)
        elif value != getattr(self, name):
            self._options = dataclasses.replace(self._options, **{name: value})
            self._live_options.assign(_numbers(self._options))
            if name in _RESETTING:
                self.reset()

    @property
    def loss_scaling_factor(self) -> tf.Tensor:
        return tf.convert_to_tensor(self._lsf)

    @property
    def previous_loss_scaling_factor(self) -> tf.Tensor:
        """The scale before its last change."""
        return tf.convert_to_tensor(self._prev_lsf)

    @property
    def histogram(self) -> tf.Tensor:
        """The counts below and above the edge, since the scale was last reviewed."""
        return tf.convert_to_tensor(self._hist)

    @property
    def normalized_histogram(self) -> tf.Tensor:
        return statistics_ops.histogram_normalize(self.histogram)

    @property
    def update_counter(self) -> tf.Tensor:
        return tf.convert_to_tensor(self._n)

    @property
    def decrease_factor(self) -> float:
        return 1 / self.increase_factor

    def scale_loss(self, loss: Any) -> Any:
        return (lambda: self.scale_loss(loss())) if callable(loss) else loss * tf.cast(self._lsf, loss.dtype)

    get_scaled_loss = scale_loss

    def apply_gradients(
        self,
        grads_and_vars: Iterable[Any],
        captured_grads: Mapping[str, Any] | None = None,
        global_step: Any = None,
        name: str | None = None,
    ) -> Any:
        """Apply gradients of the scaled loss. `captured_grads` only go into the histogram."""
        scaled = self._begin(grads_and_vars)
        pairs = wrapped.transformed(self._opt, self._unscaled(scaled))
        self._review(scaled, captured_grads)
        return self._update(pairs)

    def reset(self) -> None:
        """Go back to the initial scale, with nothing counted."""
        self._hist.assign([0, 0])
        self._n.assign(0)
        self._lsf.assign(self.initial_loss_scaling_factor)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), **dataclasses.asdict(self._options)}

    def _unscaled(self, pairs: Pairs) -> Pairs:
        return [(gradient / tf.cast(self._lsf, gradient.dtype), weight) for gradient, weight in pairs]

    def _review(self, scaled: Pairs, captured: Mapping[str, Any] | None) -> None:
        """Count this update's gradients, and change the scale if that is due."""
        option = dict(zip(_OPTIONS, tf.unstack(self._live_options)))
        count, scale = self.update_counter, self.loss_scaling_factor
        period = tf.cast(option["update_frequency"], tf.int32)
        due = tf.equal(period, 1) | ((count > 0) & tf.equal(count % period, 0))
        counts = tf.where(due, 1.0, option["accumulate_statistics_over_update_period"])
        of_weights = counts * _histogram([gradient for gradient, _ in scaled], option["histogram_bin_edge"])
        of_activations = counts * _histogram(tf.nest.flatten(captured or []), option["histogram_bin_edge"])
        kept = 1 - option["lpf_alpha"]
        histogram = self.histogram + kept * (1 - option["captured_grads_only"]) * of_weights

        too_many = statistics_ops.histogram_normalize(histogram + of_activations)[1] > option["ratio_threshold"]
        proposed = tf.where(too_many, scale / option["increase_factor"], scale * option["increase_factor"])
        changes = due & (proposed >= 1) & (proposed < option["max_loss_scaling_factor"]) & tf.not_equal(proposed, scale)
        self._prev_lsf.assign(tf.where(changes, scale, self._prev_lsf))
        self._lsf.assign(tf.where(changes, proposed, scale))
        self._hist.assign(tf.where(due, 0.0, histogram + kept * of_activations))
        self._n.assign(tf.where(due, 0, count + 1))


@serializable
class ALSGradientAccumulationOptimizer(GradientAccumulationOptimizer):
    """Unscales each micro-batch's gradients, and accumulates them. It has the readings and options of its ALS.

    The histogram takes the last micro-batch of each update, since a device carries a loop's state once per update.
    """

    supports_captured_grads = True

    def __init__(
        self,
        als_optimizer: ALSOptimizer,
        num_mini_batches: int,
        offload_weight_update_variables: bool | None = None,
        replicated_optimizer_state_sharding: bool | None = False,
        dtype: Any = None,
        reduction_method: Method | str = Method.SUM,
        name: str = "ALSGradientAccumulationOptimizer",
    ) -> None:
        offloading = offload_weight_update_variables, replicated_optimizer_state_sharding
        super().__init__(als_optimizer, num_mini_batches, *offloading, dtype, reduction_method, name)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._opt, name) if name in (*_OPTIONS, *_READINGS) else super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in (*_OPTIONS, *_READINGS):
            setattr(self._opt, name, value)
        else:
            super().__setattr__(name, value)

    @property
    def als_optimizer(self) -> ALSOptimizer:
        return self._opt

    def scale_loss(self, loss: Any) -> Any:
        return self._opt.scale_loss(loss)

    def apply_gradients(  # type: ignore[override]
        self,
        grads_and_vars: Iterable[Any],
        captured_grads: Mapping[str, Any] | None = None,
        name: str | None = None,
        experimental_aggregate_gradients: bool = True,
    ) -> Any:
        scaled = self._begin(grads_and_vars)

        def update(totals: Pairs) -> Any:
            self._opt._review(scaled, captured_grads)
            return self._update(totals)

        return self._accumulate(self._opt._unscaled(scaled), update, aggregate=experimental_aggregate_gradients)

    def _check_kind(self, opt: Any) -> None:
        if not isinstance(opt, ALSOptimizer):
            raise ValueError(f"als_optimizer is a {type(opt).__name__}. Wrap it in an ALSOptimizer first.")


def _numbers(options: _Options) -> list[float]:
    return list(map(float, dataclasses.astuple(options)))


def _histogram(gradients: Iterable[tf.Tensor], edge: tf.Tensor) -> tf.Tensor:
    halves = [tf.reshape(gradient, [-1]) for gradient in gradients if gradient.dtype == tf.float16]
    return sum((statistics_ops.histogram(half, [edge], absolute_of_input=True) for half in halves), tf.zeros(2))
