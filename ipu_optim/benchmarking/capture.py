"""Finding the call with which a program trains, on either backend, and handing that to a tool in place of running it.

A pipeline notes itself on the graphs in which it is traced. A `Session.run` or a `tf.function` that has such a note
is the call. Keras's `fit` is one too.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
import sys
import time
import weakref
from typing import Any, Callable, Iterator, Mapping, NoReturn

import tensorflow as tf
from typing_extensions import Protocol

from ipu_optim import _compat
from ipu_optim._compat.intercepting import intercept
from ipu_optim._compat.keras import fit_arguments
from ipu_optim.backend import api, backend
from ipu_optim.benchmarking import feeds
from ipu_optim.device import replication
from ipu_optim.errors import ConfigError

Proceed = Callable[..., Any]
_UNCOUNTED = (
    "How many examples this pipeline takes is only known at run time. Give gradient_accumulation_count as a number, "
    "and repeat the pipeline with repeat_count."
)


@dataclasses.dataclass(frozen=True, eq=False)
class Pipeline:
    """One run of a training pipeline, on one replica."""

    micro_batches: int
    batch_size: int
    highest_ipu: int
    dataset: tf.data.Dataset | None
    outfeed: Any


class Tool(Protocol):
    def configure(self, config: Any) -> None:
        """See the `IPUConfig`, or change it, before it takes effect."""

    def take_run(
        self, run: Callable[[], Any], pipeline: Pipeline, session: tf.compat.v1.Session | None
    ) -> NoReturn: ...

    def take_fit(self, fit: Proceed, model: Any, arguments: dict[str, Any]) -> NoReturn: ...


class Capture:
    """What has been learnt of the program so far."""

    def __init__(self, tool: Tool) -> None:
        self.tool = tool
        self.latest: Pipeline | None = None
        self.notes: list[str] = []
        self._is_taken = False
        self._config: Any = None
        self._ordinal = 0
        self._datasets: weakref.WeakKeyDictionary[Any, tf.data.Dataset] = weakref.WeakKeyDictionary()
        self._holders: weakref.WeakKeyDictionary[Any, list[Pipeline]] = weakref.WeakKeyDictionary()
        """The runs of pipelines that one call of a function's graph makes, or one run of an op."""
        self._added: weakref.WeakKeyDictionary[tf.Graph, list[Pipeline]] = weakref.WeakKeyDictionary()
        """Those that were put into a graph itself, and not just into one that was traced inside it."""
        self._last_added: list[Pipeline] = []
        self._sightings = 0
        self._traced_for, self._tracing_since = 0.0, 0.0

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        _intercept_tensorflow(), _intercept_ipu(api())
        _captures.append(self)
        try:
            yield
        finally:
            _captures.pop()

    @property
    def tracing_seconds(self) -> float:
        """How long the pipeline has taken to trace so far."""
        return self._traced_for + (time.perf_counter() - self._tracing_since if self._tracing_since else 0)

    def ipus(self) -> int | None:
        counts = tf.nest.flatten(getattr(self._config, "auto_select_ipus", None) or [])
        if counts:
            return int(counts[self._ordinal])
        with contextlib.suppress(tf.errors.OpError):
            return int(api().utils.get_num_of_ipus_in_device(f"/device:IPU:{self._ordinal}"))
        return None

    def replicas(self) -> int:
        return replication.replica_count(self.ipus(), self.latest.highest_ipu if self.latest else 0)

    def shortened(self, name: str, steps: int, micro_batches_each: int, *, divides: bool = False) -> int:
        """A run cannot be stopped half way, so return a number of steps that soon ends. It `divides` the given one."""
        most = max(1, (16384 if backend() == "ipu" else 512) // micro_batches_each)
        fewer = next(n for n in range(min(steps, most), 0, -1) if not divides or steps % n == 0)
        note = f"{name} was cut to {fewer:,} updates from {steps:,}, so that the measurement could end."
        self.notes += [note] if fewer < steps and note not in self.notes else []
        return fewer

    # The handlers

    def configuring(self, proceed: Proceed, config: Any, *args: Any, **kwargs: Any) -> Any:
        self._config = config
        self.tool.configure(config)
        return proceed(config, *args, **kwargs)

    def making_infeed(self, proceed: Proceed, infeed: Any, dataset: Any = None, *args: Any, **kwargs: Any) -> None:
        if hasattr(dataset, "repeat") and not self._is_taken:  # It may be read for longer than the program meant to.
            self._datasets[infeed], dataset = dataset, feeds.read_ahead(dataset.repeat())
        proceed(infeed, dataset, *args, **kwargs)

    def pipelining(self, signature: inspect.Signature, proceed: Proceed, *args: Any, **kwargs: Any) -> Any:
        bound = signature.bind(*args, **kwargs)
        given = bound.arguments
        if given.get("optimizer_function") is None:
            return proceed(*args, **kwargs)
        count, serial = tf.get_static_value(given.get("gradient_accumulation_count")), _serial(given)
        if count is None:
            raise ConfigError(_UNCOUNTED)
        repeats = given.get("repeat_count", 1)
        if not self._is_taken:  # Keras counts on its own number.
            repeats = given["repeat_count"] = self.shortened("A run", repeats, int(count) * serial)
        dataset = self._datasets.get(given["infeed_queue"]) if given.get("infeed_queue") else None
        usual_mapping = [0] if serial > 1 else list(range(len(given["computational_stages"])))
        self._ordinal = getattr(tf.distribute.get_strategy(), "_device_ordinal", 0)
        pipeline = Pipeline(
            int(count) * serial * repeats,
            feeds.batch_size_of(given.get("inputs") if dataset is None else dataset.element_spec),
            max(0, *map(int, tf.nest.flatten(given.get("device_mapping") or usual_mapping))),
            dataset,
            given.get("outfeed_queue"),
        )
        return self.building(self._noted, [pipeline], functools.partial(proceed, *bound.args, **bound.kwargs))

    def building(self, proceed: Proceed, *args: Any, **kwargs: Any) -> Any:
        """Time a call in which a pipeline may be traced, and note that on the ops which the call returns."""
        before, is_outermost = self._sightings, not self._tracing_since
        self._tracing_since = self._tracing_since or time.perf_counter()
        added = self._added.setdefault(tf.compat.v1.get_default_graph(), [])
        known = len(added)
        try:
            result = proceed(*args, **kwargs)
            if self.latest and self._sightings > before:
                added += map(dataclasses.replace, self._last_added if len(added) == known else [])
                self._last_added = added
                for graph in (graph for graph in _compat.enclosing_graphs() if graph.building_function):
                    self._holders[graph] = self._added.get(graph) or added
                self._holders.update(dict.fromkeys(_ops_of(result), added[known:]))
                self._traced_for = self.tracing_seconds if is_outermost else self._traced_for
            return result
        finally:
            self._tracing_since = 0.0 if is_outermost else self._tracing_since

    def calling(self, proceed: Proceed, function: Any, *args: Any, **kwargs: Any) -> Any:
        run, held = functools.partial(proceed, function, *args, **kwargs), self._holders.get(function.graph)
        if held is None or self._is_taken:
            return run()
        if not tf.executing_eagerly():
            return self.building(self._noted, held, run)
        self._take(run, held, None)

    def running(self, proceed: Proceed, session: Any, fetches: Any, *args: Any, **kwargs: Any) -> Any:
        run = functools.partial(proceed, session, fetches, *args, **kwargs)
        if self.latest and not self._is_taken:
            named = [session.graph.as_graph_element(x) if isinstance(x, str) else x for x in _leaves(fetches)]
            held = {each for op in _with_ancestors(_ops_of(named)) for each in self._holders.get(op, ())}
            if held:
                self._take(run, list(held), session)
        return run()

    def fitting(self, proceed: Proceed, model: Any, *args: Any, **kwargs: Any) -> Any:
        self._is_taken, self.latest = True, None
        self._ordinal = getattr(model.distribute_strategy, "_device_ordinal", 0)
        self.tool.take_fit(functools.partial(proceed, model), model, fit_arguments(args, kwargs))

    def _noted(self, runs: list[Pipeline], trace: Callable[[], Any]) -> Any:
        if any(map(_compat.is_loop_body, _compat.enclosing_graphs())):
            raise ConfigError(_UNCOUNTED)
        self.latest, self._sightings, self._last_added = runs[-1], self._sightings + 1, runs
        return trace()

    def _take(self, run: Callable[[], Any], held: list[Pipeline], session: tf.compat.v1.Session | None) -> NoReturn:
        if len({(each.batch_size, each.highest_ipu) for each in held}) > 1:
            raise ConfigError("One call trains pipelines of different batch sizes or IPUs. Time each by itself.")
        self._is_taken = True
        self.latest = dataclasses.replace(held[-1], micro_batches=sum(each.micro_batches for each in held))
        self.tool.take_run(run, self.latest, session)


def _serial(arguments: dict[str, Any]) -> int:
    return int(arguments.get("batch_serialization_iterations", 1))


def _leaves(structure: Any) -> list[Any]:
    """`tf.nest` sorts a mapping's keys, and those of a `MonitoredSession`'s fetches have no order."""
    parts = structure.values() if isinstance(structure, Mapping) else structure
    return (
        [leaf for part in parts for leaf in _leaves(part)] if isinstance(structure, (Mapping, list, tuple)) else [parts]
    )


def _ops_of(structure: Any) -> list[tf.Operation]:
    leaves = [leaf for leaf in _leaves(structure) if not _compat.is_eager_tensor(leaf)]
    return [x.op if isinstance(x, tf.Tensor) else x for x in leaves if isinstance(x, (tf.Tensor, tf.Operation))]


def _with_ancestors(ops: list[tf.Operation]) -> set[tf.Operation]:
    found = set()
    while ops:
        op = ops.pop()
        if op not in found:
            found.add(op)
            ops += [*(tensor.op for tensor in op.inputs), *op.control_inputs]
    return found


_captures: list[Capture] = []


def _send(owner: Any, name: str, handler: Callable[..., Any], *leading: Any) -> None:
    def handle(proceed: Proceed, *args: Any, **kwargs: Any) -> Any:
        return handler(_captures[-1], *leading, proceed, *args, **kwargs) if _captures else proceed(*args, **kwargs)

    intercept(owner, name, handle)


@functools.lru_cache(maxsize=None)
def _intercept_tensorflow() -> None:
    _send(*_compat.function_call_point(), Capture.calling)
    _send(tf.compat.v1.Session, "run", Capture.running)
    _send(tf.compat.v1.InteractiveSession, "run", Capture.running)
    _send(tf.keras.Model, "fit", Capture.fitting)


@functools.lru_cache(maxsize=None)
def _intercept_ipu(ipu: Any) -> None:
    def home(function: Any) -> Any:
        return sys.modules[function.__module__]

    pipeline = ipu.pipelining_ops.pipeline
    _send(home(pipeline), "pipeline", Capture.pipelining, inspect.signature(pipeline))
    _send(home(ipu.ipu_compiler.compile), "compile", Capture.building)
    _send(ipu.ipu_strategy.IPUStrategy, "run", Capture.building)
    _send(ipu.ipu_infeed_queue.IPUInfeedQueue, "__init__", Capture.making_infeed)
    for module in ipu.config, ipu.utils:
        _send(module, "configure_ipu_system", Capture.configuring)
