"""The canned Estimators give on raw ids what they give on TensorFlow's columns."""

import functools

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import mxrec
from tests.environment import TENSORFLOW
from tests.feature_columns import canned
from tests.feature_columns.canned import SameKernels, examples, inputs
from tests.feature_columns.twins import OURS, RAW, SIZE, STOCK, assert_alike, stock
from tests.serving.stock import by_session


def serialized(features):
    for values in zip(*features.values()):
        example = tf.train.Example()
        own = dict(zip(features, values))
        example.features.feature["price"].float_list.value.append(own.pop("price"))
        for key, ids in own.items():
            example.features.feature[key].int64_list.value.extend(ids.ravel().tolist())
        yield example.SerializeToString()


# Building an Estimator's graphs is slow, so each TensorFlow does most with its own form.
OWN, OTHER = ("v1", "v2") if TENSORFLOW < (2, 0) else ("v2", "v1")


def test_wide_and_deep_trains_evaluates_warm_starts_and_exports(native, tmp_path):
    expected = canned.in_a_session(canned.wide_and_deep(OWN, STOCK, tmp_path), STOCK, [1, 2])
    first = canned.wide_and_deep(OWN, OURS, tmp_path / "1")
    first.train(inputs(examples(OURS, 1)), hooks=[SameKernels()])
    estimator = canned.wide_and_deep(OWN, OURS, tmp_path / "2", warm_start_from=first.model_dir)
    estimator.train(inputs(examples(OURS, 2)))

    features, labels = data = examples(OURS, 0)
    assert_alike(canned.logits(estimator, data), expected)
    likely = 1 / (1 + np.exp(-expected[:, 0]))
    loss = -np.log(np.where(labels, likely, 1 - likely)).mean()
    assert_alike(estimator.evaluate(inputs(data))["average_loss"], loss)
    ids, rows = mxrec.read_table(estimator.latest_checkpoint(), "linear.linear_model.seen")
    assert sorted(ids) == sorted(RAW[:SIZE]) and rows.shape == (SIZE, 1)

    spec = stock.make_parse_example_spec([c for half in canned.halves(OURS) for c in half])
    receiver = tf.estimator.export.build_parsing_serving_input_receiver_fn(spec)
    export = estimator.export_saved_model(str(tmp_path / "exports"), receiver).decode()
    scores = by_session(export, {"inputs": list(serialized(features))})["scores"]
    assert_alike(scores[:, 1], likely)


MODELS = {
    "the other wide and deep": functools.partial(canned.wide_and_deep, OTHER),
    "DNNClassifier": functools.partial(canned.single, "DNNClassifier", OWN),
    "LinearClassifier": functools.partial(canned.single, "LinearClassifier", OWN),
}


@pytest.mark.parametrize("name, backend", zip(MODELS, ["native", "native", "device"]))
def test_the_other_models_train_alike(start, tmp_path, name, backend):
    start(backend=backend)
    assert_alike(*(canned.in_a_session(MODELS[name](s, tmp_path), s, [1]) for s in (OURS, STOCK)))


def test_sdca_is_refused(native, tmp_path):
    sdca = tf.estimator.experimental.LinearSDCA("price")
    estimator = tf.estimator.LinearClassifier([OURS.ids("user")], str(tmp_path), optimizer=sdca)
    with pytest.raises(ValueError, match="user.*LinearSDCA.*Ftrl"):
        estimator.train(inputs(examples(OURS, 1)))
