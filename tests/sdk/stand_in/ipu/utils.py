import os

from .config import configure_ipu_system  # noqa: F401


def running_on_ipu_model():
    return "--use_ipu_model" in os.environ.get("TF_POPLAR_FLAGS", "")


def reset_ipu_seed(seed, device="/device:IPU:0", cpu_device="cpu", experimental_identical_replicas=False):
    """This device has no generator of its own."""


def move_variable_initialization_to_cpu(graph=None):
    """Everything is on the CPU already."""
