"""The graph of objects that `tf.train.Checkpoint` stores beside its tensors, and our place in it."""

from __future__ import annotations

import contextlib
import functools
import sys
import types
import weakref
from typing import Any, Callable, Iterable, Mapping, Protocol, Sequence

import numpy as np
import tensorflow as tf
from tensorflow.core.protobuf import trackable_object_graph_pb2

from ipu_optim._compat.variables import unwrap

try:
    from tensorflow.python.trackable.base import Trackable, TrackableReference
except ImportError:
    from tensorflow.python.training.tracking.base import Trackable, TrackableReference

_KEY = "_CHECKPOINTABLE_OBJECT_GRAPH"
_LOOKS_UP_AMONG_CHILDREN = Trackable._lookup_dependency.__code__.co_argcount > 2
_SEEN_TO = Trackable()
"""Stands, in a restore's status, for the variables whose values a keeper has taken."""
_SEEN_TO._update_uid = sys.maxsize


def checkpointed_objects(reader: Any) -> Sequence[Any]:
    """Return the nodes of a checkpoint's graph. One that `Saver` wrote has none."""
    if not reader.has_tensor(_KEY):
        return []
    return list(trackable_object_graph_pb2.TrackableObjectGraph.FromString(reader.get_tensor(_KEY)).nodes)


class StoredTensor:
    """One tensor of a checkpoint. `np.asarray` reads it."""

    def __init__(self, reader: Any, key: str, shape: Sequence[int], dtype: tf.DType) -> None:
        self.key, self.shape, self.dtype = key, tuple(shape), np.dtype(dtype.base_dtype.as_numpy_dtype)
        self._reader = reader

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self._reader.get_tensor(self.key), dtype or self.dtype)


def stored_tensors(reader: Any) -> dict[str, StoredTensor]:
    shapes, dtypes = reader.get_variable_to_shape_map(), reader.get_variable_to_dtype_map()
    return {
        key: StoredTensor(reader, key, shapes[key], dtype) for key, dtype in dtypes.items() if dtype.is_numpy_compatible
    }


class SavedObject:
    """What a checkpoint that is being restored holds for one object. Weights go by their nodes' numbers."""

    def __init__(self, checkpoint: Any, owner: Trackable) -> None:
        self._checkpoint, self._prefix = weakref.proxy(checkpoint), checkpoint.save_path_string
        self._nodes = nodes = checkpoint.object_graph_proto.nodes
        self._node = next(nodes[number] for number, bound in checkpoint.object_by_proto_id.items() if bound is owner)
        tensors = stored_tensors(tf.compat.v1.train.NewCheckpointReader(self._prefix))
        self._children = {child.node_id: child.local_name for child in self._node.children}
        self.order: int = checkpoint.restore_uid
        """Is greater for a later restore."""
        self.empty_children = [name for number, name in self._children.items() if not nodes[number].attributes]
        self.children = {
            name: tensors[nodes[number].attributes[0].checkpoint_key]
            for number, name in self._children.items()
            if nodes[number].attributes
        }
        """Its variables. A slot of one of those is here too, as `<variable>.<slot>`."""
        self.slots: dict[int, dict[str, StoredTensor]] = {}
        for slot in self._node.slot_variables:
            weight, value = (
                slot.original_variable_node_id,
                tensors[nodes[slot.slot_variable_node_id].attributes[0].checkpoint_key],
            )
            if weight in self._children:
                self.children[f"{self._children[weight]}.{slot.slot_name}"] = value
            else:
                self.slots.setdefault(weight, {})[slot.slot_name] = value

    def weights(self) -> dict[int, tf.Variable]:
        """Return the program's variables that the restore reaches, though it may not have come to them yet."""
        found = dict(self._checkpoint.object_by_proto_id)
        numbers = [number for number in found if number >= 0]
        for number in numbers:
            parent, children = found[number], self._nodes[number].children
            if children and not isinstance(parent, SavedByKeeper):
                parent._maybe_initialize_trackable()
                cached = [parent._trackable_children()] if _LOOKS_UP_AMONG_CHILDREN else []
                for child in (child for child in children if child.node_id not in found):
                    live = parent._lookup_dependency(child.local_name, *cached)
                    if live is not None:
                        found[child.node_id] = live
                        numbers.append(child.node_id)
        variables = {number: unwrap(found[number]) for number in numbers if number not in self._children}
        return {number: each for number, each in variables.items() if isinstance(each, tf.Variable)}

    def mark_as_used(self, weights: Iterable[int] = ()) -> None:
        """Tell `assert_consumed` that the object's variables are seen to, and the slots of these weights."""
        owners, checkpoint = {*self._children, *weights}, self._checkpoint
        slots = [s.slot_variable_node_id for s in self._node.slot_variables if s.original_variable_node_id in owners]
        for number in (*self._children, *slots):
            if number not in checkpoint.object_by_proto_id:
                checkpoint.object_by_proto_id[number] = _SEEN_TO
                checkpoint.matched_proto_ids.add(number)
        for number in self._children:
            checkpoint.slot_restorations.pop(number, None)

    def mark_as_restored(self, variable: tf.Variable) -> None:
        with contextlib.suppress(ReferenceError):  # Nobody may hold the restore's status any more.
            self._checkpoint.object_by_proto_id[-id(variable)] = variable

    def add_restore_op(self, variable: tf.Variable, value: Any) -> None:
        """In a graph, have `run_restore_ops` give a variable this value, or for None its first one."""
        if isinstance(value, StoredTensor):  # As a constant it would count toward the 2 GB that a graph can hold.
            with tf.device("/device:CPU:0"):
                dtypes = [tf.as_dtype(value.dtype)]
                (value,) = tf.raw_ops.RestoreV2(
                    prefix=self._prefix, tensor_names=[value.key], shape_and_slices=[""], dtypes=dtypes
                )
        op = (
            variable.initializer
            if value is None
            else variable.assign(
                value if variable.dtype == tf.string else tf.cast(value, variable.dtype), read_value=False
            )
        )
        with contextlib.suppress(ReferenceError):
            self._checkpoint.new_restore_ops([op])


class Keeper(Protocol):
    """Decides what a `SavedByKeeper` saves, and where what it restores goes."""

    def saved_variables(self) -> Mapping[str, tf.Variable]: ...

    def saved_words(self) -> Iterable[str]:
        """They are saved as the names of empty objects, and so add no tensor which older checkpoints would lack."""

    def restore(self, saved: SavedObject, weights: Mapping[int, tf.Variable] | None) -> None:
        """Take all that a checkpoint has, or, if `weights` have been created since, their slots."""


class SavedByKeeper(Trackable):
    """An object in a `tf.train.Checkpoint` whose variables need not exist yet, and that may refuse the restore.

    TensorFlow tells an object about a restore only by deferring the children that it cannot find. So none is ever
    found, and the first deferral goes to the keeper. At that point TensorFlow has not assigned any variable yet.
    """

    def __init__(self, keeper: Keeper) -> None:
        self._keeper, self._empty_child = keeper, functools.lru_cache(maxsize=None)(lambda name: Trackable())
        self._restores: weakref.WeakKeyDictionary[Any, tuple[SavedObject, set[int]]] = weakref.WeakKeyDictionary()

    @property
    def _checkpoint_dependencies(self) -> list[Any]:
        children = {**self._keeper.saved_variables(), **{w: self._empty_child(w) for w in self._keeper.saved_words()}}
        return [TrackableReference(name, child) for name, child in children.items()]

    def _lookup_dependency(self, name: str, cached_dependencies: Any = None) -> None:
        return None

    @property
    def _deferred_dependencies(self) -> _Deferrals:
        return _Deferrals(self._begin)

    def _begin(self, position: Any) -> tuple[SavedObject, set[int]]:
        """Return what a restore has for this object, and the weights whose slots the keeper has been given."""
        if position.checkpoint not in self._restores:
            saved = SavedObject(position.checkpoint, self)
            weights = set(saved.weights()) if isinstance(self, SavedWithSlots) else set()
            self._keeper.restore(saved, None)
            saved.mark_as_used(weights)
            self._restores[position.checkpoint] = saved, weights
        return self._restores[position.checkpoint]


class SavedWithSlots(SavedByKeeper):
    """One that is saved like a version 1 optimizer. It needs the methods `get_slot_names` and `get_slot`."""

    def _create_or_restore_slot_variable(self, slot_variable_position: Any, slot_name: str, variable: Any) -> None:
        saved, known = self._begin(slot_variable_position)
        bound = slot_variable_position.checkpoint.object_by_proto_id
        new = {number: unwrap(variable) for number in saved.slots.keys() - known if bound.get(number) is variable}
        if new:
            known.update(new)
            self._keeper.restore(saved, new)
            saved.mark_as_used(new)


def restore_by_name(owner: SavedByKeeper, name: str, variable: tf.Variable) -> None:
    """Fill a new variable in, if `tf.train.Checkpoint` has restored `owner` from a file that `Saver` wrote."""
    with tf.init_scope():
        owner._handle_deferred_dependencies(name, variable)


def track(parent: Trackable, name: str, child: Trackable) -> None:
    """Make checkpoints of `parent` hold `child` under this name."""
    parent._track_trackable(child, name)


class _Deferrals(dict):
    """Stands for the lists that TensorFlow fills with `setdefault(name, []).append(position)`."""

    def __init__(self, receive: Callable[[Any], Any]) -> None:
        self._receive = receive

    def setdefault(self, name: str, default: Any = None) -> Any:
        return types.SimpleNamespace(append=self._receive)
