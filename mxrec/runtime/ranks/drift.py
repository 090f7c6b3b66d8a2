"""Notices when the ranks' copies of a trainable variable have drifted apart.

It compares values, so it does not matter what was meant to keep them equal. Each rank sends a few
random projections of each variable, and not the variable.
"""

from __future__ import annotations

from typing import Any, Iterable, Mapping, Sequence

import numpy as np
import tensorflow.compat.v1 as tf

from mxrec.compat import in_plain_graph
from mxrec.compat.scratch import only_if, unique_name
from mxrec.runtime import scopes
from mxrec.runtime.ascend import adapter
from mxrec.runtime.ranks import world
from mxrec.runtime.ranks.dense import is_local

# As a share of a variable's norm. Ranks on different processors may round an update differently.
_TOLERANCE = 1e-5
_DIRECTIONS = np.random.RandomState(0).randn(4099, 4)
_LABEL = "values of trainable variables"
# A meta graph leaves out a collection whose key is no string.
_CHECKS = ("mxrec", "checks for drift")


def refuse_drift(values: Mapping[str, np.ndarray]) -> None:
    """Raises on all ranks unless they have the same values. It is collective, and acts at once."""
    message = _find_drift(values.items())
    if message:
        raise RuntimeError(message)


def refuse_drift_in_session(sess: tf.Session) -> None:
    """`refuse_drift` for the trainable variables of a session's graph. It adds no ops."""
    if world.communicator().size > 1:
        variables = _compared(sess.graph.get_collection(tf.GraphKeys.TRAINABLE_VARIABLES))
        refuse_drift(dict(zip((variable.name for variable in variables), sess.run(variables))))


def is_due(earlier_steps: Any) -> Any:
    """Whether a step compares the ranks: it does after 0, 1, 2, 4, 8, ... earlier ones."""
    if tf.is_tensor(earlier_steps):
        return tf.equal(tf.bitwise.bitwise_and(earlier_steps, earlier_steps - 1), 0)
    return earlier_steps & (earlier_steps - 1) == 0


def check_in_first_steps(variables: Sequence[Any]) -> tf.Operation | None:
    """An op that fails if the variables differ, in those of its runs that `is_due` names.

    Make it wait for the step's gradients, so that a step which fails counts on no rank, and make
    the update wait for it. It is None where there is nothing to compare, and on an NPU, whose
    variables no op of the host's may read.
    """
    variables = _compared(variables)
    if world.communicator().size == 1 or not variables or adapter.runs_model():
        return None
    names = [getattr(variable, "path", variable.name) for variable in variables]

    label = _LABEL
    if in_plain_graph():  # A step with several optimizers runs their checks in any order.
        tf.add_to_collection(_CHECKS, names)
        label += f" #{len(tf.get_collection(_CHECKS))}"

    def find(*values: np.ndarray) -> bytes:
        return _find_drift(zip(names, values), label).encode()

    def compare() -> tf.Operation:
        values = [tf.identity(variable) for variable in variables]
        message = tf.reshape(tf.numpy_function(find, values, tf.string), [])
        return tf.Assert(tf.equal(message, ""), [message])

    with scopes.host():
        return only_if(is_due(_earlier_runs()), compare)


def _compared(variables: Sequence[Any]) -> list[Any]:
    return [variable for variable in variables if not is_local(variable)]


def _earlier_runs() -> tf.Tensor:
    """Counts its own runs. The count is in a hash table, which needs no initializer."""
    table = tf.raw_ops.MutableHashTableV2(
        key_dtype=tf.int64, value_dtype=tf.int64, shared_name=unique_name("runs")
    )
    zero = tf.constant(0, tf.int64)
    runs = tf.raw_ops.LookupTableFindV2(table_handle=table, keys=zero, default_value=zero)
    counted = tf.raw_ops.LookupTableInsertV2(table_handle=table, keys=zero, values=runs + 1)
    with tf.control_dependencies([counted]):
        return tf.reshape(runs, [])


def _find_drift(values: Iterable[tuple[str, np.ndarray]], label: str = _LABEL) -> str:
    """The error's text, or "" if the ranks agree. They must list the variables in one order."""
    own = [(name, _sketch(value)) for name, value in values]
    first, *others = world.communicator().gather_values(label, own)
    for rank, theirs in enumerate(others, 1):
        differing = [
            name
            for (name, ours), (_, other) in zip(first, theirs)
            if not np.allclose(ours, other, 0, _TOLERANCE * np.nan_to_num(ours[0]), equal_nan=True)
        ]
        differing += [name for name, _ in first[len(theirs) :] + theirs[len(first) :]]
        if differing:
            more = f" and {len(differing) - 1} more" if len(differing) > 1 else ""
            return (
                f"ranks 0 and {rank} have different values of the trainable variable "
                f"{differing[0]}{more}, so they train different models on the same rows. Start "
                "them alike with mxrec.distributed.broadcast_variables, and combine their "
                "gradients with mxrec.distributed.allreduce_gradients. If it differs on purpose, "
                "give it to mxrec.distributed.register_local_variables"
            )
    return ""


def _sketch(value: np.ndarray) -> list[float]:
    """The norm, and then the projections."""
    flat, period = np.asarray(np.real(value), np.float64).ravel(), len(_DIRECTIONS)
    whole = len(flat) - len(flat) % period
    with np.errstate(invalid="ignore", over="ignore"):
        folded = flat[:whole].reshape(-1, period).sum(axis=0)
        folded[: len(flat) - whole] += flat[whole:]
        return [float(np.linalg.norm(flat)), *map(float, folded @ _DIRECTIONS)]
