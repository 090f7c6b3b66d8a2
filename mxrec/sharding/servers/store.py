"""The store of a table with one shard on each parameter server. Server `id mod n` owns an id."""

from __future__ import annotations

from typing import Any, Callable, Sequence, TypeVar

import tensorflow.compat.v1 as tf

from mxrec.backends import batches, ranking
from mxrec.backends.interface import Backend, Best, Drawn, Request, Rule, Store
from mxrec.backends.native import NativeShard
from mxrec.backends.sampling import Allotment
from mxrec.compat import clusters
from mxrec.compat.scratch import only_if
from mxrec.config.table_spec import ShardSpec
from mxrec.runtime import scopes
from mxrec.runtime.ancestry import needed_ops
from mxrec.runtime.native import ops, shaped
from mxrec.sharding.servers.contents import ServerContents
from mxrec.sharding.servers.shard import RemoteShard, reached
from mxrec.sharding.servers.stepping import ServerSet

Result = TypeVar("Result")

_LOST = (
    "a parameter server has lost its share of the rows, which the others still have. Restore a "
    "checkpoint or, to start the table anew, run its clear()"
)


class ServerStore(Store):
    """Every method covers the whole table. Its `locator` is a vector, of each shard's handle.

    A shard is closed to the workers while the chief makes it or loads it.
    `initializer` leaves it closed, for a load to open, and `strict_initializer` opens it.

    Attributes:
      servers: the tasks, in the order of the shards.
      creator: the op that makes the table anew, which a default `Scaffold` has in its init op.
      opener: the op for `tf.tables_initializer()`, which every task runs. It makes nothing. On the
        chief it opens the shards that do not wait for a load.
    """

    plans_ahead = False

    def __init__(
        self, specs: Sequence[ShardSpec], servers: Sequence[str], backend: Backend, is_fixed: bool
    ) -> None:
        """`is_fixed` says that the rows are the specs' weights for good."""
        self.servers, self._backend = tuple(servers), backend
        self._initializes: dict[tf.Operation, bool] = {}
        self._shards = shards = list(map(RemoteShard, specs, servers))
        with scopes.host():
            self.locator = tf.stack([shard.handle() for shard in shards])
            self.creator = tf.group([s.with_weights(s.create()) for s in shards], name="create")
            self.initializer = self._create_absent(is_fixed)
            with tf.control_dependencies([self.initializer]):
                untrained = tf.group([shard.reinitialize() for shard in shards])
            with tf.control_dependencies([untrained]):
                released = [shard.call("release", options=shard.options) for shard in shards]
            self.strict_initializer = tf.group(released, name="init_rows")
            self.opener = tf.group(list(map(_open, shards)), name="open")
            is_ready = tf.reduce_all([shard.is_ready() for shard in shards])
        label = f'table "{specs[0].name}" (the chief must run get_init_hashtable_op() or load it)'
        resource = clusters.SharedResource(clusters.Label(label), self.creator, is_ready)
        clusters.register_shared_resource(resource)

    def _create_absent(self, is_fixed: bool) -> tf.Operation:
        """A shard that is made beside older ones is of no use until it is loaded."""
        exist = [shard.exists() for shard in self._shards]
        has_others, made = tf.reduce_any(exist), []
        for shard, exists in zip(self._shards, exist):
            with shard.scope(), tf.control_dependencies([has_others]):
                absent = tf.logical_not(exists)
                done = shard.with_weights(only_if(absent, shard.create))
                if not is_fixed and len(exist) > 1:
                    with tf.control_dependencies([done]):
                        done = _require_load(shard, tf.logical_and(absent, has_others))
            made.append(done)
        return tf.group(made, name="init")

    def is_initialized_by(self, fetches: Any) -> bool:
        """Whether a run of these fetches initializes the table."""
        for each in tf.nest.flatten(fetches):
            each = self.creator.graph.as_graph_element(each) if isinstance(each, str) else each
            op = each.op if isinstance(each, tf.Tensor) else each
            if isinstance(op, tf.Operation):
                if op not in self._initializes:
                    needed = needed_ops([op])
                    self._initializes[op] = not {self.creator, self.initializer}.isdisjoint(needed)
                if self._initializes[op]:
                    return True
        return False

    @classmethod
    def join(cls, stores: Sequence[Any]) -> ServerSet:
        return ServerSet([store._shards for store in stores], stores[0]._backend)

    def _each(
        self, act: Callable[..., Result], *parts: Sequence[tf.Tensor], opens: bool = False
    ) -> list[Result]:
        """Builds `act(shard, *own)` on each server, where `own` is its item of each of `parts`."""
        results = []
        for shard, *own in zip(self._shards, *parts):
            with reached([shard], opens) as (native,):
                results.append(act(native, *own))
        return results

    def _by_owner(self, ids: tf.Tensor, tensor: tf.Tensor) -> list[tf.Tensor]:
        count = len(self._shards)
        return tf.dynamic_partition(tensor, tf.cast(ids % count, tf.int32), count)

    def expect(self, rule: Rule) -> None:
        """A server reserves the space in the first update, as the chief need not train."""

    def step(self) -> tf.Tensor:
        with reached(self._shards[:1]) as (native,):  # Every update reaches all shards.
            return native.step()

    def stats(self) -> tf.Tensor:
        return tf.add_n(self._each(NativeShard.stats))

    def records(self, ids: tf.Tensor) -> tf.Tensor:
        (groups,) = batches.group([Request(ids, training=False)], len(self._shards))
        found = self._each(NativeShard.records, self._by_owner(groups.ids, groups.ids))
        return tf.gather(tf.concat(found, 0), groups.inverse)

    def most_used(self, k: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        ids, counts = _joined(self._each(lambda shard: shard.most_used(k)))
        return ranking.most_used_of(ids, counts, k)

    def top_k(self, queries: tf.Tensor, k: tf.Tensor, max_norm: float) -> Best:
        return ranking.best_among(self._each(lambda shard: shard.top_k(queries, k, max_norm)), k)

    def sample(self, bits: tf.Tensor, power: float) -> Drawn:
        none = tf.zeros([0], tf.int64)
        allotment = Allotment(tf.stack(self._each(lambda s: s.sample(none, power).total)), bits)
        parts = tf.split(allotment.bits, allotment.sizes, num=len(self._shards))
        drawn = self._each(lambda shard, own: shard.sample(own, power)[:2], parts)
        return allotment.drawn(*_joined(drawn))

    def export(self) -> tuple[tf.Tensor, tf.Tensor]:
        ids, rows = _joined(self._each(NativeShard.export))
        return ids, rows

    def upsert(self, ids: tf.Tensor, rows: tf.Tensor) -> tf.Operation | None:
        parts = self._by_owner(ids, ids), self._by_owner(ids, rows)
        return tf.group(self._each(NativeShard.upsert, *parts))

    def remove(self, ids: tf.Tensor) -> tf.Operation | None:
        return tf.group(self._each(NativeShard.remove, self._by_owner(ids, ids)))

    def clear(self) -> tf.Operation | None:
        return tf.group(self._each(NativeShard.clear, opens=True))

    def evict(self, now: tf.Tensor | None) -> tf.Tensor:
        if now is None:
            now = shaped(ops.mxrec_common_time(tf.stack(self._each(NativeShard.clock))), [])
        return tf.add_n(self._each(lambda shard: shard.evict(now)))

    def contents(self, sess: tf.Session | None, handle: Any = None) -> ServerContents:
        assert sess is not None
        handles = sess.run(self.locator).tolist() if handle is None else handle
        return ServerContents(sess, list(zip(self._shards, handles)))


def _open(shard: RemoteShard) -> tf.Operation:
    with shard.scope():
        return only_if(shard.exists(), lambda: shard.call("open"))


def _require_load(shard: RemoteShard, condition: tf.Tensor) -> tf.Operation:
    return only_if(condition, lambda: shard.call("require_load", message=_LOST))


def _joined(results: Sequence[Sequence[tf.Tensor]]) -> list[tf.Tensor]:
    return [tf.concat(list(column), 0) for column in zip(*results)]
