"""A shard on the host whose most used rows are on a device. See cpp/core/table/cached_shard.h."""

from __future__ import annotations

from typing import Any, Iterator, Sequence

import numpy as np
import tensorflow.compat.v1 as tf

from mxrec import compat
from mxrec.backends import plans, ranking
from mxrec.backends.detached import DetachedSnapshot, copied
from mxrec.backends.device import cached_step, version_tags
from mxrec.backends.device.base import DeviceContext, ShardOnDevice
from mxrec.backends.device.contents import Mover
from mxrec.backends.device.matrix import Matrix, Site, split_state
from mxrec.backends.index import best_from
from mxrec.backends.index_contents import IndexContents, IndexSnapshot
from mxrec.backends.interface import Best, Change, Limits, Request, Rule, Watch
from mxrec.config.table_spec import ShardSpec
from mxrec.format.contents import Chunk, Contents, Snapshot
from mxrec.runtime import scopes
from mxrec.runtime.native import ops, shaped

for _op in ("Lookup", "Read", "Plan", "Export"):
    tf.no_gradient(f"MxrecCachedLocate{_op}")
tf.no_gradient("MxrecCachedUncountedLocateLookup")


class CachedShard(ShardOnDevice):
    """The host op that locates rows also pins their cache slots, and a second one unpins them."""

    def __init__(self, spec: ShardSpec, site: Site) -> None:
        super().__init__(spec, site, "cached")

    def contents(self, sess: tf.Session | None, handle: int | None = None) -> Contents:
        return _Contents(self.handle_in(sess, handle), sess, self._mover)

    def read_plan(self, parts: Sequence[tf.Tensor], ids: int | None, watch: Watch) -> tf.Tensor:
        if compat.is_compiled():
            raise RuntimeError(
                f"{self.spec.about}XLA cannot compile its step, in which the host moves rows "
                "between tiers; leave the step uncompiled, or keep all rows on the device"
            )
        count = (ids or 0) + plans.FIXED_ROWS if self.pads(ids) else None
        with scopes.host():
            found = ops.mxrec_cached_locate_plan(self.handle(), *parts, int(self.pads(count)))
        unique_rows = self._read(found, count)
        return watch(unique_rows, DeviceContext(parts[0], count, None, None, unique_rows))

    def update(self, rule: Rule, change: Change) -> tf.Operation:
        return cached_step.update(self, rule, *change)

    def top_k(self, queries: tf.Tensor, k: tf.Tensor, max_norm: float) -> Best:
        search = queries, k, max_norm
        found = ops.mxrec_cached_locate_search(self.handle(), *search)
        columns = found.ids, found.cache_slots
        above = self._search_pieces(self.matrices.rows.gather, columns, search)
        with tf.control_dependencies([self._end(found.pin, above[-1].ids)]):
            return ranking.best_among([best_from(found), *above], k)

    def export(self) -> tuple[tf.Tensor, tf.Tensor]:
        with scopes.host():
            found = ops.mxrec_cached_locate_export(self.handle())
        return shaped(found.ids, [None]), self._read(found, None)

    def upsert(self, ids: tf.Tensor, rows: tf.Tensor) -> tf.Operation:
        with scopes.host():
            targets, pin = ops.mxrec_cached_locate_upsert(self.handle(), ids, rows)
            return self._end(pin, self.matrices.rows.scatter(shaped(targets, ids.shape), rows))

    def _bounds(self, limits: Limits) -> plans.Bounds:
        return plans.Bounds(limits.ids or 0) if self.pads(limits.ids) else plans.Bounds()

    def _locate(self, inputs: Sequence[Any], request: Request) -> Any:
        if not request.training:
            return ops.mxrec_cached_locate_read(*inputs)
        if not request.counted:
            return ops.mxrec_cached_uncounted_locate_lookup(*inputs)
        return ops.mxrec_cached_locate_lookup(*inputs)

    def _train(self, found: Any, ids: int | None) -> DeviceContext:
        return DeviceContext(shaped(found.context, [None]), ids, None, None, self._read(found, ids))

    def _read(self, found: Any, count: int | None) -> tf.Tensor:
        room = (count or 0) + version_tags.FIXED_EXTRAS if self.pads(count) else None
        with self.site.scope():
            above = self.matrices.rows.gather(shaped(found.cache_slots, [count]))
            below = tf.gather(
                shaped(found.extras, [room, self.spec.dim]), shaped(found.places, [count])
            )
            with tf.control_dependencies([self._end(found.pin, above)]):
                return above + below

    def _end(self, pin: tf.Tensor, use: Any) -> tf.Operation:
        """Keeps cache slots pinned until their use is over."""
        with scopes.host():
            handle = self.handle()
            with tf.control_dependencies([use]):
                return ops.mxrec_cached_unpin(handle, shaped(pin, []))


class _Snapshot(IndexSnapshot):
    """The host's rows, with the device's in place of those that it has."""

    def __init__(self, held: Any, sess: tf.Session, mover: Mover) -> None:
        super().__init__(held)
        self._sess, self._mover = sess, mover

    def rows(self, chunk_rows: int) -> Iterator[Chunk]:
        return map(self._with_device_rows, super().rows(chunk_rows))

    def detach(self) -> Snapshot:
        return DetachedSnapshot(self, copied(self.rows))

    def _with_device_rows(self, chunk: Chunk) -> Chunk:
        matrices = self._mover.matrices
        self._overwrite(chunk["values"], matrices.rows, chunk.pop("cache_slots"))
        state, cache_slots = (
            matrices.holding(chunk["state"].shape[1]) or [],
            chunk.pop("state_cache_slots"),
        )
        for matrix, columns in zip(state, split_state(chunk["state"], state)):
            self._overwrite(columns, matrix, cache_slots)
        return chunk

    def _overwrite(self, block: np.ndarray, matrix: Matrix, cache_slots: np.ndarray) -> None:
        places = np.flatnonzero(cache_slots >= 0)
        rows = np.empty((len(places), matrix.width), np.float32)
        self._mover.read(self._sess, matrix, cache_slots[places], rows)
        block[places] = rows


class _Contents(IndexContents):
    """A restore fills the host alone, and rows come up as they are trained."""

    def __init__(self, handle: int, sess: tf.Session, mover: Mover) -> None:
        super().__init__(handle)
        self._sess, self._mover = sess, mover

    def _as_snapshot(self, held: Any) -> Snapshot:
        return _Snapshot(held, self._sess, self._mover)
