import tensorflow as tf

from ._device import launch
from ._functions import trace, xla_context


def compile(computation, inputs=None):
    with xla_context():
        graph, arguments = trace("cluster", computation, inputs or [], capture_tensors=True)
    outputs, done = launch(graph, arguments)
    with tf.control_dependencies([done]):
        return [tf.identity(output) for output in outputs] or done
