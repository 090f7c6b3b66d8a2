"""The "MP" strategy: rank `id mod ranks` owns an id, and alone decides about it and updates it."""

from __future__ import annotations

from typing import Any, NamedTuple, Sequence

import tensorflow.compat.v1 as tf

from mxrec.backends.interface import Expansion, Groups, Request, Rule, Ticket, Watch
from mxrec.backends.sets import Change, joined
from mxrec.distributed.communicator import Received
from mxrec.table.spanning import SpanningSet, SpanningStore


class _Ticket(NamedTuple):
    shard: Ticket  # For the ids that all ranks asked of this one.
    sizes: tf.Tensor  # How many ids this rank asked of each.
    serial: tf.Tensor


class ModelParallel(SpanningStore):
    strategy = "MP"

    @classmethod
    def join(cls, stores: Sequence[Any]) -> SpanningSet:
        return _Set(stores)

    def upsert(self, ids: tf.Tensor, rows: tf.Tensor) -> tf.Operation | None:
        owned = tf.equal(ids % self.communicator.size, self.communicator.rank)
        return self.shard.upsert(tf.boolean_mask(ids, owned), tf.boolean_mask(rows, owned))

    def evict(self, now: tf.Tensor | None) -> tf.Tensor:
        (times,) = self._exchange("time of eviction", shared=[self._eviction_time(now)]).tensors
        return self._evict_shard(times, now is not None)


class _Set(SpanningSet):
    """A step is three exchanges: ids to their owners, rows back, and gradients to the owners."""

    def lookup(self, requests: Sequence[Request], watches: Sequence[Watch]) -> list[tf.Tensor]:
        groups = self._backend.group_each(requests, self._communicator.size)
        first = requests[0]
        found = self._train(first, groups, watches) if first.training else self._read(groups)
        return self._backend.expand_each(
            [Expansion(rows, g.inverse, r.splits) for rows, g, r in zip(found, groups, requests)]
        )

    def update(
        self, rule: Rule, changes: Sequence[Change], job_step: tf.Tensor | None
    ) -> tf.Operation | None:
        return self._shards.update(rule, self._send_gradients(rule, changes, "dealt"), job_step)

    def _train(
        self, first: Request, groups: Sequence[Groups], watches: Sequence[Watch]
    ) -> list[tf.Tensor]:
        asked = self._exchange(
            "ids of training lookup",
            dealt=[*(each.ids for each in groups), *(each.counts for each in groups)],
            sizes=joined([each.sizes for each in groups]),
            shared=[self._times(first), self._shards.sizes()],
        )
        *dealt, now, sizes = asked.tensors
        with tf.control_dependencies(self._shards.note_sizes(sizes)):
            now = tf.identity(now)
        pairs = zip(dealt, dealt[len(groups) :])
        rows, tickets = self._look_up_shards(
            [Request(ids, training=True, counts=counts, now=now) for ids, counts in pairs]
        )
        answer = self._answer("rows of training lookup", rows, asked)
        return [
            watch(own, _Ticket(ticket, each.sizes, answer.serial))
            for watch, own, ticket, each in zip(watches, answer.tensors, tickets, groups)
        ]

    def _read(self, groups: Sequence[Groups]) -> list[tf.Tensor]:
        asked = self._exchange(
            "ids of read-only lookup",
            dealt=[each.ids for each in groups],
            sizes=joined([each.sizes for each in groups]),
        )
        rows, _ = self._look_up_shards([Request(ids, training=False) for ids in asked.tensors])
        return self._answer("rows of read-only lookup", rows, asked).tensors

    def _answer(self, what: str, rows: Sequence[tf.Tensor], asked: Received) -> Received:
        return self._exchange(what, dealt=rows, sizes=asked.sizes, follows=asked.serial)
