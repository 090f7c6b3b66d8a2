"""What the two kinds of table that span ranks have in common."""

from __future__ import annotations

import dataclasses
from typing import Any, ClassVar

import tensorflow.compat.v1 as tf

from mxrec.backends.interface import Backend, Request, Rule, Store, Ticket
from mxrec.distributed.communicator import Communicator, Received
from mxrec.runtime.native import ops, shaped
from mxrec.specs.contents import Contents
from mxrec.specs.table import ShardSpec


class SpanningStore(Store):
    """Wraps this rank's shard. A subclass says how lookups and updates reach the other shards.

    A lookup finds its distinct ids first, so only those and their rows travel. The tensor that it
    has watched is the distinct rows, so gradients are summed per id before they travel, too.
    """

    strategy: ClassVar[str]

    def __init__(self, spec: ShardSpec, backend: Backend, communicator: Communicator) -> None:
        self._spec = dataclasses.replace(spec, weights=None)
        self._backend = backend
        self._communicator = communicator
        self._shard = backend.create_shard(spec)
        self.may_branch = self._shard.may_branch

    @property
    def initializer(self) -> tf.Operation | None:
        return self._shard.initializer

    def note_job_step(self, step: tf.Tensor, lookups: int) -> tf.Operation | None:
        return self._shard.note_job_step(step, lookups)

    def note_sizes(self, sizes: tf.Tensor) -> tf.Operation | None:
        return self._shard.note_sizes(sizes)

    def step(self) -> tf.Tensor:
        return self._shard.step()

    def clock(self) -> tf.Tensor:
        return self._shard.clock()

    def stats(self) -> tf.Tensor:
        return self._shard.stats()

    def export(self) -> tuple[tf.Tensor, tf.Tensor]:
        return self._shard.export()

    def upsert(self, ids: tf.Tensor, rows: tf.Tensor) -> tf.Operation | None:
        return self._shard.upsert(ids, rows)

    def remove(self, ids: tf.Tensor) -> tf.Operation | None:
        return self._shard.remove(ids)

    def clear(self) -> tf.Operation | None:
        return self._shard.clear()

    @property
    def locator(self) -> tf.Tensor:
        return self._shard.locator

    def contents(self, sess: tf.Session | None, handle: int | None = None) -> Contents:
        return self._shard.contents(sess, handle)

    def _exchange(self, what: str, signature: str = "", **arguments: Any) -> Received:
        """An exchange named for this table. One that starts a step checks that the tables agree."""
        return self._communicator.exchange(
            self._spec.about + what,
            signature=signature if "follows" in arguments else self._describe(),
            **arguments,
        )

    def _eviction_time(self, now: tf.Tensor | None) -> tf.Tensor:
        """What this rank tells the others before they evict, as a vector."""
        with self._backend.host():
            return tf.reshape(self.clock() if now is None else now, [-1])

    def _evict_shard(self, times: tf.Tensor, given: bool) -> tf.Tensor:
        """A time that was given is obeyed, but a suspect clock yields to the other ranks'."""
        with self._backend.host():
            time = tf.reduce_max(times) if given else shaped(ops.mxrec_common_time(times), [])
        return self._shard.evict(time)

    @staticmethod
    def _describe_rule(rule: Rule) -> str:
        return f"optimizer {rule.name}, accumulation_steps {rule.runs}"

    def _describe(self) -> str:
        spec, first = self._spec, self._spec.first_values
        return (
            f"{self.strategy}, dimension {spec.dim}, {spec.capacity} rows a rank, "
            f"min_used_times {spec.min_used_times}, admission_capacity {spec.admission_capacity}, "
            f"max_cold_secs {spec.max_cold_secs}, on_full {spec.on_full}, "
            f"default_value {spec.default_value}, "
            f"initializer {first.distribution}({first.center}, {first.scale}), seed {first.seed}"
        )

    def _times(self, request: Request) -> tf.Tensor:
        """The request's `now` as a vector, which is empty for the wall clock."""
        with self._backend.host():
            return tf.zeros([0], tf.int64) if request.now is None else tf.reshape(request.now, [-1])

    def _train_shard(self, request: Request) -> tuple[tf.Tensor, Ticket]:
        """A training lookup in this rank's shard: the rows, and the ticket for their gradient."""
        tickets = []

        def keep(rows: tf.Tensor, ticket: Ticket) -> tf.Tensor:
            tickets.append(ticket)
            return rows

        # The gradient comes back by `update`, not through the graph.
        return tf.stop_gradient(self._shard.lookup(request, keep)), tickets[0]
