"""The rewrites that turn a traced program into the one that runs, in their order.

Each is a function from a `Library` to another, and changes none of the definitions that it is given. One that finds
nothing to do returns its library as it is, so a program with no float16, no indices and one replica runs as it was
traced.
"""

from __future__ import annotations

import tensorflow as tf

from ipu_optim.cpu._engine.passes import (
    hoisting,
    lockstep,
    merging,
    op_kinds,
    rolling,
    rounding,
    traps,
    unchecking,
    uncompiling,
    unfusing,
    widening,
)
from ipu_optim.cpu._engine.passes.library import Library
from ipu_optim.cpu._engine.passes.sharing import NeedsCopies
from ipu_optim.cpu._engine.tally import Tally
from ipu_optim.device.arithmetic import Behaviour


def with_cpu_arithmetic(library: Library, graph: tf.Graph, *, rounds: bool = True) -> Library:
    """`graph` is where the program was traced. Unless it `rounds`, a float16 program computes in float32."""
    if not op_kinds.uses_float16(library):
        return uncompiling.run(library)
    library = rounding.with_sizes(library, graph)
    library = uncompiling.run(library)
    library = unfusing.common_updates(library)
    library = hoisting.run(library)
    library = widening.run(library)
    return rounding.as_on_a_cpu(library) if rounds else library


def with_ipu_arithmetic(library: Library, behaviour: Behaviour, replicas: int, tally: Tally | None) -> Library:
    """The program then takes further arguments: the keys for rounding, and the tally's handle if there is one."""
    library = uncompiling.run(library)
    library = unfusing.compiled_functions(library)
    library = merging.run(library)
    library = unfusing.all_updates(library)
    library = hoisting.run(library)
    library = widening.run(library, collectives=True)
    library = rounding.as_on_an_ipu(library, behaviour, replicas, tally)
    return traps.run(library, behaviour)


def with_unchecked_indices(library: Library) -> Library:
    """This follows the arithmetic, which would otherwise round the values that only pass through its branches."""
    return unchecking.run(library)


def with_shared_variables(library: Library, replicas: int) -> Library | None:
    """This comes last, and keeps the program's arguments. There is no result if replicas may write different values."""
    try:
        return rolling.run(library, replicas) if replicas > 1 else library
    except NeedsCopies:
        return None


def with_copied_variables(library: Library, replicas: int) -> Library:
    """This comes last, in the place of the above. The program then takes each replica's arguments in turn."""
    return lockstep.run(library, replicas)
