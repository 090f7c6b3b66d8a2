"""What the shards of both back ends share: the C++ index on the host, and its handle."""

from __future__ import annotations

import abc
import contextlib
import dataclasses
import itertools
import os
from typing import Any, Callable, NamedTuple, Sequence

import numpy as np
import tensorflow.compat.v1 as tf

from mxrec import compat
from mxrec.backends import plans
from mxrec.backends.index_contents import IndexContents
from mxrec.backends.interface import (
    Ahead,
    Best,
    Drawn,
    Limits,
    Planned,
    PlanParts,
    Request,
    Rule,
    Store,
    StoreSet,
    Watch,
)
from mxrec.compat.branches import as_switches
from mxrec.config.table_spec import STATS, ShardSpec
from mxrec.format.contents import Contents
from mxrec.runtime import scopes
from mxrec.runtime.ascend import adapter
from mxrec.runtime.native import core, ops, optional_input, shaped, text_input
from mxrec.runtime.op_types import OWNER_VARIABLE

_flags = itertools.count(-1, -1)


def create_inputs(spec: ShardSpec, store: str) -> dict[str, np.ndarray]:
    """The inputs of `MxrecCreateShard` but for the block: the spec's plain fields, by name."""
    inputs = {}
    for name, kind, value in [("store", "str", store)] + [
        (field.name, field.type, getattr(owner, field.name))
        for owner in (spec, spec.initial_values)
        for field in dataclasses.fields(owner)
    ]:
        if kind in ("str", "bytes"):
            inputs[name] = np.frombuffer(os.fsencode(value), np.uint8)
        elif kind in ("int", "bool"):
            inputs[name] = np.array(value % 2**64, np.uint64).view(np.int64)
        elif kind in ("float", "Row"):
            inputs[name] = np.array(value, np.float32)
    inputs["table"] = inputs.pop("name")  # An op's `name` is its own.
    return inputs


def best_from(outputs: Any) -> Best:
    """The result of an op that searches."""
    return Best(shaped(outputs.scores, [None, None]), shaped(outputs.best, [None, None]))


class Owner:
    """Keeps the handle that `create` gives, whose tensor owns a C++ object.

    When eager, this object holds that tensor. In a graph, a variable does, so that each session has
    its own and frees it with its other resources; the variable is in no collection, so neither
    savers nor `global_variables_initializer` touch it. `initializer` runs the ops `after` first.
    """

    def __init__(self, create: Callable[[], tf.Tensor], after: Sequence[tf.Operation] = ()) -> None:
        self._variable = self.initializer = None
        with scopes.host():
            if tf.executing_eagerly():
                self.handle = create()
                return
            variable = self._variable = tf.Variable(
                np.int64(0),
                trainable=False,
                collections=[],
                use_resource=True,
                name=OWNER_VARIABLE,
            )

            def assign() -> tf.Tensor:
                assigned = variable.assign(shaped(create(), []), read_value=False)
                with tf.control_dependencies([assigned]):
                    return tf.constant(True)

            with tf.control_dependencies(after):
                exists = tf.is_variable_initialized(variable)
            # TensorFlow lowers the other kind of branch to ops that lack the mark for the host.
            with as_switches() if adapter.runs_model() else contextlib.nullcontext():
                made = tf.cond(exists, lambda: tf.constant(True), assign)
            self.initializer = tf.group(made, name="init")
            self.handle = variable.read_value()

    def read(self) -> tf.Tensor:
        """Read anew for each op, which then follows the caller's control dependencies."""
        with scopes.host():
            return self.handle if self._variable is None else self._variable.read_value()


class Accumulated(NamedTuple):
    """What an update is to apply after a run that added to the sums."""

    context: tf.Tensor
    mean: tf.Tensor
    due: tf.Tensor  # int64 []: 1 if the run was the last of its kind, and otherwise 0.


class IndexedShard(Store):
    """A store whose ids are in a C++ index. A subclass ends its constructor with `_finish_init`."""

    def __init__(self, spec: ShardSpec, store: str, after: Sequence[tf.Operation] = ()) -> None:
        """`store` is "host", "device" or "cached". The init op runs the ops `after` first."""
        if store == "host":
            spec = dataclasses.replace(spec, host_capacity=0)  # The host is then the top tier.
        # An eager table has no more use for its weights.
        self.spec = dataclasses.replace(spec, weights=None)
        make_block = spec.initial_values.block
        block = optional_input(None if make_block is None else make_block(), tf.float32)
        options = create_inputs(spec, store)
        self._index = Owner(lambda: ops.mxrec_create_shard(block=block, **options), after)
        self.locator = self._index.handle
        # Scripts take the init op before they build their optimizer, which may add work to this.
        self._init: Any = None
        self._has_run_init = next(_flags)
        if self._index.initializer is not None:
            noted = ops.mxrec_raise_flag(self._has_run_init)
            self._init = tf.group(self._index.initializer, noted, name="init_rows")

    def _finish_init(self, spec: ShardSpec) -> None:
        self.initializer = self.strict_initializer = self._with_weights(self._init, spec)
        if self.initializer is not None:
            with tf.control_dependencies([self.initializer]):
                self.strict_initializer = self._reinitialize()

    def _reinitialize(self) -> tf.Operation:
        return ops.mxrec_reinitialize(self.handle()).op

    def _init_is_open(self) -> bool:
        return self._init is not None and not core.is_raised(self._has_run_init)

    def expect(self, rule: Rule) -> None:
        if not (self.spec.disk_capacity and self._init_is_open()):
            return
        first_state = np.array(rule.first_state(self.spec.dim), np.float32)
        with tf.init_scope(), tf.control_dependencies([self._index.initializer]):
            reserved = ops.mxrec_expect(self._index.read(), text_input(rule.name), first_state)
        compat.add_control_input(self._init, reserved)

    def handle(self) -> tf.Tensor:
        return self._index.read()

    def contents(self, sess: tf.Session | None, handle: int | None = None) -> Contents:
        return IndexContents(self.handle_in(sess, handle))

    def handle_in(self, sess: tf.Session | None, handle: int | None = None) -> int:
        """The shard's handle in a session, once the plans that were submitted so far are made."""
        if handle is None:
            handle = self.locator if sess is None else sess.run(self.locator)
        core.await_plans(int(handle))
        return int(handle)

    def submit(self, request: Request, ahead: Ahead, limits: Limits) -> tf.Tensor:
        """Starts to plan a training lookup, and gives the plan's int64 serial number."""
        return plans.submit(self.handle(), request, ahead, self._bounds(limits))

    def collect(self, serial: tf.Tensor, limits: Limits) -> Planned:
        plan = plans.collect(self.handle(), serial, limits.ids)
        return Planned(plan.inverse, (shaped(plan.context, [None]), shaped(plan.clearings, [])))

    @abc.abstractmethod
    def read_plan(self, parts: Sequence[tf.Tensor], ids: int | None, watch: Watch) -> tf.Tensor:
        """The unique rows of a plan of that many ids, as they are when the op runs."""

    def _bounds(self, limits: Limits) -> plans.Bounds:
        return plans.Bounds()

    def step(self) -> tf.Tensor:
        return shaped(ops.mxrec_step(self.handle()), [])

    def clock(self) -> tf.Tensor:
        """The time by which this shard would evict, as an int64 scalar."""
        return shaped(ops.mxrec_clock(self.handle()), [])

    def stats(self) -> tf.Tensor:
        return shaped(ops.mxrec_stats(self.handle()), [len(STATS)])

    def records(self, ids: tf.Tensor) -> tf.Tensor:
        return shaped(ops.mxrec_describe(self.handle(), ids), [ids.shape.num_elements(), 3])

    def most_used(self, k: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        ids, counts = ops.mxrec_most_used(self.handle(), k)
        return shaped(ids, [None]), shaped(counts, [None])

    def sample(self, bits: tf.Tensor, power: float) -> Drawn:
        ids, probabilities, total = ops.mxrec_sample(self.handle(), bits, power)
        return Drawn(shaped(ids, [None]), shaped(probabilities, [None]), shaped(total, []))

    def remove(self, ids: tf.Tensor) -> tf.Operation | None:
        return ops.mxrec_remove(self.handle(), ids)

    def clear(self) -> tf.Operation | None:
        return ops.mxrec_clear(self.handle())

    def evict(self, now: tf.Tensor | None) -> tf.Tensor:
        return shaped(ops.mxrec_evict(self.handle(), optional_input(now)), [])

    def accumulate(
        self,
        runs: int | tf.Tensor,
        contexts: Sequence[tf.Tensor],
        gradients: Sequence[tf.Tensor],
        size: int | None = None,
    ) -> Accumulated:
        """See cpp/core/table/accumulator.h. With a `size`, the result is padded to so many ids."""
        context, mean, due = ops.mxrec_sum_gradients(
            self.handle(), runs, size or 0, contexts, gradients
        )
        return Accumulated(
            shaped(context, [None]), shaped(mean, [size, self.spec.dim]), shaped(due, [])
        )

    def _with_weights(self, created: tf.Operation | None, spec: ShardSpec) -> tf.Operation | None:
        """An init op that goes on from `created` to write the weights, if the shard takes them."""
        if spec.weights is None:
            return created
        ids, rows = spec.weights
        if created is None:
            with scopes.host():
                return self._write_weights(tf.constant(ids), tf.constant(rows))

        # Through Python, so that the graph holds no copy of them.
        def supply(takes: int) -> tuple[np.ndarray, np.ndarray]:
            return (ids, rows) if takes else (ids[:0], rows[:0])

        with scopes.host(), tf.control_dependencies([created]):
            takes = ops.mxrec_takes_weights(self.handle())
            fed_ids, fed_rows = tf.numpy_function(supply, [takes], [tf.int64, tf.float32])
            return self._write_weights(shaped(fed_ids, [None]), shaped(fed_rows, [None, spec.dim]))

    def _write_weights(self, ids: tf.Tensor, rows: tf.Tensor) -> tf.Operation | None:
        """An upsert that does not count as the user's, so that it hides no missing load."""
        return ops.mxrec_upsert_weights(self.handle(), ids, rows)


class ShardSet(StoreSet):
    """Some of this rank's shards. What it prepares for a plan is each shard's ids, and counts."""

    def __init__(self, shards: Sequence[IndexedShard]) -> None:
        self._shards = shards
        self._read_handles: list[tf.Tensor] = []

    def prepare(self, requests: Sequence[Request]) -> list[list[tf.Tensor]]:
        return [[each for each in (r.ids, r.counts) if each is not None] for r in requests]

    def submit(
        self,
        prepared: Sequence[Sequence[tf.Tensor]],
        padding_id: int | None,
        now: tf.Tensor | None,
        ahead: Ahead,
        limits: Sequence[Limits],
    ) -> tf.Tensor:
        serials = []
        for shard, (ids, *counts), own in zip(self._shards, prepared, limits):
            request = Request(ids, True, counts[0] if counts else None, padding_id, now=now)
            serials.append(shard.submit(request, ahead, own))
        return tf.stack(serials)

    def collect(self, prepared: Any, started: tf.Tensor, limits: Sequence[Limits]) -> list[Planned]:
        each = zip(self._shards, tf.unstack(started, len(limits)), limits)
        return [shard.collect(serial, own) for shard, serial, own in each]

    def read_plans(
        self, plans: Sequence[PlanParts], ordinal: tf.Tensor, watches: Sequence[Watch]
    ) -> list[tf.Tensor]:
        each = zip(self._shards, plans, watches)
        return [shard.read_plan(*plan, watch) for shard, plan, watch in each]

    def sizes(self) -> tf.Tensor:
        """The rows in use in each shard, as an int64 vector."""
        return shaped(ops.mxrec_shard_sizes(self._handles()), [len(self._shards)])

    def warn_of_skew(self, sizes: tf.Tensor) -> tf.Operation | None:
        """Given every rank's `sizes()` in one vector, warns of tables that are spread unevenly."""
        return ops.mxrec_warn_of_skew(sizes, self._handles())

    def _handles(self) -> list[tf.Tensor]:
        self._read_handles = self._read_handles or [shard.handle() for shard in self._shards]
        return self._read_handles
