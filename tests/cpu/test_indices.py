"""Indices and labels that are out of range. XLA on the CPU is the reference."""

import gc
import warnings

import numpy as np
import pytest
import tensorflow as tf

import ipu_optim
from ipu_optim import IpuWarning, ipu
from ipu_optim.cpu import _compat
from tests.cpu.programs import Outfeed, on_replicas, pipelining
from tests.harness import SEQUENTIAL, Runner

TABLE = np.arange(1, 13, dtype=np.float32).reshape(4, 3)
ROWS = np.arange(10, 22, dtype=np.float32).reshape(4, 3)
IDS = np.int32([[-1, 4, 1, 9], [2, 0, 1, 0], [-7, 3, 3, 7]])
raw = tf.raw_ops


def pairs(ids):
    return tf.stack([ids, ids[::-1] % 4], 1)


def distinct(ids):
    """Which of two writes to one place wins is not defined."""
    return tf.where(tf.equal(ids, 0) | tf.equal(ids, 3), ids * 5 + tf.range(4) * 4 - 4, ids)


OPS = {
    "gather": tf.gather,
    "gather of int64 ids": lambda x, ids: tf.gather(x, tf.cast(ids, tf.int64)),
    "gather on the last axis": lambda x, ids: tf.gather(x, tf.reshape(ids, [2, 2]), axis=-1),
    "gather by batch": lambda x, ids: tf.gather(x, ids, batch_dims=1),
    "gather of a constant index": lambda x, ids: tf.gather(x, [1, 7]),
    "gather_nd": lambda x, ids: tf.gather_nd(x, pairs(ids)),
    "embedding_lookup": lambda x, ids: ipu.embedding_ops.embedding_lookup(x, ids),
    "scatter_nd": lambda x, ids: tf.scatter_nd(ids[:, None], x, [3, 3]),
    "scatter_nd of numbers": lambda x, ids: tf.scatter_nd(pairs(ids), x[:, 0], [4, 3]),
    "tensor_scatter_nd_add": lambda x, ids: tf.tensor_scatter_nd_add(x, ids[:, None], x * 2),
    "tensor_scatter_nd_update": lambda x, ids: tf.tensor_scatter_nd_update(x, distinct(ids)[:, None], x * 2),
    "unsorted_segment_sum": lambda x, ids: tf.math.unsorted_segment_sum(x, ids, 3),
    "unsorted_segment_max": lambda x, ids: tf.math.unsorted_segment_max(x, ids, 3) / 1e30,
    "sparse_to_dense": lambda x, ids: x[0] * raw.SparseToDense(
        sparse_indices=ids, output_shape=[3], sparse_values=2.0, default_value=1.0, validate_indices=False
    ),
    "cross-entropy": lambda x, ids: tf.nn.sparse_softmax_cross_entropy_with_logits(ids, x / 4),
}  # fmt: skip


def with_gradient(function):
    def run(ids):
        table = tf.constant(TABLE) + tf.cast(ids[0] * 0, tf.float32)
        with tf.GradientTape() as tape:
            tape.watch(table)
            result = function(table, ids)
            loss = tf.reduce_sum(result * tf.reshape(tf.range(1.0, tf.size(result) + 1), tf.shape(result)))
        return result, tf.convert_to_tensor(tape.gradient(loss, table))

    return run


def on_fallback(mode, function, data=IDS):
    """Return the results of `function()` for each element, and the warnings."""
    with Runner(mode) as runner, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", IpuWarning)
        infeed, outfeed, body = runner.infeed(data), Outfeed(), function()
        runner.compile(lambda: ipu.loops.repeat(len(data), lambda x: outfeed.enqueue(body(x)), [], infeed), 1)()
        return runner.read(outfeed.dequeue()), [str(w.message) for w in caught if w.category is IpuWarning]


def under_xla(function):
    compiled = tf.function(function, jit_compile=True, autograph=False)
    return tf.nest.map_structure(lambda *values: np.stack(values), *[compiled(tf.constant(ids)) for ids in IDS])


needs_xla = pytest.mark.skipif(not _compat.has_xla(), reason="XLA is the reference")


@pytest.mark.representatives(1)
@needs_xla
@pytest.mark.parametrize("name", OPS)
def test_an_op_and_its_gradient_give_what_xla_gives(name):
    function = with_gradient(OPS[name])
    results, warned = on_fallback("graph", lambda: function)
    for actual, expected in zip(results, under_xla(function)):
        np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-6)
    assert len(warned) == 1
    assert "out of range" in warned[0]


@pytest.mark.representatives(2)
@pytest.mark.parametrize(
    ("function", "subscript"),
    [
        (lambda x, i: x[i], lambda i: np.s_[np.clip(i, -4, 3)]),
        (lambda x, i: x[1:, i], lambda i: np.s_[1:, np.clip(i, -3, 2)]),
        (lambda x, i: x[None, ..., i, None], lambda i: np.s_[None, ..., np.clip(i, -3, 2), None]),
        (lambda x, i: x[None, i, ..., 1], lambda i: np.s_[None, np.clip(i, -4, 3), ..., 1]),
        (lambda x, i: tf.slice(x, [i, 1], [2, 2]), lambda i: np.s_[np.clip(i, 0, 2) : np.clip(i, 0, 2) + 2, 1:]),
    ],
)
def test_a_slice_moves_into_the_tensor(function, subscript):
    places = np.int32([[-9], [-2], [1], [3], [6]])
    (results, gradients), warned = on_fallback("graph", lambda: with_gradient(lambda x, i: function(x, i[0])), places)
    for (place,), result, gradient in zip(places, results, gradients):
        expected = np.zeros_like(TABLE)
        expected[subscript(place)] = np.arange(1, result.size + 1).reshape(result.shape)
        np.testing.assert_array_equal(result, TABLE[subscript(place)])
        np.testing.assert_array_equal(gradient, expected)
    assert len(warned) == 1


WRITES = {
    "read": lambda v, ids: v.assign_add(tf.gather(v, ids)),
    "add": lambda v, ids: v.scatter_add(tf.IndexedSlices(ROWS, ids)),
    "update": lambda v, ids: v.scatter_update(tf.IndexedSlices(ROWS, distinct(ids))),
    "multiply by a number": lambda v, ids: raw.ResourceScatterMul(resource=v.handle, indices=ids, updates=2.0),
    "subtract at one index": lambda v, ids: raw.ResourceScatterSub(resource=v.handle, indices=ids[0], updates=ROWS[0]),
    "add to elements": lambda v, ids: v.scatter_nd_add(pairs(ids), ROWS[:, 0]),
}


@pytest.mark.representatives(2)
@needs_xla
@pytest.mark.parametrize("name", WRITES)
def test_a_variable_changes_as_under_xla(name, mode):
    def function():
        variable = tf.Variable(TABLE)

        def write(ids):
            WRITES[name](variable, ids)
            return variable.read_value()

        return write

    results, warned = on_fallback(mode, function)
    np.testing.assert_array_equal(results, under_xla(function()))
    assert len(warned) == 1


def test_indices_in_range_and_negative_segments_give_no_warning():
    def function(ids):
        return tf.gather(TABLE, ids), tf.math.unsorted_segment_sum(TABLE, ids - 1, 3), tf.constant(TABLE)[-1 - ids[0]]

    (rows, sums, last), warned = on_fallback("graph", lambda: function, np.int32([[0, 3, 3, 1]]))
    np.testing.assert_array_equal(rows[0], TABLE[[0, 3, 3, 1]])
    np.testing.assert_array_equal(sums[0], [TABLE[3], [0, 0, 0], TABLE[1] + TABLE[2]])
    np.testing.assert_array_equal(last[0], TABLE[-1])
    assert not warned


def test_each_program_warns_of_an_index_and_of_a_label_and_outlives_the_others():
    def function(ids):
        return tf.nn.sparse_softmax_cross_entropy_with_logits(ids + 100, tf.gather(TABLE, ids, name="lookup"))

    for _ in range(2):
        _, (index, label) = on_fallback("function", lambda: function)
        assert "The op lookup (GatherV2) got the index -1," in index.replace("while/", "")
        assert "got the label 99," in label
        gc.collect()


def test_a_replica_carries_on_by_itself(mode):
    with pytest.warns(IpuWarning, match="the index 9"):
        rows = on_replicas(mode, lambda x: tf.gather(TABLE, tf.cast(x, tf.int32)), [1, 9, 2, 0], replicas=2)
    np.testing.assert_array_equal(rows, TABLE[np.array([[1, 3], [2, 0]])])


@pytest.mark.representatives(1)
@pytest.mark.parametrize(("dtype", "arithmetic"), [("float32", "cpu"), ("float16", "cpu"), ("float16", "ipu")])
def test_a_pipeline_trains_on_padding_that_it_masks(mode, dtype, arithmetic, request):
    if arithmetic == "ipu":
        request.getfixturevalue("ipu_arithmetic")
    ids = np.int32([[0, -1], [2, 2], [4, 0], [-1, -1]])
    with Runner(mode) as runner, pytest.warns(IpuWarning, match="out of range") as caught:
        table, infeed = tf.Variable(TABLE.astype(dtype)), runner.infeed(ids)

        def masked_loss(rows, ids):
            return tf.reduce_sum(tf.cast(rows, tf.float32) * tf.cast((ids >= 0) & (ids < 4), tf.float32)[:, None])

        stages = [lambda ids: (tf.gather(table, ids), ids), masked_loss]
        function = ipu_optim.get("sgd")(learning_rate=1.0, gradient_accumulation_count=2)
        options = {"infeed_queue": infeed, "outfeed_queue": Outfeed(), "pipeline_schedule": SEQUENTIAL}
        runner.compile(lambda: pipelining.pipeline(stages, **options, **function.pipeline_kwargs), 4)()
        np.testing.assert_array_equal(runner.read(table), TABLE - [[0.5], [0], [0.5], [0]])
    assert len([w for w in caught if w.category is IpuWarning]) == 1


def test_a_subscript_that_is_known_beforehand_is_still_refused():
    with pytest.raises((ValueError, tf.errors.InvalidArgumentError), match="out of bounds"):
        on_fallback("graph", lambda: lambda ids: tf.gather(TABLE, ids)[tf.size(ids) + 1])
