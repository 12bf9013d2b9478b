"""Starting from another program's checkpoint, with the moments of its momentum or Adam optimizer."""

from __future__ import annotations

import contextlib
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Iterable, Iterator, Mapping, Sequence

import numpy as np
import tensorflow as tf

from ipu_optim import _compat
from ipu_optim._compat import unwrap
from ipu_optim._compat.checkpoints import checkpointed_objects
from ipu_optim.errors import ConfigError
from ipu_optim.factory import OptimizerFunction
from ipu_optim.spec.changing import Changing
from ipu_optim.step import moving_average, windows
from ipu_optim.step.grouping import group_of
from ipu_optim.step.restoring import algorithm_slots
from ipu_optim.step.state import OptimizerState, is_founder_in, is_late_in, state_of
from ipu_optim.step.store import PER_WEIGHT
from ipu_optim.training.errors import TrainingError
from ipu_optim.training.storage import checkpoints, state
from ipu_optim.training.storage.names import named, stored_names

_SAVER_SLOTS = {"Momentum": "momentum", "Adam": "m", "Adam_1": "v"}
_KERAS_LISTS = {"momentums": "momentum", "_momentums": "m", "_velocities": "v", "_velocity_hats": "vhat"}
_KERAS_SCALARS = {"_iterations": "iter", "iterations": "iter", "_learning_rate": "learning_rate"}


@dataclass
class _Layout:
    """Where a checkpoint keeps what: all values are keys of its tensors."""

    weights: dict[str, str] = field(default_factory=dict)
    slots: dict[str, dict[str, str]] = field(default_factory=dict)
    """By the weight's key, and then by the slot's name."""
    scalars: dict[str, str] = field(default_factory=dict)
    average: str | None = None
    """The slot that gives the weights which a run has scored, if those were an average."""

    def slots_of(self, weight: str) -> dict[str, str]:
        return self.slots.get(self.weights.get(weight, ""), {})

    @property
    def by_keras(self) -> bool:
        return "iter" in self.scalars

    @property
    def by_us(self) -> bool:
        return "applied_steps" in self.scalars


def warm_start(
    checkpoint: str | os.PathLike[str],
    variables: Iterable[Any] | Mapping[str, Any],
    optimizer_function: OptimizerFunction | None = None,
    session: tf.compat.v1.Session | None = None,
) -> None:
    """Load weights, and their optimizer's moments, from a checkpoint that another program wrote.

    It may come from `Saver`, `tf.train.Checkpoint` or the trainer, with the momentum or Adam of TensorFlow 1,
    Keras 2 or Keras 3. The next update is the one that optimizer would have made. Schedules start at step 0,
    unless `first_step` says otherwise. In graph mode, call this after initializing the variables.

    Args:
        checkpoint: A checkpoint's prefix, or a folder of checkpoints or a run folder for its newest.
        variables: They are found by their own names. A mapping gives other names, or paths such as `model/w`.
        optimizer_function: Takes the moments, if the checkpoint has any. Leave it out for the weights alone.
            Of a run that keeps an average of its weights, those are the averages.
        session: Needed in graph mode, unless there is a default one.

    Raises:
        TrainingError: If the checkpoint does not fit. Nothing is loaded then.
        ConfigError: If the optimizer's options turn out to be bad as its state is created.
    """
    given = variables if isinstance(variables, Mapping) else named([unwrap(variable) for variable in variables])
    weights = {name: unwrap(variable) for name, variable in given.items()}
    prefix = _prefix(Path(checkpoint))
    with _opened(prefix, weights) as (reader, layout):
        keys = {name: layout.weights.get(name, "") for name in weights}
        loads = [(name, weights[name], _weight(reader, layout, name, not optimizer_function)) for name in weights]
        _check(prefix, loads, f"Its variables are: {', '.join(sorted(layout.weights)[:40])}.")
        if optimizer_function and any(key in layout.slots for key in keys.values()):
            loads += _moments(reader, layout, state_of(optimizer_function), weights, prefix)
    _compat.load_values([variable for _, variable, _ in loads], [value for _, _, value in loads], session)


def late_weights(checkpoint: str, weights: Mapping[str, tf.Variable]) -> set[str]:
    """Name the weights that will be younger than the others, once a checkpoint's moments are loaded."""
    with _opened(_prefix(Path(checkpoint)), weights) as (_, layout):
        founders = {name: is_founder_in(layout.slots_of(name)) for name in weights}
    return {name for name, founder in founders.items() if not founder} if any(founders.values()) else set()


@contextlib.contextmanager
def _opened(prefix: Path, weights: Mapping[str, tf.Variable]) -> Iterator[tuple[Any, _Layout]]:
    try:
        with checkpoints.opened(prefix) as reader:
            yield reader, _layout_for(reader, weights)
    except (ConfigError, TrainingError):  # These derive from types that damage also raises.
        raise
    except checkpoints.DAMAGE as error:
        raise TrainingError(f"The checkpoint {prefix} cannot be read: {error}") from error


def _weight(reader: Any, layout: _Layout, name: str, alone: bool) -> np.ndarray | None:
    """Moments belong to the trained weights. Without them, the model to start from is the one that was scored."""
    value, slots = _get(reader, layout.weights.get(name, "")), layout.slots_of(name)
    if alone and value is not None and layout.average in slots:
        return moving_average.as_weight(np.asarray(reader.get_tensor(slots[layout.average])), value, layout.average)
    return value


def _moments(
    reader: Any, layout: _Layout, optimizer: OptimizerState, weights: Mapping[str, tf.Variable], prefix: Path
) -> list[Any]:
    stored = {name: layout.slots_of(name) for name in weights}
    founders = sum(map(is_founder_in, stored.values()))
    if founders:
        fix = "In eager mode, call warm_start before the update is traced. Or take the weights alone."
        optimizer.expect_founders(founders, fix)
    for name, slots in stored.items():
        optimizer.resume(weights[name], [slot for slot in slots if slot not in windows.NAMES])
    if tf.executing_eagerly() and not optimizer.slot_names():
        optimizer.create([weights[name] for name in weights if stored[name]], accumulators=False)
    loads: list[Any] = []
    ours = algorithm_slots(optimizer.slot_names())
    theirs = algorithm_slots(slot for slots in stored.values() for slot in slots)
    alone = "the weights alone (in a config, trainer.keep_moments: false)"
    fix = f"Choose the optimizer that wrote it, or take {alone}."
    understood = layout.by_us or theirs == {"momentum"} or theirs - {"vhat"} == {"m", "v"}
    if not understood:
        problem = f"its optimizer keeps {', '.join(sorted(theirs))}, so it is neither momentum nor Adam"
        raise state.does_not_fit(prefix, [problem], f"Take {alone}.")
    if not theirs <= ours or not ours - {"vhat"} <= theirs:
        kept, needed = (", ".join(sorted(slots)) or "nothing" for slots in (theirs, ours))
        raise state.does_not_fit(prefix, [f"it keeps {kept} for each weight, and this optimizer {needed}"], fix)

    spec = optimizer.spec
    for name, weight in weights.items():
        options = spec.of(group_of(weight, spec.options.groups)).own_values
        for slot, variable in optimizer.slots(weight).items():
            if slot in stored[name] and (slot in theirs or is_late_in([slot])):
                value = np.asarray(reader.get_tensor(stored[name][slot]))
                factor = _keras_factor(reader, layout, options, prefix) if slot == "momentum" else 1.0
                value = value if layout.by_us else _as_ours(value, variable, slot, factor)
                loads.append((f"{name}/{slot}", variable, value))
            elif is_late_in([slot]) and is_founder_in(stored[name]):  # It is in a group here.
                loads.append((f"{name}/{slot}", variable, _scalar(reader, layout, slot[: -len(PER_WEIGHT)], options)))
    for name, variable in optimizer.algorithm_scalars.items():
        loads.append((name, variable, _scalar(reader, layout, name, spec.own_values)))
    _check(prefix, loads, fix)
    return loads


def _keras_factor(reader: Any, layout: _Layout, options: Mapping[str, Any], prefix: Path) -> float:
    """Return what makes a stored momentum ours. Keras accumulates -rate * gradient."""
    if not layout.by_keras:
        return 1.0
    rate = 1.0 if options.get("rate_in_momentum") else _get(reader, layout.scalars.get("learning_rate", ""))
    if not rate:
        problem = "its momentum includes a learning rate that it does not store"
        raise state.does_not_fit(prefix, [problem], "Set rate_in_momentum, as Keras has it.")
    return -1 / float(rate)


def _scalar(reader: Any, layout: _Layout, name: str, options: Mapping[str, Any]) -> np.ndarray | None:
    if name not in ("beta1_power", "beta2_power") or not layout.by_keras:
        return _get(reader, layout.scalars.get(name, ""))
    beta = options[name[:5]]
    beta = 0.9 if isinstance(beta, Changing) else beta  # Keras's default, since it does not say which it had.
    return np.asarray(beta ** (int(reader.get_tensor(layout.scalars["iter"])) + 1), np.float32)


def _as_ours(value: np.ndarray, variable: tf.Variable, slot: str, factor: float) -> np.ndarray:
    value = value.astype(np.float32) * np.float32(factor)
    root = slot in ("v", "vhat") and variable.dtype == tf.float16  # That is how float16 slots store squares.
    return np.asarray(np.sqrt(value) if root else value, variable.dtype.as_numpy_dtype)


def _get(reader: Any, key: str) -> np.ndarray | None:
    return np.asarray(reader.get_tensor(key)) if key else None


def _check(prefix: Path, loads: Sequence[Any], fix: str) -> None:
    problems = list(filter(None, (state.misfit(name, value, variable) for name, variable, value in loads)))
    if problems:
        raise state.does_not_fit(prefix, problems, fix)


def _prefix(path: Path) -> Path:
    if path.is_dir():
        if (path / f"{checkpoints.PREFIX}.index").exists():
            return path / checkpoints.PREFIX
        newest = checkpoints.Checkpoints(path).newest()
        found = newest.path / checkpoints.PREFIX if newest else tf.train.latest_checkpoint(str(path))
        if found:
            return Path(found)
    elif Path(f"{path}.index").exists():
        return path
    raise TrainingError(f"There is no checkpoint at {path}. Give a folder of them, or a prefix without '.index'.")


def _layout_for(reader: Any, weights: Mapping[str, tf.Variable]) -> _Layout:
    """Return the layout, with the weights under the names that they have here, unless a user has chosen those."""
    layout, keys = _layout(reader), reader.get_variable_to_shape_map()
    record = checkpoints.record_in(reader) if checkpoints.VERSION_KEY in keys else None
    layout.average = state.scored_slot(record, keys) if record else None
    if list(weights) == list(named(weights.values())):
        names = state.names_in(keys, record, weights) if record else stored_names(weights, layout.weights, ())
        layout.weights.update({name: layout.weights[old] for name, old in names.items() if old in layout.weights})
    return layout


def _layout(reader: Any) -> _Layout:
    keys, nodes = set(reader.get_variable_to_shape_map()), checkpointed_objects(reader)
    if nodes:
        return _object_layout(nodes)
    layout = _Layout()
    by_trainer = checkpoints.VERSION_KEY in keys
    for key in keys:
        owner, _, last = key.rpartition("/")
        if by_trainer and key.startswith(state.SLOTS):
            layout.slots.setdefault(state.WEIGHTS + owner[len(state.SLOTS) :], {})[last] = key
        elif by_trainer:
            kind, _, name = key.partition("/")
            {state.WEIGHTS: layout.weights, state.SCALARS: layout.scalars}.get(f"{kind}/", {})[name] = key
        elif (last in _SAVER_SLOTS or is_late_in([last])) and _weight_behind(owner, keys):
            layout.slots.setdefault(_weight_behind(owner, keys), {})[_SAVER_SLOTS.get(last, last)] = key
        else:
            layout.weights[key] = key
            if last in ("beta1_power", "beta2_power", "applied_steps"):
                layout.scalars[last] = key
    return layout


def _weight_behind(owner: str, keys: set[str]) -> str:
    """A slot that was created inside a variable scope has that scope in front of its weight's name."""
    parts = owner.split("/")
    return next((name for name in ("/".join(parts[i:]) for i in range(len(parts))) if name in keys), "")


def _object_layout(nodes: Sequence[Any]) -> _Layout:
    layout = _Layout()
    values = {i: a for i, node in enumerate(nodes) for a in node.attributes if a.name == "VARIABLE_VALUE"}
    keys = {i: value.checkpoint_key for i, value in values.items()}
    names = [value.full_name for value in values.values()]
    for value in values.values():
        layout.weights[value.checkpoint_key.split("/.ATTRIBUTES/")[0]] = value.checkpoint_key
    layout.weights.update({v.full_name: v.checkpoint_key for v in values.values() if names.count(v.full_name) == 1})

    def items(node: int) -> dict[str, int]:
        return {child.local_name: child.node_id for child in nodes[node].children}

    for number, node in enumerate(nodes):
        children = items(number)
        slots = [(s.original_variable_node_id, s.slot_name, s.slot_variable_node_id) for s in node.slot_variables]
        if "_trainable_variables" in children:  # Newer Keras optimizers keep lists that run beside their weights.
            weights = items(children["_trainable_variables"])
            for attribute in _KERAS_LISTS.keys() & children.keys():
                listed = items(children[attribute])
                slots += [(weights[i], _KERAS_LISTS[attribute], listed[i]) for i in listed.keys() & weights.keys()]
        for weight, name, slot in slots:
            if weight in keys and slot in keys:
                layout.slots.setdefault(keys[weight], {})[name] = keys[slot]
        if slots:
            layout.scalars.update({_KERAS_SCALARS.get(n, n): keys[i] for n, i in children.items() if i in keys})
    return layout
