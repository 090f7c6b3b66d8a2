"""The ops of a device above lower tiers trust none of their inputs, as any graph can feed them."""

import dataclasses

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

from mxrec.backends.index import create_inputs
from mxrec.runtime.native import ops
from tests.driver import run_fails
from tests.environment import newest_only
from tests.test_raw_ops import (
    BATCH,
    DIM,
    IDS,
    MOMENT,
    REFUSALS,
    RETIRED,
    SEARCH,
    SPEC,
    distortions,
    text,
)

ROWS = np.arange(4 * DIM, dtype=np.float32).reshape(4, DIM)
PADDED = np.int64(0)


class Run:
    """One graph with every op, each on the valid outputs of those before it. Any can be fed."""

    def __init__(self, sess):
        options = create_inputs(dataclasses.replace(SPEC, host_capacity=4), "cached")
        self._kept = tf.Variable(np.int64(0), use_resource=True)
        created = ops.mxrec_create_shard(block=np.float32([1, 2]), **options)
        sess.run(self._kept.assign(created, read_value=False))
        self.handle, self.inputs = sess.run(self._kept), {}
        self.add("locate_read", **BATCH, padded=PADDED)
        self.add("locate_export")
        self.add("locate_search", **SEARCH)
        self.add("uncounted_locate_lookup", **BATCH, padded=PADDED)
        self.add("unpin", pin=self.add("locate_upsert", ids=IDS, rows=ROWS).pin)
        context = self.add("locate_lookup", **BATCH, padded=PADDED, **MOMENT).context
        self.add("locate_plan", context=context, clearings=np.int64(0), padded=PADDED)
        rule = {"rule": text("sgd"), "first_state": np.float32([]), "hyper": np.float32([0.5])}
        plan = self.add("locate_update", **rule, padded=np.int64(1), contexts=context)
        down = {"values": np.zeros((8, DIM), np.float32), "state": np.float32([])}
        finite = np.zeros(8, np.int32)
        self.add(
            "end_update",
            pin=plan.pin,
            due=np.int64(1),
            finite=finite,
            **down,
            contexts=context,
        )

    def add(self, name, **given):
        given = {"handle": self.handle, **given}
        fed = {key: tf.placeholder_with_default(value, None) for key, value in given.items()}
        arguments = {key: [value] if key == "contexts" else value for key, value in fed.items()}
        outputs = getattr(ops, f"mxrec_cached_{name}")(**arguments)
        self.inputs[name] = fed, outputs
        return outputs


@pytest.fixture
def run(graph):
    with tf.Session(graph=graph) as sess:
        yield sess, Run(sess)


@newest_only
def test_a_distorted_input_is_served_or_refused(run):
    sess, built = run
    names = {name.title().replace("_", "") for name in dir(ops) if not name.endswith("_fallback")}
    assert len(built.inputs) == sum(name.startswith("MxrecCached") for name in names - RETIRED)
    for name, (fed, outputs) in built.inputs.items():
        sess.run(outputs)
        refused = 0
        for tensor in fed.values():
            for distorted in distortions(np.array(sess.run(tensor))):
                try:
                    sess.run(outputs, {tensor: distorted})
                except REFUSALS:
                    refused += 1
        assert refused, name
    sess.run(ops.mxrec_clear(built.handle))
    sess.run(built.inputs["locate_upsert"][1])
    found = sess.run(built.inputs["locate_read"][1])
    np.testing.assert_array_equal(found.extras[found.places], ROWS[[2, 1, 2, 3]])


def test_a_pin_ends_with_its_run(run):
    sess, built = run
    fed, ended = built.inputs["unpin"]
    number = int(sess.run(fed["pin"] + 1)) - 1  # Fetching the tensor itself would keep it.
    with run_fails(tf.errors.FailedPreconditionError, "pinned by another run"):
        sess.run(ended, {fed["pin"]: number})
