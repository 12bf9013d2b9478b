"""Fitting a formula's numbers to the steps that a probe took from weights of zero. It needs no TensorFlow."""

from __future__ import annotations

from typing import Callable, NamedTuple

import numpy as np

from ipu_optim.auditing.formulas import FRACTIONS, Formula, Numbers, State

CLOSE = 1e-4
"""The relative error within which two float32 computations count as the same."""
SIZES = 10.0 ** np.arange(-30, 12.1, 1.0)
_LEAST_DISTANCE = 1e-6
"""A fraction that is nearer to 1 has hardly any digits in float32."""
_USUAL_FRACTIONS = (0.5, 0.8, 0.9, 0.95, 0.99, 0.999, 0.9999)


class Observed(NamedTuple):
    """Both arrays go by update and element. All elements have had the same rates."""

    gradients: np.ndarray
    steps: np.ndarray


class Fit(NamedTuple):
    formula: Formula
    numbers: Numbers
    """The formula's, and `clip_value` if elements are clipped."""
    rates: np.ndarray
    """For each update. They include any bias correction."""
    error: float
    """The largest, relative to the step."""


def rounded(value: float, within: float = CLOSE) -> float:
    """Return the number with the fewest digits that is this close, relatively."""
    candidates = (float(f"{value:.{digits}g}") for digits in range(1, 10))
    return next(each for each in candidates if not abs(each - value) > within * abs(value))


def clipped(gradient: np.ndarray, numbers: Numbers) -> np.ndarray:
    limit = numbers.get("clip_value", np.inf)
    return np.clip(gradient, -limit, limit)


def _errors(formula: Formula, numbers: Numbers, observed: Observed) -> tuple[np.ndarray, np.ndarray]:
    """Return the relative errors with the best rate for each update, and those rates."""
    state: State = ()
    errors, rates = [], []
    for gradient, seen in zip(clipped(observed.gradients, numbers), observed.steps):
        at_0, at_1 = (formula.step(state, gradient, rate, numbers)[0] for rate in (0.0, 1.0))
        scale = np.abs(seen) + 1e-3 * np.abs(at_0) + 1e-36
        slope, rest = (at_1 - at_0) / scale, (seen - at_0) / scale
        # The median stands up to a wrong guess. Near the right one, a mean is as good, and smooth.
        ratios = rest[slope != 0] / slope[slope != 0]
        middle = np.median(ratios) if len(ratios) else 0.0
        trust = 1 / (1 + (10 * (ratios / middle - 1)) ** 2) if middle else None
        rates.append(middle if trust is None else np.average(ratios, weights=trust))
        step, state = formula.step(state, gradient, rates[-1], numbers)
        errors.append((step - seen) / (scale + np.abs(step)) * 2)
    return np.nan_to_num(np.concatenate(errors), nan=2.0), np.array(rates)


def fit(formula: Formula, observed: Observed, *, clips: bool) -> Fit:
    def errors(numbers: Numbers) -> np.ndarray:
        return _errors(formula, numbers, observed)[0]

    numbers: Numbers = {**formula.numbers, **({"clip_value": 1.0} if clips else {})}
    with np.errstate(all="ignore"):
        for name in [*reversed(list(numbers))] * 2:
            choices = _USUAL_FRACTIONS if name in FRACTIONS else SIZES
            numbers = min(({**numbers, name: each} for each in choices), key=lambda each: np.abs(errors(each)).sum())
        # RMSProp's epsilon can pass for its first mean square, and then the search does not find its way back.
        square = numbers.get("initial_mean_square")
        others = (
            [
                {
                    **numbers,
                    "initial_mean_square": max(square, numbers["epsilon"]),
                    "epsilon": 1e-4 * max(square, numbers["epsilon"]),
                }
            ]
            if square
            else []
        )
        ends = [_descended(errors, start, list(start)) for start in (numbers, *others)]
        numbers = min(ends, key=lambda each: np.abs(errors(each)).max())
        for settled, name in enumerate(list(numbers) if np.abs(errors(numbers)).max() < 100 * CLOSE else (), start=1):
            numbers = _with_round_number(errors, numbers, name, free=list(numbers)[settled:])
        found, rates = _errors(formula, numbers, observed)
    return Fit(formula, numbers, rates, float(np.abs(found).max()))


def _with_round_number(
    errors: Callable[[Numbers], np.ndarray], numbers: Numbers, name: str, free: list[str]
) -> Numbers:
    """People write round numbers. Take the roundest for this one that fits as well, once the `free` follow."""
    allowed = max(2 * np.abs(errors(numbers)).max(), CLOSE / 5)
    for within in 0.3, 3e-2, 3e-3, 3e-4, 3e-5:
        value = (
            round(1 - rounded(1 - numbers[name], within), 12) if name in FRACTIONS else rounded(numbers[name], within)
        )
        candidate = _descended(errors, {**numbers, name: value}, free)
        if np.abs(errors(candidate)).max() <= allowed:
            return candidate
    return numbers


def _descended(errors: Callable[[Numbers], np.ndarray], numbers: Numbers, free: list[str]) -> Numbers:
    """Improve the `free` numbers by Levenberg and Marquardt's method, on logarithmic scales."""

    def moved(by: np.ndarray) -> Numbers:
        factors = dict(zip(free, np.exp(np.clip(by, -2, 2))))
        distances = {n: (1 - numbers[n] if n in FRACTIONS else numbers[n]) * factors[n] for n in free}
        return {
            **numbers,
            **{n: 1 - min(max(x, _LEAST_DISTANCE), 1.0) if n in FRACTIONS else x for n, x in distances.items()},
        }

    current, damping = errors(numbers), 1e-6
    for _ in range(25 if free else 0):
        slopes = np.transpose([(errors(moved(1e-4 * unit)) - current) / 1e-4 for unit in np.eye(len(free))])
        normal = slopes.T @ slopes
        damped = normal + damping * np.diag(np.diag(normal)) + 1e-14 * np.eye(len(free))
        change = -np.linalg.solve(damped, slopes.T @ current)
        candidate = moved(change)
        found = errors(candidate)
        if found @ found < current @ current:
            numbers, current, damping = candidate, found, damping / 10
        else:
            damping = max(100 * damping, 1e-3)
        if np.abs(change).max() < 1e-7 or damping > 1e4:
            break
    return numbers


def best_size(error: Callable[[float], float], tolerance: float) -> float:
    """Return the roundest positive number whose `error` is hardly above the least."""
    best = min(SIZES, key=error)
    for width in 1.0, 0.1, 1e-2, 1e-3, 1e-4, 1e-5:
        best = min(best * 10 ** np.linspace(-width, width, 21), key=error)
    allowed = 1.05 * error(best) + tolerance
    return next(
        (x for x in (rounded(best, within) for within in (0.3, 3e-2, 3e-3, 3e-4)) if error(x) <= allowed),
        rounded(best, 1e-5),
    )
