"""The graph of layer calls behind a Keras model. Importing this module imports Keras."""

from __future__ import annotations

import contextlib
from typing import Any, Iterator, NamedTuple, Sequence

import tensorflow as tf

from ipu_optim._compat.keras import IS_KERAS_3, inside, keras

Functional = inside("models.functional" if IS_KERAS_3 else "engine.functional").Functional
Node = inside("ops.node" if IS_KERAS_3 else "engine.node").Node
_KerasTensor = keras.KerasTensor if IS_KERAS_3 else inside("engine.keras_tensor").KerasTensor


class Call(NamedTuple):
    """One call of a layer, or of one of Keras 3's operations, on symbolic tensors."""

    node: Any
    layer: Any
    args: Any
    kwargs: dict[str, Any]
    outputs: list[Any]

    @classmethod
    def of(cls, node: Any) -> Call:
        if IS_KERAS_3:
            return cls(node, node.operation, node.arguments.args, node.arguments.kwargs, node.outputs)
        return cls(node, node.layer, node.call_args, node.call_kwargs, tf.nest.flatten(node.outputs))

    @property
    def node_index(self) -> int:
        return int(self.layer._inbound_nodes.index(self.node))


def is_symbolic(value: Any) -> bool:
    return isinstance(value, _KerasTensor)


def calls_in(graph: Any) -> list[Call]:
    """Return the calls of a functional model, in the order in which it makes them."""
    levels = [graph._nodes_by_depth[depth] for depth in sorted(graph._nodes_by_depth, reverse=True)]
    return [Call.of(node) for level in levels for node in level if not node.is_input]


def layers_in(graph: Any) -> list[Any]:
    return list(graph.operations if IS_KERAS_3 else graph.layers)


def inbound_layers(layer: Any, node_index: int) -> list[Any]:
    return [Call.of(node).layer for node in layer._inbound_nodes[node_index].parent_nodes]


def graph_of_sequential(model: Any) -> Any:
    """Return the functional model that a Sequential one runs as, if it has one."""
    if IS_KERAS_3:
        return model._functional
    return model if model._graph_initialized else None


def conformed(graph: Any, x: Any) -> list[tf.Tensor]:
    """Check data against a functional model's inputs, and return one tensor for each, of its rank and dtype."""
    if IS_KERAS_3:
        graph._assert_input_compatibility(x)
        return list(graph._standardize_inputs(x))
    inside("engine.input_spec").assert_input_compatibility(graph.input_spec, x, graph.name)
    return list(map(graph._conform_to_reference_input, graph._flatten_to_reference_inputs(x), graph.inputs))


def packed_outputs(graph: Any, flat: Sequence[Any]) -> Any:
    structure = graph._outputs_struct if IS_KERAS_3 else graph._nested_outputs
    return flat[0] if len(flat) == 1 and not isinstance(structure, dict) else tf.nest.pack_sequence_as(structure, flat)


def input_structure(graph: Any) -> Any:
    return graph._inputs_struct if IS_KERAS_3 else graph._nested_inputs


def has_mask(tensor: Any) -> bool:
    return getattr(tensor, "_keras_mask", None) is not None


def losses_of_calls(model: Any) -> int:
    """Count the losses that layers have added since `forget_losses`. Those of weights are not among them."""
    return sum(len(layer._losses if IS_KERAS_3 else layer._eager_losses) for layer in all_layers(model))


def forget_losses(model: Any) -> None:
    model._clear_losses()


def all_layers(model: Any) -> list[Any]:
    return list(model._flatten_layers())


def is_in_call() -> bool:
    if IS_KERAS_3:
        return inside("backend.common.global_state").get_global_attribute("current_call_ctx") is not None
    return bool(inside("engine.base_layer_utils").call_context().in_call)


@contextlib.contextmanager
def in_call_of(model: Any, training: bool | None) -> Iterator[None]:
    """Let layers behave as if `model` had called them: they inherit `training`, and keep their losses."""
    if not IS_KERAS_3:
        calls = inside("engine.base_layer_utils").call_context()
        passed_down = {"training": training} if hasattr(calls, "call_context_args") else training
        with calls.enter(model, [], True, passed_down):
            yield
        return
    state, context = inside("backend.common.global_state"), inside("layers.layer").CallContext(model)
    outer, context.training = state.get_global_attribute("current_call_ctx"), training
    state.set_global_attribute("current_call_ctx", context)
    try:
        yield
    finally:
        state.set_global_attribute("current_call_ctx", outer)


def saved_model_loader() -> Any:
    """Return the module whose `load` revives a model from a SavedModel, which only Keras 2 does."""
    return inside("saving.legacy.saved_model.load" if hasattr(keras, "saving") else "saving.saved_model.load")


def revived_config(model: Any) -> dict[str, Any]:
    return dict(getattr(model, "_serialized_attributes", {}).get("metadata", {}).get("config") or {})
