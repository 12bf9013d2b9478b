"""What a run tells its user as it starts."""

from __future__ import annotations

import warnings
from typing import Any, Mapping, Sequence

from ipu_optim.backend import backend
from ipu_optim.errors import ConfigWarning
from ipu_optim.step.grouping import group_of
from ipu_optim.step.state import state_of
from ipu_optim.training import settings
from ipu_optim.training.assembly import Assembly
from ipu_optim.training.errors import TrainingError
from ipu_optim.training.reporting import Display
from ipu_optim.training.storage.checkpoints import Checkpoint


def introduce(display: Display, parts: Assembly, workers: int) -> None:
    where = f"the {backend()} backend" + (f", in {workers} workers" if workers > 1 else "")
    display.say(f"{parts.model.parameter_count:,} parameters in {len(parts.task.stages)} stages on {where}.")
    display.say(
        f"{parts.plan.total:,} steps of {parts.state.optimizer}, {parts.examples_per_step:,} examples each, "
        f"{parts.plan.epoch:,} to an epoch and {parts.loop} to a loop."
    )
    _list_groups(display, parts)
    if parts.options.steps_per_loop not in (None, parts.loop) and not parts.options.debug_nonfinite:
        _warn(
            f"trainer.steps_per_loop is {parts.options.steps_per_loop}, but a loop has {parts.loop} steps, so "
            "that it divides the intervals and the first and last step. Make those multiples of it."
        )


def check_random_ops(parts: Assembly, step: int) -> None:
    """Refuse to go on from `step` if the result would not be that of an unbroken run, and warn of that at step 0."""
    if not parts.model.unseeded_ops or step >= parts.plan.total:
        return
    cause = (
        f"A stage draws random numbers from a state that no checkpoint holds ({', '.join(parts.model.unseeded_ops)}). "
        "Give the stage a parameter `seed`, and pass that to a stateless op, such as tf.random.stateless_uniform."
    )
    if step:
        other_fix = "Or use a new run folder, where trainer.initial_checkpoint can take over the weights."
        raise TrainingError(f"Resuming from step {step} would not give the unbroken run. {cause} {other_fix}")
    _warn(f"This run cannot be resumed if it is stopped. {cause}")


def _list_groups(display: Display, parts: Assembly) -> None:
    state = state_of(parts.function)
    groups, trained = state.spec.options.groups, set(map(id, state.step().grouping.weights))
    found = {name: group_of(w, groups) for name, w in parts.model.variables.items() if id(w) in trained}
    for group in (*groups, None) if groups else ():
        names = [name for name in found if found[name] is group]
        size = sum(parts.model.variables[name].shape.num_elements() for name in names)
        title = f"Group {group.name or groups.index(group)}" if group else "The rest"
        start = f", from step {group.start_step:,}" if group and group.start_step else ""
        if names or group:
            display.say(f"{title} ({size:,} parameter{'s' * (size != 1)}{start}): {', '.join(names) or 'no weights'}")


def resuming(
    display: Display, parts: Assembly, saved: Checkpoint, config: Mapping[str, Any], fresh: Sequence[str]
) -> None:
    """Say where the run goes on from, and what has changed since. `config` is flattened.

    The checkpoint has no optimizer state for the `fresh` weights.
    """
    record = saved.record
    done = record.step >= parts.plan.total
    display.say(f"{'Already at' if done else 'Resuming from'} step {record.step}.")
    changes = settings.differences(record.config, config)
    if changes:
        display.say(f"The config has changed: {changes}.")
    if fresh:
        display.say(f"These weights have no optimizer state yet, and start afresh: {', '.join(fresh)}")
    if not done and parts.clock.has_changed:
        epochs = (record.step + parts.clock.shift) / parts.clock.epoch
        display.say(f"An epoch had {parts.clock.first_epoch:,} steps at first. Epochs count on from {epochs:.4g}.")
    if record.num_examples != parts.data.num_examples:
        sizes = f"The data had {record.num_examples:,} examples, and now has {parts.data.num_examples:,}"
        _warn(f"{sizes}, so its order differs from here on.")
    if not (parts.data.repeats_itself or done):
        display.say(f"The dataset draws its own random numbers: reading {record.position:,} examples again.")


def _warn(message: str) -> None:
    warnings.warn(message, ConfigWarning, stacklevel=3)
