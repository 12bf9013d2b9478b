"""The CPU fallback: the parts of `tensorflow.python.ipu` that pipelined programs use, on stock TensorFlow."""

from ipu_optim.cpu import (
    _alias,
    config,
    gradient_accumulation,
    ipu_compiler,
    ipu_estimator,
    ipu_infeed_queue,
    ipu_outfeed_queue,
    ipu_pipeline_estimator,
    ipu_run_config,
    ipu_strategy,
    loops,
    ops,
    optimizers,
    scopes,
    utils,
)
from ipu_optim.cpu.ops import (
    cross_replica_ops,
    embedding_ops,
    functional_ops,
    internal_ops,
    nn_ops,
    normalization_ops,
    pipelining_ops,
    rand_ops,
    replication_ops,
)
from ipu_optim.cpu.ops.functional_ops import outlined_function
from ipu_optim.cpu.optimizers import (
    cross_replica_optimizer,
    gradient_accumulation_optimizer,
    ipu_optimizer,
    map_gradient_optimizer,
)

_alias.explain_missing_names()
