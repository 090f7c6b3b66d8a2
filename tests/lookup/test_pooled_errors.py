"""Bags that make no sense are refused, and the table stays as it was."""

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import mxrec
from tests.driver import Driver, run_fails
from tests.lookup.bags import ragged, sparse

BAGS = [[1, 2], [3]]


@pytest.fixture(params=["embedding_lookup_sparse", "safe_embedding_lookup_sparse"])
def pool(request):
    return getattr(mxrec, request.param)


def test_bad_arguments_are_named_and_join_no_collection(runtime, graph, pool):
    table = mxrec.get_embedding_table("item", 2, 8)
    ids, weights = sparse(BAGS), sparse(BAGS, tf.float32)
    for message, arguments in [
        ("combiner", (ids, None, "median")),
        ("combiner", (ids, None, None)),
        *(("weights", (ids, weights, name)) for name in ("min", "max", "prod", "std")),
        ("ids", (weights,)),
        ("ids", (ragged(BAGS, tf.float32),)),
        ("ids", (tf.constant(1, tf.int64),)),
        ("ids", (None,)),
        ("weights", (ids, ragged(BAGS, tf.float32))),
        ("weights", (ragged(BAGS), weights)),
        ("weights", (ids, sparse([["a", "b"], ["c"]], tf.string))),
        ("weights", (tf.zeros([2, 3], tf.int64), tf.ones([3, 2]))),
    ]:
        with pytest.raises(ValueError, match=message):
            pool(table, *arguments)
            pytest.fail(f"{arguments} was accepted")
    assert mxrec.get_sparse_embedding() == []


def test_a_bad_default_id_is_named(runtime, graph):
    table = mxrec.get_embedding_table("item", 2, 8)
    for default_id in (1.5, "0", True, 2**63):
        with pytest.raises(ValueError, match="default_id"):
            mxrec.safe_embedding_lookup_sparse(table, sparse(BAGS), default_id=default_id)


def test_sparse_weights_must_sit_where_the_ids_do(sess, pool):
    driver = Driver(sess)
    weights = tf.sparse_placeholder(tf.float32)
    result = pool(driver.table, sparse(BAGS), weights)
    for indices in [[(0, 0), (0, 1)], [(0, 0), (1, 0), (1, 1)], [(0, 0)], list(np.ndindex(2, 2))]:
        with run_fails(tf.errors.InvalidArgumentError, "weights"):
            sess.run(result, {weights: (indices, np.ones(len(indices)), [2, 2])})
    assert driver.size() == 0


def test_ragged_weights_must_be_cut_as_the_ids_are(sess, pool):
    driver = Driver(sess)
    lengths = tf.placeholder(tf.int64, [None])
    ones = tf.fill([tf.reduce_sum(lengths)], 1.0)
    weights = tf.RaggedTensor.from_row_lengths(ones, lengths, validate=False)
    result = pool(driver.table, ragged(BAGS), weights)
    for cut in ([1, 2], [2, 2], [3], [2, 1, 0]):
        with run_fails(tf.errors.InvalidArgumentError, "weights"):
            sess.run(result, {lengths: cut})
    assert driver.size() == 0


def test_dense_weights_must_have_the_shape_of_the_ids(sess, pool):
    driver = Driver(sess)
    weights = tf.placeholder(tf.float32)
    result = pool(driver.table, tf.ones([2, 3], tf.int64), weights)
    for shape in [(3, 2), (6,), (2, 1), (2, 4), ()]:
        with run_fails(tf.errors.InvalidArgumentError, "weights"):
            sess.run(result, {weights: np.ones(shape)})
    assert driver.size() == 0


@pytest.mark.parametrize("combiner", ["mean", "max"])
def test_sparse_indices_must_lie_in_the_shape(sess, combiner):
    driver = Driver(sess)
    ids = tf.sparse_placeholder(tf.int64)
    result = mxrec.embedding_lookup_sparse(driver.table, ids, None, combiner)
    for index in [(2, 0, 0), (-1, 0, 0), (0, 2, 0), (1, -1, 0), (0, 0, 3), (2**62, 0, 0)]:
        with run_fails(tf.errors.InvalidArgumentError, "ind(ex|ices)"):
            sess.run(result, {ids: ([(0, 0, 0), index], [1, 2], [2, 2, 3])})
    with pytest.raises(tf.errors.InvalidArgumentError):
        sess.run(result, {ids: ([(0, 0, 0)], [1, 2], [2, 2, 3])})
    assert driver.size() == 0


@pytest.mark.parametrize("combiner", ["mean", "max"])
def test_row_splits_must_cut_the_values(sess, combiner):
    driver = Driver(sess)
    splits = tf.placeholder(tf.int64, [None])
    ids = tf.RaggedTensor.from_row_splits(driver.ids, splits, validate=False)
    result = mxrec.embedding_lookup_sparse(driver.table, ids, None, combiner)
    for cut in ([0, 2, 9], [0, 2], [0, 2, 1, 3], [1, 3], [0, -1, 3], []):
        with pytest.raises(tf.errors.InvalidArgumentError):
            sess.run(result, {driver.ids: [1, 2, 3], splits: cut})
    assert driver.size() == 0
