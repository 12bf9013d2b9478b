"""Running a factory beside a recipe, on gradients from tiny to huge, so that epsilon and each limit are felt."""

from __future__ import annotations

from typing import Any, Iterator, Mapping

import numpy as np
import tensorflow as tf

from ipu_optim.auditing.experiments import HUGE, TINY, UPDATES, Experiments, in_float32, tolerance
from ipu_optim.auditing.identifying import Candidate
from ipu_optim.auditing.probe import Probe, Trial
from ipu_optim.auditing.recipe import Recipe
from ipu_optim.errors import ConfigError
from ipu_optim.factory import OptimizerFunction
from ipu_optim.spec.specification import Spec

_FEW_MICRO_BATCHES, _ELEMENTS_FOR_DECAY = 4, 200
_DECAY = "with no gradient"


class Proof:
    """The recipe's steps on a fixed set of trials, against which any number of factories can be held."""

    def __init__(self, probe: Probe, experiments: Experiments, seen: Candidate | None) -> None:
        self._probe, self._rate_input, self._seen = probe, experiments.rate_input, seen
        self._trials = list(_trials(probe, experiments, seen))
        self._steps = [probe.run(trial) for _, trial in self._trials]

    def difference(self, spec: Spec) -> str | None:
        """Say where a factory's updates are not the recipe's, or return None if they are the same."""
        try:
            ours = Probe(self._recipe_for(spec))
        except ConfigError as error:
            return f"it does not suit the program: {error}"
        decayed = []
        for (title, trial), steps in zip(self._trials, self._steps):
            shares = np.resize(trial.shares, (ours.count, ours.recipe.replicas))
            found = ours.run(trial._replace(shares=shares, fed=self._fed_for(ours, trial.fed)))
            decayed += [np.vstack([steps, found])] * (title == _DECAY)
            # A step that nearly cancels is as uncertain as the ones before it.
            allowed = tolerance(np.maximum.accumulate(np.abs(steps)), trial.weights)
            excess = np.nan_to_num(np.abs(found - steps) / allowed, nan=np.inf)
            if excess.max() > 1:
                update, element = np.unravel_index(excess.argmax(), excess.shape)
                name = self._probe.names[self._probe.weight_of[element]]
                return (
                    f"{title}, update {trial.start + update + 1} moves {name} by {steps[update, element]:.4g} in the "
                    f"program, and by {found[update, element]:.4g} with the factory"
                )
        # Rounding hides a small decay in each element, but not in their mean.
        theirs, own = np.hstack(decayed)
        if abs(np.mean(theirs - own)) > 3e-4 * np.abs(theirs).mean() + 4 * np.std(theirs - own) / np.sqrt(len(own)):
            return f"{_DECAY}, weights move by {theirs.mean():.4g} on average, and by {own.mean():.4g} with the factory"
        return self._rates_differ(spec)

    def _rates_differ(self, spec: Spec) -> str | None:
        """The trials have fixed the rate's size. This holds its course against all steps that were tried."""
        rates = self._seen.rates if self._seen and spec.options.learning_rate is not None else {}
        function, peak = OptimizerFunction(spec), max(rates, key=rates.__getitem__, default=0)
        ours = {step: function.learning_rate_at(step + spec.options.first_step) for step in rates}
        for step in sorted(rates) if rates and ours[peak] else ():
            if abs(ours[step] / ours[peak] - rates[step] / rates[peak]) > 1e-3 * rates[step] / rates[peak] + 1e-5:
                return f"at step {step:,} the program's rate is {rates[step]:.4g}, and the factory's {ours[step]:.4g}"
        return None

    def _fed_for(self, ours: Probe, fed: Mapping[str, Any]) -> Mapping[str, Any]:
        is_an_output = self._rate_input in ours.fed
        return (
            fed if is_an_output or not fed else {f"output {len(ours.recipe.outputs) - 1}": fed[str(self._rate_input)]}
        )

    def _recipe_for(self, spec: Spec) -> Recipe:
        """The factory takes the place of the optimizer function in a pipeline, which serves for Keras too."""
        recipe, config = self._probe.recipe, spec.to_config()
        if spec.options.gradient_accumulation_count not in (None, recipe.count):
            raise ConfigError(f"gradient_accumulation_count is {recipe.count} there")
        # A mean is the same for any count, and a few micro-batches are quicker.
        count = min(recipe.count, _FEW_MICRO_BATCHES) if spec.options.reduction == "mean" else recipe.count
        config["gradient_accumulation_count"], outputs = count, list(recipe.outputs)
        takes_a_tensor = spec.options.learning_rate is None and not str(self._rate_input).startswith("output")
        if takes_a_tensor:
            outputs.append(tf.TensorSpec([]))
            config["outputs"] = ("loss", "learning_rate")
        function = OptimizerFunction(Spec.from_config(config))

        def called(_: Any, *values: tf.Tensor) -> Any:
            total = [tf.add_n([values[position] for position in recipe.losses])] * (len(recipe.losses) > 1)
            return function(*values, *total)

        others = {name: 1.0 for name in config.get("outputs", ()) if name not in (None, "loss")}
        return Recipe(
            recipe.weights,
            called,
            function.optimizer(**others),
            outputs,
            recipe.losses,
            count=count,
            method=spec.options.accumulation_method,
            replicas=recipe.replicas,
            graphs=[tf.Graph()],
        )


def _trials(probe: Probe, experiments: Experiments, seen: Candidate | None) -> Iterator[tuple[str, Trial]]:
    random, fed = np.random.RandomState(1), experiments.varying_rate()
    rates = seen.rates if seen and not seen.corrects_bias_by_the_step else {}
    steps, peak = sorted(rates), max(rates, key=rates.__getitem__, default=0)
    # Momentum shows where it has the rate only when that changes.
    changes = {step: abs(rates[after] - rates[step]) for step, after in zip(steps, steps[1:]) if after == step + 1}
    corner = max(changes, key=changes.__getitem__, default=0) - 2
    corner = max(min(corner, seen.last_step - UPDATES) if seen else corner, 0)

    def gradients(smallest: float, largest: float) -> np.ndarray:
        return experiments.random_gradients(smallest, largest) * random.choice([1, 1, -1], (UPDATES, probe.size))

    def weights(size: float) -> np.ndarray:
        return in_float32(random.uniform(-size, size, probe.size))

    sizes = 10.0 ** np.arange(np.log10(TINY) + 2, np.log10(HUGE) + 1, 3 if probe.size >= 12 else 1)
    for size in sizes:
        yield f"on gradients of about {size:.0e}", Trial(gradients(size / 100, size), fed=fed)
    growing = gradients(0.1, 1) * 10.0 ** random.permutation(np.linspace(-8, 6, UPDATES))[:, None]
    yield "on gradients whose size changes", Trial(growing, fed=fed)
    for start, size in (0, 1.0), (peak, 1e-3), (peak, 10.0), (corner, 0.0):
        trial = Trial(gradients(experiments.usual / 100, experiments.usual), weights(size), start, fed=fed)
        yield f"on weights of about {size:g}" if size else "where the rate changes", trial
    for _ in range(-(-_ELEMENTS_FOR_DECAY // probe.size)):
        yield _DECAY, Trial(np.zeros((1, probe.size)), in_float32(random.uniform(1, 2, probe.size)), peak)
    yield "on large gradients and weights", Trial(gradients(1, 1e3), weights(1.0), peak, fed=fed)
    if seen and seen.long_trial:
        yield "after many tiny gradients", Trial(np.full((seen.long_trial, probe.size), TINY))
