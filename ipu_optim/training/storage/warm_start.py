"""Starting from another program's checkpoint, with the moments of its momentum or Adam optimizer."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path
from typing import Any, Iterable, Mapping

import numpy as np
import tensorflow as tf

from ipu_optim import _compat
from ipu_optim._compat import unwrap
from ipu_optim.errors import ConfigError
from ipu_optim.factory import OptimizerFunction
from ipu_optim.state.formats import foreign, trainer
from ipu_optim.state.plan import Policy
from ipu_optim.state.snapshot import Key, Raw, Value, Values
from ipu_optim.state.variables import Writer, averages_of, named
from ipu_optim.step import moving_average
from ipu_optim.step.grouping import group_of
from ipu_optim.step.state import OptimizerState, state_of
from ipu_optim.step.variables import is_supported
from ipu_optim.training.errors import TrainingError
from ipu_optim.training.storage import checkpoints, exporting, state
from ipu_optim.training.storage.names import stored_names

_WEIGHTS_ALONE = "the weights alone (in a config, trainer.keep_moments: false)"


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
        checkpoint: A checkpoint's prefix, a folder of checkpoints or a run folder for its newest, or a
            `.safetensors` or `.npz` file that `ipu-optim export` wrote.
        variables: They are found by their own names. A mapping gives other names, or paths such as `model/w`.
        optimizer_function: Takes the moments, if the checkpoint has any. Leave it out for the weights alone.
            Of a run that keeps an average of its weights, those are the averages.
        session: Needed in graph mode, unless there is a default one.

    Raises:
        TrainingError: If the checkpoint does not fit. Nothing is loaded then.
        ConfigError: If the optimizer's options turn out to be bad as its state is created.
    """
    given = variables if isinstance(variables, Mapping) else named([unwrap(variable) for variable in variables])
    optimizer, session = (
        optimizer_function and state_of(optimizer_function),
        session or tf.compat.v1.get_default_session(),
    )
    with session.graph.as_default() if session else contextlib.nullcontext():
        load(checkpoint, {name: unwrap(variable) for name, variable in given.items()}, optimizer, Writer(session))
        if optimizer:
            optimizer.create_restored()


def load(
    checkpoint: str | os.PathLike[str],
    weights: Mapping[str, tf.Variable],
    optimizer: OptimizerState | None,
    writer: Writer,
) -> None:
    """Do what `warm_start` does, and leave it to the first update to create the optimizer's variables."""
    stale = [(slot, None) for weight in weights.values() for slot in averages_of(weight)]
    if Path(checkpoint).suffix.lower() in exporting.SUFFIXES and not Path(checkpoint).is_dir():
        writer.write([*stale, *state.assignments(checkpoint, exporting.read(Path(checkpoint)), (), weights)])
        return
    prefix = _prefix(Path(checkpoint))
    try:
        with checkpoints.opened(prefix) as reader:
            tensors = _compat.stored_tensors(reader)
            keys, raw, average = _contents(reader, tensors, weights)
            values = {name: tensors.get(keys.get(name, "")) for name in weights}
            problems = [problem for name in weights if (problem := state.misfit(name, values[name], weights[name]))]
            if problems:
                raise state.refusal(prefix, problems, f"Its variables are: {', '.join(sorted(keys)[:40])}.")
            # Moments belong to the trained weights. Without them, the model to start from is the one that was scored.
            scored = {name: raw.slots.get(keys[name], {}).get(average or "") for name in ([] if optimizer else weights)}
            arrays = {name: _as_scored(np.asarray(values[name]), scored.get(name), average) for name in weights}
            if optimizer:
                _load_moments(
                    prefix, raw, {keys[n]: w for n, w in weights.items() if is_supported(w)}, optimizer, writer
                )
    except (ConfigError, TrainingError):  # These derive from types that damage also raises.
        raise
    except checkpoints.DAMAGE as error:
        raise TrainingError(f"The checkpoint {prefix} cannot be read: {error}") from error
    writer.write([*([] if optimizer else stale), *((weights[name], array) for name, array in arrays.items())])


def _as_scored(value: np.ndarray, slot: Value | None, name: str | None) -> np.ndarray:
    return value if slot is None else moving_average.as_weight(np.asarray(slot), value, str(name))


def _load_moments(
    prefix: Path, raw: Raw, weights: Mapping[Key, tf.Variable], optimizer: OptimizerState, writer: Writer
) -> None:
    spec = optimizer.spec
    options = {key: spec.of(group_of(weight, spec.options.groups)).own_values for key, weight in weights.items()}
    raw = foreign.translated(
        raw, {None: spec.own_values, **options}, lambda why: state.refusal(prefix, [why], f"Or take {_WEIGHTS_ALONE}.")
    )
    plan = optimizer.plan(raw, weights, Policy.MOMENTS)
    if plan.problems:
        raise state.refusal(prefix, plan.problems, f"Choose the optimizer that wrote it, or take {_WEIGHTS_ALONE}.")
    plan.assignments = {address: np.asarray(value) for address, value in plan.assignments.items()}  # The file may go.
    optimizer.store().apply(plan, weights, writer)


def _contents(
    reader: Any, tensors: Values, weights: Mapping[str, tf.Variable]
) -> tuple[dict[str, str], Raw, str | None]:
    """Return the key of each variable's tensor, the optimizer's state by those keys, and the slot of any average."""
    record = checkpoints.record_in(reader) if checkpoints.VERSION_KEY in tensors else None
    if record:
        keys, raw = (
            {name: trainer.WEIGHTS + name for name in trainer.under(trainer.WEIGHTS, tensors)},
            trainer.read(tensors),
        )
        raw = Raw(raw.scalars, {f"{trainer.WEIGHTS}{name}": slots for name, slots in raw.slots.items()})
    else:
        keys, raw = foreign.read(tensors, _compat.checkpointed_objects(reader))
    if list(weights) == list(named(weights.values())):  # Otherwise a user has chosen the names.
        names = state.names_in(tensors, record, weights) if record else stored_names(weights, keys, ())
        keys.update({name: keys[old] for name, old in names.items() if old in keys})
    return keys, raw, state.scored_slot(record, tensors) if record else None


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
