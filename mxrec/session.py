"""The session settings that the back end and the ranks need."""

from __future__ import annotations

import os

import tensorflow.compat.v1 as tf

from mxrec.ascend import adapter, system
from mxrec.ascend.session import amend_config
from mxrec.lifecycle import get_rank_size
from mxrec.runtime import checks, native

# For a graph that is not built yet: enough for this many lookups in one run.
_WAITING_THREADS = 128


def session_config(config: tf.ConfigProto | None = None) -> tf.ConfigProto:
    """A `ConfigProto` that suits the back end and the ranks: an amended copy of `config`, if given.

    Several ranks need it on TensorFlow 1.15 and 2.6, where an exchange holds a thread while it
    waits. Call it after building the graph if one run makes more than 128 lookups. On Ascend every
    session needs it: see docs/ascend.md.

        with tf.Session(config=mxrec.session_config()) as sess: ...
    """
    amended = tf.ConfigProto()
    if config is not None:
        if not isinstance(config, tf.ConfigProto):
            raise checks.refuse("config", "a tf.compat.v1.ConfigProto or None", config)
        amended.CopyFrom(config)
    if get_rank_size() > 1 and not native.core.exchanges_are_async():
        _reserve_threads(amended)
    amend_config(amended, get_rank_size())
    if get_rank_size() > 1 and adapter.in_use():
        system.take_options(amended)
    return amended


def _reserve_threads(config: tf.ConfigProto) -> None:
    operations = tf.get_default_graph().get_operations()
    waiting = max(_WAITING_THREADS, sum(op.type == "MxrecExchange" for op in operations))
    working = max(config.inter_op_parallelism_threads, 0) or len(os.sched_getaffinity(0))
    config.inter_op_parallelism_threads = waiting + working
    # The shared pool keeps the size that the process's first session gave it.
    config.use_per_session_threads = True
    for pool in config.session_inter_op_thread_pool:
        pool.num_threads = waiting + (pool.num_threads or working)
