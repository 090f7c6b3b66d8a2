"""In a session's graph, columns give the numbers of TensorFlow's own."""

import copy

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import mxrec
from mxrec import feature_column as ours
from tests.environment import newest_only, oldest_and_newest
from tests.feature_columns import twins
from tests.feature_columns.twins import (
    OURS,
    RAW,
    SIZE,
    assert_twins_train_alike,
    features,
    loss_of,
    stock,
)


def names():
    return [table.name for table in mxrec.get_existing_tables()]


def initialize(sess):
    sess.run([tf.global_variables_initializer(), tf.tables_initializer()])


def on_newest(*values):
    return pytest.param(*values, marks=newest_only)


@pytest.mark.parametrize(
    "turn, backend", [(0, "native"), on_newest(1, "native"), on_newest(2, "device")]
)
def test_input_layer_with_every_kind_of_column(start, turn, backend):
    def build(side):
        with tf.variable_scope("deep", partitioner=tf.min_max_variable_partitioner(4)):
            rows = stock.input_layer(features(side), twins.every_kind(side, turn))
        return rows, tf.train.AdagradOptimizer(0.3).minimize(loss_of(rows))

    start(backend=backend)
    assert_twins_train_alike(build)


@pytest.mark.parametrize("combiner, backend", [on_newest("sum", "device"), ("sqrtn", "native")])
def test_raw_ids_in_a_linear_model_are_a_table_as_wide_as_its_units(start, combiner, backend):
    def build(side):
        weighted = stock.weighted_categorical_column(side.ids("sparse"), "weights")
        words = stock.categorical_column_with_vocabulary_list("words", twins.WORDS)
        columns = [side.ids("dense"), weighted, side.sequence("steps"), words]
        logits = stock.linear_model(features(side), columns, 2, combiner)
        if side.is_ours:
            assert [table.dim for table in mxrec.get_existing_tables()] == [2] * 3
        return logits, tf.train.FtrlOptimizer(0.3, l1_regularization_strength=0.1).minimize(
            loss_of(logits)
        )

    start(backend=backend)
    assert_twins_train_alike(build)


@oldest_and_newest
def test_a_column_has_a_table_wherever_it_would_have_a_variable(native):
    def build(side):
        column, given = side.embedding(side.ids("dense")), features(side)
        shared = side.shared([side.ids("sparse"), side.ids("one")])
        with tf.variable_scope("tower"):
            first = stock.input_layer(given, [column, *shared])
        with tf.variable_scope("tower", reuse=True):
            again = stock.input_layer(features(side, 1), [copy.deepcopy(column)])
        other = stock.input_layer(given, [column, shared[0]])
        frozen = stock.input_layer(given, [column], trainable=False)
        if side.is_ours:
            assert names() == [
                "tower.input_layer.dense_embedding",
                "one_sparse_shared_embedding",
                "input_layer.dense_embedding",
                "input_layer_1.dense_embedding",
            ]
        outputs = [first, again, other, frozen]
        return outputs, tf.train.AdagradOptimizer(0.3).minimize(loss_of(*outputs))

    assert_twins_train_alike(build)


@newest_only
def test_a_var_list_picks_tables_as_it_picks_variables(native):
    def build(side):
        outputs = []
        for scope in ("a", "b", "left_out"):
            with tf.variable_scope(scope):
                columns = [side.embedding(side.ids("dense"))]
                outputs.append(stock.input_layer(features(side), columns))
        optimizers = {"a": tf.train.AdagradOptimizer(0.3), "b": tf.train.FtrlOptimizer(0.2)}
        loss = loss_of(*outputs)
        steps = [
            o.minimize(loss, var_list=tf.trainable_variables(s)) for s, o in optimizers.items()
        ]
        return outputs, steps

    assert_twins_train_alike(build)


@newest_only
def test_an_optimizer_that_is_given_the_embeddings_alone_trains_the_rows(native):
    def build(side):
        rows = stock.input_layer(features(side), [side.embedding(side.ids("dense"))])
        scale = tf.get_variable("scale", initializer=1.5)
        loss = loss_of(rows * scale)
        dense = tf.trainable_variables() if side.is_ours else [scale]
        sparse = mxrec.get_sparse_embedding() if side.is_ours else tf.trainable_variables()[:1]
        pairs = list(zip(tf.gradients(loss, sparse), sparse))
        with tf.control_dependencies([tf.convert_to_tensor(pairs[0][0])]):
            first = tf.train.GradientDescentOptimizer(0.1).minimize(loss, var_list=dense)
        return [rows, scale], [first, tf.train.AdagradOptimizer(0.3).apply_gradients(pairs)]

    assert_twins_train_alike(build)


@newest_only
def test_what_would_leave_the_rows_behind_raises(native_sess):
    column = OURS.embedding(OURS.ids("dense"))
    loss = loss_of(stock.input_layer(features(OURS), [column]) * tf.Variable(1.0))
    optimizer = tf.train.GradientDescentOptimizer(0.1)
    penalty = tf.add_n([tf.nn.l2_loss(each) for each in tf.trainable_variables()])
    with pytest.raises(ValueError, match="dense_embedding.*regularizer"):
        optimizer.minimize(loss + penalty)
    by_hand = optimizer.apply_gradients(optimizer.compute_gradients(loss))
    initialize(native_sess)
    with pytest.raises(tf.errors.InvalidArgumentError, match="dense_embedding.*no optimizer"):
        native_sess.run(by_hand)

    plain = mxrec.embedding_lookup(mxrec.get_embedding_table("plain", 1, 9), [1])
    step = optimizer.minimize(loss + tf.reduce_sum(plain), var_list=tf.trainable_variables())
    initialize(native_sess)
    with pytest.raises(tf.errors.InvalidArgumentError, match="plain.*no optimizer"):
        native_sess.run(step)


@newest_only
def test_a_regularizer_penalizes_the_rows_that_a_step_reads(native_sess):
    column = OURS.embedding(OURS.ids("one"), regularizer=tf.nn.l2_loss)
    stock.input_layer({"one": RAW[[0, 2, 0]]}, [column])
    initialize(native_sess)
    expected = np.sum(twins.matrix("one", (SIZE, twins.DIM))[[0, 2]] ** 2) / 2
    assert native_sess.run(tf.losses.get_regularization_loss()) == pytest.approx(expected)


@oldest_and_newest
def test_parsed_ids_and_strings_reach_their_tables_whole(native_sess):
    ids = ours.categorical_column_with_ids("id")
    words = ours.categorical_column_with_ids("word", tf.string)
    columns = [ours.embedding_column(each, 16, 2000, "sum") for each in (ids, words)]
    columns.append(ours.embedding_column(stock.crossed_column([ids, words], 2**40), 1, 4000))
    spec = stock.make_parse_example_spec(columns)
    assert spec == {"id": tf.VarLenFeature(tf.int64), "word": tf.VarLenFeature(tf.string)}
    example = tf.train.Example()
    example.features.feature["id"].int64_list.value.extend([*RAW.tolist(), *range(1, 1000)])
    example.features.feature["word"].bytes_list.value.extend([b"Heat", b""])
    rows = stock.input_layer(tf.parse_example([example.SerializeToString()], spec), columns)
    initialize(native_sess)
    native_sess.run(rows)
    tables = {table.name: native_sess.run(table.export()) for table in mxrec.get_existing_tables()}
    keys, values = tables["input_layer.id_embedding"]
    assert sorted(keys) == sorted([*RAW[:SIZE], *range(1, 1000)])
    # TensorFlow's default: a normal of deviation 1 / √16, cut off at twice that.
    assert np.abs(values).max() <= 0.5 and values.std() == pytest.approx(0.25 * 0.88, rel=0.03)
    expected = native_sess.run(mxrec.string_ids(["Heat"]))
    assert tables["input_layer.word_embedding"][0].tolist() == expected.tolist()


def test_the_config_file_comes_before_the_defaults(start, graph):
    start(tables={"wide": {"device_vocabulary_size": 7}, "deep": {"device_vocabulary_size": 9}})
    ids = ours.categorical_column_with_ids("one", name="wide")
    deep = ours.embedding_column(ids, 2, None, name="deep")
    stock.linear_model(features(OURS), [ids, deep])
    assert [(t.name, t.dev_vocab_size) for t in mxrec.get_existing_tables()] == [
        ("wide", 7),
        ("deep", 9),
    ]
    with pytest.raises(ValueError, match='"deep".*Leave out the column\'s name'):
        stock.input_layer(features(OURS), [deep])


@oldest_and_newest
def test_warm_starts_and_savers_take_a_table_with_its_variable(native, tmp_path):
    def towers(initial):
        outputs = []
        for scope, value in zip("abc", initial):
            column = ours.embedding_column(OURS.ids("id"), 1, 9, initializer=value)
            with tf.variable_scope(scope):
                outputs.append(stock.input_layer({"id": [RAW[0]]}, [column])[0, 0])
        return outputs

    with tf.Graph().as_default(), tf.Session() as sess:
        outputs = towers([1.0, 2.0, 3.0])
        initialize(sess)
        sess.run(outputs)
        path = tf.train.Saver().save(sess, str(tmp_path / "model"))
    for by_scope in (False, True):
        with tf.Graph().as_default(), tf.Session() as sess:
            outputs = towers([0.0] * 3)
            a, b, c = tf.trainable_variables()
            if by_scope:
                tf.train.init_from_checkpoint(path, {"a/": "b/", "c/": "c/"})
            else:
                tf.train.warm_start(path, [b, c], var_name_to_prev_var_name={b.op.name: a.op.name})
            initialize(sess)
            assert sess.run(outputs) == [0.0, 1.0, 3.0]
    with tf.Graph().as_default(), tf.Session() as sess:
        outputs = towers([0.0] * 3)
        a, b, c = tf.trainable_variables()
        initialize(sess)
        tf.train.Saver([b]).restore(sess, path)
        assert sess.run(outputs) == [0.0, 2.0, 0.0]
        with pytest.raises(ValueError, match=r"b.input_layer.id_embedding.*init_from_checkpoint"):
            tf.train.Saver({a.op.name: b}).restore(sess, path)


IDS = ours.categorical_column_with_ids("one")
HASHED = stock.categorical_column_with_hash_bucket("words", 9)


def in_layer(*columns, **given):
    return stock.input_layer(given or features(OURS), columns)


REFUSED = {
    "dimension": lambda: ours.embedding_column(IDS, 0, 9),
    "device_vocabulary_size": lambda: ours.embedding_column(IDS, 2, "mean"),
    "device_vocabulary_size is missing": lambda: in_layer(ours.embedding_column(IDS, 2, None)),
    "combiner": lambda: ours.embedding_column(IDS, 2, 9, "median"),
    "min_used_times.*min_used": lambda: ours.embedding_column(IDS, 2, 9, min_used=2),
    "weights=": lambda: ours.embedding_column(IDS, 2, 9, ckpt_to_load_from="model"),
    "categorical_column": lambda: ours.embedding_column("one", 2, 9),
    "dtype": lambda: ours.categorical_column_with_ids("one", tf.float32),
    "units": lambda: ours.categorical_column_with_ids("one", dimension=2),
    "a list of columns": lambda: ours.shared_embedding_columns(HASHED, 2, 9),
    "9 buckets.*raw ids": lambda: ours.shared_embedding_columns([IDS, HASHED], 2, 9),
    "differ in dimension": lambda: [
        in_layer(*ours.shared_embedding_columns([IDS], dim, 9)) for dim in (2, 3)
    ],
    "int64, got float32": lambda: in_layer(ours.embedding_column(IDS, 2, 9), one=[1.0]),
    "dtype=tf.string": lambda: in_layer(ours.embedding_column(IDS, 2, 9), one=["a"]),
    "SequenceFeatures": lambda: in_layer(OURS.embedding(OURS.sequence("steps"))),
    "raw.*indicator": lambda: in_layer(stock.indicator_column(IDS)),
    "raw.*embedding": lambda: in_layer(stock.embedding_column(IDS, 2)),
    "no buckets": lambda: stock.linear_model(features(OURS), [stock.indicator_column(IDS)]),
}


@pytest.mark.parametrize("named", REFUSED)
def test_a_mistake_is_refused_by_name(native, graph, named):
    with pytest.raises(ValueError, match=named):
        REFUSED[named]()


@pytest.mark.skipif(twins.HAS_FEATURE_LAYERS, reason="is about Keras 3")
def test_a_layer_of_tf_keras_beside_keras_3_names_the_setting(native):
    layer = pytest.importorskip("tf_keras").layers.DenseFeatures([OURS.embedding(IDS)])
    with pytest.raises(RuntimeError, match="one_embedding.*TF_USE_LEGACY_KERAS=1"):
        layer({"one": tf.constant([1])})
