"""Sums over the processes of one machine, through connected socket pairs that they inherit. Nothing listens.

Each worker sends its array to the chief, which adds them in the workers' order and sends the total back. So all get
the same bits, in every run.
"""

from __future__ import annotations

import socket
import struct
import threading
import time
from typing import Any, Sequence

import numpy as np
import tensorflow as tf

from ipu_optim.cpu import hooks

_HEADER = struct.Struct("qq4s")
"""What precedes a worker's array: the key of the sum, the number of elements and their type."""
_LONGEST_WAIT = 2e6
"""A socket's timeout, in milliseconds, must fit in 32 bits."""


class SocketPairs:
    """The chief's `peers` lead to all other workers, in their order. Any other worker has one, to the chief.

    All workers must run their sums in the same order.
    """

    def __init__(self, index: int, count: int, peers: Sequence[socket.socket], timeout: float) -> None:
        self.index, self.count = index, count
        self.failures: tuple[type[Exception], ...] = ()
        """Empty until a worker is lost: an op reports any Python error, a dataset's too, as `UnknownError`."""
        self._peers, self._timeout = peers, min(timeout, _LONGEST_WAIT)
        self._lock = threading.Lock()

    def sum(self, tensor: tf.Tensor, key: int) -> tf.Tensor:
        if tf.executing_eagerly():  # An op would turn Ctrl-C into an error of its own.
            return tf.constant(self._sum(tensor.numpy(), key))
        total = tf.numpy_function(lambda array: self._sum(array, key), [tensor], tensor.dtype, name=hooks.PROCESS_SUM)
        total.set_shape(tensor.shape)
        return total

    def session(self, graph: tf.Graph | None) -> Any:
        return tf.compat.v1.Session(graph=graph)

    def _sum(self, array: np.ndarray, key: int) -> np.ndarray:
        header = _HEADER.pack(key, array.size, array.dtype.str.encode())
        exchange = self._add_for_all if self.index == 0 else self._ask_chief
        with self._lock:
            try:
                return exchange(header, array.ravel(), time.monotonic() + self._timeout).reshape(array.shape)
            except BaseException as error:
                if isinstance(error, OSError):
                    self.failures = (OSError, tf.errors.OpError)
                for peer in self._peers:  # A message may be cut short. This also tells the others at once.
                    peer.close()
                raise

    def _add_for_all(self, header: bytes, own: np.ndarray, deadline: float) -> np.ndarray:
        total = own.astype(np.float32 if own.dtype == np.float16 else own.dtype)
        with np.errstate(over="ignore", invalid="ignore"):  # The step looks for overflow itself.
            for index, peer in enumerate(self._peers, start=1):
                if _receive(peer, len(header), deadline) != header:
                    raise ValueError(f"Worker {index} sums other values than worker 0. Build the same model on all.")
                total += np.frombuffer(_receive(peer, own.nbytes, deadline), own.dtype)
            total = total.astype(own.dtype, copy=False)
        for peer in self._peers:
            _limited(peer, deadline).sendall(total.data)
        return total

    def _ask_chief(self, header: bytes, own: np.ndarray, deadline: float) -> np.ndarray:
        (chief,) = self._peers
        _limited(chief, deadline).sendall(header)
        _limited(chief, deadline).sendall(own.data)
        return np.frombuffer(_receive(chief, own.nbytes, deadline), own.dtype)


def _receive(peer: socket.socket, size: int, deadline: float) -> bytearray:
    """Read exactly `size` bytes. `multiprocessing.connection` would wait for ever on a peer that freezes midway."""
    data = bytearray(size)
    missing = memoryview(data)
    while missing:
        received = _limited(peer, deadline).recv_into(missing)
        if not received:
            raise ConnectionError("The other worker has closed its socket.")
        missing = missing[received:]
    return data


def _limited(peer: socket.socket, deadline: float) -> socket.socket:
    peer.settimeout(max(deadline - time.monotonic(), 0))
    return peer
