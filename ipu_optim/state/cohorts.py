"""Which weights share the algorithm's scalars, such as the powers behind Adam's bias correction.

Those scalars say how long a weight has trained, so weights share them if they begin in the same update and the same
group. A weight that joins later so takes the steps of a fresh optimizer, and an update needs one set of ops for the
scalars of each cohort, not of each weight.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Hashable, Iterable, Iterator, Sequence

import tensorflow as tf

from ipu_optim.state.plan import FIRST_COHORT


@dataclass(eq=False)
class Cohort:
    is_first: bool
    """The first outside any group stores its scalars once. The others store them under each of their weights."""
    members: dict[int, tf.Variable] = field(default_factory=dict)
    scalars: dict[str, tf.Variable] = field(default_factory=dict)
    is_tentative: bool = False
    """Whether its state was only created in advance, so that it is not known yet which members get gradients."""
    is_traced: bool = False


class Cohorts:
    def __init__(self) -> None:
        self.first = Cohort(is_first=True)
        self.first_is_taken = False
        """Whether restored scalars have closed the first cohort to weights that start fresh."""
        self.tags: dict[int, Hashable] = {}
        """Of restored weights that are in no cohort yet, what `Plan.new_cohorts` says."""
        self._of: dict[int, Cohort] = {}

    def __iter__(self) -> Iterator[Cohort]:
        return iter(dict.fromkeys([self.first, *self._of.values()]))

    def of(self, weight: tf.Variable) -> Cohort | None:
        return self._of.get(id(weight))

    def placed(self, weight: tf.Variable) -> Cohort:
        return self._of[id(weight)]

    def form(
        self, weights: Sequence[tf.Variable], *, in_group: bool, apart: Iterable[tf.Variable] = ()
    ) -> list[Cohort]:
        """Return the cohort of each of one group's weights. Those `apart` have no gradient yet, and share none."""
        alone = set(map(id, apart))
        formed: dict[Hashable, Cohort] = {}
        first_is_free = not (in_group or self.first_is_taken or self.first.members)
        for weight in (weight for weight in weights if id(weight) not in self._of):
            tag = self.tags.pop(id(weight), None)
            if tag == FIRST_COHORT or (tag is None and first_is_free and id(weight) not in alone):
                cohort = self.first
            else:
                cohort = formed.setdefault(id(weight) if id(weight) in alone else tag, Cohort(is_first=False))
            cohort.is_tentative = tag is None and (cohort.is_tentative or not cohort.members)
            cohort.members[id(weight)], self._of[id(weight)] = weight, cohort
        return [self._of[id(weight)] for weight in weights]

    def absent_beside(self, weights: Sequence[tf.Variable]) -> list[tf.Variable]:
        """Return the weights that were expected to begin with these, which have gradients now, but have not."""
        keys, absent = set(map(id, weights)), []
        for cohort in {self._of[key] for key in keys if key in self._of}:
            absent += [weight for key, weight in cohort.members.items() if cohort.is_tentative and key not in keys]
        return absent

    def remove(self, weight: tf.Variable) -> Cohort | None:
        """Take a weight out of its cohort, and return that."""
        cohort = self._of.pop(id(weight), None)
        if cohort:
            del cohort.members[id(weight)]
        return cohort
