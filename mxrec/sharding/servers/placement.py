"""Finds the parameter servers of a new table, and puts ops on them."""

from __future__ import annotations

import contextlib
from typing import Any, Callable, Iterator, Sequence

import tensorflow.compat.v1 as tf

from mxrec.backends import general
from mxrec.compat import clusters


def find_servers() -> list[str]:
    """The tasks for a table that is made here. There are none for a table of this process.

    Under `replica_device_setter` they are all of its tasks. Under any other scope, the table goes
    whole to the task that a variable would go to.
    """
    if tf.executing_eagerly() or not clusters.may_name_a_job():
        return []
    probe = tf.raw_ops.VarHandleOp(dtype=tf.int64, shape=[], name="placement")
    task = _remote_task(probe.device)
    if task is None:
        return []
    tasks = clusters.server_tasks(task.job)
    return [each.to_string() for each in [task.replace(task=n) for n in range(tasks)] or [task]]


def check_reachable(prefix: str, servers: Sequence[str]) -> None:
    """Raises in a function that runs whole on one task, unless that is the table's only server."""
    graph = clusters.graph_around_confined_function()
    if graph is not None:
        with graph.as_default():
            task = _remote_task(tf.no_op("placement").device)
        if task is None or [task.to_string()] != list(servers):
            raise ValueError(
                f"{prefix}it is on parameter servers, which this function cannot reach. A "
                "function of Dataset.map runs on one task. On TensorFlow 1, so do a tf.function "
                "and control flow v2. Use the table in the model, outside those"
            )


def _remote_task(device: str) -> tf.DeviceSpec | None:
    spec = tf.DeviceSpec.from_string(device or "")
    if spec.job in (None, "localhost"):
        return None
    return tf.DeviceSpec(spec.job, spec.replica, spec.task)


@contextlib.contextmanager
def on(device: str) -> Iterator[None]:
    """Overrides every enclosing scope of devices and colocation."""
    with tf.get_default_graph().colocate_with(None, True), tf.device(None), tf.device(device):
        yield


def update_variable(
    variable: Any, gradient: tf.Tensor, update: Callable[[Any, tf.Tensor], Any]
) -> tf.Operation | None:
    """Builds `update(variable, gradient)`, which reads the variable and then assigns it.

    On a parameter server, another worker's update between the two would be lost. So there it runs
    beside the variable, under a mutex.
    """
    if tf.executing_eagerly() or _remote_task(variable.device) is None:
        return update(variable, gradient)
    with on(variable.device):
        arrived = tf.identity(gradient)
        mutex = f"mxrec_update/{variable.name}"
        return general.exclusively([arrived], lambda: update(variable, arrived), mutex)
