"""This process's place among the workers of a run, whichever engine joins them."""

from __future__ import annotations

import itertools
import socket
import time
from typing import Any, Callable, Iterable, Protocol, Sequence

import numpy as np
import tensorflow as tf

from ipu_optim import _compat, schema
from ipu_optim.backend import backend
from ipu_optim.errors import BackendError, ConfigError, WorkerError
from ipu_optim.replicas import collectives, environment, horovod

_TIMEOUT = 300.0
_ABORT_SECONDS = 1.0
_NOT_ON_AN_IPU = (
    "A program on an IPU cannot run the host's collectives. Start it with poprun and PopDist instead: "
    "its replicas then span all processes, and a factory averages over them with no call to connect()."
)
_connected: Workers | None = None


class Engine(Protocol):
    index: int
    count: int

    @property
    def failures(self) -> tuple[type[Exception], ...]:
        """What an op raises when a worker is lost."""

    def sum(self, tensor: tf.Tensor, key: int) -> tf.Tensor:
        """Add up the tensor that each worker gives under this key."""

    def session(self, graph: tf.Graph | None) -> Any: ...


class _Alone:
    index, count, failures = 0, 1, ()

    def sum(self, tensor: tf.Tensor, key: int) -> tf.Tensor:
        return tensor

    def session(self, graph: tf.Graph | None) -> Any:
        return tf.compat.v1.Session(graph=graph)


class Workers:
    """The processes that train together. Get it from `connect()`.

    All workers must build the same programs, and call `broadcast` and `mean` at the same points. Inside
    `with workers:`, a lost worker raises a `WorkerError` in place of the engine's own error.
    """

    def __init__(self, engine: Engine, timeout: float) -> None:
        self._engine, self._timeout = engine, timeout
        self._keys = itertools.count()
        self._host_keys: dict[tuple[int, str], int] = {}

    @property
    def index(self) -> int:
        return self._engine.index

    @property
    def count(self) -> int:
        return self._engine.count

    @property
    def is_chief(self) -> bool:
        """Whether this is the one worker that should write checkpoints and logs."""
        return self.index == 0

    def shard(self, dataset: tf.data.Dataset) -> tf.data.Dataset:
        """Return this worker's elements: element k goes to worker k mod `count`.

        All must see one order, so a shuffle without a seed is refused. An incomplete last round is dropped, so
        that all run out together.
        """
        if self.count == 1:
            return dataset
        if _compat.has_unseeded_order(dataset):
            raise ValueError(
                "The dataset is shuffled without a seed, so the workers would repeat some examples and miss others. "
                "Give shuffle() and list_files() the same seed in all workers, or shuffle after shard()."
            )
        rounds = dataset.enumerate().window(self.count, drop_remainder=True)
        own = rounds.flat_map(lambda *parts: tf.data.Dataset.zip(parts).skip(self.index).take(1))
        return own.map(lambda _, element: element)

    def broadcast(self, variables: Iterable[Any], session: tf.compat.v1.Session | None = None) -> None:
        """Give these variables the chief's values. Graph mode needs a session, or a default one."""
        variables = list(variables)
        if self.count == 1 or not variables:
            return
        values = [np.asarray(value) for value in _compat.read_values(variables, session)]
        data = b"".join(value.tobytes() for value in values)
        if self.mean(len(data)) != len(data):
            raise ValueError("The workers give broadcast() variables of different sizes. Build one model on all.")
        # As integers, and added to zeros, values of any type arrive bit for bit.
        words = np.frombuffer(data + bytes(-len(data) % 8), np.int64)
        data = self._sum_on_host(words if self.is_chief else np.zeros_like(words)).tobytes()
        starts = itertools.accumulate([0, *(value.nbytes for value in values)])
        values = [np.frombuffer(data, x.dtype, x.size, start).reshape(x.shape) for x, start in zip(values, starts)]
        _compat.load_values(variables, values, session)

    def mean(self, values: Any) -> Any:
        """Return the workers' mean of a number or an array, such as a validation score, in float64."""
        array = np.asarray(values, np.float64)
        return (self._sum_on_host(array.ravel()).reshape(array.shape) / self.count)[()]

    def session(self, graph: tf.Graph | None = None) -> tf.compat.v1.Session:
        """Return a session that reaches the other workers, for programs in graph mode."""
        return self._engine.session(graph)

    def __enter__(self) -> Workers:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, self._engine.failures):
            # TensorFlow 2.6 still reads a timed-out op's memory as it aborts, and crashes if a new op has taken that.
            time.sleep(_ABORT_SECONDS)
            raise WorkerError(
                f"Worker {self.index} of {self.count} lost touch with the others: one has died, or has not answered "
                f"for {self._timeout:g} s. Restart them all, with a longer timeout if it was only slow."
            ) from error

    def _sum_on_host(self, array: np.ndarray) -> np.ndarray:
        if self.count == 1:
            return array
        kind = array.size, array.dtype.name  # A key serves one shape, and TensorFlow never forgets it.
        if kind not in self._host_keys:
            self._host_keys[kind] = next(self._keys)
        with self, _compat.eager_mode():
            return self._engine.sum(tf.constant(array), self._host_keys[kind]).numpy()


def connect(timeout: float = _TIMEOUT) -> Workers:
    """Join the other workers of this run. From then on every factory averages over all of them.

    The engine follows from how the process was started: TensorFlow's collectives with `TF_CONFIG`, Horovod under
    `horovodrun`, and otherwise none, as a single worker. Call this before TensorFlow runs anything. With
    `IPU_OPTIM_TRAIN_ALONE=1` in its environment, a process is a single worker however it was started.

    Args:
        timeout: How many seconds to wait for the others, at the start and at each update.
    """
    timeout = schema.convert("timeout", timeout, schema.Positive)
    if _connected:
        if timeout != _connected._timeout:
            schema.refuse("timeout", timeout, f"this process has joined with {_connected._timeout:g}. Connect once.")
        return _connected
    if environment.is_set(environment.ALONE):
        return Workers(_Alone(), timeout)
    cluster = environment.described_cluster()
    by_config = cluster if cluster and sum(map(len, cluster.jobs.values())) > 1 else None
    by_horovod = environment.launcher_size() or horovod.is_running()
    if not (by_config or by_horovod):
        return Workers(_Alone(), timeout)
    if backend() != "cpu":
        raise BackendError(f"{_NOT_ON_AN_IPU} {environment.HOW_TO_TRAIN_ALONE}")
    if by_config and by_horovod:
        raise BackendError("This process has TF_CONFIG, and was also started by Horovod. Use one of the two.")
    return _join(collectives.Collectives(by_config, timeout) if by_config else horovod.Horovod(timeout), timeout)


def connect_locally(index: int, count: int, peers: Sequence[socket.socket], timeout: float) -> Workers:
    """Join the workers that `ipu-optim train --workers` has started. `connect()` then returns them."""
    timeout, others = schema.convert("timeout", timeout, schema.Positive), environment.several_workers()
    if others:
        raise ConfigError(
            f"--workers starts a run of its own, but {others}. Drop --workers to join those. For a separate run, set "
            f"{environment.ALONE}=1."
        )
    if backend() != "cpu":
        raise BackendError(_NOT_ON_AN_IPU)
    from ipu_optim.replicas.sockets import SocketPairs  # Beside an SDK, the fallback is never loaded.

    return _join(SocketPairs(index, count, peers, timeout), timeout)


def _join(engine: Engine, timeout: float) -> Workers:
    global _connected
    workers = Workers(engine, timeout)
    workers.mean(0)  # Wait until all have started.
    _connected = workers
    return workers


def summing(workers: Workers) -> Callable[[tf.Tensor], tf.Tensor]:
    """Return a function that adds a sum over the workers to the program that is being built."""
    return lambda tensor: workers._engine.sum(tensor, next(workers._keys))


def connected() -> Workers | None:
    """Return the workers that `connect()`, or the program's own `hvd.init()`, has joined."""
    if _connected is None and horovod.is_running() and backend() == "cpu":
        connect()
    return _connected
