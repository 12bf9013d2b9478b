"""Custom ops, which only Poplar can run."""

from ipu_optim.cpu._poplar import needed_by

_INSTEAD = "Use TensorFlow's own ops when ipu_optim.backend() is 'cpu'."

codelet_expression_op = needed_by("custom_ops.codelet_expression_op", _INSTEAD)
precompiled_user_op = needed_by("custom_ops.precompiled_user_op", _INSTEAD)
cpu_user_operation = needed_by("custom_ops.cpu_user_operation", _INSTEAD)
