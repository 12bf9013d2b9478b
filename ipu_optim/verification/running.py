"""Running one check through a two-stage pipeline."""

from __future__ import annotations

import contextlib
import os
from typing import Any, Callable, ContextManager, NamedTuple
from unittest import mock

import numpy as np
import tensorflow as tf

from ipu_optim.backend import api, backend
from ipu_optim.benchmarking import poplar
from ipu_optim.device import replication
from ipu_optim.targets.overflow import expose_overflow
from ipu_optim.verification.checks import UPDATES, Check, Data, data_for, expected_weights


class Outcome(NamedTuple):
    verdict: str
    """`passed`, `compiled`, `FAILED` or `skipped`."""
    detail: str


def run(check: Check, most_ipus: int, compile_for: str | None = None) -> Outcome:
    """Run a check on at most so many IPUs. An error in it is a failure, so that the other checks still run.

    With `compile_for`, which is a version of the IPU, no device is attached and the check is only compiled.
    """
    mapping = [0, 1] if most_ipus >= 2 * check.replicas else [0, 0]
    ipus = replication.ipus_per_replica(mapping[-1]) * check.replicas
    if ipus > most_ipus:
        return Outcome("skipped", f"it needs {ipus} IPUs")
    if backend() == "ipu_model" and check.replicas > 1:
        return Outcome("skipped", "the IPU Model has no replicas")
    if backend() == "ipu_model" and check.dtype == "float16" and (check.skipped or check.stochastic_rounding):
        return Outcome("skipped", "the IPU Model ignores floating_point_behaviour")
    try:
        _configure(ipus, check, compile_for)
    except tf.errors.OpError as error:
        return Outcome("skipped" if check.replicas > 1 else "FAILED", f"cannot attach {ipus} IPUs: {error.message}")
    try:
        data = data_for(check)
        with _device_arithmetic() if check.stochastic_rounding else contextlib.nullcontext():
            weights, applied = (_in_session if check.graph_mode else _in_strategy)(check, data, mapping)
        return Outcome("compiled", "") if compile_for else _compare(check, data, weights, applied)
    except Exception as error:
        return Outcome("FAILED", f"{type(error).__name__}: {error}")


def _compare(check: Check, data: Data, weights: list[np.ndarray], applied: int) -> Outcome:
    if applied != UPDATES - len(check.skipped):
        return Outcome("FAILED", f"{applied} of {UPDATES} updates were applied, not {UPDATES - len(check.skipped)}")
    triples = [weights, expected_weights(check, data), data.initial]
    if check.is_statistical:
        triples = [[np.concatenate(list(map(np.ravel, each))).mean(dtype=np.float64)] for each in triples]
    error = np.max(
        [np.abs(actual - right).max() / np.abs(right - start).max() for actual, right, start in zip(*triples)]
    )
    return Outcome(
        "passed" if error <= check.tolerance else "FAILED", f"error {error:.0e}, limit {check.tolerance:.0e}"
    )


def _device_arithmetic() -> ContextManager[Any]:
    """The fallback rounds stochastically only with the device's arithmetic, which the user may have turned off."""
    return mock.patch.dict(os.environ, IPU_OPTIM_ARITHMETIC="ipu")


def _configure(ipus: int, check: Check, compile_for: str | None) -> None:
    config = api().config.IPUConfig()
    config.auto_select_ipus = ipus
    if check.stochastic_rounding:  # These checks also leave overflow hidden, as it is by default.
        config.floating_point_behaviour.esr = api().config.StochasticRoundingBehaviour.ON
        config.experimental.enable_prng_stability = check.replicas > 1
    else:
        expose_overflow(config)
    if compile_for:
        poplar.compile_only(config, compile_for)
    config.configure_ipu_system()


def _build(check: Check, data: Data, mapping: list[int]) -> tuple[Callable[[], Any], Callable[[], Any], Any]:
    """Return the program, a function for the variables to read afterwards, and the infeed."""
    ipu, function = api(), check.function()
    first, second = (tf.Variable(value, name=f"w{i}") for i, value in enumerate(data.initial))
    elements = tuple(array.reshape(-1, *array.shape[2:]) for array in (*data.gradients, data.tokens))
    infeed = ipu.ipu_infeed_queue.IPUInfeedQueue(tf.data.Dataset.from_tensor_slices(elements).repeat())
    outfeed = ipu.ipu_outfeed_queue.IPUOutfeedQueue(ipu.ipu_outfeed_queue.IPUOutfeedMode.LAST)

    def stage1(gradient: tf.Tensor, later: tf.Tensor, tokens: tf.Tensor) -> tuple[tf.Tensor, ...]:
        return tf.reduce_sum(tf.cast(first, tf.float32) * gradient), later, tokens

    def stage2(loss: tf.Tensor, gradient: tf.Tensor, tokens: tf.Tensor) -> tuple[tf.Tensor, ...]:
        return loss + tf.reduce_sum(tf.cast(second, tf.float32) * gradient), tokens

    def program() -> Any:
        return ipu.pipelining_ops.pipeline(
            [stage1, stage2],
            repeat_count=UPDATES,
            infeed_queue=infeed,
            outfeed_queue=outfeed,
            device_mapping=mapping,
            **function.pipeline_kwargs,
            **check.pipeline_options,
        )

    def results() -> list[tf.Variable]:
        exact = check.small_updates and not check.is_statistical  # Then the weights are too coarse to tell.
        weights = [function.get_slot(weight, "master") if exact else weight for weight in (first, second)]
        return [*weights, function.metrics["applied_steps"]]

    return program, results, infeed


def _in_strategy(check: Check, data: Data, mapping: list[int]) -> tuple[list[np.ndarray], int]:
    strategy = api().ipu_strategy.IPUStrategy()
    with strategy.scope():
        program, results, infeed = _build(check, data, mapping)
        infeed.initializer  # noqa: B018 (reading it starts the queue)

        @tf.function(jit_compile=True, autograph=False)
        def train() -> None:
            program()

        strategy.run(train)
        *weights, applied = (variable.numpy() for variable in results())
    return weights, applied


def _in_session(check: Check, data: Data, mapping: list[int]) -> tuple[list[np.ndarray], int]:
    ipu = api()
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        program, results, infeed = _build(check, data, mapping)
        with ipu.scopes.ipu_scope("/device:IPU:0"):
            train = ipu.ipu_compiler.compile(program)
        ipu.utils.move_variable_initialization_to_cpu()
        session.run([tf.compat.v1.global_variables_initializer(), infeed.initializer])
        session.run(train)
        *weights, applied = session.run(results())
    return weights, applied
