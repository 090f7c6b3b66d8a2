"""`top_k` gives what NumPy gives, wherever the rows are."""

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import mxrec
from mxrec.backends.device import base
from mxrec.runtime.native import core
from tests.driver import Driver, assert_close, run_fails
from tests.environment import needs_eager, newest_only
from tests.retrieval.cases import assert_same, best, each_store, small_numbers, table_in, wild_ids


@each_store
def test_it_finds_the_best_rows_and_gives_ties_to_the_lower_id(store, start, tmp_path, monkeypatch):
    monkeypatch.setattr(base, "_SEARCHED_FLOATS", 200 if "tiers" in store else 15_000)
    with table_in(store, start, tmp_path, 7, mxrec.SGDOptimizer(1.0), initializer=1.0) as driver:
        fed, k = tf.placeholder(tf.float32, [None, 7]), tf.placeholder(tf.int32, [])
        found, rows = mxrec.top_k(driver.table, fed, k), {}
        queries = np.vstack([small_numbers(1, 5, 7), np.zeros((1, 7))])

        def check(*ks):
            for each in ks:
                actual = driver.sess.run(found, {fed: queries, k: each})
                assert_same(actual, best(rows, queries, each))

        check(3)
        ids = wild_ids(4500)
        rows.update(zip(ids, small_numbers(2, len(ids), 7)))
        driver.upsert(ids, list(rows.values()))
        for seed in range(3):  # This brings rows to the top tier, and sends some down again.
            batch, gradients = ids[20 * seed : 20 * seed + 50], small_numbers(seed, 50, 7)
            driver.step(batch, gradients)
            rows.update({key: rows[key] - own for key, own in zip(batch, gradients)})
        driver.lookup([5])  # It has a row that no step has written.
        rows[5] = np.ones(7)
        gone = best(rows, queries, 2)[1].ravel()
        driver.remove(gone)
        rows = {key: row for key, row in rows.items() if key not in gone}
        before = driver.stats()
        check(1, 10, 5000)
        assert driver.stats() == before
        assert_same(driver.sess.run(found, {fed: queries[:0], k: 2}), best(rows, queries[:0], 2))


@newest_only
@pytest.mark.parametrize("dim", [1, 20, 67])
def test_the_bits_depend_on_no_thread_count_simd_level_or_other_query(dim, start):
    start()
    random = np.random.RandomState(dim)
    rows, queries = np.float32(random.randn(9001, dim)), np.float32(random.randn(7, dim))
    table = mxrec.get_embedding_table(f"bits_{dim}", dim, len(rows), weights=rows)
    sums = np.zeros((len(queries), len(rows)), np.float32)
    for column in range(dim):
        sums += queries[:, column, None] * rows[:, column]
    ids = np.argsort(-sums, kind="stable")[:, :40]
    expected, level = (np.take_along_axis(sums, ids, 1), ids), core.simd_level()
    try:
        for threads, each in zip([1, 5, 3, 2], core.simd_levels() * 4):
            core.set_threads(threads)
            core.use_simd_level(each)
            assert_same(mxrec.top_k(table, queries, 40), expected)
            assert_same(mxrec.top_k(table, queries[0], 40), [own[0] for own in expected])
    finally:
        core.use_simd_level(level)


def test_each_form_of_exclude_leaves_its_ids_out(native_sess):
    driver, ids = Driver(native_sess, 3, 50), wild_ids(12)
    rows, queries = dict(zip(ids, small_numbers(0, 12, 3))), small_numbers(1, 4, 3)
    driver.upsert(ids, list(rows.values()))
    lists = [list(ids[:10]), [], [ids[1], ids[1], 77], list(best(rows, queries, 3)[1][3])]
    ragged = tf.ragged.constant(lists, tf.int64)
    dense = best(rows, queries, 2)[1]
    unranked = tf.placeholder_with_default(ids[:3], None)
    cases = [
        (ragged, lists),
        (ragged.to_sparse(), lists),
        (dense, dense),
        (ids[2:6], [ids[2:6]] * 4),
        (unranked, [ids[:3]] * 4),
        ([], None),
    ]
    found = [mxrec.top_k(driver.table, queries, 4, given) for given, _ in cases]
    for actual, (_, excluded) in zip(native_sess.run(found), cases):
        assert_same(actual, best(rows, queries, 4, excluded))

    nested = mxrec.top_k(driver.table, queries.reshape(2, 2, 3), 4, dense.reshape(2, 2, 2))
    assert [each.shape.as_list() for each in nested] == [[2, 2, 4]] * 2
    expected = [each.reshape(2, 2, 4) for each in best(rows, queries, 4, dense)]
    assert_same(native_sess.run(nested), expected)
    none = [mxrec.top_k(driver.table, queries[:0], 4, each) for each in (dense[:0], ids)]
    assert [ids.shape for _, ids in native_sess.run(none)] == [(0, 4)] * 2


def test_rows_are_scored_as_a_lookup_reads_them_and_scores_have_no_gradient(sess):
    rows = np.float32([[30, 40], [0, 1.5], [0, 0], [np.nan, 0]])
    driver = Driver.holding(sess, rows, max_norm=1.0)
    queries = tf.constant([[0.0, 1.0]])
    scores, ids = mxrec.top_k(driver.table, queries, 4)
    assert sess.run(ids).tolist() == [[1, 0, 2, -1]]
    assert_close(sess.run(scores), [[1, 0.8, 0, -np.inf]])
    assert tf.gradients(scores, queries) == [None]


@needs_eager
def test_it_runs_eagerly_and_in_a_function_and_hashes_strings(start):
    start()
    table = mxrec.get_embedding_table("named", 1, 10)
    table.upsert(["a", "b", "c"], [[3.0], [2.0], [1.0]])
    for search in (mxrec.top_k, lambda t, *rest: tf.function(lambda: mxrec.top_k(t, *rest))()):
        for exclude in (["a"], tf.ragged.constant([["a"]])):
            _, ids = search(table, [[1.0]], 2, exclude)
            np.testing.assert_array_equal(ids[0], mxrec.string_ids(["b", "c"]))


def test_bad_arguments_are_named(native_sess):
    table, good = Driver(native_sess, 2).table, np.ones((3, 2))
    for arguments, message in [
        (("item", good, 1), "table must be a table"),
        ((table, np.ones((3, 5)), 1), r"queries must have a last axis of 2.*\(3, 5\)"),
        ((table, 1.0, 1), "queries must have a last axis of 2"),
        ((table, ["a", "b"], 1), "queries must be"),
        ((table, good, 0), "k must be an integer from 1"),
        ((table, good, 1.5), "k must be an integer"),
        ((table, good, 1, [[1], [2]]), "exclude must be a vector for all queries, or have a list"),
        ((table, good, 1, 7), "exclude must be a vector"),
        ((table, good, 1, [0.5]), "exclude must be"),
        ((table, good, 1, tf.ragged.constant([[0.5]] * 3)), "exclude must be.*float32"),
    ]:
        with pytest.raises(ValueError, match=message):
            mxrec.top_k(*arguments)
    queries, k = (
        tf.placeholder_with_default(np.float32(good), None),
        tf.placeholder_with_default(1, []),
    )
    exclude = tf.placeholder_with_default([[1]] * 3, [None, None])
    found = mxrec.top_k(table, queries, k, exclude)
    for feed, message in [
        ({queries: np.ones((3, 4))}, "last axis of 2"),
        ({k: 0}, "k must be from 1"),
        ({exclude: [[1]]}, "a list for each query"),
    ]:
        with run_fails(tf.errors.InvalidArgumentError, message):
            native_sess.run(found, feed)
