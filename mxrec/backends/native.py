"""The native back end: index, rows and optimizer state in C++, with fused kernels.

A set of tables takes one op forward and one backward. See cpp/core/table/table_set.h.
"""

from __future__ import annotations

from typing import Any, ContextManager, Sequence

import numpy as np
import tensorflow.compat.v1 as tf

from mxrec import compat
from mxrec.backends import batches, general
from mxrec.backends.index import IndexedShard, ShardSet, best_from
from mxrec.backends.interface import (
    Backend,
    Best,
    Change,
    Expansion,
    Groups,
    LookupContext,
    Request,
    Rule,
    Store,
    Watch,
)
from mxrec.config.table_spec import ShardSpec
from mxrec.runtime import scopes
from mxrec.runtime.native import ops, optional_input, shaped, text_input

for _op in ("LookupTables", "UncountedLookupTables", "ReadTables", "GatherState", "Export"):
    tf.no_gradient(f"Mxrec{_op}")


class NativeShard(IndexedShard):
    def __init__(self, spec: ShardSpec) -> None:
        with scopes.host():
            super().__init__(spec, "host")
            self._finish_init(spec)

    def sum_by_id(
        self, gradients: Sequence[tuple[LookupContext, tf.Tensor]], runs: int | tf.Tensor
    ) -> tuple[LookupContext, tf.Tensor]:
        """One gradient with a row for each id. `runs=0` leaves accumulated sums alone."""
        sums = self.accumulate(runs, [c for c, _ in gradients], [g for _, g in gradients])
        return sums.context, sums.mean

    def read_plan(self, parts: Sequence[tf.Tensor], ids: int | None, watch: Watch) -> tf.Tensor:
        unique_rows = ops.mxrec_plan_read(self.handle(), *parts)
        return watch(shaped(unique_rows, [None, self.spec.dim]), parts[0])

    def top_k(self, queries: tf.Tensor, k: tf.Tensor, max_norm: float) -> Best:
        return best_from(ops.mxrec_search(self.handle(), queries, k, max_norm))

    def export(self) -> tuple[tf.Tensor, tf.Tensor]:
        ids, rows = ops.mxrec_export(self.handle())
        return shaped(ids, [None]), shaped(rows, [None, self.spec.dim])

    def upsert(self, ids: tf.Tensor, rows: tf.Tensor) -> tf.Operation | None:
        return ops.mxrec_upsert(self.handle(), ids, rows)


class _Set(ShardSet):
    def lookup(self, requests: Sequence[Request], watches: Sequence[Watch]) -> list[tf.Tensor]:
        forms, tensors = batches.request_inputs(requests)
        shapes = [
            [batches.result_rows(request.ids, request.splits), shard.spec.dim]
            for request, shard in zip(requests, self._shards)
        ]
        first = requests[0]
        if not first.training:
            return list(map(shaped, ops.mxrec_read_tables(forms, self._handles(), tensors), shapes))
        if first.counted:
            times = optional_input(first.now), optional_input(first.wall_clock)
            found = ops.mxrec_lookup_tables(forms, *times, self._handles(), tensors)
        else:
            found = ops.mxrec_uncounted_lookup_tables(forms, self._handles(), tensors)
        return [
            watch(shaped(rows, shape), shaped(context, [None]))
            for watch, rows, shape, context in zip(watches, found.rows, shapes, found.contexts)
        ]

    def update(self, rule: Rule, changes: Sequence[Change]) -> tf.Operation | None:
        states = [rule.first_state(shard.spec.dim) for shard in self._shards]
        forms = [[len(change.gradients), len(state)] for change, state in zip(changes, states)]
        first_states = np.array([value for state in states for value in state], np.float32)
        layouts = np.array(forms, np.int64), text_input(rule.name), first_states
        handles = [
            _handle_behind(change.gradients[0][0], shard)
            for change, shard in zip(changes, self._shards)
        ]
        hypers = [change.hyper for change in changes]
        contexts, gradients = zip(*(pair for change in changes for pair in change.gradients))
        if not general.is_general(rule):
            hyper = hypers[0] if all(each is hypers[0] for each in hypers) else tf.stack(hypers)
            return ops.mxrec_update_tables(*layouts, hyper, rule.runs, handles, contexts, gradients)

        runs = 0 if rule.runs == 1 else rule.runs  # With 0, sums that were loaded are left alone.

        def update() -> tf.Operation | None:
            found = ops.mxrec_gather_state(*layouts, runs, handles, contexts, gradients)
            new = self._apply(rule, hypers, found)
            return ops.mxrec_scatter_state(
                *layouts, found.due, handles, found.contexts, *zip(*new), contexts
            )

        rule = general.checked(rule, [shard.spec for shard in self._shards])
        return general.exclusively(changes, update)

    def _apply(
        self, rule: Rule, hypers: Sequence[tf.Tensor], found: Any
    ) -> list[tuple[tf.Tensor, tf.Tensor]]:
        """Each table's new rows and state. The tables go in order, as they may share scratch."""
        new: list[tuple[tf.Tensor, tf.Tensor]] = []
        steps = tf.unstack(found.steps, len(hypers))
        for i, shard in enumerate(self._shards):
            dim = shard.spec.dim
            widths = [dim] * len(rule.vectors) + [1] * len(rule.scalars)
            rows, sums = shaped(found.rows[i], [None, dim]), shaped(found.sums[i], [None, dim])
            state = shaped(found.states[i], [None, sum(widths)])
            with tf.control_dependencies(new[-1] if new else []):
                blocks = tf.split(state, widths, 1) if widths else []
                step = shaped(steps[i], [])
                rows, blocks = rule.apply(rows, blocks, sums, tf.unstack(hypers[i]), step)
                new.append((rows, tf.concat(blocks, 1) if widths else state))
        return new


def _handle_behind(context: tf.Tensor, shard: IndexedShard) -> tf.Tensor:
    """The handle that a context's lookup has read, which saves the update an op for each table."""
    if not compat.in_plain_graph() or context.op.type != "MxrecLookupTables":
        return shard.handle()
    handles_start = 3
    return context.op.inputs[handles_start + context.value_index - context.op.get_attr("N")]


class NativeBackend(Backend):
    def create_shard(self, spec: ShardSpec) -> Store:
        return NativeShard(spec)

    def join(self, shards: Sequence[Any]) -> ShardSet:
        return _Set(shards)

    def beside_rows(self) -> ContextManager[Any]:
        return scopes.host()

    beside_plans = beside_rows

    def group(self, requests: Sequence[Request], shards: int = 1) -> list[Groups]:
        return batches.group(requests, shards)

    def expand(self, expansions: Sequence[Expansion]) -> list[tf.Tensor]:
        return batches.expand(expansions)

    expand_plans = expand
