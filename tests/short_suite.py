"""Which cases `make test` runs: some of every test that stays in this process. `make test-rest` runs all others.

Of a test's cases it takes a pairwise cover: each value of a parameter, with each value of every other one. `mode` and
`skipping` add no case, since each traces a program: they take turns, within a test and from one test to the next.
Where one case costs much, `@pytest.mark.representatives(n)` keeps the first n of that cover. The test's name seeds the
choice, so that tests over the registry take different optimizers.
"""

import collections
import itertools
import random

TAKING_TURNS = {"graph", "function", "branch", "selection"}
"""The values of the fixtures `mode` and `skipping`."""


def cover(cases, seed):
    """Return the positions of cases that have all values and all pairs of values. Each case is a tuple of values."""

    values = [set(enumerate(case)) for case in cases]
    crossed = [sorted(pair for pair in each if pair[1] not in TAKING_TURNS) for each in values]
    covered_by = [{*each, *itertools.combinations(each, 2)} for each in crossed]
    order, chosen, seen = random.Random(seed).sample(range(len(cases)), len(cases)), [], set()
    while True:
        best = max(order, key=lambda i: (len(covered_by[i] - seen), len(values[i] - seen)))
        if chosen and covered_by[best] <= seen:
            return chosen
        chosen.append(best)
        seen |= covered_by[best] | values[best]


def select(items):
    """Return those of pytest's items that are in the short suite."""
    tests, chosen = collections.defaultdict(list), []
    for item in items:
        if not (item.get_closest_marker("processes") or item.get_closest_marker("slow")):
            tests[item.path, item.originalname].append(item)
    for (_, name), cases in tests.items():
        # pytest keeps one id for each `parametrize` and each fixture with parameters.
        positions = cover([tuple(case.callspec._idlist) if hasattr(case, "callspec") else () for case in cases], name)
        limit = cases[0].get_closest_marker("representatives")
        chosen += [cases[position] for position in positions[: limit and limit.args[0]]]
    return chosen
