# Written by `make stubs`.
from typing import Any, Callable, Literal, Mapping, Sequence

import tensorflow as tf
from typing_extensions import TypeAlias

from ipu_optim.auditing import audit as audit
from ipu_optim.backend import backend as backend
from ipu_optim.backend import install as install
from ipu_optim.config import from_config as from_config
from ipu_optim.errors import BackendError as BackendError
from ipu_optim.errors import ConfigError as ConfigError
from ipu_optim.errors import ConfigWarning as ConfigWarning
from ipu_optim.errors import IpuWarning as IpuWarning
from ipu_optim.errors import RestoreError as RestoreError
from ipu_optim.errors import WorkerError as WorkerError
from ipu_optim.factory import OptimizerFunction as OptimizerFunction
from ipu_optim.planning import plan as plan
from ipu_optim.registry import available as available
from ipu_optim.registry import get as get
from ipu_optim.registry import register as register
from ipu_optim.replicas.workers import connect as connect
from ipu_optim.spec.slots import Slot as Slot
from ipu_optim.step.rule import UpdateRule as UpdateRule
from ipu_optim.targets.overflow import expose_overflow as expose_overflow

_Output: TypeAlias = Literal["loss", "learning_rate", "global_step", "weight"]
_DType: TypeAlias = Literal["float32", "float16", "bfloat16"] | tf.DType
_Weights: TypeAlias = str | tf.Variable | Sequence[str | tf.Variable]

__version__: str
ipu: Any
"""Graphcore's `tensorflow.python.ipu` if it is installed, and otherwise the CPU fallback."""

def adafactor(
    learning_rate: float | tf.Variable | tf.Tensor | Callable[[tf.Tensor], Any] | Mapping[str, Any] | None = None,
    *,
    decay_exponent: float = 0.8,
    epsilon: float = 1e-30,
    clipping_threshold: float | None = 1.0,
    multiply_by_parameter_scale: bool = True,
    min_parameter_scale: float = 0.001,
    relative_step: bool = False,
    momentum: float | tf.Variable | tf.Tensor | Callable[[tf.Tensor], Any] | Mapping[str, Any] = 0.0,
    factored: bool = True,
    min_dim_size_to_factor: int = 128,
    factored_axes: Literal["longest", "last"] = "longest",
    decay_first: bool = False,
    warmup_steps: int = 0,
    warmup: Mapping[str, Any] | None = None,
    first_step: int = 0,
    total_steps: int | None = None,
    num_examples: int | None = None,
    batch_size: int | None = None,
    outputs: _Output | Sequence[_Output | None] = ("loss",),
    loss_scale: float
    | tf.Variable
    | tf.Tensor
    | Callable[[tf.Tensor], Any]
    | Mapping[str, Any]
    | Literal["dynamic", "auto"]
    | None = None,
    skip_nonfinite: bool | None = None,
    skip_norm: float | tf.Variable | tf.Tensor | Callable[[tf.Tensor], Any] | Mapping[str, Any] | None = None,
    stall_after: int = 50,
    gradient_accumulation_count: int | None = None,
    reduction: Literal["mean", "sum"] = "mean",
    gradient_dtype: Literal["float32", "float16"] | tf.DType = "float32",
    replicas: int | None = None,
    scale_learning_rate: Literal["none", "linear", "sqrt"] = "none",
    learning_rate_factor: float = 1.0,
    clip_norm: float | tf.Variable | tf.Tensor | Callable[[tf.Tensor], Any] | Mapping[str, Any] | None = None,
    clip_tensor_norm: float | None = None,
    clip_value: float | None = None,
    clip_value_first: bool = False,
    weight_decay: float | tf.Variable | tf.Tensor | Callable[[tf.Tensor], Any] | Mapping[str, Any] = 0.0,
    exclude_from_weight_decay: str | Sequence[str] = (),
    decoupled_decay: bool = False,
    decay_with_rate: bool = True,
    l2_regularization: float | tf.Variable | tf.Tensor | Callable[[tf.Tensor], Any] | Mapping[str, Any] = 0.0,
    master_weights: bool | None = None,
    state_dtype: _DType | Mapping[str, _DType] = "float32",
    outline_updates: bool = False,
    moving_average: float | Mapping[str, Any] | None = None,
    var_list: _Weights | Callable[[], _Weights] | None = None,
    groups: Sequence[Mapping[str, Any]] | None = (),
    global_step: tf.Variable | None = None,
) -> OptimizerFunction:
    """Adafactor: `u = g / sqrt(v)`, `w -= rate * (rms(w) * u / max(1, rms(u)) + weight_decay * w)`."""

def adagrad(
    learning_rate: float | tf.Variable | tf.Tensor | Callable[[tf.Tensor], Any] | Mapping[str, Any] | None = None,
    *,
    initial_accumulator_value: float = 0.1,
    epsilon: float = 0.0,
    warmup_steps: int = 0,
    warmup: Mapping[str, Any] | None = None,
    first_step: int = 0,
    total_steps: int | None = None,
    num_examples: int | None = None,
    batch_size: int | None = None,
    outputs: _Output | Sequence[_Output | None] = ("loss",),
    loss_scale: float
    | tf.Variable
    | tf.Tensor
    | Callable[[tf.Tensor], Any]
    | Mapping[str, Any]
    | Literal["dynamic", "auto"]
    | None = None,
    skip_nonfinite: bool | None = None,
    skip_norm: float | tf.Variable | tf.Tensor | Callable[[tf.Tensor], Any] | Mapping[str, Any] | None = None,
    stall_after: int = 50,
    gradient_accumulation_count: int | None = None,
    reduction: Literal["mean", "sum"] = "mean",
    gradient_dtype: Literal["float32", "float16"] | tf.DType = "float32",
    replicas: int | None = None,
    scale_learning_rate: Literal["none", "linear", "sqrt"] = "none",
    learning_rate_factor: float = 1.0,
    clip_norm: float | tf.Variable | tf.Tensor | Callable[[tf.Tensor], Any] | Mapping[str, Any] | None = None,
    clip_tensor_norm: float | None = None,
    clip_value: float | None = None,
    clip_value_first: bool = False,
    weight_decay: float | tf.Variable | tf.Tensor | Callable[[tf.Tensor], Any] | Mapping[str, Any] = 0.0,
    exclude_from_weight_decay: str | Sequence[str] = (),
    decoupled_decay: bool = False,
    decay_with_rate: bool = True,
    l2_regularization: float | tf.Variable | tf.Tensor | Callable[[tf.Tensor], Any] | Mapping[str, Any] = 0.0,
    master_weights: bool | None = None,
    state_dtype: _DType | Mapping[str, _DType] = "float32",
    outline_updates: bool = False,
    moving_average: float | Mapping[str, Any] | None = None,
    var_list: _Weights | Callable[[], _Weights] | None = None,
    groups: Sequence[Mapping[str, Any]] | None = (),
    global_step: tf.Variable | None = None,
) -> OptimizerFunction:
    """Adagrad: `a += g^2`, `w -= rate * g / (sqrt(a) + epsilon)`."""

def adam(
    learning_rate: float | tf.Variable | tf.Tensor | Callable[[tf.Tensor], Any] | Mapping[str, Any] | None = None,
    *,
    beta1: float | tf.Variable | tf.Tensor | Callable[[tf.Tensor], Any] | Mapping[str, Any] = 0.9,
    beta2: float = 0.999,
    epsilon: float = 1e-08,
    amsgrad: bool = False,
    epsilon_after_correction: bool = False,
    warmup_steps: int = 0,
    warmup: Mapping[str, Any] | None = None,
    first_step: int = 0,
    total_steps: int | None = None,
    num_examples: int | None = None,
    batch_size: int | None = None,
    outputs: _Output | Sequence[_Output | None] = ("loss",),
    loss_scale: float
    | tf.Variable
    | tf.Tensor
    | Callable[[tf.Tensor], Any]
    | Mapping[str, Any]
    | Literal["dynamic", "auto"]
    | None = None,
    skip_nonfinite: bool | None = None,
    skip_norm: float | tf.Variable | tf.Tensor | Callable[[tf.Tensor], Any] | Mapping[str, Any] | None = None,
    stall_after: int = 50,
    gradient_accumulation_count: int | None = None,
    reduction: Literal["mean", "sum"] = "mean",
    gradient_dtype: Literal["float32", "float16"] | tf.DType = "float32",
    replicas: int | None = None,
    scale_learning_rate: Literal["none", "linear", "sqrt"] = "none",
    learning_rate_factor: float = 1.0,
    clip_norm: float | tf.Variable | tf.Tensor | Callable[[tf.Tensor], Any] | Mapping[str, Any] | None = None,
    clip_tensor_norm: float | None = None,
    clip_value: float | None = None,
    clip_value_first: bool = False,
    weight_decay: float | tf.Variable | tf.Tensor | Callable[[tf.Tensor], Any] | Mapping[str, Any] = 0.0,
    exclude_from_weight_decay: str | Sequence[str] = (),
    decoupled_decay: bool = False,
    decay_with_rate: bool = True,
    l2_regularization: float | tf.Variable | tf.Tensor | Callable[[tf.Tensor], Any] | Mapping[str, Any] = 0.0,
    master_weights: bool | None = None,
    state_dtype: _DType | Mapping[str, _DType] = "float32",
    outline_updates: bool = False,
    moving_average: float | Mapping[str, Any] | None = None,
    var_list: _Weights | Callable[[], _Weights] | None = None,
    groups: Sequence[Mapping[str, Any]] | None = (),
    global_step: tf.Variable | None = None,
) -> OptimizerFunction:
    """TensorFlow's Adam: `w -= rate * sqrt(1 - beta2^t) / (1 - beta1^t) * m / (sqrt(v) + epsilon)`."""

def adaml(
    learning_rate: float | tf.Variable | tf.Tensor | Callable[[tf.Tensor], Any] | Mapping[str, Any] | None = None,
    *,
    beta1: float | tf.Variable | tf.Tensor | Callable[[tf.Tensor], Any] | Mapping[str, Any] = 0.9,
    beta2: float = 0.999,
    epsilon: float = 1e-06,
    warmup_steps: int = 0,
    warmup: Mapping[str, Any] | None = None,
    first_step: int = 0,
    total_steps: int | None = None,
    num_examples: int | None = None,
    batch_size: int | None = None,
    outputs: _Output | Sequence[_Output | None] = ("loss",),
    loss_scale: float
    | tf.Variable
    | tf.Tensor
    | Callable[[tf.Tensor], Any]
    | Mapping[str, Any]
    | Literal["dynamic", "auto"]
    | None = None,
    skip_nonfinite: bool | None = None,
    skip_norm: float | tf.Variable | tf.Tensor | Callable[[tf.Tensor], Any] | Mapping[str, Any] | None = None,
    stall_after: int = 50,
    gradient_accumulation_count: int | None = None,
    reduction: Literal["mean", "sum"] = "mean",
    gradient_dtype: Literal["float32", "float16"] | tf.DType = "float32",
    replicas: int | None = None,
    scale_learning_rate: Literal["none", "linear", "sqrt"] = "none",
    learning_rate_factor: float = 1.0,
    clip_norm: float | tf.Variable | tf.Tensor | Callable[[tf.Tensor], Any] | Mapping[str, Any] | None = None,
    clip_tensor_norm: float | None = None,
    clip_value: float | None = None,
    clip_value_first: bool = False,
    weight_decay: float | tf.Variable | tf.Tensor | Callable[[tf.Tensor], Any] | Mapping[str, Any] = 0.0,
    exclude_from_weight_decay: str | Sequence[str] = (),
    decoupled_decay: bool = False,
    decay_with_rate: bool = True,
    l2_regularization: float | tf.Variable | tf.Tensor | Callable[[tf.Tensor], Any] | Mapping[str, Any] = 0.0,
    master_weights: bool | None = None,
    state_dtype: _DType | Mapping[str, _DType] = "float32",
    outline_updates: bool = False,
    moving_average: float | Mapping[str, Any] | None = None,
    var_list: _Weights | Callable[[], _Weights] | None = None,
    groups: Sequence[Mapping[str, Any]] | None = (),
    global_step: tf.Variable | None = None,
) -> OptimizerFunction:
    """Graphcore's loss-scaling Adam, which has no bias correction: `w -= rate * m / (sqrt(v) + epsilon)`."""

def adamw(
    learning_rate: float | tf.Variable | tf.Tensor | Callable[[tf.Tensor], Any] | Mapping[str, Any] | None = None,
    *,
    beta1: float | tf.Variable | tf.Tensor | Callable[[tf.Tensor], Any] | Mapping[str, Any] = 0.9,
    beta2: float = 0.999,
    epsilon: float = 1e-08,
    amsgrad: bool = False,
    bias_correction: bool = True,
    epsilon_after_correction: bool = False,
    warmup_steps: int = 0,
    warmup: Mapping[str, Any] | None = None,
    first_step: int = 0,
    total_steps: int | None = None,
    num_examples: int | None = None,
    batch_size: int | None = None,
    outputs: _Output | Sequence[_Output | None] = ("loss",),
    loss_scale: float
    | tf.Variable
    | tf.Tensor
    | Callable[[tf.Tensor], Any]
    | Mapping[str, Any]
    | Literal["dynamic", "auto"]
    | None = None,
    skip_nonfinite: bool | None = None,
    skip_norm: float | tf.Variable | tf.Tensor | Callable[[tf.Tensor], Any] | Mapping[str, Any] | None = None,
    stall_after: int = 50,
    gradient_accumulation_count: int | None = None,
    reduction: Literal["mean", "sum"] = "mean",
    gradient_dtype: Literal["float32", "float16"] | tf.DType = "float32",
    replicas: int | None = None,
    scale_learning_rate: Literal["none", "linear", "sqrt"] = "none",
    learning_rate_factor: float = 1.0,
    clip_norm: float | tf.Variable | tf.Tensor | Callable[[tf.Tensor], Any] | Mapping[str, Any] | None = None,
    clip_tensor_norm: float | None = None,
    clip_value: float | None = None,
    clip_value_first: bool = False,
    weight_decay: float | tf.Variable | tf.Tensor | Callable[[tf.Tensor], Any] | Mapping[str, Any] = 0.0,
    exclude_from_weight_decay: str | Sequence[str] = (),
    decoupled_decay: bool = False,
    decay_with_rate: bool = True,
    l2_regularization: float | tf.Variable | tf.Tensor | Callable[[tf.Tensor], Any] | Mapping[str, Any] = 0.0,
    master_weights: bool | None = None,
    state_dtype: _DType | Mapping[str, _DType] = "float32",
    outline_updates: bool = False,
    moving_average: float | Mapping[str, Any] | None = None,
    var_list: _Weights | Callable[[], _Weights] | None = None,
    groups: Sequence[Mapping[str, Any]] | None = (),
    global_step: tf.Variable | None = None,
) -> OptimizerFunction:
    """Adam with decoupled weight decay: Adam's step, and `w -= rate * weight_decay * w`."""

def lamb(
    learning_rate: float | tf.Variable | tf.Tensor | Callable[[tf.Tensor], Any] | Mapping[str, Any] | None = None,
    *,
    beta1: float | tf.Variable | tf.Tensor | Callable[[tf.Tensor], Any] | Mapping[str, Any] = 0.9,
    beta2: float = 0.999,
    epsilon: float = 1e-06,
    bias_correction: bool = True,
    exclude_from_layer_adaptation: str | Sequence[str] | None = None,
    fused_qkv: str | Sequence[str] = (),
    decay_first: bool = False,
    warmup_steps: int = 0,
    warmup: Mapping[str, Any] | None = None,
    first_step: int = 0,
    total_steps: int | None = None,
    num_examples: int | None = None,
    batch_size: int | None = None,
    outputs: _Output | Sequence[_Output | None] = ("loss",),
    loss_scale: float
    | tf.Variable
    | tf.Tensor
    | Callable[[tf.Tensor], Any]
    | Mapping[str, Any]
    | Literal["dynamic", "auto"]
    | None = None,
    skip_nonfinite: bool | None = None,
    skip_norm: float | tf.Variable | tf.Tensor | Callable[[tf.Tensor], Any] | Mapping[str, Any] | None = None,
    stall_after: int = 50,
    gradient_accumulation_count: int | None = None,
    reduction: Literal["mean", "sum"] = "mean",
    gradient_dtype: Literal["float32", "float16"] | tf.DType = "float32",
    replicas: int | None = None,
    scale_learning_rate: Literal["none", "linear", "sqrt"] = "none",
    learning_rate_factor: float = 1.0,
    clip_norm: float | tf.Variable | tf.Tensor | Callable[[tf.Tensor], Any] | Mapping[str, Any] | None = None,
    clip_tensor_norm: float | None = None,
    clip_value: float | None = None,
    clip_value_first: bool = False,
    weight_decay: float | tf.Variable | tf.Tensor | Callable[[tf.Tensor], Any] | Mapping[str, Any] = 0.0,
    exclude_from_weight_decay: str | Sequence[str] = (),
    decoupled_decay: bool = False,
    decay_with_rate: bool = True,
    l2_regularization: float | tf.Variable | tf.Tensor | Callable[[tf.Tensor], Any] | Mapping[str, Any] = 0.0,
    master_weights: bool | None = None,
    state_dtype: _DType | Mapping[str, _DType] = "float32",
    outline_updates: bool = False,
    moving_average: float | Mapping[str, Any] | None = None,
    var_list: _Weights | Callable[[], _Weights] | None = None,
    groups: Sequence[Mapping[str, Any]] | None = (),
    global_step: tf.Variable | None = None,
) -> OptimizerFunction:
    """LAMB: `u = m / (sqrt(v) + epsilon) + weight_decay * w`, `w -= rate * norm(w) / norm(u) * u`."""

def lars(
    learning_rate: float | tf.Variable | tf.Tensor | Callable[[tf.Tensor], Any] | Mapping[str, Any] | None = None,
    *,
    momentum: float | tf.Variable | tf.Tensor | Callable[[tf.Tensor], Any] | Mapping[str, Any] = 0.9,
    trust_coefficient: float = 0.001,
    epsilon: float = 0.0,
    nesterov: bool = False,
    rate_in_momentum: bool = True,
    denominator: Literal["norm_of_sum", "sum_of_norms"] = "norm_of_sum",
    exclude_from_layer_adaptation: str | Sequence[str] | None = None,
    gradient_decay: float = 0.0,
    exclude_from_gradient_decay: str | Sequence[str] = (),
    warmup_steps: int = 0,
    warmup: Mapping[str, Any] | None = None,
    first_step: int = 0,
    total_steps: int | None = None,
    num_examples: int | None = None,
    batch_size: int | None = None,
    outputs: _Output | Sequence[_Output | None] = ("loss",),
    loss_scale: float
    | tf.Variable
    | tf.Tensor
    | Callable[[tf.Tensor], Any]
    | Mapping[str, Any]
    | Literal["dynamic", "auto"]
    | None = None,
    skip_nonfinite: bool | None = None,
    skip_norm: float | tf.Variable | tf.Tensor | Callable[[tf.Tensor], Any] | Mapping[str, Any] | None = None,
    stall_after: int = 50,
    gradient_accumulation_count: int | None = None,
    reduction: Literal["mean", "sum"] = "mean",
    gradient_dtype: Literal["float32", "float16"] | tf.DType = "float32",
    replicas: int | None = None,
    scale_learning_rate: Literal["none", "linear", "sqrt"] = "none",
    learning_rate_factor: float = 1.0,
    clip_norm: float | tf.Variable | tf.Tensor | Callable[[tf.Tensor], Any] | Mapping[str, Any] | None = None,
    clip_tensor_norm: float | None = None,
    clip_value: float | None = None,
    clip_value_first: bool = False,
    weight_decay: float | tf.Variable | tf.Tensor | Callable[[tf.Tensor], Any] | Mapping[str, Any] = 0.0,
    exclude_from_weight_decay: str | Sequence[str] = (),
    decoupled_decay: bool = False,
    decay_with_rate: bool = True,
    l2_regularization: float | tf.Variable | tf.Tensor | Callable[[tf.Tensor], Any] | Mapping[str, Any] = 0.0,
    master_weights: bool | None = None,
    state_dtype: _DType | Mapping[str, _DType] = "float32",
    outline_updates: bool = False,
    moving_average: float | Mapping[str, Any] | None = None,
    var_list: _Weights | Callable[[], _Weights] | None = None,
    groups: Sequence[Mapping[str, Any]] | None = (),
    global_step: tf.Variable | None = None,
) -> OptimizerFunction:
    """LARS: momentum on `u = g + weight_decay * w`, at `rate * trust_coefficient * norm(w) / norm(u)`."""

def lion(
    learning_rate: float | tf.Variable | tf.Tensor | Callable[[tf.Tensor], Any] | Mapping[str, Any] | None = None,
    *,
    beta1: float | tf.Variable | tf.Tensor | Callable[[tf.Tensor], Any] | Mapping[str, Any] = 0.9,
    beta2: float = 0.99,
    warmup_steps: int = 0,
    warmup: Mapping[str, Any] | None = None,
    first_step: int = 0,
    total_steps: int | None = None,
    num_examples: int | None = None,
    batch_size: int | None = None,
    outputs: _Output | Sequence[_Output | None] = ("loss",),
    loss_scale: float
    | tf.Variable
    | tf.Tensor
    | Callable[[tf.Tensor], Any]
    | Mapping[str, Any]
    | Literal["dynamic", "auto"]
    | None = None,
    skip_nonfinite: bool | None = None,
    skip_norm: float | tf.Variable | tf.Tensor | Callable[[tf.Tensor], Any] | Mapping[str, Any] | None = None,
    stall_after: int = 50,
    gradient_accumulation_count: int | None = None,
    reduction: Literal["mean", "sum"] = "mean",
    gradient_dtype: Literal["float32", "float16"] | tf.DType = "float32",
    replicas: int | None = None,
    scale_learning_rate: Literal["none", "linear", "sqrt"] = "none",
    learning_rate_factor: float = 1.0,
    clip_norm: float | tf.Variable | tf.Tensor | Callable[[tf.Tensor], Any] | Mapping[str, Any] | None = None,
    clip_tensor_norm: float | None = None,
    clip_value: float | None = None,
    clip_value_first: bool = False,
    weight_decay: float | tf.Variable | tf.Tensor | Callable[[tf.Tensor], Any] | Mapping[str, Any] = 0.0,
    exclude_from_weight_decay: str | Sequence[str] = (),
    decoupled_decay: bool = False,
    decay_with_rate: bool = True,
    l2_regularization: float | tf.Variable | tf.Tensor | Callable[[tf.Tensor], Any] | Mapping[str, Any] = 0.0,
    master_weights: bool | None = None,
    state_dtype: _DType | Mapping[str, _DType] = "float32",
    outline_updates: bool = False,
    moving_average: float | Mapping[str, Any] | None = None,
    var_list: _Weights | Callable[[], _Weights] | None = None,
    groups: Sequence[Mapping[str, Any]] | None = (),
    global_step: tf.Variable | None = None,
) -> OptimizerFunction:
    """Lion: `w -= rate * (sign(beta1 * m + (1 - beta1) * g) + weight_decay * w)`, with half of Adam's state."""

def muon(
    learning_rate: float | tf.Variable | tf.Tensor | Callable[[tf.Tensor], Any] | Mapping[str, Any] | None = None,
    *,
    momentum: float | tf.Variable | tf.Tensor | Callable[[tf.Tensor], Any] | Mapping[str, Any] = 0.95,
    nesterov: bool = True,
    ns_steps: int = 5,
    scaling: Literal["original", "match_rms_adamw"] = "original",
    adam_rate_scale: float = 1.0,
    beta1: float | tf.Variable | tf.Tensor | Callable[[tf.Tensor], Any] | Mapping[str, Any] = 0.9,
    beta2: float = 0.999,
    epsilon: float = 1e-08,
    warmup_steps: int = 0,
    warmup: Mapping[str, Any] | None = None,
    first_step: int = 0,
    total_steps: int | None = None,
    num_examples: int | None = None,
    batch_size: int | None = None,
    outputs: _Output | Sequence[_Output | None] = ("loss",),
    loss_scale: float
    | tf.Variable
    | tf.Tensor
    | Callable[[tf.Tensor], Any]
    | Mapping[str, Any]
    | Literal["dynamic", "auto"]
    | None = None,
    skip_nonfinite: bool | None = None,
    skip_norm: float | tf.Variable | tf.Tensor | Callable[[tf.Tensor], Any] | Mapping[str, Any] | None = None,
    stall_after: int = 50,
    gradient_accumulation_count: int | None = None,
    reduction: Literal["mean", "sum"] = "mean",
    gradient_dtype: Literal["float32", "float16"] | tf.DType = "float32",
    replicas: int | None = None,
    scale_learning_rate: Literal["none", "linear", "sqrt"] = "none",
    learning_rate_factor: float = 1.0,
    clip_norm: float | tf.Variable | tf.Tensor | Callable[[tf.Tensor], Any] | Mapping[str, Any] | None = None,
    clip_tensor_norm: float | None = None,
    clip_value: float | None = None,
    clip_value_first: bool = False,
    weight_decay: float | tf.Variable | tf.Tensor | Callable[[tf.Tensor], Any] | Mapping[str, Any] = 0.0,
    exclude_from_weight_decay: str | Sequence[str] = (),
    decoupled_decay: bool = False,
    decay_with_rate: bool = True,
    l2_regularization: float | tf.Variable | tf.Tensor | Callable[[tf.Tensor], Any] | Mapping[str, Any] = 0.0,
    master_weights: bool | None = None,
    state_dtype: _DType | Mapping[str, _DType] = "float32",
    outline_updates: bool = False,
    moving_average: float | Mapping[str, Any] | None = None,
    var_list: _Weights | Callable[[], _Weights] | None = None,
    groups: Sequence[Mapping[str, Any]] | None = (),
    global_step: tf.Variable | None = None,
) -> OptimizerFunction:
    """Muon: a matrix steps along its momentum, with the singular values brought near 1. Other weights get AdamW."""

def nadam(
    learning_rate: float | tf.Variable | tf.Tensor | Callable[[tf.Tensor], Any] | Mapping[str, Any] | None = None,
    *,
    beta1: float | tf.Variable | tf.Tensor | Callable[[tf.Tensor], Any] | Mapping[str, Any] = 0.9,
    beta2: float = 0.999,
    epsilon: float = 1e-08,
    momentum_decay: float | None = None,
    warmup_steps: int = 0,
    warmup: Mapping[str, Any] | None = None,
    first_step: int = 0,
    total_steps: int | None = None,
    num_examples: int | None = None,
    batch_size: int | None = None,
    outputs: _Output | Sequence[_Output | None] = ("loss",),
    loss_scale: float
    | tf.Variable
    | tf.Tensor
    | Callable[[tf.Tensor], Any]
    | Mapping[str, Any]
    | Literal["dynamic", "auto"]
    | None = None,
    skip_nonfinite: bool | None = None,
    skip_norm: float | tf.Variable | tf.Tensor | Callable[[tf.Tensor], Any] | Mapping[str, Any] | None = None,
    stall_after: int = 50,
    gradient_accumulation_count: int | None = None,
    reduction: Literal["mean", "sum"] = "mean",
    gradient_dtype: Literal["float32", "float16"] | tf.DType = "float32",
    replicas: int | None = None,
    scale_learning_rate: Literal["none", "linear", "sqrt"] = "none",
    learning_rate_factor: float = 1.0,
    clip_norm: float | tf.Variable | tf.Tensor | Callable[[tf.Tensor], Any] | Mapping[str, Any] | None = None,
    clip_tensor_norm: float | None = None,
    clip_value: float | None = None,
    clip_value_first: bool = False,
    weight_decay: float | tf.Variable | tf.Tensor | Callable[[tf.Tensor], Any] | Mapping[str, Any] = 0.0,
    exclude_from_weight_decay: str | Sequence[str] = (),
    decoupled_decay: bool = False,
    decay_with_rate: bool = True,
    l2_regularization: float | tf.Variable | tf.Tensor | Callable[[tf.Tensor], Any] | Mapping[str, Any] = 0.0,
    master_weights: bool | None = None,
    state_dtype: _DType | Mapping[str, _DType] = "float32",
    outline_updates: bool = False,
    moving_average: float | Mapping[str, Any] | None = None,
    var_list: _Weights | Callable[[], _Weights] | None = None,
    groups: Sequence[Mapping[str, Any]] | None = (),
    global_step: tf.Variable | None = None,
) -> OptimizerFunction:
    """Nadam as in TensorFlow 1 and RETURNN: Adam with `beta1 * m + (1 - beta1) * g` in place of `m`."""

def rmsprop(
    learning_rate: float | tf.Variable | tf.Tensor | Callable[[tf.Tensor], Any] | Mapping[str, Any] | None = None,
    *,
    decay: float = 0.9,
    momentum: float | tf.Variable | tf.Tensor | Callable[[tf.Tensor], Any] | Mapping[str, Any] = 0.0,
    epsilon: float = 1e-10,
    centered: bool = False,
    initial_mean_square: float = 1.0,
    epsilon_inside_root: bool = True,
    rate_in_momentum: bool = True,
    warmup_steps: int = 0,
    warmup: Mapping[str, Any] | None = None,
    first_step: int = 0,
    total_steps: int | None = None,
    num_examples: int | None = None,
    batch_size: int | None = None,
    outputs: _Output | Sequence[_Output | None] = ("loss",),
    loss_scale: float
    | tf.Variable
    | tf.Tensor
    | Callable[[tf.Tensor], Any]
    | Mapping[str, Any]
    | Literal["dynamic", "auto"]
    | None = None,
    skip_nonfinite: bool | None = None,
    skip_norm: float | tf.Variable | tf.Tensor | Callable[[tf.Tensor], Any] | Mapping[str, Any] | None = None,
    stall_after: int = 50,
    gradient_accumulation_count: int | None = None,
    reduction: Literal["mean", "sum"] = "mean",
    gradient_dtype: Literal["float32", "float16"] | tf.DType = "float32",
    replicas: int | None = None,
    scale_learning_rate: Literal["none", "linear", "sqrt"] = "none",
    learning_rate_factor: float = 1.0,
    clip_norm: float | tf.Variable | tf.Tensor | Callable[[tf.Tensor], Any] | Mapping[str, Any] | None = None,
    clip_tensor_norm: float | None = None,
    clip_value: float | None = None,
    clip_value_first: bool = False,
    weight_decay: float | tf.Variable | tf.Tensor | Callable[[tf.Tensor], Any] | Mapping[str, Any] = 0.0,
    exclude_from_weight_decay: str | Sequence[str] = (),
    decoupled_decay: bool = False,
    decay_with_rate: bool = True,
    l2_regularization: float | tf.Variable | tf.Tensor | Callable[[tf.Tensor], Any] | Mapping[str, Any] = 0.0,
    master_weights: bool | None = None,
    state_dtype: _DType | Mapping[str, _DType] = "float32",
    outline_updates: bool = False,
    moving_average: float | Mapping[str, Any] | None = None,
    var_list: _Weights | Callable[[], _Weights] | None = None,
    groups: Sequence[Mapping[str, Any]] | None = (),
    global_step: tf.Variable | None = None,
) -> OptimizerFunction:
    """RMSProp as in TensorFlow 1: `a = momentum * a + rate * g / sqrt(rms + epsilon)`, `w -= a`."""

def schedule_free_adamw(
    learning_rate: float | tf.Variable | tf.Tensor | Callable[[tf.Tensor], Any] | Mapping[str, Any] | None = None,
    *,
    beta1: float | tf.Variable | tf.Tensor | Callable[[tf.Tensor], Any] | Mapping[str, Any] = 0.9,
    beta2: float = 0.999,
    epsilon: float = 1e-08,
    weight_lr_power: float = 2.0,
    warmup_steps: int = 0,
    warmup: Mapping[str, Any] | None = None,
    first_step: int = 0,
    total_steps: int | None = None,
    num_examples: int | None = None,
    batch_size: int | None = None,
    outputs: _Output | Sequence[_Output | None] = ("loss",),
    loss_scale: float
    | tf.Variable
    | tf.Tensor
    | Callable[[tf.Tensor], Any]
    | Mapping[str, Any]
    | Literal["dynamic", "auto"]
    | None = None,
    skip_nonfinite: bool | None = None,
    skip_norm: float | tf.Variable | tf.Tensor | Callable[[tf.Tensor], Any] | Mapping[str, Any] | None = None,
    stall_after: int = 50,
    gradient_accumulation_count: int | None = None,
    reduction: Literal["mean", "sum"] = "mean",
    gradient_dtype: Literal["float32", "float16"] | tf.DType = "float32",
    replicas: int | None = None,
    scale_learning_rate: Literal["none", "linear", "sqrt"] = "none",
    learning_rate_factor: float = 1.0,
    clip_norm: float | tf.Variable | tf.Tensor | Callable[[tf.Tensor], Any] | Mapping[str, Any] | None = None,
    clip_tensor_norm: float | None = None,
    clip_value: float | None = None,
    clip_value_first: bool = False,
    weight_decay: float | tf.Variable | tf.Tensor | Callable[[tf.Tensor], Any] | Mapping[str, Any] = 0.0,
    exclude_from_weight_decay: str | Sequence[str] = (),
    decoupled_decay: bool = False,
    decay_with_rate: bool = True,
    l2_regularization: float | tf.Variable | tf.Tensor | Callable[[tf.Tensor], Any] | Mapping[str, Any] = 0.0,
    master_weights: bool | None = None,
    state_dtype: _DType | Mapping[str, _DType] = "float32",
    outline_updates: bool = False,
    moving_average: float | Mapping[str, Any] | None = None,
    var_list: _Weights | Callable[[], _Weights] | None = None,
    groups: Sequence[Mapping[str, Any]] | None = (),
    global_step: tf.Variable | None = None,
) -> OptimizerFunction:
    """Schedule-free AdamW: `z -= rate * (g / (sqrt(v) + epsilon) + weight_decay * w)`, `x` is the mean of all `z`."""

def sgd(
    learning_rate: float | tf.Variable | tf.Tensor | Callable[[tf.Tensor], Any] | Mapping[str, Any] | None = None,
    *,
    warmup_steps: int = 0,
    warmup: Mapping[str, Any] | None = None,
    first_step: int = 0,
    total_steps: int | None = None,
    num_examples: int | None = None,
    batch_size: int | None = None,
    outputs: _Output | Sequence[_Output | None] = ("loss",),
    loss_scale: float
    | tf.Variable
    | tf.Tensor
    | Callable[[tf.Tensor], Any]
    | Mapping[str, Any]
    | Literal["dynamic", "auto"]
    | None = None,
    skip_nonfinite: bool | None = None,
    skip_norm: float | tf.Variable | tf.Tensor | Callable[[tf.Tensor], Any] | Mapping[str, Any] | None = None,
    stall_after: int = 50,
    gradient_accumulation_count: int | None = None,
    reduction: Literal["mean", "sum"] = "mean",
    gradient_dtype: Literal["float32", "float16"] | tf.DType = "float32",
    replicas: int | None = None,
    scale_learning_rate: Literal["none", "linear", "sqrt"] = "none",
    learning_rate_factor: float = 1.0,
    clip_norm: float | tf.Variable | tf.Tensor | Callable[[tf.Tensor], Any] | Mapping[str, Any] | None = None,
    clip_tensor_norm: float | None = None,
    clip_value: float | None = None,
    clip_value_first: bool = False,
    weight_decay: float | tf.Variable | tf.Tensor | Callable[[tf.Tensor], Any] | Mapping[str, Any] = 0.0,
    exclude_from_weight_decay: str | Sequence[str] = (),
    decoupled_decay: bool = False,
    decay_with_rate: bool = True,
    l2_regularization: float | tf.Variable | tf.Tensor | Callable[[tf.Tensor], Any] | Mapping[str, Any] = 0.0,
    master_weights: bool | None = None,
    state_dtype: _DType | Mapping[str, _DType] = "float32",
    outline_updates: bool = False,
    moving_average: float | Mapping[str, Any] | None = None,
    var_list: _Weights | Callable[[], _Weights] | None = None,
    groups: Sequence[Mapping[str, Any]] | None = (),
    global_step: tf.Variable | None = None,
) -> OptimizerFunction:
    """Gradient descent: `w -= rate * g`."""

def sgdm(
    learning_rate: float | tf.Variable | tf.Tensor | Callable[[tf.Tensor], Any] | Mapping[str, Any] | None = None,
    *,
    momentum: float | tf.Variable | tf.Tensor | Callable[[tf.Tensor], Any] | Mapping[str, Any] = 0.9,
    nesterov: bool = False,
    rate_in_momentum: bool = False,
    warmup_steps: int = 0,
    warmup: Mapping[str, Any] | None = None,
    first_step: int = 0,
    total_steps: int | None = None,
    num_examples: int | None = None,
    batch_size: int | None = None,
    outputs: _Output | Sequence[_Output | None] = ("loss",),
    loss_scale: float
    | tf.Variable
    | tf.Tensor
    | Callable[[tf.Tensor], Any]
    | Mapping[str, Any]
    | Literal["dynamic", "auto"]
    | None = None,
    skip_nonfinite: bool | None = None,
    skip_norm: float | tf.Variable | tf.Tensor | Callable[[tf.Tensor], Any] | Mapping[str, Any] | None = None,
    stall_after: int = 50,
    gradient_accumulation_count: int | None = None,
    reduction: Literal["mean", "sum"] = "mean",
    gradient_dtype: Literal["float32", "float16"] | tf.DType = "float32",
    replicas: int | None = None,
    scale_learning_rate: Literal["none", "linear", "sqrt"] = "none",
    learning_rate_factor: float = 1.0,
    clip_norm: float | tf.Variable | tf.Tensor | Callable[[tf.Tensor], Any] | Mapping[str, Any] | None = None,
    clip_tensor_norm: float | None = None,
    clip_value: float | None = None,
    clip_value_first: bool = False,
    weight_decay: float | tf.Variable | tf.Tensor | Callable[[tf.Tensor], Any] | Mapping[str, Any] = 0.0,
    exclude_from_weight_decay: str | Sequence[str] = (),
    decoupled_decay: bool = False,
    decay_with_rate: bool = True,
    l2_regularization: float | tf.Variable | tf.Tensor | Callable[[tf.Tensor], Any] | Mapping[str, Any] = 0.0,
    master_weights: bool | None = None,
    state_dtype: _DType | Mapping[str, _DType] = "float32",
    outline_updates: bool = False,
    moving_average: float | Mapping[str, Any] | None = None,
    var_list: _Weights | Callable[[], _Weights] | None = None,
    groups: Sequence[Mapping[str, Any]] | None = (),
    global_step: tf.Variable | None = None,
) -> OptimizerFunction:
    """Momentum as in TensorFlow 1: `a = momentum * a + g`, `w -= rate * a`."""
