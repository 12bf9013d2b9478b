"""The built-in optimizers. Importing this package imports each of its modules, which registers its factories."""

import importlib
import pkgutil

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
