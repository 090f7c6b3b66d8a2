"""The chief saves, loads and exports the servers' shards, and workers leave all that to it."""

import concurrent.futures
import json

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import mxrec
import mxrec.serving
from mxrec.checkpoint.coordination import sharing
from tests.driver import Driver, eighths, run_fails
from tests.environment import newest_only
from tests.servers.cluster import CHIEF, WORKER, View


def held(driver):
    return {key: row.tolist() for key, row in driver.contents().items()}


def stored(folder, step=None):
    ids, rows = mxrec.read_table(folder, "item", step)
    return dict(zip(ids.tolist(), rows.tolist()))


@pytest.mark.parametrize(
    "kind", ["plain", pytest.param("narrow on disk", marks=[pytest.mark.slow, newest_only])]
)
def test_saves_have_a_shard_for_each_server_and_load_anywhere(view, tmp_path, kind):
    options = {"min_used_times": 2, "max_cold_secs": 15, "on_full": "lru"}
    if kind != "plain":
        options.update(storage_dtype="bfloat16", ssd_vocabulary_size=20, ssd_data_path=tmp_path)
    folder = tmp_path / "ckpt"

    def make(sess):
        driver = Driver(sess, 2, 60, mxrec.AdamOptimizer(0.1, accumulation_steps=2), **options)
        return driver, mxrec.EmbeddingTableSaver([driver.table])

    def train(driver, *steps):
        for step in steps:
            ids = np.random.RandomState(step).randint(-20, 20, 24)
            driver.step(ids, eighths(step, 24, 2), now=10 * step)
        return held(driver)

    with view.graph(), view.session() as sess:
        driver, saver = make(sess)
        sess.run(mxrec.get_init_hashtable_op())
        train(driver, 0, 1)
        assert saver.save(sess, folder, 2, wait=False).done()
        train(driver, 2, 3, 4)
        saver.save(sess, folder, 5, incremental=True)
        assert stored(folder) == held(driver) and driver.stats("evicted")["evicted"] > 0
        (entry,) = json.loads((folder / "mxrec-5/manifest.json").read_text())["tables"]
        assert entry["base"]["step"] == 2 and len(entry["shards"]) == 2
        for shard in range(2):
            (ids,) = folder.glob(f"mxrec-2/*.0.{shard}.rows.ids.npy")
            assert set(np.load(ids) % 2) == {shard}
        url = f"memory://{tmp_path.name}"
        saver.save(sess, url, 5)
        expected = train(driver, 5, 6, 7)
        assert saver.load(sess, url) == 5
        assert train(driver, 5, 6, 7) == expected

    with tf.Graph().as_default(), tf.Session() as sess:
        driver, saver = make(sess)
        saver.load(sess, folder)
        train(driver, 5)
        saver.save(sess, tmp_path / "alone", 6, evict=False)
    with View(view.jobs, f"{view.container}b").graph(), view.session() as sess:
        driver, saver = make(sess)
        saver.load(sess, tmp_path / "alone")
        assert train(driver, 6, 7) == expected


def test_an_export_follows_the_chiefs_deltas(view, tmp_path):
    with view.graph(), view.session() as sess:
        driver = Driver(sess, 1, 10, weights=([1, 2], [[1.0], [2.0]]))
        rows = mxrec.embedding_lookup(driver.table, driver.ids)
        saver = mxrec.EmbeddingTableSaver([driver.table])
        sess.run(mxrec.get_init_hashtable_op())
        saver.save(sess, tmp_path / "ckpt", 1)
        export = tmp_path / "export"
        mxrec.export_saved_model(sess, export, {"ids": driver.ids}, {"rows": rows}, updatable=True)
        driver.upsert([3, 4], [3.0, 4.0])
        driver.remove([1])
        saver.save(sess, tmp_path / "ckpt", 2, incremental=True)
    with mxrec.serving.LiveModel(export, tmp_path / "ckpt") as live:
        live.refresh()
        assert live.predict(ids=np.arange(1, 5))["rows"].ravel().tolist() == [0, 2, 3, 4]


def counting(**options):
    """A model whose rows 1 and 2, and whose variable, each fall by 1 in a step."""
    table = mxrec.get_embedding_table("item", 1, 100, 0.0, **options)
    bias = tf.get_variable("bias", initializer=0.0)
    loss = tf.reduce_sum(mxrec.embedding_lookup(table, [1, 2])) + bias
    optimizer = tf.train.GradientDescentOptimizer(1.0, use_locking=True)
    update = optimizer.minimize(loss, tf.train.get_or_create_global_step())
    rows = mxrec.embedding_lookup(table, [1, 2], training=False)
    return update, -tf.concat([rows[:, 0], [bias]], 0)


@pytest.mark.parametrize(
    "how", ["saver", pytest.param("hook", marks=[pytest.mark.slow, newest_only])]
)
def test_a_worker_waits_for_the_chief_and_neither_loads_nor_saves(view, tmp_path, how):
    def run(view, task, steps):
        with view.graph(task):
            update, counts = counting()
            arguments = {"checkpoint_dir": str(tmp_path)}
            if how == "hook":
                arguments = {"hooks": [mxrec.CheckpointHook(tmp_path)]}
            with view.monitored(task, **arguments) as sess:
                for _ in range(steps):
                    sess.run(update)
                return sess.run(counts).tolist()

    assert run(view, CHIEF, 3) == [3] * 3
    assert run(view, WORKER, 2) == [5] * 3
    assert stored(tmp_path) == {1: [-3], 2: [-3]}
    empty = View(view.jobs, f"{view.container}b")
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        early = pool.submit(run, empty, WORKER, 0)
        assert not concurrent.futures.wait([early], 1).done
        assert run(empty, CHIEF, 0) == early.result() == [3] * 3


@pytest.mark.slow
def test_only_the_chief_warm_starts_and_a_new_chief_starts_anew(view, tmp_path):
    def run(task, source=None, **arguments):
        with view.graph(task):
            update, counts = counting()
            if source:
                tf.train.warm_start(source)
            with view.monitored(task, **arguments) as sess:
                sess.run(update)
                return sess.run(counts).tolist()

    assert run(CHIEF, checkpoint_dir=str(tmp_path)) == [1] * 3
    assert run(WORKER) == [2] * 3
    assert [run(task, str(tmp_path)) for task in (CHIEF, WORKER)] == [[2] * 3, [3] * 3]
    assert run(CHIEF) == [1] * 3


def test_a_table_that_a_restore_left_out_stays_closed_to_workers(view, tmp_path):
    def build(task):
        with view.graph(task) as graph:
            table = mxrec.get_embedding_table("item", 1, 8, weights=[[1.0], [2.0]])
            tf.get_variable("bias", [])
            savers = tf.train.Saver(), mxrec.EmbeddingTableSaver([table])
            rows = mxrec.embedding_lookup(table, [0, 1], training=False)
            start = tf.global_variables_initializer(), mxrec.get_init_hashtable_op()
            return view.session(task), rows, savers, start, graph

    chief, own_rows, (saver, table_saver), start, _ = build(CHIEF)
    worker, rows, *_ = build(WORKER)
    with chief, worker:
        chief.run(start)
        table_saver.save(chief, tmp_path / "tables", 0)
        saver.restore(chief, saver.save(chief, str(tmp_path / "model")))
        with run_fails(tf.errors.FailedPreconditionError, "but its rows were not"):
            chief.run(own_rows)
        with run_fails(tf.errors.AbortedError, "the chief is initializing or loading"):
            worker.run(rows)
        table_saver.load(chief, tmp_path / "tables")
        assert worker.run(rows).tolist() == [[1], [2]]


@pytest.mark.slow
def test_a_folder_that_the_servers_do_not_share_needs_an_unsharded_saver(
    view, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sharing, "SHARING_SECS", 0)
    with view.graph(), view.session() as sess:
        update, counts = counting()
        sess.run([tf.global_variables_initializer(), mxrec.get_init_hashtable_op()])
        with pytest.raises(ValueError, match="does not see them.*sharded=False"):
            tf.train.Saver(sharded=True).save(sess, "./model")
        saver = tf.train.Saver(sharded=False)
        for path in ("./model", f"memory://{tmp_path.name}/model"):
            prefix = saver.save(sess, path)
            sess.run(update)
            saver.restore(sess, prefix)
            assert sess.run(counts).tolist() == [0] * 3
