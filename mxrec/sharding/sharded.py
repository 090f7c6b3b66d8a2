"""What the two kinds of sharded table have in common."""

from __future__ import annotations

import abc
import dataclasses
from typing import Any, Callable, ClassVar, Sequence, cast

import tensorflow.compat.v1 as tf

from mxrec.backends.index import IndexedShard, ShardSet
from mxrec.backends.interface import (
    Backend,
    Best,
    Change,
    Drawn,
    LookupContext,
    Request,
    Rule,
    Store,
    StoreSet,
    Watch,
)
from mxrec.config.table_spec import ShardSpec
from mxrec.format.contents import Contents
from mxrec.runtime.native import ops, shaped
from mxrec.runtime.ranks.communicator import Communicator, Received
from mxrec.runtime.tensors import joined

_SEED = "(to keep it from following each rank's random seed, set seed in the config file)"


class ShardedStore(Store):
    """Wraps this rank's shard, to which it passes all that needs no other rank."""

    strategy: ClassVar[str]

    def __init__(self, spec: ShardSpec, backend: Backend, communicator: Communicator) -> None:
        self.spec = dataclasses.replace(spec, weights=None)
        self.backend = backend
        self.communicator = communicator
        self.shard = cast(IndexedShard, backend.create_shard(spec))
        self.initializer, self.locator = self.shard.initializer, self.shard.locator
        self.strict_initializer = self.shard.strict_initializer

    @classmethod
    @abc.abstractmethod
    def join(cls, stores: Sequence[Any]) -> ShardedSet:
        """The set of some stores of this class."""

    def expect(self, rule: Rule) -> None:
        self.shard.expect(rule)

    def step(self) -> tf.Tensor:
        return self.shard.step()

    def stats(self) -> tf.Tensor:
        return self.shard.stats()

    def records(self, ids: tf.Tensor) -> tf.Tensor:
        return self.shard.records(ids)

    def most_used(self, k: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        return self.shard.most_used(k)

    def top_k(self, queries: tf.Tensor, k: tf.Tensor, max_norm: float) -> Best:
        return self.shard.top_k(queries, k, max_norm)

    def sample(self, bits: tf.Tensor, power: float) -> Drawn:
        return self.shard.sample(bits, power)

    def export(self) -> tuple[tf.Tensor, tf.Tensor]:
        return self.shard.export()

    def upsert(self, ids: tf.Tensor, rows: tf.Tensor) -> tf.Operation | None:
        return self.shard.upsert(ids, rows)

    def remove(self, ids: tf.Tensor) -> tf.Operation | None:
        return self.shard.remove(ids)

    def clear(self) -> tf.Operation | None:
        return self.shard.clear()

    def contents(self, sess: tf.Session | None, handle: int | None = None) -> Contents:
        return self.shard.contents(sess, handle)

    def describe(self) -> str:
        """What must be the same on all ranks."""
        spec, first = self.spec, self.spec.initial_values
        # One rank alone makes each row of a sharded table, so ranks may have seeds of their own.
        seed = f", seed {first.seed}{first.salt and ' '}{first.salt} {_SEED}" * (spec.shards == 1)
        return (
            f"{self.strategy}, dimension {spec.dim}, {spec.capacity} rows a rank, "
            f"min_used_times {spec.min_used_times}, admission_capacity {spec.admission_capacity}, "
            f"max_cold_secs {spec.max_cold_secs}, on_full {spec.on_full}, "
            f"default_value {spec.default_value}, storage_dtype {spec.storage_dtype}, "
            f"{spec.top_capacity} rows in the top tier, "
            f"initializer {first.distribution}({first.center}, {first.scale}){seed}"
        )

    def _exchange(self, what: str, **arguments: Any) -> Received:
        return exchange([self], what, **arguments)

    def _eviction_time(self, now: tf.Tensor | None) -> tf.Tensor:
        """What this rank tells the others before they evict, as a vector."""
        return tf.reshape(self.shard.clock() if now is None else now, [-1])

    def _evict_shard(self, times: tf.Tensor, given: bool) -> tf.Tensor:
        """Uses the time that was given, or else the ranks' clocks, passing over suspect ones."""
        time = tf.reduce_max(times) if given else shaped(ops.mxrec_common_time(times), [])
        return self.shard.evict(time)


def exchange(
    stores: Sequence[ShardedStore], what: str, signature: str = "", **arguments: Any
) -> Received:
    """An exchange named for some tables. One that starts a step checks that the ranks agree."""
    first, starts = stores[0], "follows" not in arguments
    if len(stores) == 1:
        name, signature = first.spec.about + what, first.describe() if starts else signature
    else:  # Ranks whose other tables differ still meet, and learn of that from the signature.
        name = f'table "{first.spec.name}" and others: {what}'
        each = [s.spec.about + s.describe() if starts else s.spec.name for s in stores]
        signature = "; ".join(filter(None, [signature, *each]))
    return first.communicator.exchange(name, signature=signature, **arguments)


class ShardedSet(StoreSet):
    """Tables of one strategy, whose ids, rows and gradients each travel in one exchange.

    A lookup finds its distinct ids first, so only those and their rows travel. The tensor that it
    has watched is the distinct rows, so gradients are summed per id before they travel, too.
    """

    def __init__(self, stores: Sequence[ShardedStore]) -> None:
        self._stores = stores
        self._backend, self._communicator = stores[0].backend, stores[0].communicator
        self._shards = cast(ShardSet, self._backend.join([store.shard for store in stores]))

    def _exchange(self, what: str, **arguments: Any) -> Received:
        return exchange(self._stores, what, **arguments)

    @staticmethod
    def _asking(request: Request) -> str:
        """The name of a training lookup's first exchange, so that ranks meet only if they agree."""
        return f"ids of {'training' if request.counted else 'uncounted'} lookup"

    @staticmethod
    def _times(request: Request) -> tf.Tensor:
        """The request's `now` as a vector, which is empty for the wall clock."""
        return tf.zeros([0], tf.int64) if request.now is None else tf.reshape(request.now, [-1])

    def _look_up_shards(
        self, requests: Sequence[Request]
    ) -> tuple[list[tf.Tensor], list[LookupContext]]:
        """A lookup in this rank's shards: the rows and, in training, their gradients' contexts."""
        return self._with_contexts(lambda watches: self._shards.lookup(requests, watches))

    def _with_contexts(
        self, read: Callable[[Sequence[Watch]], Sequence[tf.Tensor]]
    ) -> tuple[list[tf.Tensor], list[LookupContext]]:
        contexts = []

        def keep(rows: tf.Tensor, context: LookupContext) -> tf.Tensor:
            contexts.append(context)
            return rows

        found = read([keep] * len(self._stores))
        with self._backend.beside_rows():  # A gradient comes back by `update`, not by the graph.
            return [tf.stop_gradient(rows) for rows in found], contexts

    def deliver(self, rule: Rule, changes: Sequence[Change]) -> list[Change]:
        """The changes to this rank's shards, for a caller that updates those itself."""
        how = "all_to_all" if self._stores[0].strategy == "MP" else "all_gather"
        return self._send_gradients(rule, changes, how)

    def _for_shard(self, context: Any, gradient: tf.Tensor) -> tf.Tensor:
        """The gradient that the shard's own context takes, from the one that has arrived."""
        return gradient

    def _send_gradients(self, rule: Rule, changes: Sequence[Change], how: str) -> list[Change]:
        """The changes to this rank's shards, after one exchange for each lookup behind them.

        `how` is "all_to_all" or "all_gather".
        A context has its shard's, its `sizes` and a `serial`.
        """
        lookups: dict[int, list[tuple[int, Any, tf.Tensor]]] = {}
        for place, change in enumerate(changes):
            for context, gradient in change.gradients:
                lookups.setdefault(id(context.serial), []).append((place, context, gradient))
        arrived: list[list[tuple[LookupContext, tf.Tensor]]] = [[] for _ in changes]
        for pairs in lookups.values():
            places, contexts, gradients = zip(*pairs)
            received = exchange(
                [self._stores[place] for place in dict.fromkeys(places)],
                "gradients",
                signature=f"optimizer {rule.name}, accumulation_steps {rule.runs}",
                sizes=joined([context.sizes for context in contexts]),
                follows=contexts[0].serial,
                **{how: gradients},
            )
            for place, context, gradient in zip(places, contexts, received.tensors):
                arrived[place].append((context.shard, self._for_shard(context, gradient)))
        return [Change(change.hyper, own) for change, own in zip(changes, arrived)]
