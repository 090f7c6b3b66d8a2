"""Variables that hold one step's values, and branches that cost little when they are not taken."""

from __future__ import annotations

import itertools
from typing import Any, Callable

import tensorflow.compat.v1 as tf
from tensorflow.python.ops import resource_variable_ops

from mxrec.compat.graphs import Variable, in_plain_graph

_numbers = itertools.count()


def unique_name(kind: str) -> str:
    """A name for a resource that no other graph or function of this process has."""
    return f"mxrec_{kind}_{next(_numbers)}"


def scratch(value: Any) -> Any:
    """A variable that each run fills with `value` before it uses it.

    It is in no collection and needs no initializer, and a `tf.function` may make one in any trace.
    """
    value = tf.convert_to_tensor(value)
    if tf.executing_eagerly():
        return Variable(value, trainable=False)
    name = unique_name(f"scratch_{value.dtype.name}")  # Workers share a parameter server's names.
    handle = tf.raw_ops.VarHandleOp(dtype=value.dtype, shape=value.shape, shared_name=name)
    with tf.control_dependencies([tf.raw_ops.AssignVariableOp(resource=handle, value=value)]):
        filled = tf.identity(handle, name)
    return resource_variable_ops.BaseResourceVariable(
        trainable=False,
        shape=value.shape,
        dtype=value.dtype,
        handle=filled,
        handle_name=name,
        unique_id=name,
        handle_deleter=object(),  # Old releases would make one, which only an eager handle suits.
    )


def only_if(condition: tf.Tensor, build: Callable[[], tf.Operation]) -> tf.Operation:
    """An op that runs what `build` makes if a boolean scalar is true."""

    def taken() -> tf.Tensor:
        with tf.control_dependencies([build()]):
            return tf.identity(condition)

    if not in_plain_graph():
        return tf.group(tf.cond(condition, taken, lambda: tf.identity(condition)))
    # A bare branch: `tf.cond` would add an op for each tensor and variable that `build` uses.
    skipped, chosen = tf.raw_ops.Switch(data=condition, pred=condition)
    with tf.control_dependencies([tf.identity(chosen)]):
        done = taken()
    return tf.raw_ops.Merge(inputs=[done, skipped]).output.op
