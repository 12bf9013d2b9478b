"""Compiling an executable, which only Poplar can do."""

from ipu_optim.cpu._poplar import needed_by

_INSTEAD = "Call the model through IPUStrategy.run instead."

experimental_application_compile_op = needed_by("application_compile_op.experimental_application_compile_op", _INSTEAD)
