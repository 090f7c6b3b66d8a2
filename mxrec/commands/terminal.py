"""Text for people to read: tables, sizes, spans of time and dates."""

from __future__ import annotations

import datetime
import sys
from typing import Iterable, Sequence

import tqdm

from mxrec.config import checks

_SPANS = (("y", 365 * 86_400), ("d", 86_400), ("h", 3600), ("min", 60))


def say(line: str = "") -> None:
    print(checks.printable(line))


def note(line: str) -> None:
    """A remark beside the result, which programs that read the result do not get."""
    sys.stdout.flush()
    print(f"mxrec: {checks.printable(line)}", file=sys.stderr)


def print_table(lines: Iterable[Sequence[str]], alignments: str) -> None:
    """`alignments` has `<` or `>` for each column."""
    cells = [[checks.printable(cell) for cell in line] for line in lines]
    widths = [max(map(len, column)) for column in zip(*cells)]
    for line in cells:
        print("  ".join(map("{:{}{}}".format, line, alignments, widths)).rstrip())


def size(nbytes: int) -> str:
    return tqdm.tqdm.format_sizeof(nbytes, "B") if nbytes else "0B"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def listed(steps: Iterable[int]) -> str:
    ordered = sorted(steps)
    if len(ordered) > 10:
        return f"{len(ordered):,} steps from {ordered[0]} to {ordered[-1]}"
    return f"step{'s' * (len(ordered) > 1)} {', '.join(map(str, ordered))}"


def share(fraction: float | None) -> str:
    return "-" if fraction is None else f"{fraction:.1%}"


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def span(secs: float) -> str:
    unit, length = next((each for each in _SPANS if secs >= each[1]), ("s", 1))
    return f"{number(secs / length)} {unit}"


def moment(time: int | None) -> str:
    """A program may keep any clock, so a time is a date only if it looks like Unix time."""
    if time is None or not 10**8 <= time < 10**10:
        return "-" if time is None else str(time)
    return f"{datetime.datetime.fromtimestamp(time, datetime.timezone.utc):%Y-%m-%d %H:%M:%S} UTC"
