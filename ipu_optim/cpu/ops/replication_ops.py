"""Telling replicas apart."""

from __future__ import annotations

import tensorflow as tf

from ipu_optim.cpu._engine import markers


def replication_index(name: str | None = None) -> tf.Tensor:
    return tf.identity(markers.replica_index(), name)
