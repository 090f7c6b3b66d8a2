"""A shard whose rows are on a device. cpp/core/device_shard.h tells how the two sides agree."""

from __future__ import annotations

import functools
import operator
from typing import Callable, NamedTuple, Sequence

import numpy as np
import tensorflow.compat.v1 as tf

from mxrec.backends.device import pieces, pooling
from mxrec.backends.device.contents import DeviceContents, Mover
from mxrec.backends.device.matrix import Matrices, Matrix, Site, split_state
from mxrec.backends.index import IndexedShard, Owner, batch_inputs
from mxrec.backends.interface import Request, Rule, Ticket, Watch
from mxrec.runtime import compat, scopes, tensors
from mxrec.runtime.native import ops, optional_input, shaped, text_input
from mxrec.specs.contents import Contents
from mxrec.specs.table import STATS, ShardSpec

_FIXED_EXTRAS = 2

for _op in ("MxrecDeviceLookup", "MxrecDeviceRead", "MxrecDeviceExport"):
    tf.no_gradient(_op)


class _Ticket(NamedTuple):
    index: tf.Tensor  # The C++ ticket.
    size: int | None  # The number of ids, if it is static.
    bags: tf.Tensor | None  # Each id's bag, if the result is pooled.
    result: tf.Tensor


class DeviceShard(IndexedShard):
    """Each action is a host op that gives row numbers, and then stock ops on the device.

    Where the number of ids is static, what the host gives is padded to a static shape.
    """

    def __init__(self, spec: ShardSpec, site: Site) -> None:
        self._site = site
        self.may_branch = not site.on_ascend
        self._matrices = Matrices(spec, site)
        self._mover = Mover(spec, self._matrices)
        self._allocated_at_init: set[Matrix] = set()
        with scopes.host():
            # Rows first, so that a table that is too large is refused for their bytes.
            rows = [] if site.on_ascend else [self._matrices.rows.allocate()]
            super().__init__(spec, holds_rows=False, after=rows)
            with tf.control_dependencies([self._initializer]):
                index = self.handle()
            self._owner = Owner(lambda: ops.mxrec_device_create(index), after=[index.op])
            self._init = tf.group(self._owner.initializer, name="init_device")
            if site.on_ascend:
                self._is_empty = self._require_empty()
                self._allocate_at_init(self._matrices.rows)
            self._initializer = self._with_weights(self._init, spec)

    def lookup(self, request: Request, watch: Watch) -> tf.Tensor:
        size = request.ids.shape.num_elements()
        with scopes.host():
            bags = None if request.splits is None else pooling.bags_of(request.ids, request.splits)
            inputs = [self._owner.read(), *batch_inputs(request), int(size is not None)]
            times = [optional_input(request.now), optional_input(request.wall_clock)]
            with tf.control_dependencies([] if bags is None else [bags]):  # Bad splits stop it.
                if request.training:
                    found = ops.mxrec_device_lookup(*inputs, *times)
                else:
                    found = ops.mxrec_device_read(*inputs)
        result = shaped(self._read(found, size), [*request.ids.shape.as_list(), self.spec.dim])
        if bags is not None:
            result = pooling.sum_bags(result, bags, request.splits, self._site)
        if not request.training:
            return result
        return watch(result, _Ticket(shaped(found.ticket, [None]), size, bags, result))

    def update(
        self, rule: Rule, hyper: tf.Tensor, gradients: Sequence[tuple[Ticket, tf.Tensor]]
    ) -> tf.Operation:
        first_state = np.array(rule.first_state(self.spec.dim), np.float32)
        matrices = self._matrices.holding(len(first_state))
        assert matrices is not None, f"{rule.name} has more state than a device shard declares"
        tickets = [ticket for ticket, _ in gradients]
        each_id = [self._gradient_of_each_id(*pair) for pair in gradients]
        due = None
        if rule.runs > 1:
            tickets, each_id, due = self._accumulated(rule.runs, tickets, each_id)
        sizes = [ticket.size for ticket in tickets]
        size = None if None in sizes else sum(sizes)
        count = None if size is None else min(size, self.spec.capacity) + 1

        # The lookups must have read their rows, even if no gradient depends on them.
        ready = [*each_id, *(ticket.result for ticket in tickets), *self._allocate(matrices)]
        with scopes.host(), tf.control_dependencies(ready):
            plan = ops.mxrec_device_plan_update(
                self._owner.read(),
                text_input(rule.name),
                first_state,
                hyper,
                int(size is not None),
                [ticket.index for ticket in tickets],
            )
            targets = shaped(plan.targets, [count])
            segments = tf.size(targets) if count is None else count

        with self._site.scope():
            joined = each_id[0] if len(each_id) == 1 else tf.concat(each_id, 0)
            sums = tf.unsorted_segment_sum(joined, shaped(plan.members, [size]), segments)
            slots, places, extras = self._located(plan, count)
            state_slots = _after_first_state(
                shaped(plan.state_slots, [count]), matrices, first_state
            )
            columns = [sums, targets, slots, places, state_slots]
            numbers, step = tf.unstack(hyper), shaped(plan.step, [])

            def train(piece: Sequence[tf.Tensor]) -> tuple[tf.Tensor, list[tf.Operation]]:
                sums, targets, slots, places, state_slots = piece
                state = [matrix.gather(state_slots) for matrix in matrices]
                rows = self._gather(slots, places, extras)
                rows, state = rule.apply(rows, state, sums, numbers, step)
                finite = _are_finite([rows, *state])
                written = compat.where(finite, targets, self._matrices.rows.spare_row)
                blocks = zip([self._matrices.rows, *matrices], [rows, *state])
                return written, [matrix.scatter(written, block) for matrix, block in blocks]

            written, writes = pieces.run(train, columns, self._site)
        with scopes.host(), tf.control_dependencies(writes):
            if due is not None:
                end = tf.cast(due, tf.int32) * tf.size(targets)
                targets, written = targets[:end], written[:end]
            return ops.mxrec_device_confirm_update(
                self._owner.read(), plan.receipts, targets, written
            )

    def stats(self) -> tf.Tensor:
        with scopes.host():
            return shaped(ops.mxrec_device_stats(self._owner.read()), [len(STATS)])

    def export(self) -> tuple[tf.Tensor, tf.Tensor]:
        with scopes.host():
            found = ops.mxrec_device_export(self._owner.read())
        return shaped(found.ids, [None]), self._read(found, None)

    def upsert(self, ids: tf.Tensor, rows: tf.Tensor) -> tf.Operation:
        return self._write(ids, rows, ops.mxrec_device_confirm_upsert)

    def _write_weights(self, ids: tf.Tensor, rows: tf.Tensor) -> tf.Operation:
        return self._write(ids, rows, ops.mxrec_device_confirm_weights)

    def _write(
        self, ids: tf.Tensor, rows: tf.Tensor, confirm: Callable[..., tf.Operation]
    ) -> tf.Operation:
        with scopes.host():
            with tf.control_dependencies([rows]):  # Values that are refused claim no slots.
                targets, receipts = ops.mxrec_device_plan_upsert(self._owner.read(), ids)
            write = self._matrices.rows.scatter(shaped(targets, ids.shape), rows)
            with tf.control_dependencies([write]):
                return confirm(self._owner.read(), receipts)

    @property
    def locator(self) -> tf.Tensor:
        return self._owner.handle

    def contents(self, sess: tf.Session | None, handle: int | None = None) -> Contents:
        return DeviceContents(self.handle_in(sess, handle), sess, self._mover)

    def _read(self, located: Sequence[tf.Tensor], count: int | None) -> tf.Tensor:
        """The rows that a host op has located with its first three outputs."""
        return self._gather(*self._located(located, count))

    def _located(self, located: Sequence[tf.Tensor], count: int | None) -> list[tf.Tensor]:
        slots, places, extras = located[:3]
        room = None if count is None else count + _FIXED_EXTRAS
        return [
            shaped(slots, [count]),
            shaped(places, [count]),
            shaped(extras, [room, self.spec.dim]),
        ]

    def _gather(self, slots: tf.Tensor, places: tf.Tensor, extras: tf.Tensor) -> tf.Tensor:
        with self._site.scope():
            return self._matrices.rows.gather(slots) + tf.gather(extras, places)

    def _gradient_of_each_id(self, ticket: _Ticket, gradient: tf.Tensor) -> tf.Tensor:
        wanted = ticket.result.shape
        with self._site.scope():
            if not (wanted.is_fully_defined() and gradient.shape.is_fully_defined()):
                shapes = tensors.shape(ticket.result), tensors.shape(gradient)
                with scopes.host():
                    message = f"{self.spec.about}a gradient must have the shape of its embedding"
                    fits = tf.Assert(tensors.same_shape(*shapes), [message, *shapes])
                with tf.control_dependencies([fits]):
                    gradient = shaped(tf.identity(gradient), wanted)
            return gradient if ticket.bags is None else tf.gather(gradient, ticket.bags)

    def _accumulated(
        self, runs: int, tickets: Sequence[_Ticket], each_id: Sequence[tf.Tensor]
    ) -> tuple[list[_Ticket], list[tf.Tensor], tf.Tensor]:
        """Adds the gradients up on the host. Until they are due, the update gets only holes."""
        sizes = [ticket.size for ticket in tickets]
        size = None
        if self._site.on_ascend and None not in sizes:  # Each new shape would be compiled.
            size = min(runs * sum(filter(None, sizes)), self.spec.capacity)
        with scopes.host(), tf.control_dependencies([ticket.result for ticket in tickets]):
            sums = self._accumulate(runs, [ticket.index for ticket in tickets], each_id, size)
        return [_Ticket(sums.ticket, size, None, sums.mean)], [sums.mean], sums.due

    def _allocate(self, matrices: Sequence[Matrix]) -> list[tf.Operation]:
        """What an update must run first. On Ascend nothing, as the init op is given the work."""
        if not self._site.on_ascend:
            return [self._matrices.allocations[matrix] for matrix in matrices]
        for matrix in matrices:
            self._allocate_at_init(matrix)
        return []

    def _allocate_at_init(self, matrix: Matrix) -> None:
        if matrix not in self._allocated_at_init:
            self._allocated_at_init.add(matrix)
            with tf.init_scope(), tf.control_dependencies([self._is_empty]):
                # Scripts take the init op before they build their optimizer.
                compat.add_control_input(self._init, matrix.allocate())

    def _require_empty(self) -> tf.Operation:
        with tf.control_dependencies([self._owner.initializer]):
            size = self.stats()[STATS.index("size")]
        message = "on Ascend, running the init op again would wipe its rows; run it once a session"
        return tf.Assert(tf.equal(size, 0), [self.spec.about + message])


def _are_finite(blocks: Sequence[tf.Tensor]) -> tf.Tensor:
    """For each row, whether it is finite in all of `blocks`."""
    joined = functools.reduce(operator.add, blocks)
    # Unlike the sum of a row, that of these zeros cannot overflow.
    return tf.is_finite(tf.reduce_sum(joined - joined, axis=1))


def _after_first_state(
    slots: tf.Tensor, matrices: Sequence[Matrix], first: np.ndarray
) -> tf.Tensor:
    """`slots`, once the neutral rows that some of them point to hold a new row's state."""
    with tf.control_dependencies([slots]):
        blocks = zip(matrices, split_state(first, matrices))
        writes = [matrix.scatter([matrix.neutral_row], block[None]) for matrix, block in blocks]
    with tf.control_dependencies(writes):
        return tf.identity(slots)
