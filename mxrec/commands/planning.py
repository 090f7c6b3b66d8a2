"""`mxrec plan`: what each admission threshold would cost and cover, and sizes that fit."""

from __future__ import annotations

import argparse
import bisect
import itertools
import json
import math
import re
from typing import Any, NamedTuple, Sequence

import toml

from mxrec.commands import samples, terminal
from mxrec.commands.arguments import OPTIMIZERS
from mxrec.config import checks
from mxrec.config.table_spec import MOST_DIM, MOST_ROWS
from mxrec.io import paths

# docs/sizing.md gives these.
_INDEX_BYTES, _CANDIDATE_BYTES = 39.5, 23.5
# Of more candidates for each row than this, the weakest may as well be forgotten.
_CANDIDATES_PER_ROW = 10
_SHOWN = (1, 2, 3, 5, 10, 20, 50, 100)
_SIZE = re.compile(r"([0-9]{1,20}(?:\.[0-9]*)?) *(?:([kmgt])(i?))?b?")


class Choice(NamedTuple):
    """A table with one `min_used_times`.

    Attributes:
      rows: the ids of the sample that reach the threshold.
      coverage: the share of the sample's lookups that are of those ids.
      expected: the chance that one more lookup finds a row, by Good and Turing's estimate.
      size, admission_capacity, bytes: those of a table that has room to grow.
    """

    min_used_times: int
    rows: int
    coverage: float
    expected: float
    size: int
    admission_capacity: int
    bytes: int


class Column:
    """The choices for one table, from how many of its ids have each count."""

    def __init__(
        self, name: str, spectrum: dict[int, int], row_bytes: float, growth: float
    ) -> None:
        self.name, self._row_bytes, self._growth = name, row_bytes, growth
        self._counts = sorted(spectrum)
        falling = self._counts[::-1]
        # For each place in `_counts`, the ids and the lookups of that count and above.
        self._ids = [0, *itertools.accumulate(spectrum[count] for count in falling)][::-1]
        self._lookups = [0, *itertools.accumulate(c * spectrum[c] for c in falling)][::-1]
        self.distinct, self.lookups = self._ids[0], self._lookups[0]
        # The lowest threshold for each number of rows.
        self.thresholds = [1, *(count + 1 for count in self._counts[:-1])]

    def at(self, threshold: int) -> Choice:
        place, above = (bisect.bisect_left(self._counts, threshold + n) for n in (0, 1))
        rows = self._ids[place]
        size = min(max(math.ceil(rows * self._growth), 1), MOST_ROWS)
        # Every id waits at first, also one that is admitted later.
        waiting = min(
            math.ceil(self.distinct * self._growth), _CANDIDATES_PER_ROW * size, 2**31 - 1
        )
        waiting *= threshold > 1
        nbytes = math.ceil(size * self._row_bytes + waiting * _CANDIDATE_BYTES)
        shares = (self._lookups[place] / self.lookups, self._lookups[above] / self.lookups)
        return Choice(threshold, rows, *shares, size, waiting, nbytes)


def _bytes(text: str) -> int:
    match = _SIZE.fullmatch(text.strip().lower())
    if not match:
        raise checks.refuse("--memory", "a size such as 500M, 8G or 8Gi", text)
    unit = (1024 if match[3] else 1000) ** " kmgt".index(match[2] or " ")
    return int(float(match[1]) * unit)


def _fitting(columns: Sequence[Column], memory: int) -> list[Choice]:
    """From the smallest tables on, it always takes the step that covers most for its bytes."""
    options = [[column.at(t) for t in column.thresholds] for column in columns]
    places = [min(range(len(each)), key=[o.bytes for o in each].__getitem__) for each in options]
    while True:
        chosen = [each[place] for each, place in zip(options, places)]
        room = memory - sum(choice.bytes for choice in chosen)
        if room < 0:
            raise ValueError(
                f"--memory is {memory:,} bytes, and the smallest tables take {memory - room:,}; "
                "raise it, lower --dim, or choose fewer tables with --column"
            )
        steps = []
        for number, (now, place) in enumerate(zip(chosen, places)):
            # A threshold of 1 needs no candidates, and so may cost less than the next one.
            for lower in {place - 1, 0} if place else ():
                then = options[number][lower]
                gain = (then.coverage - now.coverage) * columns[number].lookups
                if then.bytes - now.bytes <= room:
                    steps.append((gain / max(then.bytes - now.bytes, 1), number, lower))
        if not steps:
            return chosen
        _, number, lower = max(steps)
        places[number] = lower


def _table_names(columns: Sequence[str]) -> list[str]:
    names: list[str] = []
    for number, column in enumerate(columns, 1):
        name = re.sub(r"[^0-9A-Za-z_.-]+", "_", column)[:100]
        name = name if name.strip("_.-") else f"column_{number}"
        while name in names:
            name += f"_{number}"
        names.append(name)
    return names


def _section(dim: int, choice: Choice) -> dict[str, Any]:
    section: dict[str, Any] = {"dimension": dim, "device_vocabulary_size": choice.size}
    if choice.min_used_times > 1:
        section["min_used_times"] = choice.min_used_times
        section["admission_capacity"] = choice.admission_capacity
    return {**section, "on_full": "lru"}  # The job will see ids that the sample has not.


def plan(arguments: argparse.Namespace) -> int:
    dim = checks.integer("--dim", arguments.dim, 1, MOST_DIM)
    growth = checks.number("--growth", arguments.growth, 1, 10**6)
    memory = None if arguments.memory is None else _bytes(arguments.memory)
    vectors, scalars = OPTIMIZERS[arguments.optimizer]
    row_bytes = 4 * (dim + vectors * dim + scalars) + _INDEX_BYTES
    path = paths.check("the file", arguments.file)
    found = samples.spectra(path, arguments.column, arguments.strings)
    columns = [Column(name, spectrum, row_bytes, growth) for name, spectrum in found]
    chosen = [column.at(1) for column in columns] if memory is None else _fitting(columns, memory)
    tables, config = [], {}
    for name, column, choice in zip(_table_names([c.name for c in columns]), columns, chosen):
        shown = map(column.at, sorted({*_SHOWN, choice.min_used_times}))
        tables.append(
            {
                "name": name,
                "column": column.name,
                "lookups": column.lookups,
                "distinct": column.distinct,
                "min_used_times": choice.min_used_times,
                "thresholds": [each._asdict() for each in shown if each.rows],
            }
        )
        config[name] = _section(dim, choice)
    text = toml.dumps({"mxrec": {"tables": config}})
    total = sum(choice.bytes for choice in chosen)
    if arguments.json:
        print(json.dumps({"tables": tables, "bytes": total, "toml": text}, indent=2))
        return 0
    for table in tables:
        _print_table(table)
    limit = "" if memory is None else f" of {terminal.size(memory)}"
    print(f"# With {arguments.optimizer}, these tables take {terminal.size(total)}{limit}.")
    print(text.rstrip("\n"))
    return 0


def _print_table(table: dict[str, Any]) -> None:
    lookups, ids = terminal.counted(table["lookups"], "lookup"), table["distinct"]
    terminal.say(f"{table['name']}: {lookups} of {terminal.counted(ids, 'id')}")
    lines = [
        (
            f"{each['min_used_times']:,}",
            f"{each['rows']:,}",
            terminal.size(each["bytes"]),
            terminal.share(each["coverage"]),
            terminal.share(each["expected"]),
            "<- chosen" * (each["min_used_times"] == table["min_used_times"]),
        )
        for each in table["thresholds"]
    ]
    headings = ("min_used_times", "rows", "bytes", "coverage", "of next lookups", "")
    terminal.print_table([headings, *lines], ">>>>><")
    terminal.say()
