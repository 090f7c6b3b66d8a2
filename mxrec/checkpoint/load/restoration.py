"""Refills a live table from stored shards: first every check, then the change."""

from __future__ import annotations

import dataclasses
import logging
from typing import Any, Callable, Sequence

import numpy as np

from mxrec.checkpoint.load.matching import State
from mxrec.embedding.table.shards import shard_numbers, shard_of
from mxrec.embedding.table.table import InnerTable, StaticEmbTable, inner_of
from mxrec.format.contents import NO_PROGRESS, Chunk, Contents, Progress, Restore
from mxrec.format.header import GROUPS, MOST_COUNT, Header
from mxrec.format.keeping import Kept
from mxrec.format.merging import Chain, Merged
from mxrec.io import overlap

_LOG = logging.getLogger("mxrec")

_OR_DROP = (
    '. To keep only the rows that fit, pass on_overflow="lru" or "lfu" to one of mxrec\'s savers'
)
_SAME_ON_ALL_RANKS = ("step", "tick", "accumulated")
_OF_ONE_SHARD = ("row_hand", "waiting_hand")


def check_dimension(table: InnerTable, chain: Chain, source: str) -> None:
    for dim in {each.header.dim for link in chain for each in link} - {table.spec.dimension}:
        raise ValueError(
            f"{table.about}its dimension is {table.spec.dimension}, but {source} has rows of {dim}"
        )


def _progress(headers: Sequence[Header], shard: int, shards: int) -> Progress:
    """A shard's own progress or, if the number of shards has changed, its share of the totals."""
    furthest = max((h.progress for h in headers), key=lambda p: p.counters.get("step", 0))
    if len(headers) == shards:
        own = headers[shard].progress
        counters = {**own.counters, "step": furthest.counters.get("step", 0)}
        return dataclasses.replace(furthest, counters=counters, latest_now=own.latest_now)
    counters = {}
    for name in furthest.counters.keys() - _OF_ONE_SHARD:
        values = [header.progress.counters.get(name, 0) for header in headers]
        share = min((sum(values) + shard) // shards, MOST_COUNT)
        counters[name] = max(values) if name in _SAME_ON_ALL_RANKS else share
    times = [h.progress.latest_now for h in headers if h.progress.latest_now is not None]
    return dataclasses.replace(furthest, counters=counters, latest_now=max(times, default=None))


class Restoration:
    """What this process's shards will hold. Making one checks that it fits, and changes nothing.

    Attributes:
      row_count: the number of rows.
      conflict: if the stored state is of another kind of optimizer, a sentence that says so.
      began: whether `apply` got as far as to empty a shard.
    """

    def __init__(
        self,
        table: StaticEmbTable,
        chain: Chain,
        source: str,
        state: State = State.LOAD,
        on_overflow: str | None = None,
    ) -> None:
        """`source` names the checkpoint in messages. With no chain, the table starts anew.

        `on_overflow` is None for a caller that offers its users no such choice.
        """
        inner = inner_of(table)
        check_dimension(inner, chain, source)
        self._shards = [
            _OfShard(inner, chain, source, state, on_overflow, n) for n in shard_numbers(inner)
        ]
        self.row_count = sum(shard.row_count for shard in self._shards)
        self.conflict = self._shards[0].conflict

    @property
    def began(self) -> bool:
        return any(shard.began for shard in self._shards)

    def apply(
        self, contents: Contents, base: str = "", advance: Callable[[int], Any] = lambda _: None
    ) -> None:
        """Replaces the contents, as the base `base`. `advance` is told of the rows put."""
        for shard, own in zip(self._shards, contents.shards()):
            shard.apply(own, base, advance)


class _OfShard:
    """The same for one shard."""

    def __init__(
        self,
        table: InnerTable,
        chain: Chain,
        source: str,
        state: State,
        on_overflow: str | None,
        shard: int,
    ) -> None:
        self._table = table
        self.began = False
        shards = shard_of(table)[1]
        stored = Merged(chain, "rows", shard, shards)
        spec = self._table.spec
        room = -(-spec.capacity // shards)
        self._rows: Merged | Kept = stored
        if on_overflow and on_overflow != "error":
            self._rows = Kept(stored, room, on_overflow)
        self.row_count, self._left_out = self._rows.count, stored.count - self._rows.count
        if self._rows.count > room:
            holder = "parameter server" if table.servers else "rank"
            where = f" for {holder} {shard} of {shards}" if shards > 1 else ""
            size = "ssd_vocabulary_size" if spec.ssd_vocabulary_size else "device_vocabulary_size"
            raise ValueError(
                f"{self._table.about}{source} has {self._rows.count} rows{where}, but there is "
                f"room for {room}; raise {size} to at least "
                f"{self._rows.count * shards - spec.capacity + getattr(spec, size)}"
                + (_OR_DROP if on_overflow else "")
            )
        self._waiting = Merged(chain, "waiting", shard, shards)
        # Each link has all the sums of its moment, so only the last one counts.
        self._sums = Merged(chain[-1:], "accumulated", shard, shards)
        self._rounds = spec.storage_dtype == "bfloat16" and any(
            each.header.exact_state is None for link in chain for each in link
        )
        self._stored = NO_PROGRESS
        if chain:
            self._stored = _progress([each.header for each in chain[-1]], shard, shards)
        self.conflict = self._conflict(source)
        if self.conflict and state is State.LOAD:
            raise ValueError(
                f"{self.conflict}. To take the rows and start the optimizer anew, pass "
                'optimizer_state="reset" to one of mxrec\'s savers'
            )
        # A table with no optimizer keeps the state, since one may yet be built.
        unwanted = self.conflict or state is State.RESET or not spec.trainable
        self._drops_state = bool(self._stored.rule and unwanted)

    def apply(self, contents: Contents, base: str, advance: Callable[[int], Any]) -> None:
        progress = self._stored
        if self._drops_state:
            # The next update starts the state, as in a new table. Deltas cannot express that.
            counters = {**progress.counters, "step": 0}
            progress, base = Progress(counters, progress.latest_now, "", ()), ""
        if self._left_out:  # No delta would say that these rows have gone.
            evicted = min(progress.counters.get("evicted", 0) + self._left_out, MOST_COUNT)
            counters = {**progress.counters, "evicted": evicted}
            progress, base = dataclasses.replace(progress, counters=counters), ""
            _LOG.info(
                "%sit takes the %d stored rows that fit, and leaves out %d",
                *(self._table.about, self.row_count, self._left_out),
            )
        # Rows that were rounded on their way in differ from the stored ones, as no delta would say.
        with contents.restore(progress, "" if self._rounds else base) as restore:
            self.began = True
            self._fill(restore, progress, advance)

    def _conflict(self, source: str) -> str:
        stored, rule, spec = self._stored, self._table.rule, self._table.spec
        if not (stored.rule and rule and spec.trainable):
            return ""
        width = len(rule.first_state(spec.dimension))
        if (rule.name, width) == (stored.rule, len(stored.first_state)):
            return ""
        own = rule.name if rule.name != stored.rule else "one with other options"
        about = self._table.about
        return f"{about}{source} has the state of the optimizer {stored.rule}, not of {own}"

    def _fill(self, restore: Restore, progress: Progress, advance: Callable[[int], Any]) -> None:
        first_state = np.array([progress.first_state], np.float32)

        def put_rows(chunk: Chunk) -> None:
            if "state" not in chunk:
                chunk = {**chunk, "state": first_state.repeat(len(chunk["ids"]), axis=0)}
            restore.put_rows(chunk)
            advance(len(chunk["ids"]))

        kind = progress.rule, len(progress.first_state)
        overlap.read_ahead(self._rows.chunks(GROUPS["rows"], kind), put_rows)
        overlap.read_ahead(self._waiting.chunks(GROUPS["waiting"]), restore.put_waiting)
        if not self._drops_state:
            overlap.read_ahead(self._sums.chunks(GROUPS["accumulated"]), restore.put_accumulated)
