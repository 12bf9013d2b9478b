"""Printing from the device."""

from __future__ import annotations

from typing import Any

import tensorflow as tf


def print_tensor(input: Any, name: str = "") -> tf.Operation:
    return tf.print(f"{name}:", input, summarize=-1)
