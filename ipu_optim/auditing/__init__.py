"""What a hand-written optimizer really does, and the factory that replaces it."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import json
import warnings
from typing import Any, Callable, Iterator, Mapping

import numpy as np
import tensorflow as tf

from ipu_optim import _compat, schema
from ipu_optim.auditing import capture, findings, sampling
from ipu_optim.auditing.experiments import Experiments
from ipu_optim.auditing.fitting import rounded
from ipu_optim.auditing.identifying import Candidate, Identifier, patterns_for
from ipu_optim.auditing.probe import Probe, Trial, unoptimized_if_large
from ipu_optim.auditing.proving import Proof
from ipu_optim.auditing.recipe import Recipe
from ipu_optim.auditing.results import Audit, Finding
from ipu_optim.auditing.schedules import LAST_STEP
from ipu_optim.cpu import hooks
from ipu_optim.errors import ConfigError, ConfigWarning, IpuWarning
from ipu_optim.factory import OptimizerFunction, spec_of
from ipu_optim.spec.specification import Spec
from ipu_optim.step import variables

__all__ = ["Audit", "Finding", "audit"]

_MOST_CANDIDATES = 3
_SHOWN_STEPS = (0, 1, 4, 16, 128, 1024, 8192, 65536, 2**20)
_NO_PART_OF_THE_UPDATE = ("loss_scale", "skip_nonfinite", "gradient_accumulation_count", "replicas", "stall_after")


def audit(function: Callable[[], Any], against: OptimizerFunction | None = None) -> Audit:
    """Run a program up to its first training, stop it there, and find out what its optimizer does.

    The optimizer is driven with chosen gradients, on small weights that have the names and ranks of the real ones.
    The model is not trained.

    Args:
        function: A program that calls `pipeline()`, a Keras model's `fit`, or an optimizer's `minimize`.
        against: A factory's function. The audit then also says whether that makes the same updates.
    """
    if against is not None and not isinstance(against, OptimizerFunction):
        schema.refuse("against", against, "give what a factory or from_config returns.")
    recipe = capture.recipe_of(function)
    with warnings.catch_warnings(), unoptimized_if_large(recipe):
        warnings.simplefilter("ignore", IpuWarning)  # They would speak of the probe. What matters becomes a finding.
        warnings.simplefilter("ignore", ConfigWarning)
        with np.errstate(all="ignore"), hooks.replicated(recipe.replicas), _choosing_by_name(recipe):
            return _audited(recipe, against and spec_of(against))


@contextlib.contextmanager
def _choosing_by_name(recipe: Recipe) -> Iterator[None]:
    """A factory's `var_list` may hold the model's own variables. The probes have only their names."""
    factory = recipe.factory()
    given = factory and factory.options.var_list
    if not (factory and given) or all(isinstance(item, str) for item in tf.nest.flatten(given)):
        yield
        return
    weights = [_compat.unwrap(weight) for weight in recipe.weights]
    names, chosen = list(map(variables.name_of, weights)), variables.chosen_among(weights, given)
    is_chosen = np.array([id(weight) in chosen for weight in weights])
    if len(set(zip(names, is_chosen))) > len(set(names)):
        raise ConfigError("var_list parts variables that share a name, so it cannot be audited. Name them.")
    object.__setattr__(factory.options, "var_list", tuple(patterns_for(names, is_chosen)))
    try:
        yield
    finally:
        object.__setattr__(factory.options, "var_list", given)


def _audited(recipe: Recipe, against: Spec | None) -> Audit:
    factory = recipe.factory()
    if factory and not recipe.is_pipeline and recipe.count == 1:  # It accumulates by itself.
        recipe = dataclasses.replace(recipe, count=factory.options.gradient_accumulation_count or 1)
    probe = _probe(recipe)
    chosen = sampling.stand_ins(probe)
    if chosen and sampling.holds_for_all(against.to_config() if against else {}, probe.names, chosen):
        with contextlib.suppress(ConfigError):  # The optimizer may count on having all weights.
            few = dataclasses.replace(recipe, weights=[recipe.weights[number] for number in sorted(set(chosen))])
            probe.reset()
            found = _examined(_probe(few), against)
            is_whole = all(finding.kind != "never_updated" for finding in found.findings)
            if is_whole and sampling.holds_for_all(found.config or found.nearest or {}, probe.names, chosen):
                return dataclasses.replace(found, setting={**found.setting, "weights": len(probe.names)})
    return _examined(probe, against)


def _examined(probe: Probe, against: Spec | None) -> Audit:
    recipe, factory = probe.recipe, probe.recipe.factory()
    experiments = Experiments(probe)
    found = list(findings.findings(probe, experiments))
    splits = [
        f"a factory has no fault of the kind {each.kind}"
        for each in found
        if each.kind in ("replicas_drift", "depends_on_split")
    ]

    config = nearest = seen = proof = None
    differences: list[str] = []
    for spec, seen in itertools.islice(_proposals(probe, experiments), _MOST_CANDIDATES):
        proof = None if seen and seen.doubts else Proof(probe, experiments, seen)
        doubts = [
            *splits,
            *(seen.doubts if seen else ()),
            *(f"it depends on {name}" for name in experiments.other_inputs),
        ]
        doubts = doubts or list(filter(None, [proof and proof.difference(spec)]))
        if not doubts:
            config, nearest, differences = _plain(spec), None, []
            break
        if nearest is None:
            nearest, differences = _plain(spec), doubts
        if splits:
            break

    equivalent, apart = None, []
    if against:
        difference = (proof or Proof(probe, experiments, seen)).difference(against)
        apart = [*splits, *filter(None, [difference])]
        apart += _options_that_differ(config or nearest or {}, against) if difference else []
        equivalent = not apart
    multiple = _multiple(probe, seen)
    probe.reset()  # In eager mode its counters are the program's own. Put them back.
    return Audit(
        found,
        config,
        nearest,
        differences,
        equivalent,
        apart,
        multiple,
        {} if factory else recipe.stated(),
        {step: rounded(seen.rates[step]) for step in _SHOWN_STEPS if seen and step in seen.rates},
        {
            "count": recipe.count,
            "reduction": recipe.method.lower(),
            "replicas": recipe.replicas,
            "weights": len(probe.names),
        },
        list(_instructions(recipe, experiments)),
        [*recipe.unseen, *_unseen(probe, experiments, seen)],
    )


def _probe(recipe: Recipe) -> Probe:
    with contextlib.suppress(Exception):  # The optimizer may have float16 variables or constants of its own.
        return Probe(recipe, widens=not recipe.factory())
    try:
        return Probe(recipe)
    except Exception as error:
        raise ConfigError(
            "The optimizer cannot be run on other weights than the model's own, so it cannot be audited: "
            f"{type(error).__name__}: {str(error).splitlines()[0] if str(error) else ''}. It may hold those weights or "
            "their shapes. Let it take them from its arguments."
        ) from error


def _proposals(probe: Probe, experiments: Experiments) -> Iterator[tuple[Spec, Candidate | None]]:
    factory = probe.recipe.factory()
    if factory:
        yield factory, None
    for candidate in Identifier(probe, experiments).candidates():
        try:
            yield Spec.from_config(_config(probe, experiments, candidate)), candidate
        except ConfigError:  # No factory takes such numbers, as a negative rate.
            continue


def _config(probe: Probe, experiments: Experiments, candidate: Candidate) -> dict[str, Any]:
    """Add what a factory must know of the program: its outputs, its count and its loss scale."""
    recipe, config = (
        probe.recipe,
        {key: float(x) if isinstance(x, float) else x for key, x in candidate.options.items()},
    )
    if experiments.rate_input and isinstance(config["learning_rate"], float):
        config["learning_rate_factor"] = config.pop("learning_rate")
    roles = {experiments.rate_input: "learning_rate", experiments.step_input: "global_step"}
    outputs = [roles.get(f"output {position}") for position in range(len(recipe.outputs))] + [None]
    outputs[recipe.losses[0] if len(recipe.losses) == 1 else -1] = "loss"
    if "learning_rate" not in config and "learning_rate" not in outputs:
        outputs[-1] = "learning_rate"
    config["outputs"] = tuple(outputs[: 1 + max(position for position, role in enumerate(outputs) if role)])
    if recipe.count > 1 or recipe.is_pipeline:
        config["gradient_accumulation_count"] = recipe.count
    overflow = np.full((2, probe.size), experiments.usual)
    overflow[1, 0] = np.inf
    skips, scale = not probe.run(Trial(overflow))[1].any(), _loss_scale(probe)
    if skips and any(
        "LossScale" in type(each).__name__ and getattr(each, "dynamic", True) for each in recipe.optimizers()
    ):
        return {**config, "loss_scale": "auto"}
    return {**config, **({"loss_scale": scale} if scale > 1 else {}), **({"skip_nonfinite": True} if skips else {})}


def _loss_scale(probe: Probe) -> float:
    probe.run(Trial(np.zeros((1, probe.size))))
    return rounded(probe.loss_multiplier, 1e-6)


def _plain(spec: Spec) -> dict[str, Any]:
    config = spec.to_config()
    try:
        return json.loads(json.dumps(config))
    except TypeError:  # A factory of the program's own may hold functions or variables.
        return config


def _multiple(probe: Probe, seen: Candidate | None) -> dict[str, float]:
    """The total shows in the rate of an algorithm that follows its gradient, and otherwise in its epsilon."""
    recipe, stated = probe.recipe, probe.recipe.stated()
    parts = {"loss_scale": _loss_scale(probe), "count": float(recipe.count if recipe.method == "SUM" else 1)}
    options, total = seen.options if seen and not recipe.factory() else {}, None
    if (
        options.get("optimizer") in ("sgd", "sgdm")
        and isinstance(options["learning_rate"], float)
        and stated.get("learning_rate")
    ):
        total = options["learning_rate"] / stated["learning_rate"]
    elif options.get("epsilon") and stated.get("epsilon"):
        total = (stated["epsilon"] / options["epsilon"]) ** (0.5 if options.get("epsilon_inside_root") else 1)
    if total is None or not parts["loss_scale"]:
        return parts
    rest = rounded(total / parts["loss_scale"] / parts["count"], 1e-3)
    replicas = float(recipe.replicas) if rest == recipe.replicas else 1.0
    return {"total": rounded(total, 3e-4), **parts, "replicas": replicas, "other": rest / replicas}


def _options_that_differ(config: Mapping[str, Any], against: Spec) -> Iterator[str]:
    if not config:
        return
    ours, theirs = (
        {"optimizer": each.algorithm.name, **each.own_values, **vars(each.options), **each.to_config()}
        for each in (Spec.from_config(config), against)
    )
    for values in ours, theirs:  # It is their product that counts.
        if isinstance(values["learning_rate"], float):
            values["learning_rate"] *= values.pop("learning_rate_factor")
    given = [key for key in {**config, **against.to_config()} if key not in _NO_PART_OF_THE_UPDATE]
    for key in (
        key for key in given if key in ours and key in theirs and schema.key_of(ours[key]) != schema.key_of(theirs[key])
    ):
        if not (isinstance(ours[key], float) and isinstance(theirs[key], float) and ours[key] and theirs[key]):
            yield f"{key} is {theirs[key]!r}, and should be {ours[key]!r}"
        elif abs(theirs[key] / ours[key] - 1) > 3e-4:
            factor = theirs[key] / ours[key]
            yield f"{key} is {theirs[key]:.6g}, which is {factor:.4g} times the program's {ours[key]:.6g}"


def _instructions(recipe: Recipe, experiments: Experiments) -> Iterator[str]:
    if len(recipe.losses) > 1:
        positions = " and ".join(map(str, recipe.losses))
        yield f"Let the last stage also return the sum of its outputs {positions}, after the others."
    if experiments.rate_input and not experiments.rate_input.startswith("output"):
        yield f"Pass {experiments.rate_input} as optimizer(learning_rate=...)."
    for name in experiments.scale_inputs:
        yield f"Give the factory the value of {name} as loss_scale. The audit has not seen it."
    if recipe.is_keras:
        yield "Give compile the factory's keras_optimizer()."
    elif recipe.is_pipeline:
        yield "Pass **factory.pipeline_kwargs to pipeline(). Give it global_step= if the program reads its own step."
    else:
        yield "Use factory.optimizer() in place of the optimizer and all of its wrappers."


def _unseen(probe: Probe, experiments: Experiments, seen: Candidate | None) -> Iterator[str]:
    if seen and seen.last_step < LAST_STEP:
        yield f"what happens after step {seen.last_step:,}, where its rate becomes negative or NaN. A factory's stays 0"
    if experiments.rate_input:
        yield f"the values of {experiments.rate_input}, which is the rate. The rates here are for a value of 1"
    for name in probe.idle_counters:
        yield f"whether anything advances {name}. The optimizer does not, and it was taken to count updates"
    if probe.recipe.replicas == 1:
        yield "what it does on several replicas, since the program has one"
    yield "rounding to 16 bits: the probes are float32"
