"""A recipe at work on small float32 weights that have the real ones' names and ranks, and gradients of our choice."""

from __future__ import annotations

import contextlib
import copy
import functools
from typing import Any, Callable, Iterator, Mapping, NamedTuple, Sequence

import numpy as np
import tensorflow as tf

from ipu_optim import _compat
from ipu_optim._compat.closures import Transplanter
from ipu_optim.auditing.recipe import Recipe
from ipu_optim.cpu import hooks
from ipu_optim.step.variables import name_of

v1 = tf.compat.v1
_MOST_MICRO_BATCHES = 8
_STAND_IN_COUNT = 4
MANY_WEIGHTS = 48


class Trial(NamedTuple):
    """Some updates from a fresh state. The weights are put back before each, so that tiny steps can be read exactly."""

    gradients: np.ndarray
    """The true ones, by update and element."""
    weights: np.ndarray | float = 0.0
    start: int = 0
    """The step that the counters are set to."""
    shares: np.ndarray | float = 1.0
    """What the gradient is multiplied by, for each micro-batch and replica."""
    fed: Mapping[str, np.ndarray | float] = {}
    """Values for `Probe.fed`, by update. Otherwise floats are 1, and integers are the step."""


def shape_for(weight: Any) -> list[int]:
    """The last axis has three equal parts, as a fused attention kernel does."""
    rank = len(weight.shape)
    return [[], [12]][rank] if rank < 2 else [2, *[1] * (rank - 2), 6]


@contextlib.contextmanager
def unoptimized_if_large(recipe: Recipe) -> Iterator[None]:
    """TensorFlow would take longer to optimize the graph of many weights than all of its runs do."""
    optimizer, key = tf.config.optimizer, "disable_meta_optimizer"
    before = optimizer.get_experimental_options().get(key, False)
    optimizer.set_experimental_options({key: before or len(recipe.weights) >= MANY_WEIGHTS})
    try:
        yield
    finally:
        optimizer.set_experimental_options({key: before})


class Probe:
    """Build and run it inside `hooks.replicated`."""

    def __init__(self, recipe: Recipe, *, widens: bool = False) -> None:
        """If it `widens`, the optimizer's own casts to float16 are left out."""
        self.recipe, self.names = recipe, [name_of(_compat.unwrap(weight)) for weight in recipe.weights]
        sizes = [int(np.prod(shape_for(weight))) for weight in recipe.weights]
        self.weight_of = np.repeat(np.arange(len(sizes)), sizes)
        """For each element, the number of its weight."""
        # Of a large count, a few micro-batches stand for all. A factory would see that the count is another.
        is_large = recipe.is_pipeline and recipe.count > _MOST_MICRO_BATCHES and not recipe.factory()
        self.count = _STAND_IN_COUNT if is_large else recipe.count
        self.fed: dict[str, tf.Variable] = {}
        """What the program supplies besides the loss: the last stage's other outputs, and placeholders."""
        self._graph = tf.Graph() if recipe.in_graph_mode else None
        with self._scope():
            self._build(Transplanter(recipe.graphs, self._feed, widens=widens))
        first, second = np.diff([self._counted(steps) for steps in (1, 2, 3)], axis=0)
        # Some schedules count in a float of their own. Any other scalar does not advance by a steady whole number.
        self._increments = np.where((first == second) & (first == np.round(first)) & (first > 0), first, 0).astype(
            np.int64
        )

    @property
    def size(self) -> int:
        return len(self.weight_of)

    @property
    def loss_multiplier(self) -> float:
        """What the loss was multiplied by when it was last differentiated."""
        return float(self._read_multiplier())

    @property
    def counts_micro_batches(self) -> bool:
        return self.count > 1 and self.count in self._increments

    @property
    def idle_counters(self) -> list[str]:
        """Name the program's step counters that the update reads, and does not advance."""
        return [name for name, increment in zip(self._counter_names, self._increments) if name and not increment]

    def run(self, trial: Trial) -> np.ndarray:
        """Return the change of the weights in each update."""
        weights = np.float32(np.broadcast_to(trial.weights, self.size))
        shares = np.float32(np.broadcast_to(trial.shares, (self.count, self.recipe.replicas))).ravel()
        is_idle = np.array([bool(name) for name in self._counter_names], bool) & (self._increments == 0)
        self.reset()
        changes = []
        for number, gradient in enumerate(trial.gradients.astype(np.float32)):
            step = trial.start + number
            jump = is_idle * (step if number == 0 else 1) + (number == 0) * self._increments * trial.start
            given = {name: np.broadcast_to(value, len(trial.gradients))[number] for name, value in trial.fed.items()}
            fed = [given.get(name, step if each.dtype.is_integer else 1) for name, each in self.fed.items()]
            self._prepare(weights, gradient, shares, np.int64(jump), np.array(fed, np.float64))
            self._update()
            changes.append(np.float64(self._read_weights()) - weights)
        return np.array(changes)

    def _counted(self, steps: int) -> np.ndarray:
        """Return the counters after so many updates, with no part of ours in them."""
        self.reset()
        for _ in range(steps):
            zeros, ones = np.zeros(self.size, np.float32), np.ones(self.count * self.recipe.replicas, np.float32)
            self._prepare(zeros, zeros + 1e-3, ones, np.zeros(len(self._counters), np.int64), np.ones(len(self.fed)))
            self._update()
        return np.array(self._read_counters(), np.float64)

    # Building

    @contextlib.contextmanager
    def _scope(self) -> Any:
        mode, strategy = self._graph.as_default() if self._graph else _compat.eager_mode(), self.recipe.strategy
        with mode, strategy.scope() if strategy else contextlib.nullcontext():
            yield

    def _build(self, transplanter: Transplanter) -> None:
        recipe = self.recipe
        self._weights = [_small_copy(weight, name) for weight, name in zip(recipe.weights, self.names)]
        plain = [_compat.unwrap(weight) for weight in self._weights]
        self._gradient = tf.Variable(tf.zeros(self.size), trainable=False)
        self._shares = tf.Variable(tf.ones(self.count * recipe.replicas), trainable=False)
        self._multiplier = tf.Variable(0.0, trainable=False)
        for position, spec in enumerate(recipe.outputs):
            if position not in recipe.losses:
                self._feed(spec, f"output {position}")
        if self._graph:
            self._carry_collections_over(transplanter)
        with transplanter.in_use():
            handles = self._compile()
        ours = [*plain, self._gradient, self._shares, self._multiplier, *self.fed.values()]
        state = [h for h in handles if all(h is not v.handle for v in ours) and _compat.variable_spec(h)]
        specs: list[Any] = [_compat.variable_spec(handle) for handle in state]
        self._counters = [
            (h, s.dtype)
            for h, s in zip(state, specs)
            if s.shape.rank == 0 and (s.dtype.is_integer or s.dtype == tf.float32)
        ]
        names = [("" if _compat.is_eager_tensor(handle) else handle.op.name) for handle, _ in self._counters]
        self._counter_names = [name * ("global_step" in name) for name in names]

        def read(handle: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
            return tf.raw_ops.ReadVariableOp(resource=handle, dtype=dtype)

        def prepare(
            weights: tf.Tensor, gradient: tf.Tensor, shares: tf.Tensor, jump: tf.Tensor, fed: tf.Tensor
        ) -> None:
            for weight, value in zip(plain, tf.split(weights, np.bincount(self.weight_of))):
                weight.assign(tf.reshape(value, weight.shape))
            self._gradient.assign(gradient), self._shares.assign(shares)
            for number, (handle, dtype) in enumerate(self._counters):
                tf.raw_ops.AssignAddVariableOp(resource=handle, value=tf.cast(jump[number], dtype))
            for number, variable in enumerate(self.fed.values()):
                variable.assign(tf.fill(variable.shape, tf.cast(fed[number], variable.dtype)))

        self._prepare = self._callable(prepare, *[tf.float32] * 3, tf.int64, tf.float64)
        self._read_weights = self._callable(lambda: _flat(plain))
        self._read_multiplier = self._callable(self._multiplier.read_value)
        self._read_counters = self._callable(lambda: [read(*counter) for counter in self._counters])
        first = self._callable(lambda: [read(handle, spec.dtype) for handle, spec in zip(state, specs)])()

        def reset() -> None:
            for handle, value in zip(state, first):
                tf.raw_ops.AssignVariableOp(resource=handle, value=tf.constant(value))

        self.reset = self._callable(reset)

    def _carry_collections_over(self, transplanter: Transplanter) -> None:
        """A function may find its step, or the weights that it decays, in the graph's collections."""
        old, probes = self.recipe.graphs[-1], dict(zip(map(id, self.recipe.weights), self._weights))
        for step in old.get_collection(v1.GraphKeys.GLOBAL_STEP):
            v1.add_to_collection(v1.GraphKeys.GLOBAL_STEP, transplanter.variable(step.op))
        for key in set(old.get_all_collection_keys()) - set(v1.get_default_graph().get_all_collection_keys()):
            for weight in (each for each in old.get_collection(key) if id(each) in probes):
                v1.add_to_collection(key, probes[id(weight)])

    def _feed(self, like: tf.Tensor | tf.TensorSpec, name: str | None = None) -> tf.Variable:
        dtype = tf.float32 if like.dtype.is_floating and name else like.dtype.base_dtype
        shape = [size or 1 for size in like.shape] if like.shape.rank is not None else []
        variable = tf.Variable(tf.ones(shape, dtype), trainable=False)
        self.fed[name or f"the tensor {like.op.name}"] = variable
        return variable

    def _compile(self) -> list[tf.Tensor]:
        """Set `_update`, and return the handles of the variables that it uses."""
        ipu, recipe = hooks.api(), self.recipe
        infeed = self._infeed = ipu.ipu_infeed_queue.IPUInfeedQueue(
            tf.data.Dataset.from_tensor_slices(np.arange(self.count * recipe.replicas, dtype=np.int32)).repeat()
        )

        def program() -> Any:
            if not recipe.is_pipeline:
                return ipu.loops.repeat(self.count, self._minimize, infeed_queue=infeed)
            return ipu.pipelining_ops.pipeline(
                [self._loss, self._outputs],
                self.count,
                gradient_accumulation_dtype=tf.float32,
                infeed_queue=infeed,
                optimizer_function=self._optimizer_function,
                device_mapping=[0, 0],
                pipeline_schedule=ipu.pipelining_ops.PipelineSchedule.Sequential,
                outfeed_mask=[True] * len(recipe.outputs),
                reduction_method=recipe.method,
            )

        def on_the_device() -> Any:
            if recipe.strategy:
                return recipe.strategy.run(program)
            with ipu.scopes.ipu_scope("/device:IPU:0"):
                return ipu.ipu_compiler.compile(program)

        if not self._graph:
            infeed.initializer  # noqa: B018  (in eager mode, this starts the queue)
            self._update = tf.function(lambda: [on_the_device()][:0], autograph=False).get_concrete_function()
            return [handle for handle in self._update.captured_inputs if handle.dtype == tf.resource]
        update = tf.group(on_the_device())
        self._session = v1.Session()
        self._session.run([v1.global_variables_initializer(), v1.local_variables_initializer(), infeed.initializer])
        self._update = lambda: self._session.run(update)
        return [variable.handle for variable in (*v1.global_variables(), *v1.local_variables())]

    def _callable(self, function: Callable[..., Any], *dtypes: tf.DType) -> Callable[..., Any]:
        """Return a function of vectors that runs `function`, and gives its results as arrays."""
        specs = [tf.TensorSpec([None], dtype) for dtype in dtypes]

        def with_a_result(*values: tf.Tensor) -> Any:
            result = function(*values)
            return tf.constant(True) if result is None else result  # A session runs only what it can fetch.

        traced = tf.function(functools.partial(with_a_result), input_signature=specs, autograph=False)
        if not self._graph:
            concrete = traced.get_concrete_function()
            return lambda *values: tf.nest.map_structure(np.asarray, concrete(*map(tf.constant, values)))
        fed = [v1.placeholder(dtype, [None]) for dtype in dtypes]
        result = traced(*fed)
        return lambda *values: self._session.run(result, dict(zip(fed, values)))

    # The program

    def _loss(self, index: tf.Tensor) -> tf.Tensor:
        weights = _flat([_compat.unwrap(weight) for weight in self._weights])
        return tf.reduce_sum(weights * (self._gradient * tf.gather(self._shares, index)))

    def _outputs(self, loss: tf.Tensor) -> list[tf.Tensor]:
        @tf.custom_gradient
        def measured(value: tf.Tensor) -> Any:
            def gradient(upstream: tf.Tensor) -> tf.Tensor:
                with tf.control_dependencies([tf.raw_ops.AssignVariableOp(resource=multiplier, value=upstream)]):
                    return tf.identity(upstream)

            return tf.identity(value), gradient

        multiplier, losses = self._multiplier.handle, self.recipe.losses
        share = measured(loss) / len(losses)
        return [
            tf.fill([size or 1 for size in spec.shape] if spec.shape.rank else [], share)
            if position in losses
            else self.fed[f"output {position}"].read_value()
            for position, spec in enumerate(self.recipe.outputs)
        ]

    def _optimizer_function(self, *outputs: tf.Tensor) -> Any:
        if not self._graph:  # An optimizer of version 1 looks for the weights there.
            v1.get_collection_ref(v1.GraphKeys.TRAINABLE_VARIABLES)[:] = map(_compat.unwrap, self._weights)
        result = self.recipe.function(self._weights, *outputs)
        if self.count != self.recipe.count and self.recipe.method == "SUM":
            result.opt = _with_larger_sums(result.opt, self.recipe.count / self.count)
        return result

    def _minimize(self, index: tf.Tensor) -> Any:
        result = self.recipe.function(self._weights, *self._outputs(self._loss(index)))
        pairs = result.opt.compute_gradients(result.loss, var_list=getattr(result, "var_list", None))
        return result.opt.apply_gradients(pairs, getattr(result, "global_step", None))


def _with_larger_sums(optimizer: Any, factor: float) -> Any:
    """Return an optimizer that is given sums of `factor` times as many micro-batches as were accumulated."""

    def apply_gradients(grads_and_vars: Any, *args: Any, **kwargs: Any) -> Any:
        pairs = [(None if gradient is None else gradient * factor, weight) for gradient, weight in grads_and_vars]
        return optimizer.apply_gradients(pairs, *args, **kwargs)

    scaled = copy.copy(optimizer)
    scaled.compute_gradients = getattr(optimizer, "compute_gradients", None)
    scaled.apply_gradients = _compat.unannotated(apply_gradients)
    return scaled


def _flat(weights: Sequence[tf.Variable]) -> tf.Tensor:
    return tf.concat([tf.reshape(weight, [-1]) for weight in weights], 0)


def _small_copy(weight: Any, name: str) -> Any:
    zeros = np.zeros(shape_for(weight), np.float32)
    if isinstance(weight, tf.Variable):
        return tf.Variable(zeros, name=name)
    *layers, own = name.split("/")  # Keras 3 makes a variable's path from the scopes around it.
    with contextlib.ExitStack() as scopes:
        for layer in layers:
            scopes.enter_context(tf.keras.name_scope(layer, deduplicate=False))
        return tf.keras.Variable(zeros, name=own)
