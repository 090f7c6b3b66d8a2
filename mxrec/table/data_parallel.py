"""The "DP" strategy: each rank has the whole table, and makes every rank's lookups and updates."""

from __future__ import annotations

import dataclasses
import functools
import zlib
from typing import Callable, NamedTuple, Sequence

import tensorflow.compat.v1 as tf

from mxrec.backends.interface import Backend, Request, Rule, Ticket, Watch
from mxrec.distributed.communicator import Communicator, Received
from mxrec.specs.table import ShardSpec
from mxrec.table.spanning import SpanningStore
from mxrec.table.turns import Turn, Turns


class _Ticket(NamedTuple):
    shard: Ticket  # For the ids of all ranks.
    size: tf.Tensor  # [1]: how many of them are this rank's.
    turn: Turn


class DataParallel(SpanningStore):
    """A step gathers ids, and later gradients, on all ranks. Rows never travel.

    The copies stay equal to the bit because each is given the same input in the same order, down
    to the time and any first values that are drawn at random.
    """

    strategy = "DP"

    def __init__(self, spec: ShardSpec, backend: Backend, communicator: Communicator) -> None:
        self._weights = "none"
        if spec.weights is not None:
            ids, rows = spec.weights
            self._weights = f"of checksum {zlib.crc32(rows.ravel().data, zlib.crc32(ids.data)):08x}"
        first = spec.first_values
        if first.block is not None:
            first = dataclasses.replace(first, block=functools.partial(self._agree, first.block))
        super().__init__(dataclasses.replace(spec, first_values=first), backend, communicator)
        self._turns = Turns(communicator.rank == 0, self._exchange)

    def lookup(self, request: Request, watch: Watch) -> tf.Tensor:
        if not request.training:
            return self._shard.lookup(request, watch)
        groups = self._backend.group(request)
        with self._backend.host():
            size = groups.sizes[0]
            clock = tf.reshape(tf.cast(tf.timestamp(), tf.int64), [1])
            own = [groups.ids[:size], groups.counts[:size], self._times(request), clock]

        def look_up(asked: Received) -> tuple[tuple[tf.Tensor, tf.Tensor, Ticket], tf.Tensor]:
            ids, counts, now, clocks = asked.tensors
            with self._backend.host():
                everyone = Request(ids, True, counts, now=now, wall_clock=tf.reduce_max(clocks))
                start = tf.reduce_sum(asked.sizes[: self._communicator.rank])
            rows, ticket = self._train_shard(everyone)
            return (rows, start, ticket), tf.nest.flatten(ticket)[0]

        (rows, start, ticket), turn, ended = self._turns.take(
            "ids of training lookup", own, look_up
        )
        with self._backend.host(), tf.control_dependencies(ended):
            start = tf.identity(start)
        # Not `rows[a:b]`, which on TensorFlow 1.15 has an `assign` and passes for a variable.
        watched = watch(
            tf.slice(rows, [start, 0], [size, self._spec.dim]), _Ticket(ticket, groups.sizes, turn)
        )
        return self._backend.expand(watched, groups.inverse, request.splits)

    def update(
        self, rule: Rule, hyper: tf.Tensor, gradients: Sequence[tuple[Ticket, tf.Tensor]]
    ) -> tf.Operation | None:
        gathered = []
        for ticket, gradient in gradients:
            received = self._exchange(
                "gradients",
                shared=[gradient],
                sizes=ticket.size,
                follows=ticket.turn.serial,
                signature=self._describe_rule(rule),
            )
            gathered.append((ticket.shard, received.tensors[0]))
        return self._turns.follow(
            "update",
            gradients[0][0].turn,
            [hyper, *(gradient for _, gradient in gathered)],
            lambda: self._shard.update(rule, hyper, gathered),
        )

    def evict(self, now: tf.Tensor | None) -> tf.Tensor:
        def evict(times: Received) -> tuple[tf.Tensor, tf.Tensor]:
            evicted = self._evict_shard(times.tensors[0], now is not None)
            return evicted, evicted

        evicted, _, ended = self._turns.take("time of eviction", [self._eviction_time(now)], evict)
        with self._backend.host(), tf.control_dependencies(ended):
            return tf.identity(evicted)

    def _describe(self) -> str:
        return f"{super()._describe()}, weights {self._weights}"

    def _agree(self, block: Callable[[], tf.Tensor]) -> tf.Tensor:
        """Rank 0's first values, on every rank."""
        rows = block()
        sent = rows if self._communicator.rank == 0 else rows[:0]
        return self._exchange("first values", shared=[sent]).tensors[0]
