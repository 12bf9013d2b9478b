"""The step as an optimizer of whichever Keras `tf.keras` is."""

from __future__ import annotations

import importlib
from typing import Any

from ipu_optim._compat.keras import IS_KERAS_3, keras

Optimizer: Any = importlib.import_module(f"{__name__}.version{3 if IS_KERAS_3 else 2}").Optimizer

# Saved models hold the name "ipu_optim>Optimizer".
keras.utils.register_keras_serializable("ipu_optim", "Optimizer")(Optimizer)
