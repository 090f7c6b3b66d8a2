"""Tables on two parameter servers, against the model of one table and against one process."""

import collections
import concurrent.futures
import dataclasses
from unittest import mock

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import mxrec
from mxrec.runtime import state
from tests import model
from tests.distributed.table_cases import DIM, awkward_steps
from tests.driver import Driver, apply_to, assert_close, eighths, run_fails
from tests.environment import TENSORFLOW
from tests.servers.cluster import CHIEF, WORKER


def test_training_and_every_method_follow_the_model_of_one_table(view):
    options = {"min_used_times": 2, "max_cold_secs": 25, "default_value": -1.0}
    expected = model.Model(DIM, 20_000, lambda _: [0.5] * DIM, model.adamw(0.1), **options)
    with view.graph(), view.session() as sess:
        driver = Driver(sess, DIM, 20_000, mxrec.AdamWOptimizer(0.1), initializer=0.5, **options)
        sess.run(mxrec.get_init_hashtable_op())
        for step, batches in enumerate(awkward_steps(2)):
            ids = [key for batch in batches for key in batch]
            gradients = eighths(step, len(ids), DIM)
            rows = driver.step(ids, gradients, now=10 * step, padding_id=3)
            assert_close(rows, expected.lookup(ids, 10 * step, padding_id=3))
            expected.update(expected.rows_behind(ids, padding_id=3), gradients)
            assert_close(driver.read([*ids, 99_999]), expected.read([*ids, 99_999]))
            if step % 3 == 2:
                now = 10 * step + 10 if step % 2 else None
                assert driver.evict(now) == expected.evict(now)
            driver.assert_holds(expected.contents())
        assert driver.stats(*model.COUNTERS) == {n: expected.counters[n] for n in model.COUNTERS}
        for table in (driver, expected):
            table.upsert([-3, 4, -3], eighths(0, 3, DIM))
            table.remove([1, 2, -7])
        driver.assert_holds(expected.contents())

        driver.clear()
        driver.lookup([5, 5, 5, -4, -4, 6, 6, 7], now=500, padding_id=3)
        found, top = sess.run([driver.table.describe([7, 5, 8, -4, 5]), driver.table.top(2)])
        assert found["status"].tolist() == b"waiting present absent present present".split()
        assert found["count"].tolist() == [1, 3, 0, 2, 3]
        assert [each.tolist() for each in top] == [[5, -4], [3, 2]]


class OwnMomentum(tf.train.MomentumOptimizer):
    """A subclass, for which there is no kernel."""


def _numbers(make_optimizer, make_session, scratch):
    """The losses, rows and weights of a model that has most kinds of table and lookup."""
    random = np.random.RandomState(0)
    batches = {"user": random.randint(-20, 20, (6, 8)), "seen": random.randint(0, 30, (6, 8, 3))}
    tables = {
        "user": mxrec.get_embedding_table("user", 2, 100, max_norm=1.0, min_used_times=2),
        "seen": mxrec.get_embedding_table(
            "seen", 3, 50, weights=eighths(1, 5, 3), ssd_vocabulary_size=50, ssd_data_path=scratch
        ),
    }
    dataset = mxrec.look_ahead(tf.data.Dataset.from_tensor_slices(batches), tables)
    iterator = tf.data.make_initializable_iterator(dataset)
    tf.add_to_collection(tf.GraphKeys.TABLE_INITIALIZERS, iterator.initializer)
    rows = mxrec.embedding_lookup_many(tables, iterator.get_next(), combiners={"seen": "mean"})
    again = mxrec.embedding_lookup(tables["seen"], [1, 2, 2])
    weights = tf.get_variable("weights", initializer=eighths(2, 5, 1))
    logits = tf.concat([rows["user"], rows["seen"]], 1) @ weights
    loss = tf.reduce_mean(tf.square(logits - 1)) + tf.reduce_sum(tf.square(again))
    update = make_optimizer().minimize(loss, tf.train.get_or_create_global_step())
    exports = [table.export() for table in tables.values()]
    with make_session() as sess:
        losses = [sess.run([loss, update])[0] for _ in range(6)]
        held = [values[np.argsort(ids)] for ids, values in sess.run(exports)]
        return [losses, sess.run(weights), *held]


@pytest.mark.parametrize(
    "make_optimizer",
    [
        pytest.param(lambda: tf.train.AdamOptimizer(0.1), id="stock"),
        pytest.param(lambda: OwnMomentum(0.1, 0.9), id="general", marks=pytest.mark.slow),
        pytest.param(
            lambda: mxrec.AdamOptimizer(0.1, accumulation_steps=2),
            id="accumulating",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_one_worker_gives_the_numbers_of_one_process(view, tmp_path, make_optimizer):
    with tf.Graph().as_default():
        expected = _numbers(make_optimizer, tf.train.MonitoredSession, tmp_path)
    with view.graph():
        found = _numbers(make_optimizer, view.monitored, tmp_path)
    for ours, theirs in zip(found, expected):
        assert_close(ours, theirs)


def test_a_step_of_many_tables_sends_each_server_two_tensors(view):
    with view.graph(), view.session() as sess:
        tables = {n: mxrec.get_embedding_table(f"t{n}", 1 + n, 100, 0.0) for n in range(3)}
        ids = tf.placeholder(tf.int64, [None])
        rows = mxrec.embedding_lookup_many(tables, dict.fromkeys(tables, ids), now=5)
        loss = tf.add_n([tf.reduce_sum(tf.square(each + 0.5)) for each in rows.values()])
        update = apply_to(mxrec.SGDOptimizer(1.0), loss)
        sess.run(mxrec.get_init_hashtable_op())
        metadata = tf.RunMetadata()
        sess.run(update, {ids: [1, 2, 2]}, tf.RunOptions(output_partition_graphs=True), metadata)
        read = mxrec.embedding_lookup(tables[2], [1, 2], training=False)
        assert sess.run(read).tolist() == [[-1] * 3, [-2] * 3]
    received = collections.Counter(
        (node.attr["send_device"].s.split(b"/")[1], node.attr["recv_device"].s.split(b"/")[1])
        for graph in metadata.partition_graphs
        for node in graph.node
        if node.op == "_Recv" and not node.attr["client_terminated"].b
    )
    assert received[b"job:chief", b"job:ps"] == 2 * 2  # The ids, and the gradients.
    assert received[b"job:ps", b"job:chief"] <= 2 * 2  # The rows, and that the update has ended.


@pytest.mark.parametrize(
    "optimizer",
    [
        mxrec.SGDOptimizer,
        pytest.param(lambda rate: OwnMomentum(rate, 0.0, True), marks=pytest.mark.slow),
    ],
)
def test_two_workers_lose_no_update_and_admit_and_evict_together(view, optimizer):
    steps, workers = 50, []
    for task in (CHIEF, WORKER):
        with view.graph(task):
            table = mxrec.get_embedding_table(
                "item", 2, 100, 0.0, min_used_times=2, max_cold_secs=9
            )
            ids, now = tf.placeholder(tf.int64, [None]), tf.placeholder(tf.int64, [])
            bias = tf.get_variable("bias", initializer=0.0)
            loss = tf.reduce_sum(mxrec.embedding_lookup(table, ids, now=now)) + bias
            update = optimizer(1.0).minimize(loss)
            results = table.export(), bias, table.evict()
            sess = view.monitored(task)
        workers.append(
            lambda keys, time, s=sess, u=update, f=(ids, now): s.run(u, dict(zip(f, (keys, time))))
        )

    workers[0]([10, 11, 12], 0)
    workers[1]([10, 11, 13], 0)  # The second occurrences admit two ids.
    assert dict(zip(*sess.run(results[0]))).keys() == {10, 11}
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda step: [step([1, 1, 2, 2, 10], 100) for _ in range(steps)], workers))
    assert sess.run(results[2]) == 1
    (keys, rows), bias = sess.run(results[:2])
    assert dict(zip(keys, rows[:, 0])) == {1: -4 * steps, 2: -4 * steps, 10: -1 - 2 * steps}
    assert bias == -2 - 2 * steps


def test_a_table_under_one_tasks_scope_goes_whole_to_that_task(view, tmp_path):
    with view.graph(), view.session() as sess:
        with tf.device(None), tf.device("/job:ps/task:1"):
            table = mxrec.get_embedding_table("item", 1, 2, weights=([2, 4], [[1.0], [3.0]]))
        sess.run(mxrec.get_init_hashtable_op())
        assert sess.run(mxrec.embedding_lookup(table, [4, 2])).tolist() == [[3], [1]]


def test_a_task_with_another_model_or_cluster_is_refused(view):
    def use(task, dim=2, size=8, servers=2):
        with view.graph(task, servers), view.session(task) as sess:
            table = mxrec.get_embedding_table("item", dim, size)
            if task == CHIEF:
                sess.run(mxrec.get_init_hashtable_op())
            return sess.run(table.size())

    with run_fails(tf.errors.OpError, "needs_get_init_hashtable_op"):
        use(WORKER)
    assert use(CHIEF) == use(WORKER) == 0
    for wrong in ({"dim": 3}, {"servers": 1}):
        with run_fails(
            tf.errors.FailedPreconditionError, '"item".*same model and the same cluster'
        ):
            use(WORKER, **wrong)
    with run_fails(tf.errors.FailedPreconditionError, r"capacity 4 \(not 8\); restart the servers"):
        use(CHIEF, size=16)


def test_what_cannot_work_is_refused_by_name(start):
    def make(**arguments):
        with tf.Graph().as_default(), tf.device(tf.train.replica_device_setter(2)):
            return mxrec.get_embedding_table("item", 2, 8, **arguments)

    start(backend="device")
    with pytest.raises(ValueError, match='"item".*device back end; set backend = "native"'):
        make()
    start(backend="native")
    make()
    with pytest.raises(ValueError, match='distribution_strategy="DP"'):
        make(distribution_strategy="DP")
    ranks = dataclasses.replace(state.current(), size=2)
    with mock.patch.object(state, "_current", ranks), pytest.raises(
        ValueError, match="2 MPI ranks"
    ):
        make()


def test_a_lookup_in_a_dataset_is_refused_unless_the_table_is_on_its_task(view):
    def mapped(table):
        dataset = tf.data.Dataset.range(1, 2).map(lambda key: read(table, key))
        return tf.data.make_initializable_iterator(dataset)

    def read(table, key):
        return mxrec.embedding_lookup(table, key, training=False)

    with view.graph(), view.session() as sess:
        far = mxrec.get_embedding_table("far", 1, 8, weights=[[1.0], [2.0]])
        with tf.device(None), tf.device("/job:chief/task:0"):
            near = mxrec.get_embedding_table("near", 1, 8, weights=[[3.0], [4.0]])
        with pytest.raises(ValueError, match='"far".*Dataset.map.*in the model'):
            mapped(far)
        iterator = mapped(near)
        if TENSORFLOW < (2, 0):
            with pytest.raises(ValueError, match='"far".*tf.function'):
                tf.function(lambda: read(far, 1))()
        in_model = read(far, 1) if TENSORFLOW < (2, 0) else tf.function(lambda: read(far, 1))()
        sess.run(tf.tables_initializer())
        with run_fails(tf.errors.OpError, "needs_get_init_hashtable_op"):
            sess.run(in_model)
        sess.run(mxrec.get_init_hashtable_op())
        sess.run(iterator.initializer)
        assert np.concatenate(sess.run([in_model, iterator.get_next()])).tolist() == [2, 4]


def test_synchronous_replicas_are_refused_by_name(view):
    with view.graph(), view.session() as sess:
        table = mxrec.get_embedding_table("item", 2, 8)
        loss = tf.reduce_sum(mxrec.embedding_lookup(table, [1]) * tf.get_variable("scale", []))
        optimizer = tf.train.SyncReplicasOptimizer(tf.train.GradientDescentOptimizer(0.1), 1)
        with pytest.raises(
            (ValueError, tf.errors.InvalidArgumentError), match="SyncReplicasOptimizer cannot"
        ):
            update = optimizer.minimize(loss, tf.train.get_or_create_global_step())
            initializers = tf.global_variables_initializer(), mxrec.get_init_hashtable_op()
            sess.run(initializers)
            sess.run(optimizer.chief_init_op)
            sess.run(update, options=tf.RunOptions(timeout_in_ms=20_000))


def test_a_parameter_server_strategy_is_refused_as_the_table_is_made(view):
    cluster = tf.train.ClusterSpec(view.jobs)
    resolver = tf.distribute.cluster_resolver.SimpleClusterResolver(
        cluster, task_type="chief", task_id=0, num_accelerators={"GPU": 0}
    )
    with tf.Graph().as_default():
        strategy = tf.distribute.experimental.ParameterServerStrategy(resolver)
        with strategy.scope(), pytest.raises(
            RuntimeError, match='"item": a ParameterServerStrategy'
        ):
            mxrec.get_embedding_table("item", 2, 8)


def test_the_tasks_of_a_cluster_are_not_taken_for_separate_copies(view, start, monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "5")
    with pytest.raises(RuntimeError, match="unless TF_CONFIG has those"):
        start()
    with view.as_task(WORKER):
        start()
    assert mxrec.get_rank_size() == 1


@pytest.mark.slow
def test_lookups_and_updates_work_in_branches_and_loops(view):
    with view.graph(), view.session() as sess:
        table = mxrec.get_embedding_table("item", 1, 8, weights=[[1.0], [2.0], [4.0]])
        taken = tf.placeholder(tf.bool, [])

        def read(key):
            return mxrec.embedding_lookup(table, key, training=False)[0]

        chosen = tf.cond(taken, lambda: read(1), lambda: read(2))
        start = tf.constant(0, tf.int64), 0.0
        _, total = tf.while_loop(lambda n, _: n < 3, lambda n, s: (n + 1, s + read(n)), start)
        loss = tf.reduce_sum(mxrec.embedding_lookup(table, [1, 2]))
        optimizer = mxrec.SGDOptimizer(1.0)
        pairs = optimizer.compute_gradients(loss)
        update = tf.cond(taken, lambda: optimizer.apply_gradients(pairs), tf.no_op)
        sess.run(mxrec.get_init_hashtable_op())
        options = tf.RunOptions(timeout_in_ms=60_000)
        for value, expected in ((False, [4, 7]), (True, [1, 5])):
            sess.run(update, {taken: value}, options)
            assert sess.run([chosen, total], {taken: value}, options) == expected
