import tensorflow as tf

from ._ops import elementwise


def cross_replica_sum(x, replica_group_size=None, name=None):
    return elementwise("IpuCrossReplicaSum", x)


def cross_replica_mean(x, replica_group_size=None, name=None):
    return elementwise("IpuCrossReplicaMean", x)


def assume_equal_across_replicas(tensors, inplace=False):
    return tf.nest.map_structure(lambda x: elementwise("IpuAssumeEqualAcrossReplicas", x), tensors)
