"""Binds a traced program to the configured system: its replicas, its arithmetic, and the checks before each run."""

from __future__ import annotations

import functools
import warnings
from typing import Any, Collection, NamedTuple, Sequence

import tensorflow as tf

from ipu_optim.cpu import _compat
from ipu_optim.cpu._engine import (
    arithmetic,
    functions,
    host,
    markers,
    passes,
    preconditions,
    replica_state,
    system,
    tally,
    verdict,
    watching,
)
from ipu_optim.cpu._engine.passes import keep_in_float16, op_kinds, seed_random_ops
from ipu_optim.cpu._engine.passes.library import Library
from ipu_optim.cpu._engine.passes.replica_variation import Variation
from ipu_optim.device.arithmetic import Behaviour
from ipu_optim.errors import IpuWarning

_NOT_ROUNDED = (
    f"The IPUConfig turns stochastic rounding on, but {arithmetic.VARIABLE}=cpu rounds float16 to nearest, where small "
    f"updates are lost. Unset {arithmetic.VARIABLE} to round as an IPU does."
)


class Terms(NamedTuple):
    """All that a binding takes from the system."""

    verdict: verdict.Verdict
    behaviour: Behaviour | None
    """None where the program has a CPU's arithmetic, or could not tell the difference."""


class Facts(NamedTuple):
    """What decides a program's terms. A check holds this for as long as it can run, so it holds no graph."""

    declared: verdict.Facts
    ordinal: int
    ipu_arithmetic: bool
    float16: bool

    def terms(self) -> Terms:
        behaviour = system.state.behaviour
        imitated = self.ipu_arithmetic and (self.float16 or behaviour.has_traps)
        judged = verdict.judge(self.declared, system.state.configuration, self.ordinal)
        return Terms(judged, behaviour if imitated else None)


class Source:
    """A program as it was traced, for one replica."""

    def __init__(self, traced: tf.Graph, ordinal: int) -> None:
        self.traced = traced
        self.library = Library.read(tf.compat.v1.get_default_graph(), _compat.define(traced))
        declared, float16 = markers.facts_in(self.library.nodes()), op_kinds.uses_float16(self.library)
        if float16:
            keep_in_float16.check_batch_normalization(self.library)
        self.rounds = watching.current() is None
        imitates = self.rounds and arithmetic.is_the_ipus()
        self.facts = Facts(declared, declared.get("ordinal", [ordinal])[0], imitates, float16)

    def weights_at(self, positions: Collection[Any]) -> str:
        """Name the trainable variables among some of the program's arguments."""
        position = {id(handle): index for index, handle in enumerate(_compat.placeholders(self.traced))}
        read = _compat.variables_read_by(self.traced)
        return ", ".join(v.name for v, handle in read if v.trainable and position[id(handle)] in positions)


def bind(source: Source, terms: Terms) -> str:
    """Define the function that runs the program on these terms, and return its name."""
    traced, (bound, behaviour), graph = source.traced, terms, tf.compat.v1.get_default_graph()
    replicas, counts = bound.replicas, tally.new() if behaviour else None
    between_processes = any(map(op_kinds.is_per_process, source.library.nodes()))
    if behaviour:
        library = passes.with_ipu_arithmetic(source.library, graph, behaviour, replicas, counts)
    else:
        library = passes.with_cpu_arithmetic(source.library, graph, rounds=source.rounds)
    library = passes.with_clamped_indices(passes.with_32_bit_integers(passes.with_device_seed(library)))
    from_host = [
        each.type for each in library.functions[library.main].signature.input_arg[len(_compat.captured(traced)) :]
    ]
    needs_keys, seeds = tf.int32 in from_host, seed_random_ops.stated_seeds(source.library)
    counts = counts if tf.resource in from_host else None
    check, variation = _Check(source.facts, terms), None
    shared: Library | None = library
    specs = [_compat.variable_spec(tensor) for tensor in _compat.captured(traced)]
    if replicas > 1 or (between_processes and needs_keys):
        small = [position for position, spec in enumerate(specs) if replica_state.is_stackable(spec)]
        variation = Variation(library, replicas, small)
        maybe_by_keys = needs_keys and (variation.drifting or variation.joins_conditionally)
        by_data = Variation(source.library, replicas) if maybe_by_keys else variation
        check.warnings += _data_warnings(source, by_data, replicas) if replicas > 1 else []
        check.rounded_apart = source.weights_at(variation.drifting - by_data.drifting) if behaviour else ""
    if source.rounds and source.facts.float16 and not behaviour and system.state.behaviour.rounds_updates:
        check.warnings.append(_NOT_ROUNDED)
    if variation and replicas > 1:  # With counts, one run of an op for all replicas would be counted once.
        shared = None if counts else passes.with_shared_variables(library, variation, replicas)
    library = shared or passes.with_copied_variables(library, replicas)

    def call(arguments: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        def run(everyone: Sequence[tf.Tensor]) -> list[tf.Tensor]:
            return functions.call(library.main, everyone, traced.outputs)[0]

        if variation is None or replicas == 1:
            return run(arguments)
        if shared:
            stacked = {position: spec for position, spec in enumerate(specs) if position in variation.stacked}
            return replica_state.call_with_stacks(run, arguments, stacked, replicas)
        all_specs = [*specs, *[None] * (len(arguments) - len(specs))]
        return replica_state.call_with_copies(run, arguments, all_specs, replicas, variation.drifting)

    def entry(*arguments: tf.Tensor) -> list[tf.Tensor]:
        library.define(source.library)
        gate = host.run(check)
        if bound.error:
            with tf.control_dependencies([gate]):
                gate = host.fail(bound.error, bound.message)
        else:
            gate = preconditions.after(gate, source.facts.declared, replicas)
        with tf.control_dependencies([gate]):
            draw = functools.partial(arithmetic.keys, between_processes=between_processes, seeds=seeds)
            keys = [draw(source.facts.ordinal, replicas)] * from_host.count(tf.int32) if needs_keys else []
            return (
                counts.around(lambda handle: call([*arguments, *keys, handle])) if counts else call([*arguments, *keys])
            )

    name = _compat.define(_compat.trace("ipu_entry", entry, list(map(functions.spec_of, _compat.captured(traced)))))
    _compat.release_variables_with(
        name, list(filter(replica_state.is_hidden_variable, Library.read(graph, name).nodes()))
    )
    return name


def _data_warnings(source: Source, variation: Variation, replicas: int) -> list[str]:
    found, names = list(source.facts.declared.get("warn_if_replicated", ())[:1]), source.weights_at(variation.drifting)
    if names:
        found.append(
            f"The {replicas} replicas will drift apart: each updates {names} from its own data, "
            "and the host only ever sees the first. Use an ipu_optim factory or CrossReplicaOptimizer, or "
            "select fewer IPUs."
        )
    if variation.joins_conditionally:
        found.append(
            "A feed or a cross-replica op lies in a branch or loop on which replicas may disagree. Reduce "
            "the condition over replicas, or pass it through cross_replica_ops.assume_equal_across_replicas."
        )
    return found


class _Check:
    """Runs before each run: refuses a binding that is out of date, and gives the warnings once."""

    def __init__(self, facts: Facts, bound: Terms) -> None:
        self._facts, self._bound = facts, bound
        self.warnings: list[str] = []
        self._warned: set[str] = set()
        self.rounded_apart = ""
        """The weights that drift only if the replicas have different seeds."""

    def __call__(self) -> None:
        now = self._facts.terms()
        if now != self._bound:
            raise ValueError(
                f"The IPU system was configured after this program was fixed. {now.verdict.message} On the CPU "
                "fallback, call configure_ipu_system() before the first Session.run or the first trace."
            )
        for message in [] if now.verdict.error else self._messages():
            if message not in self._warned:
                self._warned.add(message)
                warnings.warn(message, IpuWarning, stacklevel=2)

    def _messages(self) -> list[str]:
        found = [*verdict.doubts(self._facts.declared, system.state.configuration, self._facts.ordinal), *self.warnings]
        if self.rounded_apart and not system.state.identical_replicas:
            found.append(
                f"The replicas will drift apart: each rounds the update of {self.rounded_apart} stochastically with "
                "its own seed, and the host only ever sees the first. Set IPUConfig.experimental.enable_prng_stability."
            )
        return found
