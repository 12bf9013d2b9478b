"""The sizes of an update's gradients. A group that is still frozen has no part in those of the whole."""

from __future__ import annotations

from typing import Any, Mapping, Sequence

import tensorflow as tf

from ipu_optim.spec.groups import Group
from ipu_optim.step import clipping
from ipu_optim.step.grouping import Part
from ipu_optim.step.hyperparameters import GroupValues
from ipu_optim.targets import Target


class Measures:
    """`factor` makes the `values` true gradients. Each of them is read once, and only if its norm is asked for."""

    def __init__(
        self,
        parts: Sequence[Part],
        by_group: Mapping[Group | None, GroupValues],
        values: Sequence[tf.Tensor],
        factor: Any,
        target: Target,
    ) -> None:
        self._values = {part.group: part.pick(values) for part in parts}
        self._by_group, self._factor, self._target = by_group, factor, target
        self._norms: dict[Group | None, tf.Tensor] = {}

    def norm(self) -> tf.Tensor:
        norms = [self._by_group[group].unless_frozen(self._norm_of(group)) for group in self._values]
        return norms[0] if len(norms) == 1 else clipping.norm(tf.stack(norms))

    def share_above(self, edge: Any) -> tf.Tensor:
        """Return the share of the elements whose magnitude, as given, is above `edge`."""
        counts, sizes = [], []
        for group, values in self._values.items():
            counts.append(self._by_group[group].unless_frozen(clipping.count_above(values, edge)))
            sizes.append(self._by_group[group].unless_frozen(float(sum(x.shape.num_elements() for x in values))))
        size = sum(sizes[1:], sizes[0])
        return sum(counts[1:], counts[0]) / (tf.maximum(size, 1.0) if tf.is_tensor(size) else size)

    def reports(self) -> dict[str, Any]:
        """Return the rates, and the norms of the groups that have names, as metrics."""
        reports = {"learning_rate": self._by_group[None].rate}
        for group in (group for group in self._values if group and group.name):
            reports[f"learning_rate/{group.name}"] = self._by_group[group].unless_frozen(self._by_group[group].rate)
            reports[f"gradient_norm/{group.name}"] = self._norm_of(group)
        return reports

    def _norm_of(self, group: Group | None) -> tf.Tensor:
        if group not in self._norms:
            self._norms[group] = self._factor * clipping.norm(*self._values[group], branch=not self._target.is_ipu)
        return self._norms[group]
