"""Counts taken from the graphs that an optimizer function emits. Nothing is run."""

from __future__ import annotations

from typing import Any, Callable, Sequence

import numpy as np
import tensorflow as tf

from ipu_optim import backend


def _is_collective(op: tf.Operation) -> bool:
    on_fallback = op.type == "Identity" and op.name.rpartition("/")[2].startswith("ipu_optim.sum")
    return on_fallback or op.type in ("IpuCrossReplicaMean", "IpuCrossReplicaSum")


def _handed_to(collective: tf.Operation) -> tf.Tensor:
    """The fallback's own mean widens float16 before its sum, with a cast between two identities."""
    op = collective.inputs[0].op
    is_widened = collective.type == op.type == "Identity" and op.inputs[0].op.type == "Cast"
    return op.inputs[0].op.inputs[0] if is_widened else collective.inputs[0]


def _bytes(tensor: Any) -> int:
    return int(tensor.shape.num_elements() * tensor.dtype.size)


def costs(
    make: Callable[[Sequence[tf.Variable]], Callable[..., Any]], shapes: Sequence[Sequence[int]], dtype: str = "float32"
) -> dict[str, Any]:
    """Trace the optimizer function that `make` returns for some weights, as a pipeline would, and count."""
    counts: dict[str, Any] = {}
    with tf.Graph().as_default():
        weights = [tf.Variable(lambda shape=shape: tf.zeros(shape, dtype)) for shape in shapes]
        function = make(weights)

        @tf.function(jit_compile=backend() != "cpu", autograph=False)
        def step(tokens: tf.Tensor) -> None:
            graph = tf.compat.v1.get_default_graph()
            loss = tf.add_n([tf.reduce_sum(tf.cast(weight, tf.float32)) for weight in weights])
            sizes = [len(graph.get_operations())]
            tf.gradients(loss, weights)
            sizes.append(len(graph.get_operations()))
            output = function(loss, tokens)
            pairs = output.opt.compute_gradients(output.loss, weights, **output.compute_gradients_kwargs)
            counts["micro_batch_ops"] = len(graph.get_operations()) - sizes[1] - (sizes[1] - sizes[0])
            choice = getattr(function, "pipeline_kwargs", {}).get("gradient_accumulation_dtype")
            pairs = [(tf.cast(g, choice(v) if callable(choice) else choice or v.dtype), v) for g, v in pairs]
            counts["held"] = sum(_bytes(g) + _bytes(v) for g, v in pairs if v.shape.rank)
            output.opt.apply_gradients(pairs)

        traced = step.get_concrete_function(tf.TensorSpec([]))
        used = {id(handle) for handle in traced.captured_inputs} - {id(weight.handle) for weight in weights}
        state = [variable for variable in tf.compat.v1.global_variables() if id(variable.handle) in used]
    exchanged = [_bytes(_handed_to(op)) for op in traced.graph.get_operations() if _is_collective(op)]
    parameters = sum(int(np.prod(shape)) for shape in shapes)
    return {
        "micro_batch_ops": counts["micro_batch_ops"],
        "held_per_parameter": counts["held"] / parameters,
        "state_per_parameter": sum(_bytes(variable) for variable in state if variable.shape.rank) / parameters,
        "scalar_state": sum(_bytes(variable) for variable in state if not variable.shape.rank),
        "collectives": len(exchanged),
        "exchanged": sum(exchanged),
        "exchanged_per_parameter": sum(exchanged) / parameters,
    }
