"""Workers, servers and chiefs are killed, as real processes."""

import concurrent.futures
import dataclasses
import threading
from unittest import mock

import pytest
import tensorflow.compat.v1 as tf

import mxrec
from mxrec.runtime import state
from mxrec.sharding.servers.shard import Client
from tests.driver import run_fails
from tests.servers.cluster import CHIEF, FAR_WORKER, PATIENCE_SECS, WORKER, Task, wait_until
from tests.servers.test_saving import counting, stored

pytestmark = pytest.mark.slow


def train_for_ever(view, report):
    with view.graph(FAR_WORKER):
        update, counts = counting()
        with view.monitored(FAR_WORKER) as sess:
            report(sess.run(counts).tolist())
            while True:
                sess.run(update)


def test_the_others_go_on_without_a_killed_worker_which_then_joins_again(view):
    with view.graph():
        update, counts = counting()
        with view.monitored() as sess:
            for _ in range(2):
                before = sess.run(counts)
                worker = Task(view, FAR_WORKER, train_for_ever)
                try:
                    assert min(worker.next_report()) >= before.min()
                    wait_until(lambda before=before: min(sess.run(counts) - before) > 5)
                finally:
                    worker.kill()
                before = sess.run(counts)
                for _ in range(20):
                    sess.run(update)
                # The killed worker's last step may have been under way.
                assert set(sess.run(counts) - before) <= {20, 21}


@pytest.mark.parametrize("how", ["saver", "hook"])
def test_the_job_resumes_from_its_checkpoint_when_a_server_restarts(cluster, view, tmp_path, how):
    sessions = []
    for task in (CHIEF, WORKER):
        with view.graph(task):
            update, counts = counting()
            arguments = {"checkpoint_dir": str(tmp_path), "save_checkpoint_steps": 5}
            if how == "hook":
                arguments = {"hooks": [mxrec.CheckpointHook(tmp_path, save_steps=5)]}
            graph, sess = tf.get_default_graph(), view.monitored(task, **arguments)
        sessions.append((graph, sess, update, counts))

    def run(task, steps):
        graph, sess, update, counts = sessions[task]
        with graph.as_default():
            for _ in range(steps):
                sess.run(update)
            return sess.run(counts).tolist()

    assert run(0, 6) == [6] * 3 and run(1, 2) == [8] * 3
    cluster.restart_server(1)
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        worker = pool.submit(run, 1, 0)
        assert not concurrent.futures.wait([worker], 2).done
        assert run(0, 0) == worker.result(PATIENCE_SECS) == [5] * 3
    assert run(1, 1) == [6] * 3
    for graph, sess, *_ in reversed(sessions):
        with graph.as_default():
            sess.close()
    assert stored(tmp_path) == {1: [-6], 2: [-6]}


def test_a_restarted_server_refuses_old_handles_and_its_shard_needs_a_load(cluster, view, tmp_path):
    with view.graph():
        table = mxrec.get_embedding_table("item", 1, 8)
        saver, store = mxrec.EmbeddingTableSaver([table]), table._inner.store
        rows = mxrec.embedding_lookup(table, [1, 2], training=False)
        with view.session() as sess:
            sess.run(mxrec.get_init_hashtable_op())
            sess.run(table.upsert([1, 2], [[1.0], [2.0]]))
            saver.save(sess, tmp_path, 0)
            handles = sess.run(store.locator).tolist()
        cluster.restart_server(1)
        with view.session() as sess:
            sess.run(mxrec.get_init_hashtable_op())
            for wrong in (handles, handles[::-1]):
                with run_fails(tf.errors.FailedPreconditionError, "no table has the handle"):
                    store.contents(sess, wrong).is_as_new()
            with run_fails(tf.errors.FailedPreconditionError, "has lost its share of the rows"):
                sess.run(rows)
            saver.load(sess, tmp_path)
            assert sess.run(rows).tolist() == [[1], [2]]


def stall(view, report, command, folder, timeout_secs):
    """Saves and then loads, but stops for good before its first request of that kind."""
    call, runtime = Client.call, state.current()
    config = dataclasses.replace(runtime.config, timeout_secs=timeout_secs)
    state.install(dataclasses.replace(runtime, config=config))

    def stalling(self, sess, server, handle, name, **arguments):
        if name == command:
            report("stalled")
            threading.Event().wait()
        return call(self, sess, server, handle, name, **arguments)

    with view.graph(FAR_WORKER), view.session(FAR_WORKER) as sess:
        counting()
        saver = mxrec.EmbeddingTableSaver(mxrec.get_existing_tables())
        with mock.patch.object(Client, "call", stalling):
            saver.save(sess, folder, 1)
            saver.load(sess, folder)


def test_a_task_that_dies_in_a_save_or_a_load_leaves_no_shard_locked(view, tmp_path):
    def die_at(command, timeout_secs=10_000):
        task = Task(view, FAR_WORKER, stall, command, tmp_path, timeout_secs)
        try:
            assert task.next_report() == "stalled"
        finally:
            task.kill()

    options = tf.RunOptions(timeout_in_ms=1000 * PATIENCE_SECS)
    with view.graph(), view.session() as sess:
        update, counts = counting()
        (table,) = mxrec.get_existing_tables()
        saver = mxrec.EmbeddingTableSaver([table])
        sess.run([tf.global_variables_initializer(), mxrec.get_init_hashtable_op()])
        sess.run(update)
        die_at("read")
        sess.run(update, options=options)
        saver.save(sess, tmp_path, 0)
        assert stored(tmp_path) == {1: [-2], 2: [-2]}

        die_at("commit_restore")
        with run_fails(tf.errors.AbortedError, "the chief is initializing or loading"):
            sess.run(counts, options=options)
        saver.load(sess, tmp_path)
        assert sess.run(counts).tolist() == [2] * 3

        def has_expired():
            try:
                return table._inner.store.contents(sess).is_interrupted()
            except tf.errors.AbortedError:
                return False

        die_at("commit_restore", timeout_secs=3)
        wait_until(has_expired)
        sess.run(mxrec.get_init_hashtable_op())
        with run_fails(tf.errors.FailedPreconditionError, "stopped halfway; load it again"):
            sess.run(counts, options=options)
        saver.load(sess, tmp_path)
        assert sess.run(counts).tolist() == [2] * 3


def test_the_chief_restores_again_if_a_server_restarts_in_its_restore(cluster, view, tmp_path):
    call, restarted = Client.call, []

    def failing(self, sess, server, handle, command, **arguments):
        if command == "put" and server.endswith("1") and not restarted:
            restarted.append(cluster.restart_server(1))
        return call(self, sess, server, handle, command, **arguments)

    for expected in (1, 2):
        with view.graph(), mock.patch.object(Client, "call", failing):
            update, counts = counting()
            with view.monitored(checkpoint_dir=str(tmp_path)) as sess:
                sess.run(update)
                assert sess.run(counts).tolist() == [expected] * 3
    assert restarted
