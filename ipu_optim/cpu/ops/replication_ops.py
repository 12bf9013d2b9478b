"""Telling replicas apart."""

from __future__ import annotations

import tensorflow as tf

from ipu_optim.cpu._engine import markers, program


def replication_index(name: str | None = None) -> tf.Tensor:
    program.expect("replication_index")
    return tf.identity(markers.replica_index(), name)
