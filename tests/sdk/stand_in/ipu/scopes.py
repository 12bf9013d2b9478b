import tensorflow as tf


def ipu_scope(device):
    return tf.compat.v1.variable_scope("", use_resource=True)
