"""The optimizers that shared tests run over: every built-in, and three kinds that a user might register."""

import pytest
import tensorflow as tf

import ipu_optim

v1 = tf.compat.v1


def ftrl(learning_rate, l1: float = 0.0):
    return v1.train.FtrlOptimizer(learning_rate, l1_regularization_strength=l1)


def stock_adam(learning_rate):
    return v1.train.AdamOptimizer(learning_rate)


class OwnMomentum(v1.train.Optimizer):
    """In the manner of BERT's optimizer: all in `apply_gradients`, with variables that are not slots."""

    def __init__(self, learning_rate):
        super().__init__(False, "own")
        self.learning_rate = learning_rate

    def apply_gradients(self, grads_and_vars, global_step=None, name=None):
        for gradient, weight in grads_and_vars:
            name = weight.name.split(":")[0] + "/velocity"
            velocity = v1.get_variable(name, weight.shape, initializer=v1.zeros_initializer(), trainable=False)
            weight.assign_sub(self.learning_rate * velocity.assign(0.5 * velocity + gradient))


def own_momentum(learning_rate):
    return OwnMomentum(learning_rate)


USERS = {builder.__name__: builder for builder in (ftrl, stock_adam, own_momentum)}
BUILT_IN = ipu_optim.available()


@pytest.fixture(params=[*BUILT_IN, *USERS])
def factory(request, scratch_registry):
    name = request.param
    return ipu_optim.register(name)(USERS[name]) if name in USERS else ipu_optim.get(name)
