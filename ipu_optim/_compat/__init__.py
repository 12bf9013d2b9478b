"""Differences between TensorFlow versions, and every use of TensorFlow's private API."""

from ipu_optim._compat.arguments import *
from ipu_optim._compat.checkpoints import *
from ipu_optim._compat.datasets import *
from ipu_optim._compat.distribute import *
from ipu_optim._compat.functions import *
from ipu_optim._compat.graphs import *
from ipu_optim._compat.optimizers import *
from ipu_optim._compat.owners import *
from ipu_optim._compat.saver import *
from ipu_optim._compat.stack import *
from ipu_optim._compat.variables import *
