"""The graph of objects that `tf.train.Checkpoint` stores beside its tensors, and our place in it."""

from __future__ import annotations

import contextlib
import functools
import types
import weakref
from typing import Any, Callable, Mapping, Protocol, Sequence

import numpy as np
import tensorflow as tf
from tensorflow.core.protobuf import trackable_object_graph_pb2

try:
    from tensorflow.python.trackable.base import Trackable, TrackableReference
except ImportError:
    from tensorflow.python.training.tracking.base import Trackable, TrackableReference

_KEY = "_CHECKPOINTABLE_OBJECT_GRAPH"
_LABEL = "ipu_optim.label."


def checkpointed_objects(reader: Any) -> Sequence[Any]:
    """Return the nodes of a checkpoint's graph. One that `Saver` wrote has none."""
    if not reader.has_tensor(_KEY):
        return []
    return list(trackable_object_graph_pb2.TrackableObjectGraph.FromString(reader.get_tensor(_KEY)).nodes)


class SavedValue:
    """One variable's value in a checkpoint that is being restored."""

    def __init__(self, position: Any, origin: SavedObject) -> None:
        self._position, self.origin = position, origin

    @property
    def slots_beside(self) -> set[str]:
        """Of a slot, the names of all slots of its weight."""
        return self.origin.slots_by_weight[self.origin.weight_of[self._position._proto_id]]

    def restore_into(self, variable: tf.Variable) -> None:
        with tf.init_scope():
            self._position.restore(variable)

    def sibling(self, name: str) -> SavedValue:
        """Return the value of one of the same object's children, for a variable that it was not saved from."""
        return _Copy(self._position, self.origin, name)


class _Copy(SavedValue):
    def __init__(self, position: Any, origin: SavedObject, name: str) -> None:
        super().__init__(position, origin)  # The position keeps the restore alive.
        self._name = name

    def restore_into(self, variable: tf.Variable) -> None:
        self.origin.copy_into(self._name, variable)


class SavedObject:
    """What a checkpoint that is being restored holds for one object."""

    def __init__(self, checkpoint: Any, owner: Trackable) -> None:
        nodes = checkpoint.object_graph_proto.nodes
        node = next(nodes[number] for number, bound in checkpoint.object_by_proto_id.items() if bound is owner)
        self._checkpoint = weakref.proxy(checkpoint)
        self._children = {child.local_name: nodes[child.node_id] for child in node.children}
        self._slots = [(slot.slot_name, nodes[slot.slot_variable_node_id]) for slot in node.slot_variables]
        self.order = checkpoint.restore_uid
        """Is greater for a later restore."""
        self.label = next((name[len(_LABEL) :] for name in self._children if name.startswith(_LABEL)), None)
        self.names = [name for name in self._children if not name.startswith(_LABEL)]
        self.weight_of = {slot.slot_variable_node_id: slot.original_variable_node_id for slot in node.slot_variables}
        self.slots_by_weight: dict[int, set[str]] = {}
        """The names of each weight's slots, under that weight's number in the file."""
        for slot in node.slot_variables:
            self.slots_by_weight.setdefault(slot.original_variable_node_id, set()).add(slot.slot_name)
        self.refused: set[str] = set()
        """The names of the children and slots that the keeper has turned down."""

    def read(self, name: str) -> np.ndarray:
        return self._read(self._children[name])

    def read_all(self, ending: str) -> list[np.ndarray]:
        """Read each child and slot whose name ends so."""
        return [self._read(node) for name, node in (*self._children.items(), *self._slots) if name.endswith(ending)]

    def _read(self, node: Any) -> np.ndarray:
        reader = tf.compat.v1.train.NewCheckpointReader(self._checkpoint.save_path_string)
        return np.asarray(reader.get_tensor(node.attributes[0].checkpoint_key))

    def copy_into(self, name: str, variable: tf.Variable) -> None:
        """Give a value to a variable other than the one that it was saved from."""
        with tf.init_scope():
            assigned = variable.assign(self.read(name), read_value=False)
            if not tf.executing_eagerly():
                self._checkpoint.new_restore_ops([assigned])

    def clear(self, variable: tf.Variable) -> None:
        """Restore a variable that the checkpoint lacks as zeros, so that `assert_consumed` does not miss it."""
        with tf.init_scope(), contextlib.suppress(ReferenceError):  # Nobody may hold the restore's status any more.
            assigned = variable.assign(tf.zeros(variable.shape, variable.dtype), read_value=False)
            self._checkpoint.object_by_proto_id[-id(variable)] = variable
            if not tf.executing_eagerly():
                self._checkpoint.new_restore_ops([assigned])


class Keeper(Protocol):
    """Decides what a `SavedByKeeper` saves, and where what it restores goes."""

    @property
    def label(self) -> str:
        """Is saved as the name of an empty object, so that it adds no tensor which older checkpoints would lack."""

    def saved_variables(self) -> Mapping[str, tf.Variable]: ...

    def begin_restore(self, saved: SavedObject) -> None: ...

    def restore(self, name: str, value: SavedValue, weight: Any = None) -> None:
        """Take a variable's value by name, or, if there is a weight, that of its slot."""


class SavedByKeeper(Trackable):
    """An object in a `tf.train.Checkpoint` whose variables need not exist yet, and that may turn values down.

    TensorFlow tells an object about a restore only by deferring the children that it cannot find. So none is ever
    found, and each deferral goes to the keeper.
    """

    def __init__(self, keeper: Keeper) -> None:
        self._keeper, self._label = keeper, Trackable()
        self._restores: weakref.WeakKeyDictionary[Any, SavedObject] = weakref.WeakKeyDictionary()

    @property
    def _checkpoint_dependencies(self) -> list[Any]:
        children = {**self._keeper.saved_variables(), _LABEL + self._keeper.label: self._label}
        return [TrackableReference(name, child) for name, child in children.items()]

    def _lookup_dependency(self, name: str, cached_dependencies: Any = None) -> None:
        return None

    @property
    def _deferred_dependencies(self) -> _Deferrals:
        return _Deferrals(self._receive)

    def _receive(self, name: str, position: Any, weight: Any = None) -> None:
        saved = self._restores.get(position.checkpoint)
        if saved is None:
            saved = self._restores[position.checkpoint] = SavedObject(position.checkpoint, self)
            self._keeper.begin_restore(saved)
        if name.startswith(_LABEL):
            position.restore(Trackable())  # Or TensorFlow would report it as unused.
        elif name not in saved.refused:
            self._keeper.restore(name, SavedValue(position, saved), weight)


class SavedWithSlots(SavedByKeeper):
    """One that is saved like a version 1 optimizer. It needs the methods `get_slot_names` and `get_slot`."""

    def _create_or_restore_slot_variable(self, slot_variable_position: Any, slot_name: str, variable: Any) -> None:
        self._receive(slot_name, slot_variable_position, variable)


def restore_by_name(owner: SavedByKeeper, name: str, variable: tf.Variable) -> None:
    """Fill a new variable in, if `tf.train.Checkpoint` has restored `owner` from a file that `Saver` wrote."""
    with tf.init_scope():
        owner._handle_deferred_dependencies(name, variable)


def track(parent: Trackable, name: str, child: Trackable) -> None:
    """Make checkpoints of `parent` hold `child` under this name."""
    parent._track_trackable(child, name)


class _Deferrals(dict):
    """Stands for the lists that TensorFlow fills with `setdefault(name, []).append(position)`."""

    def __init__(self, receive: Callable[[str, Any], None]) -> None:
        self._receive = receive

    def setdefault(self, name: str, default: Any = None) -> Any:
        return types.SimpleNamespace(append=functools.partial(self._receive, name))
