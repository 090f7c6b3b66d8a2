"""The signatures by which a follower asks an updatable export for its state, and writes to it.

`protocol` has the requests. They run one at a time, under a lock that no lookup takes.

One signature serves all tables, and chooses their handles by the request's target. TensorFlow
optimizes the whole graph at each signature's first call, so one for each table would make a
server's start grow with the square of their number.
"""

from __future__ import annotations

import functools
from typing import Any, Callable, Dict, Sequence

import numpy as np
import tensorflow.compat.v1 as tf

from mxrec.serving import protocol
from mxrec.serving.dense import DenseWeights
from mxrec.serving.frozen import FrozenTable
from mxrec.serving.protocol import HEADER_WORDS, STATE_WORDS
from mxrec.serving.signatures import signature_def
from mxrec.serving.updatable import UpdatableTable, after, mark_of, marks_for

# From the strings `request` to the outputs by name.
Signature = Callable[[tf.Tensor], Dict[str, tf.Tensor]]

# Lookups wait while entries leave the overlay, so those go a few at a time.
_REMOVED_AT_ONCE = 1024
# Stands for a number in an answer. JSON never has this character.
_NUMBER = "\0"
_STATE = f"[{','.join(_NUMBER * (STATE_WORDS + 1))}]"


def signatures(exported: Sequence[FrozenTable], dense: DenseWeights) -> dict[str, Signature]:
    """The signatures of an updatable export, which has at least one table."""
    tables = [table for table in exported if isinstance(table, UpdatableTable)]
    return {
        protocol.STATUS: lambda request: _status(tables, dense, request),
        protocol.UPDATE: lambda request: _update(tables, dense, request),
    }


def signature_defs(exported: Sequence[FrozenTable], dense: DenseWeights) -> dict[str, Any]:
    """Adds the ops of `signatures` to a session's graph."""
    defined = {}
    for name, signature in signatures(exported, dense).items():
        with tf.name_scope(None), tf.name_scope(name):
            request = tf.placeholder(tf.string, [None], "request")
            defined[name] = signature_def({"request": request}, signature(request))
    return defined


def _for_each(request: tf.Tensor, scalar: tf.Tensor) -> tf.Tensor:
    return tf.fill([tf.size(request)], scalar)


def _filled(template: str, numbers: tf.Tensor) -> tf.Tensor:
    texts = tf.concat([tf.as_string(numbers), [""]], 0)
    return tf.strings.reduce_join(tf.strings.join([template.split(_NUMBER), texts]))


def _status(tables: list[UpdatableTable], dense: DenseWeights, request: tf.Tensor) -> Any:
    states = tf.stack([table.variables["state"].read_value() for table in tables])
    with tf.control_dependencies([states]):
        overlays = (table.handles()["overlay"] for table in tables)
        sizes = [tf.raw_ops.LookupTableSizeV2(table_handle=overlay) for overlay in overlays]
    of_dense = (
        dense.variables["state"].read_value()
        if dense.variables
        else tf.constant(protocol.State(0, None, None).words(), tf.int64)
    )
    of_tables = tf.reshape(tf.concat([states, tf.stack(sizes)[:, None]], 1), [-1])
    reads = [table.variables["reads"].read_value() for table in tables]
    numbers = tf.concat([of_tables, of_dense, tf.zeros([1], tf.int64), *reads], 0)

    listed = ",".join(f"[{protocol.describe(table.layout)},{_STATE}]" for table in tables)
    counts = f'{{"read_lookups":{_NUMBER},"read_misses":{_NUMBER}}}'
    stats = ",".join(f'"{table.layout.name}":{counts}' for table in tables)
    template = (
        f'{{"format":{protocol.FORMAT},"tables":[{listed}],'
        f'"dense":[{protocol.describe(dense.layout)},{_STATE}],"stats":{{{stats}}}}}'
    )
    outputs = {
        "answer": _filled(template, numbers),
        "step": tf.reduce_min(states[:, 1]),
        "dense_step": of_dense[1],
    }
    return {name: _for_each(request, output) for name, output in outputs.items()}


def _update(tables: list[UpdatableTable], dense: DenseWeights, request: tf.Tensor) -> Any:
    words = tf.io.decode_raw(request[0], tf.int64)
    action, total, first, number = words[0], words[1], words[2], words[HEADER_WORDS - 1]
    expected, wanted = tf.unstack(tf.reshape(words[3 : HEADER_WORDS - 1], [2, STATE_WORDS]))
    body, target = words[HEADER_WORDS:], _Target(tables, dense, number)
    lock = tf.raw_ops.MutexLock(mutex=tf.raw_ops.MutexV2(shared_name="mxrec_updates"))
    with tf.control_dependencies([lock]):
        state = target.read("state")

    def act() -> tf.Tensor:
        done = tf.cond(
            tf.equal(action, protocol.STAGE),
            lambda: target.stage(total, first, body),
            lambda: target.commit(action, total, body),
        )
        left = after(done, wanted)
        return after(target.assign("state", left), left)

    left = tf.cond(tf.reduce_all(tf.equal(state, expected)), act, lambda: state)
    with tf.control_dependencies([left]):
        overlaid = tf.raw_ops.LookupTableSizeV2(table_handle=target.overlay())
    answer = _filled(_STATE, tf.concat([left, [overlaid]], 0))
    with tf.control_dependencies([answer]):
        released = tf.raw_ops.ConsumeMutexLock(mutex_lock=lock)
    return {"answer": _for_each(request, after(released, answer))}


def _chosen(is_target: Sequence[tf.Tensor], handles: Sequence[tf.Tensor], one: Any) -> tf.Tensor:
    """The target's handle, or the first if it has none."""
    if len(handles) == 1:
        return handles[0]
    # As a vector, a handle no longer carries its variable's shape, on which `Select` would insist.
    chosen, *others = (tf.reshape(handle, one) for handle in handles)
    for condition, other in zip(is_target[1:], others):
        chosen = tf.raw_ops.Select(condition=condition, x=other, y=chosen)
    return tf.reshape(chosen, [])


class _Target:
    """The table, or the dense weights, that a request writes."""

    def __init__(self, tables: list[UpdatableTable], dense: DenseWeights, number: Any) -> None:
        every = [table.handles() for table in tables]
        every.append({part: variable.handle for part, variable in dense.variables.items()})
        is_target = tf.unstack(tf.equal(number, np.arange(len(every), dtype=np.int64)))
        choose = functools.partial(_chosen, is_target, one=tf.constant([1]))
        self._handles = {part: choose([h[part] for h in every if part in h]) for part in every[0]}
        widths = [each.layout.line_words for each in tables] + [dense.layout.line_words]
        self._words = tf.gather(
            np.array(widths, np.int64), tf.clip_by_value(number, 0, len(tables))
        )
        self._tables, self._dense, self._is_dense = tables, dense, is_target[-1]

    def overlay(self) -> tf.Tensor:
        # If a hash table's own handle enters a branch, TensorFlow's optimizer logs errors of types.
        return (self._tables[0].handles() if len(self._tables) == 1 else self._handles)["overlay"]

    def read(self, part: str) -> tf.Tensor:
        dtype = tf.int8 if part == "marks" else tf.int64
        return tf.raw_ops.ReadVariableOp(resource=self._handles[part], dtype=dtype)

    def assign(self, part: str, value: tf.Tensor) -> tf.Operation:
        return tf.raw_ops.AssignVariableOp(resource=self._handles[part], value=value)

    def _zeros(self, count: tf.Tensor) -> tf.Tensor:
        return tf.fill(tf.stack([count, self._words]), np.int64(0))

    def stage(self, total: tf.Tensor, first: tf.Tensor, body: tf.Tensor) -> tf.Tensor:
        lines = tf.reshape(body, tf.stack([-1, self._words]))
        stop = first + tf.shape(lines, out_type=tf.int64)[0]
        staged = tf.cond(
            tf.equal(first, 0), lambda: self._zeros(total), lambda: self.read("staged")
        )
        fits = (first >= 0) & (stop <= tf.shape(staged, out_type=tf.int64)[0])
        places = after(_check(fits, "the lines do not fit"), tf.range(first, stop))
        return after(self.assign("staged", _written(staged, places, lines)), 0)

    def commit(self, action: tf.Tensor, total: tf.Tensor, body: tf.Tensor) -> tf.Tensor:
        def of_table() -> tf.Tensor:
            is_swap = tf.equal(action, protocol.SWAP)
            return tf.cond(is_swap, lambda: self._swap(total), lambda: self._put(total, body))

        if not self._dense.variables:
            return of_table()
        return tf.cond(self._is_dense, lambda: self._unstage(total, self._dense.serve), of_table)

    def _put(self, total: tf.Tensor, body: tf.Tensor) -> tf.Tensor:
        ids, lines = body[:total], tf.reshape(body[total:], tf.stack([total, self._words]))
        marks = self.read("marks")
        marks = _written(marks, mark_of(ids, marks), tf.cast(tf.ones_like(ids), tf.int8))
        ids = after(self.assign("marks", marks), ids)
        overlay = self.overlay()
        return after(
            tf.raw_ops.LookupTableInsertV2(table_handle=overlay, keys=ids, values=lines), 0
        )

    def _unstage(self, total: tf.Tensor, serve: Callable[[tf.Tensor], Any]) -> tf.Tensor:
        staged = self.read("staged")
        is_whole = (total > 0) & tf.equal(tf.shape(staged, out_type=tf.int64)[0], total)
        served = after(serve(after(_check(is_whole, "no such lines are staged"), staged)), 0)
        # Given a constant, TensorFlow's optimizer would conclude that the variable is always empty.
        nothing = self._zeros(tf.minimum(total, 0))
        with tf.control_dependencies([served]):
            return after(self.assign("staged", nothing), 0)

    def _swap(self, total: tf.Tensor) -> tf.Tensor:
        swapped = self._unstage(total, functools.partial(self.assign, "base"))
        with tf.control_dependencies([swapped]):
            ids, _ = tf.raw_ops.LookupTableExportV2(
                table_handle=self.overlay(), Tkeys=tf.int64, Tvalues=tf.int64
            )

        def remove(start: tf.Tensor) -> tf.Tensor:
            overlay, stop = self.overlay(), start + _REMOVED_AT_ONCE
            removal = tf.raw_ops.LookupTableRemoveV2(table_handle=overlay, keys=ids[start:stop])
            return after(removal, stop)

        count = tf.size(ids)
        loop = tf.while_loop(lambda start: start < count, remove, [swapped], parallel_iterations=1)
        marks = after(tf.nest.flatten(loop)[0], tf.fill([marks_for(total)], np.int8(0)))
        return after(self.assign("marks", marks), 0)


def _written(value: tf.Tensor, places: tf.Tensor, entries: tf.Tensor) -> tf.Tensor:
    """Writes into a variable's value. After a scatter, every read of the variable would copy it."""
    return tf.raw_ops.InplaceUpdate(x=value, i=tf.cast(places, tf.int32), v=entries)


def _check(holds: tf.Tensor, message: str) -> Any:
    return tf.raw_ops.Assert(condition=holds, data=[tf.constant(f"mxrec: {message}")])
