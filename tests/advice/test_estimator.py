"""The advice about Estimators works. Each step takes 1 from the row of id 7, which starts at 5."""

import json
import os
from unittest import mock

import pytest
import tensorflow.compat.v1 as tf

import mxrec
from tests.advice.following import advised, quiet
from tests.serving.stock import by_session

Warm = tf.estimator.WarmStartSettings


def model_fn(features, mode, params):
    training, weight = mode == tf.estimator.ModeKeys.TRAIN, tf.get_variable("weight", [])
    table = mxrec.get_embedding_table(params.get("name", "item"), 1, 4, 5.0, default_value=5.0)
    rows = mxrec.embedding_lookup(table, features["id"])
    step = None
    if training:
        step = mxrec.SGDOptimizer(1.0).minimize(rows + 0 * weight, tf.train.get_global_step())
    saver = mxrec.Saver(**params["saver"]) if "saver" in params else None
    scaffold = tf.train.Scaffold(saver=saver)
    return tf.estimator.EstimatorSpec(mode, {"row": rows}, rows[0, 0], step, scaffold=scaffold)


def inputs():
    return tf.data.Dataset.from_tensors({"id": tf.constant([7], tf.int64)})


def row(estimator):
    return next(estimator.predict(inputs))["row"].item()


def export(estimator, **options):
    def receiver():
        ids = {"id": tf.placeholder(tf.int64, [None])}
        return tf.estimator.export.ServingInputReceiver(ids, ids)

    return os.fsdecode(
        estimator.export_saved_model(estimator.model_dir + "-out", receiver, **options)
    )


def exported_row(estimator):
    return by_session(export(estimator), {"id": [7]})["row"].item()


@pytest.fixture
def make(start, tmp_path):
    def make(folder, params=None, config=None, **arguments):
        config = {"save_summary_steps": 0, "log_step_count_steps": None, **(config or {})}
        config = tf.estimator.RunConfig(**config)
        return mxrec.estimator.Estimator(
            model_fn, str(tmp_path / folder), config, params or {}, **arguments
        )

    start()
    with quiet():
        yield make


def test_warm_starts_from_a_checkpoint(make):
    source = make("first").train(inputs).model_dir
    vocabulary = {"item": tf.estimator.VocabInfo("new", 1, 0, "old")}
    with advised("leave it out of var_name_to_vocab_info"):
        row(make("second", warm_start_from=Warm(source, ".*", vocabulary)))
    assert row(make("second", warm_start_from=Warm(source, "weight|item"))) == 4


def test_warm_starts_from_an_export(make):
    first, film = make("first").train(inputs), {"name": "film"}
    path = export(first, quantize="int8")
    with advised("warm-start from a checkpoint"):
        row(make("second", warm_start_from=path))
    assert row(make("second", warm_start_from=first.model_dir)) == 4

    with advised('leave it out of vars_to_warm_start, or pass missing="empty"'):
        row(make("second", film, warm_start_from=path))
    assert row(make("second", film, warm_start_from=Warm(path, "weight"))) == 5
    second = make("second", film, warm_start_from=path, missing="empty")
    with advised("call train first"):
        export(second)
    assert exported_row(second.train(inputs)) == 4


def test_a_stored_name_that_an_export_lacks(make):
    path, film = export(make("first").train(inputs)), {"name": "film"}
    with advised("correct the name that it is given"):
        row(make("second", film, warm_start_from=path, missing="empty", rename={"film": "itme"}))
    assert row(make("second", film, warm_start_from=path, rename={"film": "item"})) == 4


def test_a_changed_model(make):
    make("run").train(inputs)
    rename = {"rename": {"film": "item"}}
    with advised("so give rename to that"):
        row(make("run", {"name": "film", "saver": {}}, **rename))
    assert row(make("run", {"name": "film", "saver": rename})) == 4

    new = make("run", {"name": "new"}, missing="empty")
    with advised("train it first, or export another checkpoint"):
        export(new)
    assert exported_row(new.train(inputs)) == 4


def test_run_configs(make):
    hosts = {"chief": ["127.0.0.1:1"], "worker": ["127.0.0.1:2"]}
    cluster = json.dumps({"cluster": hosts, "task": {"type": "chief", "index": 0}})
    with mock.patch.dict(os.environ, TF_CONFIG=cluster), advised("add ps tasks to TF_CONFIG"):
        make("run")
    unsaved = {"save_checkpoints_steps": None, "save_checkpoints_secs": None}
    with advised("set save_checkpoints_steps or save_checkpoints_secs"):
        make("run", config=unsaved, save_on_sigterm=True).train(inputs)
    saved = make("run", config={"save_checkpoints_steps": 1}, save_on_sigterm=True).train(inputs)
    assert row(saved) == 4
