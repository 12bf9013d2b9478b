"""Tracing a computation as one program of the device."""

from __future__ import annotations

import warnings
import weakref
from typing import Any, Callable

import tensorflow as tf

from ipu_optim.cpu import _compat
from ipu_optim.cpu._engine import binding, compiling, functions, keras_seeds, notes, system, uncompiled, watching
from ipu_optim.device.arithmetic import Behaviour
from ipu_optim.errors import IpuWarning

_IS_PROGRAM = "_ipu_optim_program"
_PROGRAMS = ("ipu_optim", "programs")
"""The key of a graph's collection. One that is not a string is left out of exported graphs."""

_graphs: weakref.WeakSet[tf.Graph] = weakref.WeakSet()


def is_tracing() -> bool:
    return any(getattr(graph, _IS_PROGRAM, False) for graph in _compat.enclosing_graphs())


def run(computation: Callable[[], Any], *, on_any_device: bool = False) -> Any:
    """Run a computation as one program of the device, or as part of the program that is being traced.

    One that the SDK also runs `on_any_device` need only compile if an IPU is selected.
    """
    if is_tracing():
        return computation()
    if tf.executing_eagerly():

        def eagerly() -> Any:
            result = run(computation, on_any_device=on_any_device)
            return tf.nest.map_structure(lambda x: None if isinstance(x, tf.Operation) else x, result)

        return tf.function(eagerly, autograph=False)()
    with _compat.explicit_graph():
        return _run_in_graph(computation, compiled=not on_any_device or current_ordinal() is not None)


def _run_in_graph(computation: Callable[[], Any], compiled: bool) -> Any:
    results: list[Any] = []
    _compat.watch_owners()  # Layers that the program makes may be gone by the time of its update.
    rounding_scope = notes.carried(notes.STOCHASTIC)

    def trace() -> list[tf.Tensor]:
        setattr(tf.compat.v1.get_default_graph(), _IS_PROGRAM, True)
        keras_seeds.vary_by_replica(is_tracing)
        scope = tf.compat.v1.get_variable_scope()
        previous = scope.use_resource
        scope.set_use_resource(True)
        try:
            with rounding_scope():
                results.append(computation())
        finally:
            scope.set_use_resource(previous)
        move_to_cpu(tf.compat.v1.get_default_graph())
        leaves = tf.nest.flatten(results, expand_composites=True)
        done = functions.after([leaf for leaf in leaves if isinstance(leaf, tf.Operation)])
        return [done, *(tf.convert_to_tensor(leaf) for leaf in leaves if tf.is_tensor(leaf))]

    owner = _compat.root_graph()
    (done, *outputs) = _Program(_compat.trace("ipu_program", trace), eager=owner is None, compiled=compiled).outputs
    values = iter(outputs)

    def outside(leaf: Any) -> Any:
        return tf.group(done) if isinstance(leaf, tf.Operation) else next(values) if tf.is_tensor(leaf) else leaf

    result = tf.nest.map_structure(outside, results[0], expand_composites=True)
    for graph in _compat.enclosing_graphs():
        move_to_cpu(graph)
    return result


def current_ordinal() -> int | None:
    """Return which IPU device is selected here, if any."""
    scoped = system.scoped_ordinal.get()
    return scoped if scoped is not None else system.ordinal_of(_compat.current_device())


def expect(name: str) -> None:
    """Note an op that is replicated only within a program, if it is on an IPU but outside one."""
    ordinal = None if is_tracing() else current_ordinal()
    if ordinal is not None:
        uncompiled.note(name, ordinal)


def move_to_cpu(graph: tf.Graph) -> None:
    for op in graph.get_operations():
        if "IPU" in op.device and system.ordinal_of(op.device) is not None:
            _compat.set_device(op, "/device:CPU:0")


def configure(configuration: system.Configuration | None, behaviour: Behaviour) -> None:
    """Change the system. Graph-mode programs are usually built first, so they are bound again."""
    system.state.configuration, system.state.behaviour, system.state.has_run = configuration, behaviour, False
    system.state.changes += 1
    for graph in {*_graphs, tf.compat.v1.get_default_graph()}:
        if not graph.finalized:
            with graph.as_default():
                for program in graph.get_collection(_PROGRAMS):
                    program.rebind()
            move_to_cpu(graph)
    uncompiled.review(tf.compat.v1.get_default_graph())


class _Program:
    def __init__(self, traced: tf.Graph, eager: bool, compiled: bool) -> None:
        graph = tf.compat.v1.get_default_graph()
        self._source = binding.Source(traced, current_ordinal() or 0)
        if compiled and not watching.current():  # A watcher is shown the problems, and goes on.
            self._check(in_session=not eager)
        self._terms = self._source.facts.terms()
        refusal = self._terms.verdict
        if refusal.error and eager:  # A tf.function is traced as it first runs.
            raise getattr(tf.errors, refusal.error)(None, None, refusal.message)
        system.state.has_run |= eager
        entry = binding.bind(self._source, self._terms)
        self.outputs, self._call = functions.call(entry, _compat.captured(traced), traced.outputs)
        if not graph.building_function:
            graph.add_to_collection(_PROGRAMS, self)
            _graphs.add(graph)

    def _check(self, in_session: bool) -> None:
        source = self._source
        problems = compiling.problems(source.library, source.traced, in_session=in_session)
        declared = {**source.facts.declared, "uncompilable": [problem for problem in problems if problem.error]}
        source.facts = source.facts._replace(declared=declared)
        for problem in () if declared["uncompilable"] else problems:  # As an error, a warning would hide the refusal.
            warnings.warn(f"An IPU may not compile this. {problem.message}", IpuWarning, stacklevel=2)

    def rebind(self) -> None:
        if system.state.configuration and self._source.facts.terms() != self._terms:
            self._terms = self._source.facts.terms()
            _compat.set_callee(self._call, binding.bind(self._source, self._terms))
