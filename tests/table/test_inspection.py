"""describe, top, the counts of read-only lookups, and strings in place of ids."""

import collections

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import mxrec
from tests.driver import INT64_MAX, INT64_MIN, READS, Driver, run_fails

# FarmHash's Fingerprint64 of b"a" and b"b", as TensorFlow's own tests give them.
A, B = (np.uint64(each).view(np.int64) for each in (12917804110809363939, 11795596070477164822))


def by_use(counts):
    return sorted(counts.items(), key=lambda item: (-item[1], item[0]))


def pairs(ids, counts):
    return list(zip(ids.tolist(), counts.tolist()))


@pytest.mark.parametrize("tiered", [False, True], ids=["flat", "tiered"])
def test_what_a_table_tells_is_what_it_has_seen(sess, tmp_path, tiered):
    tiers = {"host_vocabulary_size": 64, "ssd_vocabulary_size": 500, "ssd_data_path": str(tmp_path)}
    driver = Driver(sess, 2, 64 if tiered else 500, min_used_times=3, **(tiers if tiered else {}))
    random, counts, times = np.random.RandomState(0), collections.Counter(), {}
    for now in range(100, 130):
        ids = random.randint(-200, 200, 50).tolist() + [INT64_MIN, INT64_MAX]
        driver.lookup(ids, now=now)
        counts.update(ids)
        times.update(dict.fromkeys(ids, now))
    rows = {key: count for key, count in counts.items() if count >= 3}
    before = driver.stats()

    asked = np.arange(-210, 210).reshape(2, -1)
    told = sess.run(driver.table.describe(asked))
    assert {each.shape for each in told.values()} == {asked.shape}
    for key, *record in zip(asked.flat, *(told[n].flat for n in ("status", "count", "last_used"))):
        waiting = [b"waiting" if key in counts else b"absent", counts[key], -1]
        assert record == ([b"present", counts[key], times[key]] if key in rows else waiting)
    for k in (0, 1, 17, 2**62):
        assert pairs(*sess.run(driver.table.top(k))) == by_use(rows)[:k]
    assert driver.stats(*READS) == dict.fromkeys(READS, 0)

    read = random.randint(-250, 250, 20_000)
    driver.read(read, padding_id=7)
    bags = tf.RaggedTensor.from_row_lengths(read[:60], [10, 0, 50])
    for weights in (None, bags.with_values(tf.ones(60))):  # Weights read each distinct row once.
        sess.run(mxrec.embedding_lookup_sparse(driver.table, bags, weights, training=False))
    seen = [*read[read != 7], *read[:60], *read[:60]]
    misses = sum(key not in rows for key in seen)
    assert driver.stats(*READS) == {"read_lookups": len(seen), "read_misses": misses}
    assert driver.stats() == before


def test_strings_are_hashed_in_every_method(sess):
    driver = Driver(sess, dim=1, weights=([5], [[0.0]]))
    table, fed = driver.table, tf.placeholder(tf.string)
    assert sess.run(mxrec.string_ids([["a"], [b"b"]])).tolist() == [[A], [B]]
    ragged = mxrec.string_ids(tf.ragged.constant([["a"], [], ["b"]]))
    assert sess.run(ragged).to_list() == [[A], [], [B]]
    assert sess.run(mxrec.string_ids(tf.SparseTensor([[1]], ["b"], [3]))).values.tolist() == [B]
    sess.run(table.upsert(np.array(["a", "b", "é"]), [[1.0], [2.0], [3.0]]))
    sess.run(table.remove("é"))
    driver.assert_holds({5: [0], A: [1], B: [2]})
    sess.run(table.remove(fed), {fed: [["a"]]})
    status = sess.run(table.describe(fed)["status"], {fed: ["a", "b"]})
    assert status.tolist() == [b"absent", b"present"]
    assert sess.run(table.describe(5)) == {"status": b"present", "count": 0, "last_used": -1}
    assert sess.run(table.describe([]))["status"].shape == (0,)


def test_bad_arguments_are_refused(native_sess):
    table = Driver(native_sess).table
    for k in (-1, 1.5, True, None, [1, 2]):
        with pytest.raises(ValueError, match='"item": k'):
            table.top(k)
    with run_fails(tf.errors.InvalidArgumentError, "k must.*-1"):
        native_sess.run(table.top(tf.constant(-1)))
    for ids in ([1.5], ["a", None], [2**64], tf.ragged.constant([["a"]]), None):
        with pytest.raises(ValueError, match='"item": ids'):
            table.describe(ids)
