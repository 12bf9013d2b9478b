"""What a pipeline's loop keeps of each micro-batch's gradients, and how that becomes their totals.

TensorFlow spends several ops on each value that a loop carries, both to prepare the loop and to run it. So small
tensors travel side by side, as one.
"""

from __future__ import annotations

import collections
from typing import Any, Hashable, Sequence

import tensorflow as tf

from ipu_optim.cpu._engine import arithmetic, products, sparse
from ipu_optim.cpu.gradient_accumulation import GradientAccumulationReductionMethod as Method

_SMALL = 2**13
"""Up to this many elements, copying a tensor costs less than carrying it."""


class Totals:
    def __init__(self, gradients: Sequence[Any], specs: Sequence[tf.TensorSpec], method: Method, count: Any) -> None:
        """`specs` describes the totals."""
        on_a_cpu = not arithmetic.is_the_ipus()  # The IPU's arithmetic counts lost values by the tensor.
        self._is_product: list[bool] = []
        terms, term_specs, factors = [], [], []
        for gradient, spec in zip(map(sparse.dense, gradients), specs):
            plain_sum = method is Method.SUM and spec.dtype == tf.float32
            found = products.factors(gradient, count) if plain_sum else []
            self._is_product.append(bool(found))
            factors += found
            if not found:
                terms.append(gradient)
                term_specs.append(spec)
        kinds = [spec.dtype if on_a_cpu and spec.shape == x.shape else None for x, spec in zip(terms, term_specs)]
        self._sums, self._factors = _Bundles(terms, kinds), _Bundles(factors, [tf.float32] * len(factors))
        self.terms, self.factors = self._sums.joined, self._factors.joined
        """Those to add up, and those whose rows to keep."""
        self.sum_specs = [
            tf.TensorSpec(term.shape, term_specs[first].dtype) if others else term_specs[first]
            for term, (first, *others) in zip(self.terms, self._sums.positions)
        ]

    def from_window(self, sums: Sequence[tf.Tensor], rows: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        summed, factors = iter(self._sums.split(sums)), iter(self._factors.split(rows))
        return [products.total(next(factors), next(factors)) if each else next(summed) for each in self._is_product]


class _Bundles:
    """Joins small tensors of one kind along their last axis. One with no kind stays alone."""

    def __init__(self, tensors: Sequence[tf.Tensor], kinds: Sequence[tf.DType | None]) -> None:
        groups: dict[Hashable, list[int]] = collections.defaultdict(list)
        for position, (x, kind) in enumerate(zip(tensors, kinds)):
            joins = kind is not None and x.shape.rank in (1, 2) and 0 < (x.shape.num_elements() or 0) <= _SMALL
            groups[(kind, x.dtype, *x.shape.as_list()[:-1]) if joins else position].append(position)
        self.positions = list(groups.values())
        self._widths = [[int(tensors[i].shape[-1]) for i in group] if group[1:] else [] for group in self.positions]
        self.joined = [tf.concat([tensors[i] for i in g], -1) if g[1:] else tensors[g[0]] for g in self.positions]

    def split(self, joined: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        parts: dict[int, tf.Tensor] = {}
        for x, group, widths in zip(joined, self.positions, self._widths):
            parts.update(zip(group, tf.split(x, widths, -1) if widths else [x]))
        return [parts[position] for position in sorted(parts)]
