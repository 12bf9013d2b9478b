"""The functions through which `tf.io.gfile`, and all that is built on it, reach a file system."""

from tensorflow.python.lib.io import _pywrap_file_io as file_system

__all__ = ["file_system"]
