"""TensorFlow's private API for the fallback: all of the package's `_compat`, and what only the fallback needs."""

from ipu_optim._compat import *
from ipu_optim.cpu._compat.definitions import *
from ipu_optim.cpu._compat.tracing import *
