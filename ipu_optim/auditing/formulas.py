"""The algorithms that an audit can recognise, in NumPy, each with the numbers that are fitted to what it sees.

A formula takes its state, the gradient, the rate and its numbers. It returns the weight's step without its sign, which
must be affine in the rate, and the next state. Adam's bias correction is left to the rate.
"""

from __future__ import annotations

from typing import Any, Callable, Mapping, NamedTuple, Tuple

import numpy as np

Numbers = Mapping[str, float]
State = Tuple[Any, ...]
Step = Callable[[State, np.ndarray, Any, Numbers], Tuple[np.ndarray, State]]

FRACTIONS = ("momentum", "beta1", "beta2", "decay")
"""These lie between 0 and 1. All other numbers are positive, and may be of any size."""


class Formula(NamedTuple):
    options: Mapping[str, Any]
    """The factory's name, and the options that choose this variant."""
    numbers: Numbers
    """Where their fit begins."""
    step: Step
    may_correct_bias: bool = False


def _sgd(state: State, g: np.ndarray, rate: Any, _: Numbers) -> tuple[np.ndarray, State]:
    return rate * g, state


def _momentum(*, nesterov: bool, rate_in_momentum: bool) -> Formula:
    def step(state: State, g: np.ndarray, rate: Any, numbers: Numbers) -> tuple[np.ndarray, State]:
        (total,), g = state or (0.0,), rate * g if rate_in_momentum else g
        total = numbers["momentum"] * total + g
        direction = g + numbers["momentum"] * total if nesterov else total
        return direction if rate_in_momentum else rate * direction, (total,)

    return Formula(
        {"optimizer": "sgdm", "nesterov": nesterov, "rate_in_momentum": rate_in_momentum}, {"momentum": 0.9}, step
    )


def _adam(name: str = "adam", *, amsgrad: bool = False, epsilon_after_correction: bool = False) -> Formula:
    def step(state: State, g: np.ndarray, rate: Any, numbers: Numbers) -> tuple[np.ndarray, State]:
        (m, v, largest, t), beta1, beta2 = state or (0.0, 0.0, 0.0, 0), numbers["beta1"], numbers["beta2"]
        m, v, t = beta1 * m + (1 - beta1) * g, beta2 * v + (1 - beta2) * g**2, t + 1
        largest = np.maximum(largest, v) if amsgrad else v
        epsilon = numbers["epsilon"] * (
            np.sqrt(1 - beta2 ** (t + numbers.get("age", 0))) if epsilon_after_correction else 1
        )
        mean = beta1 * m + (1 - beta1) * g if name == "nadam" else m
        return rate * mean / (np.sqrt(largest) + epsilon), (m, v, largest, t)

    variant = {"amsgrad": amsgrad, "epsilon_after_correction": epsilon_after_correction} if name == "adam" else {}
    return Formula({"optimizer": name, **variant}, {"beta1": 0.9, "beta2": 0.999, "epsilon": 1e-8}, step, True)


def _rmsprop(*, inside: bool, starts_above_zero: bool, with_momentum: bool) -> Formula:
    def step(state: State, g: np.ndarray, rate: Any, numbers: Numbers) -> tuple[np.ndarray, State]:
        square, total = state or (numbers.get("initial_mean_square", 0.0), 0.0)
        square = numbers["decay"] * square + (1 - numbers["decay"]) * g**2
        root = np.sqrt(square + numbers["epsilon"]) if inside else np.sqrt(square) + numbers["epsilon"]
        total = numbers.get("momentum", 0.0) * total + rate * g / root
        return total, (square, total)

    numbers = {"decay": 0.9, "epsilon": 1e-8, **({"momentum": 0.9} if with_momentum else {})}
    options = {"optimizer": "rmsprop", "epsilon_inside_root": inside, "initial_mean_square": 0.0}
    return Formula(options, {**numbers, **({"initial_mean_square": 1.0} if starts_above_zero else {})}, step)


def _adagrad(state: State, g: np.ndarray, rate: Any, numbers: Numbers) -> tuple[np.ndarray, State]:
    (total,) = state or (numbers["initial_accumulator_value"],)
    return rate * g / np.sqrt(total + g**2), (total + g**2,)


def _lion(state: State, g: np.ndarray, rate: Any, _: Numbers) -> tuple[np.ndarray, State]:
    """Its betas only decide signs, which no fit can follow. So only the usual ones are recognised."""
    (m,) = state or (0.0,)
    return rate * np.sign(0.9 * m + 0.1 * g), (0.99 * m + 0.01 * g,)


def formulas(*, in_keras: bool) -> list[Formula]:
    """Return them in the order in which they are tried. While the rate stands still, the first that fits is taken."""
    places = (
        (True, False) if in_keras else (False, True)
    )  # Keras's momentum holds the rate, which callbacks may change.
    return [
        Formula({"optimizer": "sgd"}, {}, _sgd),
        *(_momentum(nesterov=nesterov, rate_in_momentum=place) for nesterov in (False, True) for place in places),
        _adam(),
        _adam(epsilon_after_correction=True),
        _adam(amsgrad=True),
        _adam("nadam"),
        Formula({"optimizer": "adagrad"}, {"initial_accumulator_value": 0.1}, _adagrad),
        Formula({"optimizer": "lion"}, {}, _lion),
        *(
            _rmsprop(inside=inside, starts_above_zero=above, with_momentum=with_momentum)
            for with_momentum in (False, True)
            for inside, above in ((True, True), (True, False), (False, False))
        ),
    ]
