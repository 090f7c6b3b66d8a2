"""The "MP" strategy: rank `id mod ranks` owns an id, and alone decides about it and updates it."""

from __future__ import annotations

from typing import NamedTuple, Sequence

import tensorflow.compat.v1 as tf

from mxrec.backends.interface import Groups, Request, Rule, Ticket, Watch
from mxrec.distributed.communicator import Received
from mxrec.specs.table import STATS
from mxrec.table.spanning import SpanningStore


class _Ticket(NamedTuple):
    shard: Ticket  # For the ids that all ranks asked of this one.
    sizes: tf.Tensor  # How many ids this rank asked of each.
    serial: tf.Tensor


class ModelParallel(SpanningStore):
    """A step is three exchanges: ids to their owners, rows back, and gradients to the owners."""

    strategy = "MP"

    def lookup(self, request: Request, watch: Watch) -> tf.Tensor:
        groups = self._backend.group(request, self._communicator.size)
        rows = (
            self._train(request, groups, watch) if request.training else self._read(groups, watch)
        )
        return self._backend.expand(rows, groups.inverse, request.splits)

    def update(
        self, rule: Rule, hyper: tf.Tensor, gradients: Sequence[tuple[Ticket, tf.Tensor]]
    ) -> tf.Operation | None:
        owned = []
        for ticket, gradient in gradients:
            received = self._exchange(
                "gradients",
                dealt=[gradient],
                sizes=ticket.sizes,
                follows=ticket.serial,
                signature=self._describe_rule(rule),
            )
            owned.append((ticket.shard, received.tensors[0]))
        return self._shard.update(rule, hyper, owned)

    def upsert(self, ids: tf.Tensor, rows: tf.Tensor) -> tf.Operation | None:
        with self._backend.host():
            owned = tf.equal(ids % self._communicator.size, self._communicator.rank)
            ids, rows = tf.boolean_mask(ids, owned), tf.boolean_mask(rows, owned)
        return self._shard.upsert(ids, rows)

    def evict(self, now: tf.Tensor | None) -> tf.Tensor:
        (times,) = self._exchange("time of eviction", shared=[self._eviction_time(now)]).tensors
        return self._evict_shard(times, now is not None)

    def _train(self, request: Request, groups: Groups, watch: Watch) -> tf.Tensor:
        with self._backend.host():
            size = tf.slice(self.stats(), [STATS.index("size")], [1])
        asked = self._exchange(
            "ids of training lookup",
            dealt=[groups.ids, groups.counts],
            sizes=groups.sizes,
            shared=[self._times(request), size],
        )
        ids, counts, now, sizes = asked.tensors
        with self._backend.host(), tf.control_dependencies([self.note_sizes(sizes)]):
            now = tf.identity(now)
        rows, ticket = self._train_shard(Request(ids, training=True, counts=counts, now=now))
        answer = self._answer("rows of training lookup", rows, asked)
        return watch(answer.tensors[0], _Ticket(ticket, groups.sizes, answer.serial))

    def _read(self, groups: Groups, watch: Watch) -> tf.Tensor:
        asked = self._exchange("ids of read-only lookup", dealt=[groups.ids], sizes=groups.sizes)
        rows = tf.stop_gradient(
            self._shard.lookup(Request(asked.tensors[0], training=False), watch)
        )
        return self._answer("rows of read-only lookup", rows, asked).tensors[0]

    def _answer(self, what: str, rows: tf.Tensor, asked: Received) -> Received:
        return self._exchange(what, dealt=[rows], sizes=asked.sizes, follows=asked.serial)
