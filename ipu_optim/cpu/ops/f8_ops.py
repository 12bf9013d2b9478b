"""float8, which only Poplar computes. Graphcore's addons import these names whether or not a model uses them."""

from __future__ import annotations

import enum

from ipu_optim.cpu._poplar import needed_by

_INSTEAD = "Use float16 when ipu_optim.backend() is 'cpu'."


class Format(enum.IntEnum):
    F143 = 0
    F152 = 1


class QuarterTensor:
    __init__ = needed_by("f8_ops.QuarterTensor", _INSTEAD)


create_metadata = needed_by("f8_ops.create_metadata", _INSTEAD)
convert_to_f8 = needed_by("f8_ops.convert_to_f8", _INSTEAD)
convert_from_f8 = needed_by("f8_ops.convert_from_f8", _INSTEAD)
f8_matmul = needed_by("f8_ops.f8_matmul", _INSTEAD)
