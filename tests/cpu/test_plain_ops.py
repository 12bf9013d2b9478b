"""Collectives, activations, products, images and histograms, against NumPy."""

import json

import numpy as np
import pytest
import tensorflow as tf

from ipu_optim import ipu
from tests.cpu.programs import on_replicas, refused
from tests.harness import Runner

ROWS = np.float32([[1, 2, -3, 4], [5, np.inf, 7, 8], [9, 10, 11, 1e-30], [2, 3, 5, 7]])
gather, exchange = ipu.all_to_all_op.all_gather, ipu.all_to_all_op.all_to_all


@pytest.mark.parametrize("size", [1, 2, 4])
def test_all_gather_gives_each_replica_its_group(mode, size):
    floats, indices = on_replicas(mode, lambda x: gather([x, ipu.replication_ops.replication_index()], size), ROWS, 4)
    groups = np.repeat(np.arange(4).reshape(-1, size), size, 0)
    np.testing.assert_array_equal(indices[0], groups)
    np.testing.assert_array_equal(floats[0], ROWS[groups])


def test_a_group_must_divide_the_replicas():
    with refused(tf.errors.InvalidArgumentError, "does not divide the 2 replicas"):
        on_replicas("function", lambda x: gather(x, 4), ROWS, 2)
    with refused(ValueError, "eager code has one replica"):
        gather(1.0, 2)


def test_all_to_all_and_its_gradient(mode):
    def both(x):
        y = exchange(x, 0, 0, 4)
        return y, tf.gradients(y, x, tf.cast(ipu.replication_ops.replication_index(), tf.float32) + tf.zeros(4))[0]

    values, gradients = on_replicas(mode, both, ROWS, 4)
    np.testing.assert_array_equal(values[0], ROWS.T)
    np.testing.assert_array_equal(gradients[0], [[0, 1, 2, 3]] * 4)


def test_reduce_scatter_pads_the_last_share():
    rows = ROWS[2:, :3]
    expected = {
        "ADD": rows.sum(0),
        "MEAN": rows.mean(0),
        "MUL": rows.prod(0),
        "MIN": rows.min(0),
        "MAX": rows.max(0),
        "SQUARE_ADD": (rows**2).sum(0),
        "LOCAL": [*rows[0, :2], rows[1, 2]],
    }
    scatter = ipu.reduce_scatter_op.reduce_scatter
    found = on_replicas("function", lambda x: {op: scatter(x, 2, f"COLLECTIVE_OP_{op}") for op in expected}, rows, 2)
    assert {op: list(found[op].ravel()) for op in found} == {op: [*expected[op], 0] for op in expected}


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_activations(dtype):
    x = np.linspace(-6, 6, 25)
    softmax = np.exp(x) / np.exp(x).sum()
    for found, expected in [
        (ipu.nn_ops.swish(dtype(x)), x / (1 + np.exp(-x))),
        (ipu.nn_ops.hard_sigmoid(dtype(x)), np.clip(x / 5 + 0.5, 0, 1)),
        (ipu.nn_ops.softmax(dtype(x)), softmax),
        (ipu.nn_ops.softmax(dtype(x + 100), stable=True), softmax),
    ]:
        assert found.dtype == dtype
        np.testing.assert_allclose(found, expected, rtol=4 * np.finfo(dtype).eps, atol=1e-6)
    assert not np.isfinite(ipu.nn_ops.softmax(dtype(x + 100))).any()


@pytest.mark.parametrize("transposed", [(False, False), (True, False), (False, True), (True, True)])
@pytest.mark.parametrize(("dimension", "factor"), [("a_columns", 2), ("a_rows_b_columns", 3), ("b_rows", 5)])
def test_serialized_matmul(dimension, factor, transposed):
    random = np.random.RandomState(0)
    a, b = random.randn(7, 4, 9), random.randn(9, 5)
    operands = [np.swapaxes(x, -1, -2) if flag else x for x, flag in zip((a, b), transposed)]
    np.testing.assert_allclose(ipu.math_ops.serialized_matmul(*operands, factor, dimension, *transposed), a @ b)
    with refused(ValueError, "serialization_factor is 7: give a divisor"):
        ipu.math_ops.serialized_matmul(*operands, 7, dimension, *transposed)


def test_the_parts_of_a_float16_product_are_added_in_float16():
    a, b = np.float16([[2048, 1, 1, 1]]), np.ones([4, 1], np.float16)
    assert ipu.math_ops.serialized_matmul(a, b, 4, "a_rows_b_columns") == 2048


def test_segment_sum_has_every_segment():
    np.testing.assert_array_equal(ipu.math_ops.segment_sum([[1.0], [2.0], [4.0]], [0, 0, 2], 4), [[3], [0], [4], [0]])


@pytest.mark.parametrize(("given", "returned"), [("uint8", "float16"), ("float16", "float16"), ("float32", "float32")])
def test_normalise_image(given, returned):
    image = np.random.RandomState(0).randint(256, size=(2, 3, 3, 3))
    found = ipu.image_ops.normalise_image(image.astype(given), [0.5, 0.25, 1], tf.constant([2.0, 3, 4]), 1 / 255)
    expected = np.concatenate([(image / 255 - [0.5, 0.25, 1]) * [2, 3, 4], np.zeros((2, 3, 3, 1))], -1)
    assert found.dtype == returned
    np.testing.assert_allclose(found, expected, rtol=np.finfo(returned).eps, atol=1e-6)


@pytest.mark.parametrize("absolute", [False, True])
def test_histograms(absolute):
    statistics, x, levels = ipu.statistics_ops, np.float16([-3, -1, 0, 1, 1.5, 2, np.inf]), np.float16([1, 2])
    expected = np.bincount(np.digitize(np.abs(x) if absolute else x, levels))
    once = statistics.histogram(x, levels, absolute)
    np.testing.assert_array_equal(once, expected)
    np.testing.assert_array_equal(statistics.histogram_update(once, x, levels, absolute), 2 * expected)
    np.testing.assert_allclose(statistics.histogram_normalize(once), expected / 7, rtol=1e-6)
    np.testing.assert_array_equal(statistics.fixed_width_bins([4.0, 0.0, 1.0], 3), [0, 2, 4])


def test_a_barrier_keeps_structure_and_values():
    found = ipu.control_flow_ops.barrier({"a": 1.0, "b": (2, 3)})
    assert tf.nest.map_structure(lambda x: x.numpy(), found) == {"a": 1.0, "b": (2, 3)}


def test_dataset_benchmark_counts_what_it_reads(mode):
    with Runner(mode) as runner:
        dataset = tf.data.Dataset.from_tensors((tf.zeros([2, 3]), tf.zeros([2], tf.uint8)))
        (text,) = runner.read(ipu.dataset_benchmark.dataset_benchmark(dataset, 2, 5, print_stats=False))
    epochs = json.loads(text)["epochs"]
    assert [(epoch["elements_processed"], epoch["total_bytes_processed"]) for epoch in epochs] == [(5, 130)] * 2
    assert epochs[1]["elements_per_second"] == pytest.approx(5 / epochs[1]["time_elapsed"])


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: ipu.math_ops.serialized_matmul([[1]], [[1]], 1, "rows"), ValueError, "choose one of a_columns"),
        (lambda: ipu.math_ops.segment_sum([1.0, 2.0], [0], 1), ValueError, "an id per row"),
        (lambda: ipu.image_ops.normalise_image([[1, 2, 3]], [0] * 3, [1] * 3), TypeError, "The image is int32"),
        (lambda: ipu.image_ops.normalise_image([[1.0]], [0] * 3, [1] * 3), tf.errors.InvalidArgumentError, "three"),
        (lambda: ipu.statistics_ops.histogram([[1.0]], [1.0]), ValueError, "give a vector"),
        (lambda: ipu.statistics_ops.histogram_update([0.0], [1.0], [1.0]), ValueError, "one bin more"),
        (lambda: ipu.reduce_scatter_op.reduce_scatter([1.0], 1, "ADD"), ValueError, "COLLECTIVE_OP_ADD"),
        (lambda: ipu.dataset_benchmark.dataset_benchmark([1], 1, 1), TypeError, "must be a tf.data.Dataset"),
        (lambda: ipu.custom_ops.precompiled_user_op([], "a.so"), NotImplementedError, "needs Graphcore's Poplar"),
        (lambda: ipu.serving.export_pipeline([], "a"), NotImplementedError, "ipu.serving.export_pipeline needs"),
    ],
)
def test_refusals(call, error, message):
    with refused(error, message):
        call()
