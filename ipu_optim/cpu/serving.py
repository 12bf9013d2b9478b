"""Exporting for TensorFlow Serving, which only Poplar can do."""

from ipu_optim.cpu._poplar import needed_by

_INSTEAD = "Save the weights here, and export them where the SDK is installed."

export_single_step = needed_by("serving.export_single_step", _INSTEAD)
export_pipeline = needed_by("serving.export_pipeline", _INSTEAD)
export_keras = needed_by("serving.export_keras", _INSTEAD)
