"""What a stored table holds, summed up in one pass over its rows."""

from __future__ import annotations

from typing import Any, Sequence

import numpy as np

from mxrec.config.table_spec import STATS
from mxrec.format.contents import UNDATED
from mxrec.format.keeping import Kept
from mxrec.format.manifest import StoredTable
from mxrec.format.merging import Merged
from mxrec.format.offline import reading
from mxrec.format.offline.searching import last_used
from mxrec.format.opening import Opened
from mxrec.io import overlap, progress

PERCENTILES = (10, 50, 90, 99)
_HOUR, _DAY = 3600, 86_400
_AGES = (0, 60, 600, _HOUR, 6 * _HOUR, *(n * _DAY for n in (1, 3, 7, 14, 30, 90, 365)))
_COUNTS = (0, *(2**power for power in range(32)))
_NORM_BARS = 30
# The bits of a float32 that do not choose its bin. Eleven of its fraction's are left.
_DROPPED_BITS = 12


def _bins(values: Any) -> np.ndarray:
    return np.asarray(values, np.float32).view(np.int32) >> _DROPPED_BITS


def _start_of(number: int) -> float:
    return float(np.int32(number << _DROPPED_BITS).view(np.float32))


class Spread:
    """How finite numbers from 0 up are spread. It is exact to 0.05%, and for integers to 4,096."""

    def __init__(self) -> None:
        self._sizes = np.zeros(1 << (31 - _DROPPED_BITS), np.int64)
        self.count, self._sum = 0, 0.0
        self._ends: list[Any] = []  # The least and the greatest.

    def add(self, values: np.ndarray) -> None:
        if len(values):
            bins = _bins(values)
            first = int(bins.min())
            sizes = np.bincount(bins - first)
            self._sizes[first : first + len(sizes)] += sizes
            self.count += len(values)
            self._sum += float(values.sum(dtype=np.float64))
            ends = [*self._ends, values.min().item(), values.max().item()]
            self._ends = [min(ends), max(ends)]

    def percentile(self, percent: float) -> Any:
        """The least value that this share of all is not above."""
        least, most = self._ends
        place = max(-(-self.count * percent // 100), 1)
        start = _start_of(int(np.searchsorted(np.cumsum(self._sizes), place)))
        return min(max(type(least)(start), least), most)

    def summary(self, starts: Sequence[float] | None = None) -> dict[str, Any] | None:
        """With a histogram, whose bars begin at `starts`, or by default evenly. None if empty."""
        if not self.count:
            return None
        least, most = self._ends
        if starts is None:  # The last bar takes the few that lie far out.
            even = np.linspace(least, self.percentile(99.9), _NORM_BARS + 1)[:-1]
            starts = [_start_of(number) for number in np.unique(_bins(even)).tolist()]
        sizes = np.add.reduceat(self._sizes, _bins(starts)).tolist()
        first, last = np.flatnonzero(sizes)[[0, -1]]
        bars = zip(starts, [*starts[1:], None], sizes)
        return {
            "min": least,
            **{f"p{percent}": self.percentile(percent) for percent in PERCENTILES},
            "max": most,
            "mean": self._sum / self.count,
            "histogram": [dict(zip(("from", "to", "rows"), b)) for b in bars][first : last + 1],
        }


def totals(table: StoredTable) -> dict[str, Any]:
    """What the manifest alone says: the rows, the capacity if it is recorded, and the `stats`."""
    counters = [shard.header.progress.counters for shard in table.shards]
    names = [name for name in STATS if any(name in each for each in counters)]
    capacity = table.options.get("capacity")
    return {
        "rows": table.size,
        "capacity": capacity,
        "fullness": table.size / capacity if capacity else None,
        "stats": {name: sum(each.get(name, 0) for each in counters) for name in names},
    }


def _clock(table: StoredTable, rows: Merged) -> int | None:
    """The time of the last training lookup."""
    passed = [shard.header.progress.latest_now for shard in table.shards]
    if any(now is not None for now in passed):
        return max(now for now in passed if now is not None)
    dated = (chunk["times"][chunk["times"] != UNDATED] for chunk in rows.chunks(["ids", "times"]))
    return max((int(times.max()) for times in dated if len(times)), default=None)


def _top(rows: Merged, most: int) -> list[dict[str, Any]]:
    """In the order of `table.top`. Ids are text, as many readers of JSON round large numbers."""
    columns = ["ids", "counts", "times"]
    chunks = list(Kept(_Unticked(rows), most, "lfu").chunks(columns))
    found = [entry for chunk in chunks for entry in zip(*(chunk[c].tolist() for c in columns))]
    return [
        {"id": str(key), "count": count, "last_used": last_used(time)}
        for key, count, time in sorted(found, key=lambda entry: (-entry[1], entry[0]))
    ]


class _Unticked:
    """Rows that all have one tick, so that of equal counts the lower id wins."""

    def __init__(self, rows: Merged) -> None:
        self._rows, self.count = rows, rows.count

    def chunks(self, columns: Sequence[str], state_kind: object = None) -> Any:
        for chunk in self._rows.chunks([column for column in columns if column != "ticks"]):
            yield {**chunk, "ticks": np.zeros(len(chunk["ids"]), np.int64)}


def describe_table(opened: Opened, name: str, top: int | None) -> dict[str, Any]:
    """The table at this step, as JSON."""
    rows, dim = reading.stored_rows(opened, name)
    table = opened.manifest.tables[name]
    header, now = reading.leading_header(table), _clock(table, rows)
    counts, ages, norms = Spread(), Spread(), Spread()
    with progress.bar(f"reading {name}", rows.count, unit=" rows") as advance:

        def add(chunk: dict[str, np.ndarray]) -> None:
            counts.add(chunk["counts"])
            times = chunk["times"][chunk["times"] != UNDATED]
            ages.add(np.maximum((now or 0) - times.astype(np.float64), 0))
            values = chunk["values"]
            lengths = np.sqrt(np.einsum("ij,ij->i", values, values, dtype=np.float64))
            norms.add(np.minimum(lengths[np.isfinite(lengths)], np.finfo(np.float32).max))
            advance(len(values))

        overlap.read_ahead(rows.chunks(["ids", "values", "counts", "times"]), add)
    chain = [link.shards for link in opened.folder.chain(opened.manifest, name)]
    summed, shards = totals(table), len(table.shards)
    room = summed["capacity"] and -(-summed["capacity"] // shards)
    return {
        "table": name,
        "step": opened.step,
        "dim": dim,
        "dtype": "float32" if header.exact_state is None else "bfloat16",
        "optimizer": header.progress.rule or None,
        "updates": header.progress.counters.get("step", 0),
        **summed,
        "candidates": Merged(chain, "waiting").count,
        "min_used_times": table.options.get("min_used_times"),
        "max_cold_secs": table.options.get("max_cold_secs"),
        "shards": [
            {"rows": each.header.size, "fullness": room and each.header.size / room}
            for each in table.shards
        ],
        "now": now,
        "counts": counts.summary(_COUNTS),
        "ages": ages.summary(_AGES),
        "norms": norms.summary(),
        "undated_rows": rows.count - ages.count,
        "nonfinite_rows": rows.count - norms.count,
        **({} if top is None else {"top": _top(rows, top)}),
    }
