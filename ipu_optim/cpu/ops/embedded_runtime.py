"""Running a compiled executable, which only Poplar can do."""

from ipu_optim.cpu._poplar import needed_by

_INSTEAD = "Call the model through IPUStrategy.run instead."

embedded_runtime_start = needed_by("embedded_runtime.embedded_runtime_start", _INSTEAD)
embedded_runtime_call = needed_by("embedded_runtime.embedded_runtime_call", _INSTEAD)
embedded_runtime_stop = needed_by("embedded_runtime.embedded_runtime_stop", _INSTEAD)
embedded_runtime_start_and_call = needed_by("embedded_runtime.embedded_runtime_start_and_call", _INSTEAD)
