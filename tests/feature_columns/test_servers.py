"""A canned Estimator on parameter servers gives what TensorFlow's columns give in one process."""

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import mxrec
from mxrec import cli
from tests.environment import TENSORFLOW
from tests.feature_columns import canned
from tests.feature_columns.canned import SameKernels, examples, inputs
from tests.feature_columns.test_canned import OWN, serialized
from tests.feature_columns.twins import OURS, SIZE, STOCK, assert_alike, stock
from tests.servers import cluster


@pytest.mark.skipif(TENSORFLOW >= (2, 0), reason="it is slow, so it runs on TensorFlow 1.15 alone")
def test_a_converted_day_warm_starts_the_next_and_a_server_follows_both(native, tmp_path):
    def estimator(name, **options):
        with cluster.in_this_process().as_task(cluster.CHIEF):
            mixins = [mxrec.estimator.WithTables]
            return canned.wide_and_deep(OWN, OURS, tmp_path / name, mixins, **options)

    first = estimator("1").train(inputs(examples(OURS, 1)), hooks=[SameKernels()])
    spec = stock.make_parse_example_spec([c for half in canned.halves(OURS) for c in half])
    receiver = tf.estimator.export.build_parsing_serving_input_receiver_fn(spec)
    export = first.export_saved_model(str(tmp_path / "exports"), receiver, updatable=True)
    converted = str(tmp_path / "converted")
    assert cli.main(["convert", first.model_dir, converted, "--keep-top", str(SIZE)]) == 0
    second = estimator("2", warm_start_from=converted).train(inputs(examples(OURS, 2)))

    logits = canned.in_a_session(canned.wide_and_deep(OWN, STOCK, tmp_path), STOCK, [1, 2])
    with mxrec.serving.LiveModel(export, second.model_dir, None) as server:
        assert server.refresh() == server.dense_step == 3
        scores = server.predict(inputs=list(serialized(examples(OURS, 0)[0])))["scores"]
    assert_alike(scores[:, 1], 1 / (1 + np.exp(-logits[:, 0])))
