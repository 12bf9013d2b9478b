"""Running a program up to its first training, and taking its `Recipe` from there."""

from __future__ import annotations

import contextvars
import dataclasses
import functools
import inspect
import sys
import types
from typing import Any, Callable, NoReturn, Sequence

import tensorflow as tf

from ipu_optim import _compat
from ipu_optim._compat.intercepting import intercept
from ipu_optim.auditing.recipe import Recipe
from ipu_optim.cpu import hooks
from ipu_optim.device import replication
from ipu_optim.errors import ConfigError
from ipu_optim.step import variables
from ipu_optim.stopping import Stop, run_until_stopped

_NO_TRAINING = (
    "The program ended without training. It must call pipeline() with an optimizer_function, a Keras model's fit, or "
    "an optimizer's minimize."
)
_BEFORE_THE_OPTIMIZER = "what the program does to the loss or the gradients before it hands them to this optimizer"

_listening: contextvars.ContextVar[_Listener | None] = contextvars.ContextVar("audit", default=None)


def recipe_of(program: Callable[[], Any]) -> Recipe:
    listener = _Listener()

    def listened_to() -> None:
        _install()
        token = _listening.set(listener)
        try:
            program()
        finally:
            _listening.reset(token)

    run_until_stopped(listened_to, listener, lambda: listener.has_run, "audit")
    if listener.recipe is None:
        raise ConfigError(_NO_TRAINING)
    return listener.recipe


class _Listener:
    """A graph is usually built before the system is configured. So it may go on until the replicas are known."""

    def __init__(self) -> None:
        self.recipe: Recipe | None = None
        self.has_run = self._trains = False

    def take(self, recipe: Recipe) -> None:
        if self.recipe is None:
            strategy = tf.distribute.get_strategy() if tf.distribute.has_strategy() else None
            graphs = [graph for graph in _compat.enclosing_graphs() if graph.building_function or _compat.root_graph()]
            self.recipe = dataclasses.replace(recipe, strategy=strategy, graphs=graphs)
        if hooks.configuration() or not self.recipe.in_graph_mode:
            self.stop()

    def stop(self) -> NoReturn:
        assert self.recipe
        system = hooks.configuration()
        if system and not self.recipe.is_keras:
            replicas = replication.replica_count(system.ipus[0], self.recipe.highest_ipu)
            self.recipe = dataclasses.replace(self.recipe, replicas=replicas)
        raise Stop

    def in_place_of_training(self) -> tf.Operation:
        def end(_: Any) -> None:
            self.has_run = True
            raise RuntimeError("ipu_optim.audit stops the program here, before it trains.")

        return hooks.run_on_host(end, tf.constant(0)).op

    # What the fallback asks of a watcher

    def see(self, traced: hooks.Traced) -> None:
        self._trains = traced.result is not None
        if self._trains:
            self.take(_of_pipeline(traced))

    def see_keras(self, training: hooks.KerasTraining) -> None:
        self.take(_of_keras(training))

    def run(self, micro_batch: Callable[[], Any]) -> tf.Operation:
        return self.in_place_of_training() if self._trains else tf.group(micro_batch())

    def see_layer(self, position: int, name: str, ops: Sequence[tf.Operation], adds_loss: bool) -> None:
        """Layers do not matter here."""

    def see_problems(self, problems: Sequence[Any]) -> None:
        """`plan` lists these."""


def _in_place_of(originals: Sequence[Any], probes: Sequence[Any], structure: Any) -> Any:
    replacements = {
        id(_compat.unwrap(original)): probe for original, probe in zip([*originals, *probes], [*probes] * 2)
    }
    if isinstance(structure, dict):
        return {key: _in_place_of(originals, probes, value) for key, value in structure.items()}
    if isinstance(structure, (list, tuple)):
        kept = [x for x in structure if not _is_other_weight(x, replacements)]
        return (tuple if isinstance(structure, tuple) else list)(_in_place_of(originals, probes, x) for x in kept)
    return replacements.get(id(_compat.unwrap(structure)), structure)


def _is_other_weight(value: Any, known: dict[int, Any]) -> bool:
    plain = _compat.unwrap(value)
    return isinstance(plain, tf.Variable) and plain.trainable and plain.dtype.is_floating and id(plain) not in known


def _reached_from(loss: tf.Tensor, candidates: Sequence[Any]) -> list[Any]:
    gradients = tf.gradients(loss, list(candidates)) if candidates else []
    return [each for each, gradient in zip(candidates, gradients) if gradient is not None]


def _of_pipeline(traced: hooks.Traced) -> Recipe:
    plan, outputs = traced.plan, [tf.convert_to_tensor(output) for output in traced.stages[-1].outputs]
    if tf.is_tensor(plan.count):
        raise ConfigError("gradient_accumulation_count is only known at run time. Audit the program with a number.")
    used = {id(x) for stage in traced.stages for op in stage.ops for x in op.inputs if x.dtype == tf.resource}
    read = [v for v, handle in _compat.variables_read_by(tf.compat.v1.get_default_graph()) if id(handle) in used]
    candidates = variables.unfrozen([variable for variable in read if variable.dtype.is_floating])
    floats = [output for output in outputs if output.dtype.is_floating]
    losses = [x for x in _reached_from(traced.result.loss, floats) if _depends_on(x, candidates)] or [
        x for x in floats if _depends_on(x, candidates)
    ][:1]
    trained = {id(_compat.unwrap(weight)) for _, weight in traced.gradients}
    weights = [weight for weight in candidates if id(weight) in trained]
    weights += (
        _reached_from(tf.add_n([_total(x) for x in losses]), [w for w in candidates if id(w) not in trained])
        if losses
        else []
    )
    if not weights:
        raise ConfigError("The pipeline's last stage returns nothing that depends on a trainable variable.")

    def function(probes: Sequence[tf.Variable], *values: tf.Tensor) -> Any:
        result = plan.optimizer_function(*values)
        for name in "compute_gradients_args", "compute_gradients_kwargs", "variables":
            setattr(result, name, _in_place_of(weights, probes, getattr(result, name)))
        return result

    return Recipe(
        weights,
        function,
        traced.result.opt,
        [tf.TensorSpec(output.shape, output.dtype) for output in outputs],
        [position for position, output in enumerate(outputs) if any(output is loss for loss in losses)],
        count=plan.count,
        method=plan.method.name,
        accumulator_dtypes={hooks.accumulator_dtype(weight, plan.accumulator_dtype) for weight in weights},
        highest_ipu=max(0, *map(int, tf.nest.flatten(plan.devices))),
        counted_in_stages=_counted_in_stages(traced),
        unseen=["a loss scale, or a division by the count, that the last stage applies itself"],
    )


def _total(tensor: tf.Tensor) -> tf.Tensor:
    return tf.reduce_sum(tf.cast(tensor, tf.float32))


def _ancestors(tensors: Sequence[tf.Tensor]) -> set[int]:
    """Return the ids of the tensors that these are computed from in their graph, and their own."""
    found, waiting = set(), list(tensors)
    while waiting:
        tensor = waiting.pop()
        if id(tensor) not in found and not _compat.is_eager_tensor(tensor):
            found.add(id(tensor))
            inputs = tensor.op.inputs
            waiting += [inputs[tensor.value_index]] if tensor.op.type == "IdentityN" else inputs
    return found


def _depends_on(tensor: tf.Tensor, weights: Sequence[tf.Variable]) -> bool:
    keys, sources = set(map(id, weights)), _ancestors([tensor])
    return any(id(v) in keys and id(handle) in sources for v, handle in _compat.variables_read_by(tensor.graph))


def _counted_in_stages(traced: hooks.Traced) -> list[str]:
    writes = [op for stage in traced.stages for op in stage.ops if op.type.startswith("Assign")]
    written, read = {id(op.inputs[0]) for op in writes}, _ancestors(_compat.captured(traced.update))
    pairs = _compat.variables_read_by(tf.compat.v1.get_default_graph())
    return [variables.name_of(v) for v, handle in pairs if v.dtype.is_integer and id(handle) in written & read]


def _of_keras(training: hooks.KerasTraining) -> Recipe:
    def function(probes: Sequence[Any], loss: tf.Tensor) -> Any:
        return hooks.api().pipelining_ops.OptimizerFunctionOutput(training.optimizer_for(probes), loss)

    model = training.model
    weights = list(model.trainable_weights)
    unseen = ["what callbacks do to the rate", "the layers' regularizers and constraints, which stay as they are"]
    if type(model).train_step.__module__.partition(".")[0] not in ("keras", "tf_keras", "tensorflow"):
        unseen.append("what the model's own train_step does")
    return Recipe(
        weights,
        function,
        model.optimizer,
        is_pipeline=training.is_pipelined,
        is_keras=True,
        count=training.micro_batches,
        method=training.method,
        accumulator_dtypes={hooks.accumulator_dtype(_compat.unwrap(w), training.accumulator_dtype) for w in weights},
        replicas=training.replicas,
        unseen=unseen,
    )


def _of_optimizer(optimizer: Any, weights: Sequence[Any], trained: Sequence[Any] | None, global_step: Any) -> Recipe:
    def function(probes: Sequence[tf.Variable], loss: tf.Tensor) -> Any:
        var_list = list(probes) if trained is None else _in_place_of(weights, probes, list(trained))
        return types.SimpleNamespace(opt=optimizer, loss=loss, var_list=var_list, global_step=global_step)

    count, method, dtype = hooks.accumulation_of(optimizer)
    return Recipe(
        weights,
        function,
        optimizer,
        is_pipeline=False,
        count=count,
        method=method,
        accumulator_dtypes={hooks.accumulator_dtype(_compat.unwrap(weight), dtype) for weight in weights},
        highest_ipu=hooks.highest_ipu(),
        unseen=[_BEFORE_THE_OPTIMIZER],
    )


def _outside_a_pipeline() -> _Listener | None:
    return None if hooks.current_accumulation() else _listening.get()


def _minimize(proceed: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    listener = _outside_a_pipeline()
    if not listener:
        return proceed(*args, **kwargs)
    given = inspect.signature(tf.compat.v1.train.Optimizer.minimize).bind(*args, **kwargs).arguments
    if callable(given["loss"]):
        with tf.GradientTape() as tape:
            given["loss"]()
        weights = variables.unfrozen(tape.watched_variables())
    else:
        weights = _reached_from(given["loss"], variables.trainable())
    listener.take(_of_optimizer(given["self"], weights, given.get("var_list"), given.get("global_step")))
    return listener.in_place_of_training()


def _apply_gradients(
    proceed: Callable[..., Any], optimizer: Any, grads_and_vars: Any, *args: Any, **kwargs: Any
) -> Any:
    listener = _outside_a_pipeline()
    if not listener:
        return proceed(optimizer, grads_and_vars, *args, **kwargs)
    weights = [weight for gradient, weight in grads_and_vars if gradient is not None]
    listener.take(_of_optimizer(optimizer, weights, None, args[0] if args else kwargs.get("global_step")))
    return listener.in_place_of_training()


def _configure(proceed: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    result, listener = proceed(*args, **kwargs), _listening.get()
    if listener and listener.recipe:
        listener.stop()
    return result


def _fit(proceed: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    """The fallback shows us a model that was made in an `IPUStrategy`'s scope. Any other must not train either."""
    listener = _listening.get()
    if listener and not hasattr(model, "set_pipelining_options"):
        if not model.trainable_weights:
            raise ConfigError(
                "The model has no weights yet. Build it before fit, or make it in an IPUStrategy's scope."
            )
        listener.see_keras(hooks.keras_training(model))
    return proceed(model, *args, **kwargs)


@functools.lru_cache(maxsize=None)
def _install() -> None:
    ipu = hooks.api()
    intercept(tf.compat.v1.train.Optimizer, "minimize", _minimize)
    intercept(tf.keras.Model, "fit", _fit)
    intercept(sys.modules[ipu.config.IPUConfig.__module__], "configure_ipu_system", _configure)
    for wrapper in ipu.optimizers.GradientAccumulationOptimizerV2, ipu.optimizers.CrossReplicaOptimizer:
        intercept(wrapper, "apply_gradients", _apply_gradients)
