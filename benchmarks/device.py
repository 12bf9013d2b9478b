"""Contestants that run on the backend: on IPUs, or on the fallback."""

from __future__ import annotations

from typing import Any, Callable, Mapping, Sequence

import tensorflow as tf

import ipu_optim
from benchmarks import workloads
from benchmarks.timing import Contestant, Unavailable, with_setting
from ipu_optim.cpu._engine import totals

Program = Callable[[], Any]
APART = f"{workloads.OURS}, with small tensors apart"


def configure(ipus: int) -> None:
    config = ipu_optim.ipu.config.IPUConfig()
    config.auto_select_ipus = ipus
    ipu_optim.expose_overflow(config)
    try:
        config.configure_ipu_system()
    except tf.errors.OpError as error:
        raise Unavailable(f"{ipus} IPUs cannot be attached") from error


def contestant(ipus: int, build: Callable[[], tuple[Program, Sequence[tf.Variable]]]) -> Contestant:
    """Run the program that `build` returns with its weights."""
    configure(ipus)
    strategy = ipu_optim.ipu.ipu_strategy.IPUStrategy()
    with strategy.scope():
        program, weights = build()

    @tf.function(jit_compile=True, autograph=False)
    def compiled() -> None:
        program()

    return Contestant(
        lambda: strategy.run(compiled), lambda: [w.numpy() for w in weights], ipus, lambda: configure(ipus)
    )


def _in_a_session(
    ipus: int, build: Callable[[], tuple[Program, Sequence[tf.Variable]]], feeds: list[Any]
) -> Contestant:
    """Run a program in graph mode, and dequeue its outfeed after each run. `build` fills `feeds`."""
    v1, ipu = tf.compat.v1, ipu_optim.ipu
    configure(ipus)
    with tf.Graph().as_default():
        program, weights = build()
        with ipu.scopes.ipu_scope("/device:IPU:0"):
            compiled = ipu.ipu_compiler.compile(program, [])
        session, (start, outfeed) = v1.Session(), feeds
        losses = outfeed.dequeue()
        session.run([v1.global_variables_initializer(), start])
    return Contestant(
        lambda: (session.run(compiled), session.run(losses)),
        lambda: session.run(weights),
        ipus,
        lambda: configure(ipus),
    )


def pipeline(
    work: workloads.Training,
    arguments: Callable[[Sequence[tf.Variable]], Mapping[str, Any]],
    dtype: str = "float32",
    replicas: int = 1,
    session: bool = False,
) -> Contestant:
    """Train in two stages. `arguments` takes the weights, and returns those of `pipeline()` for the optimizer."""
    ipu, feeds = ipu_optim.ipu, []
    if replicas > 1 and ipu_optim.backend() == "ipu_model":
        raise Unavailable("the IPU Model has no replicas")

    def build() -> tuple[Program, Sequence[tf.Variable]]:
        weights = [tf.Variable(weight.astype(dtype)) for weight in work.weights]
        infeed = ipu.ipu_infeed_queue.IPUInfeedQueue(work.dataset())
        outfeed = ipu.ipu_outfeed_queue.IPUOutfeedQueue(
            ipu.ipu_outfeed_queue.IPUOutfeedMode["ALL" if session else "LAST"]
        )
        feeds.extend([infeed.initializer, outfeed])  # In eager mode, reading the initializer starts the queue.
        stages = workloads.two_stages(weights)
        options = {
            "gradient_accumulation_count": work.count,
            "repeat_count": work.updates,
            **arguments(weights),
        }
        return lambda: ipu.pipelining_ops.pipeline(
            stages, infeed_queue=infeed, outfeed_queue=outfeed, **options
        ), weights

    return _in_a_session(2 * replicas, build, feeds) if session else contestant(2 * replicas, build)


def factory(
    work: workloads.Training, name: str = "adam", options: Mapping[str, Any] | None = None, **placement: Any
) -> Contestant:
    """Train with one of the factories, on the mean of the micro-batches."""
    function = ipu_optim.get(name)(
        learning_rate=workloads.RATE, gradient_accumulation_count=work.count, **options or {}
    )
    return pipeline(work, lambda _: function.pipeline_kwargs, **placement)


def with_small_tensors_apart(work: workloads.Training) -> Contestant:
    """Like `factory`, but the fallback does not join small gradients into one tensor."""
    return with_setting(totals, "_SMALL", 0, lambda: factory(work))
