"""What needs no second process: packing, a single worker, and the combinations that are refused."""

import contextlib
import json
import socket

import numpy as np
import pytest
import tensorflow as tf

import ipu_optim
from ipu_optim import ConfigError, ipu, sgd
from ipu_optim.replicas import processes
from ipu_optim.replicas.sockets import SocketPairs
from ipu_optim.replicas.workers import Workers
from tests.harness import train

v1 = tf.compat.v1
TWO = {"worker": ["127.0.0.1:2222", "127.0.0.1:2223"]}


def set_cluster(monkeypatch, jobs, job="worker", index=0):
    monkeypatch.setenv("TF_CONFIG", json.dumps({"cluster": jobs, "task": {"type": job, "index": index}}))


def test_small_tensors_are_packed_and_large_ones_are_not(monkeypatch):
    monkeypatch.setattr(processes, "_BUCKET", 10)
    shapes, sent = [(2, 2), (3, 4), (), (0, 3), (5,), (3,)], []
    values = [np.float32(np.random.RandomState(0).rand(*shape)) for shape in shapes]

    def total(message):
        sent.append(len(message))
        return 6 * message

    means = processes.packed_mean([tf.constant(value) for value in values], total, 2)
    assert sent == [12, 10, 3]
    for mean, value in zip(means, values):
        assert mean.shape == value.shape
        np.testing.assert_allclose(mean, 3 * value, rtol=1e-6)


def test_with_no_cluster_there_is_one_worker(mode):
    with ipu_optim.connect() as workers:
        assert (workers.index, workers.count, workers.is_chief, workers.mean(3)) == (0, 1, True, 3)
        assert list(workers.shard(tf.data.Dataset.range(3)).as_numpy_iterator()) == [0, 1, 2]
        assert train(sgd(1, replicas=1), [[2]], mode).w == -2


@pytest.mark.parametrize("api", [tf.data, v1.data], ids=["v2", "v1"])
def test_workers_cannot_shard_an_order_that_they_do_not_share(api, mode):
    workers = Workers(SocketPairs(0, 2, [], 1), 1)
    tf.random.set_seed(None)
    with tf.Graph().as_default() if mode == "graph" else contextlib.nullcontext():
        numbers = api.Dataset.range(8)
        for dataset in numbers.shuffle(8), numbers.shuffle(8).repeat().batch(2), api.Dataset.list_files(__file__):
            with pytest.raises(ValueError, match="shuffled without a seed"):
                workers.shard(dataset)
        workers.shard(numbers.shuffle(8, seed=0).batch(2))


@pytest.mark.parametrize(
    ("jobs", "job", "index", "message"),
    [
        ({**TWO, "ps": ["127.0.0.1:2224"]}, "worker", 0, "no use for parameter servers"),
        ({**TWO, "master": ["127.0.0.1:2224"]}, "worker", 0, "'master'.*left out of the mean"),
        (TWO, "worker", 2, "no task 2 of type 'worker'"),
        (TWO, "evaluator", 0, "only a chief or a worker"),
        ({"worker": "127.0.0.1:2222"}, "worker", 0, "not a list of host:port"),
    ],
)
def test_bad_clusters(jobs, job, index, message, monkeypatch):
    set_cluster(monkeypatch, jobs, job, index)
    with pytest.raises(ConfigError, match=message):
        ipu_optim.connect()


@pytest.mark.parametrize("text", ["{'cluster': 1}", "[1]", json.dumps({"cluster": TWO})])
def test_a_malformed_tf_config(text, monkeypatch):
    monkeypatch.setenv("TF_CONFIG", text)
    with pytest.raises(ConfigError, match=r"TF_CONFIG.*Write it as"):
        ipu_optim.connect()


def test_connecting_too_late(monkeypatch):
    tf.constant(1) + 1
    set_cluster(monkeypatch, TWO)
    monkeypatch.setattr(socket, "if_nameindex", lambda: [(1, "lo")])
    with pytest.raises(RuntimeError, match=r"Call ipu_optim.connect\(\) first"):
        ipu_optim.connect()


def test_two_engines_at_once(monkeypatch):
    set_cluster(monkeypatch, TWO)
    monkeypatch.setenv("HOROVOD_SIZE", "2")
    with pytest.raises(RuntimeError, match="Use one of the two"):
        ipu_optim.connect()


@pytest.mark.parametrize(
    ("options", "synchronous", "message"),
    [
        ({"learning_rate": 1, "loss_scale": "dynamic"}, False, "before another changed the scale"),
        ({"learning_rate": 1, "gradient_accumulation_count": 2}, False, "share the sums"),
        ({"learning_rate": 1, "gradient_accumulation_count": 2}, True, "share the sums"),
        ({"outputs": ("loss", "learning_rate")}, True, "background thread"),
    ],
)
def test_what_parameter_servers_cannot_do(options, synchronous, message):
    with tf.Graph().as_default(), v1.device(v1.train.replica_device_setter(1)):
        supplied = {"learning_rate": v1.placeholder(tf.float32, [])} if "outputs" in options else {}
        optimizer = sgd(**options).optimizer(**supplied)
        optimizer = v1.train.SyncReplicasOptimizer(optimizer, 2) if synchronous else optimizer
        with pytest.raises(ConfigError, match=message):
            optimizer.minimize(2 * tf.Variable(1.0), v1.train.get_or_create_global_step())


def test_synchronous_servers_in_a_pipeline():
    def function(loss):
        optimizer = v1.train.SyncReplicasOptimizer(sgd(1).optimizer(), 2)
        return ipu.pipelining_ops.OptimizerFunctionOutput(optimizer, loss)

    with pytest.raises(TypeError, match=r"SyncReplicasOptimizer.*pipeline"):
        train(function, [[1]], "graph")


def test_synchronous_servers_in_a_loop():
    with tf.Graph().as_default(), pytest.raises(ValueError, match="one token per"):
        weight, optimizer = tf.Variable(1.0), v1.train.SyncReplicasOptimizer(sgd(1).optimizer(), 2)
        ipu.loops.repeat(2, lambda: optimizer.minimize(2 * weight, v1.train.get_or_create_global_step()))
