"""With `preallocate=False`, memory follows the rows, and the numbers stay the same."""

import contextlib
import resource
from pathlib import Path

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import mxrec
from tests.driver import run_fails
from tests.environment import newest_only
from tests.table.test_tiers import bits, new_table


@newest_only
@pytest.mark.parametrize("on_full", ["lru", "default"])
def test_a_growing_table_gives_the_numbers_of_a_preallocated_one(runtime, on_full):
    results = []
    for preallocate in (True, False):
        arguments = {"on_full": on_full, "min_used_times": 2, "admission_capacity": 5000}
        optimizer = mxrec.AdamOptimizer(accumulation_steps=2)
        with new_table(2, 4000, optimizer, preallocate=preallocate, **arguments) as driver:
            random = np.random.RandomState(0)
            for step in range(60):
                ids = np.int64(random.random_sample(700) ** 2 * 15000)
                driver.step(ids, np.int64(random.randn(700, 2) * 8), now=step)
                if step == 9:
                    driver.remove(ids)
                    driver.upsert(np.arange(-1500, 0), np.ones((1500, 2)))
            results.append((bits(driver), {**driver.stats(), "bytes": 0}))
    assert results[0] == results[1] and results[0][1]["size"] == 4000


@newest_only
def test_a_table_of_a_billion_rows_takes_memory_for_those_it_has(start, tmp_path):
    start(backend="native")
    ids = np.arange(60_000)

    def trained(driver):
        for batch in np.split(ids, 12):
            driver.step(batch, np.ones((len(batch), 16)))
        return driver.stats()["bytes"]

    with new_table(16, len(ids), mxrec.AdamOptimizer()) as fitted:
        with new_table(16, 10**9, mxrec.AdamOptimizer(), preallocate=False) as growing:
            assert trained(growing) < 1.5 * trained(fitted)
            future = mxrec.EmbeddingTableSaver([growing.table]).save(
                growing.sess, tmp_path, 1, wait=False
            )
            ids += len(ids)
            trained(growing)  # The arrays move while they are being saved.
            future.result()
        with new_table(16, 10**9, preallocate=False) as loaded:
            mxrec.EmbeddingTableSaver([loaded.table]).load(loaded.sess, tmp_path)
            assert bits(loaded) == bits(fitted)


@contextlib.contextmanager
def address_space_of(more):
    held = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    limits = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (held + more, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)


def test_running_out_of_memory_leaves_the_table_whole(start):
    start(backend="native")
    arguments = {"initializer": 0.0, "preallocate": False}
    with new_table(512, 10**9, mxrec.MomentumOptimizer(1.0, 0.0), **arguments) as driver:
        first = np.arange(2000)
        driver.step(first, -first.repeat(512))
        with driver.sess.graph.as_default():
            bag = tf.RaggedTensor.from_row_lengths(
                driver.ids, [tf.size(driver.ids, out_type=tf.int64)]
            )
            pooled = mxrec.embedding_lookup_sparse(driver.table, bag, combiner="sum")
        driver.sess.run(pooled, {driver.ids: first})
        before = driver.stats("size", "lookups")
        with address_space_of(512 << 20):
            with run_fails(tf.errors.ResourceExhaustedError, '"item".*bytes'):
                driver.sess.run(pooled, {driver.ids: np.arange(400_000)})
            assert driver.stats("size", "lookups") == before
            total = driver.sess.run(pooled, {driver.ids: np.arange(400_000) % 2})
        assert total[0, 0] == 200_000
        driver.step([1999, 5000], -np.ones((2, 512)))
        np.testing.assert_array_equal(driver.read([5, 1999, 5000])[:, -1], [5, 2000, 1])
