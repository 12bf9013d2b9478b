import os


def running_on_ipu_model():
    return "--use_ipu_model" in os.environ.get("TF_POPLAR_FLAGS", "")


def move_variable_initialization_to_cpu(graph=None):
    """Everything is on the CPU already."""
