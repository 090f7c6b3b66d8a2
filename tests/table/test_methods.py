"""size, export, upsert, remove, clear, stats and summary."""

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import mxrec
from tests import model
from tests.driver import INT64_MAX, INT64_MIN, READS, Driver, assert_close, eighths, run_fails
from tests.environment import needs_eager

STATS = {"size", "capacity", "bytes", "host_hits", "ssd_hits", *model.COUNTERS}


def test_a_new_table_is_empty(sess):
    driver = Driver(sess, dim=3, size=5)
    keys, values = driver.table.export()
    assert (keys.dtype, keys.shape.as_list()) == (tf.int64, [None])
    assert (values.dtype, values.shape.as_list()) == (tf.float32, [None, 3])
    assert driver.contents() == {}
    assert driver.size() == 0
    stats = driver.stats()
    assert stats.pop("bytes") >= 5 * 3 * 4
    assert stats == dict(dict.fromkeys(STATS - {"bytes"}, 0), capacity=5)


def test_every_int64_is_an_id(sess):
    ids = [0, -1, 1, INT64_MIN, INT64_MAX, INT64_MIN + 1, INT64_MAX - 1, 2**32, 2**32 - 1]
    driver = Driver(sess, dim=1, size=len(ids), default_value=-9.0)
    assert (driver.read(ids) == -9).all()
    driver.upsert(ids, np.arange(len(ids)))
    assert driver.lookup(ids).ravel().tolist() == list(range(len(ids)))
    driver.remove(ids[:5])
    assert driver.keys() == set(ids[5:])


def test_upsert_bypasses_admission_and_the_last_repeat_wins(sess):
    driver = Driver(sess, dim=1, size=2, min_used_times=5)
    driver.upsert([7, 8, 7, 7], [1, 2, 3, 4])
    driver.assert_holds({7: [4], 8: [2]})
    driver.upsert([8], [5])
    assert driver.lookup([7, 8]).tolist() == [[4], [5]]
    assert driver.stats("size", "admitted") == {"size": 2, "admitted": 0}


def test_the_last_repeat_wins_in_a_large_upsert(sess):
    keys = np.random.RandomState(0).randint(0, 50, 30_000)
    driver = Driver(sess, dim=1, size=50)
    driver.upsert(keys, np.arange(len(keys)))
    driver.assert_holds({key: [place] for place, key in enumerate(keys.tolist())})


@pytest.mark.parametrize("on_full", ["default", "lru", "lfu", "error"])
def test_an_upsert_that_cannot_fit_fails_whole(sess, on_full):
    driver = Driver(sess, dim=1, size=3, on_full=on_full)
    driver.upsert([1, 2], [10, 20])
    with run_fails(tf.errors.ResourceExhaustedError, '"item"'):
        driver.upsert([1, 3, 4], [11, 30, 40])
    driver.assert_holds({1: [10], 2: [20]})


def test_upsert_keeps_a_rows_optimizer_state(sess):
    driver = Driver(sess, 1, 2, mxrec.MomentumOptimizer(1.0, 0.5), initializer=0.0)
    driver.step([1], [4])
    driver.upsert([1], [10])
    driver.step([1], [0])
    driver.assert_holds({1: [8]})


def test_methods_take_lists_arrays_and_int32(sess):
    driver = Driver(sess)
    sess.run(driver.table.upsert([1, 2**40], [[1, 2], [3, 4]]))
    sess.run(driver.table.upsert(np.int32([5, 6]), np.ones((2, 2))))
    sess.run(driver.table.remove(tf.constant([6], tf.int32)))
    sess.run(driver.table.remove([]))
    driver.assert_holds({1: [1, 2], 2**40: [3, 4], 5: [1, 1]})


def test_methods_refuse_bad_arguments_as_they_are_built(runtime, graph):
    table = mxrec.get_embedding_table("item", 2, 8)
    for argument, call in [
        ("values", lambda: table.upsert([1], [[1.0, 2.0, 3.0]])),
        ("values", lambda: table.upsert([1, 2], [[1.0, 2.0]])),
        ("values", lambda: table.upsert([1], [["a", "b"]])),
        ("keys", lambda: table.upsert([1.5], [[1.0, 2.0]])),
        ("keys", lambda: table.remove(["a", 1])),
        ("keys", lambda: table.remove(None)),
        ("keys", lambda: table.remove([2**63])),
        ("now", lambda: table.evict(1.5)),
        ("now", lambda: table.evict(True)),
        ("now", lambda: table.evict([1, 2])),
    ]:
        with pytest.raises(ValueError, match=argument):
            call()


def test_upsert_checks_shapes_that_only_the_run_reveals(sess):
    driver = Driver(sess)
    values = tf.placeholder(tf.float32)
    upsert = driver.table.upsert(driver.ids, values)
    for shape in [(1, 2), (3, 2), (2, 3), (4, 1), (0, 2), ()]:
        with pytest.raises(tf.errors.InvalidArgumentError):
            sess.run(upsert, {driver.ids: [1, 2], values: np.ones(shape)})
    assert driver.size() == 0


def test_remove_ignores_absent_and_repeated_keys(sess):
    driver = Driver(sess, dim=1, size=3, on_full="default")
    driver.upsert([1, 2, 3], [1, 2, 3])
    driver.remove([2, 2, 9])
    driver.lookup([4, 5])
    assert driver.keys() == {1, 3, 4}
    assert driver.stats("evicted") == {"evicted": 0}


@pytest.mark.parametrize("how", ["remove", "clear"])
def test_dropping_forgets_counts(sess, how):
    driver = Driver(sess, min_used_times=2)
    driver.lookup([1, 1, 2])
    driver.remove([1, 2]) if how == "remove" else driver.clear()
    driver.lookup([1, 2])
    assert driver.keys() == set()
    driver.lookup([1, 2])
    assert driver.keys() == {1, 2}


@pytest.mark.parametrize("how", ["remove", "clear", "evict", "replace"])
def test_a_reused_slot_inherits_nothing(sess, how):
    optimizer = mxrec.AdamWOptimizer(0.1, bias_correction="row")
    driver = Driver(sess, 5, 1, optimizer, initializer=1.0, max_cold_secs=1, on_full="lru")
    for seed in range(3):
        driver.step([1], eighths(seed, 1, 5), now=100)
    drop = {"remove": lambda: driver.remove([1]), "clear": driver.clear, "replace": lambda: None}
    drop.get(how, lambda: driver.evict(200))()

    gradient = eighths(9, 1, 5)
    assert_close(driver.step([2], gradient, now=200), np.ones((1, 5)))
    driver.assert_holds({2: model.adamw(0.1)(np.ones(5), gradient[0], {}, 1)})


def test_an_upserted_row_starts_with_fresh_optimizer_state(sess):
    driver = Driver(sess, 1, 1, mxrec.AdagradOptimizer(1.0, initial_accumulator_value=9.0))
    driver.step([1], [100])
    driver.remove([1])
    driver.upsert([2], [0])
    driver.step([2], [4])
    driver.assert_holds({2: [-4 / 5]})


def test_stats_count_occurrences_and_rows(sess):
    driver = Driver(sess, size=2, min_used_times=2, max_cold_secs=1, on_full="default")
    driver.lookup([1, 1, 1, 2, 0], now=10, padding_id=0)
    driver.lookup([1, 1, 2, 3, 3, 3, 4], now=10, padding_id=0)
    driver.read([1, 5])
    driver.evict(20)
    expected = {
        "lookups": 11,
        "hits": 2,
        "admitted": 2,
        "rejected": 2,
        "overflowed": 3,
        "evicted": 2,
        "size": 0,
    }
    assert driver.stats(*expected) == expected


def test_summary_reports_the_stats_under_the_tables_name(sess):
    driver = Driver(sess)
    driver.lookup([1, 1, 2])
    summary = tf.Summary.FromString(sess.run(driver.table.summary()))
    assert all("item" in value.tag for value in summary.value)
    reported = {value.tag.split("/")[-1]: value.simple_value for value in summary.value}
    assert reported.keys() == {*STATS, *READS}
    assert reported == pytest.approx(driver.stats(*reported))


def test_methods_obey_control_dependencies(sess):
    table = Driver(sess, dim=1).table
    sizes = [table.size()]
    for change in [lambda: table.upsert([1, 2], [[1.0], [2.0]]), lambda: table.remove([1])]:
        with tf.control_dependencies(sizes), tf.control_dependencies([change()]):
            sizes.append(table.size())
    assert sess.run(sizes) == [0, 2, 1]


@needs_eager
def test_eager_methods_act_at_once(start):
    start(backend="native")
    table = mxrec.get_embedding_table("item", 2, 4, max_cold_secs=10)
    table.upsert([1, 2, 3], [[1, 1], [2, 2], [3, 3]])
    table.remove([2])
    assert int(table.size()) == int(table.stats()["size"]) == 2
    keys, values = table.export()
    assert dict(zip(keys.numpy(), values.numpy()[:, 0])) == {1: 1, 3: 3}
    assert int(table.evict(2**40)) == 2
    table.upsert([1], [[1, 1]])
    table.clear()
    assert int(table.size()) == 0
    assert mxrec.get_embedding_table("item", 2, 4, max_cold_secs=10) is not table
