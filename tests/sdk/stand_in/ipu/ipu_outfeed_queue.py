import enum

import numpy as np
import tensorflow as tf

from ._ops import emit


class IPUOutfeedMode(enum.Enum):
    ALL = "all"
    LAST = "get_last"


class IPUOutfeedQueue:
    def __init__(self, outfeed_mode=None, device_ordinal=None, buffer_depth=3, optimise_latency=False):
        self._last_only = outfeed_mode is IPUOutfeedMode.LAST
        self._structure, self._entries = None, []

    def enqueue(self, tensors):
        self._structure = tf.nest.map_structure(tf.convert_to_tensor, tensors)
        return emit("PopDatastreamOutfeedEnqueue", tf.nest.flatten(self._structure), payload=self)

    def dequeue(self, wait_for_completion=False):
        if self._structure is None:
            raise ValueError("Trying to dequeue an outfeed which has not been enqueued.")
        dtypes = [tensor.dtype for tensor in tf.nest.flatten(self._structure)]

        def take():
            entries, self._entries = self._entries, []
            columns = [np.array([entry[i] for entry in entries], t.as_numpy_dtype) for i, t in enumerate(dtypes)]
            return [column[-1] for column in columns] if self._last_only else columns

        return tf.nest.pack_sequence_as(self._structure, tf.nest.flatten(tf.numpy_function(take, [], dtypes)))

    @property
    def deleter(self):
        return tf.no_op()
