"""Three ranks save, two load and save on, and one loads. Failures reach every rank."""

import contextlib
import errno
import os
import shutil
import signal
from unittest import mock

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import mxrec
from mxrec.checkpoint import CheckpointHook, EmbeddingTableSaver, latest_step, read_table
from mxrec.checkpoint.coordination import sharing
from mxrec.checkpoint.load import loading
from mxrec.embedding.table.table import inner_of
from mxrec.format import files
from tests import model
from tests.checkpoint.jobs import CHURN, Job, base_step, batch, bits_of, model_after, names_in
from tests.distributed.cases import session, start
from tests.distributed.launch import launch
from tests.driver import assert_close
from tests.environment import newest_only

pytestmark = [newest_only, pytest.mark.slow]


class Pair:
    """Two tables that are given the same batches, each split among the ranks."""

    def __init__(self, sess, strategies=("MP", "DP")):
        self.sess = sess
        self.jobs = [
            Job(sess, 120, name=name, distribution_strategy=strategy, initializer=0.5, **CHURN)
            for name, strategy in zip("ab", strategies)
        ]
        self.saver = EmbeddingTableSaver([job.table for job in self.jobs])

    def train(self, step):
        mine = slice(mxrec.get_rank_id(), None, mxrec.get_rank_size())
        ids, gradients, now = batch(step)
        for job in self.jobs:
            job.step(ids[mine], gradients[mine], now)

    def train_and_save(self, folder, steps):
        for step in steps:
            self.train(step)
            if step % 2 == 0:
                self.saver.save(self.sess, folder, step, incremental=True)

    def state(self):
        return [(job.bits(), job.counters()) for job in self.jobs]


def failure(call, *arguments, **keywords):
    try:
        call(*arguments, **keywords)
    except Exception as error:
        return f"{type(error).__name__}: {error}"


def on_rank(rank, patch):
    return patch if mxrec.get_rank_id() == rank else contextlib.nullcontext()


def three_ranks(root):
    start(log_level="ERROR")
    rank, folder, seen = mxrec.get_rank_id(), root / "ckpt", {}
    with session() as sess:
        pair = Pair(sess)
        save, load = pair.saver.save, pair.saver.load
        pair.train_and_save(folder, range(1, 5))
        pair.train(5)
        full = mock.patch.object(
            files.ArrayWriter, "append", side_effect=OSError(errno.ENOSPC, "x")
        )
        with on_rank(2, full):
            seen["full disk"] = failure(save, sess, folder, 5, incremental=True, evict=False)
        seen["other step"] = failure(save, sess, folder, 5 + rank // 2)
        seen["bad step"] = failure(save, sess, folder, -1 if rank == 1 else 5)
        with mock.patch.object(sharing, "SHARING_SECS", 0):
            seen["unshared save"] = failure(save, sess, root / f"own-{rank}", 5)
            seen["unshared load"] = failure(load, sess, root / "none" if rank == 1 else folder)
        seen["latest"] = latest_step(folder)
        pair.train_and_save(folder, [6])
        seen["state"] = pair.state()

        pair.train(7)
        steady = pair.state()
        with on_rank(1, mock.patch.object(loading, "verify_files", side_effect=ValueError("bad"))):
            seen["damage"] = failure(load, sess, folder)
        seen["untouched"] = pair.state() == steady
        with on_rank(2, mock.patch.object(loading._Reader, "restore", side_effect=OSError("x"))):
            seen["late failure"] = failure(load, sess, folder)
        seen["emptied"] = pair.jobs[0].size() == 0
        load(sess, folder)
        pair.train(7)
        seen["resumed"] = pair.state() == steady

    with session() as sess:
        job = Job(sess, max_cold_secs=100)
        job.lookup(range(6), now=0)
        contents = type(inner_of(job.table).store.contents(sess))
        with on_rank(2, mock.patch.object(contents, "clock", return_value=101)):
            job.save(root / "clocks", 1)
        seen["evicted by one clock"] = job.size() == 0

    with session() as sess:  # One rank cannot make a delta, so none may.
        job = Job(sess, min_used_times=2)
        job.lookup([0, 0, 1, 2, 5, 8] if rank == 0 else [])
        job.save(root / "mixed", 1)
    with session() as sess:
        job = Job(sess, min_used_times=2, admission_capacity=3)
        job.load(root / "mixed")
        job.save(root / "mixed", 2, incremental=True)
    return seen


def hooked_steps(folder, last_step, sigterm_at=None, **options):
    with tf.Graph().as_default():
        step = tf.train.get_or_create_global_step()
        table = mxrec.get_embedding_table("item", 1, 10, initializer=0.0)
        loss = -mxrec.embedding_lookup(table, [0, 1])
        update = mxrec.SGDOptimizer(1.0).minimize(loss, step)
        hooks = [CheckpointHook(folder, **options), tf.train.StopAtStepHook(last_step=last_step)]
        steps = 0
        with tf.train.MonitoredTrainingSession(hooks=hooks) as sess:
            while not sess.should_stop():
                if steps == sigterm_at and mxrec.get_rank_id() == 1:
                    os.kill(os.getpid(), signal.SIGTERM)
                sess.run(update)
                steps += 1
    return steps


def paired_steps(folder):
    """Saves three steps with `mxrec.Saver`, and goes back to the second."""
    rank = mxrec.get_rank_id()
    with session() as sess:
        job = Job(sess, initializer=0.5, **CHURN)
        with sess.graph.as_default():
            own = tf.Variable(0, trainable=False)
            saver = mxrec.Saver(max_to_keep=2, full_every=2)
        for step in range(1, 7):
            ids, gradients, now = batch(step)
            job.step(ids[rank::2], gradients[rank::2], now)
            own.load(step + 100 * rank, sess)
            if step % 2 == 0:
                saver.save(sess, folder / "model", step)
        refusal = failure(saver.save, sess, folder / "model", 7 + rank)
        saver.restore(sess, folder / "model-4")
        return refusal, sess.run(own), job.contents()


def stock_steps(folder):
    """A stock saver on all ranks, then on rank 0 beside a table saver, and then on rank 0 alone."""
    rank, seen = mxrec.get_rank_id(), {}
    with tf.Graph().as_default(), tf.Session() as sess:
        table, weight = mxrec.get_embedding_table("item", 1, 4), tf.Variable(float(rank))
        dense, options = tf.train.Saver(), {"write_meta_graph": False}
        sess.run([weight.initializer, tf.tables_initializer()])
        sess.run(table.upsert([rank], [[rank + 5.0]]))
        seen["drift"] = failure(dense.save, sess, str(folder / "both"), 1, **options)
        weight.load(2, sess)
        prefix = dense.save(sess, str(folder / "both"), 1, **options)
        sess.run(table.clear())
        dense.restore(sess, prefix)
        seen["rows"] = sess.run(table.export())[1].tolist()
        sparse = EmbeddingTableSaver([table])
        if rank == 0:
            dense.save(sess, str(folder / "dense"), 2, **options)
        sparse.save(sess, folder, 2)
    with tf.Graph().as_default(), tf.Session() as sess:
        mxrec.get_embedding_table("item", 1, 4)
        sess.run([tf.Variable(1.0).initializer, tf.tables_initializer()])
        if rank == 0:  # The other rank goes on to exit.
            seen["alone"] = failure(tf.train.Saver().save, sess, str(folder / "alone"))
    return seen


def keras_statistic(folder):
    """What the callback stores of a weight that is not trained, and is each rank's number."""
    import keras

    from mxrec.keras.callbacks import Checkpoint

    norm = keras.layers.BatchNormalization()
    built = keras.Sequential(
        [keras.Input((), dtype="int64"), mxrec.keras.layers.Embedding(1, 4), norm]
    )
    built.compile(mxrec.keras.Optimizer("sgd"), "mse", run_eagerly=True)
    differ = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda *_: norm.moving_mean.assign([float(mxrec.get_rank_id())])
    )
    built.fit(np.int64([0, 1]), np.ones(2), callbacks=[differ, Checkpoint(folder)], verbose=0)
    Checkpoint(folder).restore(built)
    return norm.moving_mean.numpy().tolist()


def two_ranks(root):
    start(log_level="ERROR")
    with session() as sess:
        pair = Pair(sess, ("DP", "MP"))
        seen = {"step": pair.saver.load(sess, root / "ckpt"), "loaded": pair.state()}
        pair.train_and_save(root / "ckpt", range(7, 11))
        for step in (12, 14):  # The second save waits for the first, and steps run beside both.
            pair.train(step - 1), pair.train(step)
            pair.saver.save(sess, root / "beside", step, incremental=True, wait=False)
        pair.train(15)
    seen["hooked"] = [hooked_steps(root / "hooked", last, save_secs=0) for last in (2, 3)]
    seen["pre-empted"] = [
        hooked_steps(root / "pre-empted", 5, sigterm_at, save_on_sigterm=sigterm_at is not None)
        for sigterm_at in (2, None)
    ]
    seen["paired"] = paired_steps(root / "paired")
    seen["statistic"] = keras_statistic(root / "keras")
    seen["stock"] = stock_steps(root / "stock")
    return seen


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("ranks")


@pytest.fixture(scope="module")
def on_three(root):
    return launch(3, three_ranks, root).results()


@pytest.fixture(scope="module")
def on_two(root, on_three):
    return launch(2, two_ranks, root).results()


def test_three_ranks_store_what_one_would_and_resume_bit_for_bit(root, on_three):
    for name in "ab":
        assert_stores(root / "ckpt", name, model_after(6).contents(), 6)
    assert [base_step(root / "ckpt", 6, table) for table in (0, 1)] == [4, 4]
    assert len(list(root.glob("ckpt/mxrec-2/*.rows.ids.npy"))) == 3 + 1
    assert all(seen["resumed"] for seen in on_three)


def test_two_ranks_each_get_their_ids_whatever_the_strategy_was(root, on_three, on_two):
    rows, counters = on_three[0]["state"][1]
    for rank, seen in enumerate(on_two):
        copy, (shard, _) = seen["loaded"]
        assert seen["step"] == 6 and copy == (rows, counters)
        assert shard == {key: row for key, row in rows.items() if key % 2 == rank}
    assert {key: sum(seen["loaded"][1][1][key] for seen in on_two) for key in counters} == counters


def test_one_rank_goes_on_from_a_chain_that_three_and_two_wrote(root, on_two, sess, tmp_path):
    folder = tmp_path / "ckpt"
    shutil.copytree(root / "ckpt", folder)
    assert [base_step(folder, step) for step in (4, 6, 8, 10)] == [2, 4, 6, 8]
    pair, expected = Pair(sess), model_after(12)
    assert pair.saver.load(sess, folder) == 10
    pair.train_and_save(folder, [11, 12])
    for job in pair.jobs:
        job.assert_holds(expected.contents())
        assert job.stats(*model.COUNTERS) == expected.counters
        assert bits_of(*read_table(folder, job.table.name)) == job.bits()


@pytest.mark.parametrize(
    "case, kind, words",
    [
        ("full disk", "OSError", "[Errno 28]"),
        ("other step", "ValueError", "global_step must be the same on all ranks, got 5 on rank 0"),
        ("bad step", "ValueError", "got -1"),
        ("unshared save", "ValueError", "the ranks do not share the folder"),
        ("unshared load", "ValueError", "rank 1 does not see"),
        ("damage", "ValueError", "bad"),
        ("late failure", "RuntimeError", "the table is left empty"),
    ],
)
def test_a_failure_on_one_rank_is_raised_on_all(on_three, case, kind, words):
    for seen in on_three:
        assert seen[case].startswith(kind) and words in seen[case]


def test_failures_leave_all_ranks_alike_and_no_files(root, on_three):
    assert all(seen["latest"] == 4 and seen["untouched"] and seen["emptied"] for seen in on_three)
    assert names_in(root / "own-0") == [] and not (root / "ckpt" / "mxrec-5").exists()


def test_all_ranks_evict_by_the_latest_clock(on_three):
    assert all(seen["evicted by one clock"] for seen in on_three)


def test_a_save_is_whole_on_all_ranks_if_it_must_be_on_one(root, on_three):
    assert base_step(root / "mixed", 2) is None
    assert read_table(root / "mixed", "item")[0].tolist() == [0]


def test_the_hook_resumes_on_two_ranks(root, on_two):
    assert [seen["hooked"] for seen in on_two] == [[2, 1], [2, 1]]
    np.testing.assert_array_equal(read_table(root / "hooked", "item")[1], [[6], [6]])


def test_sigterm_to_one_rank_saves_and_stops_both(root, on_two):
    assert [seen["pre-empted"] for seen in on_two] == [[3, 2], [3, 2]]
    np.testing.assert_array_equal(read_table(root / "pre-empted", "item")[1], [[10], [10]])


def assert_stores(path, name, expected, step=None):
    keys, values = read_table(path, name, step)
    assert sorted(keys) == sorted(expected)
    assert_close(values, [expected[key] for key in keys.tolist()])


def test_two_ranks_save_beside_training(root, on_two):
    for name in "ab":
        for step in (12, 14):
            assert_stores(root / "beside", name, model_after(step).contents(), step)
    assert base_step(root / "beside", 14) == 12


def test_two_ranks_keep_pairs_with_the_variables_of_the_first(root, on_two):
    expected = model_after(4).contents()
    for rank, (refusal, variable, rows) in enumerate(seen["paired"] for seen in on_two):
        assert "global_step must be the same on all ranks" in refusal and variable == 4
        assert sorted(rows) == sorted(key for key in expected if key % 2 == rank)
        assert_close(list(rows.values()), [expected[key] for key in rows])
    latest = tf.train.latest_checkpoint(str(root / "paired"))
    assert_stores(latest, "item", model_after(6).contents())
    assert not (root / "paired" / "model-2.index").exists()


def test_the_keras_callback_stores_the_mean_of_the_ranks_statistics(on_two):
    assert [seen["statistic"] for seen in on_two] == [[0.5], [0.5]]


def test_a_stock_saver_takes_all_shards_along_unless_they_are_claimed(root, on_two):
    for rank, seen in enumerate(each["stock"] for each in on_two):
        assert "different values" in seen["drift"] and seen["rows"] == [[rank + 5]]
    assert [path.name[:6] for path in root.glob("stock/*.mxrec")] == ["both-1"]
    assert "mxrec.EmbeddingTableSaver" in on_two[0]["stock"]["alone"]
    assert not list(root.glob("stock/alone*"))
