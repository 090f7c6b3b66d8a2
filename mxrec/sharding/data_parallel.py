"""The "DP" strategy: each rank has the whole table, and makes every rank's lookups and updates."""

from __future__ import annotations

import dataclasses
import functools
import zlib
from typing import Any, Callable, NamedTuple, Sequence

import tensorflow.compat.v1 as tf

from mxrec.backends.interface import Backend, Change, Expansion, LookupContext, Request, Rule, Watch
from mxrec.config.table_spec import ShardSpec
from mxrec.runtime.ranks.communicator import Communicator, Received
from mxrec.runtime.tensors import joined
from mxrec.sharding.ordering_lock import Gate, OrderingLock, Section
from mxrec.sharding.sharded import ShardedSet, ShardedStore


class _Context(NamedTuple):
    shard: LookupContext  # For the ids of all ranks.
    sizes: tf.Tensor  # [1]: how many of them are this rank's.
    serial: tf.Tensor  # With `contended`, the lookup's `Section`.
    contended: tf.Tensor


class DataParallel(ShardedStore):
    """A step gathers ids, and later gradients, on all ranks. Rows never travel.

    The copies stay equal to the bit because each is given the same input in the same order, down
    to the time and any initial values that are drawn at random.
    """

    strategy = "DP"
    plans_ahead = False

    def __init__(self, spec: ShardSpec, backend: Backend, communicator: Communicator) -> None:
        self._weights = "none"
        if spec.weights is not None:
            ids, rows = spec.weights
            self._weights = f"of checksum {zlib.crc32(rows.ravel().data, zlib.crc32(ids.data)):08x}"
        first = spec.initial_values
        if first.block is not None:
            first = dataclasses.replace(first, block=functools.partial(self._agree, first.block))
        super().__init__(dataclasses.replace(spec, initial_values=first), backend, communicator)
        self.gate = Gate(communicator.rank == 0)

    @classmethod
    def join(cls, stores: Sequence[Any]) -> ShardedSet:
        return _Set(stores)

    def evict(self, now: tf.Tensor | None) -> tf.Tensor:
        def evict(times: Received) -> tuple[tf.Tensor, list[tf.Tensor]]:
            evicted = self._evict_shard(times.tensors[0], now is not None)
            return evicted, [evicted]

        ordering = OrderingLock([self.gate], self._exchange)
        evicted, _, ended = ordering.take("time of eviction", [self._eviction_time(now)], evict)
        with tf.control_dependencies(ended):
            return tf.identity(evicted)

    def describe(self) -> str:
        return f"{super().describe()}, weights {self._weights}"

    def _agree(self, block: Callable[[], tf.Tensor]) -> tf.Tensor:
        """Rank 0's initial values, on every rank."""
        rows = block()
        sent = rows if self.communicator.rank == 0 else rows[:0]
        return self._exchange("initial values", all_gather=[sent]).tensors[0]


class _Set(ShardedSet):
    def __init__(self, stores: Sequence[DataParallel]) -> None:
        super().__init__(stores)
        self._ordering = OrderingLock([store.gate for store in stores], self._exchange)

    def lookup(self, requests: Sequence[Request], watches: Sequence[Watch]) -> list[tf.Tensor]:
        if not requests[0].training:
            return self._shards.lookup(requests, watches)
        groups, count = self._backend.group(requests), len(requests)
        sizes = joined([each.sizes for each in groups])
        lengths = tf.unstack(sizes)
        own = [
            *(_unpadded(each.ids, length) for each, length in zip(groups, lengths)),
            *(_unpadded(each.counts, length) for each, length in zip(groups, lengths)),
            self._times(requests[0]),
            tf.reshape(tf.cast(tf.timestamp(), tf.int64), [1]),
        ]

        def look_up(asked: Received) -> tuple[Any, list[tf.Tensor]]:
            *gathered, now, clocks = asked.tensors
            clock = tf.reduce_max(clocks)
            pairs = zip(gathered, gathered[count:])
            found, contexts = self._look_up_shards(
                [
                    Request(
                        ids, True, counts, now=now, wall_clock=clock, counted=requests[0].counted
                    )
                    for ids, counts in pairs
                ]
            )
            before = tf.reshape(asked.sizes, [count, -1])[:, : self._communicator.rank]
            made = [tf.nest.flatten(context)[0] for context in contexts]
            return (found, contexts, tf.reduce_sum(before, axis=1)), made

        (found, contexts, starts), section, ended = self._ordering.take(
            self._asking(requests[0]), own, look_up, sizes
        )
        with tf.control_dependencies(ended):
            starts = tf.unstack(starts, count)
        expansions = []
        for i, (request, watch) in enumerate(zip(requests, watches)):
            # Not `rows[a:b]`, which on TensorFlow 1.15 has an `assign` and passes for a variable.
            with self._backend.beside_rows():
                rows = tf.slice(found[i], [starts[i], 0], [lengths[i], self._stores[i].spec.dim])
            rows = watch(rows, _Context(contexts[i], groups[i].sizes, *section))
            expansions.append(Expansion(rows, groups[i].inverse, request.splits))
        return self._backend.expand(expansions)

    def update(self, rule: Rule, changes: Sequence[Change]) -> tf.Operation | None:
        gathered = self._send_gradients(rule, changes, "all_gather")
        ready = [change.hyper for change in gathered]
        ready += [gradient for change in gathered for _, gradient in change.gradients]
        contexts = [change.gradients[0][0] for change in changes]
        flags = list({id(context.contended): context.contended for context in contexts}.values())
        section = Section(contexts[0].serial, flags[0] if len(flags) == 1 else tf.reduce_any(flags))
        return self._ordering.follow(
            "update", section, ready, lambda: self._shards.update(rule, gathered)
        )


def _unpadded(vector: tf.Tensor, length: tf.Tensor) -> tf.Tensor:
    """A back end pads its groups only to give them a static shape."""
    return vector[:length] if vector.shape.is_fully_defined() else vector
