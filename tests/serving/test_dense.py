"""A server's dense weights are those of one of the trainer's steps, and end up at the latest."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tensorflow as tf2
import tensorflow.compat.v1 as tf

import mxrec
from mxrec.serving import LiveModel, protocol, stored_weights
from mxrec.serving.follower import Follower
from tests.driver import assert_close
from tests.environment import newest_only, oldest_and_newest
from tests.serving.jobs import Ranker, actions_of, flip_bit


def exported(sess, path, outputs, inputs=None):
    """The outputs beside a lookup, which an updatable export must have."""
    ids = tf.placeholder(tf.int64, [None])
    rows = mxrec.embedding_lookup(mxrec.get_embedding_table("item", 1, 8), ids, training=False)
    variables = tf.global_variables() + tf.local_variables()
    sess.run([mxrec.get_init_hashtable_op(), tf.variables_initializer(variables)])
    inputs, outputs = {"ids": ids, **(inputs or {})}, {"rows": rows, **outputs}
    mxrec.export_saved_model(sess, path, inputs, outputs, updatable=True)
    return path


@newest_only
def test_predictions_equal_the_trainers_through_rollbacks_and_damage(sess, tmp_path, monkeypatch):
    job, run = Ranker(sess, full_every=3), tmp_path / "run"
    first = job.save(run, 1)
    with LiveModel(job.export(tmp_path / "export"), run, None) as model:
        assert (model.step, model.dense_step) == (1, None) and job.is_served(model.predict, 1)
        job.save(run, 2)
        assert model.refresh() == model.dense_step == 2 and job.is_served(model.predict, 2)
        actions = actions_of(model)
        assert model.refresh() == 2 and not actions

        job.save(run, 3)
        (pointer,), (rows,) = run.glob("model-3.*.mxrec"), run.glob("mxrec-3/*.rows.values.npy")
        data = run / "model-3.data-00000-of-00001"
        for file, at in [(data, 0), (run / "model-3.index", 0), (pointer, 0), (rows, -1)]:
            flip_bit(file, at)
            if file == pointer:  # Its number still ties the checkpoint to the step.
                (run / "model-3.index").rename(run / "away")
            with pytest.raises(ValueError, match="damaged|missing"):
                model.refresh()
            assert not actions and job.is_served(model.predict, 2)
            flip_bit(file, at)
            if file == pointer:
                (run / "away").rename(run / "model-3.index")
        assert model.refresh() == 3 and job.is_served(model.predict, 3)

        job.saver.restore(sess, first)
        for _ in range(2):  # The same number twice, with other weights.
            job.save(run, 2)
            assert model.refresh() == model.dense_step == 2 and job.is_served(model.predict, 2)

        def outrun(*arguments):
            """The trainer prunes the variables that the follower is about to read."""
            monkeypatch.undo()
            found = stored_weights.find(*arguments)
            job.save(run, 5)
            (run / "model-4.index").unlink()
            return found

        job.save(run, 4)
        monkeypatch.setattr(stored_weights, "find", outrun)
        assert model.refresh() == model.dense_step == 5 and job.is_served(model.predict, 5)


@newest_only
def test_every_saver_is_followed_and_dense_false_follows_none(
    native_sess, tmp_path, warnings_logged
):
    job, url = Ranker(native_sess, use_resource=False), f"memory://{tmp_path.name}/run"
    export, weights = job.export(tmp_path / "export"), native_sess.run([job.first, job.second])
    job.save(url, 1)
    with LiveModel(export, url, 3600) as model:
        assert job.is_served(model.predict, 1)
    with LiveModel(export, job.save(tmp_path / "run", 2), 3600, dense=False) as model:
        rows = dict(zip(*mxrec.read_table(tmp_path / "run", "item")))
        rows = np.float32([rows.get(key, np.zeros(4)) for key in job.IDS])
        assert_close(model.predict(ids=job.IDS)["score"], np.tanh(rows @ weights[0]) @ weights[1])
        assert (model.step, model.dense_step, warnings_logged) == (2, None, [])

    # Rec SDK's programs save tables and variables one after the other.
    tables, stock, run = (
        mxrec.EmbeddingTableSaver([job.table]),
        tf.train.Saver(),
        tmp_path / "apart",
    )
    with LiveModel(export, run, None) as model:
        for _ in range(2):
            job.saved[3] = job.train()
            tables.save(native_sess, run, 3)
            assert model.refresh() == 3 and not job.is_served(model.predict, 3)
            stock.save(native_sess, f"{run}/model", 3, write_meta_graph=False)
            assert model.refresh() == model.dense_step == 3 and job.is_served(model.predict, 3)
        assert len(warnings_logged) == 1 and "no dense weights" in warnings_logged[0]
        job.train()
        stock.save(native_sess, f"{run}/best", 3, write_meta_graph=False)
        with pytest.raises(ValueError, match="best-3.index, model-3.index"):
            model.refresh()


@pytest.mark.slow
@newest_only
@pytest.mark.parametrize("saver", ["stock", "hook"])
def test_a_monitored_session_is_followed(start, graph, tmp_path, saver):
    start()
    ids, run = tf.placeholder(tf.int64, [None]), str(tmp_path / "run")
    table = mxrec.get_embedding_table("item", 2, 8, 0.5)
    score = tf.reduce_sum(mxrec.embedding_lookup(table, ids) * tf.Variable([1.0, -2.0]), 1)
    train = mxrec.SGDOptimizer(0.1).minimize(
        tf.nn.l2_loss(score - 3), tf.train.create_global_step()
    )
    with tf.Session() as sess:
        sess.run([tf.global_variables_initializer(), mxrec.get_init_hashtable_op()])
        mxrec.export_saved_model(sess, tmp_path / "1", {"ids": ids}, {"y": score}, updatable=True)
    options = (
        {"checkpoint_dir": run} if saver == "stock" else {"hooks": [mxrec.CheckpointHook(run)]}
    )
    with tf.train.MonitoredTrainingSession(**options) as sess:
        sess.run(train, {ids: [1, 2]})
        expected = sess.run(score, {ids: [1, 2]})
    with LiveModel(tmp_path / "1", run, 3600) as model:
        assert_close(model.predict(ids=[1, 2])["y"], expected)


@oldest_and_newest
@pytest.mark.parametrize("use_resource", [False, True])
def test_a_variable_follows_wherever_it_is_read(native_sess, tmp_path, use_resource, request):
    if tf.control_flow_v2_enabled() and not use_resource:  # As programs of that kind do.
        tf.disable_control_flow_v2()
        request.addfinalizer(tf.enable_control_flow_v2)

    def variable(value, **options):
        return tf.Variable(value, use_resource=use_resource, **options)

    matrix, mean = variable(np.float32([[1, 2], [3, 4], [5, 6]])), variable(1.0, trainable=False)
    others = [variable(v) for v in (np.float16([1] * 3), np.int64(7), np.float64([[2] * 8]))]
    flag, calls = variable([False], trainable=False), variable(0, trainable=False)
    local = variable(5.0, trainable=False, collections=[tf.GraphKeys.LOCAL_VARIABLES])
    parts = tf.get_variable(
        "parts", [5, 2], partitioner=tf.fixed_size_partitioner(2), use_resource=use_resource
    )
    count, training = tf.placeholder(tf.int32, []), tf.placeholder_with_default(False, [])

    def step(at, total):
        row = tf.cond(at > 0, lambda: tf.gather(matrix, at), lambda: matrix[0] * mean)
        return at + 1, total + row

    outputs = {
        "loop": tf.while_loop(lambda at, _: at < count, step, [0, tf.zeros([2])])[1],
        "gathered": tf.gather_nd(matrix, [[2, 1]]) + local,
        "normalized": tf.cond(training, lambda: tf.assign_add(mean, 1.0) + 0, lambda: mean * 2),
        "parts": tf.nn.embedding_lookup(parts, [0, 4, 3]),
        **{f"other_{n}": tf.identity(each) for n, each in enumerate([flag, *others])},
    }
    if use_resource:
        outputs["called"] = tf.function(lambda: tf.reduce_sum(matrix * mean), autograph=False)()
    path = tmp_path / "export"
    exported(native_sess, path, {**outputs, "calls": calls.assign_add(1) + 0}, {"count": count})
    with LiveModel(path, tmp_path / "run", None) as model:
        for turn in (1, 2):
            answer, expected = model.predict(ids=[], count=3), native_sess.run(outputs, {count: 3})
            np.testing.assert_equal({key: answer[key] for key in expected}, expected)
            assert answer["calls"] == turn
            changes = [v.assign(v + v) for v in [matrix, mean, *others, *parts]]
            native_sess.run([changes, flag.assign([True]), calls.assign(50)])
            mxrec.Saver().save(native_sess, tmp_path / "run/model", turn, write_meta_graph=False)
            model.refresh()


@oldest_and_newest
def test_requests_never_see_a_mixture_whoever_dies(native_sess, tmp_path, monkeypatch):
    monkeypatch.setattr(protocol, "_STAGE_BYTES", 1 << 12)
    weights, step = (
        [tf.Variable(tf.zeros([1000 + n])) for n in range(8)],
        tf.placeholder(tf.float32),
    )
    change = [each.assign(tf.fill(each.shape, step)) for each in weights]
    exported(native_sess, tmp_path / "export", {"all": tf.concat(weights, 0)})
    saver, run, done = mxrec.Saver(), tmp_path / "run", threading.Event()
    model, left = LiveModel(tmp_path / "export", run, None), [0]

    def ask():
        latest = 0
        while not done.is_set():
            seen = model.predict(ids=[1])["all"]
            assert latest <= seen.min() == seen.max()
            latest = seen[0]

    def dying(name, request):
        left[0] -= 1
        if not left[0]:
            raise KeyboardInterrupt
        return model._versions.current.call(name, request)

    with model, ThreadPoolExecutor(2) as pool:
        asking = [pool.submit(ask) for _ in range(2)]
        try:
            for number in range(1, 12):
                native_sess.run(change, {step: number})
                saver.save(native_sess, run / "model", number, write_meta_graph=False)
                left[0] = number
                with pytest.raises(KeyboardInterrupt):
                    Follower(dying, "it", run).refresh()
                assert set(model.predict(ids=[1])["all"]) == {model.dense_step or 0}
                if number % 2:
                    assert model.refresh() == number == model.predict(ids=[1])["all"][-1]
        finally:
            done.set()
        for each in asking:
            each.result()


@pytest.mark.slow
@newest_only
def test_weights_that_cannot_be_matched_change_nothing(start, tmp_path):
    start()
    run, steps = tmp_path / "run", iter(range(1, 99))

    def saved(**values):
        with tf.Graph().as_default(), tf.Session() as sess:
            mxrec.get_embedding_table("item", 1, 8)
            sess.run([tf.Variable(value, name=name).initializer for name, value in values.items()])
            sess.run(mxrec.get_init_hashtable_op())
            mxrec.Saver().save(sess, run / "model", next(steps), write_meta_graph=False)

    def served(name, *savers, output=lambda w: w + 0, **options):
        with tf.Graph().as_default(), tf.Session() as sess:
            weight = tf.Variable([0.0], name="w", **options)
            for key in savers:
                tf.train.Saver({key: weight})
            return LiveModel(exported(sess, tmp_path / name, {"w": output(weight)}), run, None)

    with served("renamed", "a", "b") as model:
        for values, message in [
            ({"w": [1.0]}, 'lack the variable "w"'),
            ({"a": [1.0, 2.0]}, r'"w" is float32 \[1\] in the export, and float32 \[2\]'),
            ({"a": [1]}, r"and int32 \[1\]"),
            ({"a": [1.0], "b": [2.0]}, r"\['a', 'b'\].* just one of those savers"),
        ]:
            saved(**values)
            with pytest.raises(ValueError, match=f"{message}.*dense=False"):
                model.refresh()
            assert model.step is None and model.predict(ids=[])["w"] == 0
    with served("one saver", "b") as model:
        assert model.refresh() and model.predict(ids=[])["w"] == 2
    for name, options in [
        ("every request writes", {"output": lambda w: w.assign_add([1.0]) + 0}),
        ("fixed shape", {"shape": [None]}),
    ]:
        with served(name, **options) as model, pytest.raises(ValueError, match=name):
            model.refresh()
    with LiveModel(tmp_path / name, run, None, dense=False) as model:
        assert model.refresh() == 4


@pytest.mark.slow
@newest_only
def test_each_copy_that_tensorflow_2_loads_has_its_own_weights(start, tmp_path):
    start()
    with tf.Graph().as_default(), tf.Session() as sess:
        job = Ranker(sess)
        job.save(tmp_path / "run", 1)
        path = job.export(tmp_path / "export")
        job.save(tmp_path / "run", 2)
    loaded = [tf2.saved_model.load(str(path)).signatures for _ in range(2)]

    def call(name, request):
        return loaded[0][name](request=tf.constant([request]))["answer"].numpy()[0]

    Follower(call, "it", tmp_path / "run").refresh()
    for own, step, dense_step in zip(loaded, (2, 1), (2, -1)):
        assert job.is_served(
            lambda ids, own=own: own["serving_default"](ids=tf.constant(ids)), step
        )
        status = own["mxrec_status"](request=tf.constant([""]))
        assert (status["step"], status["dense_step"]) == (step, dense_step)
