"""A table that was not restored, or is not being trained, says so once. Others say nothing."""

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import mxrec
from tests.driver import Driver


def assert_one(warnings, *words):
    assert len(warnings) == 1, warnings
    assert all(word in warnings[0] for word in ('table "item"', *words)), warnings


def test_reading_a_table_that_nothing_has_filled_warns(sess, warnings_logged):
    driver = Driver(sess)
    driver.contents(), driver.stats()
    assert warnings_logged == []
    for _ in range(3):
        driver.read([1])
    assert_one(warnings_logged, "never trained, loaded or upserted", "mxrec.Saver")


def test_so_does_exporting_it(sess, tmp_path, warnings_logged):
    driver = Driver(sess)
    rows = mxrec.embedding_lookup(driver.table, driver.ids, training=False)
    mxrec.export_saved_model(sess, tmp_path / "export", {"ids": driver.ids}, {"rows": rows})
    assert_one(warnings_logged, "never trained, loaded or upserted", "export")


def test_reading_a_table_that_was_filled_in_any_way_does_not(sess, tmp_path, warnings_logged):
    trained, upserted, loaded = (Driver(sess, name=name) for name in "abc")
    trained.lookup([1])
    upserted.upsert([1], [1, 2])
    saver = mxrec.EmbeddingTableSaver([loaded.table])
    saver.save(sess, tmp_path, 0)
    saver.load(sess, tmp_path)
    trained.clear()
    for driver in (trained, upserted, loaded, Driver(sess, weights=[[1, 2]])):
        driver.read([1])
    assert warnings_logged == []


def train_in(folder, steps, *, hook=False, counts=True, lookups=1, **arguments):
    """One process of a job. If it `counts`, the table's optimizer is given the global step."""
    with tf.Graph().as_default():
        table = mxrec.get_embedding_table("item", 1, 8, **arguments)
        loss = sum(mxrec.embedding_lookup(table, [key]) for key in range(lookups))
        step = tf.train.create_global_step()
        train = mxrec.SGDOptimizer(0.5).minimize(loss, step if counts else None)
        if not counts:
            train = [train, tf.assign_add(step, 1)]
        with tf.train.MonitoredTrainingSession(
            checkpoint_dir=str(folder),
            hooks=[mxrec.CheckpointHook(folder, save_steps=steps)] if hook else [],
            save_summaries_steps=None,
            log_step_count_steps=None,
        ) as sess:
            for _ in range(steps):
                sess.run(train)


@pytest.mark.parametrize("options", [{}, {"counts": False}, {"lookups": 5, "weights": [[1.0]]}])
def test_a_job_that_resumes_without_its_table_warns(runtime, tmp_path, warnings_logged, options):
    train_in(tmp_path, 3, **options)
    assert warnings_logged == []
    train_in(tmp_path, 3, **options)
    assert_one(warnings_logged, "has resumed at step", "CheckpointHook")


def test_a_job_that_resumes_with_its_table_does_not(runtime, tmp_path, warnings_logged):
    for _ in range(2):
        train_in(tmp_path, 3, hook=True)
    assert warnings_logged == []


def test_a_table_that_joins_the_training_late_has_not_been_left_behind(sess, warnings_logged):
    driver = Driver(sess, 1, 8, mxrec.SGDOptimizer(1.0))
    count = tf.assign_add(tf.train.create_global_step(), 1)
    sess.run(tf.global_variables_initializer())
    for _ in range(10):
        driver.lookup([1])
        sess.run(count)
    driver.step([1], [1])
    assert warnings_logged == []


@pytest.mark.parametrize("use_resource", [True, False])
def test_a_global_step_that_is_not_used_needs_no_value(sess, use_resource):
    tf.Variable(0.0, False, name="global_step", use_resource=use_resource)
    driver = Driver(sess, 1, 8, mxrec.SGDOptimizer(1.0), initializer=0.0)
    driver.step([1], [1])
    driver.assert_holds({1: [-1]})


def test_a_hundred_lookups_under_a_stock_optimizer_warn(sess, warnings_logged):
    driver = Driver(sess)
    loss = tf.reduce_sum(mxrec.embedding_lookup(driver.table, [1])) * tf.Variable(1.0)
    train = tf.train.GradientDescentOptimizer(0.1).minimize(loss)
    sess.run(tf.global_variables_initializer())
    for step in range(1, 220):
        sess.run(train)
        assert len(warnings_logged) == (step >= 100)
    assert_one(warnings_logged, "100 training lookups and no update", "training=False")


@pytest.mark.parametrize("lookups, runs", [(1, 110), (110, 1)])
def test_lookups_whose_update_is_still_to_come_do_not(native_sess, warnings_logged, lookups, runs):
    table = Driver(native_sess).table
    loss = tf.add_n([mxrec.embedding_lookup(table, np.int64([1])) for _ in range(lookups)])
    train = mxrec.SGDOptimizer(0.1, accumulation_steps=runs).minimize(loss)
    for _ in range(runs + 1):
        native_sess.run(train)
    assert warnings_logged == []
