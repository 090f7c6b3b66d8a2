"""An exported graph gives what read-only lookups give, in a process without mxrec."""

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import mxrec
from mxrec import export_saved_model
from mxrec.serving import LiveModel
from tests.conftest import BACKENDS
from tests.distributed import cases
from tests.distributed.launch import launch
from tests.driver import INT64_MAX, INT64_MIN, assert_close, eighths
from tests.environment import newest_only
from tests.serving.jobs import Job, Ranker
from tests.serving.stock import Request, by_session, serve, stored_variables

KNOWN = np.array([[3, -8, INT64_MIN], [INT64_MAX, 0, 7]], np.int64)
ASKED = np.array([[3, 4, INT64_MIN], [INT64_MAX, -1, 7], [-1, -1, -1]], np.int64)
SPARSE = (np.int64([[0, 0], [0, 1], [2, 0]]), np.int64([3, 99, -8]), np.int64([4, 2]))
RAGGED = (np.int64([0, 5, 7, 7]), np.int64([0, 3, 3, 4]))


def initialize(sess):
    sess.run([tf.global_variables_initializer(), tf.tables_initializer()])


def dense_model(sess, folder):
    """Trains a little of everything. Gives its inputs, their values and two sets of outputs."""
    plain = mxrec.get_embedding_table("plain", 2, 16, default_value=0.5)
    clipped = mxrec.get_embedding_table("clipped", 2, 16, default_value=3.0, max_norm=1.0)
    empty = mxrec.get_embedding_table("empty", 2, 16, default_value=0.25)
    ids, now = tf.placeholder(tf.int64, [None, 3]), tf.placeholder(tf.int64, [])
    weights, words = tf.placeholder(tf.float32, [None, 3]), tf.placeholder(tf.string, [None])
    kernel = tf.Variable(eighths(0, 2, 2), use_resource=True)
    bias = tf.Variable([1.0, 2.0], use_resource=False)
    (folder / "words.txt").write_text("a\nb\nc\nd\n")
    lines = tf.lookup.TextFileInitializer(str(folder / "words.txt"), tf.string, -2, tf.int64, -1)
    numbers = tf.lookup.StaticHashTable(lines, -1).lookup(words)

    def outputs(**how):
        each = mxrec.embedding_lookup(plain, ids, padding_id=-1, **how)
        chained = tf.cast(each[:, 0, 0] > 0, tf.int64) * 4 + 3

        def pooled(table, combiner, weights=None):
            return mxrec.embedding_lookup_sparse(
                table, ids, weights, combiner, padding_id=-1, **how
            )

        dense = tf.matmul(pooled(plain, "mean"), kernel)
        return {
            "each": each,
            "dense": tf.cond(tf.size(ids) > 0, lambda: dense + bias, lambda: dense),
            "clipped": mxrec.embedding_lookup(clipped, ids, **how),
            "weighted": pooled(clipped, "sqrtn", weights),
            "greatest": pooled(plain, "max"),
            "safe": mxrec.safe_embedding_lookup_sparse(plain, ids, weights, default_id=7, **how),
            "chained": mxrec.embedding_lookup(clipped, chained, **how),
            "words": mxrec.embedding_lookup(plain, numbers, **how),
            "empty": mxrec.embedding_lookup(empty, ids, training=False),
        }

    training = outputs(now=now)
    step = mxrec.AdamWOptimizer(0.1).minimize(sum(map(tf.reduce_sum, training.values())))
    initialize(sess)
    sess.run(step, {ids: KNOWN, weights: np.ones((2, 3)), words: ["a"], now: 5})
    values = {
        "ids": ASKED,
        "weights": np.float32([[1, 2, -1], [0.5, 1, 3], [-1, -1, -1]]),
        "words": np.array(["d", "c", "z"], object),
    }
    inputs = {"ids": ids, "weights": weights, "words": words}
    return inputs, values, training, outputs(training=False)


def composite_model(sess, _):
    table = mxrec.get_embedding_table("item", 2, 16, default_value=0.5)
    sparse = tf.sparse_placeholder(tf.int64, [None, None])
    pieces = [tf.placeholder(tf.int64, [None]) for _ in RAGGED]
    ragged = tf.RaggedTensor.from_row_splits(*pieces)
    initialize(sess)
    sess.run(table.upsert(KNOWN, eighths(1, 2, 3, 2)))

    def outputs(**how):
        return {
            "sparse": mxrec.embedding_lookup_sparse(table, sparse, **how),
            "ragged": mxrec.embedding_lookup_sparse(table, ragged, None, "std", **how),
        }

    values = {
        **dict(zip(["sparse_indices", "sparse_values", "sparse_dense_shape"], SPARSE)),
        **dict(zip(["ragged_values", "ragged_row_splits_0"], RAGGED)),
    }
    return {"sparse": sparse, "ragged": ragged}, values, outputs(), outputs(training=False)


def export(model, folder, **options):
    """Exports a model's training outputs. Gives a request, and what the session answers to it."""
    folder.mkdir(exist_ok=True)
    own = folder / str(mxrec.get_rank_id())
    own.mkdir()
    with cases.session() as sess:
        inputs, values, training, read_only = model(sess, own)
        pieces = tf.nest.flatten(list(inputs.values()), expand_composites=True)
        feeds = dict(zip(pieces, values.values()))
        sess.graph.finalize()
        export_saved_model(sess, folder / "export", inputs, training, **options)
        expected = sess.run(read_only, feeds)
    for file in own.iterdir():
        file.unlink()
    return Request(folder / "export", values), expected


def export_on_each_rank(folder):
    cases.start(log_level="ERROR")
    exported = export(composite_model, folder)
    with cases.session() as sess:
        value = tf.placeholder(tf.float32, [])
        with pytest.raises(ValueError, match="talks to other ranks"):
            outputs = {"sum": mxrec.distributed.allreduce(value)}
            export_saved_model(sess, folder / "sum", {"value": value}, outputs)
    with cases.session() as sess:
        job = Job(sess, folder / "live" / "ckpt")
        job.churn()
        job.save(1)
        job.export(folder / "live" / "1", updatable=True)
        job.put([3])  # Which changes one shard alone.
        job.export(folder / "live" / "None", updatable=True)
        job.churn()
        job.save(2)
    with cases.session() as sess:
        ranker = Ranker(sess)
        ranker.export(folder / "live" / "whole")
        ranker.save(folder / "live" / "run", 1)
    return (*exported, job.asked(), job.expected(), ranker.saved[1])


def assert_answers(answer, expected):
    assert answer.keys() == expected.keys()
    for key in expected:
        assert_close(answer[key], expected[key])


@pytest.mark.slow
def test_exports_give_the_outputs_of_read_only_lookups_without_mxrec(start, tmp_path):
    exports = []
    for backend, model in [("native", dense_model), *((b, composite_model) for b in BACKENDS)]:
        start(backend=backend)
        exports.append(export(model, tmp_path / f"{backend} {model.__name__} é"))
    exports.append(export(dense_model, tmp_path / "updatable", updatable=True))
    for answers, (_, expected) in zip(serve([request for request, _ in exports]), exports):
        for answer in answers:
            assert_answers(answer, expected)
    # No optimizer state: the bias, the kernel, and tables of 0, 6 and 6 ids with directories.
    shapes = [[2], [2, 2], *([5], [1], [2, 2]), *([9], [7], [8, 2]) * 2]
    assert stored_variables(exports[0][0].path) == sorted(shapes)


@newest_only
@pytest.mark.slow
def test_the_shards_of_two_ranks_are_merged_and_followed(tmp_path):
    request, expected, ids, followed, scores = launch(2, export_on_each_rank, tmp_path).results()[0]
    assert_answers(by_session(*request), expected)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["0", "1", "export", "live"]
    for step in (1, None):
        with LiveModel(tmp_path / "live" / str(step), tmp_path / "live" / "ckpt", None) as model:
            assert (model.step, model.refresh()) == (step, 2)
            assert_answers(model.predict(ids=ids), followed)
    with LiveModel(tmp_path / "live" / "whole", tmp_path / "live" / "run") as model:
        assert_close(model.predict(ids=Ranker.IDS)["score"], scores)


@newest_only
@pytest.mark.slow
def test_a_table_of_over_two_gigabytes_is_served(native_sess, tmp_path):
    size, batch = 2**20 + 2**14, 2**14
    table = mxrec.get_embedding_table(
        "large", 512, size, initializer=tf.initializers.random_uniform
    )
    ids = tf.placeholder(tf.int64, [None])
    rows = mxrec.embedding_lookup(table, ids)
    initialize(native_sess)
    for first in range(0, size, batch):
        native_sess.run(rows.op, {ids: np.arange(first, first + batch)})
    asked = np.int64([0, 2**19, size - 1])
    expected = {"rows": np.vstack([native_sess.run(rows, {ids: asked}), np.zeros(512)])}
    export_saved_model(native_sess, tmp_path / "export", {"ids": ids}, {"rows": rows})
    native_sess.close()
    (data,) = (tmp_path / "export").glob("variables/*.data-*")
    try:
        assert data.stat().st_size > 2**31
        assert_answers(by_session(tmp_path / "export", {"ids": np.append(asked, size)}), expected)
    finally:
        data.unlink()


@pytest.fixture
def model(native_sess):
    table = mxrec.get_embedding_table("item", 2, 8)
    ids = tf.placeholder(tf.int64, [None], "ids")
    initialize(native_sess)
    return table, ids, mxrec.embedding_lookup(table, ids)


def test_an_input_may_be_any_tensor(native_sess, model, tmp_path):
    table, ids, rows = model
    doubled = tf.data.make_one_shot_iterator(tf.data.Dataset.range(4).batch(2)).get_next() * 2
    outputs = {"rows": mxrec.embedding_lookup(table, doubled) + rows}
    native_sess.run(table.upsert([4], [[1, 2]]))
    with pytest.raises(ValueError, match='"IteratorGetNext", so it must be among the inputs'):
        export_saved_model(native_sess, tmp_path, {"ids": ids}, outputs)
    export_saved_model(native_sess, tmp_path, {"doubled": doubled, "rows": rows}, outputs)
    assert_answers(by_session(tmp_path, {"doubled": [4], "rows": [[10, 20]]}), {"rows": [[11, 22]]})


def test_a_ragged_output_comes_in_named_pieces_that_must_not_clash(native_sess, model, tmp_path):
    table, ids, rows = model
    native_sess.run(table.upsert([4], [[1, 2]]))
    bags = mxrec.embedding_lookup(table, tf.RaggedTensor.from_row_lengths(ids, [0, 1]))
    with pytest.raises(ValueError, match="need distinct names.*y_values"):
        export_saved_model(native_sess, tmp_path, {"ids": ids}, {"y": bags, "y_values": rows})
    export_saved_model(native_sess, tmp_path, {"ids": ids}, {"y": bags})
    expected = {"y_values": [[1, 2]], "y_row_splits_0": [0, 0, 1]}
    assert_answers(by_session(tmp_path, {"ids": [4]}), expected)


def in_a_branch(table, ids):
    def look_up():
        return mxrec.embedding_lookup(table, ids, training=False)

    return tf.cond(tf.size(ids) > 0, look_up, lambda: tf.zeros([0, 2]))


@pytest.mark.parametrize(
    ("output", "message"),
    [
        (in_a_branch, "MxrecRead.*outside tf.cond"),
        (lambda table, _: table.size(), "MxrecStats.*table methods"),
        (lambda _, ids: tf.py_func(abs, [ids], tf.int64), "calls Python"),
        (lambda _, ids: ids + tf.placeholder(tf.int64, name="more"), '"more", so it must be among'),
        (lambda _, ids: ids + tf.Variable(np.int64(1), collections=[]), "global or local"),
        (lambda *_: np.zeros(2), r'outputs\["y"\] must be a tensor'),
    ],
)
def test_what_cannot_be_served_is_refused(native_sess, model, tmp_path, output, message):
    table, ids, _ = model
    with pytest.raises(ValueError, match=message):
        export_saved_model(native_sess, tmp_path / "a", {"ids": ids}, {"y": output(table, ids)})
    assert not list(tmp_path.iterdir())


def test_a_folder_in_use_is_left_alone(native_sess, model, tmp_path):
    _, ids, rows = model
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(ValueError, match="export_dir must be a new or empty folder"):
        export_saved_model(native_sess, tmp_path, {"ids": ids}, {"rows": rows})
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


def test_an_export_that_fails_leaves_nothing(native_sess, model, tmp_path):
    _, ids, rows = model
    arguments = tmp_path / "export", {"ids": ids}, {"rows": rows * tf.Variable(2.0)}
    with pytest.raises(RuntimeError, match="variable that the session has not initialized"):
        export_saved_model(native_sess, *arguments)
    with tf.Session() as other, pytest.raises(RuntimeError, match='"item".*not initialized'):
        export_saved_model(other, *arguments)
    assert not list(tmp_path.iterdir())
