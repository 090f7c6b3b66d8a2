"""Two ranks on halves of each batch train a canned Estimator as one process does on the whole."""

import pytest
import tensorflow.compat.v1 as tf

import mxrec
from tests.distributed.launch import launch
from tests.environment import TENSORFLOW
from tests.feature_columns import canned
from tests.feature_columns.twins import OURS, STOCK, assert_alike


def train(folder):
    mxrec.init()
    estimator = canned.wide_and_deep("v2", OURS, folder, [mxrec.estimator.WithTables])
    own = tf.nest.map_structure(lambda x: x[mxrec.get_rank_id() :: 2], canned.examples(OURS, 1))
    estimator.train(canned.inputs(own, batch=2), hooks=[canned.SameKernels()])


@pytest.mark.skipif(TENSORFLOW >= (2, 0), reason="runs on TensorFlow 1.15, which starts faster")
def test_two_ranks_give_the_numbers_of_one_process(native, tmp_path):
    launch(2, train, tmp_path / "ranks").results()
    expected = canned.in_a_session(canned.wide_and_deep("v2", STOCK, tmp_path), STOCK, [1])
    trained = canned.wide_and_deep("v2", OURS, tmp_path / "ranks")
    assert_alike(canned.logits(trained, canned.examples(OURS, 0)), expected)
