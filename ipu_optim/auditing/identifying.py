"""Working out the options of a factory from a probe's steps. Only `proving` may vouch for them."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Iterable, Iterator, Mapping, Sequence

import numpy as np
import regex

from ipu_optim.auditing import schedules
from ipu_optim.auditing.experiments import TINY, UPDATES, Experiments, in_float32, tolerance
from ipu_optim.auditing.fitting import CLOSE, Fit, Observed, best_size, clipped, fit, rounded
from ipu_optim.auditing.formulas import State, formulas
from ipu_optim.auditing.probe import Probe, Trial
from ipu_optim.spec import rate
from ipu_optim.spec.specification import Spec

_ELEMENTS, _LONGEST_TRIAL = 96, 600
_BIAS_CORRECTIONS = ("own powers", "by the step", None)


@dataclass
class Candidate:
    options: dict[str, Any]
    """The algorithm's, the rate, clipping and decay."""
    doubts: list[str] = field(default_factory=list)
    """What was seen that these options do not explain."""
    rates: Mapping[int, float] = field(default_factory=dict)
    """The effective rate at the steps that were tried."""
    corrects_bias_by_the_step: bool = False
    """Setting its counter then changes its bias correction, which a factory's does not."""
    long_trial: int = 0
    """How many updates it takes until all of its options are felt, if that is more than a few."""
    last_step: int = schedules.LAST_STEP
    """After this one, the rate was seen to be negative or NaN."""


class Identifier:
    def __init__(self, probe: Probe, experiments: Experiments) -> None:
        self._probe, self._seen = probe, experiments
        self._first_steps: dict[int, float] = {}

    def candidates(self) -> Iterator[Candidate]:
        """Yield the options that explain all that was seen, and at last the nearest, with its doubts."""
        probe, scales = self._probe, np.array(self._seen.scales)[self._probe.weight_of]
        if not scales.any():
            return
        runs = [
            self._seen.random_gradients(TINY, self._seen.unclipped)
            for _ in range(-(-_ELEMENTS // np.count_nonzero(scales)))
        ]
        steps = [
            -probe.run(Trial(each, fed=self._seen.varying_rate()))[:, scales > 0] / scales[scales > 0] for each in runs
        ]
        gradients = np.hstack([each[:, scales > 0] for each in runs])
        some = self._seen.random.permutation(gradients.shape[1])[: 2 * _ELEMENTS]
        observed, nearest, fits = Observed(gradients[:, some], np.hstack(steps)[:, some]), [], []
        for clips in False, True:
            for formula in formulas(in_keras=probe.recipe.is_keras):
                fits.append(fit(formula, observed, clips=clips))
                for candidate in self._completed(fits[-1]) if fits[-1].error < 3 * CLOSE else ():
                    nearest.append(candidate)
                    yield from [] if candidate.doubts else [candidate]
            if nearest:
                yield min(nearest, key=lambda candidate: (not candidate.rates, len(candidate.doubts)))
                return
        best = min(fits, key=lambda each: each.error * (1 + len(each.numbers)) ** 0.1)
        candidate = next(self._completed(best))
        candidate.doubts.insert(0, f"its steps differ from that formula's by up to {best.error:.1%}")
        yield candidate

    def _completed(self, found: Fit) -> Iterator[Candidate]:
        """Yield a candidate for each way in which the formula might correct its bias, up to the first that is right."""
        for correction in _BIAS_CORRECTIONS if found.formula.may_correct_bias else [None]:
            candidate = Candidate(
                {**found.formula.options, **found.numbers}, corrects_bias_by_the_step=correction == "by the step"
            )
            if found.formula.may_correct_bias and not correction:
                if candidate.options["optimizer"] == "nadam" or candidate.options["epsilon_after_correction"]:
                    return
                candidate.options.update(optimizer="adamw", bias_correction=False)
            self._add_rate(candidate, found, correction)
            if not candidate.doubts:
                found = self._with_late_epsilon(candidate, found)
                self._add_decay(candidate, found, correction)
                self._add_limit(candidate, found, correction)
            self._add_groups(candidate)
            yield candidate

    def _correction(self, found: Fit, correction: str | None, age: int) -> float:
        if not correction:
            return 1.0
        # In float32, whose rounding of 1 - beta2^t would otherwise pass for a wobble in the rate.
        first, second = (float(np.float32(found.numbers[name]) ** np.float32(age)) for name in ("beta1", "beta2"))
        return float(np.sqrt(1 - second) / (1 - first))

    def _predicted(
        self, found: Fit, correction: str | None, gradients: np.ndarray, rates: Iterable[float], start: int = 0
    ) -> np.ndarray:
        state: State = ()
        age, steps = start if correction == "by the step" else 0, []
        for number, (gradient, each) in enumerate(zip(gradients, rates), start=1):
            each = each * self._correction(found, correction, age + number)
            step, state = found.formula.step(state, gradient, each, {**found.numbers, "age": age})
            steps.append(step)
        return np.array(steps)

    def _add_rate(self, candidate: Candidate, found: Fit, correction: str | None) -> None:
        probe = self._probe
        rates: dict[int, float] = {}
        element, gradient = (
            int(np.argmax(probe.weight_of == self._seen.reference)),
            np.full((1, probe.size), self._seen.usual),
        )

        def rate_at(step: int) -> float:
            if step not in self._first_steps:
                self._first_steps[step] = -probe.run(Trial(gradient, start=step))[0, element]
            unit = self._predicted(found, correction, clipped(gradient, found.numbers), [1.0], step)[0, element]
            value = self._first_steps[step] / unit
            if step >= UPDATES and not value >= 0:  # No run goes so far past its schedule's end.
                candidate.last_step, value = min(candidate.last_step, step - 1), 0.0
            return rates.setdefault(step, value + 0.0)  # Without the sign of a zero.

        fed = self._seen.varying_rate().get(self._seen.rate_input or "", 1.0)
        natural = found.rates / fed / [self._correction(found, correction, age + 1) for age in range(UPDATES)]
        if not np.allclose(natural, list(map(rate_at, range(UPDATES))), rtol=5 * CLOSE, atol=0):
            candidate.doubts.append("its rate changes from update to update in a way that no step counter explains")
            candidate.options["learning_rate"] = rounded(abs(float(natural[-1])))
            return
        options, candidate.rates = schedules.schedule_of(rate_at, rates.copy), rates
        if options is None:
            candidate.doubts.append(
                "its rate follows no named schedule. Give a factory that rate as a function of the step"
            )
        elif self._seen.rate_input and not isinstance(options["learning_rate"], float):
            candidate.doubts.append(f"its rate is {self._seen.rate_input} times a schedule of its own")
        candidate.options.update(options or {"learning_rate": rounded(max(map(abs, rates.values())))})

    def _rates_from(self, candidate: Candidate, start: int, updates: int) -> list[float]:
        given: dict[str, Any] = {
            key: candidate.options[key] for key in ("learning_rate", "warmup_steps") if key in candidate.options
        }
        parsed = Spec.from_config({"optimizer": "sgd", **given}).options
        return [rate.on_host(parsed, start + number) for number in range(updates)]

    def _with_late_epsilon(self, candidate: Candidate, found: Fit) -> Fit:
        """RMSProp's first mean square hides its epsilon until it has decayed."""
        if "initial_mean_square" not in found.numbers:
            return found
        updates = min(int(np.log(1e-12) / np.log(found.numbers["decay"])), _LONGEST_TRIAL)
        gradients = np.full((updates, self._probe.size), TINY)
        element, rates = (
            np.argmax(self._probe.weight_of == self._seen.reference),
            self._rates_from(candidate, 0, updates),
        )
        seen = -self._probe.run(Trial(gradients))[:, element]

        def with_epsilon(epsilon: float) -> Fit:
            return found._replace(numbers={**found.numbers, "epsilon": epsilon})

        def error(epsilon: float) -> float:
            predicted = self._predicted(with_epsilon(epsilon), None, gradients[:, element], rates)
            return float(np.mean(np.abs(predicted - seen) / (np.abs(seen) + 1e-36)))

        candidate.options["epsilon"], candidate.long_trial = best_size(error, 1e-5), updates
        return with_epsilon(candidate.options["epsilon"])

    def _add_limit(self, candidate: Candidate, found: Fit, correction: str | None) -> None:
        if not self._seen.clipping:
            return
        probe, scales = self._probe, np.array(self._seen.scales)[self._probe.weight_of]
        start = max(candidate.rates, key=lambda step: rounded(candidate.rates[step]))
        gradients = self._seen.random_gradients(0.1, 1, 3) * self._seen.unclipped * np.array([[1e5], [1], [1e6]])
        seen, rates = -probe.run(Trial(gradients, start=start)), self._rates_from(candidate, start, 3)
        parts = probe.weight_of if self._seen.clipping == "clip_tensor_norm" else np.zeros(probe.size, int)
        norms = np.array([np.sqrt(np.bincount(parts, gradient**2))[parts] for gradient in gradients])

        def error(limit: float) -> float:
            shrunk = clipped(gradients * limit / np.maximum(norms, limit), found.numbers)
            predicted = self._predicted(found, correction, shrunk, rates, start) * scales
            return float(np.mean(np.abs(predicted - seen) / (np.abs(predicted) + np.abs(seen) + 1e-36)))

        candidate.options[self._seen.clipping] = best_size(error, 1e-6)

    def _add_decay(self, candidate: Candidate, found: Fit, correction: str | None) -> None:
        """Weights of zero have hidden any decay so far, and LAMB's scaling of each weight's step."""
        probe, options, scales = self._probe, candidate.options, np.array(self._seen.scales)[self._probe.weight_of]
        start = max(candidate.rates, key=lambda step: rounded(candidate.rates[step]))
        rates, weights = np.array(self._rates_from(candidate, start, 3)), self._random_weights()
        is_decayed = (
            np.bincount(probe.weight_of, probe.run(Trial(np.zeros((3, probe.size)), weights, start)).any(0)) > 0
        )
        gradients = self._seen.random_gradients(self._seen.usual / 10, self._seen.usual, 3)
        runs = [
            (gradients, weights * size)
            for size in (1, 1e3 * self._seen.usual, 10 * self._seen.usual, 100)
            for _ in range(-(-24 // probe.size))
        ]
        # Decay of a few units of a weight's last digit shows only without a gradient, and on many elements.
        runs = [(0 * gradients, weights)] * -(-_ELEMENTS // probe.size) + runs
        runs = [(each, in_float32(w * self._seen.random.uniform(1, 1.2, probe.size))) for each, w in runs]
        seen = [-probe.run(Trial(each, w, start)) for each, w in runs]

        def norms(values: np.ndarray) -> np.ndarray:
            return np.sqrt(np.bincount(probe.weight_of, values**2))

        by_norm = norms(seen[-1][0]) / np.maximum(rates[0] * norms(runs[-1][1] * scales), 1e-36)
        is_adapted = (np.abs(by_norm - 1) < 1e-2) & found.formula.may_correct_bias

        def predicted(kind: str, decay: float, gradients: np.ndarray, w: np.ndarray) -> np.ndarray:
            pull, gradients = decay * w * is_decayed[probe.weight_of], clipped(gradients, found.numbers)
            steps = self._predicted(found, correction, gradients + pull * (kind == "coupled"), rates, start)
            steps = steps + {"coupled": 0, "decoupled": rates[:, None], "without the rate": 1}[kind] * pull
            if is_adapted.any():
                ratios = np.array(
                    [each * norms(w) / np.maximum(norms(step), 1e-36) for each, step in zip(rates, steps)]
                )
                steps = steps * np.where(is_adapted, ratios, 1)[:, probe.weight_of]
            return steps * scales

        def error(kind: str, decay: float) -> float:
            misses = [
                (predicted(kind, decay, *run) - steps) / tolerance(steps, run[1]) for run, steps in zip(runs, seen)
            ]
            return float(np.sqrt(np.mean(np.minimum(np.square(misses), 1e8))))

        kinds = ["decoupled"] if is_adapted.any() else ["coupled", "decoupled", "without the rate"]
        decays = {kind: best_size(lambda decay: error(kind, decay), 1e-4) for kind in kinds if is_decayed.any()}  # noqa: B023
        errors = {kind: error(kind, decay) for kind, decay in decays.items()} or {"decoupled": error("decoupled", 0.0)}
        kind = next((kind for kind in errors if errors[kind] <= min(0.5, 1.1 * min(errors.values()) + 1e-3)), None)
        if kind is None:
            candidate.doubts.append("once the weights are not zero, its steps are not those of any decay, or of LAMB")
            return
        if is_adapted.any():
            if correction and not options.get("epsilon_after_correction"):
                candidate.doubts.append("it adds epsilon before its bias correction, and lamb adds it afterwards")
            options.pop("amsgrad", None), options.pop("epsilon_after_correction", None)
            options.update(optimizer="lamb", bias_correction=bool(correction))
            if (is_adapted != is_decayed).any() and not (is_adapted.all() and not decays):
                options["exclude_from_layer_adaptation"] = patterns_for(probe.names, ~is_adapted)
        if decays:
            options.update(weight_decay=decays[kind], exclude_from_weight_decay=patterns_for(probe.names, ~is_decayed))
            options.update(_decay_options(str(options["optimizer"]), kind))
            if options["optimizer"] == "adamw" and kind == "coupled":  # Only adaml has no correction, and L2.
                options.update(optimizer="adaml")
                for name in "bias_correction", "amsgrad", "epsilon_after_correction":
                    del options[name]

    def _random_weights(self) -> np.ndarray:
        return self._seen.random.uniform(1, 1.6, self._probe.size) * self._seen.random.choice([-1, 1], self._probe.size)

    def _add_groups(self, candidate: Candidate) -> None:
        names, scales = self._probe.names, np.array(self._seen.scales)
        if self._seen.late:
            candidate.doubts.append(
                f"{self._seen.late[0]} begins to train later. Give a factory a group with a start_step"
            )
        if not scales.all():
            candidate.options["var_list"] = patterns_for(names, scales > 0)
        groups = [
            {"match": patterns_for(names, scales == x), "learning_rate_scale": float(x)}
            for x in sorted({*scales} - {0, 1})
        ]
        candidate.options.update({"groups": groups} if groups else {})


def _decay_options(name: str, kind: str) -> dict[str, Any]:
    if kind == "without the rate":
        return {"decay_with_rate": False}
    if kind == "coupled" or name in ("adamw", "lamb", "lion"):
        return {}
    return {"optimizer": "adamw"} if name == "adam" else {"decoupled_decay": True}


def patterns_for(names: Sequence[str], chosen: np.ndarray) -> list[str]:
    """Return regular expressions that match just the chosen names: by their last parts, where that is enough."""
    others = [name for name, is_chosen in zip(names, chosen) if not is_chosen]
    patterns: list[str] = []
    for name in (name for name, is_chosen in zip(names, chosen) if is_chosen):
        if not any(regex.search(pattern, name) for pattern in patterns):
            parts = [regex.escape(part) for part in name.split("/")]
            tries = [f"{parts[-1]}$", *(f"{part}/" for part in parts[:-1]), f"^{'/'.join(parts)}$"]
            patterns.append(next((p for p in tries if not any(regex.search(p, each) for each in others)), tries[-1]))
    return patterns
