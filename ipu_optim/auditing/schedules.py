"""Finding a named schedule that gives the rates which a probe shows at steps of our choice."""

from __future__ import annotations

import math
from typing import Any, Callable, Dict, Iterator

from ipu_optim.auditing.fitting import CLOSE, rounded
from ipu_optim.errors import ConfigError
from ipu_optim.spec import rate
from ipu_optim.spec.specification import Spec

Rates = Callable[[int], float]
Options = Dict[str, Any]

LAST_STEP = 2**24
"""float32 counts no further."""
LADDER = sorted({*range(6), *(int(2 ** (power / 2)) for power in range(5, 49))})
_MOST_CORNERS = 24


def schedule_of(rates: Rates, seen: Callable[[], Dict[int, float]]) -> Options | None:
    """Return the options of a factory's rate that agree with all the rates that were `seen`, or None."""
    peak = max(map(rates, LADDER))
    for options in _candidates(rates, peak) if peak > 0 else ():
        try:
            parsed = Spec.from_config({"optimizer": "sgd", **options}).options
        except ConfigError:
            continue
        if all(abs(rate.on_host(parsed, s) - r) <= 3 * CLOSE * r + 3e-6 * peak for s, r in seen().items()):
            return options
    return None


def _candidates(rates: Rates, peak: float) -> Iterator[Options]:
    yield {"learning_rate": rounded(rates(0), CLOSE / 3)}
    yield from ({"learning_rate": curve} for curve in _curves(rates, peak))
    if rates(0) == 0 < rates(1):
        ramp = _end_of_line(rates, 0, peak)
        after = [rounded(rates(ramp)), *_curves(lambda step: rates(min(ramp + step, LAST_STEP)), peak)]
        yield from ({"learning_rate": curve, "warmup_steps": ramp} for curve in after)
    corners = [0]
    while corners[-1] < LAST_STEP and len(corners) <= _MOST_CORNERS:
        corners.append(_end_of_line(rates, corners[-1], peak))
    corners = corners[:-1] if corners[-1] == LAST_STEP else corners
    values = [rounded(rates(step), CLOSE / 3) for step in corners]
    jumps = [step for step, following in zip(corners, corners[1:]) if following == step + 1]
    levels = [rounded(rates(step), CLOSE / 3) for step in (*jumps, LAST_STEP)]
    if len(jumps) > 2 and levels[0]:
        factor = rounded(rates(jumps[1]) / rates(jumps[0]))
        stairs = {"initial": levels[0], "decay_rate": factor, "decay_steps": jumps[0] + 1, "staircase": True}
        yield {"learning_rate": {"schedule": "exponential", **stairs}}
    if corners[-1] < LAST_STEP and _is_flat(rates(corners[-1]), rates(LAST_STEP), peak):
        yield {"learning_rate": {"schedule": "stepwise", "boundaries": jumps, "values": levels}}
        yield {"learning_rate": {"schedule": "interpolated", "boundaries": corners, "values": values}}


def _is_flat(first: float, second: float, peak: float) -> bool:
    return abs(first - second) <= 1e-6 * peak


def _curves(rates: Rates, peak: float) -> Iterator[Options]:
    """Yield a guess for each kind of smooth decay, from the step at which it has fallen about half of the way."""
    first, final = rates(0), rates(LAST_STEP)
    if not first > final:
        return
    middle = next(step for step in LADDER if rates(step) <= (first + final) / 2)
    middle = middle if rates(middle) > final else LADDER[LADDER.index(middle) - 1]
    share = (rates(middle) - final) / (first - final)
    if not (middle and 0 < share < 1):
        return
    ends = {"initial": rounded(first, CLOSE / 3), "final": rounded(final, CLOSE / 3)}
    length = math.pi * middle / math.acos(2 * share - 1)
    yield {"schedule": "cosine", **ends, "decay_steps": round(rounded(length, 1e-5))}
    yield {"schedule": "polynomial", **ends, "decay_steps": round(rounded(middle / (1 - share), 1e-5))}
    period = 10 ** math.floor(math.log10(middle))
    factor = rounded((rates(middle) / first) ** (period / middle), 1e-6)
    yield {"schedule": "exponential", "initial": ends["initial"], "decay_rate": factor, "decay_steps": period}
    slope = rounded((first / rates(middle) - 1) * period / middle, 1e-5)
    yield {"schedule": "inverse_time", "initial": ends["initial"], "decay_rate": slope, "decay_steps": period}
    end = 1 + _last(lambda step: not _is_flat(rates(step), final, peak / 4), middle, LAST_STEP)
    for length in {end, round(rounded(end, 1e-3)), round(rounded(end, 3e-2))} - set(range(middle + 1)):
        power = rounded(math.log(share) / math.log(1 - middle / length))
        yield {"schedule": "polynomial", **ends, "decay_steps": length, "power": power}


def _last(holds: Callable[[int], bool], low: int, high: int) -> int:
    """Return the last step before `high` for which a condition holds, as it does at `low`."""
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if holds(middle) else (low, middle)
    return low


def _end_of_line(rates: Rates, start: int, peak: float) -> int:
    """Return the last step up to which the rate goes on in a straight line from `start`."""
    known = start + 1

    def is_on_the_line(step: int) -> bool:
        slope = (rates(known) - rates(start)) / (known - start)
        return _is_flat(rates(step), rates(start) + slope * (step - start), 2 * peak)

    while known < LAST_STEP:
        further = min(start + 2 * (known - start), LAST_STEP)
        if not is_on_the_line(further):
            return _last(is_on_the_line, known, further)
        known = further
    return LAST_STEP
