"""Making the random ops of a function that is being traced follow a seed tensor, in place of a hidden state.

Each op is built as its stateless twin, for which an IPU has a kernel too.
"""

from __future__ import annotations

import collections
import contextlib
import contextvars
import functools
import inspect
import re
import sys
import zlib
from typing import Any, Callable, Hashable, Iterator

import tensorflow as tf
from tensorflow.python.ops import gen_random_ops, gen_stateless_random_ops

from ipu_optim._compat.graphs import enclosing_graphs
from ipu_optim._compat.intercepting import intercept

_TWINS = {
    "random_uniform": "stateless_random_uniform",
    "random_uniform_int": "stateless_random_uniform_int",
    "random_standard_normal": "stateless_random_normal",
    "truncated_normal": "stateless_truncated_normal",
    "multinomial": "stateless_multinomial",
}
_SDK_TWINS = {"ipu_dropout": "ipu_dropout_with_seed", "ipu_dropout_no_ref": "ipu_dropout_with_seed_no_ref"}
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
        # A loop would draw the same numbers in each turn, and a tf.function's trace outlives the seed tensor.
        graph = next(each for each in enclosing_graphs() if type(each).__name__ != "CondBranchFuncGraph")
        if graph is not self._graph:
            return None
        number = self._numbers.setdefault(key or object(), self.count)
        if self._seed is None:
            return None
        return tf.bitwise.bitwise_xor(self._seed, [zlib.crc32(b"%d" % number) % 2**31, 0])


_draws: contextvars.ContextVar[Draws | None] = contextvars.ContextVar("draws", default=None)


@contextlib.contextmanager
def following_seed(seed: tf.Tensor | None, ipu: Any) -> Iterator[Draws]:
    """Derive the block's random numbers from two int32. With None, only count the ops that would take them.

    `ipu` is the IPU API in use. The fallback's dropout is made of TensorFlow's ops, and the SDK's is an op of its own.
    """
    sdk_ops = getattr(getattr(ipu, "rand_ops", None), "gen_poprand_ops", None)
    for name, twin in _TWINS.items():
        _divert(gen_random_ops, name, getattr(gen_stateless_random_ops, twin))
    for name, twin in _SDK_TWINS.items() if sdk_ops else ():
        _divert(sdk_ops, name, getattr(sdk_ops, twin))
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
def _divert(module: Any, name: str, twin: Callable[..., Any]) -> None:
    signature = inspect.signature(getattr(module, name))

    def build(proceed: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        draws = _draws.get()
        seed = draws.next_seed() if draws else None
        if seed is None:
            return proceed(*args, **kwargs)
        arguments = signature.bind(*args, **kwargs).arguments
        arguments.pop("seed2", None)  # An op's own seeds mean nothing in a compiled program.
        return twin(**{**arguments, "seed": seed})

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
