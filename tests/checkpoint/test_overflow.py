"""Loads into a table that is smaller than its checkpoint."""

import collections

import pytest
import tensorflow.compat.v1 as tf

import mxrec
from tests.checkpoint.jobs import base_step, batch, bits_of


def best(steps, policy, most):
    """The ids to keep after those steps' batches."""
    counts, last = collections.Counter(), {}
    for step in steps:
        ids = batch(step)[0].tolist()
        counts.update(ids)
        last.update(dict.fromkeys(ids, step))
    first, second = (counts, last) if policy == "lfu" else (last, counts)
    return sorted(counts, key=lambda key: (-first[key], -second[key], key))[:most]


@pytest.mark.parametrize("policy", ["lru", "lfu"])
def test_the_best_rows_go_on_with_their_state(new_job, small_chunks, tmp_path, policy):
    large, small = new_job(), new_job(20)
    for step in range(1, 6):
        large.train(step)
        large.save(tmp_path, step, incremental=True)
    with pytest.raises(ValueError, match='room for 20.*on_overflow="lru" or "lfu"'):
        small.load(tmp_path)
    small.saver.load(small.sess, tmp_path, on_overflow=policy)
    kept = best(range(1, 6), policy, 20)
    assert small.keys() == set(kept)
    assert small.stats("evicted") == {"evicted": large.size() - 20}
    for job in (large, small):
        job.step(kept, batch(0)[1][:20])
    assert small.bits().items() <= large.bits().items()

    small.save(tmp_path, 6, incremental=True)  # A delta would bring the other rows back.
    assert base_step(tmp_path, 6) is None
    assert bits_of(*mxrec.read_table(tmp_path, "item")) == small.bits()
    small.saver.load(small.sess, tmp_path, on_overflow=policy)
    small.save(tmp_path, 7, incremental=True)
    assert base_step(tmp_path, 7) == 6


def test_a_table_with_a_disk_and_bfloat16_keeps_what_all_tiers_hold(native_job, tmp_path):
    large = native_job()
    large.train(1, 2, 3)
    large.save(tmp_path / "large", 3)
    tiers = {"host_vocabulary_size": 4, "ssd_vocabulary_size": 12, "ssd_data_path": str(tmp_path)}
    small = native_job(4, storage_dtype="bfloat16", **tiers)
    small.saver.load(small.sess, tmp_path / "large", on_overflow="lfu")
    assert small.keys() == set(best([1, 2, 3], "lfu", 20))
    with pytest.raises(ValueError, match="on_overflow.*'default'"):
        small.saver.load(small.sess, tmp_path / "large", on_overflow="default")


def test_the_saver_and_the_hook_take_it(start, tmp_path):
    start()
    ids = [5, 6, 6, 7, 7, 7]

    def model(size):
        table = mxrec.get_embedding_table("item", 2, size)
        loss = tf.reduce_sum(mxrec.embedding_lookup(table, ids))
        step = tf.train.get_or_create_global_step()
        return table.top(9)[0], mxrec.SGDOptimizer(0.1).minimize(loss, step)

    with tf.Graph().as_default():
        _, train = model(3)
        with tf.train.MonitoredSession(hooks=[mxrec.CheckpointHook(tmp_path)]) as sess:
            sess.run(train)
    with tf.Graph().as_default():
        kept, _ = model(2)
        hook = mxrec.CheckpointHook(tmp_path, on_overflow="lfu")
        savers = mxrec.Saver(), mxrec.Saver(on_overflow="lfu")
        for saver, arguments in zip(savers, [{"on_overflow": "lfu"}, {}]):
            with tf.Session() as sess:
                saver.restore(sess, tmp_path / "mxrec-dense-1", **arguments)
                assert sess.run(kept).tolist() == [7, 6]
        with tf.train.MonitoredSession(hooks=[hook]) as sess:
            assert sess.run(kept).tolist() == [7, 6]


def test_a_checkpoint_at_a_url_shrinks(native_job, bucket):
    large, small = native_job(), native_job(20)
    large.train(1, 2)
    large.save(bucket, 2)
    small.saver.load(small.sess, bucket, on_overflow="lru")
    assert small.keys() == set(best([1, 2], "lru", 20))
