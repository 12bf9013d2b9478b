"""PopDist with one instance, and the other modules that come with Poplar."""

import textwrap

import numpy as np
import pytest
import tensorflow as tf

import ipu_optim
from ipu_optim import ipu
from ipu_optim.cpu._poplar import popdist
from tests.cpu.programs import refused
from tests.shared import python


@pytest.fixture(autouse=True)
def forgotten_layout(monkeypatch):
    monkeypatch.setattr(popdist._layout, "current", popdist._layout.Layout())


@pytest.mark.processes
def test_the_stand_ins_never_hide_a_real_module(tmp_path):
    script = """
        import ipu_optim, sys
        ipu_optim.install()
        import libpvti, popdist.tensorflow
        from tensorflow.python.ipu.distributed.popdist_strategy import PopDistStrategy
        print(libpvti.REAL, popdist.isPopdistEnvSet(), popdist.getNumInstances(), popdist.getInstanceIndex())
    """
    (tmp_path / "libpvti.py").write_text("REAL = 'real'")
    assert python("-c", textwrap.dedent(script), cwd=tmp_path).stdout.strip() == "real False 1 0"


def test_tracepoints_let_results_and_errors_through():
    from ipu_optim.cpu._poplar import libpvti

    channel = libpvti.createTraceChannel("steps")
    assert libpvti.instrument_fn(channel)(abs)(-1) == 1
    with pytest.raises(KeyError), libpvti.Tracepoint(channel, "step"):
        raise KeyError


@pytest.mark.parametrize(("selected", "each", "ipus", "replicas"), [([], None, 1, 1), ([], 4, 4, 1), (8, 2, 8, 4)])
def test_the_config_decides_the_replicas(selected, each, ipus, replicas):
    config = ipu.config.IPUConfig()
    config.auto_select_ipus = selected
    popdist.tensorflow.set_ipu_config(config, each)
    assert config.auto_select_ipus == ipus
    assert popdist.getNumTotalReplicas() == popdist.getNumLocalReplicas() == replicas
    assert popdist.getNumIpusPerReplica() == ipus // replicas


def step_on_two_replicas(apply, *, told=True):
    """Return a weight that started at 0, after a step on the gradients 1 and 2."""
    config = ipu.config.IPUConfig()
    config.auto_select_ipus = 2
    if told:
        popdist.tensorflow.set_ipu_config(config)
    config.configure_ipu_system()
    strategy = ipu.distributed.popdist_strategy.PopDistStrategy()
    with strategy.scope():
        weight = tf.Variable(0.0)
        strategy.run(tf.function(lambda: apply(weight, 1 + tf.cast(ipu.replication_ops.replication_index(), "float"))))
    return weight.numpy()


def averaged_as_keras_does(weight, gradient):
    context = tf.distribute.get_replica_context()
    weight.assign_sub(context.all_reduce("SUM", gradient / context.num_replicas_in_sync))


def test_the_strategy_has_all_replicas_in_sync():
    assert step_on_two_replicas(averaged_as_keras_does) == -1.5


def test_a_factory_still_takes_the_mean():
    optimizer = ipu_optim.sgd(1.0).keras_optimizer()

    def apply(weight, gradient):  # Keras has divided the loss.
        optimizer.apply_gradients([(gradient / 2, weight)])

    assert step_on_two_replicas(apply) == -1.5


def test_replicas_that_popdist_does_not_count_are_refused():
    with refused(tf.errors.InvalidArgumentError, "PopDist counts 1 replica(s)"):
        step_on_two_replicas(averaged_as_keras_does, told=False)


def test_collectives_of_one_instance():
    np.testing.assert_array_equal(ipu.distributed.allgather([1, 2]), [[1, 2]])
    assert ipu.distributed.allreduce(3.0, tf.distribute.ReduceOp.MEAN) == ipu.distributed.broadcast(3.0) == 3
    with refused(ValueError, "has one instance"):
        ipu.distributed.broadcast(3.0, root_rank=1)
