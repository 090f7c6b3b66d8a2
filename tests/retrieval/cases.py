"""What the tests of retrieval share: NumPy's top-k, tables full of ties, and each kind of store."""

import contextlib

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

from tests.driver import INT64_MAX, INT64_MIN, Driver
from tests.environment import IS_NEWEST

# The back end, and what the table is given beside a size of 64 rows in its top tier.
STORES = {
    "native": ("native", {}),
    "bfloat16": ("native", {"storage_dtype": "bfloat16"}),
    "disk": ("native", {"ssd_vocabulary_size": 5000}),
    "device": ("device", {}),
    "device over tiers": ("device", {"host_vocabulary_size": 200, "ssd_vocabulary_size": 4800}),
}
each_store = pytest.mark.parametrize(
    "store", [name for name in STORES if IS_NEWEST or name not in ("bfloat16", "disk")]
)


@contextlib.contextmanager
def table_in(store, start, folder, dim, optimizer=None, **options):
    """A driver of a table of 5,064 rows."""
    backend, own = STORES[store]
    start(backend=backend)
    size = 5064 - sum(value for key, value in own.items() if key.endswith("size"))
    own = {**own, "ssd_data_path": folder} if size < 5064 else own
    with tf.Graph().as_default(), tf.Session() as sess:
        yield Driver(sess, dim, size, optimizer, **own, **options)


def small_numbers(seed, *shape):
    """Whole numbers, whose inner products are exact in any order and are often equal."""
    return np.float32(np.random.RandomState(seed).randint(-3, 4, shape))


def wild_ids(count):
    """Distinct ids in no order, with the extremes and -1. Some have the bits of a NaN."""
    drawn = np.random.RandomState(count).randint(INT64_MIN, INT64_MAX, count, np.int64)
    return np.concatenate([[INT64_MIN, INT64_MAX, -1, 0], drawn])[:count]


def best(rows, queries, k, exclude=None):
    """`(scores, ids)` for a dictionary of rows, and a list of ids to leave out for each query."""
    ids = np.int64(list(rows))
    matrix = np.float64(list(rows.values())).reshape(len(ids), np.shape(queries)[1])
    scores, found = np.full((len(queries), k), -np.inf), np.full((len(queries), k), -1)
    for i, query in enumerate(queries):
        own = matrix @ query
        kept = np.flatnonzero(~np.isin(ids, np.int64([] if exclude is None else exclude[i])))
        order = kept[np.lexsort((ids[kept], -own[kept]))][:k]
        scores[i, : len(order)], found[i, : len(order)] = own[order], ids[order]
    return scores, found


def assert_same(actual, expected):
    for ours, theirs in zip(actual, expected):
        assert np.shape(ours) == np.shape(theirs)
        np.testing.assert_array_equal(ours, theirs)


def assert_drawn_by(counts, power, ids, probabilities):
    """The draws suit a dictionary of counts, and their probabilities are the true ones."""
    keys = np.int64(sorted(counts))
    weights = np.float64([counts[key] for key in keys]) ** power
    shares, places = weights / weights.sum(), np.searchsorted(keys, ids)
    np.testing.assert_array_equal(keys[places], ids)
    np.testing.assert_allclose(probabilities, shares[places], rtol=1e-5)
    for part in np.array_split(places, 2):  # Each half, as the draws must be in no order.
        expected = shares * len(part)
        errors = np.abs(np.bincount(part, minlength=len(keys)) - expected)
        assert (errors <= 5 * np.sqrt(expected) + 4 * (shares > 0)).all()
