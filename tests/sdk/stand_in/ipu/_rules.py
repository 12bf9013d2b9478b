"""What Graphcore's compiler refuses. Each check names the file in its driver that the rule comes from."""

import functools

import tensorflow as tf
from tensorflow.python.framework import kernels

from . import _sharding
from ._functions import all_ops, called_by, live_ops
from ._ops import SIGNATURES, payload_of

COLLECTIVES = ("IpuCrossReplicaSum", "IpuCrossReplicaMean")
_DTYPES = (tf.float16, tf.float32, tf.int32, tf.int64, tf.bool, tf.resource)
_STRUCTURAL = ("Placeholder", "NoOp", "PartitionedCall", "StatefulPartitionedCall", *SIGNATURES)


def refuse(error, message):
    raise getattr(tf.errors, f"{error}Error")(None, None, message)


def check(graph, config):
    """Check a program, and return how many replicas it has."""
    ops = list(all_ops(graph))
    pipelines = [op for op in ops if op.type == "Pipeline"]
    for op in ops:
        _check_kernel(op)
        _check_branches(op)
        _check_accumulator(op)
    for op in pipelines:
        _check_data_flow(payload_of(op).graph, payload_of(op).mapping)
    highest = max((max(payload_of(op).mapping) for op in pipelines), default=0)
    replicas, left = divmod(config.auto_select_ipus, 1 << highest.bit_length())
    if left:  # poplar_compiler.cc
        refuse("Internal", f"The program needs {1 << highest.bit_length()} IPUs, or a multiple of that.")
    for op in ops if replicas > 1 and any(payload_of(op).shards for op in pipelines) else ():
        if op.type == "ResourceUpdate" and _sharding.has_scalar_output(payload_of(op).graph):
            refuse("Internal", "A cluster of sharded state has a scalar output, which cannot be gathered.")
    return replicas * config._process_count


def check_count(count, pipeline, config):
    """visitors/pipeline_visitor.cc and visitors/grouped_overlap_pipeline_visitor.cc"""
    stages = len(pipeline.mapping)
    depth = {"Grouped": stages * (2 if pipeline.trains else 1), "Interleaved": stages, "Sequential": 1}
    if pipeline.schedule == "Grouped" and config.io_tiles.num_io_tiles:
        if count < depth["Grouped"] + 2:
            refuse("FailedPrecondition", f"The pipeline needs at least {depth['Grouped'] + 2} iterations.")
    elif count < 1 or count % depth[pipeline.schedule]:
        refuse("FailedPrecondition", f"The pipeline depth must be a multiple of {depth[pipeline.schedule]}.")


@functools.lru_cache(maxsize=None)
def _xla_has(kind):
    _register_xla_kernels()
    return any(kernel.device_type == "XLA_CPU_JIT" for kernel in kernels.get_registered_kernels_for_op(kind).kernel)


@functools.lru_cache(maxsize=None)
def _register_xla_kernels():
    tf.function(lambda x: x + 1, jit_compile=True, autograph=False)(tf.constant(1))


def _check_kernel(op):
    """xla_ipu_common.cc: an IPU has XLA's kernels, for five dtypes."""
    if op.type not in _STRUCTURAL and not _xla_has(op.type):
        refuse("InvalidArgument", f"No registered '{op.type}' OpKernel for XLA_IPU_JIT devices ({op.name}).")
    if op.type.startswith("PopDatastream") and any(x.dtype == tf.int64 for x in (*op.inputs, *op.outputs)):
        refuse("FailedPrecondition", f"A feed cannot carry int64 ({op.name}).")
    for output in op.outputs:
        if output.dtype not in _DTYPES and (op.type, output.dtype) != ("Const", tf.string):
            refuse("InvalidArgument", f"An IPU has no {output.dtype.name} ({op.name}).")


def _check_accumulator(op):
    """passes/gradient_accumulation_verifier.cc: the weight update must read each one."""
    if op.type == "GradientAccumulatorSink":
        for update in op.outputs[0].consumers():
            graph = payload_of(update).graph
            inside = next(inner for outer, inner in zip(update.inputs, graph.inputs) if outer is op.outputs[0])
            if inside.op in live_ops(graph):
                return
        refuse("Internal", f"The gradient accumulation buffer {op.name} has no user.")


def _check_branches(op):
    """A collective that only some replicas might reach would hang them."""
    if op.type in ("If", "StatelessIf"):
        source = op.inputs[0].op
        while source.type in ("Identity", "Squeeze"):
            source = source.inputs[0].op
        inside = any(inner.type in COLLECTIVES for branch in called_by(op) for inner in all_ops(branch))
        if inside and source.type != "IpuAssumeEqualAcrossReplicas":
            refuse("Internal", f"Divergent control flow: {op.name} has a collective in a branch.")


def _check_data_flow(graph, mapping):
    """passes/pipeline_fixer.cc: each op between the stages is moved into one, and must be able to run there."""
    sources, owners = {}, {}

    def sources_of(tensors):
        return set().union(*(sources[tensor.op.name] for tensor in tensors))

    def run_in(stage, needed):
        for kind, which in needed:
            if kind == "input" and owners.setdefault(which, mapping[stage]) != mapping[stage]:
                refuse("Unimplemented", "An input can only be used by pipeline stages on the same IPU.")

    def run_backward(stage, needed):
        run_in(stage, needed)
        if any(kind == "forward" and which != stage for kind, which in needed):
            refuse("Internal", "A forward stage's output reaches only the next stage and its own backward stage.")

    ops = live_ops(graph)
    for op in ops:
        needed = sources[op.name] = sources_of(op.inputs)
        if op.type == "Placeholder" and op.name != graph.inputs[0].op.name:  # The first is the count.
            sources[op.name] = {("input", op.name)}
        elif op.type == "PipelineStage":
            run_in(op.get_attr("stage_id"), needed)
            sources[op.name] = {("forward", op.get_attr("stage_id"))}
        elif op.type == "PipelineStageBackward":
            run_backward(op.get_attr("stage_id"), needed)
            sources[op.name] = {("backward", op.get_attr("stage_id"))}
        elif op.type == "GradientAccumulatorSink" and needed:
            stages = [which for kind, which in needed if kind == "backward"]
            if not stages:  # passes/gradient_accumulation_verifier.cc
                refuse("Internal", "A variable's gradient accumulation buffer may only be used by backward stages.")
            if len({mapping[stage] for stage in stages}) > 1:
                refuse("Unimplemented", "One gradient can only be accumulated by pipeline stages on the same IPU.")
            run_backward(min(stages), needed)
        if op.type != "ResourceUpdate":
            inner = [op, *(inner for called in called_by(op) for inner in all_ops(called))]
            if any(x.type.startswith(("Assign", "ResourceApply")) for x in inner):
                refuse("Internal", f"Assigning a variable outside the weight update is undefined ({op.name}).")
    for update in (op for op in ops if op.type == "ResourceUpdate"):
        for tensor in update.inputs:
            needed = sources[tensor.op.name]
            stageless = needed and all(kind == "input" and which not in owners for kind, which in needed)
            if stageless and tensor.op.type not in ("Placeholder", "ReadVariableOp"):
                refuse("FailedPrecondition", f"The update's input {tensor.name} should have been lowered into a stage.")
