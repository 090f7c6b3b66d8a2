"""A shard whose rows are on a device. cpp/core/storage/device_rows.h tells how the sides agree."""

from __future__ import annotations

from typing import Any, Callable, Sequence

import numpy as np
import tensorflow.compat.v1 as tf

from mxrec import compat
from mxrec.backends import plans, ranking
from mxrec.backends.device import clock, pooling, updating, version_tags
from mxrec.backends.device.base import DeviceContext, ShardOnDevice
from mxrec.backends.device.contents import DeviceContents
from mxrec.backends.device.matrix import Matrix, Site
from mxrec.backends.device.step_log import StepLog
from mxrec.backends.interface import Ahead, Best, Change, Limits, Planned, Request, Rule, Watch
from mxrec.config.table_spec import ShardSpec
from mxrec.format.contents import Contents
from mxrec.runtime import scopes
from mxrec.runtime.native import ops, shaped

# For so few ids, padding to the worst case costs less than compiling a step again.
_FEW_IDS = 8192

for _op in ("LocateLookup", "UncountedLocateLookup", "LocateRead", "LocateExport"):
    tf.no_gradient(f"MxrecDevice{_op}")


class DeviceShard(ShardOnDevice):
    """With a plan, the host's op has run in the input pipeline, and the step has none."""

    def __init__(self, spec: ShardSpec, site: Site) -> None:
        self.step_log = StepLog(site)
        self._reads_plans = False  # Then a schedule must not have to ask the host.
        super().__init__(spec, site, "device", [self.step_log.allocate()])
        with scopes.host():
            if site.on_ascend:
                with tf.control_dependencies([self._is_empty]):
                    compat.add_control_input(self._init, self.step_log.allocate_on_npu())
            with tf.control_dependencies(self.step_log.fetches):
                self.locator = self.handle()

    def handle(self) -> tf.Tensor:
        """Through it, the host learns of the steps that the device has taken by itself."""
        handle = self._index.read()
        with tf.control_dependencies([handle]):  # Before init, its error is the one to show.
            return shaped(ops.mxrec_plan_settle(handle, self.step_log.read()), [])

    def contents(self, sess: tf.Session | None, handle: int | None = None) -> Contents:
        return DeviceContents(self.handle_in(sess, handle), sess, self._mover)

    def submit(self, request: Request, ahead: Ahead, limits: Limits) -> tf.Tensor:
        handle = self._index.read()
        with tf.control_dependencies([handle]):
            return plans.submit(handle, request, ahead, self._bounds(limits), self.step_log.read())

    def collect(self, serial: tf.Tensor, limits: Limits) -> Planned:
        plan = plans.collect(self._index.read(), serial, limits.ids)
        distinct, new = (bound if bound >= 0 else None for bound in self._bounds(limits))
        count = None if distinct is None else distinct + plans.FIXED_ROWS
        vectors = [shaped(each, [count]) for each in (plan.rows, plan.versions, plan.places)]
        room = None if new is None else new + version_tags.FIXED_EXTRAS
        return Planned(plan.inverse, (serial, *vectors, shaped(plan.extras, [room, self.spec.dim])))

    def read_plan(self, parts: Sequence[tf.Tensor], ids: int | None, watch: Watch) -> tf.Tensor:
        self._reads_plans = True
        serial, located = parts[0], version_tags.Located(*parts[1:])
        unique_rows = self._gather(located)
        return watch(unique_rows, updating.PlanContext(serial, located, ids, unique_rows))

    def update(self, rule: Rule, change: Change) -> tf.Operation:
        return updating.update(self, rule, *change)

    def step(self) -> tf.Tensor:
        if not self._reads_plans:
            return super().step()
        with self.site.scope():
            return clock.steps_taken(self.matrices)

    def top_k(self, queries: tf.Tensor, k: tf.Tensor, max_norm: float) -> Best:
        with tf.control_dependencies([queries]):
            found = ops.mxrec_device_locate_export(self.handle())
        extras = shaped(found.extras, [None, self.spec.dim])

        def read(slots: tf.Tensor, versions: tf.Tensor, places: tf.Tensor) -> tf.Tensor:
            return self._gather(version_tags.Located(slots, versions, places, extras))

        columns = found.ids, found.slots, found.versions, found.places
        return ranking.best_among(self._search_pieces(read, columns, (queries, k, max_norm)), k)

    def export(self) -> tuple[tf.Tensor, tf.Tensor]:
        found = ops.mxrec_device_locate_export(self.handle())
        return shaped(found.ids, [None]), self._read(found, None)

    def upsert(self, ids: tf.Tensor, rows: tf.Tensor) -> tf.Operation:
        return self._write(ids, rows, ops.mxrec_device_end_upsert)

    def _needed_from_init(self) -> list[Matrix]:
        return [self.matrices.rows, self.matrices.version_tags]

    def _reinitialize(self) -> tf.Operation:
        """The device counts steps by itself, so its count starts again when the host's does."""
        restarted = shaped(ops.mxrec_reinitialize(self.handle()), [])
        if self.site.on_ascend:
            return restarted.op
        matrix = self.matrices.version_tags
        rows = compat.where(restarted > 0, self.matrices.clock_rows, matrix.spare_row)
        return matrix.scatter(rows, np.zeros([2, 2], np.float32))

    def _locate(self, inputs: Sequence[Any], request: Request) -> Any:
        if not request.training:
            return ops.mxrec_device_locate_read(*inputs)
        if not request.counted:
            return ops.mxrec_device_uncounted_locate_lookup(*inputs)
        return ops.mxrec_device_locate_lookup(*inputs)

    def _read(self, found: Any, ids: int | None) -> tf.Tensor:
        return self._gather(
            version_tags.Located.of(found, ids, ids if self.pads(ids) else None, self.spec.dim)
        )

    def _train(self, found: Any, ids: int | None) -> DeviceContext:
        count = (ids or 0) + plans.FIXED_ROWS if self.pads(ids) else None
        located = version_tags.Located.of(found, count, count, self.spec.dim)
        with self.site.scope():
            result = tf.gather(self._gather(located), shaped(found.inverse, [ids]))
        with scopes.host():
            index, size = shaped(found.context, [None]), pooling.length(found.slots)
        return DeviceContext(index, size, found.inverse, None, result, located)

    def _write_weights(self, ids: tf.Tensor, rows: tf.Tensor) -> tf.Operation:
        return self._write(ids, rows, ops.mxrec_device_end_weights)

    def _write(
        self, ids: tf.Tensor, rows: tf.Tensor, confirm: Callable[..., tf.Operation]
    ) -> tf.Operation:
        with scopes.host():
            with tf.control_dependencies([rows]):  # Values that are refused claim no slots.
                targets, pending, versions = ops.mxrec_device_locate_upsert(self.handle(), ids)
            with self.site.scope():
                slots, versions = shaped(targets, ids.shape), shaped(versions, ids.shape)
                write = version_tags.upsert(self.matrices, slots, versions, rows)
            with tf.control_dependencies([write]):
                return confirm(self._index.read(), pending)

    def _gather(self, located: version_tags.Located) -> tf.Tensor:
        with self.site.scope():
            return version_tags.read(self.matrices, located)

    def _bounds(self, limits: Limits) -> plans.Bounds:
        if not limits.padded:
            return plans.Bounds()
        distinct, new = limits.distinct, limits.new
        if limits.ids is not None and (self.site.on_ascend or limits.ids <= _FEW_IDS):
            distinct = distinct or limits.ids
        if distinct is None:
            return plans.Bounds(plans.LEARNED, new or plans.LEARNED)
        distinct = min(distinct, self.spec.capacity)
        return plans.Bounds(distinct, min(new or distinct, distinct))
