"""With this folder on PYTHONPATH, every Python has the stand-in for its SDK."""

import importlib
from pathlib import Path

importlib.import_module("tensorflow.python").__path__.append(str(Path(__file__).parents[1]))
