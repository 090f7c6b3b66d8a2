"""Finds given ids in stored shards, and follows them from step to step."""

from __future__ import annotations

from typing import Any, Dict, NamedTuple, Sequence

import numpy as np

from mxrec.format.contents import UNDATED, Chunk
from mxrec.format.id_set import IdSet
from mxrec.format.manifest import Save, StoredShard, StoredTable
from mxrec.format.opening import Opened
from mxrec.io.progress import Advance

# In a set that is mostly empty, one probe settles nearly every id that is not in it.
_LEAST_ROOM = 1 << 15


class Hits(NamedTuple):
    """Some entries of a group: their places in its arrays, in order, and their ids."""

    places: np.ndarray
    ids: np.ndarray


class Wanted:
    """The ids to look for.

    Attributes:
      ids: each of them once, in order.
    """

    def __init__(self, ids: Any) -> None:
        self.ids = np.unique(np.asarray(ids, np.int64))
        self._set = IdSet()
        self._set.reserve(max(len(self.ids), _LEAST_ROOM))
        self._set.add(self.ids)

    def among(self, ids: np.ndarray) -> np.ndarray:
        """Whether each of these is wanted."""
        return self._set.contains(np.ascontiguousarray(ids))

    def numbers(self, ids: np.ndarray) -> np.ndarray:
        """The places that some wanted ids have in `ids`."""
        return np.searchsorted(self.ids, ids)

    def hits(self, shard: StoredShard, group: str, advance: Advance = lambda _: None) -> Hits:
        places, ids, start = [np.zeros(0, np.int64)], [np.zeros(0, np.int64)], 0
        for chunk in shard.chunks(group, ["ids"]):
            found = np.flatnonzero(self.among(chunk["ids"]))
            places.append(start + found)
            ids.append(chunk["ids"][found])
            start += len(chunk["ids"])
            advance(chunk["ids"].nbytes)
        return Hits(np.concatenate(places), np.concatenate(ids))


def within(places: np.ndarray, start: int, length: int) -> np.ndarray:
    """Those of some ordered places that lie in a chunk, as places in it."""
    first, last = np.searchsorted(places, [start, start + length])
    return places[first:last] - start


def _entries(shard: StoredShard, group: str, hits: Hits, columns: Sequence[str]) -> Chunk:
    parts, start = [], 0
    for chunk in shard.chunks(group, columns):
        length = len(chunk[columns[0]])
        parts.append([chunk[name][within(hits.places, start, length)] for name in columns])
        start += length
    return dict(zip(columns, map(np.concatenate, zip(*parts))))


def last_used(time: int) -> int | None:
    return None if time == UNDATED else time


# By group and id, the count and the time of the last use.
_Known = Dict[str, Dict[int, tuple]]


class History:
    """Tells what steps hold of some ids of one table. It reads each link of a chain once."""

    def __init__(self, name: str, ids: Sequence[int]) -> None:
        self._name, self._wanted = name, Wanted(ids)
        self._known: dict[Save | None, _Known] = {None: {"rows": {}, "waiting": {}}}

    def at(self, opened: Opened) -> dict[int, dict[str, Any]]:
        """The `status`, `count` and `last_used` of each id at a step."""
        links, stored = [], opened.manifest
        while stored.save not in self._known:
            links.append(stored)
            if stored.tables[self._name].base is None:
                break
            stored = opened.folder.base_of(stored, self._name, opened.step)
        for link in reversed(links):
            table = link.tables[self._name]
            self._known[link.save] = self._applied(table, self._known[table.base])
        known = self._known[opened.manifest.save]
        told: dict[int, tuple] = dict.fromkeys(self._wanted.ids.tolist(), ("absent", 0, None))
        for group, status in (("waiting", "waiting"), ("rows", "present")):
            told.update((key, (status, *entry)) for key, entry in known[group].items())
        return {key: dict(zip(("status", "count", "last_used"), e)) for key, e in told.items()}

    def _applied(self, table: StoredTable, before: _Known) -> _Known:
        known = {group: dict(entries) for group, entries in before.items()}
        for number in np.unique(self._wanted.ids % len(table.shards)):
            shard = table.shards[number]
            for group, columns in (("rows", ["counts", "times"]), ("waiting", ["counts"])):
                for key in self._wanted.hits(shard, f"removed_{group}").ids.tolist():
                    known[group].pop(key, None)
                hits = self._wanted.hits(shard, group)
                if len(hits.ids):
                    found = _entries(shard, group, hits, columns)
                    times = found.get("times", np.full(len(hits.ids), UNDATED)).tolist()
                    entries = zip(found["counts"].tolist(), map(last_used, times))
                    known[group].update(zip(hits.ids.tolist(), entries))
        return known
