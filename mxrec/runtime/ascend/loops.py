"""Whether an NPU may take several steps in one run, which the adapter calls `iterations_per_loop`.

The adapter allows that only without its mixed mode, and with the iterator feeding the NPU through a
queue. So a step must lie on the NPU from its iterator on, with static shapes. And as the NPU then
gets just one part of a run, nothing in the graph may go from it to the host and back.
"""

from __future__ import annotations

from typing import AbstractSet, Iterable, Iterator

import tensorflow.compat.v1 as tf

from mxrec import compat
from mxrec.compat.branches import set_flag
from mxrec.runtime import op_types, scopes
from mxrec.runtime.ascend import placement
from mxrec.runtime.ascend.branching import IN_BRANCHES

# The host's ops that copy a step log (backends/device/step_log.py) at the end of a step, and
# those that do so at any time. A meta graph leaves out these collections.
STEP_LOG_COPIES = ("mxrec", "step log copies")
STEP_LOG_FETCHES = ("mxrec", "step log fetches")

_HOST_TYPES = (tf.string, tf.variant, tf.float64)


def host_ops_in_step(update: tf.Operation) -> list[tf.Operation]:
    """The host's ops between an update and its iterators. The step log's copy comes after it."""
    judge = _Judge(update.graph)
    return [op for op in judge.step_of(update) if judge.is_host(op)]


def find_obstacle(graph: tf.Graph) -> str | None:
    """Why the graph needs the host in each step, or None if it does not."""
    return next(_obstacles(graph), None)


def before_copies(updates: Iterable[tf.Operation]) -> list[tf.Operation]:
    """What to wait for in place of some updates, so as not to wait for the host."""
    copies, ends = tf.get_collection(STEP_LOG_COPIES), []
    for op in updates:
        passes_on = copies and (op.type == "NoOp" or op in copies)
        ends += before_copies(op.control_inputs) if passes_on else [op]
    return ends


def detach_host(graph: tf.Graph) -> None:
    """Takes the step logs' copies out of the updates, as the NPU repeats only an op that it has."""
    for variable in filter(scopes.is_on_host, graph.get_collection(IN_BRANCHES)):
        set_flag(variable, scopes.HOST_MARK, False)
    copies = set(graph.get_collection(STEP_LOG_COPIES))
    for op in graph.get_operations():
        if copies.intersection(op.control_inputs):
            compat.set_control_inputs(op, _without(copies, op.control_inputs))


def get_report_steps_op() -> tf.Operation:
    """The op that tells the host which steps an NPU has taken. Run it after each run of a loop.

    The host can then let go of those steps' rows. It is needed only with `iterations_per_loop`
    above 1, and does nothing without an NPU. See docs/ascend.md.

    Returns:
      An op for all tables of the default graph.

    >>> with tf.Graph().as_default(), tf.Session() as sess:
    ...     sess.run(mxrec.get_report_steps_op())
    """
    with scopes.host():
        return tf.group(tf.get_collection(STEP_LOG_FETCHES), name="mxrec_report_steps")


def _obstacles(graph: tf.Graph) -> Iterator[str]:
    if not graph.get_collection(STEP_LOG_COPIES):
        yield "the default graph has no update that takes its ids from mxrec.look_ahead"
    judge = _Judge(graph)
    for update in graph.get_collection(tf.GraphKeys.TRAIN_OP):
        for op in judge.step_of(getattr(update, "op", update)):
            if judge.is_host(op):
                yield f"its op {op.name} runs on the host"
            if _is_iterator(op) and not all(each.shape.is_fully_defined() for each in op.outputs):
                yield f"the shapes of {op.name} are not static; batch with drop_remainder=True"
    after_npu: set[tf.Operation] = set()
    after_return: set[tf.Operation] = set()
    for op in graph.get_operations():
        earlier = judge.earlier(op)
        on_npu = not judge.is_host(op) and not judge.is_nowhere(op)
        if on_npu and after_return.intersection(earlier):
            yield f"the NPU's op {op.name} waits for the host, which waits for the NPU"
        if on_npu or after_npu.intersection(earlier):
            after_npu.add(op)
            if judge.is_host(op) or after_return.intersection(earlier):
                after_return.add(op)


class _Judge:
    def __init__(self, graph: tf.Graph) -> None:
        self._constants = placement.constants_of(graph)
        self._copies = set(graph.get_collection(STEP_LOG_COPIES))
        self._in_branches = set(graph.get_collection(IN_BRANCHES))
        # Without CANN's list, the model's own ops are taken to be on it.
        self._listed: AbstractSet[str] | None = None
        if placement.installed_list() is not None:
            self._listed = placement.supported_ops()

    def is_nowhere(self, op: tf.Operation) -> bool:
        return op.type == "NoOp" or op in self._constants

    def is_host(self, op: tf.Operation) -> bool:
        if self.is_nowhere(op) or _is_iterator(op) or op in self._in_branches:
            return False
        return (
            scopes.is_on_host(op)
            or op_types.is_ours(op.type)
            or op.type.startswith(("Placeholder", "PyFunc", "EagerPyFunc", "Assert", "Iterator"))
            or any(each.dtype.base_dtype in _HOST_TYPES for each in [*op.inputs, *op.outputs])
            or (self._listed is not None and op.type not in self._listed)
        )

    def step_of(self, update: tf.Operation) -> Iterable[tf.Operation]:
        found: dict[tf.Operation, None] = {}
        ahead = [update]
        while ahead:
            op = ahead.pop()
            if op not in found:
                found[op] = None
                ahead += [] if _is_iterator(op) else self.earlier(op)
        return found

    def earlier(self, op: tf.Operation) -> list[tf.Operation]:
        """What it waits for once `detach_host` has been called."""
        return [*(tensor.op for tensor in op.inputs), *_without(self._copies, op.control_inputs)]


def _is_iterator(op: tf.Operation) -> bool:
    return op.type == "IteratorGetNext"


def _without(copies: AbstractSet[tf.Operation], ops: Iterable[tf.Operation]) -> list[tf.Operation]:
    """The ops, with what each copy waits for in its place."""
    return [each for op in ops for each in (op.control_inputs if op in copies else [op])]
