import tensorflow as tf
from tensorflow.core.framework import attr_value_pb2


def ipu_scope(device):
    return tf.compat.v1.variable_scope("", use_resource=True)


def stochastic_rounding(override):
    value = attr_value_pb2.AttrValue(b=override)
    return tf.compat.v1.get_default_graph()._attr_scope({"_stochastic_rounding": value})
