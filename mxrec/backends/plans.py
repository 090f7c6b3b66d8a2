"""The ops by which a shard of either back end plans ahead. See cpp/core/table/planner.h."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import tensorflow.compat.v1 as tf

from mxrec.backends.index import batch_inputs
from mxrec.backends.interface import Ahead, Request
from mxrec.runtime.native import ops, optional_input, shaped

# As in cpp/core/table/entries.h and bound.h.
HOLE, FIXED_ENTRIES = 0, 2
UNPADDED, LEARNED = -1, -2

tf.no_gradient("MxrecReadPlan")


class Bounds(NamedTuple):
    """To how many ids a plan is padded. Each is a number, `UNPADDED` or `LEARNED`."""

    distinct: int = UNPADDED
    new: int = UNPADDED


def keep_stream(stream: tf.Tensor) -> tf.Tensor:
    """Passes a stream on, or opens one for 0. Its plans keep their pins while this tensor lives."""
    return shaped(ops.mxrec_keep_stream(stream), [])


def submit(
    handle: tf.Tensor,
    request: Request,
    ahead: Ahead,
    bounds: Bounds,
    ledger: tf.Tensor | None = None,
) -> tf.Tensor:
    """Starts a plan, and gives its serial number."""
    serial = ops.mxrec_submit_plan(
        handle,
        *batch_inputs(request),
        optional_input(request.now),
        optional_input(request.wall_clock),
        ahead.stream,
        tf.cast(ahead.wanted, tf.int64),
        np.array(bounds, np.int64),
        optional_input(ledger),
    )
    return shaped(serial, [])


def collect(handle: tf.Tensor, serial: tf.Tensor, ids: int | None) -> Any:
    """Waits for a plan of that many ids, and gives the op's outputs."""
    plan = ops.mxrec_collect_plan(handle, serial)
    shaped(plan.members, [ids])
    return plan
