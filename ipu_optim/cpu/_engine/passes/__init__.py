"""The rewrites that turn a traced program into the one that runs, in their order.

Each is a function from a `Library` to another, and changes none of the definitions that it is given. One that finds
nothing to do returns its library as it is, so a program with no float16, no random op, no indices and one replica
runs as it was traced.
"""

from __future__ import annotations

import tensorflow as tf

from ipu_optim.cpu import _compat
from ipu_optim.cpu._engine.passes import (
    clamp_indices,
    expand_updates,
    fail_assertions,
    hand_down,
    hoist_weight_reads,
    insert_traps,
    keep_in_float16,
    merge_casts,
    narrow_int64,
    op_kinds,
    replicate_by_copy,
    replicate_by_loop,
    round_float16,
    seed_random_ops,
    undo_jit,
    widen_float16,
)
from ipu_optim.cpu._engine.passes.library import Library
from ipu_optim.cpu._engine.passes.replica_variation import Variation
from ipu_optim.cpu._engine.tally import Tally
from ipu_optim.device.arithmetic import Behaviour


def with_cpu_arithmetic(library: Library, graph: tf.Graph, *, rounds: bool = True) -> Library:
    """`graph` is where the program was traced. Unless it `rounds`, a float16 program computes in float32."""
    if not op_kinds.uses_float16(library):
        return undo_jit.where_needed(library)
    library = round_float16.with_sizes(library, graph) if _compat.casts_float16_slowly() else library
    library = undo_jit.where_needed(library)
    library = expand_updates.common_updates(library)
    library = hoist_weight_reads.run(library)
    library = widen_float16.run(library)
    return round_float16.as_on_a_cpu(library) if rounds else library


def with_ipu_arithmetic(
    library: Library, graph: tf.Graph, behaviour: Behaviour, replicas: int, tally: Tally | None
) -> Library:
    library = undo_jit.everywhere(library)
    library = round_float16.with_sizes(library, graph)
    library = keep_in_float16.run(library)
    library = merge_casts.run(library)
    library = expand_updates.all_updates(library)
    library = hoist_weight_reads.run(library)
    library = widen_float16.run(library, collectives=True)
    library = round_float16.as_on_an_ipu(library, behaviour, replicas, tally)
    return insert_traps.run(library, behaviour)


def with_device_seed(library: Library) -> Library:
    """The program may then take further arguments: the keys for random numbers, and the tally's handle."""
    return hand_down.run(seed_random_ops.run(library))


def with_32_bit_integers(library: Library) -> Library:
    return narrow_int64.run(library)


def with_clamped_indices(library: Library) -> Library:
    """This follows the arithmetic, which would otherwise round the values that only pass through its branches."""
    return fail_assertions.run(clamp_indices.run(library))


def with_shared_variables(library: Library, variation: Variation, replicas: int) -> Library | None:
    """This comes last, and keeps the program's arguments. There is no result if replicas may write different values."""
    return None if variation.needs_copies else replicate_by_loop.run(library, variation.plan, replicas)


def with_copied_variables(library: Library, replicas: int) -> Library:
    """This comes last, in the place of the above. The program then takes each replica's arguments in turn."""
    return replicate_by_copy.run(library, replicas)
