"""Variables are mirrored, with one copy, and the strategy counts the replicas of all processes.

The device plays the other processes' replicas too, from the same infeed.
"""

from tensorflow.python.distribute import mirrored_strategy

from ..ipu_strategy import _DEVICE, _DeviceReductions, _Strategy

instances, total_replicas = 2, 4
"""What poprun would have been told."""


class _Extended(_DeviceReductions, mirrored_strategy.MirroredExtended):
    @property
    def _num_replicas_in_sync(self):
        return total_replicas

    def _make_collective_ops(self, devices):
        """TensorFlow 2.6 would start a thread pool here, which complains at exit."""


class PopDistStrategy(_Strategy):
    _collective_key_base = 0

    def __init__(self):
        super().__init__(_Extended(self, devices=[_DEVICE]))

    def update_ipu_config(self, config):
        config._process_count = instances
