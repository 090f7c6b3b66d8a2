"""`sample` draws rows by their counts as they are now, and tells the probabilities of that draw."""

import collections

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import mxrec
from tests.driver import Driver
from tests.environment import newest_only
from tests.retrieval.cases import assert_drawn_by


def skewed(seed, size, ids):
    return np.int64(np.random.RandomState(seed).random_sample(size) ** 3 * ids) - 5


@newest_only
def test_it_follows_every_change_of_rows_and_counts(sess, tmp_path):
    driver = Driver(sess, 1, 3000, min_used_times=2, max_cold_secs=5, preallocate=False)
    draws = {power: driver.table.sample(20_000, power, seed=1) for power in (0, 0.75, 2)}
    saver, seen = mxrec.EmbeddingTableSaver([driver.table]), collections.Counter()

    def check():
        counts = {key: seen[key] for key in driver.contents()}
        for power, drawn in sess.run(draws).items():
            assert_drawn_by(counts, power, *drawn)

    def count(ids, now=0):
        driver.lookup(ids, now)
        seen.update(ids)

    assert [array.shape for array in sess.run(draws[0.75])] == [(0,), (0,)]
    for seed, size in enumerate([30, 30, 6000, 20, 20]):
        count(skewed(seed, size, 2000))
        check()
    count([7] * 5000)
    saver.save(sess, tmp_path, 1)
    saved = seen.copy()
    count([8] * 900, now=9)
    check()
    driver.upsert([10**12], [[1.0]])  # Its count is 0.
    check()
    driver.remove([7])
    check()
    driver.evict()
    assert driver.keys() == {8, 10**12}
    check()
    saver.load(sess, tmp_path)
    seen = saved
    check()
    driver.clear()
    assert sess.run(draws[0])[0].size == 0


def test_it_never_draws_a_row_that_has_been_replaced(native_sess):
    driver = Driver(native_sess, 1, 500, on_full="lru")
    drawn, top = driver.table.sample(10_000, seed=2), driver.table.top(500)
    for seed in range(12):
        driver.lookup(skewed(seed, 100, 10**6) if seed else np.arange(500))
        assert_drawn_by(dict(zip(*native_sess.run(top))), 0.75, *native_sess.run(drawn))
    assert driver.stats()["evicted"] > 500


def test_a_seed_fixes_the_sequence_and_each_run_draws_anew(start):
    start()

    def two_runs(seed):
        with tf.Graph().as_default(), tf.Session() as sess:
            driver = Driver(sess, 1, 100)
            driver.lookup(np.arange(100))
            ids, _ = driver.table.sample(tf.constant(20), seed=seed)
            return [sess.run(ids).tolist() for _ in range(2)]

    first, second = two_runs(5)
    assert first != second and two_runs(5) == [first, second] != two_runs(6)
    assert two_runs(None) != two_runs(None)


@newest_only
def test_bad_arguments_are_named(native_sess):
    table = Driver(native_sess).table
    for arguments, message in [
        ((-1,), "n must be an integer from 0"),
        (([1, 2],), "n must be"),
        ((1, -0.5), r"power must be a number in \[0, 2\]"),
        ((1, float("nan")), "power must be"),
        ((1, 1, "x"), "seed must be an integer"),
    ]:
        with pytest.raises(ValueError, match=message):
            table.sample(*arguments)
