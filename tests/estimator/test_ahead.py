"""An input function may look ahead."""

import pytest
import tensorflow.compat.v1 as tf

import mxrec
from tests.driver import assert_close

if not hasattr(tf, "estimator"):
    pytest.skip("this TensorFlow has no Estimators", allow_module_level=True)

from tests.estimator import models


def test_training_on_plans_resumes_and_equals_a_stock_variable(runtime, tmp_path):
    plain = models.inputs(*models.examples(0))

    def planned():
        size = models.DIM, 2 * models.IDS, models.FIRST
        table = mxrec.get_embedding_table("item", *size, default_value=models.FIRST)
        return mxrec.look_ahead(plain(), {"id": table})

    ours, stock = models.make(tmp_path / "ours"), models.make(tmp_path / "stock", stock=True)
    for estimator, input_fn in ((ours, planned), (stock, plain)):
        estimator.train(input_fn, steps=2).train(input_fn)
    assert_close(models.scores(ours), models.scores(stock))
