"""A table in a session, with one plain method for each thing that a test does to it."""

import contextlib
import re
from unittest import mock

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import mxrec
from mxrec.runtime import native

INT64_MIN, INT64_MAX = -(2**63), 2**63 - 1
READS = ("read_lookups", "read_misses")


def assert_close(actual, expected):
    """Equal in shape, and in value up to float32 rounding over a few steps."""
    assert np.shape(actual) == np.shape(expected)
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=2e-5, equal_nan=False)


@contextlib.contextmanager
def run_fails(kind, match):
    """`pytest.raises` for a run, blind to the stack trace, where a test's own name would match."""
    with pytest.raises(kind) as caught:
        yield caught
    message = re.sub(r"(?m)^([ \t]|Detected at node|Node: ).*$", "", caught.value.message)
    assert re.search(match, message), message


def eighths(seed, *shape):
    """Random non-zero multiples of 1/8, whose sums float32 holds exactly in any order."""
    random = np.random.RandomState(seed)
    return np.float32(random.randint(1, 17, shape) * random.choice([-0.125, 0.125], shape))


def apply_to(optimizer, loss, tables=None, **arguments):
    """The update that an existing script would build."""
    embeddings = mxrec.get_sparse_embedding(tables)
    gradients = tf.gradients(loss, embeddings)
    return optimizer.apply_gradients(zip(gradients, embeddings), **arguments)


class Driver:
    """Makes and initializes a table. Its ops are built when first used, and then fed.

    `make` takes the place of `get_embedding_table`.
    """

    def __init__(self, sess, dim=2, size=8, optimizer=None, *, name="item", make=None, **arguments):
        self.sess = sess
        self.dim = dim
        self.optimizer = optimizer
        self._built = {}
        with sess.graph.as_default():
            self.table = (make or mxrec.get_embedding_table)(name, dim, size, **arguments)
            self.ids = tf.placeholder(tf.int64, [None])
            self.values = tf.placeholder(tf.float32, [None, dim])
            self.now = tf.placeholder(tf.int64, [])
            sess.run(tf.tables_initializer())

    @classmethod
    def holding(cls, sess, rows, optimizer=None, **arguments):
        """A table in which id `i` has the row `rows[i]`, with as many rows again to spare."""
        rows = np.asarray(rows, np.float32)
        driver = cls(sess, rows.shape[1], 2 * len(rows), optimizer, **arguments)
        driver.upsert(np.arange(len(rows)), rows)
        return driver

    def run(self, build, ids=(), values=None, now=None, key=None):
        """Runs `build(now)`, made once for each place in the source and each `key`."""
        key = (build.__code__, now is None, key)
        if key not in self._built:
            with self.sess.graph.as_default():
                self._built[key] = build(None if now is None else self.now)
        feeds = {self.ids: np.asarray(ids, np.int64)}
        if values is not None:
            feeds[self.values] = np.reshape(values, (len(ids), self.dim))
        if now is not None:
            feeds[self.now] = now
        return self.sess.run(self._built[key], feeds)

    def lookup(self, ids, now=None, **options):
        def build(now):
            return mxrec.embedding_lookup(self.table, self.ids, now=now, **options)

        return self.run(build, ids, now=now, key=str(options))

    def read(self, ids, **options):
        return self.lookup(ids, training=False, **options)

    def step(self, ids, gradients, now=None, between=None, **options):
        """A training lookup and its update; returns the rows read.

        `between()` may build an op that is to run after the one and before the other.
        """

        def build(now):
            rows = mxrec.embedding_lookup(self.table, self.ids, now=now, **options)
            embedding = mxrec.get_sparse_embedding([self.table])[-1]
            (gradient,) = tf.gradients(rows, embedding, grad_ys=self.values)
            if between:
                with tf.control_dependencies([rows]):
                    disturbance = between()
                with tf.control_dependencies([disturbance]):
                    gradient = tf.identity(gradient)
            return rows, self.optimizer.apply_gradients([(gradient, embedding)])

        return self.run(build, ids, gradients, now, key=(str(options), between))[0]

    def upsert(self, keys, values):
        self.run(lambda _: self.table.upsert(self.ids, self.values), keys, values)

    def remove(self, keys):
        self.run(lambda _: self.table.remove(self.ids), keys)

    def clear(self):
        self.run(lambda _: self.table.clear())

    def evict(self, now=None):
        return self.run(lambda now: self.table.evict(now), now=now)

    def size(self):
        return self.run(lambda _: self.table.size())

    def stats(self, *names):
        """The statistics that are named, or else all but those that `read` moves."""
        stats = self.run(lambda _: self.table.stats())
        return {name: stats[name] for name in names or stats if names or name not in READS}

    def contents(self):
        keys, values = self.run(lambda _: self.table.export())
        assert values.shape == (len(keys), self.dim)
        assert len(set(keys.tolist())) == len(keys)
        return dict(zip(keys.tolist(), values))

    def keys(self):
        return set(self.contents())

    def assert_holds(self, expected):
        """The table has exactly the ids of the dictionary `expected`, with its rows."""
        contents = self.contents()
        assert contents.keys() == expected.keys()
        assert_close([contents[key] for key in expected], list(expected.values()))


def memory_of_at_most(size):
    """A scope in which Python's requests for more bytes than that find them not to be there."""
    require = native.core.require_memory
    return mock.patch.object(native.core, "require_memory", lambda n: require((n > size) << 60))
