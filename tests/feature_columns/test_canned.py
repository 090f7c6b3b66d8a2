"""The canned Estimators give on raw ids what they give on TensorFlow's columns."""

import re

import pytest
import tensorflow.compat.v1 as tf

import mxrec
from tests.environment import TENSORFLOW
from tests.examples.scripts import run_example
from tests.feature_columns import canned
from tests.feature_columns.canned import FORMS, SameKernels, examples, inputs
from tests.feature_columns.twins import OURS, RAW, STOCK, assert_alike, stock
from tests.serving.stock import by_session


def serialized(features):
    for values in zip(*features.values()):
        example = tf.train.Example()
        own = dict(zip(features, values))
        example.features.feature["price"].float_list.value.append(own.pop("price"))
        for key, ids in own.items():
            example.features.feature[key].int64_list.value.extend(ids.ravel().tolist())
        yield example.SerializeToString()


@pytest.mark.parametrize("form, backend", [("v1", "native"), ("v2", "native")])
def test_wide_and_deep_trains_evaluates_warm_starts_and_exports(start, tmp_path, form, backend):
    def two_days(side, folder):
        first = canned.wide_and_deep(form, side, folder / "1")
        first.train(inputs(examples(side, 1)), hooks=[SameKernels()])
        second = canned.wide_and_deep(form, side, folder / "2", warm_start_from=first.model_dir)
        return second.train(inputs(examples(side, 2)))

    start(backend=backend)
    twin, estimator = two_days(STOCK, tmp_path / "stock"), two_days(OURS, tmp_path / "ours")
    features, labels = examples(OURS, 3)
    expected = canned.logits(twin, examples(STOCK, 3))
    assert_alike(canned.logits(estimator, (features, labels)), expected)
    with tf.Graph().as_default(), tf.Session() as sess:
        loss = sess.run(tf.losses.sigmoid_cross_entropy(labels[:, None], expected))
    assert_alike(estimator.evaluate(inputs((features, labels)))["average_loss"], loss)

    ids, rows = mxrec.read_table(estimator.latest_checkpoint(), "linear.linear_model.seen")
    weights = twin.get_variable_value("linear/linear_model/seen/weights")
    assert_alike(rows, weights[[RAW.tolist().index(key) for key in ids]])

    spec = stock.make_parse_example_spec([c for half in canned.halves(OURS) for c in half])
    receiver = tf.estimator.export.build_parsing_serving_input_receiver_fn(spec)
    export = estimator.export_saved_model(str(tmp_path / "exports"), receiver).decode()
    scores = by_session(export, {"inputs": list(serialized(features))})["scores"]
    assert_alike(scores[:, 1:], 1 / (1 + 2.718281828**-expected))


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", ["DNNClassifier", "LinearClassifier"])
def test_the_single_models_train_with_their_default_optimizers(native, tmp_path, form, name):
    def losses(side):
        wide, deep = canned.halves(side)
        arguments = ([4], deep) if name == "DNNClassifier" else (wide[:2],)
        estimator = getattr(FORMS[form], name)(*arguments, model_dir=str(tmp_path), n_classes=3)
        with tf.Graph().as_default(), tf.Session() as sess:
            tf.train.create_global_step()
            features, labels = tf.nest.map_structure(tf.constant, examples(side, 1))
            spec = estimator.model_fn(features, labels, "train", estimator.config)
            sess.run([tf.global_variables_initializer(), tf.tables_initializer()])
            SameKernels().after_create_session(sess, None)
            return [(sess.run(spec.train_op), sess.run(spec.predictions))[1] for _ in range(3)]

    assert_alike(*([each["logits"] for each in losses(side)] for side in (OURS, STOCK)))


def test_sdca_is_refused(native, tmp_path):
    sdca = tf.estimator.experimental.LinearSDCA("price")
    estimator = tf.estimator.LinearClassifier([OURS.ids("user")], str(tmp_path), optimizer=sdca)
    with pytest.raises(ValueError, match="user.*LinearSDCA.*Ftrl"):
        estimator.train(inputs(examples(OURS, 1)))


@pytest.mark.skipif(TENSORFLOW < (2, 0), reason="runs on 2.6.5, which has the ratings")
def test_the_example_learns_who_likes_what(tmp_path, warnings_logged):
    printed = run_example("movielens_wide_and_deep", "--model-dir", tmp_path, "--steps", 200)
    assert float(re.search(r"AUC after 200 steps: (\S+)", printed)[1]) > 0.72
    assert list(tmp_path.glob("export/final/*/saved_model.pb")) and warnings_logged == []
