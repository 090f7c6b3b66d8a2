"""A training step on parameter servers: one message to each server and one back, then one more.

The worker finds each table's distinct ids and divides them by owner. Each server runs the native
back end's lookup for all the tables, and keeps the lookup contexts for the update of the same run.
"""

from __future__ import annotations

import contextlib
import dataclasses
from typing import Iterator, NamedTuple, Sequence

import tensorflow.compat.v1 as tf

from mxrec import compat
from mxrec.backends.interface import (
    Backend,
    Change,
    Expansion,
    LookupContext,
    Request,
    Rule,
    StoreSet,
    Watch,
)
from mxrec.runtime.native import shaped
from mxrec.sharding.servers import messages
from mxrec.sharding.servers.shard import RemoteShard, reached


class _OnServer(NamedTuple):
    context: LookupContext
    handle: tf.Tensor


class _Context(NamedTuple):
    sizes: tf.Tensor  # How many of the distinct ids each server owns.
    servers: list[_OnServer]


class ServerSet(StoreSet):
    """Tables on the same servers."""

    def __init__(self, tables: Sequence[Sequence[RemoteShard]], backend: Backend) -> None:
        self._backend = backend
        self._dims = [shards[0].spec.dim for shards in tables]
        self._by_server: list[Sequence[RemoteShard]] = list(zip(*tables))

    @tf.autograph.experimental.do_not_convert  # That of TensorFlow 1.15 breaks its comprehensions.
    def lookup(self, requests: Sequence[Request], watches: Sequence[Watch]) -> list[tf.Tensor]:
        groups, first = self._backend.group(requests, len(self._by_server)), requests[0]
        divided = [(tensor, each.sizes) for each in groups for tensor in (each.ids, each.counts)]
        times = [first.now] if first.training and first.now is not None else []
        sent = messages.pack(len(self._by_server), times, divided)
        widths = [messages.VECTOR] * (len(divided) + len(times))
        replies, kept = [], []
        for shards, message in zip(self._by_server, sent):
            with _receiving(shards[0], message, widths) as arrived:
                reply, own = self._look_up(shards, requests, arrived)
            replies.append(reply)
            kept.append(own)
        found = messages.unpack(replies, self._dims)
        if first.training:
            contexts = [_Context(each.sizes, list(own)) for each, own in zip(groups, zip(*kept))]
            found = [watch(*pair) for watch, pair in zip(watches, zip(found, contexts))]
        return self._backend.expand(
            [Expansion(rows, g.inverse, r.splits) for rows, g, r in zip(found, groups, requests)]
        )

    def _look_up(
        self, shards: Sequence[RemoteShard], requests: Sequence[Request], arrived: list[tf.Tensor]
    ) -> tuple[tf.Tensor, list[_OnServer]]:
        """One server's reply, and what it keeps for an update."""
        now = arrived[-1] if len(arrived) % 2 else None
        own = [
            dataclasses.replace(each, ids=ids, counts=counts, padding_id=None, splits=None, now=now)
            for each, ids, counts in zip(requests, arrived[::2], arrived[1::2])
        ]
        contexts = []

        def keep(rows: tf.Tensor, context: LookupContext) -> tf.Tensor:
            contexts.append(context)
            return rows

        with reached(shards, opens=requests[0].training) as native:
            rows = self._backend.join(native).lookup(own, [keep] * len(own))
        kept = [_OnServer(context, shard.handle()) for context, shard in zip(contexts, native)]
        return messages.pack(1, rows)[0], kept

    def update(self, rule: Rule, changes: Sequence[Change]) -> tf.Operation | None:
        divided = [(value, each.sizes) for change in changes for each, value in change.gradients]
        hypers = {id(change.hyper): change.hyper for change in changes}
        widths = [dim for dim, change in zip(self._dims, changes) for _ in change.gradients]
        sent = messages.pack(len(self._by_server), list(hypers.values()), divided)
        updates = []
        for server, (shards, message) in enumerate(zip(self._by_server, sent)):
            with _receiving(
                shards[0], message, widths + [messages.VECTOR] * len(hypers)
            ) as arrived:
                values = iter(arrived)
                gradients = [
                    [(each.servers[server].context, next(values)) for each, _ in change.gradients]
                    for change in changes
                ]
                numbers = {key: shaped(next(values), hyper.shape) for key, hyper in hypers.items()}
                own = [Change(numbers[id(c.hyper)], g) for c, g in zip(changes, gradients)]
                # The lookup's handles, so that a shard that was made anew since is noticed.
                handles = [change.gradients[0][0].servers[server].handle for change in changes]
                with reached(shards, handles=handles) as native:
                    updates.append(self._backend.join(native).update(rule, own))
        return tf.group(updates)


@contextlib.contextmanager
def _receiving(
    shard: RemoteShard, message: tf.Tensor, widths: Sequence[int]
) -> Iterator[list[tf.Tensor]]:
    """A scope on the shard's server, whose ops wait for the message. It gives its tensors."""
    with contextlib.ExitStack() as stack:
        if compat.in_plain_graph():  # The message has waited for these. Each would be another call.
            stack.enter_context(tf.control_dependencies(None))
        stack.enter_context(shard.scope())
        arrived = messages.unpack([message], widths)
        stack.enter_context(tf.control_dependencies(arrived[:1]))
        yield arrived
