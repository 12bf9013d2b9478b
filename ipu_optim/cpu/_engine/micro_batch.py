"""One micro-batch of a pipeline and the weight update, each traced once into a function."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Callable, Sequence

import tensorflow as tf

from ipu_optim.cpu import _compat
from ipu_optim.cpu._engine import (
    accumulation,
    arguments,
    arithmetic,
    compiling,
    functions,
    stages,
    system,
    verdict,
    watching,
)
from ipu_optim.cpu._engine.dataflow import Dataflow
from ipu_optim.cpu._engine.optimizer_output import capturing
from ipu_optim.cpu._engine.passes.library import Library
from ipu_optim.cpu._engine.totals import Totals
from ipu_optim.cpu.gradient_accumulation import GradientAccumulationReductionMethod
from ipu_optim.device.memory import Offloading


@dataclass(frozen=True)
class Plan:
    """The arguments of `pipeline()` that decide its numbers."""

    stages: Sequence[Any]
    devices: Sequence[Any]
    count: Any
    """Micro-batches per update: an int, or a tensor if it is only known at run time."""
    method: GradientAccumulationReductionMethod
    accumulator_dtype: Any
    optimizer_function: Callable[..., Any] | None
    infeed: Any
    outfeed: Any
    outfeed_loss: bool
    outfeed_mask: Sequence[bool] | None
    accumulate_outfeed: bool
    outfeed_dtype: Any
    keeps_only_last_output: bool
    accumulates_captured: bool = True
    """Whether captured gradients are accumulated like those of weights. If not, the update gets the last ones."""
    serial: int = 1
    """`batch_serialization_iterations`, of which `count` is a multiple."""
    schedule: str = "Grouped"
    offloading: Offloading = Offloading()
    """These two change no number."""


class MicroBatch:
    """The function takes the pipeline's inputs, and then its own place in the window.

    It returns gradients, factors of the others, the outfeed's outputs, and what the update captured.
    """

    def __init__(self, plan: Plan, inputs: Sequence[tf.Tensor]) -> None:
        self._plan = plan
        self.gradient_specs: list[tf.TensorSpec] = []
        self.factor_specs: list[tf.TensorSpec] = []
        self.outfeed_specs: list[tf.TensorSpec] = []
        self.carried_specs: list[tf.TensorSpec] = []
        self._outfed: Any = []
        self._totals: Totals
        self._update: tf.Graph | None = None
        self._graph = _compat.trace(stages.MICRO_BATCH, self._trace, [functions.spec_of(x) for x in inputs])
        for graph in filter(None, (self._graph, self._update)):
            for tensor in _compat.captured(graph):
                if tensor.dtype != tf.resource and not self._is_inside(tensor) and not _compat.is_eager_tensor(tensor):
                    stages.refuse_capture(tensor)
        self._name = _compat.define(self._graph)
        watcher = watching.current()
        if watcher:
            watcher.see_problems(self._problems())
        else:
            compiling.declare_offloading(self._offloading())

    def __call__(self, inputs: Sequence[tf.Tensor]) -> tuple[list[tf.Tensor], ...]:
        results, _ = functions.call(self._name, [*inputs, *_compat.captured(self._graph)], self._graph.outputs)
        remaining = iter(results)
        parts = self.gradient_specs, self.factor_specs, self.outfeed_specs, self.carried_specs
        return tuple([next(remaining) for _ in specs] for specs in parts)

    def may_overlap(self) -> bool:
        """Whether several can run at once with the same results, which random ops or assignments would not give."""
        library = functions.library(tf.compat.v1.get_default_graph(), self._name)
        return all(functions.is_order_free(node) for function in library.values() for node in function.node_def)

    def update(self, count: tf.Tensor, sums: Sequence[Any], factors: Sequence[Any], last: Sequence[Any]) -> None:
        """Apply the accumulated gradients, if this is training. `last` is from the last micro-batch."""
        if self._update:
            gradients = self._totals.from_window(sums, factors)
            carried, outer = iter(last), self._outer()
            captures = [
                next(carried) if self._is_carried(tensor) else outer.get(id(tensor), tensor)
                for tensor in _compat.captured(self._update)
            ]
            functions.call(self._update_name, [count, *gradients, *captures], self._update.outputs)

    def enqueue(self, outfed: Sequence[tf.Tensor]) -> None:
        self._plan.outfeed.enqueue(tf.nest.pack_sequence_as(self._outfed, list(outfed)))

    def _offloading(self) -> Offloading:
        """Return the options, less those for which the pipeline has nothing to offload."""
        options, in_stages = self._plan.offloading, set(map(id, self._staged_variables))
        in_update = [x for x in _compat.captured(self._update) if _compat.variable_spec(x)] if self._update else []
        in_stages |= {id(outer) for inner, outer in self._outer().items() if inner in in_stages}
        options = options if set(map(id, in_update)) - in_stages else options._replace(state=None)
        options = options if self._update else options._replace(accumulators=None)
        return options if in_stages else options._replace(weights=None, weight_sharding=False)

    def _problems(self) -> list[compiling.Problem]:
        """Check the two functions by themselves, since a watcher may stop the program before it is whole."""
        graph, traced = tf.compat.v1.get_default_graph(), {self._name: self._graph}
        traced.update({self._update_name: self._update} if self._update else {})
        found = [each for name in traced for each in compiling.problems(Library.read(graph, name), traced[name])]
        remote = verdict.remote_memory(system.state.configuration, has_run=system.state.has_run)
        refused = self._offloading().problems(remote) if compiling.is_on() else ()
        return [*found, *(compiling.Problem(*each) for each in refused)]

    def _is_inside(self, tensor: tf.Tensor) -> bool:
        return self._update is not None and not _compat.is_eager_tensor(tensor) and tensor.graph is self._inner

    def _outer(self) -> dict[int, tf.Tensor]:
        """Return what the micro-batch captures, by the id of the tensor that stands for it inside."""
        return dict(zip(map(id, _compat.placeholders(self._graph)), _compat.captured(self._graph)))

    def _is_carried(self, tensor: tf.Tensor) -> bool:
        return self._is_inside(tensor) and tensor.dtype != tf.resource

    def _trace(self, *inputs: tf.Tensor) -> list[tf.Tensor]:
        plan, self._inner = self._plan, tf.compat.v1.get_default_graph()
        inputs, index = inputs[:-1], inputs[-1]
        setattr(self._inner, system.MICRO_BATCH_INDEX, index)
        setattr(self._inner, system.SCHEDULE, plan.schedule)
        values, keywords = arguments.spread(plan.infeed._dequeue()) if plan.infeed else ([], {})
        outputs, traced = stages.trace(plan.stages, plan.devices, [*inputs, *values], keywords)
        self._staged_variables = [handle for _, handle in _compat.variables_read_by(self._inner)]
        if plan.optimizer_function is None:
            whole = isinstance(outputs, (dict, tf.Tensor)) and not plan.accumulate_outfeed
            outfed = self._outfeed(outputs if whole else arguments.as_list(outputs))
            Dataflow(traced).check_variables()
            if arithmetic.is_the_ipus():
                stages.note_places()
            _show(watching.Traced(plan, traced))
            return outfed

        outputs = arguments.as_list(outputs)
        result = plan.optimizer_function(*outputs)
        if not hasattr(result, "opt"):
            raise TypeError(f"optimizer_function returned a {type(result).__name__}, not an OptimizerFunctionOutput.")
        outfed = self._outfeed(result.loss if plan.outfeed_loss else _unmasked(outputs, plan.outfeed_mask))
        pairs = _differentiate(result)
        context = capturing(result)
        captured = context and context.captured_gradients
        if arithmetic.is_the_ipus():
            stages.note_places()
        flow = Dataflow(traced)
        flow.check_variables()
        flow.check_gradients(pairs)
        summed = [(g, v) for g, v in pairs if g is not None]
        summed += [(g, g) for g in tf.nest.flatten(captured or []) if plan.accumulates_captured]
        specs = [tf.TensorSpec(like.shape, accumulation.dtype_for(like, plan.accumulator_dtype)) for _, like in summed]
        self._update = self._trace_update(result, pairs, captured, specs)
        flow.check_loss(result.loss)
        _show(watching.Traced(plan, traced, result, [pair for pair in pairs if pair[0] is not None], self._update))
        self._update_name = _compat.define(self._update)
        carried = [tensor for tensor in _compat.captured(self._update) if self._is_carried(tensor)]
        flow.check_update_inputs(carried, result.loss)
        self.carried_specs = [functions.spec_of(tensor) for tensor in carried]
        self._totals = totals = Totals([g for g, _ in summed], specs, plan.method, plan.count)
        self.gradient_specs, self.factor_specs = totals.sum_specs, list(map(functions.spec_of, totals.factors))
        return [*totals.terms, *totals.factors, *outfed, *carried]

    def _outfeed(self, outputs: Any) -> list[tf.Tensor]:
        """Note the structure of the outputs that go to the outfeed, and return them as a flat list."""
        plan, flat = self._plan, tf.nest.flatten(outputs)
        if flat and plan.outfeed is None:
            raise ValueError("The last stage has outputs, but there is no outfeed_queue. Pass one, or mask them.")
        if flat:
            plan.outfeed._check_unused()
        flat = [tf.convert_to_tensor(x) for x in flat]
        self._outfed = outputs
        dtype = plan.outfeed_dtype if plan.accumulate_outfeed else None
        self.outfeed_specs = [tf.TensorSpec(x.shape, accumulation.dtype_for(x, dtype)) for x in flat]
        return flat

    def _trace_update(
        self, result: Any, pairs: Sequence[tuple[Any, Any]], captured: Any, specs: Sequence[tf.TensorSpec]
    ) -> tf.Graph:
        plan = self._plan
        accumulation.check_signature(result.opt)

        def update(count: tf.Tensor, *totals: tf.Tensor) -> tf.Tensor:
            remaining = iter(totals)
            accumulated = [(None if g is None else next(remaining), v) for g, v in pairs]
            tagged = captured
            if plan.accumulates_captured:
                tagged = tf.nest.pack_sequence_as(captured, list(remaining)) if captured else None
            given = (count if tf.is_tensor(plan.count) else plan.count) // plan.serial
            highest = max(0, *map(int, arguments.flattened(plan.devices)))
            behind = accumulation.Update(given, plan.method, plan.serial, plan.offloading.shards_state, highest)
            with accumulation.weight_update(behind):
                args, kwargs = result.apply_gradients_args, result.apply_gradients_kwargs
                if getattr(result.opt, "supports_captured_grads", False):
                    kwargs = {**kwargs, "captured_grads": tagged}
                done = [result.opt.apply_gradients(accumulated, *args, **kwargs)]
                if tagged and result.captured_gradient_outfeed:
                    done.append(result.captured_gradient_outfeed.enqueue(tagged))
                return functions.after(done)

        return _compat.trace(stages.WEIGHT_UPDATE, update, [tf.TensorSpec([], tf.int32), *specs])


def _show(traced: watching.Traced) -> None:
    watcher = watching.current()
    if watcher:
        watcher.see(traced)


def _unmasked(outputs: Sequence[Any], mask: Sequence[bool] | None) -> list[Any]:
    if mask and len(mask) != len(outputs):
        raise ValueError(f"outfeed_mask has {len(mask)} entries; give one for each of the {len(outputs)} outputs.")
    return [output for output, masked in zip(outputs, mask or [False] * len(outputs)) if not masked]


def _differentiate(result: Any) -> list[tuple[Any, Any]]:
    if isinstance(result.opt, tf.compat.v1.train.Optimizer):
        args, kwargs = result.compute_gradients_args, result.compute_gradients_kwargs
        return list(result.opt.compute_gradients(result.loss, *args, **kwargs))
    variables = list(result.tape.watched_variables() if result.tape else result.variables)
    if not result.tape and not variables:
        raise RuntimeError(
            "An OptimizerV2 has no variables to optimize. Give OptimizerFunctionOutput variables or a tape."
        )
    gradients = result.opt.get_gradients(result.loss, variables)
    if len(gradients) != len(variables):
        raise RuntimeError(f"get_gradients returned {len(gradients)} gradients for {len(variables)} variables.")
    return list(zip(gradients, variables))
