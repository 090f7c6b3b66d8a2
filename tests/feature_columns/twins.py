"""Each model twice: with mxrec's columns on raw ids, and with TensorFlow's on their row numbers."""

import types
import zlib

import numpy as np
import tensorflow.compat.v1 as tf

from mxrec import feature_column as ours
from mxrec.compat.keras.requirements import has_keras_2
from tests.environment import HAS_KERAS_3

stock = tf.feature_column
# Two of them are one float, and the last is for -1.
RAW = np.array([2**60 + 1, 2**60, -7, 0, -(2**63), 2**63 - 1, -1])
SIZE, DIM = len(RAW) - 1, 3
WORDS = ["red", "green", "blue"]
HAS_FEATURE_LAYERS = has_keras_2() or not HAS_KERAS_3


def matrix(name, shape):
    return np.random.RandomState(zlib.crc32(name.encode())).uniform(-1, 1, shape).astype("float32")


def sparse(dense, present):
    dense = np.asarray(dense)
    return tf.SparseTensor(np.argwhere(present), dense[present], dense.shape)


class Side:
    """Makes one twin's columns and features."""

    def __init__(self, is_ours):
        self.is_ours = is_ours

    def ids(self, key):
        if self.is_ours:
            return ours.categorical_column_with_ids(key, device_vocabulary_size=SIZE)
        return stock.categorical_column_with_identity(key, SIZE)

    def sequence(self, key):
        if self.is_ours:
            return ours.sequence_categorical_column_with_ids(key)
        return stock.sequence_categorical_column_with_identity(key, SIZE)

    def values(self, numbers):
        """The feature for row numbers, of which -1 is missing."""
        return RAW[numbers] if self.is_ours else np.asarray(numbers, np.int64)

    def embedding(self, column, combiner="mean", buckets=None, **options):
        """`buckets` is for one of TensorFlow's categorical columns, which both twins use."""
        rows = matrix(column.name, (buckets or SIZE, DIM))
        if not self.is_ours:
            initializer = tf.constant_initializer(rows)
            return stock.embedding_column(column, DIM, combiner, initializer, **options)
        weights = rows if buckets else (RAW[:SIZE], rows)
        return ours.embedding_column(column, DIM, len(rows), combiner, weights=weights, **options)

    def shared(self, columns):
        rows = matrix("shared", (SIZE, DIM))
        if self.is_ours:
            return ours.shared_embedding_columns(columns, DIM, SIZE, weights=(RAW[:SIZE], rows))
        initializer = tf.constant_initializer(rows)
        return stock.shared_embedding_columns(columns, DIM, initializer=initializer)


OURS, STOCK = Side(True), Side(False)


def batch(seed=0):
    """Five examples, of which the third has no value in any feature of ids."""
    random = np.random.RandomState(seed)
    bags, steps = random.randint(0, SIZE, (5, 4)), random.randint(0, SIZE, (5, 3))
    present = np.arange(4) < np.array([[4], [2], [0], [3], [1]])
    return types.SimpleNamespace(
        one=np.where(present[:, 0], random.randint(0, SIZE, 5), -1),
        bags=np.where(present, bags, -1),
        present=present,
        steps=np.where(present[:, 1:], steps, -1),
        weights=random.choice([0.5, 2.0, -1.0, 1.5], (5, 4)).astype(np.float32),
        words=np.where(present, random.choice([*WORDS, "unknown"], (5, 4)), ""),
        price=random.uniform(0, 3, (5, 1)).astype(np.float32),
    )


def features(side, seed=0):
    data = batch(seed)
    return {
        "one": tf.constant(side.values(data.one[:, None])),
        "dense": tf.constant(side.values(data.bags)),
        "sparse": sparse(side.values(data.bags), data.present),
        "steps": sparse(side.values(data.steps), data.steps >= 0),
        "weights": sparse(data.weights, data.present),
        "words": tf.constant(data.words),
        "price": tf.constant(data.price),
    }


def every_kind(side, turn=0):
    """Embedding columns of every kind of categorical column, and one that has no table.

    In three turns, each has every combiner.
    """
    mean, total, sqrtn = np.roll(["mean", "sum", "sqrtn"], turn).tolist()
    words = stock.categorical_column_with_vocabulary_list("words", WORDS, default_value=-2)
    price = stock.numeric_column("price")
    buckets = stock.bucketized_column(price, [1.0, 2.0])
    weighted = stock.weighted_categorical_column(side.ids("sparse"), "weights")
    return [
        side.embedding(side.ids("one"), sqrtn, trainable=False),
        side.embedding(side.ids("dense"), total, max_norm=0.9),
        side.embedding(side.ids("sparse"), mean),
        side.embedding(weighted, sqrtn),
        side.embedding(words, sqrtn, 3),
        side.embedding(stock.weighted_categorical_column(words, "weights"), mean, 3),
        side.embedding(stock.crossed_column([words, buckets], 7), total, 7),
        price,
    ]


def loss_of(*outputs):
    return tf.add_n([tf.reduce_sum(tf.sin(each + i)) for i, each in enumerate(outputs)])


def course(side, build, steps=2):
    """A model's outputs before and after each step. `build(side)` gives those and the step."""
    with tf.Graph().as_default(), tf.Session() as sess:
        outputs, train = build(side)
        sess.run([tf.global_variables_initializer(), tf.tables_initializer()])
        seen = [sess.run(outputs)]
        for _ in range(steps):
            sess.run(train)
            seen.append(sess.run(outputs))
    return seen


def assert_alike(actual, expected):
    actual, expected = tf.nest.flatten(actual), tf.nest.flatten(expected)
    assert len(actual) == len(expected)
    for pair in zip(actual, expected):
        assert np.shape(pair[0]) == np.shape(pair[1])
        np.testing.assert_allclose(*pair, rtol=2e-4, atol=2e-5)


def assert_twins_train_alike(build, steps=2):
    expected = course(STOCK, build, steps)
    assert not np.allclose(tf.nest.flatten(expected[0])[0], tf.nest.flatten(expected[-1])[0])
    assert_alike(course(OURS, build, steps), expected)
