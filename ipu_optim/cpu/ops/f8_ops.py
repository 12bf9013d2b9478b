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


def create_metadata(fmt: Format, scale: int = 0) -> int:
    """Return the byte that has the format in its top bit, and the scale in its six lowest."""
    return 128 * (fmt == Format.F143) + scale % 64


convert_to_f8 = needed_by("f8_ops.convert_to_f8", _INSTEAD)
convert_from_f8 = needed_by("f8_ops.convert_from_f8", _INSTEAD)
f8_matmul = needed_by("f8_ops.f8_matmul", _INSTEAD)
