"""The CPU fallback: the parts of `tensorflow.python.ipu` that pipelined programs use, on stock TensorFlow."""

from ipu_optim.cpu import (
    _alias,
    config,
    dataset_benchmark,
    distributed,
    eager,
    gradient_accumulation,
    ipu_compiler,
    ipu_estimator,
    ipu_infeed_queue,
    ipu_outfeed_queue,
    ipu_pipeline_estimator,
    ipu_run_config,
    ipu_session_run_hooks,
    ipu_strategy,
    loops,
    ops,
    optimizers,
    scopes,
    serving,
    utils,
)
from ipu_optim.cpu.ops import (
    all_to_all_op,
    application_compile_op,
    control_flow_ops,
    cross_replica_ops,
    custom_ops,
    embedded_runtime,
    embedding_ops,
    f8_ops,
    functional_ops,
    grad_util_ops,
    image_ops,
    internal_ops,
    math_ops,
    nn_ops,
    normalization_ops,
    op_util,
    pipelining_ops,
    rand_ops,
    reduce_scatter_op,
    replication_ops,
    slicing_ops,
    statistics_ops,
)
from ipu_optim.cpu.ops.functional_ops import outlined_function
from ipu_optim.cpu.optimizers import (
    cross_replica_optimizer,
    gradient_accumulation_optimizer,
    ipu_optimizer,
    map_gradient_optimizer,
)

_alias.explain_missing_names()
