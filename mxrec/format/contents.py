"""A live shard as NumPy arrays, outside the graph: what checkpoints and exports read and write.

Chunks are dicts of arrays of one length. Rows have the columns

    ids int64, values float32 [dim], state float32 [width], counts uint32, times int64, ticks int64

where `width` is 0 until an optimizer has run, and ids that wait for admission have

    ids int64, counts uint32, ticks int64

A tick is the ordinal of the training lookup that last saw the id. Gradients that are accumulated
for a step that is still to come have

    ids int64, sums float32 [dim]
"""

from __future__ import annotations

import abc
import dataclasses
from typing import ContextManager, Dict, Iterator

import numpy as np

Chunk = Dict[str, np.ndarray]

# The time of a row from `weights=` or an import, whose count or tick is 0. Such a row is never
# cold. The table's next training lookup gives it that lookup's time.
UNDATED = 2**63 - 1


@dataclasses.dataclass(frozen=True)
class Progress:
    """All that a shard knows besides its ids. A table that is given it goes on bit for bit.

    Attributes:
      counters: `step` (updates) and `tick` (training lookups), which are the same on all ranks;
        `row_hand` and `waiting_hand`, where replacement samples next; and the counting `STATS`.
      latest_now: the greatest `now` that a lookup has passed, if any has.
      rule: the name of the rule whose state the rows carry, or "".
      first_state: the state of a new row; its length is the state's width.
    """

    counters: dict[str, int]
    latest_now: int | None
    rule: str
    first_state: tuple[float, ...]


NO_PROGRESS = Progress({}, None, "", ())


class Snapshot(abc.ABC):
    """One moment of a shard, whole or as the changes since its base."""

    progress: Progress
    incremental: bool
    size: int  # Rows in the shard, changed or not.
    row_count: int
    waiting_count: int
    removed_count: int
    removed_waiting_count: int
    accumulated_count: int = 0
    # If rows are kept as bfloat16, how many numbers at the end of the state are float32 even so.
    exact_state: int | None = None

    @abc.abstractmethod
    def rows(self, chunk_rows: int) -> Iterator[Chunk]:
        """`row_count` rows in all."""

    @abc.abstractmethod
    def waiting(self, chunk_rows: int) -> Iterator[Chunk]:
        """The admission candidates, `waiting_count` in all."""

    @abc.abstractmethod
    def removed(self, chunk_rows: int) -> Iterator[np.ndarray]:
        """Ids that lost a row since the base. One that came back is also among `rows`."""

    @abc.abstractmethod
    def removed_waiting(self, chunk_rows: int) -> Iterator[np.ndarray]:
        """Ids that ceased to be candidates since the base. One that is back is in `waiting` too."""

    def accumulated(self, chunk_rows: int) -> Iterator[Chunk]:
        """`accumulated_count` sums of gradients, which are all that there are, in a delta too."""
        return iter(())

    @abc.abstractmethod
    def commit(self, base: str) -> None:
        """Makes this moment the base of later deltas, under a name. Works after the scope ends."""

    @abc.abstractmethod
    def detach(self) -> Snapshot:
        """This moment, to be read once after the scope ends, while the shard moves on."""

    def close(self) -> None:  # noqa: B027 (optional)
        """Frees what `detach` has copied. `commit` still works."""


class Restore(abc.ABC):
    """Refills a shard that has just been emptied."""

    @abc.abstractmethod
    def put_rows(self, chunk: Chunk) -> None:
        """Adds or overwrites rows. Raises `ResourceExhaustedError` if they do not fit."""

    @abc.abstractmethod
    def put_waiting(self, chunk: Chunk) -> None:
        """Adds or overwrites counts. The weakest are forgotten if they do not fit."""

    @abc.abstractmethod
    def put_accumulated(self, chunk: Chunk) -> None:
        """Sets sums of gradients, once the rows are in. It skips ids that have no row."""


class Contents(abc.ABC):
    """One shard in one session or, on parameter servers, all of a table's.

    Attributes:
      serial: a number that no other shard of this process has.
    """

    serial: int

    def shards(self) -> list[Contents]:
        """Each shard by itself, for snapshots and restores."""
        return [self]

    def reserve(self) -> None:  # noqa: B027 (optional)
        """Keeps other tasks from using the shards, until `release` or this one's next training."""

    def release(self) -> None:  # noqa: B027 (optional)
        """Lets other tasks use the shards."""

    @abc.abstractmethod
    def is_just_loaded(self) -> bool:
        """Whether it was restored, and has had no training lookup since."""

    @abc.abstractmethod
    def is_interrupted(self) -> bool:
        """Whether a load gave up on it, and it has not been loaded, cleared or trained since."""

    @abc.abstractmethod
    def mark_interrupted(self, empty: bool) -> None:
        """Notes that a load gave up on it and, if asked, empties it."""

    @abc.abstractmethod
    def keep_weights(self) -> bool:
        """If it holds its `weights=` and nothing else, lets them stand for a load, and says so."""

    @abc.abstractmethod
    def is_as_new(self) -> bool:
        """Whether it has had no weights, upsert, restore or training lookup."""

    @abc.abstractmethod
    def require_load(self, message: str) -> None:
        """Makes every lookup, update, export and snapshot raise `FailedPreconditionError`.

        The error has this message. A restore that ends, a clear, an upsert or `keep_weights` lifts
        the requirement, and so does an empty message.
        """

    @abc.abstractmethod
    def reset_state(self) -> None:
        """Drops the optimizer's state, accumulated gradients and step count. The rows stay."""

    @abc.abstractmethod
    def clock(self) -> int:
        """The time that eviction would use now."""

    @abc.abstractmethod
    def evict(self, now: int) -> tuple[int, int]:
        """Drops cold rows. Gives how many went and how many are left."""

    @abc.abstractmethod
    def base(self) -> str:
        """The name under which the last save or load was committed, or "" if deltas have none.

        A new kind of optimizer state changes every row, and so ends the base.
        """

    @abc.abstractmethod
    def snapshot(self, since: str = "") -> ContextManager[Snapshot]:
        """Holds the shard still. The snapshot is a delta if `since` is the shard's `base()`."""

    @abc.abstractmethod
    def restore(self, progress: Progress, base: str = "") -> ContextManager[Restore]:
        """Holds the shard, empties it and lets the scope refill it, as the base named `base`.

        If there is no memory for the optimizer state, nothing changes. If the scope raises, the
        shard is left empty and interrupted.
        """
