"""The "MP" strategy: rank `id mod ranks` owns an id, and alone decides about it and updates it."""

from __future__ import annotations

from typing import Any, NamedTuple, Sequence

import tensorflow.compat.v1 as tf

from mxrec.backends import batches, ranking
from mxrec.backends.interface import (
    Ahead,
    Best,
    Change,
    Drawn,
    Expansion,
    Groups,
    Limits,
    LookupContext,
    Planned,
    PlanParts,
    Request,
    Rule,
    Watch,
)
from mxrec.backends.sampling import Allotment
from mxrec.runtime.ranks.communicator import Received
from mxrec.runtime.tensors import joined
from mxrec.sharding.sharded import ShardedSet, ShardedStore


class _Context(NamedTuple):
    shard: LookupContext  # For the ids that all ranks asked of this one.
    sizes: tf.Tensor  # How many ids this rank asked of each.
    serial: tf.Tensor


class _PlanContext(NamedTuple):
    shard: LookupContext  # For the unique rows of the shard's own plan.
    sizes: tf.Tensor
    serial: tf.Tensor
    inverse: tf.Tensor  # The unique row of each id that was asked of this rank.
    size: tf.Tensor  # int32 []: the number of those rows.


class ModelParallel(ShardedStore):
    strategy = "MP"

    @classmethod
    def join(cls, stores: Sequence[Any]) -> ShardedSet:
        return _Set(stores)

    def upsert(self, ids: tf.Tensor, rows: tf.Tensor) -> tf.Operation | None:
        owned = tf.equal(ids % self.communicator.size, self.communicator.rank)
        return self.shard.upsert(tf.boolean_mask(ids, owned), tf.boolean_mask(rows, owned))

    def records(self, ids: tf.Tensor) -> tf.Tensor:
        (groups,) = batches.group([Request(ids, training=False)], self.communicator.size)
        asked = self._exchange("ids to describe", all_to_all=[groups.ids], sizes=groups.sizes)
        answer = self._exchange(
            "descriptions",
            all_to_all=[self.shard.records(asked.tensors[0])],
            sizes=asked.sizes,
            follows=asked.serial,
        )
        return tf.gather(answer.tensors[0], groups.inverse)

    def most_used(self, k: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        ids, counts = self._exchange(
            "most used rows", all_gather=self.shard.most_used(k), agreed=tf.reshape(k, [1])
        ).tensors
        return ranking.most_used_of(ids, counts, k)

    def top_k(self, queries: tf.Tensor, k: tf.Tensor, max_norm: float) -> Best:
        """Each shard answers all ranks' queries, with as many rows as any rank wants."""
        ranks, count = self.communicator.size, tf.shape(queries)[0]
        wanted = tf.cast(tf.stack([[count, k]]), tf.int64)
        asked = self._exchange("queries of top_k", all_gather=[queries, wanted])
        counts, ks = tf.unstack(asked.tensors[1], 2, axis=1)
        most = tf.cast(tf.reduce_max(ks), tf.int32)
        answer = self._exchange(
            "results of top_k",
            all_to_all=list(self.shard.top_k(asked.tensors[0], most, max_norm)),
            sizes=tf.reshape(counts, [ranks]),
            follows=asked.serial,
        )
        parts = zip(*(tf.split(each, ranks) for each in answer.tensors))
        return ranking.best_among([Best(*part) for part in parts], k)

    def sample(self, bits: tf.Tensor, power: float) -> Drawn:
        """A rank gives each of its draws to a shard by their total weights, and that draws it."""
        total = tf.reshape(self.shard.sample(bits[:0], power).total, [1])
        totals = self._exchange(f"weights to sample by, at power {power}", all_gather=[total])
        allotment = Allotment(totals.tensors[0], bits)
        sizes = tf.reshape(allotment.sizes, [self.communicator.size])
        asked = self._exchange(
            "draws to sample", all_to_all=[allotment.bits], sizes=sizes, follows=totals.serial
        )
        own = self.shard.sample(asked.tensors[0], power)
        answer = self._exchange(
            "sampled rows",
            all_to_all=[own.ids, own.probabilities],
            sizes=asked.sizes,
            follows=asked.serial,
        )
        return allotment.drawn(*answer.tensors)

    def evict(self, now: tf.Tensor | None) -> tf.Tensor:
        (times,) = self._exchange("time of eviction", all_gather=[self._eviction_time(now)]).tensors
        return self._evict_shard(times, now is not None)


class _Set(ShardedSet):
    """A step is three exchanges: ids to their owners, rows back, and gradients to the owners.

    With plans, the first of them is made ahead.
    """

    def lookup(self, requests: Sequence[Request], watches: Sequence[Watch]) -> list[tf.Tensor]:
        groups = self._backend.group(requests, self._communicator.size)
        first = requests[0]
        found = self._train(first, groups, watches) if first.training else self._read(groups)
        return self._backend.expand(
            [Expansion(rows, g.inverse, r.splits) for rows, g, r in zip(found, groups, requests)]
        )

    def update(self, rule: Rule, changes: Sequence[Change]) -> tf.Operation | None:
        return self._shards.update(rule, self._send_gradients(rule, changes, "all_to_all"))

    def prepare(self, requests: Sequence[Request]) -> list[Groups]:
        return self._backend.group(requests, self._communicator.size)

    def submit(
        self,
        prepared: Sequence[Groups],
        padding_id: int | None,
        now: tf.Tensor | None,
        ahead: Ahead,
        limits: Sequence[Limits],
    ) -> tf.Tensor:
        with tf.control_dependencies([ahead.wanted]):  # One exchange waits at a time.
            requests, asked = self._ask(
                "ids of plan", Request(prepared[0].ids, True, now=now), prepared
            )
        own, limits = self._shards.prepare(requests), [Limits()] * len(requests)
        serials = self._shards.submit(own, None, requests[0].now, ahead, limits)
        return tf.concat([serials, asked.sizes], 0)

    def collect(
        self, prepared: Sequence[Groups], started: tf.Tensor, limits: Sequence[Limits]
    ) -> list[Planned]:
        count = len(prepared)
        owned = self._shards.collect(None, started[:count], [Limits()] * count)
        asked = tf.unstack(tf.reshape(started[count:], [count, self._communicator.size]))
        return [
            Planned(tf.maximum(each.inverse + 1, 0), (each.sizes, sizes, own.inverse, *own.parts))
            for each, sizes, own in zip(prepared, asked, owned)
        ]

    def read_plans(
        self, plans: Sequence[PlanParts], ordinal: tf.Tensor, watches: Sequence[Watch]
    ) -> list[tf.Tensor]:
        sizes, asked, inverse = zip(*(parts[:3] for parts, _ in plans))
        owned = [(parts[3:], None) for parts, _ in plans]
        unique_rows, contexts = self._with_contexts(
            lambda keep: self._shards.read_plans(owned, ordinal, keep)
        )
        answer = self._exchange(
            "rows of plan",
            all_to_all=self._backend.expand_plans(list(map(Expansion, unique_rows, inverse))),
            sizes=joined(asked),
            agreed=tf.reshape(ordinal, [1]),
        )
        results = []
        for i, (watch, rows) in enumerate(zip(watches, answer.tensors)):
            with self._backend.beside_rows():
                count = tf.shape(unique_rows[i])[0]
            rows = watch(
                rows, _PlanContext(contexts[i], sizes[i], answer.serial, inverse[i], count)
            )
            with self._backend.beside_rows():
                results.append(tf.pad(rows, [[1, 0], [0, 0]]))
        return results

    def _for_shard(self, context: Any, gradient: tf.Tensor) -> tf.Tensor:
        if not isinstance(context, _PlanContext):
            return gradient
        with self._backend.beside_rows():
            return tf.unsorted_segment_sum(gradient, context.inverse, context.size)

    def _ask(
        self, what: str, first: Request, groups: Sequence[Groups]
    ) -> tuple[list[Request], Received]:
        """Sends a training lookup's ids to their owners, and gives what this rank's shards get."""
        asked = self._exchange(
            what,
            all_to_all=[*(each.ids for each in groups), *(each.counts for each in groups)],
            sizes=joined([each.sizes for each in groups]),
            all_gather=[self._times(first), self._shards.sizes()],
        )
        *all_to_all, now, sizes = asked.tensors
        with tf.control_dependencies([self._shards.warn_of_skew(sizes)]):
            now = tf.identity(now)
        pairs = zip(all_to_all, all_to_all[len(groups) :])
        return [
            Request(ids, True, counts, now=now, counted=first.counted) for ids, counts in pairs
        ], asked

    def _train(
        self, first: Request, groups: Sequence[Groups], watches: Sequence[Watch]
    ) -> list[tf.Tensor]:
        requests, asked = self._ask(self._asking(first), first, groups)
        rows, contexts = self._look_up_shards(requests)
        answer = self._answer("rows of training lookup", rows, asked)
        return [
            watch(own, _Context(context, each.sizes, answer.serial))
            for watch, own, context, each in zip(watches, answer.tensors, contexts, groups)
        ]

    def _read(self, groups: Sequence[Groups]) -> list[tf.Tensor]:
        asked = self._exchange(
            "ids of read-only lookup",
            all_to_all=[*(each.ids for each in groups), *(each.counts for each in groups)],
            sizes=joined([each.sizes for each in groups]),
        )
        pairs = zip(asked.tensors, asked.tensors[len(groups) :])
        rows, _ = self._look_up_shards([Request(ids, False, counts) for ids, counts in pairs])
        return self._answer("rows of read-only lookup", rows, asked).tensors

    def _answer(self, what: str, rows: Sequence[tf.Tensor], asked: Received) -> Received:
        return self._exchange(what, all_to_all=rows, sizes=asked.sizes, follows=asked.serial)
