"""Cases for `test_ranks.py`. Each asserts on every rank of a job."""

import collections
import contextlib
import itertools
import logging
import tempfile

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import mxrec
from tests import model
from tests.distributed.cases import held, on_all_ranks, place, session, start
from tests.driver import READS, Driver, eighths, run_fails
from tests.retrieval import cases as retrieval
from tests.table.test_suspect_times import NOW, spoil_clock

BACKENDS = ["native", "device"]


@contextlib.contextmanager
def job(backend, config=None):
    """A session on that back end, and the list of the warnings that it logs."""
    start(backend=backend)
    messages = []
    handler = logging.Handler(logging.WARNING)
    handler.emit = lambda record: messages.append(record.getMessage())
    logging.getLogger("mxrec").addHandler(handler)
    try:
        with session(config) as sess:
            yield sess, messages
    finally:
        logging.getLogger("mxrec").removeHandler(handler)


def assert_copies_equal(driver):
    rows = sorted((key, row.tobytes().hex()) for key, row in driver.contents().items())
    first, *others = on_all_ranks([rows, {key: int(n) for key, n in driver.stats().items()}])
    assert rows and all(other == first for other in others)


def copies_stay_equal_with_several_lookups_and_updates_in_a_run():
    rank, _ = place()
    random = np.random.RandomState(rank)
    for backend, on_full in zip(BACKENDS, ["lru", "default"]):
        with job(backend, tf.ConfigProto(inter_op_parallelism_threads=2)) as (sess, _):
            driver = Driver(
                sess,
                4,
                300,
                initializer=lambda shape, dtype: tf.random_normal(shape),
                distribution_strategy="DP",
                min_used_times=2,
                max_cold_secs=3,
                on_full=on_full,
            )
            fed = [tf.placeholder(tf.int64, [None]) for _ in range(4)]
            # The ranks' ids come ready in opposite orders.
            ids = list(fed)
            order = list(range(4))[:: -1 if rank % 2 else 1]
            for earlier, later in zip(order, order[1:]):
                with tf.control_dependencies([tf.sort(tf.tile(ids[earlier], [20]))]):
                    ids[later] = tf.identity(ids[later])
            losses = [
                tf.nn.l2_loss(mxrec.embedding_lookup(driver.table, each, now=driver.now) - 1)
                for each in ids
            ]
            adam = mxrec.AdamOptimizer(0.1)
            train = [adam.minimize(losses[0] + losses[1]), adam.minimize(losses[2]), losses[3]]
            evict = driver.table.evict()
            for step in range(25):
                feeds = {each: random.randint(0, 600, random.randint(200)) for each in fed}
                fetches = [train, evict] if step % 3 else train[step % 2]
                sess.run(fetches, {**feeds, driver.now: step})
            assert_copies_equal(driver)
            assert driver.stats()["evicted" if on_full == "lru" else "overflowed"] > 0


def a_lookup_that_fails_leaves_the_copies_equal_and_usable():
    with job("native") as (sess, _):
        sgd = mxrec.SGDOptimizer(1.0)
        driver = Driver(sess, 1, 4, sgd, distribution_strategy="DP", on_full="error")
        driver.step([1], [1])
        both = [mxrec.embedding_lookup(driver.table, ids) for ids in ([2], np.arange(10, 20))]
        for _ in range(3):
            with run_fails(tf.errors.ResourceExhaustedError, "full"):
                sess.run(both)
            driver.step([1, 2], [1, 1])
        assert_copies_equal(driver)


def skewed_owners_are_reported_and_hashed_ids_are_not():
    rank, ranks = place()
    remedies = [("native", True, 500), ("native", False, 1300)]
    for backend, hashed, size in [("native", False, 500), ("device", False, 500), *remedies]:
        with job(backend) as (sess, warnings):
            driver = Driver(sess, 1, size * ranks, mxrec.SGDOptimizer(1.0), on_full="lru")
            ids = np.arange(600) * ranks
            if hashed:
                ids = sess.run(tf.strings.to_hash_bucket_fast(tf.as_string(ids), 2**63 - 1))
            for batch in np.split(ids, 6):
                driver.step(batch[rank::ranks], np.ones(len(batch[rank::ranks])))
            if (backend, hashed, size) in remedies:
                assert warnings == [] and driver.stats()["evicted"] == 0
            else:
                (warning,) = warnings
                assert '"item"' in warning and "hold 300, 0" in warning and "hash" in warning


def one_ranks_suspect_time_counts_as_the_others():
    rank, ranks = place()
    for backend, strategy in zip(BACKENDS * 2, ["MP", "MP", "DP", "DP"]):
        with job(backend) as (sess, warnings):
            driver = Driver(sess, 1, 100, distribution_strategy=strategy, max_cold_secs=10)
            driver.lookup([0, 1], NOW)
            driver.lookup([2, 3], NOW * 1000 if rank else NOW + 5)
            driver.lookup([4, 5], NOW * 1000)
            for now, left in [(None, range(6)), (NOW + 11, range(2, 6)), (NOW + 16, ())]:
                driver.evict(now)
                assert driver.keys() == held(dict.fromkeys(left), strategy).keys()
            (warning,) = warnings
            assert f"now={NOW * 1000}" in warning


def a_shard_that_cannot_heal_its_stored_clock_does_not_empty_the_others():
    rank, _ = place()
    with job("native") as (sess, _), tempfile.TemporaryDirectory() as own:
        driver = Driver(sess, 1, 100, max_cold_secs=10)
        driver.lookup([0, 1], NOW)
        spoil_clock(sess, driver, 1)  # The only row of its shard.
        assert driver.evict() == 0
        mxrec.EmbeddingTableSaver([driver.table]).save(sess, on_all_ranks(own)[0], 1)
        assert driver.keys() == {rank}
        on_all_ranks("the folder may go")


def weights_are_on_their_owners():
    rank, ranks = place()
    ids, rows = np.int64([-3, 8, 5, 0, 2**40 + 1]), eighths(0, 5, 2)
    for backend, strategy in zip(BACKENDS * 2, ["MP", "MP", "DP", "DP"]):
        with job(backend) as (sess, warnings):
            driver = Driver(sess, 2, 20, distribution_strategy=strategy, weights=(ids, rows))
            driver.assert_holds(held(dict(zip(ids.tolist(), rows)), strategy))
            np.testing.assert_array_equal(driver.read(ids), rows)
            assert warnings == []
    with job("native") as (sess, _), run_fails(tf.errors.InvalidArgumentError, "agree.*weights"):
        Driver(sess, distribution_strategy="DP", weights=rows + rank).lookup([1])
    with job("native"), pytest.raises(ValueError, match=f"at least {5 * ranks}"):
        mxrec.get_embedding_table("item", 2, 6, weights=(np.arange(5) * ranks, rows))


def accumulated_runs_take_one_step_on_the_mean_of_all_ranks():
    rank, ranks = place()
    for backend, strategy in zip(BACKENDS * 2, ["MP", "MP", "DP", "DP"]):
        with job(backend) as (sess, _):
            optimizer = mxrec.AdamOptimizer(0.1, accumulation_steps=2)
            driver = Driver(sess, 2, 40, optimizer, initializer=0.5, distribution_strategy=strategy)
            expected = model.Model(2, 40, lambda _: [0.5, 0.5], model.adam(0.1), runs=2)
            for run in range(6):
                ids = np.random.RandomState(run).randint(12, size=(ranks, 4))
                gradients = eighths(run, ranks, 4, 2)
                driver.step(ids[rank], gradients[rank])
                expected.step(ids.ravel().tolist(), gradients.reshape(-1, 2))
                driver.assert_holds(held(expected.contents(), strategy))


def a_save_between_accumulated_runs_resumes_exactly_with_other_shards():
    rank, ranks = place()
    for backend, strategies in zip(BACKENDS, [("MP", "DP"), ("DP", "MP")]):
        expected = model.Model(2, 40, lambda _: [0.5, 0.5], model.adam(0.1), runs=3)
        with tempfile.TemporaryDirectory() as own:
            folder = on_all_ranks(own)[0]
            for first, strategy in zip([0, 4], strategies):
                with job(backend) as (sess, _):
                    optimizer = mxrec.AdamOptimizer(0.1, accumulation_steps=3)
                    driver = Driver(
                        sess, 2, 40, optimizer, initializer=0.5, distribution_strategy=strategy
                    )
                    saver = mxrec.EmbeddingTableSaver([driver.table])
                    if first:
                        saver.load(sess, folder)
                    for run in range(first, first + 4):
                        ids = np.random.RandomState(run).randint(12, size=(ranks, 4))
                        gradients = eighths(run, ranks, 4, 2)
                        driver.step(ids[rank], gradients[rank])
                        expected.step(ids.ravel().tolist(), gradients.reshape(-1, 2))
                    driver.assert_holds(held(expected.contents(), strategy))
                    saver.save(sess, folder, first + 4)
                    on_all_ranks(None)


def top_k_sample_and_uncounted_lookups_cover_all_shards():
    rank, ranks = place()
    batches = [np.int64(np.random.RandomState(r).rand(90) ** 2 * 40) - 9 for r in range(ranks)]
    counts = collections.Counter(int(key) for batch in batches for key in batch)
    queries = retrieval.small_numbers(rank, 3 + rank, 2)
    for backend, strategy in [("native", "MP"), ("device", "MP"), ("native", "DP")]:
        with job(backend) as (sess, _):
            options = {"initializer": 0.0, "distribution_strategy": strategy}
            driver = Driver(sess, 2, 200, mxrec.SGDOptimizer(1.0), **options)
            drawn = driver.table.sample(4000 + rank, seed=rank)
            assert sess.run(drawn)[0].size == 0
            driver.lookup(batches[rank])
            ids = np.arange(-20, 50)
            gradients = [retrieval.small_numbers(r, len(ids), 2) for r in range(ranks)]
            driver.step(ids, gradients[rank], count=False)
            rows = {key: row for key, row in zip(ids, -sum(gradients)) if key in counts}
            driver.assert_holds(held(rows, strategy))
            retrieval.assert_drawn_by(counts, 0.75, *sess.run(drawn))

            fed, excluded = tf.placeholder(tf.float32, [None, 2]), np.arange(7 * rank)
            found = mxrec.top_k(driver.table, fed, 5 + 30 * rank, excluded)
            for own in (queries, queries[: 2 * rank]):
                expected = retrieval.best(rows, own, 5 + 30 * rank, [excluded] * len(own))
                retrieval.assert_same(sess.run(found, {fed: own}), expected)


def tiers_and_bfloat16_give_the_numbers_of_one_flat_table():
    """The flat table is a copy on each rank, which sums the same gradients exactly."""
    rank, _ = place()
    for backend, dtype in zip(BACKENDS, ["bfloat16", "float32"]):
        with job(backend) as (sess, _), tempfile.TemporaryDirectory() as folder:
            tiers = {"host_vocabulary_size": 1, "ssd_vocabulary_size": 90, "ssd_data_path": folder}
            same = {"initializer": 0.3, "storage_dtype": dtype}
            tiered = Driver(sess, 3, 31, mxrec.AdamOptimizer(0.1), **same, **tiers)
            flat = Driver(
                sess,
                3,
                122,
                mxrec.AdamOptimizer(0.1),
                name="flat",
                distribution_strategy="DP",
                **same,
            )
            for step in range(20):
                ids = np.random.RandomState(2 * step + rank).randint(0, 100, 8)
                for driver in (tiered, flat):
                    driver.step(ids, eighths(2 * step + rank, 8, 3))
            rows = [driver.read(np.arange(100)) for driver in (tiered, flat)]
            np.testing.assert_allclose(*rows, atol=1e-5 * (backend == "device"), rtol=0)
            stats = tiered.stats()
            assert stats["capacity"] == 61 and stats["ssd_hits"] > 0


def describe_and_top_cover_all_shards_and_reads_count_once():
    rank, ranks = place()
    batches = [[*np.random.RandomState(r).randint(-40, 40, 90), -(2**63)] for r in range(ranks)]
    counts = collections.Counter(int(key) for batch in batches for key in batch)
    rows = sorted((-count, key) for key, count in counts.items() if count >= 2)
    for backend, strategy in itertools.product(BACKENDS, ["MP", "DP"]):
        with job(backend) as (sess, _):
            driver = Driver(sess, 2, 200, min_used_times=2, distribution_strategy=strategy)
            driver.lookup(batches[rank], now=50)
            asked = [*range(-45, 45), 3, 3] if rank else []
            told = sess.run(driver.table.describe(asked))
            assert told["count"].tolist() == [counts[key] for key in asked]
            names = [b"absent", b"waiting", b"present"]
            assert told["status"].tolist() == [names[min(counts[key], 2)] for key in asked]
            for k in (9, 1000):
                ids, used = sess.run(driver.table.top(k))
                assert list(zip(-used, ids)) == rows[:k]
            driver.read([*batches[rank], 99, 99, 0], padding_id=0)
            seen = [key for batch in batches for key in (*batch, 99, 99) if key]
            totals = np.sum(on_all_ranks([int(n) for n in driver.stats(*READS).values()]), axis=0)
            assert totals.tolist() == [len(seen), sum(counts[key] < 2 for key in seen)]
