"""What `poprun` would have been told."""

from __future__ import annotations

from typing import NamedTuple


class Layout(NamedTuple):
    replicas: int = 1
    ipus_per_replica: int = 1


current = Layout()
