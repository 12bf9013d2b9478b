"""What is wrong with a recipe, whatever its author meant."""

from __future__ import annotations

from typing import Iterator

import numpy as np
import tensorflow as tf

from ipu_optim.auditing.experiments import Experiments
from ipu_optim.auditing.probe import Probe, Trial
from ipu_optim.auditing.results import Finding
from ipu_optim.errors import listed

_FLOAT16_MAX = 65504
_SIZES = (1e-6, 1e-2, 1e2, 1e6)
_COURSE = np.array([1, 1e-2, 0.3, 1e-4])[:, None]
"""An algorithm that ignores the size of a gradient still shows how it compares with the ones before."""


def findings(probe: Probe, experiments: Experiments) -> Iterator[Finding]:
    factory = probe.recipe.factory()
    if not (factory and factory.options.gradient_dtype == "float16"):  # Its rounding would pass for a difference.
        yield from _of_replicas(probe, experiments)
        yield from _of_micro_batches(probe, experiments)
    if not factory:  # Its options say which weights wait or stay, and it refuses float16 sums itself.
        yield from _of_weights(probe, experiments)
        yield from _of_accumulators(probe)
    yield from _of_the_schedule(probe, experiments)


def _uneven(probe: Probe, experiments: Experiments, shares: np.ndarray) -> str | None:
    """Describe the largest change of a step when the same mean gradient is split in these shares, if there is one."""
    for size in _SIZES:
        gradients = experiments.random_gradients(size / 2, size, 1) * _COURSE
        even, uneven = (probe.run(Trial(gradients, shares=each)) for each in (1.0, shares))
        errors = np.nan_to_num(np.abs(uneven - even) / (np.abs(even) + 1e-33))
        if errors.max() > 1e-2:
            update, element = np.unravel_index(errors.argmax(), errors.shape)
            return (
                f"With a mean gradient of {gradients[update, element]:.3g}, update {update + 1} moves "
                f"{probe.names[probe.weight_of[element]]} by {even[update, element]:.4g} if all have that "
                f"gradient, and by {uneven[update, element]:.4g} if one has all of it."
            )
    return None


def _of_replicas(probe: Probe, experiments: Experiments) -> Iterator[Finding]:
    replicas = probe.recipe.replicas
    last_alone = np.eye(replicas)[-1] * replicas
    evidence = _uneven(probe, experiments, last_alone) if replicas > 1 else None
    if not evidence:
        return
    gradients = np.full((3, probe.size), experiments.usual)
    alone, none, every = (probe.run(Trial(gradients, shares=shares)) for shares in (last_alone, 0.0, 1.0))
    apart = sorted({probe.names[w] for w in probe.weight_of[(alone == none).all(0) & (every != none).any(0)]})
    if apart:
        message = (
            f"The {replicas} replicas each train their own {listed(apart, 3)}, and only the first one's are saved. "
            f"{evidence} Average the gradients over the replicas, as CrossReplicaOptimizer and every factory do."
        )
        yield Finding("replicas_drift", message)
    else:
        message = f"The update depends on how the examples are dealt to the {replicas} replicas. {evidence}"
        yield Finding("depends_on_split", f"{message} Average over the replicas before you clip.")


def _of_micro_batches(probe: Probe, experiments: Experiments) -> Iterator[Finding]:
    first_alone = np.eye(probe.count)[0][:, None] * probe.count
    evidence = _uneven(probe, experiments, first_alone) if probe.count > 1 else None
    if evidence:
        message = f"The update depends on how the examples are dealt to the micro-batches. {evidence}"
        fix = "Clip in apply_gradients, after the accumulation, and not in compute_gradients or get_gradients."
        yield Finding("depends_on_split", f"{message} {fix}")


def _of_weights(probe: Probe, experiments: Experiments) -> Iterator[Finding]:
    still = [name for name, scale in zip(probe.names, experiments.scales) if not scale and name not in experiments.late]
    if still:
        message = (
            f"The loss depends on {listed(still, 5)}, but 6 updates on a gradient of {experiments.usual:.3g} move "
            f"{'it' if len(still) == 1 else 'them'} by 0. Give the optimizer every weight that should train, and the "
            "loss as its loss. Make a weight that should stay untrainable."
        )
        yield Finding("never_updated", message)


def _of_accumulators(probe: Probe) -> Iterator[Finding]:
    recipe, multiplier = probe.recipe, probe.loss_multiplier
    sums = recipe.method == "SUM" and recipe.count * multiplier > 1 and recipe.count > 1
    adapts = any(getattr(each, "dynamic", False) or "LossScale" in type(each).__name__ for each in recipe.optimizers())
    if sums and tf.float16 in recipe.accumulator_dtypes and not adapts:
        limit = _FLOAT16_MAX / multiplier
        message = (
            f"{recipe.count} micro-batches are summed in float16. One of them holds true gradients up to {limit:.4g}, "
            f"but their sum overflows from {limit / recipe.count:.4g}. Accumulate in float32, or as a running mean."
        )
        yield Finding("float16_sum_overflows", message)


def _of_the_schedule(probe: Probe, experiments: Experiments) -> Iterator[Finding]:
    recipe = probe.recipe
    if recipe.count == 1 or not (probe.counts_micro_batches or recipe.counted_in_stages):
        return
    gradients = np.full((1, probe.size), experiments.usual)
    first, *later = (probe.run(Trial(gradients, start=step)) for step in (0, 10, 2**20))
    if recipe.counted_in_stages or not all(np.allclose(first, each, rtol=1e-3, atol=0) for each in later):
        message = (
            f"The update reads {listed(recipe.counted_in_stages, 3) or 'a counter'}, which advances by {recipe.count} "
            f"in each update, so its schedule runs {recipe.count} times too fast, and changes with the count. Advance "
            "the counter in apply_gradients, by its global_step argument."
        )
        yield Finding("schedule_counts_micro_batches", message)
