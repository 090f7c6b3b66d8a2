"""`weights` and `accumulation_steps` under the stand-in adapter."""

import numpy as np
import tensorflow.compat.v1 as tf

import mxrec
from tests.driver import assert_close, eighths

MATRIX = eighths(0, 5, 3)


def test_pretrained_rows_and_a_variable_accumulate_under_the_adapter(npu, start, backend, graph):
    start(backend=backend, **{"npu-options": {"precision_mode": "allow_mix_precision"}})
    table = mxrec.get_embedding_table("item", 3, 8, weights=MATRIX)
    init = mxrec.get_init_hashtable_op()
    bias = tf.get_variable("bias", initializer=0.0, use_resource=True)
    ids = tf.placeholder(tf.int64, [2])
    loss = tf.reduce_sum(mxrec.embedding_lookup(table, ids)) + bias
    run = mxrec.MomentumOptimizer(1.0, 0.5, accumulation_steps=2).minimize(loss)
    rows = mxrec.embedding_lookup(table, np.arange(5), training=False)
    with tf.Session(config=mxrec.session_config()) as sess:
        sess.run([tf.global_variables_initializer(), init])
        for batch in ([0, 1], [1, 2], [1, 1], [3, 1], [4, 4]):
            sess.run(run, {ids: batch})
        assert_close(sess.run(rows), MATRIX - np.c_[[0.5, 3, 0.5, 0.5, 0]])
        assert_close(sess.run(bias), -2.5)
    assert npu.ran
