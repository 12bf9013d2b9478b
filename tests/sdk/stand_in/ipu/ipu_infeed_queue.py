import tensorflow as tf

from ._ops import emit


class IPUInfeedQueue:
    def __init__(self, dataset, device_ordinal=None, prefetch_depth=None, optimise_latency=False):
        if not all(spec.shape.is_fully_defined() for spec in tf.nest.flatten(dataset.element_spec)):
            raise ValueError("The dataset's output shape is not fully defined. Batch with drop_remainder=True.")
        self._dataset, self._elements, self._asked = dataset, None, False

    @property
    def initializer(self):
        if tf.executing_eagerly():
            self._elements = iter(self._dataset)
            return None
        if self._asked:
            raise ValueError("The IPUInfeedQueue `initializer` function can only be accessed once.")
        self._asked = True

        def start(serialized):
            variant = tf.raw_ops.DatasetFromGraph(graph_def=serialized)
            self._elements = iter(tf.data.experimental.from_variant(variant, self._dataset.element_spec))
            return True

        return tf.numpy_function(start, [self._dataset._as_serialized_graph()], tf.bool).op

    @property
    def deleter(self):
        return tf.no_op()

    def _dequeue(self):
        specs = self._dataset.element_spec
        op = emit("PopDatastreamInfeedDequeue", [], tf.nest.flatten(specs), self)
        return tf.nest.pack_sequence_as(specs, op.outputs)

    def _next(self):
        element = next(self._elements or iter(()), None)
        if element is None:
            raise SystemError("The infeed is not initialized or has run dry, and the SDK would abort the process.")
        return tf.nest.flatten(element)
