"""The servers' ops trust none of their inputs."""

import numpy as np
import tensorflow.compat.v1 as tf

from mxrec.runtime.native import ops
from mxrec.sharding.servers import encoding, messages
from tests.driver import run_fails


def test_messages_carry_their_parts_and_damaged_ones_are_refused(native_sess):
    run, rows = native_sess.run, np.arange(6, dtype=np.float32).reshape(3, 2)
    sizes, fed = tf.placeholder(tf.int64), tf.placeholder(tf.float32)
    packed = messages.pack(2, [tf.constant([9.0])], [(tf.constant(rows), sizes)])
    for split in ([0, 3], [2, 1]):
        joined, whole = run(messages.unpack(packed, [2, 0]), {sizes: split})
        assert joined.tolist() == rows.tolist() and whole.tolist() == [9, 9]
    for wrong in ([1, 1], [-1, 4], [3], [2**62, 2**62]):
        with run_fails(tf.errors.InvalidArgumentError, "size"):
            run(packed, {sizes: wrong})
    message, unpacked = run(packed[0], {sizes: [2, 1]}), messages.unpack([fed], [2, 0])
    for wrong in (message[:3], message[:-1], np.append(message, 0), np.full(9, -1.0)):
        with run_fails(tf.errors.InvalidArgumentError, "a message is"):
            run(unpacked, {fed: wrong})
    with run_fails(tf.errors.InvalidArgumentError, "no rows of width 3"):
        run(messages.unpack([fed], [3, 0]), {fed: message})


def test_an_unknown_handle_or_request_is_refused(native_sess):
    run, form = native_sess.run, np.int64([2, 0, 1])
    assert run(ops.mxrec_has_access(form, 1, 12345)) == 0
    with run_fails(tf.errors.AbortedError, "parameter server 0"):
        run(ops.mxrec_require_access(form, 1, 0, [12345]))
    with run_fails(tf.errors.FailedPreconditionError, "no table has the handle 12345"):
        run(ops.mxrec_call_shard(12345, encoding.request(1, "is_chief")))
    for wrong in (np.uint8([1, 2, 3]), encoding.request(1, "__init__")):
        with run_fails(tf.errors.InvalidArgumentError, "cannot answer"):
            run(ops.mxrec_call_shard(12345, wrong))
