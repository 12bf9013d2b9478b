"""How the fallback works, behind Graphcore's names.

A program (`ipu_compiler.compile`, `IPUStrategy.run`, or a bare pipeline or loop) is traced once, for a single
replica. What depends on the device is left in its graph as `markers`. Once the system is configured,
`verdict` turns those into a replica count or a refusal, and `passes` rewrite the graph to suit.
"""

from ipu_optim.cpu._engine import accumulation, host, markers

__all__ = ["accumulation", "host", "markers"]
