"""The engine of `ipu-optim train --workers`, with threads for the workers."""

import contextlib
import os
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_array_equal

from ipu_optim import WorkerError, sgd
from ipu_optim.replicas import sockets, workers
from ipu_optim.replicas.sockets import SocketPairs
from ipu_optim.replicas.workers import Workers
from tests.distributed.cluster import listening_sockets
from tests.harness import train

LARGE = 2**20
"""More elements than a socket's buffer holds."""


@pytest.fixture
def star(monkeypatch):
    """Return the sockets of each of so many workers, as the launcher hands them out."""
    monkeypatch.setattr(workers, "_ABORT_SECONDS", 0)
    with contextlib.ExitStack() as stack:

        def make(count):
            pairs = [list(map(stack.enter_context, socket.socketpair())) for _ in range(count - 1)]
            return [[chiefs for chiefs, _ in pairs], *([others] for _, others in pairs)]

        yield make


def joined(ends, timeout=60):
    return [Workers(SocketPairs(index, len(ends), peers, timeout), timeout) for index, peers in enumerate(ends)]


def in_threads(function, group):
    """Return what each call returns or raises."""
    with ThreadPoolExecutor(len(group)) as pool:
        futures = [pool.submit(function, worker) for worker in group]
    return [future.exception() or future.result() for future in futures]


@pytest.mark.representatives(6)
@pytest.mark.parametrize("count", [2, 4])
@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64, np.int64])
@pytest.mark.parametrize("shape", [(), (0,), (2, 3), (LARGE,)], ids=str)
def test_all_get_the_sum(star, count, dtype, shape):
    arrays = np.random.RandomState(0).randint(-500, 500, (count, *shape)).astype(dtype)
    totals = in_threads(lambda w: workers.summing(w)(tf.constant(arrays[w.index])).numpy(), joined(star(count)))
    for total in totals:
        assert (total.dtype, total.shape) == (dtype, shape)
        assert_array_equal(total, arrays.sum(0))


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_float16_is_rounded_once_and_overflow_is_passed_on(star):
    arrays = np.float16([[2048, 60000, np.inf], [1, 60000, -np.inf], [1, 0, 0]])
    for total in in_threads(lambda w: workers.summing(w)(tf.constant(arrays[w.index])), joined(star(3))):
        assert_array_equal(total, [2050, np.inf, np.nan])


def test_broadcast_and_mean(star):
    variables = [tf.Variable([index + 0.5, -0.0]) for index in range(3)]
    means = in_threads(lambda w: (w.broadcast([variables[w.index]]), w.mean(w.index))[1], joined(star(3), 1e30))
    assert means == [1, 1, 1]
    assert {variable.numpy().tobytes() for variable in variables} == {np.float32([0.5, -0.0]).tobytes()}


@pytest.mark.parametrize("victim", [0, 1, 2])
def test_a_dead_worker_ends_the_others_at_once(star, victim):
    ends, started = star(3), time.monotonic()
    for peer in ends[victim]:
        peer.close()
    errors = in_threads(lambda w: w.mean(1), [w for w in joined(ends, 60) if w.index != victim])
    assert [type(error) for error in errors] == [WorkerError] * 2
    assert time.monotonic() - started < 30


@pytest.mark.parametrize("victim", [0, 2])
@pytest.mark.parametrize("size", [1, LARGE])
def test_a_frozen_worker_ends_the_others_after_the_timeout(star, victim, size):
    started = time.monotonic()
    errors = in_threads(lambda w: w.mean(np.ones(size)), [w for w in joined(star(3), 0.2) if w.index != victim])
    assert ["has not answered for 0.2 s" in str(error) for error in errors] == [True, True]
    assert time.monotonic() - started >= 0.19


def test_a_worker_that_freezes_within_a_message(star):
    ends = star(2)
    ends[1][0].sendall(sockets._HEADER.pack(0, 2, np.dtype("f8").str.encode()) + bytes(8))
    with pytest.raises(WorkerError):
        joined(ends, 0.1)[0].mean([1, 2])


def test_workers_that_sum_different_things_are_refused(star):
    chiefs, others = in_threads(lambda w: w.mean(np.ones(1 + w.index)), joined(star(2)))
    assert "Worker 1 sums other values than worker 0" in str(chiefs)
    assert isinstance(others, WorkerError)


def test_only_a_lost_worker_is_reported_as_one(star):
    def read():
        raise OSError("The data is gone.")

    ends = star(2)
    chief = joined(ends)[0]
    with pytest.raises(tf.errors.UnknownError, match="The data is gone"), chief:
        tf.function(lambda: tf.numpy_function(read, [], tf.float32))()
    ends[1][0].close()
    with pytest.raises(WorkerError, match="Worker 0 of 2 lost touch"), chief:
        tf.function(lambda: workers.summing(chief)(tf.ones(2)))()


@pytest.fixture
def beside_a_twin(star, monkeypatch):
    """Make this process the second of two workers. The chief, a thread, adds `own(message)` to each message."""

    @contextlib.contextmanager
    def connected(own):
        ends, messages = star(2), []

        def serve(stream):
            while header := stream.read(sockets._HEADER.size):
                _, size, name = sockets._HEADER.unpack(header)
                dtype = np.dtype(name.rstrip(b"\0").decode())
                messages.append(np.frombuffer(stream.read(size * dtype.itemsize), dtype))
                ends[0][0].sendall((messages[-1] + own(messages[-1])).astype(dtype).tobytes())

        monkeypatch.setattr(workers, "_connected", joined(ends)[1])
        with ends[0][0].makefile("rb") as stream, ThreadPoolExecutor() as pool, ends[1][0]:
            pool.submit(serve, stream)
            yield messages

    return connected


@pytest.mark.representatives(1)
@pytest.mark.parametrize("replicas", [1, 2])
def test_a_pipeline_makes_one_exchange_for_each_update(beside_a_twin, mode, replicas):
    gradients = np.float32([1, 2, 3, 10, -1, 0, 2, 1])[: 4 * replicas]
    function = sgd(1, gradient_accumulation_count=2, replicas=2 * replicas)
    with beside_a_twin(lambda message: np.append(7, message[1:])) as messages:  # The chief's gradient is 7.
        result = train(function, [gradients], mode, replicas=replicas, reduction_method="mean")
    assert len(messages) == 2
    assert result.w == -((gradients.reshape(2, -1).mean(1) + 7) / 2).sum()


@pytest.mark.representatives(1)
@pytest.mark.parametrize("arithmetic", ["cpu", "ipu"])
def test_float16_gradients_on_several_replicas(beside_a_twin, arithmetic, monkeypatch):
    monkeypatch.setenv("IPU_OPTIM_ARITHMETIC", arithmetic)
    with beside_a_twin(lambda message: message) as messages:
        result = train(sgd(1, gradient_dtype="float16"), [[2, 4]], "function", replicas=2, dtype=tf.float16)
    assert (result.w, len(messages)) == (-3, 2)


def test_workers_with_different_numbers_of_replicas_are_refused(beside_a_twin):
    refused = pytest.raises(tf.errors.InternalError, match="different numbers of replicas")
    with beside_a_twin(lambda message: np.append(message[:-1], 2)), refused:
        train(sgd(1), [[1]], "function")


def test_a_listener_would_be_seen_and_a_pair_is_none(star):
    before = listening_sockets(os.getpid())
    star(2)
    with socket.create_server(("127.0.0.1", 0)):
        assert len(listening_sockets(os.getpid())) == len(before) + 1
