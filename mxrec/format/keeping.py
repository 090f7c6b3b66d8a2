"""Chooses the rows to keep when there is room for only some, in memory that holds one chunk.

Each row has a key of three numbers, the last of which comes from its id, so no two keys are equal.
The rows with the lowest keys are kept. The highest of those keys is found by radix selection: each
pass over the small columns narrows the range that it lies in, until that range is few enough rows
to sort.
"""

from __future__ import annotations

import copy
from typing import Any, Iterator, Sequence

import numpy as np

from mxrec.format.contents import Chunk
from mxrec.io import signals

# The columns by which each policy ranks rows, as the table's `on_full` of that name does.
POLICIES = {"lru": ("ticks", "counts"), "lfu": ("counts", "ticks")}

_BINS = 1 << 16
_FEW = 1 << 19  # So many keys are sorted in memory.
_SIGN = np.uint64(1 << 63)


class Kept:
    """Up to `most` of some rows, with the attribute and the method of `Merged`.

    `"lru"` keeps those that training has read last, and `"lfu"` those that it has read most often.
    Each breaks ties as the other ranks, and then keeps the lower id. So the choice does not depend
    on the order in which the rows are stored.

    Attributes:
      count: how many rows are kept.
    """

    def __init__(self, rows: Any, most: int, policy: str) -> None:
        """`rows` is a `Merged`, or has its `count` and `chunks`."""
        self._rows, self._columns = rows, (*POLICIES[policy], "ids")
        self.count = min(rows.count, most)
        self._last = self._key_at(most - 1) if 0 < most < rows.count else None

    def chunks(self, columns: Sequence[str], state_kind: object = None) -> Iterator[Chunk]:
        """Those columns of the rows that are kept."""
        if self._last is None:
            yield from self._rows.chunks(columns, state_kind) if self.count else ()
            return
        for chunk in self._rows.chunks(list(dict.fromkeys([*columns, *self._columns])), state_kind):
            keeps: Any = True
            for part, last in zip(self._keys(chunk)[::-1], self._last[::-1]):
                keeps = (part < last) | ((part == last) & keeps)
            if keeps.any():
                yield {name: chunk[name][keeps] for name in columns if name in chunk}

    def among(self, some: Any) -> Kept:
        """Those that are kept of a part of the rows, such as one shard's."""
        kept = copy.copy(self)
        kept._rows = some
        kept.count = sum(len(chunk["ids"]) for chunk in kept.chunks(["ids"]))
        return kept

    def _keys(self, chunk: Chunk) -> list[np.ndarray]:
        """The three parts of each row's key, as uint64."""
        first, second, ids = (
            chunk[name].astype(np.int64).view(np.uint64) ^ _SIGN for name in self._columns
        )
        return [~first, ~second, ids]

    def _key_at(self, place: int) -> list[np.uint64]:
        """The key that has that place among all of them, counting from 0."""
        ranges: list[tuple[np.uint64, np.uint64]] = []  # For each part, where it is known to lie.
        left = self._rows.count
        while left > _FEW:
            if not ranges or ranges[-1][0] == ranges[-1][1]:
                if len(ranges) == len(self._columns):  # A damaged file may repeat an id.
                    return [low for low, _ in ranges]
                ranges.append(self._extent(ranges))
                continue
            low, high = map(int, ranges[-1])
            width = (high - low) // _BINS + 1
            sizes = np.zeros(_BINS, np.int64)
            for keys in self._within(ranges):
                bins = (keys[len(ranges) - 1] - np.uint64(low)) // np.uint64(width)
                sizes += np.bincount(bins.astype(np.int64), minlength=_BINS)
            chosen = int(np.searchsorted(np.cumsum(sizes), place, "right"))
            place, left = place - int(sizes[:chosen].sum()), int(sizes[chosen])
            low += chosen * width
            ranges[-1] = np.uint64(low), np.uint64(min(low + width - 1, high))
        parts = [np.concatenate(each) for each in zip(*self._within(ranges))]
        at = np.lexsort(parts[::-1])[place]
        return [part[at] for part in parts]

    def _extent(self, ranges: Sequence[Any]) -> tuple[np.uint64, np.uint64]:
        """The least and the greatest value of the first part that has no range yet."""
        parts = (keys[len(ranges)] for keys in self._within(ranges))
        ends = [end for part in parts if len(part) for end in (part.min(), part.max())]
        return min(ends), max(ends)

    def _within(self, ranges: Sequence[Any]) -> Iterator[list[np.ndarray]]:
        """The keys in those ranges, a chunk at a time."""
        for chunk in self._rows.chunks(self._columns):
            signals.safe_point()
            keys = self._keys(chunk)
            for index, (low, high) in enumerate(ranges):
                inside = (keys[index] >= low) & (keys[index] <= high)
                keys = keys if inside.all() else [part[inside] for part in keys]
            yield keys
