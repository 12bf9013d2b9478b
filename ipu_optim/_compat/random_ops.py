"""Making the random ops of a function that is being traced follow a seed tensor, in place of a hidden state.

Each op is built as its stateless twin, for which an IPU has a kernel too.
"""

from __future__ import annotations

import collections
import contextlib
import contextvars
import functools
import itertools
import re
import sys
import zlib
from typing import Any, Callable, Hashable, Iterator

import tensorflow as tf
from tensorflow.python.ops import gen_random_ops, gen_stateless_random_ops

from ipu_optim._compat.graphs import enclosing_graphs, is_loop_body
from ipu_optim._compat.intercepting import intercept

_TWINS = {
    "random_uniform": ("stateless_random_uniform", "shape", "dtype"),
    "random_uniform_int": ("stateless_random_uniform_int", "shape", "minval", "maxval"),
    "random_standard_normal": ("stateless_random_normal", "shape", "dtype"),
    "truncated_normal": ("stateless_truncated_normal", "shape", "dtype"),
    "multinomial": ("stateless_multinomial", "logits", "num_samples"),
}
"""For each op's builder, that of its twin, and the names of the arguments that it is given by position."""
_SDK_TWINS = {
    "ipu_dropout": ("ipu_dropout_with_seed", "input"),
    "ipu_dropout_no_ref": ("ipu_dropout_with_seed_no_ref", "input"),
}
_MULTIPLIER = 1_000_003
"""Odd, so that multiplying an int32 by it loses nothing."""
_STATEFUL = re.compile(
    r"Random(Uniform(Int)?|StandardNormal|Shuffle|Gamma|Poisson(V2)?)|(Parameterized)?TruncatedNormal|Multinomial"
    r"|\w+CandidateSampler|IpuDropout(NoRef)?"
)


class Draws:
    """The random ops of one trace, each of which gets a seed of its own."""

    def __init__(self, seed: tf.Tensor | None) -> None:
        self._seed, self._graph = seed, tf.compat.v1.get_default_graph()
        self._numbers: dict[Hashable, int] = {}
        self.calls_by_generator: collections.Counter[int] = collections.Counter()

    @property
    def count(self) -> int:
        return len(self._numbers)

    def next_seed(self, key: Hashable = None) -> tf.Tensor | None:
        """Return the seed for the op that is about to be built, or None to leave it alone. Equal keys share one."""
        inner = list(itertools.takewhile(lambda graph: graph is not self._graph, enclosing_graphs()))
        if not all(is_loop_body(graph) or type(graph).__name__ == "CondBranchFuncGraph" for graph in inner):
            return None  # The trace of a tf.function outlives the seed tensor.
        number = self._numbers.setdefault(key or object(), self.count)
        if self._seed is None:
            return None
        seed = tf.bitwise.bitwise_xor(self._seed, [zlib.crc32(b"%d" % number) % 2**31, 0])
        for body in filter(is_loop_body, inner):
            turn = body.get_operations()[0].outputs[0]  # TensorFlow's own counter is a body's first argument.
            seed = seed * [_MULTIPLIER, 1] + tf.cast(turn, tf.int32) * [1, 0]
        return seed


_draws: contextvars.ContextVar[Draws | None] = contextvars.ContextVar("draws", default=None)


@contextlib.contextmanager
def following_seed(seed: tf.Tensor | None, ipu: Any) -> Iterator[Draws]:
    """Derive the block's random numbers from two int32. With None, only count the ops that would take them.

    `ipu` is the IPU API in use. The fallback's dropout is made of TensorFlow's ops, and the SDK's is an op of its own.
    """
    sdk_ops = getattr(getattr(ipu, "rand_ops", None), "gen_poprand_ops", None)
    for name, twin in _TWINS.items():
        _divert(gen_random_ops, name, gen_stateless_random_ops, *twin)
    for name, twin in _SDK_TWINS.items() if sdk_ops else ():
        _divert(sdk_ops, name, sdk_ops, *twin)
    if "keras.src.random.seed_generator" in sys.modules:
        _divert_keras_3(sys.modules["keras.src.random.seed_generator"].SeedGenerator)
    draws = Draws(seed)
    token = _draws.set(draws)
    try:
        yield draws
    finally:
        _draws.reset(token)


def stateful_random_ops(graph: tf.Graph) -> list[str]:
    """Return the types of those ops in a graph, and in its loops and functions, that draw from a hidden state."""
    definition = graph.as_graph_def()
    nodes = [*definition.node, *(node for function in definition.library.function for node in function.node_def)]
    return sorted({node.op for node in nodes if _STATEFUL.fullmatch(node.op)})


@functools.lru_cache(maxsize=None)
def _divert(module: Any, name: str, twin_module: Any, twin: str, *positional: str) -> None:
    def build(proceed: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        draws = _draws.get()
        seed = draws.next_seed() if draws else None
        if seed is None:
            return proceed(*args, **kwargs)
        arguments = {**dict(zip(positional, args)), **kwargs, "seed": seed}
        arguments.pop("seed2", None)  # An op's own seeds mean nothing in a compiled program.
        return getattr(twin_module, twin)(**arguments)

    intercept(module, name, build)


@functools.lru_cache(maxsize=None)
def _divert_keras_3(seed_generator: type) -> None:
    """Keras 3 counts in a variable, which is equal on all replicas, and which a pipeline's stage may not assign."""

    def next_seed(proceed: Callable[..., Any], generator: Any, *args: Any, **kwargs: Any) -> Any:
        draws, seed = _draws.get(), None
        if draws:
            draws.calls_by_generator[id(generator)] += 1
            stated = generator._initial_seed  # Generators with the same one keep in step, as Keras promises.
            seed = draws.next_seed(None if stated is None else (stated, draws.calls_by_generator[id(generator)]))
        return proceed(generator, *args, **kwargs) if seed is None else seed

    intercept(seed_generator, "next", next_seed)
