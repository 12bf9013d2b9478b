"""The step as an optimizer of whichever Keras `tf.keras` is."""

from __future__ import annotations

import functools
from typing import Any, Callable, Mapping

from ipu_optim._compat.keras import IS_KERAS_3, keras
from ipu_optim.adapters.keras import binding, fitting
from ipu_optim.spec.specification import Spec

if IS_KERAS_3:
    from ipu_optim.adapters.keras import version3 as _version
else:
    from ipu_optim.adapters.keras import version2 as _version  # type: ignore[no-redef]

_Base: Any = _version.Optimizer


@functools.lru_cache(maxsize=None)
def optimizer_class(function_of: Callable[[Spec], Any]) -> Any:
    """Return the optimizer's class. To load one, it needs a way to make an optimizer function, from the layer above."""
    fitting.install()

    @keras.utils.register_keras_serializable("ipu_optim", "Optimizer")  # Saved models hold "ipu_optim>Optimizer".
    class Optimizer(_Base):
        """An optimizer function for `model.compile`. Get one from `keras_optimizer()`."""

        __module__, __qualname__ = "ipu_optim.keras", "Optimizer"

        def __setattr__(self, name: str, value: Any) -> None:
            if "_binding" in vars(self):
                self._binding.check_assignment(name, value)
            super().__setattr__(name, value)

        @classmethod
        def from_config(cls, config: Mapping[str, Any], custom_objects: Any = None) -> Optimizer:
            with keras.utils.custom_object_scope(custom_objects or {}):
                return cls(function_of(binding.spec_from(config)))

    return Optimizer
