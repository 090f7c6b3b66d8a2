"""A lookup with `count=False` trains the rows that exist, and leaves no other trace."""

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import mxrec
from tests.driver import Driver, assert_close
from tests.environment import newest_only
from tests.retrieval.cases import each_store, small_numbers, table_in


@each_store
def test_it_trains_the_rows_that_exist_and_a_delta_has_them(store, start, tmp_path):
    options = {"initializer": 1.0, "default_value": 9.0, "min_used_times": 2, "max_cold_secs": 10}
    with table_in(store, start, tmp_path, 2, mxrec.SGDOptimizer(1.0), **options) as driver:
        for first in range(0, 400, 50):
            batch = np.repeat(np.arange(first, first + 50), 2)
            driver.step(batch, np.zeros((100, 2)), now=100)
        driver.lookup([1000], now=100)
        saver, sess = mxrec.EmbeddingTableSaver([driver.table], max_to_keep=9), driver.sess
        saver.save(sess, tmp_path / "run", 1)
        # More than a top tier holds, from all tiers.
        ids = np.concatenate([np.arange(0, 400, 3), [0, 0, 1000, 1000, 2000, 2000, -1]])
        described = driver.table.describe(ids)
        counters = "size", "lookups", "hits", "admitted", "rejected", "read_lookups"
        before = sess.run(described), driver.stats(*counters)

        rows = {key: np.ones(2) for key in range(400)}
        for seed in range(2):
            gradients = small_numbers(seed, len(ids), 2)
            read = driver.step(ids, gradients, now=500, count=False, padding_id=-1)
            assert_close(read, [rows.get(key, [9 * (key > 0)] * 2) for key in ids])
            for key, gradient in zip(ids, gradients):
                if key in rows:
                    rows[key] = rows[key] - gradient
        driver.assert_holds(rows)
        np.testing.assert_equal((sess.run(described), driver.stats(*counters)), before)

        saver.save(sess, tmp_path / "run", 2, incremental=True)
        changed = mxrec.read_changes(tmp_path / "run", "item", 1, 2)[0]
        assert sorted(changed) == list(range(0, 400, 3))
        stored = dict(zip(*mxrec.read_table(tmp_path / "run", "item")))
        assert_close([stored[key] for key in rows], list(rows.values()))
        assert driver.evict(111) == 400


@newest_only
def test_every_lookup_takes_it_and_an_id_takes_one_step_for_all(sess):
    first = small_numbers(0, 6, 2) / 8
    table = mxrec.get_embedding_table("item", 2, 10, 0.5, weights=first, max_norm=1.0)
    variable = tf.Variable(np.vstack([first, [[0.5, 0.5]]]).astype("f"))
    bags, weights = np.int64([[1, 2], [2, 50]]), np.float32([[1, 2], [3, 4]])
    many = mxrec.embedding_lookup_many(
        {"seen": table, "item": table},
        {"seen": [6, 3, 51], "item": [6, 0]},
        count={"seen": False},
    )
    ours = [
        many["item"],
        many["seen"],
        mxrec.embedding_lookup_sparse(table, bags, weights, "sum", count=False),
        mxrec.safe_embedding_lookup_sparse(table, [[4], [-1]], default_id=52, count=False),
    ]
    padded = tf.pad(variable, [[0, 1], [0, 0]])  # Id 7 stands for those without a row.
    theirs = [
        tf.gather(padded, [6, 0]),
        tf.gather(padded, [6, 3, 7]),
        tf.reduce_sum(tf.gather(padded, np.minimum(bags, 7)) * weights[:, :, None], 1),
        tf.gather(padded, [4, 7]),
    ]
    our_loss, their_loss = (tf.reduce_sum(tf.concat(each, 0) ** 2) for each in (ours, theirs))
    step = mxrec.AdagradOptimizer(0.01, 0.1).minimize(our_loss)
    stock = tf.train.AdagradOptimizer(0.01, 0.1).apply_gradients(
        zip(tf.gradients(their_loss, variable), [variable])
    )
    sess.run([mxrec.get_init_hashtable_op(), tf.global_variables_initializer()])
    for _ in range(3):
        sess.run([step, stock])
    ids, rows = sess.run(table.export())
    assert_close(rows[np.argsort(ids)], sess.run(variable))
    assert [each.tolist() for each in sess.run(table.top(3))] == [[0, 6, 1], [3, 3, 0]]


def test_it_trains_beside_plans_and_refuses_one(sess, tmp_path):
    table = mxrec.get_embedding_table("item", 1, 20, 0.0)
    batches = {"item": np.int64([[1], [2], [3], [4]]), "seen": np.int64([[2], [1], [99], [99]])}

    def batch(*planned):
        dataset = tf.data.Dataset.from_tensor_slices(batches)
        dataset = mxrec.look_ahead(dataset, dict.fromkeys(planned, table), depth=2)
        iterator = tf.data.make_initializable_iterator(dataset)
        return iterator.initializer, iterator.get_next()

    with pytest.raises(ValueError, match=r"count=False.*Leave that feature out of look_ahead"):
        mxrec.embedding_lookup(table, batch("item", "seen")[1]["seen"], count=False)
    start, features = batch("item")
    item = mxrec.embedding_lookup(table, features["item"])
    with tf.control_dependencies([item]):
        seen = mxrec.embedding_lookup(table, features["seen"], count=False)
    step = mxrec.SGDOptimizer(1.0).minimize(-item - 10 * seen)
    saver = mxrec.EmbeddingTableSaver([table])
    sess.run(mxrec.get_init_hashtable_op())
    sess.run(start)
    sess.run(step)
    # Only a later batch's plan has admitted id 2, and yet its row has been trained.
    saver.save(sess, tmp_path, 1)
    stored = dict(zip(*mxrec.read_table(tmp_path, "item")))
    assert (stored[1], stored[2]) == (1, 10)
    for _ in range(3):
        sess.run(step)
    ids, rows = sess.run(table.export())
    assert dict(zip(ids, rows[:, 0])) == {1: 11, 2: 11, 3: 1, 4: 1}


@newest_only
def test_a_bad_count_is_named(native_sess):
    table = Driver(native_sess).table
    with pytest.raises(ValueError, match="count must be true or false, got 0"):
        mxrec.embedding_lookup(table, [1], count=0)
    with pytest.raises(ValueError, match="count has the feature 'other'"):
        mxrec.embedding_lookup_many({"a": table}, {"a": [1]}, count={"other": False})
